"""What `rrlae run` asks of the file system: path lookups, and bytes and time from a cold cache.

python benchmarks/filesystem.py [--files N]

It needs Linux, strace, and 225 MB for each of the N files in $TMPDIR, which must be on a disk.
"""

import argparse
import os
import re
import resource
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import harness
from harness import Row

import lae_plugin
from redrock_hooks.io.hdus import FitsFile
from redrock_hooks.io.images import Image

FILE_COUNTS = 10, 110  # lookups per file are the slope between these, which leaves out the imports
ROUNDS = 9


def measure(scratch: Path, file_count: int = 10) -> Iterator[Row]:
    yield from measure_lookups(scratch)
    yield from measure_cold_cache(scratch, file_count)


def measure_lookups(scratch: Path) -> Iterator[Row]:
    """As at NERSC, each coadd has its three afterburner files, and $DESI_SPECTRO_REDUX is set."""
    harness.run("rrlae", "simulate", "-o", scratch / "small", "-n", 20)
    productions = [harness.replicate_production(scratch / "small", scratch / f"in-{n}", n) for n in FILE_COUNTS]
    for coadd in (coadd for production in productions for coadd in production.rglob("coadd-*")):
        for prefix in "emline", "qso_mgii", "qso_qn":
            coadd.with_name(coadd.name.replace("coadd", prefix)).touch()
    for label, options in ("a first run", []), ("a rerun with `--overwrite`", ["--overwrite"]):
        few, many = (count_lookups(production, scratch, options) for production in productions)
        total, serial = (
            (after - before) / (FILE_COUNTS[1] - FILE_COUNTS[0]) for before, after in zip(few, many, strict=True)
        )
        yield Row(f"path lookups per file in {label}", f"{total:.0f}, of which {serial:.1f} in the main process")


def count_lookups(production: Path, scratch: Path, options: list[str]) -> tuple[int, int]:
    """Return the number of system calls that take a path: in all, and in the main process."""
    trace = scratch / "trace"
    strace = "strace", "--follow-forks", "--seccomp-bpf", "--trace=%file", "--signal=none", "-qq", "-o", trace
    command = "rrlae", "run", production, "-o", f"{production}-out", *options
    harness.run(*strace, *command, env={"DESI_SPECTRO_REDUX": str(scratch / "redux")})
    process_ids = re.findall(r'^(\d+) +\w+\([^"\n]*"[^"]', trace.read_text(), re.MULTILINE)
    return len(process_ids), process_ids.count(process_ids[0])


def measure_cold_cache(scratch: Path, file_count: int) -> Iterator[Row]:
    """On one core. Copies, unlike links, do not share their cached pages."""
    first = harness.make_reference_mock(scratch / "survey/0", 1, "--survey")
    for index in range(1, file_count):
        shutil.copytree(first, first.with_name(str(index)))
    os.sync()
    affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(affinity)})
    seconds: dict[bool, list[float]] = {True: [], False: []}
    try:
        run_cold(first, scratch / "warm-up", True)
        for _ in range(ROUNDS):
            for prefetch in False, True:
                elapsed, byte_count = run_cold(first.parent, scratch / "out", prefetch)
                seconds[prefetch].append(elapsed)
    finally:
        os.sched_setaffinity(0, affinity)
    target_count = file_count * harness.TARGETS_PER_FILE
    with_rate, without_rate = (target_count / median(seconds[prefetch]) for prefetch in (True, False))
    yield Row("read from a cold cache, survey mix", f"{byte_count / target_count / 1000:.1f} kB per target")
    yield Row("one core from a cold cache", f"{with_rate:,.0f} spectra/s; {without_rate:,.0f} without prefetching")


def run_cold(production: Path, outdir: Path, prefetch: bool) -> tuple[float, int]:
    """Evict the production from the page cache and run it. Returns the seconds and the bytes read from the disk."""
    shutil.rmtree(outdir, ignore_errors=True)
    for path in production.rglob("*.fits"):
        with path.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start, block_count = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    with ExitStack() as patches:
        for owner, name in [] if prefetch else [(Image, "prefetch"), (FitsFile, "request_ranges")]:
            patches.enter_context(patch.object(owner, name, lambda *_: None))
        assert not lae_plugin.run(production, outdir).failed
    return time.perf_counter() - start, 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - block_count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, default=10, help="files in the cold-cache runs (default: %(default)s)")
    harness.main(partial(measure, file_count=parser.parse_args().files))

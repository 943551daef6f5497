"""Common code of the benchmarks: timing a command, making input productions, and printing a table."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

SHARED = Path(__file__).resolve().parents[2] / "shared"  # only for real data and the reference mocks
BIN = Path(sys.executable).parent
TARGETS_PER_FILE = 500


@dataclass(frozen=True)
class Row:
    """One line of the table. `measured` includes its units."""

    name: str
    measured: str


@dataclass(frozen=True)
class Usage:
    """A command's resource usage. `peak_gb` is the peak resident memory of its largest process."""

    seconds: float
    cpu_seconds: float
    peak_gb: float
    output: str

    @property
    def cost(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_gb:.2f} GB"


def run(*command: object, env: Mapping[str, str] | None = None) -> Usage:
    """Run a command with this Python's directory first on PATH. Raises RuntimeError with its output if it fails."""
    environment = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", **(env or {})}
    argv = [str(argument) for argument in command]
    with tempfile.TemporaryDirectory() as directory:
        report = Path(directory) / "usage"
        # A child inherits its parent's peak memory, so a small intermediate process starts the command.
        process = subprocess.run(
            [sys.executable, __file__, report, *argv], env=environment, capture_output=True, text=True
        )
        if process.returncode:
            raise RuntimeError(f"{' '.join(argv)} failed:\n{process.stdout}{process.stderr}")
        seconds, cpu_seconds, peak_gb = map(float, report.read_text().split())
    return Usage(seconds, cpu_seconds, peak_gb, process.stdout + process.stderr)


def simulate_production(directory: Path, file_count: int = 2, *options: object) -> Path:
    """Write a production with `rrlae simulate` and its `options`: 500 targets and 225 MB a file, and truth.fits."""
    run("rrlae", "simulate", "-o", directory, "-n", file_count * TARGETS_PER_FILE, *options)
    return directory


def make_reference_mock(directory: Path, file_count: int = 2, *options: object) -> Path:
    """Write the reference mock of an ELG survey. It needs SHARED, so use it only to measure accuracy."""
    run(sys.executable, SHARED / "yardstick.py", "make", directory, "--files", file_count, *options)
    return directory


def replicate_production(production: Path, directory: Path, file_count: int) -> Path:
    """Make a production of `file_count` healpixels, numbered from 0, from hard links to the files of `production`."""
    coadds = sorted(production.rglob("coadd-*.fits"))
    for pixel in range(file_count):
        coadd = coadds[pixel % len(coadds)]
        pixel_directory = directory / f"healpix/main/dark/{pixel // 100}/{pixel}"
        pixel_directory.mkdir(parents=True, exist_ok=True)
        for prefix in "coadd", "redrock":
            source = coadd.with_name(coadd.name.replace("coadd", prefix, 1))
            (pixel_directory / f"{prefix}-main-dark-{pixel}.fits").hardlink_to(source)
    return directory


def main(measure: Callable[[Path], Iterable[Row]]) -> None:
    """Call `measure` with a scratch directory under $TMPDIR, and print each row as Markdown when it is produced."""
    print("| benchmark | measured |\n| --- | --- |", flush=True)
    with tempfile.TemporaryDirectory(prefix="rrlae-benchmark-") as scratch:
        for row in measure(Path(scratch)):
            print(f"| {row.name} | {row.measured} |", flush=True)


def _time_command(report: str, *command: str) -> int:
    start = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
    seconds = time.perf_counter() - start
    Path(report).write_text(f"{seconds} {usage.ru_utime + usage.ru_stime} {usage.ru_maxrss * 1024 / 1e9}")
    return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    sys.exit(_time_command(*sys.argv[1:]))

"""Speed and memory of the main job, on mocks from `rrlae simulate`, side by side with another version.

    pip install --no-deps --target BASELINE path/to/another/checkout
    python benchmarks/production.py [--baseline BASELINE] [--device cuda | --reference]

The CPU rows use two cores and 3.5 GB in $TMPDIR. The GPU rows use 4 and 8 cores.
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import fitsio
import harness
import numpy as np
from harness import TARGETS_PER_FILE, Row

from lae_plugin.constants import C_KMS, DEFAULT_THRESHOLD

PILOT_RATE = 0.6
RED_Z_RANGE = 1.97, 5.85
THRESHOLD_MARGIN = 0.001  # rounding may change the class of a row whose P_LAE is this close to the threshold
LARGE_FILE_FACTOR = 10
CLASSIFY = "import sys, lae_plugin; lae_plugin.classify(sys.argv[1])"
CLASSIFY_ARRAYS = """
import sys, time, numpy as np, lae_plugin
from redrock_hooks.io.coadd import open_coadd
from lae_plugin.detect.grid import ARM_PIXELS, MERGED_WAVE
with open_coadd(sys.argv[1]) as coadd:
    flux, ivar = np.zeros((2, len(coadd), MERGED_WAVE.size), "f4")
    for name, pixels in ARM_PIXELS.items():
        arm = coadd.arm(name)
        flux[:, pixels], ivar[:, pixels] = arm.flux, arm.ivar
lae_plugin.classify_arrays(MERGED_WAVE, flux[0], ivar[0])
for rows in 0, slice(None), np.tile(np.arange(len(flux)), 10):
    arrays, start = (flux[rows], ivar[rows]), time.perf_counter()
    lae_plugin.classify_arrays(MERGED_WAVE, *arrays)
    print(f"{time.perf_counter() - start:.2f}", end=" ")
"""


@dataclass(frozen=True)
class Timing:
    """One `rrlae run`. `rate` is in spectra/s, start-up excluded; `predictions` are those of its first two files."""

    usage: harness.Usage
    rate: float
    predictions: np.ndarray


@dataclass(frozen=True)
class Workspace:
    """The inputs under `scratch`, each made on first use, and the runs on them."""

    scratch: Path
    baseline: Path | None

    def get_mock(self, program: str) -> Path:
        directory = self.scratch / program
        if not directory.exists():
            harness.simulate_production(directory, 2 if program == "survey" else 1, "--program", program)
        return directory

    def get_production(self, program: str, file_count: int) -> Path:
        directory = self.scratch / f"{program}-{file_count}"
        if not directory.exists():
            harness.replicate_production(self.get_mock(program), directory, file_count)
        return directory

    def get_options(self, program: str, priors: Path | None = None) -> list[object]:
        if program == "survey":
            return []
        options = ["--rate", PILOT_RATE, "--priors", priors or self.get_mock(program) / "priors.fits"]
        return options + (["--z-range", *RED_Z_RANGE] if program == "red" else [])

    def get_environment(self, use_baseline: bool) -> dict[str, str]:
        paths = filter(None, [str(self.baseline), os.environ.get("PYTHONPATH")])
        return {"PYTHONPATH": os.pathsep.join(paths)} if use_baseline else {}

    def check_baseline(self) -> None:
        """Raise RuntimeError if the baseline's runs would import this version."""
        script = "import lae_plugin; print(lae_plugin.__file__)"
        path = harness.run(sys.executable, "-P", "-c", script, env=self.get_environment(True)).output.strip()
        if not Path(path).is_relative_to(str(self.baseline)):
            raise RuntimeError(f"--baseline {self.baseline} does not hold lae_plugin: {path} was imported")

    def run(self, source: Path, *options: object, ranks: int = 0, use_baseline: bool = False) -> harness.Usage:
        """Time `rrlae run` into an empty directory, on the allowed cores or on single-threaded MPI ranks."""
        shutil.rmtree(self.scratch / "out", ignore_errors=True)
        os.sync()  # otherwise the first fsync would wait for the benchmark's earlier writes
        command, environment = ["rrlae", "run", source, "-o", self.scratch / "out", *options], {}
        if ranks:
            command, environment = ["mpiexec", "-n", ranks, *command, "--mpi"], {"OMP_NUM_THREADS": "1"}
        return harness.run(*command, env=environment | self.get_environment(use_baseline))

    def time_program(
        self, program: str, file_count: int, device: str = "cpu", ranks: int = 0, use_baseline: bool = False
    ) -> Timing:
        """The rate is the slope of a line through the times at which the sidecars were written."""
        options = *self.get_options(program), "--device", device
        usage = self.run(self.get_production(program, file_count), *options, ranks=ranks, use_baseline=use_baseline)
        sidecars = sorted((self.scratch / "out").rglob("lae-*.fits"), key=lambda path: int(path.parent.name))
        if len(sidecars) != file_count:
            raise RuntimeError(f"expected {file_count} sidecars, got {len(sidecars)}")
        times = np.sort([path.stat().st_mtime for path in sidecars])[file_count // 10 :]  # after any lazy import
        seconds_per_file = np.polyfit(np.arange(len(times)), times - times[0], 1)[0]
        predictions = np.concatenate([fitsio.read(path, "LAE") for path in sidecars[: 2 if program == "survey" else 1]])
        return Timing(usage, TARGETS_PER_FILE / seconds_per_file, predictions)


def measure(
    scratch: Path,
    device: str = "cpu",
    baseline: Path | None = None,
    files: int = 120,
    rounds: int = 3,
    reference: bool = False,
) -> Iterator[Row]:
    workspace = Workspace(scratch, baseline and baseline.resolve())
    if baseline:
        workspace.check_baseline()
    if device != "cpu":
        yield from measure_gpu(workspace, device, files)
        return
    sections = [partial(section, files=files, rounds=rounds) for section in (time_survey, time_pilots, time_ranks)]
    sections += [partial(measure_memory, files=files), time_single_calls]
    if reference:
        harness.make_reference_mock(scratch / "survey", 2, "--survey")
        sections = [partial(time_survey, files=files, rounds=rounds)]
    with limit_cores(2):
        for section in sections:
            yield from report_failure(partial(section, workspace))


def report_failure(section: Callable[[], Iterable[Row]]) -> Iterator[Row]:
    """Yield the rows of `section`, and then a row for its exception, so that the other sections still run."""
    try:
        yield from section()
    except Exception as error:
        traceback.print_exc()
        yield Row("FAILED", "".join(traceback.format_exception_only(error)).strip().splitlines()[-1])


def time_survey(workspace: Workspace, files: int, rounds: int) -> Iterator[Row]:
    timings, rates = [], defaultdict(list)
    for _ in range(rounds):  # a shared machine's speed drifts, so each ratio is taken within a round
        rates["bare FITS I/O"].append(time_bare_io(workspace.get_production("survey", files), workspace.scratch))
        timings.append(workspace.time_program("survey", files))
        if workspace.baseline:
            rates["the baseline"].append(workspace.time_program("survey", files, use_baseline=True).rate)
    yield make_rate_row(f"survey mix, {files} files, two cores", timings)
    for name, other in rates.items():
        ratios = np.array([timing.rate for timing in timings]) / other
        quantity, ratios = ("rate", ratios) if name == "the baseline" else ("time", 1 / ratios)
        yield Row(
            f"its {quantity} against {name} ({np.median(other):,.0f} spectra/s)", format_range(ratios, "times", 2)
        )


def time_pilots(workspace: Workspace, files: int, rounds: int) -> Iterator[Row]:
    file_count, programs = max(4, files // 6), ("medium", "red")
    timings = [[workspace.time_program(program, file_count) for program in programs] for _ in range(rounds)]
    for program, program_timings in zip(programs, zip(*timings, strict=True), strict=True):
        yield make_rate_row(f"`{program}` pilot with priors, {file_count} files, two cores", program_timings)


def time_ranks(workspace: Workspace, files: int, rounds: int) -> Iterator[Row]:
    file_count = max(4, files // 3)
    pairs = [[workspace.time_program("survey", file_count, ranks=ranks) for ranks in (1, 2)] for _ in range(rounds)]
    name = f"two MPI ranks against one ({np.median([one.rate for one, _ in pairs]):,.0f} spectra/s)"
    yield Row(name, format_range([two.rate / one.rate for one, two in pairs], "times", 2))
    yield Row("their predictions", compare_predictions(*(timing.predictions for timing in pairs[0])))


def measure_memory(workspace: Workspace, files: int) -> Iterator[Row]:
    for file_count in max(4, files // 2), 10 * (files // 2):
        yield Row(f"survey mix, {file_count} files", workspace.time_program("survey", file_count).usage.cost)
    resumed = harness.run(
        "rrlae", "run", workspace.get_production("survey", file_count), "-o", workspace.scratch / "out"
    )
    yield Row("the same command again, with nothing to do", resumed.cost)
    coadd = write_large_file(workspace.get_mock("red"), workspace.scratch / "large")
    size = f"one file of {LARGE_FILE_FACTOR * TARGETS_PER_FILE:,} targets"
    usage = workspace.run(coadd, *workspace.get_options("red", coadd.with_name("priors.fits")))
    yield Row(f"`red` pilot with priors, {size}", usage.cost)
    yield Row(f"`classify` at default settings, {size}", harness.run(sys.executable, "-c", CLASSIFY, coadd).cost)
    shutil.rmtree(coadd.parent)


def time_single_calls(workspace: Workspace) -> Iterator[Row]:
    coadd = find_coadds(workspace.get_mock("survey"))[0]

    def time_command(*command: object, use_baseline: bool) -> harness.Usage:
        return harness.run(*command, env=workspace.get_environment(use_baseline))

    calls = {
        "`rrlae run`, one file of 500 targets": partial(workspace.run, coadd),
        "`classify`, 500 targets, imports included": partial(time_command, sys.executable, "-P", "-c", CLASSIFY, coadd),
        "`rrlae --help`": partial(time_command, "rrlae", "--help"),
    }
    for name, call in calls.items():
        usages = [
            call(use_baseline=use_baseline) for use_baseline in ([False, True] if workspace.baseline else [False])
        ]
        yield Row(name, "; baseline ".join(f"{usage.seconds:.2f} s, {usage.peak_gb:.2f} GB" for usage in usages))
    usage = harness.run(sys.executable, "-c", CLASSIFY_ARRAYS, coadd)
    seconds = ", ".join(usage.output.split()[:3])
    yield Row("`classify_arrays`, 1, 500 and 5,000 spectra, after a first call", f"{seconds} s; {usage.peak_gb:.2f} GB")
    yield Row("`rrlae info`", harness.run("rrlae", "info").cost)


def measure_gpu(workspace: Workspace, device: str, files: int) -> Iterator[Row]:
    for program in "survey", "red":
        yield from report_failure(partial(time_detector, workspace, program, device, max(1, files // 2)))
    for core_count in 4, 8:
        for program in "survey", "red":
            yield from report_failure(partial(compare_devices, workspace, program, device, core_count, files))


def time_detector(workspace: Workspace, program: str, device: str, copy_count: int) -> Iterator[Row]:
    import torch

    from lae_plugin.detect.grid import ArraySpectra, align_to_grid
    from lae_plugin.pipeline.stage import LaePipeline
    from lae_plugin.settings import Settings
    from redrock_hooks.io.coadd import open_coadd

    mock, settings = workspace.get_mock(program), Settings()
    if program == "red":
        settings = Settings(rate=PILOT_RATE, priors=mock / "priors.fits", z_range=RED_Z_RANGE)
    pipeline = LaePipeline.load(settings, device)
    with open_coadd(find_coadds(mock)[0]) as coadd:
        pixels, priors = align_to_grid(coadd), pipeline.get_priors(coadd.fibermap["TARGETID"])
    calls = {}
    for copies in 1, copy_count:
        spectra = ArraySpectra(*(np.tile(values, (copies, 1)) for values in pixels))
        calls[len(spectra)] = partial(pipeline.detector.classify, spectra, np.tile(priors, copies))
        seconds = min(time_call(calls[len(spectra)]) for _ in range(3))
        name = f"the detector on {device} from host memory, `{program}`, {len(spectra):,} spectra a call"
        yield Row(name, f"{len(spectra) / seconds:,.0f} spectra/s")
    for spectrum_count, call in calls.items():
        with torch.profiler.profile(activities=torch.profiler.supported_activities()) as profile:
            call()
        counts = Counter(event.name for event in profile.events() if event.name.startswith("cu"))
        launches, synchronizations = (
            sum(count for name, count in counts.items() if word in name) for word in ("LaunchKernel", "Synchronize")
        )
        measured = f"{launches} kernel launches, {synchronizations} synchronizations"
        yield Row(f"one call, `{program}`, {spectrum_count:,} spectra (the profiler synchronizes once)", measured)


def compare_devices(workspace: Workspace, program: str, device: str, core_count: int, files: int) -> Iterator[Row]:
    file_count = max(4, files * core_count // (3 if program == "survey" else 12))
    with limit_cores(core_count):
        name = f"`{program}`, {file_count} files, {len(os.sched_getaffinity(0))} cores"
        cpu = workspace.time_program(program, file_count)
        yield make_rate_row(f"{name} alone", [cpu])
        gpu = workspace.time_program(program, 2 * file_count, device)
        yield make_rate_row(f"those cores with {device}, {2 * file_count} files", [gpu])
        yield Row("its rate against the cores alone", f"{gpu.rate / cpu.rate:.2f} times")
        yield Row("its predictions against theirs", compare_predictions(cpu.predictions, gpu.predictions))
        if workspace.baseline and program == "survey":
            baseline = workspace.time_program(program, file_count, device, use_baseline=True)
            yield make_rate_row(f"the baseline on those cores with {device}", [baseline])


@contextmanager
def limit_cores(count: int) -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def find_coadds(production: Path) -> list[Path]:
    return sorted(production.rglob("coadd-*.fits"))


def get_redrock_path(coadd: Path) -> Path:
    return coadd.with_name(coadd.name.replace("coadd", "redrock"))


def time_call(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def format_range(values: Sequence[float], unit: str, digits: int = 0) -> str:
    """The median of the rounds, and their range."""
    low, median, high = (f"{value:,.{digits}f}" for value in np.quantile(values, [0, 0.5, 1]))
    return f"{median} {unit}" + (f" ({low} to {high})" if len(values) > 1 else "")


def make_rate_row(name: str, timings: Sequence[Timing]) -> Row:
    rates, usage = [timing.rate for timing in timings], timings[-1].usage
    return Row(name, f"{format_range(rates, 'spectra/s')}; with start-up {usage.cost}")


def compare_predictions(expected: np.ndarray, actual: np.ndarray) -> str:
    is_clear = abs(expected["P_LAE"] - DEFAULT_THRESHOLD) > THRESHOLD_MARGIN
    shift = C_KMS * np.nanmax(abs((1 + actual["Z_SYS"]) / (1 + expected["Z_SYS"]) - 1), initial=0)
    difference_count = np.sum(is_clear & (expected["CLASS"] != actual["CLASS"]))
    return f"{difference_count} of {is_clear.sum():,} classes differ; redshifts by {shift:.3f} km/s at most"


def time_bare_io(production: Path, scratch: Path) -> float:
    """The rate of fitsio alone on two processes: read flux, ivar and mask of all arms, and copy the redrock files."""
    coadds, directory = find_coadds(production), scratch / "bare"
    directory.mkdir()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        seconds = time_call(lambda: pool.map(partial(read_and_copy, directory), coadds))
    shutil.rmtree(directory)
    return TARGETS_PER_FILE * len(coadds) / seconds


def read_and_copy(directory: Path, coadd: Path) -> None:
    with fitsio.FITS(coadd) as hdus:
        for arm in "BRZ":
            for name in "FLUX", "IVAR", "MASK":
                hdus[f"{arm}_{name}"].read()
    copy_fits(get_redrock_path(coadd), directory)


def copy_fits(source: Path, directory: Path, factor: int = 1) -> None:
    """Copy a file into `directory`, with each target `factor` times under distinct TARGETIDs."""
    with fitsio.FITS(source) as hdus, fitsio.FITS(directory / source.name, "rw") as out:
        out.write(None, header=hdus[0].read_header())
        for hdu in hdus[1:]:
            name, data = hdu.get_extname(), hdu.read()
            if factor > 1 and not name.endswith("WAVELENGTH"):
                data = np.concatenate([data] * factor)
                if data.dtype.names:
                    data["TARGETID"] += np.arange(len(data)) // TARGETS_PER_FILE * TARGETS_PER_FILE
            out.write(data, extname=name)


def write_large_file(mock: Path, directory: Path) -> Path:
    """Write the one file of a pilot `mock` LARGE_FILE_FACTOR times as long, with its priors. Return the coadd."""
    directory.mkdir()
    (coadd,) = find_coadds(mock)
    for source in coadd, get_redrock_path(coadd), mock / "priors.fits":
        copy_fits(source, directory, LARGE_FILE_FACTOR)
    return directory / coadd.name


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", type=Path, help="a directory in which another version is installed")
    parser.add_argument("--device", default="cpu", help="cuda measures the GPU rows instead of the CPU rows")
    parser.add_argument("--reference", action="store_true", help="time only the reference mock's survey mix")
    parser.add_argument("--files", type=int, default=120, help="number of survey files; the other sizes scale with it")
    parser.add_argument("--rounds", type=int, default=3, help="number of interleaved rounds of the CPU rows")
    harness.main(partial(measure, **vars(parser.parse_args())))

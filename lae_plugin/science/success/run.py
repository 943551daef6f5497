"""The table of success rates, summed over coadds."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from astropy.table import Table

from lae_plugin.common.plotting import save_figure
from lae_plugin.common.statistics import compute_wilson_interval
from lae_plugin.common.tables import read_table, write_table
from lae_plugin.common.validation import check_seed
from lae_plugin.constants import SUCCESS_COLUMNS, SUCCESS_FRACTIONS
from lae_plugin.science.binning import Bin, Bins, check_bins, split_into_bins
from lae_plugin.science.coadd_tasks import CoaddTasks, Inputs, prepare_output_directory
from lae_plugin.science.success.per_file import Outcome, classify_at_depths
from lae_plugin.science.success.plots import plot_success
from lae_plugin.settings import Settings
from redrock_hooks.errors import UsageError
from redrock_hooks.parallel.mpi import Comm, run_on_root

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
TABLE_FILE, FIGURE_FILE = "success.ecsv", "success.png"
MAX_DEPTH_COUNT = 30
MIN_FRACTION = 1e-4
# Rate: its numerator and denominator.
RATES = {
    "SUCCESS": ("N_SUCCESS", "N_SPECTRA"),
    "RECOVERY": ("N_SUCCESS", "N_REFERENCE"),
    "CATASTROPHIC": ("N_CATASTROPHIC", "N_DETECTED"),
}
DESCRIPTIONS = {
    "BIN": "all, or the label of a bin",
    "LOW": "Lower edge of the bin",
    "HIGH": "Upper edge of the bin",
    "FRACTION": "Of each spectrum's exposure time; the median if times were given",
    "EFFTIME": "Effective exposure time; the median if fractions were given",
    "N_SPECTRA": "Classified spectra that reach this depth",
    "N_REFERENCE": "Those that are LAEs at their full depth",
    "N_DETECTED": "Those that are LAEs at this depth",
    "N_SUCCESS": "Detections at the redshift of the full depth",
    "N_CATASTROPHIC": "Detections that the full depth contradicts",
    **{name: f"{' / '.join(counts)}; its 95% interval runs from _LOW to _HIGH" for name, counts in RATES.items()},
}


def measure_success(
    inputs: Inputs,
    output_directory: str | Path,
    settings: Settings | None = None,
    *,
    fractions: Sequence[float] | None = None,
    times: Sequence[float] | None = None,
    by: str = "FLUX",
    bins: Bins | None = None,
    seed: int = 0,
    device: str = "cpu",
    comm: Comm = None,
) -> Table:
    """Measure the redshift success rate against effective exposure time. Under MPI all ranks must call this.

    Noise is added to each coadd to reach each shallower depth, and the results are compared with the full depth's.

    Parameters
    ----------
    inputs : str, Path or iterable of them
        Coadd files, or directories to search.
    output_directory : str or Path
        Receives ``success.ecsv`` and ``success.png``.
    settings : Settings, optional
        The settings of the run. If `inputs` are that run's output, its own replace the defaults.
    fractions : sequence of float, optional
        The depths as fractions of each spectrum's own exposure time; by default 1/16, 1/8, 1/4, 1/2 and 1.
    times : sequence of float, optional
        The depths as effective times in seconds, in place of `fractions`. Shallower spectra are excluded from each.
    by : str
        ``FLUX``, the line's at full depth, or a magnitude: ``MAG_G``, ``FIBERMAG_G``, or the same in R or Z.
    bins : int or sequence of float, optional
        The number of equally filled bins of `by` (default 4), or their edges.
    seed : int
        Random seed. The result does not depend on the number of cores or ranks.
    device : str
        ``cpu``, ``cuda`` for a GPU by rank, or ``cuda:N``.
    comm : mpi4py.MPI.Comm, optional
        If None, this machine's cores are used.

    Returns
    -------
    Table
        One row for each bin and depth, on every rank. Unreadable files are listed in ``meta["failed"]``.

    Raises
    ------
    InputError
        No file can be read.
    """
    depths, by, in_seconds = _get_depths(fractions, times), by.upper(), times is not None
    if by not in SUCCESS_COLUMNS:
        raise UsageError(f"by must be one of {', '.join(SUCCESS_COLUMNS)}, got {by!r}")
    check_bins("bins", bins)
    check_seed(seed)
    tasks, directory = CoaddTasks.find(inputs, settings, comm), Path(output_directory)
    parts: list[tuple[Path, np.ndarray]] = []
    run_on_root(comm, lambda: _prepare_directory(directory))
    tasks.run(
        lambda pipeline, files: classify_at_depths(pipeline, files, depths, in_seconds, by, seed),
        parts.extend,
        device,
        "Classifying",
    )

    def write_outputs() -> Table:
        table = tabulate_outcomes(np.concatenate([rows for _, rows in parts]), depths, in_seconds, by, bins)
        table.meta = {"success_version": FORMAT_VERSION, "by": by, **tasks.describe(seed)}
        write_table(table, directory / TABLE_FILE)
        save_figure(plot_success(table), directory / FIGURE_FILE)
        return table

    return run_on_root(comm, write_outputs)


def tabulate_outcomes(spectra: np.ndarray, depths: np.ndarray, in_seconds: bool, by: str, bins: Bins | None) -> Table:
    """Count the rows of `classify_at_depths` at each depth: all of them, and then those in each bin of `by`."""
    groups = split_into_bins(by, spectra["VALUE"], bins)
    if not groups:
        log.warning("No spectrum has a value of %s, so there are no bins", by)
    rows = []
    for group in Bin("all", np.arange(len(spectra))), *groups:
        members = spectra[group.members]
        for depth, outcomes in zip(depths, members["OUTCOME"].T, strict=True):
            sample, counts = members[outcomes != Outcome.TOO_SHALLOW], np.bincount(outcomes, minlength=len(Outcome))
            known_times = sample["EFFTIME"][sample["EFFTIME"] > 0]
            full_time = float(np.median(known_times)) if known_times.size else np.nan
            fraction, time = (depth / full_time, depth) if in_seconds else (depth, depth * full_time)
            success, catastrophic = counts[Outcome.SUCCESS], counts[Outcome.CATASTROPHIC]
            totals = len(sample), sample["IS_LAE"].sum(), success + catastrophic, success, catastrophic
            rows.append((group.label, group.low, group.high, fraction, time, *totals))
    table = Table(rows=rows, names=[name for name in DESCRIPTIONS if name not in RATES], units={"EFFTIME": "s"})
    for name, (count, total) in RATES.items():
        interval = compute_wilson_interval(table[count].value, table[total].value)
        table[name], table[f"{name}_LOW"], table[f"{name}_HIGH"] = interval
    for name, description in DESCRIPTIONS.items():
        table[name].description = description
    return table


def _get_depths(fractions: Sequence[float] | None, times: Sequence[float] | None) -> np.ndarray:
    if fractions is not None and times is not None:
        raise UsageError("give either fractions or times, not both")
    name, values, low, high = "fractions", SUCCESS_FRACTIONS if fractions is None else fractions, MIN_FRACTION, 1.0
    if times is not None:
        name, values, low, high = "times", times, 1.0, 1e7
    if not (1 <= len(values) <= MAX_DEPTH_COUNT and all(low <= value <= high for value in values)):
        raise UsageError(f"{name} must be 1 to {MAX_DEPTH_COUNT} numbers from {low:g} to {high:g}, got {list(values)}")
    return np.unique(np.array(values, float))


def _prepare_directory(directory: Path) -> None:
    def is_previous_output() -> bool:
        table = read_table(directory / TABLE_FILE)
        written = {*DESCRIPTIONS, *(f"{name}_{end}" for name in RATES for end in ("LOW", "HIGH"))}
        return "success_version" in table.meta and set(table.colnames) <= written

    prepare_output_directory(directory, (TABLE_FILE, FIGURE_FILE), is_previous_output)

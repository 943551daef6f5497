"""`rrlae audit`: each file is audited on one core or rank, and the results are accumulated as they arrive."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from lae_plugin.common.plotting import save_figure
from lae_plugin.common.statistics import Metrics
from lae_plugin.common.tables import write_table
from lae_plugin.common.validation import check_range, check_seed
from lae_plugin.constants import AUDIT_INJECTIONS, AUDIT_PURITY
from lae_plugin.detect.prior import get_prior_range
from lae_plugin.science.audit import plots
from lae_plugin.science.audit.completeness import InjectionResults
from lae_plugin.science.audit.excess import ExcessCounts
from lae_plugin.science.audit.per_file import FileAuditResult, audit_file
from lae_plugin.science.audit.purity import ThresholdCounts
from lae_plugin.science.audit.repeats import RepeatCounts, TargetStore
from lae_plugin.science.audit.summary import LIMITS
from lae_plugin.science.coadd_tasks import CoaddTasks, Inputs, prepare_output_directory
from lae_plugin.science.selection_function import INJECTIONS_FILE, METRICS_FILE, read_audit_metrics
from lae_plugin.settings import Settings
from redrock_hooks.errors import UsageError
from redrock_hooks.io.atomic import write_atomically
from redrock_hooks.parallel.mpi import Comm, run_on_root

FORMAT_VERSION = 2
MAX_INJECTIONS = 10**7  # rank 0 holds them all, at 81 bytes each
GRID_FILE = "completeness.ecsv"
FIGURE_FILES = "false-detections.png", "completeness.png", "pile-ups.png", "repeats.png"


def audit(
    inputs: Inputs,
    output_directory: str | Path,
    settings: Settings | None = None,
    *,
    purity: float = AUDIT_PURITY,
    injections: int = AUDIT_INJECTIONS,
    seed: int = 0,
    device: str = "cpu",
    comm: Comm = None,
) -> Metrics:
    """Measure false detections and completeness on coadds, without labels. Under MPI all ranks must call this.

    Parameters
    ----------
    inputs : str, Path or iterable of them
        Coadd files, or directories to search.
    output_directory : str or Path
        Receives ``audit.json``, ``completeness.ecsv``, ``injections.fits`` and four plots.
    settings : Settings, optional
        The settings of the run to audit. If `inputs` are that run's output, its own replace the defaults.
    purity : float
        The purity for which a threshold is recommended.
    injections : int
        The approximate number of lines to inject, divided among the files by size.
    seed : int
        Random seed. The result does not depend on the number of cores or ranks.
    device : str
        ``cpu``, ``cuda`` for a GPU by rank, or ``cuda:N``.
    comm : mpi4py.MPI.Comm, optional
        If None, this machine's cores are used.

    Returns
    -------
    dict
        The content of ``audit.json``, on every rank. Unreadable files are listed under ``failed``.

    Raises
    ------
    InputError
        No file can be read.
    """
    if not 0 < purity <= 1:
        raise UsageError(f"purity must be in (0, 1], got {purity}")
    check_range("injections", injections, 0, MAX_INJECTIONS)
    check_seed(seed)
    tasks, directory = CoaddTasks.find(inputs, settings, comm), Path(output_directory)
    accumulator = AuditAccumulator(tasks.settings, directory)
    names = METRICS_FILE, GRID_FILE, INJECTIONS_FILE, *FIGURE_FILES
    run_on_root(comm, lambda: prepare_output_directory(directory, names, lambda: bool(read_audit_metrics(directory))))
    per_byte = injections / sum(tasks.sizes.values())
    tasks.run(
        lambda pipeline, files: audit_file(pipeline, files, per_byte * tasks.sizes[files], seed),
        accumulator.add_all,
        device,
        "Auditing",
    )
    return run_on_root(comm, lambda: accumulator.write(tasks.describe(seed), purity))


class AuditAccumulator:
    """The sums over all files. They are integers or are sorted, so the order of the files does not matter."""

    def __init__(self, settings: Settings, output_directory: Path) -> None:
        self.settings, self.output_directory = settings, output_directory
        self.detections, self.excesses = ThresholdCounts(settings.threshold), ExcessCounts()
        self.repeats, self.host_count = RepeatCounts(), 0
        self.injections: list[np.ndarray] = []
        self.shapes: list[np.ndarray] = []
        self.z_bounds: list[float] = []

    def add_all(self, results: Iterator[tuple[Path, FileAuditResult]]) -> None:
        with ExitStack() as stack:
            store = TargetStore(self.output_directory, stack)
            for path, result in results:
                self.detections.add(result)
                self.excesses.add_file(path, result.spectra, result.priors)
                store.add(result.spectra)
                self.injections.append(result.injections)
                self.shapes.append(result.shapes)
                self.host_count += result.hosts
                if len(result.priors):
                    low, high = get_prior_range(result.priors)
                    self.z_bounds += float(low.min()), float(high.max())
            for spectra in store:
                self.excesses.add_targets(spectra)
                self.repeats.add_targets(spectra)

    def write(self, description: Metrics, purity: float) -> Metrics:
        """Write all outputs, and return the content of ``audit.json``, which starts with `description`."""
        injections, z_bounds = np.concatenate(self.injections), self.z_bounds or self.settings.z_range
        injections = injections[np.lexsort([injections[name] for name in ("FWHM", "FLUX", "Z_LYA")])]
        z_range, shapes = (min(z_bounds), max(z_bounds)), np.sort(np.concatenate(self.shapes))
        results = InjectionResults(injections, self.settings.threshold, self.host_count, z_range, shapes)
        metrics = {
            "version": FORMAT_VERSION,
            **description,
            **self.detections.compute_metrics(purity),
            "pile_ups": self.excesses.compute_metrics(),
            "completeness": results.compute_metrics(),
            "repeats": self.repeats.compute_metrics(),
            "limits": LIMITS,
        }
        grid = results.make_grid_table()
        grid.meta = {"version": FORMAT_VERSION, **description["settings"]}
        figures = (
            plots.plot_false_detections(metrics),
            plots.plot_completeness(results, metrics["completeness"]),
            plots.plot_excesses(self.excesses, metrics["pile_ups"]),
            plots.plot_repeats(self.repeats, metrics["repeats"]),
        )
        # An interrupted write must not leave an earlier audit's injections beside these settings.
        (self.output_directory / INJECTIONS_FILE).unlink(missing_ok=True)
        write_atomically(self.output_directory / METRICS_FILE, json.dumps(metrics, indent=1, allow_nan=False).encode())
        write_table(results.make_injection_table(), self.output_directory / INJECTIONS_FILE)
        write_table(grid, self.output_directory / GRID_FILE)
        for name, figure in zip(FIGURE_FILES, figures, strict=True):
            save_figure(figure, self.output_directory / name)
        return metrics

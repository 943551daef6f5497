"""Running plugins over a production that Redrock has already fitted."""

import argparse
import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from redrock_hooks.driver import summary
from redrock_hooks.driver.discovery import find_coadds, make_absolute
from redrock_hooks.driver.filters import Filters
from redrock_hooks.driver.job import Job
from redrock_hooks.driver.lock import lock_directory
from redrock_hooks.driver.lookups import Lookups
from redrock_hooks.driver.manifest import Manifest, ManifestEntry, read_manifest, remove_obsolete_entries
from redrock_hooks.driver.ownership import make_overwrite_error
from redrock_hooks.driver.summary import FileReport, RunSummary
from redrock_hooks.driver.worker import Worker
from redrock_hooks.errors import InputError, UsageError, format_error
from redrock_hooks.io.atomic import remove_partials, write_atomically
from redrock_hooks.io.fits import translate_read_errors
from redrock_hooks.io.paths import check_output_directory
from redrock_hooks.manager import Plugin, load_plugin
from redrock_hooks.parallel.backends import Task
from redrock_hooks.parallel.executor import TaskResult, map_files, stream_task
from redrock_hooks.parallel.mpi import Comm, run_on_all_ranks, run_on_root
from redrock_hooks.parallel.resources import check_device

NO_REDROCK = "no redrock file, so the sidecar alone"
FILTERED = "outside the filters"
log = logging.getLogger(__name__)


def run_production(
    inputs: Iterable[str | Path],
    outdir: str | Path,
    plugins: Sequence[Plugin | str],
    options: argparse.Namespace | None = None,
    *,
    filters: Filters | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    device: str = "cpu",
    comm: Comm = None,
) -> RunSummary:
    """Run plugins on the coadds among `inputs`, into a mirror of their tree. Under MPI all ranks must call this.

    Parameters
    ----------
    inputs : iterable of path
        Coadd files, or directories to search.
    outdir : path
        Receives the redrock files, sidecars, links, templates and ``summary.json``.
    plugins : sequence of Plugin or str
        In execution order: each from ``load_plugin(name, options)``, or a name.
    options : argparse.Namespace, optional
        The parsed command line, which configures the plugins that are given by name.
    filters : Filters, optional
        Which files to process; by default all.
    overwrite : bool
        Also process the files that are up to date.
    dry_run : bool
        Only report what would be done, and write nothing.
    device : str
        "cpu", "cuda" for a GPU by rank, or "cuda:N".
    comm : mpi4py communicator, optional
        With None, the work is distributed over this machine's cores.

    Returns
    -------
    RunSummary
        Each file's status, on every rank. A bad file fails alone.

    Raises
    ------
    UsageError
        If the request is invalid, or another run is writing `outdir`. No file has been processed.
    """
    start_time, outdir, paths = time.time(), Path(outdir).resolve(), list(map(make_absolute, inputs))
    check_device(device)
    described = run_on_all_ranks(comm, lambda: [_describe_plugin(plugin, options) for plugin in plugins])
    jobs = run_on_root(comm, lambda: _find_jobs(paths, outdir))
    record, lookups = _RunRecord(outdir, set(paths), described, start_time), Lookups()
    with ExitStack() as stack:
        if not dry_run:
            run_on_root(comm, lambda: stack.enter_context(lock_directory(outdir)))
        checks = map_files(
            lambda _, job: _check_job(job, described, filters or Filters(), overwrite, lookups),
            jobs,
            comm=comm,
            label="Checking",
        )
        sizes = run_on_root(comm, lambda: record.add_checks(checks))
        if dry_run:
            return run_on_root(comm, record.summarize)
        pending = [jobs[index] for index in sizes]
        task = Task(Worker.run_jobs, pending, lambda device: Worker(described, device, start_time), device, record.save)
        for _, result in stream_task(task, list(sizes.values()), comm, "Running"):
            record.add_result(result)
        return run_on_root(comm, record.finish)


def _describe_plugin(plugin: Plugin | str, options: argparse.Namespace | None) -> Plugin:
    return (load_plugin(plugin).configure(options) if isinstance(plugin, str) else plugin).describe()


def _find_jobs(inputs: list[Path], outdir: Path) -> list[Job]:
    check_output_directory(outdir)
    jobs: dict[str, Job] = {}
    for input_files in find_coadds(inputs, exclude=outdir):
        job = Job(input_files, outdir)
        if (duplicate := jobs.setdefault(job.key, job)) is not job:
            raise UsageError(f"{duplicate} and {job} would have the same outputs: use separate output directories")
    return list(jobs.values())


@dataclass(frozen=True)
class _Check:
    """The size of a pending job, the reason to skip it, or the error that rejects the whole run."""

    size: int = 0
    skip_reason: str = ""
    error: UsageError | None = None


def _check_job(job: Job, plugins: list[Plugin], filters: Filters, overwrite: bool, lookups: Lookups) -> _Check:
    if not filters.matches(job.inputs.coadd, lookups):
        return _Check(skip_reason=FILTERED)
    try:
        if job.check_outputs(plugins, lookups, overwrite):
            return _Check(skip_reason="up to date")
    except UsageError as error:
        return _Check(error=error)
    with translate_read_errors(job.inputs.coadd):
        return _Check(size=job.inputs.coadd.stat().st_size)


class _RunRecord:
    """The status of each job, which the main process collects and saves as ``summary.json``."""

    def __init__(self, outdir: Path, inputs: set[Path], plugins: list[Plugin], start_time: float) -> None:
        self.path, self.inputs, self.start_time = outdir / summary.NAME, inputs, start_time
        self.settings = {
            plugin.name: {key: card[0] if isinstance(card, tuple) else card for key, card in plugin.header.items()}
            for plugin in plugins
        }
        self.reports: dict[Job, FileReport] = {}
        self.earlier_entries: Manifest = {}

    def add_checks(self, checks: list[TaskResult]) -> dict[int, int]:
        """Return the sizes of the pending jobs, by index. Raises `UsageError` if the run must not start."""
        sizes = {}
        for index, result in enumerate(checks):
            job, check = result.item, result.value
            if check is None:
                self.add_result(result)
            elif check.error:
                raise check.error
            elif check.skip_reason:
                self.reports[job] = FileReport(str(job), "skipped", check.skip_reason)
            else:
                self.reports[job], sizes[index] = FileReport(str(job), "to do", _get_remark(job)), check.size
        unselected = {report.coadd for report in self.reports.values() if report.reason == FILTERED}
        if checks and len(unselected) == len(checks):
            raise UsageError(f"none of the {len(checks):,} coadds passes the filters")
        try:
            self.earlier_entries = remove_obsolete_entries(read_manifest(self.path)[0], self.inputs, unselected)
        except FileNotFoundError:
            pass
        except (InputError, IsADirectoryError) as error:
            raise make_overwrite_error(self.path) from error
        return sizes

    def add_result(self, result: TaskResult) -> None:
        job = result.item
        if result.error:
            self.reports[job] = FileReport(str(job), "failed", result.error)
        else:
            self.reports[job] = FileReport(str(job), "done", _get_remark(job), dict(result.value or {}))

    def summarize(self) -> RunSummary:
        return RunSummary(list(self.reports.values()), self.settings, time.time() - self.start_time)

    def save(self) -> None:
        manifest = dict(self.earlier_entries)
        for job, report in self.reports.items():
            if report.reason != FILTERED:
                status = "done" if report.status == "skipped" else report.status
                manifest[job.key] = ManifestEntry(report.coadd, status, report.reason if status == "failed" else "")
        write_atomically(self.path, self.summarize().to_json(manifest).encode())

    def finish(self) -> RunSummary:
        result = self.summarize()
        remove_partials(self.path.parent, [path.name for path in self.path.parent.iterdir()], self.start_time)
        try:
            self.save()
        except OSError as error:
            if not result.failed:
                raise
            # A full disk fails the files too, and their summary must still reach the user.
            log.warning("the summary was not saved: %s", format_error(error))
        return result


def _get_remark(job: Job) -> str:
    return "" if job.inputs.redrock else NO_REDROCK

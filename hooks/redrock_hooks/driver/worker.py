"""One process's part of a run: it opens the next files and writes the last ones while the plugins compute."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

from redrock_hooks.batch import open_batch
from redrock_hooks.driver.job import Job, Sources
from redrock_hooks.driver.lookups import Lookups
from redrock_hooks.errors import InputError
from redrock_hooks.hookspecs import Batch
from redrock_hooks.io.coadd import FileReader
from redrock_hooks.io.redrock import RedrockFile
from redrock_hooks.manager import Plugin, PluginResults, run_plugins_on_group

# Small files are scanned together, up to this many spectra: on a GPU, enough to hide the kernel launches.
GROUP_SPECTRA = {"cpu": 500, "cuda": 4096}
GROUP_FILES = 64  # three groups are open at once


@dataclass(frozen=True)
class _OpenJob:
    job: Job
    sources: Sources
    batch: Batch
    redrock_file: RedrockFile | None
    files: ExitStack


class Worker:
    """Plugins that are set up on `device`, and the state of a run that began at the Unix time `start_time`."""

    def __init__(self, plugins: Sequence[Plugin], device: str, start_time: float) -> None:
        self.plugins = [plugin.set_up(device) for plugin in plugins]
        self.group_spectra = GROUP_SPECTRA[device.partition(":")[0]]
        self.start_time, self.lookups = start_time, Lookups()
        self.prefetched_arms: list[str] = []  # those of which the plugins read most rows of the last file

    def run_jobs(self, jobs: list[Job]) -> Iterator[Counter[str] | BaseException]:
        """Yield each job's counts or its error, in order. Only the calling thread uses the plugins and the device."""
        groups = self._open_groups(jobs)
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            next_group: Future[list] = reader.submit(next, groups, [])
            writes: list[Future] = []
            while group := next_group.result():
                next_group = reader.submit(next, groups, [])
                opened = [each for each in group if isinstance(each, _OpenJob)]
                results = iter(run_plugins_on_group(self.plugins, [each.batch for each in opened]))
                self._choose_prefetched_arms(opened)
                previous, writes = (
                    writes,
                    [
                        writer.submit(self._write, each, next(results) if isinstance(each, _OpenJob) else each)
                        for each in group
                    ],
                )
                yield from (write.exception() or write.result() for write in previous)
            yield from (write.exception() or write.result() for write in writes)

    def _open_groups(self, jobs: list[Job]) -> Iterator[list[_OpenJob | Exception]]:
        group: list[_OpenJob | Exception] = []
        spectrum_count = 0
        for job in jobs:
            try:
                group.append(opened := self._open(job))
            except Exception as error:
                group.append(error)
                continue
            spectrum_count += len(opened.batch)
            # Jobs come largest first. A gzipped coadd occupies $TMPDIR while it is open.
            is_full = spectrum_count + len(opened.batch) > self.group_spectra or len(group) >= GROUP_FILES
            if is_full or job.inputs.coadd.suffix == ".gz":
                yield group
                group, spectrum_count = [], 0
        yield group

    def _open(self, job: Job) -> _OpenJob:
        sources = job.find_sources(self.lookups)  # before reading, so that an input which changes meanwhile is stale
        with ExitStack() as files:
            batch, redrock_file = files.enter_context(open_batch(job.inputs.coadd, job.inputs.redrock))
            if not len(batch):
                raise InputError(f"{job.inputs.redrock or job.inputs.coadd}: has no targets")
            if isinstance(batch.spectra.source, FileReader):
                batch.spectra.source.prefetch(self.prefetched_arms)
            return _OpenJob(job, sources, batch, redrock_file, files.pop_all())

    def _choose_prefetched_arms(self, opened: list[_OpenJob]) -> None:
        if opened and isinstance(reader := opened[-1].batch.spectra.source, FileReader):
            self.prefetched_arms = [
                arm for arm, count in reader.row_counts.items() if 2 * count > len(opened[-1].batch)
            ]

    def _write(self, opened: _OpenJob | Exception, results: PluginResults | Exception) -> Counter[str]:
        if isinstance(opened, Exception):
            raise opened
        with opened.files:
            if isinstance(results, Exception):
                raise results
            arguments = opened.sources, opened.batch, opened.redrock_file, results
            return opened.job.write(*arguments, self.lookups, self.start_time)

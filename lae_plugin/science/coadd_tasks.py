"""What `audit` and `success` share: a task for each coadd on cores or MPI ranks, and one output directory."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lae_plugin.detect.model_paths import compute_model_checksum
from lae_plugin.pipeline.priors import load_priors
from lae_plugin.pipeline.stage import LaePipeline
from lae_plugin.science.run_inputs import find_inputs
from lae_plugin.settings import Settings
from redrock_hooks.driver.discovery import InputFiles
from redrock_hooks.errors import InputError, UsageError
from redrock_hooks.io.coadd import prefetch_coadd
from redrock_hooks.parallel.executor import stream_files
from redrock_hooks.parallel.mpi import Comm, is_root, run_on_all_ranks, run_on_root

log = logging.getLogger(__name__)

Inputs = str | Path | Iterable[str | Path]


@dataclass
class CoaddTasks:
    """The coadds to process with their sizes in bytes, their settings, and on rank 0 the error of each that failed."""

    sizes: dict[InputFiles, int]
    settings: Settings
    comm: Comm
    failed: dict[str, str | None] = field(default_factory=dict)

    @classmethod
    def find(cls, inputs: Inputs, settings: Settings | None, comm: Comm) -> "CoaddTasks":
        """Search `inputs` on rank 0. A missing file is listed, and fails when it is read."""

        def search_inputs() -> tuple[dict[InputFiles, int], Settings]:
            paths = list(map(Path, [inputs] if isinstance(inputs, str | Path) else inputs))
            found, run_settings = find_inputs(paths, settings or Settings())
            return {files: 1 + (files.coadd.is_file() and files.coadd.stat().st_size) for files in found}, run_settings

        return cls(*run_on_root(comm, search_inputs), comm)

    def run[R](
        self,
        task: Callable[[LaePipeline, InputFiles], R],
        consume: Callable[[Iterator[tuple[Path, R]]], None],
        device: str,
        label: str,
    ) -> None:
        """Call `task` on each coadd, and on rank 0 pass `consume` each path and result as it arrives.

        All ranks must call this. Raises InputError if every file failed.
        """
        results = stream_files(
            task,
            list(self.sizes),
            setup=lambda device: LaePipeline.load(self.settings, device),
            costs=list(self.sizes.values()),
            prefetch=lambda files: prefetch_coadd(files.coadd),
            device=device,
            comm=self.comm,
            label=label,
        )

        def iterate_values() -> Iterator[tuple[Path, R]]:
            for _, result in results:
                if result.value is None:
                    log.error("%s", result.error)
                    self.failed[str(result.item)] = result.error
                else:
                    yield result.item.coadd, result.value

        def receive() -> None:
            try:
                if is_root(self.comm):
                    consume(iterate_values())
            except Exception:
                if self.comm is not None:
                    sum(1 for _ in results)  # the other ranks block until their results are received
                raise
            sum(1 for _ in results)
            if len(self.failed) == len(self.sizes):
                raise InputError(f"no input can be used; the first: {self.failed[min(self.failed)]}")

        run_on_all_ranks(self.comm, receive)

    def describe(self, seed: int) -> dict[str, Any]:
        """Return the settings and the outcome of the files, in JSON types."""
        settings = self.settings
        priors, prior_table = settings.priors, load_priors(settings.priors)
        recorded = {
            **{name: getattr(settings, name) for name in ("threshold", "rate", "delta_v", "select")},
            "model": str(settings.model),
            "checksum": compute_model_checksum(settings.model),
            "priors": None if priors is None else str(priors) if isinstance(priors, str | Path) else "table",
            "priors_checksum": prior_table.checksum if prior_table else "",
            "z_range": list(settings.z_range),
            "seed": seed,
        }
        failed = dict(sorted(self.failed.items()))
        return {"settings": recorded, "files": len(self.sizes) - len(failed), "failed": failed}


def prepare_output_directory(directory: Path, names: Sequence[str], is_previous_output: Callable[[], bool]) -> None:
    """Create `directory`. Raises UsageError if it holds one of the files `names` that this command did not write."""
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"{directory} is not a directory")
    if existing := [directory / name for name in names if (directory / name).exists()]:
        try:
            can_replace = is_previous_output()
        except InputError:
            can_replace = False
        if not can_replace:
            raise UsageError(f"{existing[0]} exists and is not this command's output; choose another directory")
    directory.mkdir(parents=True, exist_ok=True)

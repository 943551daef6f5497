"""The inputs of the figures and the page."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from astropy.table import Table

from lae_plugin.run_outputs import RunOutputs
from lae_plugin.science.stack.build import RestFrame
from lae_plugin.sidecar import Sidecar, read_sidecar
from redrock_hooks.errors import InputError
from redrock_hooks.parallel.executor import map_files


@dataclass(frozen=True)
class ReportInputs:
    """A run's output directory, its catalog, and the rest-frame spectrum of each catalog row.

    A figure that lacks its inputs raises InputError, whose message the page shows instead.
    """

    outdir: Path
    run_outputs: RunOutputs
    catalog: Table
    rest_frames: Sequence[RestFrame | None]

    @property
    def title(self) -> str:
        return self.outdir.resolve().name

    def get_lae_rows(self, include_kept: bool = False) -> np.ndarray:
        """Return the indices of the catalog's LAEs, one for each target; by default without blends (RR_KEPT)."""
        is_lae = self.catalog["PRIMARY"] & (self.catalog["CLASS"] == "LAE")
        rows = np.flatnonzero(is_lae & (include_kept | ~self.catalog["RR_KEPT"]))
        if not rows.size:
            raise InputError("the run found no LAE" + (" but those with Redrock's fit kept" if is_lae.any() else ""))
        return rows

    def read_all_files(self, read_rows: Callable[[Sidecar], np.ndarray]) -> tuple[np.ndarray, str]:
        """Concatenate the rows that `read_rows` returns for every sidecar. The string reports failed files, if any."""
        paths = self.run_outputs.sidecar_paths
        results = map_files(lambda _, path: read_rows(read_sidecar(path)), paths, label="Targets")
        errors = [result.error for result in results if result.error]
        if len(errors) == len(results):
            raise InputError(errors[0])
        warning = f" {len(errors)} of {len(results)} files are omitted, for example {errors[0]}." if errors else ""
        return np.concatenate([result.value for result in results if result.value is not None]), warning

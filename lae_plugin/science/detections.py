"""Iteration over a run's LAEs and AGN, file by file, with their spectra."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from pathlib import Path

import numpy as np

from lae_plugin.common.overwrite import check_output
from lae_plugin.detect.grid import ARM_PIXELS, ARM_SLICES, MERGED_WAVE, align_to_grid, find_good_pixels
from lae_plugin.run_outputs import find_run_outputs
from lae_plugin.sidecar import Sidecar, read_sidecar
from redrock_hooks.errors import InputError
from redrock_hooks.io.coadd import Coadd
from redrock_hooks.io.redrock import read_redrock
from redrock_hooks.io.targetids import match_targetids
from redrock_hooks.parallel.executor import map_files

CLASSES = "LAE", "AGN"
CHUNK_SIZE = 500  # detections
MAX_SPECTRA_IN_MEMORY = 500_000  # detections, for a command that keeps their spectra; DR1 has about 30,000

RowSelector = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class DetectionChunk:
    """Up to `CHUNK_SIZE` LAEs and AGN of one file. Each array has a row for each.

    Attributes
    ----------
    sidecar : Sidecar
        The whole file.
    name : str
        Its path relative to the run's directory.
    rows : ndarray
        Indices of the detections in ``sidecar.table``.
    redrock : ndarray or None
        Redrock's original rows; None if the run had no redrock file.
    coadd : Coadd
        Their spectra, readable only during the callback of `map_detections`.
    flux, ivar : ndarray, shape (n, MERGED_WAVE.size)
        The merged arms, not corrected for dust. `ivar` is 0 in bad pixels.
    """

    sidecar: Sidecar
    name: str
    rows: np.ndarray
    redrock: np.ndarray | None
    coadd: Coadd
    flux: np.ndarray
    ivar: np.ndarray

    @property
    def table(self) -> np.ndarray:
        """The sidecar's rows."""
        return self.sidecar.table[self.rows]

    @property
    def fibermap(self) -> np.ndarray:
        return self.coadd.fibermap

    def take(self, indices: np.ndarray) -> "DetectionChunk":
        """Return the rows of this chunk at `indices`."""
        redrock = None if self.redrock is None else self.redrock[indices]
        spectra = self.coadd.take(indices), self.flux[indices], self.ivar[indices]
        return DetectionChunk(self.sidecar, self.name, self.rows[indices], redrock, *spectra)


def is_detection(table: np.ndarray) -> np.ndarray:
    """Return True for the LAEs and AGN of a sidecar's table."""
    return np.isin(table["CLASS"], CLASSES)


def map_detections[R](
    outdir: str | Path,
    function: Callable[[DetectionChunk], R],
    keeps_spectra: bool = False,
    *,
    sidecar_paths: Sequence[Path] | None = None,
    select: RowSelector = is_detection,
) -> list[R]:
    """Call `function` on all detections under `outdir`, on this machine's cores; return its values in file order.

    `sidecar_paths` defaults to those of a complete run. `select` returns a mask of a sidecar's rows, which must have
    a Z_LYA. Raises InputError if any file cannot be used, or if `keeps_spectra` is true and there are more than
    `MAX_SPECTRA_IN_MEMORY` rows. All sidecars are validated before any coadd is read.
    """
    paths = find_run_outputs(outdir).sidecar_paths if sidecar_paths is None else sidecar_paths
    root = Path(outdir) if Path(outdir).is_dir() else Path(outdir).parent
    counts = map_or_raise(paths, lambda path: _select_rows(read_sidecar(path), select).size, "Checking")
    if keeps_spectra and sum(counts) > MAX_SPECTRA_IN_MEMORY:
        raise InputError(
            f"{outdir}: {sum(counts):,} detections are over the limit of {MAX_SPECTRA_IN_MEMORY:,}; give a subdirectory"
        )
    paths = list(compress(paths, counts))
    parts = map_or_raise(paths, lambda path: [function(part) for part in _read_chunks(path, root, select)], "Reading")
    return [value for values in parts for value in values]


def check_run_output(path: str | Path, sidecar_paths: Sequence[Path], *inputs: Path | None, overwrite: bool) -> None:
    """Raise UsageError if `path` exists without `overwrite`, or is one of `inputs` or a file of the run."""

    def list_sources(sidecar_path: Path) -> list[Path | None]:
        sidecar = read_sidecar(sidecar_path)
        return [sidecar_path, sidecar.redrock, *sidecar.coadds]

    if overwrite and Path(path).exists():
        inputs += tuple(chain.from_iterable(map_or_raise(sidecar_paths, list_sources, "Checking")))
    check_output(path, *filter(None, inputs), overwrite=overwrite)


def merge_arms(flux: np.ndarray, ivar: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Convert spectra on WAVE to MERGED_WAVE, with weighted means where the arms overlap."""
    ivar = np.where(find_good_pixels(flux, ivar), ivar, 0)
    weighted, weight = np.zeros((2, len(flux), MERGED_WAVE.size), "f4")
    for arm, pixels in ARM_SLICES.items():
        weighted[:, ARM_PIXELS[arm]] += flux[:, pixels] * ivar[:, pixels]
        weight[:, ARM_PIXELS[arm]] += ivar[:, pixels]
    return np.divide(weighted, weight, out=weighted, where=weight > 0), weight


def map_or_raise[R](paths: Sequence[Path], function: Callable[[Path], R], label: str) -> list[R]:
    """Return `function` of each path, computed on this machine's cores. Raises InputError if any file fails."""
    results = map_files(lambda _, path: function(path), paths, label=label)
    if errors := [result.error for result in results if result.error]:
        others = f" ({len(errors)} of {len(paths)} files cannot be used)" if len(errors) > 1 else ""
        raise InputError(f"{errors[0]}{others}")
    return [result.value for result in results if result.value is not None]


def _select_rows(sidecar: Sidecar, select: RowSelector) -> np.ndarray:
    detected = np.flatnonzero(select(sidecar.table))
    table = sidecar.table[detected]
    z_lya, z_sys = table["Z_LYA"], table["Z_SYS"][is_detection(table)]
    if not (((z_lya > 1) & (z_lya < 8)).all() and ((z_sys > 0) & (z_sys < 9)).all()):
        raise InputError(f"{sidecar.path}: corrupt: a detection's redshift does not put Lya in the spectrum")
    if detected.size and (missing := [coadd for coadd in sidecar.coadds if not coadd.is_file()]):
        raise InputError(
            f"{sidecar.path}: its coadd {missing[0]} has moved or is gone; "
            "run `rrlae run` on the coadds where they are now, or put a link to each beside its lae file"
        )
    return detected


def _read_chunks(path: Path, root: Path, select: RowSelector) -> Iterator[DetectionChunk]:
    sidecar = read_sidecar(path)
    detected, redrock = _select_rows(sidecar, select), _read_redrock_rows(sidecar)
    with sidecar.open_spectra() as spectra:
        for start in range(0, detected.size, CHUNK_SIZE):
            rows = detected[start : start + CHUNK_SIZE]
            flux, ivar = merge_arms(*align_to_grid(spectra, rows))
            fits = None if redrock is None else redrock[rows]
            yield DetectionChunk(sidecar, str(path.relative_to(root)), rows, fits, spectra.take(rows), flux, ivar)


def _read_redrock_rows(sidecar: Sidecar) -> np.ndarray | None:
    if sidecar.redrock is None:
        return None
    original = read_redrock(sidecar.redrock).original
    rows = match_targetids(sidecar.table["TARGETID"], original["TARGETID"])
    if (rows < 0).any():
        raise InputError(f"{sidecar.redrock}: lacks targets of {sidecar.path.name}; run `rrlae run` again")
    return original[rows]

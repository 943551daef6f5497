"""DESI spectra whose arms are read on demand, and only for the requested rows."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from redrock_hooks.errors import InputError
from redrock_hooks.io.fits import translate_read_errors
from redrock_hooks.io.hdus import FitsFile, open_hdus
from redrock_hooks.io.images import Image, is_image

ARMS = "B", "R", "Z"
ARM_RANGES = {"B": (3600.0, 5800.0), "R": (5760.0, 7620.0), "Z": (7520.0, 9824.0)}  # Angstrom, first and last pixel
ARM_BOUNDARIES = {"B": (0.0, 5780.4), "R": (5780.4, 7570.0), "Z": (7570.0, np.inf)}  # the middles of the overlaps
MERGED_BANDS = "BRZ", "BR", "RZ", "BZ"  # as `desispec.coaddition.coadd_cameras` names them
MAX_PIXELS, MAX_DIAGONALS = 20_000, 51  # of a band; DESI's have under 8,000 and 11
Rows = np.ndarray | slice | Sequence[int] | None


@dataclass(frozen=True)
class Arm:
    """One camera's spectra. Masked pixels have no weight; NaN and negative values are left as they are."""

    wave: np.ndarray  # (npix,) float64, Angstrom in vacuum
    flux: np.ndarray  # (n, npix) float32, 1e-17 erg/s/cm2/A
    ivar: np.ndarray  # (n, npix) float32


class SpectraReader(Protocol):
    """Where a `Coadd` gets its pixels. Both methods return new arrays, or None for an absent arm."""

    def arm(self, name: str, rows: np.ndarray) -> Arm | None: ...

    def resolution(self, name: str, rows: np.ndarray) -> np.ndarray | None: ...


@dataclass(frozen=True, eq=False)
class Coadd:
    """A view of some spectra, from `open_coadd` or `Coadd.from_desispec`.

    Attributes
    ----------
    path : Path or None
        The file, if there is one.
    header : mapping
        Its primary header.
    fibermap : ndarray
        A structured array, one row per spectrum, in which only TARGETID is guaranteed to be present.
    """

    path: Path | None
    header: Mapping[str, Any]
    fibermap: np.ndarray
    source: SpectraReader
    source_rows: np.ndarray

    @classmethod
    def from_desispec(cls, spectra: Any) -> Coadd:
        """Wrap a `desispec.spectra.Spectra`, which is never changed."""
        fibermap = np.asarray(spectra.fibermap)
        # astropy keeps text as bytes; fitsio, and so every other Coadd, as str.
        columns = [(name, code.replace("|S", "U"), *shape) for name, code, *shape in fibermap.dtype.descr]
        fibermap = fibermap.astype(columns)
        bands = [band.upper() for band in spectra.bands]
        if not {*ARMS, *MERGED_BANDS}.intersection(bands):
            raise InputError(f"the spectra must have the bands b, r and z, or brz; got {spectra.bands}")
        source = _present_as_arms(_MemoryReader(spectra), bands)
        return cls(None, spectra.meta or {}, fibermap, source, np.arange(len(fibermap)))

    def __len__(self) -> int:
        return len(self.fibermap)

    def arm(self, name: str, rows: Rows = None) -> Arm | None:
        """Read camera "B", "R" or "Z"; None if the file lacks it."""
        return self.source.arm(name, self._locate(rows))

    def resolution(self, name: str, rows: Rows = None) -> np.ndarray | None:
        """Read the diagonals of the resolution matrices, shape (n, ndiag, npix); None if the file lacks them."""
        return self.source.resolution(name, self._locate(rows))

    def take(self, rows: np.ndarray | slice) -> Coadd:
        """Return a view of the given rows. Nothing is read."""
        return replace(self, fibermap=self.fibermap[rows], source_rows=self.source_rows[rows])

    def _locate(self, rows: Rows) -> np.ndarray:
        return self.source_rows if rows is None else self.source_rows[rows]


@contextmanager
def open_coadd(path: str | Path) -> Iterator[Coadd]:
    """Open a ``coadd-*`` or ``spectra-*`` file. Raises `InputError` if it is unusable."""
    path = Path(path)
    with open_hdus(path) as file:
        fibermap = file.read_target_table("FIBERMAP")
        with translate_read_errors(path):
            reader = FileReader(file, len(fibermap))
        source = _present_as_arms(reader, list(reader.waves))
        yield Coadd(path, file.hdus[0].header, fibermap, source, np.arange(len(fibermap)))


def prefetch_coadd(path: Path, arms: Iterable[str] = ARMS) -> None:
    """Pull the flux, ivar and mask of some arms into the page cache, without holding the GIL meanwhile."""
    if path.suffix != ".gz":
        with suppress(InputError), open_coadd(path) as coadd:
            if isinstance(coadd.source, FileReader):
                coadd.source.prefetch(arms)


def _present_as_arms(source: SpectraReader, bands: Sequence[str]) -> SpectraReader:
    merged = [band for band in MERGED_BANDS if band in bands]
    return _MergedBandReader(source, merged[0]) if merged and set(ARMS).isdisjoint(bands) else source


class _MergedBandReader:
    """One merged band, cut into arms. A pixel in the overlap of two arms has weight in only one of them."""

    def __init__(self, source: SpectraReader, band: str) -> None:
        self.source, self.band = source, band
        self.pixels = {band: slice(None)}
        empty = source.arm(band, np.arange(0))
        assert empty is not None
        for name in band:
            start, stop = np.searchsorted(empty.wave, np.add(ARM_RANGES[name], [-0.01, 0.01]))
            if stop > start:
                self.pixels[name] = slice(start, stop)

    def arm(self, name: str, rows: np.ndarray) -> Arm | None:
        if not (pixels := self.pixels.get(name)) or (merged := self.source.arm(self.band, rows)) is None:
            return None
        wave, flux, ivar = (values[..., pixels].copy() for values in (merged.wave, merged.flux, merged.ivar))
        for other in set(self.band) - set(name):
            ivar[:, slice(*np.searchsorted(wave, ARM_BOUNDARIES[other]))] = 0
        return Arm(wave, flux, ivar)

    def resolution(self, name: str, rows: np.ndarray) -> np.ndarray | None:
        if not (pixels := self.pixels.get(name)) or (diagonals := self.source.resolution(self.band, rows)) is None:
            return None
        return diagonals[..., pixels].copy()


class _MemoryReader:
    def __init__(self, spectra: Any) -> None:
        self.spectra, self.bands = spectra, {band.upper(): band for band in spectra.bands}

    def arm(self, name: str, rows: np.ndarray) -> Arm | None:
        spectra, band = self.spectra, self.bands.get(name)
        if band is None:
            return None
        with np.errstate(over="ignore", invalid="ignore"):
            flux, ivar = (np.asarray(pixels[band][rows], "f4") for pixels in (spectra.flux, spectra.ivar))
        if spectra.mask:
            ivar[spectra.mask[band][rows] != 0] = 0
        return Arm(np.asarray(spectra.wave[band], "f8"), flux, ivar)

    def resolution(self, name: str, rows: np.ndarray) -> np.ndarray | None:
        diagonals = (self.spectra.resolution_data or {}).get(self.bands.get(name))
        return None if diagonals is None else diagonals[rows].astype("f4")


class FileReader:
    """The bands of an open file. `row_counts` has the number of rows read so far from each."""

    def __init__(self, file: FitsFile, row_count: int) -> None:
        self.path = path = file.path
        self.row_counts: Counter[str] = Counter()
        hdus = [hdu for name, hdu in file.named.items() if re.match("[BRZ]+_", name) and is_image(hdu)]
        self.images = {hdu.name: Image(file, hdu) for hdu in hdus}
        bands = {name.partition("_")[0] for name in self.images}
        if not (names := [name for name in (*ARMS, *MERGED_BANDS) if name in bands]):
            raise InputError(f"{path}: holds no spectra of the cameras B, R or Z, nor a merged band BRZ")
        self.waves = {}
        for name in names:
            self._check_shapes(name, row_count)
            image = self.images[f"{name}_WAVELENGTH"]
            self.waves[name] = image.read_values(np.arange(image.shape[0]), "f8")
        for name, wave in self.waves.items():
            if not np.isfinite(wave).all() or not (wave[1:] > wave[:-1]).all():
                raise InputError(f"{path}: {name}_WAVELENGTH is not strictly increasing")

    def _check_shapes(self, name: str, row_count: int) -> None:
        """Raise unless the arm's images agree with each other and with the fibermap."""
        for suffix in "WAVELENGTH", "FLUX", "IVAR":
            if f"{name}_{suffix}" not in self.images:
                raise InputError(f"{self.path}: has no image {name}_{suffix}")
        grid = self.images[f"{name}_WAVELENGTH"].shape
        if len(grid) != 1 or not 0 < grid[0] <= MAX_PIXELS:
            raise InputError(f"{self.path}: {name}_WAVELENGTH has shape {grid}, not 1 to {MAX_PIXELS:,} pixels")
        for suffix, ndim in ("FLUX", 2), ("IVAR", 2), ("MASK", 2), ("RESOLUTION", 3):
            if f"{name}_{suffix}" in self.images:
                shape = self.images[f"{name}_{suffix}"].shape
                if len(shape) != ndim or (shape[0], shape[-1]) != (row_count, *grid):
                    raise InputError(
                        f"{self.path}: {name}_{suffix} has shape {shape}, not {row_count} rows of {grid[0]}"
                    )
                if ndim == 3 and not (shape[1] % 2 and shape[1] <= MAX_DIAGONALS):
                    raise InputError(
                        f"{self.path}: {name}_{suffix} needs an odd number of diagonals to {MAX_DIAGONALS}"
                    )

    def arm(self, name: str, rows: np.ndarray) -> Arm | None:
        if name not in self.waves:
            return None
        self.row_counts[name] += len(rows)
        with translate_read_errors(self.path):
            flux, ivar = (self.images[f"{name}_{suffix}"].read_values(rows) for suffix in ("FLUX", "IVAR"))
            if mask := self.images.get(f"{name}_MASK"):
                ivar[mask.read_nonzero(rows)] = 0
        return Arm(self.waves[name], flux, ivar)

    def resolution(self, name: str, rows: np.ndarray) -> np.ndarray | None:
        with translate_read_errors(self.path):
            return image.read_values(rows) if (image := self.images.get(f"{name}_RESOLUTION")) else None

    def prefetch(self, arms: Iterable[str]) -> None:
        """Pull the flux, ivar and mask of `arms` into the page cache."""
        with translate_read_errors(self.path):
            for name in (f"{arm}_{suffix}" for arm in arms for suffix in ("FLUX", "IVAR", "MASK")):
                if image := self.images.get(name):
                    image.prefetch()

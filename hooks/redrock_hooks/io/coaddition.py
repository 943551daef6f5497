"""Finding the spectrum of each TARGETID, which may mean coadding exposures from several files."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from redrock_hooks.errors import InputError
from redrock_hooks.io.coadd import ARM_RANGES, Arm, Coadd, SpectraReader
from redrock_hooks.io.joining import JoinedReader
from redrock_hooks.io.targetids import count_occurrences, match_targetids

COSMICS_NSIG = 4.0  # the outlier rejection of DESI's productions
CHUNK_SIZE = 200  # targets that are coadded together


def has_exposure_rows(coadd: Coadd) -> bool:
    """Whether each row is one exposure, as in a ``spectra-*`` file."""
    return "EXPID" in (coadd.fibermap.dtype.names or ())


def select_spectra(targetids: np.ndarray, coadds: Sequence[Coadd], fibermap: np.ndarray | None = None) -> Coadd:
    """Return one spectrum for each of `targetids`, in their order. Nothing is read yet.

    Exposures, and the spectra of a target that has more of them than entries in `targetids`, are coadded by desispec.
    `fibermap` describes the targets; by default it is coadded from the first coadd's.
    """
    first = coadds[0]
    available = np.concatenate([coadd.fibermap["TARGETID"] for coadd in coadds])
    has_surplus = count_occurrences(targetids, available) > count_occurrences(targetids, targetids)
    needs_coaddition = has_surplus.any() or any(map(has_exposure_rows, coadds))
    if fibermap is None:
        fibermap = _coadd_fibermap(first.fibermap) if has_exposure_rows(first) else first.fibermap
    rows, fibermap_rows = match_targetids(targetids, available), match_targetids(targetids, fibermap["TARGETID"])
    if (missing := targetids[(rows < 0) | (fibermap_rows < 0)]).size:
        raise InputError(f"{first.path}: has no spectrum of TARGETID {missing[0]} ({missing.size} such)")
    selected = replace(first, fibermap=fibermap[fibermap_rows])
    if not needs_coaddition and len(coadds) == 1:
        return replace(selected, source_rows=first.source_rows[rows])
    if not needs_coaddition:
        return replace(selected, source=JoinedReader(coadds), source_rows=rows)
    order = np.argsort(available, kind="stable")
    starts, ends = (np.searchsorted(available[order], targetids, side) for side in ("left", "right"))
    groups = [order[starts[i] : ends[i]] if has_surplus[i] else rows[i : i + 1] for i in range(len(rows))]
    fiber_status = np.concatenate([_get_fiber_status(coadd.fibermap) for coadd in coadds])
    reader = _CoaddingReader(JoinedReader(coadds), groups, fiber_status)
    return replace(selected, source=reader, source_rows=np.arange(len(rows)))


def _get_fiber_status(fibermap: np.ndarray) -> np.ndarray:
    names = [name for name in ("FIBERSTATUS", "COADD_FIBERSTATUS") if name in (fibermap.dtype.names or ())]
    return fibermap[names[0]].astype("i8") if names else np.zeros(len(fibermap), "i8")


def _coadd_fibermap(exposures: np.ndarray) -> np.ndarray:
    """Return each target's first usable row, with its status and target bits combined as by `coadd_fibermap`.

    That function of desispec takes time quadratic in the number of targets.
    """
    from desispec.coaddition import use_for_coadd

    status = _get_fiber_status(exposures)
    is_usable = np.any([use_for_coadd(status, band) for band in "brz"], axis=0)
    order = np.lexsort([~is_usable, exposures["TARGETID"]])
    exposures, status, is_usable = exposures[order], status[order], is_usable[order]
    starts = np.unique(exposures["TARGETID"], return_index=True)[1]
    fibermap, names = exposures[starts], exposures.dtype.names or ()
    for name in (name for name in names if name.endswith("_TARGET") and exposures.dtype[name].kind in "iu"):
        fibermap[name] = np.bitwise_or.reduceat(exposures[name], starts)
    if "FIBERSTATUS" in names and "COADD_FIBERSTATUS" not in names:
        common_bits = np.bitwise_and.reduceat(np.where(is_usable, status, -1), starts)
        fibermap["FIBERSTATUS"] = np.where(is_usable[starts], common_bits, np.bitwise_or.reduceat(status, starts))
        descriptions = fibermap.dtype.descr
        return fibermap.view([("COADD_" * (name == "FIBERSTATUS") + name, *rest) for name, *rest in descriptions])
    return fibermap


class _CoaddingReader:
    """desispec's coadds of `groups` of rows of `source`."""

    def __init__(self, source: SpectraReader, groups: list[np.ndarray], fiber_status: np.ndarray) -> None:
        self.source, self.groups, self.fiber_status = source, groups, fiber_status

    def arm(self, name: str, rows: np.ndarray) -> Arm | None:
        if (empty := self.source.arm(name, rows[:0])) is None:
            return None
        flux, ivar = np.empty((2, len(rows), empty.wave.size), "f4")
        for chunk, band, spectra in self._coadd_chunks(name, rows, with_resolution=False):
            flux[chunk], ivar[chunk] = spectra.flux[band], spectra.ivar[band]
        return Arm(empty.wave, flux, ivar)

    def resolution(self, name: str, rows: np.ndarray) -> np.ndarray | None:
        if (empty := self.source.resolution(name, rows[:0])) is None:
            return None
        diagonals = np.empty((len(rows), *empty.shape[1:]), "f4")
        for chunk, band, spectra in self._coadd_chunks(name, rows, with_resolution=True):
            diagonals[chunk] = spectra.resolution_data[band]
        return diagonals

    def _coadd_chunks(self, name: str, rows: np.ndarray, with_resolution: bool) -> Iterator[tuple[slice, str, Any]]:
        from astropy.table import Table
        from desispec.coaddition import coadd
        from desispec.spectra import Spectra

        band = name[0].lower()
        for start in range(0, len(rows), CHUNK_SIZE):
            chunk = slice(start, start + CHUNK_SIZE)
            groups = [self.groups[row] for row in rows[chunk]]
            members = np.concatenate(groups)
            arm = self.source.arm(name, members)
            assert arm is not None
            # desispec would propagate a NaN from a pixel without weight.
            is_good = np.isfinite(arm.flux) & np.isfinite(arm.ivar) & (arm.ivar > 0)
            flux, ivar = ({band: np.where(is_good, values, 0)} for values in (arm.flux, arm.ivar))
            group_indices = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
            fibermap = Table({"TARGETID": group_indices, "FIBERSTATUS": self.fiber_status[members]})
            diagonals = {band: self.source.resolution(name, members)} if with_resolution else None
            # desispec needs only the even spacing, but rejects a grid that is cut short.
            wave = np.linspace(*ARM_RANGES[name[0]], arm.wave.size)
            with _silence_desispec(), np.errstate(all="ignore"):
                spectra = Spectra([band], {band: wave}, flux, ivar, None, diagonals, fibermap, single=True)
                coadd(spectra, cosmics_nsig=COSMICS_NSIG)
            yield chunk, band, spectra


@contextmanager
def _silence_desispec() -> Iterator[None]:
    """Drop the line that desispec prints for each rejected outlier."""
    from desiutil.log import get_logger

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    get_logger().addFilter(is_error)
    try:
        yield
    finally:
        get_logger().removeFilter(is_error)

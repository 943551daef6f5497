"""The fiber, the exposures and the effective exposure time of each spectrum, from a coadd's other tables."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from redrock_hooks.io.fits import open_fits, read_target_table, translate_read_errors
from redrock_hooks.io.targetids import match_targetids

SECONDS_PER_TSNR2_LRG = 12.15  # defines EFFTIME_SPEC in desispec.scripts.zcatalog


def read_fibers(path: Path, fibermap: np.ndarray) -> np.ndarray:
    """Return each target's fiber, or -1. A healpix coadd lists fibers by exposure; that of the first is returned."""
    if "FIBER" in (fibermap.dtype.names or ()):
        return fibermap["FIBER"]
    if (exposures := _read_exposure_column(path, "FIBER")) is None:
        return np.full(len(fibermap), -1)
    return np.append(exposures["FIBER"], -1)[match_targetids(fibermap["TARGETID"], exposures["TARGETID"])]


def read_expid_ranges(path: Path, targetids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and the highest EXPID of each target's exposures, or 0 where the coadd lists none."""
    if (exposures := _read_exposure_column(path, "EXPID")) is None:
        return np.zeros(len(targetids), "i4"), np.zeros(len(targetids), "i4")
    exposures, (unique, inverse) = np.sort(exposures, order="EXPID"), np.unique(targetids, return_inverse=True)
    first, last = (
        np.append(rows["EXPID"], 0)[match_targetids(unique, rows["TARGETID"])[inverse]]
        for rows in (exposures, exposures[::-1])
    )
    return first, last


def _read_exposure_column(path: Path, name: str) -> np.ndarray | None:
    """Return TARGETID and the column `name` of EXP_FIBERMAP, or None if the coadd lacks it."""
    with open_fits(path) as (hdus, _), translate_read_errors(path):
        if "EXP_FIBERMAP" not in hdus or name not in hdus["EXP_FIBERMAP"].get_colnames():
            return None
        return read_target_table(path, hdus, "EXP_FIBERMAP", ["TARGETID", name])


def read_effective_times(paths: Sequence[Path], targetids: np.ndarray) -> np.ndarray:
    """Return EFFTIME_SPEC in seconds, summed over each target's rows in `paths`. NaN if a file lacks TSNR2_LRG."""
    unique, inverse = np.unique(targetids, return_inverse=True)
    total = np.zeros(unique.size)
    for path in paths:
        with open_fits(path) as (hdus, _), translate_read_errors(path):
            if "SCORES" not in hdus or "TSNR2_LRG" not in hdus["SCORES"].get_colnames():
                return np.full(len(targetids), np.nan)
            # SCORES is row-matched to FIBERMAP, and does not always have TARGETID.
            listed, tsnr2 = hdus["FIBERMAP"].read_column("TARGETID"), hdus["SCORES"].read_column("TSNR2_LRG")
        if tsnr2.shape != listed.shape:
            return np.full(len(targetids), np.nan)
        indices = match_targetids(listed, unique)
        total += np.bincount(indices[indices >= 0], tsnr2[indices >= 0], unique.size)
    return SECONDS_PER_TSNR2_LRG * total[inverse]

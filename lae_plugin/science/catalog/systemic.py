"""A systemic redshift for each LAE, from the relation between its width and its offset that a stack measures."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from astropy.table import Table

from lae_plugin.common.redshift import compute_systemic_redshift
from lae_plugin.constants import C_KMS
from lae_plugin.science.catalog.line_profile import Measurement
from redrock_hooks.errors import InputError
from redrock_hooks.io.fits import open_fits, translate_read_errors

RESIDUAL_SCATTER_KMS = 65.0  # of the offset between galaxies of the same width


class BinnedOffsets(NamedTuple):
    """The bins of a stack by FWHM whose mean offset was measured, in km/s. A stack of format 1 has no `median`."""

    low: np.ndarray
    high: np.ndarray
    median: np.ndarray | None
    delta_v: np.ndarray
    delta_v_err: np.ndarray


def read_binned_offsets(path: Path) -> BinnedOffsets:
    """Read the output of ``rrlae stack --by FWHM``. Raises InputError unless two bins have an offset."""
    with open_fits(path) as (hdus, _), translate_read_errors(path):
        header = hdus["BINS"].read_header() if "BINS" in hdus and "OFFSETS" in hdus else {}
        if "STACKVER" not in header or (header.get("BY"), header.get("CLASS")) != ("FWHM", "LAE"):
            raise InputError(f"{path}: is not a stack of LAEs by FWHM; make one with `rrlae stack OUTDIR --by FWHM`")
        bins, offsets = hdus["BINS"].read(), hdus["OFFSETS"].read()
        is_mean = np.char.strip(offsets["LINE"]) == "MEAN"
        offsets = offsets[is_mean & np.isfinite(offsets["DELTA_V"]) & (offsets["DELTA_V_ERR"] > 0)]
        bins = bins[offsets["BIN"]]
        if len(bins) < 2:
            raise InputError(f"{path}: {len(bins)} of its bins have an offset, and a line needs 2; use fewer --bins")
        median = bins["MEDIAN"] if "MEDIAN" in bins.dtype.names else None
        return BinnedOffsets(bins["LOW"], bins["HIGH"], median, offsets["DELTA_V"], offsets["DELTA_V_ERR"])


def compute_profile_redshifts(catalog: Table, offsets: BinnedOffsets) -> tuple[Measurement, np.ndarray]:
    """Fit the offset as a line in FWHM. Returns each LAE's systemic redshift, and the line's slope and intercept."""
    fwhm = np.where(catalog["CLASS"] == "LAE", catalog["FWHM"], np.nan)
    medians = offsets.median
    if medians is None:
        samples = [fwhm[(fwhm >= low) & (fwhm <= high)] for low, high in zip(offsets.low, offsets.high, strict=True)]
        if not all(sample.size for sample in samples):
            raise InputError("a stack of format 1 applies only to the run that it was made from; stack again")
        medians = np.array([np.median(sample) for sample in samples])
    line, covariance = np.polyfit(medians, offsets.delta_v, 1, w=1 / offsets.delta_v_err, cov="unscaled")
    chi2 = np.sum(((np.polyval(line, medians) - offsets.delta_v) / offsets.delta_v_err) ** 2)
    covariance *= max(chi2 / max(len(medians) - 2, 1), 1)

    design = np.column_stack([fwhm.clip(offsets.low.min(), offsets.high.max()), np.ones_like(fwhm)])
    variance = (
        RESIDUAL_SCATTER_KMS**2 + (design @ covariance * design).sum(1) + (line[0] * catalog["FWHM_ERR"].value) ** 2
    )
    z_lya = catalog["Z_LYA"].value
    error = np.hypot(np.sqrt(variance) / C_KMS * (1 + z_lya), catalog["Z_LYA_ERR"].value)
    return Measurement(compute_systemic_redshift(z_lya, design @ line), error), line

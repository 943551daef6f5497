"""The fit that replaces Redrock's in an LAE's row."""

import numpy as np
from numpy.typing import ArrayLike
from redrock.constants import min_deltachi2
from redrock.zwarning import ZWarningMask, badfit_mask

from lae_plugin.constants import C_KMS, DELTA_V_SCATTER_KMS
from lae_plugin.spectral_model.model import N_BASIS, SPECTYPE

# The ZWARN bits that describe a fit; the others describe the data. DESI uses 16 and 17 for a low DELTACHI2.
FIT_BITS = badfit_mask | ZWarningMask.SMALL_DELTA_CHI2 | ZWarningMask.RESERVED16 | ZWarningMask.RESERVED17


def make_replacement_fits(fits: np.ndarray, laes: np.ndarray, zwarn: np.ndarray) -> dict[str, ArrayLike]:
    """New values of the REDSHIFTS columns from the template's `fits`, the sidecar's rows and Redrock's ZWARN."""
    weak = np.where(fits["DELTACHI2"] < min_deltachi2, ZWarningMask.SMALL_DELTA_CHI2, 0)
    return {
        "Z": laes["Z_SYS"],
        "ZERR": np.hypot(laes["Z_LYA_ERR"], DELTA_V_SCATTER_KMS / C_KMS * (1 + laes["Z_LYA"])),
        "ZWARN": zwarn.astype("i8") & ~FIT_BITS | weak,
        "SPECTYPE": SPECTYPE,
        "SUBTYPE": "",
        "FITMETHOD": "PCA",
        "NCOEFF": N_BASIS,
        **{name: fits[name] for name in ("COEFF", "CHI2", "DELTACHI2", "NPIXELS")},
    }

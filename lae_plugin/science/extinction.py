"""Galactic dust, from the fibermap's EBV."""

import numpy as np
from astropy import units
from dust_extinction.parameter_averages import F99

from lae_plugin.detect.grid import MERGED_WAVE

R_V = 3.1
# A(wavelength) / E(B-V) on MERGED_WAVE, after Fitzpatrick (1999).
EXTINCTION = R_V * F99(Rv=R_V)(MERGED_WAVE * units.AA)


def compute_transmission(ebv: np.ndarray, wave: np.ndarray) -> np.ndarray:
    """Return the transmitted fraction at `wave`, in Angstrom; 1 where `ebv` is NaN. The two are broadcast."""
    return 10 ** (-0.4 * np.nan_to_num(ebv) * np.interp(wave, MERGED_WAVE, EXTINCTION))


def deredden_spectra(flux: np.ndarray, ivar: np.ndarray, ebv: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Correct `flux` and `ivar` on MERGED_WAVE for Galactic dust."""
    transmission = compute_transmission(ebv[:, None], MERGED_WAVE).astype("f4")
    return flux / transmission, ivar * transmission**2

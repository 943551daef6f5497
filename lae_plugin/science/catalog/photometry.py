"""Luminosities, and photometry from a fibermap, in which any column but TARGETID may be missing."""

import numpy as np
from astropy.cosmology import Planck18
from desiutil.dust import extinction_total_to_selective_ratio
from scipy.interpolate import CubicSpline

from lae_plugin.science.catalog.line_profile import Measurement

FLUX_TO_CGS = 1e-17
NANOMAGGY_MAG = 22.5
MAX_EBV = 10.0  # magnitudes: no extragalactic line is seen through more


def get_fibermap_floats(fibermap: np.ndarray, name: str) -> np.ndarray:
    """Return a numeric column, or NaN if a cut-down file lacks it."""
    return fibermap[name].astype(float) if name in (fibermap.dtype.names or ()) else np.full(len(fibermap), np.nan)


def get_reddening(fibermap: np.ndarray) -> np.ndarray:
    """Return E(B-V), or NaN where it is missing or out of range."""
    ebv = get_fibermap_floats(fibermap, "EBV")
    return np.where((ebv >= 0) & (ebv < MAX_EBV), ebv, np.nan)


def compute_magnitude(fibermap: np.ndarray, band: str, is_fiber: bool = False) -> Measurement:
    """Return the AB magnitude in G, R or Z, dereddened as in DESI's target selection, so that its color cuts apply."""
    prefix = "FIBERFLUX" if is_fiber else "FLUX"
    flux, ivar = (get_fibermap_floats(fibermap, f"{name}_{band}") for name in (prefix, f"{prefix}_IVAR"))
    flux, ivar = np.where(flux > 0, flux, np.nan), np.where(ivar > 0, ivar, np.nan)
    extinction = extinction_total_to_selective_ratio(band, "S", match_legacy_surveys=True)
    value = NANOMAGGY_MAG - 2.5 * np.log10(flux) - extinction * np.nan_to_num(get_reddening(fibermap))
    return Measurement(value, 2.5 / np.log(10) / (flux * np.sqrt(ivar)))


def compute_luminosity(flux: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Convert a line flux in 1e-17 erg/s/cm2 to erg/s in the Planck18 cosmology; NaN where `z` is."""
    # Planck18's distance takes a numerical integral for each redshift, so a grid is interpolated.
    grid = np.geomspace(0.01, 10, 300)
    log_distance = CubicSpline(np.log(grid), np.log(Planck18.luminosity_distance(grid).to_value("cm")))
    return 4 * np.pi * np.exp(2 * log_distance(np.log(z))) * FLUX_TO_CGS * flux

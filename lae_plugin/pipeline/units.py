"""DESI's units: converting to them, and rejecting spectra in others, in which the detector would find nothing."""

import numpy as np
from numpy.typing import ArrayLike

from redrock_hooks.errors import InputError
from redrock_hooks.io.coadd import ARMS, Coadd

FLUX_UNIT = "1e-17 erg/s/cm2/A"
NOISE_RANGE = (2e-3, 200.0)  # per pixel. It is about 0.9 in 1000 s of dark time, and 0.06 in the deepest coadds.
SIGNAL_TO_NOISE_RANGE = (1e-2, 1e4)  # per pixel: the first bounds the best pixel's, the second the median
SAMPLE_SIZE = 4  # spectra


def check_flux_units(spectra: Coadd) -> None:
    """Raise InputError if every spectrum of a sample has an implausible noise, or a flux inconsistent with its ivar."""
    rows = np.unique(np.linspace(0, len(spectra) - 1, min(SAMPLE_SIZE, len(spectra))).astype(int))
    problem = ""
    for arm in filter(None, (spectra.arm(name, rows) for name in ARMS)):
        for flux, ivar in zip(arm.flux, arm.ivar, strict=True):
            if (has_data := (ivar > 0) & np.isfinite(flux) & (flux != 0)).any() and not (
                problem := _describe_problem(flux[has_data], ivar[has_data])
            ):
                return
    if problem:
        raise InputError(f"{spectra.path or 'the spectra'}: {problem}; flux must be in {FLUX_UNIT}, and ivar to match")


def _describe_problem(flux: np.ndarray, ivar: np.ndarray) -> str:
    weight = np.sqrt(ivar, dtype="f8")
    noise, signal_to_noise = 1 / np.median(weight), abs(flux) * weight
    if not NOISE_RANGE[0] < noise < NOISE_RANGE[1]:
        return f"the noise is {noise:.2g} per pixel, where DESI's is about 1"
    median = np.median(signal_to_noise)
    if signal_to_noise.max() < SIGNAL_TO_NOISE_RANGE[0] or median > SIGNAL_TO_NOISE_RANGE[1]:
        return f"the flux is typically {median:.2g} times its error"
    return ""


def convert_to_desi_units(
    wave: ArrayLike, flux: ArrayLike, ivar: ArrayLike
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return plain arrays in Angstrom and FLUX_UNIT, with NaN for masked values.

    If only one of `flux` and `ivar` has an astropy unit, the other is taken to match it. With neither, both are DESI's.
    """
    from astropy import units

    def get_values(array: ArrayLike, scale: np.ndarray | float = 1.0) -> np.ndarray:
        """A large array is copied only if it changes."""
        values, mask = np.asarray(getattr(array, "unmasked", array)), np.ma.getmask(array)
        values = values if values.dtype.kind == "f" else values.astype("f8")
        values = np.where(mask, np.nan, values) if np.any(mask) else values
        return values if np.all(scale == 1) else values * scale

    wave_unit, flux_unit, ivar_unit = (getattr(array, "unit", None) for array in (wave, flux, ivar))
    desi_unit = units.Unit("1e-17 erg / (s cm2 Angstrom)")
    flux_unit = flux_unit or (ivar_unit**-0.5 if ivar_unit else desi_unit)
    error_unit = ivar_unit**-0.5 if ivar_unit else flux_unit
    try:
        wave = (wave_unit or units.AA).to(units.AA, get_values(wave).astype("f8"))
        density = units.spectral_density(wave * units.AA)
        flux_scale, error_scale = (unit.to(desi_unit, np.ones_like(wave), density) for unit in (flux_unit, error_unit))
    except (units.UnitsError, ValueError) as error:
        raise InputError(
            f"wave must be a wavelength, flux a flux density, and ivar its inverse variance: {error}"
        ) from None
    return wave, get_values(flux, flux_scale), get_values(ivar, error_scale**-2)

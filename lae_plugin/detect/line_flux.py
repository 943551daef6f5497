"""Line fluxes, continuum subtracted, in 1e-17 erg/s/cm2."""

from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from lae_plugin.constants import (
    C_KMS,
    CIV,
    FWHM_PER_SIGMA,
    LYA,
    LYA_CONTINUUM_FRACTION,
    LYA_CONTINUUM_FRACTION_ERR,
    SNR_BOX_KMS,
)
from lae_plugin.detect.grid import PIXEL
from lae_plugin.detect.weighted_spectra import TINY, WeightedSpectra, pixel_to_wave, wave_to_pixel

HALF_WIDTH_PIXELS = 108  # holds the S/N box up to z = 6
# The continuum is measured apart on the two sides of Lya, because of the forest, and not on N V.
LYA_SIDES_KMS = (-10000.0, -3000.0, 3000.0, 4500.0, 8000.0, 14000.0)
SIDE_KMS = 9000.0  # width of the continuum band on each side of any other line
POOR_IVAR = 0.05  # a pixel with less than this fraction of its neighbors' weight counts as bad
# A line's whole flux over that of a Gaussian fitted to its red peak, and the relative scatter of simulated profiles.
PROFILE_FLUX_RATIO, PROFILE_FLUX_SCATTER = 1.2, 0.25
MIN_PROFILE_FRACTION = 0.6  # of that flux: a lower sum is due to absorption within the aperture
WING_HEIGHT = 0.1  # of the core: about as much as a wing or a blue peak adds to a flank
CIV_ABSORPTION_EW = 3.0  # rest Angstrom: by about this much, winds and interstellar gas vary the continuum under C IV
MAX_CIV_RATIO_ERROR = 0.15


class Flux(NamedTuple):
    value: Tensor
    error: Tensor


class LyaMeasurement(NamedTuple):
    flux: Flux
    snr: Tensor
    masked: Tensor  # whether a bad pixel lies within the FWHM


def measure_lya_flux(spectra: WeightedSpectra, row: Tensor, wave: Tensor, fwhm: Tensor) -> LyaMeasurement:
    """Sum the flux in an aperture that grows with the line's width and holds a blue peak and the red wing.

    The sum is unweighted, since ivar falls where a line is bright. Bad pixels take a fitted Gaussian's value.
    Where the sum is noisier than profiles are diverse, it is shrunk toward that Gaussian's flux.
    """
    center = wave_to_pixel(wave).round().long()
    weighted, ivar = spectra.get_window(row, center, HALF_WIDTH_PIXELS)
    velocity = (
        (
            pixel_to_wave(center[:, None] + torch.arange(-HALF_WIDTH_PIXELS, HALF_WIDTH_PIXELS + 1, device=row.device))
            / wave[:, None]
            - 1
        )
        * C_KMS
    ).float()
    box = velocity.abs() < SNR_BOX_KMS
    aperture = box & (velocity > -500 - 3 * fwhm[:, None]) & (velocity < 300 + 3.5 * fwhm[:, None])
    typical = ivar.where(ivar > 0, torch.nan).nanmedian(1, keepdim=True).values.nan_to_num(TINY)
    good = ivar > POOR_IVAR * typical
    ivar = ivar.where(good, typical)

    side_sum, side_ivar = spectra.sum_velocity_bins(row, wave, LYA_SIDES_KMS)
    blue_ivar, red_ivar = side_ivar[:, :1] + typical, side_ivar[:, 2::2].sum(1, keepdim=True) + typical
    is_blue = velocity < 0
    continuum = torch.where(is_blue, side_sum[:, :1] / blue_ivar, side_sum[:, 2::2].sum(1, keepdim=True) / red_ivar)
    starlight = continuum.clamp(min=0)  # a negative level is the sky's, which no gas absorbs
    excess = (weighted / ivar - continuum) * good
    fraction = _estimate_continuum_fraction(excess, ivar * good, starlight, velocity, fwhm[:, None])
    line = (excess + (1 - fraction) * starlight) * good
    shape = torch.exp(-0.5 * (velocity * FWHM_PER_SIGMA / fwhm[:, None]).square().clamp(max=50))
    height = (line * shape).sum(1, keepdim=True) / (shape**2 * good).sum(1, keepdim=True).clamp(min=0.1)

    summed = PIXEL * (line.where(good, height * shape) * aperture).sum(1)
    variance = (aperture / ivar).sum(1)
    for side, weight in (is_blue, blue_ivar), (~is_blue, red_ivar):
        variance += (aperture & side).sum(1) ** 2 / weight[:, 0]
    area = PROFILE_FLUX_RATIO * shape.sum(1)
    fitted, fitted_variance = PIXEL * area * height[:, 0], area**2 / ((shape**2 * ivar * good).sum(1) + TINY)
    excess_variance = (variance - fitted_variance).clamp(min=TINY)
    profile_variance = (PROFILE_FLUX_SCATTER * fitted / PIXEL) ** 2
    sum_weight = profile_variance / (profile_variance + excess_variance)
    flux = torch.lerp(fitted, summed, sum_weight).maximum(MIN_PROFILE_FRACTION * fitted)
    variance = variance - (1 - sum_weight) * excess_variance
    fraction_error = LYA_CONTINUUM_FRACTION_ERR * (fraction / LYA_CONTINUUM_FRACTION).clamp(0.5, 1)
    variance += (fraction_error * starlight * aperture).sum(1) ** 2
    masked = (~good & (shape > 0.5)).any(1)
    return LyaMeasurement(Flux(flux, PIXEL * variance.sqrt()), flux / (PIXEL * (box / ivar).sum(1).sqrt()), masked)


def _estimate_continuum_fraction(
    excess: Tensor, ivar: Tensor, starlight: Tensor, velocity: Tensor, fwhm: Tensor
) -> Tensor:
    """Return the fraction of `starlight` that remains under the line, in each pixel.

    The typical fraction is updated with the level of the line's flank on that side.
    """
    is_flank, is_blue = (velocity.abs() > 200 + 1.5 * fwhm) & (velocity.abs() < 1000 + 2 * fwhm), velocity < 0
    is_core = velocity.abs() < fwhm / 2
    wing = WING_HEIGHT * (excess * is_core).sum(1, keepdim=True) / is_core.sum(1, keepdim=True).clamp(min=1)
    weights = torch.stack([is_flank & is_blue, is_flank & ~is_blue], 1) * ivar[:, None]
    flank_ivar = weights.sum(2) + TINY
    flank_excess, continuum = ((weights * values[:, None]).sum(2) / flank_ivar for values in (excess, starlight))
    residual = flank_excess + (1 - LYA_CONTINUUM_FRACTION) * continuum
    variance = 1 / flank_ivar + (residual > 0) * wing**2  # emission can raise a flank, but not lower it
    shift = residual * continuum / (continuum**2 + variance / LYA_CONTINUUM_FRACTION_ERR**2)
    return (LYA_CONTINUUM_FRACTION + torch.where(is_blue, shift[:, :1], shift[:, 1:])).clamp(0, 1)


def measure_box_flux(spectra: WeightedSpectra, row: Tensor, wave: Tensor, half_width_kms: Tensor | float) -> Flux:
    """The flux within a velocity of `wave`, from the weighted mean, which sky lines do not spoil. NaN without data."""
    half = half_width_kms + torch.zeros_like(wave)
    edges = torch.stack([-half - SIDE_KMS, -half, half, half + SIDE_KMS], 1)
    weighted, ivar = spectra.sum_bins(row, wave[:, None] * (1 + edges / C_KMS))
    side_ivar, width = ivar[:, ::2].sum(1), (2 * half / C_KMS * wave).float()
    excess = weighted[:, 1] / ivar[:, 1] - weighted[:, ::2].sum(1) / side_ivar
    return Flux(width * excess, width * (1 / ivar[:, 1] + 1 / side_ivar).sqrt())


def measure_civ_flux(spectra: WeightedSpectra, row: Tensor, lya_wave: Tensor, half_width_kms: Tensor | float) -> Flux:
    return measure_box_flux(spectra, row, lya_wave * fmean(CIV) / LYA, half_width_kms)


def measure_civ_ratio(spectra: WeightedSpectra, row: Tensor, wave: Tensor, fwhm: Tensor, lya_flux: Flux) -> Tensor:
    """Return C IV/Lya, or NaN where noise or the continuum's own C IV absorption leaves it undetermined."""
    # The doublet's lines are 500 km/s apart, and Lya can lie 250 km/s to the red.
    civ = measure_civ_flux(spectra, row, wave, 350 + 0.6 * fwhm)
    weighted, ivar = spectra.sum_velocity_bins(row, wave * fmean(CIV) / LYA, (-15000.0, -1500.0, 1500.0, 15000.0))
    continuum = (weighted[:, ::2].sum(1) / ivar[:, ::2].sum(1)).clamp(min=0)
    ratio = civ.value / lya_flux.value
    absorption = CIV_ABSORPTION_EW * continuum * (wave / LYA).float()
    error = (civ.error**2 + absorption**2 + (ratio * lya_flux.error) ** 2).sqrt() / lya_flux.value
    return ratio.where((error < (ratio / 3).clamp(min=MAX_CIV_RATIO_ERROR)) & (ratio > -2 * error), torch.nan)

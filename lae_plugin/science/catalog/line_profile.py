"""The continuum beside Lya and the shape of the line, from spectra on MERGED_WAVE.

These are sums in windows set by the detector's peak and width. A fit of two skewed peaks has no stable solution at
the S/N of most LAEs; a sum has a known error at any S/N.
"""

from typing import NamedTuple

import numpy as np

from lae_plugin.constants import C_KMS, LYA, LYA_CONTINUUM_FRACTION, LYA_CONTINUUM_FRACTION_ERR
from lae_plugin.detect.grid import FIRST_WAVE, MERGED_WAVE, PIXEL

RED_WINDOWS = (1268, 1296), (1310, 1330), (1340, 1385)  # rest Angstrom, between N V, Si II, O I, C II and Si IV
FOREST_WINDOWS = ((1150, 1205),)
SLOPE_WINDOWS = (1420, 1520), (1680, 1850)  # between Si IV, Si II, Al II and Al III
UV_SLOPE, UV_SLOPE_SCATTER = -2.0, 0.8  # of f_lambda, as in young starbursts, and its scatter between galaxies
MAX_SLOPE_DEVIATION = 4.0  # from UV_SLOPE
MIN_PIXELS = 20
CLIP_SIGMA = 5.0
LIMIT_SIGMA = 2.0

# In units of the red peak's FWHM, from the peak.
CORE_HALF_WIDTH = 0.75  # holds 92% of a Gaussian, and ends about where the trough between two peaks lies
WING_HALF_WIDTH = 2.5
MIN_BLUE_EXTENT_KMS = 1000.0
HALF_WIDTH_PIXELS = 150  # about the peak: over 4,000 km/s up to z = 6
FWHM_ERR_FLOOR = 0.1  # relative: the scatter between profile shapes, at any S/N


class Measurement(NamedTuple):
    """Values and their 1-sigma errors, NaN where they cannot be measured."""

    value: np.ndarray
    error: np.ndarray


def fit_continuum(flux: np.ndarray, ivar: np.ndarray, z_lya: np.ndarray) -> Measurement:
    """Return the flux density at Lya of a power law through `RED_WINDOWS`.

    Its slope is measured against `SLOPE_WINDOWS`, and shrunk toward `UV_SLOPE` in so far as that is noisier than
    `UV_SLOPE_SCATTER`. The error includes the slope's.
    """
    (near, near_pivot), (far, far_pivot) = (
        _fit_level(flux, ivar, z_lya, part) for part in (RED_WINDOWS, SLOPE_WINDOWS)
    )
    has_slope = (near.value > 0) & (far.value > 0)
    ratio = np.divide(far.value, near.value, out=np.ones(len(flux)), where=has_slope)
    baseline, far_error = np.where(has_slope, far_pivot - near_pivot, 1), np.where(has_slope, far.error / ratio, 0)
    prior_variance = (near.value * baseline * UV_SLOPE_SCATTER) ** 2
    gain = has_slope * prior_variance / (prior_variance + near.error**2 + far_error**2)
    deviation = gain * (np.log(ratio) / baseline).clip(-MAX_SLOPE_DEVIATION, MAX_SLOPE_DEVIATION)
    scale, leverage = np.exp(-deviation * near_pivot), gain * near_pivot / baseline
    terms = (1 + leverage) * near.error, leverage * far_error, (1 - gain) * near.value * near_pivot * UV_SLOPE_SCATTER
    return Measurement(scale * near.value, scale * np.linalg.norm(terms, axis=0))


def _fit_level(
    flux: np.ndarray, ivar: np.ndarray, z_lya: np.ndarray, windows: tuple[tuple[int, int], ...]
) -> tuple[Measurement, np.ndarray]:
    """Fit a power law of `UV_SLOPE` in rest-frame `windows`. Returns its flux density at Lya, and the pivot.

    The pivot is the weighted mean of ln(wavelength / Lya), where the fit is right whatever the true slope.
    Outliers, such as cosmic rays, are clipped. The error is scaled up if the residuals exceed the stated noise.
    """
    value, error, pivot = np.full((3, len(flux)), np.nan)
    for row, z in enumerate(z_lya):
        pixels = np.concatenate([np.arange(*ends) for ends in MERGED_WAVE.searchsorted(np.multiply(windows, 1 + z))])
        pixels = pixels[ivar[row, pixels] > 0]
        if pixels.size < MIN_PIXELS:
            continue
        shape = (MERGED_WAVE[pixels] / (LYA * (1 + z))) ** UV_SLOPE
        levels, weights = flux[row, pixels] / shape, ivar[row, pixels] * shape**2
        chi = abs(levels - np.median(levels)) * np.sqrt(weights)
        keep = chi <= CLIP_SIGMA * max(1, np.percentile(chi, 68.3))
        value[row] = np.average(levels[keep], weights=weights[keep])
        error[row] = np.sqrt(max(1, np.mean(chi[keep] ** 2)) / weights[keep].sum())
        pivot[row] = np.log(shape[keep]) @ weights[keep] / (UV_SLOPE * weights[keep].sum())
    return Measurement(value, error), pivot


def compute_equivalent_width(
    line: Measurement, continuum: Measurement, z_lya: np.ndarray
) -> tuple[Measurement, np.ndarray]:
    """Return the rest equivalent width in Angstrom, and a mask of where it is a lower limit, which has no error."""
    is_limit = continuum.value < LIMIT_SIGMA * continuum.error
    limit = continuum.value.clip(min=0) + LIMIT_SIGMA * continuum.error
    density = (1 + z_lya) * np.where(is_limit, limit, continuum.value)
    width = line.value / density
    error = np.hypot(line.error, width * (1 + z_lya) * continuum.error) / density
    return Measurement(width, np.where(is_limit, np.nan, error)), is_limit


def compute_fwhm_error(fwhm: np.ndarray, significance: np.ndarray) -> np.ndarray:
    """Return the error of a fitted Gaussian's width, sqrt(2) FWHM / significance, with a floor."""
    return fwhm * np.hypot(np.sqrt(2) / significance.clip(min=1), FWHM_ERR_FLOOR)


def measure_line_shape(
    flux: np.ndarray, ivar: np.ndarray, z_lya: Measurement, fwhm: np.ndarray, continuum: Measurement
) -> tuple[Measurement, Measurement]:
    """Return the red peak's asymmetry, and the blue peak's flux over the red's. `fwhm` is in km/s.

    The errors hold the pixels' noise, the continuum's and the peak's position. A bad pixel in a window gives NaN.
    """
    profile = _Profile.extract(flux, ivar, z_lya, continuum)
    core, wing = CORE_HALF_WIDTH * fwhm, WING_HALF_WIDTH * fwhm
    blue_half, red_half = profile.get_window_weights(-core, 0 * core), profile.get_window_weights(0 * core, core)
    blue_peak = profile.get_window_weights(-np.maximum(wing, MIN_BLUE_EXTENT_KMS), -core)
    red_peak = profile.get_window_weights(-core, wing)
    return profile.compute_ratio(red_half - blue_half, red_half + blue_half), profile.compute_ratio(blue_peak, red_peak)


class _Profile(NamedTuple):
    """The pixels about each peak, continuum subtracted. Arrays are (n, pixels), or (n, 1) for one value a spectrum."""

    velocity: np.ndarray
    step: np.ndarray  # km/s a pixel
    flux: np.ndarray
    variance: np.ndarray  # NaN in bad pixels
    shifts: list[np.ndarray]  # the change in `flux` for 1 sigma of each nuisance parameter

    @classmethod
    def extract(cls, flux: np.ndarray, ivar: np.ndarray, z_lya: Measurement, continuum: Measurement) -> "_Profile":
        peak = LYA * (1 + z_lya.value[:, None])
        pixels = np.rint((peak - FIRST_WAVE) / PIXEL).astype(int) + np.arange(-HALF_WIDTH_PIXELS, HALF_WIDTH_PIXELS + 1)
        inside = pixels.clip(0, MERGED_WAVE.size - 1)
        weight = np.take_along_axis(ivar, inside, axis=1) * (pixels == inside)
        velocity, step = ((FIRST_WAVE + PIXEL * pixels) / peak - 1) * C_KMS, PIXEL / peak * C_KMS
        forest, red = _fit_level(flux, ivar, z_lya.value, FOREST_WINDOWS)[0], velocity >= 0
        side_continuum = np.where(red, continuum.value[:, None], forest.value[:, None])
        net = np.nan_to_num(np.take_along_axis(flux, inside, axis=1) - LYA_CONTINUUM_FRACTION * side_continuum)
        peak_shift = np.gradient(net, axis=1) * LYA * z_lya.error[:, None] / PIXEL
        sides = (red, continuum), (~red, forest)
        shifts = [LYA_CONTINUUM_FRACTION * side * fit.error[:, None] for side, fit in sides]
        shifts += [LYA_CONTINUUM_FRACTION_ERR * side_continuum, peak_shift]
        return cls(velocity, step, net, 1 / np.where(weight > 0, weight, np.nan), shifts)

    def get_window_weights(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Return the fraction of each pixel that lies between two velocities."""
        start, end = (((edge[:, None] - self.velocity) / self.step + 0.5).clip(0, 1) for edge in (low, high))
        return end - start

    def compute_ratio(self, numerator: np.ndarray, denominator: np.ndarray) -> Measurement:
        """Compute the ratio of two weighted sums of the pixels."""
        total = (denominator * self.flux).sum(axis=1)
        total = np.where(total > 0, total, np.nan)
        value = (numerator * self.flux).sum(axis=1) / total
        slope = (numerator - value[:, None] * denominator) / total[:, None]
        variance = np.sum(slope**2 * self.variance, axis=1, where=(numerator != 0) | (denominator != 0))
        variance += sum((slope * shift).sum(axis=1) ** 2 for shift in self.shifts)
        return Measurement(np.where(np.isfinite(variance), value, np.nan), np.sqrt(variance))

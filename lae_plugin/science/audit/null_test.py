"""Continuum subtraction, and the null test that negates the residuals."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import maximum_filter1d, uniform_filter1d

from lae_plugin.detect.grid import PIXEL, find_good_pixels
from redrock_hooks.io.coadd import Arm, Coadd, SpectraReader

BLOCK_SIZE = 125  # pixels, 100 A: many times the width of any Lya line
LINE_PIXELS, LINE_SIGNIFICANCE = 7, 4.0  # a box that holds a nebular line, and its sum over the noise
# About a host's own line, its wings and a Lya break leave residuals over a block on each side. They would make a line
# injected there too faint.
HOST_LINE_HALF_WIDTH_PIXELS, PATCH_OFFSET_PIXELS = BLOCK_SIZE, 3 * BLOCK_SIZE


def zero_bad_pixels(arm: Arm) -> Arm:
    """Return the arm with flux and ivar 0 in bad pixels."""
    good = find_good_pixels(arm.flux, arm.ivar)
    return Arm(arm.wave, np.where(good, arm.flux, 0), np.where(good, arm.ivar, 0))


def compute_masked_median(values: np.ndarray, good: np.ndarray) -> np.ndarray:
    """Return the median along the last axis of the good values, or NaN. Many times faster than `numpy.nanmedian`."""
    ordered, count = np.sort(np.where(good, values, np.nan)), good.sum(-1, keepdims=True)
    return np.take_along_axis(ordered, np.concatenate([(count - 1) // 2, count // 2], -1), -1).mean(-1)


def estimate_continuum(arm: Arm) -> np.ndarray:
    """Interpolate linearly between the block medians of an arm from `zero_bad_pixels`."""
    n, npix = arm.flux.shape
    blocks, padding = -(-npix // BLOCK_SIZE), [(0, 0), (0, -npix % BLOCK_SIZE)]
    flux, ivar = (np.pad(a, padding).reshape(n, blocks, BLOCK_SIZE) for a in (arm.flux, arm.ivar))
    level, weight = np.nan_to_num(compute_masked_median(flux, ivar > 0)), (ivar > 0).sum(2, dtype="f4")
    distance = (np.arange(npix) - BLOCK_SIZE // 2) / BLOCK_SIZE - np.arange(blocks)[:, None]
    kernels = (1 - abs(distance)).clip(0).astype("f4")
    return (weight * level) @ kernels / (weight @ kernels).clip(1e-6)


def subtract_continuum(arm: Arm) -> Arm:
    arm = zero_bad_pixels(arm)
    return replace(arm, flux=arm.flux - estimate_continuum(arm))


def remove_emission_lines(arm: Arm, line_wave: np.ndarray) -> Arm:
    """Replace a residual's emission lines, and the pixels about each row's `line_wave`, with noise from nearby."""
    inverse_sigma = np.sqrt(arm.ivar)
    chi = arm.flux * inverse_sigma
    peaks = uniform_filter1d(chi, LINE_PIXELS) > LINE_SIGNIFICANCE / LINE_PIXELS**0.5
    peaks |= abs(arm.wave.astype("f4") - line_wave.astype("f4")[:, None]) < HOST_LINE_HALF_WIDTH_PIXELS * PIXEL
    lines = maximum_filter1d(peaks, 3 * LINE_PIXELS)
    patch = np.roll(np.where(lines, 0, chi), PATCH_OFFSET_PIXELS, axis=1)
    return replace(arm, flux=np.divide(patch, inverse_sigma, out=arm.flux.copy(), where=lines & (inverse_sigma > 0)))


def negate_residuals(spectra: Coadd) -> Coadd:
    """Reflect the spectra about their continua. The noise is the same, but no real emission line is left."""
    return replace(spectra, source=_NegatedReader(spectra.source))


@dataclass(frozen=True)
class _NegatedReader:
    source: SpectraReader

    def arm(self, name: str, rows: np.ndarray) -> Arm | None:
        if (arm := self.source.arm(name, rows)) is None:
            return None
        arm = zero_bad_pixels(arm)
        return replace(arm, flux=2 * estimate_continuum(arm) - arm.flux)

    def resolution(self, name: str, rows: np.ndarray) -> np.ndarray | None:
        return self.source.resolution(name, rows)

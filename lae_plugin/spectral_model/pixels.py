"""The pixels that Redrock fits, read once for both the template fit and the arbitration."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lae_plugin.detect.grid import ARM_PIXELS, ARM_WAVES, MERGED_WAVE, align_arm_to_grid, find_good_pixels
from redrock_hooks.io.coadd import Coadd

# Pixels that `rrdesi` masks by default, with no public constants: two sky lines, and pixels far below zero.
SKY_LINES = (5572.0, 5582.0), (9792.0, 9795.0)
NEGATIVE_SIGMAS = 5.0
# Redrock also masks pixels whose row of the resolution matrix sums to less than 0.99. Those are an arm's outermost, and
# a few in ten thousand of the rest, which would take five times the reading to find.
EDGE_PIXELS = 2
BIN_PIXELS = 16
BIN_COUNT = -(-MERGED_WAVE.size // BIN_PIXELS)
CHUNK_SIZE = 80  # spectra, about 20 MB


@dataclass(frozen=True)
class FittedPixels:
    """Spectra as sums of weights, in which a pixel that Redrock leaves out has none.

    Attributes
    ----------
    spectra : Coadd
        The source, for its resolution matrices.
    arms : dict of ndarray
        Each arm's ``ivar * flux`` and ``ivar``, shape (2, spectra, pixels).
    bins : ndarray
        Their sums over all arms in bins of BIN_PIXELS of MERGED_WAVE, (2, spectra, BIN_COUNT).
    partial_sums : ndarray
        Their sums over the pixels of its bin that precede each pixel, (2, spectra, BIN_COUNT * BIN_PIXELS).
    null_chi2, pixel_count : ndarray
        The chi-squared of a model of zero, and the number of pixels in it.
    """

    spectra: Coadd
    arms: dict[str, np.ndarray]
    bins: np.ndarray
    partial_sums: np.ndarray
    null_chi2: np.ndarray
    pixel_count: np.ndarray

    @classmethod
    def read(cls, spectra: Coadd) -> FittedPixels:
        arms, merged = {}, np.zeros((2, len(spectra), BIN_COUNT * BIN_PIXELS), "f4")
        null_chi2, pixel_count = np.zeros(len(spectra)), np.zeros(len(spectra), int)
        for name, pixels in ARM_PIXELS.items():
            arms[name] = arm = np.array(align_arm_to_grid(spectra, name, slice(None)))
            is_fitted = find_fitted_pixels(ARM_WAVES[name], *arm)
            flux, ivar = arm
            flux[~is_fitted] = ivar[~is_fitted] = 0
            null_chi2 += np.vecdot(weighted := flux * ivar, flux)
            arm[0] = weighted
            pixel_count += is_fitted.sum(1, dtype="i2")
            merged[..., pixels] += arm
        # A product with a triangular matrix takes a fifth of the time of a cumulative sum.
        in_bins = merged.reshape(-1, BIN_PIXELS)
        partial_sums = (in_bins @ np.tri(BIN_PIXELS, k=-1, dtype="f4").T).reshape(merged.shape)
        bins = (in_bins @ np.ones(BIN_PIXELS, "f4")).reshape(2, len(spectra), BIN_COUNT).astype("f8")
        return cls(spectra, arms, bins, partial_sums, null_chi2, pixel_count)

    @cached_property
    def _preceding_bins(self) -> np.ndarray:
        return self.bins.cumsum(2) - self.bins

    def sum_between(self, edges: np.ndarray) -> np.ndarray:
        """Return those sums between successive pixel indices along the last axis of `edges` (spectra, ..., edges)."""
        _, count, size = self.partial_sums.shape
        index = edges.clip(0, size - 1) + size * np.arange(count).reshape(-1, *[1] * (edges.ndim - 1))
        whole_bins = self._preceding_bins.reshape(2, -1).take(index // BIN_PIXELS, axis=1)
        return np.diff(whole_bins + self.partial_sums.reshape(2, -1).take(index, axis=1))


def read_pixel_chunks(spectra: Coadd) -> Iterator[tuple[slice, FittedPixels]]:
    """Yield each chunk's rows and pixels."""
    for start in range(0, len(spectra), CHUNK_SIZE):
        rows = slice(start, start + CHUNK_SIZE)
        yield rows, FittedPixels.read(spectra.take(rows))


def find_fitted_pixels(wave: np.ndarray, flux: np.ndarray, ivar: np.ndarray) -> np.ndarray:
    """Return True for the pixels of one arm that Redrock fits, so that its CHI2 and ours can be compared."""
    with np.errstate(all="ignore"):
        is_fitted = find_good_pixels(flux, ivar) & (flux * np.sqrt(ivar) >= -NEGATIVE_SIGMAS)
    for low, high in SKY_LINES:
        is_fitted[:, wave.searchsorted(low) : wave.searchsorted(high, "right")] = False
    is_fitted[:, :EDGE_PIXELS] = is_fitted[:, -EDGE_PIXELS:] = False
    return is_fitted

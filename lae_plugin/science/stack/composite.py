"""The median composite of Section IV.1 of the paper, and its bootstrap realizations."""

from collections.abc import Sequence

import numpy as np

from lae_plugin.detect.grid import MERGED_WAVE, PIXEL
from lae_plugin.science.catalog.line_profile import RED_WINDOWS, UV_SLOPE

REST_PIXEL = 0.267  # Angstrom: DESI's pixel at z = 2
REST_WAVE = np.arange(788.62, 3316.62 + REST_PIXEL / 2, REST_PIXEL)
NORMALIZATION_WINDOWS = (1420, 1520), (1680, 1850), (1930, 2300)
IN_WINDOWS = np.any([(low < REST_WAVE) & (high > REST_WAVE) for low, high in NORMALIZATION_WINDOWS], axis=0)
# Above z = 5.4 DESI covers little or none of the paper's windows, and the continuum next to Lya is added.
IN_EXTENDED_WINDOWS = IN_WINDOWS | (RED_WINDOWS[0][0] < REST_WAVE) & (RED_WINDOWS[-1][1] > REST_WAVE)
MIN_WINDOW_PIXELS, MIN_PAPER_WINDOW_PIXELS = 100, 370
UV_CONTINUUM = REST_WAVE**UV_SLOPE / REST_WAVE[IN_WINDOWS][IN_WINDOWS.sum() // 2] ** UV_SLOPE
# The windows hold over 2,000 of DESI's pixels, so this fraction of one pixel's noise is 3 sigma of their median.
CONTINUUM_FLOOR = 0.1
SIGMA_PER_MAD = 1.4826
N_BOOTSTRAPS = 500
BLOCK_SIZE = 128  # pixels combined at a time, which bounds the memory


def resample_to_rest_frame(flux: np.ndarray, ivar: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Average spectra on MERGED_WAVE into the pixels of REST_WAVE. One that is mostly without data is NaN."""
    edges = np.append(MERGED_WAVE, MERGED_WAVE[-1] + PIXEL) - PIXEL / 2
    rest_edges = np.append(REST_WAVE, REST_WAVE[-1] + REST_PIXEL) - REST_PIXEL / 2
    rest = np.full((len(flux), REST_WAVE.size), np.nan, "f4")
    for row, good in enumerate(ivar > 0):
        total, covered = (
            np.diff(np.interp(rest_edges * (1 + z[row]), edges, np.append(0, np.cumsum(values, dtype="f8"))))
            for values in (flux[row] * good, good)
        )
        np.divide(total, covered, out=rest[row], where=covered > 0.5 * REST_PIXEL * (1 + z[row]) / PIXEL)
    return rest


def compute_normalization(spectrum: np.ndarray) -> tuple[float, bool]:
    """Return a rest-frame spectrum's normalization, and whether it is the continuum; NaN if the windows are empty.

    The paper's median in the windows is mostly noise for a faint LAE, and can be zero or negative. Such a spectrum
    is divided by the 3 sigma limit of its continuum instead, so it keeps its sign and its noise stays bounded.
    Where only part of the windows has data, the median is scaled to all of them by a power law of `UV_SLOPE`.
    """
    used = IN_WINDOWS & np.isfinite(spectrum)
    if used.sum() < MIN_PAPER_WINDOW_PIXELS:
        used = IN_EXTENDED_WINDOWS & np.isfinite(spectrum)
    pixels = spectrum[used]
    if pixels.size < MIN_WINDOW_PIXELS:
        return np.nan, False
    level = np.median(pixels)
    floor = CONTINUUM_FLOOR * np.sqrt(IN_WINDOWS.sum() / pixels.size) * SIGMA_PER_MAD * np.median(abs(pixels - level))
    return float(max(level, floor) / UV_CONTINUUM[used][pixels.size // 2]) or np.nan, bool(level > floor)


def draw_bootstrap_counts(n: int, seed: int = 0) -> np.ndarray:
    """Return the multiplicity of `n` spectra, (n, 1 + N_BOOTSTRAPS): 1 in column 0, resampled in the others."""
    draws = np.random.default_rng(seed).multinomial(n, np.full(n, 1 / n), N_BOOTSTRAPS)
    return np.column_stack([np.ones(n, "f4"), draws.T.astype("f4")])


def compute_medians(spectra: Sequence[np.ndarray], counts: np.ndarray) -> np.ndarray:
    """Return the median, ignoring NaN, of n `spectra` for each column of `counts` (n, m); shape (m, npix).

    Each pixel is sorted once for all the samples. A bootstrap's median lies within a few sqrt(n) ranks of the
    middle, so only those ranks are scanned, and one matrix product counts the spectra below them.
    """
    result = np.full((len(spectra[0]), counts.shape[1]), np.nan, "f4")
    integer_counts = counts.astype("i2", order="C")
    for start in range(0, len(result), BLOCK_SIZE):
        block = np.array([spectrum[start : start + BLOCK_SIZE] for spectrum in spectra]).T.copy()
        result[start : start + BLOCK_SIZE] = _compute_block_medians(block, counts, integer_counts)
    return result.T


def _compute_block_medians(values: np.ndarray, counts: np.ndarray, integer_counts: np.ndarray) -> np.ndarray:
    """The counts are passed in two dtypes: products are fastest in floats, and running sums in small integers."""
    valid = np.isfinite(values)
    n_valid = valid.sum(axis=1)
    order = np.argsort(np.where(valid, values, np.inf), axis=1)
    half_width = 3 * np.sqrt(n_valid).astype(int) + 8  # six times the scatter of the median's rank
    first, last = np.maximum(n_valid // 2 - half_width, 0), np.minimum(n_valid // 2 + half_width, n_valid)
    below = np.zeros_like(values)
    for pixel, rank in enumerate(first):
        below[pixel, order[pixel, :rank]] = 1
    totals = valid.astype("f4") @ counts
    # The ranks of each sample's two middle values, counted from the first that is scanned.
    remaining = (np.stack([(totals - 1) // 2, totals // 2]) - below @ counts).astype("i2")
    ranks = np.minimum(first[:, None] + np.arange(max((last - first).max(), 1)), np.maximum(last - 1, 0)[:, None])
    rows, steps = np.take_along_axis(order, ranks, axis=1), np.zeros_like(remaining)
    for next_rows in rows.T[:-1]:
        remaining -= integer_counts[next_rows]
        steps += remaining >= 0
    scanned = np.take_along_axis(values, rows, axis=1)
    return np.where(totals > 0, np.take_along_axis(scanned[None], steps, axis=2).sum(axis=0) / 2, np.nan)

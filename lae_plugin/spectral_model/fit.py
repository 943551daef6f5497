"""The least-squares fit of the LAE template.

Only a window around Lya is fitted pixel by pixel, through the resolution matrices. Elsewhere the template is smooth,
so sums over bins give the same fit.
"""

import numpy as np

from lae_plugin.constants import C_KMS, LYA
from lae_plugin.detect.grid import ARM_PIXELS, FIRST_WAVE, PIXEL
from lae_plugin.spectral_model.model import LINE_RANGE_KMS, N_BASIS, N_CONTINUUM, apply_resolution, average_basis
from lae_plugin.spectral_model.pixels import BIN_COUNT, BIN_PIXELS, FittedPixels, read_pixel_chunks
from redrock_hooks.io.coadd import Coadd

WINDOW_BINS = 11  # holds LINE_RANGE_KMS and the resolution's wings up to z = 6
RESOLUTION_HALF_WIDTH = 5  # pixels
FIT_DTYPE = np.dtype([("COEFF", "f8", N_BASIS), ("CHI2", "f8"), ("DELTACHI2", "f8"), ("NPIXELS", "i8")])


def fit_template(spectra: Coadd, z_lya: np.ndarray) -> np.ndarray:
    """Fit each spectrum by linear least squares over all its arms, with the red peak held at its `z_lya`.

    Returns rows of `FIT_DTYPE`. DELTACHI2 is the decrease in chi-squared from the continuum-only fit.
    """
    fits = np.zeros(len(spectra), FIT_DTYPE)
    for rows, pixels in read_pixel_chunks(spectra):
        fits[rows] = fit_pixels(pixels, z_lya[rows])
    return fits


def fit_pixels(pixels: FittedPixels, z_lya: np.ndarray) -> np.ndarray:
    """`fit_template` for spectra that are already read."""
    line_start = (LYA * (1 + z_lya) * (1 + LINE_RANGE_KMS[0] / C_KMS) - FIRST_WAVE) / PIXEL - RESOLUTION_HALF_WIDTH
    first_bin = (line_start // BIN_PIXELS).astype(int)
    bins = np.arange(BIN_COUNT) - first_bin[:, None]
    vectors = _average_over_pixels(BIN_PIXELS * np.arange(BIN_COUNT + 1), z_lya)
    moments = _compute_moments(vectors, *pixels.bins * ((bins < 0) | (bins >= WINDOW_BINS)))
    for name, arm_pixels in ARM_PIXELS.items():
        start = BIN_PIXELS * first_bin
        rows = np.flatnonzero((start < arm_pixels.stop) & (start + WINDOW_BINS * BIN_PIXELS > arm_pixels.start))
        if rows.size:
            moments[rows] += _compute_window_moments(pixels, name, rows, start[rows], z_lya[rows])

    fits = np.zeros(len(z_lya), FIT_DTYPE)
    fits["COEFF"], gain = _solve(moments, N_BASIS)
    fits["CHI2"], fits["NPIXELS"] = np.maximum(pixels.null_chi2 - gain, 0), pixels.pixel_count
    fits["DELTACHI2"] = np.maximum(gain - _solve(moments, N_CONTINUUM)[1], 0)
    return fits


def _average_over_pixels(edges: np.ndarray, z_lya: np.ndarray) -> np.ndarray:
    return average_basis((FIRST_WAVE + PIXEL * (edges - 0.5)) / (1 + z_lya[:, None]))


def _compute_window_moments(
    pixels: FittedPixels, name: str, rows: np.ndarray, start: np.ndarray, z_lya: np.ndarray
) -> np.ndarray:
    """Return the moments of arm `name` in the windows that begin at the merged pixels `start`."""
    resolution = pixels.spectra.resolution(name, rows)
    margin, size = 0 if resolution is None else resolution.shape[1] // 2, WINDOW_BINS * BIN_PIXELS
    edges = start[:, None] + np.arange(-margin, size + margin + 1)
    vectors = _average_over_pixels(edges, z_lya)
    if resolution is not None and (arm := pixels.spectra.arm(name, rows[:0])):
        columns = edges[:, :-1] - round((arm.wave[0] - FIRST_WAVE) / PIXEL)  # a cropped arm starts later
        diagonals = _take_columns(resolution, np.arange(len(rows)), columns)
        diagonals[~(abs(diagonals) < 2)] = 0  # a valid matrix element is finite and about 1 at most
        vectors = apply_resolution(diagonals[:, None], vectors.astype("f4"))[..., margin : margin + size]
    columns = start[:, None] + np.arange(size) - ARM_PIXELS[name].start
    return _compute_moments(vectors, *_take_columns(pixels.arms[name].swapaxes(0, 1), rows, columns).swapaxes(0, 1))


def _take_columns(images: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return each row's own consecutive `columns` of `images` (spectra, planes, pixels), with 0 beyond the ends."""
    window = np.zeros((len(rows), images.shape[1], columns.shape[1]), images.dtype)
    for planes, row, first in zip(window, rows.tolist(), columns[:, 0].tolist(), strict=True):
        part = images[row, :, max(first, 0) : max(first + columns.shape[1], 0)]
        planes[:, max(-first, 0) :][:, : part.shape[1]] = part
    return window


def _compute_moments(vectors: np.ndarray, weighted: np.ndarray, ivar: np.ndarray) -> np.ndarray:
    """Return the normal matrix of `vectors` (spectra, N_BASIS, pixels), and their projections as a last column."""
    return vectors.astype("f8", copy=False) @ np.concatenate([vectors * ivar[:, None], weighted[:, None]], 1).mT


def _solve(moments: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients of the first `count` vectors, and the decrease in chi-squared that they give."""
    matrix, projections = moments[:, :count, :count], moments[:, :count, -1]
    ridge = 1e-9 * np.trace(matrix, axis1=1, axis2=2) + 1e-30  # a vector without data gets the coefficient 0
    coeff = np.linalg.solve(matrix + ridge[:, None, None] * np.eye(count), projections[..., None])[..., 0]
    return coeff, (coeff * projections).sum(1)

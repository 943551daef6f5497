"""The LAE template's basis, from analytic shapes. ``python -m lae_plugin.spectral_model.basis`` writes it.

Two vectors are a star-forming galaxy's continuum and its slope. Two are the principal components of a family of Lya
profiles, each placed so that its red peak, at DESI's resolution, lies at the rest wavelength of Lya.
"""

import itertools
from pathlib import Path

import fitsio
import numpy as np

from lae_plugin.constants import C_KMS, FOREST_TRANSMISSION, FWHM_PER_SIGMA, LYA, LYMAN_LIMIT
from lae_plugin.detect.grid import LSF_SIGMA
from lae_plugin.spectral_model.model import BASIS_FILE, LINE_RANGE_KMS, N_BASIS, N_CONTINUUM, WAVE

UV_SLOPE = -1.5  # of f_lambda
TYPICAL_Z = 2.7  # sets the instrument's width in the rest frame

FWHMS_KMS = np.geomspace(130, 800, 12)
BLUE_WIDTH_FRACTIONS = (0.2, 0.35, 0.5)  # of the red peak's width
BLUE_PEAK_HEIGHTS = (0.0, 0.15)
PEAK_ERRORS_KMS = (-20, 0, 20)


def build_basis() -> np.ndarray:
    """Shape (4, WAVE.size): the continuum, 1 at Lya; its derivative by the slope; the line's shapes, of unit height."""
    transmission = np.interp(WAVE, [LYMAN_LIMIT - 15, LYMAN_LIMIT, LYA - 2, LYA], [0, *[FOREST_TRANSMISSION] * 2, 1])
    velocity = (WAVE / LYA - 1) * C_KMS
    near = (velocity > LINE_RANGE_KMS[0]) & (velocity < LINE_RANGE_KMS[1])
    basis = np.zeros((N_BASIS, WAVE.size))
    basis[0] = transmission * (WAVE / LYA) ** UV_SLOPE
    basis[1] = basis[0] * np.log(WAVE / LYA)
    basis[N_CONTINUUM:, near] = _compute_line_components(velocity[near])
    return basis


def _compute_line_components(velocity: np.ndarray) -> np.ndarray:
    """The linear combinations of the family's profiles that best span it at the instrument's resolution."""
    blur = np.exp(-0.5 * ((velocity - velocity[:, None]) / C_KMS * LYA * (1 + TYPICAL_Z) / LSF_SIGMA) ** 2)
    family = []
    for *shape, error in itertools.product(FWHMS_KMS, BLUE_WIDTH_FRACTIONS, BLUE_PEAK_HEIGHTS, PEAK_ERRORS_KMS):
        observed_peak = velocity[np.argmax(blur @ _make_profile(velocity, *shape))]
        family.append(_make_profile(velocity + observed_peak + error, *shape))
    profiles = np.array(family) / np.linalg.norm(family @ blur, axis=1, keepdims=True)
    shapes = np.linalg.svd(profiles @ blur, full_matrices=False).U[:, : N_BASIS - N_CONTINUUM].T @ profiles
    return shapes / np.take_along_axis(shapes, abs(shapes).argmax(axis=1, keepdims=True), axis=1)


def _make_profile(velocity: np.ndarray, fwhm: float, blue_width_fraction: float, blue_peak_height: float) -> np.ndarray:
    """A red peak at zero velocity with a steep blue side and a long red tail, and a blue peak beside it."""
    side = np.where(velocity < 0, blue_width_fraction, 1 - blue_width_fraction)
    red = np.exp2(-(abs(velocity / (side * fwhm)) ** np.where(velocity < 0, 2.0, 1.6)))
    blue = np.exp(-0.5 * ((velocity + 200 + fwhm) * FWHM_PER_SIGMA / fwhm) ** 2)
    return red + blue_peak_height * blue


def write_basis(path: Path) -> None:
    header = {"CRVAL1": WAVE[0], "CDELT1": round(WAVE[1] - WAVE[0], 9)}
    fitsio.write(path, build_basis().astype("f4"), extname="BASIS_VECTORS", header=header, clobber=True)


if __name__ == "__main__":
    write_basis(BASIS_FILE)

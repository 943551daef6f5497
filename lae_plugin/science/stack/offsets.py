"""Velocities of He II, O III] and C III] in a composite made in the frame of the Lya peak (Section IV.4)."""

from statistics import fmean
from typing import NamedTuple

import numpy as np
from astropy.table import Table

from lae_plugin.constants import C_KMS, CIII, DELTA_V_KMS, HEII, OIII_UV
from lae_plugin.science.stack.composite import REST_WAVE

ALII, SIIII = 1670.79, 1892.03
VELOCITIES = np.arange(-900.0, 401.0, 4.0)  # km/s: the search grid
SIGMAS = np.geomspace(70, 560, 13)  # km/s: its widths
WINDOW_KMS = 2500.0  # half width of the fitted window
MIN_SIGNIFICANCE = 4.0  # of a line that counts as detected: the errors of weaker ones come out too small
# The fraction of 1908.73 in C III] is 0.39 in thin gas and 0.5 at 2e4 electrons/cm3, and moves the blend by 3 km/s
# for each 0.01. The paper's single Gaussian at 1907.705 A assumes 0.5. Here it is fitted, with this Gaussian prior.
CIII_FRACTION, CIII_FRACTION_ERR = 0.42, 0.05


class Line(NamedTuple):
    """Narrow emission at one or two `waves`, among `neighbors`, each a rest wavelength and a sigma in km/s."""

    waves: tuple[float, ...]
    neighbors: tuple[tuple[float, float], ...] = ()


LINES = {
    "HEII": Line((HEII,), neighbors=((HEII, 650),)),  # the broad line of stellar winds
    "OIII": Line(OIII_UV[1:], neighbors=((OIII_UV[0], 150), (ALII, 250))),
    "CIII": Line(CIII, neighbors=((CIII[1], 450), (SIIII, 150))),  # a broad base would drag the doublet
}


def fit_offsets(composites: np.ndarray, has_agn: bool = False) -> Table:
    """Return LINE, DELTA_V and DELTA_V_ERR in km/s, and SIGNIFICANCE, for each of `LINES` and their weighted MEAN.

    `composites` holds a composite on REST_WAVE in row 0 and its bootstrap realizations in the others. Each is
    fitted, so the errors hold the correlations between pixels and between lines. A line that is not detected is NaN.
    So is C III] if `has_agn`: an AGN's dense gas puts the doublet's ratio outside the prior.
    """
    fits = [_fit_line(composites, line) for line in LINES.values()]
    significance = np.array([value for _, value in fits])
    detected = (significance >= MIN_SIGNIFICANCE) & [not (has_agn and name == "CIII") for name in LINES]
    velocities = np.where(detected[:, None], [velocity for velocity, _ in fits], np.nan)
    errors = _compute_bootstrap_error(velocities)
    mean, mean_err = _average_lines(velocities[detected], errors[detected]) if detected.any() else (np.nan, np.nan)
    return Table(
        {
            "LINE": [*LINES, "MEAN"],
            "DELTA_V": [*velocities[:, 0], mean],
            "DELTA_V_ERR": [*errors, mean_err],
            "SIGNIFICANCE": [*significance, np.linalg.norm(significance[detected]) or np.nan],
        },
        units={"DELTA_V": "km/s", "DELTA_V_ERR": "km/s"},
    )


def _average_lines(velocities: np.ndarray, errors: np.ndarray) -> tuple[float, float]:
    """Return the lines' mean and its error, which is scaled up if they disagree by more than their own errors."""
    mean = np.average(velocities, axis=0, weights=errors**-2)
    reduced_chi2 = np.sum(((velocities[:, 0] - mean[0]) / errors) ** 2) / max(len(errors) - 1, 1)
    return mean[0], _compute_bootstrap_error(mean) * np.sqrt(max(reduced_chi2, 1))


def _compute_bootstrap_error(velocities: np.ndarray) -> np.ndarray:
    """Return half the central 68% range, which is robust to the few realizations that fit a noise peak."""
    low, high = np.percentile(velocities[..., 1:], [15.87, 84.13], axis=-1)
    return np.maximum(high - low, VELOCITIES[1] - VELOCITIES[0]) / 2


def _fit_line(composites: np.ndarray, line: Line) -> tuple[np.ndarray, float]:
    """Return the best velocity in each row, and the line's significance in row 0.

    The continuum and the neighbors are projected out, and the rest is searched on a grid, so no fit can diverge.
    """
    near = abs(_compute_velocity(REST_WAVE, fmean(line.waves)) - DELTA_V_KMS) < WINDOW_KMS
    wave, flux = REST_WAVE[near], composites[:, near].astype(float)
    scatter = flux[1:] - flux[1:].mean(axis=0)
    if not (np.isfinite(flux).all() and scatter.any()):
        return np.full(len(flux), np.nan), np.nan
    fractions = np.linspace(-4, 4, 17) if len(line.waves) == 2 else np.zeros(1)  # in units of the prior's error
    templates = _make_templates(wave, line, CIII_FRACTION + CIII_FRACTION_ERR * fractions)
    background, _ = np.linalg.qr(_make_background_basis(wave, line))
    templates -= templates @ background @ background.T
    templates /= np.linalg.norm(templates, axis=-1, keepdims=True)

    # The pixels are correlated, so the noise is taken along the best template, not pixel by pixel.
    best = templates.reshape(-1, wave.size)[np.argmax(templates @ flux[0])]
    noise = np.std(scatter @ best)
    # Each realization has its own center for the prior, so that the error includes the prior's width.
    centers = np.append(0, np.random.default_rng(0).standard_normal(len(flux) - 1))
    gain = np.full((VELOCITIES.size, len(flux)), -np.inf)
    for fraction, group in zip(fractions, templates, strict=True):
        amplitude = (group @ flux.T).max(axis=0).clip(min=0) / noise
        gain = np.maximum(gain, amplitude**2 - (fraction - centers) ** 2)
    velocity = VELOCITIES[gain.argmax(axis=0)]
    inside = VELOCITIES[0] < velocity[0] < VELOCITIES[-1]
    return velocity, float(best @ flux[0] / noise) if inside else np.nan


def _make_templates(wave: np.ndarray, line: Line, fractions: np.ndarray) -> np.ndarray:
    """Return profiles of shape (fractions, SIGMAS, VELOCITIES, wave)."""
    shifted = wave / (1 + VELOCITIES[:, None] / C_KMS)
    blue, red = (_evaluate_gaussian(_compute_velocity(shifted, line.waves[i]) / SIGMAS[:, None, None]) for i in (0, -1))
    return blue + fractions[:, None, None, None] * (red - blue)


def _make_background_basis(wave: np.ndarray, line: Line) -> np.ndarray:
    """Return columns for a sloped continuum, and for each neighbor and its derivative, which frees its velocity."""
    columns = [np.ones_like(wave), wave - wave.mean()]
    for center, sigma in line.neighbors:
        x = (_compute_velocity(wave, center) - DELTA_V_KMS) / sigma
        columns += [_evaluate_gaussian(x), x * _evaluate_gaussian(x)]
    return np.column_stack(columns)


def _compute_velocity(wave: np.ndarray, center: float) -> np.ndarray:
    return (wave / center - 1) * C_KMS


def _evaluate_gaussian(x: np.ndarray) -> np.ndarray:
    return np.exp(-0.5 * np.minimum(x**2, 200))

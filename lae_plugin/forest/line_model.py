"""Least-squares fits of a sum of Gaussians on a continuum that has two levels, joined by a step under the line.

A parameter vector holds the red and the blue continuum, then the flux, shift and sigma of each Gaussian. The step has
the shift and the sigma of the first. Shifts and sigmas are in observed Angstrom, and shifts count from Lya.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import leastsq
from scipy.special import ndtr

from lae_plugin.constants import C_KMS

RED, BLUE = 0, 1
FLUXES, SHIFTS, SIGMAS = (slice(start, None, 3) for start in (2, 3, 4))

MAX_SHIFT = 25.0  # observed Angstrom between a Gaussian's center and Lya (Section 3.2)
SIGMA_RANGE_KMS = (30.0, 3000.0)  # and never below half a pixel
MAX_COMPONENTS = 3  # two peaks and a wing
MIN_PIXELS_FOR_COMPONENTS = 22  # twice the parameters of MAX_COMPONENTS Gaussians
MAX_COMPONENT_SIGMA_KMS = 500.0  # a broader second Gaussian would fit the curvature of the continuum
MIN_CHI2_DECREASE = 3.5**2  # for a further Gaussian, in units of the reduced chi2 if that exceeds 1
CHI2_TOLERANCE = 0.01  # a tenth of a standard deviation in the parameters
GRID_SIGMA_COUNT = 8
BINS_PER_E_FOLD = 3  # in the distance beyond MAX_SHIFT, for the grid searches


@dataclass(frozen=True)
class Pixels:
    """The valid pixels near Lya. Each array has shape (pixels,)."""

    offset: np.ndarray  # observed Angstrom from Lya
    flux: np.ndarray
    error: np.ndarray


@dataclass(frozen=True)
class Solution:
    """A minimum of chi2. `residuals` and `jacobian` are divided by the errors of the pixels."""

    parameters: np.ndarray
    residuals: np.ndarray  # the model minus the flux
    jacobian: np.ndarray  # shape (parameters, pixels)

    @property
    def chi2(self) -> float:
        return float(self.residuals @ self.residuals)

    @property
    def reduced_chi2(self) -> float:
        return self.chi2 / (len(self.residuals) - len(self.parameters))


def fit_line_model(pixels: Pixels, lya: float) -> tuple[Solution, Solution]:
    """The fit of one Gaussian, and the fit with every further Gaussian in emission that the pixels require.

    One Gaussian misses the wing of a skewed line, and the fainter peak of a double one. `lya` is in observed Angstrom.
    """
    min_sigma, max_sigma = np.array(SIGMA_RANGE_KMS) / C_KMS * lya
    min_sigma = np.clip(np.median(np.diff(np.unique(pixels.offset))) / 2, min_sigma, max_sigma / 2)
    binned = _bin_pixels(pixels, min_sigma)
    single = best = _minimize_chi2(pixels, _find_initial_guess(binned, min_sigma, max_sigma), min_sigma, max_sigma)
    sigma = single.parameters[SIGMAS][0]
    min_sigma = min(1.5 * min_sigma, sigma)  # the pixels do not constrain the sum of several undersampled Gaussians
    max_sigma = min(max_sigma, max(MAX_COMPONENT_SIGMA_KMS / C_KMS * lya, 1.5 * sigma))
    is_emission = single.parameters[FLUXES][0] > 0
    for _ in range(MAX_COMPONENTS - 1 if is_emission and len(pixels.offset) >= MIN_PIXELS_FOR_COMPONENTS else 0):
        chi2_decrease, guess = _find_next_guess(binned, best.parameters, min_sigma, max_sigma)
        if not _is_significant(chi2_decrease, best):
            break
        extended = _minimize_chi2(pixels, guess, min_sigma, max_sigma)
        if (extended.parameters[FLUXES] <= 0).any() or not _is_significant(best.chi2 - extended.chi2, best):
            break
        best = extended
    return single, best


def _evaluate_gaussians(offset: np.ndarray, shifts: np.ndarray, sigmas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gaussians of unit flux, and each pixel's distance from their centers in sigmas. Shapes (Gaussians, pixels)."""
    distance = (offset - shifts[:, None]) / sigmas[:, None]
    exponent = np.maximum(-0.5 * distance**2, -100)  # arithmetic on subnormal numbers is slow
    return np.exp(exponent) / (np.sqrt(2 * np.pi) * sigmas[:, None]), distance


def _compute_residuals(pixels: Pixels, parameters: np.ndarray) -> np.ndarray:
    gaussians, distance = _evaluate_gaussians(pixels.offset, parameters[SHIFTS], parameters[SIGMAS])
    continuum = parameters[BLUE] + (parameters[RED] - parameters[BLUE]) * ndtr(distance[0])
    return (continuum + parameters[FLUXES] @ gaussians - pixels.flux) / pixels.error


def _compute_jacobian(pixels: Pixels, parameters: np.ndarray) -> np.ndarray:
    gaussians, distance = _evaluate_gaussians(pixels.offset, parameters[SHIFTS], parameters[SIGMAS])
    components = gaussians * (parameters[FLUXES] / parameters[SIGMAS])[:, None]
    step_slope = (parameters[RED] - parameters[BLUE]) * gaussians[0]
    jacobian = np.empty((len(parameters), len(pixels.offset)))
    jacobian[RED] = ndtr(distance[0])
    jacobian[BLUE] = 1 - jacobian[RED]
    jacobian[FLUXES] = gaussians
    jacobian[SHIFTS] = components * distance
    jacobian[SIGMAS] = components * (distance**2 - 1)
    jacobian[SHIFTS][0] -= step_slope
    jacobian[SIGMAS][0] -= step_slope * distance[0]
    return jacobian / pixels.error


def _minimize_chi2(pixels: Pixels, guess: np.ndarray, min_sigma: float, max_sigma: float) -> Solution:
    """MINPACK is several times faster than `least_squares` but has no bounds, so a bounded parameter is a sine."""
    midpoint, half_range = np.zeros((2, len(guess)))
    half_range[SHIFTS] = MAX_SHIFT
    midpoint[SIGMAS], half_range[SIGMAS] = (max_sigma + min_sigma) / 2, (max_sigma - min_sigma) / 2
    is_bounded = half_range > 0

    def apply_bounds(variables: np.ndarray) -> np.ndarray:
        return np.where(is_bounded, midpoint + half_range * np.sin(variables), variables)

    def compute_jacobian(variables: np.ndarray) -> np.ndarray:
        derivatives = np.where(is_bounded, half_range * np.cos(variables), 1)
        return _compute_jacobian(pixels, apply_bounds(variables)) * derivatives[:, None]

    start = guess.copy()
    sines = (guess - midpoint)[is_bounded] / half_range[is_bounded]
    start[is_bounded] = np.arcsin(sines.clip(-0.999, 0.999))  # at a bound the derivative is 0
    variables = leastsq(
        lambda variables: _compute_residuals(pixels, apply_bounds(variables)),
        start,
        Dfun=compute_jacobian,
        col_deriv=True,
        full_output=True,  # or it warns at `maxfev`
        ftol=CHI2_TOLERANCE / len(pixels.offset),
        maxfev=100,
        diag=np.where(is_bounded, 1, 1 / np.abs(guess[~is_bounded]).max(initial=1)),
        factor=1,
    )[0]
    parameters = apply_bounds(variables)
    return Solution(parameters, _compute_residuals(pixels, parameters), _compute_jacobian(pixels, parameters))


def _bin_pixels(pixels: Pixels, min_width: float) -> Pixels:
    """Weighted means in bins that widen beyond MAX_SHIFT, where only the wings of broad Gaussians vary."""
    core = pixels.offset.clip(-MAX_SHIFT, MAX_SHIFT)
    coordinate = core / min_width + BINS_PER_E_FOLD * np.arcsinh((pixels.offset - core) / (BINS_PER_E_FOLD * min_width))
    indices = np.unique(np.floor(coordinate), return_inverse=True)[1]
    ivar = pixels.error**-2
    total, offset, flux = (np.bincount(indices, ivar * values) for values in (1, pixels.offset, pixels.flux))
    return Pixels(offset / total, flux / total, total**-0.5)


def _build_grid(min_sigma: float, max_sigma: float) -> np.ndarray:
    """Shape (2, points): shifts, about one sigma apart, and sigmas."""
    sigmas = min_sigma * (max_sigma / min_sigma) ** (np.arange(1, GRID_SIGMA_COUNT + 1) / (GRID_SIGMA_COUNT + 1))
    counts = (2 * MAX_SHIFT / sigmas).astype(int) + 1
    fractions = np.concatenate([np.arange(1, count + 1) / (count + 1) for count in counts.tolist()])
    return np.array([(2 * fractions - 1) * MAX_SHIFT, sigmas.repeat(counts)])


def _find_initial_guess(pixels: Pixels, min_sigma: float, max_sigma: float) -> np.ndarray:
    """The best Gaussian of the grid, which avoids local minima on noise or of the wrong sign."""
    grid = _build_grid(min_sigma, max_sigma)
    gaussians, distance = _evaluate_gaussians(pixels.offset, *grid)
    step = ndtr(distance)
    design = np.stack([step, 1 - step, gaussians], axis=1) / pixels.error
    projections = design @ (pixels.flux / pixels.error)
    normal_matrices = design @ design.mT
    normal_matrices += 1e-12 * np.eye(3) * (normal_matrices + 1)  # singular if, say, no pixel lies blue of the step
    amplitudes = np.linalg.solve(normal_matrices, projections[..., None])[..., 0]
    index = (amplitudes * projections).sum(axis=1).argmax()
    return np.append(amplitudes[index], grid[:, index])


def _find_next_guess(
    pixels: Pixels, parameters: np.ndarray, min_sigma: float, max_sigma: float
) -> tuple[float, np.ndarray]:
    """The decrease in chi2 from the grid's best further Gaussian in emission, and `parameters` with it appended.

    This is a matched filter on the residuals, less the part of each Gaussian that a change of `parameters` can fit.
    """
    grid = _build_grid(min_sigma, max_sigma)
    basis = np.linalg.qr(_compute_jacobian(pixels, parameters).T).Q
    gaussians = _evaluate_gaussians(pixels.offset, *grid)[0] / pixels.error
    gaussians -= gaussians @ basis @ basis.T
    significances = -gaussians @ _compute_residuals(pixels, parameters) / (np.linalg.norm(gaussians, axis=1) + 1e-6)
    index = significances.argmax()
    return max(significances[index], 0) ** 2, np.append(parameters, [0.1 * parameters[FLUXES].sum(), *grid[:, index]])


def _is_significant(chi2_decrease: float, solution: Solution) -> bool:
    remaining_reduced_chi2 = solution.reduced_chi2 * (1 - chi2_decrease / max(solution.chi2, 1))
    return chi2_decrease > MIN_CHI2_DECREASE * max(remaining_reduced_chi2, 1)

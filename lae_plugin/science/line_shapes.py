"""Weights that give the injected LAEs the distribution of spectra that the detections have.

Completeness depends on more than flux: a broad line is less significant, a narrow one resembles a cosmic track, and a
continuum and other lines are evidence for Lya. The weights are an exponential tilt in those true parameters. Its
coefficients are fitted so that the found injections match the detections in four measured moments.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import softmax

# Each measured column of a detection, and its name among the injections.
SHAPE_COLUMNS = {name: f"MEASURED_{name}" for name in ("FWHM", "SNR", "SIGNIFICANCE")} | {"P_LAE": "P_LAE"}
SHAPE = np.dtype([(name, "f4") for name in SHAPE_COLUMNS])
# The injections' true parameters that are tilted, besides FWHM, and those that are tilted in the logarithm.
LINEAR_PARAMETERS = "TAIL_FRACTION", "WING_FRACTION", "BLUE_FRACTION", "ABSORPTION"
LOG_PARAMETERS = "EW", "CIII_RATIO"
REQUIRED_COLUMNS = "FWHM", *LINEAR_PARAMETERS, *LOG_PARAMETERS, *SHAPE_COLUMNS.values()
# Moments are compared within these bins of measured S/N. Below them a shape is mostly noise, and above them the
# line's own photon noise lowers its significance.
SNR_EDGES = np.geomspace(3, 8, 5)
MIN_BIN_INJECTIONS = 20
# A bin is never more precise than this many detections: its lines only approximate the fainter ones.
MAX_BIN_DETECTIONS = 200
TYPICAL_FWHM, FWHM_SCATTER = 320.0, 0.5  # of the injections, in km/s: log-normal, as the simulator's widths
P_LAE_OFFSET = 0.01  # in ln(1 - P_LAE + offset), so that differences among certain detections do not count
# The Gaussian priors of the coefficients of the width, of its square and of each other standardized parameter.
COEFFICIENT_SIGMAS = np.array([1.5, 0.6, *[0.5] * len(LINEAR_PARAMETERS + LOG_PARAMETERS)])
MAX_ITERATIONS, TOLERANCE = 30, 1e-3


def select_shapes(laes: np.ndarray) -> np.ndarray:
    """Return the columns of `SHAPE` for those of the detections `laes` that a `ShapeFit` uses."""
    return laes[_is_comparable(laes)][list(SHAPE_COLUMNS)].astype(SHAPE)


@dataclass(frozen=True)
class ShapeFit:
    """The tilt's `coefficients` and their `covariance`, and a row of standardized `parameters` for each injection."""

    parameters: np.ndarray
    coefficients: np.ndarray
    covariance: np.ndarray

    @classmethod
    def match_detections(cls, injections: np.ndarray, is_found: np.ndarray, detections: np.ndarray) -> Self:
        """Fit the found `injections`, with `REQUIRED_COLUMNS`, to `detections`, with the columns of `SHAPE`."""
        parameters = _standardize_parameters(injections)
        measured = injections[list(SHAPE_COLUMNS.values())].astype(SHAPE)
        rows = np.flatnonzero(is_found & _is_comparable(measured))
        bins, moments = _compute_moments(measured[rows])
        detection_bins, detection_moments = _compute_moments(select_shapes(detections))
        groups = [
            (parameters[rows[bins == index]], moments[bins == index], detection_moments[detection_bins == index])
            for index in np.unique(detection_bins)
            if np.sum(bins == index) >= MIN_BIN_INJECTIONS
        ]
        prior_precision, coefficients = np.diag(COEFFICIENT_SIGMAS**-2), np.zeros(COEFFICIENT_SIGMAS.size)
        for _ in range(MAX_ITERATIONS):  # Gauss-Newton
            precision, gradient = prior_precision.copy(), -prior_precision @ coefficients
            for true, injected, detected in groups:
                weights = softmax(true @ coefficients)
                mean = weights @ injected
                jacobian = (injected - mean).T * weights @ true
                sampling_variance = 1 / len(detected) + 1 / MAX_BIN_DETECTIONS + weights @ weights
                projection = jacobian.T @ np.linalg.pinv(np.cov(injected.T), 1e-8) / sampling_variance
                precision += projection @ jacobian
                gradient += projection @ (detected.mean(0) - mean)
            step = np.linalg.solve(precision, gradient)
            coefficients += step / max(1, abs(step / COEFFICIENT_SIGMAS).max())
            if abs(step).max() < TOLERANCE:
                break
        return cls(parameters, coefficients, np.linalg.inv(precision))

    def compute_weights(self) -> np.ndarray:
        """Return each injection's weight, with a mean of 1."""
        weights = np.exp(self.parameters @ self.coefficients)
        return weights * len(weights) / (weights.sum() or 1)

    def draw_log_weight_errors(self, rng: np.random.Generator) -> np.ndarray:
        """Return a random change in each injection's ln(weight), for the coefficients' errors and for a bootstrap."""
        errors = self.parameters @ rng.multivariate_normal(np.zeros(self.coefficients.size), self.covariance)
        weights = self.compute_weights()
        errors -= np.average(errors, weights=weights)
        # A bootstrap has unit variance. The tilt already resamples the injections, so only the remainder is added.
        remainder = max(0, 1 - np.average(errors**2, weights=weights))
        return errors + remainder**0.5 * rng.normal(size=len(errors))


def _is_comparable(shapes: np.ndarray) -> np.ndarray:
    is_comparable = (shapes["SNR"] >= SNR_EDGES[0]) & (shapes["SNR"] < SNR_EDGES[-1]) & (shapes["P_LAE"] <= 1)
    for name in "FWHM", "SIGNIFICANCE":
        is_comparable &= np.isfinite(shapes[name]) & (shapes[name] > 0)
    return is_comparable


def _standardize_width(fwhm: np.ndarray) -> np.ndarray:
    return np.log(fwhm / TYPICAL_FWHM, dtype=float) / FWHM_SCATTER


def _standardize_parameters(injections: np.ndarray) -> np.ndarray:
    """Return the columns that `COEFFICIENT_SIGMAS` refers to."""
    width = _standardize_width(injections["FWHM"])
    columns = [injections[name] for name in LINEAR_PARAMETERS] + [np.log(injections[name]) for name in LOG_PARAMETERS]
    others = np.array(columns, float).T
    if len(others):
        others = (others - others.mean(0)) / others.std(0).clip(min=1e-6)
    return np.column_stack([width, width**2, others])


def _compute_moments(shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each line's bin of S/N, and its width, squared width, concentration of flux and log of 1 - P_LAE."""
    width, concentration = _standardize_width(shapes["FWHM"]), np.log(shapes["SIGNIFICANCE"] / shapes["SNR"])
    moments = width, width**2, concentration, np.log(1 + P_LAE_OFFSET - shapes["P_LAE"])
    return np.digitize(shapes["SNR"], SNR_EDGES), np.column_stack(moments)

"""The forward model of the detections, whose fit corrects for incompleteness and for the scatter of measured fluxes.

All fluxes lie on a logarithmic grid of STEP. In each redshift bin, the expected number of LAEs of true flux F among the
targets of flux limit L is ``weight(L) * exp(a(F) + b(F / L))``. The audit's response matrix maps that to the numbers
of detections by L and by measured flux, which are Poisson distributed.

``a`` is the flux distribution, with a prior on its curvature. ``b`` is 0 if flux and depth are independent, and
otherwise absorbs their correlation, such as longer exposures for fainter targets. It has a random-walk prior whose
step is chosen by the marginal likelihood.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, cho_factor, cho_solve

STEP = 0.1  # dex
RATIO_CELLS = np.arange(-8, 23)  # of flux over FLUX_LIMIT; the first and the last are open-ended
CURVATURE_SIGMA = 0.15  # of a's second differences: a Schechter function has that at three times its knee
DEPENDENCE_SIGMAS = 0.003, 0.1, 0.3, 1.0  # of b's first differences
LEVEL_SIGMA = 30.0  # of a and b themselves: keeps an empty bin's fit finite
POOLED_WEIGHT = 10  # injections: how strongly a redshift bin's response is shrunk toward that of all
MIN_ROW_INJECTIONS = 20
OUTLIER_RATE = 1e-3  # of detections, spread over all measured fluxes so that none is impossible
SAMPLE_SCALE = 0.2  # of the responses' random errors in a sample: small, so that the fit is linear in them
# What the injections do not reproduce: the relative error of a bin is this times (1 - completeness)^2, as the
# residuals of simulated surveys and pilots give it.
MODEL_ERR = 0.35
MAX_ITERATIONS, TOLERANCE = 200, 1e-3


def get_cell(flux: np.ndarray) -> np.ndarray:
    """Return the index of the grid cell that holds each positive `flux`; cell 0 starts at 1."""
    return np.floor(np.log10(flux) / STEP).astype(int)


def get_limit_cell(flux_limit: np.ndarray) -> np.ndarray:
    """Return the index of the cell edge nearest to each `flux_limit`, which defines its depth stratum."""
    return get_cell(flux_limit * 10 ** (STEP / 2))


def get_ratio_index(flux: np.ndarray, limit_cell: np.ndarray) -> np.ndarray:
    """Return the index into `RATIO_CELLS` of each `flux` in its depth stratum."""
    return (get_cell(np.nan_to_num(flux).clip(min=1e-6)) - limit_cell - RATIO_CELLS[0]).clip(0, RATIO_CELLS.size - 1)


class ResponseBinner:
    """Bins an audit's injections into response matrices, for any weights."""

    def __init__(self, injections: np.ndarray, z_edges: np.ndarray) -> None:
        limit_cell = get_limit_cell(injections["FLUX_LIMIT"])
        ratios = (get_ratio_index(injections[name], limit_cell) for name in ("FLUX", "MEASURED_FLUX"))
        self.shape = z_edges.size + 1, RATIO_CELLS.size, RATIO_CELLS.size
        self.indices = np.ravel_multi_index((np.digitize(injections["Z_LYA"], z_edges), *ratios), self.shape)

    def compute_responses(self, weights: np.ndarray, contributions: np.ndarray) -> np.ndarray:
        """Return an LAE's mean contribution to the observed counts, by redshift bin, true and measured flux ratio.

        `weights` are the injections' relative frequencies. `contributions` are 0 for those that were not found.
        """
        size = RATIO_CELLS.size
        counts, totals = (
            np.bincount(self.indices, terms, np.prod(self.shape)).reshape(self.shape)
            for terms in (weights * contributions, weights)
        )
        totals = totals.sum(2, keepdims=True)
        pooled = counts.sum(0) / totals.sum(0).clip(min=1e-30)
        last = np.flatnonzero(totals.sum((0, 2)) >= MIN_ROW_INJECTIONS).max(initial=0)
        for row in range(last + 1, size):  # brighter than any injected line: the same scatter in the logarithm
            pooled[row] = np.bincount((np.arange(size) + row - last).clip(max=size - 1), pooled[last], size)
        responses = ((counts + POOLED_WEIGHT * pooled) / (totals + POOLED_WEIGHT))[1:-1]
        responses[:, 0] = 0
        return (1 - OUTLIER_RATE) * responses + OUTLIER_RATE * responses.mean(2, keepdims=True)


class Estimate(NamedTuple):
    """Arrays of shape (redshift bins, flux bins)."""

    true_count: np.ndarray
    error: np.ndarray
    completeness: np.ndarray


@dataclass(frozen=True)
class CountModel:
    """The data of one fit.

    Attributes
    ----------
    limit_cells, flux_cells : ndarray
        log10(FLUX_LIMIT) / STEP of each depth stratum, and the cells of true flux.
    weights : ndarray, shape (redshift bins, strata)
        The fraction of each redshift bin's targets in each stratum.
    observed : ndarray, shape (redshift bins, strata, RATIO_CELLS.size)
        The detections by measured flux ratio.
    responses : ndarray
        From `ResponseBinner`, in the units of `observed`.
    found_fractions : ndarray, shape (redshift bins, RATIO_CELLS.size)
        The completeness by true flux ratio.
    """

    limit_cells: np.ndarray
    flux_cells: np.ndarray
    weights: np.ndarray
    observed: np.ndarray
    responses: np.ndarray
    found_fractions: np.ndarray

    @property
    def ratio_index(self) -> np.ndarray:
        """The index into `RATIO_CELLS` of each stratum and true flux cell."""
        return (self.flux_cells - self.limit_cells[:, None] - RATIO_CELLS[0]).clip(0, RATIO_CELLS.size - 1)

    def estimate(
        self, flux_edges: np.ndarray, response_samples: Iterable[np.ndarray], shifted_responses: np.ndarray
    ) -> Estimate:
        """Fit the model, and return the true numbers between `flux_edges`.

        `response_samples` differ from `responses` by `SAMPLE_SCALE` times a draw of their random errors, and
        `shifted_responses` by 1 sigma of their systematic error. The effects of both are added to the errors.
        """
        totals = self.observed.sum((1, 2)).clip(min=1)
        parameters = np.append(np.log(totals / 10).repeat(self.flux_cells.size), np.zeros(RATIO_CELLS.size))
        fits = []
        for sigma in DEPENDENCE_SIGMAS:
            precision = self._make_precision(sigma)
            parameters, loss, hessian = self._fit(parameters, precision)
            log_evidence = -loss - np.linalg.slogdet(hessian)[1] / 2 - (RATIO_CELLS.size - 1) * np.log(sigma)
            fits.append((log_evidence, parameters, precision, hessian))
        _, parameters, precision, hessian = max(fits, key=lambda fit: fit[0])

        overlap = np.diff((np.log10(flux_edges)[:, None] / STEP - self.flux_cells).clip(0, 1), axis=0)
        count, true = self._count_true_laes(parameters) @ overlap.T, self._predict(parameters)[0]
        detected = (true * self.found_fractions[:, self.ratio_index]).sum(1) @ overlap.T
        completeness = detected / (true.sum(1) @ overlap.T).clip(min=1e-300)
        models = (replace(self, responses=responses) for responses in (shifted_responses, *response_samples))
        shifted, *samples = [
            model._count_true_laes(model._fit(parameters, precision)[0]) @ overlap.T for model in models
        ]

        in_bins = true[:, :, None] * overlap
        by_flux = np.einsum("kbf,kj->kbjf", in_bins.sum(1), np.eye(len(true))).reshape(*count.shape, -1)
        by_ratio = np.einsum("ksbf,sfr->kbr", in_bins, np.eye(RATIO_CELLS.size)[self.ratio_index])
        gradient = np.concatenate([by_flux, by_ratio], axis=2)
        variance = (gradient @ np.linalg.inv(hessian) * gradient).sum(2)
        # The prior on the curvature can take the fit's variance below a bin's own Poisson variance.
        poisson_variance = np.maximum(count, 1) / completeness.clip(min=1e-6)
        variance = np.maximum(variance, poisson_variance) + np.var(samples, 0, ddof=1) / SAMPLE_SCALE**2
        variance += (shifted - count) ** 2 + (MODEL_ERR * (1 - completeness) ** 2 * count) ** 2
        return Estimate(count, np.sqrt(variance), completeness)

    def _count_true_laes(self, parameters: np.ndarray) -> np.ndarray:
        """Assign each detection to its likely true flux cells, and add the model's undetected LAEs."""
        (true, expected), responses = self._predict(parameters), self.responses[:, self.ratio_index]
        return (true * (1 - responses.sum(3) + np.einsum("ksfm,ksm->ksf", responses, self.observed / expected))).sum(1)

    def _predict(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the expected LAEs by true flux cell, and the expected detections by measured ratio."""
        a, b = parameters[: -RATIO_CELLS.size].reshape(len(self.weights), 1, -1), parameters[-RATIO_CELLS.size :]
        true = self.weights[..., None] * np.exp((a + b[self.ratio_index]).clip(-100, 100))
        return true, (true[:, :, None] @ self.responses[:, self.ratio_index])[:, :, 0] + 1e-12

    def _make_precision(self, dependence_sigma: float) -> np.ndarray:
        curvature = np.diff(np.eye(self.flux_cells.size), 2, axis=0) / CURVATURE_SIGMA
        slope = np.diff(np.eye(RATIO_CELLS.size), axis=0) / dependence_sigma
        precision = block_diag(*[curvature.T @ curvature] * len(self.weights), slope.T @ slope)
        return precision + np.eye(len(precision)) / LEVEL_SIGMA**2

    def _compute_loss(self, parameters: np.ndarray, precision: np.ndarray) -> float:
        expected = self._predict(parameters)[1]
        return np.sum(expected - self.observed * np.log(expected)) + parameters @ precision @ parameters / 2

    def _fit(self, parameters: np.ndarray, precision: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
        """Minimize the loss by Fisher scoring. Returns the parameters, the loss and its expected Hessian."""
        loss, to_ratio = self._compute_loss(parameters, precision), np.eye(RATIO_CELLS.size)[self.ratio_index]
        for _ in range(MAX_ITERATIONS):
            true, expected = self._predict(parameters)
            gradient, hessian = precision @ parameters, precision.copy()
            for k, response in enumerate(self.responses):
                by_flux = (true[k, ..., None] * response[self.ratio_index]).transpose(0, 2, 1)
                jacobian = np.concatenate([by_flux, by_flux @ to_ratio], axis=2).reshape(expected[k].size, -1)
                indices = np.r_[k * self.flux_cells.size : (k + 1) * self.flux_cells.size, -RATIO_CELLS.size : 0]
                gradient[indices] += (1 - self.observed[k] / expected[k]).ravel() @ jacobian
                hessian[np.ix_(indices, indices)] += jacobian.T / expected[k].ravel() @ jacobian
            step, previous_loss = cho_solve(cho_factor(hessian), gradient), loss
            for scale in 0.5 ** np.arange(30):
                if (trial_loss := self._compute_loss(parameters - scale * step, precision)) < loss:
                    parameters, loss = parameters - scale * step, trial_loss
                    break
            if previous_loss - loss < TOLERANCE:
                break
        return parameters, loss, hessian

"""How well each family of plain line shapes fits a peak. The network starts from these, and has less to learn."""

from functools import cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from lae_plugin.constants import OII
from lae_plugin.detect.grid import PIXEL
from lae_plugin.detect.weighted_spectra import TINY, get_constant

HALF_WIDTH_PIXELS = 48
FAMILY_COUNT = 7
DOUBLET_SEPARATIONS = (3.7, 4.7, 5.8, 7.0, 8.3)  # pixels: [O II] from z = 0 to 1.5
_X = np.arange(-HALF_WIDTH_PIXELS, HALF_WIDTH_PIXELS + 1.0)


def _make_peak(center: float, blue_sigma: float, red_sigma: float | None = None) -> np.ndarray:
    sigma = np.where(center > _X, blue_sigma, red_sigma or blue_sigma)
    return np.exp(-0.5 * ((_X - center) / sigma).clip(-8, 8) ** 2)


def _make_lya(center: float, fwhm: float) -> np.ndarray:
    return _make_peak(center, np.hypot(0.2 * fwhm, 0.8), np.hypot(0.65 * fwhm, 0.8))


def _make_families() -> list[list[np.ndarray]]:
    """Return the shapes of single and double-peaked Lya, a Gaussian, an unresolved line, a hit, a track and [O II]."""
    fwhms, shifts = np.geomspace(2, 20, 7), np.arange(-3.0, 4.0)
    return [
        [_make_lya(shift * fwhm**0.5 / 3 - 0.2 * fwhm, fwhm) for fwhm, shift in product(fwhms, shifts)],
        [
            _make_lya(center := shift * fwhm**0.5 / 2, fwhm) + 0.35 * _make_peak(center - ratio * fwhm, 0.4 * fwhm)
            for fwhm, ratio, shift in product(fwhms[1:6], (1.2, 2.2), shifts[1:-1])
        ],
        [_make_peak(shift / 2, sigma) for sigma, shift in product((1.3, 1.9, 2.8, 4, 6), shifts[1:-1])],
        [_make_peak(shift / 3, 0.85) for shift in shifts],
        [(start == _X) + ratio * (start + 1 == _X) for start, ratio in product((-1, 0, 1), (0, 0.5, 2))],
        [
            1.0 * (abs(_X - shift - (1 - size % 2) / 2) < size / 2)
            for size, shift in product(range(3, 14), shifts[1:-1])
        ],
        [
            0.8 * _make_peak(shift - separation / 2, sigma) + _make_peak(shift + separation / 2, sigma)
            for separation, sigma, shift in product(DOUBLET_SEPARATIONS, (1, 1.5, 2.3), np.arange(-4.0, 4.0))
        ],
    ]


@cache
def _make_templates(device: torch.device) -> tuple[Tensor, list[int]]:
    families = _make_families()
    templates = torch.tensor(np.concatenate(families).T, dtype=torch.float32, device=device)
    return templates.where(templates > 1e-4, 0), [len(family) for family in families]


def compute_log_likelihood_deficits(residual: Tensor, ivar: Tensor, wave: Tensor) -> Tensor:
    """Return by how much each family's best log likelihood falls short of the best of all, (peaks, FAMILY_COUNT).

    `residual` is ivar times the continuum-subtracted flux, within HALF_WIDTH_PIXELS of each peak at `wave`.
    """
    templates, family_sizes = _make_templates(wave.device)
    significance = (residual @ templates).clamp_(min=0) * (ivar @ templates**2).add_(TINY).rsqrt_()
    *families, doublets = significance.split(family_sizes, 1)
    separation = wave * (OII[1] / OII[0] - 1) / PIXEL
    nearest = (separation[:, None] - get_constant(DOUBLET_SEPARATIONS, wave.device)).abs().argmin(1, keepdim=True)
    doublet = doublets.unflatten(1, (len(DOUBLET_SEPARATIONS), -1)).amax(2).gather(1, nearest)
    log_likelihood = torch.stack([family.amax(1) for family in (*families, doublet)], 1).square() / 2
    return log_likelihood.amax(1, keepdim=True) - log_likelihood

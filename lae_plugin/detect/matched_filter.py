"""The matched filter, which measures the peaks that the coarse search proposes."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lae_plugin.detect.coarse_search import CELL, CoarseSearch
from lae_plugin.detect.grid import PIXEL
from lae_plugin.detect.weighted_spectra import TINY, WeightedSpectra, pixel_to_wave

COARSE_EFFICIENCY = 0.75  # the coarse search sees at least this fraction of a resolved line's significance
MAX_PEAK_COUNT = 3  # in a spectrum
SIGMAS = (1.0, 1.7, 3.0, 5.0, 8.0)  # of the filters, in pixels
MAX_SHIFT = 10  # pixels by which the filter may move a peak
CORE_PIXELS, HALF_WIDTH_PIXELS = 40, 136  # the continuum under a peak is the mean between these distances


class Peaks(NamedTuple):
    """Candidate lines, in the order of their rows."""

    row: Tensor
    pixel: Tensor
    significance: Tensor  # in units of the noise found in the spectrum, not the noise stated
    height: Tensor
    sigma: Tensor  # of the best filter, in pixels
    continuum: Tensor
    excess_noise: Tensor  # the arm's scatter over its stated error; at least 1
    scatter: Tensor  # (peaks, 3): the estimates behind it

    def select(self, indices: Tensor) -> Peaks:
        return Peaks(*(column[indices] for column in self))

    def get_row_maximum(self, values: Tensor, spectrum_count: int) -> Tensor:
        """Return for each peak the largest of the non-negative `values` among the peaks of its spectrum."""
        return values.new_zeros(spectrum_count).scatter_reduce_(0, self.row, values, "amax")[self.row]


def get_cell_waves(search: CoarseSearch) -> Tensor:
    return pixel_to_wave(_get_cell_centers(search)).float()


def _get_cell_centers(search: CoarseSearch) -> Tensor:
    cell_count = search.significance.shape[1]
    return torch.arange(CELL // 2, CELL * cell_count, CELL, device=search.significance.device)


def find_peaks(
    spectra: WeightedSpectra,
    search: CoarseSearch,
    min_significance: Tensor | float,
    wave_min: Tensor,
    wave_max: Tensor,
    max_count: int = MAX_PEAK_COUNT,
) -> Peaks:
    """Find the peaks that most exceed `min_significance`, which broadcasts to (spectra, cells).

    Each spectrum gives at most `max_count`, between its own `wave_min` and `wave_max` in Angstrom.
    """
    centers, cell_waves = _get_cell_centers(search), get_cell_waves(search)
    min_significance = torch.as_tensor(min_significance, device=centers.device).expand_as(search.significance)
    significance = search.significance / search.expand_excess_noise(CELL)
    significance *= (cell_waves > wave_min[:, None] - CELL * PIXEL) & (cell_waves < wave_max[:, None] + CELL * PIXEL)
    margin = torch.sub(significance, min_significance, alpha=COARSE_EFFICIENCY)
    rows = torch.nonzero(margin.amax(1) > 0)[:, 0]  # a fifth of a survey's spectra
    significance = significance[rows]
    # A peak must exceed three cells on each side, so that a blue peak or a doublet's other line is not a second one.
    is_maximum = significance >= F.max_pool1d(significance[:, None], 7, 1, 3)[:, 0]
    margin, cell = (margin[rows] * is_maximum).topk(max_count)
    index, rank = torch.nonzero(margin > 0, as_tuple=True)
    row, cell = rows[index], cell[index, rank]
    peaks = fit_matched_filter(spectra, search, row, centers[cell])
    wave = pixel_to_wave(peaks.pixel)
    is_kept = (peaks.significance > min_significance[row, cell]) & (wave >= wave_min[row]) & (wave <= wave_max[row])
    return peaks.select(torch.nonzero(is_kept)[:, 0])


@cache
def _make_filters(device: torch.device) -> tuple[Tensor, ...]:
    """Return each filter's shift and sigma, the filters as columns, their squares, and the continuum's pixels."""
    shift, sigma = torch.cartesian_prod(torch.arange(-MAX_SHIFT, MAX_SHIFT + 1.0), torch.tensor(SIGMAS)).T.to(device)
    x = torch.arange(-HALF_WIDTH_PIXELS, HALF_WIDTH_PIXELS + 1.0, device=device)
    distance = (x[:, None] - shift) / sigma
    filters = torch.exp(-0.5 * distance**2) * (distance.abs() < 4)
    return shift.long(), sigma, filters, filters**2, (x.abs() > CORE_PIXELS).float()


def fit_matched_filter(spectra: WeightedSpectra, search: CoarseSearch, row: Tensor, pixel: Tensor) -> Peaks:
    """Fit the best Gaussian within MAX_SHIFT of each `pixel`."""
    shift, sigma, filters, squared_filters, sides = _make_filters(row.device)
    weighted, ivar = spectra.get_window(row, pixel, HALF_WIDTH_PIXELS)
    side_ivar = ivar @ sides + TINY
    continuum = (weighted @ sides) / side_ivar
    signal, weight = (weighted - ivar * continuum[:, None]) @ filters, ivar @ squared_filters + TINY
    variance = weight + (ivar @ filters) ** 2 / side_ivar[:, None]  # the continuum's error counts too
    significance, best = (signal * variance.rsqrt()).max(1)
    height = (signal / weight).gather(1, best[:, None])[:, 0]
    segment = search.get_segment(pixel)
    noise, scatter = search.get_excess_noise()[row, segment], search.scatter[row, segment]
    return Peaks(row, pixel + shift[best], significance / noise, height, sigma[best], continuum, noise, scatter)

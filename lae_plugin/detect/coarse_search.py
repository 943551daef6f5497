"""The first pass over every spectrum: filters on bins of 4 and 8 pixels, and the scatter of their output."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lae_plugin.detect.grid import FIRST_WAVE, PIXEL
from lae_plugin.detect.weighted_spectra import BLOCK, TINY, WeightedSpectra, get_constant

CELL = 8  # pixels
SEGMENT_EDGES = (0, 2752, 4928, 7808)  # pixels: about one arm each, as each arm has its own excess noise


class CoarseSearch(NamedTuple):
    """The result for each spectrum, over the segments that its arms fill."""

    significance: Tensor  # (spectra, cells): of the best filter, in units of the stated noise
    scatter: Tensor  # (spectra, segments, 3): of the narrow, medium and broad filter; 1 if the noise is as stated
    block_ivar: Tensor  # (spectra, blocks): summed over BLOCK pixels

    def get_excess_noise(self) -> Tensor:
        """Return the factor, at least 1, by which the noise exceeds the stated one, (spectra, segments)."""
        # Correlated noise shows only in the widest filter. The margins are the estimates' own errors.
        return torch.maximum(self.scatter[..., 0] - 0.035, self.scatter[..., 2] - 0.12).clamp_(min=1)

    def expand_excess_noise(self, bin_size: int) -> Tensor:
        """Return the excess noise in each bin of `bin_size` pixels, (spectra, bins)."""
        segments = zip(self.get_excess_noise().split(1, 1), np.diff(SEGMENT_EDGES) // bin_size, strict=False)
        return torch.cat([noise.expand(-1, bin_count) for noise, bin_count in segments], 1)

    def get_segment(self, pixel: Tensor) -> Tensor:
        return sum(((pixel >= edge) for edge in SEGMENT_EDGES[1 : self.scatter.shape[1]]), torch.zeros_like(pixel))


def count_segments(wave_max: np.ndarray) -> np.ndarray:
    """Return how many segments, and so how many arms from the blue, a search up to `wave_max` needs."""
    return 1 + np.searchsorted(FIRST_WAVE + PIXEL * np.array(SEGMENT_EDGES[1:-1]), wave_max)


def run_coarse_search(spectra: WeightedSpectra) -> CoarseSearch:
    segments = [(start, stop) for start, stop in pairwise(SEGMENT_EDGES) if stop <= spectra.sums.shape[2]]
    results = [_search_segment(spectra.sums[..., start:stop]) for start, stop in segments]
    return CoarseSearch(*(torch.cat(parts, 1) for parts in zip(*results, strict=True)))


def _search_segment(sums: Tensor) -> CoarseSearch:
    fine = _sum_pairs(_sum_pairs(sums))
    block_weighted, block_ivar = _sum_pairs(_sum_pairs(_sum_pairs(fine)))
    continuum = compute_running_median(block_weighted / block_ivar, half_width=3)
    fine[0].addcmul_(fine[1], continuum.repeat_interleave(BLOCK // 4, 1), value=-1)
    wide = _sum_pairs(fine)

    narrow, medium = (fine[1] + TINY).rsqrt_().mul_(fine[0]), _apply_triangle_filter(fine)
    broad, bin_counts = _apply_triangle_filter(wide), [ivar.sign().sum(1) + TINY for ivar in (fine[1], wide[1])]
    scatters = map(estimate_scatter, (narrow, medium, broad), (bin_counts[0], *bin_counts))
    best = narrow.maximum(medium)
    best = best[:, ::2].maximum(best[:, 1::2]).maximum(broad)
    return CoarseSearch(best, torch.stack(list(scatters), 1)[:, None], block_ivar)


def compute_running_median(values: Tensor, half_width: int) -> Tensor:
    """Return the lower median of the finite values within `half_width` columns of each, or 0 if there are none.

    It sorts whole shifted copies against each other, which takes a third of the time of `nanmedian` on small windows.
    """
    # Transposed, so that each shifted copy is contiguous.
    padded = F.pad(values.T, (0, 0, half_width, half_width), value=torch.nan).contiguous()
    is_finite = padded.nan_to_num_(torch.inf, torch.inf, torch.inf) < torch.inf
    shifted = [padded[start : start + values.shape[1]] for start in range(2 * half_width + 1)]
    for low in range(half_width + 1):
        for high in range(low + 1, len(shifted)):
            shifted[low], shifted[high] = shifted[low].minimum(shifted[high]), shifted[low].maximum(shifted[high])
    count = F.pad(is_finite, (0, 0, 1, 0)).cumsum(0)
    middle = (count[len(shifted) :] - count[: -len(shifted)] - 1).clamp_(min=0) >> 1
    return torch.stack(shifted[: half_width + 1]).gather(0, middle[None])[0].nan_to_num_(posinf=0).T


def estimate_scatter(significance: Tensor, count: Tensor) -> Tensor:
    """Return each row's standard deviation over its `count` bins that have data, with lines clipped."""
    size = significance.abs()
    rough = (size.sqrt().sum(1) / (0.822 * count)) ** 2  # a unit Gaussian's mean root is 0.822, its mean size 0.797
    return size.clamp_(max=3 * rough[:, None]).sum(1) / (0.797 * count)


def _sum_pairs(values: Tensor) -> Tensor:
    return values[..., ::2] + values[..., 1::2]


def _apply_triangle_filter(sums: Tensor) -> Tensor:
    filtered = sums * get_constant((2, 4), sums.device)[:, None, None]
    filtered[..., 1:] += sums[..., :-1]
    filtered[..., :-1] += sums[..., 1:]
    return filtered[0].mul_(filtered[1].add_(TINY).rsqrt_())

"""Random variates for a whole batch of spectra, on any device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lae_plugin.detect.grid import MERGED_WAVE

Value = Tensor | float  # a tensor has one row for each spectrum
PIXEL_COUNT = MERGED_WAVE.size


def upsample(coarse: Tensor, size: int = PIXEL_COUNT) -> Tensor:
    """Interpolate rows of evenly spaced values to `size` points over the same range."""
    # As an image, since on a GPU the one-dimensional kernel loops over the rows.
    return F.interpolate(coarse[None, None], (len(coarse), size), mode="bilinear", align_corners=True)[0, 0]


@dataclass(frozen=True)
class BatchSampler:
    """Draws columns of shape (n, 1), or (n, size), which broadcast against spectra."""

    n: int
    generator: torch.Generator

    @property
    def device(self) -> torch.device:
        return self.generator.device

    def uniform(self, low: Value = 0.0, high: Value = 1.0, size: int = 1) -> Tensor:
        return low + (high - low) * torch.rand(self.n, size, generator=self.generator, device=self.device)

    def log_uniform(self, low: float, high: float, size: int = 1) -> Tensor:
        return self.uniform(math.log(low), math.log(high), size).exp()

    def normal(self, size: int = 1) -> Tensor:
        return torch.randn(self.n, size, generator=self.generator, device=self.device)

    def lognormal(self, log_sigma: float, size: int = 1) -> Tensor:
        """A log-normal factor about 1."""
        return (log_sigma * self.normal(size)).exp()

    def bernoulli(self, probability: float, size: int = 1) -> Tensor:
        return self.uniform(size=size) < probability

    def choice(self, count: int) -> Tensor:
        """An index below `count` for each row, of shape (n,)."""
        return torch.randint(count, (self.n,), generator=self.generator, device=self.device)

    def categorical(self, weights: Sequence[float]) -> Tensor:
        """An index into `weights` for each row, drawn in proportion to them."""
        bounds = torch.tensor(weights, device=self.device).cumsum(0)
        return torch.bucketize(self.uniform(), bounds[:-1] / bounds[-1], right=True)

    def smooth_noise(self, knots: int, size: int = PIXEL_COUNT) -> Tensor:
        """Random curves of about unit amplitude that turn `knots` times."""
        return upsample(self.normal(knots), size)

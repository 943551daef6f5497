"""The priors of a chunk of spectra as tensors, in observed Angstrom."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lae_plugin.constants import LYA
from lae_plugin.detect.prior import FUNCTIONS, OUTLIER_FRACTION, Z_TOLERANCE, get_prior_range

RATE_RANGE = (1e-9, 0.99)  # no selection is so pure that contaminants need not be considered


class PriorTensors(NamedTuple):
    """Each field has shape (spectra,). Without a redshift prior `function` is -1."""

    rate: Tensor
    search_min: Tensor
    search_max: Tensor
    expected_min: Tensor
    expected_max: Tensor
    function: Tensor  # index into FUNCTIONS
    center: Tensor
    width: Tensor

    @classmethod
    def from_array(cls, priors: np.ndarray, wave_range: tuple[float, float], device: torch.device) -> PriorTensors:
        """Convert rows of `PRIOR_COLUMNS`, with their ranges cut to the `wave_range` that a model covers."""
        ranges = LYA * (1 + np.array([priors["Z_MIN"], priors["Z_MAX"], *get_prior_range(priors)]))
        function = np.select([priors["PRIOR_FUNCTION"] == name for name in FUNCTIONS], range(len(FUNCTIONS)), -1)
        shape = np.nan_to_num([LYA * (1 + priors["PRIOR_Z"]), LYA * priors["PRIOR_SIGMA"]], nan=1)
        columns = np.array([priors["RATE"].clip(*RATE_RANGE), *ranges.clip(*wave_range), function, *shape], "f4")
        return cls(*torch.from_numpy(columns).to(device))

    def select(self, rows: Tensor) -> PriorTensors:
        return PriorTensors(*torch.stack(self)[:, rows])

    def compute_window_density(self, wave: Tensor) -> Tensor:
        """Return the density per Angstrom of each redshift prior at `wave`, or 0 where there is none."""
        tolerance, offset = LYA * Z_TOLERANCE, (wave - self.center).float().abs()
        width = (self.width**2 + tolerance**2).sqrt()
        squared = (offset / width) ** 2
        gaussian = torch.exp(-0.5 * squared.clamp(max=100)) / (math.sqrt(2 * math.pi) * width)
        lorentzian = 1 / (math.pi * width * (1 + squared))
        full_width = self.width + 2 * tolerance
        upper, lower = (torch.sigmoid((sign * full_width - 2 * offset) / tolerance) for sign in (1, -1))
        tophat = (upper - lower) / full_width
        densities = torch.stack([torch.zeros_like(tophat), gaussian, lorentzian, tophat])
        return densities.gather(0, self.function.long()[None] + 1)[0]

    def compute_lya_density(self, window_density: Tensor | float) -> Tensor:
        """Return the density per Angstrom of an LAE's Lya where the redshift prior has `window_density`."""
        uniform_fraction = torch.where(self.function < 0, 1.0, OUTLIER_FRACTION)
        search_width = (self.search_max - self.search_min).clamp(min=LYA * Z_TOLERANCE)
        return (1 - uniform_fraction) * window_density + uniform_fraction / search_width

"""Spectra with their truth: what the simulator and a user's labels both give to training."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from lae_plugin.detect.grid import ARM_SLICES
from lae_plugin.detect.weighted_spectra import WeightedSpectra


def merge_arms(flux: Tensor, ivar: Tensor, arms: str = "BRZ") -> WeightedSpectra:
    """Coadd the named `arms` of spectra that hold all three end to end."""
    return WeightedSpectra.merge((name, flux[:, ARM_SLICES[name]], ivar[:, ARM_SLICES[name]]) for name in arms)


@dataclass(frozen=True)
class LabeledSpectra:
    """One row for each spectrum. A number that is unknown, or has no meaning for the row's class, is NaN."""

    flux: Tensor  # (n, WAVE.size), in 1e-17 erg/s/cm2/A; any finite value in a bad pixel
    ivar: Tensor  # (n, WAVE.size), 0 in a bad pixel
    source_class: Tensor
    z: Tensor  # systemic
    z_lya: Tensor  # of the red peak as the instrument sees it
    fwhm: Tensor  # of the red peak as the instrument sees it, in km/s
    line_flux: Tensor  # of Lya, in 1e-17 erg/s/cm2
    snr: Tensor  # of Lya, in the paper's box
    # (n, cells): the cause of a peak in each cell of the coarse search, which only the simulator knows.
    peak_classes: Tensor | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.source_class)

    def _get_columns(self) -> dict[str, Tensor]:
        return {name: column for name, column in vars(self).items() if column is not None}

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(**{name: column[rows] for name, column in self._get_columns().items()})

    def to(self, device: str | torch.device) -> Self:
        return type(self)(**{name: column.to(device) for name, column in self._get_columns().items()})

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join the columns that all `parts` have. A single part is returned as it is, not copied."""
        if len(parts) == 1:
            return parts[0]
        names = set.intersection(*(set(part._get_columns()) for part in parts))
        return cls(**{name: torch.cat([getattr(part, name) for part in parts]) for name in names})

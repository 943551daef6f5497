"""Spectra as tensors of inverse-variance-weighted sums, in which a bad pixel has zero weight."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor

from lae_plugin.constants import C_KMS
from lae_plugin.detect.grid import ARM_PIXELS, FIRST_WAVE, LARGEST, PIXEL

BLOCK = 32  # rows are padded to a multiple of this many pixels, so that they bin evenly
TINY = 1e-20


@cache
def get_constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Return `values` as a float32 tensor that is uploaded once: each upload would synchronize with a GPU."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device)


def wave_to_pixel(wave: Tensor) -> Tensor:
    return (wave - FIRST_WAVE) / PIXEL


def pixel_to_wave(pixel: Tensor) -> Tensor:
    return FIRST_WAVE + PIXEL * pixel.double()


@dataclass(frozen=True)
class WeightedSpectra:
    """Spectra on the merged grid from its first pixel. Where arms overlap they add."""

    sums: Tensor  # (2, spectra, pixels): ivar * flux, and ivar

    @classmethod
    def merge(cls, arms: Iterable[tuple[str, Tensor, Tensor]], base: WeightedSpectra | None = None) -> WeightedSpectra:
        """Coadd (name, flux, ivar) arms, given from blue to red, onto the bluer arms that `base` holds.

        NaN, infinite and negative values become bad pixels.
        """
        arms = list(arms)
        if base is not None and not arms:
            return base
        last_name, last_flux, _ = arms[-1]
        sums = last_flux.new_empty(2, len(last_flux), -(-ARM_PIXELS[last_name].stop // BLOCK) * BLOCK)
        end = ARM_PIXELS[arms[0][0]].start if base is None else base.sums.shape[2]
        sums[..., :end] = 0 if base is None else base.sums
        for name, flux, ivar in arms:
            pixels = ARM_PIXELS[name]
            sums[..., end : pixels.start] = 0
            overlap = sums[..., pixels.start : end].clone()
            weighted, weight = sums[..., pixels]
            # 0 * flux is NaN unless flux is finite.
            torch.add(ivar, flux, alpha=0, out=weight).nan_to_num_(0, 0, 0).clamp_(0, LARGEST)
            torch.clamp(flux, -LARGEST, LARGEST, out=weighted).mul_(weight).nan_to_num_(0)
            sums[..., pixels.start : end] += overlap
            end = pixels.stop
        sums[..., end:] = 0
        return cls(sums)

    @property
    def weighted(self) -> Tensor:
        return self.sums[0]

    @property
    def ivar(self) -> Tensor:
        return self.sums[1]

    def __len__(self) -> int:
        return self.sums.shape[1]

    def select(self, rows: Tensor) -> WeightedSpectra:
        return WeightedSpectra(self.sums.index_select(1, rows))

    def get_window(self, row: Tensor, center: Tensor, half_width: int) -> Tensor:
        """Return `sums` within `half_width` pixels of each center, (2, lines, 2 * half_width + 1); 0 off the grid."""
        size = self.sums.shape[2]
        pixel = center[:, None] + torch.arange(-half_width, half_width + 1, device=center.device)
        inside = (pixel >= 0) & (pixel < size)
        index = (row[:, None] * size + pixel * inside).view(1, -1).expand(2, -1)
        return self.sums.flatten(1).gather(1, index).view(2, *pixel.shape).mul_(inside)

    @cached_property
    def _cumulative_sums(self) -> list[Tensor]:
        """The sums of `weighted` and of `ivar` that precede each pixel, flattened."""
        planes = [plane.new_empty(len(self), plane.shape[1] + 1, dtype=torch.float64) for plane in self.sums]
        for cumulative, plane in zip(planes, self.sums, strict=True):
            cumulative[:, 0], cumulative[:, 1:] = 0, plane
            cumulative.cumsum_(1)
        return [cumulative.flatten() for cumulative in planes]

    def sum_bins(self, row: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
        """Sum `weighted` and `ivar` between successive wavelengths along the last axis of `edges` (lines, ...)."""
        size = self.sums.shape[2]
        row_start = row.int().view(-1, *[1] * (edges.dim() - 1)) * (size + 1)
        index = wave_to_pixel(edges).add_(1).clamp_(0, size).int().add_(row_start).flatten()
        weighted, ivar = (sums.index_select(0, index).view_as(edges).diff().float() for sums in self._cumulative_sums)
        return weighted, ivar.clamp_(min=0)

    def sum_velocity_bins(self, row: Tensor, wave: Tensor, edges_kms: tuple[float, ...]) -> tuple[Tensor, Tensor]:
        return self.sum_bins(row, wave[:, None] * (1 + get_constant(edges_kms, wave.device) / C_KMS))

"""The lines and continua from which spectra are built, for a whole batch at once on any device."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from lae_plugin.constants import C_KMS
from lae_plugin.detect.grid import FIRST_WAVE, MERGED_WAVE, PIXEL
from lae_plugin.training.simulator.sampling import PIXEL_COUNT, BatchSampler, Value

COARSE_STEP = 10  # smooth shapes are computed on every tenth pixel
FILTER_WIDTH = 260.0  # Angstrom: a medium band, as DESI-II selects LAEs in
FILTER_PURITY = 0.97  # the fraction of the lines that could lie in their filter and do


@cache
def get_merged_wave(device: torch.device) -> Tensor:
    return torch.tensor(MERGED_WAVE, dtype=torch.float32, device=device)


def evaluate_gaussian(x: Tensor, sigma: Value) -> Tensor:
    """A Gaussian of unit height. Its tails are clamped above the denormal numbers, which are slow on a CPU."""
    return torch.exp(-0.5 * (x / sigma).square().clamp(max=80))


def render_gaussians(center: Tensor, sigma: Tensor, height: Tensor, half_width_pixels: int) -> Tensor:
    """Sum Gaussians, given as (n, lines) in Angstrom, on the merged grid, each out to `half_width_pixels`."""
    position = (center - FIRST_WAVE) / PIXEL
    pixel = position.round()[..., None] + torch.arange(-half_width_pixels, half_width_pixels + 1, device=center.device)
    values = height[..., None] * evaluate_gaussian(pixel - position[..., None], sigma[..., None] / PIXEL)
    return scatter_onto_grid(pixel.flatten(1), values.flatten(1))


def scatter_onto_grid(pixel: Tensor, values: Tensor) -> Tensor:
    """Sum `values` (n, points) at their `pixel` of the merged grid, and drop those that are off it."""
    padded = torch.zeros(len(pixel), PIXEL_COUNT + 2, device=pixel.device)
    return padded.scatter_add_(1, pixel.clamp(-1, PIXEL_COUNT).long() + 1, values)[:, 1:-1]


@dataclass(frozen=True)
class SpectrumSynthesizer(BatchSampler):
    """A sampler with the instrument that observes each source, and the selection that found it."""

    lsf: Tensor  # (n, 1): Gaussian sigma of the line-spread function, in Angstrom
    lya_range: tuple[float, float]  # Angstrom
    filter_center: Tensor  # (n, 1) in Angstrom; 0 for a target that no filter selected

    def draw_line_wave(self, low: float, high: float) -> Tensor:
        """The wavelength of a principal line between `low` and `high`: in the target's filter, if that is possible."""
        in_filter = self.filter_center + FILTER_WIDTH * self.uniform(-0.5, 0.5)
        is_selected = (in_filter > low) & (in_filter < high) & self.bernoulli(FILTER_PURITY)
        return torch.where(is_selected, in_filter, self.uniform(low, high))

    @property
    def wave(self) -> Tensor:
        return get_merged_wave(self.device)

    @property
    def coarse_wave(self) -> Tensor:
        return self.wave[::COARSE_STEP]

    def tabulate_lines(self, lines: Mapping[float, Value]) -> tuple[Tensor, Tensor]:
        """The rest wavelengths (lines,) and strengths (n, lines) of a table of lines."""
        ones = torch.ones(self.n, 1, device=self.device)
        return torch.tensor(list(lines), device=self.device), torch.cat([ones * value for value in lines.values()], 1)

    def render_lines(
        self, z: Tensor, sigma_kms: Value, fluxes: Mapping[float, Value], half_width_pixels: int = 20
    ) -> Tensor:
        """Narrow Gaussian lines, given as {rest wavelength: flux}, as the instrument sees them."""
        rest, flux = self.tabulate_lines(fluxes)
        center = rest * (1 + z)
        sigma = torch.hypot(center * sigma_kms / C_KMS, self.lsf)
        return render_gaussians(center, sigma, flux / (sigma * math.sqrt(2 * math.pi)), half_width_pixels)

    def render_broad_lines(self, z: Tensor, sigma_kms: Value, fluxes: Mapping[float, Value]) -> Tensor:
        """The same on the coarse grid, for lines far wider than the instrument's."""
        rest, flux = self.tabulate_lines(fluxes)
        center = rest * (1 + z)
        sigma = center * sigma_kms / C_KMS
        shapes = evaluate_gaussian(self.coarse_wave - center[..., None], sigma[..., None])
        return torch.einsum("nl,nlp->np", flux / (sigma * math.sqrt(2 * math.pi)), shapes)

    def render_absorption(
        self, z: Tensor, sigma_kms: Value, widths: Mapping[float, Value], half_width_pixels: int = 40
    ) -> Tensor:
        """The transmission of lines given as {rest wavelength: rest equivalent width before saturation}."""
        return torch.exp(-(1 + z) * self.render_lines(z, sigma_kms, widths, half_width_pixels))

    def render_power_law(self, at: Value, slope: Tensor) -> Tensor:
        """A continuum on the coarse grid that is 1 at the wavelength `at`."""
        return (self.coarse_wave / at) ** slope


def sample_at_wave(spectra: Tensor, wave: Tensor) -> Tensor:
    """Each row's value at its own wavelengths, or at the nearest end of the grid."""
    return spectra.gather(1, ((wave - FIRST_WAVE) / PIXEL).round().long().clamp(0, spectra.shape[1] - 1))


@dataclass(frozen=True)
class SimulatedSource:
    """Noiseless spectra on the merged grid.

    If `snr` is given, `flux` has unit flux in its line at the wavelength `line`, and is scaled to that S/N.
    Otherwise it is in 1e-17 erg/s/cm2/A.
    """

    flux: Tensor
    z: Tensor
    line: Tensor | None = None
    snr: Tensor | None = None
    lya_fwhm: Tensor | None = None  # given if the line is Lya in emission


def draw_line_snr(sampler: BatchSampler, low: float = 0.8, high: float = 100.0) -> Tensor:
    """S/N in the paper's box. Faint lines are the common ones, for LAEs and for their contaminants alike."""
    return low * torch.pow(high / low, sampler.uniform() ** 1.6)

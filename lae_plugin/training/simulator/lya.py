"""Lya profiles, and the forest that absorbs the light to their blue."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lae_plugin.constants import C_KMS, FWHM_PER_SIGMA, LYA, LYB, LYMAN_LIMIT, MAX_Z_RANGE
from lae_plugin.detect.grid import FIRST_WAVE, PIXEL
from lae_plugin.training.simulator.sampling import PIXEL_COUNT, BatchSampler, upsample
from lae_plugin.training.simulator.synthesis import (
    SpectrumSynthesizer,
    evaluate_gaussian,
    scatter_onto_grid,
)

STEP_KMS = 12.0
STEP_COUNT = 768


class Profile(NamedTuple):
    """Unit flux per Angstrom on the merged grid, and the red peak's FWHM in km/s, as the instrument sees them."""

    flux: Tensor
    fwhm: Tensor


def make_velocity_grid(device: torch.device) -> Tensor:
    return STEP_KMS * (torch.arange(STEP_COUNT, device=device) - STEP_COUNT // 2)


def _draw_peak(sampler: BatchSampler, v: Tensor, fwhm: Tensor, steep_fraction: Tensor) -> Tensor:
    """A peak of unit height at v = 0. The side at v < 0 takes `steep_fraction` of the width."""
    steep = (v / (fwhm * steep_fraction)).abs() ** sampler.uniform(1.5, 2.8)
    gentle = (v / (fwhm * (1 - steep_fraction))).abs() ** sampler.uniform(1.0, 2.2)
    return torch.exp2(-torch.where(v < 0, steep, gentle).clamp(max=50))


def draw_galaxy_profiles(sampler: BatchSampler, fwhm: Tensor, z_lya: Tensor) -> tuple[Tensor, Tensor]:
    """Star-forming galaxies' profiles, with the red peak near v = 0, and the velocity of the trough to its blue."""
    v = make_velocity_grid(sampler.device)
    steep_fraction = torch.where(sampler.bernoulli(0.85), sampler.uniform(0.15, 0.5), sampler.uniform(0.4, 0.6))
    shape = _draw_peak(sampler, v, fwhm, steep_fraction)
    wing = torch.exp(-v.abs() / (fwhm * sampler.uniform(0.7, 1.8))) * torch.sigmoid(v / (0.1 * fwhm))
    shape = shape + sampler.bernoulli(0.45) * sampler.uniform(0, 0.3) * wing
    back_scatter = evaluate_gaussian(v - fwhm * sampler.uniform(0.8, 2.5), fwhm * sampler.uniform(0.15, 0.6))
    shape = shape + sampler.bernoulli(0.25) * sampler.log_uniform(0.03, 0.35) * back_scatter
    halo = evaluate_gaussian(v, (fwhm * sampler.uniform(1, 2.5)).clamp(max=1000))
    shape = shape + sampler.bernoulli(0.25) * sampler.log_uniform(0.01, 0.15) * halo

    # A compact peak without wings is the hardest to distinguish from a cosmic ray's track.
    compact = evaluate_gaussian(v, 2 * fwhm / FWHM_PER_SIGMA * torch.where(v < 0, steep_fraction, 1 - steep_fraction))
    shape = torch.where(sampler.bernoulli(0.25), compact, shape)

    ratio = torch.where(sampler.bernoulli(0.9), sampler.log_uniform(0.9, 3.2), sampler.uniform(3, 6))
    separation = (fwhm * ratio).clamp(150, 2000)
    height = torch.where(sampler.bernoulli(0.12), sampler.uniform(0.4, 1.3), sampler.log_uniform(0.02, 0.5))
    blue = _draw_peak(sampler, -(v + separation), fwhm * sampler.log_uniform(0.5, 1.5), sampler.uniform(0.25, 0.55))
    # Beyond z = 3.5 the intergalactic medium removes most blue peaks.
    transmission = torch.where(sampler.bernoulli(0.9), (4.5 / (1 + z_lya)).clamp(max=1) ** sampler.uniform(2, 8), 1.0)
    shape = shape + sampler.bernoulli(0.65) * height * transmission * blue
    central = evaluate_gaussian(v + separation * sampler.uniform(0.35, 0.65), separation * sampler.uniform(0.04, 0.14))
    shape = shape + sampler.bernoulli(0.06) * sampler.log_uniform(0.1, 0.9) * central

    ripples = sampler.uniform(0, 0.1) * sampler.smooth_noise(96, STEP_COUNT)
    ripples += sampler.uniform(0, 0.06) * sampler.smooth_noise(256, STEP_COUNT)
    return shape * ripples.exp(), -0.3 * separation


def draw_agn_profiles(sampler: BatchSampler, fwhm: Tensor) -> tuple[Tensor, Tensor]:
    """Narrow-lined AGN: nearly symmetric, often on a broader base."""
    v = make_velocity_grid(sampler.device)
    core = torch.where(
        sampler.bernoulli(0.5),
        evaluate_gaussian(v, fwhm / 2.355),
        _draw_peak(sampler, v, fwhm, sampler.uniform(0.3, 0.55)),
    )
    base = evaluate_gaussian(v, (fwhm * sampler.uniform(0.8, 2)).clamp(max=1400))
    return core + sampler.bernoulli(0.4) * sampler.uniform(0, 0.3) * base, -fwhm


def observe_profiles(shape: Tensor, trough: Tensor, z_lya: Tensor, lsf: Tensor | float) -> Profile:
    """Place profiles so that the red peak, as the instrument sees it, lies at `z_lya`."""
    v, center = make_velocity_grid(shape.device), LYA * (1 + z_lya)
    frequency = torch.fft.rfftfreq(STEP_COUNT, STEP_KMS, device=shape.device)
    seen = torch.fft.irfft(
        torch.fft.rfft(shape) * evaluate_gaussian(2 * math.pi * frequency * lsf / center * C_KMS, 1.0)
    )

    # The highest maximum redward of the trough; where the peaks have merged, the only one.
    is_maximum = (seen >= F.max_pool1d(seen, 3, 1, 1)) & (seen > 0.3 * seen.amax(1, keepdim=True))
    top = (seen * (1 + 10 * (is_maximum & (v > trough)))).argmax(1, keepdim=True)
    before, height, after = (seen.gather(1, top + step) for step in (-1, 0, 1))
    v_peak = v[top] + 0.5 * STEP_KMS * (before - after) / (before - 2 * height + after).clamp(max=-1e-9)
    fwhm = STEP_KMS * ((seen > height / 2) & (v > torch.minimum(trough, v_peak - 100))).sum(1, keepdim=True)

    half_width = math.ceil(STEP_KMS * STEP_COUNT / 2 / C_KMS * LYA * (1 + MAX_Z_RANGE[1]) / PIXEL)
    pixel = ((center - FIRST_WAVE) / PIXEL).round() + torch.arange(-half_width, half_width + 1, device=shape.device)
    velocity = (FIRST_WAVE + PIXEL * pixel - center) / center * C_KMS
    position = ((velocity + v_peak - v[0]) / STEP_KMS).clamp(0, STEP_COUNT - 1.001)
    source = F.pad(seen[:, 1:-2], (1, 2))
    flux = torch.lerp(source.gather(1, position.long()), source.gather(1, position.long() + 1), position.frac())
    return Profile(scatter_onto_grid(pixel, flux / (source.sum(1, keepdim=True) * STEP_KMS / C_KMS * center)), fwhm)


def draw_forest_transmission(synthesizer: SpectrumSynthesizer, z: Tensor) -> Tensor:
    """The transmission of the intergalactic medium, from a log-normal field of optical depth."""
    wave, rest = synthesizer.wave, synthesizer.wave / (1 + z)
    field = 0.85 * synthesizer.smooth_noise(PIXEL_COUNT // 3) + 0.75 * synthesizer.smooth_noise(PIXEL_COUNT // 12)
    depth = 0.0013 * (wave / LYA) ** 3.8 * synthesizer.lognormal(0.4) * (synthesizer.uniform(1.0, 2.2) * field).exp()
    lumpy = synthesizer.bernoulli(0.75)
    depth = torch.where(lumpy, depth, 0.0022 * (wave / LYA) ** 3.6 * synthesizer.lognormal(0.4))
    depth = depth * (1 + (wave / LYA / 6.3) ** 5)  # the end of reionization
    series = upsample(1 + 0.5 * (synthesizer.coarse_wave < LYB * (1 + z)).float())
    return torch.exp(-(depth * series).clamp(max=30) * (rest < LYA)) * torch.where(rest < LYMAN_LIMIT, 0.1, 1.0)

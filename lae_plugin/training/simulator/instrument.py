"""DESI's noise: its size against wavelength, and the ways in which it is not what IVAR says."""

import torch
from torch import Tensor

from lae_plugin.detect.grid import ARM_PIXELS, ARM_SLICES, PIXEL, WAVE
from lae_plugin.training.simulator.sampling import BatchSampler
from lae_plugin.training.simulator.synthesis import evaluate_gaussian, get_merged_wave, render_gaussians

MID_BLUE = slice(1500, 1501)  # the pixel whose error stands for a spectrum's depth
NIGHT_COUNT = 48  # distinct skies in a batch
MISSING_ARM_RATES = {"B": 0.01, "R": 0.03, "Z": 0.025}
MASKED_LINE_RATE = 0.1  # far above the real one, so that the network learns such lines
# Atomic sky lines and street lamps (Hg, [N I], [O I], Na): the variance that each adds, relative to the continuum's.
SKY_LINES = {4047.7: 0.3, 4359.6: 0.8, 5200.5: 0.3, 5462.3: 0.7, 5578.9: 40.0, 5891.6: 5.0, 5897.6: 3.5,
             6302.0: 14.0, 6365.5: 5.0}  # fmt: skip
# OH bands: first and last wavelength, and the typical variance of a line.
OH_BANDS = [(5880, 6020, 0.5), (6150, 6620, 1.0), (6820, 7060, 3.0), (7230, 7560, 5.0), (7690, 8110, 8.0),
            (8270, 8700, 9.0), (8750, 9120, 10.0), (9300, 9830, 14.0)]  # fmt: skip


def split_into_arms(merged: Tensor) -> Tensor:
    """From the merged grid to the arms end to end."""
    return torch.cat([merged[..., pixels] for pixels in ARM_PIXELS.values()], -1)


def _draw_sky_variance(sampler: BatchSampler) -> Tensor:
    """The variance of a night's sky lines, relative to the continuum's. OH lines fall at random within their bands."""
    atomic = torch.tensor(list(SKY_LINES.items()), device=sampler.device).T
    center = torch.cat(
        [atomic[0].expand(sampler.n, -1), *(sampler.uniform(low, high, 36) for low, high, _ in OH_BANDS)], 1
    )
    height = [
        atomic[1] * sampler.lognormal(0.5, len(SKY_LINES)),
        *(size * sampler.lognormal(1.0, 36) for *_, size in OH_BANDS),
    ]
    sigma = sampler.uniform(0.6, 0.95).expand_as(center)
    return split_into_arms(
        render_gaussians(center, sigma, torch.cat(height, 1) * sampler.lognormal(0.5), half_width_pixels=6)
    )


def _draw_continuum_noise(sampler: BatchSampler) -> Tensor:
    """The error of a pixel between sky lines in 1000 s of dark time, in 1e-17 erg/s/cm2/A."""
    wave = get_merged_wave(sampler.device)
    sigma = 0.42 * (wave / 5000) ** sampler.uniform(-2.0, -0.6)
    sigma = sigma * (1 + sampler.uniform(1.5, 5) * torch.exp((3600 - wave) / sampler.uniform(200, 420)))
    sigma = sigma * (1 + sampler.uniform(0, 2.5) * torch.exp((wave - 9824) / 300))
    sigma = sigma * (
        1 + sampler.uniform(1, 7) * evaluate_gaussian(wave - 7612, 14.0) + 0.6 * evaluate_gaussian(wave - 7650, 20.0)
    )
    collimator = sampler.uniform(0, 0.6) * evaluate_gaussian(
        wave - sampler.uniform(4300, 4450), sampler.uniform(15, 60)
    )
    sigma = split_into_arms(
        sigma * (1 + collimator) * (0.07 * sampler.smooth_noise(24) + 0.03 * sampler.smooth_noise(1500)).exp()
    )
    for name, pixels in ARM_PIXELS.items():  # the dichroics
        arm = wave[pixels]
        blue_edge = sampler.uniform(1, 8) * torch.exp((arm[0] - arm) / sampler.uniform(15, 45)) * (name != "B")
        red_edge = sampler.uniform(0.3, 4) * torch.exp((arm - arm[-1]) / sampler.uniform(20, 70)) * (name != "Z")
        sigma[:, ARM_SLICES[name]] *= (1 + blue_edge + red_edge) * sampler.lognormal(0.2)
    return sigma


def draw_noise_level(sampler: BatchSampler, depth: float | None) -> tuple[Tensor, Tensor]:
    """Each pixel's error, and the fraction of its variance that sky lines make.

    `depth` is the exposure time in units of 1000 s of dark time; with None it ranges from bright time to many hours.
    """
    nights = BatchSampler(NIGHT_COUNT, sampler.generator)
    lines, night = _draw_sky_variance(nights), sampler.choice(NIGHT_COUNT)
    spread = torch.where(sampler.bernoulli(0.6), sampler.lognormal(0.3), sampler.log_uniform(0.15, 4))
    scale = spread if depth is None else depth**-0.5
    return scale * (_draw_continuum_noise(nights) * (1 + lines).sqrt())[night], (lines / (1 + lines))[night]


def draw_residuals(sampler: BatchSampler, sky_fraction: Tensor) -> Tensor:
    """Noise in units of the stated error. Half of it is heavy-tailed, correlated, or has the sky not quite removed."""
    white, is_imperfect = sampler.normal(WAVE.size + 1), sampler.bernoulli(0.5)
    noise = white[:, 1:] + is_imperfect * sampler.bernoulli(0.4) * sampler.uniform(-0.1, 0.25) * white[:, :-1]
    noise = noise * (1 + is_imperfect * sampler.bernoulli(0.6) * sampler.uniform(0, 0.02) * noise.square())
    scale = torch.where(sampler.bernoulli(0.88), sampler.uniform(0.93, 1.06), sampler.log_uniform(0.7, 2.2))
    baseline = sampler.log_uniform(0.01, 0.35) * sampler.smooth_noise(20, WAVE.size)
    baseline += sampler.log_uniform(0.02, 0.6) * (sampler.normal() + 0.5 * sampler.smooth_noise(3, WAVE.size))
    ripples = sampler.log_uniform(0.01, 0.15) * sampler.smooth_noise(300, WAVE.size)
    ripples += sampler.bernoulli(0.06) * sampler.uniform(0, 1.2) * sampler.smooth_noise(1000, WAVE.size)
    ripples += sampler.log_uniform(0.1, 2.5) * sky_fraction * sampler.smooth_noise(WAVE.size // 4, WAVE.size)
    return noise * scale + baseline + is_imperfect * ripples


def draw_sky_offset(sampler: BatchSampler, sigma: Tensor) -> Tensor:
    """A constant flux, of either sign, that a wrong sky level leaves in one spectrum in five."""
    return sampler.bernoulli(0.2) * 0.4 * sampler.normal() * sigma[:, MID_BLUE]


def draw_usable_pixels(sampler: BatchSampler) -> Tensor:
    """False in masked runs, dead amplifiers, missing cameras and the ends of cut-down spectra."""
    pixel = torch.arange(WAVE.size, device=sampler.device)
    start = sampler.uniform(0, WAVE.size, 12)
    length = torch.cat([sampler.log_uniform(1, 6, 8), sampler.log_uniform(3, 60, 3), sampler.log_uniform(50, 1500)], 1)
    present = torch.cat(
        [sampler.bernoulli(0.5) & sampler.bernoulli(0.7, 8), sampler.bernoulli(0.2, 3), sampler.bernoulli(0.04)], 1
    ).float()
    steps = torch.zeros(sampler.n, WAVE.size + 1, device=sampler.device)
    steps.scatter_add_(1, start.long(), present)
    steps.scatter_add_(1, (start + length).long().clamp(max=WAVE.size), -present)
    usable = steps[:, :-1].cumsum(1) < 0.5
    for name, probability in MISSING_ARM_RATES.items():
        usable[:, ARM_SLICES[name]] &= ~sampler.bernoulli(probability)
    cut = sampler.bernoulli(0.025)
    return usable & ~(cut & ((pixel < sampler.uniform(-300, 700)) | (pixel > sampler.uniform(1500, 3300))))


def get_arm_wave(device: torch.device) -> Tensor:
    return split_into_arms(get_merged_wave(device))


def draw_line_masks(sampler: BatchSampler, line_wave: Tensor) -> Tensor:
    """False in a few pixels at or beside some of the lines at `line_wave` (n, 1), which is NaN for no line."""
    half_width = sampler.bernoulli(MASKED_LINE_RATE) * PIXEL / 2 * sampler.log_uniform(1, 6).round()
    distance = (get_arm_wave(sampler.device) - line_wave - 1.2 * sampler.normal()).abs()
    return ~(distance < half_width)

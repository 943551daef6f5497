"""Features of the detector, the sky and the reduction that resemble lines, each drawn on a short range of pixels."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lae_plugin.constants import ATOMIC_SKY_LINES, SKY_NI
from lae_plugin.detect.grid import ARM_SLICES, PIXEL, WAVE
from lae_plugin.detect.source_classes import SourceClass
from lae_plugin.training.simulator.sampling import BatchSampler
from lae_plugin.training.simulator.synthesis import evaluate_gaussian

HALF_WIDTH_PIXELS = 160
OH_FRACTION = 0.4  # of the sky-line residuals; the others are atomic lines
SKY_LINE_WEIGHTS = {SKY_NI[0]: 5.0, SKY_NI[1]: 0.0, 4980.0: 2.0, 4984.2: 0.0}  # 1 unless listed
SKY_DOUBLETS = {SKY_NI[0]: SKY_NI[1], 4980.0: 4984.2}


class Artifacts(NamedTuple):
    """One artifact for each spectrum, on the arms end to end."""

    chi: Tensor  # (n, WAVE.size): what it adds, in units of the error
    ivar_factor: Tensor
    center: Tensor  # (n,): an index into WAVE


def count_artifact_pixels(wave_max: float) -> int:
    """Return how many pixels of WAVE, from its first, may hold an artifact if Lya lies below `wave_max`."""
    return int((wave_max + PIXEL * HALF_WIDTH_PIXELS / 2 > WAVE).sum())


def draw_artifacts(sampler: BatchSampler, classes: Tensor, sky_fraction: Tensor, wave_max: float) -> Artifacts:
    """Draw the artifact that each of `classes` (n, 1) names. Any other class gets none."""
    x = torch.arange(-HALF_WIDTH_PIXELS, HALF_WIDTH_PIXELS + 1, device=sampler.device)
    defect, ivar_factor = _draw_defects(sampler, x)
    sky_center, sky_line = _draw_sky_lines(sampler, x, sky_fraction)
    shapes = {
        SourceClass.DEFECT: defect,
        SourceClass.HUMP: _draw_humps(sampler, x),
        SourceClass.TRACK: _draw_tracks(sampler, x),
        SourceClass.SKY_LINE: sky_line,
    }
    shape = torch.stack([(classes == name) * shape for name, shape in shapes.items()]).sum(0)
    center = torch.where(
        classes[:, 0] == SourceClass.SKY_LINE, sky_center, sampler.choice(count_artifact_pixels(wave_max))
    )
    pixels = (center[:, None] + x) % WAVE.size
    chi = torch.zeros_like(sky_fraction).scatter_(1, pixels, shape)
    ivar_factor = torch.ones_like(sky_fraction).scatter_(1, pixels, ivar_factor.where(classes == SourceClass.DEFECT, 1))
    return Artifacts(chi, ivar_factor, center)


def _draw_defects(sampler: BatchSampler, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return what one of the CCD's or the extraction's defects adds, and the factor by which it changes IVAR."""
    unchanged, white = torch.ones(sampler.n, len(x), device=sampler.device), sampler.normal(len(x))
    # A power law, in which most are barely significant, and a few of any size.
    strength = torch.where(sampler.bernoulli(0.9), 4 * sampler.uniform(0.01, 1) ** -0.9, sampler.log_uniform(20, 1e4))

    # A hit is sharper than any light that came through the optics, and the extraction can make it ring.
    hit = (x == 0) + sampler.uniform(0, 1) * (x == 1) + sampler.bernoulli(0.3) * sampler.uniform(0, 0.5) * (x == -1)
    hit = torch.where(sampler.bernoulli(0.5), hit, hit.flip(1))
    hit = hit - sampler.bernoulli(0.4) * sampler.uniform(0, 0.2) * (x.abs() == 2)
    hit_weight = torch.where(sampler.bernoulli(0.03) & (x == 0), sampler.log_uniform(3, 1e4), 1.0)

    inside = (x >= 0) * (x < sampler.log_uniform(14, HALF_WIDTH_PIXELS))
    variation = torch.where(sampler.bernoulli(0.5), sampler.smooth_noise(20, len(x)), sampler.smooth_noise(70, len(x)))
    column = inside * (
        1 + sampler.uniform(0, 0.6) * white + sampler.bernoulli(0.6) * sampler.uniform(0, 1.5) * variation
    )
    column = column * torch.exp(-x.abs() * sampler.bernoulli(0.3) / sampler.uniform(5, 60))

    width = sampler.log_uniform(0.6, 1.2)
    stray = evaluate_gaussian(x - sampler.uniform(-0.5, 0.5), width) / width.sqrt()
    undershoot = evaluate_gaussian(x - 3 * sampler.normal().sign() * width, width)
    stray = stray - sampler.bernoulli(0.3) * sampler.uniform(0.3, 1) * undershoot

    beyond = torch.maximum(x - sampler.log_uniform(1, 25), -1 - x)
    edge = (beyond >= 0) * torch.exp(-beyond.clamp(0, 20) / sampler.uniform(0.4, 2.5))
    edge = edge * torch.where(x < 0, sampler.uniform(-0.3, 1), sampler.uniform(-0.3, 1))
    burst = white * evaluate_gaussian(x, sampler.log_uniform(3, 60))
    swell = evaluate_gaussian(x, sampler.log_uniform(18, 60)) * (1 + 0.3 * sampler.smooth_noise(16, len(x)))
    fractions, shapes, ivar_factors = zip(
        (0.44, strength * hit, hit_weight / (1 + sampler.bernoulli(0.4) * sampler.uniform(0, 2) * hit.abs())),
        (0.22, 0.3 * strength * column * torch.where(sampler.bernoulli(0.8), 1, -1), unchanged),
        (0.08, 3.5 * sampler.uniform(0.02, 1) ** -0.4 * stray, unchanged),
        (0.08, strength * edge, (beyond >= 0).float()),
        (0.06, sampler.log_uniform(2, 20) * burst, unchanged),
        (0.12, sampler.log_uniform(0.7, 6) * swell * torch.where(sampler.bernoulli(0.7), 1, -1), unchanged),
        strict=True,
    )
    chosen = sampler.categorical(fractions)[:, 0], torch.arange(sampler.n, device=sampler.device)
    return torch.stack(shapes)[chosen], torch.stack(ivar_factors)[chosen]


def _draw_humps(sampler: BatchSampler, x: Tensor) -> Tensor:
    """Draw an irregular excess of four to eight sigma."""
    width = sampler.log_uniform(1.5, 14) * torch.where(x < 0, sampler.lognormal(0.3), 1.0)
    hump = evaluate_gaussian(x, width) * (0.3 * sampler.smooth_noise(60, len(x))).exp()
    return 4 * sampler.uniform(0.004, 1) ** -0.13 * F.normalize(hump)


def _draw_tracks(sampler: BatchSampler, x: Tensor) -> Tensor:
    """Draw a cosmic ray's track: a log-normal charge in each pixel, blurred by diffusion but not by the optics."""
    length = torch.where(sampler.bernoulli(0.9), sampler.uniform(2, 13), sampler.log_uniform(12, 40)).ceil()
    start = -(length / 2).floor()
    charge = (x >= start) * (x < start + length) * (sampler.uniform(0.25, 0.7) * sampler.normal(len(x))).exp()
    leak = sampler.uniform(0, 0.17)
    track = (1 - 2 * leak) * charge + leak * (charge.roll(1, 1) + charge.roll(-1, 1))
    peak = torch.where(sampler.bernoulli(0.9), sampler.log_uniform(3, 40), sampler.log_uniform(30, 1000))
    return peak * track / track.amax(1, keepdim=True)


def _draw_sky_lines(sampler: BatchSampler, x: Tensor, sky_fraction: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pixel and the shape of a sky line that was not fully subtracted, or at the wrong wavelength."""
    index = sampler.categorical([SKY_LINE_WEIGHTS.get(line, 1.0) for line in ATOMIC_SKY_LINES])
    table = torch.tensor([(line, SKY_DOUBLETS.get(line, line) - line) for line in ATOMIC_SKY_LINES], device=x.device)
    wave, separation = table[index].unbind(2)
    # Between the arms' overlaps, the index into WAVE is that into the merged grid plus the repeated pixels.
    is_red = wave > WAVE[ARM_SLICES["B"]][-1]
    atomic = (wave - WAVE[0]) / PIXEL + is_red * round(
        ARM_SLICES["R"].start - (WAVE[ARM_SLICES["R"]][0] - WAVE[0]) / PIXEL
    )
    cumulative = sky_fraction[:, ARM_SLICES["R"].start :].clamp(min=1e-3).square_().square_().cumsum_(1)
    oh = ARM_SLICES["R"].start + torch.searchsorted(cumulative, sampler.uniform() * cumulative[:, -1:])
    is_oh = sampler.bernoulli(OH_FRACTION)
    position = torch.where(is_oh, oh, atomic) + 0.25 * sampler.normal()
    separation = torch.where(is_oh, sampler.bernoulli(0.3) * sampler.uniform(-3, 3), separation) / PIXEL

    offset, width = x - (position - position.round()), sampler.uniform(0.68, 1.1)
    shape = evaluate_gaussian(offset, width) + sampler.uniform(0.4, 0.9) * evaluate_gaussian(offset - separation, width)
    shape = shape + sampler.bernoulli(0.3) * 2 * sampler.normal() * shape.diff(prepend=shape[:, :1])
    return position.round().long()[:, 0], sampler.log_uniform(3, 60) * F.normalize(shape)

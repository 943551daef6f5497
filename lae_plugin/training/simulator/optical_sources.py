"""Sources seen in their optical light: emission-line galaxies, blends and stars."""

from statistics import fmean

import torch
from torch import Tensor

from lae_plugin import constants as k
from lae_plugin.constants import C_KMS
from lae_plugin.detect.source_classes import SourceClass
from lae_plugin.training.simulator.sampling import PIXEL_COUNT, Value, upsample
from lae_plugin.training.simulator.synthesis import SimulatedSource, SpectrumSynthesizer, draw_line_snr, sample_at_wave

# The observed range, in Angstrom, of the principal line of each class of galaxy.
LINE_RANGES = {SourceClass.OII: (3730.0, 5575.0), SourceClass.OIII: (5008.0, 9000.0), SourceClass.ELG: (5575.0, 9800.0)}
BALMER = {k.HALPHA: 2.86, k.HBETA: 1.0, k.HGAMMA: 0.47, k.HDELTA: 0.26, 3971.2: 0.16, 3890.2: 0.11, 3836.5: 0.07}
# Typical equivalent widths in cool stars, in Angstrom: Ca II, Ca I, the G band, Fe I, Mg b and Na D.
METALS = {k.CAII[0]: 10, k.CAII[1]: 8, 4227.9: 2, 4305.0: 5, 4384.8: 3, 5176.7: 4, 5271.0: 2, 5894.0: 3}
# Band heads and their relative depths. TiO and MgH fade to the red of the head, the Swan bands of C2 to the blue.
TIO = {4586.0: 0.4, 4628.0: 0.4, 4762.0: 0.8, 4806.0: 0.4, 4956.0: 1.0, 5168.0: 1.0, 5450.0: 0.8, 5599.0: 0.5,
       5849.0: 0.9, 6160.0: 1.1, 6653.0: 0.7, 7056.0: 1.2, 7591.0: 1.0, 8434.0: 0.6}  # fmt: skip
SWAN = {4384.0: 0.6, 4738.0: 1.0, 5167.0: 1.2, 5637.0: 0.9, 6193.0: 0.4}


def draw_nebular_lines(synthesizer: SpectrumSynthesizer, z: Tensor, oiii: Tensor, halpha: Tensor) -> Tensor:
    """An H II region's lines, for unit [O II] flux."""
    red = synthesizer.uniform(0.42, 0.6)
    dust = synthesizer.uniform(0, 1.2)
    fluxes: dict[float, Value] = {
        rest: halpha * ratio / 2.86 * (rest / k.HALPHA) ** dust for rest, ratio in BALMER.items()
    }
    nii, sii = halpha * synthesizer.log_uniform(0.01, 0.7), halpha * synthesizer.log_uniform(0.03, 0.3)
    mgii = synthesizer.bernoulli(0.5) * synthesizer.log_uniform(0.02, 0.45)
    fluxes |= {
        k.OII[0]: 1 - red, k.OII[1]: red, k.NEIII: oiii * synthesizer.uniform(0.04, 0.12), k.OIII[0]: oiii / 2.98,
        k.OIII[1]: oiii, k.NII[0]: nii / 3, k.NII[1]: nii, k.SII[0]: sii, k.SII[1]: 0.72 * sii,
        5877.2: 0.04 * halpha,
        k.MGII[0]: mgii, k.MGII[1]: mgii * synthesizer.uniform(0.4, 0.9),
        k.CIII[0]: 0.03 * oiii, k.CIII[1]: 0.02 * oiii,
    }  # fmt: skip
    sigma = torch.where(synthesizer.bernoulli(0.85), synthesizer.uniform(12, 100), synthesizer.uniform(80, 220))
    rotation = (1 + z) * synthesizer.bernoulli(0.25) * synthesizer.uniform(0, 130) / C_KMS
    side = synthesizer.uniform(0.25, 0.75)
    return side * synthesizer.render_lines(z - rotation, sigma, fluxes) + (1 - side) * synthesizer.render_lines(
        z + rotation, sigma, fluxes
    )


def draw_stellar_continuum(synthesizer: SpectrumSynthesizer, z: Tensor, age: Tensor) -> Tensor:
    """A galaxy's continuum, about 1 at 4200 A. `age` runs from 0, a starburst, to 1, long dead."""
    rest = synthesizer.coarse_wave / (1 + z)
    slope = synthesizer.uniform(-2.2, -0.3) * (1 - age) + synthesizer.uniform(-0.5, 0.7) * age
    jump = 1 - 0.75 * age * torch.sigmoid((synthesizer.uniform(3750, 4000) - rest) / 60)
    widths: dict[float, Value] = {line: width * age for line, width in METALS.items()}
    widths |= dict.fromkeys(BALMER, synthesizer.uniform(0, 7) * (1 - age))
    widths |= dict.fromkeys((2344.2, 2382.8, 2586.6, 2600.2, *k.MGII), synthesizer.uniform(0, 2.5))
    texture = 1 + 0.08 * age * synthesizer.smooth_noise(PIXEL_COUNT // 9)
    smooth = upsample(synthesizer.render_power_law(4200 * (1 + z), slope) * jump)
    return smooth * texture * synthesizer.render_absorption(z, synthesizer.uniform(80, 450), widths)


def _draw_star_forming_galaxy(synthesizer: SpectrumSynthesizer, z: Tensor) -> Tensor:
    """A galaxy of unit [O II] flux. One in twelve has next to no [O III] or H-alpha."""
    weak = torch.where(synthesizer.bernoulli(1 / 12), synthesizer.log_uniform(0.2, 1), 1.0)
    lines = draw_nebular_lines(
        synthesizer, z, weak * synthesizer.log_uniform(0.1, 4), weak * synthesizer.log_uniform(0.35, 3.5)
    )
    return lines + draw_stellar_continuum(synthesizer, z, synthesizer.uniform() ** 2) / (
        synthesizer.log_uniform(6, 300) * (1 + z)
    )


def _draw_oii_emitter(synthesizer: SpectrumSynthesizer, source_class: SourceClass) -> SimulatedSource:
    wave = synthesizer.draw_line_wave(*LINE_RANGES[source_class])
    z = wave / fmean(k.OII) - 1
    return SimulatedSource(_draw_star_forming_galaxy(synthesizer, z), z, wave, draw_line_snr(synthesizer))


def draw_oii(synthesizer: SpectrumSynthesizer) -> SimulatedSource:
    return _draw_oii_emitter(synthesizer, SourceClass.OII)


def draw_elg(synthesizer: SpectrumSynthesizer) -> SimulatedSource:
    return _draw_oii_emitter(synthesizer, SourceClass.ELG)


def draw_oiii(synthesizer: SpectrumSynthesizer) -> SimulatedSource:
    wave, strength = synthesizer.draw_line_wave(*LINE_RANGES[SourceClass.OIII]), synthesizer.log_uniform(1.5, 25)
    z = wave / k.OIII[1] - 1
    lines = draw_nebular_lines(synthesizer, z, strength, strength * synthesizer.log_uniform(0.3, 1.5)) / strength
    continuum = draw_stellar_continuum(synthesizer, z, synthesizer.uniform(0, 0.3)) / synthesizer.log_uniform(20, 2500)
    return SimulatedSource(lines + continuum, z, wave, draw_line_snr(synthesizer))


def draw_blend(synthesizer: SpectrumSynthesizer) -> SimulatedSource:
    z, behind = synthesizer.uniform(0.01, 0.6), synthesizer.uniform(0.05, 1.3)
    lines = draw_nebular_lines(synthesizer, z, synthesizer.log_uniform(0.1, 3), synthesizer.log_uniform(0.7, 6))
    front = (
        draw_stellar_continuum(synthesizer, z, synthesizer.uniform(0.2, 1))
        + synthesizer.bernoulli(0.5) * synthesizer.log_uniform(1, 30) * lines
    )
    flux = synthesizer.log_uniform(0.5, 30) * front + synthesizer.log_uniform(3, 100) * _draw_star_forming_galaxy(
        synthesizer, behind
    )
    return SimulatedSource(flux, z)


def _draw_molecular_bands(
    synthesizer: SpectrumSynthesizer, z: Tensor, heads: dict[float, float], fade: Tensor
) -> Tensor:
    """The optical depth of molecular bands, which fade over `fade` Angstrom: to the blue if that is negative."""
    rest, depth = synthesizer.tabulate_lines(heads)
    beyond = (synthesizer.coarse_wave - (rest * (1 + z))[..., None]) / fade[..., None]
    depth = depth * synthesizer.lognormal(0.3, len(heads))
    return (depth[..., None] * (beyond > 0) * torch.exp(-beyond.clamp(0, 30))).sum(1)


def draw_star(synthesizer: SpectrumSynthesizer) -> SimulatedSource:
    """From M dwarfs and carbon stars to white dwarfs; flaring, or accreting from a companion."""
    z = 120 * synthesizer.normal() / C_KMS
    kelvin = torch.where(
        synthesizer.bernoulli(0.55), synthesizer.uniform(2600, 4200), synthesizer.log_uniform(4000, 30000)
    )
    cool, carbon = torch.sigmoid((5800 - kelvin) / 700), synthesizer.bernoulli(0.06)
    planck = synthesizer.coarse_wave**-5 / torch.expm1(1.4388e8 / (synthesizer.coarse_wave * kelvin))
    oxide = ((4300 - kelvin) / 1400).clamp(min=0) * _draw_molecular_bands(
        synthesizer, z, TIO, synthesizer.uniform(50, 200)
    )
    bands = torch.where(
        carbon,
        synthesizer.uniform(0.3, 2) * _draw_molecular_bands(synthesizer, z, SWAN, -synthesizer.uniform(50, 150)),
        oxide,
    )
    hydrogen = synthesizer.render_broad_lines(
        z, synthesizer.log_uniform(500, 3000), dict.fromkeys(BALMER, synthesizer.uniform(2, 30))
    )
    flux = upsample(planck / planck[:, 120:121] * torch.exp(-bands - (1 - cool) * hydrogen))  # 1 at 4560 A

    metals = {line: width * cool * synthesizer.lognormal(0.5) for line, width in METALS.items()}
    blanket = (1.1 * synthesizer.smooth_noise(PIXEL_COUNT // 3)).exp() * synthesizer.uniform(0, 0.25) * cool
    flux = flux * synthesizer.render_absorption(z, synthesizer.uniform(60, 450), metals) * torch.exp(-blanket)
    flux = flux + sample_at_wave(flux, torch.full_like(z, 4700)).clamp(min=0.3) * _draw_stellar_emission(synthesizer, z)
    return SimulatedSource(synthesizer.log_uniform(0.1, 40) * flux, z)


def _draw_stellar_emission(synthesizer: SpectrumSynthesizer, z: Tensor) -> Tensor:
    """A chromosphere's narrow lines or a disc's double-horned ones, for a continuum of 1."""
    disc = synthesizer.bernoulli(0.2)
    hbeta = synthesizer.bernoulli(0.7) * synthesizer.log_uniform(1, 120)
    decrement = synthesizer.uniform(0, 1.1)
    fluxes: dict[float, Value] = {
        rest: hbeta * ratio**decrement * synthesizer.lognormal(0.25) for rest, ratio in BALMER.items()
    }
    fluxes |= dict.fromkeys(k.CAII, hbeta * synthesizer.log_uniform(0.1, 2) * torch.where(disc, 0.15, 1.0))
    fluxes |= dict.fromkeys((4027.3, 4472.7, 4923.3, 5017.1, 5877.2), hbeta * disc * synthesizer.uniform(0, 0.3))
    fluxes[4687.0] = hbeta * disc * synthesizer.log_uniform(0.03, 1.5)
    sigma = torch.where(disc, synthesizer.uniform(120, 600), synthesizer.uniform(10, 70))
    horns = disc * synthesizer.uniform(0, 600) / C_KMS
    return 0.5 * (
        synthesizer.render_lines(z - horns, sigma, fluxes, half_width_pixels=48)
        + synthesizer.render_lines(z + horns, sigma, fluxes, half_width_pixels=48)
    )


def draw_faint_continuum(synthesizer: SpectrumSynthesizer) -> SimulatedSource:
    """A featureless source, or none."""
    level = synthesizer.bernoulli(0.7) * synthesizer.log_uniform(0.005, 0.6)
    flux = level * upsample(synthesizer.render_power_law(4800.0, synthesizer.uniform(-2.2, 0.5)))
    return SimulatedSource(flux, torch.full_like(level, torch.nan))


def draw_sky(synthesizer: SpectrumSynthesizer) -> SimulatedSource:
    return SimulatedSource(
        torch.zeros(synthesizer.n, PIXEL_COUNT, device=synthesizer.device), torch.full_like(synthesizer.lsf, torch.nan)
    )

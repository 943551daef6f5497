"""Sources seen in their ultraviolet: LAEs, Lyman-break galaxies, narrow-lined AGN and quasars."""

import torch
from torch import Tensor

from lae_plugin import constants as k
from lae_plugin.constants import C_KMS, LYA
from lae_plugin.training.simulator import lya
from lae_plugin.training.simulator.optical_sources import draw_nebular_lines
from lae_plugin.training.simulator.sampling import Value, upsample
from lae_plugin.training.simulator.synthesis import (
    SimulatedSource,
    SpectrumSynthesizer,
    draw_line_snr,
    evaluate_gaussian,
    sample_at_wave,
)

# Typical rest equivalent widths in Angstrom: interstellar Si II, O I, C II, Si IV, C IV, Fe II and Al II.
INTERSTELLAR = {
    1190.4: 0.8, 1193.3: 0.8, 1206.5: 1.2, 1260.4: 1.6, 1302.2: 1.2, 1304.4: 1.0, 1334.5: 1.7, k.SIIV[0]: 1.7,
    k.SIIV[1]: 1.2, 1526.7: 1.6, k.CIV[0]: 1.8, k.CIV[1]: 1.3, 1608.5: 0.9, 1670.8: 1.0, 2344.2: 1.5, 2382.8: 1.7,
    2586.6: 1.6, 2600.2: 1.9, k.MGII[0]: 2.0, k.MGII[1]: 1.8,
}  # fmt: skip

# Typical rest equivalent widths of a quasar's broad lines and iron blends, in Angstrom.
BROAD_LINES = {
    1033.0: 9, LYA: 75, 1240.1: 18, 1262.6: 2, 1305.5: 3.5, 1335.3: 1.2, 1399.8: 9, 1549.1: 35, 1600.0: 4, k.HEII: 5,
    1664.0: 4, 1750.0: 1, 1859.0: 3, 1892.0: 4, 1908.7: 17, 2080.0: 3, 2326.4: 1.5, 2430.0: 3, 2500.0: 8, 2620.0: 4,
    2750.0: 8, 2799.5: 35, 2850.0: 8, 2960.0: 8, 3200.0: 5, k.HDELTA: 7, k.HGAMMA: 20, 4570.0: 15, k.HBETA: 60,
    5250.0: 15, k.HALPHA: 250,
}  # fmt: skip


def draw_starburst_continuum(synthesizer: SpectrumSynthesizer, z: Tensor, trough: Tensor) -> Tensor:
    """Young stars behind their own gas: 1 at 1280 A, with a damped Lya trough of rest half width `trough`."""
    smooth = synthesizer.render_power_law(1280 * (1 + z), synthesizer.uniform(-2.7, -0.2))
    winds = {1232.0: -1.5, 1243.0: 1.0, 1390.0: -1.0, 1540.0: -3.0, 1553.0: 1.0, k.HEII: 1.2, 1175.7: -1.5}
    smooth = smooth * torch.exp((1 + z) * synthesizer.uniform(0, 1.6) * synthesizer.render_broad_lines(z, 900.0, winds))
    outflow = (1 + z) * (1 - synthesizer.uniform(0, 300) / C_KMS) - 1
    strength = synthesizer.uniform(0, 1.8)
    widths = {rest: width * strength for rest, width in INTERSTELLAR.items()}
    damped = torch.exp(-(trough / (synthesizer.wave / (1 + outflow) - LYA)).square().clamp(max=30))
    absorbed = synthesizer.render_absorption(outflow, synthesizer.uniform(100, 300), widths) * damped
    return upsample(smooth) * absorbed * lya.draw_forest_transmission(synthesizer, z)


def _draw_nebular_uv_lines(synthesizer: SpectrumSynthesizer, z: Tensor) -> Tensor:
    """A star-forming galaxy's other lines, for unit Lya flux. A metal-poor dwarf has strong, narrow C IV."""
    ratio, is_dwarf = synthesizer.log_uniform, synthesizer.bernoulli(0.08)
    civ = torch.where(is_dwarf, ratio(0.08, 0.5), synthesizer.bernoulli(0.4) * ratio(0.005, 0.08))
    ciii, oiii = (
        torch.where(is_dwarf, civ * ratio(0.2, high), ratio(low, top))
        for low, top, high in [(0.003, 0.1, 1.2), (0.002, 0.035, 0.7)]
    )
    heii = torch.where(is_dwarf, civ * ratio(0.04, 0.35), ratio(0.002, 0.04))
    mgii = synthesizer.bernoulli(0.5) * ratio(0.003, 0.06)
    fluxes = {
        k.CIV[0]: 0.6 * civ, k.CIV[1]: 0.4 * civ, k.HEII: heii, k.OIII_UV[0]: 0.4 * oiii, k.OIII_UV[1]: oiii,
        k.CIII[0]: 0.58 * ciii, k.CIII[1]: 0.42 * ciii, k.MGII[0]: mgii, k.MGII[1]: 0.6 * mgii,
    }  # fmt: skip
    return synthesizer.render_lines(z, synthesizer.uniform(20, torch.where(is_dwarf, 90, 130)), fluxes)


def draw_lae(synthesizer: SpectrumSynthesizer) -> SimulatedSource:
    """From emitters without a continuum to Lyman-break galaxies with weak Lya in a damped trough; a few are blended."""
    z_lya = synthesizer.draw_line_wave(*synthesizer.lya_range) / LYA - 1
    z = (1 + z_lya) * (1 + (k.DELTA_V_KMS + k.DELTA_V_SCATTER_KMS * synthesizer.normal()) / C_KMS) - 1
    fwhm = torch.where(
        synthesizer.bernoulli(0.7), 320 * synthesizer.lognormal(0.42), synthesizer.log_uniform(100, 1000)
    )
    profile = lya.observe_profiles(
        *lya.draw_galaxy_profiles(synthesizer, fwhm.clamp(100, 1000), z_lya), z_lya, synthesizer.lsf
    )
    is_weak = synthesizer.bernoulli(0.12)
    equivalent_width = torch.where(is_weak, synthesizer.log_uniform(3, 20), synthesizer.log_uniform(17, 400))
    trough = torch.where(is_weak, synthesizer.log_uniform(1, 14), synthesizer.log_uniform(0.3, 9))
    continuum = draw_starburst_continuum(synthesizer, z, trough) / (equivalent_width * (1 + z))
    foreground = draw_nebular_lines(
        synthesizer, synthesizer.uniform(0.5, 1.6), synthesizer.log_uniform(0.1, 4), synthesizer.log_uniform(0.4, 3)
    )
    foreground = (foreground + synthesizer.log_uniform(0.002, 0.03)) * synthesizer.log_uniform(0.2, 3)
    flux = profile.flux + _draw_nebular_uv_lines(synthesizer, z) + continuum + synthesizer.bernoulli(0.02) * foreground
    return SimulatedSource(flux, z, LYA * (1 + z_lya), draw_line_snr(synthesizer), profile.fwhm)


def draw_lbg(synthesizer: SpectrumSynthesizer) -> SimulatedSource:
    z = synthesizer.uniform(1.6, 5.5)
    return SimulatedSource(
        synthesizer.log_uniform(0.1, 3) * draw_starburst_continuum(synthesizer, z, synthesizer.uniform(3, 16)), z
    )


def _draw_narrow_line_region(synthesizer: SpectrumSynthesizer, z: Tensor, fwhm: Tensor) -> Tensor:
    """An obscured AGN's lines other than Lya, for unit C IV flux."""
    ratio = synthesizer.log_uniform
    ovi, nv, ciii, mgii = ratio(0.03, 0.6), ratio(0.02, 0.8), ratio(0.08, 0.8), ratio(0.03, 0.5)
    oii, oiii = ratio(0.08, 1.5), ratio(0.8, 6)
    fluxes: dict[float, Value] = {
        k.OVI[0]: 0.6 * ovi, k.OVI[1]: 0.4 * ovi, k.NV[0]: 0.6 * nv, k.NV[1]: 0.4 * nv, 1399.8: ratio(0.02, 0.3),
        1486.5: ratio(0.01, 0.1), k.CIV[0]: 0.6, k.CIV[1]: 0.4, k.HEII: ratio(0.1, 0.9),
        k.OIII_UV[1]: ratio(0.02, 0.2), k.CIII[0]: 0.5 * ciii, k.CIII[1]: 0.5 * ciii, 2326.4: ratio(0.02, 0.3),
        2423.8: ratio(0.03, 0.3), k.MGII[0]: 0.6 * mgii, k.MGII[1]: 0.4 * mgii, k.NEV: ratio(0.05, 0.5),
        k.OII[0]: 0.5 * oii, k.OII[1]: 0.5 * oii, k.NEIII: 0.08 * oiii, k.HBETA: 0.1 * oiii, k.OIII[0]: oiii / 3,
        k.OIII[1]: oiii,
    }  # fmt: skip
    return synthesizer.render_lines(z, fwhm / k.FWHM_PER_SIGMA, fluxes, half_width_pixels=90)


def draw_agn(synthesizer: SpectrumSynthesizer) -> SimulatedSource:
    z_lya, fwhm = synthesizer.draw_line_wave(*synthesizer.lya_range) / LYA - 1, synthesizer.log_uniform(250, 1500)
    z = (1 + z_lya) * (1 + synthesizer.bernoulli(0.6) * (130 * synthesizer.normal() - 100) / C_KMS) - 1
    shapes = zip(
        lya.draw_galaxy_profiles(synthesizer, fwhm.clamp(max=1000), z_lya),
        lya.draw_agn_profiles(synthesizer, fwhm),
        strict=True,
    )
    scattered = synthesizer.bernoulli(0.3)
    shape, trough = (torch.where(scattered, *pair) for pair in shapes)
    profile = lya.observe_profiles(shape, trough, z_lya, synthesizer.lsf)
    metals = _draw_narrow_line_region(synthesizer, z, (fwhm * synthesizer.lognormal(0.25)).clamp(max=1600))
    continuum = draw_starburst_continuum(synthesizer, z, synthesizer.log_uniform(0.1, 5)) / (
        synthesizer.log_uniform(25, 600) * (1 + z)
    )
    flux = profile.flux + synthesizer.log_uniform(0.17, 1.0) * metals + continuum
    return SimulatedSource(flux, z, LYA * (1 + z_lya), draw_line_snr(synthesizer, 1.5), profile.fwhm)


def draw_type2(synthesizer: SpectrumSynthesizer) -> SimulatedSource:
    """Narrow-lined AGN whose Lya lies to the blue of DESI's range."""
    z = synthesizer.uniform(0.9, 1.95)
    fwhm = synthesizer.log_uniform(150, 1400)
    lines = _draw_narrow_line_region(synthesizer, z, fwhm)
    lines = lines + synthesizer.render_lines(
        z, fwhm / k.FWHM_PER_SIGMA, {LYA: synthesizer.log_uniform(1, 8)}, half_width_pixels=48
    )
    continuum = draw_starburst_continuum(synthesizer, z, synthesizer.log_uniform(0.1, 3)) / (
        synthesizer.log_uniform(8, 200) * (1 + z)
    )
    return SimulatedSource(lines + continuum, z, (k.CIV[0] * (1 + z)).clamp(3700, 5500), draw_line_snr(synthesizer))


def draw_quasar(synthesizer: SpectrumSynthesizer) -> SimulatedSource:
    z = torch.where(synthesizer.bernoulli(0.45), synthesizer.uniform(1.9, 3.7), synthesizer.uniform(0.2, 6.2))
    rest, widths = synthesizer.tabulate_lines(BROAD_LINES)
    slope = synthesizer.uniform(-2.3, -0.6) + synthesizer.bernoulli(0.2) * synthesizer.uniform(0, 2.2)
    widths = widths * synthesizer.lognormal(0.45) * synthesizer.lognormal(0.35, len(rest)) * (1 + z)
    fluxes = dict(zip(BROAD_LINES, (widths * (rest * (1 + z) / 4800) ** slope).split(1, dim=1), strict=True))
    sigma, core = synthesizer.log_uniform(700, 3000), synthesizer.uniform(0.25, 0.8)
    blueshifted = z - (1 + z) * synthesizer.uniform(-200, 1000) / C_KMS
    smooth = synthesizer.render_power_law(4800.0, slope) + core * synthesizer.render_broad_lines(z, sigma, fluxes)
    smooth = smooth + (1 - core) * synthesizer.render_broad_lines(
        blueshifted, sigma * synthesizer.uniform(1.8, 3.2), fluxes
    )

    fraction = synthesizer.bernoulli(0.5) * synthesizer.log_uniform(0.02, 0.4)
    narrow = {line: fraction * fluxes[line] for line in (LYA, 1549.1, k.HEII, 1908.7, 2799.5, k.HBETA, k.HALPHA)}
    oiii = fluxes[k.HBETA] * synthesizer.log_uniform(0.05, 1.5)
    narrow |= {k.OIII[1]: oiii, k.OIII[0]: oiii / 3, k.OII[1]: oiii / 5, k.NEIII: oiii / 10, k.NEV: oiii / 10}
    flux = upsample(smooth * _draw_broad_absorption(synthesizer, z)) + synthesizer.render_lines(
        z, synthesizer.uniform(150, 650), narrow, half_width_pixels=56
    )

    # Gas near the quasar can cut a broad line into narrow pieces.
    nearby = z - (1 + z) * synthesizer.uniform(-800, 2500) / C_KMS
    depth = synthesizer.bernoulli(0.3) * synthesizer.log_uniform(0.5, 8)
    troughs = {
        LYA: depth * synthesizer.log_uniform(1, 5),
        **dict.fromkeys((*k.NV, *k.CIV), depth * synthesizer.uniform(0, 0.6)),
    }
    flux = (
        flux
        * synthesizer.render_absorption(nearby, synthesizer.log_uniform(50, 500), troughs)
        * lya.draw_forest_transmission(synthesizer, z)
    )
    return SimulatedSource(
        synthesizer.log_uniform(0.08, 15) * flux / sample_at_wave(flux, LYA * (1 + z) + 400).clamp(min=0.3), z
    )


def _draw_broad_absorption(synthesizer: SpectrumSynthesizer, z: Tensor) -> Tensor:
    """The transmission, on the coarse grid, of a wind that one quasar in five has."""
    rest, strength = synthesizer.tabulate_lines(
        {1033.0: 1.0, LYA: 0.5, 1240.1: 1.0, 1398.0: 0.5, 1549.1: 1.0, 1859.0: 0.1}
    )
    speed = synthesizer.log_uniform(1500, 18000)
    velocity = (synthesizer.coarse_wave / (rest * (1 + z))[..., None] - 1) * C_KMS
    troughs = evaluate_gaussian(velocity + speed[..., None], (speed * synthesizer.uniform(0.15, 0.6))[..., None])
    depth = (strength[..., None] * troughs).sum(1) * (0.6 * synthesizer.smooth_noise(300, velocity.shape[-1])).exp()
    return torch.exp(-depth * synthesizer.bernoulli(0.2) * synthesizer.log_uniform(0.5, 5))

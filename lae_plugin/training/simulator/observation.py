"""Sources, noise and artifacts, combined into observed spectra with their truth."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from lae_plugin.constants import C_KMS, DEFAULT_Z_RANGE, LYA, SNR_BOX_KMS
from lae_plugin.detect.coarse_search import run_coarse_search
from lae_plugin.detect.grid import ARM_PIXELS, ARM_SLICES, LSF_SIGMA, PIXEL
from lae_plugin.detect.source_classes import ARTIFACT_CLASSES, SourceClass
from lae_plugin.training.labeled_spectra import LabeledSpectra, merge_arms
from lae_plugin.training.simulator import instrument, population
from lae_plugin.training.simulator.artifacts import draw_artifacts
from lae_plugin.training.simulator.sampling import PIXEL_COUNT, BatchSampler
from lae_plugin.training.simulator.synthesis import SimulatedSource, SpectrumSynthesizer, get_merged_wave

DEFAULT_LAE_RATE = 0.4
PILOT_DEPTH = 10.0  # the exposure, in units of 1000 s, at which a pilot program's lines have the S/N that is drawn
MASKED_ARTIFACT_FRACTION = 0.15  # of the masks that fall on a line; the others fall on the source's
MIN_CAUSE_SIGNIFICANCE = 1.2  # a source or an artifact that adds less to a peak is not its cause: noise is


def simulate(
    count: int,
    seed: int,
    device: str | torch.device = "cpu",
    lae_rate: float = DEFAULT_LAE_RATE,
    backgrounds: LabeledSpectra | None = None,
    *,
    z_range: tuple[float, float] = DEFAULT_Z_RANGE,
    depth: float | None = None,
    filter_centers: np.ndarray | None = None,
    class_fractions: Mapping[SourceClass, float] | None = None,
    artifact_rates: tuple[float, ...] = population.DEFAULT_ARTIFACT_RATES,
) -> LabeledSpectra:
    """Draw `count` spectra. One seed gives one sample on one type of device. Memory peaks at 0.5 MB a spectrum.

    Parameters
    ----------
    backgrounds
        Real sky fibers. Half of the sources are added to those, and the others to simulated noise.
    z_range
        The range of Z_LYA of LAEs and AGN.
    depth
        The exposure time in units of 1000 s of dark time, which leaves the sources' fluxes as they are. By default
        the spectra range from bright time to many hours, or have PILOT_DEPTH in a pilot program.
    filter_centers
        For a pilot program, the center in Angstrom of the filter that selected each target, shape (count,).
    class_fractions
        The relative numbers of the non-LAEs; by default a mix of hard contaminants, or a pilot program's.
    artifact_rates
        The probability that a source has each of `ARTIFACT_CLASSES`.
    """
    sampler, rng = BatchSampler(count, torch.Generator(device).manual_seed(seed)), np.random.default_rng(seed)
    is_pilot = filter_centers is not None
    class_fractions = class_fractions or (population.PILOT_FRACTIONS if is_pilot else population.DEFAULT_FRACTIONS)
    class_counts = rng.multinomial(count, population.get_class_fractions(lae_rate, class_fractions))
    order = torch.as_tensor(rng.permutation(count), device=device)  # the rows, grouped by class

    reference_depth = PILOT_DEPTH if is_pilot else 1.0
    sigma, sky_fraction = instrument.draw_noise_level(sampler, reference_depth if is_pilot or depth else None)
    noise, usable = instrument.draw_residuals(sampler, sky_fraction), instrument.draw_usable_pixels(sampler)
    if backgrounds is not None and len(backgrounds):
        real = backgrounds[sampler.choice(len(backgrounds)).to(backgrounds.flux.device)].to(device)
        is_real = sampler.bernoulli(0.5)
        usable = torch.where(is_real, real.ivar > 0, usable)
        sigma = torch.where(is_real & usable, real.ivar.rsqrt(), sigma)
        noise = torch.where(is_real, real.flux * real.ivar.sqrt(), noise)

    centers = torch.as_tensor(np.zeros(count) if filter_centers is None else filter_centers, device=device).float()
    parts, lya_range = [], (LYA * (1 + z_range[0]), LYA * (1 + z_range[1]))
    for (name, (draw, *_)), rows in zip(
        population.POPULATIONS.items(), order.split(class_counts.tolist()), strict=True
    ):
        if len(rows):
            lsf = LSF_SIGMA * BatchSampler(len(rows), sampler.generator).log_uniform(0.85, 1.25)
            source = draw(SpectrumSynthesizer(len(rows), sampler.generator, lsf, lya_range, centers[rows, None]))
            parts.append(_scale_source(name, source, sigma[rows]))
    inverse_order = order.argsort()
    source_flux, classes, line_wave, *truth = (
        torch.cat(columns)[inverse_order] for columns in zip(*parts, strict=True)
    )
    z, z_lya, fwhm, line_flux, snr = (column[:, 0] for column in truth)
    if depth:
        sigma, snr = sigma * (reference_depth / depth) ** 0.5, snr * (depth / reference_depth) ** 0.5

    is_artifact = (classes >= ARTIFACT_CLASSES[0]) & (classes <= ARTIFACT_CLASSES[-1])
    artifact_classes = classes.where(
        is_artifact, ARTIFACT_CLASSES[0] + sampler.categorical([*artifact_rates, 1 - sum(artifact_rates)])
    )
    artifacts = draw_artifacts(sampler, artifact_classes, sky_fraction, lya_range[1])
    artifact_flux = sigma * artifacts.chi
    signal = source_flux + artifact_flux
    gain = sampler.bernoulli(0.6) * sampler.log_uniform(0.01, 0.2) * sigma[:, instrument.MID_BLUE]
    sigma = (sigma.square() + gain * signal.clamp(min=0)).sqrt()
    flux = signal + sigma * noise + instrument.draw_sky_offset(sampler, sigma)
    artifact_wave = instrument.get_arm_wave(sampler.device)[artifacts.center, None]
    feature_wave = torch.where(sampler.bernoulli(MASKED_ARTIFACT_FRACTION), artifact_wave, line_wave)
    ivar = artifacts.ivar_factor * (usable & instrument.draw_line_masks(sampler, feature_wave)) / sigma.square()
    peak_classes = _label_cells(source_flux, classes, artifact_flux, artifact_classes, ivar)
    return LabeledSpectra(flux, ivar, classes[:, 0], z, z_lya, fwhm, line_flux, snr, peak_classes)


def _scale_source(source_class: SourceClass, source: SimulatedSource, sigma: Tensor) -> tuple[Tensor, ...]:
    """Scale a source to its S/N in the errors `sigma`.

    Returns its flux on the arms, class, line wavelength and redshift, then Lya's redshift, FWHM, flux and S/N.
    """
    flux, unknown = instrument.split_into_arms(source.flux), torch.full_like(source.z, torch.nan)
    lya = [unknown] * 4
    if source.line is not None and source.snr is not None:
        merged_ivar = sigma.new_zeros(len(sigma), PIXEL_COUNT)
        for name, pixels in ARM_PIXELS.items():
            merged_ivar[:, pixels] += sigma[:, ARM_SLICES[name]] ** -2
        box = (get_merged_wave(sigma.device) / source.line - 1).abs() < SNR_BOX_KMS / C_KMS
        line_flux = source.snr * PIXEL * (box / merged_ivar).sum(1, keepdim=True).sqrt()
        flux = flux * line_flux
        if source.lya_fwhm is not None:
            lya = [source.line / LYA - 1, source.lya_fwhm, line_flux, source.snr]
    classes = torch.full_like(source.z, source_class, dtype=torch.long)
    return flux, classes, unknown if source.line is None else source.line, source.z, *lya


def _label_cells(source: Tensor, classes: Tensor, artifact: Tensor, artifact_classes: Tensor, ivar: Tensor) -> Tensor:
    """Return the class of a peak in each cell of the coarse search, from the noiseless `source` and `artifact`."""
    source, artifact = (run_coarse_search(merge_arms(flux, ivar)).significance for flux in (source, artifact))
    labels = torch.where(
        artifact > source, artifact_classes, classes.where(classes < SourceClass.DEFECT, SourceClass.NOISE)
    )
    return labels.where(source.maximum(artifact) > MIN_CAUSE_SIGNIFICANCE, SourceClass.NOISE).to(torch.int8)

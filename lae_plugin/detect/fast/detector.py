"""The default detector: a matched filter proposes peaks, a network gives their likelihoods, and the priors decide."""

import math

import torch
from torch import Tensor

from lae_plugin.constants import C_KMS, SAME_LINE_KMS
from lae_plugin.detect.base import Chunk, Detector, Lines, lacks_arm
from lae_plugin.detect.fast import posterior
from lae_plugin.detect.fast.features import extract_features
from lae_plugin.detect.fast.network import FastNetwork
from lae_plugin.detect.fast.proposals import propose_peaks
from lae_plugin.detect.grid import PIXEL
from lae_plugin.detect.line_flux import Flux, measure_civ_ratio
from lae_plugin.detect.matched_filter import MAX_PEAK_COUNT
from lae_plugin.detect.prior_tensors import PriorTensors
from lae_plugin.detect.source_classes import SourceClass
from lae_plugin.detect.weighted_spectra import pixel_to_wave

FWHM_RANGE_KMS = (50.0, 3000.0)
# Without an arm, a line's shape and continuum alone must distinguish Lya from [O II], which relies on the simulator.
MISSING_ARM_ODDS = 0.3
MAX_NEBULAR_CIV_RATIO = 0.55  # above that of any simulated dwarf, where the network has seen no LAE
MIN_REPORTED_P_LYA = 0.01  # a spectrum's row describes a real line of another class rather than a less likely Lya
# The significance at which a typical LAE is found half of the time is linear in the search threshold: 2.9 in a
# pilot program, where noise limits it, and 8 in a survey, where artifacts do.
LIMIT_SLOPE, LIMIT_INTERCEPT = 2.0, -3.48


class FastDetector(Detector):
    def __init__(self, network: FastNetwork, device: torch.device) -> None:
        super().__init__(network.wave_range, device)
        self.network = network.to(device).eval()

    def find_lines(self, chunk: Chunk) -> Lines | None:
        peaks = propose_peaks(chunk, self.network.min_significance)
        if not len(peaks.row):
            return None
        priors = chunk.priors.select(peaks.row)
        rows, row, peak_counts = peaks.row.unique_consecutive(return_inverse=True, return_counts=True)
        spectra, peaks = chunk.load_all_arms(rows), peaks._replace(row=row)
        output = self.network(extract_features(spectra, peaks))
        offset, error, p_position = output.estimate_offset(
            pixel_to_wave(peaks.pixel).float() * SAME_LINE_KMS / C_KMS / PIXEL
        )
        wave = pixel_to_wave(peaks.pixel + offset.nan_to_num(0).double())
        logits = output.log_likelihoods + posterior.compute_log_priors(priors, wave, peaks.significance)
        logits[:, : SourceClass.AGN + 1] += math.log(MISSING_ARM_ODDS) * lacks_arm(spectra)[row, None]

        # From here the axes are (spectra, peaks). A spectrum with fewer peaks repeats its last.
        rank = torch.arange(MAX_PEAK_COUNT, device=self.device)
        index = (peak_counts.cumsum(0) - peak_counts)[:, None] + rank.minimum(peak_counts[:, None] - 1)
        is_distinct = posterior.find_distinct_pairs(wave[index], rank < peak_counts[:, None])
        probabilities = posterior.compute_posterior(logits[index], is_distinct).nan_to_num(0)
        p_lae, p_agn = probabilities[..., SourceClass.LAE] * p_position[index], probabilities[..., SourceClass.AGN]
        p_source = probabilities[..., : SourceClass.DEFECT].sum(2)
        strength = (p_source + 0.01) * (1 - 1 / peaks.significance[index].sqrt())
        best = torch.arange(len(rows), device=self.device), (p_lae + p_agn + MIN_REPORTED_P_LYA * strength).argmax(1)
        second_p_lae, second = p_lae.where(is_distinct[best], -1).max(1)
        peak, probabilities = index[best], probabilities[best]
        p_lya = probabilities[:, SourceClass.LAE] + p_agn[best]
        return Lines(
            rows,
            spectra,
            peaks.select(peak),
            wave=wave[peak],
            wave_err=PIXEL * error[peak],
            fwhm=output.log_fwhm[peak].exp().clamp(*FWHM_RANGE_KMS),
            p_lae=p_lae[best],
            p_lya=p_lya,
            is_source=p_source[best] > 0.5,
            is_reported=(p_lya > MIN_REPORTED_P_LYA) | (probabilities[:, SourceClass.NOISE] < 0.5),
            class_probabilities=probabilities,
            second_wave=wave[index[best[0], second]].where(second_p_lae >= 0, torch.nan),
            second_p_lae=second_p_lae.where(second_p_lae >= 0, torch.nan),
        )

    def apply_cuts(self, lines: Lines, lya_flux: Flux) -> tuple[Tensor, Tensor, Tensor]:
        civ_ratio = measure_civ_ratio(lines.spectra, lines.peaks.row, lines.wave, lines.fwhm, lya_flux)
        is_agn = (lines.class_probabilities[:, SourceClass.AGN] > lines.p_lya / 2) | (civ_ratio > MAX_NEBULAR_CIV_RATIO)
        is_agn &= lines.p_lya > 0.5
        return civ_ratio, is_agn, torch.zeros_like(is_agn)

    def estimate_limiting_significance(self, priors: PriorTensors, threshold: float) -> Tensor:
        density = posterior.compute_peak_density(priors)
        minimum = posterior.compute_min_significance(priors, density, self.network.min_significance)
        log_odds = torch.logit(torch.tensor(threshold), eps=1e-6).item()
        return ((LIMIT_SLOPE * minimum + LIMIT_INTERCEPT) ** 2 + 2 * log_odds).maximum((0.9 * minimum) ** 2).sqrt()

"""The published detector: its network, then its wrong-line veto and its C IV cut (Section IV.1)."""

from statistics import fmean

import torch
from torch import Tensor

from lae_plugin import constants as k
from lae_plugin.detect.base import Chunk, Detector, Lines
from lae_plugin.detect.grid import PIXEL
from lae_plugin.detect.line_flux import Flux, measure_box_flux, measure_civ_flux
from lae_plugin.detect.matched_filter import fit_matched_filter
from lae_plugin.detect.paper.network import CELL, PaperNetwork, compute_pixel_snr, get_window_pixels
from lae_plugin.detect.prior_tensors import PriorTensors
from lae_plugin.detect.source_classes import OUTPUT_CLASSES
from lae_plugin.detect.weighted_spectra import pixel_to_wave

BATCH_SIZES = {"cpu": 16, "cuda": 1024}
MIN_PROBABILITY = 0.01  # of the network's own output; below it a spectrum has no candidate
Z_SCATTER_KMS = 38.0  # the network gives no errors: this is the paper's measured scatter (Section III.3)

CONTAMINANT_LINES = (k.OVI[0], k.LYB, fmean(k.NV), fmean(k.CIV), k.HEII, fmean(k.CIII))
VETO_LINES = (k.LYA, fmean(k.CIV), k.HEII, fmean(k.CIII), fmean(k.MGII))
VETO_HALF_WIDTH_KMS = 1000.0
VETO_SNR = 3.0
HALF_COMPLETENESS_SIGNIFICANCE = 16.0  # S/N 5.5 in the paper's box


class PaperDetector(Detector):
    """P_LAE is the network's own, uncalibrated output, as in the paper. Of the priors it uses the search range."""

    def __init__(self, network: PaperNetwork, device: torch.device) -> None:
        super().__init__(network.wave_range, device)
        self.network = network.to(device).eval()

    def find_lines(self, chunk: Chunk) -> Lines | None:
        batches = compute_pixel_snr(chunk.spectra).split(BATCH_SIZES.get(self.device.type, BATCH_SIZES["cpu"]))
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # so that a GPU rounds as a CPU does
            logits, gaussians = (torch.cat(parts) for parts in zip(*map(self.network, batches), strict=True))
        cell_waves = pixel_to_wave(CELL * torch.arange(logits.shape[1] + 1, device=self.device))
        is_searched = (cell_waves[1:] > chunk.priors.search_min[:, None]) & (
            cell_waves[:-1] < chunk.priors.search_max[:, None]
        )
        logit, cell = logits.where(is_searched, -torch.inf).max(1)
        rows = torch.nonzero(logit.sigmoid() > MIN_PROBABILITY)[:, 0]
        if not len(rows):
            return None
        logit, gaussians = logit[rows], gaussians[rows]

        half = gaussians.amax(1, keepdim=True) / 2
        core = (gaussians - half).clamp(min=0) + 1e-30
        pixel = (core.double() * get_window_pixels(cell[rows])).sum(1) / core.double().sum(1)
        wave, p_lae = pixel_to_wave(pixel), logit.sigmoid()
        peaks = fit_matched_filter(chunk.spectra, chunk.search, rows, pixel.round().long())
        unknown = torch.full_like(p_lae, torch.nan)
        return Lines(
            rows,
            chunk.load_all_arms(rows),
            peaks._replace(row=torch.arange(len(rows), device=self.device)),
            wave=wave,
            wave_err=wave * Z_SCATTER_KMS / k.C_KMS,
            fwhm=((gaussians >= half).sum(1) * PIXEL / wave * k.C_KMS).float(),
            p_lae=p_lae,
            p_lya=p_lae,
            is_source=logit > 0,
            is_reported=p_lae > 0,
            class_probabilities=unknown[:, None].expand(-1, len(OUTPUT_CLASSES)),
            second_wave=unknown,
            second_p_lae=unknown,
        )

    def apply_cuts(self, lines: Lines, lya_flux: Flux) -> tuple[Tensor, Tensor, Tensor]:
        is_wrong_line = torch.zeros_like(lines.is_source)
        for ratio in {other / line for line in CONTAMINANT_LINES for other in VETO_LINES if other != line}:
            companion = measure_box_flux(lines.spectra, lines.peaks.row, lines.wave * ratio, VETO_HALF_WIDTH_KMS)
            is_wrong_line |= companion.value > VETO_SNR * companion.error
        civ_ratio = measure_civ_flux(lines.spectra, lines.peaks.row, lines.wave, k.SNR_BOX_KMS).value / lya_flux.value
        return civ_ratio, civ_ratio > k.AGN_CIV_RATIO, is_wrong_line

    def estimate_limiting_significance(self, priors: PriorTensors, threshold: float) -> Tensor:
        return torch.full_like(priors.rate, HALF_COMPLETENESS_SIGNIFICANCE)

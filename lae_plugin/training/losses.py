"""The losses of the two networks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lae_plugin.constants import C_KMS, FWHM_PER_SIGMA, LYA
from lae_plugin.detect.fast.network import FastNetwork, NetworkOutput
from lae_plugin.detect.grid import PIXEL
from lae_plugin.detect.paper import network as paper
from lae_plugin.detect.source_classes import SourceClass
from lae_plugin.detect.weighted_spectra import wave_to_pixel
from lae_plugin.training.labeled_peaks import LabeledPeaks
from lae_plugin.training.labeled_spectra import LabeledSpectra, merge_arms

POSITION_WEIGHT = 0.5
PAPER_LOSS_WEIGHT = 4.5  # alpha, in Table 3
UNLABELED_FWHM_KMS = 400.0  # of the paper's target Gaussian, where a label has no width


def compute_fast_loss(network: FastNetwork, peaks: LabeledPeaks) -> Tensor:
    return compute_peak_loss(network(peaks.features), peaks)


def compute_peak_loss(output: NetworkOutput, peaks: LabeledPeaks) -> Tensor:
    """Return the cross-entropy of the classes, plus for Lya the negative log likelihood of its position and width.

    The sample's own priors are added to the logits, so the network learns likelihoods, which hold under any prior.
    """
    log_p = (output.log_likelihoods + peaks.log_priors).log_softmax(1)
    class_loss = -log_p.where(peaks.is_admissible, -torch.inf).logsumexp(1)
    pulls = (peaks.offset.nan_to_num(0)[:, None] - output.offsets) / output.widths
    position_loss = -(output.log_weights - output.widths.log() - 0.5 * pulls**2).logsumexp(1)
    log_fwhm = peaks.fwhm.nan_to_num(1).clamp(min=1).log()
    width_loss = F.smooth_l1_loss(output.log_fwhm, log_fwhm, reduction="none", beta=0.2) * peaks.fwhm.isfinite()
    losses = class_loss + POSITION_WEIGHT * peaks.offset.isfinite() * (position_loss + width_loss)
    return losses.sum() / max(peaks.peak_count, 1)


def compute_paper_outputs(network: paper.PaperNetwork, spectra: LabeledSpectra) -> tuple[Tensor, Tensor, Tensor]:
    """For each spectrum: the highest cell's logit, and the losses of Equations B3 and B4."""
    wave = LYA * (1 + spectra.z_lya.nan_to_num(0))
    pixel = wave_to_pixel(wave).float()
    cell = torch.floor((pixel + 0.5) / paper.CELL).long()
    is_lae = (spectra.source_class == SourceClass.LAE) & (cell >= 0) & (cell < paper.CELL_COUNT)
    cell = cell.clamp(0, paper.CELL_COUNT - 1)
    logits, fitted = network(paper.compute_pixel_snr(merge_arms(spectra.flux, spectra.ivar, "B")), cell)

    target = (torch.arange(paper.CELL_COUNT, device=cell.device) == cell[:, None]) & is_lae[:, None]
    bce = F.binary_cross_entropy_with_logits(logits, target.float(), reduction="none").sum(1)
    sigma = spectra.fwhm.nan_to_num(UNLABELED_FWHM_KMS) / FWHM_PER_SIGMA / C_KMS * wave / PIXEL
    gaussian = torch.exp(-0.5 * ((paper.get_window_pixels(cell) - pixel[:, None]) / sigma[:, None]) ** 2)
    return logits.amax(1), bce, (fitted - gaussian).square().sum(1) * is_lae


def compute_paper_loss(
    network: paper.PaperNetwork, spectra: LabeledSpectra, alpha: float = PAPER_LOSS_WEIGHT
) -> Tensor:
    """Equations B1 and B2."""
    _, bce, mse = compute_paper_outputs(network, spectra)
    return torch.where(spectra.source_class == SourceClass.LAE, (bce + alpha * mse) / (1 + alpha), bce).mean()

"""Fine-tuning the default model on a few hundred labels, without losing the LAEs that it already finds."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lae_plugin.constants import LYA
from lae_plugin.detect.fast.network import FastNetwork
from lae_plugin.detect.grid import PIXEL
from lae_plugin.detect.source_classes import SourceClass
from lae_plugin.training.batches import BatchSource
from lae_plugin.training.labeled_peaks import LabeledPeaks, extract_user_peaks
from lae_plugin.training.labeled_spectra import LabeledSpectra
from lae_plugin.training.losses import compute_peak_loss

STEPS, BATCH_SIZE, LEARNING_RATE = 400, 128, 4e-4
PEAK_DRAWS_PER_SPECTRUM = 8  # the simulated peaks only preserve the model, so they are reused more than in training
MAX_COPY_COUNT, AUGMENTED_SPECTRUM_COUNT = 8, 2000  # labels are copied until they reach either limit
MAX_SHIFT_PIXELS = 2
MAX_ADDED_VARIANCE = 0.7  # relative to a spectrum's own
# An error is a peak that the initial model misclassifies. A fainter one is mostly noise, which does not generalize.
MIN_ERROR_SIGNIFICANCE = 6.0
ERROR_DRAW_RATIO, MAX_ERROR_WEIGHT = 0.7, 10.0  # errors' extra draws for each ordinary draw, and for one error at most
ERROR_MARGIN = 5.0  # in log odds: an error is learned this far past the threshold, so that similar peaks follow it
DISTILLATION_WEIGHT = 4.0
MAX_LOG_ODDS = 6.0  # beyond this the odds of a simulated peak may change freely


class FineTuningBatch(NamedTuple):
    """`peaks` starts with the simulated ones, for which `reference_odds` has the initial model's log odds of LAE."""

    peaks: LabeledPeaks
    reference_odds: Tensor


def compute_fine_tuning_loss(network: FastNetwork, batch: FineTuningBatch) -> Tensor:
    """Return the training loss, plus a penalty on any change in the odds of the simulated peaks (distillation)."""
    output, count = network(batch.peaks.features), len(batch.reference_odds)
    odds = _compute_lae_odds(output.log_likelihoods + batch.peaks.log_priors)[:count]
    drift = F.smooth_l1_loss(odds, batch.reference_odds, reduction="sum", beta=0.3) / max(count, 1)
    return compute_peak_loss(output, batch.peaks) + DISTILLATION_WEIGHT * drift


class FineTuningBatches:
    """The batch of each step, for `network` in its initial state. `priors` has a row for each of the user's spectra."""

    def __init__(self, source: BatchSource, network: FastNetwork, priors: np.ndarray) -> None:
        assert source.user_spectra is not None
        self.seed, self.reference = source.seed, copy.deepcopy(network).eval()
        generator = torch.Generator().manual_seed(source.seed)
        copy_count = min(MAX_COPY_COUNT, AUGMENTED_SPECTRUM_COUNT // len(source.user_spectra))
        copies = [source.user_spectra, *(augment_spectra(source.user_spectra, generator) for _ in range(copy_count))]
        peaks = LabeledPeaks.concatenate([extract_user_peaks(part, priors, network, source.device) for part in copies])

        p_admissible = (self._compute_reference_logits(peaks).softmax(1) * peaks.is_admissible).sum(1)
        is_error = (p_admissible < 0.5) & (peaks.significance > MIN_ERROR_SIGNIFICANCE)
        margins = ERROR_MARGIN * (is_error[:, None] & ~peaks.is_admissible)
        self.user_peaks = peaks._replace(log_priors=peaks.log_priors + margins)
        error_weight = min(MAX_ERROR_WEIGHT, ERROR_DRAW_RATIO * peaks.peak_count / max(int(is_error.sum()), 1))
        weights = 1 + error_weight * is_error.cpu().double().numpy()
        self.weights = weights / weights.sum()

        self.user_count, simulated_count = source.split_batch(peaks.peak_count)
        simulator = replace(source, batch_size=simulated_count, user_spectra=None)
        self.get_simulated_peaks = (
            simulator.make_peak_batches(network, priors[:0], PEAK_DRAWS_PER_SPECTRUM) if simulated_count else None
        )

    def __call__(self, step: int) -> FineTuningBatch:
        peaks = self.user_peaks
        if self.user_count:
            rows = np.random.default_rng([self.seed, step]).choice(peaks.peak_count, self.user_count, p=self.weights)
            peaks = peaks.select(torch.from_numpy(rows))
        if self.get_simulated_peaks is None:
            return FineTuningBatch(peaks, peaks.offset[:0])
        simulated = self.get_simulated_peaks(step)
        reference_odds = _compute_lae_odds(self._compute_reference_logits(simulated))
        return FineTuningBatch(LabeledPeaks.concatenate([simulated, peaks]), reference_odds)

    @torch.no_grad()
    def _compute_reference_logits(self, peaks: LabeledPeaks) -> Tensor:
        chunks = torch.arange(peaks.peak_count).split(1024)
        return peaks.log_priors + torch.cat(
            [self.reference(peaks.select(rows).features).log_likelihoods for rows in chunks]
        )


def augment_spectra(spectra: LabeledSpectra, generator: torch.Generator) -> LabeledSpectra:
    """Return a shifted and noisier copy, so that the network cannot identify a labeled spectrum by its noise."""
    added_variance = MAX_ADDED_VARIANCE * torch.rand(len(spectra), 1, generator=generator)
    sigma = (added_variance / spectra.ivar).sqrt().where(spectra.ivar > 0, 0)
    flux = spectra.flux + sigma * torch.randn(sigma.shape, generator=generator)
    shift = int(torch.randint(-MAX_SHIFT_PIXELS, MAX_SHIFT_PIXELS + 1, (), generator=generator))
    ivar, z_lya = spectra.ivar / (1 + added_variance), spectra.z_lya + shift * PIXEL / LYA
    return replace(spectra, flux=flux.roll(shift, 1), ivar=ivar.roll(shift, 1), z_lya=z_lya)


def _compute_lae_odds(logits: Tensor) -> Tensor:
    """Return the log odds of the class LAE, saturating at MAX_LOG_ODDS."""
    log_odds = logits[:, SourceClass.LAE] - logits[:, SourceClass.LAE + 1 :].logsumexp(1)
    return MAX_LOG_ODDS * torch.tanh(log_odds / MAX_LOG_ODDS)

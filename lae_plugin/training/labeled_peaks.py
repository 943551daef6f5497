"""The default model's training examples: the features of each peak, computed once, with its labels and priors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lae_plugin.constants import C_KMS, LYA
from lae_plugin.detect.chunks import read_chunks
from lae_plugin.detect.coarse_search import CELL, run_coarse_search
from lae_plugin.detect.fast.features import Features, extract_features
from lae_plugin.detect.fast.network import FastNetwork
from lae_plugin.detect.fast.posterior import REFERENCE_WIDTH, SAME_SOURCE_KMS, compute_log_priors
from lae_plugin.detect.fast.proposals import propose_peaks
from lae_plugin.detect.grid import ArraySpectra
from lae_plugin.detect.matched_filter import Peaks, find_peaks
from lae_plugin.detect.source_classes import OUTPUT_CLASSES, SourceClass
from lae_plugin.detect.weighted_spectra import pixel_to_wave, wave_to_pixel
from lae_plugin.training.labeled_spectra import LabeledSpectra, merge_arms
from lae_plugin.training.simulator.population import compute_training_densities

RED_SPAN_KMS = 1200.0  # a peak from SAME_SOURCE_KMS to the blue of the true red peak to this far to its red is Lya
SIMULATED_PEAK_COUNT = 10  # in a spectrum: enough for a galaxy's weak lines beside its strong ones


class LabeledPeaks(NamedTuple):
    features: Features
    is_admissible: Tensor  # (peaks, classes): the classes that the label allows
    log_priors: Tensor  # (peaks, classes): those of the sample, which the network then need not learn
    offset: Tensor  # of the true red peak in pixels; NaN unless the peak is Lya
    fwhm: Tensor  # km/s, or NaN
    significance: Tensor

    @property
    def peak_count(self) -> int:
        return len(self.offset)

    def select(self, indices: Tensor) -> LabeledPeaks:
        return LabeledPeaks(Features(*(part[indices] for part in self.features)), *(part[indices] for part in self[1:]))

    @classmethod
    def concatenate(cls, parts: Sequence[LabeledPeaks]) -> LabeledPeaks:
        features, *labels = zip(*parts, strict=True)
        return cls(Features(*map(torch.cat, zip(*features, strict=True))), *map(torch.cat, labels))


def _locate_lya(spectra: LabeledSpectra, row: Tensor, pixel: Tensor) -> tuple[Tensor, Tensor]:
    """Return whether each peak is at its spectrum's Lya, and the true red peak's offset from it in pixels."""
    true_wave = LYA * (1 + spectra.z_lya[row].double())
    velocity = (pixel_to_wave(pixel) / true_wave - 1) * C_KMS
    return (velocity > -SAME_SOURCE_KMS) & (velocity < RED_SPAN_KMS), (wave_to_pixel(true_wave) - pixel).float()


def _get_retention(peaks: Peaks, classes: Tensor) -> Tensor:
    """Return the probability with which a peak of each class is kept: faint noise and bright galaxies' lines abound."""
    significance = peaks.significance[:, None]
    noise = (0.05 * torch.exp(2 * (significance - 3))).clamp(max=0.6)
    retention = {
        SourceClass.TYPE2: 0.3,
        SourceClass.OII: 0.5,
        SourceClass.OIII: 0.5,
        SourceClass.QSO: 0.5,
        SourceClass.STAR: 0.5,
    }
    return torch.where(
        classes == SourceClass.NOISE, noise, noise.new_tensor([retention.get(name, 1) for name in OUTPUT_CLASSES])
    )


def extract_simulated_peaks(
    spectra: LabeledSpectra,
    network: FastNetwork,
    lae_rate: float,
    wave_range: tuple[float, float],
    generator: torch.Generator,
) -> LabeledPeaks:
    """Label the peaks of `spectra`, simulated for training with `lae_rate` and with Lya in `wave_range`."""
    assert spectra.peak_classes is not None
    merged, device = merge_arms(spectra.flux, spectra.ivar), spectra.flux.device
    wave_min, wave_max = (torch.full((len(spectra),), end, device=device) for end in wave_range)
    peaks = find_peaks(
        merged, run_coarse_search(merged), network.min_significance, wave_min, wave_max, SIMULATED_PEAK_COUNT
    )

    label = spectra.peak_classes[peaks.row, peaks.pixel // CELL].long()
    is_near_lya, offset = _locate_lya(spectra, peaks.row, peaks.pixel)
    label = label.where((label > SourceClass.AGN) | is_near_lya, SourceClass.TYPE2)
    classes = torch.arange(len(OUTPUT_CLASSES), device=device)
    retention = _get_retention(peaks, classes)
    draws = torch.rand(len(label), generator=generator, device=device)
    kept = torch.nonzero(draws < retention.gather(1, label[:, None])[:, 0])[:, 0]
    peaks, label = peaks.select(kept), label[kept]

    densities = compute_training_densities(lae_rate, wave_range, REFERENCE_WIDTH)
    log_priors = (retention[kept] * retention.new_tensor(densities)).log()
    offset = offset[kept].where(label <= SourceClass.AGN, torch.nan)
    return LabeledPeaks(
        extract_features(merged, peaks),
        classes == label[:, None],
        log_priors,
        offset,
        spectra.fwhm[peaks.row],
        peaks.significance,
    )


def extract_user_peaks(
    spectra: LabeledSpectra, priors: np.ndarray, network: FastNetwork, device: torch.device
) -> LabeledPeaks:
    """Label the peaks that a run with `priors`, one row for each spectrum, classifies in a user's `spectra`.

    A label with a redshift names the class of Lya, and any other peak is a weaker line, an artifact or noise. Without
    one, a peak is of the labeled class, an artifact or noise. With NOT_LAE or SKY, it is anything but an LAE's Lya.
    """
    parts, classes = [], torch.arange(len(OUTPUT_CLASSES), device=device)
    for chunk in read_chunks(
        ArraySpectra(spectra.flux.numpy(), spectra.ivar.numpy()), priors, network.wave_range, device
    ):
        peaks, truth = (
            propose_peaks(chunk, network.min_significance),
            spectra[torch.from_numpy(chunk.indices)].to(device),
        )
        label = truth.source_class[peaks.row, None]
        is_near_lya, offset = _locate_lya(truth, peaks.row, peaks.pixel)
        is_lya = is_near_lya[:, None] & (label <= SourceClass.AGN)
        has_other_lines = (label <= SourceClass.AGN) & (classes == SourceClass.TYPE2)
        is_own_class = (classes == label) & ((label > SourceClass.AGN) | truth.z_lya[peaks.row, None].isnan())
        named = is_own_class | has_other_lines | (classes >= SourceClass.DEFECT)
        others = torch.where(label < SourceClass.NOISE, named, classes != SourceClass.LAE)
        parts.append(
            LabeledPeaks(
                extract_features(chunk.load_all_arms(torch.arange(len(truth), device=device)), peaks),
                torch.where(is_lya, classes == label, others),
                compute_log_priors(chunk.priors.select(peaks.row), pixel_to_wave(peaks.pixel), peaks.significance),
                offset.where(is_lya[:, 0], torch.nan),
                truth.fwhm[peaks.row],
                peaks.significance,
            )
        )
    return LabeledPeaks.concatenate(parts)

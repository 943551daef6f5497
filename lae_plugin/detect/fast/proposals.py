"""The peaks that are worth the network's time."""

from statistics import fmean

import torch

from lae_plugin import constants as k
from lae_plugin.detect.chunks import Chunk
from lae_plugin.detect.fast.posterior import compute_cell_thresholds
from lae_plugin.detect.matched_filter import Peaks, find_peaks, get_cell_waves
from lae_plugin.detect.weighted_spectra import get_constant, pixel_to_wave

# The wavelengths of a star-forming galaxy's weaker lines over that of its strongest, which is [O II] or [O III].
NEBULAR_RATIOS = (
    *(line / fmean(k.OII) for line in (k.NEIII, k.HDELTA, k.HGAMMA, k.HBETA, *k.OIII)),
    *(line / k.OIII[1] for line in (fmean(k.OII), k.HBETA, k.OIII[0])),
)
NEBULAR_TOLERANCE_KMS = 160.0
MIN_NEBULAR_SIGNIFICANCE = 10.0  # of the strongest line, which noise must not be able to supply


def propose_peaks(chunk: Chunk, floor: float) -> Peaks:
    """Find the peaks that the priors of `chunk` make worth classifying, none less significant than `floor`."""
    thresholds = compute_cell_thresholds(chunk.priors, get_cell_waves(chunk.search), floor)
    peaks = find_peaks(chunk.spectra, chunk.search, thresholds, chunk.priors.search_min, chunk.priors.search_max)
    return peaks.select(torch.nonzero(~_is_nebular_companion(peaks, len(chunk.spectra)))[:, 0])


def _is_nebular_companion(peaks: Peaks, spectrum_count: int) -> torch.Tensor:
    """Return whether each peak lies where its spectrum's strongest one implies another nebular line.

    A third of a survey's peaks do. The network sees them in the windows of the strongest.
    """
    wave, strongest = pixel_to_wave(peaks.pixel).float(), peaks.get_row_maximum(peaks.significance, spectrum_count)
    strongest_wave = peaks.get_row_maximum(wave * (peaks.significance == strongest), spectrum_count)
    offsets = (wave / strongest_wave)[:, None] / get_constant(NEBULAR_RATIOS, wave.device) - 1
    return (offsets.abs().amin(1) < NEBULAR_TOLERANCE_KMS / k.C_KMS) & (strongest > MIN_NEBULAR_SIGNIFICANCE)

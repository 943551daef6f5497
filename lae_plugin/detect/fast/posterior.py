"""The priors that turn the network's likelihoods into probabilities, and the search thresholds that follow from them.

A likelihood is that of one source whose principal line is equally likely anywhere in REFERENCE_WIDTH.
"""

from functools import cache

import torch
from torch import Tensor

from lae_plugin.constants import C_KMS
from lae_plugin.detect.grid import PIXEL
from lae_plugin.detect.prior_tensors import PriorTensors
from lae_plugin.detect.source_classes import OUTPUT_CLASSES, SourceClass

REFERENCE_WIDTH = 1950.0  # Angstrom: the default search range

# Class: its fraction of a survey's non-LAEs, and that of the non-LAEs selected in a filter that its line can reach.
CONTAMINANT_PRIORS = {
    SourceClass.AGN: (0.004, 0.08),
    SourceClass.TYPE2: (0.003, 0.01),
    SourceClass.QSO: (0.06, 0.01),
    SourceClass.LBG: (0.01, 0.0),
    SourceClass.OII: (0.05, 0.3),
    SourceClass.OIII: (0.007, 0.08),
    SourceClass.ELG: (0.25, 0.6),
    SourceClass.BLEND: (0.005, 0.0),
    SourceClass.STAR: (0.02, 0.0),
}
# A selection that yields few LAEs yields few other emitters too: below this rate their excess falls in proportion.
FULL_SELECTION_RATE = 0.2
# Class: its expected number in a spectrum of any target. About 1% of real blue arms hold an artifact above 6 sigma.
ARTIFACT_PRIORS = {
    SourceClass.DEFECT: 0.02,
    SourceClass.HUMP: 0.02,
    SourceClass.TRACK: 0.003,
    SourceClass.SKY_LINE: 0.01,
}
# A faint track resembles a narrow Lya line, and a false LAE costs more than a missed one. So a track below this
# significance has this weight, far above its number.
FAINT_TRACK_SIGNIFICANCE, FAINT_TRACK_WEIGHT = 26.0, 0.042
# The fractions of LAEs and of other targets that give no peak of their own, so that every peak of theirs is noise.
UNDETECTED_LAE_FRACTION, UNDETECTED_CONTAMINANT_FRACTION = 0.1, 0.65
BLEND_PROBABILITY = 0.05  # that a fiber which holds another source holds an LAE as well, relative to an empty one
SAME_SOURCE_KMS = 2200.0  # two peaks this close may be those of one Lya line
MAX_MIN_SIGNIFICANCE = 6.0
# The simulator's LAEs reach down to 2 sigma, but a program exposes until few of its own are so faint: at this
# significance their prior is halved, over this width.
FAINT_END_SIGNIFICANCE, FAINT_END_WIDTH = 3.45, 0.3


@cache
def _make_prior_table(device: torch.device) -> Tensor:
    """Return the survey's, the selected and the artifacts' priors, (3, classes)."""
    rows = [(*CONTAMINANT_PRIORS.get(name, (0, 0)), ARTIFACT_PRIORS.get(name, 0)) for name in OUTPUT_CLASSES]
    return torch.tensor(rows, device=device).T


def _compute_noise_prior(rate: Tensor) -> Tensor:
    return UNDETECTED_LAE_FRACTION * rate + UNDETECTED_CONTAMINANT_FRACTION * (1 - rate)


def compute_log_priors(priors: PriorTensors, wave: Tensor, significance: Tensor) -> Tensor:
    """Return the log prior of each class for peaks at `wave`, each with its own row of `priors`, (peaks, classes)."""
    survey, selected, artifacts = _make_prior_table(wave.device)
    window_density = priors.compute_window_density(wave)
    selection = REFERENCE_WIDTH * window_density * (priors.rate / FULL_SELECTION_RATE).clamp(max=1)
    weights = (1 - priors.rate[:, None]) * (survey + selected * selection[:, None]) + artifacts
    weights[:, SourceClass.LAE] = priors.rate * REFERENCE_WIDTH * priors.compute_lya_density(window_density)
    weights[:, SourceClass.LAE] *= torch.sigmoid((significance - FAINT_END_SIGNIFICANCE) / FAINT_END_WIDTH)
    weights[:, SourceClass.TRACK] += FAINT_TRACK_WEIGHT / (1 + (significance / FAINT_TRACK_SIGNIFICANCE) ** 6)
    weights[:, SourceClass.NOISE] = _compute_noise_prior(priors.rate)
    return weights.log()


def compute_min_significance(priors: PriorTensors, window_density: Tensor | float, floor: float) -> Tensor:
    """Return the significance below which P_LAE is negligible: 5.7 for 1% LAEs in the blue arm, 3.2 for 60% in 260 A.

    It falls with the log prior odds more steeply than Gaussian noise would need, as real noise has heavier tails.
    """
    odds = (
        priors.rate * REFERENCE_WIDTH * priors.compute_lya_density(window_density) / _compute_noise_prior(priors.rate)
    )
    return (4.19 - 0.365 * odds.log()).clamp(floor, max(floor, MAX_MIN_SIGNIFICANCE))


def compute_peak_density(priors: PriorTensors) -> Tensor:
    """Return the highest density per Angstrom of each redshift prior within the range in which the LAE is expected."""
    return priors.compute_window_density(priors.center.clamp(priors.expected_min, priors.expected_max))


def compute_cell_thresholds(priors: PriorTensors, cell_waves: Tensor, floor: float) -> Tensor:
    """Return the minimum significance in each cell of the coarse search, (spectra, cells)."""
    densities = compute_peak_density(priors), 0.0
    inside, outside = (compute_min_significance(priors, density, floor)[:, None] for density in densities)
    margin = 10 * PIXEL
    is_inside = (cell_waves > priors.expected_min[:, None] - margin) & (
        cell_waves < priors.expected_max[:, None] + margin
    )
    return torch.where(is_inside, inside, outside)


def find_distinct_pairs(wave: Tensor, is_peak: Tensor) -> Tensor:
    """Return whether peak j of a spectrum is another line than its peak i, (spectra, i, j)."""
    return is_peak[:, None] & ((wave[:, None] / wave[..., None] - 1).abs() > SAME_SOURCE_KMS / C_KMS)


def compute_posterior(logits: Tensor, is_distinct: Tensor) -> Tensor:
    """Return the class probabilities of each spectrum's peaks, from their separate `logits` (spectra, peaks, classes).

    A fiber seldom holds two sources, so a peak is less likely to be Lya in so far as another peak is a source's.
    """
    separate = logits.softmax(2)
    # TYPE2 includes the weaker lines of an LAE or AGN itself.
    p_source = separate[..., : SourceClass.DEFECT].sum(2) - separate[..., SourceClass.TYPE2]
    log_discount = (torch.log1p(-(1 - BLEND_PROBABILITY) * p_source)[:, None] * is_distinct).sum(2, keepdim=True)
    lya_logits, other_logits = logits.tensor_split([SourceClass.AGN + 1], 2)
    return torch.cat([lya_logits + log_discount, other_logits], 2).softmax(2)

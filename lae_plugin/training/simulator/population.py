"""The classes that the simulator draws, and in which numbers."""

from collections.abc import Mapping

import numpy as np

from lae_plugin.detect.grid import PIXEL
from lae_plugin.detect.source_classes import ARTIFACT_CLASSES, SourceClass
from lae_plugin.training.simulator import optical_sources, uv_sources
from lae_plugin.training.simulator.artifacts import count_artifact_pixels

# Class: how it is drawn, and its fraction of the non-LAEs in the default mix, in a pilot program and in the default
# model's training. Hard contaminants are far commoner than in a survey. An artifact's class is a faint source with one.
POPULATIONS = {
    SourceClass.LAE: (uv_sources.draw_lae, 0.0, 0.0, 0.0),
    SourceClass.AGN: (uv_sources.draw_agn, 0.09, 0.07, 0.1),
    SourceClass.TYPE2: (uv_sources.draw_type2, 0.03, 0.01, 0.04),
    SourceClass.QSO: (uv_sources.draw_quasar, 0.07, 0.03, 0.08),
    SourceClass.LBG: (uv_sources.draw_lbg, 0.02, 0.02, 0.02),
    SourceClass.OII: (optical_sources.draw_oii, 0.14, 0.16, 0.18),
    SourceClass.OIII: (optical_sources.draw_oiii, 0.05, 0.06, 0.06),
    SourceClass.ELG: (optical_sources.draw_elg, 0.16, 0.2, 0.24),
    SourceClass.BLEND: (optical_sources.draw_blend, 0.015, 0.0, 0.015),
    SourceClass.STAR: (optical_sources.draw_star, 0.045, 0.01, 0.055),
    SourceClass.DEFECT: (optical_sources.draw_faint_continuum, 0.1, 0.03, 0.0),
    SourceClass.HUMP: (optical_sources.draw_faint_continuum, 0.06, 0.03, 0.0),
    SourceClass.TRACK: (optical_sources.draw_faint_continuum, 0.17, 0.02, 0.0),
    SourceClass.SKY_LINE: (optical_sources.draw_faint_continuum, 0.03, 0.01, 0.0),
    SourceClass.NOISE: (optical_sources.draw_faint_continuum, 0.01, 0.35, 0.21),
    SourceClass.SKY: (optical_sources.draw_sky, 0.01, 0.0, 0.0),
}
DEFAULT_FRACTIONS = {name: row[1] for name, row in POPULATIONS.items()}
PILOT_FRACTIONS = {name: row[2] for name, row in POPULATIONS.items()}
TRAINING_FRACTIONS = {name: row[3] for name, row in POPULATIONS.items()}
# The probability that a source of any other class has each of ARTIFACT_CLASSES as well. In training most have one,
# which gives more examples for each spectrum simulated, and no clue from the source beneath.
DEFAULT_ARTIFACT_RATES, TRAINING_ARTIFACT_RATES = (0.08, 0.03, 0.04, 0.02), (0.16, 0.12, 0.38, 0.04)


def get_class_fractions(lae_rate: float, contaminant_fractions: Mapping[SourceClass, float]) -> np.ndarray:
    """Return the fraction of the spectra in each class of POPULATIONS."""
    fractions = np.array([name != SourceClass.LAE and contaminant_fractions.get(name, 0.0) for name in POPULATIONS])
    fractions = (1 - lae_rate) * fractions / fractions.sum()
    fractions[SourceClass.LAE] = lae_rate
    return fractions


def compute_training_densities(lae_rate: float, lya_range: tuple[float, float], reference_width: float) -> np.ndarray:
    """Return each output class's sources in a training spectrum, for each `reference_width` of its principal line.

    Lya is drawn in `lya_range`; both are in Angstrom. Noise is in every spectrum.
    """
    densities = get_class_fractions(lae_rate, TRAINING_FRACTIONS)[: SourceClass.SKY]
    densities[list(ARTIFACT_CLASSES)] = TRAINING_ARTIFACT_RATES
    widths = {name: high - low for name, (low, high) in optical_sources.LINE_RANGES.items()}
    widths |= dict.fromkeys([SourceClass.LAE, SourceClass.AGN], lya_range[1] - lya_range[0])
    widths |= dict.fromkeys(ARTIFACT_CLASSES[:-1], PIXEL * count_artifact_pixels(lya_range[1]))
    densities[list(widths)] *= reference_width / np.array(list(widths.values()))
    densities[SourceClass.NOISE] = 1
    return densities

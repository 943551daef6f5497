"""Arbitration: whether a spectrum supports Redrock's fit apart from the line that the detector found.

The two fits' CHI2 cannot decide this, as each model explains a different part of a blended spectrum. Instead, the
evidence is light that an LAE cannot have: lines at Redrock's redshift, or a foreign continuum. It is measured in boxes,
so Redrock's templates are not needed, and each error includes what the LAE itself may put in that box.
"""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch

from lae_plugin.common.redshift import compute_velocity_offset
from lae_plugin.constants import (
    C_KMS,
    CAII,
    CIII,
    CIV,
    HALPHA,
    HBETA,
    HDELTA,
    HEII,
    HGAMMA,
    LYA,
    LYMAN_LIMIT,
    MGII,
    NEIII,
    OII,
    OIII,
    SII,
)
from lae_plugin.detect.coarse_search import estimate_scatter
from lae_plugin.detect.grid import FIRST_WAVE, MERGED_WAVE, PIXEL
from lae_plugin.spectral_model.pixels import FittedPixels

# Redrock picks the best of thousands of redshifts, so noise alone can reach 20 at the one that it reports.
MIN_LINE_CHI2 = 30.0
MIN_CONTINUUM_SIGNIFICANCE = 4.0  # either suffices, as do parts of both
# Above this chi-squared, a real line's companions add at least this fraction of the rest. A cosmic ray has none.
MAX_LONE_LINE_CHI2, MIN_COMPANION_FRACTION = 100.0, 0.015
SAME_OBJECT_KMS = 3000.0  # a quasar template fitted to the same Lya is off by up to this
MIN_WAVE = 3700.0  # Angstrom: bluer pixels have little throughput, and broad residuals
MIN_IVAR = 1e-2  # of a box with data: above the rounding errors of the sums
CANDIDATE_HALF_WIDTH_KMS = 800.0  # the pixels of the detected line, which are no evidence


def _make_probes(
    sign: int, half_width: float, sidebands: tuple[float, float], *rest_waves: float, gap: float = 0
) -> np.ndarray:
    """Return a row for each line: its sign, and the rest wavelengths that bound two sidebands and two half cores."""
    velocities = np.array([-sidebands[1], -sidebands[0], -half_width, -gap, gap, half_width, *sidebands])
    return np.c_[np.full(len(rest_waves), sign), np.outer(rest_waves, 1 + velocities / C_KMS)]


# The lines that are measured at Redrock's redshift, whatever its SPECTYPE. Widths are in km/s.
_BROAD = _make_probes(1, 2500, (7000, 13000), LYA, fmean(CIV), CIII[1], fmean(MGII), HBETA, HALPHA)
_ACCOMPANIED = np.r_[  # the narrow lines that no source shows alone
    _make_probes(1, 110, (400, 2500), NEIII, HGAMMA, HBETA, *OIII),
    _make_probes(1, 110, (1200, 3000), HALPHA, *SII),
    _make_probes(1, 400, (1200, 4000), fmean(CIV), HEII, CIII[1]),
]
PROBES = np.r_[
    _BROAD,
    _ACCOMPANIED,
    _make_probes(1, 220, (600, 3000), fmean(OII), gap=55),  # Redrock puts a cosmic ray between the doublet's lines
    _make_probes(1, 400, (1200, 4000), LYA * (1 + 200 / C_KMS)),
    # Ca II, the G band, Mg b, Na D, the Balmer series and the Ca II triplet, in absorption.
    _make_probes(-1, 450, (800, 2000), *CAII, 4305.3, 5176.7, 5894.6),
    _make_probes(-1, 400, (1500, 4000), 3836.5, 3890.2, HDELTA, HGAMMA, HBETA, HALPHA),
    _make_probes(-1, 150, (400, 1200), 8544.4, 8664.5),
    [(-1, 3750, 3750, 3750, 3870, 3870, 3990, 4010, 4270)],  # last, the 4000 A break: a trough with no blue sideband
]
# Whether the cores of an accompanied line and of each probe share pixels.
_OVERLAPS = (_ACCOMPANIED[:, [3]] < PROBES[:, 6]) & (_ACCOMPANIED[:, [6]] > PROBES[:, 3])

# An LAE's own features, as 1-sigma allowances: (first and last rest wavelength, flux over Lya's, rest EW in Angstrom).
LAE_FEATURES = np.array(
    [
        (1208, 1223, 0.1, 3),  # Lya's wings, blue peak and trough
        (1022, 1040, 0.02, 1),  # Lyb, O VI
        (1235, 1245, 0.02, 1),  # N V
        (1256, 1267, 0, 1),  # Si II
        (1298, 1311, 0, 1),  # O I, Si II
        (1330, 1337, 0, 1),  # C II
        (1388, 1405, 0.02, 1),  # Si IV
        (1522, 1528, 0, 1),  # Si II
        (1538, 1552, 0, 1),  # C IV in the stellar winds
        (1545, 1553, 0.04, 0),  # C IV
        (1604, 1610, 0, 0.5),  # Fe II
        (1637, 1642, 0.03, 0.5),  # He II
        (1658, 1672, 0.02, 0.7),  # O III], Al II
        (1903, 1910, 0.03, 0.5),  # C III]
        (2790, 2806, 0.03, 1),  # Mg II
    ]
)
# Errors that do not average down: of sky subtraction in 1e-17 erg/s/cm2/A, and as fractions of the continuum.
SKY_ERROR, BROADBAND_SKY_ERROR = 0.015, 0.035
CALIBRATION_ERROR, BROADBAND_CALIBRATION_ERROR, FOREST_ERROR = 0.015, 0.03, 0.2

# Rest wavelengths that bound the broad bands, and the bands below the Lyman limit, in the forest, and redward of Lya.
BAND_EDGES = np.array([0, LYMAN_LIMIT - 15, 1040, 1185, 1240, 1400, 1570, 1760, 1980, 2230, 2520, 3400])
LYMAN_CONTINUUM_BAND, FOREST_BAND, REFERENCE_BAND = 0, 2, 4
RED_BAND_WAVES = np.sqrt(BAND_EDGES[REFERENCE_BAND:-1] * BAND_EDGES[REFERENCE_BAND + 1 :])
# The part of a band's sky error that scales with a pixel's noise. It is largest at the blue end.
BAND_NOISE_FRACTIONS = np.where(np.arange(len(BAND_EDGES) - 1) < REFERENCE_BAND, 0.1, 0.03)
MAX_ESCAPE_FRACTION = 0.15  # of f_lambda at 1300 A, below the Lyman limit
SLOPE_RANGE = (-3.0, 0.3)  # of f_lambda
FOREST_OPTICAL_DEPTH = (0.0012, 3.92)  # at z = 0, and its power of 1 + z: two thirds of the cosmic mean
# An LAE's continuum is at most that of AB = 22 (M_UV = -23 at z = 3), in 1e-17 erg/s/cm2/A at 5500 A, or the one
# that gives its line this rest EW in Angstrom.
MAX_CONTINUUM, MIN_EW = 0.57, 14.0
MIN_CONFUSED_BREAK_Z = 3.4  # of Z_LYA, above which a red galaxy's 4000 A break and faint blue side pass for an LAE's


def is_redrock_supported(pixels: FittedPixels, laes: np.ndarray, redshifts: np.ndarray) -> np.ndarray:
    """Return True where Redrock's fit should stay, given each spectrum's prediction and its row of REDSHIFTS."""
    line_chi2, continuum_significance = measure_support(pixels, laes, redshifts)
    return line_chi2 / MIN_LINE_CHI2 + (continuum_significance / MIN_CONTINUUM_SIGNIFICANCE) ** 4 > 1


def measure_support(pixels: FittedPixels, laes: np.ndarray, redshifts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the chi-squared of the lines at Redrock's redshift, and the significance of a foreign continuum.

    A fit at the LAE's own redshift is supported by a quasar's broad lines only.
    """
    z = np.where((redshifts["Z"] > -0.5) & (redshifts["Z"] < 20), redshifts["Z"], 20.0)  # there no line is in range
    flux = np.nan_to_num(laes["FLUX"]).clip(min=0)
    candidate = _Candidate(pixels, 1 + laes["Z_LYA"][:, None], flux[:, None], _estimate_excess_variance(pixels))
    level, variance = candidate.measure_boxes(BAND_EDGES * candidate.stretch)
    reference = np.maximum(level[:, [REFERENCE_BAND]], 0)
    # A lensed galaxy can be brighter than MAX_CONTINUUM. So brightness counts only where other evidence can be missing.
    is_star = np.char.strip(redshifts["SPECTYPE"].astype(str)) == "STAR"
    use_brightness = (redshifts["ZWARN"] == 0) & (is_star | (laes["Z_LYA"] > MIN_CONFUSED_BREAK_Z))
    continuum_significance = _measure_foreign_continuum(candidate, level, variance, use_brightness)
    line_chi2 = _measure_lines(candidate, z, reference)
    is_same_object = abs(compute_velocity_offset(z, laes["Z_LYA"])) < SAME_OBJECT_KMS
    line_chi2[is_same_object, len(_BROAD) :] = continuum_significance[is_same_object] = 0
    return _drop_lone_lines(line_chi2).sum(1), continuum_significance


def _drop_lone_lines(line_chi2: np.ndarray) -> np.ndarray:
    """Zero each strong line that lacks the companions that it implies, in every probe that holds its pixels."""
    own_chi2 = line_chi2[:, len(_BROAD) : len(_BROAD) + len(_ACCOMPANIED)]
    is_lone = line_chi2 @ ~_OVERLAPS.T < MIN_COMPANION_FRACTION * (own_chi2 - MAX_LONE_LINE_CHI2)
    return line_chi2 * ~(is_lone @ _OVERLAPS)


@dataclass(frozen=True)
class _Candidate:
    """Spectra with a detected line. `stretch` (1 + Z_LYA), `flux` and `excess_variance` have shape (spectra, 1)."""

    pixels: FittedPixels
    stretch: np.ndarray
    flux: np.ndarray
    excess_variance: np.ndarray

    def measure_boxes(self, wave_edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean flux density between successive `wave_edges`, without the line's pixels, and its variance."""
        shape = (-1, *[1] * (wave_edges.ndim - 1))
        peak = LYA * self.stretch.reshape(shape)
        wave_edges = np.maximum(wave_edges, MIN_WAVE)
        edges, *line = (
            np.ceil((wave - FIRST_WAVE) / PIXEL).astype(int)
            for wave in (wave_edges, *(peak * (1 + sign * CANDIDATE_HALF_WIDTH_KMS / C_KMS) for sign in (-1, 1)))
        )
        weighted, ivar = self.pixels.sum_between(edges) - self.pixels.sum_between(edges.clip(*line))
        ivar = np.maximum(ivar, MIN_IVAR)  # an empty box has the level 0, with a large error
        return np.where(ivar > MIN_IVAR, weighted / ivar, 0), self.excess_variance.reshape(shape) / ivar


def _estimate_excess_variance(pixels: FittedPixels) -> np.ndarray:
    """Return the variance between neighboring bins over its stated value, at least 1, with lines clipped."""
    weighted, ivar = pixels.bins
    left, right = ivar[:, :-1], ivar[:, 1:]
    norm = left * right * (left + right)
    chi = (weighted[:, 1:] * left - weighted[:, :-1] * right) / np.sqrt(np.where(norm > 0, norm, np.inf))
    scatter = estimate_scatter(torch.from_numpy(chi), torch.from_numpy(np.maximum((norm > 0).sum(1), 1)))
    return np.maximum(scatter.numpy()[:, None], 1) ** 2


def _measure_foreign_continuum(
    candidate: _Candidate, level: np.ndarray, variance: np.ndarray, use_brightness: np.ndarray
) -> np.ndarray:
    """Return the largest significance by which a band exceeds the most that an LAE can have in it."""
    pixel_counts = np.diff((BAND_EDGES * candidate.stretch).clip(MIN_WAVE, MERGED_WAVE[-1])) / PIXEL
    variance = variance * (1 + pixel_counts * BAND_NOISE_FRACTIONS**2)
    variance += BROADBAND_SKY_ERROR**2 + (BROADBAND_CALIBRATION_ERROR * level) ** 2

    def measure_excess(
        bands: np.ndarray | list[int], references: np.ndarray | list[int], ratio: np.ndarray | float
    ) -> np.ndarray:
        excess = level[:, bands] - ratio * np.maximum(level[:, references], 0)
        return excess / np.sqrt(variance[:, bands] + ratio**2 * variance[:, references])

    forest_wave = BAND_EDGES[FOREST_BAND : FOREST_BAND + 2].mean()
    depth = FOREST_OPTICAL_DEPTH[0] * (candidate.stretch * forest_wave / LYA) ** FOREST_OPTICAL_DEPTH[1]
    forest_ratio = np.exp(-depth) * (forest_wave / RED_BAND_WAVES[0]) ** SLOPE_RANGE[0]
    bluer, redder = np.triu_indices(len(RED_BAND_WAVES), 1)
    red_ratios = (RED_BAND_WAVES[redder] / RED_BAND_WAVES[bluer]) ** SLOPE_RANGE[1]
    max_level = MAX_CONTINUUM * (5500 / (RED_BAND_WAVES[0] * candidate.stretch)) ** 2
    max_level = np.maximum(max_level, candidate.flux / (MIN_EW * candidate.stretch))
    brightness = (level[:, [REFERENCE_BAND]] - max_level) / np.sqrt(variance[:, [REFERENCE_BAND]])
    return np.c_[
        measure_excess([LYMAN_CONTINUUM_BAND], [REFERENCE_BAND], MAX_ESCAPE_FRACTION),
        measure_excess([FOREST_BAND], [REFERENCE_BAND], forest_ratio),
        measure_excess(REFERENCE_BAND + redder, REFERENCE_BAND + bluer, red_ratios),
        brightness * use_brightness[:, None],
    ].max(1, initial=0)


def _measure_lines(candidate: _Candidate, z: np.ndarray, lae_continuum: np.ndarray) -> np.ndarray:
    """Return the chi-squared that each of PROBES contributes, (spectra, probes)."""
    sign, edges = PROBES[:, 0], PROBES[:, 1:] * (1 + z)[:, None, None]
    level, variance = (np.moveaxis(values, 2, 0) for values in candidate.measure_boxes(edges))
    level = level * sign
    half_cores, sidebands = [2, 4], [0, 6]  # the other boxes are the gaps between these
    core, core_variance = _average(level[half_cores], variance[half_cores])
    continuum, continuum_variance = _average(level[sidebands], variance[sidebands])
    # Where the sidebands differ, the one that gives the weaker line, so that a break or a neighbor makes no line.
    continuum = np.maximum(continuum, (level[sidebands] - np.sqrt(variance[sidebands])).max(0))

    rest_low, rest_high = (edges[..., index] / candidate.stretch for index in (2, 5))
    first, last, flux_ratio, ew = LAE_FEATURES.T
    overlaps = (rest_low[..., None] < last) & (rest_high[..., None] > first)
    own_absorption = lae_continuum * (overlaps @ ew) * np.where(sign < 0, 1, 0.4)  # less for emission: by a sideband
    own_light = candidate.flux / candidate.stretch * (overlaps @ flux_ratio) + own_absorption
    in_forest = (rest_low < LYA) & (edges[..., -1] / candidate.stretch > BAND_EDGES[1])
    systematic_variance = (
        SKY_ERROR**2
        + (CALIBRATION_ERROR * continuum) ** 2
        + (FOREST_ERROR * in_forest * lae_continuum) ** 2
        + (own_light / np.maximum(rest_high - rest_low, 1e-3)) ** 2
    )
    total_variance = core_variance + continuum_variance + systematic_variance
    chi2 = np.maximum(core - continuum, 0) ** 2 / total_variance
    chi2[in_forest[:, -1], -1] = 0  # Redrock takes the break at Lya for the one at 4000 A
    # A cosmic ray or a sky residual fills one half of the core only, as does a single line taken for [O II].
    asymmetry = abs(level[2] - level[4]) / np.sqrt(variance[2] + variance[4] + 4 * systematic_variance)
    return np.maximum(chi2 - 2.5 * np.maximum(asymmetry - 2, 0) ** 2 - 2, 0)  # less 2, so that noise adds little


def _average(level: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean_variance = 1 / (1 / variance).sum(0)
    return (level / variance).sum(0) * mean_variance, mean_variance

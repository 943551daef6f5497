"""Injection of simulated LAEs into the noise of the user's spectra.

The LAEs share no code with the simulator's, so that the model is not tested on its own training spectra.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import erf, ndtr, ndtri

from lae_plugin.common.redshift import compute_velocity_offset
from lae_plugin.constants import (
    C_KMS,
    CIII,
    DELTA_V_KMS,
    FOREST_TRANSMISSION,
    HEII,
    LYA,
    LYA_CONTINUUM_FRACTION,
    LYA_CONTINUUM_FRACTION_ERR,
    LYMAN_LIMIT,
    OIII_UV,
    SAME_LINE_KMS,
    SIIV,
    SNR_BOX_KMS,
)
from lae_plugin.detect.fast.posterior import ARTIFACT_PRIORS, FAINT_TRACK_WEIGHT
from lae_plugin.detect.grid import FIRST_WAVE, PIXEL, Rows, make_typical_resolution
from lae_plugin.detect.prior import draw_prior_redshifts, get_prior_range
from lae_plugin.detect.source_classes import SourceClass
from lae_plugin.pipeline.stage import LaePipeline
from lae_plugin.science.audit.null_test import remove_emission_lines, subtract_continuum
from lae_plugin.science.line_shapes import FWHM_SCATTER, TYPICAL_FWHM
from lae_plugin.spectral_model.model import apply_resolution
from redrock_hooks.io.coadd import ARMS, Arm, Coadd

CHUNK_SIZE = 250
HALF_WIDTH_PIXELS = 160  # of the window in which a line is rendered: 4,500 km/s at z = 6

# Fluxes take no account of the host's depth, so the table averages over the survey's.
FLUX_EDGES = 10 ** np.linspace(-0.4, 2.6, 16)  # 1e-17 erg/s/cm2, log-uniform
# Some lines are drawn relative to their host's FLUX_LIMIT instead, so that the limit is sampled at any depth.
SCALED_FRACTION, FLUX_RATIOS = 0.25, (0.12, 4.0)
FWHM_EDGES = np.array([100.0, 250, 400, 600, 1000])  # km/s, of the red peak before the instrument
STEEP_FRACTIONS = 0.15, 0.5  # of a peak's FWHM on the side of the trough, uniform
# TAIL_FRACTION is the square of a uniform variate: a nearly Gaussian red side is the most common.
MAX_WING_FRACTION = 0.4  # of the red peak's flux in a broader component; uniform up to this in half of the lines
WING_WIDTH_RATIO, MAX_WING_FWHM = 2.0, 1400.0  # that component's FWHM over the peak's, and its limit in km/s
BLUE_FRACTIONS = 0.0, 0.25  # of the flux in the blue peak, uniform; scaled by the forest's transmission above z = 3
SEPARATIONS = 1.2, 2.2  # of the two peaks in units of FWHM, uniform
EQUIVALENT_WIDTHS = 10.0, 300.0  # Angstrom in the rest frame, log-uniform
TROUGH_HALF_WIDTH_KMS = 2500.0  # within which the galaxy's own gas absorbs part of its continuum
# The detector counts these features as evidence for Lya even where none is significant alone, so a survey's
# completeness is too low without them. Rest wavelength: a Lyman-break galaxy's equivalent width in Angstrom.
ABSORPTION_LINES = {
    1192.0: 1.5, 1206.5: 1.2, 1260.4: 1.6, 1303.3: 2.2, 1334.5: 1.7, SIIV[0]: 1.8, SIIV[1]: 0.8, 1526.7: 1.7,
    1549.1: 3.0, 1608.5: 0.9, 1670.8: 1.0,
}  # fmt: skip
MAX_ABSORPTION = 2.0  # the factor on those widths is uniform up to this
OUTFLOW_KMS, ABSORPTION_SIGMA_KMS = -150.0, 230.0
# Rest wavelength: flux relative to C III].
EMISSION_LINES = {HEII: 0.4, OIII_UV[0]: 0.15, OIII_UV[1]: 0.4, CIII[0]: 0.58, CIII[1]: 0.42}
CIII_RATIOS = 0.003, 0.1  # of its flux to that of Lya, log-uniform
EMISSION_SIGMA_KMS = 80.0  # with the instrument
FEATURE_STEP, FEATURE_COUNT = 0.05, 40_000  # the features are tabulated from 0, at this step in rest Angstrom
LN_2 = math.log(2)
FOREST_Z, FOREST_EXPONENT = 3.0, 3.46  # the forest's optical depth grows as this power of 1 + z

# The part of a faint track's prior that exceeds the tracks' true rate.
TRACK_EXCESS_FRACTION = FAINT_TRACK_WEIGHT / (FAINT_TRACK_WEIGHT + ARTIFACT_PRIORS[SourceClass.TRACK])

PROFILE_COLUMNS = "FWHM", "STEEP_FRACTION", "TAIL_FRACTION", "WING_FRACTION", "BLUE_FRACTION", "SEPARATION"
LAE = np.dtype(
    [(name, "f4") for name in ("FLUX", "Z_LYA", *PROFILE_COLUMNS, "EW", "TROUGH", "ABSORPTION", "CIII_RATIO")]
)
MEASURED_COLUMNS = "FLUX", "FWHM", "SNR", "SIGNIFICANCE"
# P_LAE is 0 where the detector's line is not the injected one; SNR is NaN where the host has no data at the line.
# P_TRACK_EXCESS is the posterior probability that the detector's deliberately high prior of faint tracks accounts for.
INJECTION = np.dtype(
    [
        *LAE.descr,
        *((name, "f4") for name in ("SNR", "FLUX_LIMIT", "P_LAE", "P_TRACK_EXCESS")),
        *((f"MEASURED_{name}", "f4") for name in MEASURED_COLUMNS),
        ("IS_SCALED", "?"),
    ]
)


def draw_laes(z_lya: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a random row of `LAE` at each redshift."""
    n = len(z_lya)
    laes = np.empty(n, LAE)
    for name, (low, *_, high) in ("FLUX", FLUX_EDGES), ("EW", EQUIVALENT_WIDTHS), ("CIII_RATIO", CIII_RATIOS):
        laes[name] = low * (high / low) ** rng.random(n)
    laes["Z_LYA"], laes["SEPARATION"] = z_lya, rng.uniform(*SEPARATIONS, n)
    laes["TROUGH"] = LYA_CONTINUUM_FRACTION + LYA_CONTINUUM_FRACTION_ERR * rng.uniform(-1, 1, n)
    relative_transmission = _compute_forest_transmission(LYA * (1 + z_lya)) / FOREST_TRANSMISSION
    laes["BLUE_FRACTION"] = rng.uniform(*BLUE_FRACTIONS, n) * relative_transmission.clip(max=1)
    low, high = ndtr(np.log(FWHM_EDGES[[0, -1]] / TYPICAL_FWHM) / FWHM_SCATTER)
    laes["FWHM"] = TYPICAL_FWHM * np.exp(FWHM_SCATTER * ndtri(rng.uniform(low, high, n)))
    laes["STEEP_FRACTION"], laes["TAIL_FRACTION"] = rng.uniform(*STEEP_FRACTIONS, n), rng.random(n) ** 2
    laes["WING_FRACTION"] = MAX_WING_FRACTION * rng.uniform(-1, 1, n).clip(min=0)
    laes["ABSORPTION"] = rng.uniform(0, MAX_ABSORPTION, n)
    return laes


def render_lines(laes: np.ndarray, wave: np.ndarray) -> np.ndarray:
    """Return each LAE's line before the instrument, averaged over the pixels at `wave`, (npix,) or (n, npix).

    The blue peak is the red one's mirror image, and the red one lies on a broader copy of itself.
    """
    laes, edges = laes[:, None], np.append(wave - PIXEL / 2, wave[..., -1:] + PIXEL / 2, axis=-1).astype("f4")
    x = (edges / (LYA * (1 + laes["Z_LYA"])) - 1) * C_KMS / laes["FWHM"]
    red, blue = _compute_peak_cdf(x, laes), -_compute_peak_cdf(-x - laes["SEPARATION"], laes)
    wing = _compute_peak_cdf(x / np.minimum(WING_WIDTH_RATIO, MAX_WING_FWHM / laes["FWHM"]), laes)
    red += laes["WING_FRACTION"] * (wing - red)
    return laes["FLUX"] * np.diff((1 - laes["BLUE_FRACTION"]) * red + laes["BLUE_FRACTION"] * blue) / PIXEL


def render_continua(laes: np.ndarray, wave: np.ndarray) -> np.ndarray:
    """Return each LAE's spectrum without Lya, shape (n, npix).

    The continuum is flat in frequency, and is absorbed by the forest, at Lya and in the interstellar lines.
    """
    laes, wave = laes[:, None], wave.astype("f4")
    peak = LYA * (1 + laes["Z_LYA"])
    shape = np.where(wave < peak, _compute_forest_transmission(wave) * wave**-2, wave**-2)
    shape *= np.where(abs(wave - peak) < peak * (TROUGH_HALF_WIDTH_KMS / C_KMS), laes["TROUGH"], 1)
    shape *= wave > peak * (LYMAN_LIMIT / LYA)
    depth, emission = _tabulate_features()
    indices = (wave * (LYA / FEATURE_STEP / peak) + 0.5).astype(np.intp)
    shape *= np.exp(-laes["ABSORPTION"] * depth.take(indices, mode="clip")) * (peak**2 / laes["EW"])
    shape += laes["CIII_RATIO"] * emission.take(indices, mode="clip")
    return laes["FLUX"] / (1 + laes["Z_LYA"]) * shape


@cache
def _tabulate_features() -> tuple[np.ndarray, np.ndarray]:
    """Return the optical depth of `ABSORPTION_LINES` and the flux density of `EMISSION_LINES`, in the frame of Lya."""
    wave = FEATURE_STEP * np.arange(FEATURE_COUNT)

    def sum_gaussians(areas: dict[float, float], velocity: float, sigma_kms: float) -> np.ndarray:
        centers = np.array(list(areas))[:, None] * (1 + velocity / C_KMS)
        sigmas = centers * sigma_kms / C_KMS
        profiles = np.exp(-0.5 * ((wave - centers) / sigmas).clip(-8, 8) ** 2) / (sigmas * math.sqrt(2 * math.pi))
        return (list(areas.values()) @ profiles).astype("f4")

    depth = sum_gaussians(ABSORPTION_LINES, DELTA_V_KMS + OUTFLOW_KMS, ABSORPTION_SIGMA_KMS)
    return depth, sum_gaussians(EMISSION_LINES, DELTA_V_KMS, EMISSION_SIGMA_KMS)


def _compute_forest_transmission(wave: np.ndarray) -> np.ndarray:
    return FOREST_TRANSMISSION ** (wave / (LYA * (1 + FOREST_Z))) ** FOREST_EXPONENT


def _compute_peak_cdf(x: np.ndarray, laes: np.ndarray) -> np.ndarray:
    """Return the fraction of a peak's flux that lies below `x`, in units of its FWHM from its top.

    The side at x < 0 is Gaussian. The other is a Gaussian plus an exponential of the same half width, which has
    TAIL_FRACTION of the height.
    """
    steep, tail = laes["STEEP_FRACTION"], laes["TAIL_FRACTION"]
    half_width = np.where(x < 0, steep, 1 - steep)
    distance, side_tail = (x / half_width).clip(-10, 40), tail * (x >= 0)
    gaussian_area, exponential_area = math.sqrt(math.pi / LN_2) / 2, 1 / LN_2  # for unit height and half width
    from_top = (1 - side_tail) * gaussian_area * erf(distance * math.sqrt(LN_2))
    from_top += side_tail * exponential_area * (1 - np.exp2(-distance))
    total = gaussian_area + (1 - steep) * tail * (exponential_area - gaussian_area)
    return (steep * gaussian_area + half_width * from_top) / total


@dataclass(frozen=True)
class Hosts:
    """Noise spectra in memory, and the resolution matrices of the arms that can receive a line."""

    arms: dict[str, Arm]
    resolutions: dict[str, np.ndarray]

    @classmethod
    def read(cls, spectra: Coadd, line_wave: np.ndarray, z_range: tuple[float, float]) -> Self:
        """Read the spectra without their continua and emission lines, for injections within `z_range`.

        `line_wave` is the wavelength of the line that the detector found in each spectrum, or NaN.
        """
        arms = {
            name: remove_emission_lines(subtract_continuum(arm), line_wave)
            for name in ARMS
            if (arm := spectra.arm(name)) is not None
        }
        low, high = LYA * (1 + np.array(z_range)) + np.array([-1, 1]) * HALF_WIDTH_PIXELS * PIXEL
        resolutions = {}
        for name, arm in arms.items():
            if arm.wave[0] < high and arm.wave[-1] > low:
                if (resolution := spectra.resolution(name)) is None:
                    resolution = make_typical_resolution(*arm.flux.shape)
                resolutions[name] = resolution
        return cls(arms, resolutions)


@dataclass(frozen=True)
class InjectedSpectra:
    """The first `hosts`, each with one of the `laes`. An arm is rendered only for the rows that the detector reads."""

    hosts: Hosts
    laes: np.ndarray

    def __len__(self) -> int:
        return len(self.laes)

    def arm(self, name: str, rows: Rows | None = None) -> Arm | None:
        if (arm := self.hosts.arms.get(name)) is None:
            return None
        rows = np.arange(len(self))[slice(None) if rows is None else rows]
        flux = arm.flux[rows] + render_continua(self.laes[rows], arm.wave)
        if name in self.hosts.resolutions:
            width = min(2 * HALF_WIDTH_PIXELS, arm.wave.size)
            centers = np.rint((LYA * (1 + self.laes["Z_LYA"][rows]) - arm.wave[0]) / PIXEL).astype(int)
            near = np.flatnonzero((centers > -HALF_WIDTH_PIXELS) & (centers < arm.wave.size + HALF_WIDTH_PIXELS))
            starts = (centers[near] - width // 2).clip(0, arm.wave.size - width)
            pixels = starts[:, None] + np.arange(width)
            diagonals = sliding_window_view(self.hosts.resolutions[name], width, axis=2)[rows[near], :, starts]
            lines = render_lines(self.laes[rows[near]], arm.wave[pixels])
            flux[near[:, None], pixels] += apply_resolution(np.nan_to_num(diagonals, posinf=0, neginf=0), lines)
        return Arm(arm.wave, flux, arm.ivar[rows])


def inject_and_classify(
    pipeline: LaePipeline, spectra: Coadd, priors: np.ndarray, table: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Classify `count` LAEs, one at a time in each of `spectra` in turn. Returns rows of `INJECTION`.

    Each redshift is drawn from the host's row of `priors`. `table` holds the hosts' own Z_LYA and FLUX_LIMIT.
    """
    order, parts = rng.permutation(len(spectra)), [np.empty(0, INJECTION)]
    for start in range(0, min(count, len(spectra)), CHUNK_SIZE):
        rows = order[start : min(start + CHUNK_SIZE, count)]
        low, high = get_prior_range(priors[rows])
        hosts = Hosts.read(spectra.take(rows), LYA * (1 + table["Z_LYA"][rows]), (low.min(), high.max()))
        for offset in range(start, count, len(spectra)):
            used = rows[: count - offset]
            parts.append(_classify_injected(pipeline, hosts, priors[used], table["FLUX_LIMIT"][used], rng))
    return np.concatenate(parts)


def _classify_injected(
    pipeline: LaePipeline, hosts: Hosts, priors: np.ndarray, flux_limit: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    laes = draw_laes(draw_prior_redshifts(priors, rng), rng)
    is_scaled = (rng.random(len(laes)) < SCALED_FRACTION) & np.isfinite(flux_limit)
    low, high = np.log(FLUX_RATIOS)
    laes["FLUX"][is_scaled] = flux_limit[is_scaled] * np.exp(rng.uniform(low, high, is_scaled.sum()))
    predictions = pipeline.detector.classify(InjectedSpectra(hosts, laes), priors, pipeline.settings.threshold)
    is_same_line = abs(compute_velocity_offset(predictions["Z_LYA"], laes["Z_LYA"])) < SAME_LINE_KMS
    injections = np.empty(len(laes), INJECTION)
    injections[list(LAE.names or ())] = laes
    injections["FLUX_LIMIT"], injections["IS_SCALED"] = flux_limit, is_scaled
    injections["SNR"] = laes["FLUX"] / _compute_box_noise(hosts, laes["Z_LYA"])
    injections["P_LAE"] = np.where(is_same_line, predictions["P_LAE"], 0)
    p_track = np.nan_to_num(predictions["CLASS_PROBABILITIES"][:, SourceClass.TRACK])
    injections["P_TRACK_EXCESS"] = is_same_line * p_track * TRACK_EXCESS_FRACTION
    for name in MEASURED_COLUMNS:
        injections[f"MEASURED_{name}"] = np.where(is_same_line, predictions[name], np.nan)
    return injections


def _compute_box_noise(hosts: Hosts, z_lya: np.ndarray) -> np.ndarray:
    """Return the noise of the flux summed in the S/N box; bad pixels count as average. NaN if most are bad."""
    peak = LYA * (1 + z_lya[:, None])
    wave = FIRST_WAVE + PIXEL * (
        np.rint((peak - FIRST_WAVE) / PIXEL) + np.arange(-HALF_WIDTH_PIXELS, HALF_WIDTH_PIXELS)
    )
    ivar, is_covered = np.zeros(wave.shape), np.zeros(wave.shape, bool)
    for name in hosts.resolutions:
        arm = hosts.arms[name]
        pixels = np.rint((wave - arm.wave[0]) / PIXEL).astype(int)
        inside = (pixels >= 0) & (pixels < arm.wave.size)
        ivar += inside * np.take_along_axis(arm.ivar[: len(peak)], pixels * inside, axis=1)
        is_covered |= inside
    box = is_covered & (abs(wave / peak - 1) < SNR_BOX_KMS / C_KMS)
    good = box & (ivar > 0)
    variance = np.divide(1, ivar, out=np.zeros(box.shape), where=good).sum(1)
    coverage = good.sum(1) / box.sum(1).clip(1)
    return PIXEL * np.sqrt(variance / np.where(coverage > 0.5, coverage, np.nan))

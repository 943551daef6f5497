"""Wavelengths and fibers with an excess of lines over a whole production.

The veto in a run sees one file, and demotes only a significant excess there. Here weaker ones accumulate.
"""

from pathlib import Path

import numpy as np
from scipy.ndimage import convolve1d, label, maximum_position
from scipy.special import bdtrc

from lae_plugin.common.statistics import Metrics
from lae_plugin.constants import LYA
from lae_plugin.detect.grid import MERGED_WAVE, PIXEL
from lae_plugin.detect.prior import get_prior_range
from lae_plugin.pipeline.stray_light import CORE_HALF_WIDTH

STEP = PIXEL / 2
EDGES = np.arange(MERGED_WAVE[0], MERGED_WAVE[-1], STEP)
CENTERS = EDGES[:-1] + STEP / 2
# Angstrom; noise scatters the centers of faint or broad lines over the second.
HALF_WIDTHS = CORE_HALF_WIDTH, 2.5 * CORE_HALF_WIDTH
BACKGROUND_HALF_WIDTH = 100.0  # half width in Angstrom
MAX_P_VALUE = 1e-6  # some 5,000 wavelengths, or fibers, then give a false alarm in about one audit in a hundred
MIN_CONTRAST = 2.0  # in a large production anything less is significant too, and is the survey's uneven depth
PRIOR_DENSITY_SCALE = 1e9  # makes the densities integers, whose sum does not depend on the order
N_FIBERS = 5000
MAX_FILES = 100
SAMPLES = "lines", "laes", "vetoed"


class ExcessCounts:
    """Counts by wavelength and by fiber. A line or an LAE counts whether or not the veto demoted it."""

    def __init__(self) -> None:
        self.by_wave = {sample: np.zeros(CENTERS.size, int) for sample in SAMPLES}
        self.by_fiber = np.zeros((2, N_FIBERS), int)  # LAEs, and all spectra
        self.prior_steps = np.zeros(EDGES.size, int)  # differences of the priors' summed density of LAEs
        self.files: list[tuple[int, str, float]] = []
        self.vetoed = 0

    def add_file(self, path: Path, spectra: np.ndarray, priors: np.ndarray) -> None:
        start, stop = (np.searchsorted(CENTERS, LYA * (1 + z)) for z in get_prior_range(priors))
        density = np.rint(PRIOR_DENSITY_SCALE * priors["RATE"] / (stop - start).clip(min=1)).astype(int)
        np.add.at(self.prior_steps, start, density)
        np.add.at(self.prior_steps, stop, -density)
        if (wave := spectra["WAVE"][spectra["VETOED"]]).size:
            self.vetoed += wave.size
            entry = -wave.size, str(path), float(np.quantile(wave, 0.5, method="nearest"))
            self.files = sorted([*self.files, entry])[:MAX_FILES]

    def add_targets(self, spectra: np.ndarray) -> None:
        """Add all spectra of some targets, sorted with each target's best first. A target counts once."""
        best = spectra[np.unique(spectra["TARGETID"], return_index=True)[1]]
        for sample, selected in zip(SAMPLES, (np.isfinite(best["WAVE"]), best["LAE"], best["VETOED"]), strict=True):
            self.by_wave[sample] += np.histogram(best["WAVE"][selected], EDGES)[0]
        known = spectra[(spectra["FIBER"] >= 0) & (spectra["FIBER"] < N_FIBERS)]
        target = np.unique(known["TARGETID"], return_inverse=True)[1]
        best = known[np.unique(target * N_FIBERS + known["FIBER"], return_index=True)[1]]
        self.by_fiber += [
            np.bincount(fibers, minlength=N_FIBERS) for fibers in (best["FIBER"][best["LAE"]], best["FIBER"])
        ]

    def compute_metrics(self) -> Metrics:
        return {
            "wavelengths": self._find_wavelength_excesses(),
            "fibers": self._find_fiber_excesses(),
            "fibers_seen": int(np.count_nonzero(self.by_fiber[1])),
            "vetoed": self.vetoed,
            "files": [{"coadd": path, "vetoed": -count, "wavelength": wave} for count, path, wave in self.files],
        }

    def _find_wavelength_excesses(self) -> list[Metrics]:
        prior = self.prior_steps.cumsum()[:-1].astype(float)
        p_values = [
            _compute_p_value(self.by_wave[key], prior, width) for key in ("lines", "laes") for width in HALF_WIDTHS
        ]
        p_value, lines = np.min(p_values, axis=0), self.by_wave["lines"]
        regions, count = label(p_value < MAX_P_VALUE)
        near = {sample: _sum_within(counts, HALF_WIDTHS[-1]) for sample, counts in self.by_wave.items()}
        expected = _compute_expected_count(lines, prior, HALF_WIDTHS[-1])
        centers = _sum_within(lines * CENTERS, CORE_HALF_WIDTH) / _sum_within(lines, CORE_HALF_WIDTH).clip(1)
        excesses = [
            {"wavelength": round(float(centers[peak]), 1)}
            | {sample: int(near[sample][peak]) for sample in SAMPLES}
            | {"expected_lines": float(expected[peak]), "chance": float(p_value[regions == regions[peak]].min())}
            for (peak,) in maximum_position(_sum_within(lines, CORE_HALF_WIDTH), regions, range(1, count + 1))
        ]
        return sorted(excesses, key=lambda excess: excess["expected_lines"] - excess["lines"])

    def _find_fiber_excesses(self) -> list[Metrics]:
        laes, spectra = self.by_fiber
        rate = laes.sum() / max(spectra.sum(), 1)
        p_value = bdtrc(laes - 1, spectra, rate)
        outliers = np.flatnonzero((p_value < MAX_P_VALUE) & (laes >= MIN_CONTRAST * rate * spectra))
        return [
            {"fiber": int(fiber), "laes": int(laes[fiber]), "spectra": int(spectra[fiber])}
            | {"expected_laes": float(rate * spectra[fiber]), "chance": float(p_value[fiber])}
            for fiber in outliers[np.argsort(p_value[outliers], kind="stable")]
        ]


def _sum_within(counts: np.ndarray, half_width: float) -> np.ndarray:
    return convolve1d(counts, np.ones(2 * round(half_width / STEP) + 1), mode="constant")


def _compute_core_fraction(counts: np.ndarray, prior: np.ndarray, half_width: float) -> np.ndarray:
    """Return the core's fraction of the background window, which is truncated at the outermost lines."""
    searched = np.maximum.accumulate(counts > 0) & np.maximum.accumulate(counts[::-1] > 0)[::-1]
    # An isolated excess has a background window on at least one side.
    background_width = _sum_within(searched.astype(int), BACKGROUND_HALF_WIDTH).clip(BACKGROUND_HALF_WIDTH / STEP)
    uniform = _sum_within(np.ones(counts.size), half_width) / background_width
    # A narrow filter concentrates real lines. Lines outside every prior stay uniform, so the larger fraction is taken.
    by_prior = _sum_within(prior, half_width) / _sum_within(prior, BACKGROUND_HALF_WIDTH).clip(min=1)
    return np.maximum(uniform, by_prior.clip(max=0.9))


def _compute_expected_count(counts: np.ndarray, prior: np.ndarray, half_width: float) -> np.ndarray:
    fraction = _compute_core_fraction(counts, prior, half_width)
    return (_sum_within(counts, BACKGROUND_HALF_WIDTH) - _sum_within(counts, half_width)) * fraction / (1 - fraction)


def _compute_p_value(counts: np.ndarray, prior: np.ndarray, half_width: float) -> np.ndarray:
    """Return, at each wavelength, the binomial probability of so many of its background window's lines in the core."""
    core = _sum_within(counts, half_width)
    p_value = bdtrc(
        core - 1, _sum_within(counts, BACKGROUND_HALF_WIDTH), _compute_core_fraction(counts, prior, half_width)
    )
    return np.where(core > MIN_CONTRAST * _compute_expected_count(counts, prior, half_width), p_value, 1)

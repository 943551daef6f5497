"""Grouping of spectra by target, and the agreement between repeated observations of an LAE."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from lae_plugin.common.statistics import Metrics, make_proportion
from lae_plugin.constants import C_KMS, SAME_LINE_KMS
from lae_plugin.science.audit.per_file import SPECTRUM

BUCKET_COUNT = 61  # a prime, as TARGETIDs are packed bits. One bucket of DR1 takes about 15 MB.
VELOCITY_EDGES = np.linspace(-SAME_LINE_KMS, SAME_LINE_KMS, 2001)
PULL_EDGES = np.linspace(-20, 20, 4001)
MAX_NOISE_RATIO = 1.1  # a repeat with at most this many times the noise is as deep


class TargetStore:
    """Rows of `SPECTRUM`, partitioned by TARGETID into temporary files, so that only one is in memory at a time."""

    def __init__(self, directory: Path, stack: ExitStack) -> None:
        self.buckets = [stack.enter_context(tempfile.TemporaryFile(dir=directory)) for _ in range(BUCKET_COUNT)]  # noqa: SIM115

    def add(self, spectra: np.ndarray) -> None:
        bucket_indices = spectra["TARGETID"] % BUCKET_COUNT
        for index, bucket in enumerate(self.buckets):
            bucket.write(spectra[bucket_indices == index].tobytes())

    def __iter__(self) -> Iterator[np.ndarray]:
        """Yield whole targets, each with its best spectrum first, independent of the insertion order."""
        for bucket in self.buckets:
            bucket.seek(0)
            rows = np.frombuffer(bucket.read(), SPECTRUM)
            keys = rows["TARGETID"], ~rows["LAE"], rows["VETOED"], -rows["P_LAE"], rows["NOISE"], rows["WAVE"]
            yield rows[np.lexsort((rows["LAST_EXPID"], rows["FIRST_EXPID"], rows["FIBER"], *keys[::-1]))]


class RepeatCounts:
    """Pairs of an LAE's best spectrum with each spectrum of that target that shares no exposure with it."""

    def __init__(self) -> None:
        self.counts = {name: np.zeros(2, int) for name in ("confirmed", "confirmed_if_as_deep", "contradicted")}
        self.velocities, self.pulls = np.zeros(VELOCITY_EDGES.size - 1, int), np.zeros(PULL_EDGES.size - 1, int)
        self.targets = 0

    def add_targets(self, spectra: np.ndarray) -> None:
        """Add all spectra of some targets, sorted with each target's best first."""
        spectra = spectra[~spectra["SKY"]]
        _, first, target = np.unique(spectra["TARGETID"], return_index=True, return_inverse=True)
        best = spectra[first[target]]
        first_shared = np.maximum(spectra["FIRST_EXPID"], best["FIRST_EXPID"])
        overlaps = (first_shared > 0) & (first_shared <= np.minimum(spectra["LAST_EXPID"], best["LAST_EXPID"]))
        # Where EXPIDs are unknown, only two coadds of all the same exposures can be recognized.
        differs = ~(np.isclose(spectra["NOISE"], best["NOISE"], 1e-4) & np.isclose(spectra["WAVE"], best["WAVE"], 1e-6))
        paired = differs & ~overlaps & best["LAE"] & ~best["VETOED"]
        best, other = best[paired], spectra[paired]
        offset, is_lae = other["WAVE"] - best["WAVE"], other["LAE"] & ~other["VETOED"]
        dv = C_KMS * offset / best["WAVE"]
        agrees = is_lae & (abs(dv) < SAME_LINE_KMS)
        samples = agrees, agrees[other["NOISE"] < MAX_NOISE_RATIO * best["NOISE"]], is_lae & ~agrees
        for counts, sample in zip(self.counts.values(), samples, strict=True):
            counts += sample.sum(), len(sample)
        self.targets += np.unique(best["TARGETID"]).size
        self.velocities += np.histogram(dv[agrees], VELOCITY_EDGES)[0]
        pulls = offset[agrees] / np.hypot(best["WAVE_ERR"], other["WAVE_ERR"])[agrees]
        self.pulls += np.histogram(pulls.clip(*PULL_EDGES[[0, -1]]), PULL_EDGES)[0]

    def compute_metrics(self) -> Metrics:
        return {
            "laes_with_repeats": self.targets,
            **{name: make_proportion(*counts) for name, counts in self.counts.items()},
            "dv_scatter": _compute_scatter(self.velocities, VELOCITY_EDGES),
            "dv_over_error_scatter": _compute_scatter(self.pulls, PULL_EDGES),
        }


def _compute_scatter(counts: np.ndarray, edges: np.ndarray) -> float | None:
    """Return the half width about 0 that holds 68% of a histogram with even edges."""
    if not counts.any():
        return None
    middle = counts.size // 2
    within = np.cumsum(counts[middle:] + counts[middle - 1 :: -1])
    return round(float(edges[middle + 1 + np.searchsorted(within, 0.683 * within[-1])]), 2)

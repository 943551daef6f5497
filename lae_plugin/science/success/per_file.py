"""Classification of one coadd at its own depth and at shallower ones."""

import enum
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lae_plugin.common.redshift import compute_velocity_offset
from lae_plugin.constants import SAME_LINE_KMS
from lae_plugin.pipeline.stage import LaePipeline
from lae_plugin.science.catalog.photometry import compute_magnitude
from lae_plugin.science.exposures import read_effective_times
from lae_plugin.sidecar import overrides_redrock
from redrock_hooks.batch import open_batch
from redrock_hooks.driver.discovery import InputFiles
from redrock_hooks.errors import InputError
from redrock_hooks.io.coadd import Arm, Coadd, SpectraReader

TIME_TOLERANCE = 1.02  # a spectrum this much shallower than a requested time still counts as that deep


class Outcome(enum.IntEnum):
    """Of one spectrum at one depth."""

    TOO_SHALLOW = 0  # the spectrum does not reach this depth
    NO_LAE = 1
    SUCCESS = 2  # an LAE at the redshift of the full depth
    CATASTROPHIC = 3  # an LAE that the full depth contradicts


def reduce_depth(spectra: Coadd, fractions: np.ndarray, seed: Sequence[int]) -> Coadd:
    """Add Gaussian noise to each spectrum, so that it has `fractions` of its exposure time.

    A spectrum's noise depends on `seed` and its row only, and is the same draw, rescaled, for every fraction.
    """
    by_source_row = np.ones(spectra.source_rows.max(initial=0) + 1, "f4")
    by_source_row[spectra.source_rows] = fractions
    return replace(spectra, source=_NoisyReader(spectra.source, by_source_row, seed))


@dataclass(frozen=True)
class _NoisyReader:
    source: SpectraReader
    fractions: np.ndarray
    seed: Sequence[int]

    def arm(self, name: str, rows: np.ndarray) -> Arm | None:
        if (arm := self.source.arm(name, rows)) is None:
            return None
        noise, fractions = np.empty(arm.flux.shape, "f4"), self.fractions[rows, None]
        for row, out in zip(rows.tolist(), noise, strict=True):
            np.random.default_rng([*self.seed, ord(name), row]).standard_normal(dtype="f4", out=out)
        with np.errstate(all="ignore"):  # a bad pixel's flux may be anything
            noise *= np.sqrt((1 / fractions - 1) / np.where(arm.ivar > 0, arm.ivar, np.inf))
            return Arm(arm.wave, arm.flux + noise, arm.ivar * fractions)

    def resolution(self, name: str, rows: np.ndarray) -> np.ndarray | None:
        return self.source.resolution(name, rows)


def classify_at_depths(
    pipeline: LaePipeline, files: InputFiles, depths: np.ndarray, in_seconds: bool, by: str, seed: int
) -> np.ndarray:
    """Return a row for each classified spectrum: EFFTIME, IS_LAE at full depth, its VALUE of `by`, and each OUTCOME.

    `depths` are effective times if `in_seconds`, and otherwise fractions of each spectrum's own.
    """
    noise_seed = seed, zlib.crc32(ascii(files.coadd.name).encode())
    with open_batch(files.coadd, files.redrock) as (batch, _):
        times = read_effective_times([files.coadd], batch.fibermap["TARGETID"])
        if in_seconds and np.isnan(times).all():
            raise InputError(f"{files.coadd}: SCORES has no TSNR2_LRG, so no effective time; give fractions, not times")
        reference = pipeline.finish(batch, pipeline.scan(batch))
        rows = np.zeros(
            len(batch), [("EFFTIME", "f4"), ("VALUE", "f4"), ("IS_LAE", "?"), ("OUTCOME", "i1", depths.shape)]
        )
        rows["EFFTIME"], rows["IS_LAE"] = times, overrides_redrock(reference)
        if by == "FLUX":
            rows["VALUE"] = np.where(rows["IS_LAE"], reference["FLUX"], np.nan)
        else:
            rows["VALUE"] = compute_magnitude(batch.fibermap, by[-1], is_fiber=by.startswith("FIBER")).value

        for index, depth in enumerate(depths):
            fractions = depth / np.where(times > 0, times, 1e-9) if in_seconds else np.full(len(batch), depth)
            is_deep_enough, table = fractions <= TIME_TOLERANCE, reference
            if (fractions < 1).any():
                shallow = replace(batch, spectra=reduce_depth(batch.spectra, fractions.clip(max=1), noise_seed))
                table = pipeline.finish(shallow, pipeline.scan(shallow))
            agrees = rows["IS_LAE"] & (abs(compute_velocity_offset(table["Z_LYA"], reference["Z_LYA"])) < SAME_LINE_KMS)
            rows["OUTCOME"][:, index] = np.select(
                [~is_deep_enough, ~overrides_redrock(table), agrees],
                [Outcome.TOO_SHALLOW, Outcome.NO_LAE, Outcome.SUCCESS],
                Outcome.CATASTROPHIC,
            )
    return rows[reference["CLASS"] != "SKIPPED"]

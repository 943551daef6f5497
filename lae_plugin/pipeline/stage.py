"""The LAE stage: a prediction for each spectrum, then the vetoes that need the whole file."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lae_plugin.constants import DEFAULT_Z_RANGE, MAX_Z_RANGE
from lae_plugin.detect.base import Detector
from lae_plugin.detect.loading import load_detector
from lae_plugin.detect.prior import make_priors, widen_search_range
from lae_plugin.detect.source_classes import SourceClass
from lae_plugin.detect.verdicts import Flag, make_empty_predictions
from lae_plugin.pipeline.arbitration import is_redrock_supported
from lae_plugin.pipeline.priors import PriorTable, load_priors
from lae_plugin.pipeline.selection import compute_skip_flags, find_confirmed_quasars
from lae_plugin.pipeline.stray_light import is_stray_light
from lae_plugin.pipeline.units import check_flux_units
from lae_plugin.settings import Settings
from lae_plugin.sidecar import make_sidecar_table
from lae_plugin.spectral_model.fit import FIT_DTYPE, fit_pixels
from lae_plugin.spectral_model.pixels import read_pixel_chunks
from redrock_hooks.errors import UsageError
from redrock_hooks.hookspecs import Batch

EXCLUDED_FLAGS = Flag.NOT_TARGET | Flag.NOT_SELECTED | Flag.BAD_FIBER
Z_RANGE_TOLERANCE = 0.01  # the documented ranges are rounded to this


@dataclass(frozen=True)
class LaePipeline:
    """A loaded detector, and the settings and priors with which it is used."""

    detector: Detector
    settings: Settings
    prior_table: PriorTable | None = None

    @classmethod
    def load(cls, settings: Settings, device: str = "cpu") -> Self:
        """Load the model onto `device`, and the priors.

        Raises UsageError if the model cannot be loaded or does not cover the requested redshifts, and InputError for
        invalid priors.
        """
        pipeline = cls(load_detector(settings.model, device), settings, load_priors(settings.priors))
        pipeline._check_coverage()
        return pipeline

    def _check_coverage(self) -> None:
        low, high = self.detector.z_range
        coverage = f"model {self.settings.model} covers z = {low:.2f}-{high:.2f} only"
        z_min, z_max = self.settings.z_range
        if (z_min, z_max) != DEFAULT_Z_RANGE and max(low - z_min, z_max - high) > Z_RANGE_TOLERANCE:
            raise UsageError(f"{coverage}, got z_range {z_min:g} {z_max:g}")
        if self.prior_table:
            rows = self.prior_table.rows
            distance = np.maximum(low - rows["Z"], rows["Z"] - high)
            is_uncovered = (rows["Z"] > MAX_Z_RANGE[0]) & (rows["Z"] < MAX_Z_RANGE[1]) & (distance > rows["SIGMA"])
            if is_uncovered.any():
                raise UsageError(f"{coverage}, but {self.prior_table.name} has Z = {rows['Z'][is_uncovered][0]:.2f}")

    def get_priors(self, targetids: np.ndarray) -> np.ndarray:
        """Return a row of `PRIOR_COLUMNS` for each target, with the search range cut to what the model covers."""
        priors = make_priors(len(targetids), self.settings.rate, self.settings.z_range)
        if self.prior_table:
            self.prior_table.update_priors(priors, targetids)
            widen_search_range(priors)
        for name in "Z_MIN", "Z_MAX":
            priors[name] = priors[name].clip(*self.detector.z_range)
        return priors

    def scan(self, batch: Batch) -> np.ndarray:
        """The detector's predictions, or SKIPPED with the reason. Each depends on its own row only."""
        predictions = make_empty_predictions(len(batch))
        predictions["CLASS"], predictions["FLAGS"] = "SKIPPED", compute_skip_flags(batch, self.settings.select)
        rows = np.flatnonzero(predictions["FLAGS"] == 0)
        if rows.size:
            priors = self.get_priors(batch.fibermap["TARGETID"][rows])
            predictions[rows] = self.detector.classify(batch.spectra.take(rows), priors, self.settings.threshold)
        return predictions

    def finish(self, batch: Batch, predictions: np.ndarray) -> np.ndarray:
        """The sidecar's table, from the predictions on all of a file's spectra."""
        return self.finish_with_fits(batch, predictions)[0]

    def finish_with_fits(self, batch: Batch, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sidecar's table, and the template fits of the rows that replace Redrock's, in their order.

        Raises InputError if the spectra are not in DESI's units.
        """
        check_flux_units(batch.spectra.take(predictions["FLAGS"] & EXCLUDED_FLAGS == 0))
        predictions = predictions.copy()
        flags, stray = predictions["FLAGS"], is_stray_light(self.detector, batch.spectra, predictions)
        predictions["CLASS"][stray & np.isin(predictions["CLASS"], ("LAE", "AGN"))] = "OTHER"
        predictions["P_LAE"][stray] = 0
        predictions["SOURCE_CLASS"][stray], predictions["P_SOURCE_CLASS"][stray] = SourceClass.DEFECT.name, np.nan
        flags[stray] |= Flag.PILE_UP.value
        flags[batch.repeated] |= Flag.DUPLICATE.value
        laes = np.flatnonzero(predictions["CLASS"] == "LAE")
        kept_flags, fits = _arbitrate_and_fit(batch.take(laes), predictions[laes])
        flags[laes] |= kept_flags
        targetids = batch.fibermap["TARGETID"]
        return make_sidecar_table(targetids, predictions, self.settings.delta_v, self.get_priors(targetids)), fits


def _arbitrate_and_fit(batch: Batch, laes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each LAE's KEPT_QUASAR or KEPT_REDROCK flag, and the template fits of those with neither."""
    flags, fits = np.zeros(len(batch), "i4"), np.zeros(len(batch), FIT_DTYPE)
    if batch.redshifts is None:
        return flags, fits[:0]
    for rows, pixels in read_pixel_chunks(batch.spectra):
        flags[rows] = Flag.KEPT_REDROCK.value * is_redrock_supported(pixels, laes[rows], batch.redshifts[rows])
        fits[rows] = fit_pixels(pixels, laes["Z_LYA"][rows])
    flags[find_confirmed_quasars(batch)] = Flag.KEPT_QUASAR
    return flags, fits[flags == 0]

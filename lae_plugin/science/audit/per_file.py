"""Every test of the audit on one coadd."""

import zlib
from dataclasses import dataclass, field, replace

import numpy as np

from lae_plugin.constants import LYA
from lae_plugin.detect.verdicts import Flag
from lae_plugin.pipeline.selection import compute_fiber_flags
from lae_plugin.pipeline.stage import LaePipeline
from lae_plugin.science.audit.injection import inject_and_classify
from lae_plugin.science.audit.null_test import compute_masked_median, negate_residuals, zero_bad_pixels
from lae_plugin.science.exposures import read_expid_ranges, read_fibers
from lae_plugin.science.line_shapes import SHAPE, select_shapes
from redrock_hooks.batch import open_batch
from redrock_hooks.driver.discovery import InputFiles
from redrock_hooks.hookspecs import Batch
from redrock_hooks.io.coadd import Coadd

# A blue continuum of 1e-17 erg/s/cm2/A is about g = 21.7. Brighter hosts have features and noise that no LAE has.
MAX_HOST_CONTINUUM = 1.0
MAX_LINES_PER_HOST = 30
CHUNK_SIZE = 500

# A classified target or sky fiber. WAVE, of its best line in Angstrom, is NaN for none; FIBER is -1 if unknown.
# FIRST_EXPID and LAST_EXPID bound its exposures, and are 0 if unknown.
SPECTRUM = np.dtype(
    [("TARGETID", "i8"), ("FIBER", "i4"), ("FIRST_EXPID", "i4"), ("LAST_EXPID", "i4")]
    + [(name, "f4") for name in ("P_LAE", "WAVE", "WAVE_ERR", "NOISE")]
    + [(name, "?") for name in ("SKY", "LAE", "VETOED")]
)


@dataclass(frozen=True)
class FileAuditResult:
    """The audit's results on one coadd.

    Attributes
    ----------
    spectra : ndarray
        Rows of `SPECTRUM`. LAE and P_LAE are the detector's, before the stray-light veto.
    negated : ndarray
        P_LAE of each target that is not an LAE, with its residuals negated.
    injections : ndarray
        Rows of `injection.INJECTION`.
    hosts : int
        The number of spectra that qualify as hosts.
    priors : ndarray
        The prior of each of `spectra`; a sky fiber has that of a random target.
    shapes : ndarray
        Rows of `line_shapes.SHAPE` for the targets that are LAEs.
    """

    spectra: np.ndarray
    negated: np.ndarray
    injections: np.ndarray
    hosts: int
    priors: np.ndarray
    shapes: np.ndarray = field(default_factory=lambda: np.empty(0, SHAPE))


def audit_file(pipeline: LaePipeline, files: InputFiles, injections: float, seed: int) -> FileAuditResult:
    """Test one coadd, with on average `injections` injected lines.

    The result depends on the file and its name, but not on which process gets it, or when.
    """
    rng = np.random.default_rng([seed, zlib.crc32(ascii(files.coadd.name).encode())])
    redrock_path = files.redrock if pipeline.settings.select == "paper" else None
    with open_batch(files.coadd, redrock_path) as (batch, _):
        is_sky = compute_fiber_flags(batch.fibermap) == Flag.NOT_TARGET
        priors = pipeline.get_priors(batch.fibermap["TARGETID"])
        if not is_sky.all():  # a null test of the targets needs the targets' priors
            priors[is_sky] = rng.choice(priors[~is_sky], is_sky.sum())
        predictions = _classify_all_fibers(pipeline, batch, is_sky, priors)
        usable = predictions["CLASS"] != "SKIPPED"
        batch, predictions, priors, is_sky = batch.take(usable), predictions[usable], priors[usable], is_sky[usable]
        spectra = _make_spectrum_rows(batch, predictions, is_sky)

        # Not the LAEs: their continuum break survives negation, and is evidence for any noise peak near it.
        negated = replace(batch, spectra=negate_residuals(batch.spectra)).take(~is_sky & ~spectra["LAE"])
        null = pipeline.finish(negated, pipeline.scan(negated))

        level, spectra["NOISE"] = _measure_continuum_and_noise(batch.spectra)
        hosts = np.flatnonzero(abs(level) < MAX_HOST_CONTINUUM)
        # Rounded at random: to round up would give a production's many small files too much weight.
        count = min(int(injections + rng.random()), MAX_LINES_PER_HOST * len(hosts))
        injected = inject_and_classify(
            pipeline, batch.spectra.take(hosts), priors[hosts], predictions[hosts], count, rng
        )
    spectra["FIBER"] = read_fibers(files.coadd, batch.fibermap)
    spectra["FIRST_EXPID"], spectra["LAST_EXPID"] = read_expid_ranges(files.coadd, spectra["TARGETID"])
    shapes = select_shapes(predictions[spectra["LAE"] & ~spectra["VETOED"] & ~is_sky])
    return FileAuditResult(spectra, null["P_LAE"], injected, len(hosts), priors, shapes)


def _classify_all_fibers(pipeline: LaePipeline, batch: Batch, is_sky: np.ndarray, priors: np.ndarray) -> np.ndarray:
    """Return the detector's predictions for the targets and the sky fibers, with the FLAGS of the stray-light veto."""
    predictions = pipeline.scan(batch)
    flags = pipeline.finish(batch, predictions)["FLAGS"]
    if is_sky.any():  # a run gives them no prediction, so they must not affect the targets' veto
        sky_spectra = batch.spectra.take(is_sky)
        predictions[is_sky] = pipeline.detector.classify(sky_spectra, priors[is_sky], pipeline.settings.threshold)
        flags[is_sky] = pipeline.finish(batch, predictions)["FLAGS"][is_sky]
    predictions["FLAGS"] = flags
    return predictions


def _make_spectrum_rows(batch: Batch, predictions: np.ndarray, is_sky: np.ndarray) -> np.ndarray:
    """Return rows of `SPECTRUM` without NOISE, FIBER and the EXPIDs."""
    spectra = np.zeros(len(batch), SPECTRUM)
    spectra["TARGETID"], spectra["SKY"] = batch.fibermap["TARGETID"], is_sky
    spectra["P_LAE"] = predictions["P_LAE"]
    spectra["WAVE"], spectra["WAVE_ERR"] = LYA * (1 + predictions["Z_LYA"]), LYA * predictions["Z_LYA_ERR"]
    spectra["LAE"], spectra["VETOED"] = predictions["CLASS"] == "LAE", predictions["FLAGS"] & Flag.PILE_UP != 0
    return spectra


def _measure_continuum_and_noise(spectra: Coadd) -> np.ndarray:
    """Return the median flux and the median error of each blue arm."""
    medians = np.full((2, len(spectra)), np.nan)
    for start in range(0, len(spectra), CHUNK_SIZE):
        if (arm := spectra.arm("B", rows := slice(start, start + CHUNK_SIZE))) is not None:
            arm = zero_bad_pixels(arm)
            medians[:, rows] = [compute_masked_median(image, arm.ivar > 0) for image in (arm.flux, arm.ivar)]
    return np.array([medians[0], medians[1].astype("f4") ** -0.5])

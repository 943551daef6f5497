"""A user's labeled spectra and sky fibers, read from coadds and split for training."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from astropy.table import Table, hstack, vstack

from lae_plugin.common.redshift import compute_velocity_offset
from lae_plugin.constants import C_KMS, DEFAULT_THRESHOLD, MAX_Z_RANGE
from lae_plugin.detect.grid import ARM_SLICES, WAVE, ArraySpectra, align_to_grid
from lae_plugin.detect.loading import load_detector
from lae_plugin.detect.prior import PRIOR_COLUMNS, make_priors, widen_search_range
from lae_plugin.detect.source_classes import SourceClass
from lae_plugin.detect.verdicts import Flag
from lae_plugin.pipeline.priors import PriorTable
from lae_plugin.pipeline.selection import compute_fiber_flags
from lae_plugin.sidecar import read_sidecar
from lae_plugin.training.labeled_spectra import LabeledSpectra
from lae_plugin.training.labels import find_label_rows, read_labels, warn_excluded
from redrock_hooks.driver.discovery import find_coadds
from redrock_hooks.errors import InputError
from redrock_hooks.io.coadd import open_coadd
from redrock_hooks.io.paths import find_related_file
from redrock_hooks.parallel.executor import map_files

log = logging.getLogger(__name__)

MAX_LABELED = 50_000  # spectra of 64 kB; the paper had 6,560
MAX_SKY = 4000
MIN_COVERAGE = 0.1  # of at least one arm
HELD_OUT_FRACTION = 0.15  # for validation, and the same for the test (Section II.3)
LABEL_Z_RANGE = MAX_Z_RANGE[0] - 0.01, MAX_Z_RANGE[1] + 0.01  # the range that the shipped model covers is rounded
RUN_COLUMNS = *PRIOR_COLUMNS, "THRESHOLD", "FROM_RUN"
# How far the measured peak may lie from a label's, and replace it: for a systemic Z, and for a grader's click.
SYSTEMIC_TOLERANCE_KMS, CORRECTED_TOLERANCE_KMS = 1000.0, 250.0
SUPPLEMENTS = "QSO", "ELG"  # values of SAMPLE that are strata of their own


@dataclass(frozen=True)
class TrainingDataset:
    """Spectra to train on.

    Attributes
    ----------
    labeled : LabeledSpectra or None
    truth : astropy.table.Table
        The labels of `labeled`, row for row, with PART ("train", "validation" or "test") and the RUN_COLUMNS: each
        spectrum's priors and threshold, and whether those are from a sidecar beside its coadd.
    sky : LabeledSpectra or None
        Sky fibers in random order.
    failures : sequence of str
        A message for each coadd that could not be read.
    """

    labeled: LabeledSpectra | None
    truth: Table
    sky: LabeledSpectra | None = None
    failures: Sequence[str] = ()

    def get_split(self, *names: str) -> LabeledSpectra | None:
        """The labeled spectra in these parts of the split, or None if there are none."""
        if self.labeled is None:
            return None
        return self.labeled[torch.from_numpy(np.isin(self.truth["PART"], names))] or None

    def get_priors(self, *names: str) -> np.ndarray:
        """The rows of PRIOR_COLUMNS for the spectra of `get_split`."""
        return self.truth[np.isin(self.truth["PART"], names)][list(PRIOR_COLUMNS)].as_array()


def read_dataset(
    inputs: Sequence[Path | str], labels: Path | str | None, sky: bool = False, seed: int = 0
) -> TrainingDataset:
    """Read the spectra that the table `labels` names from `inputs`, which are coadds or productions.

    Labels that cannot be used are logged and excluded. With `sky`, up to 4,000 sky fibers are drawn as well.
    """
    table = None if labels is None else _drop_laes_out_of_range(read_labels(labels), labels)
    coadds = [files.coadd for files in find_coadds(inputs)]
    results = map_files(lambda _, path: _list_fibers(path, table, sky), coadds, label="Reading fibermaps")
    failures = [result.error for result in results if result.error]
    if len(failures) == len(coadds):
        raise InputError(failures[0] if failures else "no coadds were given")
    for failure in failures:
        log.error("%s", failure)
    fibers = vstack([result.value for result in results if not result.error])
    fibers["FILE"] = np.repeat(np.arange(len(coadds)), [len(result.value or ()) for result in results])

    labeled, truth, sky_spectra = None, make_unlabeled_truth(0), None
    if table is not None and labels is not None:
        labeled, truth = _read_labeled(coadds, fibers, table, labels)
    if sky:
        held_out = np.isin(fibers["TARGETID"], truth["TARGETID"][truth["PART"] == "test"])
        sky_spectra = _read_sky(coadds, fibers[fibers["SKY"] & ~held_out], seed)
    return TrainingDataset(labeled, truth, sky_spectra, failures)


def make_unlabeled_truth(count: int) -> Table:
    """The columns of `TrainingDataset.truth` that are not labels, with the default settings."""
    truth = _read_run_settings(None, np.arange(count))
    truth["TARGETID"], truth["PART"] = np.arange(count), np.full(count, "train", "U10")
    truth.meta = {"is_graded": False, "is_from_report": False}
    return truth


def override_priors(
    truth: Table, rate: float | None, priors: PriorTable | None, z_range: Sequence[float] | None
) -> None:
    """Replace the PRIOR_COLUMNS of `truth` in place, as the same options of `rrlae run` set them. None keeps them."""
    rows = truth[list(PRIOR_COLUMNS)].as_array()
    if rate is not None:
        rows["RATE"] = rate
    if z_range is not None:
        rows["Z_MIN"], rows["Z_MAX"] = z_range
    if priors is not None:
        if len(truth) and (priors.find_rows(truth["TARGETID"].data) < 0).all():
            raise priors.make_mismatch_error()
        rows["PRIOR_FUNCTION"], rows["PRIOR_Z"], rows["PRIOR_SIGMA"] = "", np.nan, np.nan
        priors.update_priors(rows, truth["TARGETID"].data)
    widen_search_range(rows)
    truth.update(Table(rows))


def _drop_laes_out_of_range(labels: Table, path: Path | str) -> Table:
    """Training requires the wavelength of each LAE's line."""
    (low, high), z_lya = LABEL_Z_RANGE, np.asarray(labels["Z_LYA"])
    out_of_range = (labels["KIND"] == "LAE") & ~((z_lya >= low) & (z_lya <= high))
    requirement = f"redshift in {MAX_Z_RANGE[0]}-{MAX_Z_RANGE[1]}"
    warn_excluded(path, labels["TARGETID"][out_of_range], f"the class LAE but no {requirement}")
    if out_of_range.all():
        raise InputError(f"{path}: no usable label; an LAE needs a Z_LYA or Z with a {requirement}")
    return labels[~out_of_range]


def _list_fibers(path: Path, labels: Table | None, sky: bool) -> Table:
    """The good fibers of a coadd that have a label or, if `sky`, are sky fibers."""
    with open_coadd(path) as coadd:
        fibermap, survey = coadd.fibermap, str(coadd.header.get("SURVEY", "")).strip().upper()
    fibers = Table({"TARGETID": fibermap["TARGETID"].astype("i8"), "ROW": np.arange(len(fibermap))})
    fibers["SKY"] = sky and "OBJTYPE" in (fibermap.dtype.names or ()) and fibermap["OBJTYPE"] == "SKY"
    fibers["FROM_SV"] = survey.startswith("SV")
    is_labeled = np.zeros(len(fibers), bool)
    if labels is not None:
        is_labeled[find_label_rows(labels, fibermap["TARGETID"])[0]] = True
    fibers = fibers[(is_labeled | fibers["SKY"]) & (compute_fiber_flags(fibermap) & Flag.BAD_FIBER == 0)]
    sidecar_path = find_related_file(path, "lae") if is_labeled.any() else None
    return hstack([fibers, _read_run_settings(sidecar_path, np.asarray(fibers["TARGETID"]))])


def _read_run_settings(sidecar_path: Path | None, targetids: np.ndarray) -> Table:
    """The RUN_COLUMNS with which a run classified each target, or the defaults."""
    settings = Table(make_priors(len(targetids)))
    settings["THRESHOLD"], settings["FROM_RUN"] = (
        np.full(len(settings), DEFAULT_THRESHOLD),
        np.zeros(len(settings), bool),
    )
    if sidecar_path:
        sidecar = read_sidecar(sidecar_path)
        _, indices, rows = np.intersect1d(targetids, sidecar.table["TARGETID"], return_indices=True)
        for name in PRIOR_COLUMNS:
            settings[name][indices] = sidecar.table[name][rows]
        settings["THRESHOLD"][indices], settings["FROM_RUN"][indices] = sidecar.settings.threshold, True
    return settings


def _read_spectra(coadds: list[Path], fibers: Table) -> tuple[ArraySpectra, Table]:
    """The spectra of those `fibers` that have data, and their rows of the table."""
    flux, ivar = np.zeros((2, len(fibers), WAVE.size), "f4")
    for file in np.unique(fibers["FILE"]):
        rows = np.flatnonzero(fibers["FILE"] == file)
        with open_coadd(coadds[file]) as coadd:
            flux[rows], ivar[rows] = align_to_grid(coadd, np.asarray(fibers["ROW"])[rows])
    usable = np.max([(flux[:, arm] != 0).mean(axis=1) for arm in ARM_SLICES.values()], axis=0) > MIN_COVERAGE
    return ArraySpectra(flux[usable], ivar[usable]), fibers[usable]


def _read_labeled(coadds: list[Path], fibers: Table, labels: Table, path: Path | str) -> tuple[LabeledSpectra, Table]:
    fibers = fibers[find_label_rows(labels, fibers["TARGETID"])[0]]
    if len(fibers) > MAX_LABELED:
        raise InputError(f"{path}: labels {len(fibers):,} spectra, and the limit is {MAX_LABELED:,}")
    spectra, fibers = _read_spectra(coadds, fibers)
    if not len(fibers):
        raise InputError(f"{path}: none of its TARGETIDs has a usable spectrum in the coadds")
    warn_excluded(path, np.setdiff1d(labels["TARGETID"], fibers["TARGETID"]), "no usable spectrum in the coadds")
    truth = labels[find_label_rows(labels, fibers["TARGETID"])[1]]
    truth.update(fibers[RUN_COLUMNS])
    # The paper's groups: LAE or not, from Survey Validation or the main survey, and each supplementary sample.
    source = np.select([truth["SAMPLE"] == name for name in SUPPLEMENTS], [2, 3], fibers["FROM_SV"])
    truth["PART"] = split_by_group(np.asarray(truth["TARGETID"]), 2 * source + (truth["KIND"] == "LAE"))

    source_class = np.array([SourceClass.__members__.get(name, SourceClass.NOT_LAE) for name in truth["KIND"]])
    measurements = truth["Z"], _locate_peaks(spectra, truth), truth["FWHM"], truth["FLUX"], truth["SNR"]
    return _make_labeled_spectra(spectra, source_class, *measurements), truth


def _locate_peaks(spectra: ArraySpectra, truth: Table) -> np.ndarray:
    """Z_LYA of each spectrum. For a label with only Z, or a corrected one, use the default model's peak if it is near.

    Z predicts the peak only to 100 km/s, and a network trained on that would lose its precision.
    """
    z_lya = np.array(truth["Z_LYA"])
    rows = np.flatnonzero(np.isfinite(z_lya) & (~truth["PEAK_GIVEN"] | truth["Z_CORRECTED"]))
    if len(rows):
        priors, half_width = make_priors(len(rows), 0.5), 2 * SYSTEMIC_TOLERANCE_KMS / C_KMS * (1 + z_lya[rows])
        priors["Z_MIN"], priors["Z_MAX"] = z_lya[rows] - half_width, z_lya[rows] + half_width
        detected = load_detector().classify(ArraySpectra(spectra.flux[rows], spectra.ivar[rows]), priors)["Z_LYA"]
        tolerance = np.where(truth["Z_CORRECTED"][rows], CORRECTED_TOLERANCE_KMS, SYSTEMIC_TOLERANCE_KMS)
        z_lya[rows] = np.where(abs(compute_velocity_offset(detected, z_lya[rows])) < tolerance, detected, z_lya[rows])
    return z_lya


def _read_sky(coadds: list[Path], fibers: Table, seed: int) -> LabeledSpectra | None:
    spectra, fibers = _read_spectra(coadds, fibers[np.random.default_rng(seed).permutation(len(fibers))[:MAX_SKY]])
    if not len(fibers):
        log.warning("The coadds hold no usable sky fibers (OBJTYPE SKY)")
        return None
    return _make_labeled_spectra(spectra, np.full(len(fibers), SourceClass.SKY), *np.full((5, len(fibers)), np.nan))


def _make_labeled_spectra(spectra: ArraySpectra, source_class: np.ndarray, *measurements: np.ndarray) -> LabeledSpectra:
    arrays = spectra.flux, spectra.ivar, source_class, *(np.array(values, "f4") for values in measurements)
    return LabeledSpectra(*map(torch.from_numpy, arrays))


def split_by_group(targetids: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Give each row "train", "validation" or "test", as 70:15:15 of the targets in each group.

    Repeats of a target stay together. A hash of TARGETID does the shuffling, so the split does not depend on the
    order of the rows, and few targets change parts when labels are added. A group of under four is all "train".
    """
    targets, first, target_of_row = np.unique(targetids, return_index=True, return_inverse=True)
    shuffled = np.argsort([hashlib.sha256(b"%d" % target).hexdigest() for target in targets.tolist()])
    group_of_target, parts = np.asarray(groups)[first], np.full(len(targets), "train", "U10")
    for group in np.unique(group_of_target):
        members = shuffled[group_of_target[shuffled] == group]
        count = round(HELD_OUT_FRACTION * len(members))
        parts[members[:count]], parts[members[count : 2 * count]] = "test", "validation"
    return parts[target_of_row]

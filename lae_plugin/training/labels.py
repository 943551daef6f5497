"""A user's table of labels or of truth, read into one standard form."""

import logging
import re
from itertools import combinations
from pathlib import Path

import numpy as np
from astropy.table import Table

from lae_plugin.common.redshift import compute_velocity_offset
from lae_plugin.common.tables import find_column, get_column, get_floats, get_source_name, get_strings, read_table
from lae_plugin.constants import C_KMS, DELTA_V_KMS, SAME_LINE_KMS
from lae_plugin.detect.source_classes import SourceClass
from lae_plugin.settings import MAX_DELTA_V_KMS
from redrock_hooks.errors import InputError

log = logging.getLogger(__name__)

CLASS_COLUMNS = "CLASS", "KIND", "LABEL", "IS_LAE", "TRUE_CLASS"
TRUE_SPELLINGS, FALSE_SPELLINGS = ("1", "1.0", "TRUE", "T", "YES", "Y"), ("0", "0.0", "FALSE", "F", "NO", "N")
COPIED_REDSHIFT_KMS = 0.6  # the rounding of a Z_LYA that was exported with five decimals
# Classes that keep their name in an evaluation, and in training mean NOT_LAE.
OTHER_CLASSES = "GALAXY", "LRG", "BGS", "WD", "CV", "BLANK", "COSMIC", "NOISE", "INTERLOPER", "OTHER", "NONE"
# Spelling, in capitals and without separators: standard name.
CLASS_NAMES = {
    **{name.replace("_", ""): name for name in (*SourceClass.__members__, *OTHER_CLASSES)},
    **dict.fromkeys(["LYA", *TRUE_SPELLINGS], "LAE"),
    **dict.fromkeys(["NLAE", "NONLAE", *FALSE_SPELLINGS], "NOT_LAE"),
    **dict.fromkeys(["", "NAN", "N/A", "SKIPPED"], ""),
    "QUASAR": "QSO",
}


def read_labels(path: Path | str, delta_v: float = DELTA_V_KMS) -> Table:
    """Read TARGETID, a GRADE or a class, and a redshift from a table.

    Unlabeled rows, and targets whose labels conflict, are logged and excluded.

    Parameters
    ----------
    path : path
        A table in any format that `common.tables.read_table` reads.
    delta_v : float
        The systemic velocity relative to the red peak, in km/s, which gives an LAE's missing Z or Z_LYA.

    Returns
    -------
    astropy.table.Table
        One row for each labeled target, sorted by TARGETID: KIND, Z (systemic), Z_LYA (the red peak), FLUX, SNR,
        FWHM, SAMPLE, PEAK_GIVEN (the table gave Z_LYA) and Z_CORRECTED (a grader did). Missing values are NaN, as
        are the measurements of Lya unless KIND is LAE or AGN, and the uncorrected redshifts of GRADE 0.

    Raises
    ------
    InputError
        If the table is unreadable, has no label, or has an invalid or contradictory class.
    """
    table = read_table(path)
    targetid, source_class = np.asarray(get_column(table, "TARGETID")), _read_classes(table)
    is_graded, is_corrected = bool(find_column(table, "GRADE")), _read_corrections(table)
    # The redshifts and measurements beside a GRADE describe the detector's line, which the grader may have rejected.
    is_rejected = is_graded & ~np.isin(source_class, ["LAE", ""]) & ~is_corrected
    has_lya = np.isin(source_class, ["LAE", "AGN"]) & ~is_rejected
    z = np.where(is_rejected | is_corrected, np.nan, _read_measurement(table, "Z_SYS", "Z", "REDSHIFT"))
    z_lya = _read_measurement(table, "Z_LYA", "ZLYA")
    # Only the detector gives a Z_LYA to an object that was graded 0.
    is_from_report = bool(find_column(table, "Z_CORRECTED") or np.isfinite(z_lya[is_rejected]).any())
    z_lya[~has_lya] = np.nan
    shift = np.where(source_class == "LAE", 1 + delta_v / C_KMS, 1)
    labels = Table({"TARGETID": targetid, "KIND": source_class, "PEAK_GIVEN": np.isfinite(z_lya)})
    labels["Z_CORRECTED"] = is_corrected & labels["PEAK_GIVEN"]
    labels.meta = {"is_graded": is_graded, "is_from_report": is_from_report}
    # A Z far from Z_LYA is Redrock's wrong redshift, carried over from a catalog.
    trusted = np.isnan(z_lya) | (abs(compute_velocity_offset(z, z_lya)) < MAX_DELTA_V_KMS)
    labels["Z"] = np.where(trusted, z, (1 + z_lya) * shift - 1)
    labels["Z_LYA"] = np.where(has_lya & np.isnan(z_lya), (1 + z) / shift - 1, z_lya)
    for name in "FLUX", "SNR", "FWHM":
        labels[name] = np.where(has_lya & ~is_corrected, _read_measurement(table, name), np.nan)
    labels["SAMPLE"] = np.char.upper(get_strings(table, "SAMPLE")) if find_column(table, "SAMPLE") else ""
    warn_excluded(path, targetid[source_class == ""], "no label")
    labels = _merge_duplicates(labels[source_class != ""], path)
    if not len(labels):
        raise InputError(f"{path}: no row has a usable label")
    return labels


def warn_excluded(path: Path | str, targetids: np.ndarray, reason: str) -> None:
    """Log how many targets of the table at `path` cannot be used, and the first few."""
    targetids = np.unique(targetids)
    if len(targetids):
        examples = ", ".join(map(str, targetids[:3])) + (", ..." if len(targetids) > 3 else "")
        log.warning("%s: excluded %d target(s) with %s (%s)", path, len(targetids), reason, examples)


def find_label_rows(labels: Table, targetids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the `targetids` that are in a table from `read_labels`, and their rows in it."""
    labeled_ids = np.asarray(labels["TARGETID"])
    rows = np.searchsorted(labeled_ids, targetids).clip(max=len(labeled_ids) - 1)
    matched = np.flatnonzero(labeled_ids[rows] == targetids)
    return matched, rows[matched]


def is_selected_by_detector(labels: Table, predictions: np.ndarray) -> bool:
    """Whether `labels` come from inspecting a detector's output, given a run's row-matched `predictions`.

    Such labels hold none of the LAEs that gave no peak, and none of the contaminants that were easy to reject.
    """
    is_lae = np.asarray(labels["KIND"] == "LAE")
    offsets = abs(compute_velocity_offset(predictions["Z_LYA"], labels["Z_LYA"]))[is_lae]
    offsets = offsets[np.isfinite(offsets)]
    has_copied_redshifts = len(offsets) > 0 and np.mean(offsets < COPIED_REDSHIFT_KMS) > 0.5
    has_only_detections = np.isin(predictions["CLASS"], ["LAE", "AGN"]).all()
    # A catalog of known LAEs, all of which the run found, is the one independent table that has only detections.
    is_inspected = labels.meta["is_graded"] or not np.isin(labels["KIND"], ["LAE", "AGN"]).all()
    return bool(labels.meta["is_from_report"] or has_copied_redshifts or (has_only_detections and is_inspected))


def _read_classes(table: Table) -> np.ndarray:
    """The name of each row's class; empty if it has no label."""
    # GRADE has precedence, because a graded catalog still has the detector's CLASS.
    first = get_column(table, "GRADE", *CLASS_COLUMNS).name
    if find_column(table, "GRADE"):
        columns = {first: _parse_grades(table)}
        if name := find_column(table, "TRUE_CLASS"):
            columns = {name: _parse_classes(table, name)} | columns
    else:
        names = filter(None, (find_column(table, name) for name in CLASS_COLUMNS))
        columns = {name: _parse_classes(table, name, strict=name == first) for name in names}
    for (name, classes), (other_name, others) in combinations(columns.items(), 2):
        if (conflict := (classes != "") & (others != "") & ((classes == "LAE") != (others == "LAE"))).any():
            raise InputError(
                f"{get_source_name(table)}: columns {name} and {other_name} disagree in {conflict.sum()} row(s), "
                f"first in row {conflict.argmax() + 1}; correct them, or delete the one that is not the label"
            )
    return np.select([classes != "" for classes in columns.values()], list(columns.values()), "")


def _parse_grades(table: Table) -> np.ndarray:
    grade = get_floats(table, "GRADE")
    if (invalid := ~np.isin(grade, [0, 1, 2]) & ~np.isnan(grade)).any():
        row = invalid.argmax()
        raise InputError(f"{get_source_name(table)}: GRADE must be 0, 1 or 2, but row {row + 1} has {grade[row]:g}")
    return np.select([grade >= 1, grade == 0], ["LAE", "NOT_LAE"], "")


def _read_corrections(table: Table) -> np.ndarray:
    """Whether each row's Z_LYA is the grader's."""
    if not find_column(table, "Z_CORRECTED"):
        return np.zeros(len(table), bool)
    cells = np.char.upper(get_strings(table, "Z_CORRECTED"))
    if (invalid := ~np.isin(cells, ["", *TRUE_SPELLINGS, *FALSE_SPELLINGS])).any():
        row = invalid.argmax()
        raise InputError(f"{get_source_name(table)}: Z_CORRECTED must be True or False; row {row + 1} has {cells[row]}")
    return np.isin(cells, TRUE_SPELLINGS)


def _parse_classes(table: Table, column: str, strict: bool = True) -> np.ndarray:
    """The standard class name of each cell. An unknown name is an InputError if `strict`, and otherwise no label."""
    spellings, spelling_of_row = np.unique(get_strings(table, column), return_inverse=True)
    classes = [CLASS_NAMES.get(re.sub(r"[][\s_-]", "", spelling).upper()) for spelling in spellings]
    if strict and None in classes:
        raise InputError(
            f"{get_source_name(table)}: column {column} has the unknown class {str(spellings[classes.index(None)])!r}; "
            f"use one of {', '.join([*SourceClass.__members__, *OTHER_CLASSES])}, or leave the cell empty"
        )
    return np.array([name or "" for name in classes], str)[spelling_of_row]


def _read_measurement(table: Table, *names: str) -> np.ndarray:
    """A positive quantity that the table may lack. Catalogs write 0, -1 or -99 for one that was not measured."""
    values = get_floats(table, *names) if find_column(table, *names) else np.full(len(table), np.nan)
    return np.where((values > 0) & (values < 1e30), values, np.nan)


def _merge_duplicates(labels: Table, path: Path | str) -> Table:
    labels = labels[np.lexsort([labels["KIND"] == "NOT_LAE", np.isnan(labels["Z_LYA"]), labels["TARGETID"]])]
    _, first, target_of_row = np.unique(labels["TARGETID"], return_index=True, return_inverse=True)
    lae, z_lya, first_row = np.asarray(labels["KIND"] == "LAE"), np.asarray(labels["Z_LYA"]), first[target_of_row]
    conflicting = labels["TARGETID"][
        (lae != lae[first_row]) | (abs(compute_velocity_offset(z_lya, z_lya[first_row])) > SAME_LINE_KMS)
    ]
    warn_excluded(path, conflicting, "conflicting labels")
    return labels[first[~np.isin(labels["TARGETID"][first], conflicting)]]

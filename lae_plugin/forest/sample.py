"""The labeled galaxies on which a forest is trained."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lae_plugin.forest.catalog import FEATURES, GalaxyCatalog, Measurements, TableLike
from redrock_hooks.errors import InputError, UsageError

LAE_EW = 20.0  # rest-frame Angstrom from which a galaxy is an LAE (Section 4)
MIN_PER_CLASS = 10  # so that a 20% test set holds two of each class
MAX_GALAXIES = 100_000
MAX_FEATURES = 200
METRICS = ("accuracy", "precision", "recall", "auc")  # on a held-out sample

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GalaxySample:
    """Labeled galaxies. Unknown numbers are NaN, and an unknown survey or field is empty."""

    features: tuple[str, ...]
    columns: dict[str, str]  # the table's column name for each feature
    x: np.ndarray  # (galaxies, features)
    is_lae: np.ndarray
    ew: np.ndarray  # rest-frame Angstrom
    z: np.ndarray
    survey: np.ndarray
    field: np.ndarray

    def __len__(self) -> int:
        return len(self.is_lae)

    def __getitem__(self, rows: np.ndarray) -> GalaxySample:
        arrays: dict[str, Any] = {name: v[rows] for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **arrays)

    def is_within(self, z_range: Sequence[float] | None) -> np.ndarray:
        """The mask of galaxies in the closed interval `z_range`; all true for None."""
        return np.ones(len(self), bool) if z_range is None else (self.z >= z_range[0]) & (self.z <= z_range[1])

    def can_train(self) -> bool:
        return min(self.is_lae.sum(), (~self.is_lae).sum()) >= MIN_PER_CLASS


def read_sample(
    table: TableLike,
    features: Sequence[str] | None,
    columns: Mapping[str, str] | None,
    z_range: Sequence[float] | None,
    for_training: bool = True,
) -> tuple[GalaxySample, dict[str, Any]]:
    """Read the labeled galaxies at every redshift, and count the excluded rows and missing values.

    With `for_training`, raises InputError unless those within `z_range` are enough to train on.
    """
    check_z_range(z_range)
    requested_features = list(dict.fromkeys(name.lower() for name in features or ()))
    catalog = GalaxyCatalog(table, columns, requested_features)
    if not len(catalog.table):
        raise InputError(f"{catalog.source}: the table has no rows")
    measured = _read_features(catalog, requested_features)
    label, ew = _read_labels(catalog, list(measured))
    z = catalog.get_measurements("z").values if z_range or catalog.has_column("z") else np.full(len(label), np.nan)
    survey, field = catalog.get_groups("survey"), catalog.get_groups("field")
    x = np.column_stack([column.values for column in measured.values()])
    column_names = {name: catalog.get_column_name(name) for name in measured}
    has_label, has_features = ~np.isnan(label), ~np.isnan(x).all(axis=1)
    sample = GalaxySample(tuple(measured), column_names, x, label == 1, ew.values, z, survey, field)[
        has_label & has_features
    ]
    used = sample[sample.is_within(z_range)]
    if catalog.has_column("ew_lya"):
        measured["ew_lya"] = ew
    counts = {
        "rows": len(label),
        "no_label": int((~has_label).sum()),
        "no_features": int((has_label & ~has_features).sum()),
        "outside_z_range": len(sample) - len(used),
        "galaxies": len(used),
        "laes": int(used.is_lae.sum()),
        "gaps": {name: column.count_missing() for name, column in measured.items()},
    }
    log.info(
        "%(rows)d rows, of which %(galaxies)d are used and %(laes)d are LAEs. Excluded: %(no_label)d with no label, "
        "%(no_features)d with no features, %(outside_z_range)d outside the redshift range.",
        counts,
    )
    log_missing_counts(measured)
    if for_training:
        _check_size(used, catalog.source)
    return sample, counts


def check_z_range(z_range: Sequence[float] | None) -> None:
    if z_range is not None and not z_range[0] < z_range[1]:
        raise UsageError(f"a redshift range must have MIN < MAX, got {z_range[0]:g} to {z_range[1]:g}")


def log_missing_counts(measured: Mapping[str, Measurements]) -> None:
    for name, column in measured.items():
        if any((counts := column.count_missing()).values()):
            log.info("%s: %d missing, %d limits", name, counts["missing"], counts["limits"])


def _read_features(catalog: GalaxyCatalog, requested_features: Sequence[str]) -> dict[str, Measurements]:
    if len(requested_features) > MAX_FEATURES:
        raise UsageError(f"features must have at most {MAX_FEATURES} names, got {len(requested_features)}")
    measured = {
        name: catalog.get_measurements(name) for name in requested_features or filter(catalog.has_column, FEATURES)
    }
    for name in [name for name, column in measured.items() if np.isnan(column.values).all()]:
        if requested_features:
            raise InputError(f"{catalog.source}: column {catalog.get_column_name(name)} holds no values")
        log.info("%s holds no values, and is not used", name)
        del measured[name]
    if not measured:
        raise InputError(
            f"{catalog.source}: no column with values among {', '.join(FEATURES)}; map one with --column or "
            f"--features (it has {', '.join(catalog.table.colnames[:30])})"
        )
    return measured


def _read_labels(catalog: GalaxyCatalog, features: Sequence[str]) -> tuple[np.ndarray, Measurements]:
    """1 for an LAE, 0 for another galaxy and NaN where unlabeled; and the equivalent widths."""
    uses_is_lae = "is_lae" in catalog.columns or (catalog.has_column("is_lae") and not catalog.has_column("ew_lya"))
    label_columns = [catalog.get_column_name(name) for name in ("ew_lya", "is_lae") if catalog.has_column(name)]
    if not label_columns:
        raise InputError(
            f"{catalog.source}: no column ew_lya or is_lae to take the labels from; map one with --column "
            f"ew_lya=COLUMN or --column is_lae=COLUMN (it has {', '.join(catalog.table.colnames[:30])})"
        )
    for name in features:
        if catalog.get_column_name(name) in label_columns:
            raise UsageError(f"features must not include the label column {name!r} (target leakage)")
    no_limits = np.zeros(len(catalog.table), bool)
    unknown = Measurements(np.full(len(no_limits), np.nan), no_limits, no_limits)
    ew = catalog.get_measurements("ew_lya") if catalog.has_column("ew_lya") else unknown
    if uses_is_lae:
        return catalog.get_booleans("is_lae"), ew
    # A limit labels a galaxy only if it determines on which side of LAE_EW the true value lies.
    lae = (ew.reported >= LAE_EW) & ~ew.is_upper_limit
    other = np.where(ew.is_upper_limit, ew.reported <= LAE_EW, (ew.reported < LAE_EW) & ~ew.is_lower_limit)
    return np.select([lae, other], [1.0, 0.0], np.nan), ew


def _check_size(sample: GalaxySample, source: str) -> None:
    lae_count, other_count = sample.is_lae.sum(), (~sample.is_lae).sum()
    if not sample.can_train():
        cause = "a single class" if len(sample) and not (lae_count and other_count) else "too few rows"
        raise InputError(
            f"{source}: {cause}: {lae_count} LAEs and {other_count} other galaxies are usable, "
            f"and at least {MIN_PER_CLASS} of each are needed"
        )
    if len(sample) > MAX_GALAXIES:
        raise InputError(f"{source}: {len(sample)} labeled galaxies exceed the limit of {MAX_GALAXIES}")

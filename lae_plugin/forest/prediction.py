"""Each galaxy's probability of being an LAE, and the selection of targets."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from astropy.table import Table

from lae_plugin.common import tables
from lae_plugin.common.overwrite import check_output
from lae_plugin.forest.catalog import GalaxyCatalog, TableLike, add_columns
from lae_plugin.forest.model import Model
from lae_plugin.forest.sample import log_missing_counts
from lae_plugin.forest.storage import load_model
from redrock_hooks.errors import UsageError

DESCRIPTIONS = {
    "p_lae": "Probability of a rest-frame Lya EW of 20 A or more; NaN if no feature is known",
    "outside_training": "A feature or the redshift lies outside the range that the forest was trained on",
    "n_missing": "Number of the forest's features that are missing or only limits",
    "selected": "Selected as a target",
}


def predict(
    model: Model | Path | str,
    table: TableLike,
    output: Path | str | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    purity: float | None = None,
    top: int | None = None,
    overwrite: bool = False,
) -> Table:
    """Compute each galaxy's probability of being an LAE, and optionally pick targets.

    Parameters
    ----------
    model : Model or path
        The result of `train`.
    table : Table or path
        One galaxy per row, with the model's features in the units of the training table.
    output : path, optional
        The table file to write.
    columns : mapping, optional
        As for `train`. By default, the mapping that the model was trained with.
    purity : float, optional
        Select as many galaxies as keep the expected LAE fraction at or above this value.
    top : int, optional
        Select this many of the most probable galaxies.
    overwrite : bool
        Replace `output` if it exists.

    Returns
    -------
    Table
        `table` with ``p_lae``, ``outside_training`` and ``n_missing``. `purity` or `top` adds the column ``selected``
        and the meta keys N_SELECT, YIELD (the expected LAE count) and YIELDERR (its binomial standard deviation).

    Raises
    ------
    InputError
        If `model` or `table` is unreadable, or a feature column is missing.
    UsageError
        If an argument is invalid.
    """
    _check_selection(purity, top)
    if output is not None:
        check_output(output, model, table, overwrite=overwrite)
        tables.get_output_format(output)
    if not isinstance(model, Model):
        model = load_model(model)
    catalog = GalaxyCatalog(table, columns, model.features)
    for name, column_name in model.columns.items():
        if tables.find_column(catalog.table, column_name):
            catalog.columns.setdefault(name, column_name)
    added, scores = _score_galaxies(model, catalog)
    if purity is not None or top is not None:
        added["selected"] = select_galaxies(added["p_lae"], scores, purity, top)
    result = add_columns(catalog.table, Table(added, descriptions={name: DESCRIPTIONS[name] for name in added}))
    if "selected" in added:
        result.meta.update(_compute_expected_yield(added["p_lae"][added["selected"]]))
    if output is not None:
        tables.write_table(result, output)
    return result


def select_galaxies(p_lae: np.ndarray, scores: np.ndarray, purity: float | None, top: int | None) -> np.ndarray:
    """The mask of galaxies selected in order of descending score, never one whose `p_lae` is NaN."""
    known = np.flatnonzero(~np.isnan(p_lae))
    order = known[np.argsort(-scores[known], kind="stable")]
    if purity is not None:
        top = int((np.cumsum(p_lae[order]) >= purity * np.arange(1, len(order) + 1)).sum())
    selected = np.zeros(len(p_lae), bool)
    selected[order[:top]] = True
    return selected


def _check_selection(purity: float | None, top: int | None) -> None:
    if purity is not None and top is not None:
        raise UsageError("purity and top are mutually exclusive")
    if purity is not None and not 0 < purity <= 1:
        raise UsageError(f"purity must be > 0 and <= 1, got {purity:g}")
    if top is not None and top < 1:
        raise UsageError(f"top must be >= 1, got {top}")


def _score_galaxies(model: Model, catalog: GalaxyCatalog) -> tuple[dict[str, np.ndarray], np.ndarray]:
    measured = {name: catalog.get_measurements(name) for name in model.features}
    log_missing_counts(measured)
    values = {name: column.values for name, column in measured.items()}
    x = np.column_stack(list(values.values()))
    if "z" in model.ranges and catalog.has_column("z"):
        values["z"] = catalog.get_measurements("z").values
    outside = np.zeros(len(x), bool)
    for name in values.keys() & model.ranges.keys():
        low, high = model.ranges[name]
        outside |= (values[name] < low) | (values[name] > high)
    scores = model.compute_scores(x)
    n_missing = np.isnan(x).sum(axis=1).astype(np.int16)
    p_lae = np.where(n_missing < len(model.features), model.calibrate(scores), np.nan)
    return {"p_lae": p_lae, "outside_training": outside, "n_missing": n_missing}, scores


def _compute_expected_yield(p_lae: np.ndarray) -> dict[str, Any]:
    return {"N_SELECT": len(p_lae), "YIELD": float(p_lae.sum()), "YIELDERR": float(np.sqrt(p_lae @ (1 - p_lae)))}

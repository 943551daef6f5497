"""Fitting the paper's forest, and searching its grid of hyperparameters (Section 5.2)."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, train_test_split

from lae_plugin.common.overwrite import check_output
from lae_plugin.forest.bagging import Forest, Hyperparameters, fit_forest
from lae_plugin.forest.catalog import TableLike
from lae_plugin.forest.model import Model, compute_logits
from lae_plugin.forest.sample import GalaxySample, read_sample
from lae_plugin.forest.storage import save_model
from lae_plugin.forest.trees import count_workers

PAPER_HYPERPARAMETERS = Hyperparameters(n_estimators=500, max_depth=20, max_features=3)
GRID_TREES = range(50, 601, 50)
GRID_DEPTHS = range(5, 31, 5)
GRID_FEATURES = range(2, 9)
FOLD_COUNT = 5
TEST_FRACTION = 0.2
DECISION_THRESHOLD = 0.5  # a galaxy whose score exceeds this is classified as an LAE

log = logging.getLogger(__name__)


def train(
    table: TableLike,
    output: Path | str | None = None,
    *,
    features: Sequence[str] | None = None,
    columns: Mapping[str, str] | None = None,
    z_range: Sequence[float] | None = None,
    search: bool = False,
    seed: int = 0,
    overwrite: bool = False,
) -> Model:
    """Train a calibrated forest on all labeled galaxies of a table.

    Parameters
    ----------
    table : Table or path
        One galaxy per row, labeled by ``ew_lya`` (rest-frame Angstrom) or ``is_lae``.
    output : path, optional
        The model file to write.
    features : sequence of str, optional
        The feature columns. By default, those of the paper's eight that `table` has.
    columns : mapping, optional
        Canonical names to column names of `table`, such as ``{"log_mass": "MSTAR"}``.
    z_range : (float, float), optional
        Use only galaxies in this closed redshift interval.
    search : bool
        Choose the hyperparameters by cross-validation on the paper's grid.
    seed : int
        Random seed of the trees and the folds.
    overwrite : bool
        Replace `output` if it exists.

    Returns
    -------
    Model

    Raises
    ------
    InputError
        If `table` is unreadable, lacks a column, or has fewer than 10 galaxies of either class.
    UsageError
        If an argument is invalid.
    """
    if output is not None:
        check_output(output, table, overwrite=overwrite)
    sample, counts = read_sample(table, features, columns, z_range)
    sample = sample[sample.is_within(z_range)]
    hyperparameters, search_result = search_grid(sample, seed) if search else (PAPER_HYPERPARAMETERS, None)
    model = build_model(fit_forest(sample, hyperparameters, seed, count_workers()), sample)
    model = replace(model, training=model.training | {"counts": counts, "search": search_result})
    if output is not None:
        save_model(model, output)
    return model


def split_sample(sample: GalaxySample, seed: int) -> list[GalaxySample]:
    """A stratified training set and test set."""
    parts = train_test_split(np.arange(len(sample)), test_size=TEST_FRACTION, stratify=sample.is_lae, random_state=seed)
    return [sample[rows] for rows in parts]


def build_model(forest: Forest, sample: GalaxySample) -> Model:
    """Calibrate `forest` by Platt scaling on its out-of-bag scores."""
    scores = forest.oob_scores
    regression = LogisticRegression().fit(compute_logits(scores)[:, None], sample.is_lae)
    slope, intercept = float(regression.coef_[0, 0]), float(regression.intercept_[0])
    if slope < 0:  # the scores are uninformative: predict the LAE fraction
        slope, intercept = 0.0, float(np.log(sample.is_lae.sum() / (~sample.is_lae).sum()))
    values = {"z": sample.z} | dict(zip(sample.features, sample.x.T, strict=True))
    ranges = {name: (float(np.nanmin(v)), float(np.nanmax(v))) for name, v in values.items() if np.isfinite(v).any()}
    oob_accuracy = float(_compute_accuracy(scores, sample))
    provenance = asdict(forest.hyperparameters) | {"random_state": forest.seed, "oob_accuracy": oob_accuracy}
    return Model(forest.trees, sample.features, sample.columns, ranges, (slope, intercept), provenance)


def search_grid(sample: GalaxySample, seed: int) -> tuple[Hyperparameters, dict[str, float]]:
    """The most accurate hyperparameters in cross-validation on 80% of `sample`, and their accuracy on the rest."""
    train_set, test_set = split_sample(sample, seed)
    folds = list(StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=seed).split(train_set.x, train_set.is_lae))
    feature_counts = sorted({min(count, len(sample.features)) for count in GRID_FEATURES})
    candidates = [Hyperparameters(max(GRID_TREES), *values) for values in product(GRID_DEPTHS, feature_counts)]
    log.info("Searching %d models with %d-fold cross-validation", len(candidates) * len(GRID_TREES), FOLD_COUNT)
    curves = Parallel(count_workers())(
        delayed(_compute_accuracy_curve)(train_set[train_rows], train_set[validation_rows], candidate, seed)
        for candidate, (train_rows, validation_rows) in product(candidates, folds)
    )
    accuracy = np.reshape(curves, (len(candidates), FOLD_COUNT, -1))[:, :, np.array(GRID_TREES) - 1]
    best_index, size_index = np.unravel_index(accuracy.mean(axis=1).argmax(), (len(candidates), len(GRID_TREES)))
    best = replace(candidates[best_index], n_estimators=GRID_TREES[size_index])
    return best, {
        "cv_accuracy": float(accuracy[best_index, :, size_index].mean()),
        "cv_accuracy_std": float(accuracy[best_index, :, size_index].std()),
        "test_accuracy": float(_compute_accuracy_curve(train_set, test_set, best, seed)[-1]),
    }


def _compute_accuracy_curve(
    train_set: GalaxySample, test_set: GalaxySample, hyperparameters: Hyperparameters, seed: int
) -> np.ndarray:
    """The accuracy with 1, 2, ... trees. For a given seed, a smaller forest is the first trees of a larger one."""
    sums = fit_forest(train_set, hyperparameters, seed).trees.compute_tree_scores(test_set.x).cumsum(axis=0)
    return _compute_accuracy(sums / np.arange(1, len(sums) + 1)[:, None], test_set)


def _compute_accuracy(scores: np.ndarray, sample: GalaxySample) -> np.ndarray:
    return ((scores > DECISION_THRESHOLD) == sample.is_lae).mean(axis=-1)

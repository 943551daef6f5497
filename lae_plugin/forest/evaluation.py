"""The forest's performance on held-out galaxies (Sections 5.3 to 5.5)."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from joblib import Parallel, delayed
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lae_plugin.common.overwrite import check_figure_output
from lae_plugin.forest import training
from lae_plugin.forest.bagging import fit_forest
from lae_plugin.forest.catalog import TableLike
from lae_plugin.forest.sample import METRICS, GalaxySample, check_z_range, read_sample
from lae_plugin.forest.training import DECISION_THRESHOLD, build_model, split_sample
from lae_plugin.forest.trees import count_workers
from redrock_hooks.errors import UsageError

DEFAULT_SPLITS = 100
MAX_SPLITS = 1000
TRANSFER_RANGE = (4.5, 6.0)  # Section 5.5
MIN_TEST_SIZE = 10  # a survey or redshift range with fewer galaxies is not scored
MAX_SURVEYS = 30  # the largest are scored
THRESHOLDS = np.arange(0, 100, 5) / 100

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SplitResult:
    """One forest's predictions for its held-out galaxies."""

    test_set: GalaxySample
    scores: np.ndarray
    p_lae: np.ndarray
    importances: np.ndarray
    p_lae_from_mass: np.ndarray | None


def evaluate(
    table: TableLike,
    plots: Path | str | None = None,
    *,
    features: Sequence[str] | None = None,
    columns: Mapping[str, str] | None = None,
    z_range: Sequence[float] | None = None,
    transfer: Sequence[float] = TRANSFER_RANGE,
    splits: int = DEFAULT_SPLITS,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Score the paper's forest over stratified 80/20 splits.

    Parameters
    ----------
    table, features, columns, z_range
        As for `train`.
    plots : path, optional
        The directory for the figure.
    transfer : (float, float)
        A redshift interval to be scored after training outside it.
    splits : int
        The number of splits. Split i and its forest have scikit-learn's ``random_state=i``.
    overwrite : bool
        Also replace files in `plots` that this package did not write.

    Returns
    -------
    dict
        The metrics listed in docs/forest.md. An undefined metric is NaN, and a comparison that `table` has too few
        galaxies for is None.

    Raises
    ------
    InputError, UsageError
        As for `train`.
    """
    if not 1 <= splits <= MAX_SPLITS:
        raise UsageError(f"splits must be from 1 to {MAX_SPLITS}, got {splits}")
    check_z_range(transfer)
    full_sample, counts = read_sample(table, features, columns, z_range)
    sample = full_sample[full_sample.is_within(z_range)]
    if plots is not None:
        check_figure_output(Path(plots, "evaluation.png"), overwrite)
        Path(plots).mkdir(parents=True, exist_ok=True)
    log.info("Training on each of %d splits", splits)
    split_results = Parallel(min(count_workers(), splits))(
        delayed(_evaluate_split)(sample, seed) for seed in range(splits)
    )
    importances = np.array([split.importances for split in split_results])
    mass_metrics = [
        compute_metrics(split.test_set.is_lae, split.p_lae_from_mass)
        for split in split_results
        if split.p_lae_from_mass is not None
    ]
    result = {
        **_aggregate_metrics([compute_metrics(split.test_set.is_lae, split.scores) for split in split_results]),
        "majority_rate": _compute_majority_rate(sample),
        "mass_only": _aggregate_metrics(mass_metrics) if mass_metrics else None,
        "splits": splits,
        "counts": counts,
        "importances": dict(zip(sample.features, importances.mean(axis=0).tolist(), strict=True)),
        "importances_std": dict(zip(sample.features, importances.std(axis=0).tolist(), strict=True)),
        **_compute_pooled_metrics(split_results),
        "leave_one_survey_out": _leave_one_survey_out(sample),
        "transfer": _evaluate_transfer(
            sample[~sample.is_within(transfer)], full_sample[full_sample.is_within(transfer)], transfer
        ),
    }
    if plots is not None:
        from lae_plugin.forest.plots.evaluation import draw_evaluation

        draw_evaluation(result, Path(plots))
    return result


def compute_metrics(is_lae: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """Accuracy, precision and recall by majority vote, and the area under the ROC curve."""
    predicted = scores > DECISION_THRESHOLD
    return {
        "accuracy": _compute_mean(predicted == is_lae),
        "precision": _compute_mean(is_lae[predicted]),
        "recall": _compute_mean(predicted[is_lae]),
        "auc": float(roc_auc_score(is_lae, scores)) if 0 < is_lae.sum() < len(is_lae) else np.nan,
    }


def _evaluate_split(sample: GalaxySample, seed: int) -> SplitResult:
    train_set, test_set = split_sample(sample, seed)
    forest = fit_forest(train_set, training.PAPER_HYPERPARAMETERS, seed)
    model = build_model(forest, train_set)
    scores = model.compute_scores(test_set.x)
    p_lae_from_mass = _predict_from_mass(train_set, test_set)
    return SplitResult(test_set, scores, model.calibrate(scores), forest.importances, p_lae_from_mass)


def _predict_from_mass(train_set: GalaxySample, test_set: GalaxySample) -> np.ndarray | None:
    """A logistic regression on log mass: a smooth mass cut, and a stronger baseline than a forest on mass alone."""
    if "log_mass" not in train_set.features:
        return None
    mass = [train_set.features.index("log_mass")]
    regression = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler(), LogisticRegression())
    return regression.fit(train_set.x[:, mass], train_set.is_lae).predict_proba(test_set.x[:, mass])[:, 1]


def _compute_pooled_metrics(split_results: Sequence[SplitResult]) -> dict[str, Any]:
    """The metrics of the held-out galaxies of all splits together."""
    x = np.concatenate([split.test_set.x for split in split_results])
    is_lae = np.concatenate([split.test_set.is_lae for split in split_results])
    predicted = np.concatenate([split.scores for split in split_results]) > DECISION_THRESHOLD
    p_lae = np.concatenate([split.p_lae for split in split_results])
    outcomes = {
        "tn": ~is_lae & ~predicted,
        "fp": ~is_lae & predicted,
        "fn": is_lae & ~predicted,
        "tp": is_lae & predicted,
    }
    groups = {"laes": is_lae, "missed_laes": outcomes["fn"], "others": ~is_lae, "false_laes": outcomes["fp"]}
    bin_indices = np.minimum((p_lae * 10).astype(int), 9)
    return {
        "confusion_matrix": {name: int(rows.sum()) / len(split_results) for name, rows in outcomes.items()},
        "medians": {
            group: {
                name: _compute_median(values)
                for name, values in zip(split_results[0].test_set.features, x[rows].T, strict=True)
            }
            for group, rows in groups.items()
        },
        "purity_completeness": [
            {
                "p_lae": cut,
                "purity": _compute_mean(is_lae[p_lae >= cut]),
                "completeness": _compute_mean(p_lae[is_lae] >= cut),
            }
            for cut in THRESHOLDS.tolist()
        ],
        "calibration": [
            {
                "p_lae": _compute_mean(p_lae[rows]),
                "lae_share": _compute_mean(is_lae[rows]),
                "weight": _compute_mean(rows),
            }
            for rows in (bin_indices == index for index in np.unique(bin_indices))
        ],
    }


def _leave_one_survey_out(sample: GalaxySample) -> dict[str, Any]:
    names, sizes = np.unique(sample.survey[sample.survey != ""], return_counts=True)
    largest = [str(names[index]) for index in np.argsort(-sizes)[:MAX_SURVEYS] if sizes[index] >= MIN_TEST_SIZE]
    return {name: _evaluate_holdout(sample[sample.survey != name], sample[sample.survey == name]) for name in largest}


def _evaluate_transfer(
    train_set: GalaxySample, test_set: GalaxySample, z_range: Sequence[float]
) -> dict[str, Any] | None:
    metrics = _evaluate_holdout(train_set[~np.isnan(train_set.z)], test_set)
    return metrics and {"z_range": list(z_range), **metrics}


def _evaluate_holdout(train_set: GalaxySample, test_set: GalaxySample) -> dict[str, Any] | None:
    if not train_set.can_train() or len(test_set) < MIN_TEST_SIZE:
        return None
    scores = fit_forest(train_set, training.PAPER_HYPERPARAMETERS, 0, count_workers()).trees.compute_scores(test_set.x)
    sizes = {
        "trained_on": len(train_set),
        "tested_on": len(test_set),
        "majority_rate": _compute_majority_rate(test_set),
    }
    return compute_metrics(test_set.is_lae, scores) | sizes


def _aggregate_metrics(splits: Sequence[dict[str, float]]) -> dict[str, float]:
    summary = {}
    for metric in METRICS:
        defined = np.array([split[metric] for split in splits if not np.isnan(split[metric])])
        summary[metric] = _compute_mean(defined)
        summary[f"{metric}_std"] = float(defined.std()) if len(defined) else np.nan
    return summary


def _compute_majority_rate(sample: GalaxySample) -> float:
    return max(_compute_mean(sample.is_lae), _compute_mean(~sample.is_lae))


def _compute_mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else np.nan


def _compute_median(values: np.ndarray) -> float:
    return float(np.nanmedian(values)) if np.isfinite(values).any() else np.nan

"""The forest of ``RandomForestClassifier(class_weight="balanced_subsample")``, node for node, in half the time.

On a few hundred galaxies that class takes longer to clone, weight and validate each tree than to fit it.
"""

from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import sklearn
from joblib import Parallel, delayed
from sklearn.tree import DecisionTreeClassifier

from lae_plugin.forest.sample import GalaxySample
from lae_plugin.forest.trees import Trees


@dataclass(frozen=True)
class Hyperparameters:
    """Keyword arguments of `RandomForestClassifier`."""

    n_estimators: int
    max_depth: int
    max_features: int


@dataclass(frozen=True)
class Forest:
    """Fitted trees, before calibration."""

    trees: Trees
    oob_scores: np.ndarray  # each training galaxy's mean score in the trees whose bootstrap sample omits it
    importances: np.ndarray  # each feature's fraction of the decrease in impurity; all 0 if no tree has a split
    hyperparameters: Hyperparameters
    seed: int


def fit_forest(sample: GalaxySample, hyperparameters: Hyperparameters, seed: int, thread_count: int = 1) -> Forest:
    """Fit trees to bootstrap samples in which both classes have equal weight. `seed` is the `random_state`."""
    hyperparameters = replace(hyperparameters, max_features=min(hyperparameters.max_features, len(sample.features)))
    tree_seeds = np.random.RandomState(seed).randint(np.iinfo(np.int32).max, size=hyperparameters.n_estimators)
    batches = Parallel(thread_count, require="sharedmem")(
        delayed(_fit_trees)(sample, hyperparameters, seeds) for seeds in np.array_split(tree_seeds, thread_count)
    )
    estimators, oob_masks = zip(*chain.from_iterable(batches), strict=True)
    x, score_sums = np.asarray(sample.x, np.float32), np.zeros(len(sample))
    for estimator, is_oob in zip(estimators, oob_masks, strict=True):
        score_sums[is_oob] += estimator.predict_proba(x[is_oob], check_input=False)[:, 1]
    oob_scores = score_sums / np.sum(oob_masks, axis=0).clip(min=1)
    importances = np.sum([estimator.feature_importances_ for estimator in estimators], axis=0)
    importances /= importances.sum() or 1
    return Forest(Trees.from_estimators(estimators), oob_scores, importances, hyperparameters, seed)


def _fit_trees(
    sample: GalaxySample, hyperparameters: Hyperparameters, seeds: np.ndarray
) -> list[tuple[DecisionTreeClassifier, np.ndarray]]:
    """A tree for each of `seeds`, and the mask of its out-of-bag galaxies."""
    x, labels = np.ascontiguousarray(sample.x, np.float32), sample.is_lae.astype(int)
    has_missing = bool(np.isnan(x).any())  # only with `check_input` does a tree handle NaN
    random_state, results = np.random.RandomState(), []  # reseeding is much faster than constructing
    with sklearn.config_context(skip_parameter_validation=True):
        for seed in seeds:
            random_state.seed(seed)
            counts = np.bincount(random_state.randint(len(x), size=len(x)), minlength=len(x))
            class_weights = len(x) / (2 * np.bincount(labels, counts).clip(min=1))
            random_state.seed(seed)
            estimator = DecisionTreeClassifier(
                max_depth=hyperparameters.max_depth,
                max_features=hyperparameters.max_features,
                random_state=random_state,
            )
            estimator.fit(x, labels, counts * class_weights[labels], check_input=has_missing)
            results.append((estimator, counts == 0))
    return results

from dataclasses import replace

import numpy as np
import pytest
from astropy.table import Table
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import accuracy_score, precision_score, recall_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, StratifiedKFold, train_test_split

from lae_plugin.forest import correlate, evaluate, predict, synthetic_galaxies, train, training
from lae_plugin.forest.bagging import Hyperparameters, fit_forest
from lae_plugin.forest.prediction import select_galaxies
from lae_plugin.forest.sample import read_sample
from lae_plugin.forest.trees import CHUNK_SIZE, NODE_DTYPE, Trees
from redrock_hooks.errors import UsageError


def fit_reference_forest(sample, hyperparameters, seed, oob_score=False):
    options = vars(hyperparameters) | {"random_state": seed, "oob_score": oob_score}
    return RandomForestClassifier(class_weight="balanced_subsample", **options).fit(sample.x, sample.is_lae)


def test_real_galaxies_score_as_in_plain_scikit_learn_and_beat_the_majority(shared, small_forest):
    path = shared / "real/galaxies/goodss_galaxies.csv"
    table = Table.read(path).filled(np.nan)
    x = np.column_stack([table[name] for name in ("log_mass", "log_sfr", "re_kpc", "sersic_n", "axis_ratio")])
    y = np.array(table["ew_lya"] >= 20)
    reference = []
    for seed in range(2):
        x_fit, x_test, y_fit, y_test = train_test_split(x, y, test_size=0.2, stratify=y, random_state=seed)
        forest = RandomForestClassifier(
            40, max_depth=20, max_features=3, class_weight="balanced_subsample", random_state=seed
        ).fit(x_fit, y_fit)
        scores = [score(y_test, forest.predict(x_test)) for score in (accuracy_score, precision_score, recall_score)]
        reference.append([*scores, roc_auc_score(y_test, forest.predict_proba(x_test)[:, 1])])
    del table["survey"], table["z"]  # skips the holdout forests
    result = evaluate(table, splits=2)
    for metric, values in zip(["accuracy", "precision", "recall", "auc"], np.transpose(reference), strict=True):
        assert (result[metric], result[f"{metric}_std"]) == pytest.approx((values.mean(), values.std()))
    assert result["majority_rate"] == pytest.approx(281 / 466)
    assert result["accuracy"] > result["majority_rate"] + 0.08


@pytest.mark.parametrize(("seed", "lae_count"), [(0, 60), (1, 1)])
def test_stored_nodes_give_the_scores_of_scikit_learn_also_with_missing_values_and_a_rare_class(
    galaxies, seed, lae_count
):
    sample, _ = read_sample(galaxies, None, None, None)
    sample = sample[~sample.is_lae | (sample.is_lae.cumsum() <= lae_count)]
    classifier = fit_reference_forest(sample, Hyperparameters(20, 6, 3), seed)
    trees, rng = fit_forest(sample, Hyperparameters(20, 6, 3), seed).trees, np.random.default_rng(seed)
    assert (trees.sizes == 1).any() == (lae_count == 1)
    x = rng.permuted(np.resize(sample.x, (2 * CHUNK_SIZE + 1, 8)), axis=0)
    x[rng.random(x.shape) < 0.1] = np.nan
    np.testing.assert_allclose(trees.compute_scores(x), classifier.predict_proba(x)[:, 1], rtol=1e-12)


@pytest.mark.parametrize(("features", "thread_count"), [(None, 1), (["log_mass", "ebv", "age"], 3)])
def test_the_forest_equals_that_of_scikit_learn_with_and_without_missing_values(galaxies, features, thread_count):
    sample, _ = read_sample(galaxies, features, None, None)
    assert np.isnan(sample.x).any() == (features is None)
    classifier = fit_reference_forest(sample, Hyperparameters(30, 20, 2), seed=5, oob_score=True)
    forest = fit_forest(sample, Hyperparameters(30, 20, 2), 5, thread_count)
    assert forest.trees.nodes.tobytes() == Trees.from_estimators(classifier.estimators_).nodes.tobytes()
    np.testing.assert_allclose(forest.oob_scores, classifier.oob_decision_function_[:, 1], rtol=1e-12)
    np.testing.assert_allclose(forest.importances, classifier.feature_importances_, rtol=1e-12)


def test_a_nan_threshold_sends_every_known_value_to_the_right():
    nodes = np.array([(1, 2, 0, np.nan, 1, 0.5), (-1, -1, -2, -2, 0, 0), (-1, -1, -2, -2, 0, 1)], NODE_DTYPE)
    assert list(Trees(np.array([3]), nodes).compute_scores(np.array([[-5], [5], [np.nan]]))) == [1, 1, 0]


def test_held_out_surveys_and_redshifts_are_not_trained_on(small_forest):
    table = synthetic_galaxies(500)
    contrary = table["survey"] == "synthetic-C"
    table["is_lae"] = (table["log_mass"] < 9) ^ (contrary & (np.arange(500) % 2 == 0))
    table["survey"][contrary & (np.arange(500) % 2 == 0)] = "contrary"
    del table["ew_lya"]
    result = evaluate(table, z_range=(2.5, 4), splits=2)
    assert result["leave_one_survey_out"]["contrary"]["accuracy"] < 0.1
    assert result["leave_one_survey_out"]["synthetic-A"]["accuracy"] > 0.8
    assert result["transfer"]["trained_on"] == result["counts"]["galaxies"] == (table["z"] <= 4).sum()
    assert result["transfer"]["tested_on"] == (table["z"] >= 4.5).sum()
    assert max(result["importances"], key=result["importances"].get) == "log_mass"


def test_the_misclassified_lie_between_the_classes(small_forest):
    result = evaluate(synthetic_galaxies(600)["log_mass", "ebv", "ew_lya"], splits=3)
    mass = {group: medians["log_mass"] for group, medians in result["medians"].items()}
    assert mass["laes"] < mass["missed_laes"] and mass["false_laes"] < mass["others"]
    matrix = result["confusion_matrix"]
    assert (matrix["tp"] + matrix["tn"]) / 120 == pytest.approx(result["accuracy"])
    loose, strict = result["purity_completeness"][0], result["purity_completeness"][10]
    assert loose["completeness"] == 1 > strict["completeness"] and strict["purity"] > loose["purity"]
    assert result["mass_only"]["auc"] > 0.7 and result["transfer"] is None


def test_the_search_agrees_with_refitting_every_forest(galaxies, monkeypatch):
    grid = {"n_estimators": [3, 9], "max_depth": [1, 5], "max_features": [2, 8]}
    for name, values in zip(["GRID_TREES", "GRID_DEPTHS", "GRID_FEATURES"], grid.values(), strict=True):
        monkeypatch.setattr(training, name, values)
    sample, _ = read_sample(galaxies, None, None, None)
    best, result = training.search_grid(sample, seed=0)
    train_set = training.split_sample(sample, 0)[0]
    forest = RandomForestClassifier(class_weight="balanced_subsample", random_state=0)
    reference = GridSearchCV(forest, grid, cv=StratifiedKFold(5, shuffle=True, random_state=0))
    reference.fit(train_set.x, train_set.is_lae)
    best_index = reference.cv_results_["params"].index(vars(best))  # the best score may be tied
    assert reference.cv_results_["mean_test_score"][best_index] == pytest.approx(reference.best_score_)
    assert result["cv_accuracy"] == pytest.approx(reference.best_score_)


def test_probabilities_and_the_expected_yield_hold_on_new_galaxies(forest_model):
    table = predict(forest_model, synthetic_galaxies(30_000, seed=1), purity=0.7)
    is_lae = table["ew_lya"] >= 20
    for low in 0, 0.2, 0.4, 0.6:
        rows = (table["p_lae"] >= low) & (table["p_lae"] < low + 0.2)
        assert is_lae[rows].mean() == pytest.approx(table["p_lae"][rows].mean(), abs=0.06)
    assert is_lae[table["selected"]].sum() == pytest.approx(table.meta["YIELD"], rel=0.07)


def test_uninformative_features_select_no_pure_sample(galaxies, small_forest):
    model = train(galaxies, features=["age", "sersic_n"])
    assert not predict(model, synthetic_galaxies(500, seed=1), purity=0.7)["selected"].any()


def test_galaxies_outside_the_training_range_or_without_features_are_marked(forest_model):
    table = synthetic_galaxies(1500)[:5]
    table["log_mass"][1], table["z"][2], table["ebv"][3] = 13, 7, -99
    for name in forest_model.features:
        table[name][4] = np.nan
    result = predict(forest_model, table, top=5)
    assert list(result["outside_training"]) == [False, True, True, False, False]
    assert list(result["n_missing"][3:]) == [1, 8]
    assert list(result["selected"]) == list(np.isfinite(result["p_lae"])) == [True] * 4 + [False]


def test_the_training_table_s_names_are_remembered_and_its_columns_kept(forest_model, galaxies):
    expected = predict(forest_model, galaxies)["p_lae"]
    galaxies.rename_column("log_mass", "MSTAR")
    galaxies["P_LAE"] = "mine"
    result = predict(replace(forest_model, columns=forest_model.columns | {"log_mass": "MSTAR"}), galaxies)
    assert list(result["p_lae"]) == list(expected)
    assert set(result["input_P_LAE"]) == set(galaxies["P_LAE"]) == {"mine"}


@given(st.lists(st.floats(0, 1), max_size=30), st.floats(0.01, 1))
def test_a_purity_selects_the_most_galaxies_that_keep_it(p_lae, purity):
    p_lae = np.array(p_lae)
    selected = select_galaxies(p_lae, p_lae, purity, None)
    assert p_lae[selected].sum() >= purity * selected.sum() - 1e-9
    if not selected.all():
        assert (p_lae[selected] >= p_lae[~selected].max()).all()
        assert p_lae[selected].sum() + p_lae[~selected].max() < purity * (selected.sum() + 1) + 1e-9


@pytest.mark.parametrize("request_", [{"purity": 80}, {"top": 0}, {"purity": 0.8, "top": 5}])
def test_an_impossible_selection_is_rejected(forest_model, galaxies, request_):
    with pytest.raises(UsageError):
        predict(forest_model, galaxies, **request_)


def test_correlations_use_only_measured_pairs(galaxies):
    galaxies["ew_lya_uplim"] = np.arange(200) < 20
    galaxies["age"] = 1.0
    rows = {row["feature"]: row for row in correlate(galaxies)}
    measured = galaxies[20:][galaxies["re_kpc"][20:] != -99]
    assert rows["re_kpc"]["n"] == len(measured) < 180
    assert rows["re_kpc"]["rho"] == pytest.approx(spearmanr(measured["re_kpc"], measured["ew_lya"])[0])
    assert rows["log_mass"]["correlated"] and not rows["age"]["correlated"]

import json

import numpy as np
import pytest
from astropy.table import Table
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from scipy.stats import binomtest, mannwhitneyu

from lae_plugin.constants import C_KMS
from lae_plugin.training.metrics import compute_proportion, format_metrics, score


def make_tables(true_class, p, dv=0.0, snr=6.0, threshold=0.5):
    truth = Table({"KIND": true_class})
    truth["Z_LYA"], truth["SNR"] = 3.0, snr
    predictions = Table({"P_LAE": p, "CLASS": np.where(np.array(p) > threshold, "LAE", "NONE")})
    predictions["Z_LYA"], predictions["Z_LYA_ERR"] = 3 + 4 * np.array(dv) / C_KMS, 4 * 20 / C_KMS
    return truth, predictions


def test_the_papers_confusion_matrix_gives_its_metrics():
    metrics = score(*make_tables(np.repeat(["LAE", "OII"], 492), np.repeat([1.0, 0, 1, 0], [472, 20, 24, 468])))
    assert list(metrics["confusion"].values()) == [472, 20, 24, 468]
    assert [round(metrics[key]["value"], 3) for key in ("accuracy", "completeness", "purity")] == [0.955, 0.959, 0.952]
    purity = metrics["purity_at_rate"]
    assert purity["low"] < purity["value"] == pytest.approx(0.01 * 472 / (0.01 * 472 + 0.99 * 24))
    assert purity["value"] < purity["high"]
    assert format_metrics(metrics)["completeness"] == "95.9% (93.8-97.4%), 472 of 492"


def test_an_lae_at_the_wrong_redshift_is_a_miss_and_a_false_detection():
    metrics = score(*make_tables(["LAE"] * 3 + ["QSO"], [1, 1, 1, 0], dv=[-10, 30, 600, 0], snr=[2.7, 6, 6, 6]))
    assert metrics["completeness"]["count"] == 2
    assert metrics["purity"]["value"] == pytest.approx(metrics["purity_at_rate"]["value"]) == pytest.approx(2 / 3)
    assert [(part["from"], part["value"]) for part in metrics["completeness_by_snr"]] == [(2.5, 1), (5, 0.5)]
    error = metrics["redshift_error"]
    assert [error["mean_kms"], error["std_kms"], error["pull_std"]] == pytest.approx([10, 28.28, 1.414], rel=1e-3)


def test_calibrated_probabilities_at_a_low_rate_lie_on_the_diagonal_of_a_rich_sample():
    rng = np.random.default_rng(0)
    lae = rng.random(100_000) < 0.3
    p = expit(3 * rng.normal(np.where(lae, 1.5, -1.5)) + logit(0.01))  # the exact posterior at 1%
    bins = score(*make_tables(np.where(lae, "LAE", "ELG"), p), rate=0.2, run_rate=0.01)["calibration"]["bins"]
    assert len(bins) == 8
    assert all(abs(part["mean"] - part["value"]) < part["high"] - part["low"] for part in bins)


@given(st.integers(0, 300), st.integers(1, 300))
def test_intervals_are_wilsons(hits, misses):
    proportion = compute_proportion(np.arange(hits + misses) < hits)
    expected = binomtest(hits, hits + misses).proportion_ci(method="wilson")
    assert [proportion["low"], proportion["high"]] == pytest.approx(list(expected), abs=1e-6)


@given(st.lists(st.tuples(st.sampled_from(["LAE", "OII"]), st.sampled_from([0, 0.1, 0.5, 0.8, 1.0])), min_size=1))
def test_the_roc_agrees_with_counting_and_any_sample_gives_valid_json(rows):
    true_class, p = map(np.array, zip(*rows, strict=True))
    metrics = score(*make_tables(true_class, p))
    assert json.loads(json.dumps(metrics, allow_nan=False)) == metrics
    assert ("completeness" in format_metrics(metrics)) == ("LAE" in true_class)
    laes, others, roc = p[true_class == "LAE"], p[true_class != "LAE"], metrics["roc"]
    if len(laes) and len(others):
        assert roc["auc"] == pytest.approx(mannwhitneyu(laes, others).statistic / len(laes) / len(others))
        assert roc["completeness"] == pytest.approx([np.mean(laes > cut) for cut in roc["threshold"]])
        assert roc["false_rate"] == pytest.approx([np.mean(others > cut) for cut in roc["threshold"]])
    else:
        assert roc["auc"] is None


def test_labels_of_one_class_measure_no_purity():
    assert list(format_metrics(score(*make_tables(["OII"] * 2, [0.9, 0.1])))) == ["OII called LAE"]
    assert "purity in this sample" not in format_metrics(score(*make_tables(["LAE"] * 2, [0.9, 0.1])))


def test_a_wrong_redshift_counts_against_the_calibration():
    tables = make_tables(["LAE"] * 4 + ["OII"] * 4, [0.8] * 5 + [0] * 3, dv=[0, 0, 0, 900, 0, 0, 0, 0])
    # At a rate of 20%, each of the four LAEs has a quarter of a non-LAE's weight.
    assert score(*tables, rate=0.2)["calibration"]["bins"][-1]["value"] == pytest.approx(0.75 / (0.75 + 0.25 + 1))
    assert score(*tables, selected_by_detector=True)["calibration"]["bins"][-1]["value"] == pytest.approx(3 / 5)


def test_completeness_is_binned_up_to_redshift_6():
    truth, predictions = make_tables(["LAE"] * 3, [1, 1, 0])
    truth["Z_LYA"] = predictions["Z_LYA"] = [3.7, 4.9, 5.9]
    bins = score(truth, predictions)["completeness_by_redshift"]
    assert [(entry["from"], entry["to"], entry["value"]) for entry in bins] == [(3.6, 4, 1), (4.8, 5.2, 1), (5.6, 6, 0)]

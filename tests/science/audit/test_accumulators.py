"""The audit's accumulators, on synthetic predictions."""

from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lae_plugin.constants import C_KMS, LYA
from lae_plugin.detect.prior import make_priors
from lae_plugin.science.audit.excess import ExcessCounts
from lae_plugin.science.audit.injection import INJECTION
from lae_plugin.science.audit.per_file import SPECTRUM, FileAuditResult
from lae_plugin.science.audit.purity import ThresholdCounts
from lae_plugin.science.audit.repeats import RepeatCounts, TargetStore
from tests.support.files import FIRST_TARGETID


def make_survey(n, seed=0, rate=0.01):
    """Targets with fibers in turn, of which a fraction are LAEs whose number rises toward the red."""
    rng, spectra = np.random.default_rng(seed), np.zeros(n, SPECTRUM)
    spectra["TARGETID"], spectra["FIBER"], spectra["NOISE"] = (
        FIRST_TARGETID + np.arange(n),
        np.arange(n) % 5000,
        rng.random(n) + 1,
    )
    spectra["P_LAE"] = spectra["LAE"] = rng.random(n) < rate
    spectra["WAVE"] = np.where(spectra["LAE"], 3610 + 1940 * rng.random(n) ** 0.7, np.nan)
    return spectra


def accumulate(counts, directory, *files):
    with ExitStack() as stack:
        store = TargetStore(directory, stack)
        for spectra in files:
            store.add(spectra)
        for spectra in store:
            counts.add_targets(spectra)
    return counts.compute_metrics()


@settings(max_examples=5)
@given(seed=st.integers(0, 999), n=st.sampled_from([100, 3000, 100_000]), rate=st.sampled_from([0.01, 0.5]))
def test_random_lines_give_no_excess(seed, n, rate):
    (excesses := ExcessCounts()).add_targets(make_survey(n, seed, rate))
    assert excesses.compute_metrics()["wavelengths"] == excesses.compute_metrics()["fibers"] == []


def test_a_fiber_with_a_bad_column_is_found(tmp_path):
    spectra = make_survey(100_000)
    spectra["LAE"][1234:50_000:5000] = True
    (excess,) = accumulate(ExcessCounts(), tmp_path, spectra)["fibers"]
    assert (excess["fiber"], excess["spectra"], excess["expected_laes"]) == (1234, 20, pytest.approx(0.2, abs=0.03))


def test_one_lae_observed_many_times_is_no_excess(tmp_path):
    metrics = accumulate(ExcessCounts(), tmp_path, *[make_survey(3000)] * 20)
    assert metrics["wavelengths"] == metrics["fibers"] == []


def test_repeats_measure_the_scatter_of_redshifts_in_any_order(tmp_path):
    first, rng = make_survey(3000, rate=1), np.random.default_rng(1)
    first["WAVE_ERR"] = first["WAVE"] * 20 / C_KMS
    second = first.copy()
    for spectra in first, second:
        spectra["WAVE"] += spectra["WAVE_ERR"] * rng.normal(size=3000)
    second["NOISE"] *= 0.99
    second["WAVE"][:30] += 100
    second[["LAE", "P_LAE", "WAVE"]][-270:] = False, 0, np.nan
    metrics = accumulate(RepeatCounts(), tmp_path, first, second)
    assert metrics == accumulate(RepeatCounts(), tmp_path, second[::-1], first)
    assert (metrics["confirmed"]["value"], metrics["contradicted"]["value"]) == (0.9, 0.01)
    assert (metrics["dv_scatter"], metrics["dv_over_error_scatter"]) == pytest.approx((20 * 2**0.5, 1), rel=0.06)


def test_the_same_exposures_in_two_coadds_are_no_repeat(tmp_path):
    assert accumulate(RepeatCounts(), tmp_path, make_survey(1000), make_survey(1000))["laes_with_repeats"] == 0


@pytest.mark.parametrize(
    ("expids", "is_repeat"), [((10, 20), False), ((12, 12), False), ((20, 25), False), ((21, 25), True), ((0, 0), True)]
)
def test_coadds_that_share_an_exposure_are_no_repeat(tmp_path, expids, is_repeat):
    first, second = make_survey(50, rate=1), make_survey(50, rate=1)
    first["WAVE_ERR"] = 1
    first[["FIRST_EXPID", "LAST_EXPID"]], second[["FIRST_EXPID", "LAST_EXPID"]] = (10, 20), expids
    second["NOISE"] *= 1.5
    assert accumulate(RepeatCounts(), tmp_path, first, second)["confirmed"]["total"] == 50 * is_repeat


@pytest.mark.parametrize(("target_purity", "threshold"), [(0.8, 0.5), (0.95, 0.7), (0.99, 0.95), (1, None)])
def test_the_lowest_threshold_that_is_pure_enough_is_recommended(target_purity, threshold):
    spectra, negated = make_survey(10_000, rate=0), np.zeros(10_000)
    spectra["P_LAE"][:200], negated[:30] = 1, np.repeat([0.65, 0.92, 1], [24, 5, 1])
    (detections := ThresholdCounts(threshold=0.3)).add(
        FileAuditResult(spectra, negated, np.empty(0, INJECTION), 0, make_priors(10_000))
    )
    metrics = detections.compute_metrics(target_purity)
    assert (metrics["recommended_threshold"], metrics["false_detections"]["purity"]) == (
        threshold,
        pytest.approx(0.85 / 0.997),
    )


def test_a_false_detection_needs_a_target_without_a_true_one():
    """Of 1,000 targets 600 are LAEs, and noise gives a detection in 5% of the rest."""
    spectra, negated = make_survey(1000, rate=0), np.arange(1000) < 50
    spectra["P_LAE"][:620] = 1
    counts = ThresholdCounts(threshold=0.5)
    counts.add(FileAuditResult(spectra, negated, np.empty(0, INJECTION), 0, make_priors(1000)))
    assert counts.compute_metrics(0.9)["false_detections"]["purity"] == pytest.approx(600 / 620)


@pytest.mark.parametrize(("has_priors", "excess_count"), [(True, 0), (False, 1)])
def test_the_lines_of_a_narrow_filter_are_no_excess_given_their_priors(tmp_path, has_priors, excess_count):
    spectra, priors = make_survey(20_000, rate=0.6), make_priors(20_000, 0.6)
    spectra["WAVE"][1000:] = np.where(spectra["LAE"][1000:], np.linspace(4480, 4520, 19_000), np.nan)
    if has_priors:
        priors[["PRIOR_FUNCTION", "PRIOR_Z", "PRIOR_SIGMA"]][1000:] = "tophat", 4500 / LYA - 1, 40 / LYA
    (counts := ExcessCounts()).add_file(tmp_path, spectra, priors)
    counts.add_targets(spectra)
    assert len(counts.compute_metrics()["wavelengths"]) == excess_count

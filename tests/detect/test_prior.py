import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lae_plugin.constants import DEFAULT_Z_RANGE, LYA, MAX_Z_RANGE
from lae_plugin.detect.prior import FUNCTIONS, draw_prior_redshifts, get_prior_range, make_priors, widen_search_range
from lae_plugin.detect.prior_tensors import PriorTensors


def make_redshift_priors(count, function, z, sigma):
    priors = make_priors(count, 0.6)
    priors["PRIOR_FUNCTION"], priors["PRIOR_Z"], priors["PRIOR_SIGMA"] = function, z, sigma
    widen_search_range(priors)
    return priors


@given(st.sampled_from(["", *FUNCTIONS]), st.floats(2.5, 5), st.floats(1e-4, 0.04))
def test_the_density_of_lya_integrates_to_one(function, z, sigma):
    priors = make_redshift_priors(1, function, z, sigma)
    wave = torch.arange(LYA * (1 + priors["Z_MIN"][0]), LYA * (1 + priors["Z_MAX"][0]), 0.5)
    tensors = PriorTensors.from_array(priors.repeat(len(wave)), (3600, 8600), torch.device("cpu"))
    integral = 0.5 * tensors.compute_lya_density(tensors.compute_window_density(wave)).sum()
    assert integral == pytest.approx(1, abs=0.16 if function == "lorentzien" else 0.04)


@pytest.mark.parametrize(
    ("z", "expected"), [(3.0, DEFAULT_Z_RANGE), (0.8, DEFAULT_Z_RANGE), (4.5, (1.97, 4.608)), (5.95, MAX_Z_RANGE)]
)
def test_the_search_range_is_widened_only_for_a_prior_that_lya_can_reach(z, expected):
    priors = make_redshift_priors(1, "tophat", z, 0.2)
    assert (priors["Z_MIN"][0], priors["Z_MAX"][0]) == pytest.approx(expected)


def test_a_prior_outside_the_search_range_leaves_the_whole_range_expected():
    assert np.ravel(get_prior_range(make_redshift_priors(1, "gaussian", 0.8, 0.05))) == pytest.approx(DEFAULT_Z_RANGE)


@pytest.mark.parametrize(("function", "std"), [("tophat", 0.1 / 12**0.5), ("gaussian", 0.0955)])
def test_drawn_redshifts_follow_the_prior(function, std):
    z = draw_prior_redshifts(make_redshift_priors(4000, function, 4.0, 0.1), np.random.default_rng(0))
    assert z.mean() == pytest.approx(4, abs=0.005)
    assert z.std() == pytest.approx(std, rel=0.05)

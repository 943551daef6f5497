import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lae_plugin.detect import matched_filter
from lae_plugin.detect.coarse_search import compute_running_median, run_coarse_search
from lae_plugin.detect.grid import ARM_SLICES, ARM_WAVES, MERGED_WAVE, WAVE
from lae_plugin.detect.weighted_spectra import WeightedSpectra
from lae_plugin.training.labeled_spectra import merge_arms
from tests.support.spectra import make_line, make_noisy_spectra


def merge(spectra, arms="B"):
    return merge_arms(torch.from_numpy(spectra.flux), torch.from_numpy(spectra.ivar), arms)


def find_peaks(merged, min_significance=6.0):
    wave_min, wave_max = (torch.full((len(merged),), wave) for wave in (3610.0, 8500.0))
    return matched_filter.find_peaks(merged, run_coarse_search(merged), min_significance, wave_min, wave_max)


def compute_reference_significance(flux, ivar, start_pixel, pixel, sigma):
    x = np.arange(flux.size)
    distance = abs(x - start_pixel)
    sides = (distance > matched_filter.CORE_PIXELS) & (distance <= matched_filter.HALF_WIDTH_PIXELS)
    shape = np.exp(-0.5 * ((x - pixel) / sigma) ** 2)
    weights = shape * ivar - sides * ivar * (shape @ ivar) / ivar[sides].sum()
    return weights @ flux / np.sqrt(np.sum(weights**2 / ivar))


@given(st.floats(3700, 5500), st.floats(15, 300), st.floats(0, 20))
def test_the_filter_agrees_with_a_reference_implementation(center, flux, continuum):
    spectra, pixel = make_noisy_spectra(make_line(center, flux) + continuum), round((center - 3600) / 0.8)
    merged, blue = merge(spectra), spectra.arm("B")
    peak = matched_filter.fit_matched_filter(merged, run_coarse_search(merged), *torch.tensor([[0], [pixel]]))
    expected = compute_reference_significance(blue.flux[0], blue.ivar[0], pixel, peak.pixel.item(), peak.sigma.item())
    assert (peak.significance * peak.excess_noise).item() == pytest.approx(expected, rel=2e-3)


def test_the_coarse_search_loses_no_line_at_any_phase_width_or_wavelength():
    rng = np.random.default_rng(1)
    centers, widths = rng.uniform(3700, 8400, 300), rng.uniform(80, 300, 300)
    lines = (make_line(center, 0.8 * width**0.5, width, width) for center, width in zip(centers, widths, strict=True))
    merged = merge(make_noisy_spectra(*lines), "BRZ")
    pixels = torch.from_numpy((centers - 3600) / 0.8).round().long()
    exact = matched_filter.fit_matched_filter(merged, run_coarse_search(merged), torch.arange(300), pixels)
    expected_rows = set(torch.nonzero(exact.significance > 6.5)[:, 0].tolist())
    assert 50 < len(expected_rows) < 290
    assert expected_rows <= set(find_peaks(merged).row.tolist())


@pytest.mark.parametrize("factor", [1, 2, 5])
def test_noise_has_no_peaks_even_if_one_arm_understates_its_error(factor):
    spectra = make_noisy_spectra(*np.zeros((100, WAVE.size)))
    spectra.flux[:, ARM_SLICES["Z"]] *= factor
    merged = merge(spectra, "BRZ")
    excess_noise = run_coarse_search(merged).get_excess_noise().mean(0)
    assert excess_noise.tolist() == pytest.approx([1, 1, factor], rel=0.06)
    assert not (find_peaks(merged).pixel > 5100).any()


def test_arms_add_where_they_overlap():
    merged = merge(make_noisy_spectra(np.zeros(WAVE.size), sigma=1), "BRZ")
    arm_count = sum((wave[0] - 0.1 < MERGED_WAVE) & (wave[-1] + 0.1 > MERGED_WAVE) for wave in ARM_WAVES.values())
    np.testing.assert_array_equal(merged.ivar[0], np.pad(arm_count, (0, 27)))


def test_arms_merged_in_two_steps_equal_those_merged_at_once():
    spectra = make_noisy_spectra(make_line(5780, 30))
    red_arms = [(name, *map(torch.from_numpy, spectra.arm(name)[1:])) for name in "RZ"]
    assert torch.equal(WeightedSpectra.merge(red_arms, merge(spectra)).sums, merge(spectra, "BRZ").sums)


@given(st.integers(0, 2**32 - 1), st.integers(1, 4), st.integers(1, 30), st.floats(0, 1))
def test_the_running_median_equals_nanmedian(seed, half_width, size, gap_fraction):
    rng = np.random.default_rng(seed)
    values = torch.from_numpy(np.where(rng.random((5, size)) < gap_fraction, np.nan, rng.normal(size=(5, size))))
    windows = [values[:, max(column - half_width, 0) : column + half_width + 1] for column in range(size)]
    expected = torch.stack([window.nanmedian(1).values for window in windows], 1).nan_to_num(0)
    assert torch.equal(compute_running_median(values, half_width), expected)

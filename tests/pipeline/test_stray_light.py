import numpy as np
import pytest

from lae_plugin.constants import C_KMS
from lae_plugin.pipeline.stray_light import find_excess_lines


def measure_and_veto(rng, *waves, significance=12.0):
    """Add the centroid error of a line of that significance, and return which lines are vetoed."""
    wave = np.concatenate(waves)
    return find_excess_lines(rng.normal(wave, 2.8 / significance), rng.normal(significance, 1, wave.size))[0]


def draw_medium_band_program(rng):
    return rng.uniform(3980, 5300, 300)


@pytest.mark.parametrize("center", np.linspace(3600, 8500, 8))
@pytest.mark.parametrize("scatter", [0, 0.3])
def test_ten_lines_at_one_wavelength_are_found_among_hundreds(center, scatter):
    rng = np.random.default_rng(int(center))
    others = rng.uniform(center - 1000, center + 1000, 300)
    vetoed = measure_and_veto(rng, rng.normal(center, scatter, 10), others)
    assert vetoed[:10].all()
    assert not vetoed[10:][abs(others - center) > 4].any()


def test_four_bright_lines_are_enough_in_a_survey_file_and_three_are_not():
    rng = np.random.default_rng(0)
    for count in 3, 4:
        vetoed = measure_and_veto(rng, np.full(count, 4714.0), rng.uniform(3600, 5550, 40), significance=30)
        assert list(vetoed[:count]) == [count == 4] * count


def test_stray_light_whose_wavelength_varies_by_an_angstrom_is_found():
    rng = np.random.default_rng(0)
    assert measure_and_veto(rng, rng.normal(4714, 0.9, 80))[:80].mean() > 0.9


@pytest.mark.parametrize("member_count", [4, 12, 40])
@pytest.mark.parametrize("center", [4000, 5000, 8000])
def test_galaxy_groups_at_150_km_s_survive(member_count, center):
    rng = np.random.default_rng(0)
    vetoed = [measure_and_veto(rng, center * (1 + rng.normal(0, 150, member_count) / C_KMS)) for _ in range(200)]
    assert np.mean(vetoed) <= 0.02


def test_unclustered_lines_of_a_medium_band_program_survive():
    rng = np.random.default_rng(0)
    assert np.mean([measure_and_veto(rng, draw_medium_band_program(rng)) for _ in range(300)]) < 2e-4


def test_a_clustered_narrow_band_program_survives():
    rng, vetoed = np.random.default_rng(0), []
    for _ in range(50):
        groups = [rng.normal(rng.uniform(4990, 5040), rng.uniform(3, 8), rng.integers(5, 60)) for _ in range(4)]
        vetoed += list(measure_and_veto(rng, rng.uniform(4977, 5052, rng.integers(0, 300)), *groups))
    assert np.mean(vetoed) < 0.001


def test_stray_light_is_found_within_a_narrow_band_program():
    rng = np.random.default_rng(0)
    vetoed = measure_and_veto(rng, rng.normal(5010, 0.2, 100), rng.uniform(4977, 5052, 300))
    assert vetoed[:100].all() and vetoed[100:].mean() < 0.12


def test_lines_that_cannot_be_galaxies_are_no_group():
    wave, significance = 4714 + np.linspace(-1.3, 1.3, 7), np.arange(10.0, 17)
    assert not find_excess_lines(wave, significance)[0].any()
    assert find_excess_lines(wave, significance, np.arange(7) % 2 > 0)[0].all()


def test_copies_of_one_spectrum_count_once():
    assert not find_excess_lines(np.full(500, 5043.0), np.full(500, 31.0))[0].any()


def test_spectra_without_a_line_are_never_vetoed():
    wave = np.r_[np.full(20, np.nan), np.full(20, 4500.0)]
    assert list(find_excess_lines(wave, np.arange(40.0))[0]) == [False] * 20 + [True] * 20
    assert find_excess_lines(np.array([]), np.array([]))[0].size == 0


@pytest.mark.parametrize("seed", range(5))
def test_the_order_of_the_rows_does_not_matter(seed):
    rng = np.random.default_rng(seed)
    wave, significance = np.r_[rng.normal(4500, 0.5, 8), rng.uniform(4400, 4600, 30)], rng.normal(10, 1, 38)
    order = rng.permutation(38)
    expected = np.array(find_excess_lines(wave, significance))[:, order]
    np.testing.assert_array_equal(find_excess_lines(wave[order], significance[order]), expected)

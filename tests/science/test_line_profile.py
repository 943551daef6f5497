import numpy as np
import pytest
from astropy.stats import mad_std
from hypothesis import given
from hypothesis import strategies as st

from lae_plugin.constants import LYA
from lae_plugin.detect.grid import MERGED_WAVE
from lae_plugin.science.catalog.line_profile import (
    Measurement,
    compute_equivalent_width,
    fit_continuum,
    measure_line_shape,
)
from tests.support.spectra import FWHM, add_noise, make_gaussian_line, make_lae


def measure_shape(flux, ivar, z, z_err=0.0, fwhm=FWHM):
    position = Measurement(z, np.full(len(z), z_err))
    return measure_line_shape(flux, ivar, position, np.full(len(z), fwhm), fit_continuum(flux, ivar, z))


def measure_width(flux, ivar, z):
    return compute_equivalent_width(
        Measurement(np.full(len(z), 50.0), np.zeros(len(z))), fit_continuum(flux, ivar, z), z
    )


@given(z=st.floats(2.05, 3.55), ew=st.floats(10, 300), blue=st.floats(0, 1))
def test_a_clean_spectrum_recovers_its_equivalent_width_and_blue_peak(z, ew, blue):
    z = np.array([z])
    spectra = add_noise(make_lae(z, ew=ew, blue=blue), 1e-4)
    assert measure_width(*spectra, z)[0].value == pytest.approx(ew, rel=0.01)
    asymmetry, ratio = measure_shape(*spectra, z)
    assert asymmetry.value == pytest.approx(0, abs=0.03)
    assert ratio.value == pytest.approx(blue, abs=0.11)  # the red peak's own wing adds 0.04 + 0.05 * blue


def make_sloped_lae(z, slope, ew):
    """`make_lae` with a continuum of another slope, and the same flux density at Lya."""
    return make_lae(z, ew=ew) * (MERGED_WAVE / (LYA * (1 + z[:, None]))) ** (np.reshape(slope, (-1, 1)) + 2)


@pytest.mark.parametrize("slope", [-3, -1, 0])
def test_the_continuum_at_lya_does_not_depend_on_a_measurable_slope(slope):
    z = np.array([2.2, 3.5, 5.0])
    assert measure_width(*add_noise(make_sloped_lae(z, slope, 50), 1e-3), z)[0].value == pytest.approx(50, rel=0.01)


@pytest.mark.parametrize(("z", "sigma"), [(2.7, 0.03), (2.7, 0.3), (6.0, 0.01)])
def test_the_continuums_error_includes_that_of_its_slope(z, sigma):
    z, slope = np.full(300, z), np.random.default_rng(0).normal(-2, 0.8, 300)
    continuum = fit_continuum(*add_noise(make_sloped_lae(z, slope, 50), sigma), z)
    pulls = (continuum.value - 1 / (1 + z)) / continuum.error
    assert (np.median(pulls), mad_std(pulls)) == pytest.approx((0, 1), abs=0.2)


def test_a_red_wing_makes_the_asymmetry_positive():
    z, peak = np.array([3.0]), 4 * LYA
    flux = np.where(peak > MERGED_WAVE, make_gaussian_line(peak, 200), 2 * make_gaussian_line(peak, 400))
    assert measure_shape(*add_noise(flux, 1e-5), z)[0].value == pytest.approx(0.24, abs=0.03)


def test_the_errors_match_the_scatter():
    z = np.full(300, 2.7)
    spectra = add_noise(np.repeat(make_lae(2.7, ew=150, blue=0.3), len(z), axis=0), 0.3)
    measured_z = z + np.random.default_rng(1).normal(0, 2e-4, len(z))
    for measured in (
        fit_continuum(*spectra, z),
        measure_width(*spectra, z)[0],
        *measure_shape(*spectra, measured_z, 2e-4),
    ):
        assert mad_std(measured.value) == pytest.approx(np.median(measured.error), rel=0.15)


def test_an_undetected_continuum_gives_a_lower_limit_that_holds():
    z = np.full(200, 2.7)
    width, is_limit = measure_width(*add_noise(np.repeat(make_lae(2.7, ew=500), len(z), axis=0), 1.0), z)
    assert is_limit.mean() > 0.8
    assert np.isnan(width.error[is_limit]).all()
    assert ((width.value[is_limit] > 0) & (width.value[is_limit] < 500)).all()


def test_the_continuum_ignores_a_cosmic_ray_and_corrects_understated_noise():
    z = np.array([3.0])
    flux, ivar = add_noise(make_lae(z), 0.2)
    clean = fit_continuum(flux, ivar, z)
    flux[0, MERGED_WAVE.searchsorted(1280 * 4)] = 1000
    assert fit_continuum(flux, ivar, z).value == pytest.approx(clean.value, rel=0.01)
    assert fit_continuum(flux, 9 * ivar, z).error == pytest.approx(clean.error, rel=0.1)


def test_a_bad_pixel_in_the_line_or_the_edge_of_the_arm_gives_no_shape():
    z = np.array([3.0, 1.962, 3.0])
    flux, ivar = add_noise(make_lae(z), 0.2)
    ivar[0, MERGED_WAVE.searchsorted(4 * LYA)] = 0
    for measured in measure_shape(flux, ivar, z):
        assert np.isnan(measured).tolist() == [[True, True, False]] * 2

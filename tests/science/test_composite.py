import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lae_plugin.constants import C_KMS, CIII, HEII, OIII_UV
from lae_plugin.science.stack import composite
from lae_plugin.science.stack.composite import REST_PIXEL, REST_WAVE
from lae_plugin.science.stack.offsets import fit_offsets
from tests.support.spectra import add_noise, make_gaussian_line


@given(n=st.integers(1, 400), seed=st.integers(0, 99), nan_fraction=st.floats(0, 0.9))
def test_the_fast_bootstrap_gives_the_plain_medians(n, seed, nan_fraction):
    rng = np.random.default_rng(seed)
    spectra = rng.standard_cauchy((n, 4)).round(1).astype("f4")
    spectra[rng.random(spectra.shape) < nan_fraction] = np.nan
    counts = composite.draw_bootstrap_counts(n, seed)[:, :20]
    samples = [np.ma.masked_invalid(np.repeat(spectra, multiplicity.astype(int), axis=0)) for multiplicity in counts.T]
    plain = [np.ma.median(sample, axis=0).filled(np.nan) for sample in samples]
    np.testing.assert_allclose(composite.compute_medians(spectra, counts), plain, rtol=1e-6)


@given(z=st.floats(2, 3.6))
def test_resampling_keeps_a_lines_wavelength_and_flux(z):
    flux = make_gaussian_line(1500 * (1 + z))
    rest = np.nan_to_num(composite.resample_to_rest_frame(flux, np.ones_like(flux), np.array([z]))[0])
    assert rest.sum() * REST_PIXEL * (1 + z) == pytest.approx(1, rel=1e-3)
    assert np.average(REST_WAVE, weights=rest) == pytest.approx(1500, abs=0.01)


def test_bad_pixels_become_nan_and_do_not_affect_neighbors():
    flux, ivar = np.ones((2, 1, 7781))
    flux[0, 1000:1030], ivar[0, 1000:1030] = 1e6, 0
    rest = composite.resample_to_rest_frame(flux, ivar, np.array([2.5]))[0]
    assert np.isnan(rest[abs(REST_WAVE - 4412 / 3.5) < 3]).all()
    np.testing.assert_allclose(rest[np.isfinite(rest)], 1, rtol=1e-6)


@pytest.mark.parametrize(("level", "scale", "detected"), [(5, 5, True), (0, 0.1, False), (-1, 0.1, False)])
def test_a_spectrum_without_continuum_is_normalized_by_its_limit(level, scale, detected):
    spectrum, _ = add_noise(np.full(REST_WAVE.size, level), 1.0)
    assert composite.compute_normalization(spectrum) == (pytest.approx(scale, rel=0.1), detected)


def fit_synthetic_offsets(lines, seed, sigma=0.02):
    flux = 1 + sum(
        height * np.exp(-0.5 * np.minimum((((REST_WAVE / wave - 1) * C_KMS - velocity) / width) ** 2, 100))
        for wave, velocity, width, height in lines
    )
    noise = np.random.default_rng(seed).normal(0, sigma, (101, REST_WAVE.size))
    noise[1:] += noise[0]
    table = fit_offsets(flux + noise)
    return {row["LINE"]: (row["DELTA_V"], row["DELTA_V_ERR"]) for row in table}


@pytest.mark.parametrize(("velocity", "fraction"), [(-400, 0.4), (-250, 0.5), (0, 0.45)])
def test_offsets_are_right_beside_winds_and_absorption_for_any_doublet_ratio(velocity, fraction):
    narrow = {HEII: 0.4, OIII_UV[0]: 0.15, OIII_UV[1]: 0.4, CIII[0]: 1 - fraction, CIII[1]: fraction}
    lines = [(wave, velocity, 130, height) for wave, height in narrow.items()]
    lines += [(HEII, velocity + 150, 700, 0.15), (1670.79, velocity - 100, 250, -0.2)]
    for offset, error in fit_synthetic_offsets(lines, seed=0).values():
        assert error < 20
        assert offset == pytest.approx(velocity, abs=3 * error)


def test_a_line_that_is_absent_stays_out_of_the_mean():
    offsets = fit_synthetic_offsets([(HEII, -300, 130, 0.4)], seed=1)
    assert np.isnan([offsets["OIII"], offsets["CIII"]]).all()
    assert offsets["MEAN"] == pytest.approx(offsets["HEII"])
    assert np.isnan(fit_synthetic_offsets([], seed=2)["MEAN"]).all()

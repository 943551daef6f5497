import fitsio
import numpy as np
import pytest
import redrock.templates
from desispec.resolution import Resolution
from hypothesis import given
from hypothesis import strategies as st

from lae_plugin.constants import C_KMS
from lae_plugin.detect.grid import ARM_WAVES, WAVE
from lae_plugin.detect.verdicts import make_empty_predictions
from lae_plugin.pipeline.replacement import make_replacement_fits
from lae_plugin.sidecar import make_sidecar_table
from lae_plugin.spectral_model import model
from lae_plugin.spectral_model.basis import build_basis
from lae_plugin.spectral_model.fit import fit_template
from lae_plugin.spectral_model.pixels import find_fitted_pixels
from redrock_hooks.io.coadd import Coadd
from tests.support.spectra import compute_z_lya, make_desispec_spectra, make_lya_line, make_noise


def fit_line(spectra, center, delta_v=-250.0, zwarn=0):
    predictions = make_empty_predictions(1)
    predictions["CLASS"], predictions["Z_LYA"], predictions["Z_LYA_ERR"] = "LAE", compute_z_lya(center), 3e-4
    template_fits = fit_template(Coadd.from_desispec(spectra), predictions["Z_LYA"])
    fits = make_replacement_fits(template_fits, make_sidecar_table([1], predictions, delta_v), np.array([zwarn]))
    return {name: value[0] if np.ndim(value) else value for name, value in fits.items()}


def make_redrock_template(delta_v):
    template = model.make_lae_template(delta_v)
    return redrock.templates.Template(
        spectype=template.spectype,
        redshifts=template.redshifts,
        wave=template.wave,
        flux=template.basis,
        igm_model="None",
    )


def test_the_shipped_basis_is_reproducible():
    np.testing.assert_allclose(fitsio.read(model.BASIS_FILE), build_basis(), atol=1e-5)


@given(st.floats(-3000, 3000))
def test_the_template_covers_every_arm_at_each_of_its_redshifts(delta_v):
    template = model.make_lae_template(delta_v)
    assert template.wave[0] * (1 + template.redshifts.max()) < WAVE.min() - 1
    assert template.wave[-1] * (1 + template.redshifts.min()) > WAVE.max() + 1


@given(st.integers(0, 2**32), st.sampled_from([1, 5, 11]))
def test_resolution_agrees_with_desispec(seed, ndiag):
    rng = np.random.default_rng(seed)
    diagonals, flux = rng.random((ndiag, 40)), rng.random(40)
    np.testing.assert_allclose(model.apply_resolution(diagonals, flux), Resolution(diagonals).dot(flux))


@pytest.mark.parametrize(
    ("center", "fwhm", "blue_fraction", "delta_v"),
    np.random.default_rng(0).uniform([3610, 100, 0.2, -3000], [8510, 800, 0.5, 3000], (12, 4)).round(2).tolist(),
)
def test_redrock_rebuilds_a_model_that_fits_lines_of_any_width(center, fwhm, blue_fraction, delta_v):
    flux, ivar = make_noise(1)
    line = make_lya_line(center, 100, fwhm, blue_fraction)
    spectra = make_desispec_spectra(flux + line, ivar, resolution=True)
    row, template = fit_line(spectra, center, delta_v), make_redrock_template(delta_v)
    evaluated = np.concatenate([template.eval(row["COEFF"], spectra.wave[b], row["Z"], spectra.R[b][0]) for b in "brz"])
    near = abs(WAVE / center - 1) < 3000 / C_KMS
    assert ((evaluated - 0.1 - line)[near] ** 2).sum() < 0.1 * (line**2).sum()
    assert abs(WAVE[evaluated.argmax()] / center - 1) * C_KMS < 70 + 0.15 * fwhm
    assert row["CHI2"] == pytest.approx((ivar * (flux + line - evaluated) ** 2).sum(), rel=0.02)
    arm_model = model.compute_model_spectrum(
        row["COEFF"], compute_z_lya(center), ARM_WAVES["B"], spectra.resolution_data["b"][0]
    )
    np.testing.assert_allclose(arm_model, evaluated[: arm_model.size], atol=0.01 * evaluated.max())


def test_deltachi2_is_what_the_line_gains_and_a_small_gain_is_warned_of():
    flux, ivar = make_noise(1)
    line = make_lya_line(4500)
    assert fit_line(make_desispec_spectra(flux + line, ivar), 4500)["DELTACHI2"] == pytest.approx(
        (ivar * line**2).sum(), rel=0.15
    )
    assert fit_line(make_desispec_spectra(0 * flux, ivar), 4500)["ZWARN"] == 4


def test_zwarn_keeps_only_the_bits_that_describe_the_data():
    flux, ivar = make_noise(1)
    data_bits = sum(1 << bit for bit in (0, 1, 7, 8, 9, 11, 18, 19))
    fit_bits = sum(1 << bit for bit in (2, 3, 4, 5, 6, 10, 16, 17))
    assert (
        fit_line(make_desispec_spectra(flux + make_lya_line(4500), ivar), 4500, zwarn=data_bits | fit_bits)["ZWARN"]
        == data_bits
    )


def test_z_and_its_error_carry_the_offset_and_its_scatter():
    flux, ivar = make_noise(1)
    row, z_lya = (
        fit_line(make_desispec_spectra(flux + make_lya_line(4500), ivar), 4500, delta_v=-400),
        compute_z_lya(4500),
    )
    assert row["Z"] == z_lya - 400 / C_KMS * (1 + z_lya)
    assert row["ZERR"] == pytest.approx(np.hypot(3e-4, 100 / C_KMS * (1 + z_lya)))


def test_bad_pixels_and_missing_arms_are_left_out_of_the_fit():
    flux, ivar = make_noise(1)
    flux += make_lya_line(4500)
    clean = fit_line(make_desispec_spectra(flux, ivar, "B", resolution=True), 4500)
    flux[0, 10:12], ivar[0, 20:23] = (np.nan, np.inf), (np.nan, np.inf, -1)
    spectra = make_desispec_spectra(flux, ivar, "B", resolution=True)
    spectra.resolution_data["b"][0, :, 20] = np.nan
    row = fit_line(spectra, 4500)
    assert 2725 < clean["NPIXELS"] <= 2751 and 5 <= clean["NPIXELS"] - row["NPIXELS"] <= 10
    np.testing.assert_allclose(row["COEFF"], clean["COEFF"], atol=0.01)


def test_a_fit_does_not_depend_on_the_other_spectra(monkeypatch):
    flux, ivar = make_noise(5)
    centers = np.linspace(3800, 5400, 5)
    coadd = Coadd.from_desispec(
        make_desispec_spectra(flux + [make_lya_line(c) for c in centers], ivar, resolution=True)
    )
    together = fit_template(coadd, compute_z_lya(centers))
    monkeypatch.setattr("lae_plugin.spectral_model.pixels.CHUNK_SIZE", 2)
    apart = fit_template(coadd, compute_z_lya(centers))
    for name in together.dtype.names:
        np.testing.assert_allclose(apart[name], together[name], rtol=1e-6)


@pytest.mark.parametrize("center", [3605, 4500, 5780, 6500, 7560, 8510])
@pytest.mark.parametrize("first_pixel", [0, 100])
def test_the_binned_fit_agrees_with_a_fit_of_every_pixel(center, first_pixel):
    flux, ivar = make_noise(1)
    flux += make_lya_line(center, 100) + (center < WAVE) * (WAVE / center) ** -1.0
    spectra = make_desispec_spectra(flux, ivar, resolution=True)
    for images in spectra.wave, spectra.flux, spectra.ivar, spectra.resolution_data:
        images["r"] = images["r"][..., first_pixel:]
    spectra.ivar["r"][:, :2] = 0
    vectors, data = [], []
    for band, wave in spectra.wave.items():
        weight = np.sqrt(spectra.ivar[band]) * find_fitted_pixels(wave, spectra.flux[band], spectra.ivar[band])
        arguments = compute_z_lya(center), wave, spectra.resolution_data[band][0]
        vectors.append(weight * [model.compute_model_spectrum(coeff, *arguments) for coeff in np.eye(4)])
        data.append(weight * spectra.flux[band])
    coeff, chi2, *_ = np.linalg.lstsq(np.hstack(vectors).T, np.hstack(data)[0])
    row = fit_line(spectra, center)
    assert row["CHI2"] == pytest.approx(chi2[0], abs=6)
    np.testing.assert_allclose(row["COEFF"], coeff, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("slope", [-2.5, -1.5, -0.5])
def test_the_continuums_slope_is_free(slope):
    flux, ivar = make_noise(1)
    continuum = (WAVE / 3800) ** slope * np.where(WAVE < 3800, 0.7, 1)
    row = fit_line(make_desispec_spectra(flux - 0.1 + continuum, ivar), 3800)
    assert row["CHI2"] - (ivar * (flux - 0.1) ** 2).sum() < 30

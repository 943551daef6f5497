"""The audit's work on one file: negation, injection, and corrupt input."""

import fitsio
import numpy as np
import pytest
from astropy.table import Table
from hypothesis import given
from hypothesis import strategies as st

from lae_plugin.constants import C_KMS, LYA
from lae_plugin.detect.grid import ARM_WAVES, PIXEL, WAVE
from lae_plugin.pipeline.stage import LaePipeline
from lae_plugin.science.audit.injection import Hosts, InjectedSpectra, draw_laes, render_continua, render_lines
from lae_plugin.science.audit.null_test import compute_masked_median, negate_residuals
from lae_plugin.science.audit.per_file import audit_file
from lae_plugin.settings import Settings
from redrock_hooks.driver.discovery import find_coadds
from redrock_hooks.errors import InputError
from redrock_hooks.io.coadd import Coadd
from tests.support import spectra as synthetic
from tests.support.files import FIRST_TARGETID, write_coadd, write_spectra
from tests.support.fuzzing import corrupt_bytes

BLUE = ARM_WAVES["B"]
SEEDS = st.integers(0, 2**32 - 1)


@pytest.fixture(scope="module")
def pipeline():
    return LaePipeline.load(Settings())


def audit_path(pipeline, path, injections=0, seed=0):
    return audit_file(pipeline, find_coadds([path])[0], injections, seed)


@given(SEEDS)
def test_the_fast_median_is_numpys(seed):
    rng = np.random.default_rng(seed)
    values, good = rng.normal(size=(4, 9)), rng.random((4, 9)) < rng.random()
    np.testing.assert_allclose(
        compute_masked_median(values, good), np.ma.median(np.ma.array(values, mask=~good), 1).filled(np.nan)
    )


@given(SEEDS)
def test_an_injected_line_has_its_flux_its_width_and_its_peak(seed):
    laes = draw_laes(np.linspace(2.2, 3.3, 5) + seed % 97 / 1000, np.random.default_rng(seed))
    np.testing.assert_allclose(PIXEL * render_lines(laes, BLUE).sum(1), laes["FLUX"], rtol=1e-3)
    laes["BLUE_FRACTION"] = laes["WING_FRACTION"] = 0
    for lae, line in zip(laes, render_lines(laes, BLUE), strict=True):
        peak = LYA * (1 + lae["Z_LYA"])
        assert BLUE[line.argmax()] == pytest.approx(peak, abs=PIXEL)
        assert PIXEL * np.sum(line > line.max() / 2) == pytest.approx(peak * lae["FWHM"] / C_KMS, abs=1.5 * PIXEL)


def test_an_injected_lae_has_its_interstellar_absorption_and_its_ciii():
    laes = draw_laes(np.full(2, 2.5), np.random.default_rng(0))[[0, 0]]
    laes["ABSORPTION"], laes["CIII_RATIO"] = [0, 0.1], [0, 0.05]
    wave = 3600 + PIXEL * np.arange(5000)
    plain, with_features = render_continua(laes, wave)
    is_cii, is_ciii = (abs(wave / 3.5 - center) < 8 for center in (1333, 1906))
    assert PIXEL / 3.5 * np.sum(1 - with_features[is_cii] / plain[is_cii]) == pytest.approx(0.17, rel=0.05)
    assert PIXEL * np.sum((with_features - plain)[is_ciii]) == pytest.approx(0.05 * laes["FLUX"][0], rel=0.01)


@pytest.mark.parametrize("center", [3615.0, 4300.0, 5780.0, 7000.0, 7570.0, 8500.0])
def test_a_line_is_injected_through_the_hosts_own_resolution_in_every_arm(center):
    flux, ivar = np.zeros((1, WAVE.size), "f4"), np.ones((1, WAVE.size), "f4")
    spectra, z = synthetic.make_desispec_spectra(flux, ivar, resolution=True), center / LYA - 1
    laes = draw_laes(np.array([z]), np.random.default_rng(0))
    injected = InjectedSpectra(Hosts.read(Coadd.from_desispec(spectra), np.array([np.nan]), (z, z)), laes)
    for name, wave in ARM_WAVES.items():
        expected = spectra.R[name.lower()][0].dot(render_lines(laes, wave)[0])
        line = injected.arm(name).flux - render_continua(laes, wave)
        np.testing.assert_allclose(line[0], expected, atol=1e-4 * laes["FLUX"][0])


def test_a_hosts_continuum_and_lines_are_removed():
    flux, ivar = synthetic.make_noise(1)
    flux += 0.8 + 9 * (abs(WAVE - 8000) < 3) + synthetic.make_lya_line(4400) + 0.5 * (abs(WAVE - 5000) < 2)
    hosts = Hosts.read(Coadd.from_desispec(synthetic.make_desispec_spectra(flux, ivar)), np.array([5000.0]), (2, 3))
    blue = hosts.arms["B"]
    assert not np.isclose(blue.flux[0] + 0.9, flux[0, : BLUE.size], atol=0.1)[abs(BLUE - 5000) < 2].all()
    for arm in hosts.arms.values():
        assert (arm.flux.mean(), arm.flux.std()) == pytest.approx((0, synthetic.SIGMA), abs=0.03)


def test_the_break_and_the_wings_of_a_hosts_own_lya_are_removed():
    flux, ivar = synthetic.make_noise(100)
    flux += 0.6 * (WAVE > 4430) + 0.3 * (abs(WAVE - 4440) < 20)
    hosts = Hosts.read(Coadd.from_desispec(synthetic.make_desispec_spectra(flux, ivar)), np.full(100, 4430.0), (2, 3))
    assert abs(hosts.arms["B"].flux[:, 800:1300].reshape(100, -1, 10).mean((0, 2))).max() < 0.08


def test_negation_keeps_the_continuum_and_inverts_a_line():
    flux, ivar = synthetic.make_noise(1)
    flux += WAVE / 2000 + synthetic.make_lya_line(4500)
    flux[0, 300:310], ivar[0, 900:1000], flux[0, 900:1000] = np.nan, 0, 1e9
    arm = negate_residuals(Coadd.from_desispec(synthetic.make_desispec_spectra(flux, ivar))).arm("B")
    good = arm.ivar[0] > 0
    assert np.count_nonzero(~good) == 110
    np.testing.assert_allclose(((arm.flux + flux[:, : BLUE.size]) / 2)[0, good], 0.1 + BLUE[good] / 2000, atol=0.2)


def test_a_dip_in_the_noise_is_a_false_detection_once_negated(pipeline, tmp_path):
    dips = -synthetic.make_double_peak(4500.0) * (np.arange(4) == 2)[:, None]
    result = audit_path(pipeline, write_coadd(tmp_path / "coadd-x.fits", 4, extra=dips))
    assert ((result.negated > 0.5).tolist(), result.spectra["LAE"].any()) == ([False, False, True, False], False)


def test_a_spectrum_with_a_line_is_a_host_and_a_bright_one_is_not(pipeline, tmp_path):
    path = write_coadd(
        tmp_path / "coadd-x.fits",
        4,
        {0: 4500.0},
        profile=synthetic.make_double_peak,
        extra=np.array([[0], [5], [0], [0]]),
    )
    result = audit_path(pipeline, path, injections=1000)
    assert (result.hosts, len(result.injections)) == (3, 90)
    assert (result.injections["P_LAE"][result.injections["FLUX"] > 30] > 0.5).mean() > 0.8
    box = 2 * 3000 / C_KMS * LYA * (1 + result.injections["Z_LYA"]) / PIXEL
    inside_arm = result.injections["Z_LYA"] > 2
    snr = result.injections["FLUX"] / (PIXEL * synthetic.SIGMA * box**0.5)
    np.testing.assert_allclose(result.injections["SNR"][inside_arm], snr[inside_arm], rtol=0.01)


def test_a_small_file_gets_its_fraction_of_injections_on_average(pipeline, tmp_path):
    path = write_coadd(tmp_path / "coadd-x.fits", 1)
    assert 3 <= sum(len(audit_path(pipeline, path, 0.25, seed).injections) for seed in range(30)) <= 13


def test_a_healpixel_names_its_fibers_by_exposure(pipeline, tmp_path):
    path = write_coadd(tmp_path / "coadd-x.fits", 3)
    fitsio.write(
        path, {"TARGETID": FIRST_TARGETID + np.array([1, 0, 1]), "FIBER": np.array([7, 8, 9])}, extname="EXP_FIBERMAP"
    )
    assert audit_path(pipeline, path).spectra["FIBER"].tolist() == [8, 7, -1]


def test_each_spectrum_has_the_range_of_its_exposures(pipeline, tmp_path):
    path = write_coadd(tmp_path / "coadd-x.fits", 3)
    exposures = {"TARGETID": FIRST_TARGETID + np.array([1, 0, 1, 1]), "EXPID": np.array([8, 5, 9, 7])}
    fitsio.write(path, exposures, extname="EXP_FIBERMAP")
    assert audit_path(pipeline, path).spectra[["FIRST_EXPID", "LAST_EXPID"]].tolist() == [(5, 5), (7, 9), (0, 0)]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -1.0, 3e38, 1e-44])
@pytest.mark.parametrize("image", ["B_FLUX", "B_IVAR", "Z_FLUX", "Z_IVAR"])
def test_invalid_pixels_give_no_false_lae(pipeline, tmp_path, image, value):
    path = write_coadd(tmp_path / "coadd-x.fits", 3)
    with fitsio.FITS(path, "rw") as hdus:
        pixels = hdus[image].read()
        pixels[0], pixels[1, 1000:1004] = value, value
        hdus[image].write(pixels)
    result = audit_path(pipeline, path, injections=3)
    assert not result.spectra["LAE"].any()
    assert np.isfinite(result.injections["P_LAE"]).all()


def test_a_corrupt_file_raises_or_gives_no_false_lae(pipeline, tmp_path):
    path = write_coadd(tmp_path / "coadd-x.fits", 3, {1: 4500.0}, FIBER=np.arange(3))
    content, error_count = path.read_bytes(), 0
    variants = [*corrupt_bytes(content, 10, 12), *corrupt_bytes(content, 10, 12, range(4 * 2880)), content[:50_000]]
    for corrupt in variants:
        path.write_bytes(corrupt)
        try:
            spectra = audit_path(pipeline, path, injections=2).spectra
        except InputError as error:
            assert path.name in str(error)
            error_count += 1
        else:
            np.testing.assert_allclose(spectra["WAVE"][spectra["LAE"]], 4500, atol=3)
    assert 0 < error_count < len(variants)


def test_lines_are_injected_within_each_hosts_prior_and_sky_fibers_take_the_targets_priors(tmp_path):
    path = write_coadd(tmp_path / "coadd-x.fits", 6, sky=[4, 5])
    priors = Table({"TARGETID": FIRST_TARGETID + np.arange(4), "Z": [2.5, 4.2, 2.5, 4.2], "SIGMA": [0.2] * 4})
    priors["FUNCTION"] = "tophat"
    result = audit_path(LaePipeline.load(Settings(rate=0.6, priors=priors)), path, injections=120)
    assert np.isfinite(result.priors["PRIOR_Z"]).all()
    offsets = abs(result.injections["Z_LYA"][:, None] - [2.5, 4.2])
    assert offsets.min(1).max() <= 0.1001
    assert set(offsets.argmin(1)) == {0, 1}
    assert np.isfinite([result.injections[name] for name in ("SNR", "FLUX_LIMIT")]).all()


def test_lines_far_below_flux_limit_are_injected_however_deep_the_spectra(pipeline, tmp_path):
    flux, ivar = synthetic.make_noise(4)
    path = write_spectra(tmp_path / "coadd-x.fits", flux / 30, ivar * 900, {"TARGETID": 1 + np.arange(4)})
    injections = audit_path(pipeline, path, injections=120).injections
    assert injections["FLUX_LIMIT"].max() < 0.4
    assert np.sum(injections["FLUX"] < 0.5 * injections["FLUX_LIMIT"]) > 5

"""The default model with priors, on simulated programs and on spectra that the simulator did not draw."""

import numpy as np
import pytest

from lae_plugin.constants import C_KMS, CIII, CIV, HEII, LYA, MAX_Z_RANGE, NV, OIII_UV, SKY_NI
from lae_plugin.detect.grid import ARM_SLICES, WAVE
from lae_plugin.detect.prior import make_priors, widen_search_range
from lae_plugin.detect.source_classes import SourceClass
from lae_plugin.training.simulator import FILTER_WIDTH, simulate
from tests.support.spectra import make_line, make_lya_line, make_noisy_spectra, to_array_spectra


def make_filter_priors(centers, rate=0.6):
    priors = make_priors(len(centers), rate)
    priors["PRIOR_FUNCTION"], priors["PRIOR_SIGMA"] = "tophat", FILTER_WIDTH / LYA
    priors["PRIOR_Z"] = np.asarray(centers) / LYA - 1
    widen_search_range(priors)
    return priors


def is_found(predictions, z_lya):
    return (predictions["CLASS"] == "LAE") & (abs(predictions["Z_LYA"] - z_lya) < (1 + z_lya) * 500 / C_KMS)


@pytest.fixture(scope="module")
def pilot(fast):
    centers = np.random.default_rng(0).uniform(4000, 8200, 1500)
    spectra = simulate(len(centers), 3, lae_rate=0.6, z_range=MAX_Z_RANGE, filter_centers=centers)
    predictions = fast.classify(to_array_spectra(spectra), make_filter_priors(centers))
    is_lae = spectra.source_class.numpy() == SourceClass.LAE
    return spectra, predictions, np.where(is_lae, spectra.z_lya.numpy(), np.nan)


def test_a_pilot_program_is_pure_and_reaches_faint_lines(pilot):
    spectra, predictions, z_lya = pilot
    found, snr = is_found(predictions, z_lya), np.where(np.isfinite(z_lya), spectra.snr.numpy(), np.nan)
    assert found.sum() / (predictions["CLASS"] == "LAE").sum() > 0.94
    assert found[(snr > 1.5) & (snr < 2.5)].mean() > 0.55
    assert found[snr > 5].mean() > 0.92


def test_p_lae_is_the_observed_fraction(pilot):
    _, predictions, z_lya = pilot
    is_right = abs(predictions["Z_LYA"] - z_lya) < (1 + z_lya) * 500 / C_KMS
    uncertain = (predictions["P_LAE"] > 0.2) & (predictions["P_LAE"] < 0.95)
    assert uncertain.sum() > 100
    assert is_right[uncertain].mean() == pytest.approx(predictions["P_LAE"][uncertain].mean(), abs=0.1)


def test_redshift_priors_at_a_surveys_rate_lose_no_laes(fast):
    centers = np.random.default_rng(0).uniform(4000, 5300, 400)
    spectra = to_array_spectra(simulate(len(centers), 5, lae_rate=1.0, filter_centers=centers))
    plain, with_priors = (fast.classify(spectra, priors) for priors in (None, make_filter_priors(centers, 0.01)))
    assert (with_priors["CLASS"] == "LAE").sum() > 1.05 * (plain["CLASS"] == "LAE").sum()
    assert (with_priors["CLASS"] == "AGN").mean() < 0.02


@pytest.mark.parametrize(("trough_kms", "tolerance"), [(700, 0.6), (1500, 0.4), (2500, 0.15), (4000, 0.15)])
def test_lya_in_a_damped_trough_is_found_with_its_flux(fast, trough_kms, tolerance):
    """A trough as narrow as the aperture is hidden by the line, and FLUX_ERR allows for it."""
    velocity = (WAVE / 4400 - 1) * C_KMS
    continuum = np.where(velocity < 0, 3, 4) * np.exp(-((trough_kms / np.maximum(abs(velocity + 200), 1)) ** 2))
    prediction = fast.classify(make_noisy_spectra(continuum + make_lya_line(4400, 50), sigma=0.3))[0]
    assert prediction["CLASS"] == "LAE"
    assert prediction["FLUX"] == pytest.approx(50, abs=min(50 * tolerance, float(prediction["FLUX_ERR"])))


@pytest.mark.parametrize("continuum", [1, 2])
def test_flat_flanks_limit_the_flux_that_a_continuum_adds(fast, continuum):
    """Without the flanks, the assumed trough would add 84% and 169%."""
    plain, raised = (
        fast.classify(make_noisy_spectra(level + make_lya_line(4400, 15), sigma=0.1))[0] for level in (0, continuum)
    )
    assert raised["FLUX"] == pytest.approx(plain["FLUX"], rel=0.4)


def test_half_of_the_laes_at_their_flux_limit_are_found(fast):
    centers = np.random.default_rng(0).uniform(4000, 8200, 300)
    priors = make_filter_priors(centers)
    limits = fast.classify(make_noisy_spectra(*np.zeros((300, WAVE.size))), priors)["FLUX_LIMIT"]
    lines = (make_lya_line(center, limit, fwhm=450) for center, limit in zip(centers, limits, strict=True))
    assert 0.35 < is_found(fast.classify(make_noisy_spectra(*lines), priors), centers / LYA - 1).mean() < 0.7


def test_a_faint_line_needs_its_prior_and_a_bright_one_does_not(fast):
    spectra = make_noisy_spectra(*[make_lya_line(4700, 7)] * 40, make_lya_line(4700, 80))
    inside, outside = (fast.classify(spectra, make_filter_priors([center] * 41)) for center in (4650, 5200))
    assert (inside["CLASS"][:40] == "LAE").mean() > 0.7
    assert (outside["CLASS"][:40] == "LAE").mean() < 0.35
    assert is_found(outside, 4700 / LYA - 1)[40]


@pytest.mark.parametrize("center", [5780, 6700, 7560, 8450])
def test_lya_in_a_red_arm_is_found_only_if_the_range_holds_it(fast, center):
    spectra = make_noisy_spectra(make_lya_line(center, 90))
    assert fast.classify(spectra)["CLASS"] == "NONE"
    prediction = fast.classify(spectra, make_priors(1, z_range=MAX_Z_RANGE))[0]
    assert prediction["CLASS"] == "LAE"
    assert LYA * (1 + prediction["Z_LYA"]) == pytest.approx(center, rel=80 / C_KMS)
    assert prediction["FLUX"] == pytest.approx(90, rel=0.2)


def test_rows_with_different_ranges_do_not_affect_each_other(fast):
    centers = [4500, 8000, 6500, 4800]
    spectra, priors = (
        make_noisy_spectra(*(make_lya_line(center, 15) for center in centers)),
        make_filter_priors(centers),
    )
    together = fast.classify(spectra, priors)
    for row in range(4):
        alone = fast.classify(type(spectra)(spectra.flux[[row]], spectra.ivar[[row]]), priors[[row]])
        assert alone["P_LAE"] == pytest.approx(together["P_LAE"][row], abs=1e-4)
        assert alone["FLUX_LIMIT"] == pytest.approx(together["FLUX_LIMIT"][row], rel=1e-4)


def test_the_runner_up_is_the_other_line(fast):
    spectra = make_noisy_spectra(make_lya_line(4560, 14) + make_lya_line(4700, 11), make_lya_line(4700, 80), sigma=0.4)
    two_lines, one_line = fast.classify(spectra, make_filter_priors([4630, 4630]))
    assert sorted(LYA * (1 + np.array([two_lines["Z_LYA"], two_lines["Z_LYA_2"]]))) == pytest.approx(
        [4560, 4700], abs=3
    )
    assert two_lines["P_LAE"] >= two_lines["P_LAE_2"] > 0.01
    assert not one_line["P_LAE_2"] > 0.1
    assert one_line["SOURCE_CLASS"] == "LAE"
    assert one_line["P_SOURCE_CLASS"] == one_line["CLASS_PROBABILITIES"].max() > 0.9


def test_cosmic_tracks_are_not_laes(fast):
    rng, flux = np.random.default_rng(0), np.zeros((400, WAVE.size))
    for row in flux:
        start, charge = rng.integers(100, 2400), rng.lognormal(0, 0.45, rng.integers(3, 12))
        row[start : start + len(charge)] = 0.5 * 5 * 6 ** rng.random() * charge / charge.max()
    predictions = fast.classify(make_noisy_spectra(*flux))
    assert (predictions["CLASS"] == "LAE").mean() <= 0.01
    assert (predictions["SOURCE_CLASS"] == "TRACK").mean() > 0.7


@pytest.mark.parametrize(
    "lines", [{SKY_NI[0]: 0.62, SKY_NI[1]: 0.38}, {4359.6: 1}, {5462.3: 1}, {4980: 0.4, 4984.2: 0.6}]
)
def test_sky_residuals_are_not_laes(fast, lines):
    residual = sum(make_line(wave, flux, 40, 40) for wave, flux in lines.items())
    predictions = fast.classify(make_noisy_spectra(*np.geomspace(5, 40, 50)[:, None] * residual))
    assert not (predictions["CLASS"] == "LAE").any()


def test_a_masked_core_does_not_hide_a_line(fast):
    pixels = np.arange(300, 2300, 50)
    spectra = make_noisy_spectra(*(make_lya_line(WAVE[pixel] + 0.4, 50, fwhm=400) for pixel in pixels))
    spectra.ivar[np.arange(len(pixels))[:, None], pixels[:, None] + [0, 1]] = 0
    assert is_found(fast.classify(spectra), WAVE[pixels] / LYA - 1).all()


@pytest.mark.parametrize("arms", ["R", "Z", "RZ"])
def test_a_bright_lae_survives_missing_arms(fast, arms):
    spectra = make_noisy_spectra(make_lya_line(5043, 70, fwhm=400))
    for arm in arms:
        spectra.ivar[:, ARM_SLICES[arm]] = 0
    assert fast.classify(spectra)["CLASS"] == "LAE"


@pytest.mark.parametrize("other_peaks", [{-1200: 0.4}, {-700: 0.35, -330: 0.4}], ids=["wide", "triple"])
def test_the_red_peak_of_a_complex_profile_gives_the_redshift(fast, other_peaks):
    blue = sum(make_line(4600 * (1 + kms / C_KMS), 100 * flux, 100, 70) for kms, flux in other_peaks.items())
    prediction = fast.classify(make_noisy_spectra(make_lya_line(4600, 100, fwhm=250) + blue))[0]
    assert prediction["CLASS"] == "LAE"
    assert LYA * (1 + prediction["Z_LYA"]) == pytest.approx(4600, rel=80 / C_KMS)


def test_narrow_civ_is_a_dwarfs_and_broad_civ_with_nv_an_agns(fast):
    def add_lines(ratios, sigma_kms, stretch):
        return sum(make_line(rest * stretch, 200 * ratio, sigma_kms, sigma_kms) for rest, ratio in ratios.items())

    nebular = {CIV[0]: 0.15, CIV[1]: 0.1, OIII_UV[0]: 0.03, OIII_UV[1]: 0.08, CIII[0]: 0.07, CIII[1]: 0.05, HEII: 0.03}
    dwarf = make_lya_line(4400, 200) + add_lines(nebular, 55, 4400 / LYA * (1 - 200 / C_KMS))
    agn = add_lines({LYA: 1, NV[0]: 0.1, CIV[0]: 0.15, CIV[1]: 0.1, HEII: 0.12, CIII[1]: 0.08}, 300, 4400 / LYA)
    predictions = fast.classify(make_noisy_spectra(dwarf, agn))
    assert list(predictions["CLASS"]) == ["LAE", "AGN"]
    assert predictions["CIV_RATIO"] == pytest.approx([0.25, 0.25], abs=0.05)


def test_civ_ratio_is_small_or_nan_at_low_equivalent_width(fast):
    spectra = simulate(400, 4, lae_rate=1.0)
    ratio = fast.classify(to_array_spectra(spectra))["CIV_RATIO"]
    assert np.isfinite(ratio).sum() > 100
    assert np.nanmin(ratio) > -0.3
    assert np.nanmax(ratio) < 0.8


def test_civ_beyond_any_dwarfs_makes_an_agn_however_narrow(fast):
    spectra = make_noisy_spectra(make_line(4400, 150) + make_line(4400 * np.mean(CIV) / LYA, 110, 100, 100))
    assert fast.classify(spectra)["CLASS"] == "AGN"

import numpy as np
import pytest
from astropy import units
from astropy.table import Table
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter1d
from scipy.stats import expon, norm, skewnorm, spearmanr

from lae_plugin.constants import C_KMS, LYA
from lae_plugin.forest import fit_lya, measure_ew
from redrock_hooks.errors import InputError, UsageError

Z = 3.0
CENTER = LYA * (1 + Z)
WAVE = np.arange(4500, 5300, 2.5)
CONTINUUM = 1e-19
ERROR = np.full(len(WAVE), 0.2 * CONTINUUM)
PROFILES = {  # of the velocity in km/s
    "skewed": lambda velocity: skewnorm.pdf(velocity, 8, 50, 350),
    "red wing": lambda velocity: expon.pdf(velocity, 100, 300),
    "close peaks": lambda velocity: (
        0.3 * skewnorm.pdf(velocity, -4, -200, 180) + 0.7 * skewnorm.pdf(velocity, 4, 150, 220)
    ),
    "distant peaks": lambda velocity: 0.3 * norm.pdf(velocity, -500, 100) + 0.7 * skewnorm.pdf(velocity, 4, 350, 250),
}


def make_spectrum(ew, shift=0.0, sigma=6.0, blue=1.0):
    return CONTINUUM * (np.where(CENTER + shift > WAVE, blue, 1) + ew * (1 + Z) * norm.pdf(WAVE, CENTER + shift, sigma))


def make_asymmetric_spectrum(ew, profile, resolution):
    """Wavelengths, three to a resolution element, and the flux on a red continuum of 1 and a blue one of 0.5."""
    velocity = np.arange(-20_000, 20_000, 10.0)
    wave, line = CENTER * (1 + velocity / C_KMS), PROFILES[profile](velocity)
    flux = np.where(velocity > 0, 1, 0.5) + ew * (1 + Z) * line / np.trapezoid(line, wave)
    fwhm = C_KMS / resolution / 10
    return wave[:: round(fwhm / 3)], gaussian_filter1d(flux, fwhm / 2.355)[:: round(fwhm / 3)]


@given(st.floats(2, 200) | st.floats(-4, -1), st.floats(-20, 20), st.floats(3, 30))
def test_a_line_in_emission_or_absorption_is_recovered(ew, shift, sigma):
    fit = fit_lya(WAVE, make_spectrum(ew, shift, sigma), ERROR, Z)
    assert fit.ew == pytest.approx(ew, rel=1e-3)
    assert fit.flux / CONTINUUM == pytest.approx(ew * (1 + Z), rel=1e-3)
    assert fit.centre == pytest.approx(CENTER + shift, abs=0.05)


def test_errors_match_the_scatter_and_the_break_adds_no_bias():
    rng = np.random.default_rng(0)
    fits = [fit_lya(WAVE, rng.normal(make_spectrum(25, blue=0.4), ERROR), ERROR, Z) for _ in range(100)]
    pulls = np.array([[(f.ew - 25) / f.ew_err, (f.flux - 100 * CONTINUUM) / f.flux_err] for f in fits])
    assert pulls.mean(axis=0) == pytest.approx([0, 0], abs=0.35)
    assert pulls.std(axis=0) == pytest.approx([1, 1], abs=0.2)


@pytest.mark.parametrize("resolution", [600, 3000])
@pytest.mark.parametrize("profile", PROFILES)
def test_a_skewed_or_double_peaked_line_is_recovered(profile, resolution):
    wave, flux = make_asymmetric_spectrum(60, profile, resolution)
    assert fit_lya(wave, flux, np.full(len(wave), 0.3), Z).ew == pytest.approx(60, rel=0.035)


def test_errors_match_the_scatter_of_a_double_peaked_line():
    wave, flux = make_asymmetric_spectrum(60, "distant peaks", 600)
    rng, error = np.random.default_rng(0), np.full(len(wave), 0.5)
    fits = [fit_lya(wave, rng.normal(flux, error), error, Z) for _ in range(100)]
    assert np.mean([fit.ew for fit in fits]) == pytest.approx(60, rel=0.03)
    assert np.std([(fit.flux - 60 * (1 + Z)) / fit.flux_err for fit in fits]) == pytest.approx(1, abs=0.2)


def test_underestimated_errors_add_no_flux_to_a_gaussian_line():
    rng = np.random.default_rng(0)
    fits = [fit_lya(WAVE, rng.normal(make_spectrum(10), ERROR), ERROR / 3, Z) for _ in range(50)]
    assert np.mean([fit.ew for fit in fits]) == pytest.approx(10, rel=0.02)


def test_a_short_spectrum_that_starts_in_the_line_is_fitted():
    rows = (WAVE > CENTER - 10) & (WAVE < CENTER + 48)
    assert fit_lya(WAVE[rows], make_spectrum(25)[rows], ERROR[rows], Z).ew == pytest.approx(25, rel=1e-3)


def test_without_a_continuum_the_width_is_only_a_limit():
    fit = fit_lya(WAVE, make_spectrum(25) - CONTINUUM, ERROR, Z)
    assert np.isnan(fit.ew) and fit.ew_lower_limit > 100
    assert fit.flux / CONTINUUM == pytest.approx(100, rel=1e-3)


def test_bad_pixels_and_their_order_do_not_matter():
    flux, error = make_spectrum(25), ERROR.copy()
    flux[[143, 160, 170, 180]], error[[170, 180]] = [np.nan, -99, 5, 5], [0, np.inf]
    assert fit_lya(WAVE[::-1], flux[::-1], error[::-1], Z).ew == pytest.approx(25, rel=1e-3)


def test_an_archive_spectrum_of_one_row_in_nanometers_is_read(tmp_path):
    table = Table({"WAVE": [WAVE / 10] * units.nm, "FLUX": [make_spectrum(25)], "ERR": [ERROR]})
    table.write(tmp_path / "eso.fits")
    assert measure_ew(tmp_path / "eso.fits", Z)["ew"][0] == pytest.approx(25, rel=1e-3)


def test_a_spectrum_that_cannot_be_fitted_is_rejected_with_the_cause():
    table = Table({"wave": WAVE, "flux": make_spectrum(25), "error": ERROR})
    with pytest.raises(UsageError, match="--z"):
        measure_ew(table)
    with pytest.raises(InputError, match=r"at Lya \(7294 A\).*covers 4500"):
        measure_ew(table, 5)
    with pytest.raises(InputError, match="no column error"):
        measure_ew(table["wave", "flux"], Z)
    table["flux"].unit = units.uJy
    with pytest.raises(InputError, match="per unit wavelength"):
        measure_ew(table, Z)


def test_the_error_is_converted_to_the_unit_of_the_flux():
    unit = units.Unit("erg / (s cm2 Angstrom)")
    table = Table({"wave": WAVE, "flux": make_spectrum(25) * unit, "error": ERROR * unit})
    expected = measure_ew(table, Z)["ew_err"][0]
    table["flux"] = table["flux"].to(1e-17 * unit)
    assert measure_ew(table, Z)["ew_err"][0] == pytest.approx(expected, rel=1e-3)
    table["error"].unit = units.s
    with pytest.raises(InputError, match="not convertible"):
        measure_ew(table, Z)


def test_a_bad_spectrum_in_a_list_fails_alone(tmp_path):
    Table({"wave": WAVE, "flux": make_spectrum(25), "error": ERROR}).write(tmp_path / "a.csv")
    (tmp_path / "list.csv").write_text("File,Z,name\ngone.csv,3,01\na.csv,3,02\na.csv,-99,03\n")
    result = measure_ew(tmp_path / "list.csv")
    np.testing.assert_allclose(result["ew"], [np.nan, 25, np.nan], rtol=1e-3)
    assert [problem.rpartition(": ")[2] for problem in result["problem"]] == [
        "no such file",
        "",
        "its redshift is missing from the list",
    ]
    assert list(result["name"]) == ["01", "02", "03"]
    with pytest.raises(UsageError, match="is an input"):
        measure_ew(tmp_path / "list.csv", output=tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("header", "last_row"),
    [
        ("wave,flux,error", ""),
        ("wave,flux,error", "4900,nan,1"),
        ("wave,flux,error", "4900,,1"),
        ("wave,flux,error", "4900,1_0,1"),
        ("wave,flux,error", "4900,1"),
        ("\ufeffWave,Flux,Error", "# a comment"),
        ("wave,flux,flux", ""),
        ("wave,flux", ""),
        ("wave,flux,error,mask", ""),
        ("wave,flux,weight", ""),
    ],
)
def test_a_spectrum_gives_the_same_fit_or_error_in_a_list_as_alone(tmp_path, header, last_row):
    path = tmp_path / "a.csv"
    pixels = np.column_stack([WAVE, make_spectrum(25), ERROR])
    np.savetxt(path, pixels, delimiter=",", header=header, footer=last_row, comments="", encoding="utf-8")
    row = measure_ew(Table({"file": [str(path)]}), Z)[0]
    try:
        assert row["ew"] == measure_ew(path, Z)["ew"][0]
    except InputError as error:
        assert row["problem"] == str(error)


def test_strong_vandels_lines_agree_with_a_sum_of_their_pixels(shared):
    """The reference fits no profile: rest-frame 1210 to 1222 A, over the mean continuum at 1225 to 1290 A."""
    result = measure_ew(shared / "real/vandels/index.csv")
    strong, expected = result[result["ew_lya"] > 40], []
    for row in strong:
        wave, flux, _ = np.loadtxt(shared / "real/vandels" / row["file"], delimiter=",", skiprows=1, unpack=True)
        wave /= 1 + row["z"]
        blue, red = flux[wave < 1205].mean(), flux[(wave > 1225) & (wave < 1290)].mean()
        excess = (flux - np.where(wave > LYA, red, blue)) * np.gradient(wave)
        expected.append(excess[(wave > 1210) & (wave < 1222)].sum() / red)
    assert np.median(strong["ew"] / expected) == pytest.approx(1, abs=0.03)
    assert np.median(expected / strong["ew_lya"]) == pytest.approx(0.75, abs=0.01)


def test_vandels_widths_agree_with_the_published_ones(shared):
    result = measure_ew(shared / "real/vandels/index.csv")
    measured, published = result["ew"].data, result["ew_lya"].data
    assert 0.85 <= np.median(measured / published) <= 1.15
    assert spearmanr(measured, published)[0] >= 0.85
    assert np.mean((measured >= 20) == (published >= 20)) >= 0.88

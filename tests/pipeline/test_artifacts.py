"""The artifacts of real productions give a correct or a flagged row, and never a false LAE."""

import numpy as np
import pytest

from lae_plugin import classify
from lae_plugin.constants import C_KMS, OII
from lae_plugin.detect.grid import ARM_SLICES, WAVE
from lae_plugin.detect.verdicts import Flag
from tests.support.spectra import SIGMA, compute_z_lya, make_desispec_spectra, make_lya_line, make_noise

N = 60
CENTERS = np.linspace(3750, 5450, N)
BLUE = ARM_SLICES["B"]


def add_cosmic_ray(flux, ivar, rng):
    pixel = rng.integers(BLUE.stop - 2)
    flux[pixel : pixel + 2] += SIGMA * 10 ** rng.uniform(0.8, 3) * np.array([1, rng.uniform(0, 0.7)])


def add_bad_column(flux, ivar, rng):
    start = rng.integers(BLUE.stop - 600)
    flux[start : start + rng.integers(40, 600)] += SIGMA * rng.choice([-1, 1]) * 10 ** rng.uniform(0, 1.5)


def add_partly_masked_column(flux, ivar, rng):
    start, length = rng.integers(BLUE.stop - 200), rng.integers(10, 200)
    flux[start : start + length + 1] += SIGMA * 10 ** rng.uniform(0.5, 2)
    ivar[start : start + length] = 0


def add_sky_residuals(flux, ivar, rng):
    flux += make_lya_line(5578.9, rng.normal(0, 30), 10, 0.5)
    joins = ((WAVE > 5740) & (WAVE < 5820)) | ((WAVE > 7500) & (WAVE < 7640))
    flux[joins] += SIGMA * (rng.normal(0, 3) + rng.normal(0, 5, joins.sum()))


def add_calibration_dip(flux, ivar, rng, continuum=0.3):
    dip = np.exp(-0.5 * ((WAVE - rng.uniform(4360, 4440)) / rng.uniform(20, 50)) ** 2)
    flux += continuum * (1 - rng.uniform(0.1, 0.4) * dip)


def add_calibration_dip_in_bright_target(flux, ivar, rng):
    add_calibration_dip(flux, ivar, rng, SIGMA * 10 ** rng.uniform(0, 1.7))


def add_oversubtracted_sky(flux, ivar, rng):
    flux -= 0.1 + SIGMA * rng.uniform(0, 0.4)


def understate_noise(flux, ivar, rng):
    ivar *= rng.uniform(1.3, 3) ** 2


def add_correlated_residuals(flux, ivar, rng):
    flux += SIGMA * rng.uniform(0.5, 1.5) * np.convolve(rng.normal(size=WAVE.size), np.full(9, 1 / 3), "same")


def add_nonfinite_values(flux, ivar, rng):
    for pixels in flux, ivar:
        pixels[rng.integers(WAVE.size, size=40)] = rng.choice([np.nan, np.inf, -np.inf], 40)
        pixels[(start := rng.integers(BLUE.stop)) : start + 8] = rng.choice([np.nan, np.inf, -np.inf])


def add_negative_ivar(flux, ivar, rng):
    bad = abs(WAVE - (center := rng.uniform(3700, 5500))) < 10
    flux[bad] -= make_lya_line(center)[bad]
    ivar[bad] *= -1


def add_negative_flux(flux, ivar, rng):
    flux -= rng.uniform(0, 2) + make_lya_line(rng.uniform(3700, 5500), 10 ** rng.uniform(1, 3))


def add_outlier_pixel(flux, ivar, rng):
    (flux if rng.random() < 0.5 else ivar)[rng.integers(BLUE.stop)] = 10 ** rng.uniform(6, 38)


def add_dead_amplifier(flux, ivar, rng):
    half = slice(0, 1400) if rng.random() < 0.5 else slice(1400, BLUE.stop)
    flux += 1
    flux[half], ivar[half] = 1e3, 0


# These leave an LAE detectable.
MILD = [
    add_cosmic_ray,
    add_partly_masked_column,
    add_sky_residuals,
    add_calibration_dip,
    add_oversubtracted_sky,
    understate_noise,
]
MILD += [add_correlated_residuals, add_nonfinite_values, add_negative_ivar]
# These may hide it, or make the spectrum unlike a galaxy's.
SEVERE = [
    add_bad_column,
    add_calibration_dip_in_bright_target,
    add_negative_flux,
    add_outlier_pixel,
    add_dead_amplifier,
]
ARTIFACTS = MILD + SEVERE


def make_laes(flux=40.0):
    blank, ivar = make_noise(N)
    return blank + np.array([make_lya_line(center, flux) for center in CENTERS], "f4"), ivar


def classify_with_artifact(add_artifact, flux, ivar):
    rng = np.random.default_rng(1)
    for row in zip(flux, ivar, strict=True):
        add_artifact(*row, rng)
    return classify(make_desispec_spectra(flux, ivar))


def is_recovered(table):
    return (table["CLASS"] == "LAE") & (abs((1 + table["Z_LYA"]) / (1 + compute_z_lya(CENTERS)) - 1) < 300 / C_KMS)


def test_clean_laes_are_found_without_flags():
    table = classify(make_desispec_spectra(*make_laes()))
    assert is_recovered(table).all() and not table["FLAGS"].any()


@pytest.mark.parametrize("add_artifact", ARTIFACTS)
def test_an_artifact_alone_is_no_lae(add_artifact):
    table = classify_with_artifact(add_artifact, *make_noise(N))
    assert not np.isin(table["CLASS"], ["LAE", "AGN"]).any()
    assert (table["P_LAE"] <= 0.5).all()


@pytest.mark.parametrize("add_artifact", ARTIFACTS)
def test_an_artifact_moves_no_lae_and_a_mild_one_hides_few(add_artifact):
    table = classify_with_artifact(add_artifact, *make_laes())
    assert not ((table["CLASS"] == "LAE") & ~is_recovered(table) & (table["FLAGS"] == 0)).any()
    assert is_recovered(table).mean() > 0.75 or add_artifact in SEVERE


def test_a_spectrum_without_usable_data_is_skipped_whatever_its_status_says():
    flux, ivar = (pixels[:6] for pixels in make_laes())
    mask = np.zeros(flux.shape, "u4")
    mask[0], ivar[1], flux[2], flux[3], ivar[4] = 1, 0, 0, np.nan, -1
    table = classify(make_desispec_spectra(flux, ivar, mask=mask, COADD_FIBERSTATUS=[0] * 6))
    assert list(table["CLASS"]) == ["SKIPPED"] * 5 + ["LAE"]
    assert list(table["FLAGS"]) == [Flag.NO_DATA] * 5 + [0]


def test_a_masked_line_is_no_lae():
    flux, ivar = make_laes()
    mask = (abs(WAVE - CENTERS[:, None]) < 15).astype("u4")
    assert "LAE" not in classify(make_desispec_spectra(flux, ivar, mask=mask))["CLASS"]


def test_without_the_blue_camera_every_row_is_skipped():
    table = classify(make_desispec_spectra(*make_laes(), arms="RZ"))
    assert set(table["CLASS"]) == {"SKIPPED"} and set(table["FLAGS"]) == {Flag.NO_DATA}


@pytest.mark.parametrize("arms", ["B", "BR", "BZ"])
def test_without_a_redder_camera_lines_are_flagged_and_a_doublet_is_no_lae(arms):
    table = classify(make_desispec_spectra(*make_laes(), arms=arms))
    assert is_recovered(table).mean() > 0.5 and (table["FLAGS"] == Flag.MISSING_ARM).all()
    flux, ivar = make_noise(N)
    for rest, line_flux in zip(OII, (17, 23), strict=True):
        flux += [make_lya_line(center * rest / OII[0], line_flux, 80, 0.5) for center in CENTERS]
    assert "LAE" not in classify(make_desispec_spectra(flux, ivar, arms=arms))["CLASS"]


def test_a_targetid_that_occurs_twice_is_flagged_and_each_row_is_classified_alone():
    flux, ivar = make_noise(3)
    flux[2] += make_lya_line(4500)
    table = classify(make_desispec_spectra(flux, ivar, TARGETID=[7, 8, 7]))
    assert list(table["CLASS"]) == ["NONE", "NONE", "LAE"]
    assert list(table["FLAGS"]) == [Flag.DUPLICATE, 0, Flag.DUPLICATE]


@pytest.mark.parametrize("line_flux", [10, 40])
def test_stray_light_in_two_per_cent_of_the_fibers_is_flagged_and_real_laes_stay(line_flux):
    flux, ivar = make_noise(500)
    flux[:N] = make_laes()[0]
    flux[-10:] += make_lya_line(4714, line_flux)
    table = classify(make_desispec_spectra(flux, ivar))
    assert is_recovered(table[:N]).all()
    assert "LAE" not in table["CLASS"][N:] and not table["P_LAE"][-10:].any()
    assert (table["FLAGS"][-10:] == Flag.PILE_UP).all()


def test_sky_fibers_and_spectra_with_a_stronger_line_count_toward_stray_light():
    flux, ivar = make_noise(N)
    flux[:4] = make_laes(200)[0][:4]
    flux[:11] += make_lya_line(4714, 15)
    table = classify(make_desispec_spectra(flux, ivar, OBJTYPE=["TGT"] * 7 + ["SKY"] * (N - 7)))
    assert list(table["FLAGS"][4:7]) == [Flag.PILE_UP] * 3


def test_a_narrow_band_program_keeps_its_laes():
    rng = np.random.default_rng(0)
    centers = np.r_[rng.uniform(4977, 5052, 200), rng.normal(5010, 4, 60), rng.normal(5035, 3, 40)]
    flux, ivar = make_noise(centers.size)
    table = classify(make_desispec_spectra(flux + [make_lya_line(center) for center in centers], ivar), rate=0.5)
    assert set(table["CLASS"]) == {"LAE"}


def test_copies_of_one_lae_are_not_stray_light():
    flux, ivar = (np.repeat(pixels[:1], 30, axis=0) for pixels in make_laes())
    assert set(classify(make_desispec_spectra(flux, ivar))["CLASS"]) == {"LAE"}


@pytest.mark.parametrize("center", [6650, 8150])
def test_stray_light_is_vetoed_and_a_galaxy_group_stays_in_the_red_arms(center):
    flux, ivar = make_noise(22)
    members = (center + 300) * (1 + np.linspace(-250, 250, 12) / C_KMS)
    flux += [make_lya_line(wave, 30) for wave in [*members, *[center] * 10]]
    table = classify(make_desispec_spectra(flux, ivar), z_range=(1.97, 6), rate=0.5)
    assert list(table["FLAGS"] == Flag.PILE_UP) == [False] * 12 + [True] * 10
    assert (table["CLASS"][:12] == "LAE").sum() >= 10 and "LAE" not in table["CLASS"][12:]

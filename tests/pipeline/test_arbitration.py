"""Redrock's fit stays if the spectrum supports it apart from the detected line."""

import fitsio
import numpy as np
import pytest
from astropy.table import Table

import lae_plugin
from lae_plugin.constants import CAII, CIV, HALPHA, HBETA, HDELTA, HEII, HGAMMA, LYA, LYMAN_LIMIT, MGII, OII, OIII
from lae_plugin.detect.grid import WAVE
from lae_plugin.detect.verdicts import Flag
from lae_plugin.pipeline.arbitration import is_redrock_supported
from lae_plugin.sidecar import read_sidecar
from lae_plugin.spectral_model.pixels import FittedPixels
from lae_plugin.training.mock import write_mock
from redrock_hooks.io.coadd import Coadd
from redrock_hooks.io.redrock import read_redrock
from tests.support.spectra import SIGMA, add_noise, compute_z_lya, make_desispec_spectra, make_line, make_lya_line

LINE_FLUX = 30.0
CENTERS = np.linspace(3700, 8400, 40)  # of the detected line: in every arm


def make_lines(z, sigma_kms, fluxes):
    return sum(make_line(rest * (1 + z), flux, sigma_kms, sigma_kms) for rest, flux in fluxes.items())


def make_plain_lae(center, flux=LINE_FLUX, ew=25.0, slope=-1.5, civ_ratio=0.1):
    z = compute_z_lya(center)
    rest = WAVE / (1 + z)
    transmission = np.select([rest < LYMAN_LIMIT, rest < LYA], [0, np.exp(-0.0018 * (WAVE / LYA) ** 3.92)], 1)
    absorption = 1 - make_lines(z, 250, dict.fromkeys([1260.4, 1303.3, 1334.5, 1393.8, 1526.7], 1.5 * (1 + z)))
    continuum = flux / (ew * (1 + z)) * (rest / LYA) ** slope * transmission * absorption
    nebular = make_lines(z, 80, {CIV[0]: civ_ratio * flux, HEII: 0.05 * flux, 1908.7: 0.08 * flux})
    return make_lya_line(center, flux) + make_lya_line(center * 0.998, 0.3 * flux) + continuum + nebular


def make_elg(z):
    return 0.1 + make_lines(z, 60, {OII[0]: 6, OII[1]: 8, OIII[1]: 6})


def make_lrg(z):
    rest = WAVE / (1 + z)
    absorption = 1 - make_lines(z, 400, dict.fromkeys(CAII, 8 * (1 + z)))
    return 0.8 * np.interp(rest, [2500, 3200, 3950, 4050, 5000], [0.04, 0.25, 0.45, 0.85, 1]) * absorption


def make_bright_galaxy(z):
    return 3 + make_lines(z, 80, {OII[0]: 15, OII[1]: 15, HBETA: 10, HALPHA: 40})


def make_blue_star(z):
    return 2 * (WAVE / 4500) ** -2.5 * (1 - make_lines(z, 400, dict.fromkeys([HDELTA, HGAMMA, HBETA, HALPHA], 6)))


def make_m_dwarf(z):
    return 1.5 * (WAVE / 8000) ** 4


def make_quasar(z):
    ews = {LYA: 90, CIV[0]: 35, 1908.7: 22, MGII[0]: 40}
    return 0.6 * (WAVE / 4500) ** -1.5 * (1 + make_lines(z, 2000, {rest: ew * (1 + z) for rest, ew in ews.items()}))


def arbitrate(
    flux, centers, z, *, line_flux=LINE_FLUX, zwarn=0, spectype="GALAXY", sigma=SIGMA, arms="BRZ", ivar_scale=1
):
    flux, ivar = add_noise(np.array(flux), sigma)
    pixels = FittedPixels.read(Coadd.from_desispec(make_desispec_spectra(flux, ivar * ivar_scale, arms)))
    laes = np.rec.fromarrays(np.broadcast_arrays(compute_z_lya(centers), line_flux), names="Z_LYA,FLUX")
    rows = np.rec.fromarrays(np.broadcast_arrays(z, zwarn, spectype, centers)[:3], names="Z,ZWARN,SPECTYPE")
    return is_redrock_supported(pixels, laes, rows)


@pytest.mark.parametrize("make_feature", [make_plain_lae, lambda center: make_line(center, LINE_FLUX, 60, 60)])
@pytest.mark.parametrize(
    ("make_host", "z_range"),
    [
        (make_elg, (0.6, 1.6)),
        (make_lrg, (0.4, 1.0)),
        (make_bright_galaxy, (0.03, 0.4)),
        (make_blue_star, (0, 0)),
        (make_m_dwarf, (0, 0)),
        (make_quasar, (1.0, 3.5)),
    ],
)
def test_a_hosts_fit_stays_behind_an_lae_or_an_artifact_in_any_arm(make_host, z_range, make_feature):
    z = np.random.default_rng(0).uniform(*z_range, CENTERS.size)
    flux = [make_host(host_z) + make_feature(center) for host_z, center in zip(z, CENTERS, strict=True)]
    is_kept = arbitrate(flux, CENTERS, z, spectype="GALAXY" if z.any() else "STAR")
    assert is_kept.sum() >= CENTERS.size - 2  # the host's line can lie under the other


@pytest.mark.parametrize("line_flux", [6, 30, 600])
@pytest.mark.parametrize("slope", [-2.8, 0])
def test_a_plain_lae_supports_no_other_identification_of_its_line_and_no_random_redshift(line_flux, slope):
    flux = [make_plain_lae(center, line_flux, slope=slope) for center in CENTERS]
    identifications = [
        CENTERS / rest - 1 for rest in (LYA, CIV[0], 1908.7, MGII[0], *OII, 4000, HBETA, OIII[1], HALPHA)
    ]
    for z in *identifications, *np.random.default_rng(0).uniform(0, 1.7, (6, CENTERS.size)):
        assert not arbitrate(flux, CENTERS, z, line_flux=line_flux).any()


@pytest.mark.parametrize("rest_wave", [CIV[0], HEII, 1908.7, LYA * 0.998])
def test_an_laes_weaker_line_does_not_support_a_fit_that_takes_it_for_oii(rest_wave):
    flux = [make_plain_lae(center, 300, civ_ratio=0.15) for center in CENTERS]
    assert not arbitrate(flux, CENTERS, rest_wave * CENTERS / LYA / np.mean(OII) - 1, line_flux=300).any()


def test_a_quasar_at_the_lines_own_redshift_stays_for_its_broad_lines():
    centers = CENTERS[5:15]
    flux = [make_quasar(compute_z_lya(center)) + make_lya_line(center, LINE_FLUX) for center in centers]
    assert arbitrate(flux, centers, compute_z_lya(centers)).all()


def test_a_fit_of_another_lya_emitter_stays():
    flux = [make_plain_lae(6700) + make_line(center, LINE_FLUX, 60, 60) for center in CENTERS[:15]]
    assert arbitrate(flux, CENTERS[:15], compute_z_lya(6700) - 0.004).all()


def test_flux_below_the_lyman_limit_keeps_any_fit_but_a_sky_offset_does_not():
    centers = CENTERS[CENTERS > 5600]
    flux = np.array([make_plain_lae(center) for center in centers])
    assert arbitrate(flux + 0.45, centers, 0.9, zwarn=4).all()
    for offset in 0.08, -0.2, 0.1 * (WAVE > 7520), -0.2 * (WAVE < 5800):
        assert not arbitrate(flux + offset, centers, 0.9, sigma=0.1).any()


def test_a_lyman_break_galaxy_with_weak_lya_is_replaced():
    flux = [make_plain_lae(center, 3, ew=3, civ_ratio=0) for center in CENTERS]
    assert not arbitrate(flux, CENTERS, 0.3, line_flux=3, sigma=0.1).any()
    lensed = 20 * np.array(flux[:12])
    assert not arbitrate(lensed, CENTERS[:12], 0.3, line_flux=60).any()


def test_a_cosmic_ray_that_redrock_took_for_oii_is_no_support():
    flux = np.array([make_plain_lae(center) for center in CENTERS[:15]])
    flux[:, 6000] += 60 * SIGMA
    assert not arbitrate(flux, CENTERS[:15], WAVE[6000] / OII[1] - 1).any()


@pytest.mark.parametrize("rest_wave", [np.mean(OII), OIII[1], HALPHA])
@pytest.mark.parametrize(("pixel_count", "significance", "max_kept"), [(2, 25, 3), (2, 60, 0), (3, 200, 0)])
def test_a_cosmic_ray_on_which_redrock_centered_a_line_is_no_support(rest_wave, pixel_count, significance, max_kept):
    """Noise can supply the companions of a weak hit, and the fit then stays."""
    flux, hit = np.array([make_plain_lae(center) for center in CENTERS[:15]]), slice(6000, 6000 + pixel_count)
    flux[:, hit] += significance * SIGMA
    assert arbitrate(flux, CENTERS[:15], WAVE[hit].mean() / rest_wave - 1).sum() <= max_kept


@pytest.mark.parametrize("halpha_flux", [10, 30, 300])
def test_a_dwarf_without_a_continuum_stays_for_its_balmer_lines_alone(halpha_flux):
    host = make_lines(0.2, 50, {HALPHA: halpha_flux, HBETA: halpha_flux / 4})
    assert arbitrate([host + make_plain_lae(center) for center in CENTERS[:15]], CENTERS[:15], 0.2).all()


def test_understated_noise_missing_arms_and_invalid_redshifts_are_no_support():
    flux, z = [make_plain_lae(center) for center in CENTERS], np.linspace(0, 1.6, CENTERS.size)
    assert not arbitrate(flux, CENTERS, z, ivar_scale=16).any()
    assert not arbitrate(flux, CENTERS, z, ivar_scale=0).any()
    assert not any(arbitrate(flux, CENTERS, z, arms=arms).any() for arms in ("B", "RZ", "BZ"))
    assert not arbitrate(flux, CENTERS, np.resize([np.nan, np.inf, -1, 1e30, -99], CENTERS.size)).any()


def test_a_kept_row_is_unchanged_and_its_detection_is_flagged_in_every_interface(tmp_path):
    (coadd,) = write_mock(tmp_path / "mock", 3, lae_rate=0)
    flux = [make_plain_lae(center, 60) for center in (4300, 4500, 4700)] + np.outer([0, 1, 0], make_elg(0.9))
    spectra = make_desispec_spectra(*add_noise(flux, SIGMA), TARGETID=fitsio.read(coadd, "FIBERMAP")["TARGETID"])
    with fitsio.FITS(coadd, "rw") as hdus, fitsio.FITS(str(coadd).replace("coadd-", "redrock-"), "rw") as redrock:
        for band in "brz":
            for name, image in ("FLUX", spectra.flux), ("IVAR", spectra.ivar):
                hdus[f"{band.upper()}_{name}"].write(image[band])
        rows = redrock["REDSHIFTS"].read()
        rows["Z"], rows["ZWARN"], rows["SPECTYPE"] = 0.9, 0, "GALAXY"
        redrock["REDSHIFTS"].write(rows)
    summary = lae_plugin.run(coadd, tmp_path / "out")
    sidecar = read_sidecar(*(tmp_path / "out").rglob("lae-*.fits"))
    output = read_redrock(sidecar.redrock)
    assert (summary.counts["LAE"], summary.counts["kept Redrock's fit"]) == (3, 1)
    assert list(output.redshifts["SPECTYPE"]) == ["LAE", "GALAXY", "LAE"]
    assert output.redshifts[1].tobytes() == output.original[1].tobytes()
    assert output.redshifts["DELTACHI2"][[0, 2]].min() > 1000
    spectra.redshifts = Table(rows)[::-1]
    for table in sidecar.table, lae_plugin.classify(coadd), lae_plugin.classify(spectra):
        assert list(table["CLASS"]) == ["LAE"] * 3
        assert list(table["FLAGS"] & Flag.KEPT_REDROCK > 0) == [False, True, False]

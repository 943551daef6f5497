import fitsio
import healpy
import numpy as np
import pytest
from desispec.io import read_spectra
from redrock.priors import Priors

from lae_plugin.cli import main
from lae_plugin.constants import LYA
from lae_plugin.training.mock import write_mock
from lae_plugin.zcatalog import augment_zcatalog


@pytest.fixture(scope="module")
def mock(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mock")
    return directory, write_mock(directory, 70, seed=1, per_file=40)


def test_truth_has_a_row_for_each_spectrum_of_each_file(mock):
    directory, coadds = mock
    ids = [fitsio.read(coadd, "FIBERMAP")["TARGETID"] for coadd in coadds]
    truth = fitsio.read(directory / "truth.fits", "TRUTH")
    assert [len(part) for part in ids] == [40, 30]
    assert np.array_equal(truth["TARGETID"], np.concatenate(ids))
    assert len(set(truth["TARGETID"])) == 70
    assert truth.dtype.names == ("TARGETID", "KIND", "Z", "Z_LYA", "FLUX", "SNR", "FWHM")


def test_desispec_reads_the_files_and_the_lines_are_where_the_truth_says(mock):
    directory, coadds = mock
    spectra = read_spectra(coadds[0], return_redshifts=True)
    truth = fitsio.read(directory / "truth.fits")[:40]
    assert np.isfinite(spectra.redshifts["Z"]).all()
    assert np.allclose(spectra.resolution_data["b"].sum(axis=1), 1, atol=1e-5)
    pixels = healpy.ang2pix(64, spectra.fibermap["TARGET_RA"], spectra.fibermap["TARGET_DEC"], nest=True, lonlat=True)
    assert set(pixels) == {spectra.meta["HPXPIXEL"]}
    assert np.array_equal(spectra.fibermap["OBJTYPE"] == "SKY", truth["KIND"] == "SKY")
    bright = np.flatnonzero((truth["KIND"] == "LAE") & (truth["SNR"] > 5))
    peaks = spectra.wave["b"][(spectra.flux["b"] * np.sqrt(spectra.ivar["b"]))[bright].argmax(axis=1)]
    assert np.median(abs(peaks - LYA * (1 + truth["Z_LYA"][bright]))) < 2


def test_the_zcatalog_takes_the_results_of_a_run(mock, tmp_path):
    assert main(["run", str(mock[0]), "-o", str(tmp_path)]) == 0
    summary = augment_zcatalog(mock[0] / "zcatalog/v1/zpix-main-dark.fits", tmp_path, tmp_path / "zpix.fits")
    redshifts = np.concatenate([fitsio.read(path, "REDSHIFTS") for path in sorted(tmp_path.rglob("redrock-*"))])
    assert summary.refitted > 0 and summary.not_run == 0
    assert np.array_equal(fitsio.read(tmp_path / "zpix.fits")["Z"], redshifts["Z"])


def test_a_seed_gives_the_same_files_and_replaces_an_earlier_mock(tmp_path):
    first = write_mock(tmp_path, 6, seed=3, per_file=3)[0].read_bytes()
    assert main(["simulate", "-o", str(tmp_path), "-n", "3", "--seed", "3"]) == 0
    assert [path.read_bytes() == first for path in tmp_path.rglob("coadd-*")] == [True]


@pytest.mark.parametrize("program", ["medium", "red"])
def test_a_pilots_laes_lie_in_their_priors_and_redrock_reads_those(tmp_path, program):
    assert main(["simulate", "-o", str(tmp_path), "-n", "60", "--program", program]) == 0
    truth, priors = fitsio.read(tmp_path / "truth.fits"), fitsio.read(tmp_path / "priors.fits", "PRIORS")
    is_lae = truth["KIND"] == "LAE"
    assert np.array_equal(priors["TARGETID"], truth["TARGETID"])
    assert 0.4 < is_lae.mean() < 0.8
    assert np.mean((abs(truth["Z_LYA"] - priors["Z"]) < priors["SIGMA"] / 2)[is_lae]) > 0.85
    assert np.all((truth["Z_LYA"][is_lae] > 3.57) == (program == "red"))
    Priors(str(tmp_path / "priors.fits"))
    write_mock(tmp_path, 3)
    assert not (tmp_path / "priors.fits").exists()


def test_a_quarter_of_the_depth_has_the_same_sources_in_twice_the_noise(tmp_path):
    coadds = [write_mock(tmp_path / str(depth), 20, program="medium", depth=depth)[0] for depth in (8, 2)]
    deep, shallow = (fitsio.read(tmp_path / f"{depth}/truth.fits") for depth in (8, 2))
    np.testing.assert_allclose([shallow["FLUX"], 2 * shallow["SNR"]], [deep["FLUX"], deep["SNR"]], rtol=1e-5)
    deep_ivar, shallow_ivar = (np.median(fitsio.read(coadd, "B_IVAR")) for coadd in coadds)
    assert deep_ivar / shallow_ivar == pytest.approx(4, rel=0.05)
    assert 12.15 * fitsio.read(coadds[1], "SCORES")["TSNR2_LRG"] == pytest.approx(2000, rel=0.01)


def test_the_rate_and_the_redshift_range_replace_the_programs(tmp_path):
    assert (
        main(
            [
                "simulate",
                "-o",
                str(tmp_path),
                *["-n", "12", "--program", "survey", "--rate", "1", "--z-range", "5.5", "6"],
            ]
        )
        == 0
    )
    z_lya = fitsio.read(tmp_path / "truth.fits")["Z_LYA"]
    assert np.all((z_lya > 5.49) & (z_lya < 6.01))


def test_another_production_is_never_replaced(tmp_path, capsys):
    existing_file = tmp_path / "healpix/main/dark/270/27000/coadd-main-dark-27000.fits"
    existing_file.parent.mkdir(parents=True)
    fitsio.write(existing_file, np.zeros(3))
    assert main(["simulate", "-o", str(tmp_path), "-n", "3"]) == 2
    assert "not written by rrlae simulate" in capsys.readouterr().err
    assert len(fitsio.read(existing_file)) == 3


@pytest.mark.parametrize(
    "option",
    [
        "-n 0",
        "--rate 2",
        "--seed -1",
        "--depth 0",
        "--depth nan",
        "--z-range 3 2",
        "--z-range 2 7",
        "--program red --z-range 4 4.1",
    ],
)
def test_values_out_of_range_are_rejected(tmp_path, option):
    assert main(["simulate", "-o", str(tmp_path), *option.split()]) == 2

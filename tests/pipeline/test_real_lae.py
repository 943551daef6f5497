"""The main job on real DESI spectra: one LAE, which its production calls a galaxy at z = 0.007, and eleven others."""

import os
import subprocess
import sys
from pathlib import Path

import fitsio
import numpy as np
import pytest
from astropy.table import Table
from desispec.io import read_spectra
from redrock.templates import eval_model, header2templatefiles, load_templates

from lae_plugin import classify
from lae_plugin.cli import main
from lae_plugin.constants import C_KMS, LYA
from lae_plugin.sidecar import read_sidecar
from lae_plugin.spectral_model.pixels import find_fitted_pixels

BIN = Path(sys.executable).parent
STEM = "special-dark-27247.fits"
Z_LYA = 3.148


@pytest.fixture(scope="module")
def coadds(shared):
    return shared / "real/coadds"


@pytest.fixture(scope="module")
def outdir(coadds, tmp_path_factory):
    """`rrlae run` on all the real coadds."""
    directory = tmp_path_factory.mktemp("real")
    run_rrlae(*sorted(coadds.glob("coadd-*")), "-o", directory)
    return directory


def run_rrlae(*options):
    assert main(["run", *map(str, options)]) == 0


def run_rrdesi(shared, launcher, coadd, outfile, *options):
    environment = os.environ | {"RR_TEMPLATE_DIR": str(shared / "real/templates")}
    command = [*launcher, "-i", coadd, "-o", outfile, *options]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stdout + process.stderr
    return fitsio.read(outfile, "REDSHIFTS")


def test_run_replaces_the_productions_wrong_fit(coadds, outdir):
    (wrong,) = fitsio.read(coadds / f"redrock-{STEM}", "REDSHIFTS")
    (row,) = fitsio.read(outdir / f"redrock-{STEM}", "REDSHIFTS")
    (prediction,) = read_sidecar(outdir / f"lae-{STEM}").table
    assert (wrong["SPECTYPE"].strip(), round(wrong["Z"], 3)) == ("GALAXY", 0.007)
    assert (row["SPECTYPE"].strip(), row["SUBTYPE"].strip(), row["ZWARN"], row["NCOEFF"]) == ("LAE", "", 0, 4)
    assert abs(prediction["Z_LYA"] - Z_LYA) / (1 + Z_LYA) * C_KMS < 100
    assert row["Z"] == prediction["Z_SYS"] == prediction["Z_LYA"] - 250 / C_KMS * (1 + prediction["Z_LYA"])
    assert row["CHI2"] < wrong["CHI2"] and not row["COEFF"][4:].any()
    assert fitsio.read(outdir / f"redrock-{STEM}", "ORIGINAL").tobytes() == wrong.tobytes()


@pytest.mark.parametrize(
    "launcher", [[BIN / "rrdesi", "--mp", "1"], [BIN / "mpiexec", "-n", "2", BIN / "rrdesi_mpi"]], ids=["serial", "mpi"]
)
def test_rrdesi_gives_the_same_fit_as_run(shared, coadds, tmp_path, launcher):
    options = "--plugins", "lae", "--model", tmp_path / "rrmodel-x.fits"
    # Redrock's own fit does not matter here, and its other templates take most of a minute.
    options += "--templates", shared / "real/templates/rrtemplate-STAR-M-v0.1.fits"
    priors = {"TARGETID": [39089837499744649], "Z": [3.1], "SIGMA": [0.25], "FUNCTION": ["gaussian"]}
    Table(priors, meta={"EXTNAME": "PRIORS"}).write(tmp_path / "priors.fits")
    options += "--priors", tmp_path / "priors.fits"
    run_rrlae(coadds / f"coadd-{STEM}", "-o", outdir := tmp_path / "run", *options[-2:])
    (row,) = run_rrdesi(shared, launcher, coadds / f"coadd-{STEM}", tmp_path / "redrock-x.fits", *options)
    (expected,) = fitsio.read(outdir / f"redrock-{STEM}", "REDSHIFTS")
    assert (row["SPECTYPE"].strip(), row["ZWARN"]) == ("LAE", 0)
    assert row["NPIXELS"] == fitsio.read(tmp_path / "redrock-x.fits", "ORIGINAL")["NPIXELS"][0] + 1  # see EDGE_PIXELS
    for name in "Z", "ZERR", "CHI2", "DELTACHI2":
        assert row[name] == pytest.approx(expected[name], rel=1e-7)
    assert read_sidecar(tmp_path / "lae-x.fits").table[["Z_SYS", "PRIOR_SIGMA"]].tolist() == [(row["Z"], 0.25)]
    wave, (model,) = (fitsio.read(tmp_path / "rrmodel-x.fits", f"B_{name}") for name in ("WAVELENGTH", "MODEL"))
    assert abs(wave[model.argmax()] - LYA * (1 + Z_LYA)) < 2


def test_no_other_real_spectrum_becomes_an_lae(coadds, outdir):
    tables = {path.name: read_sidecar(path).table for path in outdir.glob("lae-*") if path.name != f"lae-{STEM}"}
    assert sum(map(len, tables.values())) == 11
    assert not any("LAE" in table["CLASS"] for table in tables.values())
    assert "SKIPPED" not in tables["lae-1-80693-thru20210204.fits"]["CLASS"]
    assert list(tables["lae-sv3-dark-26065.fits"]["CLASS"] == "SKIPPED") == [True, True, False, True, False]
    assert "LAE" not in classify(coadds / "spectra-sv3-dark-26065.fits")["CLASS"]
    original, output = (
        fitsio.read(directory / "redrock-4-80613-thru20210324.fits", 1) for directory in (coadds, outdir)
    )
    assert output.dtype == original.dtype and output.tobytes() == original.tobytes()


@pytest.mark.parametrize("delta_v", [-250, 0, 700])
def test_redrock_rebuilds_the_model_from_the_template_in_the_header(coadds, tmp_path, delta_v):
    run_rrlae(coadds / f"coadd-{STEM}", "-o", tmp_path, "--delta-v", delta_v)
    rows = fitsio.read(tmp_path / f"redrock-{STEM}", "REDSHIFTS")
    named = header2templatefiles(fitsio.read_header(tmp_path / f"redrock-{STEM}"), template_dir="elsewhere")
    templates = load_templates([name for name in named if "template-lae-" in name], asdict=True)
    spectra = read_spectra(tmp_path / f"coadd-{STEM}")
    models = eval_model(rows, spectra.wave, spectra.R, templates)
    chi2 = {band: (spectra.ivar[band] * (spectra.flux[band] - models[band]) ** 2)[0] for band in "brz"}
    assert abs(spectra.wave["b"][models["b"].argmax()] - LYA * (1 + Z_LYA)) < 2
    line = abs(spectra.wave["b"] - LYA * (1 + Z_LYA)) < 15
    assert chi2["b"][line].sum() < 0.1 * (spectra.ivar["b"] * spectra.flux["b"] ** 2)[0, line].sum()
    used = {band: find_fitted_pixels(spectra.wave[band], spectra.flux[band], spectra.ivar[band])[0] for band in "brz"}
    assert sum(chi2[band][used[band]].sum() for band in "brz") == pytest.approx(rows["CHI2"][0], abs=3)


def test_desispec_reads_the_new_fit_through_the_coadds_link(outdir):
    assert list(read_spectra(outdir / f"coadd-{STEM}", return_redshifts=True).redshifts["SPECTYPE"]) == ["LAE"]


def test_running_on_its_own_output_changes_nothing(outdir, tmp_path):
    run_rrlae(outdir / f"coadd-{STEM}", "-o", tmp_path)
    for prefix, names in ("redrock", ["REDSHIFTS", "ORIGINAL", "FIBERMAP"]), ("lae", ["LAE"]):
        for name in names:
            first, second = (fitsio.read(directory / f"{prefix}-{STEM}", name) for directory in (outdir, tmp_path))
            assert second.tobytes() == first.tobytes()


def test_a_threshold_of_one_gives_redrocks_rows_back(coadds, outdir, tmp_path):
    run_rrlae(outdir / f"coadd-{STEM}", "-o", tmp_path, "--threshold", 1)
    original, output = (fitsio.read(directory / f"redrock-{STEM}", "REDSHIFTS") for directory in (coadds, tmp_path))
    assert output.tobytes() == original.tobytes()


@pytest.mark.parametrize("name", [STEM, "sv3-dark-26065.fits"])
def test_classify_gives_the_table_of_run(coadds, outdir, name):
    expected, path = read_sidecar(outdir / f"lae-{name}").table, coadds / f"coadd-{name}"
    for table in classify(str(path)), classify(read_spectra(path)):
        assert table.colnames == list(expected.dtype.names) and table["FWHM"].unit == "km/s"
        for column in table.colnames:
            np.testing.assert_array_equal(table[column], expected[column])

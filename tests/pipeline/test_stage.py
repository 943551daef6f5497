"""The stage through its public interfaces, on simulated spectra."""

import re
import subprocess
import sys
from pathlib import Path

import fitsio
import numpy as np
import pytest
from astropy.table import Table

import lae_plugin
import redrock_hooks
from lae_plugin.cli import main
from lae_plugin.detect.verdicts import Flag
from lae_plugin.run_outputs import find_run_outputs
from lae_plugin.sidecar import read_sidecar
from lae_plugin.training.mock import write_mock
from redrock_hooks.errors import InputError, UsageError
from redrock_hooks.io.redrock import read_redrock
from tests.support.files import write_spectra
from tests.support.fuzzing import corrupt_bytes
from tests.support.spectra import make_desispec_spectra, make_lya_line, make_noise

QSO_BIT = 4


@pytest.fixture
def coadd(tmp_path):
    return write_mock(tmp_path / "mock", 16, lae_rate=0.7)[0]


def run_and_read(coadd, outdir, *options):
    assert main(["run", str(coadd), "-o", str(outdir), *options]) == 0
    sidecar = read_sidecar(*find_run_outputs(outdir).sidecar_paths)
    return sidecar.table, read_redrock(sidecar.redrock)


def test_a_quasar_target_with_a_clean_quasar_fit_keeps_its_row(coadd, tmp_path):
    laes = np.flatnonzero(lae_plugin.classify(coadd)["CLASS"] == "LAE")[:3]
    with fitsio.FITS(coadd, "rw") as hdus, fitsio.FITS(str(coadd).replace("coadd-", "redrock-"), "rw") as fits:
        fibermap, rows = hdus["FIBERMAP"].read(), fits["REDSHIFTS"].read()
        fibermap["DESI_TARGET"][laes[:2]] = QSO_BIT
        rows["SPECTYPE"][laes], rows["ZWARN"][laes] = "QSO", [0, 4, 0]
        hdus["FIBERMAP"].write(fibermap)
        fits["REDSHIFTS"].write(rows)
    table, fit = run_and_read(coadd, tmp_path / "out")
    assert list(table["CLASS"][laes]) == ["LAE"] * 3
    assert list(np.flatnonzero(table["FLAGS"] & Flag.KEPT_QUASAR)) == [laes[0]]
    assert list(fit.redshifts["SPECTYPE"][laes]) == ["QSO", "LAE", "LAE"]
    assert fit.redshifts[laes[0]].tobytes() == fit.original[laes[0]].tobytes()
    assert list(lae_plugin.classify(coadd)["FLAGS"]) == list(table["FLAGS"])


def test_the_papers_selection_skips_confident_oii_emitters(coadd, tmp_path):
    fibermap = fitsio.read(coadd, "FIBERMAP")
    lines = {"TARGETID": fibermap["TARGETID"], "OII_FLUX": np.full(16, 50.0), "OII_FLUX_IVAR": np.ones(16)}
    fitsio.write(str(coadd).replace("coadd-", "emline-"), lines, extname="EMLINEFIT")
    table, fit = run_and_read(coadd, tmp_path / "out", "--select", "paper")
    selected = (fit.original["DELTACHI2"] < 20) & (fibermap["DESI_TARGET"] & 2 != 0)
    assert 0 < selected.sum() < 16
    assert list(table["FLAGS"] & Flag.NOT_SELECTED == 0) == list(table["CLASS"] != "SKIPPED") == list(selected)


def test_rrdesi_rejects_the_papers_selection_before_fitting_if_the_emline_file_is_missing(coadd, tmp_path):
    outfile = tmp_path / "redrock-x.fits"
    with pytest.raises(UsageError, match="needs an emline file"):
        redrock_hooks.rrdesi(["--plugins", "lae", "--lae-select", "paper", "-i", str(coadd), "-o", str(outfile)])
    assert not outfile.exists()


def test_random_corruption_of_a_coadd_or_its_redrock_file_gives_a_named_error_and_never_a_false_lae(tmp_path):
    (coadd,) = write_mock(tmp_path / "mock", 2, lae_rate=0)
    assert "LAE" not in lae_plugin.classify(coadd)["CLASS"]
    (source := tmp_path / "in").mkdir()
    contents = {
        prefix: Path(str(coadd).replace("coadd-", f"{prefix}-")).read_bytes() for prefix in ("coadd", "redrock")
    }
    for corrupt_prefix, byte_count in ("coadd", 30), ("coadd", 500), ("redrock", 10):
        for trial, corrupt in enumerate(corrupt_bytes(contents[corrupt_prefix], 12, byte_count)):
            for prefix, content in (contents | {corrupt_prefix: corrupt}).items():
                (source / f"{prefix}-{byte_count}-{trial}.fits").write_bytes(content)
    summary = lae_plugin.run(source, tmp_path / "out")
    assert summary.counts["spectra"] > 0 and summary.counts["LAE"] == 0
    assert all(file.reason.startswith(str(source)) and "Error" not in file.reason for file in summary.failed)


def test_classify_reads_redrocks_rows_from_a_spectra_and_leaves_it_unchanged():
    flux, ivar = make_noise(2)
    flux += make_lya_line(4500)
    flux[:, 0] = np.nan
    spectra = make_desispec_spectra(flux, ivar, DESI_TARGET=[QSO_BIT] * 2)
    spectra.redshifts = Table(
        {"TARGETID": [1001, 1000], "SPECTYPE": [b"GALAXY", b"QSO"], "ZWARN": [0, 0], "Z": [1.0, 2.7]}
    )
    table = lae_plugin.classify(spectra, delta_v=0)
    assert list(table["FLAGS"]) == [Flag.KEPT_QUASAR, 0] and list(table["Z_SYS"]) == list(table["Z_LYA"])
    np.testing.assert_equal(spectra.flux["b"], flux[:, :2751])


def test_classify_says_what_is_wrong_with_its_input(tmp_path):
    spectra = make_desispec_spectra(*make_noise(1))
    with pytest.raises(UsageError, match="must be a path or a desispec Spectra"):
        lae_plugin.classify(spectra.flux["b"])
    with pytest.raises(UsageError, match="no such model"):
        lae_plugin.classify(spectra, model="fastest")
    with pytest.raises(InputError, match=r"coadd-x\.fits"):
        lae_plugin.classify(tmp_path / "coadd-x.fits")
    spectra.wave["b"] = spectra.wave["b"] * 1.001
    with pytest.raises(InputError, match="not on DESI's grid"):
        lae_plugin.classify(spectra)


def test_the_plugins_default_path_imports_nothing_heavy_but_torch():
    code = "import sys, lae_plugin.plugin; print(*sys.modules); import lae_plugin.pipeline.stage; print(*sys.modules)"
    before, after = map(str.split, subprocess.check_output([sys.executable, "-c", code], text=True).splitlines())
    assert "torch" not in before
    assert not {"astropy", "scipy", "desitarget", "desispec.io", "redrock.templates", "numba"} & set(after)


@pytest.mark.parametrize(
    ("flux_scale", "ivar_scale", "message"),
    [
        (1e-17, 1e34, "noise is 4e-18"),
        (1e3, 1e-6, "noise is 4e"),
        (1e-17, 1, "times its"),
    ],
)
def test_flux_in_other_units_is_an_error(tmp_path, flux_scale, ivar_scale, message):
    flux, ivar = make_noise(6)
    flux, ivar = (flux + make_lya_line(4500)) * flux_scale, ivar * ivar_scale
    ivar[0] = 0
    path = write_spectra(tmp_path / "coadd-x.fits", flux, ivar, {"TARGETID": np.arange(6)})
    for source in path, make_desispec_spectra(flux, ivar):
        with pytest.raises(InputError, match=f"{message}.*flux must be in 1e-17 erg/s/cm2/A"):
            lae_plugin.classify(source)
    (failed,) = lae_plugin.run(path, tmp_path / "out").failed
    assert failed.reason.startswith(str(path)) and message in failed.reason


@pytest.mark.parametrize("scale", [0.05, 100])
def test_very_deep_and_very_shallow_spectra_are_in_desis_units(scale):
    flux, ivar = make_noise(1)
    spectra = make_desispec_spectra(scale * (flux + make_lya_line(4500)), ivar / scale**2)
    assert lae_plugin.classify(spectra)["Z_LYA"] == pytest.approx(2.7017, abs=1e-3)


def test_redshifts_in_memory_need_a_row_for_each_target():
    spectra = make_desispec_spectra(*make_noise(2))
    spectra.redshifts = Table({"TARGETID": [1000, 7], "Z": [1.0] * 2, "ZWARN": [0] * 2, "SPECTYPE": ["QSO"] * 2})
    with pytest.raises(InputError, match="has no row for TARGETID 1001"):
        lae_plugin.classify(spectra)
    del spectra.redshifts["TARGETID"]
    with pytest.raises(InputError, match="has no column TARGETID"):
        lae_plugin.classify(spectra)


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    (coadd,) = write_mock(tmp_path / "mock", 10, lae_rate=1)
    lae_plugin.run(coadd, tmp_path / "out")
    monkeypatch.chdir(tmp_path / "out")
    rows, header = (
        fitsio.read("redrock-main-dark-27000.fits", "REDSHIFTS"),
        fitsio.read_header("redrock-main-dark-27000.fits"),
    )
    rows = rows[np.char.strip(rows["SPECTYPE"]) == "LAE"]  # the others need Redrock's own templates
    with fitsio.FITS("redrock-main-dark-27000.fits", "rw", clobber=True) as hdus:
        hdus.write(None, header=header)
        hdus.write(rows, extname="REDSHIFTS")
    monkeypatch.setenv("RR_TEMPLATE_DIR", str(tmp_path))
    names = {}
    for example in re.findall("```python(.*?)```", (Path(__file__).parents[2] / "docs/outputs.md").read_text(), re.S):
        exec(example, names)
    assert len(names["table"]) == len(names["models"]["b"]) == len(rows) > 0

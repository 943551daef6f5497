import argparse
from dataclasses import replace
from pathlib import Path

import fitsio
import numpy as np
import pytest
from astropy.table import Table

import lae_plugin
from lae_plugin import plugin
from lae_plugin.cli import main
from lae_plugin.constants import DEFAULT_Z_RANGE
from lae_plugin.pipeline.priors import load_priors
from lae_plugin.pipeline.stage import LaePipeline
from lae_plugin.settings import Settings
from lae_plugin.sidecar import read_sidecar
from redrock_hooks.errors import InputError, UsageError
from tests.support.files import FIRST_TARGETID, write_coadd
from tests.support.fuzzing import corrupt_bytes
from tests.support.spectra import compute_z_lya, make_desispec_spectra, make_lya_line, make_noise

TARGETIDS = FIRST_TARGETID + np.arange(4)
BLUE_MODEL = Path(__file__).parents[1] / "format1/fast.safetensors"


def make_table(**columns):
    defaults = {"TARGETID": TARGETIDS[[2, 0, 1]], "Z": [3.0, 2.5, 2.75], "SIGMA": [0.25, 0.125, 0.5]}
    return Table(defaults | {"FUNCTION": ["tophat", "gaussian", "lorentzien"]} | columns)


@pytest.fixture(scope="module")
def pipeline():
    return LaePipeline.load(Settings(rate=0.25))


def get_priors(pipeline, source):
    return replace(pipeline, prior_table=load_priors(source)).get_priors(TARGETIDS)


@pytest.mark.parametrize("name", ["priors.fits", "priors.fits.gz", "priors.ecsv", "priors.csv"])
def test_every_format_gives_each_target_its_own_prior_and_the_others_the_defaults(pipeline, tmp_path, name):
    make_table(RATE=[0.5, 0.75, np.nan]).write(tmp_path / name)
    priors = get_priors(pipeline, tmp_path / name)
    assert list(priors["PRIOR_FUNCTION"]) == ["gaussian", "lorentzien", "tophat", ""]
    np.testing.assert_equal(priors["PRIOR_Z"], [2.5, 2.75, 3.0, np.nan])
    np.testing.assert_equal(priors["PRIOR_SIGMA"], [0.125, 0.5, 0.25, np.nan])
    assert list(priors["RATE"]) == [0.75, 0.25, 0.5, 0.25]
    assert load_priors(tmp_path / name).checksum == load_priors(make_table(RATE=[0.5, 0.75, np.nan])[::-1]).checksum


def test_the_hdu_named_priors_is_read(tmp_path):
    fitsio.write(tmp_path / "priors.fits", np.zeros(1, [("X", "f4")]), extname="OTHER")
    fitsio.write(tmp_path / "priors.fits", make_table().as_array(), extname="PRIORS")
    assert load_priors(tmp_path / "priors.fits").checksum == load_priors(make_table()).checksum


def test_a_table_of_probabilities_needs_no_redshift_prior(pipeline):
    priors = get_priors(pipeline, Table({"targetid": TARGETIDS[:3], "z": [2.1, -99, 3], "p_lae": [0.5, 0, 1]}))
    assert set(priors["PRIOR_FUNCTION"]) == {""}
    assert priors["RATE"] == pytest.approx([0.5, 1e-5, 1, 0.25])


def test_functions_may_be_blank_after_the_first_row_or_spelled_in_english(pipeline):
    priors = get_priors(pipeline, make_table(FUNCTION=["Tophat ", "", "lorentzian"]))
    assert list(priors["PRIOR_FUNCTION"]) == ["tophat", "lorentzien", "tophat", ""]


def test_a_sidecars_column_names_are_read_and_a_priority_is_no_prior():
    table = make_table(RATE=[0.5] * 3)
    expected = load_priors(table).checksum
    table.rename_columns(["Z", "SIGMA", "FUNCTION"], ["PRIOR_Z", "PRIOR_SIGMA", "PRIOR_FUNCTION"])
    assert load_priors(table).checksum == expected
    assert np.isnan(load_priors(Table({"TARGETID": [7], "PRIORITY": [3000], "RATE": [0.5]})).rows["Z"]).all()


def test_identical_rows_count_once():
    assert load_priors(make_table()[[0, 1, 2, 0]]).checksum == load_priors(make_table()).checksum


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (make_table(TARGETID=[7, 8, 7]), "TARGETID 7 has different priors in rows 1 and 3"),
        (make_table(TARGETID=TARGETIDS[:3].astype(float)), "rounded"),
        (make_table(Z=[3, 4500, 3]), "Z must be a redshift below 20, got 4500 in row 2"),
        (make_table(Z=[3, 3, np.nan]), "Z must be .* in row 3"),
        (make_table(SIGMA=[0.1, 0, 0.1]), "SIGMA must be positive"),
        (make_table(SIGMA=[0.1, np.inf, 0.1]), "SIGMA must be positive"),
        (make_table(SIGMA=[260] * 3), "SIGMA must be a width in redshift, below 20, got 260"),
        (Table({"TARGETID": [7], "Z_PRIOR": [3.0], "SIGMA_Z": [0.2], "RATE": [0.5]}), "no column Z; it has"),
        (make_table(FUNCTION=["box"] * 3), "FUNCTION must be one of gaussian, lorentzien, tophat, got box in row 1"),
        (make_table(RATE=[0.1, 60, 0.1]), r"RATE must be a probability in \[0, 1\], got 60"),
        (make_table()["TARGETID", "Z", "SIGMA"], "no column FUNCTION"),
        (make_table()["Z", "SIGMA", "FUNCTION"], "no column TARGETID"),
        (make_table()[:0], "has no rows"),
    ],
)
def test_an_invalid_table_is_rejected_with_its_name_and_the_cause(tmp_path, table, message):
    table.write(tmp_path / "priors.fits")
    with pytest.raises(InputError, match=rf"priors\.fits: .*{message}"):
        load_priors(tmp_path / "priors.fits")


def test_random_corruption_gives_priors_or_a_message(tmp_path):
    make_table(RATE=[0.1] * 3).write(path := tmp_path / "priors.csv")
    error_count = 0
    for trial, content in enumerate(corrupt_bytes(path.read_bytes(), 100)):
        (path := tmp_path / f"{trial}.csv").write_bytes(content)
        try:
            assert not (load_priors(path).rows["SIGMA"] <= 0).any()
        except InputError as error:
            error_count += 1
            assert str(error).startswith(str(path))
    assert error_count > 30


def test_a_prior_outside_the_lya_range_widens_nothing_and_a_bright_line_is_still_found():
    flux, ivar = make_noise(2)
    spectra = make_desispec_spectra(flux + make_lya_line(4500, 80), ivar)
    priors = Table({"TARGETID": [1000, 1001], "Z": [0.8, 3.3], "SIGMA": [0.1] * 2, "FUNCTION": ["tophat"] * 2})
    table = lae_plugin.classify(spectra, priors=priors)
    assert list(table["CLASS"]) == ["LAE"] * 2 and table["Z_LYA"] == pytest.approx(compute_z_lya(4500), abs=0.002)
    assert table["Z_MAX"] == pytest.approx(DEFAULT_Z_RANGE[1], abs=0.005)


def test_only_the_requested_range_is_searched_unless_a_prior_widens_it():
    flux, ivar = make_noise(2)
    spectra = make_desispec_spectra(flux + make_lya_line(5200, 80), ivar)
    priors = Table({"TARGETID": [1001], "Z": [3.3], "SIGMA": [0.2], "FUNCTION": ["tophat"]})
    table = lae_plugin.classify(spectra, z_range=(2, 3), priors=priors)
    assert list(table["CLASS"] == "LAE") == [False, True]
    assert table["Z_MAX"] == pytest.approx([3, 3.4], abs=0.01)


def test_a_model_must_cover_the_range_and_the_priors():
    with pytest.raises(UsageError, match=r"covers z = 1\.97-3\.57 only, got z_range 2 5"):
        LaePipeline.load(Settings(BLUE_MODEL, z_range=(2, 5)))
    with pytest.raises(UsageError, match=r"covers .* but the priors table has Z = 5\.00"):
        LaePipeline.load(Settings(BLUE_MODEL, priors=make_table(Z=[3, 5, 0.8])))
    assert LaePipeline.load(Settings(BLUE_MODEL, priors=make_table(Z=[3.6, 7, 0.8]))).get_priors(TARGETIDS)[
        "Z_MAX"
    ] == pytest.approx(3.57, abs=0.005)


def test_a_run_records_and_counts_its_priors_and_notices_a_changed_file(tmp_path):
    coadd, path = write_coadd(tmp_path / "coadd-x.fits", 5, sky=[4]), tmp_path / "priors é.csv"

    def run_with(table):
        table.write(path, overwrite=True)
        return lae_plugin.run(coadd, tmp_path / "out", Settings(priors=path, z_range=(2, 3.5)))

    assert run_with(make_table()).counts["without a prior"] == 1
    sidecar = read_sidecar(tmp_path / "out/lae-x.fits")
    assert sidecar.settings == Settings(priors=path, z_range=(2, 3.5))
    np.testing.assert_equal(sidecar.table["PRIOR_Z"], [2.5, 2.75, 3.0, np.nan, np.nan])
    assert run_with(make_table()[::-1]).files[0].status == "skipped"
    assert run_with(make_table(Z=[3.0, 2.5, 2.25])).files[0].status == "done"


def test_priors_may_cover_some_files_but_not_none(tmp_path, capsys):
    write_coadd(tmp_path / "in/coadd-a.fits", 2, first=100)
    make_table().write(path := tmp_path / "priors.fits")
    with pytest.raises(InputError, match=r"priors\.fits: none of its 3 TARGETIDs"):
        lae_plugin.classify(tmp_path / "in/coadd-a.fits", priors=path)
    argv = ["run", str(tmp_path / "in"), "-o", str(tmp_path / "out"), "--priors", str(path)]
    assert main(argv[:-2]) == 0
    earlier = (tmp_path / "out/lae-a.fits").read_bytes()
    for options in ["--dry-run"], []:
        assert main(argv + options) == 1 and "none of its 3 TARGETIDs" in capsys.readouterr().err
    assert (tmp_path / "out/lae-a.fits").read_bytes() == earlier
    write_coadd(tmp_path / "in/coadd-b.fits", 2)
    assert main(argv) == 0 and "2 without a prior" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("table", "rate", "message"),
    [
        (make_table(), 0.01, "the rate is a survey's"),
        (make_table(Z=[0.2] * 3), 0.6, "no prior lies within z = 1.97-6"),
        (make_table(), 0.6, ""),
        (make_table(RATE=[0.5] * 3), 0.01, ""),
    ],
)
def test_priors_that_cannot_help_give_a_warning(tmp_path, caplog, table, rate, message):
    settings = Settings(rate=rate, priors=table)
    lae_plugin.run(write_coadd(tmp_path / "coadd-x.fits", 3), tmp_path / "out", settings, dry_run=True)
    assert [message in record.message for record in caplog.records] == [True] * bool(message)


def test_rrdesi_takes_redrocks_priors_unless_it_is_given_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "a.fits", "b.csv":
        make_table().write(name)
    parser = argparse.ArgumentParser()
    parser.add_argument("--priors")
    plugin.redrock_add_options(parser)
    for argv, expected in ("--priors a.fits", "a.fits"), ("--priors a.fits --lae-priors b.csv", "b.csv"), ("", "None"):
        assert str(plugin.redrock_configure(parser.parse_args(argv.split())).priors) == expected
    with pytest.raises(InputError, match=r"b\.csv: not a FITS file.*--lae-priors"):
        plugin.redrock_configure(parser.parse_args(["--priors", "b.csv"]))

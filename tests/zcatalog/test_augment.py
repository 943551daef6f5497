import gzip
import subprocess
import sys

import fitsio
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from desispec.zcatalog import find_primary_spectra
from hypothesis import given, settings
from hypothesis import strategies as st

from lae_plugin.cli import main
from lae_plugin.detect.verdicts import Flag
from lae_plugin.settings import Settings
from lae_plugin.zcatalog import augment_zcatalog, files
from redrock_hooks.errors import InputError, UsageError
from tests.support.fuzzing import corrupt_bytes
from tests.zcatalog.catalogs import Production, name_healpix, name_tile

MAIN_DARK = {"SURVEY": "main", "PROGRAM": "dark"}
ZALL = ["SURVEY", "PROGRAM", "HEALPIX"]


@pytest.fixture(autouse=True)
def tiny_chunks(monkeypatch):
    monkeypatch.setattr(files, "CHUNK_ROWS", 5)


@pytest.fixture
def production(tmp_path):
    return Production(tmp_path)


@pytest.fixture
def zpix(production):
    production.add(name_healpix("main", "dark", 1), range(6), laes=[1, 4])
    production.add(name_healpix("main", "dark", 2), range(10, 14), laes=[3])
    production.add(name_healpix("main", "dark", 3), range(20, 23), run=False)
    return production.write_version_1("zpix-main-dark.fits", ["HEALPIX"], MAIN_DARK | {"TEMNAM00": "GALAXY"})


def read_augmented(catalog, production, name="new.fits"):
    augment_zcatalog(catalog, production.out, catalog.with_name(name))
    return fitsio.read(catalog.with_name(name), "ZCATALOG", trim_strings=True)


def assert_joined(rows):
    lae = np.isfinite(rows["TRUE_Z"])
    assert lae.any()
    assert np.array_equal(rows["SPECTYPE"] == "LAE", lae)
    assert np.array_equal(rows["Z"], np.where(lae, rows["TRUE_Z"], rows["Z_RR"]))


def test_laes_get_the_whole_new_fit_and_other_rows_stay(zpix, production, capsys, caplog):
    output = zpix.with_name("new.fits")
    assert main(["zcat", str(zpix), str(production.out), "-o", str(output)]) == 0
    assert "13 rows: 3 have a new LAE fit, 3 were not in the run" in capsys.readouterr().out
    assert not caplog.text
    old, new = fitsio.read(zpix), fitsio.read(output)
    assert_joined(new)
    lae = new["SPECTYPE"] == "LAE"
    for name in old.dtype.names:
        assert old[name].dtype == new[name].dtype
        assert old[name][~lae].tobytes() == new[name][~lae].tobytes()
    assert new[lae][["ZWARN", "DELTACHI2", "NCOEFF", "SUBTYPE", "FITMETHOD"]].tolist() == [(0, 60, 4, "", "PCA")] * 3
    assert (new["COEFF"][lae] == [5, 6, 7, 8, 0, 0, 0, 0, 0, 0]).all()
    for name in "Z", "ZWARN", "SPECTYPE", "DELTACHI2":
        assert np.array_equal(new[f"{name}_RR"], old[name])


def test_the_output_is_valid_fits_with_the_other_hdus_the_settings_and_the_template(zpix, production):
    read_augmented(zpix, production)
    with fits.open(zpix.with_name("new.fits"), checksum=True) as new, fits.open(zpix) as old:
        new.verify("exception")
        assert [(hdu.verify_checksum(), hdu.verify_datasum()) for hdu in new] == [(1, 1)] * 4
        assert [hdu.name for hdu in new] == ["PRIMARY", "ZCATALOG", "EXP_FIBERMAP", "ORIGINAL"]
        assert fits.HDUDiff(old["EXP_FIBERMAP"], new["EXP_FIBERMAP"]).identical
        header = new[1].header
        assert (header["SURVEY"], header["LAEDV"], header["TEMNAM00"]) == ("main", -250, "GALAXY")
        assert (header["TEMNAM01"], header["TEMFIL01"]) == ("LAE", str(production.out / "template-lae-0.fits"))
        assert new[1].columns["LAE_FWHM"].unit == "km/s"


def test_a_row_never_classified_differs_from_one_that_is_no_lae(zpix, production):
    rows = read_augmented(zpix, production)
    assert rows["LAE_CLASS"][[0, 1, -1]].tolist() == ["NONE", "LAE", "NOT_RUN"]
    assert rows["LAE_SOURCE_CLASS"][[0, 1, -1]].tolist() == ["", "LAE", ""]
    np.testing.assert_equal(rows["LAE_FLUX_LIMIT"][[0, 1, -1]], [4.5, 4.5, np.nan])
    np.testing.assert_allclose(rows["P_LAE"][[0, 1, -1]], [0, 0.9, np.nan])


@pytest.mark.parametrize("header", [{"SURVEY": "sv3", "PROGRAM": "dark"}, None], ids=["keywords", "file name"])
def test_a_zpix_takes_only_its_own_survey_and_program(production, header):
    production.add(name_healpix("main", "dark", 1), range(4), laes=[0])
    production.add(name_healpix("sv3", "bright", 1), range(4), laes=[1])
    production.add(name_healpix("sv3", "dark", 1), range(4), laes=[2])
    name = "mine.fits" if header else "zpix-sv3-dark.fits"
    assert_joined(
        read_augmented(production.write_version_1(name, ["HEALPIX"], header, order=slice(8, None)), production)
    )


def test_uniqpix_outranks_healpix(production):
    production.add(name_healpix("main", "dark", 16390), range(4), laes=[2])
    rows = Table.read(path := production.write_version_1("zpix-main-dark.fits", ["HEALPIX"], MAIN_DARK), "ZCATALOG")
    rows["UNIQPIX"], rows["HEALPIX"] = 16390, 6
    rows.write(path, overwrite=True)
    assert_joined(read_augmented(path, production))


@pytest.mark.parametrize(
    ("group", "keys"), [("cumulative", ["LASTNIGHT"]), ("pernight", ["NIGHT"]), ("perexp", ["NIGHT", "EXPID"])]
)
def test_a_ztile_joins_on_the_tile_and_its_night_or_exposure(production, group, keys):
    later = {"night": 20220101, "expid": 8} if group == "perexp" else {"night": 20220102}
    production.add(name_tile(group, 100, 20220101), range(4), laes=[0])
    production.add(name_tile(group, 100, 20220101, petal=1), range(4, 8), laes=[1])
    production.add(name_tile(group, 100, **later), range(4), laes=[2])
    production.add(name_tile(group, 200, 20220101), range(4), laes=[3])
    catalog = production.write_version_1("ztile.fits", ["TILEID", *keys])
    production.add(name_tile("cumulative" if group == "pernight" else "pernight", 100, 20220101), range(4), laes=[1])
    assert_joined(read_augmented(catalog, production))


@pytest.mark.parametrize(
    ("group", "file_suffix", "name", "header"),
    [
        ("1x_depth", "1x_depth-", "z.fits", {"SPGRP": "1x_depth"}),
        ("4x_depth", "4xsubset", "ztile-sv1-dark-4x_depth.fits", None),
        ("lowspeed", "renamed", "ztile-sv1-dark-lowspeed.fits", {"SPGRP": "lowspeed"}),
    ],
)
def test_a_depth_subset_joins_on_its_group_tile_and_number(production, group, file_suffix, name, header):
    for number in 1, 2:
        label, cards = name_tile(group, 100, number)
        production.add((label.replace(f"{group}-", file_suffix), cards), range(4), laes=[number])
    catalog = production.write_version_1(name, ["TILEID", "SPGRPVAL", "LASTNIGHT"], header)
    for other in "2x_depth", "cumulative", "pernight":
        production.add(name_tile(other, 100, 1), range(4), laes=[0])
    assert_joined(read_augmented(catalog, production))


def test_a_detection_that_keeps_redrocks_fit_changes_no_column_of_desis(zpix, production):
    production.run(name_healpix("main", "dark", 1), laes=[1, 4], kept=[4])
    summary = augment_zcatalog(zpix, production.out, zpix.with_name("new.fits"))
    old, new = fitsio.read(zpix), fitsio.read(zpix.with_name("new.fits"))
    assert (summary.refitted, summary.kept_redrock) == (2, 1)
    assert new[4][["LAE_CLASS", "LAE_FLAGS"]].tolist() == ("LAE", Flag.KEPT_REDROCK)
    assert all(old[name][4].tobytes() == new[name][4].tobytes() for name in old.dtype.names)


def test_a_row_that_a_users_lae_template_fitted_is_redrocks_own(zpix, production):
    with fitsio.FITS(zpix, "rw") as hdus:
        hdus[1].write_column("SPECTYPE", np.array(["LAE"], "S6"))
    with pytest.raises(InputError, match="another run's redrock files"):
        read_augmented(zpix, production)
    with fitsio.FITS(production.stock / "redrock-main-dark-1.fits", "rw") as hdus:
        hdus["REDSHIFTS"].write_column("SPECTYPE", np.array(["LAE"], "S6"))
    production.run(name_healpix("main", "dark", 1), laes=[1])
    assert read_augmented(zpix, production)[0][["SPECTYPE", "SPECTYPE_RR", "LAE_CLASS"]].tolist() == (
        "LAE",
        "LAE",
        "NONE",
    )


def test_a_mixed_run_needs_allow_partial_and_marks_the_catalog(zpix, production, capsys):
    argv = ["zcat", str(zpix), str(production.out), "-o", str(output := zpix.with_name("new.fits"))]
    assert main([*argv, "--allow-partial"]) == 0
    assert "PARTIAL" not in fits.getheader(output, 1)
    output.unlink()
    production.run(name_healpix("main", "dark", 2), laes=[3], settings=Settings(threshold=0.8))
    assert main(argv) == 1
    assert "lae-main-dark-2.fits" in capsys.readouterr().err and not output.exists()
    assert main([*argv, "--allow-partial"]) == 0
    header = fits.getheader(output, 1)
    assert header["PARTIAL"] and "LAETHRES" not in header and header["LAERATE"] == 0.01


def test_a_coeff_of_width_1_gives_a_warning_and_the_rest_of_the_fit(zpix, production, caplog):
    rows = Table.read(zpix, "ZCATALOG", mask_invalid=False)
    rows["COEFF"] = rows["COEFF"][:, 0]
    rows.write(zpix, overwrite=True)
    assert_joined(read_augmented(zpix, production))
    assert "COEFF is too narrow" in caplog.text


def test_a_renamed_file_is_matched_by_its_keywords(production):
    production.add(("x", name_healpix("main", "dark", 1)[1]), range(4), laes=[2])
    assert_joined(read_augmented(production.write_version_1("z.fits", ["HEALPIX"], MAIN_DARK), production))


def test_a_targetid_twice_in_one_coadd_is_matched_in_turn(production):
    production.add(name_healpix("main", "dark", 1), [0, 7, 1, 2, 3, 4, 7], laes=[6])
    assert_joined(read_augmented(production.write_version_1("z.fits", ["HEALPIX"], MAIN_DARK), production))


@settings(max_examples=6)
@given(seed=st.integers(0, 999))
def test_a_shuffled_zall_gets_the_primaries_that_desispec_would_choose(tmp_path_factory, seed):
    production = Production(tmp_path_factory.mktemp("zall"), seed)
    rng = production.rng
    for survey, program in ("main", "dark"), ("main", "bright"), ("sv1", "dark"), ("sv3", "dark"), ("special", "dark"):
        production.add(name_healpix(survey, program, 1), rng.permutation(15)[:12] - 3, laes=rng.permutation(12)[:4])
    catalog = production.write_version_1("zall-pix.fits", ZALL, order=rng.permutation(60))
    rows = read_augmented(catalog, production)
    assert_joined(rows)
    assert (rows["ZCAT_PRIMARY"] != fitsio.read(catalog)["ZCAT_PRIMARY"]).any()
    survey = rows["SURVEY"]
    for prefix, among in ("ZCAT", survey != ""), ("MAIN", survey == "main"), ("SV", np.char.startswith(survey, "sv")):
        assert np.array_equal(rows[f"{prefix}_PRIMARY"][among], find_primary_spectra(rows[among])[1])
        assert not rows[f"{prefix}_PRIMARY"][~among].any()


def test_its_own_output_counts_as_the_catalog_it_came_from(production):
    shallow = name_healpix("main", "bright", 1)
    production.add(name_healpix("main", "dark", 1), range(7), zwarn=4, depth=[90] * 7)
    production.add(shallow, range(7), laes=[1, 6], zwarn=4, depth=[20] * 7)
    catalog = production.write_version_1("zall.fits", ZALL)
    first = catalog.with_name("first.fits")
    assert read_augmented(catalog, production, first.name)["ZCAT_PRIMARY"][[1, 8]].tolist() == [False, True]
    read_augmented(first, production, "second.fits")
    assert first.read_bytes() == first.with_name("second.fits").read_bytes()

    production.run(shallow, laes=[])
    old, undone = fitsio.read(catalog), read_augmented(first, production, "third.fits")
    assert all(old[name].tobytes() == undone[name].tobytes() for name in old.dtype.names)


def test_narrow_unsigned_and_missing_columns_keep_their_types(zpix, production):
    rows = Table.read(zpix, "ZCATALOG", mask_invalid=False)
    rows["ZWARN"], rows["COEFF"] = rows["ZWARN"].astype("u4"), rows["COEFF"][:, :5].astype("f4")
    del rows["FITMETHOD"]
    rows.write(zpix, overwrite=True)
    new = read_augmented(zpix, production)
    assert_joined(new)
    assert (new["ZWARN"].dtype.kind, new["COEFF"][1].tolist()) == ("u", [5, 6, 7, 8, 0])
    assert np.array_equal(new["ZWARN"], np.where(new["SPECTYPE"] == "LAE", 0, rows["ZWARN"]))
    assert np.array_equal(new["ZWARN_RR"], rows["ZWARN"])


@pytest.mark.parametrize("name", ["zpix.fits.gz", "zpix.fits"])
def test_a_gzipped_catalog_gives_the_same_file(zpix, production, name):
    compressed = zpix.with_name(name)
    compressed.write_bytes(gzip.compress(zpix.read_bytes()))
    assert (
        read_augmented(compressed, production, "a.fits").tobytes()
        == read_augmented(zpix, production, "b.fits").tobytes()
    )


def test_an_lae_without_a_redrock_file_gets_its_columns_alone(zpix, production, caplog):
    fits.setval(production.out / "lae-main-dark-2.fits", "REDROCK", value="", ext=1)
    assert read_augmented(zpix, production)[9][["LAE_CLASS", "SPECTYPE"]].tolist() == ("LAE", "GALAXY")
    assert "1 LAEs keep the catalog's fit" in caplog.text


def test_a_catalog_of_another_production_gives_a_warning(zpix, production, caplog):
    with fitsio.FITS(zpix, "rw") as hdus:
        hdus[1].write_column("Z", np.full(13, 0.1))
    read_augmented(zpix, production)
    assert "another production" in caplog.text
    assert "does not match its DATASUM" in caplog.text


def _drop_healpix(zpix, production):
    return production.write_version_1("z.fits", [], MAIN_DARK)


def _other_survey(zpix, production):
    return production.write_version_1("z.fits", ["HEALPIX"], MAIN_DARK | {"SURVEY": "sv1"})


def _two_runs(zpix, production):
    (production.out / "again").mkdir()
    (production.out / "again/lae-main-dark-1.fits").hardlink_to(production.out / "lae-main-dark-1.fits")
    return zpix


def _stale_redrock(zpix, production):
    (production.stock / "redrock-main-dark-1.fits").replace(production.out / "redrock-main-dark-1.fits")
    return zpix


def _one_bit_changed_in_gzip(zpix, production):
    compressed = bytearray(gzip.compress(zpix.read_bytes(), compresslevel=0))
    compressed[compressed.index(fitsio.read(zpix)["Z"].tobytes()[:8])] ^= 1
    zpix.write_bytes(compressed)
    return zpix


def _wide_rows(zpix, production):
    with fitsio.FITS(zpix, "rw") as hdus:
        hdus[1].insert_column("SPECTRUM", np.zeros((13, files.MAX_ROW_BYTES), "u1"))
    return zpix


def _cut_output(zpix, production):
    Table(read_augmented(zpix, production, "cut.fits")[2:]).write(zpix, overwrite=True)
    fits.setval(zpix, "EXTNAME", value="ZCATALOG", ext=1)
    return zpix


@pytest.mark.parametrize(
    ("make_catalog", "message"),
    [
        (_drop_healpix, "cannot tell which coadd"),
        (_other_survey, "none of its rows was classified"),
        (_two_runs, "describe the same coadd"),
        (_stale_redrock, "does not hold the LAEs"),
        (_one_bit_changed_in_gzip, "CRC check failed"),
        (_wide_rows, "wider than 4,096 bytes"),
        (_cut_output, "was edited after"),
        (lambda zpix, production: production.out / "redrock-main-dark-1.fits", "no HDU ZCATALOG"),
        (lambda zpix, production: zpix.with_name("absent.fits"), "absent.fits"),
    ],
)
def test_what_cannot_be_joined_is_rejected_and_nothing_is_left(zpix, production, tmp_path, make_catalog, message):
    with pytest.raises(InputError, match=message):
        augment_zcatalog(make_catalog(zpix, production), production.out, tmp_path / "result/new.fits")
    assert not list(tmp_path.glob("result/*"))


@pytest.mark.parametrize("name", ["zpix-main-dark.fits", "out/lae-main-dark-1.fits", "out/redrock-x.fits", "z.csv"])
def test_an_output_that_is_an_input_or_has_a_reserved_name_is_rejected(zpix, production, tmp_path, name):
    with pytest.raises(UsageError):
        augment_zcatalog(zpix, production.out, tmp_path / name, overwrite=True)


def test_random_corruption_gives_an_error_or_the_right_laes(zpix, production):
    content, true_z, rejected = zpix.read_bytes(), fitsio.read(zpix)["TRUE_Z"], 0
    truncated = [content[: len(content) * tenths // 10] for tenths in range(10)]
    for corrupt in [*corrupt_bytes(content, 30, byte_count=3, offsets=range(3 * 2880)), *truncated]:
        zpix.write_bytes(corrupt)
        try:
            summary = augment_zcatalog(zpix, production.out, zpix.with_name("new.fits"), overwrite=True)
        except InputError as error:
            assert zpix.name in str(error)
            rejected += 1
        else:
            assert summary.refitted <= np.isfinite(true_z).sum()
    assert 10 <= rejected < 40


def test_the_real_lae_reaches_the_catalog_from_a_real_run(shared, tmp_path):
    rows = Table.read(shared / "real/coadds/redrock-special-dark-27247.fits", "REDSHIFTS", mask_invalid=False)
    rows["HEALPIX"], rows.meta = 27247, {"EXTNAME": "ZCATALOG"}
    rows.write(catalog := tmp_path / "zpix-special-dark.fits")
    assert main(["run", str(shared / "real/coadds/coadd-special-dark-27247.fits"), "-o", str(tmp_path / "out")]) == 0
    augment_zcatalog(catalog, tmp_path / "out", tmp_path / "new.fits")
    new, header = fitsio.read(tmp_path / "new.fits", header=True, trim_strings=True)
    fit = fitsio.read(tmp_path / "out/redrock-special-dark-27247.fits", "REDSHIFTS", trim_strings=True)
    for name in fit.dtype.names:
        np.testing.assert_array_equal(new[name], fit[name], name)
    assert new[["SPECTYPE", "SPECTYPE_RR"]].tolist() == [("LAE", "GALAXY")]
    assert fitsio.read_header(header["TEMFIL00"])["RRTYPE"] == "LAE"


def test_torch_is_not_imported():
    code = "import sys, lae_plugin.zcatalog; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

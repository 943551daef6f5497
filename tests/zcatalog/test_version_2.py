"""Version 2 catalogs, all made by desispec's own builders."""

import gzip
import shutil

import fitsio
import numpy as np
import pytest
from desispec.scripts import zcatalog as desi_zcatalog
from desispec.zcatalog import create_summary_catalog

from lae_plugin.detect.verdicts import Flag
from lae_plugin.zcatalog import augment_zcatalog
from redrock_hooks.errors import InputError, UsageError
from tests.zcatalog.catalogs import ELG_BIT, QSO_BIT, Production, name_healpix, name_tile

LAE, PLAIN, QUASAR, BAD_FIBER = 0, 1, 2, 3


def build_catalog(indir, name, group="healpix", survey="main"):
    desi_zcatalog.main(["-i", str(indir), "-o", str(name), "-g", group, "--survey", survey, "--do-not-add-units"])
    return name.with_suffix(".fits")


def read_tables(path):
    return fitsio.read(path, trim_strings=True), fitsio.read(path.with_stem(f"{path.stem}-extra"), trim_strings=True)


@pytest.fixture(scope="module")
def zpix(tmp_path_factory):
    production = Production(directory := tmp_path_factory.mktemp("version2"))
    laes = [LAE, QUASAR, BAD_FIBER]
    z = production.add(
        name_healpix("main", "dark", 1), range(4), laes, zwarn=4, quasars=[QUASAR], status=[0, 0, 0, 1 << 20]
    )
    catalog = build_catalog(production.stock, directory / "v2/zpix-main-dark")
    augment_zcatalog(catalog, production.out, directory / "new.fits")
    return production, catalog, directory / "new.fits", z


def test_an_lae_gets_its_fit_in_both_files_and_loses_the_old_quality_flags(zpix):
    _, catalog, output, z = zpix
    (old, old_extra), (main, extra) = read_tables(catalog), read_tables(output)
    assert (old["Z_CONF"][LAE], old_extra["GOOD_Z_ELG"][LAE]) == (3, True)
    assert main[LAE][["Z_BEST", "SPECTYPE_BEST", "ZWARN_BEST", "Z_CONF"]].tolist() == (z[LAE], "LAE", 0, 2)
    assert extra[LAE][["Z", "SPECTYPE", "ZWARN", "NCOEFF"]].tolist() == (z[LAE], "LAE", 0, 4)
    assert extra["COEFF_BEST"][LAE].tolist() == extra["COEFF"][LAE].tolist() == [5, 6, 7, 8, 0, 0, 0, 0, 0, 0]
    assert [name for name in extra.dtype.names if name.startswith("GOOD_Z_") and extra[name][LAE]] == ["GOOD_Z_LAE"]
    assert np.array_equal(main["Z_RR"], old_extra["Z"])
    imaging = [path.with_stem(f"{path.stem}-imaging").read_bytes() for path in (catalog, output)]
    assert imaging[0] == imaging[1]


def test_a_quasar_confirmed_by_quasarnet_stands_like_any_other_row(zpix):
    _, catalog, output, _ = zpix
    main, extra = read_tables(output)
    for old, new in zip(read_tables(catalog), (main, extra), strict=True):
        assert all(np.array_equal(old[name][[PLAIN, QUASAR]], new[name][[PLAIN, QUASAR]]) for name in old.dtype.names)
    assert main[QUASAR][["Z_BEST", "LAE_CLASS", "LAE_FLAGS"]].tolist() == (2.5, "LAE", Flag.KEPT_QUASAR)
    assert not extra["GOOD_Z_LAE"][[PLAIN, QUASAR]].any()


@pytest.mark.parametrize(("survey", "bits"), [("main", ELG_BIT), ("special", QSO_BIT)])
def test_quasarnet_is_ignored_where_desispec_ignores_it(tmp_path, survey, bits):
    production = Production(tmp_path)
    z = production.add(name_healpix(survey, "dark", 1), range(2), laes=[0], quasars=[0], bits=bits)
    catalog = build_catalog(production.stock, tmp_path / f"v2/zpix-{survey}-dark", survey=survey)
    assert read_tables(catalog)[0]["SPECTYPE_BEST"][0] == "GALAXY"
    assert augment_zcatalog(catalog, production.out, tmp_path / "new.fits").kept_quasars == 0
    assert read_tables(tmp_path / "new.fits")[0][0][["Z_BEST", "SPECTYPE_BEST"]].tolist() == (z[0], "LAE")


def test_no_redshift_from_a_bad_fiber_is_called_confident(zpix):
    main, extra = read_tables(zpix[2])
    assert main[BAD_FIBER][["SPECTYPE_BEST", "GOOD_SPEC", "Z_CONF"]].tolist() == ("LAE", False, 0)
    assert not extra["GOOD_Z_LAE"][BAD_FIBER]


def test_running_on_its_own_output_changes_nothing(zpix, tmp_path):
    production, _, output, _ = zpix
    for path in augment_zcatalog(output, production.out, tmp_path / output.name).files:
        assert path.read_bytes() == output.with_name(path.name).read_bytes()


def test_three_gzipped_files_give_the_same_three(zpix, tmp_path):
    production, catalog, output, _ = zpix
    for path in catalog.parent.glob(f"{catalog.stem}*.fits"):
        (tmp_path / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    written = augment_zcatalog(tmp_path / f"{catalog.name}.gz", production.out, tmp_path / output.name).files
    assert [path.read_bytes() == output.with_name(path.name).read_bytes() for path in written] == [True] * 3


def test_a_catalog_built_from_the_runs_own_files_is_repaired(zpix, tmp_path):
    production, _, output, _ = zpix
    catalog = build_catalog(production.out, tmp_path / "v2/zpix-main-dark")
    assert read_tables(catalog)[1]["GOOD_Z_ELG"][LAE]
    augment_zcatalog(catalog, production.out, tmp_path / "new.fits")
    for actual, reference in zip(read_tables(tmp_path / "new.fits"), read_tables(output), strict=True):
        for name in set(actual.dtype.names) - {"Z_QSO"}:
            np.testing.assert_array_equal(actual[name][LAE], reference[name][LAE], name)
    assert np.array_equal(read_tables(tmp_path / "new.fits")[0]["Z_RR"], read_tables(output)[0]["Z_RR"])


def test_the_three_files_must_belong_together(zpix, tmp_path):
    production, catalog, _, _ = zpix
    extra = catalog.with_stem(f"{catalog.stem}-extra")
    with pytest.raises(InputError, match="name the main file"):
        augment_zcatalog(extra, production.out, tmp_path / "new.fits")
    with pytest.raises(UsageError, match="is an input"):
        augment_zcatalog(catalog, production.out, extra)
    with pytest.raises(InputError, match=r"extra\.fits: not found"):
        augment_zcatalog(alone := shutil.copy(catalog, tmp_path), production.out, tmp_path / "new.fits")
    fitsio.write(tmp_path / extra.name, fitsio.read(extra)[::-1], extname="ZCATALOG_EXTRA")
    with pytest.raises(InputError, match="its rows are not those of"):
        augment_zcatalog(alone, production.out, tmp_path / "new.fits")


@pytest.mark.parametrize("group", ["cumulative", "pernight"])
def test_a_ztile_gets_the_primaries_that_desispec_gives_the_new_fits(tmp_path, group):
    production = Production(tmp_path)
    for tileid in 1, 2, 3:
        production.add(name_tile(group, tileid, 20220100 + tileid), range(12), laes=range(tileid, 12, 2))
    catalog = build_catalog(production.stock, tmp_path / "v2/ztile", group)
    assert augment_zcatalog(catalog, production.out, tmp_path / "new.fits").reranked
    actual, expected = (
        fitsio.read(tmp_path / "new.fits"),
        fitsio.read(build_catalog(production.out, tmp_path / "v2/x", group)),
    )
    for name in "Z_BEST", "ZCAT_PRIMARY":
        assert np.array_equal(actual[name], expected[name])


@pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyWarning")  # from desispec's builder
def test_a_zall_gets_the_primaries_that_desispec_gives_the_new_fits(tmp_path, monkeypatch):
    monkeypatch.setattr(np, "in1d", np.isin, raising=False)  # desispec's zall builder predates numpy 2.4
    for seed, (survey, program) in enumerate([("main", "dark"), ("main", "bright"), ("sv3", "dark")]):
        production = Production(tmp_path / "runs" / str(seed), seed)
        production.add(name_healpix(survey, program, 1), range(16), laes=range(seed, 16, 2))
        for name, source in ("before", production.stock), ("after", production.out):
            build_catalog(source, tmp_path / name / survey / f"zpix-{survey}-{program}", survey=survey)
    for name in "before", "after":
        create_summary_catalog("zpix", str(tmp_path / name), "x")
    assert augment_zcatalog(tmp_path / "before/zall/zall-pix-x.fits", tmp_path / "runs", tmp_path / "new.fits").reranked
    actual, expected = fitsio.read(tmp_path / "new.fits"), fitsio.read(tmp_path / "after/zall/zall-pix-x.fits")
    for name in "Z_BEST", "ZCAT_PRIMARY", "MAIN_PRIMARY", "SV_PRIMARY":
        assert np.array_equal(actual[name], expected[name])

import os

import fitsio
import numpy as np
import pytest
from astropy import units
from astropy.table import Table

from lae_plugin.cli import main
from lae_plugin.constants import LYA
from lae_plugin.detect.grid import MERGED_WAVE
from lae_plugin.detect.verdicts import Flag
from lae_plugin.science import detections, extinction
from lae_plugin.science.catalog.build import assemble_catalog, build_catalog, identify_redrock_line, measure_detections
from lae_plugin.science.catalog.columns import COLUMNS
from lae_plugin.settings import Settings
from redrock_hooks.errors import InputError
from tests.support.files import write_run, write_sidecar, write_spectra
from tests.support.fuzzing import corrupt_bytes
from tests.support.spectra import add_noise, make_lae

Z = np.array([3.0, 2.4, 2.2, 3.3])
CLASSES = ["LAE", "NONE", "AGN", "OTHER"]


@pytest.fixture
def outdir(tmp_path):
    return write_run(tmp_path, Z, add_noise(make_lae(Z), 0.2), CLASS=CLASSES)


@pytest.mark.parametrize("name", ["lae-catalog.fits", "catalog.ecsv"])
def test_the_file_holds_the_laes_and_agn_with_units(outdir, name):
    for _ in range(2):  # the second time, the catalog lies among the sidecars
        assert main(["catalog", str(outdir), "-o", str(outdir / name), "--overwrite"]) == 0
    catalog = Table.read(outdir / name)
    assert catalog.colnames == list(COLUMNS)
    assert list(catalog["CLASS"]) == ["LAE", "AGN"]
    assert list(catalog["TARGETID"]) == [39627000000000001, 39627000000000003]
    assert catalog["FLUX"].quantity[0].to_value("erg/(s cm2)") == pytest.approx(5e-16, abs=1e-20)
    assert (catalog["EW"].unit, catalog["LUMINOSITY"].unit) == (units.AA, units.erg / units.s)
    assert list(catalog["EW"]) == pytest.approx([50, 50], rel=0.1)
    assert (catalog.meta["MODEL"], catalog.meta["DELTA_V"]) == ("fast", -250)


def test_dust_and_luminosity_agree_with_a_direct_calculation(tmp_path):
    # Fitzpatrick's (1999) spline for R = 3.1 passes through A / E(B-V) = 3.806 at 4670 A.
    z, transmission = np.array([4670 / LYA - 1]), 10 ** (-0.4 * 0.1 * 3.806)
    photometry = {"EBV": 0.1, "FLUX_G": 1.0, "FLUX_R": 10.0, "FLUX_Z": -1.0, "FLUX_IVAR_G": 100.0, "FLUX_IVAR_R": 1.0}
    spectra = add_noise(make_lae(z) * extinction.compute_transmission(0.1, MERGED_WAVE), 1e-3)
    row = build_catalog(write_run(tmp_path, z, spectra, fibermap=photometry, FLUX=50 * transmission))[0]
    assert (row["FLUX"], row["EW"]) == pytest.approx((50, 50), rel=2e-3)

    steps = np.linspace(1, 1 + row["Z_SYS"], 1000)
    mpc = steps[-1] * 299792.458 / 67.66 * np.trapezoid((0.3111 * steps**3 + 0.6889) ** -0.5, steps)
    assert row["LUMINOSITY"] == pytest.approx(4 * np.pi * (mpc * 3.0857e24) ** 2 * 50e-17, rel=3e-3)
    assert row["LUMINOSITY_ERR"] / row["LUMINOSITY"] == pytest.approx(2 / transmission / 50, rel=3e-3)
    assert (row["MAG_G"], row["G_R"]) == pytest.approx((22.5 - 0.3214, 2.5 - 0.1049), abs=1e-3)
    assert row["G_R_ERR"] == pytest.approx(0.1086 * np.sqrt(2), rel=1e-3)
    assert np.isnan(row["R_Z"])


def test_a_cut_down_fibermap_and_no_redrock_file_give_fill_values(outdir, caplog):
    row = build_catalog(outdir)[0]
    assert np.isnan([row[name] for name in ("TARGET_RA", "EBV", "G_R", "RR_Z")]).all()
    assert (row["FLUX"], row["RR_LINE"], row["RR_ZWARN"]) == (50, "", -1)
    assert "not corrected for dust" in caplog.text


def test_the_deepest_unmasked_repeat_is_primary(tmp_path, caplog):
    for name, sigma, flags in ("a", 0.5, 0), ("b", 0.2, 0), ("c", 0.1, Flag.MASKED_LINE):
        ids, settings = [7, ord(name)], Settings(rate=0.5 if name == "c" else 0.01)
        outdir = write_run(
            tmp_path, Z[:2], add_noise(make_lae(Z[:2]), sigma), name, ids, settings=settings, FLAGS=flags
        )
    catalog = build_catalog(outdir, allow_partial=True)
    assert list(catalog["PRIMARY"]) == [False, True, True, True, False, True]
    assert list(catalog["N_DETECTIONS"]) == [3, 1] * 3
    assert catalog.meta["RATE"] == "mixed"
    assert "mixed settings: RATE" in caplog.text


def test_rows_keep_their_spectra_across_chunks_and_a_repeated_targetid(tmp_path, monkeypatch):
    monkeypatch.setattr(detections, "CHUNK_SIZE", 3)
    widths = np.array([20, 40, 60, 80])
    catalog = build_catalog(write_run(tmp_path, Z, add_noise(make_lae(Z, ew=widths[:, None]), 0.01), ids=[9, 5, 9, 2]))
    assert list(catalog["EW"]) == pytest.approx(widths, rel=0.02)
    assert catalog["PRIMARY"].sum() == 3


def test_the_line_that_redrock_fitted_is_named():
    wave = 4 * LYA
    fits = [(wave / 3728.5 - 1, "GALAXY"), (wave / 1549.5 - 0.99, "QSO"), (3, "QSO"), (0.9, "GALAXY"), (0, "STAR")]
    z, spectype = map(np.array, zip(*fits, strict=True))
    assert list(identify_redrock_line(np.full(5, 3.0), z, spectype)) == ["[O II]", "C IV", "Lya", "", ""]


@pytest.mark.parametrize("name", ["catalog.fits", "catalog.ecsv"])
def test_no_detections_give_an_empty_catalog(tmp_path, name):
    outdir = write_run(tmp_path, Z, add_noise(make_lae(Z), 0.2), CLASS="NONE")
    assert main(["catalog", str(outdir), "-o", str(tmp_path / name)]) == 0
    catalog = Table.read(tmp_path / name)
    assert (len(catalog), catalog.colnames) == (0, list(COLUMNS))


@pytest.mark.parametrize("command", ["catalog", "stack"])
def test_moved_coadds_are_named_and_a_link_restores_them(outdir, tmp_path, command, capsys):
    moved, output = (tmp_path / "in").rename(tmp_path / "moved"), tmp_path / "result.fits"
    assert main([command, str(outdir), "-o", str(output)]) == 1
    assert "in/coadd-0.fits has moved" in capsys.readouterr().err
    assert not output.exists()
    (outdir / "coadd-0.fits").symlink_to(moved / "coadd-0.fits")
    assert main([command, str(outdir), "-o", str(output)]) == 0


@pytest.mark.parametrize("command", ["catalog", "stack"])
@pytest.mark.parametrize("output", ["in/coadd-0.fits", "out/lae-0.fits", "out", "result.txt"])
def test_an_output_that_is_an_input_or_has_no_format_is_rejected(outdir, tmp_path, command, output):
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert main([command, str(outdir), "-o", str(tmp_path / output)]) == 2
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


def test_an_absurd_pixel_is_a_bad_pixel(tmp_path):
    flux, ivar = add_noise(make_lae(Z[:2]), 0.2)
    flux[0, MERGED_WAVE.searchsorted(1280 * (1 + Z[0]))] = ivar[1, MERGED_WAVE.searchsorted(1280 * (1 + Z[1]))] = 3e38
    assert list(build_catalog(write_run(tmp_path, Z[:2], (flux, ivar)))["EW"]) == pytest.approx([50, 50], rel=0.1)


def test_a_coadd_of_other_targets_is_rejected(outdir, tmp_path):
    with fitsio.FITS(tmp_path / "in/coadd-0.fits", "rw") as coadd:
        coadd["FIBERMAP"].write_column("TARGETID", np.arange(4))
    with pytest.raises(InputError, match=r"coadd-0\.fits: has (changed|no spectrum)"):
        build_catalog(outdir)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # corrupt numbers overflow
@pytest.mark.parametrize("name", ["in/coadd-0.fits", "out/lae-0.fits"])
def test_a_corrupt_file_is_named_or_changes_no_other_row(outdir, tmp_path, name):
    """One corrupt byte lies in at most one of the two detections."""
    expected, path, error_count = build_catalog(outdir), tmp_path / name, 0
    with fitsio.FITS(path) as hdus:
        offsets = hdus[-1].get_offsets()
        table_bytes = range(offsets["data_start"], offsets["data_start"] + 300)
    content, status = path.read_bytes(), path.stat()
    for corrupt in [*corrupt_bytes(content, 15, offsets=table_bytes), content[: offsets["data_start"] + 10]]:
        path.write_bytes(corrupt)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        try:
            catalog = build_catalog(outdir)
        except InputError as error:
            assert str(error).startswith(str(tmp_path))
            error_count += 1
        else:
            assert np.isin(expected["EW"], catalog["EW"]).any()
    assert 0 < error_count < 16


@pytest.mark.parametrize(("command", "hdu"), [("catalog", "CATALOG"), ("stack", "BINS")])
def test_a_partial_run_needs_allow_partial_and_marks_the_output(outdir, tmp_path, capsys, command, hdu):
    arguments = [command, str(outdir), "-o", str(output := tmp_path / "result.fits")]
    assert main(arguments) == 0
    assert "PARTIAL" not in fitsio.read_header(output, hdu)
    (outdir / "lae-1.fits").write_bytes((outdir / "lae-0.fits").read_bytes()[:4000])
    assert main([*arguments, "--overwrite"]) == 1
    assert "lae-1.fits" in capsys.readouterr().err
    assert main([*arguments, "--overwrite", "--allow-partial"]) == 0
    assert fitsio.read_header(output, hdu)["PARTIAL"] is True


@pytest.mark.parametrize("command", ["catalog", "stack"])
@pytest.mark.parametrize("output", ["in/coadd-0.fits", "out/lae-0.fits"])
def test_overwrite_never_replaces_a_file_of_the_run(outdir, tmp_path, command, output):
    content = (tmp_path / output).read_bytes()
    assert main([command, str(outdir), "-o", str(tmp_path / output), "--overwrite"]) == 2
    assert (tmp_path / output).read_bytes() == content


def test_kept_fits_are_listed_and_a_blend_has_no_equivalent_width(tmp_path, capsys):
    flags = [0, Flag.KEPT_REDROCK, Flag.KEPT_QUASAR, Flag.NOISY]
    outdir = write_run(tmp_path, Z, add_noise(make_lae(Z), 0.2), FLAGS=flags)
    assert main(["catalog", str(outdir), "-o", str(tmp_path / "catalog.fits")]) == 0
    assert "2 LAE, 0 AGN, 2 with Redrock's fit kept" in capsys.readouterr().out
    catalog = Table.read(tmp_path / "catalog.fits", mask_invalid=False)
    assert list(catalog["RR_KEPT"]) == [False, True, True, False]
    assert list(np.isnan(catalog["EW"])) == [False, True, False, False]


def test_lya_is_measured_in_every_arm_and_where_arms_overlap(tmp_path):
    z = np.array([3.755, 4.5, 5.23, 6.0])
    spectra, settings = add_noise(make_lae(z, blue=0.3), 1e-3), Settings(z_range=(1.97, 6.0))
    catalog = build_catalog(write_run(tmp_path, z, spectra, settings=settings, FLUX_LIMIT=50))
    assert list(catalog["EW"]) == pytest.approx([50] * 4, rel=0.02)
    assert list(catalog["BLUE_RATIO"]) == pytest.approx([0.35] * 4, abs=0.03)
    assert (list(catalog["COMPLETENESS"]), catalog.meta["ZMAX"]) == ([0.5] * 4, 6.0)


def test_completeness_rises_with_flux_and_is_unknown_outside_the_prior(tmp_path):
    z = np.array([3.0, 3.0, 3.0, 4.0])
    catalog = build_catalog(write_run(tmp_path, z, add_noise(make_lae(z), 0.2), FLUX_LIMIT=[100, 50, 10, 10]))
    np.testing.assert_allclose(catalog["COMPLETENESS"], [0.08, 0.5, 1, np.nan], atol=0.08)


def test_the_default_completeness_is_shallower_without_a_redshift_prior_and_unknown_for_the_paper_model(tmp_path):
    z = np.array([3.0, 3.0])
    priors = {"PRIOR_FUNCTION": ["tophat", ""], "PRIOR_Z": [3, np.nan], "PRIOR_SIGMA": [0.2, np.nan]}
    for model, expected in ("fast", [0.94, 0.85]), ("paper", [np.nan] * 2):
        spectra, settings = add_noise(make_lae(z), 0.2), Settings(model=model)
        catalog = build_catalog(write_run(tmp_path, z, spectra, settings=settings, FLUX_LIMIT=25, **priors))
        np.testing.assert_allclose(catalog["COMPLETENESS"], expected, atol=0.01)


def test_the_observation_columns_come_from_the_coadds_tables(tmp_path):
    fibermap = {"SV3_DESI_TARGET": 2**62 + 1, "SCND_TARGET": 8}
    coadd = write_spectra(
        tmp_path / "coadd-0.fits",
        *add_noise(make_lae(Z[:2]), 0.2),
        {"TARGETID": np.array([5, 4])} | {key: np.full(2, value) for key, value in fibermap.items()},
    )
    fitsio.write(coadd, {"TSNR2_LRG": np.array([100.0, 200.0])}, extname="SCORES")
    fitsio.write(coadd, {"TARGETID": np.array([4, 5, 4]), "FIBER": np.array([7, 8, 9])}, extname="EXP_FIBERMAP")
    write_sidecar(tmp_path / "out/lae-0.fits", np.array([4, 5]), {"CLASS": "AGN", "Z_LYA": 3.0}, COADD=str(coadd))
    rows = build_catalog(tmp_path / "out")["EFFTIME_SPEC", "FIBER", "SV3_DESI_TARGET", "SCND_TARGET", "DESI_TARGET"]
    assert list(rows.iterrows()) == [(2430, 7, 2**62 + 1, 8, 0), (1215, 8, 2**62 + 1, 8, 0)]


def test_other_rows_can_be_selected_for_measurement(tmp_path):
    outdir = write_run(tmp_path, Z, add_noise(make_lae(Z), 0.2), CLASS=CLASSES, FLUX=np.nan, FWHM=np.nan)
    parts = detections.map_detections(outdir, measure_detections, select=lambda table: table["CLASS"] != "AGN")
    assert list(assemble_catalog(parts)["CLASS"]) == ["LAE", "NONE", "OTHER"]

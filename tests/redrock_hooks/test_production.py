import gzip
import json
import os
import shutil
from pathlib import Path

import fitsio
import numpy as np
import pytest

from redrock_hooks.driver.filters import Filters
from redrock_hooks.errors import UsageError
from redrock_hooks.io.redrock import read_redrock
from redrock_hooks.io.sidecar import resolve_source_files
from tests.redrock_hooks import fake_plugin

LAYOUTS = {
    "healpix/main/dark/90/9000": ("main-dark-9000", {}),
    "spectra/sv3/bright/164/16400": ("sv3-bright-16400", {}),
    "tiles/cumulative/80/20210101": ("3-80-thru20210101", {"TILEID": 80}),
    "tiles/pernight/81/20210101": ("3-81-20210101", {"TILEID": 81}),
    "tiles/1x_depth/81/1": ("3-81-1xsubset1", {"TILEID": 81}),
}


@pytest.fixture
def production(tmp_path):
    """As in DR1, a tile's survey and program stand only in the production's table of tiles."""
    for number, (directory, (name, header)) in enumerate(LAYOUTS.items()):
        fake_plugin.write_pair(tmp_path / "prod" / directory, name, 10 * number + np.arange(3), header=header)
    tiles = {"TILEID": np.array([80, 81]), "SURVEY": np.array(["main", "sv1"]), "PROGRAM": np.array(["dark", "other"])}
    fitsio.write(tmp_path / "prod/tiles-prod.fits", tiles, extname="TILE_COMPLETENESS")
    return tmp_path / "prod"


def get_statuses(summary):
    return [file.status for file in summary.files]


def take_snapshot(directory):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.rglob("*.fits*")}


def read_spectypes(path):
    return fitsio.read(path, "REDSHIFTS")["SPECTYPE"].tolist()


def test_every_layout_is_mirrored_and_the_inputs_stay(production, tmp_path):
    (production / "healpix/main/dark/90/9000/emline-main-dark-9000.fits").write_text("lines")
    fake_plugin.write_pair(production / "exposures/20210101")
    before, out = take_snapshot(production), tmp_path / "out"
    summary = fake_plugin.run(production, out)

    assert take_snapshot(production) == before
    assert summary.counts == {"spectra": 15, "FAKE": 5}
    (template,) = out.glob("template-fake-*.fits")
    for directory, (name, _) in LAYOUTS.items():
        redrock, sidecar = out / directory / f"redrock-{name}.fits", out / directory / f"fake-{name}.fits"
        assert read_spectypes(redrock) == ["QSO", "FAKE", "QSO"]
        assert fitsio.read_header(redrock)["TEMFIL01"] == str(template)
        assert (out / directory / f"coadd-{name}.fits").readlink() == production / directory / f"coadd-{name}.fits"
        header = fitsio.read_header(sidecar, "FAKE")
        assert resolve_source_files(sidecar, header) == ([production / directory / f"coadd-{name}.fits"], redrock)
        assert (header["LEVEL"], header["TUNIT2"], header["TCOMM2"]) == (50, "Jy", "The brightest pixel")
    assert (out / "healpix/main/dark/90/9000/emline-main-dark-9000.fits").read_text() == "lines"
    saved = json.loads((out / "summary.json").read_text())
    assert (saved["done"], saved["failed"], len(saved["files"]), saved["settings"]) == (
        5,
        0,
        5,
        {"fake": {"LEVEL": 50}},
    )


def test_part_of_a_production_keeps_its_relative_path_and_loose_files_go_to_the_top(production, tmp_path):
    fake_plugin.run([production / "healpix/main", *production.glob("tiles/1x_depth/*/*/coadd-*")], tmp_path / "out")
    assert sorted(str(path.relative_to(tmp_path / "out")) for path in (tmp_path / "out").rglob("fake-*")) == [
        "fake-3-81-1xsubset1.fits",
        "healpix/main/dark/90/9000/fake-main-dark-9000.fits",
    ]


@pytest.mark.parametrize(
    ("filters", "taken"),
    [
        (Filters(surveys=["Main"]), [0, 2]),
        (Filters(programs=["dark"]), [0, 2]),
        (Filters(tiles=[81]), [3, 4]),
        (Filters(surveys=["sv1", "sv3"], programs=["other", "bright"]), [1, 3, 4]),
        (Filters(targetids=[12, 40, 999]), [1, 4]),
    ],
)
def test_filters_choose_files_and_a_dry_run_writes_nothing(production, tmp_path, filters, taken):
    summary = fake_plugin.run(production, tmp_path / "out", filters=filters, dry_run=True)
    chosen = {str(Path(file.coadd).parent.relative_to(production)) for file in summary.files if file.status == "to do"}
    assert chosen == {list(LAYOUTS)[number] for number in taken}
    assert get_statuses(summary).count("skipped") == 5 - len(taken)
    assert not (tmp_path / "out").exists()


def test_a_tile_outside_the_table_is_filtered_by_its_fibermap_or_fails_by_name(production, tmp_path):
    (production / "tiles-prod.fits").unlink()
    with fitsio.FITS(next(production.glob("tiles/cumulative/*/*/coadd-*")), "rw") as hdus:
        hdus["FIBERMAP"].write_keys({"SURVEY": "main", "PROGRAM": "DARK", "FAPRGRM": "dark"})
    summary = fake_plugin.run(production / "tiles", tmp_path / "out", filters=Filters(["main"], ["dark"]))
    assert get_statuses(summary) == ["failed", "done", "failed"]
    assert "coadd-3-81-1xsubset1.fits: cannot tell its survey and program" in summary.failed[0].reason


def test_a_mirror_is_filtered_by_its_productions_table_of_tiles(production, tmp_path):
    fake_plugin.run(production / "tiles", tmp_path / "mirror")
    summary = fake_plugin.run(tmp_path / "mirror", tmp_path / "out", filters=Filters(["main"]), dry_run=True)
    assert get_statuses(summary) == ["skipped", "to do", "skipped"]


def test_linked_directories_are_searched_once(tmp_path):
    fake_plugin.write_pair(tmp_path / "elsewhere")
    (tmp_path / "in").mkdir()
    for name, target in ("a", "elsewhere"), ("b", "elsewhere"), ("loop", "in"):
        (tmp_path / "in" / name).symlink_to(tmp_path / target)
    (file,) = fake_plugin.run(tmp_path / "in", tmp_path / "out").files
    assert file.coadd == str(tmp_path / "in/a/coadd-x.fits")
    assert (tmp_path / "out/a/coadd-x.fits").readlink() == tmp_path / "elsewhere/coadd-x.fits"


def test_a_mistyped_filter_is_an_error(production, tmp_path):
    with pytest.raises(UsageError, match="none of the 5 coadds"):
        fake_plugin.run(production, tmp_path / "out", filters=Filters(surveys=["mian"]))


def test_a_file_chosen_by_one_targetid_is_done_whole(tmp_path):
    coadd = fake_plugin.write_pair(tmp_path / "in", targetids=[11, 12, 13], bright=[1])
    fake_plugin.run(coadd, tmp_path / "out", filters=Filters(targetids=[11]))
    assert read_spectypes(tmp_path / "out/redrock-x.fits") == ["QSO", "FAKE", "QSO"]


def test_rows_are_joined_on_targetid(tmp_path):
    coadd = fake_plugin.write_coadd(tmp_path / "in/coadd-x.fits", [11, 12, 13, 14], bright=[0])
    fake_plugin.write_redrock(tmp_path / "in/redrock-x.fits", [14, 11, 12])
    fake_plugin.run(coadd, tmp_path / "out")
    assert read_spectypes(tmp_path / "out/redrock-x.fits") == ["QSO", "FAKE", "QSO"]
    assert fitsio.read(tmp_path / "out/fake-x.fits")["PEAK"].tolist() == [3, 100, 1]


def test_a_coadd_without_a_redrock_file_gets_the_sidecar_alone(tmp_path):
    summary = fake_plugin.run(fake_plugin.write_coadd(tmp_path / "in/coadd-x.fits", [1, 2]), tmp_path / "out")
    assert "no redrock file" in str(summary)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["coadd-x.fits", "fake-x.fits", "summary.json"]


def test_gzipped_files_in_an_unusually_named_directory_are_read(tmp_path):
    fake_plugin.write_pair(tmp_path / "plain")
    (directory := tmp_path / "Zoë's [1]: 100%").mkdir()
    for path in (tmp_path / "plain").iterdir():
        (directory / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    fake_plugin.run(directory, tmp_path / "out")
    sidecar = tmp_path / "out/fake-x.fits"
    (coadd,), redrock = resolve_source_files(sidecar, fitsio.read_header(sidecar))
    assert coadd == directory / "coadd-x.fits.gz"
    assert gzip.decompress(redrock.read_bytes())
    assert read_spectypes(redrock) == ["QSO", "FAKE", "QSO"]


def test_a_second_run_does_nothing_without_overwrite(production):
    out = production / "healpix/out"  # inside the input, and not to be taken for more of it
    fake_plugin.run(production, out)
    before = take_snapshot(out)
    assert get_statuses(fake_plugin.run(production, out)) == ["skipped"] * 5
    assert take_snapshot(out) == before
    assert get_statuses(fake_plugin.run(production, out, overwrite=True)) == ["done"] * 5
    assert get_statuses(fake_plugin.run(production, out, "--fake-level", 200)) == ["done"] * 5


@pytest.mark.parametrize(
    "change",
    [
        lambda source, out: os.utime(source / "coadd-a.fits", (1, 1)),
        lambda source, out: fake_plugin.write_redrock(source / "redrock-a.fits", [13, 12, 11]),
        lambda source, out: (source / "emline-a.fits").touch(),
        lambda source, out: (out / "redrock-a.fits").unlink(),
        lambda source, out: (out / "coadd-a.fits").unlink(),
        lambda source, out: (out / "fake-a.fits").unlink(),
        lambda source, out: os.truncate(out / "fake-a.fits", 5000),
        lambda source, out: os.truncate(out / "redrock-a.fits", 2880),
    ],
)
def test_only_what_is_stale_or_missing_is_done_again(tmp_path, change):
    source, out = tmp_path / "in", tmp_path / "out"
    fake_plugin.write_pair(source, "a"), fake_plugin.write_pair(source, "b")
    fake_plugin.run(source, out)
    change(source, out)
    assert get_statuses(fake_plugin.run(source, out)) == ["done", "skipped"]


def test_a_moved_outdir_or_a_lost_template_is_repaired(tmp_path):
    coadd = fake_plugin.write_pair(tmp_path / "in")
    fake_plugin.run(coadd, tmp_path / "old")
    out = (tmp_path / "old").rename(tmp_path / "new")
    for _ in range(2):
        assert get_statuses(fake_plugin.run(coadd, out)) == ["done"]
        Path(fitsio.read_header(out / "redrock-x.fits")["TEMFIL01"]).unlink()


def test_running_on_its_own_output_starts_from_redrocks_rows(tmp_path):
    fake_plugin.run(fake_plugin.write_pair(tmp_path / "in"), tmp_path / "once")
    fake_plugin.run(tmp_path / "once", tmp_path / "twice")
    fake_plugin.run(tmp_path / "twice", tmp_path / "none", "--fake-level", 200)
    rows = {name: fitsio.read(tmp_path / name / "redrock-x.fits").tobytes() for name in ("in", "once", "twice", "none")}
    assert rows["once"] == rows["twice"] != rows["in"] == rows["none"]


def test_outputs_that_would_destroy_something_are_rejected(tmp_path, monkeypatch):
    coadd = fake_plugin.write_pair(tmp_path / "in")
    (tmp_path / "link").symlink_to(tmp_path / "in")
    shutil.copytree(tmp_path / "in", tmp_path / "stock")
    monkeypatch.setenv("DESI_SPECTRO_REDUX", str(tmp_path))
    before = take_snapshot(tmp_path)
    for inputs, outdir, cause in [
        (coadd, "in", "overwrite the input"),
        (tmp_path / "in", "link", "overwrite the input"),
        (coadd, "stock", "overwrite Redrock's own"),
        (coadd, "in/coadd-x.fits", "not a directory"),
        (coadd, "daily/lae", "daily production"),
        (coadd, "Zoë", "not ASCII"),
        ([tmp_path / "in", tmp_path / "stock"], "out", "the same outputs"),
    ]:
        with pytest.raises(UsageError, match=cause):
            fake_plugin.run(inputs, tmp_path / outdir, overwrite=True)
    assert take_snapshot(tmp_path) == before


def write_plugin_fit(path):
    """Write a redrock file as `rrdesi --plugins` does."""
    fit = read_redrock(fake_plugin.write_redrock(path, [11, 12, 13]))
    path.write_bytes(fit.serialize_with_rows(fit.original, np.arange(1)))


@pytest.mark.parametrize(
    ("name", "write_file"),
    [
        ("redrock-x.fits", write_plugin_fit),
        ("redrock-x.fits", lambda path: fake_plugin.write_redrock(path, [11, 12, 13])),
        ("rrmodel-x.fits", write_plugin_fit),
        ("fake-x.fits", lambda path: fitsio.write(path, np.zeros(1, [("GRADE", "i4")]), clobber=True)),
        ("fake-x.fits", lambda path: path.write_text("notes")),
        ("summary.json", lambda path: path.write_text('{"notes": 1}')),
    ],
)
@pytest.mark.parametrize("after_a_run", [False, True])
def test_a_run_replaces_only_what_a_run_wrote(tmp_path, name, write_file, after_a_run):
    coadd, out = fake_plugin.write_pair(tmp_path / "in"), tmp_path / "out"
    out.mkdir()
    if after_a_run:
        fake_plugin.run(coadd, out)
    write_file(out / name)
    before = {path: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(UsageError, match=f"{name}, which no run wrote"):
        fake_plugin.run(coadd, out, overwrite=True)
    assert {path: path.read_bytes() for path in out.iterdir()} == before


def test_a_run_of_format_1_is_replaced(tmp_path):
    stored = Path(__file__).parents[1] / "format1/run"
    out, directory = shutil.copytree(stored, tmp_path / "out"), Path("healpix/main/dark/270/27000")
    (out / directory / "lae-main-dark-27000.fits").rename(out / directory / "fake-main-dark-27000.fits")
    fake_plugin.write_pair(tmp_path / "in" / directory, "main-dark-27000")
    assert get_statuses(fake_plugin.run(tmp_path / "in", out)) == ["done"]


def test_a_rerun_removes_the_outputs_whose_inputs_are_gone(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    coadd, _ = fake_plugin.write_pair(source), fake_plugin.write_model(source, [11, 12, 13])
    (source / "emline-x.fits").touch()
    fake_plugin.run(coadd, out)
    (out / "qso_qn-x.fits").symlink_to(coadd)  # the user's own
    (source / "redrock-x.fits.gz").write_bytes(gzip.compress((source / "redrock-x.fits").read_bytes()))
    for removed, expected in [
        (["redrock-x.fits", "emline-x.fits"], {"redrock-x.fits.gz", "rrmodel-x.fits"}),
        (["redrock-x.fits.gz"], set()),
    ]:
        for name in removed:
            (source / name).unlink()
        assert get_statuses(fake_plugin.run(coadd, out)) == ["done"]
        assert {path.name for path in out.glob("*-x.*")} == {"coadd-x.fits", "fake-x.fits", "qso_qn-x.fits", *expected}


def test_links_follow_inputs_that_have_moved(tmp_path):
    fake_plugin.run(fake_plugin.write_pair(tmp_path / "old"), tmp_path / "out")
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    assert get_statuses(fake_plugin.run(tmp_path / "new", tmp_path / "out")) == ["done"]
    assert (tmp_path / "out/coadd-x.fits").readlink() == tmp_path / "new/coadd-x.fits"

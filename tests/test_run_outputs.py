"""What a reader makes of a partial or mixed run. Every spectrum is noise: only the files matter."""

import os
import shutil
from pathlib import Path

import fitsio
import numpy as np
import pytest

from lae_plugin import Settings, run
from lae_plugin.run_outputs import find_run_outputs
from redrock_hooks.driver import Filters
from redrock_hooks.errors import InputError
from redrock_hooks.parallel import executor
from tests.support.files import write_coadd, write_sidecar

FORMAT_1 = Path(__file__).with_name("format1")


@pytest.fixture
def coadds(tmp_path, monkeypatch):
    monkeypatch.setattr(executor, "choose_worker_count", lambda device: 1)
    return [
        write_coadd(
            tmp_path / f"in/healpix/{survey}/dark/0/{pixel}/coadd-{survey}-dark-{pixel}.fits", 2, first=2 * pixel
        )
        for pixel, survey in enumerate(["main", "main", "sv3"])
    ]


@pytest.fixture
def out(tmp_path, coadds):
    assert not run(tmp_path / "in", tmp_path / "out").failed
    return tmp_path / "out"


def assert_partial(outdir, cause, sidecar_count):
    with pytest.raises(InputError, match=f"(?s)--allow-partial.*{cause}"):
        find_run_outputs(outdir)
    outputs = find_run_outputs(outdir, allow_partial=True)
    assert outputs.problems
    assert len(outputs.sidecar_paths) == sidecar_count


def test_a_whole_run_is_found_also_in_part_and_through_links(out, tmp_path):
    fitsio.write(out / "lae-catalog.fits", np.zeros(1, [("TARGETID", "i8")]), extname="CATALOG")
    (linked := tmp_path / "linked").mkdir()
    for name, target in ("a", out / "healpix/main"), ("again", out / "healpix/main"), ("loop", linked):
        (linked / name).symlink_to(target)
    first = find_run_outputs(out).sidecar_paths[0]
    for outdir, count in (out, 3), (out / "healpix/sv3", 1), (linked, 2), (first, 1):
        assert len(find_run_outputs(outdir).sidecar_paths) == count
    shutil.rmtree(tmp_path / "in")  # a coadd that has moved has not changed
    assert not find_run_outputs(out).problems
    for outdir, cause in (tmp_path / "in", "no such directory"), (tmp_path / "empty", "holds no lae-"):
        (tmp_path / "empty").mkdir(exist_ok=True)
        with pytest.raises(InputError, match=cause):
            find_run_outputs(outdir)


def test_a_failure_counts_until_that_file_is_done(coadds, tmp_path):
    content, out = coadds[1].read_bytes(), tmp_path / "out"
    os.truncate(coadds[1], 9000)
    run(tmp_path / "in", out, filters=Filters(["main"]))
    run(tmp_path / "in", out, filters=Filters(["sv3"]))
    assert_partial(out, "coadd-main-dark-1.fits: truncated", 2)
    assert_partial(out / "healpix/main", "coadd-main-dark-1.fits: truncated", 1)
    assert not find_run_outputs(out / "healpix/sv3").problems
    coadds[1].write_bytes(content)
    run(coadds[1], out)
    assert len(find_run_outputs(out).sidecar_paths) == 3


def test_a_mistyped_input_counts_until_the_next_run(out, coadds, tmp_path):
    run(tmp_path / "typo.fits", out)
    assert_partial(out, "typo.fits", 3)
    run(tmp_path / "in", out)
    assert not find_run_outputs(out).problems


def test_an_interrupted_run(coadds, tmp_path, monkeypatch):
    run(coadds[0].parent, tmp_path / "out")

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("redrock_hooks.driver.worker.run_plugins_on_group", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "in", tmp_path / "out")
    assert_partial(tmp_path / "out", "coadd-sv3-dark-2.fits: the run was interrupted", 1)


@pytest.mark.parametrize(
    ("change", "cause", "sidecar_count"),
    [
        (lambda out, coadds: (out / ".lock-0-1@node").touch(), "still writing it, or was killed", 3),
        (lambda out, coadds: (out / "summary.json").unlink(), "no readable summary.json", 3),
        (lambda out, coadds: shutil.rmtree(out / "healpix/sv3"), "lae-sv3-dark-2.fits: is missing", 2),
        (lambda out, coadds: os.truncate(next(out.rglob("lae-sv3*")), 2880), "lae-sv3-dark-2.fits: ", 2),
        (lambda out, coadds: write_coadd(coadds[0], 2, seed=1), "coadd-main-dark-0.fits: has changed", 2),
        (lambda out, coadds: run(coadds[0], out), "lae-main-dark-0.fits describe the same coadd", 3),
        (lambda out, coadds: run(coadds[0].parent, out, Settings(threshold=0.9)), "THRESH is 0.9 in .*dark-0", 3),
        (lambda out, coadds: run(coadds[0].parent, out, Settings(model="paper")), "MODELSUM", 3),
    ],
)
def test_a_problem_is_named(out, coadds, change, cause, sidecar_count):
    change(out, coadds)
    assert_partial(out, cause, sidecar_count)


def test_an_unreadable_directory_is_named(out, monkeypatch):
    scandir = os.scandir

    def deny_sv3(path):  # root can read a directory of mode 0
        if str(path).endswith("sv3"):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_sv3)
    assert_partial(out, "healpix/sv3: Permission denied", 2)


def test_outputs_of_rrdesi_need_no_summary_but_a_sidecar_for_each_fit(tmp_path):
    for name, targetids in ("main-dark-1", [1, 2]), ("part", [3]):  # one coadd, fitted in parts
        write_sidecar(tmp_path / f"lae-{name}.fits", targetids, {}, COADD="/coadd-main-dark-1.fits")
    (tmp_path / "redrock-main-dark-1.fits").touch()
    assert len(find_run_outputs(tmp_path).sidecar_paths) == 2
    (tmp_path / "redrock-main-dark-2.fits").touch()
    assert_partial(tmp_path, "redrock-main-dark-2.fits: has no lae-", 2)


def test_a_run_of_format_1_is_read_and_its_failures_count(tmp_path):
    out = shutil.copytree(FORMAT_1 / "run", tmp_path / "out")
    assert len(find_run_outputs(out).sidecar_paths) == 1
    text = (out / "summary.json").read_text()
    (out / "summary.json").write_text(text.replace('"status": "done"', '"status": "failed"'))
    assert_partial(out, "coadd-main-dark-27000.fits", 1)

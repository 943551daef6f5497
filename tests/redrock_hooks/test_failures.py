import fcntl
import json
import os
import resource
import subprocess
import sys
import time

import fitsio
import numpy as np
import pytest

from redrock_hooks.errors import UsageError
from redrock_hooks.io import raw_fits
from redrock_hooks.io.fits import open_fits
from redrock_hooks.io.redrock import read_redrock
from tests.redrock_hooks import fake_plugin
from tests.support.fuzzing import corrupt_bytes


def test_each_bad_file_fails_alone_with_its_reason(tmp_path):
    source = tmp_path / "in"
    for name in "good", "cut", "empty", "mismatched", "night", "text", "plugin":
        fake_plugin.write_pair(source, name, [1, 2, 66 if name == "plugin" else 3], header={"NIGHT": 1})
    os.truncate(source / "coadd-cut.fits", 30000)
    os.truncate(source / "redrock-empty.fits", 0)
    fake_plugin.write_redrock(source / "redrock-mismatched.fits", [1, 2, 4])
    fake_plugin.write_redrock(source / "redrock-night.fits", [1, 2, 3], header={"NIGHT": 2})
    (source / "coadd-text.fits").write_text("<html>")
    (source / "coadd-dangling.fits").symlink_to("nowhere")
    os.mkfifo(source / "coadd-pipe.fits")

    inputs = [source, tmp_path / "typo.fits"]
    summary = fake_plugin.run(inputs, tmp_path / "out", "--fake-fail", "scan", "--fake-failing-targetid", 66)
    assert len(summary.failed) == 9
    for reason in [
        "coadd-cut.fits: truncated",
        "redrock-empty.fits: the file is empty",
        "redrock-mismatched.fits: does not match its coadd, which lacks 1 of its targets, such as TARGETID 4",
        "redrock-night.fits: does not match its coadd: its NIGHT is 2, not 1",
        "coadd-text.fits: not a FITS file",
        "coadd-dangling.fits: cannot be read: No such file",
        "coadd-pipe.fits: not a file",
        "typo.fits: cannot be read: No such file",
        "coadd-plugin.fits: in plugin fake: ZeroDivisionError: injected failure",
    ]:
        assert reason in str(summary)
    assert [path.name for path in (tmp_path / "out").glob("redrock*")] == ["redrock-good.fits"]


def test_a_corrupt_card_that_nothing_needs_fails_no_file(tmp_path):
    fake_plugin.write_pair(tmp_path / "in")
    path = tmp_path / "in/redrock-x.fits"
    path.write_bytes(path.read_bytes().replace(b"'   / HDU checksum", b"\xff   / HDU checksum", 1))
    assert not fake_plugin.run(tmp_path / "in", tmp_path / "out").failed


def test_a_directory_without_coadds_or_a_redrock_file_as_input_is_rejected(tmp_path):
    with pytest.raises(UsageError, match="name only the coadd"):
        fake_plugin.run(tmp_path / "redrock-x.fits", tmp_path / "out")
    with pytest.raises(UsageError, match="holds no coadd"):
        fake_plugin.run(tmp_path, tmp_path / "out")


@pytest.mark.parametrize("kind", ["coadd", "redrock"])
def test_random_corruption_gives_a_named_error_or_a_valid_file(tmp_path, kind):
    good = fake_plugin.write_pair(tmp_path / "good").parent
    (source := tmp_path / "in").mkdir()
    content, other = (good / f"{kind}-x.fits").read_bytes(), "redrock" if kind == "coadd" else "coadd"
    header_offsets = np.flatnonzero(np.frombuffer(content, "u1") > 32)  # mostly the headers' text
    for number, corrupt in enumerate(corrupt_bytes(content, int(os.environ.get("FUZZ_FILES", 150)), 2, header_offsets)):
        (source / f"{kind}-{number}.fits").write_bytes(corrupt if number % 10 else corrupt[: number * 199])
        (source / f"{other}-{number}.fits").symlink_to(good / f"{other}-x.fits")
    summary = fake_plugin.run(source, tmp_path / "out")

    assert 0 < len(summary.failed) < len(summary.files)
    assert [file.reason for file in summary.failed if "Error" in file.reason or "died" in file.reason] == []
    assert all(file.reason.startswith(str(source)) for file in summary.failed)
    for path in (tmp_path / "out").glob("redrock-*"):
        assert read_redrock(path).original.tobytes() == read_redrock(source / path.name).redshifts.tobytes()


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs worker processes")
def test_a_worker_that_dies_fails_one_file(tmp_path, run_command):
    fake_plugin.write_production(tmp_path / "in", 6)
    argv = "--fake-fail", "crash", "--fake-failing-targetid", 5000
    process = run_command(sys.executable, fake_plugin.__file__, tmp_path / "in", tmp_path / "out", *argv)
    assert process.returncode == 1
    assert "coadd-main-dark-5.fits: its process died with status -9\n5 files done" in process.stdout


def test_a_full_disk_leaves_no_partial_file(tmp_path, run_command):
    source, out = tmp_path / "in", tmp_path / "out"
    fake_plugin.run(fake_plugin.write_pair(source, "small"), out)
    fake_plugin.write_pair(source, "large", np.arange(500))

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    process = run_command(sys.executable, fake_plugin.__file__, source, out, preexec_fn=limit_file_size)
    assert process.returncode == 1
    assert "out/redrock-large.fits: File too large" in process.stdout
    assert not [*out.glob("*large*"), *out.glob(".*")]
    assert [file.status for file in fake_plugin.run(source, out).files] == ["done", "skipped"]


def append_zeros(path, name, rows, width, **cards):
    """Add a table or an image of `rows` x `width` bytes, which is sparse on disk."""
    kind = "BINTABLE" if cards else "IMAGE"
    start = {"XTENSION": kind, "BITPIX": 8, "NAXIS": 2, "NAXIS1": width, "NAXIS2": rows, "PCOUNT": 0, "GCOUNT": 1}
    with path.open("ab") as file:
        file.write(
            raw_fits.join_cards([raw_fits.make_card(*card) for card in (start | cards | {"EXTNAME": name}).items()])
        )
        file.truncate(file.tell() + rows * width + -rows * width % raw_fits.BLOCK_BYTES)


def test_files_past_a_size_limit_or_past_the_memory_fail_alone(tmp_path, run_command):
    source = tmp_path / "in"
    for name in "good", "heavy", "huge":
        fake_plugin.write_pair(source, name)
    append_zeros(source / "redrock-heavy.fits", "MODEL", 1900, 2**20)
    append_zeros(source / "redrock-huge.fits", "MODEL", 3000, 2**20)
    for name, rows, argv in ("long", 1_000_001, 1), ("wide", 1000, 2**20):
        fitsio.write(source / f"coadd-{name}.fits", None)
        columns = {"TFIELDS": 1, "TTYPE1": "TARGETID", "TFORM1": f"{argv}K"}
        append_zeros(source / f"coadd-{name}.fits", "FIBERMAP", rows, 8 * argv, **columns)
    with fitsio.FITS(fake_plugin.write_coadd(source / "coadd-fine.fits", [1], arms=""), "rw") as hdus:
        for kind in "WAVELENGTH", "FLUX", "IVAR":
            hdus.write(np.arange(20_001, dtype="f4"), extname=f"B_{kind}")

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))

    process = run_command(sys.executable, fake_plugin.__file__, source, tmp_path / "out", preexec_fn=limit_memory)
    for line in [
        "coadd-fine.fits: B_WAVELENGTH has shape (20001,), not 1 to 20,000 pixels",
        "coadd-heavy.fits: out of memory",
        "redrock-huge.fits: larger than 2 GB",
        "coadd-long.fits: FIBERMAP has more than 1,000,000 rows or 2 GB",
        "coadd-wide.fits: FIBERMAP has more than 1,000,000 rows or 2 GB",
        "1 file done",
    ]:
        assert line in process.stdout


def wait_until_unlocked(directory):
    """Workers may outlive their killed parent by a moment."""
    for path in directory.glob(".lock-*"):
        with path.open() as stream:
            fcntl.flock(stream, fcntl.LOCK_EX)


def test_a_killed_run_leaves_whole_files_and_resumes(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    fake_plugin.write_production(source, 40)
    # The smallest file comes last and hangs, so the run cannot end first. A file's link is its last output.
    command = [sys.executable, fake_plugin.__file__, source, out, "--fake-fail", "hang", "--fake-failing-targetid", "0"]
    with subprocess.Popen(command, start_new_session=True) as process:
        while process.poll() is None and not any(out.rglob("coadd-*.fits")):
            time.sleep(0.002)
        os.killpg(process.pid, 9)
    wait_until_unlocked(out)
    for path in out.rglob("*.fits"):
        with open_fits(path) as (hdus, _):
            assert len(hdus) > 1
    assert "to do" in {status for _, status, _ in json.loads((out / "summary.json").read_text())["manifest"].values()}
    (out / ".partial-left").touch()
    os.utime(out / ".partial-left", (1, 1))

    summary = fake_plugin.run(source, out)
    assert {file.status for file in summary.files} == {"done", "skipped"}
    assert sum((fitsio.read(path)["SPECTYPE"] == "FAKE").sum() for path in out.rglob("redrock-*")) == 40
    assert not list(out.rglob(".*"))

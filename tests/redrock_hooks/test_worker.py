"""Scanning files together, and overlapping the scan with reading and writing."""

import sys
import threading
from collections import Counter

import fitsio
import numpy as np
import pytest

from redrock_hooks.batch import join_batches, open_batch
from redrock_hooks.driver import worker
from redrock_hooks.driver.job import Job
from redrock_hooks.io.coadd import FileReader
from redrock_hooks.parallel import executor
from tests.redrock_hooks import fake_plugin


@pytest.fixture(autouse=True)
def use_one_process(monkeypatch):
    monkeypatch.setattr(executor, "choose_worker_count", lambda device: 1)


def read_tables(outdir):
    return [fitsio.read(path) for path in sorted(outdir.rglob("fake-*"))]


def test_small_files_are_scanned_together_with_the_same_results(tmp_path, monkeypatch):
    fake_plugin.write_production(tmp_path / "in", 8)
    for name, size in ("alone", 1), ("together", 20):
        monkeypatch.setitem(worker.GROUP_SPECTRA, "cpu", size)
        fake_plugin.run(tmp_path / "in", tmp_path / name)
    for alone, together in zip(read_tables(tmp_path / "alone"), read_tables(tmp_path / "together"), strict=True):
        assert alone[["TARGETID", "PEAK"]].tolist() == together[["TARGETID", "PEAK"]].tolist()
        assert alone["BATCH_SIZE"][0] == len(alone) < together["BATCH_SIZE"][0] <= 20


def test_only_files_with_the_same_arms_and_columns_are_joined(tmp_path):
    for name, keywords in {"a": {}, "b": {}, "c": {"arms": "BR"}, "d": {"EBV": np.zeros(2)}}.items():
        fake_plugin.write_coadd(tmp_path / f"in/coadd-{name}.fits", [1, 2], **keywords)
    fake_plugin.write_pair(tmp_path / "in", "e", [1, 2])
    fake_plugin.run(tmp_path / "in", tmp_path / "out")
    assert [table["BATCH_SIZE"][0] for table in read_tables(tmp_path / "out")] == [4, 4, 2, 2, 2]


def test_a_joined_batch_reads_any_rows_and_has_no_header(tmp_path):
    paths = fake_plugin.write_production(tmp_path, 2)
    with open_batch(paths[0], None) as (first, _), open_batch(paths[1], None) as (second, _):
        joined = join_batches([first, second]).take(np.array([4, 0, 2, 1]))
        assert joined.fibermap["TARGETID"].tolist() == [1002, 0, 1000, 1]
        assert (
            joined.spectra.arm("R").flux[:, 0].tolist()
            == joined.spectra.resolution("Z")[:, 0, 0].tolist()
            == [2, 0, 0, 1]
        )
        with pytest.raises(RuntimeError, match="no header"):
            joined.spectra.header.get("SURVEY")


def test_reading_scanning_and_writing_overlap(tmp_path, monkeypatch):
    monkeypatch.setitem(worker.GROUP_SPECTRA, "cpu", 1)
    barrier, call_counts = threading.Barrier(3, timeout=20), Counter()

    def wait_in_call(owner, name, call_number):
        function = getattr(owner, name)

        def wait_and_call(*args):
            call_counts[name] += 1
            if call_counts[name] == call_number:
                barrier.wait()
            return function(*args)

        monkeypatch.setattr(owner, name, wait_and_call)

    (
        wait_in_call(Job, "write", 1),
        wait_in_call(worker, "run_plugins_on_group", 2),
        wait_in_call(worker, "open_batch", 3),
    )
    fake_plugin.write_production(tmp_path / "in", 3)
    assert not fake_plugin.run(tmp_path / "in", tmp_path / "out").failed


def test_only_the_arms_that_the_plugin_reads_are_prefetched(tmp_path, monkeypatch):
    monkeypatch.setitem(worker.GROUP_SPECTRA, "cpu", 1)
    monkeypatch.setattr(FileReader, "prefetch", lambda self, arms: requests.append(arms))
    requests = []
    fake_plugin.write_production(tmp_path / "in", 4)
    fake_plugin.run(tmp_path / "in", tmp_path / "out")
    assert requests[2:] == [["B"], ["B"]]


def test_workers_on_a_gpu_are_set_up_after_the_fork(tmp_path, run_command):
    script = """if True:
        import os, sys
        from pathlib import Path
        from redrock_hooks.parallel import executor, resources
        from tests.redrock_hooks import fake_plugin

        def count_gpus():
            assert os.getpid() != parent
            return 2

        parent, resources.count_gpus, executor.choose_worker_count = os.getpid(), count_gpus, lambda device: 3
        fake_plugin.write_production(Path("in"), 6)
        assert not fake_plugin.run(Path("in"), "out", device="cuda").failed
    """
    process = run_command(sys.executable, "-c", script, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert len({table["PID"][0] for table in read_tables(tmp_path / "out")}) == 3

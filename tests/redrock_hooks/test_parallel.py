import json
import logging
import sys
import threading

import fitsio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from redrock_hooks.errors import UsageError
from redrock_hooks.parallel import mpi, resources
from redrock_hooks.parallel.executor import map_files, partition_by_cost
from tests.redrock_hooks import fake_plugin


@given(st.lists(st.integers(0, 10**6)), st.integers(1, 7))
def test_partitions_cover_every_item_and_differ_by_less_than_the_largest(costs, workers):
    partitions = partition_by_cost(costs, workers)
    loads = [sum(costs[index] for index in partition) for partition in partitions]
    assert sorted(index for partition in partitions for index in partition) == list(range(len(costs)))
    assert max(loads) - min(loads) <= max(costs, default=0)


def test_results_keep_their_order_and_failures_are_isolated():
    results = map_files(lambda state, item: state // item, [1, 0, 4], setup=lambda device: 8, costs=[1, 5, 9])
    assert [result.value for result in results] == [8, None, 2]
    assert results[1].error.startswith("0: ZeroDivisionError")


def test_the_next_item_is_prefetched_while_this_one_is_processed(monkeypatch):
    monkeypatch.setattr("redrock_hooks.parallel.executor.choose_worker_count", lambda device: 1)
    barrier = threading.Barrier(2, timeout=20)  # passed only if work and prefetch run at the same time

    def work(state, item):
        return item or barrier.wait() >= 0

    assert [result.value for result in map_files(work, [0, 7], prefetch=lambda item: barrier.wait())] == [True, 7]


def test_a_batch_job_gets_plain_progress_lines(caplog, monkeypatch):
    monkeypatch.setattr("redrock_hooks.parallel.progress.LOG_INTERVAL_SECONDS", 0)
    with caplog.at_level(logging.INFO, "redrock_hooks"):
        map_files(lambda state, item: item, [1, 2], label="Counting")
    assert "Counting: 2 of 2 files" in caplog.text


@pytest.mark.parametrize(("visible", "chosen"), [(4, [0, 1, 2, 3, 0]), (1, [0, 0, 0, 0, 0])])
def test_ranks_take_the_visible_gpus_round_robin(monkeypatch, visible, chosen):
    monkeypatch.setattr(resources, "count_gpus", lambda: visible)
    assert [resources.choose_device("cuda", rank) for rank in range(5)] == [f"cuda:{index}" for index in chosen]
    assert resources.choose_device("cuda:0", 3) == "cuda:0"
    for wrong in "cuda:4", "gpu":
        with pytest.raises(UsageError, match=wrong):
            resources.choose_device(wrong)


def test_cuda_without_a_gpu_is_an_error(tmp_path, run_command, mock, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    process = run_command("rrlae", "run", *mock, "-o", tmp_path / "out", "--device", "cuda")
    assert (process.returncode, process.stderr) == (
        2,
        "rrlae: error: device cuda was requested, but no CUDA GPU is visible\n",
    )
    assert not (tmp_path / "out").exists()


def test_mpi_is_not_started_on_a_login_node(monkeypatch):
    monkeypatch.setenv("NERSC_HOST", "perlmutter")
    monkeypatch.delenv("SLURM_JOB_NAME", raising=False)
    with pytest.raises(UsageError, match="login node"):
        mpi.get_communicator(True)


def test_ranks_without_the_mpi_option_are_rejected(tmp_path, run_command, mock):
    process = run_command("mpiexec", "-n", 2, "rrlae", "run", *mock, "-o", tmp_path / "out")
    assert process.returncode == 2
    assert "add --mpi" in process.stderr
    assert not (tmp_path / "out").exists()


def test_ranks_partition_the_files_and_finish_past_a_bad_one(tmp_path, run_command):
    coadds, out = fake_plugin.write_production(tmp_path / "in", 7), tmp_path / "out"
    coadds[3].write_bytes(b"")
    command = "mpiexec", "-n", 3, sys.executable, fake_plugin.__file__, tmp_path / "in", out, "--mpi"
    assert run_command(*command).returncode == 1
    summary = json.loads((out / "summary.json").read_text())
    assert (summary["done"], summary["failed"], summary["counts"]["FAKE"]) == (6, 1, 6)
    assert len({fitsio.read(path)["PID"][0] for path in out.rglob("fake-*")}) == 3

    fake_plugin.write_pair(coadds[3].parent, "main-dark-3")
    again = run_command(*command)  # with more ranks than files left
    assert again.returncode == 0
    assert "1 file done\n6 files skipped: up to date" in again.stdout


def test_a_failed_setup_ends_every_rank(tmp_path, run_command):
    coadd = fake_plugin.write_pair(tmp_path / "in")
    process = run_command(
        "mpiexec", "-n", 2, sys.executable, fake_plugin.__file__, coadd, tmp_path, "--mpi", "--fake-fail", "setup"
    )
    assert process.returncode
    assert "fake-model: No such file" in process.stderr

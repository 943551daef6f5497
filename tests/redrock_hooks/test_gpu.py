"""The commands on a GPU, each in a process of its own, as CUDA does not survive a fork."""

import sys

import fitsio
import numpy as np
import pytest
import torch

from lae_plugin import run
from lae_plugin.constants import C_KMS
from lae_plugin.training.mock import write_mock

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def read_predictions(outdir):
    tables = [fitsio.read(path, "LAE", trim_strings=True) for path in outdir.rglob("lae-*.fits")]
    return np.sort(np.concatenate(tables), order="TARGETID")


def assert_same_predictions(found, expected):
    is_decided = abs(expected["P_LAE"] - 0.5) > 0.001
    found, expected = found[is_decided], expected[is_decided]
    is_lae = expected["CLASS"] == "LAE"
    assert is_lae.any()
    assert found["CLASS"].tolist() == expected["CLASS"].tolist()
    assert C_KMS * abs((1 + found["Z_SYS"][is_lae]) / (1 + expected["Z_SYS"][is_lae]) - 1).max() < 1


@pytest.fixture(scope="module")
def production(tmp_path_factory):
    """Enough files for each of eight workers to scan several together, and the CPU's predictions."""
    directory = tmp_path_factory.mktemp("gpu")
    write_mock(directory / "in", n=960, per_file=40)
    assert not run(directory / "in", directory / "cpu").failed
    return directory / "in", read_predictions(directory / "cpu")


def test_importing_torch_allows_workers_but_starting_cuda_does_not(run_command):
    script = """if True:
        import torch
        from redrock_hooks.parallel.resources import choose_worker_count
        assert choose_worker_count("cuda") > 1
        assert torch.ones(1, device="cuda").item() == 1
        assert choose_worker_count("cuda") == 1
    """
    process = run_command(sys.executable, "-c", script)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(("launcher", "options"), [([], []), (["mpiexec", "-n", 4], ["--mpi"])])
def test_run_gives_the_classes_of_the_cpu_and_a_bad_file_fails_alone(
    tmp_path, production, run_command, launcher, options
):
    (bad := tmp_path / "coadd-bad.fits").touch()
    process = run_command(
        *launcher, "rrlae", "run", production[0], bad, "-o", tmp_path / "out", "--device", "cuda", *options
    )
    assert process.returncode == 1, process.stderr
    assert "24 files done\n1 file failed" in process.stdout, process.stdout + process.stderr
    assert_same_predictions(read_predictions(tmp_path / "out"), production[1])


@pytest.mark.parametrize("command", [["rrdesi", "--mp", 2], ["mpiexec", "-n", 2, "rrdesi_mpi"]])
def test_rrdesi_gives_the_classes_of_the_cpu(tmp_path, mock, run_command, stub_templates, command):
    run(mock[0], tmp_path / "cpu")
    options = "--plugins", "lae", "--plugins-device", "cuda", "-i", mock[0], "-o", tmp_path / "gpu/redrock-x.fits"
    process = run_command(*command, *options)
    assert process.returncode == 0, process.stdout + process.stderr
    assert_same_predictions(read_predictions(tmp_path / "gpu"), read_predictions(tmp_path / "cpu"))

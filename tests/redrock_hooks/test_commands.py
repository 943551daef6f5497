import os
import re
import runpy
import shlex
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import fitsio
import numpy as np
import pytest

from lae_plugin.api import run
from lae_plugin.cli import main
from lae_plugin.constants import C_KMS
from lae_plugin.detect.model_paths import find_model_path
from lae_plugin.settings import Settings
from redrock_hooks import rrdesi

DOCS = Path(__file__).parents[2] / "docs"


def read_predictions(outdir):
    return np.concatenate([fitsio.read(path, "LAE") for path in sorted(outdir.rglob("lae-*.fits"))])


def assert_same_predictions(found, expected):
    lae = expected["CLASS"] == "LAE"
    assert lae.any()
    assert found["CLASS"].tolist() == expected["CLASS"].tolist()
    assert C_KMS * abs((1 + found["Z_SYS"][lae]) / (1 + expected["Z_SYS"][lae]) - 1).max() < 0.1


def read_recipe(title):
    """The shell lines under a heading of the NERSC page."""
    return re.search(rf"# {re.escape(title)}\n.*?```bash\n(.*?)```", (DOCS / "nersc.md").read_text(), re.DOTALL)[1]


def test_run_reports_and_sets_the_exit_status(tmp_path, mock, capsys):
    argv = ["run", str(mock[0]), "-o", str(tmp_path)]
    assert main([*argv, "--dry-run", "--survey", "sv3,main"]) == 0
    assert capsys.readouterr().out == f"{mock[0]}\n1 file to do\n"
    assert main(argv) == 0
    assert "1 file done\n3 spectra" in capsys.readouterr().out
    assert main(["run", "missing.fits", *argv[1:]]) == 1
    assert "1 file failed\n1 file skipped: up to date" in capsys.readouterr().out
    assert main([*argv, "--threshold", "2"]) == 2


def test_new_weights_under_the_same_name_make_the_outputs_stale(tmp_path, mock):
    settings = Settings(model=shutil.copy(find_model_path("fast"), tmp_path))
    assert [run(mock[0], tmp_path / "out", settings).files[0].status for _ in range(2)] == ["done", "skipped"]
    with Path(settings.model).open("r+b") as weights:
        weights.seek(-4, os.SEEK_END)
        weights.write(b"\1\2\3\4")
    assert run(mock[0], tmp_path / "out", settings, dry_run=True).files[0].status == "to do"


@pytest.mark.parametrize(("title", "rank_count"), [("On CPU nodes", 2), ("On GPU nodes", 3)])
def test_a_batch_script_gives_the_results_of_one_process(tmp_path, mock, run_command, title, rank_count):
    production = mock[0].parents[5]
    assert not run(production, tmp_path / "one").failed
    # MPICH on the CPU substitutes for Slurm.
    srun = f'srun() {{ while [ "$1" != rrlae ]; do shift; done; mpiexec -n {rank_count} "$@" --device cpu; }}\n'
    process = run_command("bash", "-c", srun + read_recipe(title), "job", production, tmp_path / "ranks")
    assert process.returncode == 0, process.stderr
    assert_same_predictions(read_predictions(tmp_path / "ranks"), read_predictions(tmp_path / "one"))


@pytest.fixture
def chain(tmp_path, mock, monkeypatch, stub_templates):
    """Run lines of the reduction chain in this process, in a directory with a coadd and a blank dust map."""
    if not find_spec("pandas"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the Mg II afterburner needs pandas")
    (tmp_path / "maps").mkdir()
    for pole, sign in ("ngp", 1), ("sgp", -1):
        header = {"CRPIX1": 4.5, "CRPIX2": 4.5, "LAM_SCAL": 2, "LAM_NSGP": sign}
        fitsio.write(tmp_path / f"maps/SFD_dust_4096_{pole}.fits", np.zeros((8, 8)), header=header)
    (tmp_path / "coadd-x.fits").symlink_to(mock[0])
    monkeypatch.setenv("DUST_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def run_lines(lines):
        for command, *argv in map(shlex.split, lines.splitlines()):
            if command == "rrdesi":
                rrdesi([*argv, "--mp", "1"])
                continue
            monkeypatch.setattr(sys, "argv", [command, *argv])
            with pytest.raises(SystemExit) as end:
                runpy.run_path(shutil.which(command), run_name="__main__")
            assert not end.value.code

    return run_lines


@pytest.mark.filterwarnings("ignore")  # the afterburners' own
def test_the_recipe_for_after_the_afterburners(chain):
    chain(read_recipe("After the afterburners"))
    assert "LAE" in fitsio.read("lae/redrock-x.fits")["SPECTYPE"]
    assert len(fitsio.read("lae/emline-x.fits")) == len(fitsio.read("lae/qso_mgii-x.fits")) == 3
    # The real afterburner's file serves the paper's selection.
    assert main(["run", "coadd-x.fits", "-o", "paper", "--select", "paper"]) == 0


@pytest.mark.filterwarnings("ignore")
def test_the_recipe_for_replacing_rrdesi(chain):
    chain(read_recipe("Replacing rrdesi"))
    assert "LAE" in fitsio.read("lae/redrock-x.fits")["SPECTYPE"]
    assert "LAE" not in fitsio.read("qso_mgii-x.fits")["SPECTYPE"]
    assert fitsio.read("emline-x.fits")["Z"].tolist() == fitsio.read("redrock-x.fits")["Z"].tolist()

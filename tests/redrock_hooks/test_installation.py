import importlib
import re
import sys

import pytest

from lae_plugin.cli import main
from lae_plugin.cli.environment import describe_installation
from redrock_hooks.cli import main as rrdesi_cli
from redrock_hooks.cli.installation import ScriptState, inspect_script


@pytest.mark.parametrize(
    ("installed_package", "on_path", "state", "remedy"),
    [
        ("redrock_hooks", "here", ScriptState.ACTIVE, ""),
        ("redrock_hooks", "elsewhere", ScriptState.FOREIGN, "export PATH="),
        ("redrock_hooks", "nowhere", ScriptState.OFF_PATH, "export PATH="),
        ("redrock.external", "here", ScriptState.REPLACED, "pip install --force-reinstall --no-deps SOURCE"),
        (None, "here", ScriptState.MISSING, "pip install --force-reinstall --no-deps SOURCE"),
    ],
)
def test_each_state_of_rrdesi_is_reported_with_its_remedy(
    tmp_path, monkeypatch, installed_package, on_path, state, remedy
):
    for directory, package in ("here", installed_package), ("elsewhere", "redrock.external"):
        (tmp_path / directory).mkdir()
        if package:
            (script := tmp_path / directory / "rrdesi").write_text(f"#!{sys.executable}\nimport {package}\n")
            script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / on_path))
    script_status = inspect_script("rrdesi", "SOURCE", [tmp_path / "here"])
    assert script_status.state is state
    assert remedy in script_status.remedy if remedy else not script_status.remedy


def test_an_environment_without_pip_is_repaired_with_uv(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert inspect_script("rrdesi", "SOURCE", [tmp_path]).remedy.startswith("uv pip install --python")


def test_info_describes_this_installation(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    for pattern in r"rrdesi +/.*rrdesi takes --plugins", r"plugins +fake, lae", r"model fast +checksum \w+":
        assert re.search(pattern, text)


def test_info_reports_the_imported_copy_of_a_library_and_the_hidden_one(tmp_path, monkeypatch):
    (tmp_path / "desispec").mkdir()
    (tmp_path / "desispec/__init__.py").write_text("__version__ = '0.99.dev1'")
    monkeypatch.delitem(sys.modules, importlib.import_module("desispec").__name__)
    monkeypatch.syspath_prepend(tmp_path)
    text = describe_installation()["desispec"]
    assert text.startswith(f"0.99.dev1 in {tmp_path / 'desispec'}")
    assert text.endswith("pip uninstall desispec")


def test_help_imports_no_library(run_command):
    process = run_command(sys.executable, "-X", "importtime", "-c", "from lae_plugin.cli import main; main(['--help'])")
    assert process.returncode == 0 and "zcat" in process.stdout
    assert not re.search(r"\| +(numpy|torch|astropy|fitsio|pluggy)$", process.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("module", "arguments", "pattern"),
    [
        ("mpi4py", "run x -o y --mpi", "pip install mpi4py"),
        ("optuna", "tune -o study", r"optuna is not installed: pip install .*\[tune\]"),
    ],
)
def test_a_missing_extra_names_its_pip_command(monkeypatch, capsys, module, arguments, pattern):
    monkeypatch.setitem(sys.modules, module, None)
    for name in [name for name in sys.modules if name.startswith(("optuna.", "lae_plugin.training.tune"))]:
        monkeypatch.delitem(sys.modules, name)
    assert main(arguments.split()) == 2
    assert re.search(pattern, capsys.readouterr().err)


def test_rrdesi_mpi_runs_without_mpi4py_only_as_a_single_rank(monkeypatch):
    comms = []
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setattr(rrdesi_cli, "rrdesi", lambda comm: comms.append(comm))
    assert rrdesi_cli.main_mpi() == 0
    monkeypatch.setenv("PMI_SIZE", "2")
    assert rrdesi_cli.main_mpi() == 2
    assert comms == [None]

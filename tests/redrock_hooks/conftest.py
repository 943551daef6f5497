import os
import subprocess
import sys
from pathlib import Path

import pytest

from lae_plugin.demo.templates import write_stub_templates
from lae_plugin.training.mock import write_mock


@pytest.fixture(autouse=True)
def install_fake_plugin(tmp_path_factory, monkeypatch):
    """Register fake_plugin.py as the plugin "fake", here and in subprocesses, and put this Python's scripts on PATH."""
    site = tmp_path_factory.getbasetemp() / "fake-site"
    (info := site / "fake-1.dist-info").mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: fake\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[redrock]\nfake = tests.redrock_hooks.fake_plugin\n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", f"{site}{os.pathsep}{Path(__file__).parents[2]}", prepend=os.pathsep)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.fixture
def run_command():
    """Run a command. One that hangs fails the test."""

    def run(*argv, **keywords):
        return subprocess.run(
            [str(argument) for argument in argv], capture_output=True, text=True, timeout=180, **keywords
        )

    return run


@pytest.fixture(scope="session")
def mock(tmp_path_factory):
    """The coadds of a simulated production of three files, with three targets each and clear LAEs in each."""
    return write_mock(tmp_path_factory.mktemp("mock"), n=9, seed=2, lae_rate=0.8, per_file=3)


@pytest.fixture
def stub_templates(tmp_path, monkeypatch):
    monkeypatch.setenv("RR_TEMPLATE_DIR", str(write_stub_templates(tmp_path / "templates")))

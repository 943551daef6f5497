"""The package as a user gets it: an sdist, built into a wheel, in an environment of its own outside the checkout."""

import configparser
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import fitsio
import pytest

ROOT = Path(__file__).parents[1]
DESI_ENVIRONMENT = {
    "redrock",
    "desispec",
    "desitarget",
    "desiutil",
    "astropy",
    "fitsio",
    "healpy",
    "matplotlib",
    "numba",
    "numpy",
    "scipy",
}
SOURCES = {"hooks/redrock_hooks": "redrock_hooks", "lae_plugin": "lae_plugin", "templates": "lae_plugin/templates"}


def run(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("build")
    shutil.copytree(
        ROOT, directory / "source", ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "dist", "tests")
    )
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", directory, directory / "source")
    return next(directory.glob("*.whl"))


def test_the_wheel_holds_every_file_of_the_packages(wheel):
    expected = {
        f"{package}/{path.relative_to(ROOT / source)}"
        for source, package in SOURCES.items()
        for path in (ROOT / source).rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
    with zipfile.ZipFile(wheel) as archive:
        assert not expected - set(archive.namelist())


def test_the_nersc_recipe_installs_every_requirement_that_desi_does_not_provide():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    required = set(re.findall(r"^[\w-]+", config["options"]["install_requires"], re.MULTILINE))
    recipe = re.search(r"pip install (.*)\npip install --no-deps \.", (ROOT / "docs/nersc.md").read_text())
    assert set(recipe[1].split()) == required - DESI_ENVIRONMENT


def write_python_stub(path, version):
    """A script that reports `version`, or fails as an inactive pyenv shim does if that is None."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{f'echo {version}' if version else 'exit 127'}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("interpreters", "expected"),
    [
        ({"bin/python3.13": "3.13", "bin/python3.14": "3.14"}, r'bin/python3.14" -m venv --clear'),
        ({"bin/python3.14": None, ".pyenv/versions/3.13.0/bin/python3.13": "3.13"}, r'3.13.0/bin/python3.13" -m venv'),
        ({"bin/python3.14": "3.14", ".venv/bin/python": "3.15"}, r"venv --clear .venv\n.*pip install"),
        ({".venv/bin/python": "3.13"}, r"\A\S*rrlae demo"),
        ({"bin/python3.14": None}, "Python 3.14 or 3.13 is required, and neither was found"),
    ],
)
def test_make_chooses_a_supported_python_or_says_what_to_install(tmp_path, interpreters, expected):
    for name, version in ({"bin/python3": "3.15", ".venv/bin/pip": None} | interpreters).items():
        write_python_stub(tmp_path / name, version)
    for name in "setup.cfg", "pyproject.toml", ".venv/installed":
        (tmp_path / name).touch()
    command = [shutil.which("make"), "--dry-run", "-f", ROOT / "Makefile", "demo"]
    variables = {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path)}
    process = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert re.search(expected, process.stdout + process.stderr)


def test_the_installed_wheel_finds_the_real_lae(wheel, shared, tmp_path):
    environment = tmp_path / "env"
    venv.create(environment)
    run(
        sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", "--no-deps", "--no-index", wheel
    )
    # The dependencies are borrowed, to save their download. This leaves the editable install behind.
    (site,) = environment.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": f"{environment / 'bin'}{os.pathsep}{os.defpath}"}}

    assert str(site) in run("python", "-c", "import lae_plugin; print(lae_plugin.__file__)", **options)
    assert f"{environment / 'bin/rrdesi'} takes --plugins" in run("rrlae", "info", **options)
    run("rrlae", "run", shared / "real/coadds/coadd-special-dark-27247.fits", "-o", "out", **options)
    (row,) = fitsio.read(tmp_path / "out/redrock-special-dark-27247.fits", "REDSHIFTS")
    assert row["SPECTYPE"] == "LAE"

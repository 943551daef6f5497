"""The state of this installation, and the commands that repair it: `rrlae info` as a function."""

import importlib
import json
import os
import shlex
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote

from lae_plugin.detect.model_paths import ModelError, compute_model_checksum
from redrock_hooks.cli.installation import SCRIPTS, inspect_script
from redrock_hooks.manager import list_installed_plugins
from redrock_hooks.parallel.resources import count_gpus

DISTRIBUTION = "redrock-lae"
DESI_LIBRARIES = "redrock", "desispec", "desitarget", "desiutil"
LIBRARIES = *DESI_LIBRARIES, "torch", "numpy", "astropy", "fitsio"
# Each extra's distribution, and the modules that it provides.
EXTRAS = {"mpi": ("mpi4py", "mpi4py"), "tune": ("optuna", "optuna"), "forest": ("scikit-learn", "sklearn", "joblib")}


def describe_installation() -> dict[str, str]:
    """Versions, which `rrdesi` is on PATH, plugins, models, templates, GPUs and extras, with remedies."""
    status = {DISTRIBUTION: f"{metadata.version(DISTRIBUTION)}, on {sys.executable}"}
    status |= {name: _describe_library(name) for name in LIBRARIES}
    for name in SCRIPTS:
        script = inspect_script(name, _get_pip_requirement())
        status[name] = f"{script.path or 'it'} {script.state.value}"
        if script.remedy:
            status[name] += f"\nrepair with: {script.remedy}\nor use: {shlex.quote(sys.executable)} -m redrock_hooks"
    status["plugins"] = ", ".join(list_installed_plugins()) or "none"
    status |= {f"model {name}": _describe_model(name) for name in ("fast", "paper")}
    status["RR_TEMPLATE_DIR"] = _describe_template_directory()
    status["CUDA GPUs"] = str(count_gpus())
    for extra, (_, module, *_) in EXTRAS.items():
        status[f"extra {extra}"] = "installed" if find_spec(module) else f"missing: {get_install_command(module)}"
    status["to uninstall"] = f"pip uninstall {DISTRIBUTION}"
    if (redrock := _find_distribution("redrock")) and Path(str(redrock.locate_file(""))).is_relative_to(sys.prefix):
        status["to uninstall"] += f"; pip install --force-reinstall --no-deps redrock=={redrock.version}"
    return status


def get_install_command(module: str) -> str | None:
    """The command that installs the extra which holds `module`, if one does."""
    for extra, (distribution, *modules) in EXTRAS.items():
        if module in modules:
            # Installing the extra would also add a second copy of each DESI library that pip cannot see.
            is_resolvable = all(map(_find_distribution, DESI_LIBRARIES))
            return f"pip install {_get_pip_requirement(extra) if is_resolvable else distribution}"
    return None


def _find_distribution(name: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name)), None)


def _describe_library(name: str) -> str:
    """The version and directory of the imported module. Pip's metadata may be absent, or describe another copy."""
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        return f"cannot be imported: {error}"
    directory = Path(module.__path__[0])
    description = f"{getattr(module, '__version__', 'unknown version')} in {directory}"
    for distribution in metadata.distributions(name=name) if name in DESI_LIBRARIES else ():
        installed = Path(str(distribution.locate_file(name)))
        if installed.is_relative_to(sys.prefix) and installed.is_dir() and not installed.samefile(directory):
            description += (
                f"\npip's {distribution.version} is not imported, but its scripts may be run: pip uninstall {name}"
            )
    return description


def _get_pip_requirement(extra: str | None = None) -> str:
    """The shell-quoted ``pip install`` arguments for the origin from which this package was installed."""
    extras = f"[{extra}]" if extra else ""
    origin = json.loads(metadata.distribution(DISTRIBUTION).read_text("direct_url.json") or "{}")
    if not origin:
        return shlex.quote(DISTRIBUTION + extras)
    if vcs := origin.get("vcs_info"):
        url = origin["url"].replace("file:///", "file://localhost/")  # pip 23 rejects git+file without a host
        return shlex.quote(f"{DISTRIBUTION}{extras} @ {vcs['vcs']}+{url}@{vcs['commit_id']}")
    if origin.get("dir_info", {}).get("editable"):
        return "-e " + shlex.quote(unquote(origin["url"].removeprefix("file://")) + extras)
    return shlex.quote(f"{DISTRIBUTION}{extras} @ {origin['url']}")


def _describe_model(name: str) -> str:
    try:
        return f"checksum {compute_model_checksum(name)}"
    except ModelError as error:
        return str(error)


def _describe_template_directory() -> str:
    directory = os.environ.get("RR_TEMPLATE_DIR")
    if directory is None:
        return "not set: rrdesi needs it, or templates from install_redrock_templates; rrlae run needs neither"
    return directory if Path(directory).exists() else f"{directory} does not exist"

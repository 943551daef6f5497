"""Which `rrdesi` is on PATH. Redrock and this package install the same script names; the later overwrites them."""

import enum
import shlex
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

SCRIPTS = "rrdesi", "rrdesi_mpi"


class ScriptState(enum.Enum):
    """The state of a script, with its message as the value."""

    ACTIVE = "takes --plugins"
    FOREIGN = "belongs to another Python environment, which comes first on PATH"
    OFF_PATH = "is installed, but its directory is not on PATH"
    REPLACED = "is Redrock's own and has no --plugins: Redrock was installed or upgraded after this package"
    MISSING = "is missing: uninstalling Redrock or this package deletes it"


@dataclass(frozen=True)
class Script:
    """A command as the shell finds it, and the shell command that repairs it unless it is active."""

    name: str
    path: Path | None
    state: ScriptState
    remedy: str = ""


def inspect_script(name: str, source: str, directories: list[Path] | None = None) -> Script:
    """Determine which script the shell runs for `name`.

    Parameters
    ----------
    name : str
        One of `SCRIPTS`.
    source : str
        The ``pip install`` arguments that reinstall this package.
    directories : list of Path, optional
        This Python's script directories; by default the environment's and the user's.
    """
    if directories is None:
        schemes = sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user")
        directories = [Path(sys.argv[0]).parent, *(Path(sysconfig.get_path("scripts", scheme)) for scheme in schemes)]
    on_path = Path(path) if (path := shutil.which(name)) else None
    installed = [directory / name for directory in directories if (directory / name).is_file()]
    host_scripts = [script for script in installed if b"redrock_hooks" in script.read_bytes()]
    if on_path and any(on_path.samefile(script) for script in host_scripts):
        return Script(name, on_path, ScriptState.ACTIVE)
    if host_scripts:
        remedy = f'export PATH={shlex.quote(str(host_scripts[0].parent.absolute()))}:"$PATH"'
        return Script(
            name, on_path or host_scripts[0], ScriptState.FOREIGN if on_path else ScriptState.OFF_PATH, remedy
        )
    python = shlex.quote(sys.executable)
    installer = f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"
    remedy = f"{installer} --force-reinstall --no-deps {source}"
    if installed or on_path:
        return Script(name, installed[0] if installed else on_path, ScriptState.REPLACED, remedy)
    return Script(name, None, ScriptState.MISSING, remedy)

"""The coadds and settings of `audit` and `success`, whose inputs may be the output of a run."""

import logging
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

from lae_plugin.detect.model_paths import compute_model_checksum
from lae_plugin.pipeline.priors import load_priors
from lae_plugin.run_outputs import find_run_outputs
from lae_plugin.settings import Settings
from lae_plugin.sidecar import Sidecar, read_sidecar
from redrock_hooks.driver.discovery import InputFiles, find_coadds
from redrock_hooks.errors import UsageError
from redrock_hooks.io.paths import find_related_file

log = logging.getLogger(__name__)


def find_inputs(paths: Sequence[Path], settings: Settings) -> tuple[list[InputFiles], Settings]:
    """Return the coadds among `paths`, and `settings` with each default replaced by the value in their sidecars.

    Raises UsageError if the sidecars disagree on such a value, or its file has changed.
    """
    found: dict[Path, InputFiles] = {}
    sidecar_paths = []
    for path in paths:
        try:
            coadds = find_coadds([path])
            own_sidecars = list(filter(None, (find_related_file(files.coadd, "lae") for files in coadds)))
        except UsageError:
            if not any(path.rglob("lae-*.fits")):
                raise
            own_sidecars = find_run_outputs(path).sidecar_paths  # `rrdesi` writes no links to its coadds
            coadds = list(map(_get_input_files, own_sidecars))
        found |= {files.coadd: files for files in coadds}
        sidecar_paths += own_sidecars
    if not found:
        raise UsageError("inputs must name at least one coadd or directory")
    return list(found.values()), _inherit_settings(settings, sidecar_paths) if sidecar_paths else settings


def _get_input_files(sidecar_path: Path) -> InputFiles:
    sidecar = read_sidecar(sidecar_path)
    if len(sidecar.coadds) != 1:
        raise UsageError(f"{sidecar_path}: was made from {len(sidecar.coadds)} coadds; name them as the inputs")
    return InputFiles(sidecar.coadds[0], sidecar.redrock, Path())


def _inherit_settings(settings: Settings, sidecar_paths: list[Path]) -> Settings:
    names = [field.name for field in fields(Settings) if _is_default(getattr(settings, field.name), field.default)]
    sidecars = map(read_sidecar, sidecar_paths)
    first = next(sidecars)
    values = {name: getattr(first.settings, name) for name in names}
    for sidecar in sidecars:
        if differing := [name for name in names if getattr(sidecar.settings, name) != values[name]]:
            raise UsageError(f"{first.path} and {sidecar.path} differ in {differing[0]}; give that setting")
    _check_files_unchanged(first, names)
    if changed := {name: value for name, value in values.items() if value != getattr(settings, name)}:
        log.info("Using the run's %s", ", ".join(f"{name} {value}" for name, value in changed.items()))
    return replace(settings, **values)


def _is_default(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default  # a table of priors does not compare with None


def _check_files_unchanged(sidecar: Sidecar, names: list[str]) -> None:
    if "priors" in names and (checksum := sidecar.header.get("PRIORSUM")):
        prior_table = load_priors(sidecar.settings.priors)
        if not prior_table or prior_table.checksum != checksum:
            raise UsageError(f"{sidecar.path}: its priors have changed, or were not a file; give the priors")
    # A shipped model is named, and may be of a later release than the run's.
    is_file = "model" in names and Path(sidecar.settings.model).suffix
    if is_file and compute_model_checksum(sidecar.settings.model) != sidecar.header["MODELSUM"]:
        raise UsageError(f"{sidecar.path}: its model {sidecar.settings.model} has changed; give the model")

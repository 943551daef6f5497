"""Writing the plugins' results for one file: templates, the redrock and model files, and sidecars."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from redrock_hooks.errors import InputError
from redrock_hooks.hookspecs import Cards
from redrock_hooks.io.atomic import write_files
from redrock_hooks.io.coadd import Coadd
from redrock_hooks.io.redrock import RedrockFile, count_coefficients, read_redrock, replace_rows, widen_coefficients
from redrock_hooks.io.sidecar import serialize_sidecar
from redrock_hooks.io.targetids import match_targetids
from redrock_hooks.io.templates import TemplateFile, list_templates, make_template_name, write_template
from redrock_hooks.manager import PluginResults

PLUGIN_SUBTYPE = "PLUGIN"  # distinguishes a plugin's template from a user's of the same SPECTYPE


@dataclass(frozen=True)
class OutputPaths:
    """Where one file's outputs go. The directories exist, and `template_directory` is resolved.

    `sidecars` has a path for each plugin, and `model` is the source and the destination of the ``rrmodel`` file.
    """

    template_directory: Path
    sidecars: Sequence[Path]
    redrock: Path | None
    model: tuple[Path, Path] | None = None


def write_outputs(
    paths: OutputPaths,
    spectra: Coadd,
    redrock_file: RedrockFile | None,
    results: PluginResults,
    make_cards: Callable[[list[Path], dict[Path, bytes]], Cards],
    writer: str = "",
) -> None:
    """Write one file's outputs; after an error in making or writing them, none has changed.

    `make_cards(template_paths, contents)` returns the host's cards for the sidecars, given the other outputs. A sidecar
    marks those complete, so the sidecars get their final names last. `writer` is recorded in the redrock file.
    """
    templates: list[TemplateFile] = []
    contents = {}
    if redrock_file and paths.redrock and results.redshifts is not None:
        redshifts, templates = _write_used_templates(paths.template_directory, redrock_file, results)
        if paths.model:
            source, destination = paths.model
            contents[destination] = _serialize_model(source, redshifts, results.rows, spectra, templates, writer)
        contents[paths.redrock] = redrock_file.serialize_with_rows(redshifts, results.rows, templates, writer=writer)
    cards = make_cards([template.path for template in templates if template.path], contents)
    for path, (plugin, result) in zip(paths.sidecars, results.results, strict=True):
        contents[path] = serialize_sidecar(plugin.name, result, plugin.header, cards)
    write_files(contents)


def _write_used_templates(
    directory: Path, redrock_file: RedrockFile, results: PluginResults
) -> tuple[np.ndarray, list[TemplateFile]]:
    """Write the templates to which new fits refer. Returns the final REDSHIFTS, and those templates."""
    redshifts, templates = results.redshifts, []
    assert redshifts is not None
    for plugin, result in results.results:
        if not (template := result.template):
            continue
        rows = np.asarray(result.rows, int)
        if not (rows := rows[redshifts["SPECTYPE"][rows] == template.spectype]).size:
            continue
        # Templates are looked up by SPECTYPE and SUBTYPE, so one of the same name would shadow the user's.
        subtype = PLUGIN_SUBTYPE if template.spectype in _list_template_names(redrock_file) else ""
        if subtype:
            if _get_subtypes(redshifts).itemsize < np.array(subtype).itemsize:
                raise InputError(
                    f"{redrock_file.path}: has its own template of SPECTYPE {template.spectype}, and no column SUBTYPE "
                    f"that can hold {subtype} to tell it from that of plugin {plugin.name}"
                )
            redshifts = replace_rows(redshifts, rows, {"SUBTYPE": subtype})
        templates.append(write_template(directory, plugin.name, template, subtype))
    return redshifts, templates


def _get_subtypes(redshifts: np.ndarray) -> np.ndarray:
    return redshifts["SUBTYPE"] if "SUBTYPE" in (redshifts.dtype.names or ()) else np.full(len(redshifts), "")


def _list_template_names(redrock_file: RedrockFile) -> set[str]:
    """Return the templates that the header lists for Redrock, and those without a SUBTYPE that its rows use."""
    listed = {each.name for each in list_templates(redrock_file.header).values() if not each.is_from_plugin}
    return listed.union(redrock_file.original["SPECTYPE"][_get_subtypes(redrock_file.original) == ""].tolist())


def _serialize_model(
    path: Path,
    redshifts: np.ndarray,
    rows: np.ndarray,
    spectra: Coadd,
    templates: Sequence[TemplateFile],
    writer: str,
) -> bytes:
    """Return the model file with the new fits in `rows`. A fit without a plugin's template keeps Redrock's model."""
    model = read_redrock(path)
    fits, model_rows = redshifts[rows], match_targetids(redshifts["TARGETID"], model.original["TARGETID"])[rows]
    if (model_rows < 0).any():
        raise InputError(f"{path}: lacks TARGETID {fits['TARGETID'][model_rows.argmin()]} of its redrock file")
    table = widen_coefficients(model.original, count_coefficients(redshifts))
    table = replace_rows(table, model_rows, {name: fits[name] for name in fits.dtype.names or ()})
    paths = {template.name: template.path for template in templates}
    fit_paths = [paths.get(name) for name in map(make_template_name, fits["SPECTYPE"], _get_subtypes(fits))]
    images = {}
    for band in (hdu.name.removesuffix("_MODEL") for hdu in model.hdus if hdu.name.endswith("_MODEL")):
        wave, image = model.get_image(f"{band}_WAVELENGTH").astype("f8"), model.get_image(f"{band}_MODEL")[model_rows]
        for index, template_path in enumerate(fit_paths):
            if template_path:
                image[index] = _compute_model(
                    template_path, fits[index], wave, spectra.resolution(band, rows[index : index + 1])
                )
        images[f"{band}_MODEL"] = image
    return model.serialize_with_rows(table, model_rows, templates, images, writer)


def _compute_model(template_path: Path, fit: np.void, wave: np.ndarray, diagonals: np.ndarray | None) -> np.ndarray:
    from desispec.resolution import Resolution

    resolution = None if diagonals is None else Resolution(diagonals[0].astype("f8"))
    return _load_template(template_path).eval(np.atleast_1d(fit["COEFF"]), wave, fit["Z"], resolution)


@functools.lru_cache(maxsize=8)
def _load_template(path: Path) -> Any:
    from redrock.templates import Template

    return Template(str(path))

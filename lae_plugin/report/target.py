"""`plot_spectrum`: the figure of one target, from its spectra or from a run."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure

from lae_plugin.api import classify, open_source
from lae_plugin.detect.grid import align_to_grid
from lae_plugin.detect.loading import load_detector
from lae_plugin.detect.model_paths import ModelError, compute_model_checksum
from lae_plugin.detect.source_classes import OUTPUT_CLASSES
from lae_plugin.report.figures.target import Target, draw_target
from lae_plugin.report.page.cards import fit_lae_models
from lae_plugin.run_outputs import find_run_outputs
from lae_plugin.science.detections import map_or_raise, merge_arms
from lae_plugin.sidecar import read_sidecar
from redrock_hooks.errors import InputError, UsageError
from redrock_hooks.io.coadd import Coadd

if TYPE_CHECKING:
    from desispec.spectra import Spectra

log = logging.getLogger(__name__)


def plot_spectrum(source: Spectra | str | os.PathLike, targetid: int | str, **settings: Any) -> Figure:
    """Plot one target, detected or not: its spectrum, its candidate line, the companions and the class probabilities.

    Parameters
    ----------
    source : path or desispec.spectra.Spectra
        Spectra as `classify` takes them, which are classified now; or a sidecar (``lae-*.fits``) or a run's output
        directory, whose stored result is shown. Of several spectra of the target, that with the highest P_LAE is drawn.
    targetid : int or str
        The TARGETID.
    **settings
        Keyword arguments of `classify`, such as `rate` and `priors`. Only for spectra: a run has its own.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook displays it, and ``figure.savefig(path)`` writes it. It is not registered with pyplot.

    Raises
    ------
    InputError
        `source` cannot be read, or does not hold the target.
    UsageError
        `targetid` is not an integer, or a setting is invalid.
    """
    if not re.fullmatch(r"-?\d+", str(targetid).strip()):
        raise UsageError(f"targetid must be an integer with all its digits, got {targetid!r}")
    with _open_results(source, int(targetid), settings) as (table, header, spectra):
        rows = np.flatnonzero(table["TARGETID"] == int(targetid))
        if not rows.size:
            name = source if isinstance(source, str | os.PathLike) else "the spectra's fibermap"
            raise InputError(f"{name}: has no TARGETID {targetid}")
        rows = rows[[table["P_LAE"][rows].argmax()]]
        result, spectrum = table[rows], spectra.take(rows)
        (flux,), (ivar,) = merge_arms(*align_to_grid(spectrum, np.arange(1)))
        is_candidate = np.isfinite(result["Z_LYA"][0])
        model = fit_lae_models(spectrum, result["Z_LYA"])[0] if is_candidate else None
        probabilities = _compute_class_probabilities(spectrum, result, header) if is_candidate else {}
    return draw_target(Target(result[0], header["DELTA_V"], flux, ivar, model, probabilities))


@contextmanager
def _open_results(source: Any, targetid: int, settings: dict[str, Any]) -> Iterator[tuple[np.ndarray, dict, Coadd]]:
    """Yield the sidecar's table, header and spectra; for a run, those of the file that best detects `targetid`."""

    def read_probability(path: Path) -> float:
        table = read_sidecar(path).table
        return float(table["P_LAE"][table["TARGETID"] == targetid].max(initial=-1))

    if not isinstance(source, str | os.PathLike) or not (Path(source).is_dir() or Path(source).match("lae-*")):
        table = classify(source, **settings)
        with open_source(source) as batch:
            yield table.as_array(), table.meta, batch.spectra
    elif settings:
        raise UsageError(f"{source} holds a run's results and settings; give its coadd to set {', '.join(settings)}")
    else:
        paths = find_run_outputs(Path(source), allow_partial=True).sidecar_paths
        sidecar = read_sidecar(paths[np.argmax(map_or_raise(paths, read_probability, "Searching"))])
        with sidecar.open_spectra() as spectra:
            yield sidecar.table, sidecar.header, spectra


def _compute_class_probabilities(spectrum: Coadd, result: np.ndarray, header: dict[str, Any]) -> dict[str, float]:
    """A sidecar stores only the likeliest class, so classify again with its priors, if its model is unchanged."""
    with suppress(ModelError):
        if compute_model_checksum(header["MODEL"]) == header["MODELSUM"]:
            (row,) = load_detector(header["MODEL"]).classify(spectrum, result, header["THRESH"])["CLASS_PROBABILITIES"]
            return {member.name: float(value) for member, value in zip(OUTPUT_CLASSES, row, strict=True) if value >= 0}
    log.warning("The run's model %s has changed or moved, so only the stored class is shown", header["MODEL"])
    return {str(name): float(value) for name, value in result[["SOURCE_CLASS", "P_SOURCE_CLASS"]].tolist() if name}

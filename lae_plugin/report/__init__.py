"""`rrlae report`: the figures of a run, and a page on which to inspect and grade its detections."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lae_plugin.report.figures.write import write_figures
from lae_plugin.report.inputs import ReportInputs
from lae_plugin.report.page.cards import encode_card_spectra
from lae_plugin.report.page.table import assemble_card_table, get_card_columns, has_card
from lae_plugin.report.page.write import check_output_directory, write_assets, write_index
from lae_plugin.run_outputs import find_run_outputs
from lae_plugin.science.catalog.build import assemble_catalog, measure_detections
from lae_plugin.science.detections import DetectionChunk, is_detection, map_detections
from lae_plugin.science.stack.build import RestFrame, shift_to_rest_frame

__all__ = ["write_report"]


class _ChunkResult(NamedTuple):
    card_columns: dict[str, np.ndarray]
    spectra: list[dict[str, Any]]
    catalog_columns: dict[str, np.ndarray]
    rest_frames: list[RestFrame | None]


def write_report(outdir: str | Path, folder: str | Path, *, allow_partial: bool = False) -> Path:
    """Write the report of a run: its figures, and a page on which to inspect and grade the detections.

    Parameters
    ----------
    outdir
        The output directory of ``rrlae run``.
    folder
        The directory to write. An earlier report in it is replaced.
    allow_partial
        Accept an incomplete or mixed run, and mark the page and the figures as partial.

    Returns
    -------
    pathlib.Path
        The path of the page, ``index.html``.

    Raises
    ------
    InputError
        If a file of the run cannot be read, or the run is partial and `allow_partial` is false.
    UsageError
        If `folder` holds a file that the report would replace but did not write.
    """
    output_directory = Path(folder)
    check_output_directory(output_directory)
    run_outputs = find_run_outputs(outdir, allow_partial)
    parts = map_detections(outdir, _read_chunk, True, sidecar_paths=run_outputs.sidecar_paths, select=has_card)
    catalog = assemble_catalog([part.catalog_columns for part in parts if part.catalog_columns])
    inputs = ReportInputs(Path(outdir), run_outputs, catalog, [frame for part in parts for frame in part.rest_frames])
    table = assemble_card_table([part.card_columns for part in parts])
    version = write_assets(output_directory, inputs.title, table, [item for part in parts for item in part.spectra])
    return write_index(output_directory, inputs, write_figures(inputs, output_directory), version)


def _read_chunk(chunk: DetectionChunk) -> _ChunkResult:
    """Near misses get a card, but no part in the catalog or the figures."""
    detections = chunk.take(np.flatnonzero(is_detection(chunk.table)))
    measured = (measure_detections(detections), shift_to_rest_frame(detections)) if len(detections.rows) else ({}, [])
    return _ChunkResult(get_card_columns(chunk), encode_card_spectra(chunk), *measured)

"""Writing the inspection page: index.html, and beside it a directory with its scripts, its table and its spectra."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from lae_plugin.constants import C_KMS, SAME_LINE_KMS
from lae_plugin.detect.grid import FIRST_WAVE, MERGED_WAVE, PIXEL
from lae_plugin.detect.verdicts import Flag
from lae_plugin.report.descriptions import CLASS_DESCRIPTIONS, FLAG_DESCRIPTIONS
from lae_plugin.report.figures.write import FigureEntry, list_figure_paths
from lae_plugin.report.inputs import ReportInputs
from lae_plugin.report.lines import COMPANION_LINES, LINES
from lae_plugin.report.page.table import NEAR_MISS_PROBABILITY
from redrock_hooks.errors import UsageError
from redrock_hooks.io.atomic import write_atomically

STATIC_DIRECTORY = Path(__file__).with_name("static")
ASSET_DIRECTORY = "rrlae-page"
SCRIPTS = (  # in the order of loading: a page opened from disk cannot import modules
    "run", "dom", "cards", "spectra", "signal", "plot", "hypotheses", "panels", "details", "csv", "grades", "transfer",
    "editor", "purity", "filters", "list", "keyboard", "address", "app",
)  # fmt: skip
GENERATOR_TAG = b'<meta name="generator" content="rrlae report">'
CHUNK_SIZE = 25  # spectra in a script: few enough to load between two keystrokes
TRUE_CLASSES = {name: text for name, text in CLASS_DESCRIPTIONS.items() if name != "LAE"}


def check_output_directory(directory: Path) -> None:
    """Raise UsageError unless a report can go into `directory` without replacing anything but an earlier report."""
    index = directory / "index.html"
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"{directory} is a file; a report is a directory")
    is_report = GENERATOR_TAG in index.read_bytes() if index.is_file() else _read_report_id(directory)
    for path in [] if is_report else [index, directory / ASSET_DIRECTORY, *list_figure_paths(directory)]:
        if path.is_file() or any(path.glob("*")):
            raise UsageError(f"{path} was not written by rrlae report; choose another directory")


def write_assets(directory: Path, title: str, table: dict[str, Any], spectra: list[dict[str, Any]]) -> str:
    """Write the scripts, the `table` of `assemble_card_table` and its encoded `spectra`. Return their version."""
    assets = directory / ASSET_DIRECTORY
    # An open tab or a cache may hold the table of an earlier report, which must not be shown with these spectra.
    version = _hash_bytes(_to_json(table).encode())
    data = {
        # The page exports the grades given in earlier reports of this id, also of targets that it no longer has.
        "id": _read_report_id(directory) or _hash_bytes(os.fsencode(directory.resolve())),
        "version": version,
        "name": title,
        "c": C_KMS,
        "sameLineKms": SAME_LINE_KMS,
        "grid": {"first": FIRST_WAVE, "step": PIXEL, "pixels": MERGED_WAVE.size},
        "chunkSize": CHUNK_SIZE,
        "lines": LINES,
        "hypotheses": [{"line": line, "companions": companions} for line, companions in COMPANION_LINES.items()],
        "flags": {name: {"value": Flag[name].value, "description": text} for name, text in FLAG_DESCRIPTIONS.items()},
        "sourceClasses": CLASS_DESCRIPTIONS,
        "trueClasses": list(TRUE_CLASSES),
    }
    (directory / "index.html").unlink(missing_ok=True)  # it is written last, and marks the report as complete
    write_atomically(assets / "run.js", f"const RUN = {_to_json(data | table)};\n".encode())
    for source in [*STATIC_DIRECTORY.glob("*.js"), *STATIC_DIRECTORY.glob("*.css")]:
        (assets / source.name).write_bytes(source.read_bytes())
    (assets / "spectra").mkdir(exist_ok=True)
    for path in assets.glob("spectra/*.js"):
        if path.stem.isdigit():
            path.unlink()
    for number, start in enumerate(range(0, len(spectra), CHUNK_SIZE)):
        script = f'Spectra.receiveChunk({number}, "{version}", {_to_json(spectra[start : start + CHUNK_SIZE])});\n'
        (assets / "spectra" / f"{number}.js").write_text(script)
    return version


def write_index(directory: Path, inputs: ReportInputs, figures: list[FigureEntry], version: str) -> Path:
    """Write index.html, and return its path."""
    template = jinja2.Template((STATIC_DIRECTORY / "index.html").read_text("utf-8"), autoescape=True, trim_blocks=True)
    html = template.render(
        title=inputs.title,
        summary=_format_summary(inputs),
        problems=inputs.run_outputs.problems,
        figures=figures,
        assets=ASSET_DIRECTORY,
        scripts=SCRIPTS,
        version=version,
        true_classes=TRUE_CLASSES,
        near_miss_probability=NEAR_MISS_PROBABILITY,
    )
    write_atomically(directory / "index.html", html.encode(errors="replace"))
    return directory / "index.html"


def _read_report_id(directory: Path) -> str | None:
    """Return the id of the report in `directory`, if there is one."""
    path = directory / ASSET_DIRECTORY / "run.js"
    match = re.match(rb'const RUN = \{"id":"([0-9a-f]{12})"', path.read_bytes()) if path.is_file() else None
    return match[1].decode() if match else None


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _to_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _format_summary(inputs: ReportInputs) -> str:
    laes, agn = (np.sum(inputs.catalog["CLASS"] == name) for name in ("LAE", "AGN"))
    text = f"{inputs.outdir.resolve()}: spectra of LAEs, {laes:,}; of AGN, {agn:,}."
    if not len(inputs.catalog):
        return text
    settings = "Model {MODEL}, threshold {THRESH}, rate {RATE}, delta-v {DELTA_V} km/s, selection {SELECT}."
    return f"{text} {settings.format_map(inputs.catalog.meta)}"

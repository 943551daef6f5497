"""Figures 9 to 15 of "Unveiling Hidden Lyman Alpha Emitters in the DESI DR1 Data", for one run."""

import logging
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from lae_plugin.common.plotting import AGN_COLOR, save_figure
from lae_plugin.report.figures import population, spectra
from lae_plugin.report.inputs import ReportInputs
from lae_plugin.science.detections import map_or_raise
from redrock_hooks.errors import InputError

log = logging.getLogger(__name__)

WIDTH_INCHES = 10
# The paper's number, file name, title, height in inches, and the function that draws and returns the caption.
FIGURES = [
    (9, "civ-composites", "Composites by C IV/Lyα", 8, spectra.draw_civ_composites),  # noqa: RUF001
    (10, "oii-deltachi2", "Redrock's confidence and [O II]", 7, population.draw_oii_deltachi2),
    (11, "observed-frame", "The LAEs in the observed frame", 6, spectra.draw_observed_frame),
    (12, "redrock-redshifts", "Redrock's redshifts against ours", 6, population.draw_redrock_redshifts),
    (13, "colors", "Colors", 4.4, population.draw_colors),
    (14, "luminosities", "Redshifts and luminosities", 6, population.draw_luminosities),
    (15, "composite", "The composite spectrum", 8, spectra.draw_composite),
]
FIGURES_OF_ALL_FILES = 10, 13  # these fork workers to read every sidecar, which a worker cannot do


@dataclass(frozen=True)
class FigureEntry:
    """A figure as the page lists it: `name`.png with its caption, or the `skip_reason`."""

    name: str
    title: str
    caption: str = ""
    skip_reason: str = ""


def list_figure_paths(directory: Path) -> list[Path]:
    """Return the path of each of FIGURES in the report `directory`."""
    return [directory / "figures" / f"figure-{number:02d}-{name}.png" for number, name, *_ in FIGURES]


def write_figures(inputs: ReportInputs, directory: Path) -> list[FigureEntry]:
    """Draw into the report `directory` each figure for which the run has the inputs, on this machine's cores."""
    figures = dict(zip(list_figure_paths(directory), FIGURES, strict=True))

    def write_figure(path: Path) -> FigureEntry:
        number, _, title, height, draw = figures[path]
        title, figure = f"{title} (the paper's Figure {number})", Figure((WIDTH_INCHES, height), layout="constrained")
        try:
            if not len(inputs.catalog):
                raise InputError("the run has no detections")
            caption = draw(figure, inputs)
        except InputError as error:
            log.info("Figure %d is not drawn: %s", number, error)
            path.unlink(missing_ok=True)  # an earlier run's
            return FigureEntry(path.stem, title, skip_reason=f"{error}.")
        if inputs.run_outputs.problems:
            figure.suptitle("PARTIAL RUN", color=AGN_COLOR, weight="bold")
        save_figure(figure, path)
        return FigureEntry(path.stem, title, caption)

    in_workers = [path for path, (number, *_) in figures.items() if number not in FIGURES_OF_ALL_FILES]
    entries = dict(zip(in_workers, map_or_raise(in_workers, write_figure, "Drawing"), strict=True))
    return [entries.get(path) or write_figure(path) for path in figures]

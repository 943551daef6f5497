"""Colors, panel layout and file output for the figures of every package."""

import io
import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lae_plugin.common.overwrite import FIGURE_SOURCE
from redrock_hooks.io.atomic import write_atomically

LAE_COLOR, AGN_COLOR, CONTAMINANT_COLOR, ERROR_COLOR = "#1558b8", "#d1392f", "#6e6e6e", "#ee8b2d"
PANEL_INCHES = 4.8, 3.8
DPI = 120


def create_panels(panel_count: int, max_columns: int = 3) -> tuple[Figure, list[Axes]]:
    """Create a figure of `panel_count` panels, with at most `max_columns` in a row."""
    column_count = min(panel_count, max_columns)
    row_count = math.ceil(panel_count / column_count)
    figure = Figure((PANEL_INCHES[0] * column_count + 0.4, PANEL_INCHES[1] * row_count + 0.4), layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]


def draw_empty_panel(axes: Axes, reason: str) -> None:
    """Write in the center of `axes` the `reason` why it has no data."""
    axes.text(0.5, 0.5, reason, ha="center", va="center", transform=axes.transAxes, color="0.4")
    axes.set(xticks=[], yticks=[])


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` atomically, in the format of the suffix of `path`."""
    metadata = {"Source": FIGURE_SOURCE} if path.suffix == ".png" else None
    figure.savefig(buffer := io.BytesIO(), format=path.suffix[1:], dpi=DPI, metadata=metadata)
    write_atomically(path, buffer.getvalue())

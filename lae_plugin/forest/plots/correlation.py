"""The paper's Figures 1 to 9, for a user's galaxies."""

from pathlib import Path

import numpy as np
from astropy.table import Table
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import median_abs_deviation

from lae_plugin.common.overwrite import check_figure_output
from lae_plugin.common.plotting import CONTAMINANT_COLOR, LAE_COLOR, create_panels, save_figure
from lae_plugin.forest.correlation import MAX_P_VALUE
from lae_plugin.forest.plots.labels import format_label
from lae_plugin.forest.sample import LAE_EW, GalaxySample

BIN_WIDTHS = {"log_mass": 0.5, "log_sfr": 0.5, "ebv": 0.05}  # the first is the paper's
MIN_BIN_COUNT = 5
MAX_BINS = 30
GROUP_COLORS = ("black", "tab:orange", "tab:green", "tab:purple", "tab:brown")
LOG_SCALE_RATIO = 8  # positive values that reach this many times their median get a logarithmic axis


def draw_correlations(sample: GalaxySample, spearman: Table, directory: Path, overwrite: bool) -> None:
    """Write spearman.png, ew_trends.png, distributions.png and, given mass and SFR, main_sequence.png."""
    values = dict(zip(sample.features, sample.x.T, strict=True))
    figures = {
        "spearman.png": _plot_coefficients(spearman),
        "ew_trends.png": _plot_trends(sample, values),
        "distributions.png": _plot_distributions(sample, values | {"z": sample.z}),
    }
    if {"log_mass", "log_sfr"} <= values.keys():
        figures["main_sequence.png"], (ax,) = create_panels(1)
        _draw_scatter(ax, values["log_mass"], values["log_sfr"], sample, alpha=0.7)
        ax.set(xlabel=format_label("log_mass"), ylabel=format_label("log_sfr"))
        ax.legend(loc="upper left", markerscale=2)
    for name in figures:
        check_figure_output(directory / name, overwrite)
    for name, figure in figures.items():
        save_figure(figure, directory / name)


def _plot_coefficients(spearman: Table) -> Figure:
    figure, (ax,) = create_panels(1)
    colors = np.where(spearman["correlated"], LAE_COLOR, "lightgray")
    names = [format_label(name) for name in spearman["feature"]]
    ax.barh(-np.arange(len(names)), np.nan_to_num(spearman["rho"]), color=colors, tick_label=names)
    ax.axvline(0, color="k", lw=0.8)
    ax.set_xticks([-1, -0.5, 0, 0.5, 1])
    ax.set(xlabel="Spearman's coefficient with Lya EW", title=f"Gray: p ≥ {MAX_P_VALUE:g}")
    return figure


def _plot_trends(sample: GalaxySample, values: dict[str, np.ndarray]) -> Figure:
    """EW against each feature, with binned medians for each field, or else for each survey."""
    group = sample.field if (sample.field != "").any() else sample.survey
    names = np.unique(group)
    groups = {str(name): group == name for name in names} if 1 < len(names) <= len(GROUP_COLORS) else {"all": True}
    figure, axes = create_panels(len(values))
    for ax, (name, x) in zip(axes, values.items(), strict=True):
        ax.set_yscale("symlog", linthresh=LAE_EW)
        _draw_scatter(ax, x, sample.ew, sample, alpha=0.35)
        edges = _choose_bin_edges(ax, x, 8, BIN_WIDTHS.get(name))
        for (title, rows), color in zip(groups.items(), GROUP_COLORS, strict=False):
            known = rows & np.isfinite(x) & np.isfinite(sample.ew)
            center, median, spread = _compute_binned_medians(x[known], sample.ew[known], edges)
            legend = f"{format_label(title)}: median, MAD"
            ax.errorbar(center, median, spread, fmt="o-", color=color, ms=4, capsize=2, label=legend)
        ax.axhline(LAE_EW, color="k", ls="--", lw=0.8)
        ax.yaxis.set_major_formatter("{x:g}")
        ax.set(xlabel=format_label(name), ylabel="rest-frame Lya EW [Å]")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2 * min(len(axes), 3))
    return figure


def _compute_binned_medians(x: np.ndarray, ew: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """(3, bins): the median of x and of the EW, and the median absolute deviation of the EW."""
    index = np.digitize(x, edges[1:-1])
    bins = [index == bin_index for bin_index in np.flatnonzero(np.bincount(index) >= MIN_BIN_COUNT)]
    points = [(np.median(x[rows]), np.median(ew[rows]), median_abs_deviation(ew[rows])) for rows in bins]
    return np.reshape(points, (-1, 3)).T


def _plot_distributions(sample: GalaxySample, values: dict[str, np.ndarray]) -> Figure:
    values = {name: x for name, x in values.items() if np.isfinite(x).any()}
    figure, axes = create_panels(len(values))
    for ax, (name, x) in zip(axes, values.items(), strict=True):
        edges = _choose_bin_edges(ax, x, 20)
        for rows, color, title in _list_classes(sample):
            known = x[rows & np.isfinite(x)]
            ax.hist(known, edges.tolist(), histtype="step", color=color, lw=1.5, label=title)
            if len(known):
                low, median, high = np.percentile(known, [25, 50, 75])
                ax.axvspan(low, high, color=color, alpha=0.08)
                ax.axvline(median, color=color, ls="--", lw=1)
        ax.set(xlabel=format_label(name), ylabel="galaxies")
    handles = axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=2, title="dashed: median; shaded: interquartile range")
    return figure


def _choose_bin_edges(ax: Axes, x: np.ndarray, count: int, width: float | None = None) -> np.ndarray:
    """Bins of `width`, or else `count` of them, in which case `ax` becomes logarithmic for long-tailed values."""
    x = x[np.isfinite(x)]
    if width and len(x) and np.ptp(x) < MAX_BINS * width:
        return width * np.arange(np.floor(x.min() / width), np.floor(x.max() / width) + 2)
    if len(x) and x.min() > 0 and x.max() > LOG_SCALE_RATIO * np.median(x):
        ax.set_xscale("log")
        return np.geomspace(x.min(), x.max(), count + 1)
    return np.histogram_bin_edges(x, count)


def _draw_scatter(ax: Axes, x: np.ndarray, y: np.ndarray, sample: GalaxySample, alpha: float) -> None:
    for rows, color, title in _list_classes(sample):
        ax.plot(x[rows], y[rows], ".", color=color, ms=6, alpha=alpha, mew=0, label=title)


def _list_classes(sample: GalaxySample) -> list[tuple[np.ndarray, str, str]]:
    return [(sample.is_lae, LAE_COLOR, "LAEs"), (~sample.is_lae, CONTAMINANT_COLOR, "other galaxies")]

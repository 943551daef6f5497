"""The result of `evaluate` on one page: the paper's Figures 10 and 11, and its Sections 5.3 to 5.5."""

from pathlib import Path
from typing import Any

import numpy as np
from astropy.table import Table
from matplotlib.axes import Axes

from lae_plugin.common.plotting import create_panels, draw_empty_panel, save_figure
from lae_plugin.forest.plots.labels import format_label
from lae_plugin.forest.sample import METRICS

Result = dict[str, Any]


def draw_evaluation(result: Result, directory: Path) -> None:
    """Write evaluation.png in `directory`."""
    draw_functions = [
        _draw_metrics,
        _draw_confusion_matrix,
        _draw_importances,
        _draw_purity,
        _draw_calibration,
        _draw_holdouts,
    ]
    figure, axes = create_panels(len(draw_functions))
    for draw, ax in zip(draw_functions, axes, strict=True):
        draw(ax, result)
    figure.suptitle(f"{result['counts']['galaxies']} galaxies, {result['splits']} stratified 80/20 splits")
    save_figure(figure, directory / "evaluation.png")


def _draw_metrics(ax: Axes, result: Result) -> None:
    positions = np.arange(len(METRICS))
    for shift, name, metrics in (-0.1, "forest", result), (0.1, "stellar mass alone", result["mass_only"]):
        if metrics:
            deviations = [metrics[f"{metric}_std"] for metric in METRICS]
            ax.errorbar(positions + shift, [metrics[metric] for metric in METRICS], deviations, fmt="o", label=name)
    ax.hlines(result["majority_rate"], -0.3, 0.3, "k", "--", label="majority class")
    ax.set_xticks(positions, METRICS)
    ax.set(ylim=(0, 1), title="Metrics, and their scatter among splits")
    ax.legend(loc="lower right")


def _draw_confusion_matrix(ax: Axes, result: Result) -> None:
    matrix = np.reshape([result["confusion_matrix"][cell] for cell in ("tn", "fp", "fn", "tp")], (2, 2))
    ax.imshow(matrix, cmap="Blues", vmin=0, vmax=1.8 * matrix.max(), aspect="auto")
    for (row, column), count in np.ndenumerate(matrix):
        ax.text(column, row, f"{count:.1f}", ha="center", va="center", size="x-large")
    ax.set_xticks([0, 1], ["other", "LAE"])
    ax.set_yticks([0, 1], ["other", "LAE"])
    ax.set(xlabel="predicted", ylabel="true", title="Mean counts in a test set")


def _draw_importances(ax: Axes, result: Result) -> None:
    names = sorted(result["importances"], key=result["importances"].get)
    means, deviations = ([result[key][name] for name in names] for key in ("importances", "importances_std"))
    ax.barh(range(len(names)), means, xerr=deviations, tick_label=[format_label(name) for name in names])
    ax.set(xlabel="mean decrease in impurity", title="Feature importance")


def _draw_purity(ax: Axes, result: Result) -> None:
    curve = Table(result["purity_completeness"])
    ax.plot(curve["completeness"], curve["purity"], ".-")
    for point in curve[2::4]:
        position = point["completeness"], point["purity"]
        ax.annotate(f"{point['p_lae']:g}", position, (-5, -16), textcoords="offset points", ha="center")
    ax.set(xlim=(-0.06, 1.03), ylim=(0, 1.03), xlabel="completeness", ylabel="purity", title="Cuts in p_lae")


def _draw_calibration(ax: Axes, result: Result) -> None:
    bins = Table(result["calibration"])
    ax.plot([0, 1], [0, 1], "k:")
    ax.scatter(bins["p_lae"], bins["lae_share"], 5 + 400 * bins["weight"])
    ax.set(xlabel="p_lae", ylabel="observed LAE fraction", title="Calibration (area: galaxies)")


def _draw_holdouts(ax: Axes, result: Result) -> None:
    holdouts = {format_label(name): metrics for name, metrics in result["leave_one_survey_out"].items() if metrics}
    if transfer := result["transfer"]:
        holdouts["z = {:g} to {:g}".format(*transfer["z_range"])] = transfer
    ax.set_title("Trained without each group")
    if not holdouts:
        draw_empty_panel(ax, "needs a survey or z column,\nand enough galaxies")
        return
    for key, style in ("accuracy", "o"), ("auc", "s"), ("majority_rate", "k|"):
        ax.plot(
            [metrics[key] for metrics in holdouts.values()],
            range(len(holdouts)),
            style,
            ms=9,
            label=key.replace("_", " "),
        )
    ax.set_yticks(range(len(holdouts)), list(holdouts))
    ax.set(xlim=(0, 1), ylim=(len(holdouts) - 0.5, -0.5), xlabel="score on that group")
    ax.legend(loc="best")

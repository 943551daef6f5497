"""The plots of an evaluation, drawn from the result of `metrics.score` alone. Bars are 95% intervals."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lae_plugin.common.plotting import create_panels, draw_empty_panel
from lae_plugin.common.statistics import Metrics
from lae_plugin.sidecar import CLASSES
from lae_plugin.training.metrics import format_bin


def draw_plots(metrics: Metrics) -> Iterator[tuple[str, Figure]]:
    """Yield the name and the figure of each plot."""
    for name, draw_functions in PLOTS.items():
        figure, all_axes = create_panels(len(draw_functions))
        for draw, axes in zip(draw_functions, all_axes, strict=True):
            if metrics["selected_by_detector"] and name not in ("confusion", "calibration"):
                draw_empty_panel(axes, "needs labels that the detector did not select")
            else:
                draw(axes, metrics)
        if metrics.get("partial"):
            figure.suptitle("Partial run")
        yield name, figure


def _draw_confusion(axes: Axes, metrics: Metrics) -> None:
    true_classes = sorted(metrics["classes"], key=lambda truth: (truth != "LAE", truth != "AGN"))
    counts = np.array([[metrics["classes"][truth].get(name, 0) for name in CLASSES] for truth in true_classes])
    proportions = counts / counts.sum(axis=1, keepdims=True)
    axes.imshow(proportions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), count in np.ndenumerate(counts):
        color = "white" if proportions[row, column] > 0.6 else "black" if count else "0.7"
        axes.text(column, row, str(count), ha="center", va="center", color=color)
    axes.set_xticks(range(len(CLASSES)), CLASSES)
    axes.set_yticks(range(len(true_classes)), true_classes)
    axes.set(xlabel="CLASS", ylabel="truth", title="Spectra, shaded by their fraction of the row")


def _draw_roc(axes: Axes, metrics: Metrics) -> None:
    roc, confusion = metrics["roc"], metrics["confusion"]
    axes.set(xlabel="fraction of non-LAEs called LAE", ylabel="completeness")
    if roc["auc"] is None:
        draw_empty_panel(axes, "needs both LAEs and non-LAEs")
        return
    non_lae_count = confusion["false_positive"] + confusion["true_negative"]
    axes.plot(roc["false_rate"], roc["completeness"], label="as the threshold varies")
    axes.plot(confusion["false_positive"] / non_lae_count, metrics["completeness"]["value"], "o", label="this run")
    smallest = 10 ** -np.ceil(np.log10(non_lae_count + 1))
    axes.set_xscale("symlog", linthresh=smallest, linscale=0.5)
    axes.set(xlim=(-0.1 * smallest, 1), ylim=(-0.02, 1.02), title=f"ROC: AUC {roc['auc']:.4f}")
    axes.legend(loc="lower right")


def _draw_purity(axes: Axes, metrics: Metrics) -> None:
    roc, purity = metrics["roc"], metrics["purity_at_rate"]
    axes.set(xlabel="completeness", ylabel="purity", title=f"Purity if {100 * purity['rate']:g}% of targets are LAEs")
    if purity["value"] is None:
        draw_empty_panel(axes, "needs LAEs, non-LAEs and detections")
        return
    axes.plot(roc["completeness"], np.array(roc["purity_at_rate"], float))
    axes.set_xlim(-0.02, 1.02)
    _draw_proportions(axes, [metrics["completeness"]["value"]], [purity], "C1")


def _draw_completeness_by_snr(axes: Axes, metrics: Metrics) -> None:
    bins = metrics["completeness_by_snr"]
    axes.set(xlabel=r"true S/N of Ly$\alpha$", ylabel="completeness")
    if not bins:
        draw_empty_panel(axes, "needs LAEs with a true SNR")
        return
    axes.set_xticks(range(len(bins)), [format_bin(entry).replace("above ", ">") for entry in bins])
    _draw_proportions(axes, list(range(len(bins))), bins)


def _draw_completeness_by_redshift(axes: Axes, metrics: Metrics) -> None:
    bins = metrics["completeness_by_redshift"]
    axes.set(xlabel=r"true redshift of Ly$\alpha$", ylabel="completeness, at any S/N")
    if not bins:
        draw_empty_panel(axes, "needs LAEs with a true redshift")
        return
    _draw_proportions(axes, [entry["mean"] for entry in bins], bins)


def _draw_calibration(axes: Axes, metrics: Metrics) -> None:
    bins, rate = metrics["calibration"]["bins"], metrics["calibration"]["rate"]
    title = "Calibration" if rate is None else f"Calibration, weighted to {100 * rate:g}% LAEs"
    axes.set(xlabel="P_LAE", ylabel="fraction that are LAEs at Z_LYA", title=title)
    if not bins:
        draw_empty_panel(axes, "needs both LAEs and non-LAEs")
        return
    axes.plot([0, 1], [0, 1], "--", color="0.6")
    _draw_proportions(axes, [entry["mean"] for entry in bins], bins)


def _draw_redshift_error(axes: Axes, metrics: Metrics) -> None:
    axes.set(xlabel="Z_LYA minus the truth (km/s)", ylabel="LAEs found")
    if metrics["redshift_error"]["std_kms"] is None:
        draw_empty_panel(axes, "needs two found LAEs with a true redshift")
        return
    for key, title in ("redshift_error", "all"), ("redshift_error_bright", "S/N above 5"):
        if (error := metrics[key])["std_kms"] is not None:
            label = f"{title}: mean {error['mean_kms']:.1f}, scatter {error['std_kms']:.1f} km/s"
            axes.stairs(error["histogram"]["counts"], error["histogram"]["edges_kms"], label=label, linewidth=1.5)
    axes.set_yscale("log")
    axes.set_ylim(0.5, 5 * max(metrics["redshift_error"]["histogram"]["counts"]))
    axes.legend(loc="upper left")


def _draw_proportions(axes: Axes, x: list[float], proportions: list[Metrics], color: str = "C0") -> None:
    value, low, high = (np.array([entry[key] for entry in proportions]) for key in ("value", "low", "high"))
    axes.errorbar(x, value, abs(np.array([low, high]) - value), fmt="o", capsize=3, color=color)
    axes.set_ylim(-0.02, 1.02)
    axes.grid(alpha=0.3)


PLOTS = {
    "confusion": [_draw_confusion],
    "roc": [_draw_roc, _draw_purity],
    "completeness": [_draw_completeness_by_snr, _draw_completeness_by_redshift],
    "calibration": [_draw_calibration],
    "redshift_error": [_draw_redshift_error],
}

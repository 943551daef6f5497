"""The audit's four plots."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lae_plugin.common.plotting import create_panels, draw_empty_panel
from lae_plugin.common.statistics import Metrics, compute_wilson_interval
from lae_plugin.science.audit import excess
from lae_plugin.science.audit.completeness import InjectionResults
from lae_plugin.science.audit.purity import FAINTEST_SNR
from lae_plugin.science.audit.repeats import PULL_EDGES, VELOCITY_EDGES, RepeatCounts

FLUX_LABEL = r"injected flux [$10^{-17}$ erg/s/cm$^2$]"


def plot_false_detections(metrics: Metrics) -> Figure:
    figure, (rates, purity) = create_panels(2)
    curve = metrics["thresholds"]
    x = np.arange(len(curve))
    names = {"targets": "targets", "negated": "targets, residuals negated", "sky": "sky fibers"}
    for shift, (name, label) in enumerate(names.items(), -1):
        if total := curve[0][name]["total"]:
            value, low, high = np.array([[point[name][key] for point in curve] for key in ("value", "low", "high")])
            label = f"{label} ({total:,})"
            rates.errorbar(x + 0.15 * shift, value, [value - low, high - value], fmt="o", ms=4, label=label)
    rates.set_yscale("symlog", linthresh=10.0 ** -np.ceil(np.log10(curve[0]["targets"]["total"] + 2)), linscale=0.5)
    rates.set(title="Detections, with 95% intervals", ylabel="fraction called LAE", ylim=(0, 30))
    rates.set_ylim(bottom=-0.3 * rates.yaxis.get_transform().linthresh)  # type: ignore[attr-defined]
    rates.set_yticks([tick for tick in rates.get_yticks() if 0 <= tick <= 1])
    estimate, low = np.array([[point[key] for point in curve] for key in ("purity", "purity_low")], float)
    purity.plot(x, estimate, "o-", label="purity against noise")
    purity.fill_between(x, low, estimate, alpha=0.2, label="down to its 95% limit")
    found = np.array([point["injected"]["value"] for point in curve], float)
    purity.plot(x, found, "s-", label=f"completeness above S/N {FAINTEST_SNR:g}")
    purity.axhline(metrics["wanted_purity"], color="0.4", ls=":", label="target purity")
    purity.set(title="Purity and completeness", ylabel="fraction")
    for axes in rates, purity:
        axes.set_xticks(x, [f"{point['threshold']:g}" for point in curve], fontsize="small")
        axes.set_xlabel("threshold on P_LAE")
        _add_legend(axes)
    return figure


def plot_completeness(results: InjectionResults, metrics: Metrics) -> Figure:
    figure, panels = create_panels(4, max_columns=2)
    by_ratio, by_snr, by_z, by_width = panels
    for axes, name, ticks in (
        (by_ratio, "flux_ratio", [0.3, 0.5, 1, 2, 3, 10, 30]),
        (by_snr, "snr", [1, 2, 3, 5, 10, 30]),
    ):
        bins = [part for part in metrics[f"by_{name}"] if part["total"]]
        keys = f"{name}_min", f"{name}_max", "value", "low", "high"
        left, right, value, low, high = np.array([[part[key] for part in bins] for key in keys]).reshape(5, -1)
        center = np.sqrt(left * right)
        axes.errorbar(center, value, [value - low, high - value], [center - left, right - center], "o", ms=4)
        axes.set(xscale="log", xlim=(0.9 * ticks[0], 1.1 * ticks[-1]))
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
    by_ratio.set(xlabel="injected flux / FLUX_LIMIT", title=f"Selection function, {metrics['injected']:,} lines")
    by_snr.set(xlabel="injected S/N", title="By S/N")
    grid, grid_edges = results.count_cells(), results.edges
    flux = np.sqrt(grid_edges["FLUX"][1:] * grid_edges["FLUX"][:-1])
    in_pairs = grid.sum(3).reshape(2, flux.size, -1, 2).sum(3)
    for axes, cells, edges, label in [
        (by_z, in_pairs, grid_edges["Z_LYA"][::2], "z = {:.2f}-{:.2f}"),
        (by_width, grid.sum(2), grid_edges["FWHM"], "FWHM {:g}-{:g} km/s"),
    ]:
        for index, (value, low, high) in enumerate(compute_wilson_interval(*cells).transpose(2, 0, 1)):
            color = colormaps["viridis"](index / (edges.size - 1.5))
            axes.plot(flux, value, ".-", color=color, label=label.format(*edges[index : index + 2]))
            axes.fill_between(flux, low, high, color=color, alpha=0.12, lw=0)
        axes.set(xscale="log", xlim=grid_edges["FLUX"][[0, -1]], xlabel=FLUX_LABEL)
        _add_legend(axes)
    by_z.set_title("By redshift")
    by_width.set_title("By width")
    for axes in panels:
        axes.set(ylim=(-0.02, 1.02), ylabel="fraction found")
    return figure


def plot_excesses(counts: excess.ExcessCounts, metrics: Metrics) -> Figure:
    figure = Figure(figsize=(11, 6), layout="constrained")
    by_wave, by_fiber = figure.subplots(2)
    by_wave.set(title="Lines by wavelength", xlabel="wavelength [Å]", ylabel="lines in 4 Å")
    if (used := excess.CENTERS[counts.by_wave["lines"] > 0]).size:
        edges = np.arange(used[0] - 50.2, used[-1] + 50, 4)
        for sample, label, color in ("lines", "any line", "0.7"), ("laes", "LAE", "C0"), ("vetoed", "vetoed", "C3"):
            binned = np.histogram(excess.CENTERS, edges, weights=counts.by_wave[sample])[0]
            by_wave.stairs(binned, edges, fill=True, color=color, label=label)
        by_wave.set_ylim(0, 1.15 * by_wave.get_ylim()[1])
        waves = [entry["wavelength"] for entry in metrics["wavelengths"]]
        by_wave.plot(waves, np.full(len(waves), 0.96 * by_wave.get_ylim()[1]), "kv", label="excess")
        _add_legend(by_wave, outside=True)
    else:
        draw_empty_panel(by_wave, "No lines")
    by_fiber.set(title="LAEs by fiber", xlabel="fiber", ylabel="LAEs")
    laes, spectra = counts.by_fiber
    if metrics["fibers_seen"] > 1:
        seen, outliers = np.flatnonzero(spectra), [entry["fiber"] for entry in metrics["fibers"]]
        by_fiber.plot(seen, laes[seen], ".", ms=3, label="found")
        by_fiber.plot(seen, spectra[seen] * laes.sum() / spectra.sum(), "_", ms=2, color="0.5", label="expected")
        by_fiber.plot(outliers, laes[outliers], "o", mfc="none", color="C3", label="excess")
        _add_legend(by_fiber, outside=True)
    else:
        draw_empty_panel(by_fiber, "The coadds have no fiber numbers")
    for axes in by_wave, by_fiber:
        if axes.has_data():
            axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def plot_repeats(counts: RepeatCounts, metrics: Metrics) -> Figure:
    figure, panels = create_panels(2)
    for axes, histogram, edges, key, label, unit in [
        (panels[0], counts.velocities, VELOCITY_EDGES, "dv_scatter", "velocity difference [km/s]", "km/s"),
        (panels[1], counts.pulls, PULL_EDGES, "dv_over_error_scatter", "difference over its stated error", "sigma"),
    ]:
        axes.set(xlabel=label, ylabel="pairs of spectra")
        if (scatter := metrics[key]) is None:
            draw_empty_panel(axes, "No LAE was found twice")
            continue
        step = max(round(scatter / 3 / (edges[1] - edges[0])), 1)
        first = (histogram.size // 2) % step
        axes.stairs(np.add.reduceat(histogram, range(first, histogram.size, step)), [*edges[first:-1:step], edges[-1]])
        axes.set(xlim=(-5 * scatter, 5 * scatter), title=f"Repeats of LAEs: 68% within {scatter:.3g} {unit}")
    return figure


def _add_legend(axes: Axes, outside: bool = False) -> None:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(
            fontsize="small", loc="upper left" if outside else "best", bbox_to_anchor=(1, 1) if outside else None
        )

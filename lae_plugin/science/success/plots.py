"""The figure of `rrlae success`."""

import numpy as np
from astropy.table import Table
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lae_plugin.common.plotting import AGN_COLOR, CONTAMINANT_COLOR, LAE_COLOR, create_panels, draw_empty_panel


def plot_success(table: Table) -> Figure:
    """Draw the success rate of all spectra and of each bin, and the catastrophic rate, with their 95% intervals."""
    figure, (overall, by_bin, catastrophic) = create_panels(3)
    all_rows = table[table["BIN"] == "all"]
    depth = "EFFTIME" if np.isfinite(all_rows["EFFTIME"]).all() else "FRACTION"
    _draw_rate(overall, all_rows, depth, "RECOVERY", CONTAMINANT_COLOR, "of the LAEs found at full depth")
    _draw_rate(overall, all_rows, depth, "SUCCESS", LAE_COLOR, "of all spectra")
    _draw_rate(catastrophic, all_rows, depth, "CATASTROPHIC", AGN_COLOR, "of the detections at each depth")
    labels = list(dict.fromkeys(table["BIN"]))[1:]
    for index, label in enumerate(labels):
        color = colormaps["viridis"](0.85 * index / max(len(labels) - 1, 1))
        _draw_rate(by_bin, table[table["BIN"] == label], depth, "SUCCESS", color, label)

    unit = r" [$10^{-17}$ erg/s/cm$^2$]" if table.meta["by"] == "FLUX" else ""
    overall.set(title=f"Redshift success, {all_rows['N_SPECTRA'].max():,} spectra", ylim=(0, 1.03))
    by_bin.set(title=f"Success by {table.meta['by']}{unit}", ylim=(0, 1.03))
    catastrophic.set(title="Catastrophic failures", ylim=(0, None))
    for axes in overall, by_bin, catastrophic:
        if axes is by_bin and not labels:
            draw_empty_panel(axes, f"No spectrum has {table.meta['by']}")
            continue
        axes.set(xscale="log", ylabel="fraction")
        axes.set_xlabel("effective exposure time [s]" if depth == "EFFTIME" else "fraction of the exposure time")
        ticks = all_rows[depth][np.isfinite(all_rows[depth])].value
        axes.set_xticks(ticks, [f"{tick:,.0f}" if depth == "EFFTIME" else f"{tick:.3g}" for tick in ticks])
        axes.minorticks_off()
        axes.legend(fontsize="small")
    return figure


def _draw_rate(axes: Axes, rows: Table, depth: str, name: str, color: object, label: str) -> None:
    x = rows[depth].value
    axes.plot(x, rows[name].value, "o-", ms=4, color=color, label=label)
    axes.fill_between(x, rows[f"{name}_LOW"].value, rows[f"{name}_HIGH"].value, color=color, alpha=0.15, lw=0)

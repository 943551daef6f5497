"""The figure of `rrlae counts`."""

import numpy as np
from astropy.table import Table
from matplotlib import colormaps
from matplotlib.figure import Figure

from lae_plugin.common.plotting import create_panels, draw_empty_panel

RELIABLE_COMPLETENESS = 0.3  # less complete bins are drawn with open markers
FLUX_LABEL = r"line flux [$10^{-17}$ erg/s/cm$^2$]"


def plot_counts(table: Table) -> Figure:
    """Draw the true and the detected numbers, the completeness and, if the table has it, the luminosity function."""
    figure, panels = create_panels(3 if "PHI" in table.colnames else 2)
    groups = table.group_by("Z_LYA_MIN").groups
    for index, rows in enumerate(groups):
        color = colormaps["viridis"](0.85 * index / max(len(groups) - 1, 1))
        flux = np.sqrt(rows["FLUX_MIN"] * rows["FLUX_MAX"])
        label = f"z = {rows['Z_LYA_MIN'][0]:.2f}-{rows['Z_LYA_MAX'][0]:.2f}"
        panels[1].plot(flux, rows["COMPLETENESS"], ".-", color=color, label=label)
        panels[0].plot(flux, np.where(rows["N_DETECTED"] > 0, rows["N_DETECTED"], np.nan), ":", color=color)
        series = [(panels[0], flux * 1.02 ** (index - len(groups) / 2), "N_TRUE")]
        if "PHI" in table.colnames:
            series.append((panels[2], np.sqrt(rows["LUMINOSITY_MIN"] * rows["LUMINOSITY_MAX"]), "PHI"))
        is_reliable = rows["COMPLETENESS"] >= RELIABLE_COMPLETENESS
        for axes, x, name in series:
            for shown, face in (is_reliable, color), (~is_reliable, "white"):
                if (shown := shown & (rows["N_TRUE"] >= 0.5)).any():
                    y, error = rows[name][shown].value, rows[f"{name}_ERR"][shown].value
                    axes.errorbar(x[shown].value, y, error, fmt="o", ms=4, lw=1, color=color, mfc=face)

    panels[0].set(title="Number counts", xlabel=FLUX_LABEL, ylabel="LAEs in the bin")
    panels[1].set(title="Completeness", xlabel=FLUX_LABEL, ylabel="fraction detected", xscale="log", ylim=(0, 1.03))
    panels[1].legend(fontsize="small")
    if "PHI" in table.colnames:
        panels[2].set(
            title="Luminosity function", xlabel="line luminosity [erg/s]", ylabel=r"Φ [Mpc$^{-3}$ dex$^{-1}$]"
        )
    measured = table[table["N_TRUE"] >= 0.5]
    for axes, name in zip(panels[::2], ("N_TRUE", "PHI"), strict=False):
        if len(measured):
            axes.set(xscale="log", yscale="log", ylim=(measured[name].min() / 3, measured[name].max() * 3))
        else:
            draw_empty_panel(axes, "No bin is complete enough")
    panels[0].plot([], [], "o", ms=4, color="0.3", label="true")
    panels[0].plot(
        [], [], "o", ms=4, color="0.3", mfc="white", label=f"true, under {RELIABLE_COMPLETENESS:.0%} complete"
    )
    panels[0].plot([], [], ":", color="0.3", label="detected, by measured flux")
    panels[0].legend(fontsize="small")
    if table.meta.get("PARTIAL"):
        figure.suptitle("From a partial or mixed run")
    return figure

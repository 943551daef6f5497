"""The figure of one target."""

# ruff: noqa: RUF001

import io
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter1d

from lae_plugin.common.plotting import CONTAMINANT_COLOR, LAE_COLOR, draw_empty_panel
from lae_plugin.common.redshift import compute_systemic_redshift
from lae_plugin.constants import C_KMS, LYA
from lae_plugin.detect.grid import MERGED_WAVE, PIXEL
from lae_plugin.detect.prior import get_prior_range
from lae_plugin.detect.verdicts import Flag
from lae_plugin.report.descriptions import CLASS_DESCRIPTIONS
from lae_plugin.report.lines import COMPANION_LINES, LINES

FLUX_LABEL = "flux [10$^{-17}$ erg/s/cm$^2$/Å]"
OVERVIEW_SIGMA, COMPANION_SIGMA = 4, 1  # of the smoothing, in pixels
HALF_WIDTH_KMS = 2200
CLASSES_SHOWN = 5
MIN_PROBABILITY = 0.01  # of a contaminant whose companions are shown instead of those of [O II]
CONTAMINANT_LINES = {
    "OII": "[O II]",
    "ELG": "[O II]",
    "BLEND": "[O II]",
    "OIII": "[O III]",
    "TYPE2": "C IV",
    "QSO": "C IV",
}


@dataclass(frozen=True)
class Target:
    """A sidecar's row, the run's `delta_v`, curves on MERGED_WAVE, and the probability of each source class."""

    result: np.void
    delta_v: float
    flux: np.ndarray
    ivar: np.ndarray
    lae_model: np.ndarray | None
    class_probabilities: dict[str, float]


class NotebookFigure(Figure):
    """IPython displays a plain Figure only after pyplot has been used."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def draw_target(target: Target) -> Figure:
    """Draw the spectrum and, if it has a candidate line, that line, the classes, and the companions.

    The companions are those of Lya and of the likeliest other identification.
    """
    result, has_line = target.result, target.lae_model is not None
    figure = NotebookFigure((11, 9 if has_line else 3.6), layout="constrained")
    figure.suptitle(_format_title(result))
    if not has_line:
        _draw_overview(figure.subplots(), target, {})
        return figure
    grid = figure.add_gridspec(3, height_ratios=[5, 4.5, 5.5])
    top, middle, bottom = (figure.add_subfigure(grid[row]) for row in range(3))
    line_wave, probabilities = LYA * (1 + result["Z_LYA"]), target.class_probabilities
    names = sorted(probabilities, key=probabilities.__getitem__, reverse=True)
    plausible = [name for name in names if name in CONTAMINANT_LINES and probabilities[name] > MIN_PROBABILITY]
    contaminant = CONTAMINANT_LINES[plausible[0]] if plausible else "[O II]"
    z_lae = float(compute_systemic_redshift(result["Z_LYA"], 0 if result["CLASS"] == "AGN" else target.delta_v))
    redshifts = {"Lyα": z_lae, contaminant: float(line_wave / np.mean(LINES[contaminant]) - 1)}
    markers = {name: (1 + z_lae) * float(np.mean(LINES[name])) for name in ("Lyα", *COMPANION_LINES["Lyα"][1:])}
    _draw_overview(top.subplots(), target, markers)
    axes, class_axes = middle.subplots(1, 2, width_ratios=[3, 2])
    _draw_curves(axes, target, _get_window(line_wave), 0)
    axes.set(xlabel="observed wavelength [Å]", ylabel=FLUX_LABEL, title="The line, not smoothed")
    _draw_probabilities(class_axes, {name: probabilities[name] for name in names[:CLASSES_SHOWN]})
    for panels, (line, z) in zip(bottom.subplots(2, 4), redshifts.items(), strict=True):
        for axes, name in zip(panels, COMPANION_LINES[line], strict=True):
            _draw_companion(axes, target, name, (1 + z) * np.array(LINES[name]))
        panels[0].set_ylabel(f"if {line}\nz = {z:.4f}")
    return figure


def _format_title(result: np.void) -> str:
    parts = [f"TARGETID {result['TARGETID']}", f"CLASS {result['CLASS']}", f"P_LAE {result['P_LAE']:.3f}"]
    formats = {"Z_LYA": ".4f", "SNR": ".1f"}
    parts += [f"{name} {result[name]:{spec}}" for name, spec in formats.items() if np.isfinite(result[name])]
    return ",  ".join(parts + [str(flag.name) for flag in Flag(int(result["FLAGS"]))])


def _get_window(wave: float) -> np.ndarray:
    return wave * (1 + np.array([-HALF_WIDTH_KMS, HALF_WIDTH_KMS]) / C_KMS)


def _draw_curves(axes: Axes, target: Target, window: np.ndarray, sigma: float, has_model: bool = True) -> None:
    """Draw the flux, its noise and the LAE model, each smoothed by `sigma` pixels with inverse-variance weights."""
    ivar = target.ivar.astype("f8")
    pixels = (window[0] <= MERGED_WAVE) & (window[1] >= MERGED_WAVE)
    if not ivar[pixels].any():
        draw_empty_panel(axes, "no data")
        return

    def smooth(values: np.ndarray) -> np.ndarray:
        return gaussian_filter1d(values, sigma) if sigma else values

    weight, wave = np.where(ivar > 0, smooth(ivar), np.nan), MERGED_WAVE[pixels]
    flux = (smooth(target.flux * ivar) / weight)[pixels]
    noise = (weight[pixels] * max(2 * np.sqrt(np.pi) * sigma, 1)) ** -0.5
    axes.fill_between(wave, -noise, noise, color="0.87", lw=0, label="noise")
    axes.plot(wave, flux, color="0.15", lw=0.8, drawstyle="default" if sigma else "steps-mid", label="flux")
    if has_model and target.lae_model is not None:
        axes.plot(wave, (smooth(target.lae_model * ivar) / weight)[pixels], color=LAE_COLOR, label="LAE model")
    # The scale holds every significant pixel, but not the noise at sky lines and at the ends of the arms.
    level, scatter = np.nanmedian(flux), np.nanmedian(noise)
    peak = flux[flux - level > 3 * noise].max(initial=level + 4.5 * scatter)
    axes.set(xlim=window, ylim=(min(level, 0) - 4 * scatter, peak + 0.15 * (peak - level)))


def _draw_overview(axes: Axes, target: Target, markers: dict[str, float]) -> None:
    _draw_curves(axes, target, MERGED_WAVE[[0, -1]], OVERVIEW_SIGMA)
    axes.set(xlabel=f"observed wavelength [Å], smoothed with σ = {OVERVIEW_SIGMA * PIXEL:g} Å", ylabel=FLUX_LABEL)
    if not target.ivar.any():
        return
    if target.result["PRIOR_FUNCTION"]:
        edges = LYA * (1 + np.ravel(get_prior_range(np.array([target.result]))))
        axes.axvspan(*edges, color="tab:green", alpha=0.15, lw=0, label="prior")
    if np.isfinite(z := target.result["Z_LYA_2"]):
        label = f"runner-up, z = {z:.3f}, P = {target.result['P_LAE_2']:.2f}"
        axes.axvline(LYA * (1 + z), color="tab:orange", ls=":", label=label, zorder=1)
    markers = {name: wave for name, wave in markers.items() if wave < MERGED_WAVE[-1]}
    for wave in markers.values():
        axes.axvline(wave, color="0.6", lw=0.6, ls="--", zorder=0)
    axes.secondary_xaxis("top").set_ticks(list(markers.values()), list(markers), size="small")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1.09), ncols=5, fontsize="small", frameon=False)


def _draw_probabilities(axes: Axes, probabilities: dict[str, float]) -> None:
    axes.set_title("Class probabilities")
    if not probabilities:
        draw_empty_panel(axes, "not available for this model")
        return
    colors = [LAE_COLOR if name == "LAE" else CONTAMINANT_COLOR for name in probabilities]
    bars = axes.barh([CLASS_DESCRIPTIONS[name] for name in probabilities], list(probabilities.values()), color=colors)
    axes.bar_label(bars, fmt="{:.3f}", padding=3)
    axes.set(xlim=(0, 1.18), xticks=[0, 0.5, 1], ylim=(CLASSES_SHOWN - 0.5, -0.5))
    axes.tick_params("y", labelsize="small")


def _draw_companion(axes: Axes, target: Target, name: str, waves: np.ndarray) -> None:
    _draw_curves(axes, target, _get_window(waves.mean()), COMPANION_SIGMA, has_model=False)
    axes.set_title(name, size="medium")
    for wave in waves if axes.has_data() else ():
        axes.axvline(wave, color=LAE_COLOR, lw=0.7, ls="--", zorder=0)

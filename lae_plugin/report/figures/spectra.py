"""The figures made of spectra. Each function draws on a figure and returns its caption."""

# ruff: noqa: RUF001

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter

from lae_plugin.common.plotting import AGN_COLOR, ERROR_COLOR, LAE_COLOR
from lae_plugin.constants import AGN_CIV_RATIO, LYA
from lae_plugin.detect.grid import MERGED_WAVE
from lae_plugin.report.inputs import ReportInputs
from lae_plugin.report.lines import INTERSTELLAR_LINES, LINES
from lae_plugin.science.stack.build import stack_spectra
from lae_plugin.science.stack.composite import N_BOOTSTRAPS, REST_WAVE, compute_medians, compute_normalization
from redrock_hooks.errors import InputError

CIV_EDGES = -np.inf, 0.05, 0.1, AGN_CIV_RATIO, 0.25, np.inf
COMPOSITE_PANELS = (910, 3340), (1215, 1590), (2250, 2850)  # Angstrom, as in the paper
MIN_PANEL_WIDTH = 50  # Angstrom
MAP_ROWS = 300
MAX_ROW_HALF_HEIGHT = 0.02  # in redshift; a wider gap between rows stays blank
MAP_WAVE = MERGED_WAVE[: MERGED_WAVE.size // 8 * 8].reshape(-1, 8)  # eight pixels to a column
LINE_MARKERS = [(name, float(np.mean(waves))) for name, waves in LINES.items()] + INTERSTELLAR_LINES
REST_LABEL = "rest wavelength [Å], in the frame of the Lyα peak"


def draw_civ_composites(figure: Figure, inputs: ReportInputs) -> str:
    """Draw medians directly: the bootstrap errors of `stack_spectra` are not needed."""
    ratio, bins = np.asarray(inputs.catalog["CIV_RATIO"]), {}
    for low, high in pairwise(CIV_EDGES):
        rows = np.flatnonzero(inputs.catalog["PRIMARY"] & ~inputs.catalog["RR_KEPT"] & (ratio >= low) & (ratio < high))
        if spectra := [frame.flux for row in rows.tolist() if (frame := inputs.rest_frames[row])]:
            bins[low, high] = spectra
    if not bins:
        raise InputError("no detection has both a C IV/Lya ratio and a continuum window with data")
    panels = figure.subplots(len(bins), sharex=True, squeeze=False)[:, 0]
    figure.set_figheight(1.2 + 1.4 * len(bins))
    wave_range = 1150, min(2900, MERGED_WAVE[-1] / (1 + inputs.catalog["Z_LYA"].min()))
    for axes, ((low, high), spectra) in zip(panels, bins.items(), strict=True):
        count, color = len(spectra), AGN_COLOR if low >= AGN_CIV_RATIO else LAE_COLOR
        (median,) = compute_medians(spectra, np.ones((count, 1), "f4"))
        spectrum = {"FLUX": median / compute_normalization(median)[0], "NSPEC": sum(map(np.isfinite, spectra))}
        _draw_spectrum(axes, spectrum, wave_range, color, _get_smoothing_sigma(count), label_lines=axes is panels[0])
        span = f"< {high}" if np.isinf(low) else f"≥ {low}" if np.isinf(high) else f"{low} to {high}"
        axes.text(1.01, 0.5, f"C IV/Lyα\n{span}\nN = {count:,}", transform=axes.transAxes, va="center", color=color)
    panels[-1].set_xlabel(REST_LABEL)
    figure.supylabel("flux / continuum", size="medium")
    return (
        f"Smoothed median composites of the LAEs and AGN together; empty bins and unmeasured ratios are "
        f"omitted. Red bins lie above {AGN_CIV_RATIO}, where a source with a significant C IV is called an AGN. "
        "A faint LAE can reach a high bin by noise alone, which then shows as C IV."
    )


def draw_composite(figure: Figure, inputs: ReportInputs) -> str:
    stack = stack_spectra(inputs.catalog, inputs.rest_frames)
    count, faint = stack.bins["NSPEC", "NFAINT"][0]
    covered = REST_WAVE[stack.composite["NSPEC"] > 0]  # at z = 6 the spectra end at 1400 Angstrom
    spans = [(low, min(high, covered[-1])) for low, high in COMPOSITE_PANELS if low + MIN_PANEL_WIDTH < covered[-1]]
    panels = figure.subplots(len(spans), squeeze=False)[:, 0]
    for axes, span in zip(panels, spans, strict=True):
        sigma = _get_smoothing_sigma(count) * np.sqrt(np.ptp(span) / 2000)
        flux = _draw_spectrum(axes, stack.composite, span, "black", sigma, label_lines=True)
        axes.set_ylim(min(axes.get_ylim()[0], 0), axes.get_ylim()[1])
        # A Gaussian kernel averages 2 sqrt(pi) sigma independent pixels.
        error = np.sqrt(_smooth_values(stack.composite["FLUX_ERR"] ** 2, sigma) / (2 * np.sqrt(np.pi) * sigma))
        band = axes.fill_between(REST_WAVE, flux - error, flux + error, color=ERROR_COLOR, alpha=0.4, lw=0, zorder=1)
    labels = ["smoothed median", "its 1σ error", "expected lines"]
    figure.legend([axes.lines[0], band, axes.lines[1]], labels, loc="outside lower center", ncols=3, frameon=False)
    panels[-1].set_xlabel(REST_LABEL)
    figure.supylabel("flux / continuum", size="medium")
    offset, error = stack.offsets["DELTA_V", "DELTA_V_ERR"][-1]
    return (
        f"The smoothed median of the LAEs (N = {count:,}, of which {faint:,} have no detected continuum). The error "
        f"is from {N_BOOTSTRAPS} bootstraps, where there are enough spectra. Lyα is off the scale. "
    ) + (
        f"He II, O III] and C III] put the systemic velocity at {offset:.0f} ± {error:.0f} km/s from the Lyα peak."
        if np.isfinite(offset)
        else "The composite is too shallow to measure the velocity offset of Lyα."
    )


def draw_observed_frame(figure: Figure, inputs: ReportInputs) -> str:
    rows, z_lya = inputs.get_lae_rows(), np.asarray(inputs.catalog["Z_LYA"])
    usable = [(z_lya[row], frame.flux) for row in rows[np.argsort(z_lya[rows])] if (frame := inputs.rest_frames[row])]
    if not usable:
        raise InputError("no LAE has data in the windows by which spectra are normalized")
    groups = [[usable[i] for i in group] for group in np.array_split(range(len(usable)), min(len(usable), MAP_ROWS))]
    row_sigma = 0.7 if len(groups) == MAP_ROWS else 0  # fewer rows lie too far apart in redshift
    image = _smooth_values(np.array([_compute_map_row(group) for group in groups]), (row_sigma, 1))
    z = np.array([np.mean([z for z, _ in group]) for group in groups])
    half_heights = np.minimum(np.diff(z, prepend=-np.inf, append=np.inf) / 2, MAX_ROW_HALF_HEIGHT)
    edges = np.column_stack([z - half_heights[:-1], z + half_heights[1:]]).ravel()
    with_gaps = np.insert(image, range(1, len(image)), np.nan, axis=0)
    axes = figure.subplots()
    low, high = np.nanpercentile(image, [1, 99.7])
    mesh = axes.pcolormesh([*MAP_WAVE[:, 0], MAP_WAVE[-1, -1]], edges, with_gaps, vmin=low, vmax=high, cmap="magma")
    _label_lines(axes, 1 + z[-1])
    axes.set(xlabel="observed wavelength [Å]", ylabel="$z_\\mathrm{Ly\\alpha}$", facecolor="0.75")
    figure.colorbar(mesh, label="normalized flux", pad=0.01, extend="both")
    return (
        f"Normalized, smoothed spectra (N = {len(usable):,}), in at most {MAP_ROWS} rows by redshift; noisy rows are "
        "scaled down, and gray has no data. "
        "The galaxies' own lines run diagonally; anything vertical belongs to the sky or the instrument."
    )


def _compute_map_row(group: list[tuple[float, np.ndarray]]) -> np.ndarray:
    """Average (redshift, rest-frame flux) pairs on MAP_WAVE, weighted by the inverse of each one's variance."""
    spectra = np.array([np.interp(MAP_WAVE / (1 + z), REST_WAVE, flux, np.nan, np.nan) for z, flux in group])
    is_finite = np.isfinite(spectra)
    weights = is_finite / np.nanvar(spectra, axis=(1, 2), keepdims=True).clip(0.01)
    total, weight = (np.where(is_finite, part, 0).sum(axis=(0, 2)) for part in (spectra * weights, weights))
    row = total / np.where(weight > 0, weight, np.nan)
    return row / np.hypot(1, np.nanstd(row))  # so that a row without a continuum does not fill the color scale


def _get_smoothing_sigma(count: int) -> float:
    """Return a Gaussian sigma in pixels that keeps the noise of a composite of `count` spectra readable."""
    return float(np.clip(60 / np.sqrt(count), 2, 10))


def _smooth_values(values: np.ndarray, sigma: float | tuple[float, float]) -> np.ndarray:
    """Apply a Gaussian filter that does not propagate NaN."""
    is_finite = np.isfinite(values)
    total, weight = (gaussian_filter(np.where(is_finite, part, 0.0), sigma) for part in (values, 1))
    return np.divide(total, weight, out=np.full(is_finite.shape, np.nan), where=is_finite)


def _draw_spectrum(
    axes: Axes, spectrum: Mapping, span: tuple, color: str, smoothing: float, label_lines: bool
) -> np.ndarray:
    """Draw and return a smoothed composite, scaled to the pixels to which most spectra contribute, Lya excluded."""
    wave, flux = REST_WAVE, _smooth_values(np.asarray(spectrum["FLUX"]), smoothing)
    inside = (wave > span[0]) & (wave < span[1]) & np.isfinite(flux)
    axes.plot(wave, flux, color=color, lw=0.7)
    axes.set_xlim(span)
    if inside.any():
        typical = inside & (spectrum["NSPEC"] >= spectrum["NSPEC"][inside].max() / 2) & (abs(wave - LYA) > 12)
        low, high = np.percentile(flux[typical], [0.5, 100]) if typical.any() else (0, 1)
        margin = 0.2 * (high - low) + 0.05
        axes.set_ylim(low - margin, high + margin)
    for _, line in LINE_MARKERS:
        axes.axvline(line, color="0.8", lw=0.6, ls="--", zorder=0)
    if label_lines:
        _label_lines(axes)
    return flux


def _label_lines(axes: Axes, one_plus_z: float = 1) -> None:
    top = axes.secondary_xaxis("top")
    low, high = axes.get_xlim()
    labels: dict[float, str] = {}
    for name, rest in LINE_MARKERS:
        wave = one_plus_z * rest
        if low < wave < high and all(abs(wave - other) > (high - low) / 100 for other in labels):
            labels[wave] = name
    top.set_ticks(list(labels), list(labels.values()), size="x-small", rotation=90)

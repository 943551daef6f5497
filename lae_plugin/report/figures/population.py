"""The figures of the detections as a population. Each function draws on a figure and returns its caption."""

# ruff: noqa: RUF001

import numpy as np
from astropy.table import Table
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from lae_plugin.common.plotting import AGN_COLOR, ERROR_COLOR, LAE_COLOR
from lae_plugin.constants import LYA, PAPER_DELTACHI2, PAPER_O2C
from lae_plugin.detect.prior import Z_TOLERANCE, get_prior_range
from lae_plugin.detect.verdicts import Flag
from lae_plugin.pipeline.selection import read_oii_snr
from lae_plugin.report.inputs import ReportInputs
from lae_plugin.science.catalog.build import REDROCK_LINES, compute_photometry
from lae_plugin.sidecar import Sidecar
from redrock_hooks.errors import InputError
from redrock_hooks.io.redrock import read_redrock
from redrock_hooks.io.targetids import match_targetids

Z_LABEL = "$z_\\mathrm{Ly\\alpha}$"
OII_EDGES = np.linspace(-1, 4, 61), np.linspace(-2, 2.5, 55)  # log10 of DELTACHI2, and of [O II] S/N
R_Z_EDGES = np.linspace(-1, 2, 31)
G_R_LIMITS = 1.5, 4  # of the axis's upper end: above z = 3.5 galaxies drop out of g
COLOR_ERRORS = "G_R_ERR", "R_Z_ERR"
# The main survey's ELG cuts (desitarget.cuts.isELG_colors) as corners in (r - z, g - r), down to the plot's edge.
ELG_OUTLINES = {
    "LOP": ([0.15, 0.15, 1.2 / 1.7, 2.3 / 1.2], [-1, 0.175, 0.6 / 1.7 + 0.1, -1]),
    "VLO": ([1.2 / 1.7, 1.5 / 1.7, 2.6 / 1.2], [0.6 / 1.7 + 0.1, 0.75 / 1.7 + 0.1, -1]),
}
GRAYS = LinearSegmentedColormap.from_list("grays", ["0.9", "0.45"])  # light, so that the points remain visible
MAX_POINTS = 2000  # more are shown as a density
MISIDENTIFIED_LINES = {"Lya": "Lyα", "Halpha": "Hα"} | {
    name: name for name in ("C IV", "C III]", "Mg II", "[O II]", "[O III]")
}


def draw_oii_deltachi2(figure: Figure, inputs: ReportInputs) -> str:
    rows, warning = inputs.read_all_files(_read_oii_rows)
    positive = (rows[:, :2] > 0).all(axis=1) & np.isfinite(rows).all(axis=1)
    points, is_lae, is_agn = np.log10(rows[positive, :2]), rows[positive, 2] > 0, rows[positive, 3] > 0
    if not positive.any():
        raise InputError("no target has a positive [O II] S/N")
    points = points.clip([edges[0] for edges in OII_EDGES], [edges[-1] for edges in OII_EDGES])
    (top, corner), (axes, side) = figure.subplots(
        2, 2, sharex="col", sharey="row", width_ratios=[5, 1], height_ratios=[1, 4]
    )
    density = axes.hist2d(points[:, 0], points[:, 1], OII_EDGES, cmin=1, cmap=GRAYS, norm="log")[3]
    ticks = LogLocator(subs=(1, 2, 5))
    figure.colorbar(
        density, ax=[axes, side], label="spectra in a cell", pad=0.01, format="%g", ticks=ticks
    ).minorticks_off()
    groups = ("all targets", slice(None), "black"), ("LAEs", is_lae, LAE_COLOR), ("AGN", is_agn, AGN_COLOR)
    for label, members, color in groups:
        x, y = points[members].T
        top.stairs(*np.histogram(x, OII_EDGES[0]), color=color, label=label if color == "black" else None)
        side.stairs(*np.histogram(y, OII_EDGES[1]), color=color, orientation="horizontal")
        if color != "black":
            _draw_points(axes, x, y, color, label)
    cut = np.array([np.log10(PAPER_DELTACHI2), OII_EDGES[0][-1]])
    axes.axvline(cut[0], color="black", ls="--", lw=1, label=f"Δχ² = {PAPER_DELTACHI2:g}")
    axes.plot(cut, PAPER_O2C - 0.2 * cut, color="black", ls=":", lw=1.5, label=f"o2c = {PAPER_O2C}")
    axes.set(xlabel="log$_{10}$ of Redrock's Δχ²", ylabel="log$_{10}$ [O II] S/N")
    top.set(yscale="log", ylabel="spectra")
    side.set(xscale="log", xlabel="spectra")
    corner.axis("off")
    _add_legend(figure)
    return (
        "Redrock's own fits. --select paper skips the targets to the right of the dashed line and above the dotted "
        "one. Values beyond the axes lie on their edges. Detections omitted for lack of a positive [O II] S/N: "
        f"{rows[~positive, 2:].sum():,.0f}.{warning}"
    )


def draw_redrock_redshifts(figure: Figure, inputs: ReportInputs) -> str:
    laes = inputs.catalog[inputs.get_lae_rows(include_kept=True)]
    laes = laes[np.isfinite(laes["RR_Z"])]
    if not len(laes):
        raise InputError("no LAE's coadd had a redrock file")
    axes, names = figure.subplots(), {}
    for members, color, status in (~laes["RR_KEPT"], LAE_COLOR, "replaced"), (laes["RR_KEPT"], ERROR_COLOR, "kept"):
        _draw_points(axes, laes["Z_LYA"][members], laes["RR_Z"][members], color, f"Redrock's fit {status}")
    z_lya = _get_redshift_edges(laes)[[0, -1]]
    for line, label in MISIDENTIFIED_LINES.items():
        z = (1 + z_lya) * LYA / np.mean(REDROCK_LINES[line]) - 1
        axes.plot(z_lya, z, color="0.6", ls="--", lw=0.8, zorder=0)
        if z[-1] > 0:
            names[f"{label}  {np.mean(laes['RR_LINE'] == line):.0%}"] = z[-1]
    axes.set(xlim=z_lya, ylim=(-0.1, None), xlabel=Z_LABEL, ylabel="$z_\\mathrm{Redrock}$")
    axes.secondary_yaxis("right").set_ticks(list(names.values()), list(names), size="small")
    _add_legend(figure)
    return (
        f"On a dashed line, Redrock identified Lyα as the line at the right, which gives the fraction of LAEs "
        f"(N = {len(laes):,}). In {np.mean(laes['RR_LINE'] == ''):.0%} its fit has no line there at all."
    )


def draw_colors(figure: Figure, inputs: ReportInputs) -> str:
    rows, warning = inputs.read_all_files(_read_color_rows)
    rows = rows[np.isfinite(rows).all(axis=1)]
    is_lae = rows[:, 2] > 0
    if not is_lae.any():
        raise InputError("no LAE has positive FLUX_G, FLUX_R and FLUX_Z in its fibermap")
    bins = R_Z_EDGES, np.arange(-1, np.clip(np.quantile(rows[is_lae, 1], 0.95), *G_R_LIMITS) + 0.05, 0.1)
    points = rows[:, :2].clip([edges[0] for edges in bins], [edges[-1] for edges in bins])
    laes, searched = (np.histogram2d(part[:, 0], part[:, 1], bins)[0].T for part in (points[is_lae], points))
    lae_rows = inputs.catalog[inputs.get_lae_rows(include_kept=True)]
    errors = np.ma.median(np.ma.masked_invalid([lae_rows[name] for name in COLOR_ERRORS]), axis=1)
    images = {"LAEs": np.ma.masked_equal(laes, 0), "fraction of LAEs": laes / np.ma.masked_equal(searched, 0)}
    for axes, (label, image) in zip(figure.subplots(1, 2, sharey=True), images.items(), strict=True):
        mesh = axes.pcolormesh(*bins, image, vmin=0, cmap="viridis")
        figure.colorbar(mesh, label=label, pad=0.02, ticks=MaxNLocator(integer=label == "LAEs"))
        for (name, (r_z, g_r)), style in zip(ELG_OUTLINES.items(), ("--", ":"), strict=True):
            axes.plot(r_z, g_r, style, color=AGN_COLOR, scalex=False, scaley=False, label=f"ELG_{name} selection")
        axes.errorbar(
            -0.7, bins[1][-1] - 0.35, *errors.filled(np.nan), color="black", lw=1, capsize=2, label="LAEs' median error"
        )
        axes.set(xlabel="r − z", ylabel="g − r", xlim=(-1, 2.25), ylim=bins[1][[0, -1]])
        axes.label_outer()
    _add_legend(figure)
    return (
        f"Spectra of LAEs that have colors (N = {is_lae.sum():,}), and their fraction of all that were searched "
        f"(N = {len(rows):,}), corrected for Galactic dust. Colors beyond the axes lie on their edges. The outlines "
        f"are the main survey's.{warning}"
    )


def draw_luminosities(figure: Figure, inputs: ReportInputs) -> str:
    laes = inputs.catalog[inputs.get_lae_rows()]
    top, axes = figure.subplots(2, sharex=True, height_ratios=[1, 2])
    edges, z_lya, (low, high) = _get_redshift_edges(laes), np.asarray(laes["Z_LYA"]), get_prior_range(laes.as_array())
    is_outside = (laes["PRIOR_FUNCTION"] != "") & ((z_lya < low - Z_TOLERANCE) | (z_lya > high + Z_TOLERANCE))
    top.stairs(*np.histogram(z_lya, edges), fill=True, color=LAE_COLOR)
    top.stairs(*np.histogram(z_lya[is_outside], edges), fill=True, color=ERROR_COLOR)
    top.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    top.set_ylabel("LAEs")
    axes.set(xlabel=Z_LABEL, ylabel="log$_{10}$ $L_\\mathrm{Ly\\alpha}$ [erg/s]")
    measured = laes["LUMINOSITY"] > 0
    if not measured.any():
        return "No LAE has a positive flux, so none has a luminosity."
    z, log_l, is_outside = z_lya[measured], np.log10(np.asarray(laes["LUMINOSITY"])[measured]), is_outside[measured]
    error = np.median(np.asarray(laes["LUMINOSITY_ERR"])[measured] / 10**log_l) / np.log(10)
    if z.size < MAX_POINTS:
        _draw_points(axes, z[~is_outside], log_l[~is_outside], LAE_COLOR, "LAEs")
    else:
        bins = [edges, np.arange(log_l.min() - 0.3, log_l.max() + 0.3, 0.1)]
        figure.colorbar(axes.hist2d(z, log_l, bins, cmin=1, vmin=0)[3], label="LAEs", pad=0.01)
    _draw_points(axes, z[is_outside], log_l[is_outside], ERROR_COLOR, "LAEs outside their prior")
    axes.errorbar(edges[-2], log_l.min() - 0.1, error, fmt="none", color="black", capsize=3, label="median error")
    _add_legend(figure)
    return (
        f"One spectrum of each LAE (N = {len(laes):,}). Luminosities are corrected for Galactic dust, in the Planck18 "
        f"cosmology. Their median error is {error:.2f} dex."
    )


def _draw_points(axes: Axes, x: np.ndarray, y: np.ndarray, color: str, label: str) -> None:
    """Draw markers whose size decreases with their number, if there are any."""
    if len(x):
        size = np.clip(200 / np.sqrt(len(x)), 1.5, 9)
        axes.plot(x, y, ".", color=color, ms=size, mew=0, alpha=0.7, label=f"{label} ({len(x):,})")


def _add_legend(figure: Figure) -> None:
    """List each label of the figure's panels once, below them."""
    handles = {
        label: item for axes in figure.axes for item, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    legend = figure.legend(handles.values(), handles, loc="outside lower center", ncols=len(handles), frameon=False)
    for line in legend.get_lines():
        line.set_markersize(9)


def _get_redshift_edges(laes: Table) -> np.ndarray:
    """Return bins of 0.04 that cover the LAEs and the redshifts at which they were expected."""
    z = np.concatenate([laes["Z_LYA"], *get_prior_range(laes.as_array())])
    return np.arange(z.min() - 0.04, z.max() + 0.08, 0.04)


def _read_oii_rows(sidecar: Sidecar) -> np.ndarray:
    """Read DELTACHI2, [O II] S/N, and whether it is an LAE or an AGN, for each target."""
    if sidecar.redrock is None:
        raise InputError(f"{sidecar.path}: has no redrock file beside it")
    table = sidecar.table[sidecar.table["FLAGS"] & Flag.NOT_TARGET == 0]
    snr, fits = read_oii_snr(sidecar.coadds[0], table["TARGETID"]), read_redrock(sidecar.redrock).original
    rows = match_targetids(table["TARGETID"], fits["TARGETID"])
    deltachi2 = np.where(rows >= 0, fits["DELTACHI2"][rows], np.nan)
    return np.column_stack([deltachi2, snr, table["CLASS"] == "LAE", table["CLASS"] == "AGN"])


def _read_color_rows(sidecar: Sidecar) -> np.ndarray:
    """Read r - z, g - r and whether it is an LAE, for each spectrum that was searched."""
    classes = sidecar.table["CLASS"]
    with sidecar.open_spectra() as spectra:
        columns = compute_photometry(spectra.fibermap)
    return np.column_stack([columns["R_Z"], columns["G_R"], classes == "LAE"]).astype("f4")[classes != "SKIPPED"]

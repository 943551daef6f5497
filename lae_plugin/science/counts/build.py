"""The table of true numbers, from a run's sidecars and an audit."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from astropy import units
from astropy.cosmology import Planck18
from astropy.table import Column, Table
from threadpoolctl import threadpool_limits

from lae_plugin.common.plotting import save_figure
from lae_plugin.common.tables import get_output_format, write_table
from lae_plugin.constants import LYA
from lae_plugin.detect.prior import get_prior_range
from lae_plugin.run_outputs import find_run_outputs
from lae_plugin.science.binning import DEFAULT_BIN_COUNT, Bins, check_bins
from lae_plugin.science.catalog.columns import FLUX_UNIT
from lae_plugin.science.catalog.photometry import compute_luminosity, get_reddening
from lae_plugin.science.counts.model import (
    RATIO_CELLS,
    SAMPLE_SCALE,
    STEP,
    CountModel,
    ResponseBinner,
    get_cell,
    get_limit_cell,
    get_ratio_index,
)
from lae_plugin.science.counts.plots import plot_counts
from lae_plugin.science.detections import check_run_output, map_or_raise
from lae_plugin.science.extinction import compute_transmission
from lae_plugin.science.line_shapes import SHAPE_COLUMNS, ShapeFit
from lae_plugin.science.selection_function import (
    INJECTIONS_FILE,
    check_audit_settings,
    get_setting_cards,
    read_injections,
)
from lae_plugin.sidecar import overrides_redrock, read_sidecar
from redrock_hooks.errors import InputError, UsageError

FORMAT_VERSION = 1
MAX_Z_BINS = 12
SAMPLE_COUNT = 16  # random draws of the responses' errors
FLUX_BIN_CELLS = 2  # the default width of a flux bin, in cells of the model's grid
MAX_LIMIT_SPREAD = 15  # cells from the median FLUX_LIMIT
MIN_COMPLETENESS = 0.1  # below it a bin's number is an extrapolation
FULL_SKY_DEG2 = (4 * np.pi * units.sr).to_value("deg2")

# A classified spectrum. Z_LOW and Z_HIGH bound its prior; P_LAE is 0 unless it is counted as an LAE.
SIDECAR_COLUMNS = "FLUX_LIMIT", "RATE", "Z_LYA", "FLUX", *SHAPE_COLUMNS
TARGET = np.dtype([("TARGETID", "i8"), *((name, "f4") for name in (*SIDECAR_COLUMNS, "EBV", "Z_LOW", "Z_HIGH"))])
# Name: (unit, description).
COLUMNS = {
    "Z_LYA_MIN": ("", "Lower edge of the redshift bin"),
    "Z_LYA_MAX": ("", "Upper edge of the redshift bin"),
    "FLUX_MIN": (FLUX_UNIT, "Lower edge of the flux bin, corrected for dust"),
    "FLUX_MAX": (FLUX_UNIT, "Upper edge of the flux bin, corrected for dust"),
    "N_DETECTED": ("", "Detections whose measured flux is in the bin"),
    "COMPLETENESS": ("", "Detected fraction of the bin's true LAEs"),
    "N_TRUE": ("", "LAEs whose true flux is in the bin"),
    "N_TRUE_ERR": ("", "1-sigma error of N_TRUE"),
    "LUMINOSITY_MIN": ("erg/s", "FLUX_MIN at the bin's mean redshift"),
    "LUMINOSITY_MAX": ("erg/s", "FLUX_MAX at the bin's mean redshift"),
    "VOLUME": ("Mpc3", "Comoving volume that the priors cover"),
    "PHI": ("Mpc-3", "LAEs per volume and per dex of luminosity"),
    "PHI_ERR": ("Mpc-3", "1-sigma error of PHI"),
}


def compute_counts(
    outdir: str | Path,
    audit_directory: str | Path,
    output: str | Path | None = None,
    *,
    area: float | None = None,
    z_bins: Bins | None = None,
    flux_bins: Sequence[float] | None = None,
    allow_partial: bool = False,
    overwrite: bool = False,
) -> Table:
    """Estimate the true numbers of LAEs among a run's targets, by flux and redshift.

    The numbers are corrected for incompleteness, for the scatter of measured fluxes and for false detections.

    Parameters
    ----------
    outdir : str or Path
        The output directory of ``rrlae run``, or one sidecar.
    audit_directory : str or Path
        The output directory of ``rrlae audit`` with the run's settings.
    output : str or Path, optional
        A table to write, in the format of its suffix. The figure is written beside it, with the suffix ``.png``.
    area : float, optional
        The effective area in square degrees. If given, the luminosity function is added.
    z_bins : int or sequence of float, optional
        The number of equal bins over the range of the priors (default 4), or the edges in Z_LYA.
    flux_bins : sequence of float, optional
        The edges in 1e-17 erg/s/cm2. By default the bins are 0.2 dex wide.
    allow_partial : bool
        Accept an incomplete or mixed run, and set PARTIAL in the metadata.
    overwrite : bool
        Replace `output` and its figure if they exist.

    Returns
    -------
    Table
        One row for each redshift bin and flux bin.

    Raises
    ------
    InputError
        The run or the audit cannot be read, their settings differ, or the run has no LAE.
    """
    _check_options(area, z_bins, flux_bins)
    audit_directory, run = Path(audit_directory), find_run_outputs(outdir, allow_partial)
    if output is not None:
        get_output_format(output)
        for path in output, get_figure_path(output):
            check_run_output(path, run.sidecar_paths, audit_directory / INJECTIONS_FILE, overwrite=overwrite)
    injections, audit_settings = read_injections(audit_directory)
    parts = map_or_raise(run.sidecar_paths, read_targets, "Reading")
    check_audit_settings(audit_directory, audit_settings, (cards for _, cards in parts))
    targets = np.concatenate([rows for rows, _ in parts])
    # A target's deepest spectrum, whether or not it is a detection: to prefer a detection would bias the counts.
    targets = targets[np.argsort(targets["FLUX_LIMIT"], kind="stable")]
    targets = targets[np.unique(targets["TARGETID"], return_index=True)[1]]
    if not targets["P_LAE"].any():
        raise InputError(f"{outdir}: no LAE to count")

    table = count_targets(targets, injections, area, z_bins, flux_bins)
    table.meta = {"EXTNAME": "COUNTS", "COUNTVER": FORMAT_VERSION, "NTARGETS": len(targets)}
    table.meta |= ({"AREA": area} if area else {}) | ({"PARTIAL": True} if run.problems else {})
    if output is not None:
        write_table(table, output)
        save_figure(plot_counts(table), get_figure_path(output))
    return table


def get_figure_path(output: str | Path) -> Path:
    """Return the path of the figure that belongs to the table `output`."""
    return Path(str(output).removesuffix(".gz")).with_suffix(".png")


@threadpool_limits.wrap(limits=1)  # the matrices are small: threads only wait for each other, most on a busy machine
def count_targets(
    targets: np.ndarray,
    injections: np.ndarray,
    area: float | None = None,
    z_bins: Bins | None = None,
    flux_bins: Sequence[float] | None = None,
) -> Table:
    """Fit rows of `TARGET`, one for each target, and return the table of `compute_counts` without its metadata."""
    if z_bins is None or isinstance(z_bins, int):
        span = float(targets["Z_LOW"].min()), float(targets["Z_HIGH"].max())
        z_bins = np.linspace(*span, (z_bins or DEFAULT_BIN_COUNT) + 1).round(4).tolist()
    z_edges = np.array(z_bins, float)
    laes, odds_factor = targets[targets["P_LAE"] > 0], _compute_odds_factor(targets)
    shape_fit = ShapeFit.match_detections(injections, injections["IS_FOUND"], laes)
    binner, weights = ResponseBinner(injections, z_edges), shape_fit.compute_weights()
    contributions, pure_contributions = _compute_contributions(injections, odds_factor)
    responses = binner.compute_responses(weights, contributions)
    found_fractions = binner.compute_responses(weights, injections["IS_FOUND"]).sum(2)
    model = CountModel(*_bin_targets(targets, z_edges, odds_factor), responses, found_fractions)

    flux = _deredden_flux(laes)
    if flux_bins is None:
        first, last = get_cell(np.array([np.percentile(targets["FLUX_LIMIT"], 1) / 2, flux.max()])) // FLUX_BIN_CELLS
        flux_bins = (10 ** (STEP * FLUX_BIN_CELLS * np.arange(first, max(first, last) + 2))).tolist()
    flux_edges = np.array(flux_bins, float)
    rng = np.random.default_rng(0)
    errors = (shape_fit.draw_log_weight_errors(rng) for _ in range(SAMPLE_COUNT))
    samples = (binner.compute_responses(weights * np.exp(SAMPLE_SCALE * error), contributions) for error in errors)
    # That no detection is false is taken to be 2 sigma from the calibration of P_LAE.
    shifted_responses = binner.compute_responses(weights, (contributions + pure_contributions) / 2)
    estimate = model.estimate(flux_edges, samples, shifted_responses)
    is_measured = estimate.completeness >= MIN_COMPLETENESS
    columns = {
        "Z_LYA_MIN": z_edges[:-1, None],
        "Z_LYA_MAX": z_edges[1:, None],
        "FLUX_MIN": flux_edges[:-1],
        "FLUX_MAX": flux_edges[1:],
        "N_DETECTED": np.histogram2d(laes["Z_LYA"], flux, [z_edges, flux_edges])[0].astype(int),
        "COMPLETENESS": estimate.completeness,
        "N_TRUE": np.where(is_measured, estimate.true_count, np.nan),
        "N_TRUE_ERR": np.where(is_measured, estimate.error, np.nan),
    }
    if area is not None:
        volume, mean_z = (values[:, None] for values in _compute_volumes(targets, z_edges))
        volume = volume * area / FULL_SKY_DEG2
        columns |= {f"LUMINOSITY_{end}": compute_luminosity(columns[f"FLUX_{end}"], mean_z) for end in ("MIN", "MAX")}
        scale = np.where(volume > 0, volume, np.nan) * np.diff(np.log10(flux_edges))
        columns |= {"VOLUME": volume, "PHI": columns["N_TRUE"] / scale, "PHI_ERR": columns["N_TRUE_ERR"] / scale}
    return Table(
        [
            Column(values.flatten(), name, unit=COLUMNS[name][0] or None, description=COLUMNS[name][1])
            for name, values in zip(columns, np.broadcast_arrays(*columns.values()), strict=True)
        ]
    )


def _check_options(area: float | None, z_bins: Bins | None, flux_bins: Sequence[float] | None) -> None:
    if area is not None and not 0 < area <= FULL_SKY_DEG2 + 1:
        raise UsageError(f"area must be in square degrees, above 0 and at most {FULL_SKY_DEG2:.0f}, got {area}")
    check_bins("z_bins", z_bins, MAX_Z_BINS)
    if isinstance(flux_bins, int):
        raise UsageError(f"flux_bins must be the edges of the bins, got {flux_bins}")
    check_bins("flux_bins", flux_bins)
    for name, edges, high in ("z_bins", z_bins, 10), ("flux_bins", flux_bins, 1e6):
        if not (edges is None or isinstance(edges, int) or 1e-3 < edges[0] < edges[-1] < high):
            raise UsageError(f"the edges in {name} must lie between 0.001 and {high:g}, got {edges}")


def read_targets(path: Path) -> tuple[np.ndarray, dict[str, Any]]:
    """Return a sidecar's classified rows as `TARGET`, and the header cards of its settings."""
    sidecar = read_sidecar(path)
    table, cards = sidecar.table, get_setting_cards(sidecar)
    targets = np.empty(len(table), TARGET)
    for name in "TARGETID", *SIDECAR_COLUMNS:
        targets[name] = table[name]
    targets["Z_LOW"], targets["Z_HIGH"] = get_prior_range(table)
    # Where Redrock's fit was kept, the line is a quasar's, an artifact, or a second object behind the target.
    targets["P_LAE"] = np.where(overrides_redrock(table) & (table["FLUX"] > 0), table["P_LAE"], 0)
    with sidecar.open_spectra() as spectra:
        targets["EBV"] = get_reddening(spectra.fibermap)
    is_classified = (table["CLASS"] != "SKIPPED") & (table["FLUX_LIMIT"] > 0) & np.isfinite(table["FLUX_LIMIT"])
    return targets[is_classified], cards


def _deredden_flux(laes: np.ndarray) -> np.ndarray:
    return laes["FLUX"] / compute_transmission(laes["EBV"], LYA * (1 + laes["Z_LYA"]))


def _compute_odds_factor(targets: np.ndarray) -> float:
    """Return the factor by which the detections alone exceed the prior odds of an LAE, or 1 if they do not."""
    detected, assumed = (targets[name].mean(dtype=float).clip(1e-9, 1 - 1e-3) for name in ("P_LAE", "RATE"))
    return max(1, detected / (1 - detected) * (1 - assumed) / assumed)


def _scale_odds(p_lae: np.ndarray, odds_factor: float) -> np.ndarray:
    return odds_factor * p_lae / (1 + (odds_factor - 1) * p_lae)


def _compute_contributions(injections: np.ndarray, odds_factor: float) -> tuple[np.ndarray, np.ndarray]:
    """Return what each injected LAE adds to the detections' sum of P_LAE: as expected, and if no detection is false.

    A true LAE adds its own P_LAE and that of the false detections which resemble it: in all, P_LAE over the true
    probability. That is 1 where P_LAE is calibrated, and less where the prior of faint tracks is set too high.
    """
    p_lae, is_found = injections["P_LAE"], injections["IS_FOUND"]
    expected = 1 - injections["P_TRACK_EXCESS"] / (1 + (odds_factor - 1) * p_lae)
    return is_found * expected, is_found * _scale_odds(p_lae, odds_factor)


def _bin_targets(
    targets: np.ndarray, z_edges: np.ndarray, odds_factor: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return `limit_cells`, `flux_cells`, `weights` and `observed` of a `CountModel`."""
    center = get_cell(np.median(targets["FLUX_LIMIT"], keepdims=True))[0]
    limit_cells = center + np.arange(-MAX_LIMIT_SPREAD, MAX_LIMIT_SPREAD + 1)
    weights = np.zeros((z_edges.size - 1, limit_cells.size))
    observed = np.zeros((*weights.shape, RATIO_CELLS.size))
    for index, (low, high) in enumerate(pairwise(z_edges)):
        overlap = (targets["Z_HIGH"].clip(low, high) - targets["Z_LOW"].clip(low, high)).clip(min=0)
        weight = targets["RATE"] * overlap / (targets["Z_HIGH"] - targets["Z_LOW"]).clip(min=1e-6)
        is_lae = (targets["P_LAE"] > 0) & (targets["Z_LYA"] >= low) & (targets["Z_LYA"] < high)
        limit = targets["FLUX_LIMIT"] / compute_transmission(targets["EBV"], LYA * (1 + (low + high) / 2))
        stratum = (get_limit_cell(limit) - limit_cells[0]).clip(0, limit_cells.size - 1)
        if weight.any():
            weights[index] = np.bincount(stratum, weight, limit_cells.size) / weight.sum()
            laes = targets[is_lae]
            cells = stratum[is_lae], get_ratio_index(_deredden_flux(laes), limit_cells[stratum[is_lae]])
            np.add.at(observed[index], cells, _scale_odds(laes["P_LAE"], odds_factor))
            weights[index] = np.maximum(weights[index], observed[index].sum(1) / max(observed[index].sum(), 1) / 100)
    used = np.flatnonzero(weights.any(0))
    if not used.size:
        raise UsageError(f"z_bins must overlap the range of the targets' priors, got {z_edges.tolist()}")
    flux_cells = np.arange(limit_cells[used[0]] + RATIO_CELLS[0], limit_cells[used[-1]] + RATIO_CELLS[-1] + 1)
    return limit_cells[used], flux_cells, weights[:, used], observed[:, used]


def _compute_volumes(targets: np.ndarray, z_edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each redshift bin's full-sky comoving volume in Mpc^3 that some prior covers, and its mean redshift."""
    edges = np.linspace(z_edges[:-1], z_edges[1:], 501, axis=1)
    centers = (edges[:, 1:] + edges[:, :-1]) / 2
    started, ended = (np.searchsorted(np.sort(targets[name]), centers) for name in ("Z_LOW", "Z_HIGH"))
    shells = np.diff(Planck18.comoving_volume(edges).to_value("Mpc3")) * (started > ended)
    return shells.sum(1), np.average(centers, 1, shells + 1e-9)

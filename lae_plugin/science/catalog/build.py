"""`rrlae catalog`: a run's LAEs and AGN, with their measurements."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from astropy.table import Column, Table

from lae_plugin import constants as rest
from lae_plugin import sidecar
from lae_plugin.common.tables import get_output_format, write_table
from lae_plugin.detect.prior import Z_TOLERANCE, get_prior_range
from lae_plugin.detect.verdicts import Flag
from lae_plugin.run_outputs import SETTING_KEYWORDS, find_run_outputs
from lae_plugin.science import extinction
from lae_plugin.science.catalog import line_profile
from lae_plugin.science.catalog.columns import COLUMNS, FORMAT_VERSION, PROFILE_COLUMNS, TARGET_BIT_COLUMNS
from lae_plugin.science.catalog.line_profile import Measurement
from lae_plugin.science.catalog.photometry import (
    compute_luminosity,
    compute_magnitude,
    get_fibermap_floats,
    get_reddening,
)
from lae_plugin.science.catalog.systemic import compute_profile_redshifts, read_binned_offsets
from lae_plugin.science.detections import DetectionChunk, check_run_output, map_detections, map_or_raise
from lae_plugin.science.exposures import read_effective_times, read_fibers
from lae_plugin.science.selection_function import (
    INJECTIONS_FILE,
    check_audit_settings,
    compute_completeness,
    compute_default_completeness,
    get_setting_cards,
    read_injections,
)

log = logging.getLogger(__name__)

Columns = dict[str, np.ndarray]
GROUP_KEYWORDS = {"SURVEY": "", "PROGRAM": "", "SPGRP": "", "SPGRPVAL": -1, "TILEID": -1}
RUN_KEYWORDS = "MODEL", *SETTING_KEYWORDS
REDROCK_COLUMNS = {"Z": np.nan, "SPECTYPE": "", "ZWARN": -1, "DELTACHI2": np.nan}

# The lines as which Redrock may fit Lya, and the tolerance in km/s, which is wider for a quasar's broad lines.
REDROCK_LINES: dict[str, float | tuple[float, float]] = {
    "Lya": rest.LYA, "N V": rest.NV, "Si IV": rest.SIIV, "C IV": rest.CIV, "He II": rest.HEII, "C III]": rest.CIII,
    "Mg II": rest.MGII, "[O II]": rest.OII, "[Ne III]": rest.NEIII, "Hdelta": rest.HDELTA, "Hgamma": rest.HGAMMA,
    "Hbeta": rest.HBETA, "[O III] 4960": rest.OIII[0], "[O III]": rest.OIII[1], "Halpha": rest.HALPHA,
}  # fmt: skip
REDROCK_WAVES = np.array([np.mean(waves) for waves in REDROCK_LINES.values()])
MATCH_KMS = {"GALAXY": 600.0, "QSO": 2000.0}


def build_catalog(
    outdir: str | Path,
    output: str | Path | None = None,
    *,
    audit_directory: str | Path | None = None,
    offsets: str | Path | None = None,
    allow_partial: bool = False,
    overwrite: bool = False,
) -> Table:
    """Measure each spectrum of a run that is an LAE or an AGN.

    Parameters
    ----------
    outdir : str or Path
        The output directory of ``rrlae run``, or one sidecar.
    output : str or Path, optional
        A FITS or ECSV file to write.
    audit_directory : str or Path, optional
        The output of ``rrlae audit``, whose selection function then gives COMPLETENESS in place of the default one.
    offsets : str or Path, optional
        The output of ``rrlae stack --by FWHM``. If given, Z_SYS_PROFILE and its error are added.
    allow_partial : bool
        Accept an incomplete or mixed run, and set PARTIAL in the metadata.
    overwrite : bool
        Replace `output` if it exists.

    Returns
    -------
    Table
        One row for each detection, with units and descriptions.

    Raises
    ------
    InputError
        The run is incomplete or mixed, or a file cannot be read.
    """
    run = find_run_outputs(outdir, allow_partial)
    audit_path, stack_path = (None if path is None else Path(path) for path in (audit_directory, offsets))
    if output is not None:
        get_output_format(output)
        injections_path = audit_path and audit_path / INJECTIONS_FILE
        check_run_output(output, run.sidecar_paths, injections_path, stack_path, overwrite=overwrite)
    injections, audit_settings = read_injections(audit_path) if audit_path else (None, {})
    binned_offsets = read_binned_offsets(stack_path) if stack_path else None

    if audit_path:
        headers = map_or_raise(
            run.sidecar_paths, lambda path: get_setting_cards(sidecar.read_sidecar(path)), "Checking"
        )
        check_audit_settings(audit_path, audit_settings, headers)

    parts = map_detections(outdir, measure_detections, sidecar_paths=run.sidecar_paths)
    catalog = assemble_catalog(parts, injections, is_partial=bool(run.problems))
    if binned_offsets:
        redshifts, (slope, intercept) = compute_profile_redshifts(catalog, binned_offsets)
        catalog.add_columns(_describe_columns(_make_error_columns(Z_SYS_PROFILE=redshifts), PROFILE_COLUMNS))
        catalog.meta |= {"DV_SLOPE": float(slope), "DV_ZERO": float(intercept)}
    if output is not None:
        write_table(catalog, output)
    return catalog


def measure_detections(detections: DetectionChunk) -> Columns:
    """Compute the columns that depend on one file only, for `assemble_catalog`."""
    table, header, row_count = detections.table, detections.sidecar.header, len(detections.rows)
    cards = {key: header.get(key, default) for key, default in GROUP_KEYWORDS.items()}
    cards |= {f"HEADER_{key}": header.get(key, "") for key in RUN_KEYWORDS}  # RATE is a column as well
    return {
        **{name: table[name] for name in sidecar.COLUMNS},
        **{key: np.full(row_count, value) for key, value in (cards | {"SIDECAR": detections.name}).items()},
        **{name: get_fibermap_floats(detections.fibermap, name) for name in ("TARGET_RA", "TARGET_DEC")},
        "ROW": detections.rows,
        **_measure_line(detections),
        **compute_photometry(detections.fibermap),
        **get_redrock_columns(detections),
        **_get_observation_columns(detections),
    }


def assemble_catalog(parts: Sequence[Columns], injections: np.ndarray | None = None, is_partial: bool = False) -> Table:
    """Concatenate the results of `measure_detections`, in order, and add the columns that depend on all files.

    COMPLETENESS is measured from an audit's `injections`, or else follows the default curve.
    """
    meta = {"EXTNAME": "CATALOG", "CATVER": FORMAT_VERSION} | ({"PARTIAL": True} if is_partial else {})
    columns: Columns = {name: np.empty(0, dtype) for name, (dtype, _, _) in COLUMNS.items()}
    if parts:
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        columns |= _mark_primary_rows(columns)
        for suffix in "", "_ERR":
            columns[f"LUMINOSITY{suffix}"] = compute_luminosity(columns[f"FLUX{suffix}"], columns["Z_SYS"])
        if injections is not None:
            columns["COMPLETENESS"] = compute_completeness(columns["FLUX_RATIO"], injections)
        meta |= {key: _get_common_value(columns[f"HEADER_{key}"]) for key in RUN_KEYWORDS}
        if missing_count := np.isnan(columns["EBV"]).sum():
            log.warning("%d detections have no EBV in their fibermap, and are not corrected for dust", missing_count)
    return Table(_describe_columns(columns, COLUMNS), meta=meta)


def compute_photometry(fibermap: np.ndarray) -> Columns:
    """Compute MAG_G, G_R and R_Z, with their errors, for any fibermap."""
    g, r, z = (compute_magnitude(fibermap, band) for band in "GRZ")
    g_r, r_z = (Measurement(a.value - b.value, np.hypot(a.error, b.error)) for a, b in ((g, r), (r, z)))
    return _make_error_columns(MAG_G=g, G_R=g_r, R_Z=r_z)


def identify_redrock_line(z_lya: np.ndarray, z: np.ndarray, spectype: np.ndarray) -> np.ndarray:
    """Name the line that a fit of `spectype` at `z` has where Lya is, or an empty string."""
    distance = rest.C_KMS * abs(np.outer(1 + z, REDROCK_WAVES) / (rest.LYA * (1 + z_lya[:, None])) - 1)
    near = distance.min(axis=1) < [MATCH_KMS.get(name, 0) for name in spectype]
    return np.where(near, np.array(list(REDROCK_LINES))[distance.argmin(axis=1)], "")


def _describe_columns(columns: Columns, definitions: Mapping[str, tuple[str, str, str]]) -> list[Column]:
    return [
        Column(columns[name].astype(dtype), name, unit=unit or None, description=description)
        for name, (dtype, unit, description) in definitions.items()
    ]


def _make_error_columns(**quantities: Measurement) -> Columns:
    return {name + suffix: pair[i] for name, pair in quantities.items() for i, suffix in enumerate(("", "_ERR"))}


def _measure_line(detections: DetectionChunk) -> Columns:
    table, ebv = detections.table, get_reddening(detections.fibermap)
    z_lya, fwhm = table["Z_LYA"], table["FWHM"]
    flux, ivar = extinction.deredden_spectra(detections.flux, detections.ivar, ebv)
    transmission = extinction.compute_transmission(ebv, rest.LYA * (1 + z_lya))
    line = Measurement(table["FLUX"] / transmission, table["FLUX_ERR"] / transmission)
    continuum = line_profile.fit_continuum(flux, ivar, z_lya)
    width, is_limit = line_profile.compute_equivalent_width(line, continuum, z_lya)
    is_blend = table["FLAGS"] & Flag.KEPT_REDROCK != 0  # the continuum is that of the object that Redrock fitted
    width = Measurement(*np.where(is_blend, np.nan, width))
    # The selection function is that of LAEs within their priors.
    (low, high), tolerance = get_prior_range(table), 2 * Z_TOLERANCE
    has_completeness = (table["CLASS"] == "LAE") & (z_lya > low - tolerance) & (z_lya < high + tolerance)
    flux_ratio = np.where(has_completeness, table["FLUX"] / table["FLUX_LIMIT"], np.nan)
    has_default_curve = detections.sidecar.settings.model != "paper"
    peak = Measurement(z_lya, table["Z_LYA_ERR"])
    asymmetry, blue_ratio = line_profile.measure_line_shape(flux, ivar, peak, fwhm, continuum)
    return {
        **_make_error_columns(FLUX=line, CONTINUUM=continuum, EW=width, ASYMMETRY=asymmetry, BLUE_RATIO=blue_ratio),
        "EW_IS_LIMIT": is_limit & ~is_blend,
        "FLUX_RATIO": flux_ratio,
        "COMPLETENESS": np.where(has_default_curve, compute_default_completeness(flux_ratio, high - low), np.nan),
        "FWHM_ERR": line_profile.compute_fwhm_error(fwhm, table["SIGNIFICANCE"]),
        "EBV": ebv,
        "MW_TRANSMISSION": transmission,
    }


def get_redrock_columns(detections: DetectionChunk) -> Columns:
    fits = detections.redrock
    columns = {
        f"RR_{name}": np.full(len(detections.rows), default) if fits is None else fits[name]
        for name, default in REDROCK_COLUMNS.items()
    }
    columns["RR_LINE"] = identify_redrock_line(detections.table["Z_LYA"], columns["RR_Z"], columns["RR_SPECTYPE"])
    columns["RR_KEPT"] = (detections.table["CLASS"] == "LAE") & ~sidecar.overrides_redrock(detections.table)
    return columns


def _get_observation_columns(detections: DetectionChunk) -> Columns:
    fibermap, coadds = detections.fibermap, detections.sidecar.coadds
    present, zeros = fibermap.dtype.names or (), np.zeros(len(fibermap), "i8")
    return {
        "EFFTIME_SPEC": read_effective_times(coadds, fibermap["TARGETID"]),
        "FIBER": read_fibers(coadds[0], fibermap),
        **{name: fibermap[name].astype("i8") if name in present else zeros for name in TARGET_BIT_COLUMNS},
    }


def _mark_primary_rows(columns: Columns) -> Columns:
    """The primary row is the deepest whose line is unmasked. The strongest line would favor upward noise."""
    order = np.lexsort([columns["CONTINUUM_ERR"], columns["FLAGS"] & Flag.MASKED_LINE])
    _, best, target, counts = np.unique(
        columns["TARGETID"][order], return_index=True, return_inverse=True, return_counts=True
    )
    rank = np.argsort(order)
    return {"PRIMARY": np.isin(rank, best), "N_DETECTIONS": counts[target][rank]}


def _get_common_value(values: np.ndarray) -> object:
    distinct = np.unique(values).tolist()
    return distinct[0] if len(distinct) == 1 else "mixed"

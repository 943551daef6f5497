"""The paper's selection of spectra to inspect and to train on (Sections II.2 and II.3), from FastSpecFit's catalog."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import fitsio
import numpy as np
from astropy.table import Table, vstack

from lae_plugin.common.overwrite import check_output
from lae_plugin.common.redshift import compute_systemic_redshift
from lae_plugin.common.tables import get_output_format, write_table
from lae_plugin.common.validation import check_range, check_seed
from lae_plugin.constants import CANDIDATE_Z_MAX, DELTA_V_KMS, LYA, MAX_Z_RANGE, OII, SUPPLEMENT_SIZE
from lae_plugin.pipeline.selection import TARGET_MASKS, is_targeted_as
from redrock_hooks.errors import InputError
from redrock_hooks.io.fits import open_fits, translate_read_errors

log = logging.getLogger(__name__)

CHUNK_ROWS = 200_000  # DR1's catalog has 18 million
SAMPLES = "METHOD_I", "METHOD_II", "QSO", "ELG"
# Line name: FastSpecFit's names for the members of its multiplet.
LINES = {
    "LYA": ["LYALPHA"],
    "CIV": ["CIV_1549"],
    "CIII": ["CIII_1908"],
    "MGII": ["MGII_2796", "MGII_2803"],
    "OII": ["OII_3726", "OII_3729"],
    "OIII": ["OIII_5007"],
    "HALPHA": ["HALPHA"],
}
FLUX_COLUMNS = [f"{member}_FLUX{suffix}" for line in LINES.values() for member in line for suffix in ("", "_IVAR")]
REQUIRED_COLUMNS = "TARGETID", "Z", "ZWARN", "DELTACHI2", "SPECTYPE", "LYALPHA_NPIX", *FLUX_COLUMNS
LOCATION_COLUMNS = "SURVEY", "PROGRAM", "HEALPIX", "UNIQPIX", "TILEID", "NIGHT", "RA", "DEC"


def find_candidates(
    catalogs: Path | str | Sequence[Path | str],
    output: Path | str | None = None,
    supplement: int = SUPPLEMENT_SIZE,
    seed: int = 0,
    *,
    z_max: float = CANDIDATE_Z_MAX,
    allow_partial: bool = False,
    overwrite: bool = False,
) -> Table:
    """Select LAE candidates, and supplementary non-LAEs, from FastSpecFit catalogs.

    Parameters
    ----------
    catalogs : path or sequence of paths
        ``fastspec-*.fits`` files.
    output : path, optional
        Where to write the table, in the format of its suffix.
    supplement : int
        The number of quasars, and of ELGs, to draw as non-LAEs.
    seed : int
        The random seed of that draw.
    z_max : float
        The highest redshift of Lya, up to 6. The limits of all four samples follow it; the default gives the paper's.
    allow_partial : bool
        Skip unusable catalogs. If any is skipped, the result has PARTIAL in its metadata and as a column.
    overwrite : bool
        Replace `output` if it exists.

    Returns
    -------
    astropy.table.Table
        A label table. GRADE is 0 for the supplementary samples, and masked for the candidates. A candidate's Z is its
        systemic redshift if its line is Lya; Z_CATALOG is FastSpecFit's.

    Raises
    ------
    InputError
        If a catalog is unreadable or lacks a required column.
    """
    paths = [Path(catalogs)] if isinstance(catalogs, Path | str) else list(dict.fromkeys(map(Path, catalogs)))
    check_range("supplement", supplement, 0)
    check_range("z_max", z_max, *MAX_Z_RANGE)
    check_seed(seed)
    if output is not None:
        get_output_format(output)
        check_output(output, *paths, overwrite=overwrite)
    parts = []
    for path in paths:
        try:
            parts.append(vstack([_select_samples(chunk, z_max) for chunk in _read_chunks(path)]))
        except InputError as error:
            if not allow_partial:
                raise
            log.warning("Skipped %s", error)
    if not parts:
        raise InputError("none of the catalogs is usable")
    table = vstack(parts, metadata_conflicts="silent")
    if len(parts) < len(paths):
        table.meta["PARTIAL"], table["PARTIAL"] = True, np.ones(len(table), bool)  # CSV has no metadata
    candidate, rng = np.isin(table["SAMPLE"], SAMPLES[:2]), np.random.default_rng(seed)
    rows = [np.flatnonzero(table["SAMPLE"] == sample) for sample in SAMPLES[:2]]
    # A target that is a candidate in any of its spectra must not be labeled a non-LAE without inspection.
    eligible = ~np.isin(table["TARGETID"], table["TARGETID"][candidate])
    for sample in SAMPLES[2:]:
        rows.append(np.sort(rng.permutation(np.flatnonzero(eligible & (table["SAMPLE"] == sample)))[:supplement]))
    table.add_column(np.where(candidate, np.nan, 0).astype("f4"), 2, "GRADE")
    table = table[np.concatenate(rows)]
    table["GRADE"] = np.ma.masked_invalid(table["GRADE"].data)
    if output is not None:
        write_table(table, output)
    return table


def _read_chunks(path: Path) -> Iterator[Table]:
    """Read the required columns, CHUNK_ROWS at a time. The HDUs are row-matched; their order differs by version."""
    with open_fits(path) as (hdus, _), translate_read_errors(path):
        tables = [hdus[name] for name in ("METADATA", "FASTSPEC") if name in hdus] or hdus[1:2]
        columns = _select_columns(path, tables)
        row_count = tables[0].get_nrows()
        for start in range(0, row_count, CHUNK_ROWS):
            rows = np.arange(start, min(row_count, start + CHUNK_ROWS))
            parts = [hdu.read(columns=names, rows=rows, upper=True) for hdu, names in zip(tables, columns, strict=True)]
            if not np.array_equal(parts[0]["TARGETID"], parts[-1]["TARGETID"]):
                raise InputError(f"{path}: METADATA and FASTSPEC do not list the same targets in the same order")
            yield Table({name: part[name] for part in parts[::-1] for name in part.dtype.names}, copy=False)


def _select_columns(path: Path, tables: list[fitsio.hdu.TableHDU]) -> list[list[str]]:
    if not tables or any(hdu.get_exttype() != "BINARY_TBL" or not hdu.get_nrows() for hdu in tables):
        raise InputError(f"{path}: holds no table with rows; give a fastspec-*.fits file")
    requested = {*REQUIRED_COLUMNS, *LOCATION_COLUMNS, *TARGET_MASKS}
    columns = [[name for name in map(str.upper, hdu.get_colnames()) if name in requested] for hdu in tables]
    present = {name for names in columns for name in names}
    if missing := [name for name in REQUIRED_COLUMNS if name not in present]:
        raise InputError(f"{path}: lacks FastSpecFit's column(s) {', '.join(missing[:5])}; give a fastspec-*.fits file")
    if not present & TARGET_MASKS.keys():
        raise InputError(f"{path}: has no target bits, such as DESI_TARGET, by which to select ELGs")
    return columns


def _select_samples(catalog: Table, z_max: float) -> Table:
    """The rows that pass the cuts of a sample, each under the first such sample."""
    z, snr = (
        np.asarray(catalog["Z"], float),
        {name: _compute_line_snr(catalog, members) for name, members in LINES.items()},
    )
    elg = is_targeted_as(catalog[[name for name in TARGET_MASKS if name in catalog.colnames]].as_array(), "ELG")
    # The paper rounds the redshift at which [O II] has the wavelength of Lya at `z_max`.
    low_z_elg = elg & (z > 0) & (z < round((1 + z_max) * LYA / np.mean(OII) - 1, 2))
    secure = (catalog["ZWARN"] == 0) & (catalog["DELTACHI2"] > 20)
    quasar = (np.char.strip(np.asarray(catalog["SPECTYPE"], str)) == "QSO") & (z > 0.288) & (z < z_max + 0.005)
    cuts = [
        elg & (z > 1.96) & (z < z_max) & (snr["LYA"] > 5) & (snr["CIV"] < 3) & (catalog["LYALPHA_NPIX"] < 50),
        low_z_elg & (snr["OII"] > 5) & (snr["OIII"] < 5) & (snr["HALPHA"] < 5),
        quasar & secure & ((snr["CIV"] > 5) | (snr["CIII"] > 5) | (snr["MGII"] > 5)),
        low_z_elg & secure & ((snr["HALPHA"] > 5) | (snr["OIII"] > 5)),
    ]
    peak = (1 + z) * np.select(cuts[:2], [LYA, np.mean(OII)], np.nan)
    z_if_lya = compute_systemic_redshift(peak / LYA - 1, DELTA_V_KMS)
    table = Table({"TARGETID": catalog["TARGETID"], "SAMPLE": np.select(cuts, SAMPLES, "")}, copy=False)
    table["Z"], table["Z_CATALOG"] = np.where(np.isnan(peak), z, z_if_lya), z
    table.update({name: catalog[name] for name in LOCATION_COLUMNS if name in catalog.colnames})
    table.update({f"{name}_SNR": values for name, values in snr.items()})
    return table[np.any(cuts, axis=0)]


def _compute_line_snr(catalog: Table, members: list[str]) -> np.ndarray:
    """A line's flux over its error, summed over the members that were measured; 0 if none was."""
    flux, ivar = (np.array([catalog[f"{name}_{part}"] for name in members], float) for part in ("FLUX", "FLUX_IVAR"))
    measured = np.isfinite(flux) & np.isfinite(ivar) & (ivar > 0)
    variance = np.sum(measured / np.where(measured, ivar, 1), axis=0)
    with np.errstate(over="ignore"):
        return (np.sum(flux, axis=0, where=measured) / np.sqrt(np.where(variance > 0, variance, 1))).astype("f4")

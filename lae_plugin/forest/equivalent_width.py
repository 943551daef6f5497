"""The flux and equivalent width of Lya from a fit of Gaussians (Section 3.2).

The window and the bounds are the paper's. Where the forest dims the blue side, the paper fits the red side alone,
which can cut the line in half. Here the continuum always has two amplitudes, joined by a step under the line.
The paper fits one Gaussian; a line that is skewed or double-peaked gets up to three here.
"""

import logging
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import numpy as np
from astropy import units
from astropy.table import Table

from lae_plugin.common import tables
from lae_plugin.common.overwrite import check_output
from lae_plugin.constants import C_KMS, LYA
from lae_plugin.forest.catalog import SENTINELS, TableLike, add_columns, load_table
from lae_plugin.forest.line_model import FLUXES, MAX_SHIFT, RED, SHIFTS, SIGMAS, Pixels, fit_line_model
from redrock_hooks.errors import InputError, UsageError

WINDOW_HALF_WIDTH = 300.0  # observed Angstrom on each side of Lya
MIN_LINE_PIXELS = 3
MIN_CONTINUUM_PIXELS = 8
MAX_PIXELS = 100_000  # within the window
CONTINUUM_SIGMAS = 2.0  # a fainter continuum gives only a limit on the equivalent width

WAVE_COLUMNS = ("wave", "wavelength", "lambda")
ERROR_COLUMNS = ("error", "err", "flux_err", "flux_error", "sigma", "noise")
FILE_COLUMNS = ("file", "filename", "path", "spectrum")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LineFit:
    """Emission is positive and absorption negative. Errors are 1 sigma, scaled up where chi2 exceeds 1."""

    flux: float  # the spectrum's unit times Angstrom
    flux_err: float
    ew: float  # rest-frame Angstrom, against the red continuum; NaN if that is not detected
    ew_err: float
    ew_lower_limit: float  # where `ew` is NaN and the line is in emission
    continuum: float
    centre: float  # observed Angstrom, of the fit with one Gaussian
    sigma_kms: float  # of the same fit
    chi2: float  # per degree of freedom


def measure_ew(
    spectrum: TableLike, z: float | None = None, output: Path | str | None = None, *, overwrite: bool = False
) -> Table:
    """Fit Lya in one spectrum, or in each spectrum of a list.

    Parameters
    ----------
    spectrum : Table or path
        A spectrum with ``wave`` (observed Angstrom unless it has a unit), ``flux`` (per unit wavelength) and
        ``error``; or a list of spectra with ``file`` (relative to the list) and ``z``.
    z : float, optional
        The redshift, unless the list has that column.
    output : path, optional
        The table file to write.
    overwrite : bool
        Replace `output` if it exists.

    Returns
    -------
    Table
        One row per spectrum, with the fields of `LineFit`. A list keeps its columns, and gains ``problem``: the
        error message of a spectrum that could not be fitted, whose values are NaN.

    Raises
    ------
    InputError
        If `spectrum` is unreadable, or is one spectrum that cannot be fitted.
    UsageError
        If `z` is missing or invalid.
    """
    if z is not None and not 0 <= z < np.inf:
        raise UsageError(f"z must be finite and >= 0, got {z:g}")
    table = load_table(spectrum)
    source = Path(tables.get_source_name(table))
    is_list = tables.find_column(table, *FILE_COLUMNS) and not tables.find_column(table, *WAVE_COLUMNS)
    paths = [source.parent / name for name in tables.get_strings(table, *FILE_COLUMNS)] if is_list else []
    if output is not None:
        check_output(output, source, *paths, overwrite=overwrite)
        tables.get_output_format(output)
    result = _fit_list(table, paths, z) if is_list else _tabulate_fits([_fit_table(table, z)])
    if output is not None:
        tables.write_table(result, output)
    return result


def fit_lya(wave: np.ndarray, flux: np.ndarray, error: np.ndarray, z: float) -> LineFit:
    """Fit one to three Gaussians on a stepped continuum.

    Parameters
    ----------
    wave, flux, error : ndarray, shape (pixels,)
        Observed Angstrom, flux per unit wavelength, and its standard deviation. Pixels that are NaN or -99, or whose
        error is not positive, are ignored.
    z : float
        The redshift.

    Returns
    -------
    LineFit

    Raises
    ------
    ValueError
        If too few valid pixels cover Lya and the continuum on its red side.
    """
    lya = LYA * (1 + z)
    offset, flux, error = _select_pixels(
        np.asarray(wave, float), np.asarray(flux, float), np.asarray(error, float), lya
    )
    unit = np.median(error)  # the optimizer's tolerances suit numbers near 1, not 1e-19
    single, best = fit_line_model(Pixels(offset, flux / unit, error / unit), lya)
    shift, sigma = single.parameters[SHIFTS][0], single.parameters[SIGMAS][0]
    line, red, chi2 = best.parameters[FLUXES].sum(), best.parameters[RED], best.reduced_chi2
    inverse = np.linalg.pinv(best.jacobian.T)
    sensitivities = np.array([inverse[FLUXES].sum(axis=0), inverse[RED]])  # of `line` and `red` to each pixel
    covariance = sensitivities @ sensitivities.T * max(chi2, 1)
    line_err, red_err = np.sqrt(np.diag(covariance))
    ew = ew_err = limit = np.nan
    if red > CONTINUUM_SIGMAS * red_err:
        gradient = np.array([1, -line / red]) / red / (1 + z)
        ew, ew_err = line / red / (1 + z), np.sqrt(gradient @ covariance @ gradient)
    elif line > CONTINUUM_SIGMAS * line_err:
        limit = line / (max(red, 0) + CONTINUUM_SIGMAS * red_err) / (1 + z)
    return LineFit(line * unit, line_err * unit, ew, ew_err, limit, red * unit, lya + shift, sigma / lya * C_KMS, chi2)


def _select_pixels(wave: np.ndarray, flux: np.ndarray, error: np.ndarray, lya: float) -> tuple[np.ndarray, ...]:
    """The good pixels near Lya: their offset from it in Angstrom, flux and error."""
    with np.errstate(over="ignore"):
        as_float32 = np.array([wave, flux, error], np.float32)
    good = np.isfinite(as_float32).all(axis=0) & (as_float32[2] > 0) & ~np.isin(as_float32[1], SENTINELS)
    if not good.any():
        raise ValueError("no pixel has a flux and a positive error")
    near = good & (np.abs(wave - lya) <= WINDOW_HALF_WIDTH)
    offsets = np.unique(wave[near] - lya)
    if (np.abs(offsets) <= MAX_SHIFT).sum() < MIN_LINE_PIXELS or (offsets > MAX_SHIFT).sum() < MIN_CONTINUUM_PIXELS:
        raise ValueError(
            f"too few good pixels at Lya ({lya:.0f} A) and just red of it; the spectrum covers "
            f"{wave[good].min():g} to {wave[good].max():g}, which must be observed Angstrom"
        )
    if near.sum() > MAX_PIXELS:
        raise ValueError(f"more than the limit of {MAX_PIXELS} pixels lie within {WINDOW_HALF_WIDTH:g} A of Lya")
    return wave[near] - lya, flux[near], error[near]


def _fit_table(table: Table, z: float | None) -> LineFit:
    source = tables.get_source_name(table)
    if len(table) == 1:  # ESO's archive stores a spectrum as one row of arrays
        arrays = [column for column in table.itercols() if column.ndim == 2]
        if arrays and len({column.shape for column in arrays}) == 1:
            table = Table(
                [column[0] for column in arrays], names=[c.name for c in arrays], units=[c.unit for c in arrays]
            )
            table.source_path = source
    wave, flux, error = (tables.get_floats(table, *names) for names in (WAVE_COLUMNS, ["flux"], ERROR_COLUMNS))
    if z is None:
        raise UsageError(f"{source} is one spectrum: give its redshift with --z")
    wave_unit, flux_unit = tables.get_column(table, *WAVE_COLUMNS).unit, tables.get_column(table, "flux").unit
    if wave_unit is not None and wave_unit.is_equivalent(units.AA):
        wave = wave_unit.to(units.AA, wave)
    error_unit = tables.get_column(table, *ERROR_COLUMNS).unit
    if flux_unit is not None and error_unit is not None and error_unit != flux_unit:
        if not error_unit.is_equivalent(flux_unit):
            raise InputError(f"{source}: the error's unit {error_unit} is not convertible to the flux's {flux_unit}")
        error = error_unit.to(flux_unit, error)
    if flux_unit is not None and flux_unit.is_equivalent(units.Jy):
        raise InputError(f"{source}: the flux is in {flux_unit}; give it per unit wavelength")
    try:
        return fit_lya(wave, flux, error, z)
    except ValueError as cause:
        raise InputError(f"{source}: {cause}") from None


def _fit_list(file_list: Table, paths: list[Path], z: float | None) -> Table:
    source = tables.get_source_name(file_list)
    if not paths:
        raise InputError(f"{source}: the list has no rows")
    if z is not None and tables.find_column(file_list, "z", "redshift"):
        raise UsageError(f"{source} gives each spectrum's redshift; omit --z")
    redshifts = tables.get_floats(file_list, "z", "redshift") if z is None else np.full(len(paths), z)
    fits, problems = zip(*map(_fit_file, paths, redshifts), strict=True)
    added = _tabulate_fits(list(fits))
    added["problem"] = problems
    return add_columns(file_list, added)


def _fit_file(path: Path, z: float) -> tuple[LineFit, str]:
    try:
        if not 0 <= z < np.inf:
            raise InputError(f"{path}: its redshift is missing from the list")
        return _fit_table(load_table(path), z), ""
    except InputError as error:
        log.error("%s", error)
        return LineFit(*[np.nan] * len(fields(LineFit))), str(error)


def _tabulate_fits(fits: list[LineFit]) -> Table:
    lengths = dict.fromkeys(["ew", "ew_err", "ew_lower_limit", "centre"], units.AA)
    return Table([asdict(fit) for fit in fits], units=lengths | {"sigma_kms": units.km / units.s})

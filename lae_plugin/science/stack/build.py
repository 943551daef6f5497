"""`rrlae stack`: composite spectra of a run's detections, and the velocity offsets measured in them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from astropy.io import fits
from astropy.table import Table, vstack

from lae_plugin.run_outputs import find_run_outputs
from lae_plugin.science import extinction
from lae_plugin.science.binning import MAX_BIN_COUNT, Bin, Bins, check_bins, split_into_bins
from lae_plugin.science.catalog.build import assemble_catalog, measure_detections
from lae_plugin.science.catalog.columns import COLUMNS
from lae_plugin.science.catalog.photometry import get_reddening
from lae_plugin.science.detections import CLASSES, DetectionChunk, check_run_output, map_detections
from lae_plugin.science.stack import composite
from lae_plugin.science.stack.offsets import fit_offsets
from redrock_hooks.errors import InputError, UsageError
from redrock_hooks.io.atomic import atomic_path

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
# With fewer spectra than these, the bootstrap's errors of a pixel and of a line's velocity are biased.
MIN_SPECTRA_FOR_ERROR, MIN_SPECTRA_FOR_OFFSETS = 5, 20


class RestFrame(NamedTuple):
    """A normalized spectrum on REST_WAVE, and whether its continuum was detected."""

    flux: np.ndarray
    has_continuum: bool


@dataclass(frozen=True)
class Stack:
    """The three tables of a stack. Each has the column BIN, from 0.

    Attributes
    ----------
    composite : Table
        WAVE in Angstrom in the frame of the Lya peak, FLUX over the continuum, FLUX_ERR, and NSPEC in each pixel.
    offsets : Table
        LINE, DELTA_V and DELTA_V_ERR in km/s, and SIGNIFICANCE.
    bins : Table
        LABEL, LOW, HIGH, the MEDIAN of the binned column, NSPEC, and NFAINT,
        the number of spectra with no detected continuum.
    """

    composite: Table
    offsets: Table
    bins: Table


def build_stack(
    outdir: str | Path,
    output: str | Path | None = None,
    class_name: str = "LAE",
    by: str | None = None,
    bins: Bins | None = None,
    *,
    allow_partial: bool = False,
    overwrite: bool = False,
) -> Stack:
    """Stack the best spectrum of each detected target of the run in `outdir`.

    An LAE whose Redrock fit was kept is excluded: its spectrum is that of another object.

    Parameters
    ----------
    outdir : str or Path
        The output directory of ``rrlae run``, or one sidecar.
    output : str or Path, optional
        A FITS file to write, with the HDUs COMPOSITE, OFFSETS and BINS.
    class_name : {"LAE", "AGN", "all"}
        The detections to stack.
    by : str, optional
        A catalog column. Each of its bins, or each value if it is not numeric, gets a composite.
    bins : int or sequence of float, optional
        The number of equally filled bins (default 4), or their edges.
    allow_partial : bool
        Accept an incomplete or mixed run, and set PARTIAL in the metadata.
    overwrite : bool
        Replace `output` if it exists.

    Returns
    -------
    Stack

    Raises
    ------
    InputError
        The run is incomplete or mixed, a file cannot be read, or there is no spectrum to stack.
    """
    _validate_binning(class_name, by, bins)
    run = find_run_outputs(outdir, allow_partial)
    if output is not None:
        if Path(output).suffix.lower() not in (".fits", ".fit"):
            raise UsageError(f"{output}: a stack holds several tables, so its name must end in .fits")
        check_run_output(output, run.sidecar_paths, overwrite=overwrite)
    parts = map_detections(
        outdir,
        lambda chunk: (measure_detections(chunk), shift_to_rest_frame(chunk)),
        keeps_spectra=True,
        sidecar_paths=run.sidecar_paths,
    )
    catalog = assemble_catalog([columns for columns, _ in parts], is_partial=bool(run.problems))
    spectra = [frame for _, frames in parts for frame in frames]
    try:
        stack = stack_spectra(catalog, spectra, class_name, by, bins)
    except InputError as error:
        raise InputError(f"{outdir}: {error}") from None
    if output is not None:
        with atomic_path(Path(output)) as partial:
            fits.HDUList([fits.PrimaryHDU(), *map(fits.table_to_hdu, vars(stack).values())]).writeto(partial)
    return stack


def shift_to_rest_frame(detections: DetectionChunk) -> list[RestFrame | None]:
    """Deredden, resample and normalize each spectrum; None for one with no data in the normalization windows."""
    flux, ivar = extinction.deredden_spectra(detections.flux, detections.ivar, get_reddening(detections.fibermap))
    spectra = composite.resample_to_rest_frame(flux, ivar, detections.table["Z_LYA"])
    return [
        RestFrame(spectrum / scale, has_continuum) if np.isfinite(scale) else None
        for spectrum, (scale, has_continuum) in zip(spectra, map(composite.compute_normalization, spectra), strict=True)
    ]


def stack_spectra(
    catalog: Table,
    spectra: Sequence[RestFrame | None],
    class_name: str = "LAE",
    by: str | None = None,
    bins: Bins | None = None,
) -> Stack:
    """Stack the `shift_to_rest_frame` spectra of a catalog's rows. Raises InputError if none is usable."""
    class_name = class_name.upper()
    selected = catalog["PRIMARY"] & np.isin(catalog["CLASS"], CLASSES if class_name == "ALL" else class_name)
    selected &= ~catalog["RR_KEPT"]
    usable = [(row, spectrum) for row in np.flatnonzero(selected).tolist() if (spectrum := spectra[row])]
    if excluded_count := selected.sum() - len(usable):
        log.warning("%d spectra have no data in the normalization windows, and are excluded", excluded_count)
    if not usable:
        raise InputError(f"no {'detection' if class_name == 'ALL' else class_name} to stack")
    rows, frames = zip(*usable, strict=True)
    groups = [Bin(class_name, np.arange(len(rows)))]
    if by is not None:
        groups = _split_column(by.upper(), np.asarray(catalog[by.upper()])[list(rows)], bins)
    is_agn = np.asarray(catalog["CLASS"] == "AGN")[list(rows)]
    stacks = [
        _stack_bin(index, group, [frames[i] for i in group.members], bool(is_agn[group.members].any()))
        for index, group in enumerate(groups)
    ]
    meta = {key: value for key, value in catalog.meta.items() if key != "CATVER"}
    meta |= {"STACKVER": FORMAT_VERSION, "CLASS": class_name, "BY": (by or "").upper()}
    tables = {name: vstack([vars(stack)[name] for stack in stacks]) for name in vars(stacks[0])}
    for name, table in tables.items():
        table.meta = meta | {"EXTNAME": name.upper()}
    return Stack(**tables)


def _validate_binning(class_name: str, by: str | None, bins: Bins | None) -> None:
    if class_name.upper() not in (*CLASSES, "ALL"):
        raise UsageError(f"class_name must be LAE, AGN or all, got {class_name!r}")
    if by is not None and by.upper() not in COLUMNS:
        raise UsageError(f"the catalog has no column {by}; it has {', '.join(COLUMNS)}")
    if bins is None:
        return
    if by is None or not _is_numeric(COLUMNS[by.upper()][0]):
        raise UsageError(f"--bins requires --by with a numeric column, got {by}")
    check_bins("bins", bins)


def _is_numeric(dtype: np.dtype | str) -> bool:
    return np.dtype(dtype).kind in "if"


def _split_column(name: str, values: np.ndarray, bins: Bins | None) -> list[Bin]:
    if not _is_numeric(values.dtype):
        if len(distinct := np.unique(values)) > MAX_BIN_COUNT:
            raise UsageError(f"{name} has {len(distinct)} values, and a stack at most {MAX_BIN_COUNT} bins")
        return [Bin(f"{name} = {value}", np.flatnonzero(values == value)) for value in distinct]
    if not (groups := split_into_bins(name, values, bins)):
        raise InputError(f"no detection has a value of {name}")
    if outside_count := len(values) - sum(len(group.members) for group in groups):
        log.warning("%d spectra have no %s within the bins, and are excluded", outside_count, name)
    return groups


def _stack_bin(bin_index: int, group: Bin, spectra: Sequence[RestFrame], has_agn: bool) -> Stack:
    wave, fluxes = composite.REST_WAVE, [spectrum.flux for spectrum in spectra]
    count = sum((np.isfinite(flux) for flux in fluxes), np.zeros(wave.size, "i4"))
    samples = np.full((1 + composite.N_BOOTSTRAPS, wave.size), np.nan, "f4")
    if spectra:
        samples = composite.compute_medians(fluxes, composite.draw_bootstrap_counts(len(fluxes)))
        samples /= composite.compute_normalization(samples[0])[0]  # faint spectra lie below 1, and pull the median down
    error = np.full(wave.size, np.nan, "f4")
    error[count >= MIN_SPECTRA_FOR_ERROR] = np.nanstd(samples[1:, count >= MIN_SPECTRA_FOR_ERROR], axis=0)
    nfaint = sum(not spectrum.has_continuum for spectrum in spectra)
    bin_row = {"LABEL": group.label, "LOW": group.low, "HIGH": group.high, "MEDIAN": group.median}
    stack = Stack(
        Table({"WAVE": wave, "FLUX": samples[0], "FLUX_ERR": error, "NSPEC": count}, units={"WAVE": "Angstrom"}),
        fit_offsets(np.where(count >= MIN_SPECTRA_FOR_OFFSETS, samples, np.nan), has_agn),
        Table([bin_row | {"NSPEC": len(spectra), "NFAINT": nfaint}]),
    )
    for table in vars(stack).values():
        table["BIN"] = np.int16(bin_index)
    return stack

"""The LAE stage from Python: `classify` returns a table, and `run` writes files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from astropy.table import Table
from numpy.typing import ArrayLike

from lae_plugin.detect.grid import MERGED_WAVE, PIXEL
from lae_plugin.pipeline.priors import load_priors
from lae_plugin.pipeline.units import convert_to_desi_units
from lae_plugin.plugin import redrock_describe
from lae_plugin.settings import Settings
from lae_plugin.sidecar import COLUMNS
from redrock_hooks.batch import make_batch, open_batch
from redrock_hooks.driver.discovery import find_coadds
from redrock_hooks.driver.filters import Filters
from redrock_hooks.driver.run import run_production
from redrock_hooks.driver.summary import RunSummary
from redrock_hooks.errors import InputError, UsageError
from redrock_hooks.hookspecs import Batch
from redrock_hooks.io.coadd import Coadd
from redrock_hooks.io.fits import open_fits, read_target_table
from redrock_hooks.io.paths import find_related_file
from redrock_hooks.io.targetids import match_targetids
from redrock_hooks.manager import load_plugin
from redrock_hooks.parallel.mpi import Comm, run_on_root
from redrock_hooks.parallel.resources import choose_device

if TYPE_CHECKING:
    from desispec.spectra import Spectra


def classify(
    spectra: Spectra | str | os.PathLike,
    *,
    model: str | Path = Settings.model,
    threshold: float = Settings.threshold,
    rate: float = Settings.rate,
    delta_v: float = Settings.delta_v,
    select: str = Settings.select,
    priors: str | Path | Table | None = None,
    z_range: tuple[float, float] = Settings.z_range,
    device: str = "cpu",
) -> Table:
    """Classify DESI spectra, and return the table that ``rrlae run`` would write as their sidecar.

    Parameters
    ----------
    spectra : path or desispec.spectra.Spectra
        A coadd or spectra file, or spectra in memory with flux in 1e-17 erg/s/cm2/A. A target's exposures are coadded.
        Redrock's rows, from the redrock file beside the path or from ``spectra.redshifts``, are joined by TARGETID.
        They are used only for the flags KEPT_REDROCK and KEPT_QUASAR, and for ``select="paper"``.
    model, threshold, rate, delta_v, select, priors, z_range
        See `Settings`.
    device : str
        ``cpu``, ``cuda`` or ``cuda:N``.

    Returns
    -------
    astropy.table.Table
        The sidecar's columns, with units. It has a row for each target, in the order of the redrock file if one was
        read and otherwise of the fibermap.

    Raises
    ------
    InputError
        The spectra or the priors cannot be used, or they have no TARGETID in common.
    UsageError
        A parameter is invalid.
    """
    settings = Settings(model, threshold, rate, delta_v, select, priors, z_range)
    with open_source(spectra) as batch:
        return _classify_batch(batch, settings, device)


def classify_arrays(
    wave: ArrayLike,
    flux: ArrayLike,
    ivar: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    targetids: ArrayLike | None = None,
    device: str = "cpu",
    **settings: Any,
) -> Table:
    """Classify one spectrum or many whose arms are merged, as SPARCL and ``coadd_cameras`` give them.

    Parameters
    ----------
    wave : array_like, shape (pixels,)
        Vacuum wavelengths in Angstrom: DESI's grid of 0.8 A steps from 3600 to 9824 A, or a consecutive part of it.
    flux, ivar : array_like, shape (pixels,) or (spectra, pixels)
        Flux density in 1e-17 erg/s/cm2/A, and its inverse variance. A pixel is ignored if it is NaN or masked, or its
        ivar is 0. These and `wave` may have astropy units, which are converted.
    mask : array_like, optional
        Of the shape of `flux`, and nonzero in bad pixels.
    targetids : array_like of int, shape (spectra,), optional
        Needed to look up `priors`. By default the rows are numbered from 0.
    device : str
        ``cpu``, ``cuda`` or ``cuda:N``.
    **settings
        `model`, `threshold`, `rate`, `delta_v`, `priors` and `z_range`: see `Settings`.

    Returns
    -------
    astropy.table.Table
        The columns of `classify`, with a row for each spectrum in the order given.

    Raises
    ------
    InputError
        The arrays have the wrong shape, grid or units.
    UsageError
        A setting is invalid.
    """
    shape, shapes = np.shape(flux), [np.shape(array) for array in (wave, flux, ivar, mask) if array is not None]
    if len(shape) not in (1, 2) or 0 in shape or set(shapes) - {shape, shape[-1:]}:
        raise InputError(f"wave, flux, ivar and mask must have shape (pixels,) or (spectra, pixels), got {shapes}")
    wave, flux, ivar = convert_to_desi_units(wave, flux, ivar)
    flux, ivar = np.broadcast_arrays(np.atleast_2d(flux), ivar if mask is None else np.where(mask, 0, ivar))
    if targetids is None and settings.get("priors") is not None:
        raise UsageError("priors are looked up by TARGETID, so targetids must be given")
    targetids = np.arange(len(flux)) if targetids is None else np.atleast_1d(targetids)
    if targetids.shape != (len(flux),) or targetids.dtype.kind not in "iu":
        raise InputError(f"targetids must be {len(flux)} integers, got {targetids.dtype} of shape {targetids.shape}")
    arrays = {"wave": {"brz": _snap_to_grid(wave)}, "flux": {"brz": flux}, "ivar": {"brz": ivar}}
    fibermap = Table({"TARGETID": targetids.astype("i8")})
    spectra = SimpleNamespace(**arrays, bands=["brz"], fibermap=fibermap, mask=None, resolution_data=None, meta=None)
    return _classify_batch(make_batch([Coadd.from_desispec(spectra)], None), Settings(**settings), device)


def _snap_to_grid(wave: np.ndarray) -> np.ndarray:
    """Return the exact values of the part of DESI's grid that `wave`, or each of its rows, holds."""
    first = np.searchsorted(MERGED_WAVE, wave.flat[0] - PIXEL / 2)
    grid = MERGED_WAVE[first : first + wave.shape[-1]]
    if grid.size != wave.shape[-1] or not np.allclose(wave, grid, rtol=0, atol=0.02 * PIXEL):
        raise InputError(
            f"wave must be on DESI's grid of {PIXEL} A steps from {MERGED_WAVE[0]:.0f} to {MERGED_WAVE[-1]:.0f} A, "
            f"got {wave.shape[-1]} values from {wave.flat[0]:.6g} to {wave.flat[-1]:.6g} A"
        )
    return grid


def _classify_batch(batch: Batch, settings: Settings, device: str) -> Table:
    from lae_plugin.pipeline.stage import LaePipeline  # imports torch, which a dry or finished run does not need

    pipeline = LaePipeline.load(settings, choose_device(device))
    if prior_table := pipeline.prior_table:
        if (prior_table.find_rows(batch.fibermap["TARGETID"]) < 0).all():
            raise prior_table.make_mismatch_error()
        prior_table.warn_if_ineffective(settings.rate)
    return Table(
        pipeline.finish(batch, pipeline.scan(batch)),
        units={name: unit for name, (_, unit, _) in COLUMNS.items() if unit},
        descriptions={name: description for name, (_, _, description) in COLUMNS.items()},
        meta={keyword: value for keyword, (value, _) in redrock_describe(settings).items()},
    )


@contextmanager
def open_source(spectra: Spectra | str | os.PathLike) -> Iterator[Batch]:
    """Open the first argument of `classify` as a batch."""
    if isinstance(spectra, str | os.PathLike):
        with open_batch(Path(spectra), find_related_file(Path(spectra), "redrock")) as (batch, _):
            yield batch
    elif "TARGETID" in getattr(getattr(spectra, "fibermap", None), "columns", ()):
        batch = make_batch([Coadd.from_desispec(spectra)], None)
        yield batch if spectra.redshifts is None else _join_redshifts(batch, np.asarray(spectra.redshifts))
    else:
        raise UsageError(
            f"spectra must be a path or a desispec Spectra whose fibermap has TARGETID, got {type(spectra).__name__}; "
            "classify_arrays takes arrays"
        )


def _join_redshifts(batch: Batch, redshifts: np.ndarray) -> Batch:
    if missing := [
        name for name in ("TARGETID", "Z", "ZWARN", "SPECTYPE") if name not in (redshifts.dtype.names or ())
    ]:
        raise InputError(f"spectra.redshifts has no column {', '.join(missing)}")
    rows = match_targetids(batch.fibermap["TARGETID"], redshifts["TARGETID"])
    if (rows < 0).any():
        raise InputError(f"spectra.redshifts has no row for TARGETID {batch.fibermap['TARGETID'][rows.argmin()]}")
    return replace(batch, redshifts=redshifts[rows])


def run(
    inputs: str | Path | Iterable[str | Path],
    outdir: str | Path,
    settings: Settings | None = None,
    *,
    filters: Filters | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    device: str = "cpu",
    comm: Comm = None,
) -> RunSummary:
    """Find the LAEs in coadd files or production directories, and write new redrock files and sidecars.

    Inputs are never changed, and files that are up to date are skipped.

    Parameters
    ----------
    inputs : path or iterable of path
        Coadd files, or directories to search.
    outdir : path
        Receives a mirror of the input tree, and ``summary.json``.
    settings : Settings, optional
        By default ``Settings()``.
    filters, overwrite, dry_run, device, comm
        See `redrock_hooks.driver.run_production`.

    Returns
    -------
    RunSummary
        Each file's status. A bad file does not raise an exception: it is listed in `failed`.

    Raises
    ------
    InputError
        The priors are invalid, or list no target of any input. No file has been processed.
    UsageError
        A parameter is invalid. No file has been processed.
    """
    settings = settings or Settings()
    paths = [inputs] if isinstance(inputs, str | Path) else list(inputs)
    if settings.priors is not None:
        run_on_root(comm, lambda: _check_priors(settings, paths, Path(outdir)))
    return run_production(
        paths,
        outdir,
        [load_plugin("lae", settings)],
        filters=filters,
        overwrite=overwrite,
        dry_run=dry_run,
        device=device,
        comm=comm,
    )


def _check_priors(settings: Settings, inputs: list[str | Path], outdir: Path) -> None:
    """Raise InputError unless a coadd holds a listed target. Priors may cover only some files of a production."""
    prior_table, is_checked = load_priors(settings.priors), False
    assert prior_table
    prior_table.warn_if_ineffective(settings.rate)
    for path in (files.coadd for files in find_coadds(inputs, exclude=outdir)):
        with suppress(InputError), open_fits(path) as (hdus, _):  # the summary reports an unreadable file
            if (prior_table.find_rows(read_target_table(path, hdus, "FIBERMAP", ["TARGETID"])["TARGETID"]) >= 0).any():
                return
            is_checked = True
    if is_checked:
        raise prior_table.make_mismatch_error()

"""The hooks that a plugin implements, and the values that pass through them.

A plugin is a module, registered in the entry-point group ``redrock``, whose hooks are marked with `hookimpl`. It
returns values; the host alone writes files. Only `redrock_finish` is required, and a hook may leave out the arguments
that it does not need.
"""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike

    from redrock_hooks.io.coadd import Coadd

hookspec = pluggy.HookspecMarker("redrock")
hookimpl = pluggy.HookimplMarker("redrock")

Cards = Mapping[str, Any]
"""FITS header cards: each keyword's value, or its (value, comment)."""


@dataclass(frozen=True)
class Batch:
    """Spectra and their fits, matched row by row in the order of REDSHIFTS.

    Attributes
    ----------
    spectra : Coadd
        One spectrum per row; a target's exposures are already coadded. Arms load on demand.
    redshifts : ndarray
        Redrock's rows as the earlier plugins left them, or None if the coadd has no redrock file.
    repeated : ndarray of bool
        True where the TARGETID occurs more than once in the coadded fibermap or in REDSHIFTS.
    """

    spectra: Coadd
    redshifts: np.ndarray | None
    repeated: np.ndarray

    @property
    def fibermap(self) -> np.ndarray:
        """A structured array in which only TARGETID is guaranteed to be present."""
        return self.spectra.fibermap

    def __len__(self) -> int:
        return len(self.spectra)

    def take(self, rows: np.ndarray | slice) -> Batch:
        """Return a batch of the given rows."""
        redshifts = None if self.redshifts is None else self.redshifts[rows]
        return Batch(self.spectra.take(rows), redshifts, self.repeated[rows])


@dataclass(frozen=True, eq=False)
class Template:
    """A Redrock template without IGM absorption, which the host writes as ``template-PLUGIN-CHECKSUM.fits``.

    Attributes
    ----------
    spectype : str
        The SPECTYPE of the rows that refer to it.
    version : str
        Recorded as VERSION and TEMVERnn.
    wave : ndarray
        Evenly spaced rest wavelengths in Angstrom, which cover 3600-9824 A at each of the `redshifts`.
    basis : ndarray
        Shape (nbasis, len(wave)). Keep nbasis at most 4, the narrowest usual width of COEFF.
        The host widens a COEFF that is too narrow.
    redshifts : ndarray
        The redshifts at which it applies.
    """

    spectype: str
    version: str
    wave: np.ndarray
    basis: np.ndarray
    redshifts: np.ndarray


@dataclass(frozen=True)
class Result:
    """A plugin's result for one file.

    Attributes
    ----------
    table : ndarray
        A structured array with a row for each row of the batch. It becomes the HDU named after the plugin, in
        upper case, of the sidecar ``PLUGIN-*.fits``.
    columns : mapping
        The (unit, description) of the table's columns.
    rows : array_like of int
        Indices of the REDSHIFTS rows to replace; ignored if there is no redrock file.
    fits : mapping
        New values for those rows by column, each an array with one element per row or one value for all. The host
        keeps the file's dtypes, pads COEFF with zeros, drops columns that the file lacks, and fails the file if a
        value does not fit.
    template : Template or None
        The template to which the new COEFF refer. Return it even if `rows` is empty; only files that use it list it.
    counts : mapping
        Numbers to add up in a production's summary, such as ``{"LAE": 3}``.
    """

    table: np.ndarray
    columns: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    rows: ArrayLike = ()
    fits: Mapping[str, ArrayLike] = field(default_factory=dict)
    template: Template | None = None
    counts: Mapping[str, int] = field(default_factory=dict)


@hookspec
def redrock_add_options(parser: argparse.ArgumentParser) -> None:
    """Add options to `rrdesi`. Start each with the plugin's name: ``--lae-model``."""


@hookspec(firstresult=True)
def redrock_configure(options: argparse.Namespace) -> Any:
    """Convert the parsed command line into the `options` of the next two hooks; without this hook they get it as is.

    Under `rrdesi` it also holds Redrock's `infiles`, `outfile`, `model` and `priors`, as paths or None. This hook is
    not called for a plugin from ``load_plugin(name, options)``, whose caller passes the converted value.
    """


@hookspec(firstresult=True)
def redrock_describe(options: Any) -> Cards | None:
    """Check the options, and return the sidecar's header: everything but the input on which the result depends.

    A finished file is processed again when these cards change. Raise `UsageError` to reject the options. Dry runs
    call this too, so keep heavy imports out of it.
    """


@hookspec(firstresult=True)
def redrock_setup(options: Any, device: str) -> Any:
    """Load what the plugin needs onto `device` ("cpu" or "cuda:N"); the value is the later hooks' `state`.

    Called once in a process, before any fitting. Raise `UsageError` if that fails.
    """


@hookspec(firstresult=True)
def redrock_scan(state: Any, batch: Batch) -> np.ndarray | None:
    """Process some spectra, and return a structured array with a row for each.

    A row must depend on its own spectrum only. Under `rrdesi_mpi` each rank gets a part of the file, never an empty
    one. A production run joins small files into one batch, whose `spectra.path` is None and whose header raises an
    error; if this hook raises for such a batch, it is called again for each file alone.
    """


@hookspec(firstresult=True)
def redrock_finish(state: Any, batch: Batch, table: np.ndarray | None) -> Result | None:
    """Return the result for a whole file, in one process. `table` has the rows of `redrock_scan`, in order."""

"""Joining spectra to Redrock's rows."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from redrock_hooks.errors import InputError
from redrock_hooks.hookspecs import Batch
from redrock_hooks.io.coadd import ARMS, Coadd, open_coadd
from redrock_hooks.io.coaddition import has_exposure_rows, select_spectra
from redrock_hooks.io.joining import JoinedReader
from redrock_hooks.io.redrock import RedrockFile, read_redrock
from redrock_hooks.io.targetids import count_occurrences


@contextmanager
def open_batch(coadd_path: Path, redrock_path: Path | None) -> Iterator[tuple[Batch, RedrockFile | None]]:
    """Open a coadd with its redrock file, and check that they match.

    Parameters
    ----------
    coadd_path : Path
        A ``coadd-*`` or ``spectra-*`` file.
    redrock_path : Path or None
        Redrock's fits of those spectra.

    Yields
    ------
    batch : Batch
        With Redrock's own rows, also where a plugin has replaced them in the file.
    redrock_file : RedrockFile or None

    Raises
    ------
    InputError
        If a file is unusable, or the redrock file belongs to other spectra.
    """
    with open_coadd(coadd_path) as coadd:
        redrock_file = read_redrock(redrock_path) if redrock_path else None
        if redrock_file:
            _check_match(coadd, redrock_file)
        yield make_batch([coadd], redrock_file.original if redrock_file else None), redrock_file


def make_batch(coadds: Sequence[Coadd], redshifts: np.ndarray | None, fibermap: np.ndarray | None = None) -> Batch:
    """Match spectra to `redshifts` by TARGETID. With None, the batch has a row for each target of the first coadd."""
    listed = (coadds[0].fibermap if fibermap is None else fibermap)["TARGETID"]
    if fibermap is None and has_exposure_rows(coadds[0]):
        listed = listed[np.sort(np.unique(listed, return_index=True)[1])]
    targetids = listed if redshifts is None else redshifts["TARGETID"]
    repeated = np.maximum(count_occurrences(targetids, listed), count_occurrences(targetids, targetids)) > 1
    return Batch(select_spectra(targetids, coadds, fibermap), redshifts, repeated)


def describe_layout(batch: Batch) -> Hashable:
    """Return a value that is equal for the batches that `join_batches` can join."""
    arms = [(batch.spectra.arm(name, slice(0)), batch.spectra.resolution(name, slice(0))) for name in ARMS]
    grids = tuple((arm and arm.wave.tobytes(), getattr(diagonals, "shape", None)) for arm, diagonals in arms)
    return grids, batch.fibermap.dtype, () if batch.redshifts is None else (batch.redshifts.dtype,)


def join_batches(batches: Sequence[Batch]) -> Batch:
    """Return the rows of several batches as one, whose spectra have no path and no header."""

    def join_tables(tables: list[np.ndarray]) -> np.ndarray:  # as bytes, since numpy would copy column by column
        return np.concatenate([table.view(f"V{table.itemsize}") for table in tables]).view(tables[0].dtype)

    fibermap = join_tables([batch.fibermap for batch in batches])
    redshifts = [batch.redshifts for batch in batches if batch.redshifts is not None]
    reader = JoinedReader([batch.spectra for batch in batches])
    spectra = Coadd(None, _MissingHeader(), fibermap, reader, np.arange(len(fibermap)))
    repeated = np.concatenate([batch.repeated for batch in batches])
    return Batch(spectra, join_tables(redshifts) if redshifts else None, repeated)


class _MissingHeader(Mapping[str, Any]):
    """Any use raises, so that a plugin which needs the header is given each file alone."""

    def _raise_error(self, *_: object) -> NoReturn:
        raise RuntimeError("a batch of several files has no header")

    __getitem__ = __iter__ = __len__ = _raise_error


def _check_match(coadd: Coadd, redrock_file: RedrockFile) -> None:
    mismatch, header = f"{redrock_file.path}: does not match its coadd", redrock_file.header
    for keyword in "TILEID", "NIGHT", "EXPID":  # other nights of a tile have the same targets
        if keyword in header and keyword in coadd.header and header[keyword] != coadd.header[keyword]:
            raise InputError(f"{mismatch}: its {keyword} is {header[keyword]}, not {coadd.header[keyword]}")
    targetids = redrock_file.original["TARGETID"]
    if (missing := targetids[count_occurrences(targetids, coadd.fibermap["TARGETID"]) == 0]).size:
        raise InputError(f"{mismatch}, which lacks {missing.size} of its targets, such as TARGETID {missing[0]}")

"""Presenting the spectra of several files as one."""

from collections.abc import Iterator, Sequence

import numpy as np

from redrock_hooks.errors import InputError
from redrock_hooks.io.coadd import Arm, Coadd


class JoinedReader:
    """The rows of several coadds, one after the other. Where a coadd lacks an arm that others have, its rows are 0."""

    def __init__(self, coadds: Sequence[Coadd]) -> None:
        self.coadds = coadds
        self.starts = np.cumsum([0, *map(len, coadds)])

    def arm(self, name: str, rows: np.ndarray) -> Arm | None:
        joined, first_path = None, None
        for coadd, positions, local_rows in self._split_rows(rows):
            if (arm := coadd.arm(name, local_rows)) is None:
                continue
            if joined is None:
                joined, first_path = Arm(arm.wave, *np.zeros((2, len(rows), arm.wave.size), "f4")), coadd.path
            elif arm.wave.shape != joined.wave.shape or abs(arm.wave - joined.wave).max() > 1e-3:
                raise InputError(f"{coadd.path}: {name}_WAVELENGTH differs from that of {first_path}")
            joined.flux[positions], joined.ivar[positions] = arm.flux, arm.ivar
        return joined

    def resolution(self, name: str, rows: np.ndarray) -> np.ndarray | None:
        joined = None
        for coadd, positions, local_rows in self._split_rows(rows):
            if (diagonals := coadd.resolution(name, local_rows)) is not None:
                joined = np.zeros((len(rows), *diagonals.shape[1:]), "f4") if joined is None else joined
                joined[positions] = diagonals
        return joined

    def _split_rows(self, rows: np.ndarray) -> Iterator[tuple[Coadd, np.ndarray, np.ndarray]]:
        """Yield every coadd, with the positions in `rows` of its rows and their indices in it."""
        owners = np.searchsorted(self.starts, rows, "right") - 1
        for index, coadd in enumerate(self.coadds):
            positions = np.flatnonzero(owners == index)
            yield coadd, positions, rows[positions] - self.starts[index]

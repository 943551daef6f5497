"""Reading some rows of a FITS image.

A run reads hundreds of scattered rows of each coadd, and a call to cfitsio costs more than the row that it returns. So
plain images are read straight from the file, and only compressed or scaled ones through cfitsio.
"""

import os
from contextlib import suppress
from functools import cache, cached_property

import numpy as np

from redrock_hooks.io.hdus import FitsFile, Hdu

REQUEST_BYTES = 512 << 10  # the kernel truncates a request that exceeds the device's read-ahead
_DTYPES = {-32: ">f4", -64: ">f8", 32: ">i4"}  # by BITPIX
_UNSIGNED_ZERO = 2**31  # the BZERO with which FITS stores unsigned words


def is_image(hdu: Hdu) -> bool:
    return hdu.header.get("XTENSION", "IMAGE") == "IMAGE" or hdu.header.get("ZIMAGE") is True


@cache
def _open_null_device() -> int:
    return os.open(os.devnull, os.O_WRONLY)


class Image:
    """An image HDU. Its first axis counts the rows."""

    def __init__(self, file: FitsFile, hdu: Hdu) -> None:
        self._file, self._hdu = file, hdu
        self._is_compressed = hdu.header.get("ZIMAGE") is True
        self.shape = tuple(file.fitsio[hdu.index].get_dims()) if self._is_compressed else hdu.shape

    def read_values(self, rows: np.ndarray, dtype: str = "f4") -> np.ndarray:
        """Read `rows` as floats."""
        stored, zero = self._read(rows)
        with np.errstate(over="ignore", invalid="ignore"):
            return (stored.astype("i8") + zero if zero else stored).astype(dtype, copy=False)

    def read_nonzero(self, rows: np.ndarray) -> np.ndarray:
        """Read `rows` as a mask that is True where they are not 0."""
        stored, zero = self._read(rows)
        if stored.dtype == ">i4":  # comparing needs no byte swap
            return stored.view("i4") != np.array(-zero, ">i4").view("i4")
        return stored != 0

    def prefetch(self) -> None:
        """Pull the image into the page cache."""
        start, end = self._hdu.data_start, self._hdu.end
        if self._file.is_cached((start + end) // 2):
            return
        self._file.request_ranges(
            (offset, min(REQUEST_BYTES, end - offset)) for offset in range(start, end, REQUEST_BYTES)
        )
        # A network file system may ignore that request. This reads the pages without copying them.
        with suppress(OSError):
            os.sendfile(_open_null_device(), self._file.descriptor, start, end - start)

    def _read(self, rows: np.ndarray) -> tuple[np.ndarray, int]:
        """Return `rows` as stored, and their BZERO."""
        dtype, zero = self._plain_format or (None, 0)
        stored = np.empty((len(rows), *self.shape[1:]), dtype or "f8")
        if not stored.size:
            return stored, zero
        # Each run of consecutive rows: its start and stop in `rows`, and its first row in the image.
        starts = [0, *(np.flatnonzero(rows[1:] - rows[:-1] != 1) + 1).tolist()]
        runs = list(zip(starts, [*starts[1:], len(rows)], rows[starts].tolist(), strict=True))
        if not dtype:
            hdu, other_axes = self._file.fitsio[self._hdu.index], [slice(0, size) for size in self.shape[1:]]
            for start, stop, first in runs:
                stored[start:stop] = hdu[slice(first, first + stop - start), *other_axes]
            return stored, zero
        buffer, width, origin = stored.reshape(-1).view("u1").data, stored[0].nbytes, self._hdu.data_start
        if len(runs) > 1 and not self._file.is_cached(origin + runs[len(runs) // 2][2] * width):
            self._file.request_ranges((origin + first * width, (stop - start) * width) for start, stop, first in runs)
        for start, stop, first in runs:
            self._file.read_into(buffer[start * width : stop * width], origin + first * width)
        return stored, zero

    @cached_property
    def _plain_format(self) -> tuple[str, int] | None:
        """The stored dtype and BZERO, or None if only cfitsio can decode the values."""
        header, bitpix = self._hdu.header, self._hdu.bitpix
        if self._is_compressed or bitpix not in _DTYPES or header.get("BSCALE", 1) != 1:
            return None
        zero = header.get("BZERO", 0)
        return (_DTYPES[bitpix], int(zero)) if zero == 0 or (bitpix, zero) == (32, _UNSIGNED_ZERO) else None

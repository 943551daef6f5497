"""Locating a FITS file's HDUs, and reading headers and tables on demand.

cfitsio parses every header when it opens a file, which costs as much as reading the pixels that a run needs. Here a
card is parsed only when it is requested. Encodings that DESI does not use are left to cfitsio.
"""

import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import fitsio
import numpy as np

from redrock_hooks.errors import InputError
from redrock_hooks.io import raw_fits
from redrock_hooks.io.fits import check_table_size, check_targetids, open_fitsio, open_stream, translate_read_errors

HAS_FADVISE = hasattr(os, "posix_fadvise")  # macOS lacks it
CACHED_READ_SECONDS = 25e-6  # the page cache takes a tenth of this, and a fast disk twice
MAX_HEADER_BYTES = 1000 * raw_fits.BLOCK_BYTES


class Header(Mapping[str, Any]):
    """The values of a header's cards, by keyword."""

    def __init__(self, raw: bytes) -> None:
        self.raw = raw

    def __getitem__(self, keyword: str) -> Any:
        start = raw_fits.find_card(self.raw, f"{keyword.upper():<8}=".encode())
        if start < 0:
            raise KeyError(keyword)
        return raw_fits.parse_value(self.raw, start)

    def __iter__(self) -> Iterator[str]:
        starts = range(0, len(self.raw), raw_fits.CARD_BYTES)
        return (self.raw[i : i + 8].decode("latin-1").rstrip() for i in starts if self.raw[i + 8] == ord("="))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Hdu:
    """One HDU: its header, its axis lengths in numpy's order, and the byte offsets of its start, data and end."""

    def __init__(self, index: int, header: Header, start: int) -> None:
        self.index, self.header, self.start, self.data_start = index, header, start, start + len(header.raw)
        self.name = str(header.get("EXTNAME") or "").upper()
        self.shape = tuple(header[f"NAXIS{axis}"] for axis in range(header["NAXIS"], 0, -1))
        self.bitpix, heap_size = header["BITPIX"], header.get("PCOUNT", 0)
        if not all(type(size) is int and size >= 0 for size in (*self.shape, abs(self.bitpix), heap_size)):
            raise ValueError(f"HDU {index} has an invalid size")
        size = abs(self.bitpix) // 8 * (math.prod(self.shape) + heap_size) if self.shape else 0
        self.end = self.data_start + size + len(raw_fits.make_padding(size))


class FitsFile:
    """An open FITS file. `hdus` lists all HDUs, and `named` has the first of each EXTNAME."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.path, self._stack = path, stack
        self.stream, self.is_gzipped = open_stream(path, stack)
        self.descriptor = self.stream.fileno()
        self.size = os.fstat(self.descriptor).st_size
        if HAS_FADVISE:  # the kernel's read-ahead would fetch the rows and images that are skipped
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        self.hdus: list[Hdu] = []
        offset = 0
        while offset < self.size and (header := self._read_header(offset)):
            self.hdus.append(Hdu(len(self.hdus), Header(header), offset))
            offset = self.hdus[-1].end
        if offset != self.size:
            raise InputError(f"{path}: truncated or corrupt: its HDUs do not add up to its {self.size} bytes")
        self.named = {hdu.name: hdu for hdu in reversed(self.hdus)}

    @cached_property
    def fitsio(self) -> fitsio.FITS:
        """The same file, opened with cfitsio."""
        return open_fitsio(self.path, self.stream, self._stack)

    def is_cached(self, offset: int) -> bool:
        """Whether this byte is in the page cache, judged by the time to read it."""
        start = time.perf_counter()
        os.pread(self.descriptor, 1, offset)
        return time.perf_counter() - start < CACHED_READ_SECONDS

    def request_ranges(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Start reading each (offset, size) into the page cache, so that the reads are in flight together."""
        for offset, size in ranges if HAS_FADVISE else ():
            os.posix_fadvise(self.descriptor, offset, size, os.POSIX_FADV_WILLNEED)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill a buffer of bytes from `offset`."""
        while (count := os.preadv(self.descriptor, [buffer], offset)) < len(buffer):
            if not count:
                raise EOFError("it was truncated while it was open")
            buffer, offset = buffer[count:], offset + count

    def read_bytes(self, start: int, end: int) -> bytearray:
        self.read_into(memoryview(content := bytearray(end - start)), start)
        return content

    def read_target_table(self, name: str) -> np.ndarray:
        """Read a table that has a TARGETID for each row, with the dtype that fitsio gives it."""
        if (hdu := self.named.get(name)) is None or hdu.header.get("XTENSION") != "BINTABLE" or len(hdu.shape) != 2:
            raise InputError(f"{self.path}: has no table {name}")
        check_table_size(self.path, name, hdu.shape[0], hdu.end - hdu.data_start)
        with translate_read_errors(self.path):
            if (dtype := raw_fits.parse_table_dtype(hdu.header.raw)) is None:
                table = self.fitsio[hdu.index].read(trim_strings=True)
            elif raw_fits.get_stored_dtype(dtype).itemsize != hdu.shape[1]:
                raise ValueError(f"the columns of {name} do not fill its rows")
            else:
                table = raw_fits.decode_rows(self.read_bytes(hdu.data_start, hdu.end), dtype, hdu.shape[0])
        check_targetids(self.path, name, table.dtype)
        return table

    def _read_header(self, offset: int) -> bytes:
        """Return the header at `offset`, or nothing if there is no complete one."""
        raw = os.pread(self.descriptor, raw_fits.BLOCK_BYTES, offset)
        while raw.startswith(b"XTENSION" if offset else b"SIMPLE") and len(raw) <= MAX_HEADER_BYTES:
            if (end := raw_fits.find_card(raw, b"END     ")) >= 0:
                return raw[: (end // raw_fits.BLOCK_BYTES + 1) * raw_fits.BLOCK_BYTES]
            if not (more := os.pread(self.descriptor, 2 * len(raw), offset + len(raw))):
                break
            raw += more
        return b""


@contextmanager
def open_hdus(path: Path) -> Iterator[FitsFile]:
    """Open a complete FITS file, gzipped or not. Raises `InputError` if it is unusable."""
    with ExitStack() as stack:
        with translate_read_errors(path):
            file = FitsFile(path, stack)
        yield file

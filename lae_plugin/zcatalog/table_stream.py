"""FITS tables too large for memory, read and written in chunks.

Rows stay in the file's own encoding and only the columns asked for are converted. That is several times faster than
converting them all, and unedited values stay the same bit for bit.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from astropy.io import fits

from lae_plugin.zcatalog.checksum import DataSum
from redrock_hooks.errors import InputError
from redrock_hooks.io import raw_fits

COPY_BYTES = 2**24

Columns = Mapping[str, tuple[str, str, str]]  # name: (dtype, unit, description)


@dataclass(frozen=True)
class Rows:
    """Rows of a table as stored, whose columns convert when read and when set."""

    raw: np.ndarray
    columns: fits.ColDefs

    def __len__(self) -> int:
        return len(self.raw)

    def __contains__(self, name: str) -> bool:
        return name in (self.raw.dtype.names or ())

    def _get_dtype(self, name: str) -> np.dtype:
        stored, column = self.raw.dtype[name].base, self.columns[name]
        return np.dtype(bool if column.format.format == "L" else f"u{stored.itemsize}" if column.bzero else stored)

    def __getitem__(self, name: str) -> np.ndarray:
        if (dtype := self._get_dtype(name)).kind == "S":
            return np.char.strip(self.raw[name])
        return raw_fits.decode_column(self.raw[name], dtype.newbyteorder("="))

    def set(self, name: str, mask: np.ndarray, values: np.ndarray | float) -> None:
        stored, values = self.raw[name], raw_fits.encode_column(np.asarray(values, self._get_dtype(name)))
        if np.ndim(values) == 2:  # COEFF, whose width follows the templates in use
            stored = stored if stored.ndim == 2 else stored[:, None]
            values = np.pad(values, [(0, 0), (0, stored.shape[1])])[:, : stored.shape[1]]
        stored[mask] = values


@dataclass(frozen=True)
class HduLocation:
    """One HDU of an open file: its header, and the byte offsets of its start, its data and its end."""

    path: Path
    descriptor: int
    header: fits.Header
    start: int
    data: int
    end: int

    def read(self, offset: int, size: int) -> bytes:
        content = os.pread(self.descriptor, size, offset)
        if len(content) < size:
            raise InputError(f"{self.path}: the file is truncated")
        return content

    def iterate_bytes(self) -> Iterator[bytes]:
        for offset in range(self.start, self.end, COPY_BYTES):
            yield self.read(offset, min(COPY_BYTES, self.end - offset))

    def read_rows(self, start: int, stop: int, dtype: np.dtype, data_sum: DataSum | None = None) -> np.ndarray:
        """A writable copy of the leading `dtype.itemsize` bytes of each row. `data_sum` is given the whole rows."""
        width = self.header["NAXIS1"]
        content = self.read(self.data + start * width, (stop - start) * width)
        if data_sum:
            data_sum.update(content)
        return np.frombuffer(content, "u1").reshape(-1, width)[:, : dtype.itemsize].copy().view(dtype)[:, 0]


def get_column_definitions(header: fits.Header) -> fits.ColDefs:
    """The columns that a table's header declares."""
    return fits.BinTableHDU.fromstring(resize_header(header, 0).tostring().encode()).columns


def resize_header(header: fits.Header, row_count: int) -> fits.Header:
    """The header for a table of `row_count` new rows, to which the old checksums do not apply."""
    header = header.copy()
    header["NAXIS2"] = row_count
    for keyword in "CHECKSUM", "DATASUM":
        header.remove(keyword, ignore_missing=True)
    return header


def append_columns(header: fits.Header, columns: Columns) -> fits.Header:
    """The header of a table that has `columns` after its own."""
    header, empty = header.copy(), make_empty_rows(0, columns)
    for column, (_, unit, description) in zip(fits.ColDefs(empty), columns.values(), strict=True):
        header["TFIELDS"] += 1
        number = header["TFIELDS"]
        header[f"TTYPE{number}"] = column.name, description
        header[f"TFORM{number}"] = column.format
        if unit:
            header[f"TUNIT{number}"] = unit
    header["NAXIS1"] += empty.itemsize
    return header


def remove_last_column(header: fits.Header) -> fits.Header:
    header, number = header.copy(), header["TFIELDS"]
    header["NAXIS1"] -= get_column_definitions(header).dtype[-1].itemsize
    header["TFIELDS"] -= 1
    for keyword in [keyword for keyword in header if re.fullmatch(f"T(TYPE|FORM|UNIT){number}", keyword)]:
        del header[keyword]
    return header


def make_empty_rows(row_count: int, columns: Columns) -> np.ndarray:
    return np.zeros(row_count, [(name, ">" + dtype.replace("U", "S")) for name, (dtype, _, _) in columns.items()])


def view_as_bytes(raw: np.ndarray) -> np.ndarray:
    """The same rows without their columns, which numpy would copy one at a time."""
    return raw.view(f"V{raw.itemsize}")


def concatenate_rows(raw: np.ndarray, added: np.ndarray) -> np.ndarray:
    """The bytes of the stored rows `raw`, each followed by its row of `added`, which `make_empty_rows` made."""
    return np.hstack([raw.view("u1").reshape(len(raw), raw.itemsize), raw_fits.encode_rows(added)])

"""One file of a zcatalog: read in its original form, and written with the added columns and the original rows."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
from astropy.io import fits

from lae_plugin.zcatalog import table_stream
from lae_plugin.zcatalog.checksum import DataSum, serialize_header
from lae_plugin.zcatalog.disk_array import DiskArray, ScratchFactory
from lae_plugin.zcatalog.table_stream import Columns, HduLocation, Rows
from redrock_hooks.errors import InputError
from redrock_hooks.io.fits import FITS_MAGIC, open_decompressed, require_file, starts_with, translate_read_errors
from redrock_hooks.io.raw_fits import make_padding

FORMAT_KEYWORD, FORMAT = "LAEZCAT", 2  # format 1 has fewer added columns
CHUNK_ROWS = 2**15
MAX_ROW_BYTES = 4096  # DESI's take about 1,000. With CHUNK_ROWS, this bounds the memory.
ROW_COLUMN = {"ZCAT_ROW": ("i8", "", "Row in the catalog, from 0")}

log = logging.getLogger(__name__)


class CatalogFile:
    """The table `extname` of a file, with the changes of an earlier `rrlae zcat` reverted.

    Attributes
    ----------
    header, columns
        Those of DESI's table.
    added : Columns
        The columns to be appended.
    """

    def __init__(self, path: Path, file: IO[bytes], extname: str, added: Columns) -> None:
        self.path, self.added = path, added
        try:
            with warnings.catch_warnings(action="error"):  # astropy only warns of a truncated file
                self.hdus = _locate_hdus(path, file)
                self._find_tables(extname)
        except InputError:
            raise
        except Exception as error:  # a corrupt header raises many exception types
            raise InputError(f"{path}: cannot be read as FITS: {error}") from error

    def _find_tables(self, extname: str) -> None:
        hdus_by_name = {hdu.header.get("EXTNAME"): hdu for hdu in self.hdus}
        if extname not in hdus_by_name:
            found = ", ".join(filter(None, hdus_by_name)) or "none with a name"
            raise InputError(f"{self.path}: no HDU {extname} (it has {found}); in version 2, name the main file")
        self.table = hdus_by_name[extname]
        self.header = self.table.header
        self.original = hdus_by_name.get("ORIGINAL") if FORMAT_KEYWORD in self.header else None
        names = table_stream.get_column_definitions(self.header).names
        if self.original:
            if self.header[FORMAT_KEYWORD] not in (1, FORMAT):
                raise InputError(f"{self.path}: was written by another version of rrlae zcat; use DESI's catalog")
            self.header = table_stream.remove_last_column(self.original.header)
            self.header["EXTNAME"] = extname
        self.header = table_stream.resize_header(self.header, len(self))
        self.header.tostring()  # rejects illegal cards now rather than at the end
        self.columns = table_stream.get_column_definitions(self.header)
        self.dtype = self.columns.dtype.newbyteorder(">")
        if self.header["PCOUNT"] or self.dtype.itemsize != self.header["NAXIS1"]:
            raise InputError(f"{self.path}: the columns of {extname} are of varying length, or do not fill its rows")
        if self.dtype.itemsize > MAX_ROW_BYTES:
            raise InputError(f"{self.path}: the rows of {extname} are wider than {MAX_ROW_BYTES:,} bytes")
        is_intact = (
            [name for name in names if name not in self.added] == self.columns.names == names[: len(self.columns)]
        )
        if not is_intact:
            raise self._make_edited_error()

    def _make_edited_error(self) -> InputError:
        return InputError(f"{self.path}: has LAE columns, but was edited after rrlae zcat wrote it; use DESI's catalog")

    def __len__(self) -> int:
        return self.table.header["NAXIS2"]

    def iterate_chunks(self, verify: bool = False) -> Iterator[Rows]:
        """Yield DESI's rows, in order. With `verify`, warn if the table does not match its DATASUM."""
        indices, stored_sum = self._read_original_indices(), str(self.table.header.get("DATASUM", "")).strip()
        data_sum = DataSum() if verify and stored_sum else None
        for start in range(0, len(self), CHUNK_ROWS):
            raw = self.table.read_rows(start, min(start + CHUNK_ROWS, len(self)), self.dtype, data_sum)
            if data_sum and start + len(raw) == len(self) and str(data_sum.value) != stored_sum:
                log.warning("%s does not match its DATASUM: it is corrupt, or was edited in place", self.path)
            first, last = np.searchsorted(indices, [start, start + len(raw)])
            if self.original and last > first:
                originals, rows = self.original.read_rows(first, last, self.dtype), indices[first:last] - start
                if (raw["TARGETID"][rows] != originals["TARGETID"]).any():
                    raise self._make_edited_error()
                table_stream.view_as_bytes(raw)[rows] = table_stream.view_as_bytes(originals)
            yield Rows(raw, self.columns)

    def _read_original_indices(self) -> np.ndarray:
        indices = [np.empty(0, int)]
        if self.original:
            row_count, dtype = (
                self.original.header["NAXIS2"],
                np.dtype([("", f"V{self.dtype.itemsize}"), ("row", ">i8")]),
            )
            for start in range(0, row_count, CHUNK_ROWS):
                indices.append(
                    self.original.read_rows(start, min(start + CHUNK_ROWS, row_count), dtype)["row"].astype(int)
                )
        indices_array = np.concatenate(indices)
        if (np.diff(indices_array, prepend=-1, append=len(self)) <= 0).any():
            raise self._make_edited_error()
        return indices_array


class AugmentedFile:
    """A copy of `source` being written: call `write` for each of its chunks, and then `finish`."""

    def __init__(self, source: CatalogFile, header: fits.Header, file: IO[bytes], scratch: IO[bytes]) -> None:
        self.source, self.file, self.row_count = source, file, 0
        self.replaced = DiskArray(scratch, np.dtype(f"V{source.dtype.itemsize + 8}"))
        header = table_stream.append_columns(header, source.added)
        header[FORMAT_KEYWORD] = FORMAT, "Format of the LAE columns and of HDU ORIGINAL"
        self._copy_hdus([hdu for hdu in source.hdus if hdu.start < source.table.start])
        self._start_table(header)

    def save_originals(self, rows: Rows, mask: np.ndarray) -> None:
        """Store the rows of the next chunk that are about to change."""
        indices = table_stream.make_empty_rows(int(mask.sum()), ROW_COLUMN)
        indices["ZCAT_ROW"] = self.row_count + np.flatnonzero(mask)
        self.replaced.append(table_stream.concatenate_rows(table_stream.view_as_bytes(rows.raw)[mask], indices))

    def write(self, rows: Rows, added: np.ndarray) -> None:
        self._write_data(table_stream.concatenate_rows(rows.raw, added))
        self.row_count += len(rows)

    def finish(self) -> None:
        source = self.source
        self._end_table()
        self._copy_hdus([hdu for hdu in source.hdus if hdu.start > source.table.start and hdu is not source.original])
        header = table_stream.append_columns(table_stream.resize_header(source.header, len(self.replaced)), ROW_COLUMN)
        header["EXTNAME"] = "ORIGINAL"
        self._start_table(header)
        for start in range(0, len(self.replaced), CHUNK_ROWS):
            self._write_data(self.replaced.memory_map()[start : start + CHUNK_ROWS])
        self._end_table()

    def _start_table(self, header: fits.Header) -> None:
        self.header, self.header_offset, self.data_sum = header, self.file.tell(), DataSum()
        self.file.write(serialize_header(header, self.data_sum))

    def _write_data(self, rows: np.ndarray) -> None:
        content = rows.reshape(-1).view("u1").data
        self.data_sum.update(content)
        self.file.write(content)

    def _end_table(self) -> None:
        """Pad the data, and write the header again with its checksums."""
        self.file.write(make_padding(self.file.tell()))
        self.file.seek(self.header_offset)
        self.file.write(serialize_header(self.header, self.data_sum))
        self.file.seek(0, os.SEEK_END)

    def _copy_hdus(self, hdus: list[HduLocation]) -> None:
        for hdu in hdus:
            self.file.writelines(hdu.iterate_bytes())


def open_catalog_file(path: Path, stack: ExitStack, scratch: ScratchFactory) -> IO[bytes]:
    """The bytes of a catalog's file, gzipped or not."""
    require_file(path)
    with translate_read_errors(path):
        file = open_decompressed(path, stack, scratch)
    if not starts_with(file, FITS_MAGIC):
        raise InputError(f"{path}: not a FITS file")
    return file


def _locate_hdus(path: Path, file: IO[bytes]) -> list[HduLocation]:
    locations = []
    # astropy closes the file that it is given.
    with fits.open(os.fdopen(os.dup(file.fileno()), "rb"), memmap=False) as hdus:
        for hdu in hdus:
            info = hdu.fileinfo()
            offsets = info["hdrLoc"], info["datLoc"], info["datLoc"] + info["datSpan"]
            locations.append(HduLocation(path, file.fileno(), hdu.header, *offsets))
    return locations

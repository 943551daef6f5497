"""Reading and writing the tables that users save: FITS, ECSV, VOTable, IPAC, MRT and delimited text."""

import csv
import gzip
import re
import warnings
from pathlib import Path

import numpy as np
from astropy.io import ascii, fits
from astropy.table import Column, MaskedColumn, Table

from lae_plugin.common.cells import infer_column, is_missing, parse_numbers
from lae_plugin.common.delimited import read_cells
from redrock_hooks.errors import InputError, UsageError
from redrock_hooks.io.atomic import atomic_path
from redrock_hooks.io.fits import GZIP_MAGIC, require_file, starts_with

FORMATS = {
    ".fits": "fits",
    ".fit": "fits",
    ".fits.gz": "fits",
    ".ecsv": "ascii.ecsv",
    ".vot": "votable",
    ".votable": "votable",
    ".xml": "votable",
    ".csv": "ascii.csv",
}
MAX_FITS_BYTES = 8 * 10**9
MAX_TEXT_BYTES = 10**9  # about ten million rows of a dozen columns


def read_table(path: Path | str, exact_ids: bool = True, extname: str = "") -> Table:
    """Read a table in the format of its suffix; a file with any other suffix is text.

    Parameters
    ----------
    path : path
    exact_ids : bool
        Require any TARGETID column to be complete and unrounded, and convert it to int64.
    extname : str
        The HDU to read if a FITS file has it; otherwise its first table.

    Returns
    -------
    Table
        Column names keep their letter case: look them up with `get_column`, `get_floats` or `get_strings`.

    Raises
    ------
    InputError
        Naming the file and the cause.
    """
    path = Path(path)
    file_format = _get_format(path)
    require_file(path)
    try:
        _check_size(path, file_format)
        with warnings.catch_warnings(action="ignore"):
            table = _read(path, file_format, extname)
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as CSV UTF-8, or name it .fits if it is FITS") from None
    except MemoryError:
        raise InputError(f"{path}: the table does not fit in memory; split it") from None
    except Exception as error:  # astropy raises many exception types for a corrupt file
        raise InputError(f"{path}: cannot read the table: {error}") from error
    table.source_path = path
    if exact_ids and (name := find_column(table, "TARGETID")):
        table[name] = get_targetids(table)
    return table


def get_source_name(table: Table) -> str:
    """The name of `table` in messages: the path from which `read_table` read it."""
    return str(getattr(table, "source_path", "the table"))


def find_column(table: Table, *names: str) -> str | None:
    """The column name that matches the first of `names` present, ignoring letter case and word separators."""
    for name in names:
        if name in table.colnames:
            return name
        matches = [
            column_name for column_name in table.colnames if _normalize_name(column_name) == _normalize_name(name)
        ]
        if len(matches) > 1:
            raise InputError(
                f"{get_source_name(table)}: columns {' and '.join(matches)} could both be {name}; rename one"
            )
        if matches:
            return matches[0]
    return None


def get_column(table: Table, *names: str) -> Column:
    """The first of the columns `names` that the table has, with one value per row. Raises InputError if it has none."""
    name = find_column(table, *names)
    if name is None:
        present = ", ".join(table.colnames[:30]) + (", ..." if len(table.colnames) > 30 else "")
        raise InputError(f"{get_source_name(table)}: no column {' or '.join(names)}; it has {present}")
    if not isinstance(table[name], Column) or table[name].ndim != 1:
        raise InputError(f"{get_source_name(table)}: column {name} must hold one scalar per row")
    return table[name]


def get_strings(table: Table, *names: str) -> np.ndarray:
    """A column as stripped strings, empty where masked."""
    values = get_column(table, *names)
    return np.where(np.ma.getmaskarray(values), "", np.char.strip(np.asarray(values).astype(str)))


def get_floats(table: Table, *names: str) -> np.ndarray:
    """A column as float64, NaN where it is masked, empty or n/a. Any other text is an InputError."""
    values = get_column(table, *names)
    if values.dtype.kind in "biuf":
        with np.errstate(invalid="ignore"):  # a corrupt file can hold signalling NaNs
            return np.where(np.ma.getmaskarray(values), np.nan, np.asarray(values, float))
    return parse_floats(get_strings(table, *names), f"{get_source_name(table)}: column {values.name}")


def parse_floats(cells: np.ndarray, context: str) -> np.ndarray:
    """Strings as float64, NaN where missing. Anything else is an InputError that starts with `context`."""
    try:
        return parse_numbers(np.where(is_missing(cells), "nan", cells))
    except ValueError as error:
        raise InputError(f"{context}, {error}") from None


def get_output_format(path: Path | str) -> str:
    """Astropy's name for the format of the suffix of `path`. Raises UsageError if there is none."""
    if file_format := _get_format(Path(path)):
        return file_format
    raise UsageError(f"{path}: the name of a table must end in one of {', '.join(FORMATS)}")


def write_table(table: Table, path: Path | str) -> None:
    """Write `table` atomically, in the format of the suffix of `path`."""
    file_format = get_output_format(path)
    try:
        with atomic_path(Path(path)) as partial, warnings.catch_warnings(action="ignore"):
            if file_format.startswith("ascii"):
                _write_text(table, partial, file_format)
            elif file_format == "fits":
                _write_fits(table, partial)
            else:
                table.write(str(partial), format=file_format)
    except (TypeError, ValueError) as error:
        raise InputError(f"{path}: this format cannot hold the table ({error}); try .ecsv") from error


def _get_format(path: Path) -> str | None:
    return next((name for suffix, name in FORMATS.items() if path.name.lower().endswith(suffix)), None)


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


def _check_size(path: Path, file_format: str | None) -> None:
    """Astropy decompresses gzip under any name, so the limit applies to the uncompressed size."""
    limit = MAX_FITS_BYTES if file_format == "fits" else MAX_TEXT_BYTES
    size = path.stat().st_size
    with path.open("rb") as file:
        is_gzipped = starts_with(file, GZIP_MAGIC)
    if is_gzipped and file_format != "fits":
        raise ValueError("it is compressed; decompress it with gunzip")
    if is_gzipped and size <= limit:
        with gzip.open(path) as stream:
            size = stream.seek(limit + 1)
    if size > limit:
        raise ValueError(f"it is larger than the limit of {limit / 1e9:g} GB for this format; split it")


def _read(path: Path, file_format: str | None, extname: str) -> Table:
    if file_format == "fits":
        return _read_fits(path, extname)
    if file_format == "votable":
        if re.search(rb"STREAM\b[^<>]*\bhref", path.read_bytes()):
            raise ValueError("it only links to its data; save it with the data inside")
        return Table.read(path, format="votable", use_names_over_ids=True)
    lines = path.read_text(encoding="utf-8-sig").rstrip("\n").split("\n")
    if file_format == "ascii.ecsv":
        return Table.read(lines, format=file_format)
    if any(line.startswith("Byte-by-byte Description") for line in lines[:1000]):
        return Table.read(lines, format="ascii.mrt", guess=False)
    if path.suffix.lower() in (".tbl", ".ipac") and lines[0].startswith(("|", "\\")):
        return Table.read(lines, format="ascii.ipac", guess=False)
    columns, delimiter = read_cells(lines)
    return Table({name: infer_column(name, cells, delimiter == ";") for name, cells in columns.items()}, copy=False)


def _read_fits(path: Path, extname: str) -> Table:
    with fits.open(path, memmap=False, character_as_bytes=True) as hdus:
        candidates = [hdus[extname]] if extname and extname in hdus else hdus
        hdu = next((hdu for hdu in candidates if isinstance(hdu, fits.BinTableHDU | fits.TableHDU)), None)
        if hdu is None:
            raise ValueError("none of its HDUs is a table")
        table = Table.read(hdu, format="fits", mask_invalid=False)
        for logical in (field.name for field in hdu.columns if field.format.endswith("L")):
            if (undefined := np.asarray(hdu.data)[logical] == 0).any():  # astropy reads these as false
                table[logical] = MaskedColumn(table[logical], mask=undefined)
    for key in "CHECKSUM", "DATASUM":  # they would be wrong for any table made from this one
        table.meta.pop(key, None)
    table.convert_bytestring_to_unicode()
    return table


def _write_text(table: Table, path: Path, file_format: str) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        if table.columns[0].dtype.kind in "SU" and np.char.startswith(get_strings(table, table.colnames[0]), "#").any():
            writer = ascii.get_writer(ascii.Ecsv if file_format == "ascii.ecsv" else ascii.Csv, fast_writer=False)
            writer.data.splitter.quoting = csv.QUOTE_ALL  # or such a row would be read back as a comment
            file.writelines(f"{line}\n" for line in writer.write(table.copy()))
        else:
            table.write(file, format=file_format)


def _write_fits(table: Table, path: Path) -> None:
    table = table.copy(copy_data=False)
    table.convert_unicode_to_bytestring()  # as UTF-8, where the FITS writer would insist on ASCII
    for name in table.colnames:
        if np.ma.is_masked(table[name]) and table[name].dtype == bool:  # astropy writes masked values as true
            table[name] = MaskedColumn(table[name], dtype=np.int16, fill_value=-99)
    table.write(str(path), format="fits")


def get_targetids(table: Table) -> np.ndarray:
    """TARGETID as int64. It has 17 digits, and a spreadsheet or a float keeps 15: a rounded one is an InputError."""
    values = get_column(table, name := "TARGETID")
    context = f"{get_source_name(table)}: column {name}"
    advice = "as a spreadsheet does to long numbers; import the column as text"
    if values.dtype.kind in "iu" and not np.ma.is_masked(values):
        ids = np.asarray(values, np.int64)
    else:
        approximate = get_floats(table, name)
        if not np.isfinite(approximate).all():
            raise InputError(f"{context} has no value in row {np.argmin(np.isfinite(approximate)) + 1}")
        try:
            ids = np.array([int(cell.removesuffix(".0")) for cell in get_strings(table, name)], np.int64)
        except (ValueError, OverflowError):
            raise InputError(f"{context} holds rounded numbers, such as {approximate.max():.6G}, {advice}") from None
    long_ids = ids[ids >= 10**16]
    if not (long_ids % 100).any() and len(np.unique(long_ids)) >= 3:
        raise InputError(f"{context} was rounded to 15 digits, such as {long_ids[0]}, {advice}")
    return ids

"""Opening and making FITS files so that corruption and a full disk are always detected.

cfitsio reads a truncated file as one with fewer HDUs, and can drop a write error. So reading checks
the length, and new files are made in memory and written by Python.
"""

import gzip
import os
import shutil
import stat
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import fitsio
import numpy as np

from redrock_hooks.errors import InputError

MAX_ROWS = 1_000_000  # of a coadd or redrock file; DESI's largest hold tens of thousands
MAX_BYTES = 2 << 30  # of what is held in memory whole: a table, or a redrock or model file
FITS_MAGIC, GZIP_MAGIC = b"SIMPLE", b"\x1f\x8b"
# What fitsio and gzip raise on a corrupt file.
_READ_ERRORS = OSError, EOFError, ValueError, LookupError, TypeError, RuntimeError, AssertionError, zlib.error, Warning


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Turn whatever fitsio raises on a corrupt file into an `InputError` that names `path`."""
    try:
        yield
    except _READ_ERRORS as error:
        cause = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
        raise InputError(f"{path}: cannot be read: {cause}") from error


@contextmanager
def open_fits(path: Path) -> Iterator[tuple[fitsio.FITS, IO[bytes]]]:
    """Open a complete FITS file, gzipped or not; yield its HDUs and its uncompressed bytes as a stream."""
    with ExitStack() as stack:
        with translate_read_errors(path):
            stream, _ = open_stream(path, stack)
            hdus = open_fitsio(path, stream, stack)
        yield hdus, stream


def open_stream(path: Path, stack: ExitStack) -> tuple[IO[bytes], bool]:
    """Return the uncompressed bytes of a FITS file as a stream, and whether the file is gzipped."""
    scratch_files = []

    def open_scratch() -> IO[bytes]:
        scratch_files.append(stack.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
        return scratch_files[0]

    stream = open_decompressed(path, stack, open_scratch)
    if not starts_with(stream, FITS_MAGIC):
        raise InputError(f"{path}: {'not a FITS file' if os.fstat(stream.fileno()).st_size else 'the file is empty'}")
    return stream, bool(scratch_files)


def open_fitsio(path: Path, stream: IO[bytes], stack: ExitStack) -> fitsio.FITS:
    """Open a stream from `open_stream` with cfitsio, and check that the file is complete."""
    # By descriptor, as cfitsio reads brackets in a name as a filter.
    hdus, size = stack.enter_context(fitsio.FITS(f"/dev/fd/{stream.fileno()}")), os.fstat(stream.fileno()).st_size
    stack.callback(_discard_messages, hdus)
    if hdus[len(hdus) - 1].get_offsets()["data_end"] != size:
        raise InputError(f"{path}: truncated or corrupt: its HDUs do not add up to its {size} bytes")
    return hdus


def _discard_messages(hdus: fitsio.FITS) -> None:
    """cfitsio adds its messages about a corrupt card to its next error, which can fail another file: flush them."""
    with suppress(*_READ_ERRORS):
        hdus.movabs_ext(-2)


def starts_with(stream: IO[bytes], magic: bytes) -> bool:
    """Whether the file begins with these bytes, at any stream position."""
    return os.pread(stream.fileno(), len(magic), 0) == magic


def open_decompressed(path: Path, stack: ExitStack, scratch: Callable[[], IO[bytes]]) -> IO[bytes]:
    """Open a FITS file. A gzipped one is decompressed whole into `scratch()`, as its checksum is at the end."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a named pipe would block
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise InputError(f"{path}: not a file")
    os.set_blocking(descriptor, True)
    stream = stack.enter_context(os.fdopen(descriptor, "rb"))
    if not starts_with(stream, GZIP_MAGIC):
        return stream
    # cfitsio would hold all of it in memory, and does not check that it is complete.
    decompressed = scratch()
    with gzip.open(stream) as compressed:
        decompressed.write(start := compressed.read(len(FITS_MAGIC)))
        if start == FITS_MAGIC:
            shutil.copyfileobj(compressed, decompressed, 1 << 20)
    decompressed.seek(0)
    return decompressed


def read_target_table(path: Path, hdus: fitsio.FITS, name: str, columns: list[str] | None = None) -> np.ndarray:
    """Read a table that has a TARGETID for each row."""
    if name not in hdus or hdus[name].get_exttype() != "BINARY_TBL":
        raise InputError(f"{path}: has no table {name}")
    with translate_read_errors(path):
        offsets = hdus[name].get_offsets()
        check_table_size(path, name, hdus[name].get_nrows(), offsets["data_end"] - offsets["data_start"])
        has_targetid = "TARGETID" in hdus[name].get_colnames()
        table = hdus[name].read(columns=columns if has_targetid else None, trim_strings=True)
    check_targetids(path, name, table.dtype)
    return table


def check_table_size(path: Path, name: str, row_count: int, byte_count: int) -> None:
    if row_count > MAX_ROWS or byte_count > MAX_BYTES:
        raise InputError(f"{path}: {name} has more than {MAX_ROWS:,} rows or {MAX_BYTES >> 30} GB")


def check_targetids(path: Path, name: str, dtype: np.dtype) -> None:
    if "TARGETID" not in (dtype.names or ()):
        raise InputError(f"{path}: {name} has no column TARGETID")
    if dtype["TARGETID"].kind not in "iu":
        raise InputError(f"{path}: TARGETID of {name} is not one integer per row")


@contextmanager
def create_fits_in_memory(content: bytearray) -> Iterator[fitsio.FITS]:
    """Yield an empty FITS file in memory, and append its bytes to `content` at the end."""
    with fitsio.FITS("mem://", "rw") as hdus:
        yield hdus
        content += hdus.read_raw()


def make_header_records(cards: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Convert cards, each a value or a (value, comment), to the form that fitsio writes."""
    pairs = {name: card if isinstance(card, tuple) else (card, "") for name, card in cards.items()}
    return [{"name": name, "value": value, "comment": comment} for name, (value, comment) in pairs.items()]


def require_file(path: Path) -> None:
    """Raise `InputError` unless `path` is a file."""
    if not path.is_file():
        raise InputError(f"{path}: {'a directory, not a file' if path.is_dir() else 'no such file'}")

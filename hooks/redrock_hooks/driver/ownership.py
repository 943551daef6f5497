"""Telling the outputs of an earlier run, which a run may replace, from all other files."""

from pathlib import Path

from redrock_hooks.errors import InputError, UsageError
from redrock_hooks.io.fits import FITS_MAGIC, translate_read_errors
from redrock_hooks.io.hdus import Header, open_hdus
from redrock_hooks.io.redrock import WRITER_KEYWORD

WRITER = "run"


def make_overwrite_error(path: Path, owner: str = "") -> UsageError:
    return UsageError(f"the output would overwrite {owner}{path}, which no run wrote: choose another directory")


def read_own_sidecar_header(path: Path) -> Header:
    """Return the primary header, or an empty one if the file is truncated. Raises `UsageError` if no run wrote it."""
    try:
        with open_hdus(path) as file:
            if "STAMP" not in file.hdus[0].header:
                raise make_overwrite_error(path)
            return file.hdus[0].header if len(file.hdus) > 1 else Header(b"")
    except InputError:
        if path.is_file():
            with translate_read_errors(path), path.open("rb") as stream:
                if FITS_MAGIC.startswith(stream.read(len(FITS_MAGIC))):
                    return Header(b"")
        raise make_overwrite_error(path) from None


def check_own_redrock_file(path: Path, sidecar_header: Header | None) -> None:
    """Raise `UsageError` unless a run wrote this redrock or model file. `sidecar_header` is None without a sidecar."""
    try:
        with open_hdus(path) as file:
            hdus = file.named
    except InputError:
        hdus = {}
    if "REDSHIFTS" not in hdus:
        is_own = sidecar_header is not None  # corrupt, so only the sidecar can tell
    elif "ORIGINAL" not in hdus:
        raise make_overwrite_error(path, "Redrock's own ")
    else:
        is_format_1 = bool(sidecar_header and "COADDID" not in sidecar_header)  # which had no WRITER_KEYWORD
        is_own = is_format_1 or hdus["ORIGINAL"].header.get(WRITER_KEYWORD) == WRITER
    if not is_own:
        raise make_overwrite_error(path)

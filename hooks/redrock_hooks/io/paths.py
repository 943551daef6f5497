"""DESI's file names, and the checks on an output directory."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from redrock_hooks.errors import UsageError

_PIXEL_LABEL = r"(?P<survey>[a-z]\w*)-(?P<program>[a-z]\w*)-(\d+)"
# The part of a file name between its prefix and ".fits", for each grouping of spectra (SPGRP).
LABEL_PATTERNS = {
    "perexp": r"\d-(?P<tile>\d+)-exp(\d+)",
    "cumulative": r"\d-(?P<tile>\d+)-thru(\d+)",
    "pernight": r"\d-(?P<tile>\d+)-(\d+)",
    "uniqpix": _PIXEL_LABEL,
    "healpix": _PIXEL_LABEL,
}


def get_label(path: Path) -> str:
    """Return the part of the name that a coadd's files have in common: ``main-dark-9000``, ``4-80613-thru20210324``."""
    return path.name.partition(".")[0].partition("-")[2]


def match_label(path: Path) -> re.Match[str] | None:
    """Match a file's label against `LABEL_PATTERNS`; None if it is not a DESI name."""
    return next(filter(None, (re.fullmatch(pattern, get_label(path)) for pattern in LABEL_PATTERNS.values())), None)


def reject_daily_production(output: Path, resolve: Callable[[Path], Path] = Path.resolve) -> None:
    """Raise `UsageError` for an output inside the production that feeds DESI's targeting ledger."""
    redux = os.environ.get("DESI_SPECTRO_REDUX")
    if redux and resolve(output).is_relative_to(resolve(Path(redux, "daily").absolute())):
        raise UsageError(f"{output} is in the daily production, whose redshifts decide what DESI observes again")


def check_output_directory(directory: Path) -> None:
    """Reject a directory in the daily production, or one whose name a FITS header cannot hold."""
    reject_daily_production(directory := directory.resolve())
    if not (str(directory).isascii() and str(directory).isprintable()):
        raise UsageError(f"{directory} has characters that are not ASCII, and FITS headers must name a template in it")
    if not next(parent for parent in (directory, *directory.parents) if parent.exists()).is_dir():
        raise UsageError(f"{directory} is not a directory")


def replace_prefix(path: Path, prefix: str) -> str:
    """Return the name of the `prefix` file that goes with `path`: ``coadd-x.fits.gz`` has ``PREFIX-x.fits``."""
    stem = re.sub(r"^(coadd|spectra|redrock)-|(\.fits)?(\.gz)?$", "", path.name)
    return f"{prefix}-{stem}.fits"


def find_related_file(path: Path, prefix: str) -> Path | None:
    """Return the `prefix` file ("redrock", "emline", ...) beside `path`, gzipped or not, if there is one."""
    name = replace_prefix(path, prefix)
    return next((found for end in ("", ".gz") if os.path.lexists(found := path.with_name(name + end))), None)

"""Sidecars: a plugin's table, with cards that name the files from which it was made."""

import functools
import os
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from redrock_hooks.hookspecs import Cards, Result
from redrock_hooks.io import raw_fits
from redrock_hooks.io.fits import create_fits_in_memory, make_header_records

# Copied from the coadd into each sidecar: what a redshift catalog joins on.
GROUP_KEYWORDS = (
    *("SURVEY", "PROGRAM", "FAPRGRM", "SPGRP", "SPGRPVAL"),
    *("HPXPIXEL", "HPXNSIDE", "UNIQPIX", "TILEID", "PETAL", "NIGHT", "EXPID"),
)


def serialize_sidecar(name: str, result: Result, cards: Cards, file_cards: Cards | None = None) -> bytes:
    """Return a FITS file with a plugin's table as the HDU `name`, and the cards in its header and the primary one.

    `cards` are the same for every file of a run. `file_cards` are not, and have no comments.
    """
    table = result.table
    items = tuple((key, _escape_card(card)) for key, card in cards.items())
    metadata = tuple(tuple(result.columns.get(column, ("", ""))) for column in table.dtype.names or ())
    primary, extension = _make_headers(name, table.dtype, metadata, items)
    values = {key: _escape_card(value) for key, value in (file_cards or {}).items()}
    headers = raw_fits.update_cards(primary, values), raw_fits.update_cards(extension, values | {"NAXIS2": len(table)})
    rows = raw_fits.encode_rows(table)
    return b"".join([*map(raw_fits.join_cards, headers), rows.tobytes(), raw_fits.make_padding(rows.size)])


@functools.lru_cache(maxsize=8)
def _make_headers(
    name: str, dtype: np.dtype, metadata: tuple[tuple[str, ...], ...], items: tuple[tuple[str, Any], ...]
) -> tuple[list[bytes], list[bytes]]:
    """Return the cards of a sidecar's two headers. `metadata` has each column's unit and description."""
    cards = {**dict(items), "LONGSTRN": "OGIP 1.0"}
    comments = {f"TCOMM{number}": text for number, (_, text) in enumerate(metadata, 1) if text}
    stored = raw_fits.get_stored_dtype(dtype)
    with create_fits_in_memory(content := bytearray()) as hdus:
        hdus.write(None, header=make_header_records(cards))
        units = [unit for unit, _ in metadata]
        hdus.write(np.zeros(1, stored), extname=name.upper(), units=units, header=make_header_records(cards | comments))
        offset = hdus[1].get_offsets()["header_start"]
    return raw_fits.split_cards(bytes(content[:offset])), raw_fits.split_cards(bytes(content[offset:]))


def make_provenance_cards(header: Mapping[str, Any], coadds: Sequence[tuple[Path, str]], redrock: Path | None) -> Cards:
    """Return the cards by which a sidecar names its spectra, and the redrock file beside it.

    `header` is the first coadd's, and `coadds` has each one's resolved path and `format_file_version`.
    """
    return {
        **{keyword: value for keyword in GROUP_KEYWORDS if (value := header.get(keyword)) is not None},
        "COADD": ":".join(quote(os.fsencode(path), safe="/ +,=@") for path, _ in coadds),
        "COADDID": " ".join(version for _, version in coadds),
        "REDROCK": quote(redrock.name) if redrock else "",
    }


def parse_coadd_paths(header: Mapping) -> list[Path]:
    """Return the paths in a sidecar's card COADD."""
    return [Path(unquote(text, errors="surrogateescape")) for text in str(header.get("COADD") or "").split(":")]


def find_changed_coadds(sidecar: Path, header: Mapping) -> list[Path]:
    """Return the coadds whose size or modification time has changed since the sidecar was made, but not moved ones."""
    changed, versions = [], str(header.get("COADDID") or "").split()
    for index, coadd in enumerate(parse_coadd_paths(header) if header.get("COADD") else []):
        with suppress(OSError, ValueError):
            status = coadd.stat()
            if versions:
                is_changed = [format_file_version(status)] != versions[index : index + 1]
            else:  # a sidecar of format 1
                is_changed = status.st_mtime > sidecar.stat().st_mtime
            if is_changed:
                changed.append(coadd)
    return changed


def format_file_version(status: os.stat_result) -> str:
    """Return what distinguishes versions of a file without reading it."""
    return f"{status.st_size}:{status.st_mtime_ns}"


def resolve_source_files(sidecar: Path, header: Mapping) -> tuple[list[Path], Path | None]:
    """Return the coadds, and the overridden redrock file or None, of the sidecar with this header.

    A file or link beside the sidecar substitutes for a coadd of that name that has moved, unless two share the name.
    """
    coadds = parse_coadd_paths(header)
    names = Counter(coadd.name for coadd in coadds)

    def locate_coadd(coadd: Path) -> Path:
        beside = sidecar.parent / coadd.name
        return beside if not coadd.is_file() and names[coadd.name] == 1 and beside.is_file() else coadd

    redrock = unquote(header.get("REDROCK") or "", errors="surrogateescape")
    return [locate_coadd(coadd) for coadd in coadds], sidecar.with_name(redrock) if redrock else None


def _escape_card(card: Any) -> Any:
    """Percent-encode the characters that a FITS header cannot hold."""
    if isinstance(card, tuple):
        return tuple(map(_escape_card, card))
    return quote(os.fsencode(card), safe=string.punctuation + " ") if isinstance(card, str | Path) else card

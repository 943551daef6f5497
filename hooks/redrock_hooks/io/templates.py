"""Redrock templates as files, and the TEMNAMnn, TEMVERnn and TEMFILnn cards that list them."""

import functools
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from redrock_hooks.hookspecs import Template
from redrock_hooks.io import raw_fits
from redrock_hooks.io.atomic import write_atomically
from redrock_hooks.io.fits import create_fits_in_memory, make_header_records
from redrock_hooks.io.hdus import Header

_CARD_PREFIXES = "TEMNAM", "TEMVER", "TEMFIL"
_NAME_KEYWORD = re.compile(r"TEMNAM\d\d")


@dataclass(frozen=True)
class TemplateFile:
    """A template as a header lists it. `name` is SPECTYPE or SPECTYPE:::SUBTYPE; old headers lack `path`."""

    name: str
    version: str | None
    path: Path | None

    @property
    def is_from_plugin(self) -> bool:
        """Redrock lists its own templates by file name, and the host lists the plugins' by absolute path."""
        return self.path is not None and self.path.is_absolute()


def list_templates(header: Mapping[str, Any]) -> dict[int, TemplateFile]:
    """Return the templates that a fitsio or astropy header lists, by their number nn."""
    templates = {}
    for number in (keyword[-2:] for keyword in header if _NAME_KEYWORD.fullmatch(keyword or "")):
        values = (header.get(prefix + number) for prefix in _CARD_PREFIXES)
        name, version, path = (None if value is None else str(value).strip() for value in values)
        templates[int(number)] = TemplateFile(name or "", version, Path(path) if path else None)
    return templates


def make_template_cards(templates: Iterable[TemplateFile], first_number: int = 0) -> dict[str, str]:
    """Return the cards that list `templates`, numbered from `first_number`."""
    return {
        f"{prefix}{number:02d}": str(value)
        for number, template in enumerate(templates, first_number)
        for prefix, value in zip(_CARD_PREFIXES, (template.name, template.version, template.path), strict=True)
        if value is not None
    }


def replace_plugin_templates(header: Header, primary: Header, templates: Sequence[TemplateFile]) -> bytes:
    """Return `header` with `templates` listed in place of those of earlier plugins.

    prospect reads the list from REDSHIFTS, where DR1 and DR2 have none, so a header without one also gets the `primary`
    header's.
    """
    listed = list_templates(header)
    stale = {number for number, template in listed.items() if template.is_from_plugin}
    if not templates and not stale:
        return header.raw
    if templates and listed.keys() == stale:
        templates = [*(each for each in list_templates(primary).values() if not each.is_from_plugin), *templates]
    stale_keywords = {f"{prefix}{number:02d}" for prefix in _CARD_PREFIXES for number in stale}
    added = make_template_cards(templates, max(listed.keys() - stale, default=-1) + 1)
    cards = raw_fits.remove_cards(raw_fits.split_cards(header.raw), stale_keywords)
    return raw_fits.join_cards(raw_fits.update_cards(cards, added))


def write_template(directory: Path, plugin_name: str, template: Template, subtype: str) -> TemplateFile:
    """Write a template into a resolved directory, unless it is there. The name has a checksum, so no file changes."""
    content, digest = _serialize_template(template, subtype)
    path = directory / f"template-{plugin_name}-{digest}.fits"  # not rrtemplate-*, which stock Redrock would fit with
    try:
        is_written = path.stat().st_size == len(content)
    except FileNotFoundError:
        is_written = False
    if not is_written:
        write_atomically(path, content)
    return TemplateFile(make_template_name(template.spectype, subtype), template.version, path)


def make_template_name(spectype: str, subtype: str) -> str:
    """Return the value of TEMNAMnn for the rows with this SPECTYPE and SUBTYPE."""
    return f"{spectype}:::{subtype}" if subtype else spectype


@functools.lru_cache(maxsize=8)
def _serialize_template(template: Template, subtype: str) -> tuple[bytes, str]:
    wave = np.asarray(template.wave, "f8")
    cards = {
        "CRVAL1": (wave[0], "[Angstrom] Rest wavelength of the first pixel"),
        "CDELT1": ((wave[-1] - wave[0]) / (wave.size - 1), "[Angstrom]"),
        "RRTYPE": template.spectype,
        "RRSUBTYP": subtype,
        "RRMETHOD": "PCA",
        "RRIGM": "None",
        "VERSION": template.version,
    }
    with create_fits_in_memory(content := bytearray()) as hdus:
        hdus.write(np.atleast_2d(template.basis), extname="BASIS_VECTORS", header=make_header_records(cards))
        hdus.write(np.asarray(template.redshifts, "f8"), extname="REDSHIFTS")
    return bytes(content), hashlib.sha256(content).hexdigest()[:10]

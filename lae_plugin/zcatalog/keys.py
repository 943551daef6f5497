"""Which coadd a zcatalog's row came from. TARGETID alone does not say: it recurs across surveys, programs and tiles."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from redrock_hooks.errors import InputError
from redrock_hooks.io.paths import LABEL_PATTERNS, get_label

# The columns that name a row's coadd in each grouping (SPGRP). The first that a catalog has applies: a per-exposure
# catalog has NIGHT too, and one by UNIQPIX has HEALPIX too.
KEY_COLUMNS = {
    "perexp": ("TILEID", "EXPID"),
    "cumulative": ("TILEID", "LASTNIGHT"),
    "pernight": ("TILEID", "NIGHT"),
    "uniqpix": ("SURVEY", "PROGRAM", "UNIQPIX"),
    "healpix": ("SURVEY", "PROGRAM", "HEALPIX"),
}
# A group of selected exposures, such as 1x_depth, 4x_depth or lowspeed, numbers its coadds of a tile in SPGRPVAL.
SUBSET_COLUMNS = "TILEID", "SPGRPVAL"
# The keywords of a coadd that hold the same values under another name.
KEYWORDS = {"HEALPIX": "HPXPIXEL", "LASTNIGHT": "NIGHT"}

Key = tuple[bytes | int, ...]


class Grouping:
    """The columns by which one catalog identifies its coadds.

    Attributes
    ----------
    fixed : dict
        SURVEY and PROGRAM, where the catalog has one value for all rows and no column.
    """

    def __init__(self, path: Path, header: Mapping[str, Any], columns: set[str]) -> None:
        self.name = _find_group(path, header, columns)
        self.columns = KEY_COLUMNS.get(self.name, SUBSET_COLUMNS)
        # The early data release names a subset 1xsubset2, and desispec now names it 1x_depth-2.
        subset_names = re.escape(f"{self.name}-"), re.escape(f"{self.name.removesuffix('_depth')}subset")
        self.label_pattern = LABEL_PATTERNS.get(self.name, rf"\d-(\d+)-(?:{'|'.join(subset_names)})(\d+)")
        name_match = re.match(r"zpix-(?P<SURVEY>\w+)-(?P<PROGRAM>\w+)", path.name)
        self.fixed = {}
        for name in set(self.columns) - columns:
            if not (value := header.get(name) or (name_match and name_match[name])):
                raise InputError(f"{path}: {name} is neither a column nor a keyword of HDU ZCATALOG")
            self.fixed[name] = _normalize(value)

    def get_file_key(self, path: Path, header: Mapping[str, Any] | None = None) -> Key | None:
        """The key of a file, from its name or else its header; None if it is not of this catalog."""
        if match := re.fullmatch(self.label_pattern, get_label(path)):
            values = list(match.groups())
        elif header and header.get("SPGRP", self.name) == self.name:
            values = [header.get(KEYWORDS.get(name, name), "") for name in self.columns]
        else:
            return None
        key = tuple(map(_normalize, values))
        return key if self.fixed.items() <= dict(zip(self.columns, key, strict=True)).items() else None

    def get_coadd_indices(self, rows: Any, coadd_indices: Mapping[Key, int]) -> np.ndarray:
        """`coadd_indices[key]` for each row, or -1."""
        row_count = len(rows["TARGETID"])
        parts = [np.full(row_count, self.fixed[name]) if name in self.fixed else rows[name] for name in self.columns]
        starts = np.flatnonzero(np.r_[True, np.any([part[1:] != part[:-1] for part in parts], axis=0)][:row_count])
        keys = zip(*(part[starts].tolist() for part in parts), strict=True)
        return np.repeat(np.array([coadd_indices.get(key, -1) for key in keys], int), np.diff(starts, append=row_count))


def _find_group(path: Path, header: Mapping[str, Any], columns: set[str]) -> str:
    """The catalog's SPGRP. Older catalogs lack the keyword, and those of a subset may also have LASTNIGHT."""
    name_match = re.match(r"ztile-.*-(\dx_depth|lowspeed)\b", path.name)
    declared = str(header.get("SPGRP") or (name_match[1] if name_match else ""))
    if declared and declared not in KEY_COLUMNS and set(SUBSET_COLUMNS) <= columns:
        return declared
    candidates = [name for name, keys in KEY_COLUMNS.items() if set(keys) <= columns | {"SURVEY", "PROGRAM"}]
    if not candidates:
        raise InputError(
            f"{path}: cannot tell which coadd a row came from: no column HEALPIX or UNIQPIX, "
            "nor TILEID with LASTNIGHT, NIGHT or EXPID, nor TILEID and SPGRPVAL with a keyword SPGRP"
        )
    return declared if declared == "pernight" and declared in candidates else candidates[0]


def _normalize(value: object) -> bytes | int:
    text = str(value).strip()
    return int(text) if text.isdecimal() else text.encode()

"""Selecting a production's files by survey, program, tile or target."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from redrock_hooks.driver.lookups import Lookups
from redrock_hooks.errors import InputError
from redrock_hooks.io.fits import open_fits, translate_read_errors
from redrock_hooks.io.hdus import FitsFile, open_hdus
from redrock_hooks.io.paths import match_label

# In the header of a tile's FIBERMAP, PROGRAM is the observer's description and FAPRGRM the fiber assignment's.
HEADER_KEYWORDS = {"survey": ["SURVEY"], "program": ["PROGRAM", "FAPRGRM"], "tile": ["TILEID"]}
TILE_TABLE = "TILE_COMPLETENESS"
Properties = Mapping[str, list[Any]]  # the known values of "survey", "program" or "tile"


@dataclass(frozen=True)
class Filters:
    """Which files to process; an empty filter matches all. `targetids` matches each file with one of them."""

    surveys: Sequence[str] = ()
    programs: Sequence[str] = ()
    tiles: Sequence[int] = ()
    targetids: Sequence[int] = ()

    def matches(self, coadd: Path, lookups: Lookups) -> bool:
        """Whether the file passes. It is opened only if necessary.

        Raises `InputError` if a filter needs the file's survey or program, and that is not recorded.
        """
        requested = {"tile": self.tiles, "survey": self.surveys, "program": self.programs}
        unchecked = {key: _normalize(values) for key, values in requested.items() if len(values)}
        with ExitStack() as stack:
            open_file = functools.cache(lambda: stack.enter_context(open_hdus(coadd)))
            sources = _find_properties(coadd, lookups, open_file)
            while unchecked:
                if (properties := next(sources, None)) is None:
                    raise InputError(
                        f"{coadd}: cannot tell its {' and '.join(unchecked)} from its name, its headers, or a "
                        "tiles-SPECPROD.fits at the top of its production"
                    )
                for key in [key for key in unchecked if properties.get(key)]:
                    if unchecked.pop(key).isdisjoint(_normalize(properties[key])):
                        return False
            if not len(self.targetids):
                return True
            return bool(np.isin(open_file().read_target_table("FIBERMAP")["TARGETID"], self.targetids).any())


def _normalize(values: Sequence[Any]) -> set[str]:
    return {str(value).strip().lower() for value in values}


def _find_properties(coadd: Path, lookups: Lookups, open_file: Callable[[], FitsFile]) -> Iterator[Properties]:
    """Yield what the name, the production's table of tiles and the headers record, the cheapest first."""
    named = match.groupdict() if (match := match_label(coadd)) else {}
    if named:
        yield {"tile": ["none"]} | {key: [value] for key, value in named.items()}
    if "tile" in named:
        yield _look_up_tile(coadd, named["tile"], lookups)
    file = open_file()
    yield {"tile": ["none"]} | _read_properties(file.hdus[0].header)
    yield _look_up_tile(coadd, file.hdus[0].header.get("TILEID"), lookups)
    if "FIBERMAP" in file.named:
        yield _read_properties(file.named["FIBERMAP"].header)


def _read_properties(header: Mapping[str, Any]) -> dict[str, list[Any]]:
    properties = {key: [header[name] for name in names if header.get(name)] for key, names in HEADER_KEYWORDS.items()}
    return {key: values for key, values in properties.items() if values}


def _look_up_tile(coadd: Path, tileid: Any, lookups: Lookups) -> Properties:
    """The coadd may be a link into its production, as in a mirror."""
    for path in (lookups.resolve(coadd) if is_resolved else coadd for is_resolved in (False, True)):
        for production in (parent.parent for parent in path.parents if parent.name == "tiles"):
            names = [name for name in lookups.list_names(production) if re.fullmatch(r"tiles-.*\.fits", name)]
            for name in sorted(names, key=lambda name: (name != f"tiles-{production.name}.fits", name)):
                if properties := _read_tile_table(production / name, lookups).get(str(tileid)):
                    return properties
    return {}


@functools.lru_cache(maxsize=8)
def _read_tile_table(path: Path, lookups: Lookups) -> dict[str, Properties]:
    """Return the properties by TILEID. `lookups` limits the cache to one run."""
    with open_fits(path) as (hdus, _), translate_read_errors(path):
        rows = hdus[TILE_TABLE].read(columns=["TILEID", "SURVEY", "PROGRAM"]) if TILE_TABLE in hdus else []
    return {str(row["TILEID"]): {"survey": [row["SURVEY"]], "program": [row["PROGRAM"]]} for row in rows}

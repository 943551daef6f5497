"""A zcatalog of either version as one table, and what an LAE's new fit changes in it."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lae_plugin.zcatalog import table_stream
from lae_plugin.zcatalog.columns import ADDED_COLUMNS, COEFF_COUNT, EXTRA_ADDED_COLUMNS, FIT_COLUMNS
from lae_plugin.zcatalog.disk_array import ScratchFactory
from lae_plugin.zcatalog.files import CatalogFile, open_catalog_file
from lae_plugin.zcatalog.keys import Grouping
from lae_plugin.zcatalog.table_stream import Rows
from redrock_hooks.errors import InputError

REQUIRED_COLUMNS = {"TARGETID": "i", "Z": "f", "ZWARN": "iu", "SPECTYPE": "S"}
QUASARNET_LINES = "C_LYA", "C_CIV", "C_CIII", "C_MgII", "C_Hbeta", "C_Halpha"
QUASARNET_CONFIDENCE = 0.99  # as in desispec.validredshifts
Z_CONF_LAE = 2  # DESI reserves this value for criteria other than large-scale structure's

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Chunk:
    """Rows of the main file and, in version 2, of its ``-extra`` file."""

    parts: list[Rows]

    def __len__(self) -> int:
        return len(self.parts[0])

    def __contains__(self, name: str) -> bool:
        return any(name in part for part in self.parts)

    def __getitem__(self, name: str) -> np.ndarray:
        return next(part for part in self.parts if name in part)[name]

    def take(self, mask: np.ndarray) -> "Chunk":
        """A copy of some rows."""
        return Chunk(
            [Rows(table_stream.view_as_bytes(part.raw)[mask].view(part.raw.dtype), part.columns) for part in self.parts]
        )

    def set(self, name: str, mask: np.ndarray, values: np.ndarray | float) -> None:
        """Set a column, if the catalog has it."""
        for part in self.parts:
            if name in part:
                part.set(name, mask, values)

    def find_confirmed_quasars(self) -> np.ndarray:
        """The mask of rows in which QuasarNet's redshift takes precedence over an LAE's.

        desispec uses it only where GOOD_Z_QSO is set, which requires a quasar target of the main survey or SV.
        """
        if not all(name in self for name in ("GOOD_Z_QSO", "SPECTYPE_BEST", *QUASARNET_LINES)):
            return np.zeros(len(self), bool)
        is_confident = np.any([self[name] > QUASARNET_CONFIDENCE for name in QUASARNET_LINES], axis=0)
        return self["GOOD_Z_QSO"] & is_confident & (self["SPECTYPE_BEST"] != b"LAE")

    def refit(self, mask: np.ndarray, fits: np.ndarray) -> np.ndarray:
        """Give rows their new fits, and clear the quality flags of the old ones. Returns GOOD_Z_LAE."""
        for name, *_ in FIT_COLUMNS:
            self.set(name, mask, fits[name])
            self.set(f"{name}_BEST", mask, fits[name])
        for name in {name for part in self.parts for name in part.columns.names if name.startswith("GOOD_Z_")}:
            self.set(name, mask, False)
        # As for DESI's own classes, no redshift is confident if the fiber was bad.
        good = mask & self["GOOD_SPEC"] if "GOOD_SPEC" in self else mask
        self.set("Z_CONF", mask, Z_CONF_LAE * good[mask])
        return good


class Catalog:
    """A zcatalog, open for as long as `stack` is.

    Attributes
    ----------
    paths : dict
        Its files by suffix: "" for the main one, and in version 2 "-extra" and, if present, "-imaging".
    files : list of CatalogFile
        The files that an LAE's fit changes.
    names : set of str
        Their column names.
    """

    def __init__(self, path: Path, stack: ExitStack, scratch: ScratchFactory) -> None:
        self.path, self.paths = path, {"": path}
        self.files = [main := CatalogFile(path, open_catalog_file(path, stack, scratch), "ZCATALOG", ADDED_COLUMNS)]
        self.version = 2 if "Z_BEST" in main.columns.names else 1
        if self.version == 2:
            self.paths["-extra"] = extra = add_filename_suffix(path, "-extra")
            if not extra.exists():
                raise InputError(f"{extra}: not found; it holds Redrock's and QuasarNet's columns of {path.name}")
            self.files.append(
                CatalogFile(extra, open_catalog_file(extra, stack, scratch), "ZCATALOG_EXTRA", EXTRA_ADDED_COLUMNS)
            )
            if (imaging := add_filename_suffix(path, "-imaging")).exists():
                self.paths["-imaging"] = imaging
        types = {name: file.dtype[name] for file in self.files for name in file.columns.names}
        for name, kinds in REQUIRED_COLUMNS.items():
            if name not in types or types[name].kind not in kinds:
                raise InputError(f"{path}: column {name} is missing or of the wrong type")
        if "COEFF" in types and np.prod(types["COEFF"].shape) < COEFF_COUNT:  # as after Redrock's --archetypes
            log.warning("%s: COEFF is too narrow for an LAE's fit; rebuild its model from the redrock file", path)
        self.names = set(types)
        self.grouping = Grouping(path, main.header, self.names)

    def iterate_chunks(self, verify: bool = False) -> Iterator[Chunk]:
        main, last = self.files[0], self.files[-1]
        for parts in zip(*(file.iterate_chunks(verify) for file in self.files), strict=False):
            if len(main) != len(last) or (parts[0]["TARGETID"] != parts[-1]["TARGETID"]).any():
                raise InputError(f"{last.path}: its rows are not those of {main.path.name}")
            yield Chunk(list(parts))


def add_filename_suffix(main: Path, suffix: str) -> Path:
    """The file of a version 2 catalog that has `suffix` before ``.fits``."""
    stem, fits, rest = main.name.rpartition(".fits")
    return main.with_name(stem + suffix + fits + rest)

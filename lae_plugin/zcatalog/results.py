"""A run's sidecars and new fits, gathered into scratch files in which a catalog's rows can be looked up."""

import functools
import logging
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lae_plugin import sidecar as sidecars
from lae_plugin.detect.verdicts import Flag
from lae_plugin.zcatalog import table_stream
from lae_plugin.zcatalog.catalog import Chunk
from lae_plugin.zcatalog.columns import (
    COEFF_COUNT,
    FIT_COLUMNS,
    NOT_RUN,
    PREDICTION_COLUMNS,
    REDROCK_COLUMNS,
    SIDECAR_NAMES,
)
from lae_plugin.zcatalog.disk_array import DiskArray, ScratchFactory
from lae_plugin.zcatalog.keys import Grouping, Key
from redrock_hooks.errors import InputError
from redrock_hooks.io.paths import match_label
from redrock_hooks.io.redrock import RedrockFile, read_redrock
from redrock_hooks.io.templates import TemplateFile, list_templates
from redrock_hooks.parallel.executor import stream_files

log = logging.getLogger(__name__)

# Catalog keyword: sidecar keyword.
SETTING_KEYWORDS = {
    "LAEMODEL": "MODEL",
    "LAESUM": "MODELSUM",
    "LAETHRES": "THRESH",
    "LAERATE": "RATE",
    "LAEDV": "DELTA_V",
    "LAESELEC": "SELECT",
    "LAEZMIN": "ZMIN",
    "LAEZMAX": "ZMAX",
    "LAEPRIOR": "PRIORSUM",
}
PREDICTION = table_stream.make_empty_rows(0, PREDICTION_COLUMNS).dtype
FIT = np.dtype([*FIT_COLUMNS, *table_stream.make_empty_rows(0, REDROCK_COLUMNS).dtype.descr])
ENTRY = np.dtype([("PREDICTION", f"V{PREDICTION.itemsize}"), ("FIT", "i8")])
# A coadd's index and a TARGETID. As big-endian bytes the pair sorts, and is searched, as one value.
ADDRESS = np.dtype([("COADD", ">u4"), ("TARGETID", ">i8")])


class FileResults(NamedTuple):
    """What a catalog needs of one sidecar and its redrock file."""

    targetids: np.ndarray
    entries: np.ndarray  # FIT is an index into `fits`, or -1
    fits: np.ndarray
    cards: dict[str, Any]
    templates: set[TemplateFile]
    no_fit_count: int  # LAEs whose coadd had no redrock file


class LookupResult(NamedTuple):
    """A run's results for some rows of a catalog."""

    coadd_indices: np.ndarray
    predictions: np.ndarray
    has_fit: np.ndarray  # True where the run replaced Redrock's fit
    fits: np.ndarray  # of those rows
    refit: np.ndarray  # True where the catalog is to take that fit

    @property
    def new_fits(self) -> np.ndarray:
        return self.fits[self.refit[self.has_fit]]


class RunResults:
    """A run's results for the coadds of one catalog.

    Attributes
    ----------
    lae_targets : ndarray
        The sorted TARGETIDs that have a new fit in some coadd.
    cards : dict
        The set of values of each of `SETTING_KEYWORDS`.
    """

    def __init__(self, paths: list[Path], grouping: Grouping, scratch: ScratchFactory) -> None:
        self.grouping = grouping
        self.addresses = DiskArray(scratch(), np.dtype(f"S{ADDRESS.itemsize}"))
        self.entries, self.fits = DiskArray(scratch(), ENTRY), DiskArray(scratch(), FIT)
        self.cards: dict[str, set[Any]] = defaultdict(set)
        self.templates: set[TemplateFile] = set()
        self.no_fit_count = 0
        self.has_stock_lae = functools.cache(self._has_stock_lae)
        groups = list(_group_by_coadd(paths, grouping).items())
        self.coadd_indices: dict[Key, int] = {}
        self.sidecar_paths: list[list[Path]] = []
        laes = [np.empty(0, "i8")]
        # Opening the files takes most of the command's time, so every core reads. Coadds are numbered as they arrive.
        for _, result in stream_files(
            lambda _, group: list(map(_read_file, group[1])), groups, label="Reading the run"
        ):
            if result.value is None:
                raise InputError(result.error)
            key, group_paths = result.item
            self.coadd_indices[key] = len(self.sidecar_paths)
            self.sidecar_paths.append(group_paths)
            laes.append(self._add_coadd(self.coadd_indices[key], result.value))
        self.lae_targets = np.unique(np.concatenate(laes))
        if self.no_fit_count:
            log.warning("%d LAEs keep the catalog's fit: their coadds had no redrock file", self.no_fit_count)

    def _add_coadd(self, coadd_index: int, files: list[FileResults]) -> np.ndarray:
        """Add a healpixel, or the petals of a tile. Returns the TARGETIDs with a new fit."""
        for file in files:
            file.entries["FIT"][file.entries["FIT"] >= 0] += len(self.fits)
            self.fits.append(file.fits)
            self.templates |= file.templates
            self.no_fit_count += file.no_fit_count
            for keyword, value in file.cards.items():
                self.cards[keyword].add(value)
        targetid = np.concatenate([file.targetids for file in files])
        entries = np.concatenate([file.entries for file in files])
        addresses = _make_addresses(coadd_index, targetid)
        order = np.argsort(addresses, kind="stable")
        self.addresses.append(addresses[order])
        self.entries.append(entries[order])
        return targetid[entries["FIT"] >= 0]

    def _has_stock_lae(self, coadd_index: int) -> bool:
        """Whether Redrock itself gave SPECTYPE LAE to a row of this coadd, with a user's template."""
        paths = filter(None, (sidecars.read_sidecar(path).redrock for path in self.sidecar_paths[coadd_index]))
        return any((read_redrock(path).original["SPECTYPE"] == "LAE").any() for path in paths)

    def look_up(self, rows: Chunk, seen: Counter[int]) -> LookupResult:
        """Look up a catalog's rows.

        Where one coadd holds a TARGETID twice, its rows match in order; `seen` counts the matches between calls.
        """
        coadd_indices = self.grouping.get_coadd_indices(rows, self.coadd_indices)
        requested, addresses = _make_addresses(coadd_indices, rows["TARGETID"]), self.addresses.memory_map()
        first, end = (np.searchsorted(addresses, requested, side) for side in ("left", "right"))
        for row in np.flatnonzero(end - first > 1):
            seen[first[row]] += 1
            first[row] += (seen[first[row]] - 1) % (end[row] - first[row])
        found = end > first
        entries = np.repeat(_make_not_run_entry(), len(requested))
        entries[found] = self.entries.memory_map()[first[found]]
        predictions, has_fit = entries["PREDICTION"].view(PREDICTION), entries["FIT"] >= 0
        quasar = rows.find_confirmed_quasars()
        predictions["LAE_FLAGS"][has_fit & quasar] |= Flag.KEPT_QUASAR.value
        fits = self.fits.memory_map()[entries["FIT"][has_fit]]
        return LookupResult(coadd_indices, predictions, has_fit, fits, has_fit & ~quasar)


def _read_file(path: Path) -> FileResults:
    sidecar = sidecars.read_sidecar(path)
    table, predictions = sidecar.table, np.empty(len(sidecar.table), PREDICTION)
    for catalog_name, name in SIDECAR_NAMES.items():
        predictions[catalog_name] = table[name]
    entries = np.empty(len(table), ENTRY)
    entries["PREDICTION"], entries["FIT"] = table_stream.view_as_bytes(predictions), -1
    rows = np.flatnonzero(sidecars.overrides_redrock(table))
    cards = {keyword: sidecar.header.get(name) for keyword, name in SETTING_KEYWORDS.items()}
    if sidecar.redrock is None or not len(rows):
        return FileResults(table["TARGETID"], entries, np.empty(0, FIT), cards, set(), len(rows))
    redrock = read_redrock(sidecar.redrock)
    is_aligned = np.array_equal(redrock.redshifts["TARGETID"], table["TARGETID"])
    if not (is_aligned and np.allclose(redrock.redshifts["Z"][rows], table["Z_SYS"][rows], rtol=1e-6)):
        raise InputError(f"{redrock.path}: does not hold the LAEs of {path.name}; finish `rrlae run` first")
    entries["FIT"][rows] = np.arange(len(rows))
    listed = list_templates(redrock.header).values()
    templates = {template for template in listed if template.is_from_plugin and template.name.startswith("LAE")}
    return FileResults(table["TARGETID"], entries, _extract_fits(redrock, rows), cards, templates, 0)


def _group_by_coadd(paths: list[Path], grouping: Grouping) -> dict[Key, list[Path]]:
    groups: dict[Key, list[Path]] = defaultdict(list)
    for path in paths:
        header = None if match_label(path) else sidecars.read_sidecar(path).header
        if key := grouping.get_file_key(path, header):
            groups[key].append(path)
    return groups


def _extract_fits(redrock: RedrockFile, rows: np.ndarray) -> np.ndarray:
    fits, new, old = np.zeros(len(rows), FIT), redrock.redshifts[rows], redrock.original[rows]
    fits["FITMETHOD"] = "PCA"  # DR1's redrock files lack the column, but catalogs remade from them have it
    for name in set(FIT.names or ()) & set(new.dtype.names or ()) - {"COEFF"}:
        fits[name] = new[name]
    fits["COEFF"] = new["COEFF"][:, :COEFF_COUNT]
    for name in REDROCK_COLUMNS:
        fits[name] = old[name.removesuffix("_RR")]
    return fits


def _make_addresses(coadd_index: np.ndarray | int, targetid: np.ndarray) -> np.ndarray:
    addresses = np.empty(len(targetid), ADDRESS)
    addresses["COADD"], addresses["TARGETID"] = coadd_index, targetid
    return addresses.view(f"S{ADDRESS.itemsize}")


def _make_not_run_entry() -> np.ndarray:
    prediction = np.zeros(1, PREDICTION)
    for name in SIDECAR_NAMES:
        if PREDICTION[name].kind == "f":
            prediction[name] = np.nan
    prediction["LAE_CLASS"] = NOT_RUN
    return np.array([(prediction.tobytes(), -1)], ENTRY)

"""Recomputing each target's primary spectrum: DESI ranks by ZWARN first, and an LAE's new fit changes that."""

from collections import Counter

import numpy as np

from lae_plugin.zcatalog.catalog import Catalog
from lae_plugin.zcatalog.results import RunResults
from redrock_hooks.errors import InputError

# Each flag, and the name prefix of the surveys that it ranks.
SURVEY_PREFIXES = {"ZCAT_PRIMARY": b"", "MAIN_PRIMARY": b"main", "SV_PRIMARY": b"sv"}
DEPTH_COLUMNS = {1: "TSNR2_LRG", 2: "EFFTIME_SPEC"}  # by version
CANDIDATE_DTYPE = np.dtype(
    [("ROW", "i8"), ("TARGETID", "i8"), ("DEPTH", "f8"), ("WARNED", "?"), ("CHANGED", "?"), ("SURVEY", "S4")]
    + [(flag, "?") for flag in SURVEY_PREFIXES]
)


def rerank_primaries(catalog: Catalog, results: RunResults) -> dict[str, np.ndarray]:
    """For each primary flag that the catalog has, the sorted rows in which it is to be inverted."""
    flags = [flag for flag in SURVEY_PREFIXES if flag in catalog.names]
    if not (flags and len(results.lae_targets) and len(catalog.files[0])):
        return {}
    spectra = _collect_candidates(catalog, results, flags)
    spectra = spectra[np.isin(spectra["TARGETID"], spectra["TARGETID"][spectra["CHANGED"]])]
    inverted_rows = {}
    for flag in flags:
        candidates = spectra[np.char.startswith(spectra["SURVEY"], SURVEY_PREFIXES[flag])]
        inverted_rows[flag] = candidates["ROW"][_find_primaries(candidates) != candidates[flag]]
    return inverted_rows


def _collect_candidates(catalog: Catalog, results: RunResults, flags: list[str]) -> np.ndarray:
    """Every spectrum of the targets that are an LAE in any."""
    depth, is_zall = DEPTH_COLUMNS[catalog.version], "SURVEY" in catalog.names
    if depth not in catalog.names:
        raise InputError(f"{catalog.path}: has {flags[0]}, but not the column {depth} by which it is chosen")
    # desispec ranks a zpix or ztile catalog before it splits it, but a zall from the main files alone.
    zwarn = "ZWARN_BEST" if is_zall and "ZWARN_BEST" in catalog.names else "ZWARN"
    parts, start, targets = [], 0, results.lae_targets
    seen: Counter[int] = Counter()
    for full_chunk in catalog.iterate_chunks():
        targetid = full_chunk["TARGETID"]
        rows = np.flatnonzero(targets.take(np.searchsorted(targets, targetid), mode="clip") == targetid)
        chunk, part = full_chunk.take(rows), np.zeros(len(rows), CANDIDATE_DTYPE)
        lookup = results.look_up(chunk, seen)
        part["ROW"], part["TARGETID"], part["DEPTH"] = start + rows, targetid[rows], chunk[depth]
        part["WARNED"] = had_warning = chunk[zwarn] != 0
        part["WARNED"][lookup.refit] = lookup.new_fits["ZWARN"] != 0
        part["CHANGED"] = part["WARNED"] != had_warning
        for name in ["SURVEY"] * is_zall + flags:
            part[name] = chunk[name]
        parts.append(part)
        start += len(full_chunk)
    return np.concatenate(parts)


def _find_primaries(spectra: np.ndarray) -> np.ndarray:
    """The rule of `desispec.zcatalog.find_primary_spectra`, without the time and memory of its tables."""
    order = np.lexsort((-spectra["DEPTH"], spectra["WARNED"], spectra["TARGETID"]))
    primary = np.zeros(len(spectra), bool)
    primary[order[np.unique(spectra["TARGETID"][order], return_index=True)[1]]] = True
    return primary

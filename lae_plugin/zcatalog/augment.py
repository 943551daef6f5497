"""`rrlae zcat`: one pass over the catalog to rank the repeats of LAEs, and one to write it."""

import itertools
import logging
import shutil
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from astropy.io import fits

from lae_plugin.common.overwrite import check_output
from lae_plugin.detect.verdicts import Flag
from lae_plugin.run_outputs import find_run_outputs
from lae_plugin.zcatalog import table_stream
from lae_plugin.zcatalog.catalog import Catalog, Chunk, add_filename_suffix
from lae_plugin.zcatalog.columns import ADDED_COLUMNS, EXTRA_ADDED_COLUMNS, NOT_RUN, REDROCK_COLUMNS
from lae_plugin.zcatalog.files import AugmentedFile, open_catalog_file
from lae_plugin.zcatalog.primaries import rerank_primaries
from lae_plugin.zcatalog.results import SETTING_KEYWORDS, LookupResult, RunResults
from redrock_hooks.errors import InputError, UsageError
from redrock_hooks.io.atomic import atomic_path
from redrock_hooks.io.paths import check_output_directory
from redrock_hooks.io.templates import list_templates, make_template_cards

log = logging.getLogger(__name__)


@dataclass
class ZcatalogSummary:
    """The files that `augment_zcatalog` wrote, and row counts."""

    files: list[Path]
    rows: int = 0
    refitted: int = 0
    not_run: int = 0
    kept_quasars: int = 0  # predicted LAEs that keep Redrock's or QuasarNet's quasar redshift
    kept_redrock: int = 0  # predicted LAEs whose spectrum supports Redrock's fit apart from the line
    reranked: int = 0
    mismatched: int = 0  # LAEs whose Z in the catalog was not that of the redrock file which the run read

    def add_chunk(self, added: np.ndarray, lookup: LookupResult, reranked: np.ndarray) -> None:
        self.rows += len(added)
        self.refitted += int(lookup.refit.sum())
        self.not_run += int((added["LAE_CLASS"] == NOT_RUN).sum())
        self.kept_quasars += int((added["LAE_FLAGS"] & Flag.KEPT_QUASAR != 0).sum())
        self.kept_redrock += int((added["LAE_FLAGS"] & Flag.KEPT_REDROCK != 0).sum())
        self.reranked += int(reranked.sum())
        self.mismatched += int((abs(added["Z_RR"][lookup.has_fit] - lookup.fits["Z_RR"]) > 1e-5).sum())


def augment_zcatalog(
    zcatalog: str | Path,
    outdir: str | Path,
    output: str | Path,
    *,
    overwrite: bool = False,
    allow_partial: bool = False,
) -> ZcatalogSummary:
    """Write a copy of a DESI redshift catalog with the results of a run.

    Parameters
    ----------
    zcatalog : path
        A ``zpix``, ``ztile`` or ``zall`` file of version 1, or the main file of version 2. An earlier output of this
        function is read as the catalog from which it was made.
    outdir : path
        The output directory of `rrlae run`, or a production fitted with ``rrdesi --plugins lae``.
    output : path
        The new catalog. In version 2, its ``-extra`` and ``-imaging`` files are written beside it.
    overwrite : bool
        Replace `output` if it exists.
    allow_partial : bool
        Accept a partial or mixed run, and set the keyword PARTIAL if it is one.

    Returns
    -------
    ZcatalogSummary
        The paths written, and row counts such as ``refitted`` and ``not_run``.

    Raises
    ------
    InputError
        If a file is corrupt, the run is partial, or no row of the catalog was classified in `outdir`.
        Nothing is written.
    UsageError
        If `output` is an input, or exists and `overwrite` is not set.
    """
    zcatalog, output = Path(zcatalog), Path(output)
    _check_output_name(output)
    with ExitStack() as stack:

        def open_scratch() -> IO[bytes]:  # not in /tmp, which on a compute node is memory
            output.parent.mkdir(parents=True, exist_ok=True)
            return stack.enter_context(tempfile.TemporaryFile(dir=output.parent))

        catalog = Catalog(zcatalog, stack, open_scratch)
        outputs = {path: add_filename_suffix(output, suffix) for suffix, path in catalog.paths.items()}
        for path in outputs.values():
            check_output(path, *outputs, overwrite=overwrite)
        run = find_run_outputs(outdir, allow_partial)
        check_output(output, *run.sidecar_paths, overwrite=overwrite)
        partials = {path: stack.enter_context(atomic_path(final)) for path, final in outputs.items()}
        results = RunResults(run.sidecar_paths, catalog.grouping, open_scratch)
        cards = _collect_run_cards(results) | {"PARTIAL": bool(run.problems)}
        summary = ZcatalogSummary(list(outputs.values()))
        writers = [
            AugmentedFile(file, _add_cards(file.header, cards), stack.enter_context(partial.open("wb")), open_scratch())
            for file, partial in zip(catalog.files, partials.values(), strict=False)
        ]
        if results.coadd_indices:
            _write_rows(catalog, results, writers, summary)
        if summary.not_run == summary.rows:
            key = ", ".join(("TARGETID", *catalog.grouping.columns))
            raise InputError(f"{zcatalog}: none of its rows was classified in {outdir}, matching on {key}")
        for writer in writers:
            writer.finish()
        if imaging := catalog.paths.get("-imaging"):
            shutil.copyfileobj(
                open_catalog_file(imaging, stack, open_scratch), stack.enter_context(partials[imaging].open("wb"))
            )
    if summary.mismatched:
        log.warning(
            "%d LAEs had another Z in %s than in the run: is it of another production?", summary.mismatched, zcatalog
        )
    return summary


def _check_output_name(output: Path) -> None:
    check_output_directory(output.parent)
    if output.suffix != ".fits" or output.is_dir():
        raise UsageError(f"{output}: output must be a file name that ends in .fits")
    if output.name.startswith(("redrock", "coadd-", "spectra-", "template-")):
        raise UsageError(
            f"{output}: this prefix is reserved for redrock files, spectra and templates; choose another name"
        )


def _collect_run_cards(results: RunResults) -> dict[str, Any]:
    """The settings and the template, where all files of the run agree on them."""
    cards = {**results.cards, "TEMPLATE": results.templates}
    if mixed := [SETTING_KEYWORDS.get(keyword, keyword) for keyword, values in cards.items() if len(values) > 1]:
        log.warning("The run's files differ in %s, which the catalog's header therefore omits", ", ".join(mixed))
    return {keyword: next(iter(values)) for keyword, values in cards.items() if len(values) == 1}


def _add_cards(header: fits.Header, cards: dict[str, Any]) -> fits.Header:
    header = header.copy()
    header.update({keyword: cards[keyword] for keyword in SETTING_KEYWORDS if cards.get(keyword) not in (None, "")})
    if cards["PARTIAL"]:
        header["PARTIAL"] = True, "The LAE columns are of a partial or mixed run"
    if template := cards.get("TEMPLATE"):
        listed = list_templates(header)
        number = next(n for n in itertools.count() if listed.get(n, template).is_from_plugin)
        header.update(make_template_cards([template], number))
    return header


def _write_rows(catalog: Catalog, results: RunResults, writers: list[AugmentedFile], summary: ZcatalogSummary) -> None:
    inverted_rows = rerank_primaries(catalog, results)
    seen: Counter[int] = Counter()
    for chunk in catalog.iterate_chunks(verify=True):
        lookup = results.look_up(chunk, seen)
        added = _make_added_columns(catalog, results, chunk, lookup)
        extra_added = table_stream.make_empty_rows(len(chunk), EXTRA_ADDED_COLUMNS)
        flags = {name: _make_mask(rows, summary.rows, len(chunk)) for name, rows in inverted_rows.items()}
        reranked = np.any([np.zeros(len(chunk), bool), *flags.values()], axis=0)
        for writer, rows in zip(writers, chunk.parts, strict=True):
            writer.save_originals(rows, lookup.refit | reranked)
        extra_added["GOOD_Z_LAE"] = chunk.refit(lookup.refit, lookup.new_fits)
        for name, inverted in flags.items():
            chunk.set(name, inverted, ~chunk[name][inverted])
        for writer, rows, columns in zip(writers, chunk.parts, (added, extra_added), strict=False):
            writer.write(rows, columns)
        summary.add_chunk(added, lookup, reranked)


def _make_added_columns(catalog: Catalog, results: RunResults, chunk: Chunk, lookup: LookupResult) -> np.ndarray:
    added = table_stream.make_empty_rows(len(chunk), ADDED_COLUMNS)
    added[list(lookup.predictions.dtype.names or ())] = lookup.predictions
    # A catalog built from files that the plugin had already changed lacks Redrock's own fit.
    is_lae = (chunk["SPECTYPE"] == b"LAE") & (added["LAE_CLASS"] != NOT_RUN)
    overridden = is_lae & lookup.has_fit
    if not all(map(results.has_stock_lae, set(lookup.coadd_indices[is_lae & ~overridden].tolist()))):
        raise InputError(f"{catalog.path}: was built from another run's redrock files; use the production's own")
    for name in REDROCK_COLUMNS:
        if (source_name := name.removesuffix("_RR")) in chunk:
            added[name] = chunk[source_name]
        added[name][overridden] = lookup.fits[name][overridden[lookup.has_fit]]
    return added


def _make_mask(rows: np.ndarray, start: int, row_count: int) -> np.ndarray:
    """The mask of the sorted `rows` among the `row_count` rows from `start`."""
    mask = np.zeros(row_count, bool)
    mask[rows[slice(*np.searchsorted(rows, [start, start + row_count]))] - start] = True
    return mask

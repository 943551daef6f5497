"""The hooks of the ``lae`` plugin. Torch is not imported until `redrock_setup`."""

from __future__ import annotations

import argparse
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lae_plugin import sidecar
from lae_plugin.detect.model_paths import compute_model_checksum
from lae_plugin.pipeline.priors import load_priors
from lae_plugin.pipeline.replacement import make_replacement_fits
from lae_plugin.settings import Settings, add_options
from lae_plugin.spectral_model.model import make_lae_template
from redrock_hooks.errors import InputError, UsageError
from redrock_hooks.hookspecs import Batch, Cards, Result, hookimpl
from redrock_hooks.io.hdus import open_hdus
from redrock_hooks.io.paths import find_related_file

if TYPE_CHECKING:
    from lae_plugin.pipeline.stage import LaePipeline

PREFIX = "lae-"


@hookimpl
def redrock_add_options(parser: argparse.ArgumentParser) -> None:
    add_options(parser, PREFIX, "the lae plugin")


@hookimpl
def redrock_configure(options: argparse.Namespace) -> Settings:
    settings = Settings.from_options(options, PREFIX)
    if settings.priors is None and (redrock_priors := getattr(options, "priors", None)):
        settings = replace(settings, priors=os.path.expandvars(redrock_priors))  # as Redrock does
        _check_redrock_priors(Path(str(settings.priors)))
    if prior_table := load_priors(settings.priors):
        prior_table.warn_if_ineffective(settings.rate)
    if settings.select == "paper":
        for coadd in getattr(options, "infiles", ()):  # under rrdesi: fail before the long fit
            if not find_related_file(coadd, "emline"):
                raise UsageError(f"{coadd}: the paper's selection needs an emline file beside it; select elg or all")
    return settings


def _check_redrock_priors(path: Path) -> None:
    """Redrock would fail on a table that is not FITS only after it has loaded its templates."""
    try:
        with open_hdus(path):
            pass
    except InputError as error:
        raise InputError(f"{error}. Redrock's --priors takes FITS, and --{PREFIX}priors any table") from error


@hookimpl
def redrock_describe(options: Settings) -> Cards:
    prior_table = load_priors(options.priors)
    priors_checksum = prior_table.checksum if prior_table else ""
    return sidecar.make_header_cards(options, compute_model_checksum(options.model), priors_checksum)


@hookimpl
def redrock_setup(options: Settings, device: str) -> LaePipeline:
    from lae_plugin.pipeline.stage import LaePipeline

    return LaePipeline.load(options, device)


@hookimpl
def redrock_scan(state: LaePipeline, batch: Batch) -> np.ndarray:
    return state.scan(batch)


@hookimpl
def redrock_finish(state: LaePipeline, batch: Batch, table: np.ndarray) -> Result:
    table, template_fits = state.finish_with_fits(batch, table)
    columns = {name: (unit, description) for name, (_, unit, description) in sidecar.COLUMNS.items()}
    counts = {name: int((table["CLASS"] == name).sum()) for name in ("LAE", "AGN", "SKIPPED")}
    if state.prior_table:
        is_listed = state.prior_table.find_rows(table["TARGETID"]) >= 0
        counts["without a prior"] = int((~is_listed & (table["CLASS"] != "SKIPPED")).sum())
    if batch.redshifts is None:
        return Result(table, columns, counts=counts)
    rows = np.flatnonzero(sidecar.overrides_redrock(table))
    counts["kept Redrock's fit"] = counts["LAE"] - len(rows)
    fits = make_replacement_fits(template_fits, table[rows], batch.redshifts["ZWARN"][rows])
    return Result(table, columns, rows, fits, make_lae_template(state.settings.delta_v), counts)

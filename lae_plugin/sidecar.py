"""The ``lae-*.fits`` file: its columns and header, and reading it back. The host writes it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from lae_plugin.common.redshift import compute_systemic_redshift
from lae_plugin.detect import verdicts
from lae_plugin.detect.prior import PRIOR_COLUMNS, make_priors
from lae_plugin.settings import Settings
from redrock_hooks.errors import InputError, UsageError
from redrock_hooks.hookspecs import Cards
from redrock_hooks.io.coadd import Coadd, open_coadd
from redrock_hooks.io.coaddition import select_spectra
from redrock_hooks.io.fits import open_fits, read_target_table, translate_read_errors
from redrock_hooks.io.sidecar import resolve_source_files

FORMAT_VERSION = 2
CLASSES = ("LAE", "AGN", "OTHER", "NONE", "SKIPPED")

_PREDICTIONS = list(verdicts.COLUMNS.items())
_AFTER_Z_LYA = list(verdicts.COLUMNS).index("Z_LYA_ERR") + 1
# Name: (dtype, unit, description).
COLUMNS = {
    "TARGETID": ("i8", "", "DESI target identifier"),
    **dict(_PREDICTIONS[:_AFTER_Z_LYA]),
    "Z_SYS": ("f8", "", "Systemic redshift of an LAE or AGN"),
    **dict(_PREDICTIONS[_AFTER_Z_LYA:]),
    **PRIOR_COLUMNS,
}
FORMAT_1_COLUMNS = list(COLUMNS)[: list(COLUMNS).index("FLAGS") + 1]
KEPT_FLAGS = verdicts.Flag.KEPT_QUASAR | verdicts.Flag.KEPT_REDROCK
PRIORS_IN_MEMORY = "(table)"  # the value of PRIORS if they did not come from a file
# Setting: (keyword, comment).
KEYWORDS = {
    "model": ("MODEL", "Detector"),
    "threshold": ("THRESH", "An LAE has P_LAE above this"),
    "rate": ("RATE", "Expected fraction of LAEs"),
    "delta_v": ("DELTA_V", "[km/s] Systemic velocity from the red peak"),
    "select": ("SELECT", "Which targets were classified"),
}


@dataclass(frozen=True)
class Sidecar:
    """The contents of one ``lae-*.fits`` file.

    Attributes
    ----------
    path : Path
        The file.
    table : numpy.ndarray
        A structured array with `COLUMNS`, in the row order of the redrock file's REDSHIFTS. Format 1 lacks the
        columns after FLAGS: they hold the run's rate and search range, and otherwise NaN or an empty string.
    header : dict
        The header of HDU LAE, as stored.
    settings : Settings
        The settings of the run that wrote it. Their `priors` is the file's path; each row's prior is in `table`.
    coadds : list of Path
        The input spectra, which may since have moved. Only `rrdesi` takes more than one file.
    redrock : Path or None
        The redrock file written with it.
    """

    path: Path
    table: np.ndarray
    header: dict[str, Any]
    settings: Settings
    coadds: list[Path]
    redrock: Path | None

    @contextmanager
    def open_spectra(self) -> Iterator[Coadd]:
        """Open the spectra that were classified, one for each row of `table`."""
        with ExitStack() as stack:
            coadds, fibermap = [stack.enter_context(open_coadd(path)) for path in self.coadds], None
            if len(coadds) > 1 and self.redrock:  # only Redrock's fibermap has the targets of every coadd
                with open_fits(self.redrock) as (hdus, _):
                    fibermap = read_target_table(self.redrock, hdus, "FIBERMAP")
            yield select_spectra(self.table["TARGETID"], coadds, fibermap)


def make_header_cards(settings: Settings, model_checksum: str, priors_checksum: str = "") -> Cards:
    """The header cards that record every input of a sidecar except the spectra."""
    cards: dict[str, tuple[Any, str]] = {"LAEVER": (FORMAT_VERSION, "Version of this format")}
    for name, (keyword, comment) in KEYWORDS.items():
        value = getattr(settings, name)
        cards[keyword] = (str(value) if name == "model" else value, comment)
    priors = "" if settings.priors is None else PRIORS_IN_MEMORY
    if isinstance(settings.priors, str | os.PathLike):
        priors = str(Path(settings.priors).resolve())
    return cards | {
        "ZMIN": (settings.z_range[0], "Lowest Z_LYA searched without a prior"),
        "ZMAX": (settings.z_range[1], "Highest Z_LYA searched without a prior"),
        "MODELSUM": (model_checksum, "Checksum of the weights"),
        "PRIORS": (priors, "File of priors"),
        "PRIORSUM": (priors_checksum, ""),
    }


def make_sidecar_table(
    targetids: np.ndarray, predictions: np.ndarray, delta_v: float, priors: np.ndarray | None = None
) -> np.ndarray:
    """Join TARGETID, Z_SYS and the priors (by default a survey's) to the detector's predictions.

    The offset `delta_v`, in km/s, applies to LAEs only.
    """
    table = np.empty(len(predictions), [(name, dtype) for name, (dtype, _, _) in COLUMNS.items()])
    table[list(PRIOR_COLUMNS)] = make_priors(len(table)) if priors is None else priors
    table["TARGETID"] = targetids
    for name in verdicts.COLUMNS:
        table[name] = predictions[name]
    z_lya, label = table["Z_LYA"], table["CLASS"]
    table["Z_SYS"] = np.select(
        [label == "LAE", label == "AGN"], [compute_systemic_redshift(z_lya, delta_v), z_lya], np.nan
    )
    return table


def overrides_redrock(table: np.ndarray) -> np.ndarray:
    """True for the rows whose Redrock fit is replaced: every LAE without KEPT_QUASAR or KEPT_REDROCK."""
    return (table["CLASS"] == "LAE") & (table["FLAGS"] & KEPT_FLAGS == 0)


def read_sidecar(path: str | Path) -> Sidecar:
    """Read a sidecar.

    Parameters
    ----------
    path : str or Path
        An ``lae-*.fits`` file from ``rrlae run`` or ``rrdesi --plugins lae``.

    Returns
    -------
    Sidecar
        Its table, header, settings and related files.

    Raises
    ------
    InputError
        The file is missing or corrupt, or has an unknown format version.
    """
    path = Path(path)
    with open_fits(path) as (hdus, _):
        table = read_target_table(path, hdus, "LAE")
        with translate_read_errors(path):
            cards = hdus["LAE"].read_header()
            header = {name: cards[name] for name in cards if name}
    version = header.get("LAEVER")
    if version not in (1, FORMAT_VERSION):
        raise InputError(f"{path}: has format version {version}; this redrock-lae reads 1 to {FORMAT_VERSION}")
    try:
        settings = _parse_settings(header)
        coadds, redrock = resolve_source_files(path, header)
    except (KeyError, TypeError, ValueError, UsageError) as error:
        raise InputError(f"{path}: its header is corrupt: {error}") from error
    table = _validate_table(path, table, FORMAT_1_COLUMNS if version == 1 else COLUMNS)
    return Sidecar(
        path, _migrate_format_1(table, settings) if version == 1 else table, header, settings, coadds, redrock
    )


def _parse_settings(header: dict[str, Any]) -> Settings:
    values = {name: header[keyword] for name, (keyword, _) in KEYWORDS.items()}
    if header["LAEVER"] > 1:
        priors = unquote(header["PRIORS"] or "", errors="surrogateescape")
        values["priors"] = None if priors in ("", PRIORS_IN_MEMORY) else Path(priors)
        values["z_range"] = header["ZMIN"], header["ZMAX"]
    return Settings(**values)


def _validate_table(path: Path, table: np.ndarray, names: Iterable[str]) -> np.ndarray:
    """Check the columns `names` and the CLASS values, and return the table in native byte order."""
    for name in names:
        if name not in (table.dtype.names or ()) or table.dtype[name].kind != np.dtype(COLUMNS[name][0]).kind:
            raise InputError(f"{path}: column {name} is missing or of the wrong type")
    if not np.isin(table["CLASS"], CLASSES).all():
        raise InputError(f"{path}: corrupt: CLASS holds a value that is not one of {', '.join(CLASSES)}")
    return table.astype(table.dtype.newbyteorder("="))


def _migrate_format_1(stored: np.ndarray, settings: Settings) -> np.ndarray:
    priors = make_priors(len(stored), settings.rate, settings.z_range)
    table = make_sidecar_table(stored["TARGETID"], verdicts.make_empty_predictions(len(stored)), 0, priors)
    table[FORMAT_1_COLUMNS] = stored[FORMAT_1_COLUMNS]
    return table

"""Selection by the fibermap and Redrock's rows: which spectra are classified, and which quasars keep their fit."""

import importlib
import re
from pathlib import Path

import numpy as np
from desispec.maskbits import fibermask

from lae_plugin.constants import PAPER_DELTACHI2, PAPER_O2C
from lae_plugin.detect.verdicts import Flag
from redrock_hooks.errors import InputError
from redrock_hooks.hookspecs import Batch
from redrock_hooks.io.fits import open_fits, read_target_table
from redrock_hooks.io.paths import find_related_file
from redrock_hooks.io.targetids import match_targetids

# The bits that desispec treats as fatal to the blue arm, except bit 20, whose meaning differs by release: the detector
# judges those fibers by their pixels.
FATAL_STATUS_NAMES = (
    *("BROKENFIBER", "MISSINGPOSITION", "BADPOSITION", "BADFIBER", "BADTRACE", "BADFLAT", "BADARC", "MANYREJECTED"),
    *("BADAMPB", "BRIGHTNEIGHBOR"),
)
# A bit that the installed desispec does not define is from a later release, as BRIGHTNEIGHBOR is before 0.71: fatal.
BAD_STATUS = (2**31 - 1) & ~sum(int(fibermask[name]) for name in fibermask.names() if name not in FATAL_STATUS_NAMES)
# Column of target bits: the module of desitarget that defines them, and the mask in it.
TARGET_MASKS = {
    "DESI_TARGET": ("targetmask", "desi_mask"),
    "SV1_DESI_TARGET": ("sv1.sv1_targetmask", "desi_mask"),
    "SV2_DESI_TARGET": ("sv2.sv2_targetmask", "desi_mask"),
    "SV3_DESI_TARGET": ("sv3.sv3_targetmask", "desi_mask"),
    "CMX_TARGET": ("cmx.cmx_targetmask", "cmx_mask"),
}
SECONDARY_MASKS = {
    **{
        name.replace("DESI", "SCND"): (module, "scnd_mask")
        for name, (module, _) in TARGET_MASKS.items()
        if "DESI" in name
    },
    "MWS_TARGET": ("targetmask", "mws_mask"),
}
# Target class: the names of its bits. The last four select absorbers and pairs in quasars, and known quasars and AGN.
TARGET_BITS = {"ELG": r"(SV0_|MINI_SV_)?ELG", "QSO": r".*QSO.*|FIRST_MALS|ISM_CGM_QGP|DR16Q|LOW_MASS_AGN"}


def compute_fiber_flags(fibermap: np.ndarray) -> np.ndarray:
    """NOT_TARGET and BAD_FIBER for each row. A column that a cut-down fibermap lacks raises no flag."""
    names = fibermap.dtype.names or ()
    status = next((fibermap[name].astype("i8") for name in ("COADD_FIBERSTATUS", "FIBERSTATUS") if name in names), 0)
    not_target = (fibermap["TARGETID"] < 0) | (status & fibermask.UNASSIGNED != 0)
    if "OBJTYPE" in names:
        not_target |= np.char.strip(fibermap["OBJTYPE"].astype(str)) != "TGT"
    return np.where(not_target, Flag.NOT_TARGET, 0) | np.where(status & BAD_STATUS, Flag.BAD_FIBER, 0)


def compute_skip_flags(batch: Batch, select: str) -> np.ndarray:
    """The flags that exclude each row, or 0. Raises InputError if the files lack what `select` needs."""
    flags = compute_fiber_flags(batch.fibermap)
    if select == "all":
        return flags
    if not TARGET_MASKS.keys() & set(batch.fibermap.dtype.names or ()):
        raise InputError(
            f"{_get_source_name(batch)}: FIBERMAP has no target bits by which to select ELGs; use select='all'"
        )
    selected = is_targeted_as(batch.fibermap, "ELG")
    if select == "paper":
        selected[selected] = _fails_paper_cuts(batch.take(selected))
    return flags | np.where(selected, 0, Flag.NOT_SELECTED)


def is_targeted_as(fibermap: np.ndarray, target_class: str) -> np.ndarray:
    """True for the targets of `target_class`, "ELG" or "QSO", in any survey or secondary program."""
    targeted = np.zeros(len(fibermap), bool)
    for column, (module, name) in (TARGET_MASKS | SECONDARY_MASKS).items():
        if column in (fibermap.dtype.names or ()) and fibermap[column].any():
            mask = getattr(importlib.import_module(f"desitarget.{module}"), name)
            bits = sum(int(mask[bit]) for bit in mask.names() if re.fullmatch(TARGET_BITS[target_class], bit))
            targeted |= fibermap[column].astype("i8") & bits != 0
    return targeted


def find_confirmed_quasars(batch: Batch) -> np.ndarray:
    """True for the quasar targets that Redrock fitted as QSO with ZWARN 0."""
    if batch.redshifts is None:
        return np.zeros(len(batch), bool)
    confirmed = (np.char.strip(batch.redshifts["SPECTYPE"].astype(str)) == "QSO") & (batch.redshifts["ZWARN"] == 0)
    confirmed[confirmed] = is_targeted_as(batch.fibermap[confirmed], "QSO")
    return confirmed


def read_oii_snr(coadd: Path, targetids: np.ndarray) -> np.ndarray:
    """The S/N of [O II] at Redrock's redshift, from the emline file beside `coadd`. Raises InputError without it."""
    if not (path := find_related_file(coadd, "emline")):
        raise InputError(f"{coadd}: has no emline file beside it, so no [O II] S/N for the paper's selection")
    with open_fits(path) as (hdus, _):
        lines = read_target_table(path, hdus, "EMLINEFIT", ["TARGETID", "OII_FLUX", "OII_FLUX_IVAR"])
    rows = match_targetids(targetids, lines["TARGETID"])
    if (rows < 0).any():
        raise InputError(f"{path}: has no row for TARGETID {targetids[rows.argmin()]}")
    with np.errstate(all="ignore"):
        return lines["OII_FLUX"][rows] * np.sqrt(lines["OII_FLUX_IVAR"][rows])


def _fails_paper_cuts(batch: Batch) -> np.ndarray:
    """The paper's cuts, where o2c = log10([O II] S/N) + 0.2 log10(DELTACHI2). No [O II] counts as a low o2c."""
    if batch.redshifts is None or batch.spectra.path is None:
        raise InputError(
            f"{_get_source_name(batch)}: the paper's selection needs the redrock and emline files beside the coadd"
        )
    snr, deltachi2 = read_oii_snr(batch.spectra.path, batch.fibermap["TARGETID"]), batch.redshifts["DELTACHI2"]
    with np.errstate(all="ignore"):
        o2c = np.log10(snr) + 0.2 * np.log10(deltachi2)
    return ~((deltachi2 >= PAPER_DELTACHI2) & (o2c >= PAPER_O2C))


def _get_source_name(batch: Batch) -> str:
    return str(batch.spectra.path or "the spectra")

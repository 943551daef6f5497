"""Reading a table of priors in Redrock's format, and looking up its rows by TARGETID."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lae_plugin.constants import DEFAULT_RATE, MAX_Z_RANGE
from lae_plugin.detect.prior import FUNCTIONS
from redrock_hooks.errors import InputError, UsageError
from redrock_hooks.io.fits import require_file

if TYPE_CHECKING:
    from astropy.table import Table

log = logging.getLogger(__name__)

FUNCTION_NAMES = np.array(["", *FUNCTIONS])
RATE_NAMES = "RATE", "p_lae"
PRIOR_NAME = re.compile("prior(?!it)", re.IGNORECASE)  # in a column that is meant as a prior, unlike PRIORITY
MIN_RATE = 1e-5  # a classifier's probability of exactly 0 must not hide a bright line
MAX_Z = 20.0  # a larger Z is a wavelength or a missing-value code
# FUNCTION is an index into FUNCTION_NAMES. RATE is NaN where the run's applies.
ROW_DTYPE = np.dtype([("FUNCTION", "i1"), ("Z", "f4"), ("SIGMA", "f4"), ("RATE", "f4")])


@dataclass(frozen=True, eq=False)
class PriorTable:
    """Validated `rows` of `ROW_DTYPE` for the sorted, distinct `targetids`. `name` identifies it in messages."""

    name: str
    targetids: np.ndarray
    rows: np.ndarray

    @functools.cached_property
    def checksum(self) -> str:
        """The SHA-256 of the values, which does not depend on the file's format or row order."""
        digest = hashlib.sha256(self.targetids.data)
        digest.update(self.rows.data)
        return digest.hexdigest()

    def find_rows(self, targetids: np.ndarray) -> np.ndarray:
        """Return the index of each target's row, or -1."""
        indices = np.searchsorted(self.targetids, np.asarray(targetids, "i8")).clip(max=len(self.targetids) - 1)
        return np.where(self.targetids[indices] == targetids, indices, -1)

    def update_priors(self, priors: np.ndarray, targetids: np.ndarray) -> None:
        """Write the listed targets' values into `priors`, which has a row of PRIOR_COLUMNS for each of `targetids`."""
        indices = self.find_rows(targetids)
        listed = np.flatnonzero(indices >= 0)
        rows = self.rows[indices[listed]]
        priors["PRIOR_FUNCTION"][listed] = FUNCTION_NAMES[rows["FUNCTION"]]
        priors["PRIOR_Z"][listed], priors["PRIOR_SIGMA"][listed] = rows["Z"], rows["SIGMA"]
        priors["RATE"][listed] = np.where(np.isnan(rows["RATE"]), priors["RATE"][listed], rows["RATE"])

    def warn_if_ineffective(self, rate: float) -> None:
        """Warn if the redshift priors exclude every LAE, or come with a survey's `rate`, which hides faint lines."""
        z, sigma = self.rows["Z"], self.rows["SIGMA"]
        if np.isnan(z).all():
            return
        if not ((z + sigma > MAX_Z_RANGE[0]) & (z - sigma < MAX_Z_RANGE[1])).any():
            log.warning("%s: no prior lies within z = %g-%g, so only bright LAEs can be found", self.name, *MAX_Z_RANGE)
        elif rate == DEFAULT_RATE and np.isnan(self.rows["RATE"]).all():
            log.warning("%s: the rate is a survey's, %g; give the expected fraction of LAEs too", self.name, rate)

    def make_mismatch_error(self) -> InputError:
        return InputError(
            f"{self.name}: none of its {len(self.targetids):,} TARGETIDs, such as {self.targetids[0]}, is in the input"
        )


def load_priors(source: str | os.PathLike | Table | np.ndarray | None) -> PriorTable | None:
    """Read and validate `Settings.priors`. A file is read once in a process, unless it changes.

    Raises InputError, which names the table, the column and the first invalid row.
    """
    if source is None:
        return None
    if isinstance(source, str | os.PathLike):
        require_file(path := Path(source))
        status = path.stat()
        return _read_file(path.absolute(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    from astropy.table import Table

    try:
        table = Table(source, copy=False)
    except (TypeError, ValueError) as error:
        raise UsageError(f"priors must be a path or a table, got {type(source).__name__}") from error
    table.source_path = "the priors table"
    return _parse_table(table)


@functools.lru_cache(maxsize=1)
def _read_file(path: Path, file_version: tuple[int, ...]) -> PriorTable:
    from lae_plugin.common.tables import read_table  # imports astropy, which a run without priors does not need

    return _parse_table(read_table(path, exact_ids=False, extname="PRIORS"))


def _parse_table(table: Table) -> PriorTable:
    from lae_plugin.common import tables

    name, targetids = tables.get_source_name(table), tables.get_targetids(table)
    if not len(targetids):
        raise InputError(f"{name}: has no rows")

    def require(is_valid: np.ndarray, column: str, requirement: str) -> None:
        if not is_valid.all():
            row = is_valid.argmin()
            value = tables.get_strings(table[row : row + 1], column)[0] or "no value"
            raise InputError(
                f"{name}: {column} must be {requirement}, got {value} in row {row + 1} (TARGETID {targetids[row]})"
            )

    rows = np.array([(0, np.nan, np.nan, np.nan)], ROW_DTYPE).repeat(len(targetids))
    if rate_name := tables.find_column(table, *RATE_NAMES):
        rate = tables.get_floats(table, rate_name)
        require(~((rate < 0) | (rate > 1)), rate_name, "a probability in [0, 1]")
        rows["RATE"] = np.where(np.isnan(rate), np.nan, np.maximum(rate, MIN_RATE))
    # A table of rates may have a column Z of its own, such as a photometric redshift.
    if not rate_name or tables.find_column(table, "SIGMA", "FUNCTION") or any(map(PRIOR_NAME.search, table.colnames)):
        prefix = "PRIOR_" if tables.find_column(table, "PRIOR_Z") else ""  # as in a sidecar
        z_name, sigma_name, function_name = (prefix + column for column in ("Z", "SIGMA", "FUNCTION"))
        z, sigma = tables.get_floats(table, z_name), tables.get_floats(table, sigma_name)
        function = _parse_functions(tables.get_strings(table, function_name))
        is_blank = np.isnan(z) & np.isnan(sigma)
        require(is_blank | (z > -1) & (z < MAX_Z), z_name, f"a redshift below {MAX_Z:g}")
        require(is_blank | (sigma > 0) & (sigma < 1e30), sigma_name, "positive and finite")
        # One very wide prior may mean a uniform one, but a whole column of them is in Angstrom or km/s.
        require(is_blank | (sigma < MAX_Z).any(), sigma_name, f"a width in redshift, below {MAX_Z:g}")
        require(is_blank | (function > 0), function_name, f"one of {', '.join(FUNCTIONS)}")
        for column, values in ("FUNCTION", function), ("Z", z), ("SIGMA", sigma):
            rows[column][~is_blank] = values[~is_blank]
    return _sort_rows(name, targetids, rows)


def _parse_functions(names: np.ndarray) -> np.ndarray:
    """Return each index into FUNCTION_NAMES, or 0 for an unknown name."""
    # Redrock reads the first row's only, so the others may be blank.
    distinct = np.unique(names[np.r_[True, names[1:] != names[:-1]]])
    spellings = [(name or names[0]).lower().replace("lorentzian", "lorentzien") for name in distinct.tolist()]
    indices = np.array([list(FUNCTIONS).index(name) + 1 if name in FUNCTIONS else 0 for name in spellings], "i1")
    return indices[np.searchsorted(distinct, names)]


def _sort_rows(name: str, targetids: np.ndarray, rows: np.ndarray) -> PriorTable:
    """Sort by TARGETID, and drop exact repeats, as a table with a row for each observation has."""
    order = np.argsort(targetids, kind="stable")
    targetids, rows = targetids[order], rows[order]
    repeats = 1 + np.flatnonzero(targetids[1:] == targetids[:-1])
    raw = rows.view(f"V{rows.itemsize}")
    if (conflicts := repeats[raw[repeats] != raw[repeats - 1]]).size:
        first, second = order[conflicts[0] - 1 : conflicts[0] + 1] + 1
        raise InputError(
            f"{name}: TARGETID {targetids[conflicts[0]]} has different priors in rows {first} and {second}"
        )
    return PriorTable(name, np.delete(targetids, repeats), np.delete(rows, repeats))

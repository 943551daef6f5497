"""A user's table of galaxies, accessed by canonical column names, with missing values and limits identified."""

import logging
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from astropy.table import QTable, Table

from lae_plugin.common import tables
from redrock_hooks.errors import InputError, UsageError

FEATURES = ("log_mass", "log_sfr", "ebv", "metallicity", "age", "re_kpc", "sersic_n", "axis_ratio")
OTHER_COLUMNS = ("ew_lya", "is_lae", "z", "survey", "field")
SYNONYMS = {"is_lae": ("lae",), "z": ("redshift", "z_spec", "zspec", "z_phot", "zphot")}
# Missing-value codes: -99, -999.9, -9999.99 and so on, -1e10 to -1e38, 1e30, and the extremes of float32.
SENTINELS = np.array(
    [f"-{'9' * digits}.{'9' * decimals}" for digits in range(2, 9) for decimals in range(5)]
    + [f"-1e{exponent}" for exponent in range(10, 39)]
    + ["1e30", "3.4028235e38", "-3.4028235e38"]
).astype(np.float32)
LIMIT_COLUMN_PATTERNS = ("l_{}", "{}_limit", "{}_uplim", "{}_upper_limit")  # the first is VizieR's
TRUE_STRINGS = ("1", "1.0", "true", "t", "yes", "y", "lae")
FALSE_STRINGS = ("0", "0.0", "false", "f", "no", "n", "nlae")

type TableLike = Table | Path | str

log = logging.getLogger(__name__)


def load_table(table: TableLike) -> Table:
    if isinstance(table, QTable):
        return Table(table, copy=False)
    return table if isinstance(table, Table) else tables.read_table(table, exact_ids=False)


def add_columns(table: Table, added: Table) -> Table:
    """A copy of `table` with more columns. An existing column with the name of a new one becomes input_NAME."""
    result = table.copy(copy_data=False)
    for name in added.colnames:
        if column_name := tables.find_column(result, name):
            renamed = column_name
            while tables.find_column(result, renamed):
                renamed = f"input_{renamed}"
            log.info("The input column %s is renamed to %s", column_name, renamed)
            result.rename_column(column_name, renamed)
        result[name] = added[name]
    return result


@dataclass(frozen=True)
class Measurements:
    """One column. `reported` is NaN where it is missing, and only a bound where it is a limit."""

    reported: np.ndarray
    is_upper_limit: np.ndarray
    is_lower_limit: np.ndarray

    @property
    def values(self) -> np.ndarray:
        """The measured numbers: NaN for missing values and for limits."""
        return np.where(self.is_upper_limit | self.is_lower_limit, np.nan, self.reported)

    def count_missing(self) -> dict[str, int]:
        """Count the rows with no value, and those with only a limit."""
        return {
            "missing": int(np.isnan(self.reported).sum()),
            "limits": int((self.is_upper_limit | self.is_lower_limit).sum()),
        }


class GalaxyCatalog:
    """A table, with `columns` mapping canonical names to its column names. `features` extends the canonical names."""

    def __init__(self, table: TableLike, columns: Mapping[str, str] | None, features: Sequence[str] = ()) -> None:
        self.table = load_table(table)
        self.source = tables.get_source_name(self.table)
        self.columns = {canonical_name.lower(): column_name for canonical_name, column_name in (columns or {}).items()}
        known = list(dict.fromkeys([*FEATURES, *OTHER_COLUMNS, *features]))
        for canonical_name, column_name in self.columns.items():
            if canonical_name not in known:
                raise UsageError(
                    f"--column {canonical_name}={column_name}: the name before = must be one of {', '.join(known)}"
                )
            tables.get_column(self.table, column_name)

    def has_column(self, name: str) -> bool:
        return tables.find_column(self.table, *self._get_aliases(name)) is not None

    def get_column_name(self, name: str) -> str:
        """The table's name for the column with the canonical `name`."""
        try:
            return tables.get_column(self.table, *self._get_aliases(name)).name
        except InputError as error:
            raise InputError(f"{error} (map one with --column {name}=COLUMN)") from None

    def get_groups(self, name: str) -> np.ndarray:
        """A categorical column, with one spelling for each category; empty strings if the column is absent."""
        if not self.has_column(name):
            return np.full(len(self.table), "")
        spellings, index = np.unique(tables.get_strings(self.table, self.get_column_name(name)), return_inverse=True)
        folded = [unicodedata.normalize("NFKC", spelling).casefold().rstrip(".") for spelling in spellings]
        _, first, inverse = np.unique(np.array(folded, str), return_index=True, return_inverse=True)
        return spellings[first][inverse][index]

    def get_measurements(self, name: str) -> Measurements:
        """A numeric column. A limit is ``<5`` or ``>5``, or is flagged in a column of LIMIT_COLUMN_PATTERNS."""
        column_name = self.get_column_name(name)
        is_upper_limit = is_lower_limit = np.zeros(len(self.table), bool)
        if self.table[column_name].dtype.kind in "biuf":
            reported = tables.get_floats(self.table, column_name)
        else:
            cells = tables.get_strings(self.table, column_name)
            is_upper_limit, is_lower_limit = np.char.startswith(cells, "<"), np.char.startswith(cells, ">")
            reported = tables.parse_floats(np.char.lstrip(cells, "<>= "), f"{self.source}: column {column_name}")
        if flag := tables.find_column(self.table, *(pattern.format(column_name) for pattern in LIMIT_COLUMN_PATTERNS)):
            flags = self._parse_booleans(flag, true=(*TRUE_STRINGS, "<", "<="), unknown=(">", ">="))
            is_upper_limit = is_upper_limit | (flags == 1)
            is_lower_limit = is_lower_limit | np.char.startswith(tables.get_strings(self.table, flag), ">")
        with np.errstate(over="ignore"):
            as_float32 = reported.astype(np.float32)  # the dtype of the trees
        known = np.isfinite(as_float32) & ~np.isin(as_float32, SENTINELS)
        return Measurements(np.where(known, reported, np.nan), is_upper_limit & known, is_lower_limit & known)

    def get_booleans(self, name: str) -> np.ndarray:
        """A boolean column as 1, 0 or NaN."""
        return self._parse_booleans(self.get_column_name(name))

    def _get_aliases(self, name: str) -> tuple[str, ...]:
        return (self.columns[name],) if name in self.columns else (name, *SYNONYMS.get(name, ()))

    def _parse_booleans(
        self, column_name: str, true: Sequence[str] = TRUE_STRINGS, unknown: Sequence[str] = ()
    ) -> np.ndarray:
        cells = np.char.lower(tables.get_strings(self.table, column_name))
        values = np.select([np.isin(cells, true), np.isin(cells, FALSE_STRINGS)], [1.0, 0.0], np.nan)
        is_missing = tables.is_missing(cells) | np.isin(cells, ["nan", "-99", "-99.0", *unknown])
        for row in np.flatnonzero(np.isnan(values) & ~is_missing)[:1]:
            raise InputError(
                f"{self.source}: column {column_name}, row {row + 1}: '{cells[row]}' is neither true nor false"
            )
        return values

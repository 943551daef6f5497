"""The types of text cells: numbers, booleans, identifiers and missing values."""

import re
from itertools import filterfalse

import numpy as np
from astropy.table import Column, MaskedColumn

SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?")
MISSING_WORDS = ("", '""', "-", "--", "...", "na", "n/a", "null", "none", *SPREADSHEET_ERRORS)
MISSING_STRINGS = {form for word in MISSING_WORDS for form in (word, word.upper(), word.title())}
IDENTIFIER_NAME = re.compile(r"(.*[\s_-])?(id|name)", re.IGNORECASE)  # a column in which 1.10 is not 1.1
MAX_CHARACTERS = 2 * 10**9  # in a text column, counting each cell as its longest, which is how numpy stores it


def is_missing(cells: np.ndarray | list[str]) -> np.ndarray:
    """The mask of strings that denote a missing value."""
    return np.fromiter(map(MISSING_STRINGS.__contains__, cells), bool, len(cells))


def parse_numbers(cells: np.ndarray) -> np.ndarray:
    """Convert strings to float64. Raises ValueError, naming the first row that is not a number."""
    values = np.empty(len(cells))
    for row, cell in enumerate(cells.tolist()):
        try:
            values[row] = float(_normalize_number(cell))
        except ValueError:
            advice = "; write a decimal point, and no thousands separator" if "," in cell else ""
            raise ValueError(f"row {row + 1}: {cell!r} is not a number{advice}") from None
    return values


def infer_column(name: str, cells: np.ndarray, allow_decimal_comma: bool) -> Column:
    """Convert strings to integers, floats or (from T and F) booleans. Identifiers such as 007 stay text."""
    strings = cells.tolist()
    mask = is_missing(strings)
    try:
        present = _convert(name, list(filterfalse(MISSING_STRINGS.__contains__, strings)), allow_decimal_comma)
    except (ValueError, OverflowError):
        if (width := max(map(len, strings), default=0) or 1) * len(cells) > MAX_CHARACTERS:
            raise ValueError(f"column {name}, with cells of up to {width} characters, exceeds the size limit") from None
        return Column(np.array(strings, f"U{width}"), copy=False)
    values = np.zeros(len(cells), present.dtype)
    values[~mask] = present
    fill_value = {"f": np.nan, "i": np.iinfo(np.int64).min}.get(values.dtype.kind)
    return MaskedColumn(values, mask=mask, fill_value=fill_value) if mask.any() else Column(values, copy=False)


def _convert(name: str, cells: list[str], allow_decimal_comma: bool) -> np.ndarray:
    text = "\n" + "\n".join(cells)
    is_integer = not re.search(r"[^-0-9\n]", text)
    if not len(cells) or re.search(r"\n[+-]?0\d", text) or (not is_integer and IDENTIFIER_NAME.fullmatch(name)):
        raise ValueError("the column is text")
    if text.count("\n") > len(cells):
        raise ValueError("a cell has several lines")
    if is_integer:
        return np.fromiter(map(int, cells), np.int64)
    if re.fullmatch(r"(?:\n[TF])++", text):
        return np.array(cells) == "T"
    if allow_decimal_comma and "." not in text:
        text = text.replace(",", ".")
    return np.fromiter(map(float, _normalize_number(text).split("\n")[1:]), float)


def _normalize_number(text: str) -> str:
    """Python reads 1_2 as 12, and papers print a typographic minus."""
    return text.replace("_", " ").replace("\N{MINUS SIGN}", "-")

"""Locating the header and the rows of a text table, among titles and comments. `numpy.loadtxt` splits the cells."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import filterfalse, islice

import numpy as np
from astropy import units

from lae_plugin.common.cells import MISSING_STRINGS, SPREADSHEET_ERRORS

DELIMITERS = "\t", ";", "|", ","  # the comma last, as it may be a decimal mark; whitespace is the fallback
SAMPLE_LINES = 100
MAX_COLUMNS = 10_000
QUOTED_CELL = re.compile(r'(?<![^\s;|,])"(?:[^"]|"")*+"')
HASH_ID = re.compile(r"#\w")
NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")


def read_cells(lines: list[str]) -> tuple[dict[str, np.ndarray], str | None]:
    """The strings of each column, and the delimiter. Raises ValueError with the cause."""
    sample = dict(islice(((i, line) for i, line in enumerate(lines) if not _is_comment(line)), SAMPLE_LINES))
    if not sample:
        raise ValueError("it is empty, or holds only comments")
    delimiter, width = _choose_delimiter(lines[min(sample) : min(sample) + 5 * SAMPLE_LINES])
    names, start = _find_header(lines, sample, delimiter, width)
    if len(names) > MAX_COLUMNS:
        raise ValueError(f"it has more than the limit of {MAX_COLUMNS} columns")
    rows = dict(_select_rows(lines, start, delimiter, len(names)))
    try:
        cells = _split_lines([(delimiter or " ").join(['""'] * len(names)), *rows.values()], delimiter)
    except ValueError:
        counts = ((number, len(_split_line(row, delimiter))) for number, row in rows.items())
        number, count = next(pair for pair in counts if pair[1] != len(names))
        raise ValueError(f"line {number} has {count} cells, but the header has {len(names)}") from None
    cells = cells[(cells != "").any(axis=1)]
    if len(cells) and cells[-1, 0].lower() in ("total", "totals", "sum"):
        raise ValueError("its last row is a row of totals; delete it")
    columns = {}
    for index, name in enumerate(names):
        if name in columns:
            raise ValueError(f"two columns are named {name}")
        if name or (cells[:, index] != "").any():
            columns[name or f"col{index + 1}"] = cells[:, index]
    return columns, delimiter


def _choose_delimiter(lines: Iterable[str]) -> tuple[str | None, int]:
    """The delimiter that gives the most rows the same number of cells, and that number."""
    rows = list(filterfalse(_is_comment, QUOTED_CELL.sub("x", "\n".join(lines)).split("\n")))
    modes = {}
    for delimiter in *DELIMITERS, None:
        counts = Counter(len(row.split(delimiter)) for row in rows)
        modes[delimiter] = max((row_count, width) for width, row_count in counts.items())
    best = max((each for each in DELIMITERS if modes[each][1] > 1), key=lambda each: modes[each][0], default=None)
    return best, modes[best][1]


def _split_lines(lines: Iterable[str], delimiter: str | None) -> np.ndarray:
    # loadtxt takes a quote after a space literally, and a lone quote between tabs (a ditto mark) for an opening one.
    pattern = r'(?<![^\t])"(?![^\t\n])' if delimiter == "\t" else rf'(?<![^{delimiter or ","}]) +(?="("")*(?!"))'
    lines = (re.sub(pattern, '""""' * (delimiter == "\t"), line) if '"' in line else line for line in lines)
    dtype = np.dtypes.StringDType()
    return np.strings.strip(np.loadtxt(lines, dtype, comments=None, delimiter=delimiter, quotechar='"', ndmin=2))


def _split_line(line: str, delimiter: str | None) -> list[str]:
    if '"' in line:
        return _split_lines([line], delimiter)[0].tolist()
    return [cell.strip() for cell in line.split(delimiter)]


def _is_comment(line: str) -> bool:
    """Whether `line` is a comment, a Markdown fence, or blank apart from delimiters."""
    is_marked = line.lstrip().startswith(("#", "```")) and not line.startswith(SPREADSHEET_ERRORS)
    return is_marked or not line.strip().strip(" \t,;|")


def _is_unit_row(cells: list[str]) -> bool:
    if any(cell in MISSING_STRINGS or cell.startswith(("[", "(")) for cell in cells):
        return True
    return not any(isinstance(units.Unit(cell, parse_strict="silent"), units.UnrecognizedUnit) for cell in cells)


def _find_header(lines: list[str], sample: dict[int, str], delimiter: str | None, width: int) -> tuple[list[str], int]:
    """The column names, and the index of the first line of data."""
    for index, line in sample.items():
        cells = _split_line(line, delimiter)
        filled_count, number_count = sum(map(bool, cells)), sum(bool(NUMBER.fullmatch(cell)) for cell in cells)
        if filled_count <= min(width / 2, 2) or (index and not number_count and len(cells) < width):
            continue  # a title
        if number_count:  # TOPCAT and numpy.savetxt write the names in a comment
            comments = [_split_line(text.strip().lstrip("#"), delimiter) for text in filter(_is_comment, lines[:index])]
            if headers := [row for row in comments[::-1] if len(row) == len(cells) and not NUMBER.fullmatch(row[0])]:
                return min(headers, key=_is_unit_row), index
            if number_count >= filled_count / 4:  # below that it is a header: a band may be named 814
                raise ValueError(f"line {index + 1} holds numbers, but no line above it names its {len(cells)} columns")
        if len(cells) >= width or filled_count > 2:
            return cells, index + 1
    raise ValueError("no line names the columns")


def _select_rows(lines: list[str], start: int, delimiter: str | None, width: int) -> Iterator[tuple[int, str]]:
    """Yield the line number and text of each row of data, which a quoted cell may extend over several lines."""

    def starts_with_number(line: str) -> bool:
        cell = line.split(delimiter, 1)[0].strip('" ') if line.strip() else ""
        return cell in MISSING_STRINGS or bool(NUMBER.fullmatch(cell))

    # "#1,2.5" is a row whose identifier is #1, unless the first column is numeric: then it is commented out.
    first_rows = list(islice(filterfalse(_is_comment, lines[start:]), SAMPLE_LINES))
    allows_hash = not (first_rows and all(map(starts_with_number, first_rows)))
    open_quote = re.compile(rf'(^|[{delimiter or r"\s"}]) *"([^"]|"")*+$(?<!\t")')
    remaining = enumerate(lines[start:], start + 1)
    for number, row in remaining:
        is_hash_row = allows_hash and HASH_ID.match(row) and len(_split_line(row, delimiter)) == width
        if _is_comment(row) and not is_hash_row:
            continue
        if row.count('"') % 2 and open_quote.search(row):
            parts = [row]
            for _, line in remaining:
                parts.append(line)
                is_row = len(line.split(delimiter)) == len(row.split(delimiter)) == width > 1
                if is_row and starts_with_number(row) == starts_with_number(line):
                    raise ValueError(f"the quote on line {number} is not closed before the next row")
                if line.count('"') % 2:
                    break
            else:
                raise ValueError(f"the quote on line {number} is never closed")
            row = "\n".join(parts)
        while row[-1] == delimiter and len(_split_line(row, delimiter)) > width:
            row = row[:-1]
        yield number, row

"""The byte encoding of FITS cards, table rows and padding, for copies in which unedited bytes stay the same."""

import functools
import math
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

BLOCK_BYTES, CARD_BYTES = 2880, 80
_CONTINUED_CHARACTERS = 67  # of a long string on one card, without the quotes and the ampersand
_STRING_VALUE = re.compile(r" *'((?:[^']|'')*)'")
_COLUMN_KEYWORDS = b"TFIELDS", b"TTYPE", b"TFORM", b"TDIM", b"TZERO", b"TSCAL"
_COLUMN_DTYPES = {"L": "?", "B": "u1", "I": ">i2", "J": ">i4", "K": ">i8", "E": ">f4", "D": ">f8"}  # by TFORM
# By TFORM and TZERO. FITS has unsigned bytes and signed words; it stores other integers offset by half their range.
_OFFSET_DTYPES = {("B", -(2**7)): "i1", ("I", 2**15): ">u2", ("J", 2**31): ">u4", ("K", 2**63): ">u8"}


def find_card(header: bytes, prefix: bytes) -> int:
    """Return the offset of the first card that starts with `prefix`, or -1."""
    start = header.find(prefix)
    while start > 0 and start % CARD_BYTES:
        start = header.find(prefix, start + 1)
    return start


def parse_value(header: bytes, start: int = 0) -> Any:
    """Return the value of the card at offset `start`: None if it is blank, and its text if it is invalid."""
    end = start + CARD_BYTES
    field = header[start + 9 : end].decode("latin-1")
    if match := _STRING_VALUE.match(field):
        text = match[1].replace("''", "'").rstrip()
        while text.endswith("&") and header.startswith(b"CONTINUE", end):
            match, end = _STRING_VALUE.match(header[end + 8 : end + CARD_BYTES].decode("latin-1")), end + CARD_BYTES
            text = text[:-1] + (match[1].replace("''", "'").rstrip() if match else "")
        return text
    text = field.partition("/")[0].strip()
    if text.removeprefix("-").isdecimal():
        return int(text)
    with suppress(ValueError):
        return float(text.replace("D", "E"))
    return {"T": True, "F": False, "": None}.get(text, text)


def split_cards(header: bytes) -> list[bytes]:
    """Return the cards before END. A long string's CONTINUE cards stay joined to its first."""
    cards: list[bytes] = []
    for start in range(0, find_card(header, b"END     "), CARD_BYTES):
        card = header[start : start + CARD_BYTES]
        if card.startswith(b"CONTINUE") and cards:
            cards[-1] += card
        else:
            cards.append(card)
    return cards


def join_cards(cards: list[bytes]) -> bytes:
    """Return a header with END and padding."""
    header = b"".join(cards) + b"END".ljust(CARD_BYTES)
    return header + make_padding(len(header), b" ")


def make_padding(size: int, filler: bytes = b"\0") -> bytes:
    """Return the bytes that extend `size` bytes to whole FITS blocks."""
    return filler * (-size % BLOCK_BYTES)


def get_keyword(card: bytes) -> str:
    return card[:8].decode("latin-1").strip()


def remove_cards(cards: list[bytes], keywords: Collection[str]) -> list[bytes]:
    return [card for card in cards if get_keyword(card) not in keywords]


def update_cards(cards: list[bytes], values: Mapping[str, Any]) -> list[bytes]:
    """Return `cards` with new `values`. The keywords that are absent are appended."""
    added = {keyword: make_card(keyword, value) for keyword, value in values.items()}
    return [added.pop(get_keyword(card), card) for card in cards] + list(added.values())


def make_card(keyword: str, value: str | float) -> bytes:
    """Encode a boolean, a number, or ASCII text of any length."""
    if not isinstance(value, str):
        return f"{keyword:<8}= {'FT'[value] if isinstance(value, bool) else str(value).upper():>20}".ljust(
            CARD_BYTES
        ).encode()
    # A quote is doubled, and the two must stay on one card.
    step = _CONTINUED_CHARACTERS // 2 if "'" in value else _CONTINUED_CHARACTERS
    pieces = [value[start : start + step].replace("'", "''") for start in range(0, len(value) or 1, step)]
    starts = [f"{keyword:<8}= "] + ["CONTINUE  "] * (len(pieces) - 1)
    texts = [f"{piece}&" for piece in pieces[:-1]] + [pieces[-1].ljust(8)]
    cards = (f"{start}'{text}'".ljust(CARD_BYTES) for start, text in zip(starts, texts, strict=True))
    return "".join(cards).encode("ascii")


def parse_table_dtype(header: bytes) -> np.dtype | None:
    """Return the dtype that fitsio gives a binary table, or None if a column is scaled or of a rare format."""
    starts = range(0, len(header), CARD_BYTES)
    return _parse_column_cards(
        tuple(header[i : i + CARD_BYTES] for i in starts if header.startswith(_COLUMN_KEYWORDS, i))
    )


@functools.lru_cache(maxsize=32)
def _parse_column_cards(cards: tuple[bytes, ...]) -> np.dtype | None:
    values, columns = {get_keyword(card): parse_value(card) for card in cards if card[8:9] == b"="}, []
    for number in range(1, 1 + values["TFIELDS"]):
        match = re.fullmatch(r"([1-9]\d*)?([ALBIJKED])", str(values.get(f"TFORM{number}")))
        if not match or values.get(f"TSCAL{number}", 1) != 1:
            return None
        count, code, zero = int(match[1] or 1), match[2], values.get(f"TZERO{number}", 0)
        shape = [int(size) for size in re.findall(r"\d+", str(values.get(f"TDIM{number}", count)))][::-1]
        dtype = _OFFSET_DTYPES.get((code, zero)) if zero else _COLUMN_DTYPES.get(code, f"U{count}")
        if not dtype or math.prod(shape) != count or (code == "A" and len(shape) > 1):
            return None
        columns.append((str(values[f"TTYPE{number}"]), dtype, tuple(shape) if count > 1 and code != "A" else ()))
    return np.dtype(columns)


@functools.lru_cache(maxsize=32)
def get_stored_dtype(dtype: np.dtype) -> np.dtype:
    """Return the layout of a structured dtype in a binary table: big-endian, with text as bytes."""
    columns = [(name, dtype[name].base.str.replace("U", "S"), dtype[name].shape) for name in dtype.names or ()]
    return np.dtype(columns).newbyteorder(">")


def encode_column(values: np.ndarray) -> np.ndarray:
    """Return the stored form of a column. FITS stores booleans as T and F."""
    return np.where(values, ord("T"), ord("F")) if values.dtype.kind == "b" else _flip_offset(values)


def decode_column(stored: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Invert `encode_column` for a column of `dtype`."""
    return stored == ord("T") if np.dtype(dtype).kind == "b" else _flip_offset(stored.astype(dtype))


def encode_rows(rows: np.ndarray) -> np.ndarray:
    """Return a structured array as a binary table stores it, with shape (row count, bytes per row)."""
    stored = rows.astype(get_stored_dtype(rows.dtype))
    for column in (stored[name] for name in stored.dtype.names or () if _is_recoded(stored.dtype[name].base)):
        (column.view("u1") if column.dtype.kind == "b" else column)[...] = encode_column(column)
    return stored.view("u1").reshape(len(stored), stored.itemsize)


def decode_rows(data: bytes | bytearray, dtype: np.dtype, row_count: int) -> np.ndarray:
    """Invert `encode_rows` for rows of `dtype`. Text loses its trailing spaces."""
    stored, rows = np.frombuffer(data, get_stored_dtype(dtype), row_count), np.empty(row_count, dtype)
    for name in dtype.names or ():
        column, base = stored[name], dtype[name].base
        if base.kind == "U":  # widening the bytes is several times faster than numpy's decoding
            column = np.char.rstrip(column).astype(column.dtype).view("u1").astype("u4").view(base)
        elif _is_recoded(base):
            column = decode_column(column.view("u1") if base.kind == "b" else column, base)
        rows[name] = column
    return rows


def _is_recoded(dtype: np.dtype) -> bool:
    return dtype.kind in ("bi" if dtype.itemsize == 1 else "u")


def _flip_offset(values: np.ndarray) -> np.ndarray:
    if not _is_recoded(values.dtype):
        return values
    return values ^ np.array(1 << (8 * values.itemsize - 1)).astype(values.dtype)

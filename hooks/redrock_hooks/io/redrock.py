"""Reading a redrock file, and making a copy of it in which some rows are replaced.

The copy is spliced from the file's own bytes, so whatever is not replaced stays bit for bit.
"""

from __future__ import annotations

import gzip
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from redrock_hooks.errors import InputError
from redrock_hooks.io import raw_fits
from redrock_hooks.io.fits import MAX_BYTES, translate_read_errors
from redrock_hooks.io.hdus import Hdu, Header, open_hdus
from redrock_hooks.io.targetids import match_targetids
from redrock_hooks.io.templates import TemplateFile, replace_plugin_templates

REQUIRED_COLUMNS = {"Z": "f", "ZERR": "f", "ZWARN": "iu", "CHI2": "f", "DELTACHI2": "f", "SPECTYPE": "U", "COEFF": "f"}
WRITER_KEYWORD = "WRITER"  # of the HDU ORIGINAL: which command may replace the file
_CHECKSUMS = "CHECKSUM", "DATASUM"  # dropped from an HDU that changes


@dataclass(frozen=True, eq=False)
class RedrockFile:
    """A ``redrock-*`` file, or the ``rrmodel-*`` file that repeats its REDSHIFTS, held in memory.

    Attributes
    ----------
    path : Path
    header : mapping
        The primary header.
    redshifts : ndarray
        REDSHIFTS as stored, with any plugin's rows.
    original : ndarray
        Redrock's own rows: REDSHIFTS with those of the HDU ORIGINAL restored.
    hdus : list of Hdu
    """

    path: Path
    header: Header
    redshifts: np.ndarray
    original: np.ndarray
    hdus: list[Hdu]
    _original_bytes: np.ndarray  # (rows, bytes per row)
    _content: bytearray
    _is_gzipped: bool

    @property
    def overridden(self) -> bool:
        """Whether the host wrote the file."""
        return any(hdu.name == "ORIGINAL" for hdu in self.hdus)

    def get_image(self, name: str) -> np.ndarray:
        """Return a view of a floating-point image. Raises `InputError` if there is none of this name."""
        for hdu in self.hdus:
            if hdu.name == name and hdu.bitpix in (-32, -64):
                return np.ndarray(hdu.shape, f">f{-hdu.bitpix // 8}", self._content, hdu.data_start)
        raise InputError(f"{self.path}: has no floating-point image {name}")

    def serialize_with_rows(
        self,
        redshifts: np.ndarray,
        rows: np.ndarray,
        templates: Sequence[TemplateFile] = (),
        images: Mapping[str, np.ndarray] | None = None,
        writer: str = "",
    ) -> bytes:
        """Return the bytes of Redrock's file with `rows` taken from `redshifts`, and the replaced rows in ORIGINAL.

        Parameters
        ----------
        redshifts : ndarray
            With the length and dtype of `original`, but for a COEFF that may be wider.
        rows : ndarray
            The indices of the rows that changed.
        templates : sequence of TemplateFile
            Listed in the headers, in place of those of earlier plugins.
        images : mapping, optional
            New values for `rows` of floating-point images, by HDU name.
        writer : str
            The value of `WRITER_KEYWORD`, if any.
        """
        parts: list[bytes | memoryview] = []
        original = []
        for hdu in self.hdus:
            header = hdu.header.raw
            data = old_data = memoryview(self._content)[hdu.data_start : hdu.end]
            if hdu.index == 0 or hdu.name == "REDSHIFTS":
                header = replace_plugin_templates(hdu.header, self.header, templates)
            if hdu.name == "REDSHIFTS":
                header, table = _widen_stored_coefficients(header, self._original_bytes, self.original, redshifts)
                # With all repeats of a TARGETID, the k-th in ORIGINAL is the k-th in REDSHIFTS.
                replaced = table[np.isin(self.original["TARGETID"], self.original["TARGETID"][rows])]
                original = [_make_original_header(header, len(replaced), writer), _pad_array(replaced)]
                table[rows] = raw_fits.encode_rows(redshifts[rows])
                data = memoryview(_pad_array(table))
            elif images and hdu.name in images:
                image = self.get_image(hdu.name).copy()
                image[rows] = images[hdu.name]
                data = memoryview(_pad_array(image))
            if header != hdu.header.raw or (data is not old_data and data.tobytes() != old_data.tobytes()):
                header = raw_fits.join_cards(raw_fits.remove_cards(raw_fits.split_cards(header), _CHECKSUMS))
            if hdu.name != "ORIGINAL":
                parts += header, data
        content = b"".join([*parts, *original])
        return gzip.compress(content, 1, mtime=0) if self._is_gzipped else content


def read_redrock(path: str | Path) -> RedrockFile:
    """Read a redrock file. Raises `InputError` if it is unusable."""
    path = Path(path)
    with open_hdus(path) as file, translate_read_errors(path):
        if file.size > MAX_BYTES:
            raise InputError(f"{path}: larger than {MAX_BYTES >> 30} GB")
        content, redshifts = file.read_bytes(0, file.size), file.read_target_table("REDSHIFTS")
        replaced = file.read_target_table("ORIGINAL") if "ORIGINAL" in file.named else None
    if any(hdu.name in ("REDSHIFTS", "ORIGINAL") and hdu is not file.named[hdu.name] for hdu in file.hdus):
        raise InputError(f"{path}: has REDSHIFTS or ORIGINAL twice")
    _check_columns(path, redshifts, file.named["REDSHIFTS"].header)

    def get_row_bytes(name: str) -> np.ndarray:
        return np.ndarray(file.named[name].shape, "u1", content, file.named[name].data_start)

    original, original_bytes = redshifts.copy(), get_row_bytes("REDSHIFTS").copy()
    if replaced is not None:
        rows = match_targetids(replaced["TARGETID"], redshifts["TARGETID"])
        has_same_width = file.named["ORIGINAL"].shape[1] == original_bytes.shape[1]
        if replaced.dtype != redshifts.dtype or not has_same_width or (rows < 0).any():
            raise InputError(f"{path}: ORIGINAL does not match REDSHIFTS")
        original[rows], original_bytes[rows] = replaced, get_row_bytes("ORIGINAL")
    header = file.hdus[0].header
    return RedrockFile(path, header, redshifts, original, file.hdus, original_bytes, content, file.is_gzipped)


def count_coefficients(redshifts: np.ndarray) -> int:
    """Return the width of COEFF."""
    return redshifts.dtype["COEFF"].itemsize // redshifts.dtype["COEFF"].base.itemsize


def widen_coefficients(redshifts: np.ndarray, width: int) -> np.ndarray:
    """Pad COEFF with zeros to at least `width`. Redrock trims it to its fits' width, which for archetypes is 1."""
    if (old_width := count_coefficients(redshifts)) >= width:
        return redshifts
    columns = [
        (name, code, (width,)) if name == "COEFF" else (name, code, *shape)
        for name, code, *shape in redshifts.dtype.descr
    ]
    widened, others = np.zeros(len(redshifts), columns), [column[0] for column in columns if column[0] != "COEFF"]
    widened[others], widened["COEFF"][:, :old_width] = redshifts[others], redshifts["COEFF"].reshape(-1, old_width)
    return widened


def replace_rows(redshifts: np.ndarray, rows: np.ndarray, fits: Mapping[str, ArrayLike]) -> np.ndarray:
    """Return a copy of `redshifts` with new values in `rows`. Raises ValueError if one does not fit its dtype."""
    redshifts = redshifts.copy()
    for name in redshifts.dtype.names or ():
        column = redshifts[name]
        if name == "LEGCOEFF" and "COEFF" in fits:
            column[rows] = 0  # an archetype's polynomial is part of the old fit
        if name not in fits or not len(rows):
            continue
        values = np.asarray(fits[name])
        if name == "COEFF":
            column = column.reshape(len(column), -1)
            values, width = np.atleast_2d(values), column.shape[1]
            if values[:, width:].any():
                raise ValueError(f"COEFF holds {width} coefficients, and the new fit has {values.shape[1]}")
            values = np.pad(values[:, :width], [(0, 0), (0, max(width - values.shape[1], 0))])
        stored = values.astype(column.dtype)
        if column.dtype.kind != "f" and (stored != values).any():
            raise ValueError(f"{values[stored != values][0]} does not fit into the column {name} ({column.dtype})")
        if name == "TARGETID" and (stored != column[rows]).any():
            raise ValueError("a new fit may not change TARGETID")
        column[rows] = stored
    return redshifts


def _check_columns(path: Path, redshifts: np.ndarray, header: Header) -> None:
    for name, kinds in REQUIRED_COLUMNS.items():
        if name not in (redshifts.dtype.names or ()) or redshifts.dtype[name].base.kind not in kinds:
            raise InputError(f"{path}: REDSHIFTS has no column {name} of the expected type")
    if header.get("PCOUNT") or raw_fits.parse_table_dtype(header.raw) is None:
        raise InputError(f"{path}: REDSHIFTS has scaled or variable-length columns, which Redrock never writes")


def _pad_array(array: np.ndarray) -> bytes:
    return array.tobytes() + raw_fits.make_padding(array.nbytes)


def _widen_stored_coefficients(
    header: bytes, row_bytes: np.ndarray, old: np.ndarray, new: np.ndarray
) -> tuple[bytes, np.ndarray]:
    """Return the header and a copy of the rows of the table `old`, with COEFF as wide as in `new`."""
    if not (added_count := new.dtype["COEFF"].itemsize - old.dtype["COEFF"].itemsize):
        return header, row_bytes.copy()
    names, stored = list(old.dtype.names or ()), raw_fits.get_stored_dtype(old.dtype)
    number = names.index("COEFF") + 1
    end = sum(stored[name].itemsize for name in names[:number])
    values: dict[str, str | int] = {
        "NAXIS1": stored.itemsize + added_count,
        f"TFORM{number}": f"{count_coefficients(new)}{'D' if stored['COEFF'].base.itemsize == 8 else 'E'}",
    }
    cards = raw_fits.update_cards(raw_fits.remove_cards(raw_fits.split_cards(header), [f"TDIM{number}"]), values)
    return raw_fits.join_cards(cards), np.insert(row_bytes, [end] * added_count, 0, axis=1)


def _make_original_header(redshifts_header: bytes, row_count: int, writer: str) -> bytes:
    """Return the header of ORIGINAL, from the cards of REDSHIFTS that describe its columns."""
    structure = re.compile(rb"(XTENSION|BITPIX|NAXIS\d?|[PG]COUNT|TFIELDS|T(TYPE|FORM|UNIT|NULL|DIM|ZERO|SCAL)\d+) *=")
    cards = [card for card in raw_fits.split_cards(redshifts_header) if structure.match(card)]
    values = {"NAXIS2": row_count, "EXTNAME": "ORIGINAL", **({WRITER_KEYWORD: writer} if writer else {})}
    return raw_fits.join_cards(raw_fits.update_cards(cards, values))

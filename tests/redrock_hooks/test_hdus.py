"""The host's own FITS decoding, against fitsio and astropy."""

import fitsio
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from hypothesis import given
from hypothesis import strategies as st

from redrock_hooks.hookspecs import Result
from redrock_hooks.io import raw_fits
from redrock_hooks.io.hdus import Header, open_hdus
from redrock_hooks.io.sidecar import serialize_sidecar

COLUMNS = [
    *[("TARGETID", "i8"), ("FLAG", "?"), ("FLAGS", "?", (3,)), ("BYTE", "u1"), ("SIGNED", "i1"), ("SHORT", "i2")],
    *[("U2", "u2"), ("U4", "u4"), ("U8", "u8"), ("FLOAT", "f4"), ("MATRIX", "f8", (3, 2)), ("TEXT", "U7")],
]


def make_table(columns):
    rng, table = np.random.default_rng(0), np.zeros(5, columns)
    for name in table.dtype.names:
        column = table[name]
        if column.dtype.kind == "U":
            column.T[...] = ["", " a", "a b", "1234567", "x"]
        elif column.dtype.kind in "iu":
            limits = np.iinfo(column.dtype)
            column[...] = rng.integers(limits.min, limits.max, column.shape, column.dtype, endpoint=True)
        else:
            column[...] = rng.normal(size=column.shape).clip(0)
    return table


def assert_same_table(table, expected):
    assert table.dtype == expected.dtype
    for name in expected.dtype.names:
        np.testing.assert_array_equal(table[name], expected[name])


@pytest.mark.parametrize("rare_columns", [[], [("COMPLEX", "c8")], [("WORDS", "U7", (2,))]])
def test_a_table_reads_as_it_does_in_fitsio(tmp_path, rare_columns):
    fitsio.write(path := tmp_path / "table.fits", make_table(COLUMNS + rare_columns), extname="FIBERMAP")
    with open_hdus(path) as file:
        assert_same_table(file.read_target_table("FIBERMAP"), fitsio.read(path, trim_strings=True))


def test_real_files_read_as_they_do_in_fitsio(shared):
    for path in (shared / "real/coadds").iterdir():
        with open_hdus(path) as file, fitsio.FITS(path) as hdus:
            assert_same_table(file.read_target_table("FIBERMAP"), hdus["FIBERMAP"].read(trim_strings=True))
            assert [hdu.end for hdu in file.hdus] == [hdu.get_offsets()["data_end"] for hdu in hdus]
            expected = fits.getheader(path)
            assert dict(file.hdus[0].header) == {key: expected[key] for key in expected if key not in ("COMMENT", "")}


@given(
    st.text("ab'& ", max_size=200).map("{}x".format)
    | st.integers(-(2**63), 2**63)
    | st.floats(-1e30, 1e30)
    | st.booleans()
)
def test_a_value_survives_as_a_card(value):
    raw = raw_fits.join_cards([raw_fits.make_card("KEY", value), raw_fits.make_card("NEXT", 1)])
    for header in Header(raw), fits.Header.fromstring(raw):
        assert (header["KEY"], type(header["KEY"]), header["NEXT"]) == (value, type(value), 1)


def test_a_sidecar_holds_any_table_and_is_valid_fits(tmp_path):
    table, path = make_table(COLUMNS), tmp_path / "fake-x.fits"
    result = Result(table, {"FLOAT": ("km/s", "A velocity")})
    path.write_bytes(
        serialize_sidecar("fake", result, {"LEVEL": (0.5, "A level")}, {"COADD": "/long" * 40, "NIGHT": 3})
    )
    stored = fitsio.read(path, "FAKE")
    assert_same_table(stored.astype(table.dtype), table)
    assert Table.read(path)["FLOAT"].unit == "km/s"
    with fits.open(path) as hdus:
        hdus.verify("exception")
        for hdu in hdus:
            assert [hdu.header[key] for key in ("LEVEL", "COADD", "NIGHT")] == [0.5, "/long" * 40, 3]

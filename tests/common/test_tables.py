import csv

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import MaskedColumn, Table
from hypothesis import given, settings
from hypothesis import strategies as st

from lae_plugin.common import tables
from lae_plugin.common.tables import get_column, get_floats, get_strings, read_table, write_table
from redrock_hooks.errors import InputError, UsageError
from tests.support.fuzzing import corrupt_bytes

CLEAN = "TARGETID,name,z\n39089837499744649,007,3.5\n39089837499744651,010,\n"
COMMENTS = st.lists(st.sampled_from([*'x ,;|\t"#', "\nx", "\n#", "\n\nx"])).map(lambda parts: f"a{''.join(parts)}b")
SUFFIXES = [".csv", ".ecsv", ".fits", ".fits.gz", ".vot"]


def read_text(directory, text):
    path = directory / "table.csv"
    path.write_bytes(text.encode())
    return read_table(path)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").upper(),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", " , ").replace("\n", ",\n"),
        "My targets,,\n\n# graded on Monday\n" + CLEAN.replace("5\n", "5\n,,\n  \n# a remark\n"),
        "# made by TOPCAT\n# " + CLEAN.replace(",\n", ",n/a\n").replace(",", "   "),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    table = read_text(tmp_path, text)
    assert list(get_column(table, "targetid")) == [39089837499744649, 39089837499744651]
    assert list(get_strings(table, "Name")) == ["007", "010"]
    np.testing.assert_equal(get_floats(table, "Z"), [3.5, np.nan])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("1,2\n3,4\n", "no line above it names"),
        ("a,z\n1,2\n3,4\n5\n", "line 4 has 1 cells"),
        ("# 1 id Number\n# 2 m Mass\n# 3 z Redshift\n1 9 3\n", "no line above it names"),
        ("a\tz\n1\t2,5\n", "write a decimal point"),
        ("z,z\n1,2\n", "two columns are named z"),
        ("a,b\n1,2\n", "no column z; it has a, b"),
        ("a,z\n1,2\n3,about 4\n", "column z, row 2: 'about 4' is not a number"),
        ('ID,z,note\n1,2,"odd\n2,3,offset 1"\n', "the quote on line 2"),
        ("a,z\nx,2\nTotal,2\n", "totals"),
        pytest.param("a,z\n" + "x" * 100_000 + ",2\n" + "y,3\n" * 30_000, "exceeds the size limit", id="one long cell"),
        ('z,a\n1,"open\n2,b\n', "quote"),
        ("TARGETID,z\n3.90898E+16,2\n39089837499744649,3\n", "TARGETID holds rounded numbers"),
        ("TARGETID,z\n39089837499744600,2\n39089837499744700,3\n39089837499745100,3\n", "rounded to 15 digits"),
        ("TARGETID,z\n5,2\n,3\n", "TARGETID has no value in row 2"),
    ],
)
def test_an_ambiguous_table_is_rejected_with_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"table.csv: .*{cause}"):
        get_floats(read_text(tmp_path, text), "z")


def test_identifiers_that_look_like_numbers_stay_text(tmp_path):
    table = read_text(tmp_path, "a,b,c,d,Image ID,z\n1_2,123456789012345678901234,NONE,-0012,1.10,1\n")
    assert list(table[0]) == ["1_2", "123456789012345678901234", "NONE", "-0012", "1.10", 1]


def test_a_line_within_quotes_is_no_comment(tmp_path):
    assert list(read_text(tmp_path, 'z,note\n# none\n1,"two\n# lines"\n# none\n')["note"]) == ["two\n# lines"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('z\tnote\n1\tclear\n2\t"\n3\t"\n', {"z": [1, 2, 3], "note": ["clear", '"', '"']}),
        ('z,note\n1,2" away\n2, "a, ""b"""\n', {"z": [1, 2], "note": ['2" away', 'a, "b"']}),
        ("id,z\n#1,3\n# a, remark\n#2b,4\nc,5\n", {"id": ["#1", "#2b", "c"], "z": [3, 4, 5]}),
        ("id,z\n#1,3\n", {"id": ["#1"], "z": [3]}),
        ("# z ew\n# -- Angstrom\n3 20\n", {"z": [3], "ew": [20]}),
        ("# ra dec\n# deg deg\n3 20\n", {"ra": [3], "dec": [20]}),
        ("is_lae,z\nT,1\nF,2\n,3\n", {"is_lae": [True, False, None], "z": [1, 2, 3]}),
        ("a,b,z\n1,2,3,\n4,5,,\n", {"a": [1, 4], "b": [2, 5], "z": [3, None]}),
    ],
)
def test_no_row_or_header_is_lost(tmp_path, text, expected):
    assert {column.name: column.tolist() for column in read_text(tmp_path, text).itercols()} == expected


@pytest.mark.parametrize(("name", "file_format"), [("t.tbl", "ipac"), ("t.mrt", "mrt"), ("t.dat", "mrt")])
def test_fixed_width_journal_and_archive_tables_are_read(tmp_path, name, file_format):
    table = Table({"TARGETID": [39089837499744649, 39089837499744651], "note": ["two words", "x"], "z": [2.5, 3.0]})
    table.write(tmp_path / name, format=f"ascii.{file_format}")
    assert [tuple(row) for row in read_table(tmp_path / name)] == [tuple(row) for row in table]


def test_an_undefined_fits_logical_is_neither_true_nor_false(tmp_path):
    Table({"is_lae": [True, False, True]}).write(tmp_path / "in.fits")
    (tmp_path / "in.fits").write_bytes((tmp_path / "in.fits").read_bytes().replace(b"TFT", b"TF\0"))
    table = read_table(tmp_path / "in.fits")
    assert isinstance(table["is_lae"], MaskedColumn)
    write_table(table, tmp_path / "out.fits")
    np.testing.assert_equal(get_floats(read_table(tmp_path / "out.fits"), "is_lae"), [1, 0, np.nan])


def test_a_changed_table_does_not_inherit_a_checksum(tmp_path):
    fits.table_to_hdu(Table({"z": [1.0, 2.0]})).writeto(tmp_path / "in.fits", checksum=True)
    write_table(read_table(tmp_path / "in.fits")[:1], tmp_path / "out.fits")
    assert not {"CHECKSUM", "DATASUM"} & set(fits.getheader(tmp_path / "out.fits", 1))


def test_a_spreadsheet_error_is_missing_and_not_a_comment(tmp_path):
    np.testing.assert_equal(get_floats(read_text(tmp_path, "z,a\n#DIV/0!,1\n#3,1\n2,1\n"), "z"), [np.nan, 2])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_format_keeps_identifiers_text_and_missing_values(tmp_path, suffix):
    table = read_text(tmp_path, CLEAN.replace("010", '"Lië, ""b"""'))
    write_table(table, tmp_path / f"out{suffix}")
    again = read_table(tmp_path / f"out{suffix}")
    assert list(again["TARGETID"]) == list(table["TARGETID"])
    assert list(again["name"]) == list(table["name"]) == ["007", 'Lië, "b"']
    np.testing.assert_equal(get_floats(again, "z"), [3.5, np.nan])


@given(st.lists(st.tuples(st.integers(-(2**62), 2**62), st.floats(allow_nan=False)), min_size=1))
def test_numbers_survive_csv_exactly(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("csv") / "table.csv"
    write_table(Table(rows=rows, names=["id", "x"]), path)
    assert [tuple(row) for row in read_table(path)] == rows


@settings(max_examples=100)
@given(st.lists(COMMENTS, min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_text_cells_survive_any_quoting(tmp_path_factory, comments, delimiter):
    path = tmp_path_factory.getbasetemp() / "quoting.csv"
    with path.open("w", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerows([("TARGETID", "COMMENT", "GRADE"), *((7, comment, 2) for comment in comments)])
    assert [tuple(row) for row in read_table(path)] == [(7, comment, 2) for comment in comments]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_random_corruption_gives_a_table_or_a_message(tmp_path, suffix):
    path = tmp_path / f"corrupt{suffix}"
    write_table(read_text(tmp_path, CLEAN), path)
    content, messages = path.read_bytes(), []
    for corrupt in [*corrupt_bytes(content, 20, byte_count=3), *(content[: len(content) * n // 9] for n in range(9))]:
        path.write_bytes(corrupt)
        try:
            get_floats(read_table(path), "z")
        except InputError as error:
            messages.append(str(error))
    assert messages and all(message.startswith(str(path)) for message in messages)


def test_a_file_past_the_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_TEXT_BYTES", 10)
    with pytest.raises(InputError, match="larger than the limit"):
        read_text(tmp_path, CLEAN)


def test_a_compressed_table_counts_by_its_uncompressed_size(tmp_path, monkeypatch):
    write_table(Table({"z": np.zeros(10_000)}), tmp_path / "table.fits.gz")
    monkeypatch.setattr(tables, "MAX_FITS_BYTES", 50_000)
    with pytest.raises(InputError, match="larger than the limit"):
        read_table(tmp_path / "table.fits.gz")
    with pytest.raises(InputError, match="gunzip"):
        read_table((tmp_path / "table.fits.gz").rename(tmp_path / "table.vot"))


def test_a_votable_that_links_to_its_data_is_rejected(tmp_path):
    write_table(Table({"z": [1.0]}), tmp_path / "data.fits")
    (tmp_path / "link.vot").write_text(
        '<VOTABLE><RESOURCE><TABLE><FIELD name="z" datatype="double"/><DATA><FITS extnum="1">'
        f'<STREAM href="{(tmp_path / "data.fits").as_uri()}"/></FITS></DATA></TABLE></RESOURCE></VOTABLE>'
    )
    with pytest.raises(InputError, match="only links"):
        read_table(tmp_path / "link.vot")


def test_an_unknown_output_suffix_is_rejected(tmp_path):
    table = read_text(tmp_path, CLEAN)
    with pytest.raises(UsageError, match="must end in"):
        write_table(table, tmp_path / "out.xlsx")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_name_that_starts_with_a_hash_does_not_become_a_comment(tmp_path, suffix):
    write_table(Table({"name": ["#1", "b"], "z": [2.5, 3.0]}), tmp_path / f"t{suffix}")
    table = read_table(tmp_path / f"t{suffix}")
    assert (list(table["name"]), list(table["z"])) == (["#1", "b"], [2.5, 3.0])

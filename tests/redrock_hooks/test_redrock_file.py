from pathlib import Path

import fitsio
import numpy as np
import pytest
from astropy.io import fits
from hypothesis import given
from hypothesis import strategies as st

from redrock_hooks.io.redrock import read_redrock, replace_rows
from redrock_hooks.io.templates import TemplateFile
from tests.redrock_hooks import fake_plugin

NEW_FIT = {"Z": 2.5, "ZWARN": 0, "SPECTYPE": "FAKE", "COEFF": [3.0, 4.0], "FITMETHOD": "PCA"}
NARROW = [
    *[("TARGETID", "i8"), ("Z", "f8"), ("ZERR", "f4"), ("ZWARN", "u4"), ("CHI2", "f4"), ("COEFF", "f4", (4,))],
    *[("LEGCOEFF", "f4", (3, 2)), ("SPECTYPE", "U4"), ("DELTACHI2", "f4"), ("GOOD", "?"), ("SMALL", "i1")],
]
TEMPLATE = TemplateFile("FAKE", "1.0", Path("/" + "it's a long way/" * 9 + "template-fake.fits"))


def write_overridden(source, path, rows, templates=(TEMPLATE,)):
    fit, rows = read_redrock(source), np.array(rows, int)
    path.write_bytes(fit.serialize_with_rows(replace_rows(fit.original, rows, NEW_FIT), rows, templates))
    return path


def read_hdu_bytes(path, name):
    """An HDU's bytes: its header, and its rows."""
    with fitsio.FITS(path) as hdus:
        where, header = hdus[name].get_offsets(), hdus[name].read_header()
    data = path.read_bytes()
    rows = np.frombuffer(data, f"V{header['NAXIS1']}", header["NAXIS2"], where["data_start"])
    return data[where["header_start"] : where["data_start"]], rows.tolist()


@pytest.mark.parametrize("dtype", [fake_plugin.REDSHIFTS, NARROW])
def test_only_the_replaced_rows_change_and_the_dtypes_stay(tmp_path, dtype):
    source = fake_plugin.write_redrock(tmp_path / "in.fits", [5, 6, 7], dtype)
    output = write_overridden(source, tmp_path / "out.fits", [1])

    before, after = fitsio.read(source, "REDSHIFTS"), fitsio.read(output, "REDSHIFTS")
    expected = before.copy()
    expected["Z"][1], expected["ZWARN"][1], expected["SPECTYPE"][1], expected["COEFF"][1] = 2.5, 0, "FAKE", 0
    expected["COEFF"][1, :2] = 3, 4
    if dtype is fake_plugin.REDSHIFTS:
        expected["FITMETHOD"][1] = "PCA"
    assert after.dtype == before.dtype
    assert np.array_equal(after, expected)
    old_rows = read_hdu_bytes(source, "REDSHIFTS")[1]
    assert read_hdu_bytes(output, "REDSHIFTS")[1][::2] == old_rows[::2]
    assert read_hdu_bytes(output, "ORIGINAL")[1] == old_rows[1:2]
    assert read_hdu_bytes(output, "FIBERMAP") == read_hdu_bytes(source, "FIBERMAP")
    with fits.open(output, checksum=True) as hdus:
        hdus.verify("exception")
        assert [hdu.name for hdu in hdus] == ["PRIMARY", "REDSHIFTS", "FIBERMAP", "ORIGINAL"]


def test_the_template_is_listed_after_redrocks_own(tmp_path):
    output = write_overridden(fake_plugin.write_redrock(tmp_path / "in.fits", [5]), tmp_path / "out.fits", [0])
    for read_header in fitsio.read_header, fits.getheader:
        for header in read_header(output, 0), read_header(output, 1):
            assert (header["TEMNAM00"], header["TEMNAM01"], header["TEMVER01"]) == ("QSO", "FAKE", "1.0")
            assert header["TEMFIL01"] == str(TEMPLATE.path)


@given(targetids=st.lists(st.integers(1, 4), min_size=1, max_size=6), data=st.data())
def test_an_override_of_an_override_starts_from_redrocks_rows(tmp_path_factory, targetids, data):
    directory, some_rows = tmp_path_factory.mktemp("twice"), st.sets(st.integers(0, len(targetids) - 1)).map(sorted)
    source, rows = fake_plugin.write_redrock(directory / "in.fits", targetids), data.draw(some_rows)
    once = write_overridden(source, directory / "once.fits", data.draw(some_rows), [TEMPLATE, TEMPLATE])
    twice, direct = (
        write_overridden(once, directory / "twice.fits", rows),
        write_overridden(source, directory / "direct.fits", rows),
    )
    assert twice.read_bytes() == direct.read_bytes()
    assert np.array_equal(read_redrock(twice).original, fitsio.read(source, "REDSHIFTS"))


@pytest.mark.parametrize(
    ("fit", "cause"),
    [
        ({"SPECTYPE": "GALAXY"}, "GALAXY does not fit into the column SPECTYPE"),
        ({"COEFF": np.ones(5)}, "COEFF holds 4"),
        ({"ZWARN": 2**40}, "does not fit into the column ZWARN"),
        ({"TARGETID": 1}, "may not change TARGETID"),
    ],
)
def test_a_value_that_the_file_cannot_hold_is_never_truncated(fit, cause):
    with pytest.raises(ValueError, match=cause):
        replace_rows(np.zeros(2, NARROW), np.array([1]), fit)


def test_a_new_fit_drops_the_old_archetypes_polynomial():
    rows = np.ones(2, NARROW)
    assert replace_rows(rows, np.array([1]), NEW_FIT)["LEGCOEFF"].sum((1, 2)).tolist() == [6, 0]

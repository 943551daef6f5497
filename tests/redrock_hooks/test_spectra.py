import gzip

import fitsio
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from redrock_hooks.batch import make_batch
from redrock_hooks.errors import InputError
from redrock_hooks.io.coadd import Coadd, open_coadd
from redrock_hooks.io.coaddition import select_spectra
from redrock_hooks.io.hdus import open_hdus
from redrock_hooks.io.images import Image
from redrock_hooks.io.targetids import match_targetids
from tests.redrock_hooks import fake_plugin


@pytest.fixture(scope="module")
def ten_row_coadd(tmp_path_factory):
    return fake_plugin.write_coadd(tmp_path_factory.mktemp("ten") / "coadd-ten.fits", range(100, 110), arms="BZ")


@given(rows=st.lists(st.integers(-10, 9), max_size=15))
def test_any_rows_in_any_order_are_read(ten_row_coadd, rows):
    with open_coadd(ten_row_coadd) as coadd:
        view = coadd.take(np.arange(10)[::-1])
        assert np.array_equal(view.arm("B", rows).flux, fitsio.read(ten_row_coadd, "B_FLUX")[::-1][rows])
        assert np.array_equal(view.resolution("Z", rows), fitsio.read(ten_row_coadd, "Z_RESOLUTION")[::-1][rows])
        assert view.arm("R") is None


def test_masked_pixels_have_no_weight(tmp_path):
    path = fake_plugin.write_coadd(tmp_path / "coadd-x.fits", [1, 2])
    with fitsio.FITS(path, "rw") as hdus:
        hdus["B_MASK"].write(np.full((1, 1), 2**31, "u4"), start=[1, 7])
    with open_coadd(path) as coadd:
        assert np.argwhere(coadd.arm("B").ivar == 0).tolist() == [[1, 7]]


@pytest.mark.parametrize(
    ("dtype", "storage"),
    [
        *[(dtype, {}) for dtype in ("f4", "f8", "i4", "u4", "i2", "u1", "i8")],
        ("u4", {"compress": "GZIP"}),
        ("i4", {"header": {"BSCALE": 0.5, "BZERO": -1}}),
        ("f4", {"header": {"BZERO": 2}}),
    ],
)
def test_an_image_reads_as_it_does_in_fitsio_however_it_is_stored(tmp_path, dtype, storage):
    path, rows = tmp_path / "image.fits", np.array([4, 5, 6, 0, 0, 2])
    with fitsio.FITS(path, "rw") as hdus:
        hdus.write(None)
        hdus.write(np.random.default_rng(0).integers(4, size=(7, 9)).astype(dtype), compress=storage.get("compress"))
        for name, value in storage.get("header", {}).items():
            hdus[1].write_key(name, value)
    expected = fitsio.read(path, 1)[rows]
    with open_hdus(path) as file:
        image = Image(file, file.hdus[1])
        assert np.array_equal(image.read_values(rows), expected)
        assert np.array_equal(image.read_nonzero(rows), expected != 0)
        assert image.read_values(rows[:0]).shape == (0, 9)


def test_a_coadd_that_shrinks_while_it_is_open_is_an_error(tmp_path):
    with open_coadd(path := fake_plugin.write_coadd(tmp_path / "coadd-x.fits", [1, 2])) as coadd:
        path.write_bytes(b"")
        with pytest.raises(InputError, match="truncated"):
            coadd.arm("B")


def test_desispec_spectra_read_as_their_file_does(mock):
    from desispec.io import read_spectra

    spectra = read_spectra(str(mock[0]))
    spectra.mask["b"][0, :5] = 1
    before, wrapped = spectra.ivar["b"].copy(), Coadd.from_desispec(spectra)
    with open_coadd(mock[0]) as coadd:
        assert np.array_equal(wrapped.arm("R", [2, 0]).flux, coadd.arm("R", [2, 0]).flux, equal_nan=True)
        assert np.array_equal(wrapped.resolution("B"), coadd.resolution("B"))
        assert list(wrapped.fibermap["OBJTYPE"]) == list(coadd.fibermap["OBJTYPE"])
    assert not wrapped.arm("B").ivar[0, :5].any()
    assert np.array_equal(spectra.ivar["b"], before)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: b"TARGETID,Z\n", "not a FITS file"),
        (lambda data: gzip.compress(b"<html>" * 9), "not a FITS file"),
        (lambda data: data[:-2880], "truncated"),
        (lambda data: data[: len(data) // 2 + 100], "truncated"),
        (lambda data: gzip.compress(data)[:-20], "cannot be read"),
        (lambda data: data.replace(b"TARGETID", b"OBJECTID"), "no column TARGETID"),
        (lambda data: data.replace(b"Z_IVAR", b"Z_IVOR"), "no image Z_IVAR"),
    ],
)
def test_a_bad_coadd_is_rejected_by_name_and_cause(ten_row_coadd, tmp_path, corrupt, cause):
    (path := tmp_path / "coadd-bad.fits").write_bytes(corrupt(ten_row_coadd.read_bytes()))
    with pytest.raises(InputError, match=f"coadd-bad.fits: .*{cause}"), open_coadd(path):
        pass


@given(st.lists(st.integers(-3, 5)), st.lists(st.integers(-3, 5)))
def test_repeats_of_a_targetid_are_matched_in_order(targetids, available):
    expected = []
    for i, targetid in enumerate(targetids):
        indices = [j for j, other in enumerate(available) if other == targetid] or [-1]
        expected.append(indices[min(targetids[:i].count(targetid), len(indices) - 1)])
    assert match_targetids(np.array(targetids, int), np.array(available, int)).tolist() == expected


def test_exposures_in_several_files_are_coadded_by_their_weights(tmp_path):
    first = fake_plugin.write_coadd(tmp_path / "spectra-a.fits", [7, 8, 7])
    second = fake_plugin.write_coadd(tmp_path / "spectra-b.fits", [9, 7], arms="B")
    with fitsio.FITS(first, "rw") as hdus:
        hdus["B_IVAR"].write(np.full((1, 40), 6, "f4"), start=[2, 0])
        hdus["B_FLUX"].write(np.full((1, 1), np.nan, "f4"), start=[2, 0])
    fibermap = np.array([(7,), (8,), (9,)], [("TARGETID", "i8")])
    with open_coadd(first) as a, open_coadd(second) as b:
        spectra = select_spectra(np.array([9, 7]), [a, b], fibermap)
        blue = spectra.arm("B")
        assert blue.flux[1, :2].tolist() == [(0 + 1) / 2, (0 + 6 * 2 + 1) / 8]
        assert blue.ivar[:, 1].tolist() == [1, 8]
        assert spectra.resolution("B")[1, 1, 1] == 13 / 8
        assert spectra.arm("R").ivar[:, 0].tolist() == [0, 2]


def test_a_repeat_is_marked_in_a_coadd_but_not_among_exposures(tmp_path):
    with open_coadd(fake_plugin.write_coadd(tmp_path / "coadd-x.fits", [7, 8, 7])) as coadd:
        assert make_batch([coadd], None).repeated.tolist() == [True, False, True]
        assert make_batch([coadd], coadd.fibermap[:2]).repeated.tolist() == [True, False]
    with open_coadd(fake_plugin.write_coadd(tmp_path / "spectra-x.fits", [8, 7, 8], EXPID=np.arange(3))) as exposures:
        batch = make_batch([exposures], None)
        assert batch.fibermap["TARGETID"].tolist() == [8, 7]
        assert not batch.repeated.any()


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_merged_band_is_presented_as_arms_that_count_each_pixel_once(tmp_path, mock, in_memory):
    from desispec.coaddition import coadd_cameras
    from desispec.io import read_spectra, write_spectra

    merged = coadd_cameras(read_spectra(str(mock[0])))
    write_spectra(str(tmp_path / "coadd-brz.fits"), merged)
    with open_coadd(tmp_path / "coadd-brz.fits") as from_file, open_coadd(mock[0]) as unmerged:
        coadd, total_ivar = Coadd.from_desispec(merged) if in_memory else from_file, np.zeros((2, 7781))
        for name in "BRZ":
            arm = coadd.arm(name, [2, 0])
            pixels = np.rint((arm.wave - 3600) / 0.8).astype(int)
            assert arm.wave == pytest.approx(unmerged.arm(name).wave)
            assert arm.flux == pytest.approx(merged.flux["brz"][[2, 0]][:, pixels], rel=1e-6)
            assert np.allclose(coadd.resolution(name), merged.resolution_data["brz"][..., pixels])
            total_ivar[:, pixels] += arm.ivar
        assert np.allclose(total_ivar, (merged.ivar["brz"] * (merged.mask["brz"] == 0))[[2, 0]])

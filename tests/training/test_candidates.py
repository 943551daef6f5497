import fitsio
import numpy as np
import pytest
from astropy.table import Table

from lae_plugin.cli import main
from lae_plugin.training import candidates
from lae_plugin.training.candidates import FLUX_COLUMNS, find_candidates
from lae_plugin.training.labels import read_labels
from redrock_hooks.errors import InputError
from tests.support.fuzzing import corrupt_bytes

METADATA = [("TARGETID", "i8"), ("SURVEY", "U4"), ("DESI_TARGET", "i8"), ("SV3_DESI_TARGET", "i8"), ("Z", "f8")]
METADATA += [("ZWARN", "i8"), ("DELTACHI2", "f8"), ("SPECTYPE", "U6")]
FASTSPEC = [("TARGETID", "i8"), ("LYALPHA_NPIX", "i4"), *((name, "f4") for name in FLUX_COLUMNS)]
FIRST_ID = 39627000000000001

METHOD_I = {"Z": 2.5, "LYALPHA_FLUX": 6, "CIV_1549_FLUX": 2.9, "LYALPHA_NPIX": 49}
METHOD_II = {"Z": 0.2, "OII_3726_FLUX": 3.6, "OII_3729_FLUX": 3.6, "OIII_5007_FLUX": 4.9, "HALPHA_FLUX": 4.9}
QUASAR = {"Z": 1.0, "SPECTYPE": "QSO", "DESI_TARGET": 4, "MGII_2796_FLUX": 8}
ELG = {"Z": 0.3, "HALPHA_FLUX": 6}
CASES = [
    ("METHOD_I", METHOD_I),
    ("METHOD_I", METHOD_I | {"DESI_TARGET": 0, "SV3_DESI_TARGET": 2}),
    ("METHOD_I", METHOD_I | {"CIV_1549_FLUX": np.nan, "CIV_1549_FLUX_IVAR": 0}),
    ("METHOD_I", METHOD_I | {"SPECTYPE": "QSO", "CIII_1908_FLUX": 6}),
    (None, METHOD_I | {"LYALPHA_NPIX": 50}),
    (None, METHOD_I | {"LYALPHA_FLUX_IVAR": 0.5}),
    (None, METHOD_I | {"CIV_1549_FLUX": 3.1}),
    (None, METHOD_I | {"Z": 3.57}),
    (None, METHOD_I | {"DESI_TARGET": 4}),
    ("METHOD_II", METHOD_II),
    (None, METHOD_II | {"OII_3726_FLUX": 3.4}),
    (None, METHOD_II | {"Z": 0.5}),
    ("ELG", METHOD_II | {"OIII_5007_FLUX": 5.1}),
    ("QSO", QUASAR),
    (None, QUASAR | {"ZWARN": 4}),
    (None, QUASAR | {"SPECTYPE": "GALAXY"}),
    ("ELG", ELG),
    (None, ELG | {"DELTACHI2": 20}),
]


def write_catalog(path, rows, order=("FASTSPEC", "METADATA")):
    tables = {"METADATA": np.zeros(len(rows), METADATA), "FASTSPEC": np.zeros(len(rows), FASTSPEC)}
    defaults = {"SURVEY": "main", "DESI_TARGET": 2, "DELTACHI2": 50, "SPECTYPE": "GALAXY"}
    defaults |= dict.fromkeys(FLUX_COLUMNS[1::2], 1)
    for name in order:
        for index, row in enumerate(rows):
            for column, value in ({"TARGETID": FIRST_ID + index} | defaults | row).items():
                if column in tables[name].dtype.names:
                    tables[name][column][index] = value
        fitsio.write(path, tables[name], extname=name)
    return path


@pytest.mark.parametrize("order", [("FASTSPEC", "METADATA"), ("METADATA", "FASTSPEC")])
def test_each_cut_of_the_paper_is_applied_across_chunks(tmp_path, monkeypatch, order):
    monkeypatch.setattr(candidates, "CHUNK_ROWS", 5)
    table = find_candidates(write_catalog(tmp_path / "fastspec.fits", [row for _, row in CASES], order))
    expected = {FIRST_ID + index: sample for index, (sample, _) in enumerate(CASES) if sample}
    assert dict(table.iterrows("TARGETID", "SAMPLE")) == expected


@pytest.mark.parametrize("suffix", ["csv", "ecsv", "fits"])
def test_only_the_supplement_is_labeled_before_inspection(tmp_path, suffix):
    catalog = write_catalog(tmp_path / "fastspec.fits", [METHOD_I, METHOD_II, *[QUASAR] * 5, ELG])
    assert main(["candidates", str(catalog), "-o", str(tmp_path / f"out.{suffix}"), "--supplement", "3"]) == 0
    labels = read_labels(tmp_path / f"out.{suffix}")
    assert list(labels["SAMPLE"]) == ["QSO"] * 3 + ["ELG"]
    assert set(labels["KIND"]) == {"NOT_LAE"}


def test_a_graded_candidate_has_lya_where_the_catalog_saw_its_line(tmp_path):
    table = find_candidates(write_catalog(tmp_path / "fastspec.fits", [METHOD_I, METHOD_II]))
    table["GRADE"] = 2
    table.write(tmp_path / "graded.csv")
    peaks = 1215.67 * (1 + read_labels(tmp_path / "graded.csv")["Z_LYA"])
    assert np.allclose(peaks, [1215.67 * 3.5, 3728.5 * 1.2], atol=0.1)


def test_a_repeat_of_a_candidate_is_not_drawn_as_a_non_lae(tmp_path):
    table = find_candidates(write_catalog(tmp_path / "fastspec.fits", [METHOD_I, ELG | {"TARGETID": FIRST_ID}]))
    assert list(table["SAMPLE"]) == ["METHOD_I"]


def test_z_max_extends_both_methods_to_redshift_6(tmp_path):
    rows = [METHOD_I | {"Z": 5.9}, METHOD_II | {"Z": 1.25}, METHOD_I | {"Z": 6.1}, METHOD_II | {"Z": 1.3}]
    catalog = write_catalog(tmp_path / "fastspec.fits", rows)
    assert len(find_candidates(catalog)) == 0
    table = find_candidates(catalog, z_max=6)
    assert list(table["SAMPLE"]) == ["METHOD_I", "METHOD_II"]
    assert np.allclose(table["Z"], 5.895, atol=0.001)


def test_an_unusable_catalog_is_skipped_only_with_allow_partial(tmp_path):
    catalog, output = write_catalog(tmp_path / "fastspec.fits", [METHOD_I]), tmp_path / "out.csv"
    argv = ["candidates", str(catalog), str(tmp_path / "missing.fits"), "-o", str(output)]
    assert main(argv) == 1
    assert not output.exists()
    assert main([*argv, "--allow-partial"]) == 0
    assert list(Table.read(output)["PARTIAL"]) == ["True"]


def test_no_candidates_give_an_empty_table(tmp_path):
    assert len(find_candidates(write_catalog(tmp_path / "fastspec.fits", [{}]), tmp_path / "out.fits")) == 0


def test_another_type_of_catalog_and_an_output_over_the_input_are_rejected(tmp_path, capsys):
    catalog = str(write_catalog(tmp_path / "fastphot.fits", [ELG], ["METADATA"]))
    assert main(["candidates", catalog, "-o", str(tmp_path / "out.csv")]) == 1
    assert "LYALPHA_NPIX" in capsys.readouterr().err
    assert main(["candidates", catalog, "-o", catalog]) == 2


def test_a_corrupt_catalog_gives_a_table_or_an_error_that_names_it(tmp_path):
    path = write_catalog(tmp_path / "fastspec.fits", [row for _, row in CASES])
    content, rejected_count = path.read_bytes(), 0
    for corrupt in [*corrupt_bytes(content, 50, 20), *(content[:size] for size in range(0, len(content), 1999))]:
        path.write_bytes(corrupt)
        try:
            assert len(find_candidates(path)) <= len(CASES)
        except InputError as error:
            assert str(path) in str(error)
            rejected_count += 1
    assert rejected_count > 20

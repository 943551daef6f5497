import numpy as np
import pytest
from astropy.table import Table
from hypothesis import given
from hypothesis import strategies as st

from lae_plugin.common.redshift import compute_velocity_offset
from lae_plugin.training.dataset import split_by_group
from lae_plugin.training.labels import read_labels
from redrock_hooks.errors import InputError
from tests.support.fuzzing import corrupt_bytes

A, B, C = 39627000000000001, 39627000000000002, 39627000000000003


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        (tmp_path / "labels.csv").write_text(text)
        return read_labels(tmp_path / "labels.csv")

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        f"TARGETID,GRADE,Z_LYA\n{A},1,2.5\n{B},0,3.1\n{C},,2.2\n",
        f"\ufeffInspected on Monday\n\ntargetid;class;z_lya\r\n{B};non-LAE;\r\n{A}; lae ;2,5\r\n",
        f"TARGETID is_lae Z_LYA\n{A} True 2.5\n{B} False -99\n",
        f"TARGETID,IS_LAE,Z_LYA\n{A},T,2.5\n{B},F,\n",
        f"TARGETID,CLASS,LABEL,IS_LAE,Z_LYA\n{A},LAE,first,1,2.5\n{B},,second,0,\n",
        f"TARGETID,Label,Z_LYA\n{A},1,2.5\n{B},0,\n{C},,\n",
        f"TARGETID,CLASS,GRADE,Z,Z_LYA\n{A},AGN,2,0.007,2.5\n{B},LAE,0,,2.9\n{C},LAE,,,2.9\n",
    ],
)
def test_equivalent_tables_give_the_same_labels(read, text):
    labels = read(text)
    assert list(labels.iterrows("TARGETID", "KIND")) == [(A, "LAE"), (B, "NOT_LAE")]
    assert np.array_equal(labels["Z_LYA"], [2.5, np.nan], equal_nan=True)
    assert compute_velocity_offset(labels["Z"][0], 2.5) == pytest.approx(-250)


def test_a_reports_corrections_and_true_classes_are_read(read):
    rows = [
        "TARGETID,GRADE,Z_LYA,Z_CORRECTED,TRUE_CLASS,COMMENT",
        f"""{A},2,5.7,True,,"'=wrong peak, see ""notes""; #1\"""",
        f'{B},0,,False,OII,"naïve"',
        f'{C},0,,False,,""',
        f'{C + 1},1,2.5,False,,""',
        f'{C + 2},,2.6,True,,"not graded"',
    ]
    labels = read("\n".join(rows))
    assert list(labels.iterrows("KIND", "Z_CORRECTED")) == [("LAE", 1), ("OII", 0), ("NOT_LAE", 0), ("LAE", 0)]
    np.testing.assert_array_equal(labels["Z_LYA"], [5.7, np.nan, np.nan, 2.5])


def test_the_detectors_measurements_of_a_rejected_line_are_not_labels(read):
    header = "TARGETID,GRADE,Z_LYA,Z_SYS,FWHM,Z_CORRECTED,TRUE_CLASS"
    labels = read(f"{header}\n{A},0,2.5,2.497,300,False,AGN\n{B},0,2.5,2.497,300,,\n{C},2,2.51,2.497,300,TRUE,\n")
    assert list(labels["KIND"]) == ["AGN", "NOT_LAE", "LAE"]
    assert np.isnan([*labels["Z_LYA"][:2], *labels["Z"][:2], *labels["FWHM"]]).all()
    assert compute_velocity_offset(labels["Z"][2], 2.51) == pytest.approx(-250)


def test_z_is_systemic_and_only_an_lae_has_its_peak_offset(read):
    labels = read(f"TARGETID,CLASS,Z\n{A},LAE,2.5\n{B},AGN,2.5\n{C},[O II],0.2\n")
    assert np.allclose(
        compute_velocity_offset(labels["Z_LYA"], labels["Z"]), [250, 0, np.nan], atol=0.3, equal_nan=True
    )
    assert list(labels["KIND"]) == ["LAE", "AGN", "OII"]
    assert not labels["PEAK_GIVEN"].any()


@pytest.mark.parametrize("suffix", ["fits", "ecsv"])
def test_a_contaminants_line_is_not_read_as_lya(tmp_path, suffix):
    columns = {"TARGETID": [A, B, C], "KIND": ["OII", "BLANK", "LAE"], "Z_LYA": [2.4, -1, 3], "SNR": [9, 0, 4]}
    Table(columns).write(tmp_path / f"truth.{suffix}")
    labels = read_labels(tmp_path / f"truth.{suffix}")
    assert np.array_equal([labels["Z_LYA"], labels["SNR"]], [[np.nan, np.nan, 3], [np.nan, np.nan, 4]], equal_nan=True)


def test_repeats_that_agree_are_merged_and_conflicts_are_reported(read, caplog):
    rows = [f"{A},2,", f"{A},1,2.5", f"{A},2,2.501", f"{B},2,2.5", f"{B},0,", f"{C},2,2.5", f"{C},2,3"]
    labels = read("\n".join(["TARGETID,GRADE,Z_LYA", *rows]))
    assert list(labels.iterrows("TARGETID", "Z_LYA")) == [(A, 2.5)]
    assert f"2 target(s) with conflicting labels ({B}, {C})" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"TARGETID,CLASS\n{A},LAE?\n", "unknown class 'LAE\\?'"),
        (f"TARGETID,CLASS,IS_LAE\n{A},LAE,1\n{B},LAE,0\n", "columns CLASS and IS_LAE disagree .* row 2"),
        (f"TARGETID,GRADE,TRUE_CLASS\n{A},2,OII\n", "columns TRUE_CLASS and GRADE disagree"),
        (f"TARGETID,GRADE,Z_CORRECTED\n{A},2,2.5\n", "Z_CORRECTED must be True or False"),
        (f"TARGETID,kind,label\n{A},OII,T\n", "columns kind and label disagree"),
        (f"TARGETID,GRADE\n{A},4\n", "row 1 has 4"),
        (f"TARGETID,Z\n{A},2.5\n", "no column GRADE or CLASS"),
        ("RA,GRADE\n150.1,1\n", "no column TARGETID"),
        ("TARGETID,GRADE\n3.9627E+16,1\n", "rounded"),
        (f"TARGETID,GRADE,Z\n{A},,2.5\n", "no row has a usable label"),
        ("TARGETID,GRADE,Z_LYA\n", "no row has a usable label"),
        ("TARGETID,CLASS,Z_LYA\n", "no row has a usable label"),
    ],
)
def test_an_ambiguous_table_is_rejected_with_the_reason(read, text, message):
    with pytest.raises(InputError, match=f"labels.csv.*{message}"):
        read(text)


@pytest.mark.parametrize("suffix", ["csv", "ecsv", "fits"])
def test_corrupt_labels_are_read_or_rejected(tmp_path, suffix):
    path = tmp_path / f"labels.{suffix}"
    Table({"TARGETID": A + np.arange(100), "KIND": ["LAE", "QSO"] * 50, "Z": np.linspace(2, 3, 100)}).write(path)
    for corrupt in corrupt_bytes(path.read_bytes(), 60, 2):
        path.write_bytes(corrupt)
        try:
            assert np.sum(read_labels(path)["KIND"] == "LAE") <= 50
        except InputError as error:
            assert str(path) in str(error)


def test_the_papers_six_groups_split_as_in_its_table_1():
    groups = np.repeat(np.arange(6), [756, 2524, 178, 676, 1213, 1213])
    parts = split_by_group(A + np.arange(len(groups)), groups)
    assert [np.sum(parts == part) for part in ("train", "validation", "test")] == [4592, 984, 984]
    assert np.sum((parts == "test") & (groups < 2)) == 492


@given(st.lists(st.integers(0, 60), min_size=1, max_size=200), st.randoms())
def test_the_split_keeps_repeats_together_in_any_order(numbers, random):
    def split(numbers):
        return set(zip(numbers, split_by_group(A + np.array(numbers), np.array(numbers) % 3), strict=True))

    assert len(split(numbers)) == len(set(numbers))
    assert split(numbers) == split(random.sample(numbers, len(numbers)))

import numpy as np
import pytest
from astropy.table import QTable, Table

from lae_plugin.forest.sample import read_sample
from redrock_hooks.errors import InputError, UsageError


def read(table, features=None, columns=None, z_range=None, for_training=False):
    return read_sample(table, features, columns, z_range, for_training)


def test_missing_values_and_limits_are_counted_and_never_read_as_numbers():
    mass = ["9.5", "-99", "-999.0", "", "nan", "inf", "1e300", "-9999.99", "-1e30", "<8", "> 11", "n/a"]
    sample, counts = read(Table({"log_mass": mass, "ebv": [0.1] * 12, "ew_lya": [5.0] * 12}))
    np.testing.assert_equal(sample.x[:, 0], [9.5] + [np.nan] * 11)
    assert counts["gaps"]["log_mass"] == {"missing": 9, "limits": 2}


def test_a_limit_labels_a_galaxy_only_if_it_determines_the_class():
    ew = ["20", "19.9", "-5", "<20", ">20", "<50", ">10", "-99", ""]
    sample, counts = read(Table({"log_mass": np.arange(9.0), "ew_lya": ew}))
    assert list(sample.is_lae) == [True, False, False, False, True]
    np.testing.assert_equal(sample.ew, [20, 19.9, -5, np.nan, np.nan])
    assert counts["no_label"] == 4


@pytest.mark.parametrize("flag", [{"l_ew_lya": ["", "<", "<"]}, {"EW_LYA_UPLIM": [False, True, True]}])
def test_limits_may_be_flagged_in_a_column(flag):
    sample, _ = read(Table({"log_mass": [1, 2, 3], "ew_lya": [50, 50, 10], **flag}))
    assert list(sample.x[:, 0]) == [1, 3] and list(sample.is_lae) == [True, False]


def test_a_boolean_column_gives_the_labels():
    table = Table({"MSTAR": [1, 2, 3, 4], "emits": ["Yes", "false", "", "1"], "ew_lya": [0, 90, 90, 0]})
    sample, _ = read(table, columns={"log_mass": "mstar", "is_lae": "emits"})
    assert list(sample.is_lae) == [True, False, True]
    assert sample.columns == {"log_mass": "MSTAR"}


def test_a_survey_is_one_group_however_it_is_spelled():
    surveys = ["VANDELS", "vandels", "MUSE", "Vandels.", ""]
    sample, _ = read(Table({"ebv": [0.1] * 5, "ew_lya": [5] * 5, "survey": surveys}))
    assert list(sample.survey) == ["VANDELS", "VANDELS", "MUSE", "VANDELS", ""]


def test_quantities_and_galaxies_without_a_targetid_are_accepted(tmp_path):
    (tmp_path / "matched.csv").write_text("TARGETID,re_kpc,ew_lya\n39089837499744649,1.5,30\n,2.5,5\n")
    for table in tmp_path / "matched.csv", QTable({"re_kpc": [1.5, 2.5], "ew_lya": [30, 5]}, units={"re_kpc": "kpc"}):
        assert list(read(table)[0].x[:, 0]) == [1.5, 2.5]


def test_an_empty_feature_and_a_galaxy_without_features_are_excluded():
    sample, counts = read(Table({"age": [-99, -99], "ebv": [0.1, -99], "is_lae": [True, False]}))
    assert sample.features == ("ebv",) and counts["no_features"] == 1 and len(sample) == 1


@pytest.mark.parametrize(
    ("change", "options", "error", "cause"),
    [
        (lambda t: t[t["ew_lya"] < 20], {}, InputError, "a single class: 0 LAEs"),
        (lambda t: t[:12], {}, InputError, "too few rows"),
        (lambda t: t[:0], {}, InputError, "no rows"),
        (lambda t: t["id", "log_mass"], {}, InputError, "no column ew_lya or is_lae"),
        (lambda t: t["id", "ew_lya"], {}, InputError, "no column with values among log_mass"),
        (lambda t: t["ebv", "ew_lya"], {"z_range": (3, 4)}, InputError, "no column z"),
        (lambda t: t, {"z_range": (7, 8)}, InputError, "too few rows"),
        (lambda t: t, {"z_range": (4, 3)}, UsageError, "MIN < MAX"),
        (lambda t: t, {"features": ["beta"]}, InputError, "no column beta"),
        (lambda t: t, {"features": ["survey"]}, InputError, "is not a number"),
        (lambda t: t, {"features": ["ebv", "EW_Lya"]}, UsageError, "target leakage"),
        (lambda t: t, {"columns": {"mstar": "log_mass"}}, UsageError, "the name before ="),
        (lambda t: t, {"columns": {"is_lae": "id"}}, InputError, "neither true nor false"),
    ],
)
def test_an_unusable_sample_is_rejected_with_the_cause(galaxies, change, options, error, cause):
    with pytest.raises(error, match=cause):
        read(change(galaxies), for_training=True, **options)

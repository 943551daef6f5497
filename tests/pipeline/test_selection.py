import argparse
from dataclasses import replace

import numpy as np
import pytest
from astropy.table import Table

from lae_plugin.detect.verdicts import Flag
from lae_plugin.pipeline.selection import compute_skip_flags, find_confirmed_quasars
from lae_plugin.settings import Settings, add_options
from redrock_hooks.errors import InputError, UsageError
from tests.support.spectra import make_batch, make_desispec_spectra, make_noise

ELG, QSO = 2, 4


def make_targets(redshifts=None, **columns):
    n = len(next(iter(columns.values())))
    return make_batch(make_desispec_spectra(*make_noise(n), **columns), **(redshifts or {}))


def add_emline_file(directory, batch, **columns):
    table = Table({"TARGETID": batch.fibermap["TARGETID"]} | columns, meta={"EXTNAME": "EMLINEFIT"})
    table[::-1].write(directory / "emline-x.fits")
    return replace(batch, spectra=replace(batch.spectra, path=directory / "coadd-x.fits"))


def test_only_targets_are_classified():
    batch = make_targets(TARGETID=[1, 2, 3, 4, -5], OBJTYPE=["TGT", "SKY", "BAD", "", "TGT"])
    assert list(compute_skip_flags(batch, "all")) == [0] + [Flag.NOT_TARGET] * 4


@pytest.mark.parametrize("column", ["COADD_FIBERSTATUS", "FIBERSTATUS"])
def test_only_fatal_status_bits_skip_a_fiber(column):
    harmless, fatal = [1, 3, 10, 13, 14, 20, 23, 24], [2, 8, 9, 11, 16, 17, 18, 19, 21, 22]
    batch = make_targets(**{column: 1 << np.array(harmless + fatal, "i4")})
    assert list(compute_skip_flags(batch, "all")) == [0] * len(harmless) + [Flag.BAD_FIBER] * len(fatal)


def test_a_cut_down_fibermap_skips_nothing_but_cannot_select_elgs():
    batch = make_targets(TARGETID=[1, 2])
    assert not compute_skip_flags(batch, "all").any()
    with pytest.raises(InputError, match="no target bits"):
        compute_skip_flags(batch, "elg")


@pytest.mark.parametrize(
    ("column", "bit"),
    [("DESI_TARGET", 1), *((f"SV{n}_DESI_TARGET", 1) for n in "123"), ("CMX_TARGET", 11), ("CMX_TARGET", 54)],
)
def test_elgs_are_selected_in_every_survey(column, bit):
    batch = make_targets(**{"DESI_TARGET": [0, 0], column: [1 << bit, 1 << (bit + 1)]})
    assert list(compute_skip_flags(batch, "elg")) == [0, Flag.NOT_SELECTED]


def test_the_papers_selection_takes_elgs_with_low_deltachi2_or_low_o2c(tmp_path):
    # At DELTACHI2 = 100, o2c reaches 0.9 at an [O II] S/N of 3.16.
    batch = make_targets({"DELTACHI2": [19.9, 20, 100, 100, 100, 100, 5]}, DESI_TARGET=[ELG] * 6 + [QSO])
    snr = np.array([50, 50, 3.1, 3.2, -1, np.nan, 0])
    batch = add_emline_file(tmp_path, batch, OII_FLUX=snr / 2, OII_FLUX_IVAR=[4.0] * 7)
    assert list(compute_skip_flags(batch, "paper") == 0) == [True, False, True, False, True, True, False]


def test_the_papers_selection_names_what_it_lacks(tmp_path):
    with pytest.raises(InputError, match="needs the redrock and emline files"):
        compute_skip_flags(make_targets(DESI_TARGET=[ELG]), "paper")
    batch = make_targets({"DELTACHI2": [100.0]}, DESI_TARGET=[ELG])
    batch = add_emline_file(tmp_path, batch, TARGETID=[7], OII_FLUX=[1.0], OII_FLUX_IVAR=[1.0])
    with pytest.raises(InputError, match=r"emline-x\.fits: has no row for TARGETID 1000"):
        compute_skip_flags(batch, "paper")
    (tmp_path / "emline-x.fits").unlink()
    with pytest.raises(InputError, match=r"coadd-x\.fits: has no emline file"):
        compute_skip_flags(batch, "paper")


def test_a_quasar_is_confirmed_by_its_targeting_and_a_clean_fit_together():
    redshifts = {"SPECTYPE": ["QSO", "QSO", "GALAXY", "QSO"], "ZWARN": [0, 4, 0, 0]}
    assert list(find_confirmed_quasars(make_targets(redshifts, DESI_TARGET=[QSO | ELG, QSO, QSO, ELG]))) == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("column", "quasar_bits", "other_bits"),
    [
        ("SCND_TARGET", [5, 35, 36], [1, 34]),  # QSO_RED, WISE_VAR_QSO, Z5_QSO; UDG, STRONG_LENS
        ("SV1_SCND_TARGET", [5, 7, 35], [1, 34]),
        ("SV3_SCND_TARGET", [5, 35, 36], [1, 34]),
        ("SV1_DESI_TARGET", [2, 17], [0, 1]),
    ],
)
def test_secondary_quasar_targets_are_confirmed_too(column, quasar_bits, other_bits):
    bits = np.array(quasar_bits + other_bits)
    batch = make_targets({"SPECTYPE": ["QSO"] * bits.size, "ZWARN": 0 * bits}, **{column: 1 << bits})
    assert list(bits[find_confirmed_quasars(batch)]) == quasar_bits


@pytest.mark.parametrize("prefix", ["", "lae-"])
def test_options_give_the_settings(prefix):
    parser = argparse.ArgumentParser()
    add_options(parser, prefix)
    assert Settings.from_options(parser.parse_args([]), prefix) == Settings()
    options = parser.parse_args([f"--{prefix}delta-v", "-100", f"--{prefix}select", "ELG"])
    assert Settings.from_options(options, prefix) == Settings(delta_v=-100, select="elg")


@pytest.mark.parametrize(
    "invalid",
    [{"threshold": 1.1}, {"threshold": np.nan}, {"rate": 0}, {"rate": 1}, {"delta_v": -25e4}, {"select": "qso"}]
    + [{"z_range": value} for value in [(3, 2), (1, 3), (2, 7), (2, np.nan), 3, (2, 3, 4)]],
)
def test_a_setting_out_of_range_is_rejected_by_name(invalid):
    with pytest.raises(UsageError, match=next(iter(invalid))):
        Settings(**invalid)

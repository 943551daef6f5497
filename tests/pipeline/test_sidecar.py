"""The files in format1/ are of format version 1, and must open for good: never remake them.

They are the output of `rrlae simulate -n 8 --rate 0.5` and `rrlae run --rate 0.5`.
"""

import shutil
from pathlib import Path

import fitsio
import numpy as np
import pytest
from redrock.templates import Template

from lae_plugin.constants import C_KMS, LYA
from lae_plugin.detect.grid import ARM_WAVES
from lae_plugin.detect.verdicts import Flag, make_empty_predictions
from lae_plugin.run_outputs import find_run_outputs
from lae_plugin.settings import Settings
from lae_plugin.sidecar import COLUMNS, KEYWORDS, make_sidecar_table, overrides_redrock, read_sidecar
from redrock_hooks.errors import InputError
from redrock_hooks.io.redrock import read_redrock
from tests.support.fuzzing import corrupt_bytes

STORED = Path(__file__).parents[1] / "format1" / "lae-main-dark-27000.fits"


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copy(STORED, tmp_path))


def test_files_of_format_1_still_open():
    sidecar = read_sidecar(STORED)
    fit, table = read_redrock(sidecar.redrock), sidecar.table
    replaced = overrides_redrock(table)
    assert sidecar.settings == Settings("fast", 0.5, 0.5, -250.0, "all")
    assert [coadd.name for coadd in sidecar.coadds] == ["coadd-main-dark-27000.fits"]
    assert len(table) == 8 and 0 < replaced.sum() < 8
    assert list(fit.redshifts["TARGETID"]) == list(table["TARGETID"])
    assert list(fit.redshifts["SPECTYPE"] == "LAE") == list(replaced) and "LAE" not in fit.original["SPECTYPE"]
    assert list(fit.redshifts["Z"][replaced]) == list(table["Z_SYS"][replaced])


def test_format_1_gets_the_later_columns():
    table = read_sidecar(STORED).table
    assert table.dtype.names == tuple(COLUMNS)
    assert set(table[["RATE", "PRIOR_FUNCTION", "SOURCE_CLASS"]].tolist()) == {(0.5, "", "")}
    assert table["Z_MIN"] == pytest.approx(1.97) and table["Z_MAX"] == pytest.approx(3.57)
    assert all(np.isnan(table[name]).all() for name in ("FLUX_LIMIT", "Z_LYA_2", "P_LAE_2", "PRIOR_Z"))


def test_stored_coefficients_still_give_the_line_with_their_stored_template():
    sidecar, wave = read_sidecar(STORED), ARM_WAVES["B"]
    brightest = np.nanargmax(np.where(overrides_redrock(sidecar.table), sidecar.table["SNR"], np.nan))
    row, coeff = sidecar.table[brightest], read_redrock(sidecar.redrock).redshifts["COEFF"][brightest]
    template = Template(str(*STORED.parent.glob("run/template-lae-*.fits")))
    line = template.eval(coeff[:4] * [0, 1, 1, 1], wave, row["Z_SYS"])
    assert wave[line.argmax()] == pytest.approx(LYA * (1 + row["Z_LYA"]), abs=2)
    assert np.trapezoid(line, wave) == pytest.approx(row["FLUX"], rel=0.25)


def test_the_manual_names_every_column_flag_and_keyword():
    manual = (Path(__file__).parents[2] / "docs/outputs.md").read_text()
    keywords = [keyword for keyword, _ in KEYWORDS.values()]
    assert all(name in manual for name in [*COLUMNS, *keywords, *(f"| {flag.value} | {flag.name} |" for flag in Flag)])


def test_the_offset_applies_to_laes_only():
    predictions = make_empty_predictions(3)
    predictions["CLASS"], predictions["Z_LYA"] = ["LAE", "AGN", "OTHER"], 3.0
    np.testing.assert_equal(make_sidecar_table([1, 2, 3], predictions, -250)["Z_SYS"], [3 - 250 / C_KMS * 4, 3, np.nan])


def test_a_later_format_is_rejected_by_its_version(copy):
    with fitsio.FITS(copy, "rw") as hdus:
        hdus["LAE"].write_key("LAEVER", 3)
    with pytest.raises(InputError, match="format version 3"):
        read_sidecar(copy)


def test_random_corruption_gives_a_table_or_a_message(copy):
    intact, messages = STORED.read_bytes(), []
    offsets = np.flatnonzero(~np.isin(np.frombuffer(intact, "u1"), [0, ord(" ")]))
    for content in *corrupt_bytes(intact, 200, 2, offsets), *(intact[:size] for size in range(0, len(intact), 701)):
        copy.write_bytes(content)
        try:
            find_run_outputs(copy)
            assert set(COLUMNS) <= set(read_sidecar(copy).table.dtype.names)
        except InputError as error:
            messages.append(str(error))
    assert len(messages) > 20 and all(message.startswith(str(copy.parent)) for message in messages)

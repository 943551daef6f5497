"""Templates, the width of COEFF, and the model file."""

import fitsio
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from redrock.templates import eval_model, load_templates_from_header

from redrock_hooks.io.redrock import read_redrock
from redrock_hooks.io.templates import list_templates
from tests.redrock_hooks import fake_plugin


def list_template_names(path, extension):
    return [template.name for template in list_templates(fits.getheader(path, extension)).values()]


def test_only_a_file_with_new_fits_lists_the_template(tmp_path):
    fake_plugin.write_pair(tmp_path / "in", "none", bright=[])
    fake_plugin.run(tmp_path / "in", tmp_path / "out")
    assert (
        (tmp_path / "out/redrock-none.fits").read_bytes().startswith((tmp_path / "in/redrock-none.fits").read_bytes())
    )
    assert not list((tmp_path / "out").glob("template-*"))


def test_redshifts_gets_the_whole_template_list_where_it_had_none(tmp_path):
    coadd = fake_plugin.write_pair(tmp_path / "in")
    with fitsio.FITS(tmp_path / "in/redrock-x.fits", "rw") as hdus:  # as in DR1 and DR2
        hdus["REDSHIFTS"].delete_keys(["TEMNAM00", "TEMVER00", "TEMFIL00"])
    fake_plugin.run(coadd, tmp_path / "out")
    path = tmp_path / "out/redrock-x.fits"
    assert list_template_names(path, "REDSHIFTS") == ["QSO", "FAKE"]
    assert list_templates(fits.getheader(path, "REDSHIFTS")) == list_templates(fits.getheader(path, 0))


def test_a_users_template_of_the_same_spectype_is_not_shadowed(tmp_path):
    coadd, path = fake_plugin.write_pair(tmp_path / "in"), tmp_path / "out/redrock-x.fits"
    cards = {"CRVAL1": 500.0, "CDELT1": 1.0, "RRTYPE": "FAKE", "RRSUBTYP": "", "RRIGM": "None", "VERSION": "1"}
    fitsio.write(tmp_path / "own.fits", np.full((1, 4500), 100.0), extname="BASIS_VECTORS", header=cards)
    fitsio.write(tmp_path / "own.fits", np.array([0.0, 1.0]), extname="REDSHIFTS")
    header = {"TEMNAM00": "FAKE", "TEMFIL00": "own.fits"}
    fake_plugin.write_redrock(tmp_path / "in/redrock-x.fits", [11, 12, 13], header=header, spectype="FAKE")
    fake_plugin.run(coadd, tmp_path / "out")

    rows = fitsio.read(path, "REDSHIFTS", trim_strings=True)
    assert rows["SUBTYPE"].tolist() == ["", "PLUGIN", ""]
    assert list_template_names(path, 0) == ["FAKE", "FAKE:::PLUGIN"]
    templates = load_templates_from_header(fitsio.read_header(path), str(tmp_path), asdict=True)
    models = eval_model(rows, fake_plugin.WAVES["B"], [None] * 3, templates)
    assert models[:, 0] == pytest.approx([100 * rows["COEFF"][0, 0], 3 + 4, 100 * rows["COEFF"][2, 0]])


def test_a_conflict_that_subtype_cannot_resolve_fails_the_file(tmp_path):
    coadd = fake_plugin.write_pair(tmp_path / "in")
    columns = [column for column in fake_plugin.REDSHIFTS if column[0] != "SUBTYPE"]
    fake_plugin.write_redrock(tmp_path / "in/redrock-x.fits", [11, 12, 13], columns, spectype="FAKE")
    assert "has its own template of SPECTYPE FAKE" in fake_plugin.run(coadd, tmp_path / "out").failed[0].reason


@pytest.mark.parametrize("bright", [[], [1]])
def test_the_one_coefficient_of_archetypes_is_widened_in_every_file(tmp_path, bright):
    coadd, path = fake_plugin.write_pair(tmp_path / "in", bright=bright), tmp_path / "out/redrock-x.fits"
    table = Table.read(tmp_path / "in/redrock-x.fits", "REDSHIFTS", mask_invalid=False)
    table["COEFF"] = table["COEFF"][:, :1]
    table.write(tmp_path / "in/redrock-x.fits", overwrite=True)  # with astropy, as Redrock does
    assert not fake_plugin.run(coadd, tmp_path / "out").failed

    expected = np.pad(table["COEFF"], [(0, 0), (0, 1)])
    assert np.array_equal(read_redrock(path).original["COEFF"], expected)
    expected[bright] = 3, 4
    written = Table.read(path, "REDSHIFTS", mask_invalid=False)
    assert np.array_equal(written["COEFF"], expected)
    assert all(np.array_equal(written[name][::2], table[name][::2]) for name in set(table.colnames) - {"COEFF"})


def test_the_mirror_has_a_model_file_with_the_new_fits(tmp_path):
    coadd, source = fake_plugin.write_pair(tmp_path / "in"), fake_plugin.write_model(tmp_path / "in", [13, 12, 11])
    before, path = source.read_bytes(), tmp_path / "out/rrmodel-x.fits"
    statuses = [fake_plugin.run(coadd, tmp_path / "out").files[0].status for _ in range(2)]
    assert statuses == ["done", "skipped"]
    assert source.read_bytes() == before
    assert fitsio.read(path, "REDSHIFTS", trim_strings=True)["SPECTYPE"].tolist() == ["QSO", "FAKE", "QSO"]
    assert list_template_names(path, 0) == ["QSO", "FAKE"]
    # The template gives 3 + 4, and the resolution matrix of the coadd's row 1 has three diagonals of 1.
    assert fitsio.read(path, "R_MODEL")[:, 10].tolist() == pytest.approx([-1, 21, -1])

import re
from pathlib import Path

import numpy as np
import pytest
from astropy import units
from astropy.table import Table
from astropy.utils.masked import Masked
from desispec.coaddition import coadd_cameras
from desispec.io import read_spectra

from lae_plugin import classify_arrays
from lae_plugin.detect.grid import MERGED_WAVE
from redrock_hooks.errors import InputError
from tests.support.spectra import add_noise, make_lae

Z = np.array([2.4, 3.1])
FLUX, IVAR = add_noise(np.r_[make_lae(Z), np.zeros((1, MERGED_WAVE.size))], 0.4)
DESI_UNIT = units.Unit("1e-17 erg / (s cm2 Angstrom)")


@pytest.fixture(scope="module")
def expected():
    return classify_arrays(MERGED_WAVE, FLUX, IVAR)


def assert_same_results(table, expected):
    assert list(table["CLASS"]) == list(expected["CLASS"])
    for name in "Z_LYA", "FLUX", "FLUX_LIMIT":
        np.testing.assert_allclose(table[name], expected[name], rtol=1e-4)


def test_rows_are_classified_in_order(expected):
    assert list(expected["TARGETID"]) == [0, 1, 2] and list(expected["CLASS"]) == ["LAE", "LAE", "NONE"]
    assert expected["Z_LYA"][:2] == pytest.approx(Z, abs=1e-3) and not expected["FLAGS"].any()


def test_one_spectrum_as_lists_or_float32(expected):
    table = classify_arrays(MERGED_WAVE.astype("f4"), FLUX[1].tolist(), IVAR[1].astype(">f4"), targetids=7)
    assert_same_results(table, expected[1:2])
    assert list(table["TARGETID"]) == [7]


def test_a_wavelength_grid_for_each_row_and_one_ivar_for_all(expected):
    assert_same_results(classify_arrays(np.tile(MERGED_WAVE, (3, 1)), FLUX, IVAR[0]), expected)


def test_a_part_of_the_grid():
    table = classify_arrays(MERGED_WAVE[300:6000], FLUX[:, 300:6000], IVAR[:, 300:6000])
    assert table["Z_LYA"][:2] == pytest.approx(Z, abs=1e-3)


@pytest.mark.parametrize("unit", [DESI_UNIT, "erg / (s cm2 Angstrom)", "W / (m2 nm)", "uJy"])
def test_units_are_converted(expected, unit):
    wave = MERGED_WAVE * units.AA
    flux, error = ((values * DESI_UNIT).to(unit, units.spectral_density(wave)) for values in (FLUX, IVAR**-0.5))
    for arrays in (flux, error**-2), (flux, error.value**-2), (flux.value, error**-2):
        assert_same_results(classify_arrays(wave.to("nm"), *arrays), expected)


def test_every_kind_of_mask_hides_a_line_and_the_input_is_unchanged():
    mask, flux = np.tile(abs(MERGED_WAVE - 4133) < 30, (3, 1)), FLUX.copy()
    for table in (
        classify_arrays(MERGED_WAVE, flux, IVAR, mask=4 * mask),
        classify_arrays(MERGED_WAVE, np.ma.array(flux, mask=mask), IVAR),
        classify_arrays(MERGED_WAVE, Masked(flux * DESI_UNIT, mask), IVAR),
        classify_arrays(MERGED_WAVE, np.where(mask, np.nan, flux), IVAR),
    ):
        assert list(table["CLASS"]) == ["NONE", "LAE", "NONE"]
    np.testing.assert_array_equal(flux, FLUX)


def test_settings_and_priors_apply():
    priors = Table({"TARGETID": [12], "RATE": [0.5]})
    table = classify_arrays(MERGED_WAVE, FLUX, IVAR, targetids=[11, 12, 13], priors=priors, rate=0.25, delta_v=0)
    assert list(table["RATE"]) == [0.25, 0.5, 0.25] and table["Z_SYS"][0] == table["Z_LYA"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"wave": MERGED_WAVE / 10}, "got 7781 values from 360 to 982.4 A"),
        ({"wave": MERGED_WAVE / 1.00028}, "must be on DESI's grid"),
        ({"wave": np.geomspace(3600, 9824, MERGED_WAVE.size)}, "must be on DESI's grid"),
        ({"wave": MERGED_WAVE * units.s}, "wave must be a wavelength"),
        ({"flux": FLUX.T}, "must have shape"),
        ({"flux": FLUX[:0], "ivar": IVAR[:0]}, "must have shape"),
        ({"mask": np.zeros(3)}, "must have shape"),
        ({"flux": FLUX * units.erg}, "flux a flux density"),
        ({"flux": FLUX * 1e-17, "ivar": IVAR * 1e34}, "flux must be in 1e-17"),
        ({"flux": FLUX * 1e-20, "ivar": IVAR * 1e40}, "flux must be in 1e-17"),
        ({"targetids": [1.0, 2.0, 3.0]}, "targetids must be 3 integers"),
    ],
)
def test_invalid_arrays_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        classify_arrays(**{"wave": MERGED_WAVE, "flux": FLUX, "ivar": IVAR} | arguments)


def test_the_real_lae_is_found_in_merged_arms(shared):
    spectra = coadd_cameras(read_spectra(shared / "real/coadds/coadd-special-dark-27247.fits"))
    (row,) = classify_arrays(spectra.wave["brz"], spectra.flux["brz"][0], spectra.ivar["brz"][0])
    assert row["CLASS"] == "LAE" and row["Z_LYA"] == pytest.approx(3.148, abs=0.002)


def test_the_manuals_example_runs():
    examples = re.findall("```python(.*?)```", (Path(__file__).parents[2] / "docs/api.md").read_text(), re.S)
    (example,) = (text for text in examples if "classify_arrays(" in text)
    exec(example, names := {"wave": MERGED_WAVE, "flux": FLUX, "ivar": IVAR})
    assert len(names["table"]) == 3

import base64
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lae_plugin.constants import OII
from lae_plugin.detect.grid import MERGED_WAVE
from lae_plugin.report import write_report
from lae_plugin.report.page.cards import _load_template, encode_card_spectra
from lae_plugin.report.page.encoding import encode_spectrum
from lae_plugin.science.detections import map_detections
from redrock_hooks.errors import InputError
from tests.report.sample_run import TEMPLATE_CARDS
from tests.support.fuzzing import corrupt_bytes


def decode_spectrum(encoded):
    planes = np.frombuffer(zlib.decompress(base64.b64decode(encoded["data"])), "u1").astype(int)
    low, high = planes.reshape(len(encoded["units"]), 2, -1).transpose(1, 0, 2)
    levels = np.cumsum(low + 256 * high - 128, axis=1).astype("i2")
    return {name: curve * unit for (name, unit), curve in zip(encoded["units"].items(), levels, strict=True)}


@given(seed=st.integers(0, 2**32), sigma=st.floats(1e-3, 1e3), bad=st.floats(0, 1), spike=st.floats(-5000, 5000))
def test_encoding_keeps_the_flux_well_within_its_noise(seed, sigma, bad, spike):
    rng = np.random.default_rng(seed)
    flux, good = sigma * rng.standard_normal(300), rng.random(300) >= bad
    flux[100:102] = spike * sigma, -spike * sigma
    curves = decode_spectrum(encode_spectrum(flux * good, good / sigma**2, {"lae_model": np.full(300, np.nan)}))
    np.testing.assert_allclose(curves["flux"], flux * good, atol=0.13 * sigma)
    np.testing.assert_allclose(curves["noise"], sigma * good, rtol=1e-3)
    assert not curves["lae_model"].any()


def test_an_outlier_is_clipped_without_changing_other_pixels():
    curves = decode_spectrum(encode_spectrum(np.array([1, 3e38, 2, 3], "f4"), np.array([1, 1, 1e30, 1], "f4"), {}))
    assert curves["flux"][1] > 8000 and list(curves["flux"][[0, 2, 3]]) == [1, 2, 3]
    assert curves["noise"].all()


@pytest.fixture
def make_card(write_fitted_run):
    return lambda header, **changes: map_detections(write_fitted_run(header, **changes), encode_card_spectra)[0][0]


def test_redrocks_model_is_rebuilt_from_the_template_that_the_header_names(make_card):
    model = decode_spectrum(encoded := make_card(TEMPLATE_CARDS))["redrock_model"]
    assert encoded["note"] == ""
    assert MERGED_WAVE[model.argmax()] == pytest.approx(1.3 * np.mean(OII), abs=3)
    assert np.median(model) == pytest.approx(2, rel=0.05)


def test_templates_are_searched_in_the_fits_directory_then_in_rr_template_dir(make_card, tmp_path, monkeypatch):
    assert make_card(TEMPLATE_CARDS | {"DEPNAM00": "RR_TEMPLATE_DIR", "DEPVER00": str(tmp_path / "gone")})["note"] == ""
    monkeypatch.delenv("RR_TEMPLATE_DIR")
    assert make_card({"DEPVER00": str(tmp_path / "templates")})["note"] == ""


@pytest.mark.parametrize(
    ("header", "changes", "note"),
    [
        ({"RRVER": "0.1"}, {}, "the redrock file names no template"),
        ({"TEMNAM00": "GALAXY", "TEMVER00": "2.6"}, {}, "cannot read rrtemplate-GALAXY-None-v2.6.fits"),
        (TEMPLATE_CARDS, {"FITMETHOD": "ARCH"}, "fitted with archetypes"),
        (TEMPLATE_CARDS, {"Z": 5}, "the fit does not match its template"),
        (TEMPLATE_CARDS, {"Z": np.nan}, "the fit does not match its template"),
    ],
)
def test_redrocks_model_is_omitted_with_a_reason_if_it_cannot_be_rebuilt(make_card, header, changes, note):
    encoded = make_card(header, **changes)
    assert encoded["note"] == note and "redrock_model" not in encoded["units"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # corrupt numbers overflow
@pytest.mark.parametrize("name", ["run/redrock-x.fits", "run/lae-x.fits", "templates/" + TEMPLATE_CARDS["TEMFIL00"]])
def test_random_corruption_gives_a_page_or_names_the_file(make_card, tmp_path, name):
    make_card(TEMPLATE_CARDS)
    content = (tmp_path / name).read_bytes()
    for corrupt in corrupt_bytes(content, 6, byte_count=10, offsets=min(len(content), 20_000)):
        (tmp_path / name).write_bytes(corrupt)
        _load_template.cache_clear()
        try:
            succeeded = write_report(tmp_path / "run", tmp_path / "report").is_file()
        except InputError as error:
            succeeded = name.startswith("run/") and name.removeprefix("run/") in str(error)
        assert succeeded

"""The files in format1/ were written by release 0.1.0 from simulated data. Never regenerate them."""

import json
from pathlib import Path

import fitsio
import numpy as np
import pytest
import torch
from astropy.table import Table
from safetensors.torch import load_file

from lae_plugin import forest
from lae_plugin.detect.loading import load_detector
from lae_plugin.detect.model_io import load_network
from lae_plugin.science.audit import summarize
from lae_plugin.sidecar import read_sidecar
from lae_plugin.training.labels import read_labels
from lae_plugin.zcatalog import augment_zcatalog
from redrock_hooks.io.redrock import read_redrock
from tests.support.spectra import make_line, make_noisy_spectra

FORMAT1 = Path(__file__).with_name("format1")
PIXEL_DIRECTORY = FORMAT1 / "run/healpix/main/dark/270/27000"


def assert_columns_preserved(actual, stored):
    for name in stored.dtype.names:
        np.testing.assert_array_equal(actual[name], stored[name], err_msg=name)


def test_sidecar_keeps_every_column():
    path = PIXEL_DIRECTORY / "lae-main-dark-27000.fits"
    assert_columns_preserved(read_sidecar(path).table, fitsio.read(path, "LAE", trim_strings=True))


def test_redrock_file_keeps_the_new_and_the_original_rows():
    path = PIXEL_DIRECTORY / "redrock-main-dark-27000.fits"
    redrock_file = read_redrock(path)
    is_replaced = redrock_file.redshifts["SPECTYPE"] == "LAE"
    assert is_replaced.sum() == 10
    assert_columns_preserved(redrock_file.redshifts, fitsio.read(path, "REDSHIFTS", trim_strings=True))
    assert_columns_preserved(redrock_file.original[is_replaced], fitsio.read(path, "ORIGINAL", trim_strings=True))


@pytest.mark.parametrize("name", ["zpix-main-dark.fits", "zpix-main-dark-lae.fits"])
def test_zcatalog_is_reproduced_from_the_stored_run(name, tmp_path):
    augment_zcatalog(FORMAT1 / name, FORMAT1 / "run", tmp_path / "zpix.fits")
    stored = fitsio.read(FORMAT1 / "zpix-main-dark-lae.fits", "ZCATALOG")
    assert_columns_preserved(fitsio.read(tmp_path / "zpix.fits", "ZCATALOG"), stored)


@pytest.mark.parametrize("name", ["fast.safetensors", "paper.safetensors"])
def test_detector_model_keeps_every_weight(name):
    loaded = torch.cat([tensor.flatten().float() for tensor in load_network(FORMAT1 / name).state_dict().values()])
    stored = torch.cat(
        [tensor.flatten().float() for key, tensor in load_file(FORMAT1 / name).items() if key != "rival_shares"]
    )
    assert np.isin(stored.numpy(), loaded.numpy()).all()


def test_detector_model_still_classifies():
    predictions = load_detector(FORMAT1 / "fast.safetensors").classify(
        make_noisy_spectra(make_line(4500, 40), make_line(4500, 0))
    )
    assert list(predictions["CLASS"]) == ["LAE", "NONE"]
    assert predictions["Z_LYA"][0] == pytest.approx(4500 / 1215.67 - 1, abs=5e-4)


def test_forest_model_gives_the_stored_probabilities():
    predicted = forest.predict(FORMAT1 / "forest.skops", FORMAT1 / "galaxies.csv")
    np.testing.assert_allclose(predicted["p_lae"], Table.read(FORMAT1 / "galaxies-predicted.csv")["p_lae"], rtol=1e-6)


def test_audit_is_summarized():
    text = summarize(json.loads((FORMAT1 / "audit/audit.json").read_text()))
    assert "37.5% (21.2-57.3%), 9 of 24" in text
    assert "200 lines injected" in text


def test_grades_are_read_as_labels():
    labels, stored = read_labels(FORMAT1 / "grades.csv"), Table.read(FORMAT1 / "grades.csv")
    assert list(labels["TARGETID"]) == list(stored["TARGETID"])
    assert list(labels["KIND"]) == ["NOT_LAE", "LAE", "LAE"]
    assert list(labels["Z_LYA"][1:]) == list(stored["Z_LYA"][1:])

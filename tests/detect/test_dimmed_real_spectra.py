"""The few real spectra are bright. Dimmed into their own noise, they represent the faint ones of a survey."""

import numpy as np
import pytest

from lae_plugin.constants import C_KMS
from lae_plugin.detect.grid import ARM_SLICES, ARM_WAVES, ArraySpectra, align_to_grid
from redrock_hooks.io.coadd import open_coadd

DRAW_COUNT = 100


def dim_spectra(path, factor):
    """Many draws of each spectrum, `factor` times fainter at the same ivar."""
    with open_coadd(path) as coadd:
        flux, ivar = align_to_grid(coadd, np.arange(len(coadd)).repeat(DRAW_COUNT))
    rng = np.random.default_rng(0)
    noise = np.hstack([rng.normal(size=(len(flux), wave.size)) for wave in ARM_WAVES.values()])
    noise /= np.sqrt(np.where(ivar > 0, ivar, np.inf))
    return ArraySpectra((flux + np.sqrt(factor**2 - 1) * noise) / factor, ivar)


@pytest.mark.parametrize("name", ["1-80693-thru20210204", "4-80613-thru20210324"], ids=["quasars", "oii"])
def test_a_real_contaminant_fades_without_ever_passing_for_an_lae(fast, shared, name):
    path = shared / f"real/coadds/coadd-{name}.fits"
    classes = np.concatenate([fast.classify(dim_spectra(path, factor))["CLASS"] for factor in (2, 4, 8, 20)])
    assert set(classes) == {"OTHER", "NONE"}


def test_the_real_lae_is_still_found_when_four_times_fainter(fast, shared):
    predictions = fast.classify(dim_spectra(shared / "real/coadds/coadd-special-dark-27247.fits", 4))
    found = predictions[predictions["CLASS"] == "LAE"]
    assert len(found) >= 0.8 * DRAW_COUNT
    assert (predictions["P_LAE"] > 0.2).mean() >= 0.9
    assert np.median(found["SNR"]) < 4
    assert C_KMS * abs(np.median(found["Z_LYA"]) - 3.148) / 4.148 < 100


def test_the_real_lae_is_found_without_its_r_arm(fast, shared):
    spectra = dim_spectra(shared / "real/coadds/coadd-special-dark-27247.fits", 1)
    spectra.ivar[:, ARM_SLICES["R"]] = 0
    assert fast.classify(ArraySpectra(spectra.flux[:1], spectra.ivar[:1]))["CLASS"] == "LAE"

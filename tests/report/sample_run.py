"""A small run with one card of each type. The page lists the cards in the order of TARGETIDS."""

import numpy as np

from lae_plugin.constants import LYA
from lae_plugin.detect.verdicts import Flag
from lae_plugin.settings import Settings
from tests.support.files import FIRST_TARGETID, write_run
from tests.support.spectra import add_noise, make_gaussian_line, make_lae

ROW_COUNT, DETECTION_COUNT, CARD_COUNT = 32, 28, 31
TWO_PEAKS, KEPT, AGN, HIGH_Z, NEAR_MISS, VETOED, NO_CARD = 1, 5, 6, 7, 28, 30, 31  # row indices
TARGETIDS = (FIRST_TARGETID + np.arange(ROW_COUNT)).tolist()  # a spreadsheet rounds all of them to the first
Z_LYA = np.where(np.arange(ROW_COUNT) == HIGH_Z, 5.6, np.linspace(2.1, 3.34, ROW_COUNT)).round(6).tolist()
RUNNER_UP_Z = 2.9
TEMPLATE_CARDS = {"TEMNAM00": "GALAXY", "TEMVER00": "0.0", "TEMFIL00": "rrtemplate-GALAXY-stub.fits"}


def make_sample_spectra():
    flux = make_lae(np.array(Z_LYA))
    flux[TWO_PEAKS] += 30 * make_gaussian_line(LYA * (1 + RUNNER_UP_Z))[0]
    flux, ivar = add_noise(flux, 0.3)
    ivar[:, 3000:3020] = 0
    return flux, ivar


def write_sample_run(directory, threshold=0.5, name="0", **changes):
    """Write the run under `directory`, with the columns in `changes` replaced. Return its output directory."""

    def make_column(default, values):
        return np.array([values.get(row, default) for row in range(ROW_COUNT)])

    p_lae = make_column(0.99, {0: 0.6, AGN: 0.01, NEAR_MISS: 0.3, NEAR_MISS + 1: 0.06, VETOED: 0, NO_CARD: 0.01})
    columns = {
        "CLASS": np.where(p_lae > threshold, "LAE", make_column("OTHER", {AGN: "AGN"})),
        "P_LAE": p_lae,
        "SNR": 40.0 - np.arange(ROW_COUNT),
        "CIV_RATIO": make_column(-0.001, {AGN: 0.4}),
        "FLAGS": make_column(0, {KEPT: Flag.KEPT_REDROCK.value, VETOED: Flag.PILE_UP.value}),
        "SOURCE_CLASS": make_column("LAE", {AGN: "AGN", NEAR_MISS: "OII"}),
        "P_SOURCE_CLASS": make_column(0.99, {NEAR_MISS: 0.65}),
        "Z_LYA_2": make_column(np.nan, {TWO_PEAKS: RUNNER_UP_Z}),
        "P_LAE_2": make_column(np.nan, {TWO_PEAKS: 0.01}),
        "PRIOR_FUNCTION": make_column("", {HIGH_Z: "tophat"}),
        "PRIOR_Z": make_column(np.nan, {HIGH_Z: 5.65}),
        "PRIOR_SIGMA": make_column(np.nan, {HIGH_Z: 0.2}),
        "RATE": make_column(0.01, {HIGH_Z: 0.6}),
        "Z_MAX": make_column(3.57, {HIGH_Z: 5.76}),
    }
    spectra, settings = make_sample_spectra(), Settings(threshold=threshold)
    return write_run(directory, np.array(Z_LYA), spectra, name, TARGETIDS, settings=settings, **columns | changes)

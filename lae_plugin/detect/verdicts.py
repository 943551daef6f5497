"""The detector's prediction for each spectrum: the columns, and the flags that qualify them."""

import enum

import numpy as np

from lae_plugin.detect.source_classes import OUTPUT_CLASSES


class Flag(enum.IntFlag):
    """Why a row was skipped or is doubtful. The values are stored in sidecars and never change."""

    NO_DATA = 1  # skipped: too little of the search range has usable pixels
    NOT_TARGET = 2  # skipped: a sky fiber, or a stuck or unassigned positioner
    NOT_SELECTED = 4  # skipped: outside --select
    BAD_FIBER = 8  # skipped: the fiber's status says that its light cannot be trusted
    MISSING_ARM = 16  # an arm has no data, so fewer contaminants could be ruled out
    MASKED_LINE = 32  # pixels in the line's core are bad
    NOISY = 64  # the residuals exceed the stated noise, which was scaled up to match them
    PILE_UP = 128  # many fibers of the file have a line at this wavelength: not called an LAE
    KEPT_QUASAR = 256  # a quasar target that Redrock fitted as QSO with ZWARN 0 keeps its row
    DUPLICATE = 512  # the TARGETID stands more than once in the file
    WRONG_LINE = 1024  # the paper's veto found that the line is not Lya
    KEPT_REDROCK = 2048  # the spectrum supports Redrock's fit apart from this line, so that fit stays


# Name: (dtype, unit, description). A measurement that was not made is NaN.
COLUMNS = {
    "CLASS": ("U7", "", "LAE, AGN, OTHER, NONE or SKIPPED"),
    "P_LAE": ("f4", "", "Probability of an LAE within 500 km/s of Z_LYA"),
    "Z_LYA": ("f8", "", "Redshift of the red peak, read as Lya"),
    "Z_LYA_ERR": ("f4", "", "1-sigma error of Z_LYA"),
    "FWHM": ("f4", "km/s", "Observed width of the red peak"),
    "FLUX": ("f4", "10**-17 erg/(s cm2)", "Line flux, not corrected for dust"),
    "FLUX_ERR": ("f4", "10**-17 erg/(s cm2)", "1-sigma error of FLUX"),
    "SNR": ("f4", "", "FLUX over the noise within +-3000 km/s"),
    "SIGNIFICANCE": ("f4", "", "Matched-filter significance of the line"),
    "CIV_RATIO": ("f4", "", "Continuum-subtracted C IV/Lya flux ratio"),
    "FLAGS": ("i4", "", "Why the row was skipped or is doubtful"),
    "SOURCE_CLASS": ("U8", "", "Likeliest source class of the line"),
    "P_SOURCE_CLASS": ("f4", "", "Probability of SOURCE_CLASS"),
    "Z_LYA_2": ("f8", "", "Runner-up Lya redshift"),
    "P_LAE_2": ("f4", "", "Probability of an LAE at Z_LYA_2"),
    "FLUX_LIMIT": ("f4", "10**-17 erg/(s cm2)", "Flux of a typical LAE at 50% completeness"),
}


PREDICTION_DTYPE = np.dtype(
    [(name, dtype) for name, (dtype, _, _) in COLUMNS.items()] + [("CLASS_PROBABILITIES", "f4", len(OUTPUT_CLASSES))]
)


def make_empty_predictions(count: int) -> np.ndarray:
    """Return rows of `PREDICTION_DTYPE` for `count` spectra in which no line was found."""
    row = np.zeros(1, PREDICTION_DTYPE)
    for name in PREDICTION_DTYPE.names or ():
        if row[name].dtype.kind == "f":
            row[name] = np.nan
    row["CLASS"], row["P_LAE"] = "NONE", 0
    return row.repeat(count)

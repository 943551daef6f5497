"""The words with which the report explains flags and source classes."""

# ruff: noqa: RUF001

FLAG_DESCRIPTIONS = {
    "NO_DATA": "Too few usable pixels.",
    "NOT_TARGET": "A sky fiber or an unassigned positioner.",
    "NOT_SELECTED": "Outside the run's selection.",
    "BAD_FIBER": "The fiber's status is fatal.",
    "MISSING_ARM": "An arm has no data, so fewer contaminants could be excluded.",
    "MASKED_LINE": "Pixels in the line's core are masked.",
    "NOISY": "The residuals exceed the stated noise.",
    "PILE_UP": "Many fibers of this file have a line at this wavelength: stray light.",
    "KEPT_QUASAR": "A quasar target with a good QSO fit, which was not replaced.",
    "DUPLICATE": "The TARGETID occurs more than once in this file.",
    "WRONG_LINE": "The paper's veto identified the line as other than Lyα.",
    "KEPT_REDROCK": "The rest of the spectrum supports Redrock's fit, which was kept: a blend, a lens or a defect.",
}

CLASS_DESCRIPTIONS = {
    "LAE": "LAE",
    "AGN": "Narrow-line AGN (Lyα)",
    "TYPE2": "AGN's other UV line",
    "QSO": "Quasar",
    "LBG": "Lyman-break galaxy",
    "OII": "[O II] emitter",
    "OIII": "[O III] emitter",
    "ELG": "ELG, [O II] in R or Z",
    "BLEND": "Blend of galaxies",
    "STAR": "Star",
    "DEFECT": "CCD defect",
    "HUMP": "Broad noise excess",
    "TRACK": "Cosmic ray",
    "SKY_LINE": "Sky line residual",
    "NOISE": "Noise",
    "SKY": "Empty fiber",
}

"""Physical constants, vacuum rest wavelengths in Angstrom, and the thresholds that several stages share."""

import math

C_KMS = 299792.458
FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))

LYB = 1025.72
OVI = (1031.93, 1037.62)
LYA = 1215.67
NV = (1238.82, 1242.80)
SIIV = (1393.76, 1402.77)
CIV = (1548.20, 1550.78)
HEII = 1640.42
OIII_UV = (1660.81, 1666.15)
CIII = (1906.68, 1908.73)
MGII = (2796.35, 2803.53)
NEV = 3426.86
OII = (3727.09, 3729.88)
NEIII = 3869.86
CAII = (3934.78, 3969.59)
HDELTA = 4102.89
HGAMMA = 4341.68
HBETA = 4862.68
OIII = (4960.30, 5008.24)
HALPHA = 6564.61
NII = (6549.86, 6585.27)
SII = (6718.29, 6732.67)
SKY_NI = (5199.35, 5201.71)
# Airglow and street lamps that leave residuals in single fibers: Hg, Na I, [N I] and [O I].
ATOMIC_SKY_LINES = (
    4047.7,
    4359.6,
    4980.0,
    4984.2,
    *SKY_NI,
    5462.3,
    5578.9,
    5684.2,
    5689.8,
    5891.6,
    5897.6,
    6302.0,
    6365.5,
)

# From "Unveiling Hidden Lyman Alpha Emitters in the DESI DR1 Data".
DELTA_V_KMS = -250.0  # systemic velocity relative to the red peak of Lya (Section IV.4)
SNR_BOX_KMS = 3000.0  # half width of the box in which a line's S/N is summed (Section III.3)
AGN_CIV_RATIO = 0.15  # C IV/Lya above which a source is an AGN (Section IV.1)

DELTA_V_SCATTER_KMS = 100.0  # from galaxy to galaxy
DEFAULT_RATE = 0.01  # fraction of LAEs among DESI's ELG targets
DEFAULT_THRESHOLD = 0.5
DEFAULT_Z_RANGE = (1.97, 3.57)  # of Z_LYA: the blue arm, up to the sky line at 5579 A
MAX_Z_RANGE = (1.97, 6.0)
SUCCESS_FRACTIONS = 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1.0  # of the exposure time, at which `rrlae success` classifies
SUCCESS_COLUMNS = "FLUX", "MAG_G", "MAG_R", "MAG_Z", "FIBERMAG_G", "FIBERMAG_R", "FIBERMAG_Z"  # by which it bins
AUDIT_PURITY = 0.95  # for which the audit recommends a threshold
AUDIT_INJECTIONS = 100_000  # about 200 in each cell of the completeness table

# A galaxy's own gas absorbs part of the continuum under its Lya, and the emission hides how much. This is the fraction
# of the neighboring continuum that is taken to remain, with its scatter from galaxy to galaxy.
LYA_CONTINUUM_FRACTION, LYA_CONTINUUM_FRACTION_ERR = 0.7, 0.3

SAME_LINE_KMS = 500.0  # two redshifts farther apart than this are not of the same peak

# The paper searches the ELGs below either limit (Section IV).
PAPER_DELTACHI2 = 20.0
PAPER_O2C = 0.9

LYMAN_LIMIT = 911.75
FOREST_TRANSMISSION = 0.7  # near z = 3

# Defaults of the training tools, here so that `--help` need not import them.
TARGETS_PER_FILE = 500  # a spectrograph's fibers
MOCK_PROGRAMS = "mixed", "survey", "medium", "red"
CANDIDATE_Z_MAX = 3.56  # of the paper's Method I
SUPPLEMENT_SIZE = 1213  # the paper's supplementary quasars, and as many ELGs (Table 1)
TUNE_TRIALS, TUNE_EPOCHS, TUNE_SPECTRA = 280, 120, 6560  # the paper's search (Appendix B)

"""The columns of the catalog."""

from lae_plugin import sidecar
from lae_plugin.detect.prior import PRIOR_COLUMNS

FORMAT_VERSION = 2
FLUX_UNIT = sidecar.COLUMNS["FLUX"][1]
DENSITY_UNIT = "10**-17 erg/(s cm2 Angstrom)"
TARGET_BIT_COLUMNS = (
    *(f"{survey}{mask}_TARGET" for survey in ("", "SV1_", "SV2_", "SV3_") for mask in ("DESI", "BGS", "MWS", "SCND")),
    "CMX_TARGET",
)


def _get_sidecar_columns(*names: str) -> dict[str, tuple[str, str, str]]:
    return {name: sidecar.COLUMNS[name] for name in names}


def _define_with_error(name: str, unit: str, description: str, dtype: str = "f4") -> dict[str, tuple[str, str, str]]:
    return {name: (dtype, unit, description), f"{name}_ERR": (dtype, unit, f"1-sigma error of {name}")}


# Name: (dtype, unit, description). An unknown value is NaN, -1 or empty.
COLUMNS = {
    **_get_sidecar_columns("TARGETID"),
    "SURVEY": ("U", "", "DESI survey"),
    "PROGRAM": ("U", "", "DESI program"),
    "SPGRP": ("U", "", "Grouping of the coadd: healpix, cumulative..."),
    "SPGRPVAL": ("i8", "", "Pixel, night or exposure of the coadd"),
    "TILEID": ("i4", "", "Tile, for a coadd of one tile"),
    "PRIMARY": ("?", "", "The best of this target's detections"),
    "N_DETECTIONS": ("i4", "", "Rows that have this TARGETID"),
    "TARGET_RA": ("f8", "deg", "Right ascension"),
    "TARGET_DEC": ("f8", "deg", "Declination"),
    "CLASS": ("U", "", "LAE or AGN"),
    **_get_sidecar_columns("P_LAE", "Z_LYA", "Z_LYA_ERR", "Z_SYS", "SNR", "SIGNIFICANCE", "CIV_RATIO", "FLAGS"),
    **_define_with_error("FLUX", FLUX_UNIT, "Lya flux, corrected for Galactic dust"),
    **_define_with_error("LUMINOSITY", "erg/s", "Lya luminosity, Planck18", "f8"),
    **_define_with_error("CONTINUUM", DENSITY_UNIT, "Continuum at Lya, corrected for dust"),
    **_define_with_error("EW", "Angstrom", "Rest equivalent width, or its lower limit"),
    "EW_IS_LIMIT": ("?", "", "No continuum at 2 sigma: EW is a lower limit"),
    **_define_with_error("FWHM", "km/s", sidecar.COLUMNS["FWHM"][2]),
    **_define_with_error("ASYMMETRY", "", "(red - blue) / (red + blue) in the red peak"),
    **_define_with_error("BLUE_RATIO", "", "Flux of the blue peak over the red"),
    "EBV": ("f4", "mag", "Galactic reddening, from the fibermap"),
    "MW_TRANSMISSION": ("f4", "", "Galactic transmission at Lya"),
    **_define_with_error("MAG_G", "mag", "g magnitude, AB, corrected for dust"),
    **_define_with_error("G_R", "mag", "g - r, corrected for dust"),
    **_define_with_error("R_Z", "mag", "r - z, corrected for dust"),
    "RR_Z": ("f8", "", "Redrock's original redshift"),
    "RR_SPECTYPE": ("U", "", "Redrock's original type"),
    "RR_ZWARN": ("i8", "", "Redrock's original warning bits"),
    "RR_DELTACHI2": ("f8", "", "Redrock's original DELTACHI2"),
    "RR_LINE": ("U", "", "The line as which Redrock fitted Lya, if any"),
    "RR_KEPT": ("?", "", "An LAE whose Redrock fit was not replaced"),
    **_get_sidecar_columns("SOURCE_CLASS", "P_SOURCE_CLASS", "Z_LYA_2", "P_LAE_2", "FLUX_LIMIT", *PRIOR_COLUMNS),
    "COMPLETENESS": ("f4", "", "Detected fraction at this FLUX / FLUX_LIMIT"),
    "EFFTIME_SPEC": ("f4", "s", "Effective exposure time"),
    "FIBER": ("i4", "", "Fiber, of the first exposure in a healpix coadd"),
    **dict.fromkeys(TARGET_BIT_COLUMNS, ("i8", "", "Targeting bits; 0 if the fibermap has none")),
    "SIDECAR": ("U", "", "The lae file, relative to the run's directory"),
    "ROW": ("i4", "", "Row in the lae file, from 0"),
}
# Only in a catalog made with a stack's offsets.
PROFILE_COLUMNS = _define_with_error("Z_SYS_PROFILE", "", "Systemic redshift from the line's width", "f8")

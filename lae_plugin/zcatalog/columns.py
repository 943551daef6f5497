"""The columns that `rrlae zcat` adds to a catalog, as name: (dtype, unit, description), and those that it replaces."""

from lae_plugin import sidecar
from lae_plugin.detect.prior import PRIOR_COLUMNS

NOT_RUN = b"NOT_RUN"
COEFF_COUNT = 4  # the most that an LAE's fit uses

# The sidecar's results by their names in a catalog, where a bare FLUX or CLASS would mislead.
SIDECAR_NAMES = {
    name if name.startswith(("P_LAE", "Z_")) else f"LAE_{name}": name
    for name in sidecar.COLUMNS
    if name != "TARGETID" and name not in PRIOR_COLUMNS
}
PREDICTION_COLUMNS = {catalog_name: sidecar.COLUMNS[name] for catalog_name, name in SIDECAR_NAMES.items()}
PREDICTION_COLUMNS["LAE_CLASS"] = ("U7", "", "LAE, AGN, OTHER, NONE, SKIPPED or NOT_RUN")
REDROCK_COLUMNS = {
    "Z_RR": ("f8", "", "Redrock's own Z"),
    "ZWARN_RR": ("i8", "", "Redrock's own ZWARN"),
    "SPECTYPE_RR": ("U6", "", "Redrock's own SPECTYPE"),
    "DELTACHI2_RR": ("f8", "", "Redrock's own DELTACHI2"),
}
ADDED_COLUMNS = PREDICTION_COLUMNS | REDROCK_COLUMNS
EXTRA_ADDED_COLUMNS = {"GOOD_Z_LAE": ("?", "", "Z is that of an LAE, from a good fiber")}

FIT_COLUMNS: list[tuple] = [
    *((name, "f8") for name in ("Z", "ZERR", "CHI2", "DELTACHI2")),
    *((name, "i8") for name in ("ZWARN", "NPIXELS", "NCOEFF")),
    *((name, "S6") for name in ("SPECTYPE", "SUBTYPE", "FITMETHOD")),
    ("COEFF", "f8", (COEFF_COUNT,)),
]

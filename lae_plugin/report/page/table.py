"""Which spectra get a card, and the table of the cards' numbers."""

from collections.abc import Sequence

import numpy as np

from lae_plugin.common.redshift import compute_systemic_redshift
from lae_plugin.detect.prior import get_prior_range
from lae_plugin.detect.verdicts import Flag
from lae_plugin.science.catalog.build import get_redrock_columns
from lae_plugin.science.catalog.photometry import get_fibermap_floats
from lae_plugin.science.detections import DetectionChunk, is_detection

NEAR_MISS_PROBABILITY = 0.05
VETO_FLAGS = Flag.PILE_UP | Flag.WRONG_LINE
EXACT_COLUMNS = "CLASS", "FLAGS", "SOURCE_CLASS", "PRIOR_FUNCTION", "RR_SPECTYPE", "RR_LINE"
DECIMALS = {
    "Z_LYA": 6, "Z_LYA_ERR": 5, "Z_SYS": 6, "P_LAE": 6, "SNR": 2, "FLUX": 2, "FLUX_ERR": 2, "FWHM": 0, "CIV_RATIO": 3,
    "P_SOURCE_CLASS": 2, "Z_LYA_2": 5, "P_LAE_2": 2, "RATE": 6, "PRIOR_LOW": 3, "PRIOR_HIGH": 3, "RR_Z": 5,
    "RR_DELTACHI2": 1, "TARGET_RA": 5, "TARGET_DEC": 5,
}  # fmt: skip


def has_card(table: np.ndarray) -> np.ndarray:
    """Return a mask of a sidecar's detections and near misses: lines that were vetoed, or are possibly Lya."""
    is_candidate = (table["P_LAE"] >= NEAR_MISS_PROBABILITY) | (table["FLAGS"] & VETO_FLAGS != 0)
    return is_detection(table) | (is_candidate & np.isfinite(table["Z_LYA"]))


def get_card_columns(chunk: DetectionChunk) -> dict[str, np.ndarray]:
    """Return the sidecar's columns, Redrock's, and the positions."""
    table = chunk.table
    columns = {name: table[name] for name in table.dtype.names or ()} | get_redrock_columns(chunk)
    columns |= {name: get_fibermap_floats(chunk.fibermap, name) for name in ("TARGET_RA", "TARGET_DEC")}
    columns["PRIOR_LOW"], columns["PRIOR_HIGH"] = get_prior_range(table)
    z_if_lae = compute_systemic_redshift(table["Z_LYA"], chunk.sidecar.settings.delta_v)
    columns["Z_SYS"] = np.where(np.isfinite(table["Z_SYS"]), table["Z_SYS"], z_if_lae)
    return columns | {"SIDECAR": np.full(len(table), chunk.name)}


def assemble_card_table(parts: Sequence[dict[str, np.ndarray]]) -> dict[str, object]:
    """Join the results of `get_card_columns` in JSON types: the "columns", and the "files" that SIDECAR indexes."""

    def concatenate(name: str) -> np.ndarray:
        return np.concatenate([part[name] for part in parts] or [np.empty(0)])

    files, file_indices = np.unique(concatenate("SIDECAR"), return_inverse=True)
    columns = {
        "TARGETID": list(map(str, concatenate("TARGETID").tolist())),  # as text, since JavaScript would round them
        "SIDECAR": file_indices.tolist(),
        **{name: concatenate(name).tolist() for name in EXACT_COLUMNS},
        **{name: _round_column(concatenate(name), decimals) for name, decimals in DECIMALS.items()},
    }
    return {"files": files.tolist(), "columns": columns}


def _round_column(column: np.ndarray, decimals: int) -> list[float | None]:
    return np.ma.masked_invalid(column.astype("f8").round(decimals)).tolist()

"""What is known of each target before its spectrum is read, as a structured array with one row a target."""

import numpy as np

from lae_plugin.constants import DEFAULT_RATE, DEFAULT_Z_RANGE, MAX_Z_RANGE

# Redrock's functions: the half width, in units of SIGMA, of the interval in which the LAE is expected.
FUNCTIONS = {"gaussian": 2.5, "lorentzien": 5.0, "tophat": 0.5}
OUTLIER_FRACTION = 0.04  # of each prior, spread over the search range so that a bright line outside it is found
Z_TOLERANCE = 0.004  # about 300 km/s: a prior may be on the systemic redshift, and Lya lies to its red

# Name: (dtype, unit, description).
PRIOR_COLUMNS = {
    "RATE": ("f4", "", "Prior probability of an LAE"),
    "Z_MIN": ("f4", "", "Lowest Z_LYA searched"),
    "Z_MAX": ("f4", "", "Highest Z_LYA searched"),
    "PRIOR_FUNCTION": ("U10", "", "gaussian, lorentzien, tophat, or blank"),
    "PRIOR_Z": ("f4", "", "Center of the redshift prior"),
    "PRIOR_SIGMA": ("f4", "", "Its width; the full width of a tophat"),
}


def make_priors(count: int, rate: float = DEFAULT_RATE, z_range: tuple[float, float] = DEFAULT_Z_RANGE) -> np.ndarray:
    """Return `count` rows of `PRIOR_COLUMNS` without a redshift prior."""
    dtype = [(name, dtype) for name, (dtype, _, _) in PRIOR_COLUMNS.items()]
    return np.array([(rate, *z_range, "", np.nan, np.nan)], dtype).repeat(count)


def _get_prior_interval(priors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ends of each redshift prior, or NaN where there is none."""
    half_width = np.select([priors["PRIOR_FUNCTION"] == name for name in FUNCTIONS], list(FUNCTIONS.values()), np.nan)
    half_width = half_width * priors["PRIOR_SIGMA"]
    return priors["PRIOR_Z"] - half_width, priors["PRIOR_Z"] + half_width


def widen_search_range(priors: np.ndarray) -> None:
    """Extend Z_MIN and Z_MAX in place to hold the part of each redshift prior that lies within MAX_Z_RANGE."""
    low, high = _get_prior_interval(priors)
    low, high = np.maximum(low - 2 * Z_TOLERANCE, MAX_Z_RANGE[0]), np.minimum(high + 2 * Z_TOLERANCE, MAX_Z_RANGE[1])
    priors["Z_MIN"] = np.where(low < high, np.minimum(low, priors["Z_MIN"]), priors["Z_MIN"])
    priors["Z_MAX"] = np.where(low < high, np.maximum(high, priors["Z_MAX"]), priors["Z_MAX"])


def get_prior_range(priors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and highest Z_LYA at which each LAE is expected.

    That is the redshift prior's part of the search range, or the whole range if it has none.
    """
    low, high = _get_prior_interval(priors)
    low, high = np.maximum(low, priors["Z_MIN"]), np.minimum(high, priors["Z_MAX"])
    return np.where(low < high, low, priors["Z_MIN"]), np.where(low < high, high, priors["Z_MAX"])


def draw_prior_redshifts(priors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw one Z_LYA from each prior, truncated to `get_prior_range`."""
    low, high = get_prior_range(priors)
    candidates = rng.uniform(low, high, (64, len(priors)))
    squared = np.nan_to_num(((candidates - priors["PRIOR_Z"]) / priors["PRIOR_SIGMA"]) ** 2)
    is_inside = (low != priors["Z_MIN"]) | (high != priors["Z_MAX"]) | (squared.min(0) < 25)
    shapes = [is_inside & (priors["PRIOR_FUNCTION"] == name) for name in ("gaussian", "lorentzien")]
    log_density = np.select(shapes, [-squared / 2, -np.log1p(squared)], 0)
    return candidates[(log_density + rng.gumbel(size=candidates.shape)).argmax(0), np.arange(len(priors))]

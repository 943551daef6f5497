"""The correlation of the Lya equivalent width with each galaxy property (Section 4)."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from astropy.table import Table
from scipy.stats import spearmanr

from lae_plugin.common import tables
from lae_plugin.forest.catalog import TableLike, load_table
from lae_plugin.forest.sample import read_sample
from redrock_hooks.errors import InputError

MAX_P_VALUE = 0.01  # the paper's significance level
MIN_PAIRS = 3


def correlate(
    table: TableLike,
    plots: Path | str | None = None,
    *,
    features: Sequence[str] | None = None,
    columns: Mapping[str, str] | None = None,
    z_range: Sequence[float] | None = None,
    overwrite: bool = False,
) -> Table:
    """Compute Spearman's rank correlation of each feature with ``ew_lya``.

    Parameters
    ----------
    table, features, columns, z_range
        As for `train`.
    plots : path, optional
        The directory for the figures.
    overwrite : bool
        Also replace files in `plots` that this package did not write.

    Returns
    -------
    Table
        One row per feature, strongest first: ``feature``, ``rho``, ``p_value``, ``n`` (galaxies with two measured
        values; limits are excluded) and ``correlated`` (``p_value`` < 0.01).

    Raises
    ------
    InputError
        If `table` is unreadable, or has fewer than 3 measured equivalent widths.
    """
    table = load_table(table)
    sample, _ = read_sample(table, features, columns, z_range, for_training=False)
    sample = sample[sample.is_within(z_range)]
    if (ew_count := np.isfinite(sample.ew).sum()) < MIN_PAIRS:
        raise InputError(f"{tables.get_source_name(table)}: too few rows: {ew_count} galaxies have a measured ew_lya")
    rows = [
        (name, *_compute_spearman(values, sample.ew)) for name, values in zip(sample.features, sample.x.T, strict=True)
    ]
    result = Table(rows=rows, names=["feature", "rho", "p_value", "n"])
    result["correlated"] = result["p_value"] < MAX_P_VALUE
    result["rho"].format, result["p_value"].format = "+.3f", ".1e"
    result = result[np.argsort(-np.abs(result["rho"].data))]
    if plots is not None:
        from lae_plugin.forest.plots.correlation import draw_correlations

        draw_correlations(sample, result, Path(plots), overwrite)
    return result


def _compute_spearman(values: np.ndarray, ew: np.ndarray) -> tuple[float, float, int]:
    is_measured = np.isfinite(values) & np.isfinite(ew)
    values, ew = values[is_measured], ew[is_measured]
    if len(ew) < MIN_PAIRS or np.ptp(values) == 0 or np.ptp(ew) == 0:
        return np.nan, np.nan, len(ew)
    rho, p_value = spearmanr(values, ew)
    return float(rho), float(p_value), len(ew)

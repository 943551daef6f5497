"""Division of a sample into bins of one column."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from redrock_hooks.errors import UsageError

DEFAULT_BIN_COUNT = 4
MAX_BIN_COUNT = 50

Bins = int | Sequence[float]  # a number of bins, or their edges


class Bin(NamedTuple):
    label: str
    members: np.ndarray
    low: float = np.nan
    high: float = np.nan
    median: float = np.nan


def check_bins(name: str, bins: Bins | None, max_count: int = MAX_BIN_COUNT) -> None:
    """Raise UsageError unless the parameter `name` is None, a number of bins, or increasing edges."""
    if bins is None:
        return
    if not 1 <= (bins if isinstance(bins, int) else len(bins) - 1) <= max_count:
        raise UsageError(f"{name} must be an integer from 1 to {max_count} or the edges of as many bins, got {bins}")
    if not isinstance(bins, int) and not all(low < high for low, high in pairwise(bins)):
        raise UsageError(f"{name} must be strictly increasing, got {bins}")


def split_into_bins(name: str, values: np.ndarray, bins: Bins | None) -> list[Bin]:
    """Split numbers into equally filled bins or at the given edges. Returns no bin if no value is finite.

    A bin holds its lower edge, and the last its upper edge too.
    """
    values = values.astype(float)
    is_finite = np.isfinite(values)
    if not is_finite.any():
        return []
    if bins is None or isinstance(bins, int):
        quantiles = np.quantile(values[is_finite], np.linspace(0, 1, (bins or DEFAULT_BIN_COUNT) + 1))
        bins = [*np.unique(quantiles[:-1]), quantiles[-1]]
    indices = np.where(values == bins[-1], len(bins) - 2, np.searchsorted(bins, values, "right") - 1)
    groups = []
    for index, (low, high) in enumerate(pairwise(bins)):
        members = np.flatnonzero(indices == index)
        median = float(np.median(values[members])) if members.size else np.nan
        groups.append(Bin(f"{name} {low:.4g} to {high:.4g}", members, float(low), float(high), median))
    return groups

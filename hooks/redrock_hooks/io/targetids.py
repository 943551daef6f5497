"""Joining tables on TARGETID, which may repeat."""

import numpy as np


def match_targetids(targetids: np.ndarray, available: np.ndarray) -> np.ndarray:
    """Return the index in `available` of each of `targetids`, or -1.

    The k-th repeat of a TARGETID is matched to its k-th repeat, or to its last if there are fewer.
    """
    if not len(available):
        return np.full(len(targetids), -1)
    order = np.argsort(available, kind="stable")
    first, end = (np.searchsorted(available[order], targetids, side) for side in ("left", "right"))
    requested_order = np.argsort(targetids, kind="stable")
    repeat = np.empty(len(targetids), int)
    repeat[requested_order] = np.arange(len(targetids)) - np.searchsorted(
        targetids[requested_order], targetids[requested_order]
    )
    return np.where(end > first, order[np.minimum(first + repeat, end - 1)], -1)


def count_occurrences(targetids: np.ndarray, available: np.ndarray) -> np.ndarray:
    """Return how often each of `targetids` occurs in `available`."""
    ordered = np.sort(available)
    return np.searchsorted(ordered, targetids, "right") - np.searchsorted(ordered, targetids)

"""Proportions, with their 95% intervals."""

from typing import Any

import numpy as np
from astropy.stats import binom_conf_interval

Metrics = dict[str, Any]


def compute_wilson_interval(count: np.ndarray, total: np.ndarray) -> np.ndarray:
    """Return the proportion and the bounds of Wilson's 95% interval. NaN where the total is 0."""
    value = count / np.maximum(total, 1)
    low, high = binom_conf_interval(count, np.maximum(total, 1), 0.95, "wilson").reshape(2, *np.shape(value))
    return np.where(total > 0, [value, low.clip(0, value), high.clip(value, 1)], np.nan)


def make_proportion(count: Any, total: Any) -> dict[str, Any]:
    """Return `compute_wilson_interval` for JSON, with None in place of NaN."""
    values = compute_wilson_interval(count, total).tolist() if total else [None] * 3
    return {"count": int(count), "total": int(total), **dict(zip(("value", "low", "high"), values, strict=True))}


def format_proportion(proportion: Metrics) -> str:
    """Format the result of `make_proportion`, as in ``95.9% (93.8-97.4%), 472 of 492``."""
    if proportion["value"] is None:
        return "not measured"
    digits = 2 if proportion["high"] < 0.1 else 1
    value, low, high = (f"{100 * proportion[key]:.{digits}f}" for key in ("value", "low", "high"))
    counts = f", {proportion['count']} of {proportion['total']}" if "count" in proportion else ""
    return f"{value}% ({low}-{high}%){counts}"

"""Conversion of results to built-in types, for JSON."""

from typing import Any

import numpy as np
from astropy.table import Row, Table


def to_json_types(value: Any) -> Any:
    """Convert numpy values and astropy tables recursively. NaN, infinity and masked values become None."""
    if isinstance(value, Row):
        value = dict(value)
    if isinstance(value, dict):
        return {key: to_json_types(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()  # None where masked
    if isinstance(value, Table | list):
        return [to_json_types(item) for item in value]
    return None if isinstance(value, float) and not np.isfinite(value) else value

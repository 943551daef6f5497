"""Checks of parameter values. Each message names the parameter, the allowed values and the value received."""

import math

from redrock_hooks.errors import UsageError

MAX_SEED = 2**32 - 1


def check_range(name: str, value: float, low: float, high: float = math.inf) -> None:
    """Raise UsageError unless ``low <= value <= high``."""
    if not low <= value <= high:
        allowed = f">= {low}" if high == math.inf else f"between {low} and {high}"
        raise UsageError(f"{name} must be {allowed}, got {value}")


def check_seed(seed: int) -> None:
    """Raise UsageError unless `seed` is valid for NumPy, PyTorch and scikit-learn."""
    check_range("seed", seed, 0, MAX_SEED)

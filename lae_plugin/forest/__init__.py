"""Predicts which galaxies emit Lya from their masses, dust and shapes, with a random forest.

The method is that of Astronomy & Astrophysics 677, A138 (2023), doi:10.1051/0004-6361/202347026, called "the paper"
throughout this package. Every function takes an astropy Table or the path of one.
"""

from importlib import import_module
from typing import Any

# Imported on first use: only `train` and `evaluate` need scikit-learn, which takes a second to import.
_MODULES = {
    "Model": "model",
    "correlate": "correlation",
    "evaluate": "evaluation",
    "fit_lya": "equivalent_width",
    "load_model": "storage",
    "measure_ew": "equivalent_width",
    "predict": "prediction",
    "save_model": "storage",
    "synthetic_galaxies": "synthetic",
    "train": "training",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        error.add_note("The forest extra is missing: pip install scikit-learn")
        raise


def __dir__() -> list[str]:
    return __all__

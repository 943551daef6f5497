"""Finds Lyman-alpha emitters in DESI spectra, as a plugin stage after Redrock."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lae_plugin.api import classify, classify_arrays, run
    from lae_plugin.report.target import plot_spectrum
    from lae_plugin.settings import Settings

__all__ = ["Settings", "classify", "classify_arrays", "plot_spectrum", "run"]
# Imported on first use: they bring in numpy and torch, which `rrlae --help` does without.
_MODULES = {
    "Settings": "settings",
    "classify": "api",
    "classify_arrays": "api",
    "plot_spectrum": "report.target",
    "run": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]

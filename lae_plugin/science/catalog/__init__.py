"""`rrlae catalog`: the measurements of each detection."""

from lae_plugin.science.catalog.build import build_catalog

__all__ = ["build_catalog"]

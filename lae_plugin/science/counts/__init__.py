"""`rrlae counts`: true numbers of LAEs by flux and redshift, and the luminosity function."""

from lae_plugin.science.counts.build import compute_counts

__all__ = ["compute_counts"]

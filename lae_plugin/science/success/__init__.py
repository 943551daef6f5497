"""`rrlae success`: the redshift success rate against effective exposure time."""

from lae_plugin.science.success.run import measure_success

__all__ = ["measure_success"]

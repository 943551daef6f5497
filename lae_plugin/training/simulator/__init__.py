"""Mock DESI spectra of LAEs and of everything that is mistaken for them. Nothing here is read from real data."""

from lae_plugin.training.simulator.observation import simulate
from lae_plugin.training.simulator.synthesis import FILTER_WIDTH

__all__ = ["FILTER_WIDTH", "simulate"]

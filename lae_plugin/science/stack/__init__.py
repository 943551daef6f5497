"""`rrlae stack`: composite spectra and velocity offsets."""

from lae_plugin.science.stack.build import build_stack

__all__ = ["build_stack"]

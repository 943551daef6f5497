"""False detections and completeness, measured without labels on the user's own spectra."""

from lae_plugin.science.audit.run import audit
from lae_plugin.science.audit.summary import summarize

__all__ = ["audit", "summarize"]

"""Running plugins over a production that Redrock has already fitted."""

from redrock_hooks.driver.filters import Filters
from redrock_hooks.driver.run import run_production
from redrock_hooks.driver.summary import RunSummary

__all__ = ["Filters", "RunSummary", "run_production"]

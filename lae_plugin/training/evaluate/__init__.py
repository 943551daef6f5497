"""`rrlae evaluate`: the metrics of a run against labels."""

from lae_plugin.training.evaluate.run import evaluate

__all__ = ["evaluate"]

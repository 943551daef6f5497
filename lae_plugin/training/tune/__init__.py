"""`rrlae tune`: the hyperparameter search."""

from lae_plugin.training.tune.study import tune

__all__ = ["tune"]

"""A trained forest: its trees, and the calibration that converts their score to a probability."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, logit

from lae_plugin.forest.trees import Trees


@dataclass(frozen=True)
class Model:
    """The result of `train`, and the input of `predict`."""

    trees: Trees
    features: tuple[str, ...]
    columns: dict[str, str]  # the training table's column name for each feature
    ranges: dict[str, tuple[float, float]]  # the minimum and maximum training value of each feature, and of z
    calibration: tuple[float, float]  # slope and intercept, from `compute_logits` to the log odds of being an LAE
    training: dict[str, Any]  # provenance: hyperparameters, row counts, the result of a grid search

    def compute_scores(self, x: np.ndarray) -> np.ndarray:
        """The uncalibrated score of each row of `x`, which has shape (galaxies, features) and NaN where unknown."""
        if np.shape(x)[1:] != (len(self.features),):  # the traversal checks no bounds
            raise ValueError(f"x must have shape (galaxies, {len(self.features)}), got {np.shape(x)}")
        return self.trees.compute_scores(x)

    def calibrate(self, scores: np.ndarray) -> np.ndarray:
        """The probability of being an LAE, for galaxies selected as the training sample was."""
        slope, intercept = self.calibration
        return expit(slope * compute_logits(scores) + intercept)


def compute_logits(scores: np.ndarray) -> np.ndarray:
    """The log odds of `scores`, shrunk away from 0 and 1: on a finite sample, unanimous trees are not certain."""
    return logit(0.02 + 0.96 * scores)

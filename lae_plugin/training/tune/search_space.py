"""The paper's hyperparameters (Table 3), and one trial of them: training, and its three metrics."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import optuna
import torch

from lae_plugin.detect.paper.network import PaperNetwork, PaperNetworkConfig
from lae_plugin.detect.source_classes import SourceClass
from lae_plugin.training.labeled_spectra import LabeledSpectra
from lae_plugin.training.loop import run_training_loop
from lae_plugin.training.losses import PAPER_LOSS_WEIGHT, compute_paper_loss, compute_paper_outputs
from lae_plugin.training.trainer import TRAINING_CONFIGS

Values = dict[str, Any]
DIVERGED_LOSS = 1e9  # replaces a loss that is not finite
KEPT_EPOCH_FRACTION = 0.95
VALIDATION_BATCH = 64


@dataclass(frozen=True)
class OrderedValues:
    """Ordered values. Optuna samples an index, so that its sampler can use their order."""

    values: Sequence[float]

    def suggest(self, trial: optuna.Trial, name: str) -> float:
        return self.values[trial.suggest_int(f"{name}_index", 0, len(self.values) - 1)]

    def narrow_around(self, value: float) -> Self:
        index = self.values.index(value)
        return type(self)(self.values[max(index - 1, 0) : index + 2])


@dataclass(frozen=True)
class LogRange:
    low: float
    high: float

    def suggest(self, trial: optuna.Trial, name: str) -> float:
        return trial.suggest_float(name, self.low, self.high, log=True)

    def narrow_around(self, value: float) -> Self:
        return type(self)(max(self.low, value / 3), min(self.high, value * 3))


Space = Mapping[str, OrderedValues | LogRange]
FINDER_KERNELS = "kernel_1_1", "kernel_1_2", "kernel_1_3", "kernel_1_4"
FITTER_KERNELS = "kernel_2_1", "kernel_2_2"
# What each of the first three stages varies. The fourth varies everything, around the best values so far.
STAGES: Sequence[Space] = (
    {
        "learning_rate": LogRange(1e-5, 1e-1),
        "batch_size": OrderedValues([2**power for power in range(3, 11)]),
        "loss_weight": LogRange(1e-6, 1e6),
    },
    {
        FINDER_KERNELS[0]: OrderedValues(range(15, 38, 2)),
        **dict.fromkeys(FINDER_KERNELS[1:], OrderedValues(range(3, 16, 2))),
        "channel_factor": OrderedValues([2**power for power in range(1, 9)]),
    },
    {
        **dict.fromkeys(FITTER_KERNELS, OrderedValues(range(3, 16, 2))),
        "width": OrderedValues([2**power for power in range(6, 11)]),
        "dropout": OrderedValues([tenths / 10 for tenths in range(6)]),
    },
)
TABLE_3: Values = {
    "learning_rate": TRAINING_CONFIGS["paper"].learning_rate,
    "batch_size": TRAINING_CONFIGS["paper"].batch_size,
    "loss_weight": PAPER_LOSS_WEIGHT,
    **dict(zip(FINDER_KERNELS, PaperNetworkConfig.finder_kernels, strict=True)),
    "channel_factor": PaperNetworkConfig.channel_factor,
    **dict(zip(FITTER_KERNELS, PaperNetworkConfig.fitter_kernels, strict=True)),
    "width": PaperNetworkConfig.width,
    "dropout": PaperNetworkConfig.dropout,
}


class TrialMetrics(NamedTuple):
    """On the validation spectra: the finder's accuracy, and the mean losses of Equations B3 and B4."""

    accuracy: float
    bce: float
    mse: float

    @property
    def loss(self) -> float:
        return self.bce + self.mse


def train_candidate(
    values: Values,
    spectra: LabeledSpectra,
    epochs: int,
    seed: int,
    after_epoch: Callable[[PaperNetwork], None] | None = None,
) -> PaperNetwork:
    """Train a new network with these hyperparameters, at a constant learning rate, on the device of `spectra`."""
    torch.manual_seed(seed)
    finder, fitter = ([values[name] for name in names] for names in (FINDER_KERNELS, FITTER_KERNELS))
    config = PaperNetworkConfig(finder, values["channel_factor"], fitter, values["width"], values["dropout"])
    network = PaperNetwork(config).to(spectra.flux.device)
    size = values["batch_size"]
    per_epoch = math.ceil(len(spectra) / size)

    def get_batch(step: int) -> LabeledSpectra:
        epoch, part = divmod(step, per_epoch)
        order = np.random.default_rng([seed, epoch]).permutation(len(spectra))
        return spectra[torch.from_numpy(order[part * size : (part + 1) * size])]

    def after_step(step_count: int) -> None:
        if after_epoch and step_count % per_epoch == 0:
            after_epoch(network)

    objective, steps = partial(compute_paper_loss, alpha=values["loss_weight"]), epochs * per_epoch
    run_training_loop(
        network, objective, get_batch, steps, values["learning_rate"], anneal=False, seed=seed, after_step=after_step
    )
    return network


@torch.no_grad()
def compute_validation_metrics(network: PaperNetwork, spectra: LabeledSpectra) -> TrialMetrics:
    batches = (spectra[start : start + VALIDATION_BATCH] for start in range(0, len(spectra), VALIDATION_BATCH))
    logit, bce, mse = map(
        torch.cat, zip(*(compute_paper_outputs(network.eval(), batch) for batch in batches), strict=True)
    )
    lae = spectra.source_class == SourceClass.LAE
    means = ((logit > 0) == lae).float().mean(), bce.mean(), mse[lae].mean()
    return TrialMetrics(*(mean.nan_to_num(DIVERGED_LOSS, DIVERGED_LOSS).item() for mean in means))


def aggregate_epochs(epochs: Sequence[TrialMetrics]) -> TrialMetrics:
    """A trial's metrics: the medians over the 95% of its epochs that have the highest accuracy."""
    best = sorted(epochs, key=lambda metrics: -metrics.accuracy)[: math.ceil(KEPT_EPOCH_FRACTION * len(epochs))]
    return TrialMetrics(*np.median(best, axis=0).tolist())


def find_pareto_front(trials: Sequence[TrialMetrics]) -> list[int]:
    """The trials that no other dominates in all three metrics, with the lowest sum of the losses first."""
    costs = np.array(trials) * [-1, 1, 1]
    front = [index for index, cost in enumerate(costs) if not (costs < cost).all(axis=1).any()]
    return sorted(front, key=lambda index: trials[index].loss)

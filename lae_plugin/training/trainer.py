"""Training either model on the simulator, on labeled spectra, or on both."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lae_plugin.detect.fast.network import FastNetwork
from lae_plugin.detect.model_io import build_network, get_architecture, load_network, pack_network
from lae_plugin.detect.model_paths import compute_model_checksum
from lae_plugin.detect.prior import PRIOR_COLUMNS, make_priors
from lae_plugin.training import fine_tuning
from lae_plugin.training.batches import BatchSource
from lae_plugin.training.labeled_spectra import LabeledSpectra
from lae_plugin.training.loop import Checkpoint, run_training_loop
from lae_plugin.training.losses import compute_fast_loss, compute_paper_loss
from redrock_hooks.errors import InputError, UsageError
from redrock_hooks.io.atomic import atomic_path


@dataclass(frozen=True)
class TrainingConfig:
    objective: Callable[[Any, Any], Tensor]
    batch_size: int  # peaks for the default model, spectra for the paper's
    learning_rate: float
    weight_decay: float
    lae_rate: float  # among simulated spectra
    steps: int


TRAINING_CONFIGS = {
    "fast": TrainingConfig(compute_fast_loss, 256, 2e-3, 0.03, 0.5, steps=20000),
    "paper": TrainingConfig(compute_paper_loss, 64, 0.0011, 0.0, 0.5, steps=28000),  # Table 3, and a balanced sample
}
FINE_TUNING_STEPS = 500  # on sky fibers, or of the paper's network; `fine_tuning` has the default model's on labels
FINE_TUNING_SLOWDOWN = 20  # of the learning rate
WARM_START_SLOWDOWN = 3  # the same, for training on the simulator alone from a model's weights


def train_network(
    model: str,
    output: Path,
    labeled: LabeledSpectra | None = None,
    sky: LabeledSpectra | None = None,
    init: str | Path | None = None,
    simulated: bool = True,
    steps: int | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    batch_size: int | None = None,
    priors: np.ndarray | None = None,
) -> None:
    """Train a network of the architecture `model`, or go on from the model `init`, and write it to `output`.

    `priors` has the run's row of `prior.PRIOR_COLUMNS` for each of `labeled`; by default a survey's.
    `sky` spectra serve as negatives and as noise for the simulator. An interrupted run leaves
    `output`.checkpoint, from which the same call resumes.
    """
    if not simulated and not labeled:
        raise UsageError("there is nothing to train on: no simulator and no labels")
    device = torch.device(device)
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    torch.manual_seed(seed)
    network = (build_network(model) if init is None else load_network(init)).to(device)
    config = TRAINING_CONFIGS[get_architecture(network)]
    is_fine_tuning = init is not None and bool(labeled or sky)
    if isinstance(network, FastNetwork) and not is_fine_tuning:
        network.extend_coverage()
    learning_rate = config.learning_rate / (
        FINE_TUNING_SLOWDOWN if is_fine_tuning else WARM_START_SLOWDOWN if init else 1
    )
    learns_labels = is_fine_tuning and bool(labeled) and isinstance(network, FastNetwork)
    if learns_labels:
        steps, batch_size = steps or fine_tuning.STEPS, batch_size or fine_tuning.BATCH_SIZE
        learning_rate = fine_tuning.LEARNING_RATE
    steps = steps or (FINE_TUNING_STEPS if is_fine_tuning else config.steps)
    size = batch_size or config.batch_size

    # Sky fibers are plentiful and easy: they must not crowd the labels out of a batch.
    parts = [part for part in (labeled, sky[: len(labeled)] if labeled and sky else sky) if part]
    user_spectra = LabeledSpectra.concatenate(parts) if parts else None
    record = {
        "architecture": get_architecture(network),
        "init": None if init is None else compute_model_checksum(init),
        "simulated": simulated,
        "labeled": len(labeled or ()),
        "sky": len(sky or ()),
        "steps": steps,
        "batch_size": size,
        "seed": seed,
    }
    user_priors = make_priors(len(user_spectra or ()))
    if priors is not None:
        user_priors[: len(priors)] = priors[list(PRIOR_COLUMNS)]
    data = None if user_spectra is None else _compute_fingerprint(user_spectra, user_priors)
    checkpoint = Checkpoint(output.with_name(f"{output.name}.checkpoint"), record | {"data": data})
    source = BatchSource(size, seed, device, config.lae_rate if simulated else None, user_spectra, sky)
    objective = config.objective
    batches: Callable[[int], Any]
    if not isinstance(network, FastNetwork):
        batches = source.make_spectrum_batches(network.wave_range)
    elif learns_labels:
        objective = fine_tuning.compute_fine_tuning_loss
        batches = fine_tuning.FineTuningBatches(source, network, user_priors)
    else:
        batches = source.make_peak_batches(network, user_priors)
    run_training_loop(
        network,
        objective,
        batches,
        steps,
        learning_rate,
        weight_decay=config.weight_decay,
        seed=seed,
        checkpoint=checkpoint,
    )
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise InputError(f"{output}: not written, because training diverged")
    with atomic_path(output) as partial:
        partial.write_bytes(pack_network(network, record))
    checkpoint.path.unlink(missing_ok=True)


def _compute_fingerprint(user_spectra: LabeledSpectra, priors: np.ndarray) -> list[float]:
    """Identify a checkpoint's spectra, labels and priors. NumPy sums in double precision without a copy."""
    return [
        float(user_spectra.ivar.numpy().sum(dtype="f8")),
        int(user_spectra.source_class.sum()),
        float(user_spectra.z_lya.nansum()),
        zlib.crc32(priors.tobytes()),
    ]

"""The training loop. It can be interrupted at any step, and resumes from its checkpoint."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lae_plugin.detect.model_io import pack_tensors, unpack_tensors
from lae_plugin.detect.model_paths import ModelError
from redrock_hooks.errors import InputError, UsageError
from redrock_hooks.io.atomic import atomic_path

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 30.0
WARM_UP = 0.03  # of the steps
MAX_GRADIENT = 5.0


@dataclass(frozen=True)
class Checkpoint:
    """Where a run keeps its state, and the configuration that distinguishes it from any other run."""

    path: Path
    config: dict[str, Any]

    def save(self, step: int, network: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        tensors = {f"network/{name}": value for name, value in network.state_dict().items()}
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"{index}/{name}": value for name, value in state.items()}
        with atomic_path(self.path) as partial:
            partial.write_bytes(pack_tensors(tensors, {"step": step, "recipe": self.config}))

    def restore(self, network: nn.Module, optimizer: torch.optim.Optimizer) -> int:
        """Load the saved state, if there is one, and return the number of steps done."""
        if not self.path.exists():
            return 0
        try:
            tensors, description = unpack_tensors(self.path)
        except ModelError as error:
            raise InputError(f"{self.path}: the checkpoint is corrupt; delete it to start again") from error
        if description.get("recipe") != self.config:
            raise UsageError(f"{self.path} is from a run with other settings or data: repeat those, or delete it")
        groups: dict[str, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            group, name = key.split("/")
            groups.setdefault(group, {})[name] = value
        try:
            network.load_state_dict(groups.pop("network"))
        except RuntimeError as error:
            raise InputError(f"{self.path}: the checkpoint is of another version's network; delete it") from error
        optimizer.load_state_dict(optimizer.state_dict() | {"state": {int(i): state for i, state in groups.items()}})
        log.info("Resuming from step %d of %s", description["step"], self.path)
        return description["step"]


def run_training_loop[Batch](
    network: nn.Module,
    objective: Callable[[Any, Batch], Tensor],
    batches: Callable[[int], Batch],
    steps: int,
    learning_rate: float,
    *,
    weight_decay: float = 0.0,
    anneal: bool = True,
    seed: int = 0,
    checkpoint: Checkpoint | None = None,
    after_step: Callable[[int], None] | None = None,
) -> None:
    """Train `network` in place with Adam, on `batches(step)` for each step.

    With `anneal` the learning rate warms up and then falls as a cosine. `after_step` gets the number of steps done.
    """
    optimizer = torch.optim.AdamW(network.parameters(), learning_rate, weight_decay=weight_decay, fused=True)
    first = checkpoint.restore(network, optimizer) if checkpoint else 0
    losses, last_report = [], time.monotonic()
    for step in range(first, steps):
        progress = (step + 0.5) / steps
        factor = min(1, progress / WARM_UP) * math.cos(math.pi / 2 * progress) ** 2 if anneal else 1
        optimizer.param_groups[0]["lr"] = learning_rate * factor
        batch = batches(step)
        torch.manual_seed(seed << 32 | step)  # so that dropout draws the same after a restart
        loss = objective(network.train(), batch)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT)
        optimizer.step()
        losses.append(loss.detach())
        if time.monotonic() - last_report > CHECKPOINT_SECONDS or step + 1 == steps:
            mean = torch.stack(losses).mean().item()
            log.info("step %d of %d: loss %.4f", step + 1, steps, mean)
            if checkpoint and math.isfinite(mean):
                checkpoint.save(step + 1, network, optimizer)
            losses, last_report = [], time.monotonic()
        if after_step:
            after_step(step + 1)

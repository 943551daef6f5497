"""Finding a model's file. This module does not import torch, so a wrong name is rejected at once."""

import hashlib
from importlib.resources import files
from pathlib import Path

from redrock_hooks.errors import UsageError

SHIPPED_MODELS = ("fast", "paper")
MAX_BYTES = 2**30  # the largest network in the paper's search space takes 90 MB


class ModelError(UsageError):
    """A model is missing or corrupt. The message names the file."""


def find_model_path(model: str | Path) -> Path:
    """The file of a shipped model, given its name, or of the user's own, given its path."""
    path = Path(str(files("lae_plugin.templates") / f"{model}.safetensors") if model in SHIPPED_MODELS else model)
    if not path.is_file():
        raise ModelError(
            f"{path}: no such model; give {' or '.join(SHIPPED_MODELS)}, or a file that `rrlae train` wrote"
        )
    if path.stat().st_size > MAX_BYTES:
        raise ModelError(f"{path}: too large for a model (the limit is {MAX_BYTES // 2**20} MB)")
    return path


def compute_model_checksum(model: str | Path) -> str:
    """The SHA-256 of the model's file."""
    with find_model_path(model).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

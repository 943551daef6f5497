"""The model file: safetensors, with a description and a checksum in its metadata. Loading one runs no code."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lae_plugin.detect.fast.network import FastNetwork
from lae_plugin.detect.model_paths import ModelError, find_model_path
from lae_plugin.detect.paper.network import PaperNetwork, PaperNetworkConfig

FORMAT_VERSION = 2
METADATA_KEY = "redrock-lae"

Network = FastNetwork | PaperNetwork


def get_architecture(network: Network) -> str:
    return "fast" if isinstance(network, FastNetwork) else "paper"


def build_network(name: str, **settings: Any) -> Network:
    """An untrained network of the architecture `fast` or `paper`."""
    return FastNetwork(**settings) if name == "fast" else PaperNetwork(PaperNetworkConfig(**settings))


def _compute_digest(tensors: Mapping[str, Tensor], description: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def pack_tensors(tensors: Mapping[str, Tensor], description: Mapping[str, Any]) -> bytes:
    """The contents of a file that `unpack_tensors` reads."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    description = {**description, "format": FORMAT_VERSION}
    return safetensors.torch.save(
        tensors, {METADATA_KEY: json.dumps({**description, "sha256": _compute_digest(tensors, description)})}
    )


def unpack_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            description = dict(json.loads((file.metadata() or {})[METADATA_KEY]))
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{path}: not a redrock-lae model, or a corrupt one ({error})") from error
    if description.pop("sha256", None) != _compute_digest(tensors, description):
        raise ModelError(f"{path}: corrupt: its contents do not match its checksum")
    if description.get("format") not in (1, FORMAT_VERSION):
        raise ModelError(f"{path}: its format, {description.get('format')}, needs a later redrock-lae")
    return tensors, description


def pack_network(network: Network, training: Mapping[str, Any]) -> bytes:
    """The contents of a model file. Matrices are kept in half precision; `training` records how it was made."""
    tensors = {name: value.half() if value.dim() > 1 else value for name, value in network.state_dict().items()}
    return pack_tensors(
        tensors, {"architecture": get_architecture(network), "settings": network.settings, "training": training}
    )


def load_network(model: str | Path) -> Network:
    """Load `fast`, `paper` or a path, on the CPU."""
    path = find_model_path(model)
    tensors, description = unpack_tensors(path)
    try:
        network = build_network(description["architecture"], **description["settings"])
        if description["format"] == 1 and isinstance(network, FastNetwork):
            network.load_format_1(tensors)
        else:
            network.load_state_dict(tensors)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ModelError(f"{path}: its weights do not fit a known network ({type(error).__name__})") from error
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise ModelError(f"{path}: its weights are not finite")
    return network

"""From a model's name to a detector that is ready to classify."""

from pathlib import Path

import torch

from lae_plugin.detect.base import Detector
from lae_plugin.detect.fast.detector import FastDetector
from lae_plugin.detect.fast.network import FastNetwork
from lae_plugin.detect.model_io import load_network
from lae_plugin.detect.paper.detector import PaperDetector


def load_detector(model: str | Path = "fast", device: str | torch.device = "cpu") -> Detector:
    """Load `fast`, `paper` or a model file onto a device."""
    network = load_network(model)
    if isinstance(network, FastNetwork):
        return FastDetector(network, torch.device(device))
    return PaperDetector(network, torch.device(device))

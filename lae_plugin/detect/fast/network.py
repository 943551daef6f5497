"""The default model's network: from the features of one peak to its class likelihoods, red peak and width."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lae_plugin.detect.fast.features import (
    CHANNEL_COUNT,
    COMPANION_BINS,
    COMPANION_COUNT,
    LONG_BINS,
    PEAK_RANK_INDEX,
    SCALAR_COUNT,
    Features,
)
from lae_plugin.detect.source_classes import OUTPUT_CLASSES, SourceClass

WAVE_RANGE = (3605.0, 8515.0)  # Angstrom: a little wider than MAX_Z_RANGE
MIN_SIGNIFICANCE = 3.0
WIDTH = 256
COMPONENT_COUNT = 3  # of the position's mixture: a double-peaked line can leave two answers for the red peak
FORMAT_1_NAMES = {"kind": "classifier", "shape": "regressor"}


class NetworkOutput(NamedTuple):
    """The network's output for each peak."""

    log_likelihoods: Tensor  # (peaks, classes), up to a constant; adding the log priors gives logits
    log_weights: Tensor  # (peaks, COMPONENT_COUNT): a Gaussian mixture for the red peak's offset, in pixels
    offsets: Tensor
    widths: Tensor
    log_fwhm: Tensor  # km/s

    def estimate_offset(self, tolerance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the red peak's offset, its error, and the probability that it is right within `tolerance` pixels.

        The offset is the mean of the components near the heaviest one, so it never falls between two distant peaks.
        """
        weights, tolerance = self.log_weights.exp(), tolerance[:, None]
        mode = self.offsets.gather(1, weights.argmax(1, keepdim=True))
        near = F.normalize(weights * ((self.offsets - mode).abs() < tolerance), p=1)
        mean = (near * self.offsets).sum(1, keepdim=True)
        error = (near * (self.widths**2 + (self.offsets - mean) ** 2)).sum(1).sqrt()
        below, above = (
            torch.special.ndtr((mean + end - self.offsets) / self.widths) for end in (-tolerance, tolerance)
        )
        return mean[:, 0], error, (weights * (above - below)).sum(1)


class Encoder(nn.Module):
    """Strided convolutions, given as (channels, kernel, stride), then a dense layer, on (..., bins, channels).

    They are written as matrix products: the number of peaks differs in every call, and `Conv1d` would plan anew.
    """

    def __init__(self, bins: int, layers: Sequence[tuple[int, int, int]], output_size: int) -> None:
        super().__init__()
        self.convolutions, self.steps = nn.ModuleList(), []
        channels = CHANNEL_COUNT
        for out_channels, kernel, stride in layers:
            self.convolutions.append(nn.Linear(kernel * channels, out_channels))
            self.steps.append((kernel * channels, stride * channels))
            bins, channels = (bins - kernel) // stride + 1, out_channels
        self.dense = nn.Linear(bins * channels, output_size)

    def forward(self, x: Tensor) -> Tensor:
        for convolution, (size, step) in zip(self.convolutions, self.steps, strict=True):
            x = F.silu(convolution(x.flatten(-2).unfold(-1, size, step).contiguous()), inplace=not self.training)
        return F.silu(self.dense(x.flatten(-2)))


def _make_perceptron(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(inputs), nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


class FastNetwork(nn.Module):
    """The network, and the wavelengths (Angstrom) and significances over which it was trained."""

    scalar_mask: Tensor

    def __init__(self, wave_range: Sequence[float] = WAVE_RANGE, min_significance: float = MIN_SIGNIFICANCE) -> None:
        super().__init__()
        self.wave_range, self.min_significance = (float(wave_range[0]), float(wave_range[1])), float(min_significance)
        self.line = Encoder(LONG_BINS, [(32, 7, 1), (40, 5, 2), (48, 4, 2), (48, 5, 2)], 192)
        self.near = Encoder(LONG_BINS, [(16, 7, 2), (24, 4, 3)], 64)
        self.far = Encoder(LONG_BINS, [(16, 7, 2), (24, 4, 3)], 64)
        self.companion = Encoder(COMPANION_BINS, [(24, 6, 3)], 20)
        self.scalars = nn.Sequential(nn.Linear(SCALAR_COUNT, 64), nn.SiLU())
        self.join = nn.Linear(192 + 3 * 64 + 20 * COMPANION_COUNT, WIDTH)
        self.blocks = nn.ModuleList(_make_perceptron(WIDTH, 384, WIDTH) for _ in range(3))
        self.classifier = _make_perceptron(WIDTH, 128, len(OUTPUT_CLASSES))
        self.regressor = _make_perceptron(WIDTH + 192, 256, 3 * COMPONENT_COUNT + 1)
        # A likelihood must not depend on the search range. Only models of format 1, whose range was fixed, use it.
        self.register_buffer("scalar_mask", 1.0 * (torch.arange(SCALAR_COUNT) != PEAK_RANK_INDEX))
        for module in self.modules():
            if isinstance(module, Encoder):
                for layer in *module.convolutions, module.dense:
                    nn.init.kaiming_normal_(layer.get_parameter("weight"))

    @property
    def settings(self) -> dict[str, object]:
        """The arguments that rebuild this network."""
        return {"wave_range": self.wave_range, "min_significance": self.min_significance}

    def forward(self, features: Features) -> NetworkOutput:
        line, companions = self.line(features.line), self.companion(features.companions).flatten(1)
        scalars = self.scalars(features.scalars * self.scalar_mask)
        x = self.join(torch.cat([line, self.near(features.near), self.far(features.far), scalars, companions], 1))
        for block in self.blocks:
            x = x + block(x)
        logits, offsets, widths, fwhm = self.regressor(torch.cat([x, line], 1)).split(COMPONENT_COUNT, dim=1)
        log_fwhm = math.log(400) + fwhm[:, 0]
        return NetworkOutput(
            self.classifier(x), logits.log_softmax(1), 3 * offsets, 0.02 + F.softplus(widths), log_fwhm
        )

    def load_format_1(self, tensors: Mapping[str, Tensor]) -> None:
        """Load a model that has fewer features and classes, and that saw no peak below 6 sigma.

        Its `rival_shares` are the same in every such file, and are priors, which models no longer hold.
        """
        state = {name: torch.zeros_like(tensor) for name, tensor in self.state_dict().items()}
        state["scalar_mask"][:] = 1
        state["classifier.3.bias"][SourceClass.TRACK :] = -50
        for name in tensors.keys() - {"rival_shares"}:
            module, _, parameter = name.partition(".")
            state[f"{FORMAT_1_NAMES.get(module, module)}.{parameter}"][*map(slice, tensors[name].shape)] = tensors[name]
        self.load_state_dict(state)
        self.min_significance = 6.0

    def extend_coverage(self) -> None:
        """Give a model of format 1 a new model's range, threshold and classes, which it must then be trained on."""
        if self.min_significance > MIN_SIGNIFICANCE:
            self.wave_range, self.min_significance = WAVE_RANGE, MIN_SIGNIFICANCE
            self.scalar_mask[PEAK_RANK_INDEX] = 0
            self.get_parameter("classifier.3.bias").detach()[SourceClass.TRACK :] = 0

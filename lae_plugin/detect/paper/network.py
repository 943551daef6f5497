"""The network of "Unveiling Hidden Lyman Alpha Emitters in the DESI DR1 Data" (Section III.1, Figure 4)."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lae_plugin.detect.grid import FIRST_WAVE, PIXEL
from lae_plugin.detect.weighted_spectra import TINY, WeightedSpectra

PIXEL_COUNT = 2438  # 3600-5550 A
CELL = 32
CELL_COUNT = PIXEL_COUNT // CELL
WINDOW = 97  # a cell and its two neighbors
MAX_SNR = 300.0  # of a pixel: one wild value must not upset the batch normalization
FITTER_CHANNELS = (1, 32, 64)  # the paper gives neither these nor the finder's last kernel, which is 1 here


@dataclass(frozen=True)
class PaperNetworkConfig:
    """The architecture's hyper-parameters. The defaults are Table 3's."""

    finder_kernels: Sequence[int] = (25, 9, 7, 7)
    channel_factor: int = 64
    fitter_kernels: Sequence[int] = (7, 5)
    width: int = 512
    dropout: float = 0.2


def compute_pixel_snr(pixels: WeightedSpectra) -> Tensor:
    """The network's input, (n, PIXEL_COUNT)."""
    return (pixels.weighted[:, :PIXEL_COUNT] * (pixels.ivar[:, :PIXEL_COUNT] + TINY).rsqrt()).clamp_(-MAX_SNR, MAX_SNR)


def get_window_pixels(cell: Tensor) -> Tensor:
    """The pixels that the slicer hands to the fitter, (n, WINDOW). Those off the spectrum read as 0."""
    return CELL * (cell[:, None] - 1) + torch.arange(WINDOW, device=cell.device)


class PaperNetwork(nn.Module):
    wave_range = (FIRST_WAVE, FIRST_WAVE + PIXEL * (CELL_COUNT * CELL - 1))

    def __init__(self, shape: PaperNetworkConfig | None = None) -> None:
        super().__init__()
        self.shape = shape = shape or PaperNetworkConfig()
        channels = [1, *(shape.channel_factor * 2**i for i in range(4))]
        self.finder = nn.Sequential()
        for (before, after), kernel, pool in zip(pairwise(channels), shape.finder_kernels, (4, 2, 2, 2), strict=True):
            convolution = nn.Conv1d(before, after, kernel, padding=kernel // 2)
            self.finder.extend([convolution, nn.BatchNorm1d(after), nn.ReLU(inplace=True), nn.MaxPool1d(pool)])
        self.finder.append(nn.Conv1d(channels[-1], 1, 1))

        self.fitter = nn.Sequential()
        for (before, after), kernel in zip(pairwise(FITTER_CHANNELS), shape.fitter_kernels, strict=True):
            self.fitter.extend([nn.Conv1d(before, after, kernel, padding=kernel // 2), nn.ReLU(), nn.MaxPool1d(2)])
        self.fitter.append(nn.Flatten())
        for before in FITTER_CHANNELS[-1] * (WINDOW // 4), shape.width:
            self.fitter.extend([nn.Linear(before, shape.width), nn.ReLU(), nn.Dropout(shape.dropout)])
        self.fitter.extend([nn.Linear(shape.width, WINDOW), nn.Sigmoid()])

    @property
    def settings(self) -> dict[str, object]:
        """The fields of the `PaperNetworkConfig` that rebuilds this network."""
        return asdict(self.shape)

    def forward(self, snr: Tensor, cell: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each cell's logit of holding Lya, (n, CELL_COUNT), and a Gaussian of unit height, (n, WINDOW).

        The Gaussian is fitted around `cell`, by default the likeliest one.
        """
        logits = self.finder(snr[:, None])[:, 0]
        pixels = get_window_pixels(logits.argmax(1) if cell is None else cell)
        return logits, self.fitter(F.pad(snr, (CELL, CELL)).gather(1, pixels + CELL)[:, None])

"""Reading spectra onto a device in chunks, with only the arms that their search ranges need."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from lae_plugin.constants import LYA
from lae_plugin.detect.coarse_search import count_segments, run_coarse_search
from lae_plugin.detect.grid import ARM_WAVES, Rows, Spectra, align_arm_to_grid
from lae_plugin.detect.prior_tensors import PriorTensors
from lae_plugin.detect.weighted_spectra import WeightedSpectra

CHUNK_SIZES = {"cpu": 500, "cuda": 16000}  # spectra


class Chunk:
    """The spectra at `indices` of `source`, of which the first `arm_count` arms are loaded and coarsely searched."""

    def __init__(self, source: Spectra, indices: np.ndarray, arm_count: int, priors: PriorTensors) -> None:
        self.source, self.indices, self.priors = source, indices, priors
        names = list(ARM_WAVES)
        self._other_arms = names[arm_count:]
        is_contiguous = indices[-1] - indices[0] == len(indices) - 1  # a slice of an array in memory needs no copy
        rows = slice(indices[0], indices[-1] + 1) if is_contiguous else indices
        self.spectra = WeightedSpectra.merge(self._read_arms(names[:arm_count], rows))
        self.search = run_coarse_search(self.spectra)

    def load_all_arms(self, rows: Tensor) -> WeightedSpectra:
        """Return these rows of the chunk with the arms that were not searched added."""
        others = self._read_arms(self._other_arms, self.indices[rows.cpu().numpy()]) if self._other_arms else []
        return WeightedSpectra.merge(others, self.spectra.select(rows))

    def _read_arms(self, names: Iterable[str], rows: Rows) -> list[tuple[str, Tensor, Tensor]]:
        arms = ((name, *align_arm_to_grid(self.source, name, rows)) for name in names)
        return [(name, self._upload(flux), self._upload(ivar)) for name, flux, ivar in arms]

    def _upload(self, values: np.ndarray) -> Tensor:
        tensor, device = torch.from_numpy(np.require(values, requirements="W")), self.priors.rate.device
        if device.type == "cuda":  # pinned memory is reused from chunk to chunk, and is sent while Python goes on
            tensor = torch.empty(values.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
        return tensor.to(device, non_blocking=True)


def read_chunks(
    source: Spectra, priors: np.ndarray, wave_range: tuple[float, float], device: torch.device
) -> Iterator[Chunk]:
    """Yield all spectra of `source`, grouped by the arms that they need, so that no result depends on another row."""
    arm_counts = count_segments(np.minimum(LYA * (1 + priors["Z_MAX"]), wave_range[1]))
    size = CHUNK_SIZES.get(device.type, CHUNK_SIZES["cpu"])
    for arm_count in np.unique(arm_counts):
        group = np.flatnonzero(arm_counts == arm_count)
        for indices in np.split(group, range(size, len(group), size)):
            yield Chunk(source, indices, arm_count, PriorTensors.from_array(priors[indices], wave_range, device))

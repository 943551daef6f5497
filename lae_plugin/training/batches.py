"""Training batches, each a function of the seed and the step alone, so that an interrupted run resumes exactly."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from lae_plugin.constants import LYA
from lae_plugin.detect.fast.network import FastNetwork
from lae_plugin.training.labeled_peaks import LabeledPeaks, extract_simulated_peaks, extract_user_peaks
from lae_plugin.training.labeled_spectra import LabeledSpectra
from lae_plugin.training.simulator import simulate
from lae_plugin.training.simulator.population import TRAINING_ARTIFACT_RATES, TRAINING_FRACTIONS

SIMULATION_BLOCK_SIZES = {"cpu": 512, "cuda": 32768}  # spectra simulated at a time
# Peaks drawn from a block's cached features for each of its spectra, which give about two. Simulating costs the most.
PEAK_DRAWS_PER_SPECTRUM = 3
BLUE_WAVE_MAX = 5570.0  # Angstrom
MAX_USER_FRACTION = 0.25  # of a batch, when the simulator supplies the rest


@dataclass(frozen=True)
class BatchSource:
    """Mixes a user's spectra with simulated ones, half of which are in the noise of `sky`.

    With `lae_rate` None nothing is simulated.
    """

    batch_size: int
    seed: int
    device: torch.device
    lae_rate: float | None
    user_spectra: LabeledSpectra | None
    sky: LabeledSpectra | None

    def split_batch(self, available_count: int) -> tuple[int, int]:
        """Return how many examples of a batch are the user's, and how many are simulated."""
        if self.lae_rate is None:
            return min(available_count, self.batch_size), 0
        user_count = min(available_count, max(1, int(MAX_USER_FRACTION * self.batch_size)))
        return user_count, self.batch_size - user_count

    def _simulate_block(self, index: int, count: int, wave_range: tuple[float, float], **mix: Any) -> LabeledSpectra:
        seed = int(np.random.SeedSequence([self.seed, index]).generate_state(1, np.uint64)[0] >> np.uint64(1))
        z_range = wave_range[0] / LYA - 1, wave_range[1] / LYA - 1
        return simulate(count, seed, self.device, self.lae_rate or 0.0, self.sky, z_range=z_range, **mix)

    def _draw_user_rows(self, step: int, available_count: int, count: int) -> torch.Tensor:
        return torch.from_numpy(np.random.default_rng([self.seed, step]).choice(available_count, count, replace=False))

    @property
    def _block_size(self) -> int:
        return SIMULATION_BLOCK_SIZES.get(self.device.type, SIMULATION_BLOCK_SIZES["cpu"])

    def make_spectrum_batches(self, wave_range: tuple[float, float]) -> Callable[[int], LabeledSpectra]:
        """Return the function from a step to its spectra, for the paper's network."""
        user_count, simulated_count = self.split_batch(len(self.user_spectra or ()))
        steps_per_block = max(1, self._block_size // self.batch_size)
        get_block = lru_cache(1)(
            lambda index: self._simulate_block(index, steps_per_block * simulated_count, wave_range)
        )

        def get_batch(step: int) -> LabeledSpectra:
            index, part = divmod(step, steps_per_block)
            parts = [get_block(index)[part * simulated_count : (part + 1) * simulated_count]] if simulated_count else []
            if self.user_spectra:
                parts.append(
                    self.user_spectra[self._draw_user_rows(step, len(self.user_spectra), user_count)].to(self.device)
                )
            return LabeledSpectra.concatenate(parts)

        return get_batch

    def make_peak_batches(
        self, network: FastNetwork, priors: np.ndarray, draws_per_spectrum: int = PEAK_DRAWS_PER_SPECTRUM
    ) -> Callable[[int], LabeledPeaks]:
        """Return the function from a step to its peaks. `priors` has a row for each of the user's spectra."""
        user_peaks = extract_user_peaks(self.user_spectra, priors, network, self.device) if self.user_spectra else None
        user_count, simulated_count = self.split_batch(user_peaks.peak_count if user_peaks else 0)
        steps_per_block = max(1, draws_per_spectrum * self._block_size // self.batch_size)

        @lru_cache(1)
        def get_block(index: int) -> tuple[LabeledPeaks, torch.Tensor]:
            generator = torch.Generator(self.device).manual_seed(self.seed << 32 | index)
            # Every other block is in the blue arm alone, where a survey's low rate asks the most of the network.
            low, high = network.wave_range
            wave_range = low, min(high, BLUE_WAVE_MAX) if index % 2 else high
            mix = {"class_fractions": TRAINING_FRACTIONS, "artifact_rates": TRAINING_ARTIFACT_RATES}
            spectra = self._simulate_block(index, self._block_size, wave_range, **mix)
            peaks = extract_simulated_peaks(spectra, network, self.lae_rate or 0.0, wave_range, generator)
            return peaks, torch.randperm(peaks.peak_count, generator=generator, device=self.device)

        def get_batch(step: int) -> LabeledPeaks:
            parts = []
            if simulated_count:
                index, part = divmod(step, steps_per_block)
                peaks, order = get_block(index)
                positions = torch.arange(part * simulated_count, (part + 1) * simulated_count, device=self.device)
                parts.append(peaks.select(order[positions % len(order)]))
            if user_peaks:
                parts.append(user_peaks.select(self._draw_user_rows(step, user_peaks.peak_count, user_count)))
            return parts[0] if len(parts) == 1 else LabeledPeaks.concatenate(parts)

        return get_batch

"""The observing programs that `rrlae simulate` imitates."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lae_plugin.common.validation import check_range
from lae_plugin.constants import DEFAULT_RATE, DEFAULT_Z_RANGE, LYA, MAX_Z_RANGE
from lae_plugin.detect.source_classes import SourceClass
from lae_plugin.training.labeled_spectra import LabeledSpectra
from lae_plugin.training.simulator import FILTER_WIDTH, simulate
from lae_plugin.training.simulator.observation import PILOT_DEPTH
from redrock_hooks.errors import UsageError

PILOT_LAE_RATE = 0.6
DEPTH_RANGE = 0.01, 1000  # in units of 1000 s
# The non-LAEs of an ELG survey. About 85% of the spectra have no line in the blue arm.
SURVEY_FRACTIONS = {
    SourceClass.ELG: 0.58,
    SourceClass.NOISE: 0.3,
    SourceClass.OII: 0.055,
    SourceClass.QSO: 0.05,
    SourceClass.OIII: 0.01,
    SourceClass.AGN: 0.005,
}


@dataclass(frozen=True)
class MockProgram:
    """The arguments of `simulator.simulate` for one program. A pilot selects each target in a medium-band filter."""

    lae_rate: float
    z_range: tuple[float, float] = DEFAULT_Z_RANGE
    depth: float | None = None
    is_pilot: bool = False
    class_fractions: Mapping[SourceClass, float] | None = None

    def __post_init__(self) -> None:
        check_range("the LAE rate", self.lae_rate, 0, 1)
        if self.depth is not None:
            check_range("depth, in units of 1000 s,", self.depth, *DEPTH_RANGE)
        low, high = self.z_range
        if not MAX_Z_RANGE[0] <= low < high <= MAX_Z_RANGE[1]:
            raise UsageError(f"z_range must be increasing and within {MAX_Z_RANGE}, got {(low, high)}")
        if self.is_pilot and LYA * (high - low) < FILTER_WIDTH:
            raise UsageError(f"a pilot's z_range must span a filter, {FILTER_WIDTH / LYA:.3f}, got {(low, high)}")

    def get_filter_centers(self) -> np.ndarray:
        """Return the centers, in Angstrom, of the filters that cover `z_range`."""
        low, high = LYA * (1 + np.array(self.z_range))
        return np.linspace(low + FILTER_WIDTH / 2, high - FILTER_WIDTH / 2, int(np.ceil((high - low) / FILTER_WIDTH)))

    def draw_spectra(self, count: int, rng: np.random.Generator) -> tuple[LabeledSpectra, np.ndarray | None]:
        """Return `count` spectra and, for a pilot, the center of each one's filter."""
        seed = int(rng.integers(2**31))
        centers = rng.choice(self.get_filter_centers(), count) if self.is_pilot else None
        spectra = simulate(
            count,
            seed,
            lae_rate=self.lae_rate,
            z_range=self.z_range,
            depth=self.depth,
            filter_centers=centers,
            class_fractions=self.class_fractions,
        )
        return spectra, centers


PROGRAMS = {
    "mixed": MockProgram(0.3),
    "survey": MockProgram(DEFAULT_RATE, depth=1.0, class_fractions=SURVEY_FRACTIONS),
    "medium": MockProgram(PILOT_LAE_RATE, (2.28, 3.34), PILOT_DEPTH, is_pilot=True),
    "red": MockProgram(PILOT_LAE_RATE, (3.65, 5.78), PILOT_DEPTH, is_pilot=True),
}


def make_program(
    name: str, lae_rate: float | None = None, z_range: tuple[float, float] | None = None, depth: float | None = None
) -> MockProgram:
    """Return the program `name` with the values that are not None replaced. Raises UsageError for an invalid one."""
    if name not in PROGRAMS:
        raise UsageError(f"program must be one of {', '.join(PROGRAMS)}, got {name!r}")
    changes: dict[str, Any] = {"lae_rate": lae_rate, "z_range": z_range, "depth": depth}
    return replace(PROGRAMS[name], **{key: value for key, value in changes.items() if value is not None})

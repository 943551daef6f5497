"""The settings of the LAE stage, and their command-line options."""

from __future__ import annotations

import argparse
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Self

from lae_plugin.constants import DEFAULT_RATE, DEFAULT_THRESHOLD, DEFAULT_Z_RANGE, DELTA_V_KMS, MAX_Z_RANGE
from redrock_hooks.errors import UsageError

if TYPE_CHECKING:
    from astropy.table import Table

SELECTIONS = ("all", "elg", "paper")
MAX_DELTA_V_KMS = 3000.0  # several times any observed offset: a larger value indicates wrong units


@dataclass(frozen=True)
class Settings:
    """How spectra are classified.

    Parameters
    ----------
    model : str or Path
        ``fast``, ``paper``, or the path of a weights file.
    threshold : float
        An LAE has P_LAE strictly above this.
    rate : float
        The expected fraction of LAEs among the targets, for which P_LAE is calibrated.
    delta_v : float
        The systemic velocity relative to the red peak of Lya, in km/s.
    select : {"all", "elg", "paper"}
        Which targets are classified: all, ELG targets, or the ELG targets that pass the paper's selection.
    priors : str, Path or astropy.table.Table, optional
        Priors by TARGETID: Redrock's columns Z, SIGMA and FUNCTION, or RATE, the target's probability of being an LAE,
        or both. A target without a row gets `rate` and a uniform redshift prior.
    z_range : (float, float)
        The range of Z_LYA that is searched, within 1.97-6.0. It is widened for a target whose prior lies outside it.

    Raises
    ------
    UsageError
        A value is out of range.
    """

    model: str | Path = "fast"
    threshold: float = DEFAULT_THRESHOLD
    rate: float = DEFAULT_RATE
    delta_v: float = DELTA_V_KMS
    select: str = "all"
    priors: str | Path | Table | None = None
    z_range: tuple[float, float] = DEFAULT_Z_RANGE

    def __post_init__(self) -> None:
        if not 0 <= self.threshold <= 1:
            raise UsageError(f"threshold must be in [0, 1], got {self.threshold}")
        if not 0 < self.rate < 1:
            raise UsageError(f"rate must be a fraction in (0, 1), got {self.rate}")
        if not abs(self.delta_v) <= MAX_DELTA_V_KMS:
            raise UsageError(f"delta_v must be within +-{MAX_DELTA_V_KMS:g} km/s, got {self.delta_v}")
        if self.select not in SELECTIONS:
            raise UsageError(f"select must be one of {', '.join(SELECTIONS)}, got {self.select!r}")
        object.__setattr__(self, "z_range", _parse_z_range(self.z_range))

    @classmethod
    def from_options(cls, options: argparse.Namespace, prefix: str = "") -> Self:
        """Read the options that `add_options` declared with the same prefix."""
        return cls(**{field.name: getattr(options, prefix.replace("-", "_") + field.name) for field in fields(cls)})


def _parse_z_range(z_range: tuple[float, float]) -> tuple[float, float]:
    with suppress(TypeError, ValueError):
        low, high = map(float, z_range)
        if MAX_Z_RANGE[0] <= low < high <= MAX_Z_RANGE[1]:
            return low, high
    raise UsageError(f"z_range must be LOW HIGH with {MAX_Z_RANGE[0]} <= LOW < HIGH <= {MAX_Z_RANGE[1]}, got {z_range}")


def add_options(parser: argparse.ArgumentParser, prefix: str = "", title: str = "detection") -> None:
    """Declare ``--<prefix>model`` and the other settings in a new argument group named `title`."""
    group = parser.add_argument_group(title)
    group.add_argument(
        f"--{prefix}model",
        default=Settings.model,
        metavar="M",
        help="the detector: fast, paper, or a weights file from `rrlae train` (default: %(default)s)",
    )
    group.add_argument(
        f"--{prefix}threshold",
        type=float,
        default=Settings.threshold,
        metavar="P",
        help="P_LAE above which CLASS is LAE (default: %(default)s)",
    )
    group.add_argument(
        f"--{prefix}rate",
        type=float,
        default=Settings.rate,
        metavar="R",
        help="expected fraction of LAEs among the targets (default: %(default)s, as in DESI's ELG sample)",
    )
    group.add_argument(
        f"--{prefix}delta-v",
        type=float,
        default=Settings.delta_v,
        metavar="KMS",
        help="systemic velocity relative to the red peak of Lya, in km/s (default: %(default)s)",
    )
    group.add_argument(
        f"--{prefix}select",
        type=str.lower,
        choices=SELECTIONS,
        default=Settings.select,
        help="classify all targets, ELG targets, or only the ELG targets that pass the paper's DELTACHI2 and o2c cuts, "
        "which need the emline files (default: %(default)s)",
    )
    group.add_argument(
        f"--{prefix}priors",
        type=Path,
        metavar="FILE",
        help="priors by TARGETID, as FITS or a text table: Redrock's columns Z, SIGMA and FUNCTION, or RATE, or both"
        + (" (default: Redrock's --priors)" if prefix else ""),
    )
    group.add_argument(
        f"--{prefix}z-range",
        type=float,
        nargs=2,
        default=Settings.z_range,
        metavar=("LOW", "HIGH"),
        help="range of Lya redshifts to search, within {}-{}; widened to hold a target's prior (default: {} {})".format(
            *MAX_Z_RANGE, *DEFAULT_Z_RANGE
        ),
    )

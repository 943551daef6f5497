"""DESI's wavelength grid, and the form in which the detector takes spectra.

The three arms are overlapping stretches of one 0.8 A grid, so a pixel number means the same wavelength in each.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from redrock_hooks.errors import InputError

FIRST_WAVE = 3600.0
PIXEL = 0.8
LSF_SIGMA = 0.66  # Angstrom: the Gaussian width of DESI's resolution matrices in the blue arm
LARGEST = 1e9  # no real flux or ivar comes near; sums of such products still fit a float32

ARM_PIXELS = {"B": slice(0, 2751), "R": slice(2700, 5026), "Z": slice(4900, 7781)}
MERGED_WAVE = FIRST_WAVE + PIXEL * np.arange(ARM_PIXELS["Z"].stop)
ARM_WAVES = {name: MERGED_WAVE[pixels] for name, pixels in ARM_PIXELS.items()}

# The arms end to end, overlaps repeated: how simulated and labeled spectra are held.
WAVE = np.concatenate(list(ARM_WAVES.values()))
ARM_SLICES = {"B": slice(0, 2751), "R": slice(2751, 5077), "Z": slice(5077, 7958)}

Rows = np.ndarray | slice


class Arm(Protocol):
    """One camera: `wave` (npix,) in Angstrom, `flux` and `ivar` (n, npix). A bad pixel has ivar 0."""

    @property
    def wave(self) -> np.ndarray: ...
    @property
    def flux(self) -> np.ndarray: ...
    @property
    def ivar(self) -> np.ndarray: ...


class Spectra(Protocol):
    """Spectra whose arms load on demand. A missing camera is None."""

    def __len__(self) -> int: ...
    def arm(self, name: str, rows: Rows | None = None) -> Arm | None: ...


class ArrayArm(NamedTuple):
    wave: np.ndarray
    flux: np.ndarray
    ivar: np.ndarray


@dataclass(frozen=True)
class ArraySpectra:
    """Spectra in memory, each of shape (n, WAVE.size)."""

    flux: np.ndarray
    ivar: np.ndarray

    def __len__(self) -> int:
        return len(self.flux)

    def arm(self, name: str, rows: Rows | None = None) -> ArrayArm:
        index = (slice(None) if rows is None else rows, ARM_SLICES[name])
        return ArrayArm(ARM_WAVES[name], self.flux[index], self.ivar[index])


def make_typical_resolution(n: int, npix: int) -> np.ndarray:
    """The diagonals of `n` resolution matrices of width LSF_SIGMA, shape (n, 11, npix)."""
    kernel = np.exp(-0.5 * (np.arange(-5, 6) * PIXEL / LSF_SIGMA) ** 2).astype("f4")
    return np.tile(kernel[:, None] / kernel.sum(), (n, 1, npix))


def find_good_pixels(flux: np.ndarray, ivar: np.ndarray) -> np.ndarray:
    """True where a pixel has weight, and neither number is NaN or absurd."""
    return (abs(flux) < LARGEST) & (ivar > 0) & (ivar < LARGEST)


def align_arm_to_grid(spectra: Spectra, name: str, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Float32 flux and ivar of one arm over its whole standard range, with ivar 0 where there are no data."""
    arm, size = spectra.arm(name, rows), ARM_WAVES[name].size
    if arm is not None and arm.wave.size == size and abs(arm.wave - ARM_WAVES[name]).max() <= 0.01:
        return np.asarray(arm.flux, "f4"), np.asarray(arm.ivar, "f4")
    flux, ivar = np.zeros((2, np.arange(len(spectra))[rows].size, size), "f4")
    if arm is not None:
        position = (arm.wave - ARM_WAVES[name][0]) / PIXEL
        pixel = np.rint(position)
        if not (np.all(abs(position - pixel) < 0.02) and np.all(np.diff(pixel) == 1)):
            source = getattr(spectra, "path", None) or "the spectra"
            raise InputError(
                f"{source}: the {name} arm is not on DESI's grid of {PIXEL} A steps from {FIRST_WAVE:.0f} A"
            )
        inside = (pixel >= 0) & (pixel < size)
        columns = pixel[inside].astype(int)
        flux[:, columns], ivar[:, columns] = arm.flux[:, inside], arm.ivar[:, inside]
    return flux, ivar


def align_to_grid(spectra: Spectra, rows: Rows | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Flux and ivar of shape (n, WAVE.size), both 0 in bad pixels."""
    arms = [align_arm_to_grid(spectra, name, slice(None) if rows is None else rows) for name in ARM_WAVES]
    flux, ivar = (np.concatenate(parts, axis=1) for parts in zip(*arms, strict=True))
    bad = ~(np.isfinite(flux) & np.isfinite(ivar) & (ivar > 0))
    flux[bad] = ivar[bad] = 0
    return flux, ivar

"""The LAE template, and its evaluation on an observed grid.

The basis is held in the frame of Lya's red peak. The template for a run is that basis on a grid stretched by the run's
delta_v, so a spectrum's coefficients and model depend on its Z_LYA alone.
"""

import functools
from importlib.resources import files
from pathlib import Path

import fitsio
import numpy as np

from lae_plugin.constants import C_KMS
from redrock_hooks.hookspecs import Template

SPECTYPE = "LAE"
VERSION = "2.0"
BASIS_FILE = Path(str(files("lae_plugin.templates") / "lae-basis.fits"))
N_BASIS, N_CONTINUUM = 4, 2  # the continuum's vectors come first
LINE_RANGE_KMS = (-1800.0, 2400.0)  # outside which the line's vectors are zero
STEP = 0.05  # Angstrom, or 12 km/s at Lya
WAVE = 440.0 + STEP * np.arange(59201)  # covers DESI's arms wherever in them Lya may fall
Z_LYA_RANGE = (1.9, 7.1)


@functools.cache
def _read_basis() -> np.ndarray:
    return fitsio.read(BASIS_FILE, "BASIS_VECTORS").astype("f4")


@functools.cache
def _integrate_basis() -> np.ndarray:
    """Each vector's running integral, (WAVE.size, N_BASIS)."""
    basis = _read_basis().T.astype("f8", order="C")
    return STEP * (basis.cumsum(0) - basis / 2)


@functools.lru_cache(maxsize=8)
def make_lae_template(delta_v: float) -> Template:
    """The template whose red peak lies at -`delta_v` km/s from systemic Lya."""
    stretch = 1 + delta_v / C_KMS
    redshifts = stretch * np.geomspace(1 + Z_LYA_RANGE[0], 1 + Z_LYA_RANGE[1], 4000) - 1
    return Template(SPECTYPE, VERSION, WAVE / stretch, _read_basis(), redshifts)


def apply_resolution(diagonals: np.ndarray, flux: np.ndarray) -> np.ndarray:
    """Multiply `flux` (..., npix) by DESI resolution matrices, given as their `diagonals` (..., ndiag, npix)."""
    ndiag, npix = diagonals.shape[-2:]
    padded = np.zeros(
        (*np.broadcast_shapes(diagonals.shape[:-2], flux.shape[:-1]), npix + ndiag - 1), np.result_type(diagonals, flux)
    )
    for k in range(ndiag):
        padded[..., k : k + npix] += diagonals[..., k, :] * flux
    return padded[..., ndiag // 2 : ndiag // 2 + npix]


def average_basis(rest_edges: np.ndarray) -> np.ndarray:
    """The basis vectors averaged between successive `rest_edges` (..., npix + 1), in Angstrom: (..., N_BASIS, npix)."""
    position = ((rest_edges - WAVE[0]) / STEP).clip(0, WAVE.size - 1)
    index = np.minimum(position.astype(int), WAVE.size - 2)
    lower, upper = (np.ascontiguousarray(_integrate_basis().take(index + step, axis=0).mT) for step in (0, 1))
    return np.diff(lower + (upper - lower) * (position - index)[..., None, :]) / np.diff(rest_edges)[..., None, :]


def compute_model_spectrum(
    coeff: np.ndarray, z_lya: float, wave: np.ndarray, resolution: np.ndarray | None = None
) -> np.ndarray:
    """The model of an LAE's row in 1e-17 erg/s/cm2/A, from its COEFF and the sidecar's Z_LYA, in one arm."""
    steps = np.diff(wave)
    edges = np.concatenate([wave[:1] - steps[0] / 2, wave[:-1] + steps / 2, wave[-1:] + steps[-1] / 2])
    model = coeff[:N_BASIS] @ average_basis(edges / (1 + z_lya))
    return model if resolution is None else apply_resolution(resolution, model)

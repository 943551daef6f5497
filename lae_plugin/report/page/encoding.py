"""Lossy compression of the page's spectra. static/spectra.js decodes them.

Each curve is rounded to 16-bit multiples of a unit tied to the spectrum's noise. The pixel-to-pixel deltas, plus
128, are stored as a plane of low bytes and a plane of high bytes, which is nearly all zeros; then all is deflated.
"""

import base64
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

# Quantization levels per median sigma. Quantizing the flux adds 0.3% to the noise; smooth curves need finer levels.
LEVELS = {"flux": 4, "noise": 12, "lae_model": 32, "redrock_model": 32}
MAX_LEVEL = 2**15 - 1


def encode_spectrum(flux: np.ndarray, ivar: np.ndarray, models: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Encode a spectrum and its `models` (keys of LEVELS) for JSON. Bad pixels (ivar 0) get a noise of 0."""
    good = ivar > 0
    noise = np.divide(1, np.sqrt(ivar), out=np.zeros(ivar.shape), where=good)
    median_noise = np.median(noise[good]) if good.any() else 1.0
    noise = np.maximum(noise, good * median_noise / LEVELS["noise"])  # so that no good pixel rounds to a bad one
    curves = {"flux": flux, "noise": noise, **models}
    units = {name: float(f"{median_noise / LEVELS[name]:.4g}") for name in curves}
    levels = np.array([np.asarray(curve, "f8") / units[name] for name, curve in curves.items()])
    levels = np.where(np.isfinite(levels), levels, 0).clip(-MAX_LEVEL, MAX_LEVEL).round().astype("i4")
    deltas = (np.diff(levels, prepend=0) + 128).astype("<u2")
    planes = deltas.view("u1").reshape(len(curves), -1, 2).transpose(0, 2, 1)
    deflate = zlib.compressobj(strategy=zlib.Z_RLE)  # noise has no repeats to search for
    # A block for each curve, as each has its own statistics.
    blocks = [deflate.compress(plane.tobytes()) + deflate.flush(zlib.Z_BLOCK) for plane in planes]
    return {"units": units, "data": base64.b64encode(b"".join([*blocks, deflate.flush()])).decode()}

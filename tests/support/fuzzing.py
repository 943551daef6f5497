"""Seeded corruption of files."""

import numpy as np


def corrupt_bytes(content, trial_count, byte_count=1, offsets=None, seed=0):
    """Yield `trial_count` copies of `content`, each with `byte_count` bytes replaced, among `offsets` if given.

    Alternate trials write digits and capitals, which a FITS header or a text file accepts as characters.
    """
    rng = np.random.default_rng(seed)
    for trial in range(trial_count):
        corrupt = np.frombuffer(content, "u1").copy()
        indices = rng.choice(len(corrupt) if offsets is None else offsets, byte_count)
        corrupt[indices] = rng.integers(*((48, 91) if trial % 2 else (0, 256)), byte_count)
        yield corrupt.tobytes()

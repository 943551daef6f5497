"""Synthetic galaxies for trying the commands. Their correlations are invented, not observed."""

from pathlib import Path

import numpy as np
from astropy.table import Table

from lae_plugin.common.overwrite import check_output
from lae_plugin.common.tables import write_table
from redrock_hooks.errors import UsageError

MAX_ROWS = 10**7


def synthetic_galaxies(
    n: int = 1000, seed: int = 0, output: Path | str | None = None, *, overwrite: bool = False
) -> Table:
    """Generate a table of synthetic galaxies.

    Low-mass, dust-free and compact galaxies emit more Lya, and about a third are LAEs. 2% have -99 for their shape.

    Parameters
    ----------
    n : int
        The number of galaxies.
    seed : int
        Random seed.
    output : path, optional
        The table file to write.
    overwrite : bool
        Replace `output` if it exists.

    Returns
    -------
    Table
        The paper's eight features, with ``id``, ``survey``, ``z`` and ``ew_lya`` (rest-frame Angstrom).
    """
    if not 1 <= n <= MAX_ROWS:
        raise UsageError(f"n must be from 1 to {MAX_ROWS}, got {n}")
    if output is not None:
        check_output(output, overwrite=overwrite)
    rng = np.random.default_rng(seed)
    mass, dust, size, inclination = rng.normal(size=(4, n))
    dust, size = 0.6 * mass + 0.8 * dust, 0.5 * mass + 0.85 * size
    escape = -0.4 * mass - 0.4 * dust - 0.25 * size + 0.05 * inclination + rng.normal(0, 0.7, n)
    columns = {
        "z": rng.triangular(2.5, 3, 6, n),
        "ew_lya": 25 * np.exp(0.7 * escape) - 14,
        "log_mass": 9.2 + 0.6 * mass,
        "log_sfr": 1.1 + 0.5 * mass + rng.normal(0, 0.3, n),
        "ebv": np.maximum(0.13 + 0.08 * dust, 0),
        "metallicity": rng.choice([0.02, 0.2, 1, 2.5], n, p=[0.3, 0.4, 0.2, 0.1]),
        "age": 10 ** rng.uniform(-2, 0, n),
        "re_kpc": 1.4 * np.exp(0.5 * size),
        "sersic_n": np.clip(rng.lognormal(0.3, 0.7, n), 0.2, 8),
        "axis_ratio": 1 / (1 + np.exp(-inclination)),
    }
    unresolved = rng.random(n) < 0.02
    for name in "re_kpc", "sersic_n", "axis_ratio":
        columns[name][unresolved] = -99
    table = Table({name: values.round(4) for name, values in columns.items()})
    table.add_column(np.char.add("synthetic-", np.arange(n).astype(f"U{len(str(n))}")), name="id", index=0)
    table.add_column(rng.choice(["synthetic-A", "synthetic-B", "synthetic-C"], n), name="survey", index=1)
    if output is not None:
        write_table(table, output)
    return table

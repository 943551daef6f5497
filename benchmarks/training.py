"""The training tools, each on a small input and on one ten times as large."""

from collections.abc import Iterator
from pathlib import Path

import fitsio
import harness
import numpy as np
from harness import Row

from lae_plugin.training.candidates import FLUX_COLUMNS

ONE_TRIAL = "--trials", 1, "--epochs", 1
FEW_STEPS = "--steps", 20  # the steps cost the same for any number of labels; fine_tuning.py times them all


def measure(scratch: Path) -> Iterator[Row]:
    mock = scratch / "mock"
    for count in 100, 1000:
        yield time_command(f"simulate, {count:,} spectra", "simulate", "-o", mock, "-n", count)
    for count in 100_000, 1_000_000:
        catalog = write_random_catalog(scratch / "fastspec.fits", count)
        yield time_command(f"candidates, {count:,} rows", "candidates", catalog, "-o", scratch / f"{count}.csv")
    for count in 30, 300:
        argv = "tune", "-o", scratch / f"study-{count}", *ONE_TRIAL, "--spectra", count
        yield time_command(f"tune, one trial a stage of one epoch on {count:,} spectra", *argv)
    for file_count in 1, 10:
        production = harness.replicate_production(mock, scratch / f"labeled-{file_count}", file_count)
        argv = "train", production, "--labels", mock / "truth.fits", "-o", scratch / f"model-{file_count}", *FEW_STEPS
        yield time_command(f"train, 20 steps on {file_count * harness.TARGETS_PER_FILE:,} labeled spectra", *argv)
    for file_count in 4, 40:
        production = harness.replicate_production(mock, scratch / f"production-{file_count}", file_count)
        harness.run("rrlae", "run", production, "-o", outdir := scratch / f"out-{file_count}")
        argv = "evaluate", outdir, mock / "truth.fits", "-o", scratch / f"scores-{file_count}"
        yield time_command(f"evaluate, {file_count * harness.TARGETS_PER_FILE:,} spectra", *argv)


def time_command(name: str, *argv: object) -> Row:
    return Row(f"rrlae {name}", harness.run("rrlae", *argv).cost)


def write_random_catalog(path: Path, row_count: int) -> Path:
    """Only the columns that are read: FastSpecFit's rows are some 30 times as long."""
    rng = np.random.default_rng(0)
    ids = {"TARGETID": 39627000000000000 + np.arange(row_count)}
    metadata = {
        "Z": rng.uniform(0, 3.6, row_count),
        "ZWARN": np.zeros(row_count, "i8"),
        "DELTACHI2": rng.uniform(0, 100, row_count),
    }
    metadata |= {"SPECTYPE": rng.choice(["GALAXY", "QSO"], row_count), "DESI_TARGET": rng.choice([2, 4], row_count)}
    lines = {name: rng.exponential(1, row_count).astype("f4") for name in FLUX_COLUMNS}
    fitsio.write(path, ids | metadata, extname="METADATA", clobber=True)
    fitsio.write(path, ids | lines | {"LYALPHA_NPIX": rng.integers(100, size=row_count)}, extname="FASTSPEC")
    return path


if __name__ == "__main__":
    harness.main(measure)

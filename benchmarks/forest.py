"""The forest: its scores on real galaxies and spectra, and the time and memory of each command."""

import json
from collections.abc import Iterator
from pathlib import Path

import harness
import numpy as np
from astropy.table import Table
from harness import Row
from scipy.stats import spearmanr

from lae_plugin.common.tables import read_table, write_table
from lae_plugin.forest import synthetic_galaxies

GALAXIES = harness.SHARED / "real/galaxies/goodss_galaxies.csv"
SPECTRA = harness.SHARED / "real/vandels/index.csv"
SPLIT_COUNT = 10


def measure(scratch: Path) -> Iterator[Row]:
    if harness.SHARED.is_dir():
        yield from measure_real_galaxies(scratch)
        yield from measure_real_widths(scratch)
    yield from measure_training(scratch)
    yield from measure_prediction(scratch)
    yield from measure_ew_speed(scratch)


def run_forest(*arguments: object) -> harness.Usage:
    return harness.run("rrlae", "forest", *arguments)


def make_cost_row(name: str, usage: harness.Usage) -> Row:
    return Row(f"forest {name}", f"{usage.seconds:.1f} s ({usage.cpu_seconds:.0f} s CPU), {usage.peak_gb:.2f} GB")


def measure_real_galaxies(scratch: Path) -> list[Row]:
    usage = run_forest("evaluate", GALAXIES, "--json", "--splits", SPLIT_COUNT, "-o", scratch)
    result, _ = json.JSONDecoder().raw_decode(usage.output)
    scores = ", ".join(f"{key} {result[key]:.3f}" for key in ("accuracy", "precision", "recall", "auc"))
    return [
        Row(f"forest on GOODS-S, {SPLIT_COUNT} splits", scores),
        make_cost_row(f"evaluate, {SPLIT_COUNT} splits of 466 galaxies", usage),
    ]


def measure_real_widths(scratch: Path) -> list[Row]:
    run_forest("ew", SPECTRA, "-o", scratch / "widths.fits")
    table = read_table(scratch / "widths.fits")
    measured, published = table["ew"].data, table["ew_lya"].data
    ratios = measured / published
    return [
        Row("VANDELS EW, median ratio to published", f"{np.median(ratios):.3f}"),
        Row("VANDELS EW, the same above a published 40 A", f"{np.median(ratios[published > 40]):.3f}"),
        Row("VANDELS EW, the same above a measured 40 A", f"{np.median(ratios[measured > 40]):.3f}"),
        Row("VANDELS EW, rank correlation", f"{spearmanr(measured, published)[0]:.3f}"),
        Row("VANDELS EW, same side of 20 A", f"{np.mean((measured >= 20) == (published >= 20)):.1%}"),
    ]


def measure_ew_speed(scratch: Path) -> Iterator[Row]:
    wave = np.arange(4800, 9800, 2.5)
    flux = np.random.default_rng(0).normal(1 + 8 * np.exp(-0.5 * ((wave - 6078) / 6) ** 2), 0.5)
    write_table(Table({"wave": wave, "flux": flux, "error": np.full(len(wave), 0.5)}), scratch / "spectrum.csv")
    for count in 1, 750:
        write_table(Table({"file": ["spectrum.csv"] * count}), scratch / "list.csv")
        yield make_cost_row(f"ew, a list of {count}", run_forest("ew", scratch / "list.csv", "--z", 4))


def measure_training(scratch: Path) -> list[Row]:
    """Synthetic tables of about the size of the paper's sample, and of ten times that."""
    rows = []
    for count in 1000, 10_000:
        table = scratch / f"{count}.csv"
        synthetic_galaxies(count, output=table)
        rows += [
            make_cost_row(f"train, {count:,} galaxies", run_forest("train", table, "-o", table.with_suffix(".npz"))),
            make_cost_row(f"correlate, {count:,} galaxies", run_forest("correlate", table, "-o", scratch)),
        ]
    return rows


def measure_prediction(scratch: Path) -> list[Row]:
    """With the forest that `measure_training` trained on 1,000 galaxies."""
    rows = []
    for count, suffix in (1000, "fits"), (200_000, "fits"), (200_000, "csv"):
        table = scratch / f"new-{count}.{suffix}"
        synthetic_galaxies(count, seed=1, output=table)
        usage = run_forest(
            "predict", scratch / "1000.npz", table, "--top", 100, "-o", scratch / f"{count}.out.{suffix}"
        )
        rows.append(make_cost_row(f"predict, {count:,} rows of {suffix.upper()}", usage))
    return rows


if __name__ == "__main__":
    harness.main(measure)

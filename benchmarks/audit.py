"""The time and memory of `rrlae audit` and `rrlae success` on a simulated pilot program."""

from collections.abc import Iterator
from pathlib import Path

import harness
from harness import Row

LARGE_FILE_COUNT = 20
INJECTIONS_PER_FILE = 2500


def measure(scratch: Path) -> Iterator[Row]:
    production = harness.simulate_production(scratch / "mock", 1, "--program", "medium")
    settings = "--rate", 0.6, "--priors", production / "priors.fits"
    for file_count in 1, LARGE_FILE_COUNT:
        inputs = harness.replicate_production(production, scratch / f"in-{file_count}", file_count)
        size, injections = f"{file_count * harness.TARGETS_PER_FILE:,} spectra", file_count * INJECTIONS_PER_FILE
        usage = harness.run("rrlae", "audit", inputs, "-o", scratch / "audit", "--injections", injections, *settings)
        yield Row(f"`rrlae audit`, {size}, {injections:,} injected lines", usage.cost)
        usage = harness.run("rrlae", "success", inputs, "-o", scratch / "success", *settings)
        yield Row(f"`rrlae success`, {size}, 5 depths", usage.cost)


if __name__ == "__main__":
    harness.main(measure)

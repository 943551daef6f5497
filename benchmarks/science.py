"""The time and memory of `rrlae catalog`, `stack` and `counts`, each of which is one Python function."""

from collections.abc import Iterator
from pathlib import Path

import fitsio
import harness
import numpy as np
from harness import Row
from science_accuracy import write_coadd

LARGE_FILE_COUNT = 20


def measure(scratch: Path) -> Iterator[Row]:
    production = harness.simulate_production(scratch / "mock", 1, "--program", "medium")
    for file_count in 1, LARGE_FILE_COUNT:
        outdir = scratch / f"out-{file_count}"
        inputs = write_copies(production, scratch / f"in-{file_count}", file_count)
        harness.run("rrlae", "run", inputs, "-o", outdir, "--rate", 0.6, "--priors", inputs / "priors.fits")
        harness.run("rrlae", "audit", outdir, "-o", scratch / "audit", "--injections", 5000)
        for command, *options in ["catalog"], ["stack"], ["counts", "--audit", scratch / "audit", "--area", 1]:
            usage = harness.run("rrlae", command, outdir, "-o", outdir / f"{command}.fits", *options)
            row_count = fitsio.read_header(outdir / "catalog.fits", "CATALOG")["NAXIS2"]
            yield Row(f"`rrlae {command}`, {row_count:,} detections in {file_count} files", usage.cost)


def write_copies(production: Path, directory: Path, file_count: int) -> Path:
    """Copy a one-file production and its priors under new TARGETIDs: `stack` and `counts` take each target once."""
    (coadd,), priors = production.rglob("coadd-*.fits"), fitsio.read(production / "priors.fits")
    flux, ivar = (np.hstack([fitsio.read(coadd, f"{arm}_{name}") for arm in "BRZ"]) for name in ("FLUX", "IVAR"))
    targetids, offsets = fitsio.read(coadd, "FIBERMAP")["TARGETID"], 10**12 * np.arange(file_count)
    for index, offset in enumerate(offsets):
        write_coadd(directory / f"coadd-{index}.fits", targetids + offset, flux, ivar)
    copies = np.tile(priors, file_count)
    copies["TARGETID"] += offsets.repeat(len(priors))
    fitsio.write(directory / "priors.fits", copies, extname="PRIORS")
    return directory


if __name__ == "__main__":
    harness.main(measure)

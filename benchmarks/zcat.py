"""`rrlae zcat` against a plain fitsio copy. It needs 3 GB in $TMPDIR."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import fitsio
import harness
import numpy as np
from astropy.table import Table
from harness import Row

ROW_COUNTS = 500, 1_000_000
FIRST_PIXEL = 40_000  # above the simulated one
ROW_BYTES = 1000  # as in DESI's version 1 catalogs
# In chunks, so that the table need not fit in memory.
PLAIN_COPY = """
import sys, fitsio
with fitsio.FITS(sys.argv[1]) as old, fitsio.FITS(sys.argv[2], "rw") as new:
    new.write(old[1][:50_000], extname="ZCATALOG")
    for start in range(50_000, old[1].get_nrows(), 50_000):
        new[1].append(old[1][start : start + 50_000])
"""


def replicate_run(production: Path, run: Path, directory: Path, rows: int) -> Path:
    """Write a catalog of `rows` rows, and in `directory` the sidecars and redrock files of all its healpixels.

    Each healpixel is the production's only one, so every target has thousands of repeats to rank.
    """
    table = Table.read(next(production.rglob("redrock-*.fits")), "REDSHIFTS", mask_invalid=False)
    table["HEALPIX"], table["TSNR2_LRG"], table["ZCAT_PRIMARY"] = 0, 100.0, True
    for index in range((ROW_BYTES - table.dtype.itemsize) // 8):
        table[f"FIBERMAP_{index}"] = 0.0
    catalog, header = table.as_array(), {"SURVEY": "main", "PROGRAM": "dark"}
    (sidecar,), (redrock,) = run.rglob("lae-*.fits"), run.rglob("redrock-*.fits")
    shutil.copytree(run, directory, symlinks=True)
    pixels, path = FIRST_PIXEL + np.arange(rows // len(catalog)), directory / "zpix-main-dark.fits"
    for pixel in pixels:
        (pixel_directory := directory / f"healpix/main/dark/{pixel // 100}/{pixel}").mkdir(parents=True)
        (pixel_directory / f"lae-main-dark-{pixel}.fits").hardlink_to(sidecar)
        (pixel_directory / redrock.name).hardlink_to(redrock)
    with fitsio.FITS(path, "rw") as out:
        out.write(catalog[:0], extname="ZCATALOG", header=header)
        for group in np.array_split(pixels, min(len(pixels), 100)):
            block = np.tile(catalog, len(group))
            block["HEALPIX"] = np.repeat(group, len(catalog))
            out[1].append(block)
    return path


def measure(scratch: Path) -> Iterator[Row]:
    production = harness.simulate_production(scratch / "mock", 1)
    harness.run("rrlae", "run", production, "-o", run := scratch / "run")
    for rows in ROW_COUNTS:
        catalog, output = replicate_run(production, run, scratch / "large", rows), scratch / "large/out.fits"
        copy = harness.run(sys.executable, "-c", PLAIN_COPY, catalog, output)
        output.unlink()
        usage = harness.run("rrlae", "zcat", catalog, catalog.parent, "-o", output)
        name = f"`rrlae zcat`, {rows:,} rows of {ROW_BYTES:,} bytes from {rows // 500:,} coadds"
        yield Row(name, f"{usage.cost}; {usage.seconds / copy.seconds:.1f} times a fitsio copy")
        shutil.rmtree(catalog.parent)


if __name__ == "__main__":
    harness.main(measure)

"""A plugin without torch that calls every spectrum with a bright pixel a FAKE, and files for it to work on.

As a script, it runs itself over a production: fake_plugin.py INPUT OUTDIR [--mpi] [--fake-... VALUE].
"""

import argparse
import os
import signal
import sys

import fitsio
import numpy as np

from redrock_hooks.driver.run import run_production
from redrock_hooks.hookspecs import Result, Template, hookimpl
from redrock_hooks.parallel.mpi import get_communicator

WAVES = {"B": 3600 + 0.8 * np.arange(40), "R": 5760 + 0.8 * np.arange(30), "Z": 7520 + 0.8 * np.arange(20)}
TEMPLATE = Template("FAKE", "1.0", np.arange(500.0, 5000), np.ones((2, 4500)), np.array([1.0, 3.0]))
REDSHIFTS = [
    *[("TARGETID", "i8"), ("Z", "f8"), ("ZERR", "f8"), ("ZWARN", "i8"), ("CHI2", "f8"), ("COEFF", "f8", (10,))],
    *[("FITMETHOD", "U4"), ("SPECTYPE", "U6"), ("SUBTYPE", "U20"), ("NCOEFF", "i8"), ("DELTACHI2", "f8")],
]


@hookimpl
def redrock_add_options(parser):
    parser.add_argument("--fake-level", type=float, default=50.0)
    parser.add_argument("--fake-fail", choices=["setup", "scan", "crash", "stop", "hang"])
    parser.add_argument("--fake-failing-targetid", type=int, help="fail only on this TARGETID")


@hookimpl
def redrock_describe(options):
    return {"LEVEL": (options.fake_level, "Flux of a bright pixel")}


@hookimpl
def redrock_setup(options, device):
    if options.fake_fail == "setup":
        raise OSError(2, "No such file", "fake-model")
    return options


@hookimpl
def redrock_scan(state, batch):
    if state.fake_fail and state.fake_failing_targetid in (None, *batch.fibermap["TARGETID"]):
        if state.fake_fail == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if state.fake_fail == "stop":
            os.killpg(0, signal.SIGSTOP)
        if state.fake_fail == "hang":
            signal.pause()
        raise ZeroDivisionError("injected failure")
    blue = batch.spectra.arm("B")
    table = np.zeros(len(batch), [("TARGETID", "i8"), ("PEAK", "f4"), ("PID", "i4"), ("BATCH_SIZE", "i4")])
    table["TARGETID"], table["PID"], table["BATCH_SIZE"] = batch.fibermap["TARGETID"], os.getpid(), len(batch)
    table["PEAK"] = np.where(blue.ivar > 0, blue.flux, 0).max(1)
    return table


@hookimpl
def redrock_finish(state, table):
    rows = np.flatnonzero(table["PEAK"] > state.fake_level)
    fits = {"Z": 2.0, "ZWARN": 0, "SPECTYPE": "FAKE", "SUBTYPE": "", "COEFF": [3.0, 4.0], "FITMETHOD": "PCA"}
    return Result(table, {"PEAK": ("Jy", "The brightest pixel")}, rows, fits, TEMPLATE, {"FAKE": len(rows)})


def parse_options(*argv):
    parser = argparse.ArgumentParser()
    redrock_add_options(parser)
    return parser.parse_args([str(argument) for argument in argv])


def run(inputs, outdir, *argv, **keywords):
    return run_production(
        inputs if isinstance(inputs, list) else [inputs], outdir, ["fake"], parse_options(*argv), **keywords
    )


def write_coadd(path, targetids, bright=(), arms="BRZ", header=None, **columns):
    """Each spectrum is its row number, but for one pixel of 100 in the `bright` rows."""
    path.parent.mkdir(parents=True, exist_ok=True)
    n = len(targetids)
    with fitsio.FITS(path, "rw", clobber=True) as out:
        out.write(None, header=header)
        out.write({"TARGETID": np.array(targetids, "i8"), **columns}, extname="FIBERMAP")
        for arm in arms:
            flux = np.tile(np.arange(n, dtype="f4")[:, None], WAVES[arm].size)
            flux[list(bright), 5] = 100
            out.write(WAVES[arm], extname=f"{arm}_WAVELENGTH")
            out.write(flux, extname=f"{arm}_FLUX")
            out.write(np.ones_like(flux), extname=f"{arm}_IVAR")
            out.write(np.zeros(flux.shape, "u4"), extname=f"{arm}_MASK")
            out.write(np.tile(flux[:, None], (1, 3, 1)), extname=f"{arm}_RESOLUTION")
    return path


def write_redrock(path, targetids, dtype=REDSHIFTS, header=None, spectype="QSO"):
    rows, rng = np.zeros(len(targetids), dtype), np.random.default_rng(0)
    rows["TARGETID"], rows["ZWARN"], rows["SPECTYPE"] = targetids, 4, spectype
    rows["Z"], rows["COEFF"] = rng.random(len(rows)), rng.random(rows["COEFF"].shape)
    cards = {"TEMNAM00": "QSO", "TEMVER00": "1", "TEMFIL00": "rrtemplate-QSO.fits", **(header or {})}
    with fitsio.FITS(path, "rw", clobber=True) as out:
        out.write(None, header=cards)
        out.write(rows, extname="REDSHIFTS", header=cards)
        out.write({"TARGETID": np.sort(targetids)}, extname="FIBERMAP")
        for hdu in out:
            hdu.write_checksum()
    return path


def write_model(directory, targetids):
    """Write rrmodel-x.fits, in which every model is -1."""
    with fitsio.FITS(write_redrock(directory / "rrmodel-x.fits", targetids), "rw") as hdus:
        for arm, wave in WAVES.items():
            hdus.write(wave, extname=f"{arm}_WAVELENGTH")
            hdus.write(np.full((len(targetids), wave.size), -1, "f4"), extname=f"{arm}_MODEL")
    return directory / "rrmodel-x.fits"


def write_pair(directory, name="x", targetids=(11, 12, 13), bright=(1,), header=None):
    write_coadd(directory / f"coadd-{name}.fits", targetids, bright, header=header)
    write_redrock(directory / f"redrock-{name}.fits", targetids, header=header)
    return directory / f"coadd-{name}.fits"


def write_production(root, pixels):
    """Pixel p has p + 2 targets, numbered from 1000 p."""
    return [
        write_pair(root / f"healpix/main/dark/0/{p}", f"main-dark-{p}", 1000 * p + np.arange(p + 2))
        for p in range(pixels)
    ]


if __name__ == "__main__":
    source, destination, *rest = sys.argv[1:]
    summary = run(
        source,
        destination,
        *(argument for argument in rest if argument != "--mpi"),
        comm=get_communicator("--mpi" in rest),
    )
    print(summary)
    sys.exit(1 if summary.failed else 0)

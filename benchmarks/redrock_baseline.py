"""Stock Redrock with our LAE template added, against `rrlae run`, on the same spectra of the pilot reference mock.

    python benchmarks/redrock_baseline.py [--program medium|red] [--spectra 200] [--without-priors]

It needs the reference mock and Redrock's templates under harness.SHARED. Redrock takes about 3 s of CPU a spectrum.
"""

import argparse
import importlib
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import fitsio
import harness
import numpy as np
from harness import Row
from production import PILOT_RATE, RED_Z_RANGE

from lae_plugin.common.redshift import compute_velocity_offset
from lae_plugin.constants import C_KMS, DEFAULT_Z_RANGE, SAME_LINE_KMS
from lae_plugin.spectral_model.model import make_lae_template
from redrock_hooks.io.templates import write_template

SINGLE_THREAD = {"OMP_NUM_THREADS": "1"}
FAINT_SNR = 2.5
# Redrock 0.21's tophat prior uses np.NaN, which NumPy 2 removed.
STOCK_RRDESI = "import numpy; numpy.NaN = numpy.nan; from redrock.external.desi import rrdesi; rrdesi()"


def measure(
    scratch: Path, program: str = "medium", spectra: int = 200, seed: int = 101, without_priors: bool = False
) -> Iterator[Row]:
    coadd, priors, truth = write_pilot(scratch, program, spectra, seed)
    z_range = RED_Z_RANGE if program == "red" else DEFAULT_Z_RANGE
    options = "--rate", PILOT_RATE, "--priors", priors, "--z-range", *z_range
    usage = harness.run("rrlae", "run", coadd, "-o", scratch / "out", *options, env=SINGLE_THREAD)
    rows = read_rows(next((scratch / "out").rglob("lae-*.fits")), "LAE", truth)
    yield score_calls("`rrlae run` with the priors", truth, rows["CLASS"] == "LAE", rows["Z_LYA"], usage)
    yield score_calls("the same, with P_LAE above 0.2", truth, rows["P_LAE"] > 0.2, rows["Z_LYA"], usage)

    environment = SINGLE_THREAD | {"RR_TEMPLATE_DIR": str(write_template_directory(scratch / "templates", z_range))}
    command = sys.executable, "-c", STOCK_RRDESI, "-i", coadd, "-o", scratch / "fit.fits", "--mp", 1
    usage = harness.run(*command, *([] if without_priors else ["--priors", priors]), env=environment)
    rows = read_rows(scratch / "fit.fits", "REDSHIFTS", truth)
    is_lae = np.char.strip(rows["SPECTYPE"]) == "LAE"
    name = f"Redrock {'without' if without_priors else 'with the'} priors, SPECTYPE LAE"
    yield score_calls(name, truth, is_lae, rows["Z"], usage)
    yield score_calls("the same fits, with ZWARN 0", truth, is_lae & (rows["ZWARN"] == 0), rows["Z"], usage)


def write_pilot(directory: Path, program: str, count: int, seed: int) -> tuple[Path, Path, np.ndarray]:
    """Return the coadd, the file of priors and the truth of `count` targets."""
    sys.path.append(str(harness.SHARED))
    pilot, data = importlib.import_module("pilot"), harness.SHARED / "real"
    sky, targetids = pilot.PilotSky(data, seed, program), 39627000090000000 + np.arange(count)
    flux, ivar, priors, truth = sky.draw_targets(targetids)
    pilot.write_pair(directory, 9000, data, targetids, flux, ivar, sky.rng)
    fitsio.write(directory / "priors.fits", priors, extname="PRIORS")
    return next(directory.rglob("coadd-*.fits")), directory / "priors.fits", truth


def write_template_directory(directory: Path, z_range: tuple[float, float]) -> Path:
    """Copy Redrock's templates and add ours, with no velocity offset, so that its Z is Z_LYA."""
    shutil.copytree(harness.SHARED / "real/templates", directory, copy_function=shutil.copyfile)
    redshifts = np.exp(np.arange(*np.log1p(z_range), 100 / C_KMS)) - 1  # steps of 100 km/s
    template = write_template(directory, "lae", replace(make_lae_template(0), redshifts=redshifts), "")
    template.path.rename(directory / "rrtemplate-LAE-None-v1.fits")
    (directory / "templates-default.txt").write_text("\n".join(path.name for path in directory.glob("rrtemplate-*")))
    return directory


def read_rows(path: Path, extension: str, truth: np.ndarray) -> np.ndarray:
    """The rows of a table in the order of `truth`, which is sorted by TARGETID."""
    rows = np.sort(fitsio.read(path, extension), order="TARGETID")
    np.testing.assert_array_equal(rows["TARGETID"], truth["TARGETID"])
    return rows


def score_calls(name: str, truth: np.ndarray, called: np.ndarray, z_lya: np.ndarray, usage: harness.Usage) -> Row:
    is_lae = truth["KIND"] == "LAE"
    found = called & is_lae & (abs(compute_velocity_offset(z_lya, truth["Z_LYA"])) < SAME_LINE_KMS)
    is_faint = is_lae & (truth["SNR"] < FAINT_SNR)
    return Row(
        name,
        f"{found.sum()} of {is_lae.sum()} LAEs ({found[is_faint].sum()} of {is_faint.sum()} below S/N {FAINT_SNR}); "
        f"purity {found.sum() / max(called.sum(), 1):.1%} of {called.sum()}; {usage.cpu_seconds:.1f} s of CPU",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--program", choices=["medium", "red"], default="medium")
    parser.add_argument("--spectra", type=int, default=200)
    parser.add_argument("--seed", type=int, default=101)
    parser.add_argument(
        "--without-priors", action="store_true", help="for Redrock, whose tophat excludes a contaminant's true redshift"
    )
    harness.main(partial(measure, **vars(parser.parse_args())))

"""Fine-tune on 200 grades of a mock pilot program that has an artifact which the simulator lacks.

    python benchmarks/fine_tuning.py [--artifact NAME ...] [--spectra 5000]

The shipped and the fine-tuned model are then compared on fresh spectra. The grades are taken from the mock's truth.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import fitsio
import harness
import numpy as np
from astropy.table import Table
from harness import Row

from lae_plugin.common.redshift import compute_velocity_offset
from lae_plugin.constants import LYA, SAME_LINE_KMS
from lae_plugin.detect.grid import ARM_SLICES, ARM_WAVES, ArraySpectra
from lae_plugin.detect.loading import load_detector
from lae_plugin.detect.prior import make_priors
from lae_plugin.detect.source_classes import SourceClass
from lae_plugin.training.mock import write_mock
from lae_plugin.training.mock_programs import PILOT_LAE_RATE, make_program
from lae_plugin.training.simulator import FILTER_WIDTH

GRADE_COUNT = 200
ARTIFACT_RATE = 0.2  # of all spectra, whatever the target
SIGNIFICANCE_RANGE = 8, 40
MIN_VISIBLE_SNR = 2.5  # a grader corrects the redshift of a brighter LAE, and rejects a fainter one
SINGLE_THREAD = {"OMP_NUM_THREADS": "1"}

Draw = Callable[[np.random.Generator], np.ndarray]


def make_skewed_line(center: float, rise: float, decay: float) -> np.ndarray:
    """A Gaussian blue side and an exponential red side on the blue arm. All arguments are in Angstrom."""
    offset = ARM_WAVES["B"] - center
    return np.exp(np.where(offset < 0, -0.5 * (offset / rise) ** 2, -offset / decay))


def draw_trail(rng: np.random.Generator) -> np.ndarray:
    """A hit whose charge trails in the readout, after which the amplifier undershoots."""
    center, decay = rng.uniform(3700, 5500), rng.uniform(2.5, 4.5)
    return make_skewed_line(center, 0.9, decay) - 0.15 * make_skewed_line(center + 5 * decay, 4, 8)


def draw_ghost(rng: np.random.Generator) -> np.ndarray:
    """A reflection in the camera, with a weaker second image 20 A to its red."""
    center, decay = rng.uniform(3700, 5500), rng.uniform(2, 4)
    return make_skewed_line(center, 1, decay) + rng.uniform(0.25, 0.45) * make_skewed_line(center + 20, 1, decay)


ARTIFACTS = {"trail": draw_trail, "ghost": draw_ghost}


def measure(scratch: Path, artifact: Sequence[str] = tuple(ARTIFACTS), spectra: int = 5000) -> Iterator[Row]:
    for name in artifact:
        model = scratch / name / "tuned.safetensors"
        run_directory, grades = make_graded_run(scratch / name, ARTIFACTS[name])
        usage = harness.run("rrlae", "train", run_directory, "--labels", grades, "-o", model, env=SINGLE_THREAD)
        rejected_count = np.sum(Table.read(grades)["GRADE"] == 0)
        measured = f"{usage.cpu_seconds:.0f} s of CPU, {usage.peak_gb:.2f} GB"
        yield Row(f"{name}: `rrlae train` on {GRADE_COUNT} grades, {rejected_count} of them 0", measured)
        before, after = compare_models(["fast", model], ARTIFACTS[name], spectra)
        for title in before:
            yield Row(f"{name}: {title}", f"{before[title]} before, {after[title]} after")


def add_artifacts(flux: np.ndarray, ivar: np.ndarray, draw: Draw, rng: np.random.Generator) -> np.ndarray:
    """Add artifacts to the blue arm's `flux` in place. Return the peak of each as a Lya redshift, or NaN for none."""
    z_artifact = np.full(len(flux), np.nan)
    for row in np.flatnonzero(rng.random(len(flux)) < ARTIFACT_RATE):
        shape, significance = draw(rng), np.exp(rng.uniform(*np.log(SIGNIFICANCE_RANGE)))
        flux[row] += significance * shape / np.sqrt(np.sum(shape**2) * np.median(ivar[row]) + 1e-9)
        z_artifact[row] = ARM_WAVES["B"][shape.argmax()] / LYA - 1
    return z_artifact


def make_graded_run(directory: Path, draw: Draw, seed: int = 0) -> tuple[Path, Path]:
    """Return the output directory of a run on 500 spectra, and a report's grades.csv for GRADE_COUNT of its LAEs."""
    mock, rng = directory / "mock", np.random.default_rng(seed)
    with fitsio.FITS(write_mock(mock, seed=seed, program="medium")[0], "rw") as hdus:
        flux = hdus["B_FLUX"].read()
        add_artifacts(flux, hdus["B_IVAR"].read(), draw, rng)
        hdus["B_FLUX"].write(flux)
    harness.run(
        "rrlae", "run", mock, "-o", directory / "out", "--rate", PILOT_LAE_RATE, "--priors", mock / "priors.fits"
    )
    predictions = fitsio.read(next((directory / "out").rglob("lae-*.fits")), "LAE")
    rows = rng.permutation(np.flatnonzero(predictions["CLASS"] == "LAE"))[:GRADE_COUNT]
    predictions, truth = predictions[rows], fitsio.read(mock / "truth.fits")[rows]
    is_lae = truth["KIND"] == "LAE"
    is_correct = is_lae & is_same_line(predictions["Z_LYA"], truth["Z_LYA"])
    is_corrected = is_lae & ~is_correct & (truth["SNR"] > MIN_VISIBLE_SNR)
    grades = Table({"TARGETID": truth["TARGETID"], "GRADE": 2 * (is_correct | is_corrected)})
    grades["Z_LYA"] = np.ma.array(
        np.where(is_corrected, truth["Z_LYA"], predictions["Z_LYA"]), mask=grades["GRADE"] == 0
    )
    grades["Z_CORRECTED"] = is_corrected
    grades.write(directory / "grades.csv")
    return directory / "out", directory / "grades.csv"


def is_same_line(z: np.ndarray, z_reference: np.ndarray) -> np.ndarray:
    return abs(compute_velocity_offset(z, z_reference)) < SAME_LINE_KMS


def compare_models(models: Sequence[Path | str], draw: Draw, count: int) -> list[dict[str, str]]:
    """Return each model's results, by title, on `count` fresh spectra."""
    detectors, program, counts = [load_detector(model) for model in models], make_program("medium"), []
    for block in range(count // harness.TARGETS_PER_FILE):
        rng = np.random.default_rng([1, block])
        spectra, centers = program.draw_spectra(harness.TARGETS_PER_FILE, rng)
        flux, ivar, priors = spectra.flux.numpy(), spectra.ivar.numpy(), make_priors(len(spectra), PILOT_LAE_RATE)
        z_artifact = add_artifacts(flux[:, ARM_SLICES["B"]], ivar[:, ARM_SLICES["B"]], draw, rng)
        priors["PRIOR_FUNCTION"], priors["PRIOR_Z"], priors["PRIOR_SIGMA"] = (
            "tophat",
            centers / LYA - 1,
            FILTER_WIDTH / LYA,
        )
        is_lae, is_clean = spectra.source_class.numpy() == SourceClass.LAE, np.isnan(z_artifact)
        for detector in detectors:
            predictions = detector.classify(ArraySpectra(flux, ivar), priors)
            called = predictions["CLASS"] == "LAE"
            found = called & is_lae & is_same_line(predictions["Z_LYA"], spectra.z_lya.numpy())
            # Within 2,000 km/s, which takes in a ghost's second image.
            is_artifact = called & ~found & (abs(compute_velocity_offset(predictions["Z_LYA"], z_artifact)) < 2000)
            selections = is_artifact, ~is_clean, called & ~found & ~is_artifact, found & is_clean, is_lae & is_clean
            counts.append([selection.sum() for selection in (*selections, found, is_lae)])
    return [format_counts(*total) for total in np.reshape(counts, (-1, len(models), 7)).sum(0)]


def format_counts(
    called: int, artifacts: int, other_false: int, clean_found: int, clean_laes: int, found: int, laes: int
) -> dict[str, str]:
    return {
        f"artifacts called LAE, of {artifacts:,}": f"{called:,}",
        "other false calls": f"{other_false:,}",
        f"completeness of the {clean_laes:,} LAEs without an artifact": f"{clean_found / clean_laes:.1%}",
        f"completeness of all {laes:,} LAEs": f"{found / laes:.1%}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--artifact", nargs="+", choices=ARTIFACTS, default=list(ARTIFACTS))
    parser.add_argument("--spectra", type=int, default=5000, help="number of fresh spectra")
    harness.main(partial(measure, **vars(parser.parse_args())))

"""The accuracy of `catalog`, `stack`, `audit`, `counts` and `success` on the reference mocks.

It takes about six minutes of CPU time, and 800 MB under $TMPDIR.
"""

import importlib
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import fitsio
import harness
import numpy as np
from astropy.stats import mad_std
from astropy.table import Table
from harness import Row

import lae_plugin
from lae_plugin.common.redshift import compute_velocity_offset
from lae_plugin.constants import DEFAULT_RATE, LYA, SAME_LINE_KMS
from lae_plugin.detect.grid import ARM_SLICES, ARM_WAVES
from lae_plugin.science.audit import audit
from lae_plugin.science.catalog import build_catalog
from lae_plugin.science.counts import compute_counts
from lae_plugin.science.counts.build import count_targets, read_targets
from lae_plugin.science.selection_function import read_injections
from lae_plugin.science.stack import build_stack
from lae_plugin.science.success import measure_success
from lae_plugin.sidecar import read_sidecar

FILE_COUNTS = {"medium": 20, "red": 10, "survey": 8, "counts": 24}
Z_RANGES = {"medium": (1.97, 3.57), "red": (1.97, 5.85)}
RATE, INJECTIONS, BRIGHT_SNR = 0.6, 50_000, 5
SEED = 20270108
# The fluxes of the survey's LAEs for `counts`, in 1e-17 erg/s/cm2: a Schechter function of slope -1.7.
SCHECHTER_FLUXES = np.geomspace(2, 600, 2000)
SCHECHTER_WEIGHTS = SCHECHTER_FLUXES**-0.7 * np.exp(-SCHECHTER_FLUXES / 80)
PLANTED_WAVE, PLANTED_FRACTION, PLANTED_SNR = 4700.0, 0.02, 4.0


def measure(scratch: Path) -> Iterator[Row]:
    for program in Z_RANGES:
        yield from (Row(f"`{program}`: {row.name}", row.measured) for row in measure_pilot(scratch / program, program))
        shutil.rmtree(scratch / program)
    yield from (Row(f"ELG survey: {row.name}", row.measured) for row in measure_survey(scratch / "survey"))
    shutil.rmtree(scratch / "survey")
    yield from (Row(f"ELG survey: {row.name}", row.measured) for row in measure_survey_counts(scratch / "counts"))


def measure_pilot(directory: Path, program: str) -> Iterator[Row]:
    truth, settings = write_pilot(directory / "in", program)
    sidecars = run_and_read(directory, settings)
    yield from measure_flux_limit(truth, sidecars)
    yield from measure_audit(directory, settings, truth, sidecars)
    yield from measure_counts(directory, truth)
    yield from measure_catalog(directory, truth)
    if program == "medium":
        yield from measure_profile_redshifts(directory, truth)
    table = measure_success(directory / "in", directory / "success", settings, fractions=[0.25, 1])
    shutil.rmtree(directory / "in")
    write_pilot(directory / "shallow/in", program, depth=0.25)
    is_found = find_successes(truth, run_and_read(directory / "shallow", settings))
    yield Row(
        f"success of {len(truth):,} targets at a quarter of the depth: `rrlae success`; a mock drawn at that depth",
        f"{table['SUCCESS'][0]:.1%}; {is_found.mean():.1%}",
    )


def import_mock(name: str):
    sys.path.insert(0, str(harness.SHARED))
    return importlib.import_module(name)


def write_coadd(path: Path, targetids: np.ndarray, flux: np.ndarray, ivar: np.ndarray) -> None:
    """Write a coadd without the resolution matrices, which are most of its size and are the typical ones here."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with fitsio.FITS(path, "rw", clobber=True) as hdus:
        hdus.write({"TARGETID": targetids, "EBV": np.zeros(len(targetids))}, extname="FIBERMAP")
        for arm, pixels in ARM_SLICES.items():
            hdus.write(ARM_WAVES[arm], extname=f"{arm}_WAVELENGTH")
            hdus.write(flux[:, pixels].astype("f4"), extname=f"{arm}_FLUX")
            hdus.write(ivar[:, pixels].astype("f4"), extname=f"{arm}_IVAR")


def write_pilot(directory: Path, program: str, depth: float = 1.0) -> tuple[np.ndarray, lae_plugin.Settings]:
    """Write the pilot mock, with row indices as TARGETIDs. Another `depth` gives the same sources in other noise."""
    sky, parts = import_mock("pilot").PilotSky(harness.SHARED / "real", SEED, program), []
    if depth != 1:
        sky.chi = sky.chi[::-1] / depth**0.5
    for index in range(FILE_COUNTS[program]):
        targetids = index * harness.TARGETS_PER_FILE + np.arange(harness.TARGETS_PER_FILE)
        flux, ivar, *tables = sky.draw_targets(targetids)
        write_coadd(directory / f"coadd-{index}.fits", targetids, flux, ivar * depth)
        parts.append(tables)
    priors, truth = map(np.concatenate, zip(*parts, strict=True))
    fitsio.write(directory / "priors.fits", priors, extname="PRIORS", clobber=True)
    return truth, lae_plugin.Settings(rate=RATE, priors=Table(priors), z_range=Z_RANGES[program])


def run_and_read(directory: Path, settings: lae_plugin.Settings) -> np.ndarray:
    """Run on directory/in, and return the rows of all sidecars in the order of TARGETID."""
    lae_plugin.run(sorted((directory / "in").glob("coadd-*")), directory / "out", settings)
    rows = np.concatenate([read_sidecar(path).table for path in (directory / "out").glob("lae-*.fits")])
    return rows[np.argsort(rows["TARGETID"])]


def find_successes(truth: np.ndarray, sidecars: np.ndarray) -> np.ndarray:
    is_same_line = abs(compute_velocity_offset(sidecars["Z_LYA"], truth["Z_LYA"])) < SAME_LINE_KMS
    return (truth["KIND"] == "LAE") & (sidecars["CLASS"] == "LAE") & is_same_line


def measure_flux_limit(truth: np.ndarray, sidecars: np.ndarray) -> Iterator[Row]:
    near = (
        (truth["KIND"] == "LAE") & truth["IN_FILTER"] & (abs(np.log10(truth["FLUX"] / sidecars["FLUX_LIMIT"])) < 0.05)
    )
    yield Row(
        "LAEs within 12% of FLUX_LIMIT that are found",
        f"{find_successes(truth, sidecars)[near].mean():.1%} of {near.sum():,}",
    )


def measure_audit(
    directory: Path, settings: lae_plugin.Settings, truth: np.ndarray, sidecars: np.ndarray
) -> Iterator[Row]:
    metrics = audit(directory / "in", directory / "audit", settings, injections=INJECTIONS)
    is_found, ratio = find_successes(truth, sidecars), truth["FLUX"] / sidecars["FLUX_LIMIT"]
    is_lae = (truth["KIND"] == "LAE") & truth["IN_FILTER"]
    for part in metrics["completeness"]["by_flux_ratio"]:
        low, high = part["flux_ratio_min"], part["flux_ratio_max"]
        if (sample := is_found[is_lae & (ratio >= low) & (ratio < high)]).size >= 100 and low < 2.5:
            yield Row(
                f"completeness at {low:.2f}-{high:.2f} times FLUX_LIMIT: the audit's; the true one",
                f"{part['value']:.1%}; {sample.mean():.1%} of {sample.size:,}",
            )
    purity = is_found.sum() / np.sum(sidecars["CLASS"] == "LAE")
    yield Row(
        "purity: the audit's, against noise; the true one", f"{metrics['false_detections']['purity']:.1%}; {purity:.1%}"
    )
    yield Row("wavelengths with an excess of lines", str(len(metrics["pile_ups"]["wavelengths"])))


def measure_counts(directory: Path, truth: np.ndarray) -> Iterator[Row]:
    table = compute_counts(directory / "out", directory / "audit", directory / "counts.ecsv", area=10, overwrite=True)
    yield from compare_counts(table, truth[truth["KIND"] == "LAE"])


def compare_counts(table: Table, laes: np.ndarray, label: str = "counts") -> Iterator[Row]:
    edges = [np.union1d(table[f"{name}_MIN"], table[f"{name}_MAX"]) for name in ("Z_LYA", "FLUX")]
    table["TRUTH"] = np.histogram2d(laes["Z_LYA"], laes["FLUX"], edges)[0].ravel()
    for low, high in (0.3, 1), (0.3, 0.9), (0.1, 0.3):
        bins = table[(table["COMPLETENESS"] >= low) & (table["COMPLETENESS"].round(6) <= high)]
        error = abs(bins["N_TRUE"] - bins["TRUTH"])
        is_right = error <= np.maximum(0.1 * bins["TRUTH"], 2 * bins["N_TRUE_ERR"])
        yield Row(
            f"{label} in bins {low:.0%}-{high:.0%} complete: bins within 10% or 2 sigma; their sum; its true value",
            f"{is_right.sum()} of {len(bins)}; {bins['N_TRUE'].sum():,.0f}; {bins['TRUTH'].sum():,.0f}",
        )


def measure_catalog(directory: Path, truth: np.ndarray) -> Iterator[Row]:
    catalog, true = select_bright_laes(build_catalog(directory / "out"), truth)
    bias, pulls = np.median(catalog["FLUX"] / true["FLUX"]) - 1, (catalog["FLUX"] - true["FLUX"]) / catalog["FLUX_ERR"]
    yield Row(
        f"FLUX of {len(catalog):,} LAEs above S/N {BRIGHT_SNR}: median bias; scatter over its error",
        f"{bias:+.1%}; {mad_std(pulls):.2f}",
    )


def select_bright_laes(catalog: Table, truth: np.ndarray) -> tuple[Table, np.ndarray]:
    true = truth[catalog["TARGETID"]]
    is_bright = find_successes(true, catalog) & (true["SNR"] > BRIGHT_SNR)
    return catalog[is_bright], true[is_bright]


def measure_profile_redshifts(directory: Path, truth: np.ndarray) -> Iterator[Row]:
    build_stack(directory / "out", directory / "stack.fits", by="FWHM", overwrite=True)
    catalog, true = select_bright_laes(build_catalog(directory / "out", offsets=directory / "stack.fits"), truth)
    catalog, true = catalog[np.isfinite(true["Z_SYS"])], true[np.isfinite(true["Z_SYS"])]
    rms = [
        np.mean(compute_velocity_offset(catalog[name], true["Z_SYS"]) ** 2) ** 0.5
        for name in ("Z_SYS_PROFILE", "Z_SYS")
    ]
    pulls = (catalog["Z_SYS_PROFILE"] - true["Z_SYS"]) / catalog["Z_SYS_PROFILE_ERR"]
    yield Row(
        f"rms error of {len(catalog):,} LAEs above S/N {BRIGHT_SNR}: Z_SYS_PROFILE; Z_SYS; the first over its error",
        f"{rms[0]:.0f} km/s; {rms[1]:.0f} km/s; {np.mean(pulls**2) ** 0.5:.2f}",
    )


def measure_survey(directory: Path) -> Iterator[Row]:
    """Stack the LAEs of the ELG survey's mock, and audit its whole mix with a planted line."""
    mock, rng, size = import_mock("yardstick"), np.random.default_rng(0), harness.TARGETS_PER_FILE
    sky, parts = mock.Sky(harness.SHARED / "real", seed=SEED), []
    for index in range(FILE_COUNTS["survey"]):
        flux, ivar, peak, snr = map(np.array, zip(*(sky.spectrum("LAE") for _ in range(size)), strict=True))
        write_coadd(directory / f"in/coadd-{index}.fits", index * size + np.arange(size), flux, ivar)
        parts.append(np.rec.fromarrays([np.full(size, "LAE"), peak / LYA - 1, snr], names="KIND,Z_LYA,SNR"))
        _, flux, ivar, *_ = sky.draw(size, survey=True)
        for row in rng.choice(size, round(PLANTED_FRACTION * size), replace=False):
            noise = mock.box_noise(np.where(ivar[row] > 0, ivar[row], np.inf) ** -0.5, PLANTED_WAVE)
            flux[row] += PLANTED_SNR * noise * mock.line(PLANTED_WAVE, sigma_kms=100)
        write_coadd(directory / f"mix/coadd-{index}.fits", index * size + np.arange(size), flux, ivar)
    truth = np.concatenate(parts)
    is_found = find_successes(truth, run_and_read(directory, lae_plugin.Settings()))
    stack = build_stack(directory / "out")
    yield Row(
        f"mean offset in the composite of {stack.bins['NSPEC'][0]:,} LAEs, with -250 km/s injected",
        "{:.0f} +- {:.0f} km/s".format(*stack.offsets["DELTA_V", "DELTA_V_ERR"][-1]),
    )
    metrics = audit(directory / "in", directory / "audit", injections=INJECTIONS)
    for part in metrics["completeness"]["by_snr"]:
        if (sample := is_found[(truth["SNR"] >= part["snr_min"]) & (truth["SNR"] < part["snr_max"])]).size:
            yield Row(
                f"completeness at S/N {part['snr_min']:g}-{part['snr_max']:g}: the audit's; the true one",
                f"{part['value']:.1%}; {sample.mean():.1%} of {sample.size:,}",
            )
    metrics = audit(directory / "mix", directory / "audit", injections=0)
    yield Row(
        f"wavelengths with an excess, with a line at {PLANTED_WAVE:g} A in {PLANTED_FRACTION:.0%} of the fibers",
        ", ".join(f"{excess['wavelength']} A" for excess in metrics["pile_ups"]["wavelengths"]) or "none",
    )


def measure_survey_counts(directory: Path) -> Iterator[Row]:
    """Count the survey mock's LAEs at default settings, with fluxes that do not depend on the depth."""
    mock, size, truth = import_mock("yardstick"), harness.TARGETS_PER_FILE, []

    class SchechterSky(mock.Sky):
        def lae(self, sigma: np.ndarray) -> tuple[np.ndarray, float, float]:
            spectrum, peak, snr = super().lae(sigma)
            flux = self.rng.choice(SCHECHTER_FLUXES, p=SCHECHTER_WEIGHTS / SCHECHTER_WEIGHTS.sum())
            scale = flux / (snr * mock.box_noise(sigma, peak))
            truth.append((peak / LYA - 1, flux))
            return scale * spectrum, peak, scale * snr

    sky = SchechterSky(harness.SHARED / "real", seed=SEED + 1)
    for index in range(FILE_COUNTS["counts"]):
        flux, ivar, *_ = map(np.array, zip(*(sky.spectrum("LAE") for _ in range(size)), strict=True))
        write_coadd(directory / f"in/coadd-{index}.fits", index * size + np.arange(size), flux, ivar)
    laes = np.array(truth, [("Z_LYA", "f8"), ("FLUX", "f8")])
    run_and_read(directory, lae_plugin.Settings())
    audit(directory / "in", directory / "audit", injections=INJECTIONS)
    yield from compare_counts(compute_counts(directory / "out", directory / "audit"), laes, "counts of LAEs alone")
    # The mock's contaminants are practically never called LAEs, so they are modeled as rows without a detection.
    targets = np.concatenate([read_targets(path)[0] for path in sorted((directory / "out").glob("lae-*.fits"))])
    targets = np.tile(targets, round(1 / DEFAULT_RATE))
    targets["P_LAE"][round(DEFAULT_RATE * len(targets)) :] = 0
    yield from compare_counts(count_targets(targets, read_injections(directory / "audit")[0]), laes, "counts at 1%")


if __name__ == "__main__":
    harness.main(measure)

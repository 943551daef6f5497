"""The detector's accuracy on the reference mocks, scored in memory, and on the real stars.

python benchmarks/accuracy.py --seed N [--spectra N] [--model paper] [survey] [medium] [red]
"""

import argparse
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import pairwise

import numpy as np
import torch
from harness import SHARED
from scipy.stats import binomtest, chi2

from lae_plugin.common.redshift import compute_systemic_redshift, compute_velocity_offset
from lae_plugin.constants import DEFAULT_Z_RANGE, DELTA_V_KMS, LYA, SAME_LINE_KMS
from lae_plugin.detect.grid import FIRST_WAVE, PIXEL, ArraySpectra
from lae_plugin.detect.loading import load_detector
from lae_plugin.detect.prior import make_priors, widen_search_range

sys.path.append(str(SHARED))
import cases
import pilot
import yardstick

CHUNK_SIZE = 1000
PILOT_RATE = 0.6
SURVEY_THRESHOLDS = 0.5, 0.2
PILOT_Z_RANGES = {"medium": DEFAULT_Z_RANGE, "red": (1.97, 5.85)}
PROBABILITY_EDGES = 0.05, 0.2, 0.5, 0.8, 0.95, 1


def draw_chunk(mock: str, seed: list[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the truth, flux, ivar and priors of CHUNK_SIZE spectra of a mock, or of all the stars."""
    data = SHARED / "real"
    if mock in PILOT_Z_RANGES:
        flux, ivar, table, truth = pilot.PilotSky(data, seed, mock).draw_targets(np.arange(CHUNK_SIZE))
        priors = make_priors(CHUNK_SIZE, PILOT_RATE, PILOT_Z_RANGES[mock])
        for name in "FUNCTION", "Z", "SIGMA":
            priors[f"PRIOR_{name}"] = table[name]
        widen_search_range(priors)
        return truth, flux, ivar, priors
    if mock == "tracks":
        simulator = cases.Simulator(data, seed)
        sigma = np.array([simulator.draw_sigma() for _ in range(CHUNK_SIZE)])
        flux = np.array([0.1 + simulator.draw_cosmic_track(row) + row * simulator.draw_noise() for row in sigma])
        truth = np.array([("TRACK", -1, 0)] * CHUNK_SIZE, [("KIND", "U6"), ("Z_LYA", "f8"), ("SNR", "f8")])
        return truth, flux, sigma**-2, make_priors(CHUNK_SIZE)
    drawn = yardstick.real_stars(data) if mock == "stars" else yardstick.Sky(data, seed).draw(CHUNK_SIZE)
    classes, flux, ivar, center, snr = drawn
    truth = np.rec.fromarrays([np.array(classes, "U6"), center / LYA - 1, snr], names="KIND,Z_LYA,SNR")
    return truth, flux, ivar, make_priors(len(truth))


def classify_chunk(model: str, mock: str, seed: list[int]) -> tuple[np.ndarray, np.ndarray]:
    torch.set_num_threads(1)
    truth, flux, ivar, priors = draw_chunk(mock, seed)
    return truth, get_detector(model).classify(ArraySpectra(flux.astype("f4"), ivar.astype("f4")), priors)


get_detector = cache(load_detector)


def format_fraction(hits: np.ndarray) -> str:
    low, high = binomtest(int(hits.sum()), hits.size).proportion_ci(method="wilson")
    digits = 3 if high < 0.005 else 2 if high < 0.05 or low > 0.99 else 1
    return f"{hits.mean():.{digits}%} ({hits.sum()}/{hits.size}; {100 * low:.{digits}f}-{100 * high:.{digits}f})"


def compute_velocity_errors(truth: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    return compute_velocity_offset(predictions["Z_LYA"], truth["Z_LYA"].clip(min=0))


def compute_period_p_value(z_lya: np.ndarray) -> float:
    """Return the lowest p-value, corrected for the trials, of N(z)'s power at the periods of the search's cells."""
    pixel, periods = (LYA * (1 + z_lya) - FIRST_WAVE) / PIXEL, (1, 2, 4, 8, 16, 32)
    power = max(2 * abs(np.exp(2j * np.pi * pixel / period).sum()) ** 2 / pixel.size for period in periods)
    return min(1, len(periods) * chi2.sf(power, 2))


def list_completeness(
    truth: np.ndarray, is_found: np.ndarray, is_lae: np.ndarray, edges: list[float]
) -> Iterator[tuple[str, str]]:
    for low, high in pairwise(edges):
        yield (
            f"Completeness, S/N {low}-{high}",
            format_fraction(is_found[is_lae & (truth["SNR"] >= low) & (truth["SNR"] < high)]),
        )


def score_survey(truth: np.ndarray, predictions: np.ndarray, threshold: float) -> Iterator[tuple[str, str]]:
    classes, is_called, dv = (
        truth["KIND"],
        predictions["P_LAE"] > threshold,
        compute_velocity_errors(truth, predictions),
    )
    is_found = (classes == "LAE") & is_called & (abs(dv) < SAME_LINE_KMS)
    is_bright, pulls = (
        is_found & (truth["SNR"] >= 5),
        (predictions["Z_LYA"] - truth["Z_LYA"]) / predictions["Z_LYA_ERR"],
    )
    yield from list_completeness(truth, is_found, classes == "LAE", [1.5, 2, 2.5, 3, 4, 5, 30])
    z = compute_systemic_redshift(predictions["Z_LYA"], DELTA_V_KMS)
    yield "Survey purity", f"{yardstick.figures(truth, is_called, z)['survey_purity']:.1%}"
    for name in *yardstick.GENERATED, "STAR", "TRACK":
        yield f"{name} called LAE", format_fraction(is_called[classes == name])
    yield (
        "AGN called AGN, within 300 km/s",
        format_fraction(((predictions["CLASS"] == "AGN") & (abs(dv) < 300))[classes == "AGN"]),
    )
    yield "Redshift scatter and bias above S/N 5", f"{dv[is_bright].std():.1f}, {dv[is_bright].mean():+.1f} km/s"
    yield "Scatter over Z_LYA_ERR: all; above S/N 5", f"{pulls[is_found].std():.2f}; {pulls[is_bright].std():.2f}"
    yield "p-value of the strongest period in N(z)", f"{compute_period_p_value(predictions['Z_LYA'][is_called]):.2g}"


def score_pilot(truth: np.ndarray, predictions: np.ndarray) -> Iterator[tuple[str, str]]:
    is_lae, is_called, p_lae = truth["KIND"] == "LAE", predictions["CLASS"] == "LAE", predictions["P_LAE"]
    is_right = is_lae & (abs(compute_velocity_errors(truth, predictions)) < SAME_LINE_KMS)
    is_found, is_inside = is_called & is_right, is_lae & truth["IN_FILTER"]
    metrics = pilot.compute_metrics(truth, is_called, predictions["Z_LYA"])
    yield "S/N at 50% completeness", f"{metrics['half_completeness_snr']:.2f}"
    yield from list_completeness(truth, is_found, is_inside, [1, 1.5, 2, 2.5, 3, 5, 15])
    yield (
        "Completeness outside the prior, above S/N 5",
        format_fraction(is_found[is_lae & ~is_inside & (truth["SNR"] >= 5)]),
    )
    yield "Purity", format_fraction(is_right[is_called])
    yield "Purity at `--threshold 0.9`", format_fraction(is_right[p_lae > 0.9])
    yield "False calls", ", ".join(f"{name} {count}" for name, count in metrics["false_calls"].items())
    for low, high in pairwise(PROBABILITY_EDGES):
        if (rows := (p_lae > low) & (p_lae <= high)).any():
            yield (
                f"P_LAE {low}-{high}: its mean, the fraction right",
                f"{p_lae[rows].mean():.2f}, {is_right[rows].mean():.2f}",
            )
    is_near_limit = abs(np.log(truth["FLUX"] / predictions["FLUX_LIMIT"])) < 0.1
    yield "Found within 10% of FLUX_LIMIT", format_fraction(is_found[is_inside & is_near_limit])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mocks", nargs="*", default=["survey", *PILOT_Z_RANGES])
    parser.add_argument("--spectra", type=int, default=50_000, help="of each mock")
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--model", default="fast")
    args = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        for mock in args.mocks:
            seeds = [[args.seed, index] for index in range(args.spectra // CHUNK_SIZE)]
            chunks = list(pool.map(partial(classify_chunk, args.model, mock), seeds))
            if mock == "survey":
                chunks.append(pool.submit(classify_chunk, args.model, "stars", []).result())
                chunks += pool.map(partial(classify_chunk, args.model, "tracks"), seeds[: 1 + len(seeds) // 20])
            truth, predictions = map(np.concatenate, zip(*chunks, strict=True))
            if mock == "survey":
                columns = {f"threshold {value}": score_survey(truth, predictions, value) for value in SURVEY_THRESHOLDS}
            else:
                columns = {args.model: score_pilot(truth, predictions)}
            print(f"\n| {mock} |", " | ".join(columns), "|\n|", " --- |" * (1 + len(columns)))
            for cells in zip(*columns.values(), strict=True):
                print(f"| {cells[0][0]} |", " | ".join(value for _, value in cells), "|", flush=True)


if __name__ == "__main__":
    main()

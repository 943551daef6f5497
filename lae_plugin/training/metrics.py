"""Metrics of predictions against the truth."""

from collections import Counter
from typing import Any

import numpy as np
from astropy.table import Table

from lae_plugin.common.redshift import compute_velocity_offset
from lae_plugin.common.serialization import to_json_types
from lae_plugin.common.statistics import Metrics, format_proportion, make_proportion
from lae_plugin.constants import C_KMS, DEFAULT_RATE, SAME_LINE_KMS

SNR_EDGES = 0, 1.5, 2, 2.5, 3, 4, 5, 7, 30, np.inf
Z_EDGES = 0, 2, 2.2, 2.4, 2.6, 2.8, 3, 3.2, 3.4, 3.6, 4, 4.4, 4.8, 5.2, 5.6, 6, np.inf
P_EDGES = 0, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99, 1
DV_EDGES = np.arange(-SAME_LINE_KMS, SAME_LINE_KMS + 1, 10)
BRIGHT_SNR = 5
AGN_KMS = 300  # an AGN's redshift is right within this
CURVE_POINTS = 200


def score(
    truth: Table | np.ndarray,
    predictions: Table | np.ndarray,
    rate: float = DEFAULT_RATE,
    run_rate: float | None = None,
    selected_by_detector: bool = False,
) -> Metrics:
    """Compare row-matched predictions with the truth.

    An LAE is found if its CLASS is LAE and its Z_LYA is within 500 km/s of the true one. At another redshift it is
    both a miss and a false detection. Only the confusion matrix and the accuracy disregard redshifts.

    Parameters
    ----------
    truth : table, shape (n,)
        KIND, Z_LYA and SNR. The numbers are read only for LAEs and AGN, and may be NaN.
    predictions : table, shape (n,)
        CLASS, P_LAE, Z_LYA and Z_LYA_ERR.
    rate : float
        The fraction of LAEs for which purity is stated. The non-LAEs are assumed to be mixed as in `truth`.
    run_rate : float, optional
        The fraction for which P_LAE was computed, if that is not `rate`.
    selected_by_detector : bool
        Whether the labels are of a detector's own candidates, as a report's grades are. They cannot measure
        completeness, false rates or redshift errors, which are then None or empty.

    Returns
    -------
    dict
        The metrics listed in docs/training.md, in JSON types, with None for an undefined value.
    """
    true_class, predicted_class = np.asarray(truth["KIND"], str), np.asarray(predictions["CLASS"], str)
    lae, called, p = true_class == "LAE", predicted_class == "LAE", np.asarray(predictions["P_LAE"], float)
    z_lya = np.where(lae | (true_class == "AGN"), truth["Z_LYA"], np.nan)
    snr, dv = np.asarray(truth["SNR"], float), compute_velocity_offset(predictions["Z_LYA"], z_lya)
    correct_redshift = lae & ~(abs(dv) > SAME_LINE_KMS)
    found, bright = called & correct_redshift, lae & (snr >= BRIGHT_SNR)
    dv_err = C_KMS * np.asarray(predictions["Z_LYA_ERR"]) / (1 + np.asarray(predictions["Z_LYA"]))
    wrong_redshift, p, classified = called & lae & ~found, np.nan_to_num(p), predicted_class != "SKIPPED"
    is_recovered_agn = (predicted_class == "AGN") & ~(abs(dv) > AGN_KMS)
    rows_by_class = {name: true_class == name for name in np.unique(true_class).tolist()}
    # The rows that represent their class in the survey.
    is_unbiased = np.full(len(lae), not selected_by_detector)
    laes, others = lae & is_unbiased, ~lae & is_unbiased
    measures_purity = selected_by_detector or (lae.any() and not lae.all())
    calibration_rate = None if selected_by_detector else run_rate or rate
    metrics = {
        "spectra": len(true_class),
        "skipped": np.sum(~classified),
        "selected_by_detector": selected_by_detector,
        "confusion": {
            "true_positive": np.sum(lae & called),
            "false_negative": np.sum(lae & ~called),
            "false_positive": np.sum(~lae & called),
            "true_negative": np.sum(~lae & ~called),
        },
        "classes": {name: dict(Counter(predicted_class[rows].tolist())) for name, rows in rows_by_class.items()},
        "labeled_laes_found": compute_proportion(found[lae]),
        "labeled_non_laes_called": compute_proportion(called[~lae]),
        "accuracy": compute_proportion((lae == called)[is_unbiased]),
        "completeness": compute_proportion(found[laes]),
        "completeness_bright": compute_proportion(found[laes & bright]),
        "completeness_by_snr": _bin_proportions(found[laes], snr[laes], SNR_EDGES),
        "completeness_by_redshift": _bin_proportions(found[laes], z_lya[laes], Z_EDGES),
        "wrong_redshift": compute_proportion(wrong_redshift[laes & np.isfinite(z_lya)]),
        "purity": compute_proportion(found[called & measures_purity]),
        "contaminants": {name: compute_proportion((rows & ~found)[called]) for name, rows in rows_by_class.items()},
        "purity_at_rate": _compute_purity_interval(rate, found[laes], wrong_redshift[laes], called[others]),
        "false_lae": {
            name: compute_proportion(called[rows]) for name, rows in rows_by_class.items() if others[rows].any()
        },
        "agn_recovered": compute_proportion(is_recovered_agn[others & (true_class == "AGN")]),
        "roc": _compute_roc(p[is_unbiased], lae[is_unbiased], correct_redshift[is_unbiased], rate),
        "calibration": _compute_calibration(
            p[classified], lae[classified], correct_redshift[classified], calibration_rate
        ),
        "redshift_error": _compute_redshift_error(dv[found & laes], dv_err[found & laes]),
        "redshift_error_bright": _compute_redshift_error(dv[found & laes & bright], dv_err[found & laes & bright]),
    }
    return to_json_types(metrics)


def compute_mean_rate(priors: Table | np.ndarray) -> float:
    """The mean RATE, to the precision of a float32 and below 1, at which purity and calibration are undefined."""
    return min(float(f"{np.mean(priors['RATE'], dtype=float):.6g}"), 0.999999)


def compute_proportion(hits: np.ndarray) -> Metrics:
    """The count, total and fraction of true values, with the 95% interval from `low` to `high`."""
    return make_proportion(hits.sum(), len(hits))


def format_metrics(metrics: Metrics) -> dict[str, str]:
    """The main metrics of `score` as text, by row title. One that the labels cannot measure has no row."""
    proportions = {"completeness": metrics["completeness"]}
    proportions |= {f"  at S/N {format_bin(entry)}": entry for entry in metrics["completeness_by_snr"]}
    proportions["purity in this sample"] = metrics["purity"]
    if metrics["selected_by_detector"]:
        for name, entry in metrics["contaminants"].items():
            if entry["count"]:
                proportions[f"  detections that are {'at a wrong redshift' if name == 'LAE' else name}"] = entry
    proportions[f"purity if {100 * metrics['purity_at_rate']['rate']:g}% are LAEs"] = metrics["purity_at_rate"]
    proportions |= {f"{name} called LAE": entry for name, entry in metrics["false_lae"].items()}
    proportions[f"LAEs over {SAME_LINE_KMS:g} km/s off"] = metrics["wrong_redshift"]
    proportions["AGN called AGN"] = metrics["agn_recovered"]
    lines = {title: format_proportion(entry) for title, entry in proportions.items() if entry["value"] is not None}
    if (error := metrics["redshift_error"])["std_kms"] is not None:
        lines["redshift error"] = f"mean {error['mean_kms']:.1f}, scatter {error['std_kms']:.1f} km/s"
    return lines


def format_comparison(metrics: Metrics) -> dict[str, str]:
    """`format_metrics`, after the two rows by which labels that a detector selected can compare models."""
    titles = {"labeled_laes_found": "labeled LAEs found", "labeled_non_laes_called": "labeled non-LAEs called LAE"}
    keys = [key for key in titles if metrics["selected_by_detector"] and metrics[key]["total"]]
    return {titles[key]: format_proportion(metrics[key]) for key in keys} | format_metrics(metrics)


def format_bin(entry: Metrics) -> str:
    return f"above {entry['from']:g}" if entry["to"] is None else f"{entry['from']:g}-{entry['to']:g}"


def _bin_proportions(hits: np.ndarray, values: np.ndarray, edges: tuple[float, ...]) -> list[Metrics]:
    """The proportion of hits in each bin that is not empty. The last bin holds its upper edge."""
    index = np.where(np.isfinite(values), np.digitize(values, edges[1:-1]), -1)
    bins = {i: index == i for i in np.unique(index[index >= 0])}
    return [
        {"from": edges[i], "to": edges[i + 1], "mean": values[rows].mean(), **compute_proportion(hits[rows])}
        for i, rows in bins.items()
    ]


def _divide(numerator: Any, denominator: Any) -> np.ndarray:
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.divide(numerator, denominator, dtype=float)


def _compute_purity(rate: float, completeness: Any, wrong_redshift: Any, false_rate: Any) -> np.ndarray:
    return _divide(rate * completeness, rate * (completeness + wrong_redshift) + (1 - rate) * false_rate)


def _compute_purity_interval(rate: float, found: np.ndarray, wrong_redshift: np.ndarray, false: np.ndarray) -> Metrics:
    """The interval combines the worst, and the best, limits of three proportions, so it is conservative."""
    completeness, wrong, false_rate = map(compute_proportion, (found, wrong_redshift, false))
    return {"rate": rate} | {
        limit: float(_compute_purity(rate, *np.array([completeness[limit], wrong[other], false_rate[other]], float)))
        for limit, other in (("value", "value"), ("low", "high"), ("high", "low"))
    }


def _compute_roc(p: np.ndarray, lae: np.ndarray, correct_redshift: np.ndarray, rate: float) -> Metrics:
    """The result of keeping P_LAE > threshold, from threshold 1 down to the lowest P_LAE."""
    negated, level = np.unique(-np.append(p, 1), return_inverse=True)

    def compute_kept_fraction(rows: np.ndarray, among: np.ndarray) -> np.ndarray:
        counts = np.bincount(level[:-1][rows], minlength=len(negated))
        return _divide(np.append(0, counts.cumsum()), among.sum())

    found, false = compute_kept_fraction(correct_redshift, lae), compute_kept_fraction(~lae, ~lae)
    wrong_redshift = compute_kept_fraction(lae & ~correct_redshift, lae)
    called = found + wrong_redshift
    # The points are spread evenly along the curve as it is drawn, with a logarithmic false rate.
    length = np.nan_to_num(called + np.log10(false + 1 / max(len(p), 1)) / 4)[:-1]
    points = np.unique(np.searchsorted(length, np.linspace(length[0], length[-1], CURVE_POINTS)))
    return {
        "auc": np.sum(np.diff(false) * (called[1:] + called[:-1]) / 2),
        "threshold": -negated[points],
        "completeness": found[points],
        "false_rate": false[points],
        "purity_at_rate": _compute_purity(rate, found, wrong_redshift, false)[points],
    }


def _compute_calibration(p: np.ndarray, lae: np.ndarray, correct_redshift: np.ndarray, rate: float | None) -> Metrics:
    """The fraction of LAEs at their Z_LYA in bins of P_LAE, with the sample weighted to hold the `rate` of P_LAE.

    Labels that were selected by the detector's output need no weights, and have the `rate` None.
    """
    if rate is None:
        return {"rate": None, "bins": _bin_proportions(correct_redshift, p, P_EDGES)}
    if lae.all() or not lae.any():
        return {"rate": rate, "bins": []}
    odds = rate / (1 - rate) * np.sum(~lae) / np.sum(lae)
    bins = _bin_proportions(correct_redshift, p, P_EDGES)
    for entry in bins:
        inside = (p >= entry["from"]) & ((p < entry["to"]) | (entry["to"] == 1))
        weights = np.where(lae[inside], odds, 1)
        entry["mean"] = np.average(p[inside], weights=weights)
        misses = ~correct_redshift[inside]
        ratio = odds / weights[misses].mean() if misses.any() else odds
        entry |= {key: ratio * entry[key] / (ratio * entry[key] + 1 - entry[key]) for key in ("value", "low", "high")}
    return {"rate": rate, "bins": bins}


def _compute_redshift_error(dv: np.ndarray, dv_err: np.ndarray) -> Metrics:
    """`pull_std` is the scatter of the errors over the stated ones: 1 if those are correct."""
    pull = _divide(dv, dv_err)
    dv, pull = dv[np.isfinite(dv)], pull[np.isfinite(pull)]
    return {
        "count": len(dv),
        "mean_kms": dv.mean() if len(dv) else None,
        "std_kms": dv.std(ddof=1) if len(dv) > 1 else None,
        "pull_std": pull.std(ddof=1) if len(pull) > 1 else None,
        "histogram": {"edges_kms": DV_EDGES, "counts": np.histogram(dv, DV_EDGES)[0]},
    }

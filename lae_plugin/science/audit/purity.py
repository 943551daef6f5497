"""False detections in the null tests, and the recommended threshold."""

import numpy as np

from lae_plugin.common.statistics import Metrics, make_proportion
from lae_plugin.science.audit.per_file import FileAuditResult

# None is below 0.5: there the model favors a contaminant, and the null tests cannot detect real interlopers.
THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999)
SAMPLES = "targets", "negated", "sky", "injected"
NULL_TESTS = "negated", "sky"
FAINTEST_SNR = 3.0  # of the injected lines by which a threshold's cost is shown


class ThresholdCounts:
    """The number of LAEs in each sample at the user's threshold and at each of `THRESHOLDS`."""

    def __init__(self, threshold: float) -> None:
        self.threshold, self.thresholds = threshold, np.unique([threshold, *THRESHOLDS])
        self.totals = dict.fromkeys(SAMPLES, 0)
        self.counts = {name: np.zeros(self.thresholds.size, int) for name in SAMPLES}

    def add(self, result: FileAuditResult) -> None:
        p_lae, sky = np.where(result.spectra["VETOED"], 0, result.spectra["P_LAE"]), result.spectra["SKY"]
        injected = result.injections["P_LAE"][result.injections["SNR"] >= FAINTEST_SNR]
        for name, values in zip(SAMPLES, (p_lae[~sky], result.negated, p_lae[sky], injected), strict=True):
            self.totals[name] += len(values)
            self.counts[name] += [np.count_nonzero(values > threshold) for threshold in self.thresholds.tolist()]

    def compute_metrics(self, target_purity: float) -> Metrics:
        curve = [self._compute_point(index) for index in range(self.thresholds.size)]
        current = next(point for point in curve if point["threshold"] == self.threshold)
        sufficient = [p for p in curve if p["threshold"] >= THRESHOLDS[0] and (p["purity"] or 0) >= target_purity]
        return {
            "detections": current["targets"],
            "false_detections": {name: current[name] for name in (*NULL_TESTS, "purity", "purity_low")},
            "wanted_purity": target_purity,
            "recommended_threshold": sufficient[0]["threshold"] if sufficient else None,
            "thresholds": curve,
        }

    def _compute_point(self, index: int) -> Metrics:
        """The purity follows from the null test with the higher rate of false detections."""
        point = {name: make_proportion(self.counts[name][index], self.totals[name]) for name in SAMPLES}
        worst = max((point[name] for name in NULL_TESTS), key=lambda null: null["value"] or 0)
        targets, purity, low = point["targets"], None, None
        if targets["value"] and worst["total"]:
            purity, low = (
                _compute_purity(targets["value"], worst["value"]),
                _compute_purity(targets["low"], worst["high"]),
            )
        return {"threshold": float(self.thresholds[index]), **point, "purity": purity, "purity_low": low}


def _compute_purity(detection_rate: float, false_rate: float) -> float:
    """Only a spectrum without a true detection can give a false one, which matters where most targets are LAEs."""
    return (detection_rate - false_rate) / (1 - false_rate) / detection_rate if false_rate < detection_rate else 0.0

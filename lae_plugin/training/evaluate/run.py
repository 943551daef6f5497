"""Scoring a finished run against a table of truth."""

import json
from pathlib import Path

import numpy as np

from lae_plugin.common.plotting import save_figure
from lae_plugin.common.statistics import Metrics
from lae_plugin.run_outputs import find_run_outputs
from lae_plugin.sidecar import read_sidecar
from lae_plugin.training.evaluate.plots import PLOTS, draw_plots
from lae_plugin.training.labels import find_label_rows, is_selected_by_detector, read_labels, warn_excluded
from lae_plugin.training.metrics import compute_mean_rate, score
from redrock_hooks.errors import InputError, UsageError
from redrock_hooks.io.atomic import write_atomically

FORMAT_VERSION = 1


def evaluate(
    outdir: Path | str,
    truth: Path | str,
    output: Path | str | None = None,
    rate: float | None = None,
    *,
    allow_partial: bool = False,
) -> Metrics:
    """Compare a run's predictions with a table of truth. Every spectrum of a target in the table counts.

    Parameters
    ----------
    outdir : path
        The output directory of `rrlae run`.
    truth : path
        A table that `labels.read_labels` reads.
    output : path, optional
        The directory in which to write ``evaluation.json`` and the plots.
    rate : float, optional
        The fraction of LAEs for which purity is stated; by default the run's.
    allow_partial : bool
        Accept an incomplete or mixed run, and set `partial` in the result.

    Returns
    -------
    dict
        The metrics of `metrics.score`, the run's `model` and `threshold`, and the number of `unmatched` labels.

    Raises
    ------
    InputError
        If the run is partial, the table is unusable, or they have no target in common.
    """
    if rate is not None and not 0 < rate < 1:
        raise UsageError(f"rate must be above 0 and below 1, got {rate}")
    if output is not None:
        check_evaluation_directory(Path(output))
    run = find_run_outputs(outdir, allow_partial)
    settings = read_sidecar(run.sidecar_paths[0]).settings
    labels = read_labels(truth, settings.delta_v)
    predictions, rows = [], []
    for sidecar in map(read_sidecar, run.sidecar_paths):
        matched, label_rows = find_label_rows(labels, sidecar.table["TARGETID"])
        predictions.append(sidecar.table[matched])
        rows.append(label_rows)
    matched_labels = labels[np.concatenate(rows)]
    if not len(matched_labels):
        raise InputError(f"{truth}: none of its TARGETIDs is in {outdir}")
    unmatched = np.setdiff1d(labels["TARGETID"], matched_labels["TARGETID"])
    warn_excluded(truth, unmatched, f"no spectrum in {outdir}")
    table = np.concatenate(predictions)
    metrics = {"model": str(settings.model), "threshold": settings.threshold, "unmatched": len(unmatched)}
    metrics["partial"], run_rate = bool(run.problems), compute_mean_rate(table)
    metrics |= score(matched_labels, table, rate or run_rate, run_rate, is_selected_by_detector(matched_labels, table))
    if output is not None:
        write_evaluation(metrics, Path(output))
    return metrics


def check_evaluation_directory(directory: Path) -> None:
    """Raise UsageError if `write_evaluation` would replace a file that is not from an earlier evaluation."""
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"{directory} is not a directory")
    metrics_path = directory / "evaluation.json"
    if not (metrics_path.is_file() and metrics_path.read_bytes().startswith(b'{\n "version"')):
        for path in metrics_path, *(directory / f"{name}.png" for name in PLOTS):
            if path.exists():
                raise UsageError(f"{path} exists and is not from an earlier evaluation; move it, or write elsewhere")


def write_evaluation(metrics: Metrics, directory: Path) -> None:
    """Write the result of `metrics.score` as ``evaluation.json`` and one PNG file for each figure."""
    write_atomically(
        directory / "evaluation.json", json.dumps({"version": FORMAT_VERSION} | metrics, indent=1).encode()
    )
    for name, figure in draw_plots(metrics):
        save_figure(figure, directory / f"{name}.png")

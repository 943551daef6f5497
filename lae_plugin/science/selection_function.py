"""Completeness as a function of flux over FLUX_LIMIT, and the audit's files that measure it."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

from lae_plugin.common.statistics import Metrics
from lae_plugin.common.tables import read_table
from lae_plugin.run_outputs import SETTING_KEYWORDS
from lae_plugin.science import line_shapes
from lae_plugin.sidecar import Sidecar
from redrock_hooks.errors import InputError

METRICS_FILE, INJECTIONS_FILE = "audit.json", "injections.fits"
MIN_INJECTIONS = 2000
INJECTION_COLUMNS = "Z_LYA", "FLUX", "FLUX_LIMIT", "IS_FOUND", "MEASURED_FLUX", "WEIGHT", "P_TRACK_EXCESS"
# The default curve is a logistic in ln(FLUX / FLUX_LIMIT). It is shallower over a wider range of redshift, as the
# noise varies more about FLUX_LIMIT's mean. These are the widths of a pilot's filter and of a survey's search range,
# and the steepness that audits of the default model give for each.
DEFAULT_Z_WIDTHS, DEFAULT_STEEPNESSES = (0.2, 1.6), (4.0, 2.5)


def read_audit_metrics(directory: Path) -> Metrics:
    """Read ``audit.json`` of any format version. Raises InputError if it is missing or is another file."""
    path = directory / METRICS_FILE
    try:
        metrics = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({error}); give the output directory of `rrlae audit`") from error
    if not isinstance(metrics, dict) or not {"version", "settings", "completeness", "pile_ups"} <= metrics.keys():
        raise InputError(f"{path}: is not the output of `rrlae audit`")
    return metrics


def read_injections(directory: Path) -> tuple[np.ndarray, dict[str, Any]]:
    """Read an audit's injected lines and its settings. Raises InputError if they give no selection function."""
    metrics, path = read_audit_metrics(directory), directory / INJECTIONS_FILE
    if metrics["version"] == 1:
        raise InputError(f"{directory}: an audit of format 1 has no selection function; run `rrlae audit` again")
    table = read_table(path)
    if missing := {*INJECTION_COLUMNS, *line_shapes.REQUIRED_COLUMNS} - set(table.colnames):
        raise InputError(f"{path}: lacks the column {min(missing)}; run `rrlae audit` again")
    injections = np.asarray(table.filled(np.nan) if table.has_masked_columns else table)
    injections = injections[injections["FLUX_LIMIT"] > 0]
    if len(injections) < MIN_INJECTIONS:
        raise InputError(
            f"{path}: has {len(injections):,} injected lines, and a selection function needs {MIN_INJECTIONS:,}; "
            "audit more spectra or raise --injections"
        )
    return injections, metrics["settings"]


def get_setting_cards(sidecar: Sidecar) -> dict[str, Any]:
    """Return the header cards that `check_audit_settings` compares. Raises InputError for a sidecar of format 1."""
    if sidecar.header["LAEVER"] == 1:
        raise InputError(f"{sidecar.path}: a sidecar of format 1 has no FLUX_LIMIT; run `rrlae run` again")
    return {keyword: sidecar.header.get(keyword) for keyword in (*SETTING_KEYWORDS, "PRIORS", "STAMP")}


def check_audit_settings(directory: Path, settings: Mapping[str, Any], headers: Iterable[Mapping[str, Any]]) -> None:
    """Raise InputError unless the audit had the model, threshold, rate, z range and priors of each sidecar header."""
    headers = list(headers)
    # Each call of rrdesi may have its own file of priors. An audit of them all has their union, with another checksum.
    has_split_priors = len({header["PRIORSUM"] for header in headers if not header.get("STAMP")}) > 1
    for header in headers:
        run_settings = {
            "threshold": header["THRESH"],
            "rate": header["RATE"],
            "z_range": [header["ZMIN"], header["ZMAX"]],
        }
        differences = ["another model"] * (header["MODELSUM"] != settings.get("checksum"))
        differences += [
            f"another {name} ({settings.get(name)}) than the run ({value})"
            for name, value in run_settings.items()
            if name not in settings or not np.allclose(settings[name], value, rtol=1e-9, atol=0)  # FITS rounds floats
        ]
        run_priors, audit_priors = header["PRIORSUM"] or "", settings.get("priors_checksum")
        if run_priors != audit_priors and not (has_split_priors and run_priors and audit_priors):
            names = settings.get("priors") or "none", header.get("PRIORS") or "none"
            differences.append("other priors ({}) than the run ({})".format(*names))
        if differences:
            raise InputError(f"{directory}: the audit used {', and '.join(differences)}; audit with the run's settings")


def compute_default_completeness(flux_ratio: np.ndarray, z_width: np.ndarray) -> np.ndarray:
    """Return the default model's typical fraction found at `flux_ratio` times FLUX_LIMIT, in priors of `z_width`."""
    return expit(np.interp(z_width, DEFAULT_Z_WIDTHS, DEFAULT_STEEPNESSES) * np.log(flux_ratio.clip(min=1e-3)))


def compute_completeness(flux_ratio: np.ndarray, injections: np.ndarray) -> np.ndarray:
    """Return the weighted fraction of `injections` that was found at `flux_ratio` times FLUX_LIMIT."""
    injected = np.log(injections["FLUX"] / injections["FLUX_LIMIT"])
    groups = np.array_split(np.argsort(injected), 30)
    centers, fractions = (
        [np.average(values[group], weights=injections["WEIGHT"][group]) for group in groups]
        for values in (injected, injections["IS_FOUND"])
    )
    return np.interp(np.log(flux_ratio.clip(min=1e-3)), centers, fractions)

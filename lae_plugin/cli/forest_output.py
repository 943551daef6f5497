"""The forest's results as text and as JSON."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import numpy as np
from astropy.table import Row, Table

from lae_plugin.common.serialization import to_json_types
from lae_plugin.common.tables import find_column
from lae_plugin.forest.equivalent_width import FILE_COLUMNS
from lae_plugin.forest.sample import LAE_EW, METRICS

if TYPE_CHECKING:
    from lae_plugin.forest.model import Model


def format_json(result: Any) -> str:
    """Strict JSON, with null for NaN. A table becomes a list of objects, and a row one object."""
    return json.dumps(to_json_types(result), indent=2, allow_nan=False, default=str)


def format_table(table: Table) -> str:
    return "\n".join(table.pformat(max_lines=-1, max_width=-1))


def format_model(model: Model) -> str:
    lines = [
        f"Features: {', '.join(model.features)}",
        "{n_estimators} trees, depth {max_depth}, {max_features} features per split; "
        "out-of-bag accuracy {oob_accuracy:.1%}".format(**model.training),
    ]
    if search := model.training["search"]:
        lines.append(
            "The best grid point had an accuracy of {cv_accuracy:.1%} +- {cv_accuracy_std:.1%} in cross-validation, "
            "and {test_accuracy:.1%} on the 20% test set".format(**search)
        )
    return "\n".join(lines)


def format_prediction(table: Table, has_selection: bool) -> str:
    p_lae = table["p_lae"].data
    lines = [
        f"{len(table)} galaxies, with {np.nansum(p_lae):.1f} LAEs expected. {table['outside_training'].sum()} lie "
        f"outside the training range, and {np.isnan(p_lae).sum()} have no features and so no p_lae."
    ]
    if has_selection and (count := table.meta["N_SELECT"]):
        lines.append(
            f"Selected {count} with p_lae >= {p_lae[table['selected']].min():.3f}: expected yield "
            f"{table.meta['YIELD']:.1f} +- {table.meta['YIELDERR']:.1f} LAEs, "
            f"purity {table.meta['YIELD'] / count:.1%}. "
            f"{(table['selected'] & table['outside_training']).sum()} of them lie outside the training range."
        )
    elif has_selection:
        lines.append(f"Selected none: the highest p_lae is {np.nanmax(p_lae, initial=0):.3f}.")
    return "\n".join(lines)


def format_evaluation(result: dict[str, Any]) -> str:
    fits = {"forest": result, "stellar mass alone": result["mass_only"]}
    scores = [[name, *(f"{s[m]:.3f} +- {s[f'{m}_std']:.3f}" for m in METRICS)] for name, s in fits.items() if s]
    scores.append(["majority class", f"{result['majority_rate']:.3f}", "", "", ""])
    matrix = result["confusion_matrix"]
    features = sorted(result["importances"], key=result["importances"].get, reverse=True)
    groups = {f"survey {name}": metrics for name, metrics in result["leave_one_survey_out"].items()}
    if transfer := result["transfer"]:
        groups["z = {:g} to {:g}".format(*transfer["z_range"])] = transfer
    holdout_keys = ["trained_on", "tested_on", *METRICS, "majority_rate"]
    sections = [
        _format_section(f"Over {result['splits']} stratified 80/20 splits", ["fit", *METRICS], scores),
        _format_section(
            "Mean counts in a test set",
            ["truth", "predicted other", "predicted LAE"],
            [["other", matrix["tn"], matrix["fp"]], ["LAE", matrix["fn"], matrix["tp"]]],
        ),
        _format_section(
            "Importance of each feature, and its median in each group",
            ["feature", "importance", *result["medians"]],
            [[name, result["importances"][name], *(m[name] for m in result["medians"].values())] for name in features],
        ),
        _format_section(
            "Purity against completeness",
            ["minimum p_lae", "purity", "completeness"],
            [list(point.values()) for point in result["purity_completeness"][2::2]],
        ),
        _format_section(
            "Trained without one group, and tested on it",
            ["group", *holdout_keys],
            [[name, *(metrics[key] for key in holdout_keys)] for name, metrics in groups.items() if metrics],
        ),
    ]
    return "\n\n".join(sections)


def format_line_fit(fit: Row) -> str:
    if np.isfinite(fit["ew"]):
        side = "at or above" if fit["ew"] >= LAE_EW else "below"
        width = f"{fit['ew']:.1f} +- {fit['ew_err']:.1f} A ({side} the {LAE_EW:g} A of an LAE)"
    else:
        limit = f"above {fit['ew_lower_limit']:.1f} A" if np.isfinite(fit["ew_lower_limit"]) else "unknown"
        width = f"{limit}: the continuum is not detected"
    return (
        f"flux     {fit['flux']:.4g} +- {fit['flux_err']:.2g} (the spectrum's unit times A)\n"
        f"rest EW  {width}\n"
        f"center {fit['centre']:.1f} A, sigma {fit['sigma_kms']:.0f} km/s, chi2 {fit['chi2']:.2f} per degree of freedom"
    )


def format_line_fits(fits: Table) -> str:
    shown = fits[find_column(fits, *FILE_COLUMNS), "flux", "flux_err", "ew", "ew_err", "ew_lower_limit", "chi2"]
    for column in list(shown.itercols())[1:]:
        column.format = ".3g" if column.name.startswith("flux") else ".1f"
    return format_table(shown)


def _format_section(title: str, names: list[str], rows: list[list[Any]]) -> str:
    cells = [[f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    return f"{title}\n" + (format_table(Table(rows=cells, names=names)) if rows else "(too few galaxies)")

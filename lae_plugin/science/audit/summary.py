"""The audit's metrics as text."""

from lae_plugin.common.statistics import Metrics, format_proportion

LIMITS = [
    "Real interlopers, such as [O II] read as Lya, vanish when residuals are negated and are absent from sky fibers. "
    "The purity here counts false detections from noise alone: inspect some LAEs with `rrlae report`.",
    "One-sided defects, such as cosmic rays, also vanish when residuals are negated. Only sky fibers show them.",
    "Absorption lines turn into emission when negated, so stars and quasars can make that test too pessimistic.",
    "Completeness is for simulated LAEs, weighted to resemble the detections, and for flux in the fiber, not corrected "
    "for dust. It leaves out target selection, skipped fibers, spectra with a second line and the line's own photon "
    "noise.",
]
MAX_LISTED = 5


def summarize(metrics: Metrics) -> str:
    """Format the metrics of an audit as ``rrlae audit`` prints them.

    Parameters
    ----------
    metrics : dict
        The result of `audit`, or the content of ``audit.json``.

    Returns
    -------
    str
    """
    null_tests, completeness, repeats = metrics["false_detections"], metrics["completeness"], metrics["repeats"]
    lines = [
        f"Files: {metrics['files']:,} audited, {len(metrics['failed']):,} failed",
        f"LAEs among the targets: {format_proportion(metrics['detections'])}",
        f"False LAEs with residuals negated: {format_proportion(null_tests['negated'])}",
        f"False LAEs in sky fibers: {format_proportion(null_tests['sky'])}",
        _format_recommendation(metrics),
        *_format_excesses(metrics["pile_ups"]),
        f"Completeness, from {completeness['injected']:,} lines injected into {completeness['hosts']:,} spectra:"
        if completeness["injected"]
        else "Completeness: not measured, as no line was injected; that takes spectra with a faint continuum",
        *_format_bins(completeness, "snr", "S/N"),
        *_format_bins(completeness, "flux_ratio", "flux / FLUX_LIMIT"),
        f"LAEs whose target was observed again: {repeats['laes_with_repeats']:,}",
    ]
    if repeats["laes_with_repeats"]:
        lines.append(f"  repeats that confirm the LAE: {format_proportion(repeats['confirmed'])}")
        lines.append(f"  among those at least as deep: {format_proportion(repeats['confirmed_if_as_deep'])}")
        lines.append(f"  repeats with an LAE at another redshift: {format_proportion(repeats['contradicted'])}")
    if repeats["dv_scatter"] is not None:
        lines.append(
            f"  68% agree within {repeats['dv_scatter']:.0f} km/s, or {repeats['dv_over_error_scatter']} sigma"
        )
    return "\n".join([*lines, "Limitations:", *(f"  - {limit}" for limit in metrics["limits"])])


def _format_bins(completeness: Metrics, name: str, label: str) -> list[str]:
    return [
        f"  {label} {part[f'{name}_min']:.3g}-{part[f'{name}_max']:.3g}: {format_proportion(part)}"
        for part in completeness.get(f"by_{name}", ())  # format 1 has no flux ratios
        if part["total"]
    ]


def _format_recommendation(metrics: Metrics) -> str:
    start = f"Threshold for {100 * metrics['wanted_purity']:g}% purity against noise:"
    for point in metrics["thresholds"]:
        if point["threshold"] == metrics["recommended_threshold"]:
            advice = "; audit more files to be sure" if point["purity_low"] < metrics["wanted_purity"] else ""
            return (
                f"{start} --threshold {point['threshold']:g}\n  it keeps {point['targets']['count']:,} of the targets, "
                f"{point['purity']:.1%} pure, and at least {point['purity_low']:.1%} at 95% confidence{advice}"
            )
    if any(point["purity"] is not None for point in metrics["thresholds"]):
        return f"{start} none up to {metrics['thresholds'][-1]['threshold']:g} reaches it"
    return f"{start} cannot be determined without detections"


def _format_excesses(excesses: Metrics) -> list[str]:
    waves = [
        f"  {excess['wavelength']} A: {excess['lines']:,} lines where {excess['expected_lines']:.1f} are expected; "
        f"{excess['laes']:,} look like LAEs, {excess['vetoed']:,} are vetoed"
        for excess in excesses["wavelengths"]
    ]
    fibers = [
        f"  fiber {excess['fiber']}: {excess['laes']:,} LAEs where {excess['expected_laes']:.1f} are expected"
        for excess in excesses["fibers"]
    ]
    return [
        f"Wavelengths with an excess of lines: {len(waves) or 'none'}",
        *waves[:MAX_LISTED],
        f"Fibers with an excess of LAEs: {len(fibers) or ('none' if excesses['fibers_seen'] > 1 else 'not measured')}",
        *fibers[:MAX_LISTED],
        f"Lines vetoed as stray light within their file: {excesses['vetoed']:,}",
    ]

"""`rrlae catalog`, `rrlae stack` and `rrlae counts`."""

import argparse
import math
from pathlib import Path

from lae_plugin.cli.arguments import Subparsers, add_allow_partial_option, add_bins_option, add_overwrite_option

OUTDIR_HELP = "the output directory of `rrlae run`, or one lae-*.fits file"


def add_commands(commands: Subparsers) -> None:
    catalog = commands.add_parser(
        "catalog",
        help="list a run's LAEs and AGN with their measurements",
        description="Write a row for each spectrum that is an LAE or an AGN: position, colors, Redrock's fit, "
        "flux, luminosity, equivalent width and line shape. PRIMARY marks the best of a target's repeats.",
    )
    _add_run_arguments(catalog, "a .fits or .ecsv file")
    catalog.add_argument(
        "--audit", type=Path, metavar="DIR", help="take COMPLETENESS from this output of `rrlae audit`"
    )
    catalog.add_argument(
        "--offsets", type=Path, metavar="STACK", help="add Z_SYS_PROFILE, from this output of `rrlae stack --by FWHM`"
    )
    catalog.set_defaults(handler=_run_catalog)

    stack = commands.add_parser(
        "stack",
        help="make a composite spectrum and measure the velocity offset of Lya",
        description="Stack the best spectrum of each detected target in the frame of its Lya peak. The velocities of "
        "He II, O III] and C III] in the composite give the value for `rrlae run --delta-v`.",
    )
    _add_run_arguments(stack, "a .fits file")
    stack.add_argument(
        "--class",
        dest="class_name",
        type=str.lower,
        choices=("lae", "agn", "all"),
        default="lae",
        help="which detections to stack (default: %(default)s)",
    )
    stack.add_argument("--by", metavar="COLUMN", help="make a composite for each bin of this column of the catalog")
    add_bins_option(
        stack, "--bins", "the number of equally filled bins (default: 4), or their edges, such as 0 0.1 inf"
    )
    stack.set_defaults(handler=_run_stack)

    counts = commands.add_parser(
        "counts",
        help="estimate true numbers of LAEs by flux and redshift, and the luminosity function",
        description="Correct a run's LAE counts for incompleteness, flux scatter and false detections, with the "
        "selection function of an audit. The figure is written beside FILE, with the suffix .png.",
    )
    _add_run_arguments(counts, "a .fits, .ecsv or .csv file")
    counts.add_argument(
        "--audit", type=Path, required=True, metavar="DIR", help="the output of `rrlae audit` with the run's settings"
    )
    counts.add_argument("--area", type=float, metavar="DEG2", help="effective area; adds the luminosity function")
    add_bins_option(counts, "--z-bins", "the number of equal redshift bins (default: 4), or their edges")
    counts.add_argument(
        "--flux-bins", type=float, nargs="+", metavar="EDGE", help="in 1e-17 erg/s/cm2 (default: steps of 0.2 dex)"
    )
    counts.set_defaults(handler=_run_counts)


def _add_run_arguments(parser: argparse.ArgumentParser, output_help: str) -> None:
    parser.add_argument("outdir", type=Path, metavar="OUTDIR", help=OUTDIR_HELP)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help=output_help)
    add_overwrite_option(parser)
    add_allow_partial_option(parser)


def _run_catalog(args: argparse.Namespace) -> None:
    from lae_plugin.science.catalog.build import build_catalog

    options = {"allow_partial": args.allow_partial, "overwrite": args.overwrite}
    catalog = build_catalog(args.outdir, args.output, audit_directory=args.audit, offsets=args.offsets, **options)
    targets = catalog[catalog["PRIMARY"]]
    classes = list(targets["CLASS"][~targets["RR_KEPT"]])
    print(
        f"{args.output}: {len(catalog)} rows; targets: {classes.count('LAE')} LAE, {classes.count('AGN')} AGN, "
        f"{targets['RR_KEPT'].sum()} with Redrock's fit kept (RR_KEPT)"
    )
    if args.offsets:
        print(f"Z_SYS_PROFILE: delta_v = {catalog.meta['DV_ZERO']:.0f} {catalog.meta['DV_SLOPE']:+.3f} FWHM km/s")


def _run_stack(args: argparse.Namespace) -> None:
    from lae_plugin.science.stack.build import MIN_SPECTRA_FOR_OFFSETS, build_stack
    from lae_plugin.science.stack.offsets import MIN_SIGNIFICANCE

    options = {"allow_partial": args.allow_partial, "overwrite": args.overwrite}
    stack = build_stack(args.outdir, args.output, args.class_name, args.by, args.bins, **options)
    for group in stack.bins:
        print(f"{group['LABEL']}: {group['NSPEC']} spectra, {group['NFAINT']} of them with no detected continuum")
        if group["NSPEC"] < MIN_SPECTRA_FOR_OFFSETS:
            print(f"  Too few to measure offsets; the minimum is {MIN_SPECTRA_FOR_OFFSETS}")
            continue
        for row in stack.offsets[stack.offsets["BIN"] == group["BIN"]]:
            offset = f"{row['DELTA_V']:5.0f} +- {row['DELTA_V_ERR']:.0f} km/s"
            reason = "not measurable in AGN" if row["SIGNIFICANCE"] >= MIN_SIGNIFICANCE else "not detected"
            print(f"  {row['LINE']:5} {offset if math.isfinite(row['DELTA_V']) else reason}")
    mean = stack.offsets["DELTA_V"][stack.offsets["LINE"] == "MEAN"]
    if args.class_name == "lae" and len(mean) == 1 and math.isfinite(mean[0]):
        print(f"To use it: rrlae run --delta-v {mean[0]:.0f}")
    print(f"Wrote {args.output}")


def _run_counts(args: argparse.Namespace) -> None:
    from lae_plugin.science.counts.build import compute_counts, get_figure_path

    options = {name: getattr(args, name) for name in ("area", "z_bins", "flux_bins", "allow_partial", "overwrite")}
    table = compute_counts(args.outdir, args.audit, args.output, **options)
    formats = dict.fromkeys(["Z_LYA_MIN", "Z_LYA_MAX", "COMPLETENESS"], ".2f") | {"FLUX_MIN": ".3g", "FLUX_MAX": ".3g"}
    shown = table[table.colnames[:8]][(table["N_DETECTED"] > 0) | (table["N_TRUE"] > 0.5)]
    for name, spec in (formats | {"N_TRUE": ".1f", "N_TRUE_ERR": ".1f"}).items():
        shown[name].format = spec
    shown.pprint_all(show_unit=False)
    print(f"Wrote {args.output} and {get_figure_path(args.output)}")

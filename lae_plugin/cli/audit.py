"""`rrlae audit` and `rrlae success`."""

import argparse
from pathlib import Path

from lae_plugin.cli.arguments import Subparsers, add_bins_option
from lae_plugin.cli.run import add_compute_options
from lae_plugin.constants import AUDIT_INJECTIONS, AUDIT_PURITY, SUCCESS_COLUMNS, SUCCESS_FRACTIONS
from lae_plugin.settings import Settings, add_options

SETTINGS_HELP = "If INPUT is the output of a run, its settings are the defaults; otherwise give its detection options."


def add_commands(commands: Subparsers) -> None:
    parser = commands.add_parser(
        "audit",
        help="measure false detections and completeness on your own spectra",
        description="Test the detector on your spectra, without labels: false detections with the residuals negated "
        "and in sky fibers, excesses by wavelength and fiber, completeness from injected lines, and repeats. DIR gets "
        "audit.json, completeness.ecsv, injections.fits and plots. " + SETTINGS_HELP,
    )
    parser.add_argument(
        "--purity",
        type=float,
        default=AUDIT_PURITY,
        metavar="P",
        help="recommend a threshold for this purity (default: %(default)s)",
    )
    parser.add_argument(
        "--injections",
        type=int,
        default=AUDIT_INJECTIONS,
        metavar="N",
        help="approximate number of injected lines; at most 30 per host spectrum (default: %(default)s)",
    )
    _add_coadd_arguments(parser)
    parser.set_defaults(handler=_run_audit)

    parser = commands.add_parser(
        "success",
        help="measure the redshift success rate against effective exposure time",
        description="Add noise to deep coadds to reach each shallower depth, classify them again, and compare with "
        "the full-depth redshifts. DIR gets success.ecsv and success.png. " + SETTINGS_HELP,
    )
    depths = parser.add_mutually_exclusive_group()
    depths.add_argument(
        "--fractions",
        type=float,
        nargs="+",
        metavar="F",
        help=f"depths as fractions of each spectrum's own (default: {' '.join(f'{f:g}' for f in SUCCESS_FRACTIONS)})",
    )
    depths.add_argument("--times", type=float, nargs="+", metavar="SECONDS", help="depths as effective exposure times")
    parser.add_argument(
        "--by",
        type=str.upper,
        choices=SUCCESS_COLUMNS,
        default="FLUX",
        metavar="COLUMN",
        help=f"bin by the full-depth line flux or a fibermap magnitude: {', '.join(SUCCESS_COLUMNS)} (default: FLUX)",
    )
    add_bins_option(parser, "--bins", "the number of equally filled bins (default: 4), or their edges")
    _add_coadd_arguments(parser)
    parser.set_defaults(handler=_run_success)


def _add_coadd_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="+", type=Path, metavar="INPUT", help="a run's output, or coadds or their directories"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="output directory")
    parser.add_argument("--seed", type=int, default=0, help="random seed (default: %(default)s)")
    add_options(parser)
    add_compute_options(parser)


def _run_audit(args: argparse.Namespace) -> int:
    from lae_plugin.science.audit import audit, summarize
    from redrock_hooks.parallel.mpi import get_communicator, is_root

    settings, comm = Settings.from_options(args), get_communicator(args.mpi)
    options = {name: getattr(args, name) for name in ("purity", "injections", "seed", "device")}
    metrics = audit(args.inputs, args.output, settings, comm=comm, **options)
    if is_root(comm):
        print(summarize(metrics))
        print(f"Wrote {args.output / 'audit.json'}, and the tables and plots beside it")
    return 1 if metrics["failed"] else 0


def _run_success(args: argparse.Namespace) -> int:
    from lae_plugin.common.statistics import format_proportion, make_proportion
    from lae_plugin.science.success import measure_success
    from redrock_hooks.parallel.mpi import get_communicator, is_root

    settings, comm = Settings.from_options(args), get_communicator(args.mpi)
    options = {name: getattr(args, name) for name in ("fractions", "times", "by", "bins", "seed", "device")}
    table = measure_success(args.inputs, args.output, settings, comm=comm, **options)
    if is_root(comm):
        print(f"Files: {table.meta['files']:,} classified, {len(table.meta['failed']):,} failed")
        for row in table[table["BIN"] == "all"]:
            if not row["N_SPECTRA"]:
                print(f"{row['EFFTIME']:,.0f} s: no spectrum is this deep")
                continue
            time = f", {row['EFFTIME']:,.0f} s" if row["EFFTIME"] > 0 else ""
            success = format_proportion(make_proportion(row["N_SUCCESS"], row["N_SPECTRA"]))
            catastrophic = format_proportion(make_proportion(row["N_CATASTROPHIC"], row["N_DETECTED"]))
            print(f"Depth {row['FRACTION']:.3g}{time}: success {success}; catastrophic {catastrophic}")
        print(f"Wrote {args.output / 'success.ecsv'} and success.png")
    return 1 if table.meta["failed"] else 0

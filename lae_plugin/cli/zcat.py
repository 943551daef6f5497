"""`rrlae zcat`."""

import argparse
from pathlib import Path

from lae_plugin.cli.arguments import Subparsers, add_allow_partial_option, add_overwrite_option


def add_commands(commands: Subparsers) -> None:
    parser = commands.add_parser(
        "zcat",
        help="put a run's results into a DESI redshift catalog",
        description="Copy a zcatalog with the new fit in each LAE's row, the LAE columns in every row, and the primary "
        "and quality flags brought up to date. Rows that the run did not cover get LAE_CLASS = NOT_RUN.",
    )
    parser.add_argument(
        "zcatalog", type=Path, metavar="ZCATALOG", help="a zpix, ztile or zall file; in version 2, the main file"
    )
    parser.add_argument("outdir", type=Path, metavar="OUTDIR", help="the output directory of `rrlae run`")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="the new catalog, ending in .fits; version 2's -extra and -imaging files are written beside it",
    )
    add_overwrite_option(parser)
    add_allow_partial_option(parser)
    parser.set_defaults(handler=_run_zcat)


def _run_zcat(args: argparse.Namespace) -> None:
    from lae_plugin.zcatalog import augment_zcatalog

    summary = augment_zcatalog(
        args.zcatalog, args.outdir, args.output, overwrite=args.overwrite, allow_partial=args.allow_partial
    )
    print(
        f"{summary.rows:,} rows: {summary.refitted:,} have a new LAE fit, {summary.not_run:,} were not in the run, "
        f"{summary.reranked:,} changed a primary flag."
    )
    if summary.kept_quasars:
        print(f"{summary.kept_quasars:,} LAEs keep a quasar's redshift.")
    if summary.kept_redrock:
        print(f"{summary.kept_redrock:,} LAEs keep Redrock's fit, which their spectra support.")
    print("Wrote", *summary.files)

"""`rrlae report`."""

import argparse
from pathlib import Path

from lae_plugin.cli.arguments import Subparsers, add_allow_partial_option


def add_commands(commands: Subparsers) -> None:
    parser = commands.add_parser(
        "report",
        help="figures, and a page on which to inspect and grade the detections",
        description="Write the figures of a run and a page with a card for each detection and near miss. "
        "The page opens from disk with no network. Grades given there export as a label table for "
        "`rrlae train` and `rrlae evaluate`. Redrock's model is drawn if the templates that made the fit are "
        "at their old path or in $RR_TEMPLATE_DIR.",
    )
    parser.add_argument("outdir", type=Path, metavar="OUTDIR", help="the output directory of `rrlae run`")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="DIR",
        help="output directory; an earlier report there is replaced",
    )
    add_allow_partial_option(parser)
    parser.set_defaults(handler=_run_report)


def _run_report(args: argparse.Namespace) -> None:
    from lae_plugin.report import write_report

    print(write_report(args.outdir, args.output, allow_partial=args.allow_partial))

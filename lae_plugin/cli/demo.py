"""`rrlae demo`."""

import argparse
from pathlib import Path

from lae_plugin.cli.arguments import Subparsers


def add_commands(commands: Subparsers) -> None:
    parser = commands.add_parser(
        "demo",
        help="find the LAEs in a small simulated pilot program",
        description="Simulate a small pilot program, run `rrdesi --plugins lae` on it with its redshift priors, and "
        "compare the truth with Redrock's redshifts and the plugin's, with and without the priors. Redrock uses stub "
        "templates unless RR_TEMPLATE_DIR is set.",
    )
    parser.add_argument(
        "-o",
        "--outdir",
        type=Path,
        default=Path("rrlae-demo"),
        metavar="DIR",
        help="output directory (default: %(default)s)",
    )
    parser.set_defaults(handler=_run_demo)


def _run_demo(args: argparse.Namespace) -> None:
    from lae_plugin.demo.run import run_demo

    demo = run_demo(args.outdir)
    print("", *demo.comparison.pformat(max_lines=-1, max_width=-1), "", demo.format_summary(), sep="\n")
    print(f"Figure: {demo.figure_path}")
    print(f"Report: {demo.report_path}")

"""`rrlae run`."""

import argparse
from functools import partial
from pathlib import Path

from lae_plugin.cli.arguments import Subparsers
from lae_plugin.settings import Settings, add_options


def add_commands(commands: Subparsers) -> None:
    parser = commands.add_parser(
        "run",
        help="find LAEs in coadds that Redrock has already fitted",
        description="Find the LAEs in coadd files or a whole production. OUTDIR gets a mirror of the tree with new "
        "redrock files, lae-* sidecars and links to the coadds, and summary.json. Inputs are never changed, and a "
        "second run processes only the files that are missing or stale.",
    )
    parser.add_argument("inputs", nargs="+", type=Path, metavar="INPUT", help="coadd files, or directories to search")
    parser.add_argument("-o", "--outdir", type=Path, required=True, help="output directory")
    parser.add_argument("--overwrite", action="store_true", help="reprocess files that are up to date")
    parser.add_argument(
        "--dry-run", action="store_true", help="list the files that would be processed, and write nothing"
    )
    add_options(parser)

    filters = parser.add_argument_group("file filters", "Each takes a comma-separated list.")
    for option, item_type, help_text in [
        ("--survey", str, "only these surveys, such as main,sv3"),
        ("--program", str, "only these programs, such as dark"),
        ("--tiles", int, "only the files of these tiles"),
        ("--targetids", int, "only the files that hold one of these targets; each file is processed whole"),
    ]:
        parse = partial(_parse_list, item_type)
        filters.add_argument(option, type=parse, action="extend", default=[], metavar="A,B", help=help_text)
    add_compute_options(parser)
    parser.set_defaults(handler=_run)


def add_compute_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("compute resources", "By default, on all of this machine's cores.")
    group.add_argument("--mpi", action="store_true", help="distribute the files over the ranks of srun or mpiexec")
    group.add_argument(
        "--device", default="cpu", metavar="D", help="cpu, cuda for a GPU by rank, or cuda:N (default: %(default)s)"
    )


def _parse_list(item_type: type, text: str) -> list:
    try:
        if items := [item_type(item) for item in text.replace(",", " ").split()]:
            return items
    except ValueError:
        pass
    # An unset shell variable must not select every file.
    raise argparse.ArgumentTypeError(f"expected a comma-separated list of {item_type.__name__}, got {text!r}")


def _run(args: argparse.Namespace) -> int:
    from lae_plugin.api import run
    from redrock_hooks.driver.filters import Filters
    from redrock_hooks.parallel.mpi import get_communicator, is_root

    settings, comm = Settings.from_options(args), get_communicator(args.mpi)
    summary = run(
        args.inputs,
        args.outdir,
        settings,
        filters=Filters(args.survey, args.program, args.tiles, args.targetids),
        overwrite=args.overwrite,
        dry_run=args.dry_run,
        device=args.device,
        comm=comm,
    )
    if is_root(comm):
        for file in summary.files:
            if file.status == "to do":
                print(file.coadd)
        print(summary)
    return 1 if summary.failed else 0

"""Argparse types and options that several commands share."""

import argparse
from typing import Any, Protocol


class Subparsers(Protocol):
    """The result of `ArgumentParser.add_subparsers`, whose own class is private."""

    def add_parser(self, name: str, **kwargs: Any) -> argparse.ArgumentParser: ...


def add_overwrite_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace the output file if it exists")


def add_allow_partial_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow-partial", action="store_true", help="accept an incomplete or mixed run, and mark the output as partial"
    )


def add_bins_option(parser: argparse.ArgumentParser, option: str, help_text: str) -> None:
    """Declare an option whose value is an int for one whole number, and otherwise a list of edges."""

    class StoreBins(argparse.Action):
        def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
            setattr(namespace, self.dest, int(values[0]) if len(values) == 1 and values[0].is_integer() else values)

    parser.add_argument(option, type=float, nargs="+", action=StoreBins, metavar="N|EDGE", help=help_text)

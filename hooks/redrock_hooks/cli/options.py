"""Splitting the command line of `rrdesi` into Redrock's options and those of the host and its plugins."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from redrock_hooks.errors import UsageError
from redrock_hooks.manager import Plugin, list_installed_plugins, load_plugin


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def split_options(argv: Sequence[str]) -> tuple[list[Plugin], argparse.Namespace, list[str]]:
    """Return the requested plugins, the host's and the plugins' options, and the arguments for Redrock."""
    names = [name for value in _make_parser([]).parse_known_args(argv)[0].plugins for name in value.split(",")]
    plugins = [load_plugin(name) for name in dict.fromkeys(names)]
    options, redrock_args = _make_parser(plugins).parse_known_args(argv)
    for name in set(list_installed_plugins()) - set(names):
        if option := next((argument for argument in redrock_args if argument.startswith(f"--{name}-")), None):
            raise UsageError(f"{option} needs --plugins {name}")
    return plugins, options, redrock_args


def format_help() -> str:
    """Return the help for the host's options and those of every installed plugin that can be loaded."""
    plugins, errors = [], []
    for name in list_installed_plugins():
        try:
            plugins.append(load_plugin(name))
        except UsageError as error:
            errors.append(str(error))
    return "\n".join([_make_parser(plugins).format_help(), *errors])


def parse_redrock_paths(redrock_args: Sequence[str], options: argparse.Namespace) -> None:
    """Parse Redrock's file options, abbreviated or not, into `options`. Redrock does not expose its parser."""
    parser = _Parser(add_help=False)
    parser.add_argument("-i", "--infiles", nargs="+", type=Path, required=True)
    parser.add_argument("--priors", type=Path)
    parser.add_argument("-o", "--outfile", type=_expand_path)
    parser.add_argument("--model", type=_expand_path)
    parser.add_argument("-d", "--details", type=_expand_path)
    if parser.parse_known_args(redrock_args, options)[0].outfile is None:
        raise UsageError("--plugins needs --outfile: plugins do not change the --details file")


def _expand_path(text: str) -> Path:
    """Expand environment variables, as Redrock does in the names of its outputs."""
    return Path(os.path.expandvars(text))


def _make_parser(plugins: Sequence[Plugin]) -> argparse.ArgumentParser:
    # No abbreviations: this parser must not consume one of Redrock's, such as --p for --priors.
    parser = _Parser(usage=argparse.SUPPRESS, add_help=False, allow_abbrev=False)
    group = parser.add_argument_group("plugins")
    group.add_argument(
        "--plugins",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="run these plugins after the fit, in this order",
    )
    group.add_argument(
        "--plugins-device",
        default="cpu",
        metavar="DEVICE",
        help="compute device of the plugins: cpu, cuda for a GPU by rank, or cuda:N (default: %(default)s)",
    )
    group.add_argument(
        "--plugins-stock-outfile",
        type=_expand_path,
        metavar="PATH",
        help="also write Redrock's own --outfile, without the plugins' fits, to PATH: for zmtl and the afterburners",
    )
    for plugin in plugins:
        plugin.hook.redrock_add_options(parser=parser)
    return parser

"""`rrlae info`."""

import argparse

from lae_plugin.cli.arguments import Subparsers


def add_commands(commands: Subparsers) -> None:
    parser = commands.add_parser(
        "info",
        help="show the state of the installation, and the commands that repair it",
        description="Show versions, whether the rrdesi on PATH takes --plugins, and the plugins, models and extras.",
    )
    parser.set_defaults(handler=_run_info)


def _run_info(args: argparse.Namespace) -> None:
    from lae_plugin.cli.environment import describe_installation

    status = describe_installation()
    width = max(map(len, status)) + 2
    for name, text in status.items():
        print(name.ljust(width) + text.replace("\n", "\n" + " " * width))

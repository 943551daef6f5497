"""`rrlae`: each command parses its options, calls one library function and prints.

A command's module imports the library inside its handler, so that `--help` imports no heavy library.
"""

import argparse
import atexit
import gc
import logging
import sys
from collections.abc import Sequence

from lae_plugin.cli import audit, demo, forest, info, report, run, science, training, zcat
from redrock_hooks.errors import InputError, UsageError, format_error


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rrlae", description="Find Lyman-alpha emitters in DESI spectra.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in run, zcat, science, audit, report, training, forest, demo, info:
        module.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. The exit status is 0 for success, 1 if an input failed, 2 for wrong usage."""
    args = build_parser().parse_args(argv)
    from redrock_hooks.parallel.resources import retain_freed_memory  # after parsing, as `--help` does not need it

    retain_freed_memory()
    atexit.register(_skip_final_collection)
    logging.basicConfig(format="%(message)s")
    for package in "lae_plugin", "redrock_hooks":
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        return args.handler(args) or 0
    except ModuleNotFoundError as error:
        from lae_plugin.cli.environment import get_install_command

        module = (error.name or "").partition(".")[0]
        if not (command := get_install_command(module)):
            raise
        return _report_error(f"{module} is not installed: {command}", 2)
    except UsageError as error:
        return _report_error(error, 2)
    except BrokenPipeError:  # as in `rrlae run --dry-run | head`
        sys.stdout = None
        return 1
    except (InputError, OSError, MemoryError) as error:
        return _report_error(format_error(error), 1)
    except KeyboardInterrupt:
        return _report_error("interrupted", 130)


def _skip_final_collection() -> None:
    """Collecting torch's objects at exit takes half a second.

    Triton, which torch's optimizers import, must be collected: its nanobind modules report live objects as leaks.
    """
    if "triton" not in sys.modules:
        gc.freeze()


def _report_error(message: object, status: int) -> int:
    print(f"rrlae: error: {message}", file=sys.stderr)
    return status

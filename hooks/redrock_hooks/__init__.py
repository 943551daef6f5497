"""A plugin host for Redrock. Plugins implement the hooks of `redrock_hooks.hookspecs`."""

from collections.abc import Sequence
from typing import Any


def rrdesi(options: Sequence[str] | None = None, comm: Any = None) -> None:
    """Run `redrock.external.desi.rrdesi`, and then the plugins named in ``--plugins``, on its ``--outfile``.

    Parameters
    ----------
    options : sequence of str, optional
        The command-line arguments; by default ``sys.argv[1:]``.
    comm : mpi4py communicator, optional
        All of its ranks must make this call.

    Raises
    ------
    redrock_hooks.errors.UsageError
        The request is invalid; nothing was fitted.
    redrock_hooks.errors.InputError
        An input is unusable, or a plugin failed and Redrock's own fit was kept.
    """
    from redrock_hooks.cli.wrapper import run_rrdesi  # deferred, so that importing the package is fast

    run_rrdesi(options, comm)

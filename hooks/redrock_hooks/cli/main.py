"""The commands `rrdesi` and `rrdesi_mpi`."""

import sys

from redrock_hooks import rrdesi
from redrock_hooks.errors import InputError, UsageError
from redrock_hooks.parallel.mpi import Comm, get_communicator, get_launcher_rank_count, is_root


def main(mpi: bool = False) -> int:
    """Run on this process's command line. The status is 1 if an input or a plugin failed, 2 for wrong usage."""
    comm = None
    try:
        comm = _get_optional_communicator() if mpi else None
        rrdesi(comm=comm)
    except (InputError, UsageError) as error:
        if is_root(comm):
            print(f"rrdesi: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    return 0


def main_mpi() -> int:
    return main(mpi=True)


def _get_optional_communicator() -> Comm:
    """As in Redrock's own `rrdesi_mpi`, a single process runs without MPI if none is available."""
    try:
        return get_communicator(mpi=True)
    except UsageError as error:
        if get_launcher_rank_count() > 1:
            raise
        print(f"Running without MPI, as {error}", flush=True)
        return None

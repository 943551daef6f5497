"""Starting MPI, and collective calls in which an error on one rank never deadlocks the others.

Everywhere, a `comm` of None stands for a single process without MPI.
"""

import os
from collections.abc import Callable
from typing import Any

from redrock_hooks.errors import InputError, UsageError, format_error

Comm = Any  # an mpi4py communicator or None; mpi4py is optional
# Not SLURM_NTASKS, which a batch script has too.
RANK_COUNT_VARIABLES = "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"


def get_launcher_rank_count() -> int:
    """Return how many copies of this process mpiexec or srun started. This does not start MPI."""
    return next((int(size) for name in RANK_COUNT_VARIABLES if (size := os.environ.get(name, "")).isdigit()), 1)


def is_login_node() -> bool:
    """Whether this is one of NERSC's shared login nodes."""
    return "NERSC_HOST" in os.environ and "SLURM_JOB_NAME" not in os.environ


def get_communicator(mpi: bool) -> Comm:
    """Return COMM_WORLD if `mpi`, else None. Raises `UsageError` if launched processes would each do all the work."""
    rank_count = get_launcher_rank_count()
    if not mpi:
        if rank_count > 1:
            raise UsageError(f"{rank_count} ranks were launched and would write the same files: add --mpi")
        return None
    if is_login_node():
        raise UsageError("MPI cannot be used on a NERSC login node: use srun in a job")
    try:
        from mpi4py import MPI
    except ModuleNotFoundError as error:
        raise UsageError("mpi4py is not installed: pip install mpi4py") from error
    except (ImportError, RuntimeError) as error:
        raise UsageError("mpi4py finds no MPI library: load your machine's, or pip install mpich") from error
    if MPI.COMM_WORLD.size == 1 and rank_count > 1:
        raise UsageError(
            f"{rank_count} ranks were launched, but COMM_WORLD has size 1: mpi4py was built for another MPI"
        )
    return MPI.COMM_WORLD


def is_root(comm: Comm) -> bool:
    """Whether this is the process that writes shared files and reports."""
    return comm is None or comm.rank == 0


def get_local_rank(comm: Comm) -> int:
    """Return this rank's index among those on its node. All ranks must call it."""
    if comm is None:
        return 0
    from mpi4py import MPI

    node = comm.Split_type(MPI.COMM_TYPE_SHARED)
    rank = node.rank
    node.Free()
    return rank


def run_on_all_ranks[T](comm: Comm, function: Callable[[], T]) -> T:
    """Call `function` on every rank and return this rank's value; if any rank fails, all raise."""
    if comm is None:
        return function()
    failure: Exception | None = None
    try:
        value = function()
    except Exception as error:
        # Only these are guaranteed to be picklable.
        is_picklable = type(error) in (InputError, UsageError, ModuleNotFoundError)
        failure = error if is_picklable else InputError(format_error(error))
    for failure_of_rank in comm.allgather(failure):
        if failure_of_rank is not None:
            raise failure_of_rank
    return value


def run_on_root[T](comm: Comm, function: Callable[[], T]) -> T:
    """Call `function` on rank 0; every rank returns its value or raises its error."""
    if comm is None:
        return function()
    return comm.bcast(run_on_all_ranks(comm, lambda: function() if comm.rank == 0 else None))

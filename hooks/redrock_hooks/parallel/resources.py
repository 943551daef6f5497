"""A process's device, threads and memory, and the number of workers."""

import ctypes
import functools
import multiprocessing
import os
import re
import sys

from threadpoolctl import threadpool_limits

from redrock_hooks.errors import UsageError
from redrock_hooks.parallel.mpi import is_login_node

LOGIN_NODE_WORKERS = 4  # NERSC's login nodes are shared
CUDA_WORKERS = 8  # each holds a CUDA context of about half a gigabyte


def check_device(requested: str) -> None:
    """Raise `UsageError` unless `requested` is ``cpu``, ``cuda`` or ``cuda:N``. This does not start CUDA."""
    if not re.fullmatch(r"cpu|cuda(:\d+)?", requested):
        raise UsageError(f"the device must be cpu, cuda or cuda:N, got {requested!r}")


def choose_device(requested: str, local_rank: int = 0) -> str:
    """Return the device of the process that is `local_rank`-th on its node: "cpu" or "cuda:N".

    For "cuda" the visible GPUs are assigned round-robin, which also works when Slurm shows each rank only its own.
    """
    check_device(requested)
    if requested == "cpu":
        return requested
    count = count_gpus()
    if not count:
        raise UsageError(f"device {requested} was requested, but no CUDA GPU is visible")
    index = int(requested.partition(":")[2] or local_rank % count)
    if index >= count:
        raise UsageError(f"device {requested} was requested, but only {count} GPUs are visible")
    return f"cuda:{index}"


@functools.cache
def count_gpus() -> int:
    """Count the GPUs that the CUDA driver shows this process. A child forked after this call cannot use them."""
    if (driver := _load_cuda_driver()) is None:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def is_cuda_initialized() -> bool:
    """Whether any library has started CUDA in this process. Importing torch does not, and neither does this call."""
    driver = _load_cuda_driver()
    return driver is not None and driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def _load_cuda_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def limit_threads() -> None:
    """Limit this process to one compute thread; other workers use the remaining cores."""
    os.environ["OMP_NUM_THREADS"] = "1"  # for the libraries that are not loaded yet
    threadpool_limits(1)
    if "torch" in sys.modules:  # its own copy of MKL is hidden from threadpoolctl
        sys.modules["torch"].set_num_threads(1)


def retain_freed_memory() -> None:
    """Stop glibc from returning each file's arrays to the system: faulting them in again takes a tenth of a run."""
    trim_threshold, mmap_threshold = -1, -3  # the options' numbers in malloc.h
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 256 << 20)
        mallopt(mmap_threshold, 32 << 20)


def choose_worker_count(device: str) -> int:
    """Return how many worker processes to fork; 1 means none."""
    mpi = sys.modules.get("mpi4py.MPI")
    if (mpi and mpi.Is_initialized()) or (device != "cpu" and is_cuda_initialized()):
        return 1  # neither survives a fork
    if multiprocessing.current_process().daemon:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if is_login_node():
        cores = min(cores, LOGIN_NODE_WORKERS)
    return cores if device == "cpu" else min(cores, CUDA_WORKERS)

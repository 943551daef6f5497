"""Applying one function to many files, on this machine's cores or on MPI ranks, so that each file fails alone."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from redrock_hooks.parallel.backends import Task, run_in_process, run_on_cores, run_on_ranks
from redrock_hooks.parallel.mpi import Comm
from redrock_hooks.parallel.progress import show_progress
from redrock_hooks.parallel.resources import check_device, choose_worker_count


@dataclass(frozen=True)
class TaskResult[T, R]:
    """An item's `value`, or else a one-line `error` that names the item."""

    item: T
    value: R | None
    error: str | None


def map_files[T, R](work: Callable[[Any, T], R], items: Sequence[T], **options: Any) -> list[TaskResult[T, R]]:
    """Return the results of `stream_files` in the order of `items`; on ranks other than 0, an empty list."""
    return [result for _, result in sorted(stream_files(work, items, **options), key=lambda pair: pair[0])]


def stream_files[T, R](
    work: Callable[[Any, T], R],
    items: Sequence[T],
    *,
    setup: Callable[[str], Any] = lambda device: None,
    costs: Sequence[float] | None = None,
    prefetch: Callable[[T], None] | None = None,
    device: str = "cpu",
    comm: Comm = None,
    label: str = "Working",
) -> Iterator[tuple[int, TaskResult[T, R]]]:
    """Call ``work(state, item)`` for each item. Under MPI all ranks must exhaust this, with the same items.

    Parameters
    ----------
    work : callable
        Its return value is pickled; the function need not be picklable. If it raises, that item alone fails.
    items : sequence
        Usually paths or `InputFiles`; ``str(item)`` names one in messages.
    setup : callable
        Returns a process's `state`, given its device. If it raises, the whole call does, on every rank.
    costs : sequence of float, optional
        The items' relative costs, such as file sizes, by which they are partitioned.
    prefetch : callable, optional
        Called in a thread with a process's next item while it works on the current one.
    device : str
        "cpu", "cuda" for a GPU by rank, or "cuda:N".
    comm : mpi4py communicator, optional
        With None, the work is distributed over this machine's cores.
    label : str
        Shown with the progress.

    Yields
    ------
    index : int
    result : TaskResult
        In order of completion; on ranks other than 0, nothing.
    """

    def process_items(state: Any, partition: list[T]) -> Iterator[R | Exception]:
        with ThreadPoolExecutor(1) as reader:
            for next_index, item in enumerate(partition, 1):
                futures = [reader.submit(prefetch, each) for each in partition[next_index : next_index + 1] if prefetch]
                try:
                    yield work(state, item)
                except Exception as error:
                    yield error
                for future in futures:
                    future.cancel()  # too late to help, if it has not started

    return stream_task(Task(process_items, items, setup, device, lambda: None), costs, comm, label)


def stream_task(task: Task, costs: Sequence[float] | None, comm: Comm, label: str) -> Iterator[tuple[int, TaskResult]]:
    """Like `stream_files`, for a task that gets each process's items together, the costliest first."""
    check_device(task.device)
    if not (items := task.items):
        return
    worker_count = comm.size if comm is not None else min(len(items), choose_worker_count(task.device))
    partitions = partition_by_cost([1.0] * len(items) if costs is None else costs, worker_count)
    if comm is not None:
        reports = run_on_ranks(task, partitions, comm)
    else:
        reports = run_on_cores(task, partitions) if worker_count > 1 else run_in_process(task, partitions[0])
    with closing(reports):  # so that no worker outlives an interrupt
        for index, value, error in show_progress(reports, len(items), label):
            yield index, TaskResult(items[index], value, error)


def partition_by_cost(costs: Sequence[float], worker_count: int) -> list[list[int]]:
    """Return each worker's indices into `costs`. The costliest remaining item goes to the least loaded worker."""
    partitions: list[list[int]] = [[] for _ in range(worker_count)]
    loads = [(0.0, 0, worker) for worker in range(worker_count)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, item_count, worker = loads[0]
        partitions[worker].append(index)
        heapq.heapreplace(loads, (load + costs[index], item_count + 1, worker))
    return partitions

"""Running a task's partitions in this process, in forked workers or on MPI ranks."""

import logging
import multiprocessing
import os
import signal
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, cast

from redrock_hooks.errors import InputError, UsageError, format_error
from redrock_hooks.parallel.mpi import Comm, get_local_rank, run_on_all_ranks, run_on_root
from redrock_hooks.parallel.resources import choose_device, limit_threads, retain_freed_memory

Report = tuple[int, Any, str | None]  # an item's index, its value, its error
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    """``process(state, items)`` yields a value or an exception for each item, in order.

    `on_start` is called in the main process when every worker is set up, before any item is processed.
    """

    process: Callable[[Any, list[Any]], Iterable[Any]]
    items: Sequence[Any]
    setup: Callable[[str], Any]
    device: str
    on_start: Callable[[], None]

    def set_up(self, local_rank: int) -> Any:
        return self.setup(choose_device(self.device, local_rank))

    def run(self, state: Any, partition: list[int]) -> Iterator[Report]:
        for index, value in zip(partition, self.process(state, [self.items[i] for i in partition]), strict=True):
            if isinstance(value, Exception):
                log.debug("%s failed", self.items[index], exc_info=value)
                prefix = "" if isinstance(value, InputError) else f"{self.items[index]}: "
                yield index, None, prefix + format_error(value)
            else:
                yield index, value, None


def run_in_process(task: Task, partition: list[int]) -> Generator[Report, None, None]:
    state = task.set_up(0)
    task.on_start()
    yield from task.run(state, partition)


def run_on_ranks(task: Task, partitions: list[list[int]], comm: Comm) -> Generator[Report, None, None]:
    """Rank 0 works too, and receives the other ranks' reports between its own items."""
    if "OMP_NUM_THREADS" not in os.environ:
        limit_threads()
    retain_freed_memory()
    local_rank = get_local_rank(comm)
    state = run_on_all_ranks(comm, lambda: task.set_up(local_rank))
    run_on_root(comm, task.on_start)
    channel, reports = comm.Dup(), task.run(state, partitions[comm.rank])
    if comm.rank:
        requests: list[Any] = []
        for report in reports:
            requests = [request for request in requests if not request.test()[0]] + [channel.isend(report, dest=0)]
        for request in requests:
            request.wait()
    else:
        pending_count = len(task.items) - len(partitions[0])
        for report in reports:
            yield report
            while channel.iprobe():
                pending_count -= 1
                yield channel.recv()
        for _ in range(pending_count):
            yield channel.recv()
    channel.Free()


def run_on_cores(task: Task, partitions: list[list[int]]) -> Generator[Report, None, None]:
    """Fork a worker for each partition.

    A worker may have several items in progress. So one that dies is replaced by one that processes them one at a time,
    and only an item that kills such a worker fails.
    """
    # On the CPU the workers inherit one state, and so share its imports. CUDA must start after the fork.
    state = task.set_up(0) if task.device == "cpu" else None
    workers: dict[Any, tuple[Any, int]] = {}
    serial_ranks: set[int] = set()

    def fork_worker(rank: int) -> Connection:
        connection, child_connection = multiprocessing.Pipe()
        groups = [[index] for index in partitions[rank]] if rank in serial_ranks else [partitions[rank]]
        arguments = task, state, rank, groups, child_connection, [connection, *workers]
        process = multiprocessing.get_context("fork").Process(target=_run_worker, args=arguments, daemon=True)
        process.start()
        child_connection.close()
        workers[connection] = process, rank
        return connection

    try:
        for connection in [fork_worker(rank) for rank in range(len(partitions))]:
            _wait_until_set_up(connection)
        task.on_start()
        for connection in workers:
            connection.send(None)
        while workers:
            connection = cast(Connection, wait(list(workers))[0])
            process, rank = workers[connection] = workers.pop(connection)  # move it to the back of the queue
            try:
                report = connection.recv()
            except (EOFError, OSError):
                process.join()
                del workers[connection]
                connection.close()
                if partitions[rank] and rank in serial_ranks:
                    index = partitions[rank].pop(0)
                    yield index, None, f"{task.items[index]}: its process died with status {process.exitcode}"
                if partitions[rank]:
                    serial_ranks.add(rank)
                    _wait_until_set_up(connection := fork_worker(rank))
                    connection.send(None)
                continue
            partitions[rank].pop(0)
            yield report
    finally:
        for connection, (process, _) in workers.items():
            process.kill()
            process.join()
            connection.close()


def _wait_until_set_up(connection: Connection) -> None:
    try:
        error = connection.recv()
    except (EOFError, OSError):
        error = UsageError("a worker process died while it loaded the plugins")
    if error:
        raise error


def _run_worker(
    task: Task, state: Any, rank: int, groups: list[list[int]], connection: Connection, inherited: list[Connection]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent terminates its workers
    for parent_connection in inherited:
        parent_connection.close()  # so that sending fails, and this worker stops, if the parent is killed
    limit_threads()
    retain_freed_memory()
    with suppress(ConnectionError, EOFError):
        try:
            state = state if task.device == "cpu" else task.set_up(rank)
        except Exception as error:
            connection.send(error if type(error) is InputError else UsageError(format_error(error)))
            return
        connection.send(None)
        connection.recv()  # the signal to start
        for group in groups:
            for report in task.run(state, group):
                connection.send(report)

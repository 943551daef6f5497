"""An exclusive lock on an output directory, which works on network file systems and after a kill.

Each run creates a lock file of its own, and then looks for other runs' files. `flock` tells at once whether their owner
is alive, but DVS does not support it and some Lustre mounts limit it to one node. So an owner also updates its file's
modification time, and a file from another node is stale when that heartbeat has stopped for `STALE_SECONDS`.
"""

import fcntl
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from redrock_hooks.errors import UsageError

LOCK_PREFIX = ".lock-"
HEARTBEAT_SECONDS, STALE_SECONDS = 2.0, 60.0
log = logging.getLogger(__name__)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold the lock on `directory`, or raise `UsageError`. Directories that this creates are removed again if empty."""
    created = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    own_path = directory / f"{LOCK_PREFIX}{uuid.uuid4().hex[:8]}-{os.getpid()}@{socket.gethostname()}"
    with ExitStack() as stack:
        stack.callback(_remove_empty_directories, created)
        stream = stack.enter_context(own_path.open("xb"))
        stack.callback(own_path.unlink, missing_ok=True)
        with suppress(OSError):
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)  # forked workers inherit it
        stopped = threading.Event()
        heartbeat = threading.Thread(target=_send_heartbeats, args=(stream.fileno(), stopped), daemon=True)
        heartbeat.start()
        stack.callback(heartbeat.join)
        stack.callback(stopped.set)
        for path in set(directory.glob(f"{LOCK_PREFIX}*")) - {own_path}:
            with suppress(FileNotFoundError):  # its owner has just finished
                if _is_held(path):
                    owner = path.name.split("-", 2)[-1]
                    raise UsageError(f"{directory} is being written by another run (process {owner})")
                path.unlink()
        yield


def _send_heartbeats(descriptor: int, stopped: threading.Event) -> None:
    while not stopped.wait(HEARTBEAT_SECONDS):
        with suppress(OSError):
            os.utime(descriptor)


def _is_held(path: Path) -> bool:
    with path.open("rb") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            pass  # flock is unsupported here
        else:
            if path.name.endswith(f"@{socket.gethostname()}"):
                return False
    last_heartbeat = _read_mtime(path)
    deadline = min(last_heartbeat, time.time()) + STALE_SECONDS
    if (remaining := deadline - time.time()) > 0:
        log.info("Waiting up to %.0f s to see whether the run that holds %s is alive", remaining, path)
    while time.time() < deadline:
        time.sleep(HEARTBEAT_SECONDS / 2)
        if _read_mtime(path) != last_heartbeat:
            return True
    return False


def _read_mtime(path: Path) -> float:
    with path.open("rb") as stream:  # opening bypasses a network client's attribute cache
        return os.fstat(stream.fileno()).st_mtime


def _remove_empty_directories(directories: list[Path]) -> None:
    with suppress(OSError):
        for directory in directories:
            directory.rmdir()

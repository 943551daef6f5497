import errno
import fcntl
import os
import signal
import subprocess
import sys

import pytest

from redrock_hooks.driver import lock
from redrock_hooks.errors import UsageError
from tests.redrock_hooks import fake_plugin


def test_a_second_run_is_rejected_until_the_first_is_killed(tmp_path):
    coadd, out = fake_plugin.write_pair(tmp_path / "in"), tmp_path / "out"
    command = [sys.executable, fake_plugin.__file__, coadd, out, "--fake-fail", "stop"]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            with pytest.raises(UsageError, match=f"being written by another run .process {process.pid}@"):
                fake_plugin.run(coadd, out)
            assert fake_plugin.run(coadd, out, dry_run=True).files[0].status == "to do"
        finally:
            process.send_signal(signal.SIGKILL)
    assert fake_plugin.run(coadd, out).files[0].status == "done"
    assert not list(out.glob(".*"))


@pytest.fixture
def without_flock(monkeypatch):
    """As on DVS, with a fast heartbeat."""

    def raise_unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.02)


def test_without_flock_a_heartbeat_holds_the_lock(tmp_path, without_flock):
    with lock.lock_directory(tmp_path), pytest.raises(UsageError, match="another run"), lock.lock_directory(tmp_path):
        pass
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mtime", [1, None, 2**32])  # long ago, now, and from a clock that is ahead
def test_the_lock_of_a_killed_run_on_another_node_expires(tmp_path, monkeypatch, without_flock, mtime):
    monkeypatch.setattr(lock, "STALE_SECONDS", 0.1)
    (stale := tmp_path / ".lock-0-1@other-node").touch()
    os.utime(stale, mtime and (mtime, mtime))
    with lock.lock_directory(tmp_path):
        assert not stale.exists()

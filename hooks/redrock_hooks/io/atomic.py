"""Writing a file so that its final name never holds a partial one."""

import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL_PREFIX = ".partial-"


@contextmanager
def atomic_path(path: Path, suffix: str | None = None) -> Iterator[Path]:
    """Yield an unused name beside `path`, and rename it to `path` if the block succeeds.

    By default the name keeps the suffix, from which writers choose the format, but never the stem: DESI's chain globs
    for ``redrock*.fits``. An OSError in writing is raised again with `path` as its file name.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _make_partial_path(path, path.suffix if suffix is None else suffix)
    try:
        with _name_write_errors(path, partial):
            yield partial
            if not partial.is_symlink():
                with partial.open("rb") as stream:
                    os.fsync(stream.fileno())  # a network file system may report an exceeded quota only here
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    """Write `data` to `path`, or raise an OSError that names `path` and leave it unchanged."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_files({path: data})


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write several files into existing directories under temporary names, then rename them in order."""
    partials = {path: _make_partial_path(path, "") for path in contents}
    try:
        for path, partial in partials.items():
            with _name_write_errors(path, partial), partial.open("xb") as stream:
                stream.write(contents[path])
                stream.flush()
                os.fsync(stream.fileno())
        for path, partial in list(partials.items()):
            with _name_write_errors(path, partial):
                partial.replace(path)
            del partials[path]
    finally:
        for partial in partials.values():
            with suppress(OSError):
                partial.unlink()


def _make_partial_path(path: Path, suffix: str) -> Path:
    return path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}{suffix}")


@contextmanager
def _name_write_errors(path: Path, partial: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.filename not in (None, partial, str(partial)):
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def remove_partials(directory: Path, names: Iterable[str], before: float) -> None:
    """Delete the partial files, among `names` in `directory`, that killed processes left before the Unix time."""
    for partial in (directory / name for name in names if name.startswith(PARTIAL_PREFIX)):
        with suppress(OSError):
            if partial.lstat().st_mtime < before:
                partial.unlink()

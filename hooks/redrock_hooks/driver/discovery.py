"""Finding the coadds of a production. This runs on one process, so it makes one path lookup per directory."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from redrock_hooks.errors import UsageError
from redrock_hooks.io.paths import find_related_file, replace_prefix

# The trees that hold coadds, and how many directories lie between each and its files.
TREES = {"healpix": 4, "spectra": 4, "tiles": 3}
_FITS_NAME = re.compile(r"(?P<coadd>coadd-)?.*\.fits(\.gz)?")


@dataclass(frozen=True)
class InputFiles:
    """A coadd, its redrock file if it has one, and the relative directory in which a mirror of the tree holds them."""

    coadd: Path
    redrock: Path | None
    directory: Path

    def __str__(self) -> str:
        return str(self.coadd)


def make_absolute(path: str | Path) -> Path:
    """Return an absolute path in which links stay unresolved, since related files lie beside the link."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def find_coadds(inputs: Iterable[str | Path], exclude: Path | None = None) -> list[InputFiles]:
    """Return the coadds among `inputs`, files or directories, each once. The directory `exclude` is not searched.

    A file that is missing or a directory that cannot be listed is returned too, so that it fails when it is read.
    """
    found: dict[Path, InputFiles] = {}
    excluded = {exclude.resolve()} if exclude else set()
    for path in map(make_absolute, inputs):
        if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises in an unreadable directory)
            if path.name.startswith("redrock-"):
                raise UsageError(f"{path} is Redrock's output: name only the coadd, beside which it is found")
            found.setdefault(path, InputFiles(path, find_related_file(path, "redrock"), Path()))
            continue
        pairs = sorted(_walk_coadds(path, excluded), key=lambda pair: pair[0])
        if not pairs:
            raise UsageError(f"{path} holds no coadd-*.fits")
        for coadd, redrock in pairs:
            found.setdefault(coadd, InputFiles(coadd, redrock, _get_mirror_directory(coadd, path)))
    return list(found.values())


def _walk_coadds(root: Path, excluded: set[Path]) -> Iterator[tuple[Path, Path | None]]:
    """Yield each coadd and its redrock file, following linked directories."""
    pending = [(root, root.resolve())]
    visited = excluded - {pending[0][1]}
    while pending:
        directory, resolved = pending.pop()
        if resolved in visited:
            continue
        visited.add(resolved)
        try:
            entries = {entry.name: entry for entry in os.scandir(directory)}
            # The listing has each entry's type, but that of a link's target takes a lookup.
            subdirectories = {name for name in entries if not _FITS_NAME.fullmatch(name) and entries[name].is_dir()}
        except OSError:
            yield directory, None
            continue
        # The rest of a production, such as exposures/ and preproc/, has millions of files and no coadd.
        is_production = directory == root or not subdirectories.isdisjoint(["exposures", "preproc"])
        for name in sorted((is_production and TREES.keys() & subdirectories) or subdirectories, reverse=True):
            child = resolved / name
            pending.append((directory / name, child.resolve() if entries[name].is_symlink() else child))
        for name in entries:
            match = _FITS_NAME.fullmatch(name)
            if match and match["coadd"] and not (name.endswith(".gz") and name[:-3] in entries):
                redrock = replace_prefix(directory / name, "redrock")
                redrock_paths = (directory / found for found in (redrock, f"{redrock}.gz") if found in entries)
                yield directory / name, next(redrock_paths, None)


def _get_mirror_directory(coadd: Path, root: Path) -> Path:
    """Return the directory relative to `root`, or to the production if `root` is inside one of its trees."""
    parts, below_root = coadd.parent.parts, len(coadd.parent.parts) - len(root.parts)
    for tree, depth in TREES.items():
        if below_root <= depth < len(parts) and parts[-depth - 1] == tree and parts[-1].isdigit():
            return Path(*parts[-depth - 1 :])
    return Path(*parts[len(root.parts) :])

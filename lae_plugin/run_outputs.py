"""Finding a run's sidecars, and checking that they make one whole run."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lae_plugin.sidecar import read_sidecar
from redrock_hooks.driver import summary
from redrock_hooks.driver.lock import LOCK_PREFIX
from redrock_hooks.driver.manifest import Manifest, read_manifest
from redrock_hooks.errors import InputError, format_error
from redrock_hooks.io.hdus import open_hdus
from redrock_hooks.io.paths import get_label, match_label, replace_prefix
from redrock_hooks.io.sidecar import find_changed_coadds, parse_coadd_paths

# The sidecar keywords in which the files of one run agree.
SETTING_KEYWORDS = "MODELSUM", "THRESH", "RATE", "DELTA_V", "SELECT", "ZMIN", "ZMAX", "PRIORSUM"
SOURCE_KEYWORDS = "COADD", "COADDID", "STAMP"
PROBLEMS_SHOWN = 10
Headers = dict[Path, dict[str, Any]]
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunOutputs:
    """A run's sidecars.

    Attributes
    ----------
    sidecar_paths : list of Path
        Sorted. Corrupt sidecars, those whose coadd has changed, and the older of two for one coadd are left out.
    problems : list of str
        Why the run is partial or mixed; each names a file. Empty for a whole run.
    """

    sidecar_paths: list[Path]
    problems: list[str]


def find_run_outputs(outdir: str | Path, allow_partial: bool = False) -> RunOutputs:
    """Find the sidecars of a run, following linked directories.

    Parameters
    ----------
    outdir : path
        The output directory of ``rrlae run`` or a part of it, a tree fitted with ``rrdesi --plugins lae``, or one
        sidecar.
    allow_partial : bool
        Return and log the problems of a partial or mixed run, instead of raising them.

    Returns
    -------
    RunOutputs

    Raises
    ------
    InputError
        There is no usable sidecar; or, without `allow_partial`, a file failed or is missing, the run was killed or is
        still running, a directory is unreadable, a coadd has changed or occurs twice, or the settings differ.
    """
    outdir = Path(outdir)
    if not outdir.exists():
        raise InputError(f"{outdir}: no such directory")
    tree = _list_tree(outdir) if outdir.is_dir() else _Tree(sidecars=[outdir])
    headers, problems = _read_headers(tree.sidecars)
    if outdir.is_dir():
        problems += [*tree.errors, *_find_missing_outputs(tree, headers)]
    problems += [*_drop_stale_sidecars(headers), *_drop_duplicates(headers), *_compare_settings(headers)]

    listing = "".join(f"\n  {problem}" for problem in problems[:PROBLEMS_SHOWN])
    if len(problems) > PROBLEMS_SHOWN:
        listing += f"\n  ... and {len(problems) - PROBLEMS_SHOWN:,} more"
    if not headers and problems:
        raise InputError(f"{outdir}: has no usable lae-*.fits file:{listing}")
    if not headers:
        raise InputError(f"{outdir}: holds no lae-*.fits files; give the output directory of `rrlae run`")
    if problems and not allow_partial:
        raise InputError(f"{outdir}: is a partial or mixed run; complete it, or pass --allow-partial:{listing}")
    if problems:
        log.warning("%s is a partial or mixed run:%s", outdir, listing)
    return RunOutputs(list(headers), problems)


@dataclass
class _Tree:
    """The relevant files under a directory. `entry_points` are the directory itself and the linked directories."""

    sidecars: list[Path] = field(default_factory=list)
    redrock_files: list[Path] = field(default_factory=list)
    run_directories: list[Path] = field(default_factory=list)
    entry_points: list[Path] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def _list_tree(root: Path) -> _Tree:
    tree, visited = _Tree(), set()

    def record_error(error: OSError) -> None:
        tree.errors.append(format_error(error))

    for name, directories, files in os.walk(root, onerror=record_error, followlinks=True):
        directory, status = Path(name), Path(name).stat()
        if (status.st_dev, status.st_ino) in visited:
            directories.clear()
            continue
        visited.add((status.st_dev, status.st_ino))
        directories.sort()
        if directory == root or directory.is_symlink():
            tree.entry_points.append(directory)
        if any(file == summary.NAME or file.startswith(LOCK_PREFIX) for file in files):
            tree.run_directories.append(directory)
        tree.sidecars += [directory / file for file in files if file.startswith("lae-") and file.endswith(".fits")]
        tree.redrock_files += [directory / file for file in files if file.startswith("redrock-")]
    return tree


def _read_headers(paths: list[Path]) -> tuple[Headers, list[str]]:
    """Return the sidecars' headers and read errors. Users' own tables, such as lae-catalog.fits, are ignored."""
    headers, errors = {}, []
    for path in sorted(paths):
        try:
            with open_hdus(path) as file:
                if table := file.named.get("LAE"):
                    headers[path] = {key: table.header.get(key) for key in (*SETTING_KEYWORDS, *SOURCE_KEYWORDS)}
                elif len(file.hdus) == 1 or "LAEVER" in file.hdus[0].header:
                    raise InputError(f"{path}: has no table LAE")
        except InputError as error:
            errors.append(str(error))
    return headers, errors


def _find_missing_outputs(tree: _Tree, headers: Headers) -> Iterator[str]:
    """Check each run that lies in the tree or contains a part of it."""
    parts = [(directory, directory, Path()) for directory in tree.run_directories]
    for directory in tree.entry_points:
        real = directory.resolve()
        if parent := next((parent for parent in real.parents if os.path.isfile(parent / summary.NAME)), None):  # noqa: PTH113
            parts.append((directory, parent, real.relative_to(parent)))
    summarized, problems = set(), []
    for directory, run_directory, subdirectory in parts:
        problems += [
            f"{run_directory}: a run is still writing it, or was killed ({path.name})"
            for path in run_directory.glob(f"{LOCK_PREFIX}*")
        ]
        with suppress(InputError, OSError):  # another program's summary.json
            manifest, settings = read_manifest(run_directory / summary.NAME)
            if "lae" in settings:
                summarized.add(directory)
                problems += _check_manifest(manifest, run_directory, subdirectory)
    yield from dict.fromkeys(problems)

    unsummarized = [path for path in headers if summarized.isdisjoint(path.parents)]
    if from_run := [path for path in unsummarized if headers[path]["STAMP"]]:
        yield f"{from_run[0]}: its run has no readable {summary.NAME}, so it may have been killed"
    elif unsummarized:  # where a plugin fails, rrdesi leaves Redrock's own file
        labels = {get_label(path) for path in tree.sidecars}
        for path in tree.redrock_files:
            if match_label(path) and get_label(path) not in labels and summarized.isdisjoint(path.parents):
                yield f"{path}: has no lae-*.fits file"


def _check_manifest(manifest: Manifest, run_directory: Path, subdirectory: Path) -> list[str]:
    problems, complete = {}, set()
    for key, (coadd, status, error) in manifest.items():
        # A failure of format 1, or of a coadd that was named alone, is keyed by file name only.
        if Path(key).is_relative_to(subdirectory) or (status != "done" and f"/{subdirectory}/" in coadd):
            sidecar = run_directory / Path(key).with_name(replace_prefix(Path(key), "lae"))
            if status != "done":
                problems[coadd] = f"failed: {error}" if error else f"{coadd}: the run was interrupted before it"
            elif os.path.exists(sidecar):  # noqa: PTH110 (Path.exists raises in an unreadable directory)
                complete.add(coadd)
            elif os.path.exists(coadd):  # noqa: PTH110
                problems[coadd] = f"{sidecar}: is missing"
    return [problem for coadd, problem in problems.items() if coadd not in complete]


def _drop_stale_sidecars(headers: Headers) -> Iterator[str]:
    for path, header in list(headers.items()):
        if changed := find_changed_coadds(path, header):
            del headers[path]
            yield f"{changed[0]}: has changed since {path} was written"


def _drop_duplicates(headers: Headers) -> Iterator[str]:
    """Of sidecars that share a coadd's name and a TARGETID, keep the newest. `rrdesi` may fit a coadd in parts."""
    by_coadd = defaultdict(list)
    for path, header in headers.items():
        for label in {get_label(name) for name in ([path] if match_label(path) else parse_coadd_paths(header))}:
            by_coadd[label].append(path)
    for label, paths in by_coadd.items():
        newer: dict[Path, np.ndarray] = {}
        for path in sorted(headers.keys() & paths if label and paths[1:] else [], key=os.path.getmtime, reverse=True):
            targetids = read_sidecar(path).table["TARGETID"]
            if twin := next((other for other in newer if np.isin(targetids, newer[other]).any()), None):
                del headers[path]
                yield f"{path} and {twin} describe the same coadd; delete one"
            else:
                newer[path] = targetids


def _compare_settings(headers: Headers) -> Iterator[str]:
    for keyword in SETTING_KEYWORDS:
        examples: dict[Any, Path] = {}
        for path, header in headers.items():
            value = None if header[keyword] == "" else header[keyword]
            if keyword == "PRIORSUM" and value and not header["STAMP"]:
                value = "any"  # each call of rrdesi may have its own file of priors
            examples.setdefault(value, path)
        if len(examples) > 1:
            (first, first_path), (second, second_path), *_ = examples.items()
            yield f"mixed settings: {keyword} is {first} in {first_path} and {second} in {second_path}"

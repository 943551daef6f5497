"""Cached path lookups. On Lustre and DVS each is a network round trip, and `Path.resolve` makes one per level."""

import functools
import os
from collections.abc import Set
from pathlib import Path

from redrock_hooks.io.paths import find_related_file, replace_prefix

CACHE_SIZE = 4096


class Lookups:
    """The lookups of one process during one run. All paths are absolute."""

    def __init__(self) -> None:
        self._get_link_flags = functools.lru_cache(CACHE_SIZE)(_read_link_flags)
        self.resolve = functools.lru_cache(CACHE_SIZE)(self._resolve)

    def find_related_file(self, path: Path, prefix: str) -> Path | None:
        """Like `paths.find_related_file`, from one listing of the directory."""
        try:
            names, name = self.list_names(path.parent), replace_prefix(path, prefix)
        except PermissionError:  # its files may still be readable
            return find_related_file(path, prefix)
        return next((path.with_name(found) for found in (name, f"{name}.gz") if found in names), None)

    def list_names(self, directory: Path) -> Set[str]:
        """Return the names in a directory, or none if it does not exist."""
        return self._get_link_flags(directory).keys()

    def is_link(self, path: Path) -> bool:
        """Like `Path.is_symlink`, from one listing of the directory."""
        try:
            return self._get_link_flags(path.parent).get(path.name, False)
        except PermissionError:
            return path.is_symlink()

    def resolve_entry(self, path: Path) -> Path:
        """Like `resolve`, for a file in a directory that is listed anyway."""
        return self.resolve(path) if self.is_link(path) else self.resolve(path.parent) / path.name

    def _resolve(self, path: Path) -> Path:
        if path == path.parent:
            return path
        parent = self.resolve(path.parent)
        if path.name == "..":
            return parent.parent
        try:
            target = (parent / path.name).readlink()
        except OSError:  # not a link, or absent
            return parent / path.name
        return self.resolve(parent / target)


def _read_link_flags(directory: Path) -> dict[str, bool]:
    try:
        return {entry.name: entry.is_symlink() for entry in os.scandir(directory)}
    except FileNotFoundError:
        return {}

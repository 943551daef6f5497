"""The manifest: the status of every file that any run was asked to write into an output directory.

It is the key "manifest" of ``summary.json``, whose other keys describe the latest run only. A run saves it before its
first output, so the files that a killed run did not finish stay "to do".
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from redrock_hooks.driver.summary import FORMAT
from redrock_hooks.errors import InputError


class ManifestEntry(NamedTuple):
    """A coadd's absolute path, its status ("done", "failed" or "to do"), and the error if it failed."""

    coadd: str
    status: str
    error: str = ""


Manifest = dict[str, ManifestEntry]
"""Entries by the path of the coadd's link, relative to the output directory and without ".gz"."""


def read_manifest(path: Path) -> tuple[Manifest, dict[str, Any]]:
    """Return the manifest in a ``summary.json``, and the latest run's settings by plugin name.

    Raises OSError if the file cannot be read, and `InputError` if no run wrote it.
    """
    try:
        summary = json.loads(path.read_bytes())
        if summary["format"] > FORMAT:
            raise InputError(f"{path}: has format {summary['format']}; this version reads 1 to {FORMAT}")
        if summary["format"] > 1:
            manifest = {key: ManifestEntry(*entry) for key, entry in summary["manifest"].items()}
        else:  # format 1 does not record where the outputs went
            failed = [file for file in summary["files"] if file["status"] == "failed"]
            manifest = {
                Path(file["coadd"]).name: ManifestEntry(file["coadd"], "failed", file["reason"]) for file in failed
            }
        return manifest, dict(summary["settings"])
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: is not the summary of a run") from error


def remove_obsolete_entries(manifest: Manifest, inputs: set[Path], unselected: set[str]) -> Manifest:
    """Return the entries that outlive a run on `inputs`, in which the coadds `unselected` did not pass the filters.

    An earlier failure is obsolete if this run covers its path, or if the path no longer exists.
    """

    def is_obsolete(coadd: Path) -> bool:
        if not inputs.isdisjoint([coadd, *coadd.parents]):
            return str(coadd) not in unselected
        try:
            coadd.lstat()
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return False

    return {
        key: entry for key, entry in manifest.items() if entry.status == "done" or not is_obsolete(Path(entry.coadd))
    }

"""The status of each file of a production run."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT = 2
NAME = "summary.json"
FAILURES_SHOWN = 20


@dataclass(frozen=True)
class FileReport:
    """One coadd's status. Only a dry run or an interrupted one leaves a file "to do"."""

    coadd: str
    status: Literal["done", "skipped", "failed", "to do"]
    reason: str = ""
    counts: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class RunSummary:
    """A run's files, each plugin's settings, and the seconds from the search for files to the last one written."""

    files: list[FileReport]
    settings: dict[str, dict[str, Any]]
    seconds: float

    @property
    def failed(self) -> list[FileReport]:
        return [file for file in self.files if file.status == "failed"]

    @property
    def counts(self) -> dict[str, int]:
        """The spectra and the plugins' counts, over the files that this run processed."""
        total: Counter[str] = Counter()
        for file in self.files:
            total.update(file.counts)
        return dict(total)

    def to_json(self, manifest: Mapping[str, Any] | None = None) -> str:
        statuses = {"done": 0, "skipped": 0, "failed": 0} | Counter(file.status for file in self.files)
        run = {"files": [vars(file) for file in self.files], "settings": self.settings, "seconds": self.seconds}
        summary = {"format": FORMAT, **statuses, "counts": self.counts, **run, "manifest": manifest or {}}
        return json.dumps(summary, indent=1, default=str)

    def __str__(self) -> str:
        lines = [f"failed: {file.reason}" for file in self.failed[:FAILURES_SHOWN]]
        if len(self.failed) > FAILURES_SHOWN:
            lines.append(f"... and {len(self.failed) - FAILURES_SHOWN} more")
        statuses = Counter((file.status, "" if file.status == "failed" else file.reason) for file in self.files)
        for (status, reason), count in sorted(statuses.items()):
            lines.append(f"{count:,} {'file' if count == 1 else 'files'} {status}" + (f": {reason}" if reason else ""))
        if self.counts:
            found = ", ".join(f"{count:,} {name}" for name, count in self.counts.items())
            lines.append(f"{found} in {self.seconds:.1f} s")
        return "\n".join(lines)

"""Progress reporting: a bar on a terminal, plain log lines in a batch job."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator

LOG_INTERVAL_SECONDS = 10.0
log = logging.getLogger(__name__)


def show_progress[T](results: Iterable[T], total: int, label: str) -> Iterator[T]:
    """Yield from `results`, and show how many of `total` files are complete."""
    if total > 1 and sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        from rich.console import Console
        from rich.progress import track

        # Without auto_refresh there is no thread, which would be unsafe when the workers fork.
        yield from track(results, label, total, auto_refresh=False, console=Console(stderr=True), transient=True)
        return
    start = logged_at = time.monotonic()
    for count, item in enumerate(results, 1):
        if (now := time.monotonic()) - logged_at >= LOG_INTERVAL_SECONDS:
            logged_at, seconds_left = now, (now - start) / count * (total - count)
            log.info("%s: %d of %d files, about %.0f s left", label, count, total, seconds_left)
        yield item

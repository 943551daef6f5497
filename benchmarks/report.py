"""`rrlae demo`, `rrlae report` and `plot_spectrum`, and the page of 20,000 cards in headless Chromium."""

import json
import math
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import harness
from harness import Row

import lae_plugin

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "report"))
from browser import launch_chromium

CARD_COUNT = 20_000
KEY_PRESS_COUNT = 40
STARTUP_MS = 3000  # Chromium is still initializing when launch returns; exclude that from the page's time
RUN_PREFIX = "const RUN = "


def measure(scratch: Path) -> Iterator[Row]:
    """The large production is hard links to the small one's file.

    So its coadds come from the page cache, and its composites, which take each target once, are the small run's. As
    many distinct targets add about the time that science.py measures for `rrlae stack`.
    """
    yield Row("`rrlae demo`", harness.run("rrlae", "demo", "-o", scratch / "demo").cost)
    small = harness.simulate_production(scratch / "small", 1, "--rate", 0.9)
    yield from _measure_report(small)
    file_count = math.ceil(CARD_COUNT / len(_read_page_data(small)["columns"]["TARGETID"]))
    large = harness.replicate_production(small, scratch / "large", file_count)
    yield from _measure_report(large)
    yield from _measure_page(large)


def _get_report_directory(production: Path) -> Path:
    return production.with_name(f"{production.name}-report")


def _read_page_data(production: Path) -> dict:
    script = (_get_report_directory(production) / "rrlae-page/run.js").read_text()
    return json.loads(script.removeprefix(RUN_PREFIX).removesuffix(";\n"))


def _measure_report(production: Path) -> Iterator[Row]:
    outdir, directory = production.with_name(f"{production.name}-run"), _get_report_directory(production)
    harness.run("rrlae", "run", production, "-o", outdir)
    usage = harness.run("rrlae", "report", outdir, "-o", directory)
    size, data = sum(path.stat().st_size for path in directory.rglob("*")) / 1e6, _read_page_data(production)
    targetids = data["columns"]["TARGETID"]
    yield Row(
        f"`rrlae report`, {len(targetids):,} cards without Redrock's models", f"{usage.cost}, {size:.0f} MB written"
    )
    for _ in range(2):  # the first call imports the libraries
        start = time.perf_counter()
        lae_plugin.plot_spectrum(outdir, targetids[0]).savefig(directory / "target.png")
    yield Row(f"`plot_spectrum` to a PNG, from {len(data['files'])} sidecars", f"{time.perf_counter() - start:.1f} s")


def _measure_page(production: Path) -> Iterator[Row]:
    """Each card first gets a TARGETID of its own, as the page's work grows with the number of targets."""
    data, directory = _read_page_data(production), _get_report_directory(production)
    count = len(data["columns"]["TARGETID"])
    data["columns"]["TARGETID"] = [str(39627000000000000 + index) for index in range(count)]
    (directory / "rrlae-page/run.js").write_text(f"{RUN_PREFIX}{json.dumps(data)};\n")
    with launch_chromium() as browser:
        page = browser.new_page(viewport={"width": 1440, "height": 860})
        page.wait_for_timeout(STARTUP_MS)

        def time_action(action, *arguments) -> float:
            start = time.perf_counter()
            action(*arguments)
            page.wait_for_function("$('card').ariaBusy === 'false'")
            return time.perf_counter() - start

        opening = time_action(page.goto, (directory / "index.html").as_uri())
        yield Row(f"Opening the page of {count:,} cards, until the first is drawn", f"{opening:.2f} s")
        yield Row("Sorting them", f"{time_action(page.select_option, '[name=sort]', 'shuffleKey'):.2f} s")
        page.evaluate("CARDS.forEach((card) => store.setLabel(card.TARGETID, { grade: '2', z: card.Z_LYA }))")
        yield Row("Opening it with every card graded", f"{time_action(page.reload):.2f} s")
        grading = statistics.median(time_action(page.keyboard.press, "1") for _ in range(KEY_PRESS_COUNT))
        yield Row(f"From a grade to the next card, shuffled (median of {KEY_PRESS_COUNT})", f"{1000 * grading:.0f} ms")


if __name__ == "__main__":
    harness.main(measure)

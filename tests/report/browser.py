"""Headless Chromium and a grader's actions in it, for the tests and the benchmark."""

import csv
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium")
OFFLINE_FLAGS = "--disable-background-networking --disable-component-update --disable-sync --disable-quic"
# Only Redrock's model is orange.
COUNT_REDROCK_PIXELS = """(() => {
  const canvas = document.getElementById("spectrum");
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.filter((red, i) => i % 4 === 0 && red - data[i + 2] > 100 && data[i + 3] > 100).length;
})()"""


@contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_FLAGS.split())


def get_shown_targetid(page):
    """The TARGETID of the card, once its spectrum is drawn."""
    page.wait_for_selector("#card[aria-busy=false]")
    return int(page.inner_text("#targetid"))


def open_page(page, index, targetid=None):
    page.goto(index.as_uri() + (f"#targetid={targetid}" if targetid else ""))
    return get_shown_targetid(page)


def set_filter(page, name, value):
    page.fill(f"[name={name}]", str(value))
    page.keyboard.press("Enter")


def export_grades(page, path):
    with page.expect_download() as download:
        page.click("#export")
    download.value.save_as(path)
    return path


def export_rows(page, path):
    """The exported cells after TARGETID, by TARGETID."""
    with export_grades(page, path).open(encoding="utf-8", newline="") as stream:
        header, *rows = csv.reader(stream)
    assert header == ["TARGETID", "GRADE", "Z_LYA", "Z_CORRECTED", "TRUE_CLASS", "COMMENT"]
    return {int(targetid): cells for targetid, *cells in rows}


def import_text(page, text, encoding="utf-8"):
    """Import a file with this content, and return the notice."""
    page.keyboard.press("Escape")
    page.set_input_files("#import-file", {"name": "in.csv", "mimeType": "text/csv", "buffer": text.encode(encoding)})
    return page.wait_for_selector("#notice").inner_text()

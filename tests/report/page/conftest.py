import os

import fitsio
import pytest

from lae_plugin.demo.templates import write_stub_templates
from lae_plugin.report import write_report
from lae_plugin.report.figures import write
from tests.report.browser import CHROMIUM, launch_chromium
from tests.report.sample_run import TEMPLATE_CARDS, write_sample_run
from tests.support.files import write_truth_run


@pytest.fixture(scope="module", autouse=True)
def no_figures():
    """The figures take most of a small report's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(write, "FIGURES", [])
        yield


@pytest.fixture(scope="module")
def index(tmp_path_factory, no_figures):
    """The page of the sample run."""
    directory = tmp_path_factory.mktemp("page")
    return write_report(write_sample_run(directory), directory / "report")


@pytest.fixture
def write_fitted_run(simulated, tmp_path, monkeypatch):
    """Write a run of two detections that Redrock fitted as [O II] emitters at z = 0.3, but for the changes given."""
    monkeypatch.setenv("RR_TEMPLATE_DIR", str(write_stub_templates(tmp_path / "templates")))
    write_truth_run(*simulated, tmp_path / "run", limit=2)

    def write_fits(header=TEMPLATE_CARDS, **changes):
        with fitsio.FITS(tmp_path / "run/redrock-x.fits", "rw") as hdus:
            hdus[0].write_keys(header)
            rows = hdus["REDSHIFTS"].read()
            fit = {"Z": 0.3, "SPECTYPE": "GALAXY", "SUBTYPE": "", "COEFF": [2, 0, 30, *[0] * 7]}
            for name, value in (fit | changes).items():
                rows[name] = value
            hdus["REDSHIFTS"].write(rows)
        return tmp_path / "run"

    return write_fits


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with launch_chromium() as instance:
        yield instance


@pytest.fixture
def page(browser):
    """A tab with empty storage and no network, in which no script may fail and only files may be requested."""
    with browser.new_context(offline=True, viewport={"width": 1280, "height": 720}) as context:
        errors = []
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("request", lambda request: request.url.startswith(("file:", "blob:")) or errors.append(request.url))
        yield context.new_page()
        assert not errors

"""The page opened from disk in Firefox, where it and the package marionette_driver are installed."""

import shutil

import pytest

from lae_plugin.report import write_report
from tests.report.browser import COUNT_REDROCK_PIXELS

marionette_driver = pytest.importorskip("marionette_driver")
OFFLINE_PREFERENCES = {
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
}
TIMEOUT_SECONDS = 60


@pytest.fixture
def firefox(tmp_path):
    if not (executable := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("firefox is not on PATH")
    downloads = {"browser.download.folderList": 2, "browser.download.dir": str(tmp_path)}
    options = {"prefs": OFFLINE_PREFERENCES | downloads, "gecko_log": str(tmp_path / "firefox.log")}
    session = marionette_driver.marionette.Marionette(bin=executable, headless=True, port=0, **options)
    try:
        session.start_session()
        session.set_window_rect(width=1280, height=760)
        yield session
    finally:
        session.cleanup()


def test_grading_links_export_and_import_work_in_firefox(firefox, write_fitted_run, tmp_path):
    def evaluate(expression):
        return firefox.execute_script("return window.eval(arguments[0])", [expression], sandbox=None)

    def wait_until(condition):
        return marionette_driver.Wait(firefox, TIMEOUT_SECONDS).until(lambda _: condition())

    def wait_for_card(targetid):
        wait_until(lambda: evaluate("$('card').ariaBusy === 'false' && $('targetid').textContent") == targetid)

    def type_keys(keys):
        firefox.actions.sequence("key", "keyboard").send_keys(keys.replace("\n", "\ue006")).perform()

    outdir = write_fitted_run(COEFF=[0, 0, 30, *[0] * 7])
    firefox.navigate((index := write_report(outdir, tmp_path / "report")).as_uri())
    first, second = evaluate("list.cards.map((card) => card.TARGETID)")
    wait_for_card(first)
    assert evaluate(COUNT_REDROCK_PIXELS) > 50
    type_keys("?0?z3.1\nc=1+1 é\n2")
    wait_for_card(second)
    button = firefox.find_element("css selector", "button[data-grade='0']")
    firefox.actions.sequence("pointer", "mouse", {"pointerType": "mouse"}).click(button).click().perform()
    type_keys(" \n1")

    write_report(outdir, index.parent)
    firefox.navigate(f"{index.as_uri()}#targetid={first}")
    wait_for_card(first)
    firefox.refresh()
    wait_for_card(first)
    assert firefox.title.startswith(first) and evaluate("$('unexported').textContent") == "2 not exported"
    type_keys("e")
    path = tmp_path / "grades.csv"
    rows = wait_until(lambda: path.exists() and path.read_text("utf-8").splitlines()[1:])
    assert set(rows) == {f'{first},2,3.1,True,,"\'=1+1 é"', f"{second},0,,False,,"}

    evaluate("localStorage.clear()")
    firefox.refresh()
    evaluate("$('import-file').hidden = false")  # Marionette types only into visible inputs
    firefox.find_element("id", "import-file").send_keys(str(path))
    wait_until(lambda: evaluate("$('notice').textContent").startswith("Imported: 2."))
    assert evaluate("$('comment').value") == "=1+1 é"
    firefox.find_element("id", "show-figures").click()
    firefox.refresh()
    assert evaluate("document.activeElement.id") == "figures"

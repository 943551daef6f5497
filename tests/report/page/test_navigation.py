"""Links, reloads, the filters and the tabs."""

import pytest
from playwright.sync_api import expect

from lae_plugin.report import write_report
from tests.report.browser import export_rows, get_shown_targetid, open_page, set_filter
from tests.report.sample_run import (
    AGN,
    CARD_COUNT,
    DETECTION_COUNT,
    HIGH_Z,
    KEPT,
    NEAR_MISS,
    NO_CARD,
    ROW_COUNT,
    TARGETIDS,
    Z_LYA,
    write_sample_run,
)


def list_targetids(page):
    return page.evaluate("list.cards.map((card) => card.TARGETID).join(' ')").split()


def test_a_copied_link_names_only_the_target_and_opens_it_for_a_colleague_and_in_a_rerun(page, index, tmp_path):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    open_page(page, index)
    page.select_option("[name=grade]", "none")
    page.keyboard.type("22")
    page.click("#copy-link")
    expect(page.locator("#notice")).to_contain_text("Copied")
    link = page.evaluate("navigator.clipboard.readText()")
    assert link == page.url == f"{index.as_uri()}#targetid={TARGETIDS[2]}"
    assert page.title().startswith(f"{TARGETIDS[2]} · ")
    rerun = write_report(write_sample_run(tmp_path, SNR=range(ROW_COUNT)), tmp_path / "report")
    for report in index, rerun:
        tab = page.context.new_page()
        assert open_page(tab, report, TARGETIDS[2]) == TARGETIDS[2]
        expect(tab.locator("[name=grade]")).to_have_value("")
    set_filter(tab, "search", link.replace(str(TARGETIDS[2]), str(TARGETIDS[9])))
    assert get_shown_targetid(tab) == TARGETIDS[9]


def test_a_link_pasted_into_an_open_tab_shows_its_card_whatever_the_filters_and_the_tab(page, index, tmp_path):
    open_page(page, index)
    page.select_option("[name=group]", "AGN")
    page.click("#show-figures")
    page.goto(f"{index.as_uri()}#targetid={TARGETIDS[NEAR_MISS]}")
    expect(page.locator("#targetid")).to_have_text(str(TARGETIDS[NEAR_MISS]))
    expect(page.locator("#notice")).to_contain_text("the filters exclude it")
    page.keyboard.type("2")
    assert list(export_rows(page, tmp_path / "grades.csv")) == [TARGETIDS[NEAR_MISS]]


@pytest.mark.parametrize(
    ("fragment", "message"),
    [(f"targetid={TARGETIDS[NO_CARD]}", f"{TARGETIDS[NO_CARD]} is not in this report"), ("card=3", "names a row")],
)
def test_a_link_to_no_card_says_so_and_no_key_grades_another(page, index, fragment, message):
    open_page(page, index)
    page.goto(f"{index.as_uri()}#{fragment}")
    expect(page.locator("#empty")).to_contain_text(message)
    expect(page.locator("#card")).to_be_hidden()
    page.keyboard.type("2j")
    assert get_shown_targetid(page) == TARGETIDS[0]
    expect(page.locator("#grade-count")).to_contain_text("0 of")


def test_the_list_sorts_and_filters_and_a_reload_restores_it(page, index):
    open_page(page, index)
    page.select_option("[name=sort]", "idKey")
    assert get_shown_targetid(page) == TARGETIDS[DETECTION_COUNT - 1]  # neighbors that are equal as doubles
    page.select_option("[name=sort]", "Z_LYA")
    page.select_option("[name=direction]", "1")
    set_filter(page, "Z_LYA_min", Z_LYA[25])
    page.keyboard.type("2j")
    page.reload()
    assert get_shown_targetid(page) == TARGETIDS[27]
    assert list_targetids(page) == [str(TARGETIDS[row]) for row in (25, 26, 27, HIGH_Z)]
    set_filter(page, "Z_LYA_max", 1)
    expect(page.locator("#empty-message")).to_have_text("No card passes these filters.")


def test_filled_filters_keep_their_labels_and_clear_at_once(page, index):
    open_page(page, index)
    page.select_option("[name=direction]", "1")
    page.select_option("[name=grade]", "2")
    set_filter(page, "SNR_min", 35)
    expect(page.get_by_text("S/N ≥")).to_be_visible()
    expect(page.get_by_label("S/N ≥")).to_have_value("35")
    page.click("#clear-filters")
    expect(page.locator("#count")).to_have_text(f"{DETECTION_COUNT} of {CARD_COUNT}")
    assert get_shown_targetid(page) == TARGETIDS[DETECTION_COUNT - 1]  # the order is no filter


def test_near_misses_and_kept_fits_can_be_listed(page, index):
    open_page(page, index)
    for group, rows in {"kept": [KEPT], "AGN": [AGN], "near-miss": range(NEAR_MISS, NO_CARD)}.items():
        page.select_option("[name=group]", group)
        assert list_targetids(page) == [str(TARGETIDS[row]) for row in rows]
    assert get_shown_targetid(page) == TARGETIDS[NEAR_MISS]
    expect(page.locator("#class")).to_have_text("Near miss: OTHER")


def test_a_search_hidden_by_a_filter_differs_from_an_unknown_targetid(page, index):
    open_page(page, index)
    set_filter(page, "search", TARGETIDS[NO_CARD])
    expect(page.locator("#empty-message")).to_contain_text("No card of this report matches")
    expect(page.locator("#show-hidden")).to_be_hidden()
    set_filter(page, "SNR_min", 99)
    set_filter(page, "search", TARGETIDS[NEAR_MISS])
    expect(page.locator("#empty-message")).to_contain_text("hidden by the other filters: 1")
    page.click("#show-hidden")
    assert get_shown_targetid(page) == TARGETIDS[NEAR_MISS]


def test_the_figures_tab_survives_a_reload_and_scrolls_by_keyboard(page, index):
    open_page(page, index, TARGETIDS[3])
    page.click("#show-figures")
    for key in "PageDown", "ArrowDown":
        page.add_style_tag(content="#summary { height: 5000px }")
        page.keyboard.type("2")
        page.keyboard.press(key)
        page.wait_for_function("$('figures').scrollTop > 0")
        page.reload()
        expect(page.locator("#figures")).to_be_visible()
    page.click("#show-inspect")
    assert get_shown_targetid(page) == TARGETIDS[3]
    expect(page.locator("#grade-count")).to_contain_text("0 of")

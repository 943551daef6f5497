"""Every key and click changes the label that the grader intends, and no other."""

import numpy as np
import pytest
from playwright.sync_api import expect

from lae_plugin.common.redshift import compute_velocity_offset
from lae_plugin.common.statistics import compute_wilson_interval
from lae_plugin.constants import LYA
from lae_plugin.training.labels import read_labels
from tests.report.browser import export_grades, export_rows, get_shown_targetid, open_page, set_filter
from tests.report.sample_run import AGN, CARD_COUNT, DETECTION_COUNT, RUNNER_UP_Z, TARGETIDS, TWO_PEAKS, Z_LYA


@pytest.fixture
def get_grades(page, tmp_path):
    """Export, and return the grades by row of the sample run."""

    def export():
        rows = export_rows(page, tmp_path / "grades.csv")
        return {TARGETIDS.index(targetid): grade for targetid, (grade, *_) in rows.items()}

    return export


def test_grades_survive_a_reload_and_export_as_labels(page, index, tmp_path):
    assert open_page(page, index) == TARGETIDS[0]
    page.keyboard.type("2102u2kxj")  # the fourth is graded, undone, graded again and cleared
    page.reload()
    assert get_shown_targetid(page) == TARGETIDS[4]
    expect(page.locator("#grade-count")).to_have_text(f"3 of {CARD_COUNT} graded")
    labels = read_labels(export_grades(page, tmp_path / "grades.csv"))
    assert list(labels["TARGETID"]) == TARGETIDS[:3] and list(labels["KIND"]) == ["LAE", "LAE", "NOT_LAE"]
    np.testing.assert_array_equal(labels["Z_LYA"], [*Z_LYA[:2], np.nan])


def test_a_held_key_a_shortcut_or_a_key_behind_the_help_grades_nothing_more(page, index, get_grades):
    open_page(page, index)
    for _ in range(3):
        page.keyboard.down("2")
    page.keyboard.up("2")
    page.keyboard.press("Control+1")
    for close_key in "Escape", "?":
        page.keyboard.type("?")
        expect(page.locator("#help")).to_be_visible()
        page.keyboard.type("0ju1")
        page.keyboard.press(close_key)
    page.keyboard.type("1")
    assert get_grades() == {0: "2", 1: "1"}


def test_a_key_after_the_last_card_does_not_overwrite_its_grade(page, index, get_grades):
    last = DETECTION_COUNT - 1
    open_page(page, index, TARGETIDS[last])
    page.keyboard.type("20x1")
    expect(page.locator("#empty")).to_contain_text("End of the list")
    assert get_grades() == {last: "2"}
    page.keyboard.press("ArrowLeft")
    assert get_shown_targetid(page) == TARGETIDS[last]


def test_a_click_on_a_grade_button_grades_one_card(page, index, get_grades):
    open_page(page, index)
    page.click("button[data-grade='2']")
    page.keyboard.type(" \n")
    page.dblclick("button[data-grade='0']")
    page.keyboard.type(" \n")
    page.fill("[name=SNR_max]", "30")
    page.click("button[data-grade='1']")  # the press applies the filter, which shows another card
    assert get_grades() == {0: "2", 1: "0"}


def test_undo_shows_a_card_that_the_filter_hides(page, index):
    open_page(page, index)
    page.keyboard.type("2")
    page.select_option("[name=group]", "AGN")
    page.keyboard.type("u")
    assert get_shown_targetid(page) == TARGETIDS[0]
    expect(page.locator("#notice")).to_have_text(f"Undone: {TARGETIDS[0]} has no grade.")


def test_a_filter_applies_only_when_it_returns_the_keys_to_the_card(page, index, get_grades):
    open_page(page, index)
    page.click("[name=SNR_max]")
    page.keyboard.type("30")
    expect(page.locator("#typing-hint")).to_be_visible()
    assert get_shown_targetid(page) == TARGETIDS[0]
    page.keyboard.type("\n2")
    expect(page.locator("#typing-hint")).to_be_hidden()
    page.focus("[name=sort]")  # as after choosing the same option again
    page.keyboard.type(f"1/{TARGETIDS[20]}\n0")
    expect(page.locator("[name=SNR_max]")).to_have_value("30")
    assert get_grades() == {10: "2", 11: "1", 20: "0"}


def test_a_clicked_peak_is_exported_as_the_redshift_and_other_clicks_change_nothing(page, index, tmp_path):
    open_page(page, index, TARGETIDS[TWO_PEAKS])
    position = {
        "x": page.evaluate(
            f"new Plot($('spectrum'), Spectra.range, {{left: 34, right: 6}}).toX({LYA * (1 + RUNNER_UP_Z)})"
        )
        + 3,
        "y": 60,
    }
    page.click("#spectrum", position=position)
    expect(page.locator("#unexported")).to_be_hidden()
    page.keyboard.type("p")
    page.click("#spectrum", position=position)
    expect(page.locator(".hypothesis.selected h3")).to_contain_text("z 2.897")  # systemic, at the new peak
    page.keyboard.type("2")
    grade, z_lya, is_corrected, *_ = export_rows(page, tmp_path / "grades.csv")[TARGETIDS[TWO_PEAKS]]
    assert (grade, is_corrected) == ("2", "True")
    assert abs(compute_velocity_offset(float(z_lya), RUNNER_UP_Z)) < 30


def test_a_typed_redshift_a_true_class_and_a_comment_are_kept_and_read_as_labels(page, index, tmp_path):
    open_page(page, index)
    page.keyboard.type("z31\n")
    expect(page.locator("#notice")).to_contain_text("“31” is not a number from 1.96 to 7.08")
    page.keyboard.type('z3,25\nc=1+2, "<b id=bold>" é\n2')
    page.click("#use-runner-up")
    page.keyboard.type("1z3\n")
    page.select_option("#true-class", "OII")
    page.keyboard.type("0cunsure")
    page.reload()
    assert open_page(page, index, TARGETIDS[0]) == TARGETIDS[0]
    expect(page.locator("#comment")).to_have_value('=1+2, "<b id=bold>" é')
    expect(page.locator("#bold")).to_have_count(0)
    assert list(export_rows(page, tmp_path / "grades.csv").values()) == [
        ["2", "3.25", "True", "", '\'=1+2, "<b id=bold>" é'],
        ["1", str(RUNNER_UP_Z), "True", "", ""],
        ["0", "", "False", "OII", ""],
        ["", "", "False", "", "unsure"],
    ]
    labels = read_labels(tmp_path / "grades.csv")
    assert list(labels["KIND"]) == ["LAE", "LAE", "OII"] and list(labels["Z_LYA"][:2]) == [3.25, RUNNER_UP_Z]


def test_a_value_being_typed_stays_with_its_card_when_another_is_opened(page, index, tmp_path):
    open_page(page, index)
    page.keyboard.type("z3.1")
    page.click(f"#rows :text('{TARGETIDS[2]}')")
    assert get_shown_targetid(page) == TARGETIDS[2]
    page.keyboard.type("z3.2")
    page.goto(f"{index.as_uri()}#targetid={TARGETIDS[4]}")
    expect(page.locator("#targetid")).to_have_text(str(TARGETIDS[4]))
    rows = export_rows(page, tmp_path / "grades.csv")
    assert {targetid: cells[1] for targetid, cells in rows.items()} == {TARGETIDS[0]: "3.1", TARGETIDS[2]: "3.2"}


def test_the_purity_counts_the_laes_of_the_filter_at_the_detectors_redshift(page, index):
    def assert_purity(name, count, total):
        value, low, high = 100 * compute_wilson_interval(count, total)
        expected = f"{name}: {value:.1f}% (95% interval {low:.1f}–{high:.1f}%), {count} of {total} graded"  # noqa: RUF001
        expect(page.locator("#purity")).to_contain_text(expected)

    open_page(page, index)
    page.keyboard.type("0z3\n22122")  # a non-LAE, an LAE at another redshift, and four correct ones
    assert get_shown_targetid(page) == TARGETIDS[AGN]
    page.keyboard.type("0")
    page.select_option("[name=grade]", "none")
    assert_purity("Purity of the LAEs", 4, 6)
    expect(page.locator("#purity")).to_contain_text("Biased unless")
    set_filter(page, "SNR_max", 38)
    assert_purity("Purity of the LAEs", 4, 4)
    page.select_option("[name=group]", "AGN")
    assert_purity("LAE fraction", 0, 1)

"""Keeping, exporting and importing grades."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from lae_plugin.report import write_report
from tests.report.browser import export_grades, export_rows, get_shown_targetid, import_text, open_page
from tests.report.sample_run import ROW_COUNT, TARGETIDS, Z_LYA, make_sample_spectra, write_sample_run
from tests.support.files import write_run

FIRST, SECOND, THIRD = TARGETIDS[1:4]
HEADER = "TARGETID,GRADE,Z_LYA,Z_CORRECTED,TRUE_CLASS,COMMENT\n"


def test_grades_survive_a_rerun_also_of_targets_that_leave_the_report(page, tmp_path):
    index = write_report(write_sample_run(tmp_path), tmp_path / "report")
    open_page(page, index)
    page.keyboard.type("2102")
    classes, z_lya = np.array(["OTHER", *["LAE"] * (ROW_COUNT - 1)]), np.array(Z_LYA)
    z_lya[1] = 3.0
    outdir = write_sample_run(tmp_path, threshold=0.7, CLASS=classes, P_LAE=(classes == "LAE") * 0.9, Z_LYA=z_lya)
    moved = shutil.move(index.parent, tmp_path / "moved")
    assert open_page(page, write_report(outdir, moved)) == TARGETIDS[1]
    expect(page.locator("#other-line")).to_contain_text(f"graded at z = {Z_LYA[1]:.4f}")
    rows = export_rows(page, tmp_path / "grades.csv")
    assert [cells[:2] for cells in rows.values()] == [["2", "2.1"], ["1", "2.14"], ["0", ""], ["2", "2.22"]]
    expect(page.locator("#notice")).to_contain_text("no longer in this report: 1")
    open_page(page, write_report(outdir, tmp_path / "another"))
    assert list(export_rows(page, tmp_path / "grades.csv")) == TARGETIDS[1:4]


def test_changes_since_the_last_export_are_counted_and_no_stale_notice_stays(page, index, tmp_path):
    open_page(page, index)
    page.keyboard.type("e")
    expect(page.locator("#notice")).to_contain_text("no grades to export")
    page.keyboard.type("22")
    page.reload()
    expect(page.locator("#unexported")).to_have_text("2 not exported")
    import_text(page, "no table")
    export_grades(page, tmp_path / "grades.csv")
    expect(page.locator("#notice")).to_have_text("Targets exported to grades.csv: 2.")
    page.reload()
    get_shown_targetid(page)
    expect(page.locator("#unexported")).to_be_hidden()
    page.keyboard.type("kx")
    expect(page.locator("#unexported")).to_have_text("1 not exported")
    page.keyboard.type("u")
    expect(page.locator("#unexported")).to_be_hidden()


def test_two_tabs_keep_each_others_grades(page, index):
    other = page.context.new_page()
    open_page(page, index)
    open_page(other, index)
    page.keyboard.type("2")
    other.keyboard.type("j0")
    for tab in page, other:
        expect(tab.locator("#rows [data-grade]:not(:empty)")).to_have_text(["2", "0"])


def test_a_browser_that_stores_nothing_warns_until_the_grades_are_exported(page, index, tmp_path):
    page.add_init_script("Storage.prototype.setItem = () => { throw new Error('full'); }")
    open_page(page, index)
    page.keyboard.type("2")
    expect(page.locator("#storage-warning")).to_be_visible()
    assert list(export_rows(page, tmp_path / "grades.csv")) == TARGETIDS[:1]
    expect(page.locator("#storage-warning")).to_be_hidden()


def test_grades_stored_by_format_1_open_and_stay_cleared(page, index, tmp_path):
    report_id = re.search('"id":"(.*?)"', (index.parent / "rrlae-page/run.js").read_text())[1]
    stored = {
        f"rrlae:000000000000:{FIRST}": "0,2.14",
        f"rrlae:{report_id}:{FIRST}": "1,2.14",
        f"rrlae:ffffffffffff:{FIRST}": "2,2.14",
        f"rrlae:ffffffffffff:{SECOND}": "0,2.18",
        f"rrlae:ffffffffffff:{THIRD}": "2,2.22",
        f"rrlae:{report_id}:7": "2,3.5",
    }
    open_page(page, index, THIRD)
    page.evaluate("(items) => Object.assign(localStorage, items)", stored)
    page.reload()
    expect(page.locator("#grade-count")).to_contain_text("3 of")
    page.keyboard.type("x")
    page.reload()
    rows = export_rows(page, tmp_path / "grades.csv")
    assert {key: cells[:2] for key, cells in rows.items()} == {FIRST: ["1", "2.14"], SECOND: ["0", ""], 7: ["2", "3.5"]}


def test_grades_exported_by_format_1_import(page, tmp_path):
    text = (Path(__file__).parents[2] / "format1/grades.csv").read_text()
    targetids, grades, z_lya = zip(*(line.split(",") for line in text.split()[1:]), strict=True)
    spectra = [image[:3] for image in make_sample_spectra()]
    outdir = write_run(tmp_path, np.array(z_lya, float), spectra, ids=list(map(int, targetids)))
    open_page(page, write_report(outdir, tmp_path / "report"))
    assert import_text(page, text).startswith("Imported: 3.")
    rows = export_rows(page, tmp_path / "grades.csv")
    assert [cells[:2] for cells in rows.values()] == [[grades[0], ""], [grades[1], z_lya[1]], [grades[2], z_lya[2]]]


def test_any_comment_survives_an_import_and_an_export(page, index, tmp_path):
    rng = np.random.default_rng(0)
    comments = ["".join(rng.choice(list("=+-@'\",;#é<|a"), rng.integers(1, 6))) for _ in range(12)]
    open_page(page, index)
    for comment in comments:
        page.fill("#comment", comment)
        page.keyboard.type("\n2")
    rows = export_rows(page, tmp_path / "grades.csv")
    assert not [cells for cells in rows.values() if cells[-1][0] in "=+-@"]
    page.evaluate("localStorage.clear()")
    page.reload()
    assert import_text(page, (tmp_path / "grades.csv").read_text("utf-8")).startswith("Imported: 12.")
    expect(page.locator("#unexported")).to_be_hidden()
    assert page.evaluate("(ids) => ids.map((id) => store.getLabel(id).comment)", list(map(str, rows))) == comments


def test_import_reads_tables_as_users_save_them(page, index, tmp_path):
    texts = [
        f'"TARGETID","GRADE","Z_LYA"\n"{FIRST}","2","2.14"\n"{SECOND}","0",""\n',
        f'\ufeffnote,grade,targetid,z_lya\r\n5" away,2.0,{FIRST},\r\n,,,\r\n"a,\r\nb",0,{SECOND},nan\r\n,,{THIRD},',
        f"My grades\n\nTARGETID;GRADE;Z_LYA;Z_CORRECTED\n{FIRST};2;2,14;FALSE\n{SECOND};0;-99;FALSE\n",
        f"TARGETID\tGRADE\n {FIRST} \t2\n{SECOND}\t0",
        f'# %ECSV 1.0\n# - {{name: TARGETID}}, GRADE\nTARGETID GRADE Z_LYA\n{FIRST} 2 2.14\n{SECOND} 0 ""\n',
    ]
    expected = {FIRST: ["2", "2.14", "False", "", ""], SECOND: ["0", "", "False", "", ""]}
    open_page(page, index)
    for text in texts:
        page.evaluate("localStorage.clear()")
        page.reload()
        assert import_text(page, text).startswith("Imported: 2."), text
        assert export_rows(page, tmp_path / "grades.csv") == expected


def test_import_rejects_a_bad_table_whole_and_names_the_cause(page, index):
    valid = f"{HEADER}{THIRD},2,,,,\n"
    causes = {
        f"{HEADER}{TARGETIDS[0]},2,{Z_LYA[4]},,,\n": "appears rounded to 15 digits",  # the TARGETID of another card
        f"{HEADER}{TARGETIDS[0]},0,,,,\n": "appears rounded to 15 digits",
        f"{HEADER}{TARGETIDS[0] + 100},2,,,,\n": "appears rounded to 15 digits",
        f"{valid}3.9627E+16,2,,,,\n": "line 3 has TARGETID “3.9627E+16”",
        f"{valid}{FIRST}.0,2,,,,\n": "line 3 has TARGETID",
        f"{valid}{FIRST},3,,,,\n": "line 3 has GRADE “3”",
        f"{valid}{FIRST},2,4500,,,\n": "line 3 has Z_LYA 4500",
        f"{valid}{FIRST},0,,,comet,\n": "line 3 has TRUE_CLASS “comet”",
        f'{valid}{FIRST},2,,,,"open\n{SECOND},0,,,,\n': "line 3 has an unbalanced quote",
        f"{valid}{FIRST},2,,,,one, two\n": "line 3 has more cells",
        "TARGETID,CLASS\n": "no header",
    }
    open_page(page, index)
    for text, cause in causes.items():
        notice = import_text(page, text)
        assert notice.startswith("Nothing was imported from in.csv") and cause in notice
    assert "not UTF-8" in import_text(page, f"{valid}{FIRST},2,,,,é\n", "cp1252")
    expect(page.locator("#grade-count")).to_contain_text("0 of")
    assert import_text(page, f"{HEADER}{TARGETIDS[0]},2,{Z_LYA[0]},,,\n").startswith("Imported: 1.")  # not rounded


@pytest.mark.parametrize("conflicting_cells", ["0,,False,OII,", "2,3.1,True,,"])
def test_import_merges_what_agrees_and_reports_conflicts(page, index, tmp_path, conflicting_cells):
    open_page(page, index, FIRST)
    page.keyboard.type("2cmine\n2")
    text = f"{HEADER}{FIRST},{conflicting_cells}\n{SECOND},2,2.181,True,,theirs\n{THIRD},0,,False,star,\n7,2,,,,\n"
    notice = import_text(page, text)
    assert notice.startswith(f"Imported: 2. Already present: 0. Not in this report: 1. Conflicts: 1 ({FIRST})")
    assert list(export_rows(page, tmp_path / "grades.csv").values()) == [
        ["2", "2.14", "False", "", ""],
        ["2", "2.181", "True", "", "mine | theirs"],
        ["0", "", "False", "STAR", ""],
    ]
    page.select_option("[name=grade]", "conflict")
    assert get_shown_targetid(page) == FIRST
    page.click("#use-imported")
    assert export_rows(page, tmp_path / "grades.csv")[FIRST] == conflicting_cells.split(",")
    assert import_text(page, text).startswith("Imported: 0. Already present: 3.")

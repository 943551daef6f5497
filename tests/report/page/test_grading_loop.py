"""ReportInputs, report, grade in the browser, evaluate, fine-tune, and run with the new model."""

import json

import numpy as np

from lae_plugin.cli import main
from lae_plugin.run_outputs import find_run_outputs
from lae_plugin.sidecar import read_sidecar
from tests.report.browser import export_grades, get_shown_targetid, open_page


def run_rrlae(*argv):
    assert main([str(word) for word in argv]) == 0


def test_grades_from_the_page_train_a_model_that_runs(page, simulated, tmp_path):
    coadd, truth = simulated
    run_rrlae("run", coadd, "-o", tmp_path / "first")
    run_rrlae("report", tmp_path / "first", "-o", tmp_path / "report")
    first = read_sidecar(*find_run_outputs(tmp_path / "first").sidecar_paths)

    # The truth grades, except that it rejects the first two, so that the table has negatives whatever was detected.
    open_page(page, tmp_path / "report/index.html")
    grades = {}
    for number in range(12):
        target = get_shown_targetid(page)
        grades[target] = 2 if number >= 2 and target in truth["TARGETID"][truth["KIND"] == "LAE"] else 0
        page.keyboard.press(str(grades[target]))
    labels = export_grades(page, tmp_path / "grades.csv")
    assert len(grades) == 12

    run_rrlae("evaluate", tmp_path / "first", labels, "-o", tmp_path / "evaluation")
    confusion = json.loads((tmp_path / "evaluation/evaluation.json").read_text())["confusion"]
    called = [grades[target] for target in first.table["TARGETID"][first.table["CLASS"] == "LAE"] if target in grades]
    assert (confusion["true_positive"], confusion["false_positive"]) == (called.count(2), called.count(0))

    model = tmp_path / "tuned.safetensors"
    run_rrlae("train", coadd, "--labels", labels, "--steps", 3, "--batch-size", 32, "-o", model)
    run_rrlae("run", coadd, "-o", tmp_path / "second", "--model", model)
    second = read_sidecar(*find_run_outputs(tmp_path / "second").sidecar_paths)
    assert second.header["MODELSUM"] != first.header["MODELSUM"]
    assert not np.array_equal(second.table["P_LAE"], first.table["P_LAE"])
    confirmed = np.isin(second.table["TARGETID"], [target for target, grade in grades.items() if grade])
    assert np.mean(second.table["CLASS"][confirmed] == "LAE") >= 0.8

import json
import re

import fitsio
import numpy as np
import pytest
from astropy.table import Table

from lae_plugin.cli import main
from lae_plugin.training.evaluate.run import evaluate
from redrock_hooks.errors import InputError

PLOTS = {"confusion", "roc", "completeness", "calibration", "redshift_error"}


@pytest.fixture(scope="module")
def outdir(production, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    assert main(["run", str(production), "-o", str(directory), "--rate", "0.3"]) == 0
    return directory


def test_the_metrics_agree_with_direct_counts(production, outdir, predictions, tmp_path, capsys):
    assert main(["evaluate", str(outdir), str(production / "truth.fits"), "-o", str(tmp_path), "--rate", "0.02"]) == 0
    assert "purity if 2% are LAEs" in capsys.readouterr().out
    assert {path.stem for path in tmp_path.glob("*.png")} == PLOTS
    metrics = json.loads((tmp_path / "evaluation.json").read_text())
    truth = fitsio.read(production / "truth.fits")
    close = abs(predictions["Z_LYA"] - truth["Z_LYA"]) / (1 + truth["Z_LYA"]) < 500 / 299792.458
    found = np.sum((truth["KIND"] == "LAE") & (predictions["CLASS"] == "LAE") & close)
    assert metrics["completeness"]["count"] == found > 20
    assert metrics["purity"]["total"] == np.sum(predictions["CLASS"] == "LAE")
    assert (metrics["spectra"], metrics["calibration"]["rate"]) == (160, 0.3)


def test_one_grade_without_a_redshift_is_enough_and_unmatched_targets_are_reported(
    production, outdir, tmp_path, caplog
):
    Table({"TARGETID": [7, fitsio.read(production / "truth.fits")["TARGETID"][0]], "GRADE": [0, 2]}).write(
        tmp_path / "grades.csv"
    )
    metrics = evaluate(outdir, tmp_path / "grades.csv", tmp_path)
    assert (metrics["spectra"], metrics["unmatched"], metrics["roc"]["auc"]) == (1, 1, None)
    assert "1 target(s) with no spectrum" in caplog.text


@pytest.fixture(scope="module")
def predictions(outdir):
    return np.concatenate([fitsio.read(path, "LAE") for path in sorted(outdir.rglob("lae-*.fits"))])


@pytest.mark.parametrize("columns", [["GRADE"], ["GRADE", "Z_LYA"], ["GRADE", "Z_LYA", "Z_CORRECTED"], ["IS_LAE"]])
def test_labels_of_detections_measure_only_purity(outdir, predictions, tmp_path, capsys, columns):
    grades = Table(predictions[predictions["CLASS"] == "LAE"][:20])
    grades["GRADE"], grades["IS_LAE"], grades["Z_CORRECTED"] = [0] * 5 + [2] * 15, [0] * 5 + [1] * 15, False
    grades["TARGETID", *columns].write(tmp_path / "grades.csv")
    assert main(["evaluate", str(outdir), str(tmp_path / "grades.csv")]) == 0
    titles = [re.split(r" +\d", line)[0].strip() for line in capsys.readouterr().out.splitlines() if " of 20" in line]
    assert titles == ["purity in this sample", "detections that are NOT_LAE"]
    metrics = evaluate(outdir, tmp_path / "grades.csv")
    assert metrics["purity"]["value"] == 0.75
    assert metrics["completeness"]["value"] is metrics["purity_at_rate"]["value"] is metrics["roc"]["auc"] is None
    assert (metrics["false_lae"], metrics["redshift_error"]["count"]) == ({}, 0)


def test_graded_near_misses_measure_no_completeness_and_a_correction_is_a_false_detection(
    outdir, predictions, tmp_path
):
    rows = [*np.flatnonzero(predictions["CLASS"] == "LAE")[:4], np.argmax(predictions["CLASS"] == "OTHER")]
    grades = Table(predictions[rows])["TARGETID", "Z_LYA"]
    grades["GRADE"], grades["Z_CORRECTED"] = 2, np.arange(5) == 0
    grades["Z_LYA"][0] += 0.1
    grades.write(tmp_path / "grades.csv")
    metrics = evaluate(outdir, tmp_path / "grades.csv", tmp_path)
    values = [metrics[key]["value"] for key in ("purity", "labeled_laes_found", "completeness")]
    assert values == [0.75, 0.6, None]
    assert {path.stem for path in tmp_path.glob("*.png")} == PLOTS


def test_known_laes_that_were_all_found_measure_completeness(production, outdir, predictions, tmp_path):
    truth = Table.read(production / "truth.fits")
    truth[(truth["KIND"] == "LAE") & (predictions["CLASS"] == "LAE")].write(tmp_path / "known.fits")
    metrics = evaluate(outdir, tmp_path / "known.fits")
    assert metrics["completeness"]["value"] > 0.9
    assert metrics["purity"]["value"] is None


def test_the_truth_of_other_spectra_is_rejected(outdir, tmp_path):
    (tmp_path / "grades.csv").write_text("TARGETID,GRADE\n7,2\n")
    with pytest.raises(InputError, match="none of its TARGETIDs"):
        evaluate(outdir, tmp_path / "grades.csv")


def test_a_mixed_run_is_scored_only_with_allow_partial_and_is_marked(production, tmp_path):
    for coadd, threshold in zip(production.rglob("coadd-*"), ["0.5", "0.9"], strict=True):
        main(["run", str(coadd), "-o", str(tmp_path / threshold), "--threshold", threshold])
    with pytest.raises(InputError, match="mixed settings"):
        evaluate(tmp_path, production / "truth.fits")
    metrics = evaluate(tmp_path, production / "truth.fits", allow_partial=True)
    assert (metrics["partial"], metrics["spectra"]) == (True, 160)


@pytest.mark.parametrize("name", ["evaluation.json", "roc.png"])
def test_a_users_file_in_the_output_directory_is_not_replaced(production, outdir, tmp_path, name):
    (tmp_path / name).write_text("notes")
    assert main(["evaluate", str(outdir), str(production / "truth.fits"), "-o", str(tmp_path)]) == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["notes"]

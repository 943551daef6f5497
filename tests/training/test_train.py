import json
import shutil
import subprocess
import sys

import fitsio
import numpy as np
import pytest
import torch
from astropy.table import Table

from lae_plugin import Settings, run
from lae_plugin.cli import main
from lae_plugin.common.redshift import compute_systemic_redshift, compute_velocity_offset
from lae_plugin.detect.model_io import load_network, unpack_tensors
from lae_plugin.detect.model_paths import find_model_path
from lae_plugin.detect.prior import make_priors
from lae_plugin.detect.source_classes import SourceClass
from lae_plugin.sidecar import read_sidecar
from lae_plugin.training import retrain
from lae_plugin.training.dataset import read_dataset
from lae_plugin.training.labeled_peaks import extract_user_peaks
from lae_plugin.training.mock import write_mock

QUICK = ["--steps", "2", "--batch-size", "8"]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("lae_plugin.training.batches.SIMULATION_BLOCK_SIZES", {"cpu": 16})


@pytest.fixture
def truth(production):
    return Table(fitsio.read(production / "truth.fits"))


def save_labels(table, directory):
    table.write(directory / "labels.csv")
    return directory / "labels.csv"


def run_train(*argv):
    return main(["train", *map(str, argv), *QUICK])


def read_training_record(model):
    return unpack_tensors(model)[1]["training"]


def test_each_label_gets_its_own_spectrum_and_the_rest_are_reported(production, truth, tmp_path, caplog):
    laes = truth[truth["KIND"] == "LAE"][::-1]
    laes["TARGETID"][0], laes["Z_LYA"][1] = 12345, 0.007
    dataset = read_dataset([production], save_labels(laes["TARGETID", "KIND", "Z_LYA"], tmp_path))
    assert "1 target(s) with no usable spectrum in the coadds (12345)" in caplog.text
    assert f"no redshift in 1.97-6.0 ({laes['TARGETID'][1]})" in caplog.text
    blue = np.concatenate([fitsio.read(path, "B_FLUX") for path in sorted(production.rglob("coadd-*"))])
    rows = np.flatnonzero(np.isin(truth["TARGETID"], laes["TARGETID"][2:]))
    good = dataset.labeled.ivar[:, :2751].numpy() > 0
    assert np.array_equal(dataset.labeled.flux[:, :2751], blue[rows] * good)
    assert np.allclose(dataset.labeled.z_lya, truth["Z_LYA"][rows])


def test_a_systemic_redshift_is_moved_onto_the_peak(production, truth, tmp_path):
    laes = truth[(truth["KIND"] == "LAE") & (truth["SNR"] > 5)]
    laes["Z"] = laes["Z_LYA"] - 0.007  # 450-700 km/s
    dataset = read_dataset([production], save_labels(laes["TARGETID", "KIND", "Z"], tmp_path))
    assert np.median(abs(compute_velocity_offset(dataset.labeled.z_lya.numpy(), laes["Z_LYA"]))) < 60


def test_a_corrected_redshift_is_moved_only_onto_a_peak_beside_it(production, truth, tmp_path):
    laes = truth[(truth["KIND"] == "LAE") & (truth["SNR"] > 8)]
    offsets = np.where(np.arange(len(laes)) % 2, 150, 700)
    grades = Table({"TARGETID": laes["TARGETID"], "Z_LYA": compute_systemic_redshift(laes["Z_LYA"], offsets)})
    grades["GRADE"], grades["Z_CORRECTED"] = 2, True
    dataset = read_dataset([production], save_labels(grades, tmp_path))
    errors = abs(compute_velocity_offset(dataset.labeled.z_lya.numpy(), laes["Z_LYA"]))
    assert np.median(errors[offsets == 150]) < 60
    assert np.median(errors[offsets == 700]) == pytest.approx(700, abs=1)


def test_a_true_class_restricts_the_classes_of_a_rejected_objects_peaks(production, truth, tmp_path):
    targetids = truth["TARGETID"][(truth["KIND"] == "LAE") & (truth["SNR"] > 8)][:3]
    grades = Table({"TARGETID": targetids, "GRADE": [0] * 3, "Z_LYA": [2.5] * 3, "TRUE_CLASS": ["AGN", "OII", ""]})
    labeled = read_dataset([production], save_labels(grades, tmp_path)).labeled
    expected = [False, True, False, False], [False, False, True, False], [False, True, True, True]
    for row, is_admissible in enumerate(expected):
        peaks = extract_user_peaks(labeled[row : row + 1], make_priors(1), load_network("fast"), torch.device("cpu"))
        classes = [SourceClass.LAE, SourceClass.AGN, SourceClass.OII, SourceClass.STAR]
        assert peaks.is_admissible[0, classes].tolist() == is_admissible
        assert peaks.offset.isnan().all()


@pytest.fixture(scope="module")
def pilot(tmp_path_factory):
    """The directory of a mock pilot, and the output directory of its run."""
    mock, outdir = tmp_path_factory.mktemp("pilot"), tmp_path_factory.mktemp("pilot-run")
    write_mock(mock, 50, program="medium")
    run(mock, outdir, Settings(rate=0.6, threshold=0.7, priors=mock / "priors.fits"))
    return mock, outdir


@pytest.mark.parametrize("from_run", [True, False])
def test_training_and_its_test_use_the_runs_rate_and_priors(pilot, tmp_path, monkeypatch, from_run):
    (mock, outdir), seen = pilot, []
    monkeypatch.setattr(retrain, "write_evaluation", lambda metrics, directory: None)
    monkeypatch.setattr(retrain, "train_network", lambda *args: (seen.append(args[-1]), shutil.copy(shipped, args[1])))
    shipped, options = find_model_path("fast"), {} if from_run else {"rate": 0.6, "priors": mock / "priors.fits"}
    result = retrain.train_model(tmp_path / "tuned", [outdir if from_run else mock], mock / "truth.fits", **options)
    table = read_sidecar(next(outdir.rglob("lae-*.fits"))).table
    is_held_out = np.isin(table["TARGETID"], result.test["targetids"])
    for name in "RATE", "PRIOR_FUNCTION", "PRIOR_Z", "PRIOR_SIGMA":
        assert np.array_equal(seen[0][name], table[name][~is_held_out])
    threshold, confusion = 0.7 if from_run else 0.5, result.test_before["confusion"]
    assert (result.test["threshold"], result.test["purity_at_rate"]["rate"]) == (threshold, 0.6)
    assert confusion["true_positive"] + confusion["false_positive"] == np.sum(table["P_LAE"][is_held_out] > threshold)


def test_an_lae_beyond_the_blue_arm_is_a_label(production, truth, tmp_path):
    labels = Table({"TARGETID": truth["TARGETID"][truth["KIND"] == "LAE"][:2], "GRADE": [2, 2], "Z_LYA": [5.9, 6.5]})
    assert read_dataset([production], save_labels(labels, tmp_path)).labeled.z_lya.tolist() == pytest.approx([5.9])


def test_a_spectrum_without_its_blue_arm_is_usable(tmp_path):
    with fitsio.FITS(write_mock(tmp_path, 3, lae_rate=1, program="red")[0], "rw") as hdus:
        hdus["B_IVAR"].write(0 * hdus["B_IVAR"].read())
    assert len(read_dataset([tmp_path], tmp_path / "truth.fits").labeled) == 3


def test_a_corrupt_checkpoint_gives_a_message_and_is_kept(tmp_path, capsys):
    (tmp_path / "tuned.checkpoint").write_text("corrupt")
    assert run_train("-o", tmp_path / "tuned") == 1
    assert "tuned.checkpoint: the checkpoint is corrupt; delete it" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["tuned.checkpoint"]


def test_fine_tuning_never_sees_the_spectra_that_it_is_tested_on(production, truth, tmp_path, monkeypatch, capsys):
    seen, real_train = [], retrain.train_network
    monkeypatch.setattr(
        retrain, "train_network", lambda *arguments: (seen.extend(arguments[2:4]), real_train(*arguments))
    )
    assert (
        run_train(production, "--labels", production / "truth.fits", "--sky", "-o", tmp_path / "tuned.safetensors") == 0
    )
    assert "before" in capsys.readouterr().out
    test = json.loads((tmp_path / "tuned-test/evaluation.json").read_text())
    assert 20 <= test["spectra"] == len(test["targetids"]) <= 25
    dataset = read_dataset([production], production / "truth.fits")
    held_out = dataset.labeled[np.isin(dataset.truth["TARGETID"], test["targetids"])]
    assert len(seen[0]) + len(held_out) == len(dataset.labeled)
    assert not np.isin(held_out.flux.sum(1), np.concatenate([part.flux.sum(1) for part in seen])).any()
    assert set(seen[1].source_class.tolist()) == {SourceClass.SKY}
    assert read_training_record(tmp_path / "tuned.safetensors")["init"]


def test_three_labels_fine_tune_and_the_output_says_that_nothing_was_tested(production, truth, tmp_path, capsys):
    laes = truth[truth["KIND"] == "LAE"][:3]
    labels = save_labels(Table({"TARGETID": laes["TARGETID"], "GRADE": [2, 1, 0], "Z_LYA": laes["Z_LYA"]}), tmp_path)
    assert run_train(production, "--labels", labels, "-o", tmp_path / "tuned.safetensors") == 0
    assert "has not been tested" in capsys.readouterr().out
    assert read_training_record(tmp_path / "tuned.safetensors")["labeled"] == 3


@pytest.mark.parametrize("model", ["fast", "paper"])
def test_either_model_trains_from_the_simulator_and_from_labels_alone(production, truth, tmp_path, model):
    assert run_train("--model", model, "-o", tmp_path / "a") == 0
    labels = save_labels(
        truth[[*np.flatnonzero(truth["KIND"] == "LAE")[:3], np.argmax(truth["KIND"] == "OII")]], tmp_path
    )
    options = ["--labels", labels, "--model", model, "--no-simulator", "--from-scratch"]
    assert run_train(production, *options, "-o", tmp_path / "b") == 0
    records = [
        [read_training_record(tmp_path / name)[key] for key in ("architecture", "init", "simulated")] for name in "ab"
    ]
    assert records == [[model, None, True], [model, None, False]]


def test_coadds_without_labels_give_their_sky_and_a_corrupt_one_is_excluded(production, truth, tmp_path, caplog):
    (tmp_path / "coadd-truncated.fits").write_bytes(next(production.rglob("coadd-*")).read_bytes()[:100_000])
    assert run_train(production, tmp_path / "coadd-truncated.fits", "-o", tmp_path / "tuned") == 1
    assert "coadd-truncated.fits" in caplog.text
    assert 30 < read_training_record(tmp_path / "tuned")["sky"] <= np.sum(truth["KIND"] != "LAE") - 30


@pytest.mark.parametrize(
    ("argv", "status", "message"),
    [
        ("--labels LABELS", 2, "need the coadds"),
        ("--no-simulator", 2, "needs labels"),
        ("--init missing.safetensors", 2, "no such model"),
        ("--init fast --model paper", 2, "is a fast model"),
        ("--init fast --from-scratch", 2, "both"),
        ("--device tpu", 2, "device"),
        ("--rate 0.6", 2, "need labels"),
        ("INPUT --labels LABELS --rate 2", 2, "rate must be"),
        ("INPUT --labels LABELS --z-range 3 9", 2, "z_range must be"),
        ("--seed -1", 2, "seed must be between 0 and 4294967295, got -1"),
        ("INPUT --labels LABELS -o LABELS", 2, "is an input"),
        ("INPUT --labels LABELS --no-simulator", 1, "both LAEs and non-LAEs"),
        ("coadd-missing.fits --labels LABELS", 1, "coadd-missing.fits"),
    ],
)
def test_invalid_arguments_are_rejected(production, truth, tmp_path, capsys, argv, status, message):
    paths = {"INPUT": production, "LABELS": save_labels(truth[truth["KIND"] == "LAE"], tmp_path)}
    assert run_train("-o", tmp_path / "tuned", *(paths.get(word, word) for word in argv.split())) == status
    assert message in capsys.readouterr().err
    assert not (tmp_path / "tuned").exists()


def test_the_command_ends_without_leak_reports(tmp_path):
    script = "import sys; from lae_plugin.cli import main; sys.exit(main())"
    argv = [sys.executable, "-c", script, "train", "-o", tmp_path / "tuned", "--model", "paper", *QUICK]
    assert "leaked" not in subprocess.run(argv, capture_output=True, text=True, check=True).stderr

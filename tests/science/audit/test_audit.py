"""`rrlae audit` as a whole."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from astropy.table import Table

import lae_plugin
from lae_plugin.cli import main
from lae_plugin.science.audit import audit, summarize
from lae_plugin.science.catalog import build_catalog
from lae_plugin.science.counts import compute_counts
from lae_plugin.science.selection_function import compute_completeness, read_injections
from lae_plugin.sidecar import read_sidecar
from redrock_hooks.errors import InputError
from tests.support.files import write_coadd, write_spectra
from tests.support.spectra import make_double_peak

BIN = Path(sys.executable).parent
N, INJECTIONS = 100, 2100
PLANTED, STRAY = 4400.0, 5150.0
LAES = {row: 3900.0 + 131 * row for row in range(8)}
OUTPUTS = "audit.json completeness.ecsv completeness.png false-detections.png injections.fits pile-ups.png repeats.png"


@pytest.fixture(scope="module")
def production(tmp_path_factory):
    """Four tiles with a line in 2% of their fibers. The first two share eight LAEs, the third has stray light in
    twelve fibers, and the last has one line among its twenty sky fibers."""
    directory = tmp_path_factory.mktemp("production")
    contents = [LAES, LAES, dict.fromkeys(range(12), STRAY), {90: 4010.0}]
    for tile, lines in enumerate(contents):
        lines = lines | dict.fromkeys([20 + tile, 40 + tile], PLANTED)
        sky, first = range(80, N) if tile == 3 else (), N * max(tile, 1)
        options = {"seed": tile, "first": first, "sky": sky, "profile": make_double_peak}
        write_coadd(directory / f"coadd-{tile}.fits", N, lines, FIBER=np.arange(N), **options)
    return directory


@pytest.fixture(scope="module")
def directory(production, tmp_path_factory):
    audit(production, directory := tmp_path_factory.mktemp("audit"), injections=INJECTIONS)
    return directory


@pytest.fixture(scope="module")
def metrics(directory):
    return json.loads((directory / "audit.json").read_text())


def test_the_detections_are_those_of_a_run(production, metrics):
    classes = np.concatenate([lae_plugin.classify(path)["CLASS"] for path in production.iterdir()])
    assert metrics["detections"]["count"] == np.sum(classes == "LAE") == 2 * len(LAES) + 8
    assert metrics["detections"]["total"] == np.sum(classes != "SKIPPED") == 4 * N - 20


def test_negation_leaves_no_real_line_and_a_line_in_a_sky_fiber_is_false(metrics):
    null_tests = metrics["false_detections"]
    assert [(null_tests[name]["count"], null_tests[name]["total"]) for name in ("negated", "sky")] == [
        (0, 344),
        (1, 20),
    ]
    assert null_tests["purity"] == pytest.approx((24 / 380 - 1 / 20) / (19 / 20) / (24 / 380))


def test_a_line_in_two_percent_of_the_fibers_is_found_though_no_file_vetoes_it(metrics):
    stray, planted = metrics["pile_ups"]["wavelengths"]
    assert (planted["wavelength"], planted["laes"], planted["vetoed"]) == (pytest.approx(PLANTED, abs=1), 8, 0)
    assert (stray["wavelength"], stray["vetoed"]) == (pytest.approx(STRAY, abs=1), 12)
    assert [(Path(file["coadd"]).name, file["vetoed"]) for file in metrics["pile_ups"]["files"]] == [
        ("coadd-2.fits", 12)
    ]


def test_repeats_confirm_real_laes_and_not_planted_ones(metrics):
    repeats = metrics["repeats"]
    assert (repeats["confirmed"]["count"], repeats["confirmed"]["total"]) == (len(LAES), len(LAES) + 4)
    assert repeats["dv_scatter"] < 40
    assert "repeats that confirm the LAE: 66.7%" in summarize(metrics)


def test_the_completeness_table_is_a_grid_with_units(directory, metrics):
    assert sorted(path.name for path in directory.iterdir()) == OUTPUTS.split()
    table = Table.read(directory / "completeness.ecsv")
    assert metrics["completeness"]["injected"] == pytest.approx(INJECTIONS, abs=4)
    assert table["N_INJECTED"].sum() == np.sum(~Table.read(directory / "injections.fits")["IS_SCALED"])
    assert (table["FLUX_MIN"].unit.to("erg/(s cm2)"), table.meta["threshold"]) == (pytest.approx(1e-17), 0.5)
    grid = table.as_array().reshape(15, 8, 4)
    for axis, name in enumerate(["FLUX", "Z_LYA", "FWHM"]):
        assert (np.diff(grid[f"{name}_MIN"], axis=axis) > 0).all()
    assert grid["N_FOUND"][:3].sum() == 0
    assert grid["N_FOUND"][-4:].sum() > 0.95 * grid["N_INJECTED"][-4:].sum()


def test_two_ranks_give_the_same_and_a_bad_file_fails_alone(production, metrics, tmp_path):
    (bad := tmp_path / "coadd-bad.fits").touch()
    command = [BIN / "rrlae", "audit", production, bad, "-o", tmp_path, "--injections", str(INJECTIONS), "--mpi"]
    process = subprocess.run([BIN / "mpiexec", "-n", "2", *command], capture_output=True, text=True, timeout=300)
    assert (process.returncode, process.stdout.count("4 audited, 1 failed")) == (1, 1), process.stderr
    assert json.loads((tmp_path / "audit.json").read_text()) == metrics | {
        "failed": {str(bad): f"{bad}: the file is empty"}
    }


@pytest.mark.parametrize(
    ("coadd_options", "message"),
    [
        ({"n": 5}, "cannot be determined without detections"),
        ({"n": 2, "lines": {0: 4500.0}, "profile": make_double_peak}, "audit more files to be sure"),
        ({"n": 3, "arms": "RZ"}, "LAEs among the targets: not measured"),
    ],
    ids=["no detection", "one detection", "no blue arm"],
)
def test_a_sample_that_is_too_small_gives_every_file_and_a_message(tmp_path, capsys, coadd_options, message):
    coadd = write_coadd(tmp_path / "coadd-x.fits", **coadd_options)
    assert main(["audit", str(coadd), "-o", str(tmp_path / "out")]) == 0
    assert message in capsys.readouterr().out
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == OUTPUTS.split()


def test_coadds_that_have_moved_are_named(tmp_path):
    (tmp_path / "coadd-x.fits").symlink_to(tmp_path / "gone.fits")
    with pytest.raises(InputError, match=r"coadd-x\.fits: .*No such file"):
        audit(tmp_path, tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(
    "options", ["--purity 95", "--injections -1", "--seed -1", "--model none", "--device gpu", "-o coadd-0.fits"]
)
def test_invalid_options_exit_with_status_2(production, tmp_path, monkeypatch, capsys, options):
    monkeypatch.chdir(production)
    assert main(["audit", ".", "-o", str(tmp_path), *options.split()]) == 2
    assert options.split()[1] in capsys.readouterr().err


def test_of_the_real_coadds_only_the_lae_is_detected(shared, tmp_path):
    metrics = audit(shared / "real/coadds", tmp_path, injections=50)
    assert (metrics["failed"], metrics["detections"]["count"]) == ({}, 1)
    assert metrics["false_detections"]["sky"]["count"] == 0


def test_the_selection_function_and_the_counts_match_the_pilot_mock(shared, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(shared)
    sky = runpy.run_path(str(shared / "pilot.py"))["PilotSky"](shared / "real", 0, "medium")
    flux, ivar, priors, truth = sky.draw_targets(1 + np.arange(500))
    coadd = write_spectra(tmp_path / "coadd-x.fits", flux, ivar, {"TARGETID": truth["TARGETID"]})
    settings = lae_plugin.Settings(rate=0.6, priors=Table(priors))
    lae_plugin.run(coadd, tmp_path / "out", settings)
    assert audit(coadd, tmp_path / "audit", settings, injections=3000)["completeness"]["hosts"] > 450

    table, is_lae = read_sidecar(tmp_path / "out/lae-x.fits").table, truth["KIND"] == "LAE"
    predicted = compute_completeness(truth["FLUX"] / table["FLUX_LIMIT"], read_injections(tmp_path / "audit")[0])
    assert predicted[is_lae].mean() == pytest.approx(np.mean(table["CLASS"][is_lae] == "LAE"), abs=0.04)
    counts = compute_counts(tmp_path / "out", tmp_path / "audit", z_bins=1, flux_bins=[2.5, 100])
    assert counts["N_TRUE"][0] == pytest.approx(np.sum(truth["FLUX"][is_lae] > 2.5), rel=0.07)


def test_completeness_rises_through_flux_limit_and_the_catalog_takes_that_curve(
    production, directory, metrics, tmp_path
):
    by_ratio = {
        round((part["flux_ratio_min"] * part["flux_ratio_max"]) ** 0.5, 1): part["value"]
        for part in metrics["completeness"]["by_flux_ratio"]
    }
    assert by_ratio[0.3] < 0.1 < 0.2 < by_ratio[1.0] < 0.9 < by_ratio[3.2]
    injections = Table.read(directory / "injections.fits")
    assert (len(injections), injections["FLUX"].unit) == (
        metrics["completeness"]["injected"],
        injections["FLUX_LIMIT"].unit,
    )

    lae_plugin.run(production / "coadd-0.fits", tmp_path / "out")
    assert (build_catalog(tmp_path / "out", audit_directory=directory)["COMPLETENESS"] > 0.9).all()
    lae_plugin.run(production / "coadd-0.fits", tmp_path / "out", lae_plugin.Settings(threshold=0.9))
    with pytest.raises(InputError, match="the audit used another threshold"):
        build_catalog(tmp_path / "out", audit_directory=directory)


@pytest.mark.parametrize("name", ["audit.json", "repeats.png", "injections.fits"])
def test_a_users_file_in_the_output_directory_is_kept(production, tmp_path, capsys, name):
    (tmp_path / name).write_text('{"version": 1}')
    assert main(["audit", str(production), "-o", str(tmp_path)]) == 2
    assert name in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"version": 1}']


def test_an_audit_of_format_1_is_replaced(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "format1/audit", tmp_path / "out")
    assert audit(write_coadd(tmp_path / "coadd-x.fits", 2), tmp_path / "out", injections=4)["version"] == 2


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_gpu_gives_the_audit_of_the_cpu(production, metrics, tmp_path):
    on_gpu = audit(production, tmp_path, injections=INJECTIONS, device="cuda")
    assert (on_gpu["failed"], on_gpu["detections"]) == ({}, metrics["detections"])
    counts = [[part["count"] for part in result["completeness"]["by_flux"]] for result in (on_gpu, metrics)]
    np.testing.assert_allclose(*counts, atol=2)

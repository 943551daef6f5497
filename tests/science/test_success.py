"""`rrlae success`."""

import subprocess
import sys
from pathlib import Path

import fitsio
import numpy as np
import pytest
import torch
from astropy.table import Table
from hypothesis import given
from hypothesis import strategies as st

import lae_plugin
from lae_plugin.cli import main
from lae_plugin.detect.grid import WAVE
from lae_plugin.science.success import measure_success
from lae_plugin.science.success.per_file import Outcome, reduce_depth
from lae_plugin.science.success.run import tabulate_outcomes
from redrock_hooks.errors import UsageError
from redrock_hooks.io.coadd import Coadd
from tests.support.files import FIRST_TARGETID, write_coadd
from tests.support.spectra import SIGMA, make_desispec_spectra, make_double_peak, make_noise

BIN = Path(sys.executable).parent
FRACTIONS = [0.001, 1]
CENTERS = 4000.0 + 67 * np.arange(12)


@pytest.fixture(scope="module")
def production(tmp_path_factory):
    """Two files of 20 targets and a sky fiber, 1,215 and 4,860 s deep. Six have a line of flux 50, and six of 2,000."""
    directory, lines = tmp_path_factory.mktemp("production"), np.zeros((21, WAVE.size), "f4")
    lines[:12] = [make_double_peak(center, 50 if row < 6 else 2000) for row, center in enumerate(CENTERS)]
    for index, tsnr2 in enumerate([100.0, 400.0]):
        flux_g = np.where(np.arange(21) < 6, 0.1, 1.0)
        path = write_coadd(
            directory / f"coadd-{index}.fits", 21, seed=index, first=21 * index, sky=[20], extra=lines, FLUX_G=flux_g
        )
        fitsio.write(path, {"TSNR2_LRG": np.full(21, tsnr2)}, extname="SCORES")
    return directory


@pytest.fixture(scope="module")
def table(production, tmp_path_factory):
    return measure_success(production, tmp_path_factory.mktemp("success"), fractions=FRACTIONS, bins=[1, 100, 3000])


@given(fraction=st.floats(0.01, 1), seed=st.integers(0, 99))
def test_added_noise_matches_the_new_ivar_and_does_not_depend_on_the_rows_read(fraction, seed):
    flux, ivar = make_noise(3)
    flux[:, 5], ivar[:, 5] = np.nan, 0
    spectra = reduce_depth(
        Coadd.from_desispec(make_desispec_spectra(flux, ivar)), np.array([fraction, 1, fraction]), [seed]
    )
    arm = spectra.arm("R")
    np.testing.assert_allclose(arm.ivar[:, 0], np.array([fraction, 1, fraction]) / SIGMA**2, rtol=1e-6)
    np.testing.assert_allclose(np.std(arm.flux * np.sqrt(arm.ivar), axis=1), 1, atol=0.06)
    np.testing.assert_array_equal(spectra.take(np.array([2])).arm("R").flux[0], arm.flux[2])
    assert abs(np.corrcoef(arm.flux[0], arm.flux[2])[0, 1]) < 0.1
    assert not spectra.arm("B").ivar[:, 5].any()


def test_bright_lines_survive_a_thousandth_of_the_depth_and_faint_ones_do_not(table):
    rows = table["BIN", "FRACTION", "N_SPECTRA", "N_REFERENCE", "N_SUCCESS", "N_CATASTROPHIC"]
    assert list(rows.iterrows()) == [
        ("all", 0.001, 40, 24, 12, 0),
        ("all", 1, 40, 24, 24, 0),
        ("FLUX 1 to 100", 0.001, 12, 12, 0, 0),
        ("FLUX 1 to 100", 1, 12, 12, 12, 0),
        ("FLUX 100 to 3000", 0.001, 12, 12, 12, 0),
        ("FLUX 100 to 3000", 1, 12, 12, 12, 0),
    ]
    assert (table["SUCCESS"][0], table["RECOVERY"][0], table["EFFTIME"][0]) == pytest.approx((0.3, 0.5, 3.0375))
    assert table["SUCCESS_LOW"][0] < 0.3 < table["SUCCESS_HIGH"][0]


def test_the_catastrophic_rate_is_among_the_detections_at_that_depth():
    spectra = np.zeros(5, [("EFFTIME", "f4"), ("VALUE", "f4"), ("IS_LAE", "?"), ("OUTCOME", "i1", (1,))])
    spectra["IS_LAE"], spectra["OUTCOME"][:, 0] = [1, 1, 1, 0, 1], [Outcome.SUCCESS, *Outcome][::-1]
    row = tabulate_outcomes(spectra, np.array([0.5]), False, "FLUX", None)[0]
    assert (row["SUCCESS"], row["RECOVERY"], row["CATASTROPHIC"]) == pytest.approx((2 / 4, 2 / 4, 1 / 3))


def test_a_second_line_that_wins_at_a_shallower_depth_is_catastrophic(tmp_path):
    """Both lines are as likely to win once the noise far exceeds their difference."""
    lines = [make_double_peak(center, 600) + make_double_peak(center + 400, 598) for center in CENTERS]
    path = write_coadd(tmp_path / "coadd-x.fits", 12, extra=np.array(lines, "f4"))
    row = measure_success(path, tmp_path / "out", fractions=[0.002])[0]
    assert 0 < row["N_CATASTROPHIC"] == row["N_DETECTED"] - row["N_SUCCESS"]


def test_times_exclude_shallower_spectra_and_magnitudes_bin_all_targets(production, tmp_path, capsys):
    options = ["--times", "1215", "4000", "--by", "mag_g", "--bins", "22", "24", "26"]
    assert main(["success", str(production), "-o", str(tmp_path), *options]) == 0
    table = Table.read(tmp_path / "success.ecsv")
    assert list(table["N_SPECTRA"]) == [40, 20, 28, 14, 12, 6]
    assert (list(table["EFFTIME"][:2]), table["EFFTIME"].unit) == ([1215, 4000], "s")
    assert "4,000 s: success 60.0%" in capsys.readouterr().out
    assert (tmp_path / "success.png").read_bytes().startswith(b"\x89PNG")


def test_the_runs_priors_apply_at_every_depth(tmp_path):
    path = write_coadd(tmp_path / "coadd-x.fits", 2, extra=make_double_peak(6400.0, 60).astype("f4"))
    priors = Table({"TARGETID": [FIRST_TARGETID], "Z": [4.26], "SIGMA": [0.2], "FUNCTION": ["tophat"]})
    table = measure_success(path, tmp_path / "out", lae_plugin.Settings(rate=0.6, priors=priors), fractions=[0.5, 1])
    assert list(table["N_SUCCESS"][:2]) == [1, 1]
    assert np.isnan(table["EFFTIME"]).all()


@pytest.mark.parametrize("has_links", [True, False], ids=["rrlae run", "rrdesi"])
def test_a_runs_output_supplies_its_coadds_and_the_settings_that_are_not_given(tmp_path, has_links):
    path = write_coadd(tmp_path / "coadd-x.fits", 2, extra=make_double_peak(6400.0, 60).astype("f4"))
    priors = Table({"TARGETID": [FIRST_TARGETID], "Z": [4.26], "SIGMA": [0.2], "FUNCTION": ["tophat"]})
    priors.write(priors_path := tmp_path / "priors.fits")
    lae_plugin.run(path, tmp_path / "run", lae_plugin.Settings(rate=0.6, priors=priors_path))
    if not has_links:
        (tmp_path / "run/coadd-x.fits").unlink()
    table = measure_success(tmp_path / "run", tmp_path / "out", lae_plugin.Settings(threshold=0.9), fractions=[1])
    assert table["N_SUCCESS"][0] == 1
    assert (table.meta["settings"]["rate"], table.meta["settings"]["threshold"]) == (0.6, 0.9)

    priors["Z"] = 3.0
    priors.write(priors_path, overwrite=True)
    with pytest.raises(UsageError, match=r"lae-x\.fits: its priors have changed"):
        measure_success(tmp_path / "run", tmp_path / "out")


def test_two_ranks_give_the_same_table_and_a_bad_file_fails_alone(production, table, tmp_path):
    (bad := tmp_path / "coadd-bad.fits").touch()
    command = [BIN / "rrlae", "success", production, bad, "-o", tmp_path, "--mpi", "--fractions", "0.001", "1"]
    command += ["--bins", "1", "100", "3000"]
    process = subprocess.run([BIN / "mpiexec", "-n", "2", *command], capture_output=True, text=True, timeout=300)
    assert (process.returncode, process.stdout.count("2 classified, 1 failed")) == (1, 1), process.stderr
    written = Table.read(tmp_path / "success.ecsv")
    assert list(written.meta["failed"]) == [str(bad)]
    np.testing.assert_array_equal(written["RECOVERY_LOW"], table["RECOVERY_LOW"])


def test_only_its_own_unedited_output_is_replaced(tmp_path):
    arguments = ["success", str(write_coadd(tmp_path / "coadd-x.fits", 1)), "-o", str(tmp_path), "--fractions", "1"]
    assert [main(arguments), main(arguments)] == [0, 0]
    edited = Table.read(tmp_path / "success.ecsv")
    edited["NOTE"] = "mine"
    edited.write(tmp_path / "success.ecsv", overwrite=True)
    assert main(arguments) == 2
    assert "NOTE" in Table.read(tmp_path / "success.ecsv").colnames


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--fractions 2", 2, "fractions must be"),
        ("--fractions nan", 2, "fractions must be"),
        ("--times 0", 2, "times must be"),
        ("--bins 3 1", 2, "bins must be"),
        ("--times 100", 1, "coadd-x.fits: SCORES has no TSNR2_LRG"),
    ],
)
def test_invalid_options_are_named(tmp_path, capsys, options, status, message):
    path = write_coadd(tmp_path / "coadd-x.fits", 1)
    assert main(["success", str(path), "-o", str(tmp_path / "out"), *options.split()]) == status
    assert message in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_gpu_gives_the_success_rates_of_the_cpu(production, table, tmp_path):
    on_gpu = measure_success(production, tmp_path, fractions=FRACTIONS, bins=[1, 100, 3000], device="cuda")
    assert (on_gpu.meta["failed"], list(on_gpu["N_SUCCESS"])) == ({}, list(table["N_SUCCESS"]))

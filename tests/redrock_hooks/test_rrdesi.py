import re
import sys
from pathlib import Path

import fitsio
import numpy as np
import pytest
from redrock.external.desi import rrdesi as stock_rrdesi
from redrock.templates import header2templatefiles

import redrock_hooks
from redrock_hooks.cli.options import parse_redrock_paths, split_options
from redrock_hooks.errors import InputError, UsageError
from redrock_hooks.io.redrock import read_redrock

pytestmark = pytest.mark.usefixtures("stub_templates")
REPLACE_ALL = "--plugins", "fake", "--fake-level", "-1"
PAGE = Path(__file__).parents[2] / "docs/plugins.md"


def rrdesi(*argv):
    redrock_hooks.rrdesi([*argv, "--mp", "1"])


def test_without_plugins_the_file_is_stock_and_torch_is_not_imported(tmp_path, mock, run_command):
    argv = ["-i", str(mock[0]), "-n", "1", "--mp", "1", "--out"]
    stock_rrdesi([*argv, str(tmp_path / "stock.fits")])
    process = run_command(sys.executable, "-X", "importtime", "-m", "redrock_hooks", *argv, tmp_path / "ours.fits")
    assert process.returncode == 0
    assert not re.search(r"\| +(torch|lae_plugin)$", process.stderr, re.MULTILINE)
    assert fitsio.read(tmp_path / "ours.fits").tobytes() == fitsio.read(tmp_path / "stock.fits").tobytes()
    assert sorted(path.name for path in tmp_path.glob("*.fits")) == ["ours.fits", "stock.fits"]


def test_the_model_file_shows_the_new_fit_and_the_stock_file_does_not(tmp_path, mock):
    targetids = fitsio.read(mock[0], "FIBERMAP")["TARGETID"][[2, 0]]
    out, model = tmp_path / "redrock-x.fits", tmp_path / "rrmodel-x.fits"
    outputs = "--out", out, "--mod", model, "--plugins-stock-outfile", tmp_path / "stock/redrock-x.fits"
    rrdesi(*REPLACE_ALL, "-i", mock[0], *outputs, "--targetids", ",".join(map(str, targetids)))
    stock = read_redrock(tmp_path / "stock/redrock-x.fits")
    assert not stock.overridden
    assert stock.redshifts.tobytes() == read_redrock(out).original.tobytes()
    rows = fitsio.read(out, "REDSHIFTS")
    assert rows["SPECTYPE"].tolist() == ["FAKE", "FAKE"]
    assert fitsio.read(model, "REDSHIFTS").tobytes() == rows.tobytes()
    assert fitsio.read(tmp_path / "fake-x.fits")["TARGETID"].tolist() == rows["TARGETID"].tolist()
    assert Path(header2templatefiles(fitsio.read_header(model))[-1]).parent == tmp_path
    for arm in "BRZ":
        assert fitsio.read(model, f"{arm}_MODEL")[:, 20:-20] == pytest.approx(3 + 4, rel=0.01)


def test_a_fit_with_archetypes_gets_a_wider_coeff(tmp_path, mock):
    (directory := tmp_path / "archetypes").mkdir()
    archetypes = {"ARCHETYPE": np.ones((1, 12000)), "SUBTYPE": np.array(["FLAT"])}
    for spectype in "GALAXY", "QSO":
        header = {"RRTYPE": spectype, "VERSION": "1", "CRVAL1": 500.0, "CDELT1": 1.0, "LOGLAM": False}
        fitsio.write(directory / f"rrarchetype-{spectype}.fits", archetypes, extname="ARCHETYPES", header=header)
    out, model, stock = (tmp_path / f"{prefix}-x.fits" for prefix in ("redrock", "rrmodel", "stock"))
    outputs = "-o", out, "--model", model, "--plugins-stock-outfile", stock
    rrdesi(*REPLACE_ALL, "-i", mock[0], "-n", 2, "--archetypes", directory, *outputs)
    assert fitsio.read(stock)["COEFF"].size == 2
    assert fitsio.read(out)["COEFF"].tolist() == fitsio.read(model)["COEFF"].tolist() == [[3, 4]] * 2


def test_redrocks_own_tophat_priors_constrain_its_fit(tmp_path, mock):
    targetids = fitsio.read(mock[0], "FIBERMAP")["TARGETID"]
    priors = np.array([(targetid, "tophat", 0.5, 0.2) for targetid in targetids], "i8,U10,f8,f8")
    priors.dtype.names = "TARGETID", "FUNCTION", "Z", "SIGMA"
    fitsio.write(tmp_path / "priors.fits", priors, extname="PRIORS")
    rrdesi(*REPLACE_ALL, "-i", mock[0], "-o", tmp_path / "redrock-x.fits", "--priors", tmp_path / "priors.fits")
    assert read_redrock(tmp_path / "redrock-x.fits").original["Z"] == pytest.approx(0.5, abs=0.1)


def test_exposures_and_several_infiles_give_one_row_a_target(tmp_path, shared):
    spectra = shared / "real/coadds/spectra-sv3-dark-26065.fits"
    (copy := tmp_path / "spectra-copy.fits").symlink_to(spectra)
    rrdesi(*REPLACE_ALL, "-i", spectra, copy, "-o", tmp_path / "fit.fits")
    targetids = fitsio.read(tmp_path / "fake-fit.fits")["TARGETID"].tolist()
    assert targetids == fitsio.read(tmp_path / "fit.fits")["TARGETID"].tolist()
    assert sorted(targetids) == sorted(set(fitsio.read(spectra, "FIBERMAP")["TARGETID"]))


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("--plugins nope -o {out}", "unknown plugin 'nope'; installed: .*lae"),
        ("--plugins fake --fake-level high -o {out}", "invalid float value"),
        ("--plugins lae --lae-model missing.safetensors -o {out}", "missing.safetensors"),
        ("--plugins fake --plugins-device tpu -o {out}", "must be cpu"),
        ("--plugins fake -d {out}", "needs --outfile"),
        ("--plugins fake -o {coadd}", "would overwrite"),
        ("--plugins fake -o {out} --model {out}", "would overwrite"),
        ("--plugins fake -o {out} --plugins-stock-outfile {out}", "would overwrite"),
        ("--lae-rate 0.6 -o {out}", "--lae-rate needs --plugins lae"),
        ("-o {out} --plugins-stock-outfile {out}", "needs --plugins"),
        ("--plugins fake -o {directory}/daily/redrock-x.fits", "daily production"),
    ],
)
def test_a_bad_request_is_rejected_before_the_fit(tmp_path, mock, monkeypatch, capsys, argv, cause):
    monkeypatch.setenv("DESI_SPECTRO_REDUX", str(tmp_path))
    with pytest.raises(UsageError, match=cause):
        rrdesi("-i", mock[0], *argv.format(out=tmp_path / "x.fits", coadd=mock[0], directory=tmp_path).split())
    assert "Loading targets" not in capsys.readouterr().out


def test_redrocks_options_and_their_abbreviations_stay_its_own():
    stock = ["--p", "priors.fits", "-oout.fits", "--inf", "a", "b", "--mp", "2", "--zscan-star=-1,1,1"]
    plugins, options, left = split_options(["--plugins", "fake,lae", "--lae-delta-v", "-100", *stock])
    assert ([plugin.name for plugin in plugins], options.lae_delta_v, left) == (["fake", "lae"], -100, stock)
    parse_redrock_paths(left, options)
    assert (options.infiles, options.outfile, options.model) == ([Path("a"), Path("b")], Path("out.fits"), None)


def test_help_shows_redrocks_options_and_the_plugins(capsys):
    with pytest.raises(SystemExit, match="0"):
        rrdesi("--help")
    assert {"--zscan-qso", "--plugins", "--lae-model"} <= set(capsys.readouterr().out.split())


def test_a_failing_plugin_leaves_redrocks_fit(tmp_path, mock):
    out = tmp_path / "redrock-x.fits"
    (tmp_path / "fake-x.fits").write_text("from an earlier fit")
    with pytest.raises(InputError, match=f"in plugin fake: .*injected failure. Redrock's own fit is kept in {out}"):
        rrdesi("--plugins", "fake", "--fake-fail", "scan", "-i", mock[0], "-n", "1", "-o", out)
    assert [hdu.get_extname() for hdu in fitsio.FITS(out)] == ["", "REDSHIFTS", "FIBERMAP", "EXP_FIBERMAP", "TSNR2"]
    assert not (tmp_path / "fake-x.fits").exists()


def test_a_failure_of_redrock_itself_ends_in_one_line(tmp_path, mock, monkeypatch):
    monkeypatch.setenv("RR_TEMPLATE_DIR", str(tmp_path / "nowhere"))
    with pytest.raises(InputError, match="Redrock failed, so no plugin ran"):
        rrdesi(*REPLACE_ALL, "-i", mock[0], "-n", "1", "-o", tmp_path / "redrock-x.fits")


def test_ranks_partition_a_files_spectra_even_if_some_left_redrock_early(tmp_path, mock, run_command):
    # Without a GPU, --max-gpuprocs is imitated: rank 1 returns at once, and rank 0 fits alone.
    script = f"""if True:
        import redrock.external.desi as desi, redrock_hooks
        from mpi4py import MPI
        stock = desi.rrdesi
        desi.rrdesi = lambda options, comm: None if comm.rank else stock(options, MPI.COMM_SELF)
        redrock_hooks.rrdesi({[*REPLACE_ALL, "-i", str(mock[0]), "-o", "redrock-x.fits"]}, MPI.COMM_WORLD)
    """
    assert run_command("mpiexec", "-n", 2, sys.executable, "-c", script, cwd=tmp_path).returncode == 0
    table = fitsio.read(tmp_path / "fake-x.fits")
    assert table["TARGETID"].tolist() == fitsio.read(tmp_path / "redrock-x.fits")["TARGETID"].tolist()
    assert len(set(table["PID"])) == 2


def test_a_plugin_that_fails_on_one_rank_ends_them_all(tmp_path, mock, run_command):
    failing_targetid, out = fitsio.read(mock[0], "FIBERMAP")["TARGETID"][-1], tmp_path / "redrock-x.fits"
    argv = (
        "--plugins",
        "fake",
        "--fake-fail",
        "scan",
        "--fake-failing-targetid",
        failing_targetid,
        "-i",
        mock[0],
        "-o",
        out,
    )
    process = run_command("mpiexec", "-n", 2, "rrdesi_mpi", *argv)
    assert process.returncode == 1
    assert process.stderr.count(f"Redrock's own fit is kept in {out}") == 1
    assert len(fitsio.read(out, "REDSHIFTS")) == 3


def test_the_plugin_page_installs_and_runs_beside_lae(tmp_path, shared, run_command, monkeypatch):
    (project := tmp_path / "project").mkdir()
    for name, text in re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", PAGE.read_text(), re.DOTALL):
        (project / name).write_text(text)
    offline = "--no-build-isolation", "--no-deps", "--no-index"
    installed = run_command(sys.executable, "-m", "pip", "install", *offline, "--target", tmp_path / "site", project)
    assert installed.returncode == 0, installed.stderr
    monkeypatch.syspath_prepend(tmp_path / "site")

    coadd, out = shared / "real/coadds/coadd-special-dark-27247.fits", tmp_path / "redrock-x.fits"
    rrdesi("--plugins", "lae", "coverage", "--coverage-min", "1.1", "-i", coadd, "-o", out)
    (row,), (original,) = fitsio.read(out, "REDSHIFTS"), fitsio.read(out, "ORIGINAL")
    assert (row["SPECTYPE"], row["ZWARN"]) == ("LAE", 2)
    assert original["SPECTYPE"] != "LAE"
    assert np.all(fitsio.read(tmp_path / "coverage-x.fits", "COVERAGE")["USABLE"] > 0.9)
    assert fitsio.read(tmp_path / "lae-x.fits", "LAE")["CLASS"] == ["LAE"]

import re
import shutil
from dataclasses import replace

import fitsio
import numpy as np
import pytest
from desitarget.cuts import isELG_colors
from matplotlib.figure import Figure
from matplotlib.image import imread
from matplotlib.path import Path as Outline

from lae_plugin.cli import main
from lae_plugin.constants import LYA
from lae_plugin.report import write_report
from lae_plugin.report.figures import population, spectra, write
from lae_plugin.report.inputs import ReportInputs
from lae_plugin.run_outputs import RunOutputs, find_run_outputs
from lae_plugin.science.catalog.build import build_catalog
from lae_plugin.science.detections import map_detections
from lae_plugin.science.stack.build import shift_to_rest_frame
from tests.report.sample_run import DETECTION_COUNT, write_sample_run
from tests.support.files import write_emline, write_run, write_truth_run
from tests.support.spectra import add_noise, make_lae


def get_figure_numbers(directory):
    return sorted(int(path.name.split("-")[1]) for path in (directory / "figures").glob("*.png"))


def get_skip_reasons(directory):
    return re.findall("Not drawn: (.*)</p>", (directory / "index.html").read_text("utf-8"))


def get_legend_labels(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def read_inputs(outdir):
    rest_frames = [frame for frames in map_detections(outdir, shift_to_rest_frame) for frame in frames]
    return ReportInputs(outdir, find_run_outputs(outdir), build_catalog(outdir), rest_frames)


@pytest.fixture(scope="module")
def sample_inputs(tmp_path_factory):
    return read_inputs(write_sample_run(tmp_path_factory.mktemp("sample")))


@pytest.fixture
def simulated_copy(simulated, tmp_path):
    """A copy of the simulated files that a test may modify."""
    return shutil.copytree(simulated[0].parent, tmp_path / "in") / simulated[0].name, simulated[1]


def test_a_run_gets_all_seven_figures_and_a_later_empty_one_keeps_none(simulated_copy, tmp_path, capsys):
    write_emline(simulated_copy[0])
    write_truth_run(*simulated_copy, tmp_path / "run")
    report = tmp_path / "report"
    assert main(["report", str(tmp_path / "run"), "-o", str(report)]) == 0
    assert capsys.readouterr().out.strip() == str(report / "index.html")
    assert get_figure_numbers(report) == list(range(9, 16)) and not get_skip_reasons(report)
    for source in re.findall('<img src="(.*?)"', (report / "index.html").read_text("utf-8")):
        assert imread(report / source).std() > 0.05
    write_truth_run(*simulated_copy, tmp_path / "run", limit=0)
    user_files = [report / name for name in ("grades.csv", "rrlae-page/grades.csv", "rrlae-page/spectra/mine.js")]
    for path in user_files:
        path.touch()
    write_report(tmp_path / "run", report)
    assert all(path.exists() for path in user_files)
    assert not get_figure_numbers(report) and not list(report.glob("rrlae-page/spectra/[0-9]*"))
    assert get_skip_reasons(report) == ["the run has no detections."] * 7


def test_one_detection_in_a_cut_down_file_gets_what_can_be_drawn(simulated_copy, tmp_path):
    coadd, truth = simulated_copy
    with fitsio.FITS(coadd, "rw") as hdus:
        hdus["FIBERMAP"].write_key("EXTNAME", "OLD")
        hdus.write({"TARGETID": truth["TARGETID"]}, extname="FIBERMAP")
    truth = truth.copy()
    truth["KIND"][truth["KIND"] == "AGN"] = "QSO"
    write_truth_run(coadd, truth, tmp_path / "run", limit=1)
    write_report(tmp_path / "run", tmp_path / "report")
    assert get_figure_numbers(tmp_path / "report") == [9, 11, 12, 14, 15]
    oxygen, colors = get_skip_reasons(tmp_path / "report")
    assert "emline" in oxygen and "FLUX_G" in colors


def test_the_figures_plot_redrocks_rows_and_count_the_files_they_lack(simulated, simulated_copy, tmp_path):
    write_emline(simulated_copy[0])
    detections = write_truth_run(*simulated_copy, tmp_path / "run")
    other_coadd = shutil.copy(simulated[0], tmp_path / "coadd-y.fits")
    write_truth_run(other_coadd, simulated[1], tmp_path / "run", limit=0, name="y", redrock=False)
    run = read_inputs(tmp_path / "run")
    laes = detections["TARGETID"][detections["CLASS"] == "LAE"]
    fits = fitsio.read(tmp_path / "run/redrock-x.fits", "REDSHIFTS")
    oii = fitsio.read(next(simulated_copy[0].parent.glob("emline-*")))["OII_FLUX"]
    is_lae = np.isin(fits["TARGETID"], laes)

    population.draw_redrock_redshifts(figure := Figure(), run)
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_ydata(), fits["Z"][is_lae])

    caption = population.draw_oii_deltachi2(figure := Figure(), run)
    expected = np.log10([values[is_lae & (oii > 0)] for values in (fits["DELTACHI2"], oii)]).clip([[-1], [-2]])
    np.testing.assert_allclose(figure.axes[2].lines[0].get_data(), expected, rtol=1e-5)
    assert "1 of 2 files are omitted" in caption
    assert {"all targets", f"LAEs ({expected.shape[1]})", "o2c = 0.9"} < set(get_legend_labels(figure))


def test_the_composite_has_a_legend_and_an_error_band_of_its_smoothed_noise(sample_inputs):
    spectra.draw_composite(figure := Figure(), sample_inputs)
    assert get_legend_labels(figure)[:2] == ["smoothed median", "its 1σ error"]  # noqa: RUF001
    axes = figure.axes[2]
    (wave, flux), (band,) = axes.lines[0].get_data(), axes.collections
    assert band.zorder < axes.lines[0].zorder
    vertices = np.concatenate([path.vertices for path in band.get_paths()])
    vertices = vertices[abs(vertices[:, 0] - 2100) < 150]
    half_width = np.median(abs(vertices[:, 1] - np.interp(vertices[:, 0], wave, flux)))
    assert half_width == pytest.approx(np.std((flux * (wave / 2100) ** 2)[abs(wave - 2100) < 150]), rel=0.3)


def test_the_labels_of_the_civ_composites_lie_outside_their_panels(sample_inputs):
    spectra.draw_civ_composites(figure := Figure(layout="constrained"), sample_inputs)
    figure.draw_without_rendering()
    assert [axes.texts[0].get_text().split("N = ")[1] for axes in figure.axes] == [str(DETECTION_COUNT - 2), "1"]
    for axes in figure.axes:
        label = axes.texts[0].get_window_extent()
        assert axes.bbox.x1 < label.x0 < label.x1 < figure.bbox.x1


def test_the_figures_follow_a_red_pilot_and_its_priors(tmp_path):
    z = np.array([5.3, 5.7, 5.75, 5.95])
    priors = {"PRIOR_FUNCTION": "tophat", "PRIOR_Z": 5.85, "PRIOR_SIGMA": 0.4, "Z_MIN": 5.0, "Z_MAX": 6.0}
    inputs = read_inputs(write_run(tmp_path, z, add_noise(make_lae(z), 0.1), **priors))
    population.draw_luminosities(figure := Figure(), inputs)
    assert get_legend_labels(figure)[:2] == ["LAEs (3)", "LAEs outside their prior (1)"]
    assert figure.axes[1].get_xlim() == pytest.approx((5.25, 6.05), abs=0.1)
    spectra.draw_composite(figure := Figure(), inputs)
    assert [axes.get_xlim()[1] for axes in figure.axes] == pytest.approx([9824 / 6.3] * 2, abs=1)
    spectra.draw_observed_frame(figure := Figure(), inputs)
    rows = figure.axes[0].collections[0].get_array()
    np.testing.assert_allclose(spectra.MAP_WAVE[rows[::2].argmax(axis=1), 0], LYA * (1 + z), atol=8)
    assert rows[1::2].mask.all() and rows[:, 0].mask.all()  # the gaps, and rest wavelengths below REST_WAVE


def test_the_figures_of_a_partial_run_say_so(sample_inputs, monkeypatch, tmp_path):
    titles = []
    monkeypatch.setattr(write, "FIGURES", write.FIGURES[5:6])
    monkeypatch.setattr(write, "save_figure", lambda figure, _: titles.append(figure.get_suptitle()))
    for problems in [], ["a file failed"]:
        write.write_figures(replace(sample_inputs, run_outputs=RunOutputs([], problems)), tmp_path)
    assert titles == ["", "PARTIAL RUN"]


def test_the_elg_outlines_are_desitargets_cuts():
    r_z, g_r = np.random.default_rng(0).uniform(-1, 2, (2, 2000))
    g = np.ones_like(r_z)
    vlo, lop = isELG_colors(g, g * 10 ** (0.4 * g_r), g * 10 ** (0.4 * (g_r + r_z)), gfiberflux=g)
    inside_lop, inside_vlo = (np.transpose(corners) for corners in population.ELG_OUTLINES.values())
    points = np.column_stack([r_z, g_r])
    np.testing.assert_array_equal(Outline(inside_lop).contains_points(points), lop)
    np.testing.assert_array_equal(Outline([*inside_vlo, inside_lop[-1]]).contains_points(points), vlo)


def test_a_moved_coadd_is_named_and_the_earlier_report_stays(simulated_copy, tmp_path, capsys):
    write_truth_run(*simulated_copy, tmp_path / "run", limit=0)
    index = write_report(tmp_path / "run", tmp_path / "report")
    earlier = index.read_bytes()
    write_truth_run(*simulated_copy, tmp_path / "run")
    simulated_copy[0].unlink()
    assert main(["report", str(tmp_path / "run"), "-o", str(index.parent)]) == 1
    assert f"{simulated_copy[0]} has moved" in capsys.readouterr().err
    assert index.read_bytes() == earlier


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("index.html", "."),
        ("index.html", "index.html"),
        ("figures/figure-15-composite.png", "."),
        ("rrlae-page/app.js", "."),
    ],
)
def test_a_file_of_the_user_is_not_replaced(name, output, tmp_path, capsys):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text("mine")
    assert main(["report", str(tmp_path), "-o", str(tmp_path / output)]) == 2
    assert name.split("/")[0] in capsys.readouterr().err
    assert path.read_text() == "mine"

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table

import lae_plugin
from lae_plugin.constants import HEII, LYA, OII, OIII
from lae_plugin.detect.model_paths import find_model_path
from redrock_hooks.errors import InputError, UsageError
from tests.report.sample_run import HIGH_Z, TARGETIDS, TWO_PEAKS, write_sample_run
from tests.support.files import FIRST_TARGETID, write_spectra
from tests.support.spectra import make_desispec_spectra, make_line, make_lya_line, make_noise

LAE, NO_LINE, OII_EMITTER, NO_DATA = TARGETS = FIRST_TARGETID + np.arange(4)
Z_LYA, Z_OII = 2.7, 0.25


@pytest.fixture(scope="module")
def images():
    flux, ivar = make_noise(len(TARGETS))
    flux[0] += make_lya_line(LYA * (1 + Z_LYA), 60)
    for wave in *OII, *OIII:
        flux[2] += make_line(wave * (1 + Z_OII), 40, 60, 60)
    ivar[3] = 0
    return flux, ivar


@pytest.fixture(scope="module")
def coadd(images, tmp_path_factory):
    return write_spectra(tmp_path_factory.mktemp("in") / "coadd-main-dark-1.fits", *images, {"TARGETID": TARGETS})


def get_panel(figure, title):
    return next(axes for axes in figure.axes if axes.get_title() == title)


def get_probabilities(figure):
    axes = get_panel(figure, "Class probabilities")
    return {label.get_text(): bar.get_width() for label, bar in zip(axes.get_yticklabels(), axes.patches, strict=True)}


def test_every_source_gives_the_line_and_the_probabilities_of_classify(coadd, images, tmp_path):
    Table({"TARGETID": [LAE], "Z": [2.7], "SIGMA": [0.2], "FUNCTION": ["tophat"]}).write(tmp_path / "priors.csv")
    settings, outdir = {"rate": 0.3, "priors": tmp_path / "priors.csv"}, tmp_path / "run"
    lae_plugin.run(coadd, outdir, lae_plugin.Settings(**settings))
    expected = lae_plugin.classify(coadd, **settings)[0]
    figures = [lae_plugin.plot_spectrum(source, LAE) for source in (outdir, str(*outdir.rglob("lae-*.fits")))]
    for source in coadd, make_desispec_spectra(*images, TARGETID=TARGETS):
        figures.append(lae_plugin.plot_spectrum(source, str(LAE), **settings))
    for figure in figures:
        assert f"TARGETID {LAE},  CLASS LAE" in figure.get_suptitle()
        assert get_probabilities(figure)["LAE"] == pytest.approx(expected["P_SOURCE_CLASS"], abs=1e-4)
        for wave, flux in (line.get_data() for line in get_panel(figure, "The line, not smoothed").lines):
            assert wave[flux.argmax()] == pytest.approx(LYA * (1 + Z_LYA), abs=1.5)
        assert np.mean(get_panel(figure, "He II").get_xlim()) == pytest.approx(HEII * (1 + expected["Z_SYS"]))
        assert "prior" in figure.axes[0].get_legend_handles_labels()[1]


def test_a_contaminant_shows_its_companion(coadd):
    figure = lae_plugin.plot_spectrum(coadd, OII_EMITTER)
    assert "CLASS OTHER" in figure.get_suptitle() and get_probabilities(figure).get("LAE", 0) < 0.01
    wave, flux = get_panel(figure, "[O III]").lines[0].get_data()
    assert wave[flux.argmax()] == pytest.approx(OIII[1] * (1 + Z_OII), abs=1.5) and flux.max() > 5


@pytest.mark.parametrize(("targetid", "title"), [(NO_LINE, "CLASS NONE"), (NO_DATA, "NO_DATA")])
def test_a_target_without_a_line_is_drawn_and_a_notebook_displays_it(coadd, targetid, title):
    figure = lae_plugin.plot_spectrum(coadd, targetid)
    assert title in figure.get_suptitle() and figure.axes[0].has_data() == (targetid == NO_LINE)
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_run_whose_model_has_changed_or_moved_shows_what_it_stored(coadd, tmp_path, caplog):
    outdir = write_sample_run(tmp_path)
    figure = lae_plugin.plot_spectrum(outdir, TARGETIDS[HIGH_Z])
    assert get_probabilities(figure) == {"LAE": pytest.approx(0.99)} and "has changed or moved" in caplog.text
    assert np.mean(get_panel(figure, "The line, not smoothed").get_xlim()) == pytest.approx(LYA * 6.6)
    labels = lae_plugin.plot_spectrum(outdir, TARGETIDS[TWO_PEAKS]).axes[0].get_legend_handles_labels()[1]
    assert "runner-up, z = 2.900, P = 0.01" in labels
    model = shutil.copy(find_model_path("fast"), tmp_path / "model.safetensors")
    lae_plugin.run(coadd, tmp_path / "run", lae_plugin.Settings(model))
    model.unlink()
    assert list(get_probabilities(lae_plugin.plot_spectrum(tmp_path / "run", LAE))) == ["LAE"]


def test_a_wrong_request_names_its_cause(coadd, tmp_path):
    outdir = write_sample_run(tmp_path)
    for source in coadd, outdir:
        with pytest.raises(InputError, match=f"{source}: has no TARGETID 7"):
            lae_plugin.plot_spectrum(source, 7)
    with pytest.raises(UsageError, match=r"all its digits, got 3\.9627e\+16"):
        lae_plugin.plot_spectrum(coadd, float(LAE))
    with pytest.raises(UsageError, match="give its coadd to set rate"):
        lae_plugin.plot_spectrum(outdir, LAE, rate=0.5)


def test_the_manuals_example_runs(coadd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lae_plugin.run(shutil.copy(coadd, "coadd-main-dark-27000.fits"), "OUTDIR")
    manual = (Path(__file__).parents[2] / "docs/report.md").read_text("utf-8")
    (example,) = re.findall("```python(.*?)```", manual, re.S)
    exec(re.sub(r"\d{17}", str(LAE), example), {})
    assert Path("target.pdf").read_bytes().startswith(b"%PDF")

"""What a card shows."""

# ruff: noqa: RUF001

import shutil

import numpy as np
import pytest
from playwright.sync_api import expect

from lae_plugin.cli import main
from lae_plugin.common.redshift import compute_velocity_offset
from lae_plugin.constants import LYA, OII, OIII
from lae_plugin.detect.grid import MERGED_WAVE
from lae_plugin.detect.source_classes import SourceClass
from lae_plugin.detect.verdicts import Flag
from lae_plugin.report import write_report
from lae_plugin.report.descriptions import CLASS_DESCRIPTIONS, FLAG_DESCRIPTIONS
from tests.report.browser import COUNT_REDROCK_PIXELS, get_shown_targetid, open_page
from tests.report.sample_run import (
    HIGH_Z,
    KEPT,
    NEAR_MISS,
    ROW_COUNT,
    TARGETIDS,
    TWO_PEAKS,
    Z_LYA,
    make_sample_spectra,
    write_sample_run,
)
from tests.support.files import write_run
from tests.support.spectra import make_gaussian_line, make_lae


def show_row(page, index, row):
    """Open the card of a row of the sample run, and return its measurements by name."""
    page.goto(f"{index.as_uri()}#targetid={TARGETIDS[row]}")
    expect(page.locator("#targetid")).to_have_text(str(TARGETIDS[row]))
    get_shown_targetid(page)
    names, values = (page.locator(f"#measurements {tag}").all_inner_texts() for tag in ("dt", "dd"))
    return dict(zip(names, values, strict=True))


def test_each_card_has_its_own_spectrum_and_a_model_of_its_line(page, index):
    flux, ivar = make_sample_spectra()
    for row in 0, HIGH_Z, NEAR_MISS:
        show_row(page, index, row)
        curves = page.evaluate("['flux', 'noise', 'lae_model'].map((name) => panels.spectrum[name].join())")
        drawn, noise, model = (np.array(curve.split(","), float) for curve in curves)
        np.testing.assert_allclose(drawn, flux[row] * (ivar[row] > 0), atol=0.13 * 0.3)
        np.testing.assert_allclose(noise[3000:4900], 0.3 * (ivar[row, 3000:4900] > 0), atol=0.09 * 0.3)  # one arm
        assert abs(compute_velocity_offset(MERGED_WAVE[model.argmax()] / LYA - 1, Z_LYA[row])) < 200


def test_a_card_shows_the_prior_the_likeliest_class_and_the_runner_up(page, index):
    measurements = show_row(page, index, TWO_PEAKS)
    assert measurements["z of Lyα peak"] == "2.1400 ± 0.0001" and measurements["z systemic"] == "2.1374"
    assert measurements["Runner-up z of Lyα"] == "2.9000, P = 0.01"
    assert measurements["Prior"] == "1% LAEs, z = 1.97–3.57 (no redshift prior)"
    assert measurements["C IV/Lyα"] == "0.00"  # -0.001
    assert "Redrock's Δχ²" in measurements
    expect(page.locator("#prior-key")).to_be_hidden()
    assert show_row(page, index, NEAR_MISS)["Likeliest class"] == "[O II] emitter, P = 0.65"
    assert show_row(page, index, HIGH_Z)["Prior"] == "60% LAEs, z = 5.55–5.75 (tophat)"
    expect(page.locator("#prior-key")).to_be_visible()
    expect(page.locator(".hypothesis:not(.unphysical) h3", has_text="If Hα")).to_contain_text("z 0.222")


def test_every_flag_and_class_has_a_description():
    assert list(FLAG_DESCRIPTIONS) == list(Flag.__members__)
    assert [*CLASS_DESCRIPTIONS, "NOT_LAE"] == list(SourceClass.__members__)


def test_a_card_explains_its_flags_panels_smoothing_and_zoom(page, index):
    show_row(page, index, KEPT)
    expect(page.locator("#flags")).to_contain_text(FLAG_DESCRIPTIONS["KEPT_REDROCK"])
    for text in "Where other lines would be", "3σ excess at the marks", "Faded: impossible", "your grade":
        expect(page.get_by_text(text)).to_be_in_viewport()
    expect(page.locator(".unphysical h3").first).to_contain_text("z < 0")
    expect(page.locator("#smoothing")).to_contain_text("σ = 2.4 Å")
    page.keyboard.type("sss")
    expect(page.locator("#smoothing")).to_contain_text("Not smoothed")
    page.drag_and_drop(
        "#spectrum", "#spectrum", source_position={"x": 99, "y": 50}, target_position={"x": 150, "y": 50}
    )
    assert page.evaluate("panels.range[1] - panels.range[0]") < 600
    page.click("#zoom-out")
    assert page.evaluate("panels.range") == pytest.approx(MERGED_WAVE[[0, -1]])


def test_a_contaminants_companion_colors_its_panel_and_understated_noise_does_not(page, tmp_path):
    oiii = OIII[1] / np.mean(OII) * LYA * (1 + 2.5)
    flux = make_lae(2.5) + 70 * make_gaussian_line(oiii) + np.resize([1, 1, 0, -1, -1], MERGED_WAVE.size)
    outdir = write_run(tmp_path, [2.5], (flux, np.full_like(flux, 1e4)))
    open_page(page, write_report(outdir, tmp_path / "report"))
    expect(page.locator("canvas.detected")).to_have_attribute("title", "[O III], if the line is [O II]")
    expect(page.locator("#redrock-key")).to_have_text("No Redrock model: no redrock file")
    page.click("canvas.detected")
    page.hover("#spectrum")
    assert float(page.inner_text("#cursor").split("rest ")[1].split()[0]) == pytest.approx(OIII[1], abs=10)


def test_spectra_load_on_demand_and_a_missing_chunk_is_named(page, index, tmp_path):
    copy = shutil.copytree(index.parent, tmp_path / "copy")
    (copy / "rrlae-page/spectra/1.js").unlink()
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    open_page(page, copy / "index.html")
    assert sum("/spectra/" in url for url in requests) == 1
    page.select_option("[name=direction]", "1")
    expect(page.locator("#error-message")).to_contain_text("1.js is missing or corrupt")
    expect(page.locator("#spectrum")).to_be_hidden()


def test_an_open_tab_does_not_show_the_spectra_of_a_report_written_since(page, tmp_path):
    open_page(page, write_report(write_sample_run(tmp_path), tmp_path / "report"))
    write_report(write_sample_run(tmp_path, CLASS=["NONE", *["LAE"] * (ROW_COUNT - 1)]), tmp_path / "report")
    page.select_option("[name=direction]", "1")
    expect(page.locator("#error-message")).to_contain_text("Reload it")


def test_names_from_files_stay_text(page, tmp_path):
    name = "<b id=bold>a & 'b' {{ 1 }} é"
    outdir = write_sample_run(tmp_path, name="<b id=bold>").rename(tmp_path / name)
    open_page(page, write_report(outdir, tmp_path / "a #1 100%"))
    expect(page.locator("h1 span")).to_have_text(name)
    expect(page.locator("#source")).to_have_text("lae-<b id=bold>.fits")
    expect(page.locator("#bold")).to_have_count(0)


def test_redrocks_model_is_drawn_until_the_models_are_hidden(page, write_fitted_run, tmp_path):
    open_page(page, write_report(write_fitted_run(COEFF=[0, 0, 30, *[0] * 7]), tmp_path / "report"))
    expect(page.locator("#redrock-key")).to_have_text("Redrock's model")
    assert page.evaluate(COUNT_REDROCK_PIXELS) > 50
    page.keyboard.type("m")
    assert page.evaluate(COUNT_REDROCK_PIXELS) == 0


def test_a_partial_run_is_rejected_or_gets_a_banner(page, tmp_path, capsys):
    outdir = write_sample_run(tmp_path)
    (outdir / "lae-<i>.fits").write_text("corrupt")
    argv = ["report", str(outdir), "-o", str(tmp_path / "report")]
    assert main(argv) == 1 and "lae-<i>.fits" in capsys.readouterr().err
    assert not (tmp_path / "report").exists()
    assert main([*argv, "--allow-partial"]) == 0
    open_page(page, tmp_path / "report/index.html")
    page.click("#show-figures")
    page.click("#partial :text('Partial run')")
    expect(page.locator("#partial li")).to_contain_text("lae-<i>.fits")
    (outdir / "lae-<i>.fits").unlink()
    assert main([*argv, "--allow-partial"]) == 0
    page.reload()
    expect(page.locator("#partial")).to_have_count(0)


def test_a_run_without_detections_says_so(page, tmp_path):
    outdir = write_sample_run(tmp_path, CLASS="NONE", P_LAE=0, FLAGS=0)
    page.goto(write_report(outdir, tmp_path / "report").as_uri())
    page.keyboard.type("2jnsmupzcle")
    expect(page.locator("#empty-message")).to_have_text("This run has no detections.")
    expect(page.locator("#notice")).to_contain_text("no grades to export")

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table

from lae_plugin.cli import main
from lae_plugin.common.tables import read_table, write_table
from lae_plugin.detect.prior import make_priors
from lae_plugin.forest import load_model, predict, save_model, training
from lae_plugin.pipeline.priors import load_priors

pytestmark = pytest.mark.usefixtures("small_forest")


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch, galaxies):
    monkeypatch.chdir(tmp_path)
    write_table(galaxies, "table.csv")


def run_forest(line):
    return main(["forest", *shlex.split(line)])


def parse_strict_json(text):
    return json.loads(text, parse_constant=lambda constant: pytest.fail(f"{constant} is not JSON"))


def test_the_example_in_the_manual_runs(capsys):
    blocks = (Path(__file__).parents[2] / "docs/forest.md").read_text(encoding="utf-8").split("```")
    for line in blocks[1].splitlines()[1:]:
        assert run_forest(line.removeprefix("rrlae forest")) == 0
    exec(blocks[3].removeprefix("python"), {})
    assert read_table("targets.fits")["selected"].sum() == 500
    assert re.search(r"expected yield.*\n[1-9]\d* fibers for", capsys.readouterr().out, re.DOTALL)
    plots = {"evaluation", "spearman", "ew_trends", "distributions", "main_sequence"}
    assert {path.stem for path in Path("forest-plots").glob("*.png")} == plots


def test_evaluate_prints_only_json_even_with_one_feature_and_no_survey(galaxies, capsys):
    galaxies.rename_column("ebv", "$dust_{")
    write_table(galaxies["$dust_{", "ew_lya"], "table.csv")
    assert run_forest("evaluate table.csv --features '$dust_{' --splits 2 --json") == 0
    result = parse_strict_json(capsys.readouterr().out)
    assert all(
        0 <= result[key + end] <= 1 for key in ("accuracy", "precision", "recall", "auc") for end in ("", "_std")
    )
    assert result["mass_only"] is result["transfer"] is None


def test_train_takes_features_columns_a_redshift_range_and_a_search(galaxies, monkeypatch, capsys):
    monkeypatch.setattr(training, "GRID_TREES", [35])
    monkeypatch.setattr(training, "GRID_DEPTHS", [4])
    options = "--features log_mass,EBV --column log_mass=log_sfr --z-range 3 5 --search"
    assert run_forest(f"train table.csv -o model.npz {options}") == 0
    model = load_model("model.npz")
    assert model.columns == {"log_mass": "log_sfr", "ebv": "ebv"}
    assert 3 <= model.ranges["z"][0] < model.ranges["z"][1] <= 5
    assert "35 trees, depth 4, 2 features" in capsys.readouterr().out


def test_predict_passes_text_through_and_accepts_an_empty_table(forest_model, galaxies):
    save_model(forest_model, "model.npz")
    galaxies["id"] = [f"{number:04}" for number in range(200)]
    galaxies["note"] = ['Lië; "bright", maybe', "NA"] * 100
    for rows in 200, 0:
        write_table(galaxies[:rows], "table.csv")
        assert run_forest("predict model.npz table.csv -o out.csv --overwrite --purity 0.6") == 0
        result = read_table("out.csv")
        assert list(result["id"]) == list(galaxies["id"][:rows]) and list(result["note"]) == list(
            galaxies["note"][:rows]
        )


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("train table.csv -o table.csv", 2, "is an input"),
        ("predict table.csv table.csv -o table.csv", 2, "is an input"),
        ("predict table.csv table.csv -o out.xlsx", 2, "must end in"),
        ("predict table.csv table.csv -o out.csv", 1, "table.csv: not a valid model"),
        ("synthetic -o table.csv", 2, "exists"),
        ("correlate gone.csv", 1, "gone.csv: no such file"),
        ("ew table.csv --z 3", 1, "table.csv: no column wave"),
    ],
)
def test_an_invalid_request_names_its_cause_and_changes_nothing(line, status, cause, capsys):
    before = Path("table.csv").read_bytes()
    assert run_forest(line) == status
    assert cause in capsys.readouterr().err
    assert [path.read_bytes() for path in Path().iterdir()] == [before]


def test_plots_replace_earlier_plots_and_no_other_file(galaxies, capsys):
    write_table(galaxies["ebv", "ew_lya"], "table.csv")
    for name in "ew_trends.png", "evaluation.png":
        Path(name).write_bytes(b"mine")
    assert run_forest("correlate table.csv -o .") == run_forest("evaluate table.csv -o .") == 2
    assert "ew_trends.png exists" in capsys.readouterr().err
    assert [path.read_bytes() for path in Path().glob("*.png")] == [b"mine"] * 2
    assert run_forest("correlate table.csv -o . --overwrite") == run_forest("correlate table.csv -o .") == 0


def test_predictions_serve_as_the_detectors_priors(forest_model, galaxies):
    galaxies["TARGETID"] = 39627000000000001 + np.arange(len(galaxies))
    predicted = predict(forest_model, galaxies, "priors.csv")
    priors = make_priors(len(galaxies))
    load_priors("priors.csv").update_priors(priors, galaxies["TARGETID"].data)
    np.testing.assert_allclose(priors["RATE"], predicted["p_lae"], rtol=1e-6)
    assert set(priors["PRIOR_FUNCTION"]) == {""}


def test_ew_prints_one_spectrum_or_a_list(capsys):
    wave = np.arange(4600, 5200, 2.0)
    flux = 1 + 100 * np.exp(-0.5 * ((wave - 4863) / 5) ** 2) / (5 * np.sqrt(2 * np.pi))
    write_table(Table({"wave": wave, "flux": flux, "error": np.full(len(wave), 0.1)}), "one.csv")
    Path("list.csv").write_text("file,z,mag\none.csv,3,\ngone.csv,3,24\n")
    assert run_forest("ew one.csv --z 3 --json") == 0
    fit = parse_strict_json(capsys.readouterr().out)
    assert (fit["flux"], fit["ew"]) == pytest.approx((100, 25), rel=1e-3) and min(fit["flux_err"], fit["ew_err"]) > 0
    assert run_forest("ew list.csv --json") == 1
    assert [(row["ew"], row["mag"]) for row in parse_strict_json(capsys.readouterr().out)] == [
        (fit["ew"], None),
        (None, 24),
    ]
    assert (run_forest("ew one.csv --z 3"), run_forest("ew list.csv -o widths.ecsv")) == (0, 1)
    assert capsys.readouterr().out.count("25.0") == len(read_table("widths.ecsv")) == 2


def test_without_the_extra_the_message_names_its_pip_line(monkeypatch, capsys):
    for name in [name for name in sys.modules if name.startswith("lae_plugin.forest")]:
        monkeypatch.delitem(sys.modules, name)
    for name in [name for name in sys.modules if name.startswith(("sklearn", "joblib"))]:
        monkeypatch.setitem(sys.modules, name, None)
    assert run_forest("train table.csv -o model.npz") == 2
    assert re.search(r"pip install .*\[forest\]", capsys.readouterr().err)


def test_torch_is_never_imported():
    script = """
import sys
from lae_plugin.cli import main
assert main("forest train table.csv -o model.npz".split()) == 0
assert main("forest predict model.npz table.csv -o out.fits".split()) == 0
import lae_plugin.forest.plots.correlation, lae_plugin.forest.plots.evaluation
assert not [name for name in sys.modules if name.split(".")[0] == "torch"]
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "500 trees, depth 20, 3 features per split" in process.stdout

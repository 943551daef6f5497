import re
from pathlib import Path

from matplotlib.image import imread

from lae_plugin.cli import main


def test_the_demo_shows_the_plugin_and_then_the_priors_correcting_redshifts(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("RR_TEMPLATE_DIR", raising=False)
    assert main(["demo", "-o", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    counts = re.findall(r"^ +(\d+)  (?:Redrock alone|with the plugin)", printed, re.M)
    redrock, plugin, with_rate, with_priors = map(int, counts)
    assert redrock + 5 < plugin < with_rate < with_priors
    assert int(re.search(r"False LAEs.*: (\d+)", printed)[1]) <= 1
    assert Path(printed.split()[-1]).samefile(tmp_path / "report/index.html")
    assert imread(tmp_path / "faint-lae.png").std() > 0.05


def test_the_demo_replaces_no_file_of_the_user(tmp_path, capsys):
    (tmp_path / "rrdesi.log").write_text("mine")
    assert main(["demo", "-o", str(tmp_path)]) == 2
    assert "rrdesi.log was not written by rrlae demo" in capsys.readouterr().err
    assert (tmp_path / "rrdesi.log").read_text() == "mine"

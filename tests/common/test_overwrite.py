import errno
from pathlib import Path

import pytest

from lae_plugin.cli import main
from lae_plugin.common.overwrite import check_output
from lae_plugin.training.mock import write_mock
from redrock_hooks.errors import UsageError

FORMAT1 = Path(__file__).parents[1] / "format1"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("overwriting")
    write_mock(directory / "mock", 8, lae_rate=1)
    assert main(["run", str(directory / "mock"), "-o", str(directory / "out")]) == 0
    assert main(["forest", "synthetic", "-n", "80", "-o", str(directory / "galaxies.csv")]) == 0
    return directory


@pytest.mark.parametrize(
    "command",
    [
        "catalog out -o laes.fits",
        "forest synthetic -n 5 -o synthetic.csv",
        "stack out -o stack.fits",
        "train --steps 1 --batch-size 8 -o model.safetensors",
        "forest train galaxies.csv -o other.npz",
        f"forest predict {FORMAT1 / 'forest.skops'} galaxies.csv -o chosen.csv",
    ],
)
def test_an_existing_file_is_replaced_only_with_overwrite(command, directory, monkeypatch, capsys):
    monkeypatch.chdir(directory)
    argv, notes = command.split(), b"notes on redrock-lae: N_DETECTIONS STACKVER outside_training"
    (output := directory / argv[-1]).write_bytes(notes)
    assert main(argv) == 2
    assert f"{argv[-1]} exists; use --overwrite" in capsys.readouterr().err
    assert output.read_bytes() == notes
    assert main([*argv, "--overwrite"]) == 0
    assert output.read_bytes() != notes


def test_overwrite_never_replaces_an_input_or_a_directory(tmp_path):
    (tmp_path / "table.csv").write_text("z\n1\n")
    (tmp_path / "link.csv").symlink_to(tmp_path / "table.csv")
    with pytest.raises(UsageError, match="is an input"):
        check_output(tmp_path / "table.csv", None, tmp_path / "link.csv", overwrite=True)
    with pytest.raises(UsageError, match="is a directory"):
        check_output(tmp_path, overwrite=True)


@pytest.mark.parametrize("name", ["galaxies.csv", "galaxies.fits", "galaxies.vot"])
def test_a_write_error_names_the_output_and_leaves_no_file(name, tmp_path, monkeypatch, capsys):
    def fail(descriptor):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr("os.fsync", fail)
    assert main(["forest", "synthetic", "-n", "5", "-o", str(tmp_path / name)]) == 1
    assert f"{tmp_path / name}: Disk quota exceeded" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())

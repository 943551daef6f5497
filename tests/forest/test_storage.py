import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from lae_plugin.forest import load_model, save_model, storage
from lae_plugin.forest.trees import Trees
from redrock_hooks.errors import InputError
from tests.support.fuzzing import corrupt_bytes

X = np.random.default_rng(0).normal([9, 1, 0.1, 1, 0.3, 1.4, 2, 0.5], 0.5, (200, 8))
X[::7, 5] = np.nan


@pytest.fixture
def model(forest_model):
    sizes = forest_model.trees.sizes[:3]
    return replace(forest_model, trees=Trees(sizes, forest_model.trees.nodes[: sizes.sum()].copy()))


@pytest.fixture
def path(model, tmp_path):
    save_model(model, tmp_path / "model.npz")
    return tmp_path / "model.npz"


def replace_members(path, **members):
    with np.load(path) as archive:
        members = dict(archive) | members
    np.savez(path, **members)


@pytest.mark.parametrize("name", ["model.npz", "model.skops", "model"])
def test_a_saved_model_gives_the_same_scores_under_any_name(model, tmp_path, name):
    save_model(model, tmp_path / name)
    loaded = load_model(tmp_path / name)
    assert list(loaded.compute_scores(X)) == list(model.compute_scores(X))
    assert replace(loaded, trees=None) == replace(model, trees=None)
    with pytest.raises(ValueError, match="shape"):
        loaded.compute_scores(X[:, :2])


def test_a_pickled_member_is_not_loaded(path):
    replace_members(path, nodes=np.array([{}], object))
    with pytest.raises(InputError, match="allow_pickle=False"):
        load_model(path)


@pytest.mark.parametrize(
    ("field", "value"),
    [("left_child", 0), ("left_child", 10**9), ("right_child", -1), ("feature", 8), ("feature", -2), ("vote", np.nan)],
)
def test_a_tree_with_a_cycle_or_an_index_out_of_bounds_is_rejected(model, path, field, value):
    model.trees.nodes[field][0] = value
    save_model(model, path)
    with pytest.raises(InputError, match=r"model\.npz: .*a tree"):
        load_model(path)


@pytest.mark.parametrize(
    "change", [{"format": "redrock-lae forest 3"}, {"features": ["ebv"]}, {"calibration": [np.nan, 0]}, {"ranges": 3}]
)
def test_an_invalid_description_is_rejected(path, change):
    with np.load(path) as archive:
        description = json.loads(archive["description"].item())
    replace_members(path, description=json.dumps(description | change))
    with pytest.raises(InputError, match="not a valid model"):
        load_model(path)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_TREES", "MAX_DEPTH"])
def test_a_model_past_a_size_limit_is_rejected(path, monkeypatch, limit):
    monkeypatch.setattr(storage, limit, 2)
    with pytest.raises(InputError, match=r"(limit of|from 1 to) 2"):
        load_model(path)


def test_random_corruption_is_detected_or_harmless(model, path):
    content = path.read_bytes()
    for corrupt in [*corrupt_bytes(content, 40), content[:0], content[:100], content[:-10]]:
        path.write_bytes(corrupt)
        try:
            assert list(load_model(path).compute_scores(X)) == list(model.compute_scores(X))
        except InputError as error:
            assert str(path) in str(error)


def test_random_corruption_under_a_valid_checksum_gives_probabilities_or_a_message(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    outcomes = set()
    for corrupt_name in members:
        for corrupt in corrupt_bytes(members[corrupt_name], 40, byte_count=2):
            with zipfile.ZipFile(path, "w") as archive:
                for name, content in (members | {corrupt_name: corrupt}).items():
                    archive.writestr(name, content)
            try:
                scores = load_model(path).compute_scores(X)
                outcomes.add(bool(((scores >= 0) & (scores <= 1)).all()))
            except InputError:
                outcomes.add("rejected")
    assert outcomes == {True, "rejected"}

"""The model file: an ``.npz`` archive of a JSON description, the tree sizes and the nodes.

Format 1 holds the same three values in a skops archive, which is also a zip file of ``.npy`` members.
"""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from lae_plugin.forest.model import Model
from lae_plugin.forest.trees import NO_CHILD, NODE_DTYPE, Trees
from redrock_hooks.errors import InputError
from redrock_hooks.io.atomic import write_atomically
from redrock_hooks.io.fits import require_file

FORMATS = "redrock-lae forest 1", "redrock-lae forest 2"
MAX_BYTES = 10**9  # uncompressed
MAX_TREES = 10_000
MAX_DEPTH = 100


def save_model(model: Model, path: Path | str) -> None:
    """Write `model` atomically to `path`, whatever its suffix."""
    description = {"format": FORMATS[-1]} | {name: value for name, value in vars(model).items() if name != "trees"}
    archive = io.BytesIO()
    np.savez_compressed(archive, description=json.dumps(description), sizes=model.trees.sizes, nodes=model.trees.nodes)
    write_atomically(Path(path), archive.getvalue())


def load_model(path: Path | str) -> Model:
    """Read and validate a model of any format, running no code from the file. Raises InputError if it is invalid."""
    require_file(Path(path))
    try:
        with zipfile.ZipFile(path) as members, np.load(path, allow_pickle=False) as archive:
            size = sum(member.file_size for member in members.infolist())
            _require(size <= MAX_BYTES, f"its uncompressed size exceeds the limit of {MAX_BYTES} bytes")
            if "schema.json" in archive:
                text, *arrays = json.loads(members.read("schema.json"))["content"]
                return _build_model(json.loads(text["content"]), *(archive[array["file"]] for array in arrays))
            return _build_model(archive["description"].item(), archive["sizes"], archive["nodes"])
    except Exception as error:  # zipfile, zlib, json and numpy each raise their own types
        raise InputError(f"{path}: not a valid model from `rrlae forest train`: {error}") from error


def _require(condition: Any, cause: str) -> None:
    if not condition:
        raise ValueError(cause)


def _build_model(text: str, sizes: np.ndarray, nodes: np.ndarray) -> Model:
    description = json.loads(text)
    _require(description["format"] in FORMATS, f"format must be one of {FORMATS}, got {description['format']!r}")
    features = tuple(str(name) for name in description["features"])
    columns = {name: str(description["columns"][name]) for name in features}
    ranges = {name: (float(low), float(high)) for name, (low, high) in description["ranges"].items()}
    slope, intercept = (float(value) for value in description["calibration"])
    _require(0 < len(features) == len(columns), "features must be unique and not empty")
    _require(0 <= slope < 1e3 and abs(intercept) < 1e3, "calibration is out of range")
    _require(nodes.dtype == NODE_DTYPE and nodes.ndim == 1 and sizes.dtype == np.int64, "an array has the wrong dtype")
    _require(sizes.ndim == 1 and 0 < len(sizes) <= MAX_TREES, f"the tree count must be from 1 to {MAX_TREES}")
    _require(sizes.min() > 0 and sum(sizes.tolist()) == len(nodes), "the tree sizes do not sum to the node count")
    _validate_trees(trees := Trees(sizes, nodes), len(features))
    return Model(trees, features, columns, ranges, (slope, intercept), dict(description["training"]))


def _validate_trees(trees: Trees, feature_count: int) -> None:
    """Raise ValueError unless every traversal stays within the arrays and ends at a leaf."""
    is_split, leaf_scores = trees.nodes["left_child"] != NO_CHILD, trees.nodes["vote"]
    indices = np.sort(np.concatenate([trees.roots, trees.children[is_split].ravel()]))
    _require(np.array_equal(indices, np.arange(len(is_split))), "a tree's nodes do not each have one parent")
    _require(np.isin(trees.nodes["feature"][is_split], range(feature_count)).all(), "a tree splits on no feature")
    _require(((leaf_scores >= 0) & (leaf_scores <= 1)).all(), "a tree's score is not from 0 to 1")
    level = trees.roots
    for _ in range(MAX_DEPTH + 1):
        level = trees.children[level[is_split[level]]].ravel()
    _require(not len(level), f"a tree is deeper than the limit of {MAX_DEPTH}")

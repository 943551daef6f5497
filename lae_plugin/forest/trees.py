"""Decision trees as plain arrays, and their traversal.

scikit-learn has no public way to rebuild a tree from stored nodes, so a compiled loop traverses them here.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numba
import numpy as np
from joblib import Parallel, cpu_count, delayed

if TYPE_CHECKING:
    from collections.abc import Sequence

    from sklearn.tree import DecisionTreeClassifier

# The stored form of a node. Child indices count from the tree's root; `vote` is the weighted fraction of LAEs.
NODE_DTYPE = np.dtype(
    [
        ("left_child", "<i4"),
        ("right_child", "<i4"),
        ("feature", "<i4"),
        ("threshold", "<f8"),
        ("missing_go_to_left", "u1"),
        ("vote", "<f8"),
    ]
)
NO_CHILD = -1
CHUNK_SIZE = 1024  # rows that traverse a tree together, and stay in the CPU cache meanwhile
MAX_WORKERS = 16  # a login node has hundreds of cores, and other users


@dataclass(frozen=True)
class Trees:
    """The nodes of all trees, concatenated. The traversal checks no bounds: `load_model` validates stored nodes."""

    sizes: np.ndarray  # node count of each tree
    nodes: np.ndarray

    @classmethod
    def from_estimators(cls, estimators: Sequence[DecisionTreeClassifier]) -> Trees:
        trees = [estimator.tree_ for estimator in estimators]
        fields = [
            (t.children_left, t.children_right, t.feature, t.threshold, t.missing_go_to_left, t.value[:, 0, 1])
            for t in trees
        ]
        nodes = np.rec.fromarrays([np.concatenate(field) for field in zip(*fields, strict=True)], NODE_DTYPE)
        return cls(np.array([tree.node_count for tree in trees], np.int64), np.asarray(nodes).view(NODE_DTYPE))

    @cached_property
    def roots(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def children(self) -> np.ndarray:
        """Shape (nodes, 2): the index in `nodes` of each left and right child, or 0 for a leaf."""
        children = np.column_stack([self.nodes["left_child"], self.nodes["right_child"]])
        offsets = np.repeat(self.roots, self.sizes)[:, None]
        return np.where(children[:, :1] == NO_CHILD, 0, children + offsets).astype(np.uint32)

    def compute_tree_scores(self, x: np.ndarray) -> np.ndarray:
        """Shape (trees, rows): the LAE fraction of the leaf that each row of `x` reaches."""
        return _traverse(np.ascontiguousarray(x, np.float32), self.roots, self.children, self.nodes)

    def compute_scores(self, x: np.ndarray) -> np.ndarray:
        """The mean of `compute_tree_scores`, which equals scikit-learn's `predict_proba` for the LAE class."""
        chunks = np.array_split(x, len(x) // CHUNK_SIZE + 1)
        parallel = Parallel(min(count_workers(), len(chunks)), require="sharedmem")
        average = delayed(lambda chunk: self.compute_tree_scores(chunk).mean(axis=0))
        return np.concatenate(parallel(map(average, chunks)))


def count_workers() -> int:
    return min(cpu_count(), MAX_WORKERS)


@numba.njit(nogil=True)
def _traverse(x: np.ndarray, roots: np.ndarray, children: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Advance all rows one level at a time. The inner loop has no branch for the CPU to mispredict."""
    scores = np.empty((len(roots), len(x)))
    node_indices, active_rows = np.empty(len(x), np.uint32), np.empty(len(x), np.uint32)
    for tree, root in enumerate(roots):
        for row in range(len(x)):
            node_indices[row], active_rows[row] = root, row
        active_count = len(x) if children[root, 0] else 0
        while active_count:
            remaining_count = 0
            for position in range(active_count):
                row = active_rows[position]
                node = nodes[node_indices[row]]
                value = x[row, np.uint32(node["feature"])]
                # Exactly scikit-learn's comparison: some of its releases store a threshold of NaN.
                goes_left = (value <= node["threshold"]) | ((value != value) & (node["missing_go_to_left"] != 0))
                node_indices[row] = child = children[node_indices[row], np.uint8(not goes_left)]
                active_rows[remaining_count] = row
                remaining_count += children[child, 0] != 0
            active_count = remaining_count
        for row in range(len(x)):
            scores[tree, row] = nodes[node_indices[row]]["vote"]
    return scores

"""A fitted tree as parallel lists, and its traversal. Nothing is recursive, so the depth is unlimited."""

from functools import cached_property
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from engine.core.arrays import Floats, Integers
from engine.core.base_schema import Document
from engine.data.design_matrix import NO_TERM, DesignMatrix
from engine.estimators.tree.node_arrays import LEAF, SplitArrays

_MAX_SCALAR_PATH_ROWS = 24  # up to this row count, a Python loop is faster than NumPy's per-call overhead

IndexOrLeaf = Annotated[int, Field(ge=LEAF, lt=2**31)]
LevelCode = Annotated[int, Field(ge=0, lt=2**31)]


class FlatTree(Document):
    """A decision tree as lists with one entry per node. Node 0 is the root; children follow their parent."""

    kind: Literal["tree"] = "tree"
    feature: list[IndexOrLeaf] = Field(min_length=1)
    """The split feature's index among the encoder's numeric and then categorical variables; -1 at a leaf."""
    left: list[IndexOrLeaf]
    """The left child's index; the right child's is one greater. -1 at a leaf."""
    threshold: list[float]
    """A numeric value goes to the left child if it is at most this threshold."""
    levels: dict[int, list[LevelCode]] = {}
    """For each node with a categorical split, the level codes that go to the left child."""
    missing_left: list[bool]
    """Whether a missing value or an unseen level goes to the left child."""
    value: list[float] | list[list[float]]
    """The mean, the positive class's probability, or each class's probability."""
    rows: list[Annotated[int, Field(ge=0)]]
    """The number of training rows that reached the node."""

    @model_validator(mode="after")
    def _validate_structure(self) -> Self:
        """Raise `ValueError` unless the lists describe one binary tree."""
        node_count = len(self.feature)
        node_lists = (self.left, self.threshold, self.missing_left, self.value, self.rows)
        if any(len(entries) != node_count for entries in node_lists):
            raise ValueError(
                "`left`, `threshold`, `missing_left`, `value` and `rows` must each have one entry per node "
                f"({node_count:,}, the length of `feature`)"
            )
        if len({len(value) for value in self.value if isinstance(value, list)}) > 1:
            raise ValueError("every entry of `value` must have the same number of class probabilities")
        left_children = np.array(self.left)
        split_nodes = np.flatnonzero(np.array(self.feature) != LEAF)
        if (
            not np.array_equal(split_nodes, np.flatnonzero(left_children != LEAF))
            or (left_children[split_nodes] <= split_nodes).any()
        ):
            raise ValueError(
                "`feature` and `left` must be -1 at the same nodes, and a split's `left` must be greater "
                "than its own index"
            )
        if not np.array_equal(
            np.sort(np.r_[left_children[split_nodes], left_children[split_nodes] + 1]),
            np.arange(1, node_count),
        ):
            raise ValueError("`left` must assign every node except the root exactly one parent")
        if not self.levels.keys() <= set(split_nodes.tolist()) or not all(self.levels.values()):
            raise ValueError("each key of `levels` must be a split node, with at least one level code")
        return self

    def validate_compatibility(
        self, dense_count: int, level_counts: list[int], class_count: int, is_per_class: bool
    ) -> None:
        """Raise `ValueError` unless the tree is consistent with the encoder's variables and the target.

        There are `dense_count` numeric variables, and `level_counts` has an entry per categorical variable.
        The target has `class_count` classes (0 for regression), with one probability each if `is_per_class`.
        """
        for node, feature in enumerate(self.feature):
            if feature >= dense_count + len(level_counts) or (feature >= dense_count) != (
                node in self.levels
            ):
                raise ValueError(
                    f"node {node}: `feature` ({feature}) must index one of the encoder's variables, and the "
                    "node must be in `levels` if and only if that variable is categorical"
                )
            if feature >= dense_count and max(self.levels[node]) >= level_counts[feature - dense_count]:
                raise ValueError(
                    f"node {node}: the codes in `levels` must be less than its feature's level count "
                    f"({level_counts[feature - dense_count]:,})"
                )
        node_values = self._values
        if node_values.shape[1:] != ((class_count,) if is_per_class else ()):
            raise ValueError(
                f"`value` has shape {node_values.shape}, which is incompatible with a target of "
                f"{class_count:,} classes"
            )
        if class_count and ((node_values < 0).any() or (node_values > 1).any()):
            raise ValueError("each probability in `value` must be from 0 to 1")
        if is_per_class and not np.allclose(node_values.sum(axis=1), 1):
            raise ValueError("each node's probabilities in `value` must sum to 1")

    def predict_expected_values(self, design: DesignMatrix) -> Floats:
        """Return the leaf value of each row of `design`, shape (rows,) or (rows, classes)."""
        return self.get_node_values(self.find_leaves(design))

    def get_node_values(self, node_indices: Integers) -> Floats:
        """Return the values of `node_indices`, shape (nodes,) or (nodes, classes)."""
        return self._values[node_indices]

    def find_leaves(self, design: DesignMatrix) -> Integers:
        """Return the index of the leaf that each row of `design` reaches."""
        if design.row_count <= _MAX_SCALAR_PATH_ROWS:
            return np.array(
                [self._find_row_leaf(design, row_index) for row_index in range(design.row_count)],
                dtype=np.intp,
            )
        return self._splits.find_leaves(design)

    def get_node_path(self, node: int) -> list[int]:
        """Return the node indices from the root to `node`, inclusive."""
        node_indices = [node]
        while node_indices[-1]:
            node_indices.append(self.parents[node_indices[-1]])
        return node_indices[::-1]

    def compute_contributions(self, design: DesignMatrix, leaf_indices: Integers) -> Floats:
        """Sum by split feature the changes in node value from the root to each row's entry in `leaf_indices`.

        The result has shape (features, rows) or (features, rows, classes).
        """
        values, parents = self._values, self._splits.compute_parents()
        node_indices, path_index_by_row = np.unique(leaf_indices, return_inverse=True)
        path_indices = np.arange(len(node_indices))
        contributions = np.zeros(
            (len(design.dense) + len(design.coded), len(path_indices), *values.shape[1:])
        )
        while node_indices.any():
            path_indices, node_indices = path_indices[node_indices > 0], node_indices[node_indices > 0]
            parent_nodes = parents[node_indices]
            contributions[self._splits.feature[parent_nodes], path_indices] += (
                values[node_indices] - values[parent_nodes]
            )
            node_indices = parent_nodes
        return contributions.take(path_index_by_row, axis=1)

    @cached_property
    def parents(self) -> list[int]:
        """Each node's parent index. The root's entry is 0."""
        parents: list[int] = self._splits.compute_parents().tolist()
        return parents

    @cached_property
    def depths(self) -> list[int]:
        """Each node's depth, with the root at 0."""
        depths = [0]
        for parent in self.parents[1:]:
            depths.append(depths[parent] + 1)
        return depths

    def _find_row_leaf(self, design: DesignMatrix, row_index: int) -> int:
        """Return the index of the leaf that the row at `row_index` of `design` reaches, by a scalar loop."""
        features, left_children, level_sets, dense_columns = (
            self.feature,
            self.left,
            self._level_sets,
            design.dense,
        )
        node = 0
        while (feature := features[node]) != LEAF:
            if feature < len(dense_columns):
                number = dense_columns[feature].item(row_index)
                is_left = self.missing_left[node] if number != number else number <= self.threshold[node]
            else:
                code = design.coded[feature - len(dense_columns)].codes.item(row_index)
                is_left = self.missing_left[node] if code == NO_TERM else code in level_sets[node]
            node = left_children[node] + (not is_left)
        return node

    @cached_property
    def _level_sets(self) -> dict[int, frozenset[int]]:
        """`levels` as sets, for constant-time membership tests."""
        return {node: frozenset(codes) for node, codes in self.levels.items()}

    @cached_property
    def _values(self) -> Floats:
        """`value` as an array, shape (nodes,) or (nodes, classes)."""
        return np.array(self.value, dtype=np.float64)

    @cached_property
    def _splits(self) -> SplitArrays:
        """The splits as arrays, for vectorised traversal."""
        node_code_pairs = [(node, code) for node, codes in self.levels.items() for code in codes]
        return SplitArrays(
            np.array(self.feature),
            np.array(self.left),
            np.array(self.threshold),
            np.array(self.missing_left),
            np.array(node_code_pairs, dtype=np.int64).reshape(-1, 2),
        )

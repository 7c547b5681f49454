"""The `Estimator` of a decision tree."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Self

import numpy as np

from engine.core.arrays import Floats
from engine.data.target import TargetEncoding
from engine.estimators.base import RowPredictor, ScoreDecomposition
from engine.estimators.tree.flat_tree import FlatTree
from engine.estimators.tree.node_arrays import LEAF
from engine.estimators.tree.rules import MAX_NODES, TreeFormatter
from engine.features.encoder import Encoder, VariableValues
from engine.spec.results import TreeView


class TreeEstimator(FlatTree):
    """A fitted tree, which is also the `estimator` section of the model file."""

    @property
    def family(self) -> None:
        """None, because a tree has no link function: its node values are expected values."""
        return None

    def bind_encoder(self, encoder: Encoder, target_encoding: TargetEncoding) -> BoundTreeEstimator:
        """Return the predictor of this tree on the variables of `encoder`, for `target_encoding`."""
        return BoundTreeEstimator(self, encoder, target_encoding)

    def to_document(self) -> Self:
        """Return the tree itself, which is already a document."""
        return self

    @classmethod
    def from_document(cls, document: Self, encoder: Encoder, target_encoding: TargetEncoding) -> Self:
        """Return `document`, with its features and classes validated for `encoder` and `target_encoding`."""
        level_counts = [len(category.levels) for category in encoder.categories]
        document.validate_compatibility(
            len(encoder.numbers), level_counts, len(target_encoding.classes), target_encoding.is_per_class
        )
        return document


@dataclass(frozen=True)
class BoundTreeEstimator:
    """Implements `BoundEstimator` and `HasTreeStructure`. The raw score is the value of the row's leaf."""

    tree: FlatTree
    encoder: Encoder
    target_encoding: TargetEncoding

    def predict_raw(self, values: VariableValues, offsets: Mapping[str, Floats], row_count: int) -> Floats:
        """Return the leaf value of each of the `row_count` rows in `values`. `offsets` is ignored."""
        return self.tree.predict_expected_values(self.encoder.encode_variables(values, row_count))

    def compute_contributions(
        self, values: VariableValues, offsets: Mapping[str, Floats], row_count: int
    ) -> ScoreDecomposition:
        """Decompose the leaf values of the `row_count` rows in `values` by variable, and list their paths.

        Each split contributes the change in node value to its variable, and the baseline is the root's value.
        `offsets` is ignored.
        """
        design = self.encoder.encode_variables(values, row_count)
        leaf_indices = self.tree.find_leaves(design)
        variables = (*self.encoder.numbers, *self.encoder.categories)
        components = (
            ((variable.column,), contribution.T)
            for variable, contribution in zip(
                variables, self.tree.compute_contributions(design, leaf_indices), strict=True
            )
        )
        paths = list(map(cache(self._format_path), leaf_indices.tolist()))
        return ScoreDecomposition(np.array(self.tree.value[0]), components, paths)

    def get_row_predictor(self) -> RowPredictor:
        """Return the function that predicts a single row. Every tree has one."""
        return self._predict_row

    def get_depth(self) -> int:
        """Return the depth of the deepest leaf."""
        return max(self.tree.depths)

    def is_leaf(self, node: int) -> bool:
        """Return whether the node at index `node` has no children."""
        return self.tree.left[node] == LEAF

    def build_tree_view(self, max_depth: int | None = None) -> TreeView:
        """Return the nodes and if-then rules down to `max_depth` (default: as deep as `MAX_NODES` allows)."""
        return self._formatter.build_view(max_depth)

    def _predict_row(self, values: VariableValues) -> float | Floats:
        """Return the value of one row's leaf: a float, or class probabilities of shape (1, classes)."""
        array_values = VariableValues(
            list(np.array(values.numbers)[:, None]), [], list(np.array(values.level_indices)[:, None])
        )
        expected_values = self.tree.predict_expected_values(self.encoder.encode_variables(array_values, 1))
        return expected_values if expected_values.ndim == 2 else expected_values.item()

    @cached_property
    def _format_path(self) -> Callable[[int], list[str]]:
        """`TreeFormatter.format_path`, with a cache of the most recent paths that requests share."""
        return lru_cache(MAX_NODES)(self._formatter.format_path)

    @cached_property
    def _formatter(self) -> TreeFormatter:
        """The cached `TreeFormatter` of `tree`."""
        return TreeFormatter(self.tree, self.encoder, self.target_encoding)

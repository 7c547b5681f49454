"""ONNX operators for the leaf of a decision tree, and for the sum of an ensemble of symmetric trees."""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from engine.core.errors import EngineError
from engine.estimators.boosting.ensemble import Ensemble
from engine.estimators.tree.flat_tree import FlatTree
from engine.estimators.tree.node_arrays import LEAF
from engine.export.onnx.tensors import (
    Tensor,
    add_column_axis,
    apply_operator,
    cast_to_index,
    gather_entries,
    is_missing,
    select_where,
    stack_columns,
    wrap_constant,
)

_BRANCH_IF_AT_MOST = 0  # the value of `nodes_modes`
# A leaf takes about 30 bytes of the file, and several times that in memory during the export.
_MAX_LEAF_VALUES = 5_000_000


def build_leaf_index(
    tree: FlatTree, level_counts: Sequence[int], features: Sequence[Tensor], row_shape: Tensor
) -> Tensor:
    """Build a tensor with the node index of each row's leaf in `tree`, descending one depth per step.

    `features` are the numeric columns, then each category's level indices. `level_counts` has each category's
    number of levels, and `row_shape` is [N]. A node's children are indexed by level or, for a numeric split,
    by 0 (left), 1 (right) or 2 (missing).
    """
    number_count = len(features) - len(level_counts)
    child_lists = []
    for tree_node_index, feature in enumerate(tree.feature):
        left_child, missing_right = tree.left[tree_node_index], not tree.missing_left[tree_node_index]
        if feature == LEAF:
            child_lists.append(np.full(3, tree_node_index))
        elif feature < number_count:
            child_lists.append(np.array([left_child, left_child + 1, left_child + missing_right]))
        else:
            child_lists.append(np.full(level_counts[feature - number_count] + 1, left_child + 1))
            child_lists[-1][-1] = left_child + missing_right
            child_lists[-1][tree.levels[tree_node_index]] = left_child
    children, list_starts, feature_indices, thresholds = (
        wrap_constant(np.asarray(values, np.float64))
        for values in (
            np.concatenate(child_lists),
            np.cumsum([0, *map(len, child_lists[:-1])]),
            np.maximum(tree.feature, 0),
            tree.threshold,
        )
    )
    is_category = wrap_constant(np.array(tree.feature) >= number_count)
    node_index = apply_operator("Expand", 0.0, row_shape)
    feature_matrix = stack_columns(features, row_shape)
    for _ in range(max(tree.depths)):
        column_index = add_column_axis(cast_to_index(gather_entries(feature_indices, node_index)))
        value = apply_operator("GatherElements", feature_matrix, column_index, axis=1)
        value = apply_operator("Squeeze", value, np.array([1]))
        is_right_branch = apply_operator("Greater", value, gather_entries(thresholds, node_index))
        number_outcome = select_where(is_missing(value), 2.0, select_where(is_right_branch, 1.0, 0.0))
        outcome = select_where(gather_entries(is_category, node_index), value, number_outcome)
        node_index = gather_entries(children, gather_entries(list_starts, node_index) + outcome)
    return node_index


def build_tree_sum(
    ensemble: Ensemble, output_index: int, features: Sequence[Tensor], row_shape: Tensor
) -> Tensor:
    """Build an ONNX tensor that sums the trees of `ensemble` at `features`, for `output_index`.

    Each tree is laid out as a heap, with its last split at the root. That split is the highest bit of the
    leaf index, so the leaf order is preserved. `row_shape` is [N]. Raise `not_exportable` above
    `_MAX_LEAF_VALUES` leaf values.
    """
    if ensemble.leaf_values.size > _MAX_LEAF_VALUES:
        raise EngineError(
            "not_exportable",
            f"The boosted trees have {ensemble.leaf_values.size:,} leaf values, and the limit for ONNX is "
            f"{_MAX_LEAF_VALUES:,}. Export the model as JSON, or train with a lower `rounds` or `depth`.",
        )
    tree_count, depth = ensemble.tree_splits.shape
    split_count = 2**depth - 1
    split_indices = ensemble.tree_splits[:, np.repeat(np.arange(depth)[::-1], 2 ** np.arange(depth))].ravel()
    left_children, tree_indices = 2 * np.arange(split_count) + 1, np.arange(tree_count)[:, None]
    has_leaves = left_children >= split_count
    left_ids = np.where(
        has_leaves,
        left_children - split_count + tree_indices * (split_count + 1),
        left_children + tree_indices * split_count,
    ).ravel()
    leaf_flags = _pack_integers(np.tile(has_leaves, tree_count))
    leaf_values = ensemble.leaf_values[output_index].ravel()
    sums = apply_operator(
        "TreeEnsemble",
        stack_columns(features, row_shape),
        n_targets=1,
        tree_roots=list(range(0, len(split_indices), split_count)),
        nodes_modes=np.full(len(split_indices), _BRANCH_IF_AT_MOST, np.uint8),
        nodes_featureids=_pack_integers(ensemble.split_features[split_indices]),
        nodes_splits=ensemble.split_thresholds[split_indices],
        nodes_missing_value_tracks_true=_pack_integers(~ensemble.split_missing_right[split_indices]),
        nodes_truenodeids=_pack_integers(left_ids),
        nodes_falsenodeids=_pack_integers(left_ids + 1),
        nodes_trueleafs=leaf_flags,
        nodes_falseleafs=leaf_flags,
        leaf_targetids=_pack_integers(np.zeros(len(leaf_values))),
        leaf_weights=leaf_values,
    )
    return apply_operator("Squeeze", sums, np.array([1]))


def _pack_integers(values: ArrayLike) -> array[int]:
    """Return `values` as an array of 32-bit integers, for an ONNX integer list attribute."""
    return array("i", np.asarray(values, np.intc).tobytes())

"""A tree's splits as arrays, for the vectorised traversal of many rows."""

import sys
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from engine.core.arrays import Floats, Integers, Mask
from engine.data.design_matrix import NO_TERM, DesignMatrix

LEAF = -1
# The threshold of a split that only separates present values (left) from missing ones (right).
PRESENCE_THRESHOLD = sys.float_info.max

_CHUNK_ROWS = 8_192
_CODE_BITS, _MASK_BITS = 32, 64


@dataclass(frozen=True, eq=False)
class SplitArrays:
    """The splits of a tree. The first four fields have one entry per node, as in `FlatTree`."""

    feature: Integers
    left: Integers
    threshold: Floats
    missing_left: Mask
    left_levels: Integers  # (node, code) pairs, shape (pairs, 2)

    def find_leaves(self, design: DesignMatrix) -> Integers:
        """Return the index of the leaf that each row of `design` reaches."""
        chunk_starts = range(0, max(design.row_count, 1), _CHUNK_ROWS)
        return np.concatenate(
            [
                self._find_chunk_leaves(design.take_rows(slice(chunk_start, chunk_start + _CHUNK_ROWS)))
                for chunk_start in chunk_starts
            ]
        )

    def compute_parents(self) -> Integers:
        """Return each node's parent index. The root's entry is 0."""
        parents = np.zeros(len(self.left), dtype=np.intp)
        split_nodes = np.flatnonzero(self.left != LEAF)
        parents[self.left[split_nodes]] = parents[self.left[split_nodes] + 1] = split_nodes
        return parents

    def truncate_to_depth(self, depth: int) -> SplitArrays:
        """Return a copy in which the nodes at `depth` are leaves. Their descendants remain, unreachable."""
        level_nodes, feature, left_children = np.zeros(1, np.intp), self.feature.copy(), self.left.copy()
        for _ in range(min(depth, len(left_children))):
            level_children = left_children[level_nodes][left_children[level_nodes] != LEAF]
            level_nodes = np.concatenate([level_children, level_children + 1])
        feature[level_nodes] = left_children[level_nodes] = LEAF
        return replace(self, feature=feature, left=left_children)

    def _find_chunk_leaves(self, design: DesignMatrix) -> Integers:
        """Return each row's leaf, advancing all rows of `design` by one level per iteration."""
        codes = [np.where(group.codes == NO_TERM, np.nan, group.codes) for group in design.coded]
        flat_values = np.concatenate([*design.dense, *codes, np.empty(0)])
        has_missing_values = np.isnan(flat_values).any()
        left_children, thresholds, missing_right = self._looping_splits
        leaf_indices = np.zeros(design.row_count, dtype=np.intp)
        row_indices: Integers = np.arange(design.row_count)
        node_indices: Integers = leaf_indices.copy()
        while True:
            features = self.feature.take(node_indices, mode="wrap")  # faster than checking bounds
            # Removing the rows at leaves costs as much as a level, so they remain until they are half.
            if 2 * np.count_nonzero(is_active := features != LEAF) <= len(row_indices):
                leaf_indices[row_indices] = node_indices
                if not len(active_indices := np.flatnonzero(is_active)):
                    return leaf_indices
                row_indices, node_indices, features = (
                    indices.take(active_indices) for indices in (row_indices, node_indices, features)
                )
            values = flat_values.take(features * design.row_count + row_indices, mode="wrap")
            is_right = values > thresholds.take(node_indices, mode="wrap")
            if design.coded:
                coded_indices = np.flatnonzero(features >= len(design.dense))
                level_codes = np.fmax(values.take(coded_indices), 0).astype(np.int64)  # 0 if missing
                is_right[coded_indices] = ~self._is_left_level(node_indices.take(coded_indices), level_codes)
            if has_missing_values:
                missing_indices = np.flatnonzero(np.isnan(values))
                is_right[missing_indices] = missing_right.take(node_indices.take(missing_indices))
            node_indices = left_children.take(node_indices, mode="wrap") + is_right

    def _is_left_level(self, node_indices: Integers, level_codes: Integers) -> Mask:
        """Return whether each pair of `node_indices` and `level_codes` is in `left_levels`."""
        is_left: Mask
        if level_codes.max(initial=0) < _MASK_BITS:
            is_left = (self._level_masks.take(node_indices) >> level_codes & 1).astype(np.bool_)
        else:
            keys = node_indices << _CODE_BITS | level_codes
            is_left = self._level_keys.take(self._level_keys.searchsorted(keys)) == keys
        return is_left

    @cached_property
    def _looping_splits(self) -> tuple[Integers, Floats, Mask]:
        """Each node's left child, threshold and whether NaN goes right, where a leaf leads to itself."""
        is_leaf = self.feature == LEAF
        return (
            np.where(is_leaf, np.arange(len(is_leaf)), self.left),
            np.where(is_leaf, np.inf, self.threshold),
            ~(is_leaf | self.missing_left),
        )

    @cached_property
    def _level_masks(self) -> Integers:
        """For each node, a bit mask of its codes in `left_levels` that are less than `_MASK_BITS`."""
        node_indices, level_codes = self.left_levels[self.left_levels[:, 1] < _MASK_BITS].astype(np.int64).T
        masks = np.zeros(len(self.left), np.int64)
        np.bitwise_or.at(masks, node_indices, 1 << level_codes)
        return masks

    @cached_property
    def _level_keys(self) -> Integers:
        """`left_levels` as sorted `node << 32 | code` keys, followed by a sentinel."""
        node_indices, level_codes = self.left_levels.astype(np.int64).T
        return np.sort(np.append(node_indices << _CODE_BITS | level_codes, np.iinfo(np.int64).max))

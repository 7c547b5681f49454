"""An ensemble of symmetric trees as arrays, and its vectorised evaluation in NumPy.

Every node of one level has the same split, so bit i of a row's leaf index is the outcome of level i's split.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from engine.core.arrays import Floats, Integers, Mask
from engine.features.encoder import VariableValues

# The split outcomes of one chunk of rows, and the leaf indices of one chunk of trees, stay in the CPU cache.
_OUTCOMES_PER_CHUNK, _LEAVES_PER_CHUNK = 1 << 22, 1 << 16
_MAX_CHUNK_ROWS = 4_096


@dataclass(frozen=True, eq=False)
class LevelEncoding:
    """A numeric feature that is computed from a categorical variable."""

    category: int  # an index into `Encoder.categories`
    values: Floats  # by level index; the last is for a missing or unseen level


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Trees of one depth, whose leaf values are summed. The features are the numbers, then `encodings`."""

    encodings: Sequence[LevelEncoding]
    # The distinct splits. A row goes right if its feature is above the threshold.
    split_features: Integers
    split_thresholds: Floats
    split_missing_right: Mask
    tree_splits: Integers  # (trees, depth): indices of splits
    leaf_values: Floats  # (outputs, trees, leaves)
    leaf_row_counts: Integers  # (trees, leaves): the number of training rows

    def compute_scores(self, values: VariableValues, row_count: int) -> Floats:
        """Return the sum of the trees for `row_count` rows of `values`, shape (outputs, rows)."""
        scores = np.zeros((len(self.leaf_values), row_count))
        for row_slice, _, leaf_indices in self._iter_leaves(values, row_count):
            for output_scores, leaf_values in zip(scores, self._flat_values, strict=True):
                output_scores[row_slice] += leaf_values.take(leaf_indices).sum(axis=0)
        return scores

    def compute_row_scores(self, values: VariableValues) -> Floats:
        """Return the sum of the trees, shape (outputs,), for the single row in `values`, which has no NaN."""
        level_indices = values.level_indices
        features = np.array(
            [*values.numbers, *[table[level_indices[index]] for index, table in self._encoding_lists]]
        )
        outcomes = features.take(self.split_features) > self.split_thresholds
        # One multiplication gathers the lowest bit of each of a tree's 8 bytes into the highest byte.
        leaf_indices = outcomes.take(self._padded_splits).view("<u8") * self._bit_gather_multiplier >> 56
        scores: Floats = self._flat_values.take(leaf_indices.view(np.int64) + self._tree_starts, axis=1).sum(
            axis=1
        )
        return scores

    def compute_contributions(self, values: VariableValues, row_count: int) -> tuple[Floats, Floats]:
        """Return the mean training score, shape (outputs,), and each variable's contribution to each row.

        For the `row_count` rows of `values`, the contributions have shape (variables, outputs, rows). Each
        split on a row's path contributes the child's mean value minus the parent's to the split's variable.
        """
        number_count, (baseline, level_deltas) = len(values.numbers), self._baseline_and_level_deltas
        variable_by_feature = np.array(
            [*range(number_count), *(number_count + encoding.category for encoding in self.encodings)], int
        )
        tree_variables = variable_by_feature[self.split_features[self.tree_splits]]
        contributions = np.zeros((number_count + len(values.level_indices), len(baseline), row_count))
        for row_slice, tree_slice, leaf_indices in self._iter_leaves(values, row_count):
            for level_variables, level_changes in zip(
                tree_variables[tree_slice].T, level_deltas, strict=True
            ):
                used_variables, inverse = np.unique(level_variables, return_inverse=True)
                is_member = np.arange(len(used_variables))[:, None] == inverse
                sums = is_member.astype(np.float64) @ level_changes.take(leaf_indices, axis=1)
                contributions[used_variables, :, row_slice] += sums.swapaxes(0, 1)
        return baseline, contributions

    def _iter_leaves(self, values: VariableValues, row_count: int) -> Iterator[tuple[slice, slice, Integers]]:
        """Yield (row slice, tree slice, leaf indices) for chunks of the `row_count` rows of `values`.

        The leaf indices have shape (trees, rows), and index the last axis of `_flat_values`.
        """
        tree_count, depth = self.tree_splits.shape
        rows_per_chunk = min(
            max(_OUTCOMES_PER_CHUNK // max(len(self.split_features), 1), 64), _MAX_CHUNK_ROWS
        )
        for first_row_index in range(0, row_count if tree_count else 0, rows_per_chunk):
            row_slice = slice(first_row_index, min(first_row_index + rows_per_chunk, row_count))
            outcomes = self._evaluate_splits(values, row_slice)
            trees_per_chunk = _LEAVES_PER_CHUNK // outcomes.shape[1]
            for first_tree_index in range(0, tree_count, trees_per_chunk):
                tree_slice = slice(first_tree_index, first_tree_index + trees_per_chunk)
                leaf_indices = outcomes[self.tree_splits[tree_slice, -1]]
                for level in range(depth - 2, -1, -1):
                    leaf_indices += leaf_indices
                    leaf_indices += outcomes[self.tree_splits[tree_slice, level]]
                yield row_slice, tree_slice, leaf_indices + self._tree_starts[tree_slice, None]

    def _evaluate_splits(self, values: VariableValues, row_slice: slice) -> NDArray[np.uint8]:
        """Return each split's outcome on `row_slice` of `values`, with shape (splits, rows).

        An outcome is 1 for the right child and 0 for the left child.
        """
        outcomes = np.empty((len(self.split_features), row_slice.stop - row_slice.start), np.bool_)
        for feature_index, split_indices in self._splits_by_feature:
            if feature_index < len(values.numbers):
                column = values.numbers[feature_index][row_slice]
            else:
                encoding = self.encodings[feature_index - len(values.numbers)]
                column = encoding.values.take(values.level_indices[encoding.category][row_slice])
            is_right = column > self.split_thresholds[split_indices, None]
            if (is_missing := np.isnan(column)).any():
                is_right |= is_missing & self.split_missing_right[split_indices, None]
            outcomes[split_indices] = is_right
        return outcomes.view(np.uint8)

    @cached_property
    def _baseline_and_level_deltas(self) -> tuple[Floats, list[Floats]]:
        """The mean training score, and for each tree level the child's mean value minus the parent's.

        Each level's array has an entry for the path to every leaf, shape (outputs, trees × leaves). A node
        without training rows weights its children equally.
        """
        means, weights, level_deltas = self.leaf_values, self.leaf_row_counts.astype(np.float64), []
        for _ in range(self.tree_splits.shape[1]):
            (left_means, right_means), (left_weights, right_weights) = (
                np.split(means, 2, -1),
                np.split(weights, 2, -1),
            )
            weights = left_weights + right_weights
            right_fraction = np.divide(
                right_weights, weights, out=np.full_like(weights, 0.5), where=weights > 0
            )
            parent_means = left_means + right_fraction * (right_means - left_means)
            level_delta = np.tile(
                means - np.tile(parent_means, 2), self.leaf_values.shape[-1] // means.shape[-1]
            )
            level_deltas.append(self._quantize_values(level_delta.reshape(self._flat_values.shape)))
            means = parent_means
        return means.sum(axis=(1, 2)), level_deltas[::-1]

    @cached_property
    def _splits_by_feature(self) -> list[tuple[int, Integers]]:
        """Each feature that has a split, with the indices of its splits."""
        order = np.argsort(self.split_features, kind="stable")
        features, group_starts = np.unique(self.split_features[order], return_index=True)
        return list(zip(features.tolist(), np.split(order, group_starts)[1:], strict=True))

    @cached_property
    def _flat_values(self) -> Floats:
        """`leaf_values`, rounded so that their sums are exact, with shape (outputs, trees × leaves)."""
        return self._quantize_values(
            self.leaf_values.reshape(len(self.leaf_values), self.leaf_row_counts.size)
        )

    def _quantize_values(self, values: Floats) -> Floats:
        """Round `values` to multiples of a power of 2 at which sums over the trees and levels are exact.

        A row's score is then independent of the order of addition, and therefore of the batch size.
        """
        bound = 16 * np.abs(self.leaf_values).max(axis=(0, 2), initial=0).sum()
        quantum = np.spacing(max(bound, 1e-290))
        rounded_values: Floats = np.rint(values / quantum) * quantum
        return rounded_values

    @cached_property
    def _tree_starts(self) -> Integers:
        """The index of each tree's first leaf in `_flat_values`."""
        return np.arange(0, self.leaf_row_counts.size, self.leaf_row_counts.shape[1])

    @cached_property
    def _encoding_lists(self) -> list[tuple[int, list[float]]]:
        """The (category index, encoded value by level) of `encodings`, as lists for one-row scoring."""
        return [(encoding.category, encoding.values.tolist()) for encoding in self.encodings]

    @cached_property
    def _padded_splits(self) -> Integers:
        """`tree_splits` padded with zeros to 8 splits per tree, and flattened."""
        return np.pad(self.tree_splits, ((0, 0), (0, 8 - self.tree_splits.shape[1]))).ravel()

    @cached_property
    def _bit_gather_multiplier(self) -> np.uint64:
        """The multiplier that packs a tree's split outcomes, one per byte, into the top byte of a uint64.

        It moves bit 8i to bit 56 + i, for each level i.
        """
        return np.uint64(sum(1 << (56 - 7 * level) for level in range(self.tree_splits.shape[1])))


def sum_ensembles(ensembles: Sequence[Ensemble], weights: Sequence[float], number_count: int) -> Ensemble:
    """Return one ensemble whose score is the sum of the scores of `ensembles`, multiplied by `weights`.

    `number_count` is the number of numeric variables, which precede the encoded categories among the
    features. Unused splits are dropped, and equal splits are merged.
    """
    encodings: list[LevelEncoding] = []
    splits_by_member = []
    for ensemble in ensembles:
        features = ensemble.split_features + len(encodings) * (ensemble.split_features >= number_count)
        splits = np.column_stack([features, ensemble.split_thresholds, ensemble.split_missing_right])
        used_splits, inverse = np.unique(ensemble.tree_splits, return_inverse=True)
        splits_by_member.append((splits[used_splits], inverse))
        encodings += ensemble.encodings
    splits, new_indices = np.unique(
        np.concatenate([member_splits for member_splits, _ in splits_by_member]), axis=0, return_inverse=True
    )
    split_offsets = np.cumsum([0, *(len(member_splits) for member_splits, _ in splits_by_member)])
    features = splits[:, 0].astype(np.intp)
    used_encodings = np.unique(features[features >= number_count])
    return Ensemble(
        [encodings[feature - number_count] for feature in used_encodings],
        np.where(features < number_count, features, number_count + used_encodings.searchsorted(features)),
        splits[:, 1].copy(),
        splits[:, 2] > 0,
        np.concatenate(
            [
                new_indices[split_offset + inverse]
                for split_offset, (_, inverse) in zip(split_offsets, splits_by_member, strict=False)
            ]
        ),
        np.concatenate(
            [weight * ensemble.leaf_values for ensemble, weight in zip(ensembles, weights, strict=True)],
            axis=1,
        ),
        np.concatenate([ensemble.leaf_row_counts for ensemble in ensembles]),
    )

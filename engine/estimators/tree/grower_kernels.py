"""The Numba kernels that grow one level of a tree.

A node is a span of indices, the same in every feature's entries (see `engine.estimators.tree.splitter`).
Each split renumbers its rows by their positions in that span, so that a node's targets are contiguous.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.core.arrays import Floats
from engine.core.jit import cached_njit
from engine.estimators.tree.splitter import (
    MISSING_RANK,
    RANK_SHIFT,
    ROW_MASK,
    TIE_TOLERANCE,
    VARIANCE,
    Entries,
    SplitParams,
    find_best_class_cut,
    find_best_variance_cut,
    get_row_weight,
    order_entries,
)

Indices = NDArray[np.int64]

_BOUND_MARGIN = 1_000  # in tie tolerances: wide enough that a skipped cut can't affect a tie with the best


class NodeStatistics(NamedTuple):
    """Each node's span [`start`, `end`) of entries, and the weighted statistics of its rows."""

    start: Indices
    end: Indices
    weight: Floats
    mean: Floats
    loss: Floats  # summed over the node's rows
    class_weights: Floats  # each class's weight, shape (nodes, classes)


class BestSplits(NamedTuple):
    """The selected split of each node. For `ordering`, see `order_entries`."""

    feature: Indices
    ordering: Indices
    left_count: Indices  # the number of rows in the left child
    missing_side: Indices  # 0 for left, 1 for right, -1 where the node has no missing value


class NumberedRows(NamedTuple):
    """The index in the design matrix, the target and the weight of each row, by its number at one level."""

    design_indices: Indices
    target: Floats
    weights: Floats  # empty if every weight is 1


class SplitBuffers(NamedTuple):
    """The scratch and output buffers of `apply_splits`, each with one entry per row."""

    scratch: Entries
    child_numbers: NDArray[np.uint32]  # each row's number at the next level
    left_levels: Indices  # (node, code) pairs


@cached_njit
def fill_ranked_entries(sorted_values: Floats, row_indices: Indices, entries: Entries) -> None:
    """Write `rank << 32 | row` to `entries`, for each of the ascending `sorted_values` and its `row_indices`.

    Equal values have the same rank, and NaN has `MISSING_RANK`.
    """
    rank, previous_value = 0, sorted_values[0]
    for i, value in enumerate(sorted_values):
        rank += value != previous_value
        entries[i] = (MISSING_RANK if np.isnan(value) else rank) << RANK_SHIFT | row_indices[i]
        previous_value = value


@cached_njit
def fill_node_statistics(rows: NumberedRows, nodes: NodeStatistics) -> None:
    """Compute the weight, mean, squared error (`loss`) and class weights of each of `nodes`, in place.

    A node's rows are its span of `rows`.
    """
    target, weights = rows.target, rows.weights
    for node in range(len(nodes.start)):
        span = range(nodes.start[node], nodes.end[node])
        # Accumulating relative to one of the node's targets makes a pure node's error exactly 0.
        origin, weight, deviation, squared_error = target[nodes.start[node]], 0.0, 0.0, 0.0
        for row_number in span:
            row_weight = get_row_weight(weights, row_number)
            weight += row_weight
            deviation += row_weight * (target[row_number] - origin)
            if nodes.class_weights.shape[1]:
                nodes.class_weights[node, int(target[row_number])] += row_weight
        mean = origin + deviation / weight
        for row_number in span:
            squared_error += get_row_weight(weights, row_number) * (target[row_number] - mean) ** 2
        nodes.weight[node], nodes.mean[node], nodes.loss[node] = weight, mean, squared_error


@cached_njit(_nrt=False)
def partition_entries(
    entries: Entries, spans: Indices, child_numbers: NDArray[np.uint32], buffer: Entries
) -> None:
    """Renumber the rows of `entries` by `child_numbers`, and stably partition them without branches.

    Each of `spans` is a split node's start, cut and stop. Its rows whose new number is at least the cut are
    moved to its end. `buffer` is scratch space.
    """
    for node in range(len(spans)):
        span_start, cut, span_stop = spans[node, 0], spans[node, 1], spans[node, 2]
        left_index, right_index = np.uint32(span_start), np.uint32(0)
        for entry in entries[span_start:span_stop]:
            row_number = child_numbers[np.uint32(entry & ROW_MASK)]
            entries[left_index] = buffer[right_index] = entry & ~ROW_MASK | row_number
            left_index, right_index = (
                np.uint32(left_index + (row_number < cut)),
                np.uint32(right_index + (row_number >= cut)),
            )
        right_entries = entries[cut:span_stop]
        for i in range(len(right_entries)):
            right_entries[i] = buffer[i]


@cached_njit(_nrt=False)  # reference counting would cost more than the search of a small node
def search_feature_splits(
    entries: Entries,
    is_category: bool,
    params: SplitParams,
    nodes: NodeStatistics,
    buffer: Entries,
    left_class_weights: Floats,
    min_gains: Floats,
    gains: Floats,
    cuts: Indices,
) -> None:
    """Find the split with the highest gain for each of `nodes`, on the feature with the sorted `entries`.

    Write its gain to `gains` (-inf if there is no split), and its ordering and left row count to `cuts`,
    shape (nodes, 2). `params` has the target and criterion; `buffer` and `left_class_weights` are scratch.

    Cuts that gain at most the node's entry of `min_gains` are skipped, and that entry is raised to just below
    the best gain. Any feature's value is a valid bound, so concurrent searches can share the array.
    """
    for node in range(len(nodes.start)):
        span = entries[nodes.start[node] : nodes.end[node]]
        gains[node], tolerance = -np.inf, TIE_TOLERANCE * nodes.loss[node]
        if span[0] >> RANK_SHIFT == span[-1] >> RANK_SHIFT:
            continue
        is_multiclass_category = is_category and params.class_count > 2
        has_missing = not is_category and span[-1] >> RANK_SHIFT == MISSING_RANK
        for ordering in range(params.class_count if is_multiclass_category else 1 + has_missing):
            if is_multiclass_category and nodes.class_weights[node, ordering] == 0:
                continue
            ordered_entries = order_entries(span, is_category, ordering, params, buffer)
            if params.criterion == VARIANCE:
                gain, cut = find_best_variance_cut(
                    ordered_entries, params, nodes.weight[node], nodes.mean[node], min_gains[node], tolerance
                )
            else:
                gain, cut = find_best_class_cut(
                    ordered_entries,
                    params,
                    nodes.class_weights[node],
                    nodes.loss[node],
                    min_gains[node],
                    tolerance,
                    left_class_weights,
                )
            # Ordering 0 has already evaluated the split of missing values from present ones.
            is_duplicate = (
                has_missing and ordering == 1 and ordered_entries[cut - 1] >> RANK_SHIFT == MISSING_RANK
            )
            if cut and gain > gains[node] + tolerance and not is_duplicate:
                gains[node], cuts[node, 0], cuts[node, 1] = gain, ordering, cut
        min_gains[node] = max(min_gains[node], gains[node] - _BOUND_MARGIN * tolerance)


@cached_njit
def apply_splits(
    entries: Entries,
    first_categorical_feature: int,
    params: SplitParams,
    nodes: NodeStatistics,
    best_splits: BestSplits,
    rows: NumberedRows,
    child_rows: NumberedRows,
    buffers: SplitBuffers,
) -> int:
    """Copy the `rows` of `nodes` to `child_rows` in the order of `best_splits`: left child, then right.

    `entries` has each feature's sorted rows, and features from `first_categorical_feature` are categorical.
    Also set `best_splits.missing_side`, and update `left_count` where a split's children are swapped. Return
    the number of (node, level code) pairs that were written to `buffers.left_levels`.
    """
    pair_count, left_levels = 0, buffers.left_levels
    for node in range(len(nodes.start)):
        span_start, feature, cut = nodes.start[node], best_splits.feature[node], best_splits.left_count[node]
        span, is_category = (
            entries[feature, span_start : nodes.end[node]],
            feature >= first_categorical_feature,
        )
        ordered_entries = order_entries(
            span, is_category, best_splits.ordering[node], params, buffers.scratch
        )
        should_swap_children = is_category and _is_child_swap_required(
            ordered_entries, cut, params, nodes.weight[node]
        )
        best_splits.left_count[node] = cut = len(span) - cut if should_swap_children else cut
        rank = -1
        for i in range(len(span)):
            entry = ordered_entries[len(span) - 1 - i if should_swap_children else i]
            row_number, child_number = np.uint32(entry & ROW_MASK), np.uint32(span_start + i)
            buffers.child_numbers[row_number] = child_number
            child_rows.design_indices[child_number] = rows.design_indices[row_number]
            child_rows.target[child_number] = rows.target[row_number]
            if len(rows.weights):
                child_rows.weights[child_number] = rows.weights[row_number]
            previous_rank, rank = rank, entry >> RANK_SHIFT
            if rank == MISSING_RANK:
                best_splits.missing_side[node] = i >= cut
            elif is_category and i < cut and rank != previous_rank:
                left_levels[pair_count, 0], left_levels[pair_count, 1] = node, rank
                pair_count += 1
    return pair_count


@cached_njit
def _is_child_swap_required(
    ordered_entries: Entries, cut: int, params: SplitParams, node_weight: float
) -> bool:
    """Return whether to swap the children of the categorical split of `ordered_entries` at index `cut`.

    The left child must have at most half of `node_weight`: a split lists its left levels, so levels absent
    from the node are assigned to the larger child. A child with only missing values has no level to list, so
    it is always the right child.
    """
    for first_index, last_index in ((0, cut - 1), (cut, len(ordered_entries) - 1)):
        if (
            ordered_entries[first_index] >> RANK_SHIFT
            == ordered_entries[last_index] >> RANK_SHIFT
            == MISSING_RANK
        ):
            return first_index == 0
    left_weight = 0.0
    for i in range(cut):
        left_weight += get_row_weight(params.weights, ordered_entries[i] & ROW_MASK)
    return 2 * left_weight > node_weight

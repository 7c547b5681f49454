"""The search for the best binary split of one node on one feature.

A node's rows are entries, `rank << 32 | row`, in ascending order of rank. A number's rank is its index among
the column's distinct values, a level's is its code, and a missing value's is `MISSING_RANK`, the maximum.
Every split is a cut of the entries in one of a few orderings (see `order_entries`).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.core.arrays import Floats
from engine.core.jit import cached_njit

Entries = NDArray[np.int64]

RANK_SHIFT = 32
ROW_MASK = 2**32 - 1
MISSING_RANK = 2**31 - 1

VARIANCE, GINI, ENTROPY, ERROR = range(4)
# Gains that differ by less than this fraction of the node's loss are tied, and the first is selected.
TIE_TOLERANCE = 1e-12
_SQUARES_ROUNDING_ERROR = 1e-9  # a generous bound on the relative error of a running sum of squares


class SplitParams(NamedTuple):
    """The target, weights and split criterion, in a form that Numba accepts."""

    target: Floats  # numeric values, or class indices
    weights: Floats  # empty if every weight is 1
    class_count: int  # 0 for regression
    criterion: int
    min_leaf: int
    n_log_n: Floats  # n·log₂(n) for each integer n, under the entropy criterion without weights; else empty


@cached_njit(inline="always")
def get_row_weight(weights: Floats, row_index: int | np.uint32) -> float:
    """Return the weight of the row at `row_index`, which is 1 if `weights` is empty."""
    return weights[row_index] if len(weights) else 1.0


@cached_njit(inline="always")
def _compute_n_log_n(table: Floats, weight: float) -> float:
    """Return weight·log₂(weight), from the lookup `table` unless that is empty."""
    if len(table):
        return table[np.uint32(weight)]  # type: ignore[no-any-return]
    return weight * np.log2(weight) if weight > 0 else 0.0


@cached_njit(inline="always")
def order_entries(
    entries: Entries, is_category: bool, ordering: int, params: SplitParams, buffer: Entries
) -> Entries:
    """Return `entries` in the order in which to evaluate cuts. The result may be a view of `buffer`.

    Numbers stay sorted, with missing values last (`ordering` 0) or first (1). Levels, with missing as one
    level, are sorted by mean target, which contains the optimal split for regression and two classes (Breiman
    et al., 1984). With more classes, they are sorted by their proportion of the class `ordering`.
    """
    if is_category:
        _sort_levels(entries, ordering, params, buffer)
    elif ordering:
        _move_missing_first(entries, buffer)
    return buffer[: len(entries)] if is_category or ordering else entries


@cached_njit
def _move_missing_first(entries: Entries, buffer: Entries) -> None:
    """Copy the sorted `entries` to `buffer`, rotated so that the missing values are first."""
    present_count = entry_count = len(entries)
    while present_count and entries[present_count - 1] >> RANK_SHIFT == MISSING_RANK:
        present_count -= 1
    for i in range(entry_count):
        buffer[i - present_count if i >= present_count else i + entry_count - present_count] = entries[i]


@cached_njit(_nrt=True)  # it allocates, so it must not inherit its caller's option
def _sort_levels(entries: Entries, class_index: int, params: SplitParams, buffer: Entries) -> None:
    """Copy `entries` to `buffer`, with their levels in ascending order of mean target.

    With more than two classes, the target is the indicator of `class_index`.
    """
    entry_count, level_count = len(entries), 1
    for i in range(1, entry_count):
        level_count += entries[i] >> RANK_SHIFT != entries[i - 1] >> RANK_SHIFT
    means, level_starts = np.empty(level_count), np.zeros(level_count + 1, np.int64)
    target, weights, i = params.target, params.weights, 0
    for level in range(level_count):
        rank, weight, target_sum = entries[i] >> RANK_SHIFT, 0.0, 0.0
        while i < entry_count and entries[i] >> RANK_SHIFT == rank:
            row_index = entries[i] & ROW_MASK
            weight += get_row_weight(weights, row_index)
            target_sum += get_row_weight(weights, row_index) * (
                target[row_index] == class_index if params.class_count > 2 else target[row_index]
            )
            i += 1
        means[level], level_starts[level + 1] = target_sum / weight, i
    output_index = 0
    for sorted_level in np.argsort(means):
        for i in range(level_starts[sorted_level], level_starts[sorted_level + 1]):
            buffer[output_index] = entries[i]
            output_index += 1


@cached_njit(error_model="numpy")
def find_best_variance_cut(
    entries: Entries, params: SplitParams, weight: float, mean: float, min_gain: float, tolerance: float
) -> tuple[float, int]:
    """Return the largest decrease in squared error from splitting `entries`, and the left row count.

    The count is 0 if no decrease exceeds `min_gain`. `weight` (W) and `mean` are the node's. With
    s = Σ w·(y − mean) over the left child, the decrease is s²·W / (W_left·W_right). A later split is selected
    only if its decrease is larger by more than `tolerance`.
    """
    target, weights = params.target, params.weights
    max_gain, left_count, threshold = min_gain, 0, min_gain / weight
    left_weight, deviation = 0.0, 0.0
    for i in range(len(entries) - params.min_leaf):
        row_index = np.uint32(entries[i] & ROW_MASK)
        left_weight += get_row_weight(weights, row_index)
        deviation += get_row_weight(weights, row_index) * (target[row_index] - mean)
        weight_product = left_weight * (weight - left_weight)
        if (
            deviation * deviation > threshold * weight_product
            and entries[i] >> RANK_SHIFT != entries[i + 1] >> RANK_SHIFT
            and i + 1 >= params.min_leaf
            and weight_product > 0
        ):
            max_gain, left_count = deviation * deviation * weight / weight_product, i + 1
            threshold = (max_gain + tolerance) / weight
    return max_gain, left_count


@cached_njit(error_model="numpy")
def find_best_class_cut(
    entries: Entries,
    params: SplitParams,
    class_weights: Floats,
    loss: float,
    min_gain: float,
    tolerance: float,
    left_class_weights: Floats,
) -> tuple[float, int]:
    """Return the largest decrease in `params.criterion` from splitting `entries`, and the left row count.

    The count is 0 if no decrease exceeds `min_gain`. `class_weights` and `loss` are the node's, and
    `left_class_weights` is a scratch buffer of shape (classes,). A later split is selected only if its
    decrease is larger by more than `tolerance`.
    """
    target, weights, class_count, n_log_n_table = (
        params.target,
        params.weights,
        params.class_count,
        params.n_log_n,
    )
    # Upper bounds on each child's sum of squared class weights, which reject most Gini cuts in constant time.
    weight, right_bound = 0.0, 0.0
    for k in range(class_count):
        left_class_weights[k] = 0.0
        weight += class_weights[k]
        right_bound += class_weights[k] * class_weights[k]
    left_bound = _SQUARES_ROUNDING_ERROR * right_bound
    right_bound += left_bound
    max_gain, left_count, left_weight = min_gain, 0, 0.0
    for i in range(len(entries) - params.min_leaf):
        row_index = np.uint32(entries[i] & ROW_MASK)
        row_weight, row_class = get_row_weight(weights, row_index), np.uint32(target[row_index])
        left_weight += row_weight
        left_class_weights[row_class] += row_weight
        left_change = row_weight * (2 * left_class_weights[row_class] - row_weight)
        left_bound += left_change
        right_bound += left_change - 2 * row_weight * class_weights[row_class]
        right_weight = weight - left_weight
        if (
            (
                params.criterion == GINI
                and left_bound * right_weight + right_bound * left_weight
                < (max_gain + weight - loss) * left_weight * right_weight
            )
            or entries[i] >> RANK_SHIFT == entries[i + 1] >> RANK_SHIFT
            or i + 1 < params.min_leaf
            or right_weight <= 0
        ):
            continue
        if params.criterion == ENTROPY:
            child_loss = _compute_n_log_n(n_log_n_table, left_weight) + _compute_n_log_n(
                n_log_n_table, right_weight
            )
            for k in range(class_count):
                child_loss -= _compute_n_log_n(n_log_n_table, left_class_weights[k]) + _compute_n_log_n(
                    n_log_n_table, class_weights[k] - left_class_weights[k]
                )
        else:
            squares_left, squares_right, max_left, max_right = 0.0, 0.0, 0.0, 0.0
            for k in range(class_count):
                right_class_weight = class_weights[k] - left_class_weights[k]
                squares_left += left_class_weights[k] * left_class_weights[k]
                squares_right += right_class_weight * right_class_weight
                max_left, max_right = max(max_left, left_class_weights[k]), max(max_right, right_class_weight)
            child_loss = weight - (squares_left * right_weight + squares_right * left_weight) / (
                left_weight * right_weight
            )
            if params.criterion == ERROR:
                # Most cuts do not change the error count, and the first would separate only one row per
                # level. A multiple of the Gini loss that is smaller than one error breaks these ties.
                child_loss = weight - max_left - max_right + 0.01 * child_loss / len(entries)
        if loss - child_loss > max_gain + tolerance:
            max_gain, left_count = loss - child_loss, i + 1
    return max_gain, left_count

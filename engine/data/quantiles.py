"""Exact weighted quantiles of sharded rows, by radix selection: each pass fixes more bits of the result."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from engine.core.arrays import Floats
from engine.data.design_matrix import EncodedBlock, FoldIds
from engine.data.shards import Shards, sum_shards

_DIGIT_BITS = 11
_SIGN_BIT = np.uint64(1 << 63)

SortKeys = NDArray[np.uint64]


def compute_target_quantiles(
    blocks: Shards[EncodedBlock], training_sets: Sequence[FoldIds], probability: float
) -> Floats:
    """Return the weighted quantile at `probability` of target − offset in `blocks`: shape (training sets,).

    Each of `training_sets` is a tuple of fold ids. Its quantile is the smallest value whose cumulative weight
    is at least `probability` times the set's total weight.
    """
    prefixes, remaining_weights = np.zeros(len(training_sets), np.uint64), None
    set_indices = np.arange(len(training_sets))
    for shift in range(63 // _DIGIT_BITS * _DIGIT_BITS, -1, -_DIGIT_BITS):
        weights = sum_shards(blocks, partial(_sum_digit_weights, training_sets, prefixes, shift))
        cumulative_weights = weights.cumsum(axis=1)
        totals = cumulative_weights[:, -1]
        # The minimum guards against sums that round differently in successive passes.
        remaining_weights = np.minimum(
            probability * totals if remaining_weights is None else remaining_weights, totals
        )
        digits = (cumulative_weights >= remaining_weights[:, None]).argmax(axis=1)
        remaining_weights -= np.where(digits > 0, cumulative_weights[set_indices, digits - 1], 0)
        prefixes = prefixes << np.uint64(_DIGIT_BITS) | digits.astype(np.uint64)
    return np.where(prefixes & _SIGN_BIT, prefixes ^ _SIGN_BIT, ~prefixes).view(np.float64)


def _sum_digit_weights(
    training_sets: Sequence[FoldIds], prefixes: SortKeys, shift: int, block: EncodedBlock
) -> Floats:
    """Return the weighted histograms of one radix selection pass over `block`: shape (training sets, digits).

    A row's key is its target − offset as an order-preserving integer, and its digit is the `_DIGIT_BITS` bits
    from bit `shift`. A row is counted for each of `training_sets` that includes its fold, if the key's higher
    bits equal that set's entry in `prefixes`.
    """
    values = block.target if block.offset is None else block.target - block.offset
    bits = np.asarray(values, np.float64).view(np.uint64)
    # Inverting a negative float's bits, and a positive float's sign bit, preserves the order as integers.
    keys = (bits ^ ((bits.view(np.int64) >> 63).view(np.uint64) | _SIGN_BIT)) >> np.uint64(shift)
    row_prefixes = keys >> np.uint64(_DIGIT_BITS)
    sums = np.zeros((len(training_sets), 1 << _DIGIT_BITS))
    for set_sums, fold_ids, prefix in zip(sums, training_sets, prefixes, strict=True):
        row_indices = np.flatnonzero((row_prefixes == prefix) & block.get_fold_mask(fold_ids))
        digits = (keys[row_indices] & np.uint64(len(set_sums) - 1)).astype(np.intp)
        weights = None if block.weights is None else block.weights[row_indices]
        set_sums[:] = np.bincount(digits, weights, len(set_sums))
    return sums

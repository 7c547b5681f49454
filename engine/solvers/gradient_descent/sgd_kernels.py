"""Numba kernels for one epoch of `sgd` or `minibatch`. The family's gradient is called by its address."""

from typing import NamedTuple

import numpy as np

from engine.core.arrays import Floats
from engine.core.jit import call_address, compile_kernel, compile_no_refcount_kernel, prefetch
from engine.solvers.design_kernels import DesignLayout, Indices, fill_coded_tile, fill_dense_tile

# Record layout: these fields, then the dense columns, then a (column index, entry) pair per coded group.
TARGET, OFFSET, WEIGHT, MAX_RATE, FIRST_COLUMN = range(5)
SOFTMAX_ADDRESS = 0  # sentinel address: the softmax gradient needs all of a row's scores at once
_TILE_ROWS = 200  # transposed at a time; an odd number of cache lines, to avoid conflict misses
_PREFETCH_DISTANCE = 8  # rows


class EpochInputs(NamedTuple):
    """The arguments of `run_epoch` that are constant across epochs."""

    records: Floats
    dense_count: int
    gradient_address: int
    family_parameter: float
    batch_size: int
    l1: Floats
    l2: Floats


class CumulativeL1Penalty(NamedTuple):
    """The cumulative L1 penalty of Tsuruoka, Tsujii and Ananiadou (2009)."""

    rate_sum: Floats  # one element: the sum of the learning rates so far; times l1, it is the total penalty
    applied: Floats  # the signed penalty applied to each coordinate so far


@compile_kernel
def fill_record_terms(
    layout: DesignLayout, row_indices: Indices, multipliers: Floats, records: Floats, squared_norms: Floats
) -> None:
    """Write the columns of `layout` times `multipliers` to `records`, one for each of `row_indices`.

    Each row's sum of squares is written to `squared_norms`.
    """
    dense_count, group_count = 1 + len(layout.dense_addresses), len(layout.coded_groups)
    tile, entries = np.empty((dense_count, _TILE_ROWS)), np.empty((group_count, _TILE_ROWS))
    column_indices = np.empty((group_count, _TILE_ROWS), np.uint32)
    for start_index in range(0, len(row_indices), _TILE_ROWS):
        chunk_indices = row_indices[start_index : start_index + _TILE_ROWS]
        fill_dense_tile(layout, chunk_indices, tile)
        fill_coded_tile(layout, chunk_indices, column_indices, entries)
        for i in range(len(chunk_indices)):
            terms, squared_norm = records[start_index + i, FIRST_COLUMN:], 0.0
            for j in range(dense_count):
                terms[j] = value = tile[j, i] * multipliers[j]
                squared_norm += value * value
            for g in range(group_count):
                value = entries[g, i] * multipliers[column_indices[g, i]]
                terms[dense_count + 2 * g], terms[dense_count + 2 * g + 1] = column_indices[g, i], value
                squared_norm += value * value
            squared_norms[start_index + i] = squared_norm


@compile_no_refcount_kernel
def run_epoch(
    inputs: EpochInputs,
    row_order: Indices,
    rate: float,
    last_batch_rate: float,
    point: Floats,
    cumulative_l1: CumulativeL1Penalty,
    row_gradients: Floats,
) -> None:
    """Update `point` in place with one gradient step per batch of the rows in `row_order`.

    The learning rate is `rate`, or `last_batch_rate` for the last batch. The L1 penalty applied is added to
    `cumulative_l1`. `row_gradients` is a scratch buffer of shape (batch size, outputs).
    """
    records, dense_count, row_count = inputs.records, inputs.dense_count, len(row_order)
    output_count, coordinate_count = point.shape
    has_l2 = has_l1 = False
    for j in range(coordinate_count):
        has_l2 |= inputs.l2[j] > 0
        has_l1 |= inputs.l1[j] > 0
    for start_index in range(0, row_count, inputs.batch_size):
        batch_row_count = min(inputs.batch_size, row_count - start_index)
        batch_rate = rate if start_index + batch_row_count < row_count else last_batch_rate
        rate_per_row = batch_rate / batch_row_count
        for i in range(batch_row_count):
            prefetch_address = (
                records.ctypes.data
                + row_order[min(start_index + i + _PREFETCH_DISTANCE, row_count - 1)] * records.strides[0]
            )
            for byte_offset in range(0, records.strides[0] + 56, 64):
                prefetch(prefetch_address + byte_offset)
            row_index = np.uintp(row_order[start_index + i])
            for k in range(output_count):
                score = records[row_index, OFFSET]
                for j in range(dense_count):
                    score += point[k, j] * records[row_index, np.uintp(FIRST_COLUMN + j)]
                for j in range(FIRST_COLUMN + dense_count, records.shape[1], 2):
                    score += point[k, np.uintp(records[row_index, j])] * records[row_index, j + 1]
                row_gradients[i, k] = score
            if inputs.gradient_address == SOFTMAX_ADDRESS:
                _compute_softmax_gradient(row_gradients[i], int(records[row_index, TARGET]))
            else:
                row_gradients[i, 0] = call_address(
                    inputs.gradient_address,
                    records[row_index, TARGET],
                    row_gradients[i, 0],
                    inputs.family_parameter,
                )
        if has_l2:
            for k in range(output_count):
                for j in range(coordinate_count):
                    point[k, j] *= 1 - batch_rate * inputs.l2[j]
        for i in range(batch_row_count):
            row_index = np.uintp(row_order[start_index + i])
            row_rate = min(rate_per_row * records[row_index, WEIGHT], records[row_index, MAX_RATE])
            for k in range(output_count):
                step = row_rate * row_gradients[i, k]
                for j in range(dense_count):
                    point[k, j] -= step * records[row_index, np.uintp(FIRST_COLUMN + j)]
                for j in range(FIRST_COLUMN + dense_count, records.shape[1], 2):
                    point[k, np.uintp(records[row_index, j])] -= step * records[row_index, j + 1]
        if has_l1:
            cumulative_l1.rate_sum[0] += batch_rate
            rate_sum = cumulative_l1.rate_sum[0]
            for k in range(output_count):
                for j in range(coordinate_count):
                    old_value, total_penalty, applied_penalty = (
                        point[k, j],
                        rate_sum * inputs.l1[j],
                        cumulative_l1.applied[k, j],
                    )
                    shrunk_positive, shrunk_negative = (
                        max(old_value - (total_penalty + applied_penalty), 0.0),
                        min(old_value + (total_penalty - applied_penalty), 0.0),
                    )
                    new_value = (
                        shrunk_positive
                        if old_value > 0
                        else (shrunk_negative if old_value < 0 else old_value)
                    )
                    point[k, j], cumulative_l1.applied[k, j] = (
                        new_value,
                        applied_penalty + (new_value - old_value),
                    )


@compile_no_refcount_kernel
def _compute_softmax_gradient(scores: Floats, label: int) -> None:
    """Overwrite one row's `scores` with softmax(`scores`) minus the one-hot encoding of `label`."""
    max_score, exp_sum = scores[0], 0.0
    for score in scores:
        max_score = max(max_score, score)
    for k in range(len(scores)):
        scores[k] = np.exp(scores[k] - max_score)
        exp_sum += scores[k]
    for k in range(len(scores)):
        scores[k] = scores[k] / exp_sum - (k == label)

"""The compiled kernels that bin a feature and grow one symmetric tree from histograms.

A row's gradient and curvature are quantised and packed into one int64, gradient in the high half. A histogram
update is then one addition, and sums are exact, so they don't depend on the number of threads.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.core.arrays import Floats, Mask
from engine.core.jit import compile_no_refcount_kernel

# Histograms are built for this many columns per pass over the rows. The column count is padded to it.
COLUMNS_PER_PASS = 4
CUT_TABLE_LENGTH = 256
# The quantised magnitudes of all rows sum to this, so that each half of a packed sum fits in an int32.
_QUANTISED_TOTAL = 2.0**30

Bytes = NDArray[np.uint8]


class Workspace(NamedTuple):
    """The data and buffers of one booster. The training rows come first, then the monitored rows."""

    bins: Bytes  # (features, all rows)
    bin_counts: NDArray[np.int64]  # (features,)
    scores: Floats  # (outputs, all rows)
    gradients: Floats  # (outputs, training rows), weighted
    curvatures: Floats  # the same shape
    leaves: Bytes  # (all rows,)
    # The rows and columns on which the tree's splits are chosen. A column is a feature with merged bins.
    sample_row_indices: NDArray[np.uint32]
    sample_bins: Bytes  # (columns, entries)
    bin_starts: NDArray[np.int64]  # (columns + 1,): each column's first index on the bin axis
    sample_leaves: Bytes
    sample_packed: NDArray[np.int64]  # (outputs, entries)
    # The sampled rows in the smaller child of each leaf. The sibling's histogram follows by subtraction.
    active_row_indices: NDArray[np.uint32]
    active_offsets: NDArray[np.uint32]  # the start of the row's histogram, in one output's flat array
    active_packed: NDArray[np.int64]
    smaller_sides: Bytes  # (leaves,): 1 if the right child is the smaller
    histograms: NDArray[np.int64]  # (outputs, leaves of the last level × bins), cumulative in each feature
    gains: NDArray[np.float32]  # (bins,): the score of the split after each bin
    node_sums: Floats  # (2, 2 × leaves): of the gradients and of the curvatures


@compile_no_refcount_kernel
def assign_bins(values: Floats, cuts: Floats, missing_bin: int, bins: Bytes) -> None:
    """Set `bins` to the number of `cuts` below each of `values`, or to `missing_bin` for NaN.

    `cuts` is ascending, and padded with infinity to `CUT_TABLE_LENGTH` for a search without branches.
    """
    for row_index in range(len(values)):
        value, index = values[row_index], np.uint64(0)
        for shift in range(7, -1, -1):
            step = np.uint64(1 << shift)
            index += step * np.uint64(cuts[index + step - np.uint64(1)] < value)
        bins[row_index] = index if value == value else missing_bin


@compile_no_refcount_kernel
def select_columns(
    retained_features: NDArray[np.int64],
    feature_order: NDArray[np.int64],
    random_keys: NDArray[np.int64],
    shifts: NDArray[np.int64],
    columns: NDArray[np.int64],
) -> None:
    """Fill `columns` with one tree's distinct features, as rows of (feature, bin shift, bin offset).

    `retained_features` come first and are unmerged, so that a strong effect can be split at its exact
    threshold. The others follow in `feature_order`. Their bins are merged by `shifts`, at an offset from
    `random_keys`, which is faster and overfits less.
    """
    column_index = 0
    for feature_index in range(len(feature_order)):
        if column_index < len(columns) and feature_index in retained_features:
            columns[column_index, 0], columns[column_index, 1], columns[column_index, 2] = feature_index, 0, 0
            column_index += 1
    for feature_index in feature_order:
        if column_index < len(columns) and feature_index not in retained_features:
            columns[column_index, 0], columns[column_index, 1] = feature_index, shifts[feature_index]
            columns[column_index, 2] = random_keys[feature_index] % (1 << shifts[feature_index])
            column_index += 1


@compile_no_refcount_kernel
def prepare_row_sample(
    workspace: Workspace,
    positions: NDArray[np.int64],
    window_start: int,
    columns: NDArray[np.int64],
    l2: float,
) -> float:
    """Quantise the sampled rows' gradients and curvatures into `workspace`, and lay out the histograms.

    The sampled row indices are `positions` − `window_start`. Each row of `columns` is (feature, shift,
    offset), and its bin is (the feature's bin + offset) >> shift. Return the penalty `l2` in quantised units.
    """
    sample_row_indices, sample_count = workspace.sample_row_indices, len(positions)
    for index in range(sample_count):
        sample_row_indices[index] = positions[index] - window_start
        workspace.active_row_indices[index] = index
        workspace.active_offsets[index] = workspace.sample_leaves[index] = 0
    gradient_total = curvature_total = 1e-290
    for output_index in range(len(workspace.gradients)):
        gradients, curvatures = workspace.gradients[output_index], workspace.curvatures[output_index]
        gradient_sum = curvature_sum = 0.0
        for index in range(sample_count):
            gradient_sum += abs(gradients[sample_row_indices[index]])
            curvature_sum += curvatures[sample_row_indices[index]]
        gradient_total = max(gradient_total, gradient_sum)
        curvature_total = max(curvature_total, curvature_sum)
    gradient_scale, curvature_scale = _QUANTISED_TOTAL / gradient_total, _QUANTISED_TOTAL / curvature_total
    for output_index in range(len(workspace.gradients)):
        gradients, curvatures = workspace.gradients[output_index], workspace.curvatures[output_index]
        sample_packed, active_packed = (
            workspace.sample_packed[output_index],
            workspace.active_packed[output_index],
        )
        for index in range(sample_count):
            gradient = np.int64(np.rint(gradients[sample_row_indices[index]] * gradient_scale))
            curvature = np.int64(curvatures[sample_row_indices[index]] * curvature_scale + 0.5)
            sample_packed[index] = active_packed[index] = (gradient << 32) + curvature
    bin_starts = workspace.bin_starts
    for column_index in range(len(workspace.sample_bins)):
        last_bin = 0
        if column_index < len(columns):
            last_bin = (
                workspace.bin_counts[columns[column_index, 0]] - 1 + columns[column_index, 2]
            ) >> columns[column_index, 1]
        bin_starts[column_index + 1] = bin_starts[column_index] + last_bin + 1
    return min(max(l2 * curvature_scale, 1.0), 1e15)


@compile_no_refcount_kernel
def gather_sample_bins(
    workspace: Workspace, sample_count: int, columns: NDArray[np.int64], first_column: int, stop_column: int
) -> None:
    """Copy the merged bins of the `sample_count` sampled rows to `workspace.sample_bins`.

    Only `columns[first_column:stop_column]` are copied. Each is (feature, shift, offset), and its bin is (the
    feature's bin + offset) >> shift.
    """
    row_indices = workspace.sample_row_indices
    for column_index in range(first_column, min(stop_column, len(columns))):
        bins, sample_bins = workspace.bins[columns[column_index, 0]], workspace.sample_bins[column_index]
        for index in range(sample_count):
            sample_bins[index] = bins[row_indices[index]]
        shift, offset = np.uint16(columns[column_index, 1]), np.uint16(columns[column_index, 2])
        for index in range(sample_count if shift else 0):
            sample_bins[index] = np.uint16(sample_bins[index] + offset) >> shift


@compile_no_refcount_kernel
def score_splits(
    workspace: Workspace, level: int, active_count: int, l2: float, first_column: int, stop_column: int
) -> None:
    """Update the histograms for the tree's `level`, and write each split's gain to `workspace.gains`.

    The gain is Σ G² / (H + `l2`) over the children, where G and H are their quantised gradient and curvature
    sums. Only the columns [`first_column`, `stop_column`) are processed. The `active_count` rows of the
    smaller children are accumulated, and each sibling's histogram is computed by subtraction.
    """
    bin_starts, leaf_count = workspace.bin_starts, 1 << level
    bin_count, first_bin, stop_bin, parent_count = (
        bin_starts[-1],
        bin_starts[first_column],
        bin_starts[stop_column],
        leaf_count >> 1,
    )
    row_indices, offsets, gains = (
        workspace.active_row_indices,
        workspace.active_offsets,
        workspace.gains[first_bin:stop_bin],
    )
    range_bin_count, penalty = stop_bin - first_bin, np.float32(l2)
    for index in range(range_bin_count):
        gains[index] = 0
    for output_index in range(len(workspace.histograms)):
        histograms, packed_derivatives = (
            workspace.histograms[output_index],
            workspace.active_packed[output_index],
        )
        for leaf_index in range(parent_count, leaf_count):
            histogram = histograms[leaf_index * bin_count + first_bin :]
            for index in range(range_bin_count):
                histogram[index] = 0
        for column in range(first_column, stop_column, COLUMNS_PER_PASS):
            bins_0, sums_0 = workspace.sample_bins[column], histograms[bin_starts[column] :]
            bins_1, sums_1 = workspace.sample_bins[column + 1], histograms[bin_starts[column + 1] :]
            bins_2, sums_2 = workspace.sample_bins[column + 2], histograms[bin_starts[column + 2] :]
            bins_3, sums_3 = workspace.sample_bins[column + 3], histograms[bin_starts[column + 3] :]
            for index in range(active_count):
                row_index, offset, packed_value = (
                    row_indices[index],
                    offsets[index],
                    packed_derivatives[index],
                )
                sums_0[offset + bins_0[row_index]] += packed_value
                sums_1[offset + bins_1[row_index]] += packed_value
                sums_2[offset + bins_2[row_index]] += packed_value
                sums_3[offset + bins_3[row_index]] += packed_value
        for leaf_index in range(parent_count, leaf_count):
            histogram, cumulative_sum = histograms[leaf_index * bin_count + first_bin :], 0
            for index in range(bin_starts[first_column + 1] - first_bin):
                cumulative_sum += histogram[index]
            # Every column's bins have the same total, so subtracting it restarts one running sum.
            for column in range(first_column + 1, stop_column):
                histogram[bin_starts[column] - first_bin] -= cumulative_sum
            running_sum = 0
            for index in range(range_bin_count if cumulative_sum else 0):
                running_sum += histogram[index]
                histogram[index] = running_sum
            for index in range(0 if cumulative_sum else range_bin_count):
                histogram[index] = 0
        for parent_index in range(parent_count):
            left_histogram = histograms[parent_index * bin_count + first_bin :]
            right_histogram = histograms[(parent_index + parent_count) * bin_count + first_bin :]
            if workspace.smaller_sides[parent_index]:
                for index in range(range_bin_count):
                    left_histogram[index] -= right_histogram[index]
            else:
                for index in range(range_bin_count):
                    left_histogram[index], right_histogram[index] = (
                        right_histogram[index],
                        left_histogram[index] - right_histogram[index],
                    )
        for leaf_index in range(leaf_count):
            histogram = histograms[leaf_index * bin_count + first_bin :]
            cumulative_sum = histogram[range_bin_count - 1]
            for index in range(range_bin_count if cumulative_sum else 0):
                left_sum, right_sum = histogram[index], cumulative_sum - histogram[index]
                left_gradient = np.float32(np.int32(left_sum >> 32))
                right_gradient = np.float32(np.int32(right_sum >> 32))
                left_curvature = np.float32(np.int32(left_sum)) + penalty
                right_curvature = np.float32(np.int32(right_sum)) + penalty
                gains[index] += (
                    left_gradient * left_gradient * right_curvature
                    + right_gradient * right_gradient * left_curvature
                ) / (left_curvature * right_curvature)


@compile_no_refcount_kernel
def apply_best_split(
    workspace: Workspace,
    level: int,
    sample_count: int,
    columns: NDArray[np.int64],
    is_candidate: Mask,
    splits: NDArray[np.int64],
) -> int:
    """Store the split with the highest gain in `splits[level]`, as (feature, bin).

    Only the `columns` in the mask `is_candidate` are eligible. Unless `level` is the last, partition the
    `sample_count` sampled rows by that split. Return the number of rows in the smaller children, or 0.
    """
    bin_starts, gains, max_gain, split_column, split_bin = workspace.bin_starts, workspace.gains, -1.0, 0, 0
    for column_index in range(len(is_candidate)):
        if is_candidate[column_index]:
            for index in range(bin_starts[column_index], bin_starts[column_index + 1] - 1):
                if gains[index] > max_gain:
                    max_gain, split_column, split_bin = (
                        gains[index],
                        column_index,
                        index - bin_starts[column_index],
                    )
    splits[level, 0] = columns[split_column, 0]
    splits[level, 1] = ((split_bin + 1) << columns[split_column, 1]) - columns[split_column, 2] - 1
    if level == len(splits) - 1:
        return 0
    bin_count, leaf_count, smaller_sides = bin_starts[-1], 1 << level, workspace.smaller_sides
    for leaf in range(leaf_count):
        left_curvature = total_curvature = 0
        for output_index in range(len(workspace.histograms)):
            histogram = workspace.histograms[output_index, leaf * bin_count :]
            left_curvature += histogram[bin_starts[split_column] + split_bin] & 0xFFFFFFFF
            total_curvature += histogram[bin_starts[split_column + 1] - 1] & 0xFFFFFFFF
        smaller_sides[leaf] = 2 * left_curvature > total_curvature
    bins, leaf_indices = workspace.sample_bins[split_column], workspace.sample_leaves
    active_indices, selected_count = workspace.active_row_indices, np.uint64(0)
    for index in range(sample_count):
        leaf_index, is_right = leaf_indices[index], np.uint8(bins[index] > split_bin)
        leaf_indices[index] = leaf_index | (is_right << level)
        active_indices[selected_count] = index
        selected_count += np.uint64(is_right == smaller_sides[leaf_index])
    active_count = np.int64(selected_count)
    for output_index in range(len(workspace.histograms)):
        sample_packed, active_packed = (
            workspace.sample_packed[output_index],
            workspace.active_packed[output_index],
        )
        for index in range(active_count):
            active_packed[index] = sample_packed[active_indices[index]]
    for index in range(active_count):
        workspace.active_offsets[index] = (leaf_indices[active_indices[index]] | leaf_count) * bin_count
    return int(active_count)


@compile_no_refcount_kernel
def choose_splits(
    workspace: Workspace,
    sample_count: int,
    l2: float,
    columns: NDArray[np.int64],
    is_candidate: Mask,
    splits: NDArray[np.int64],
) -> None:
    """Write each level's (feature, bin) with the highest gain to `splits`, on one thread.

    Gains are computed on the `sample_count` sampled rows in `workspace`, with the penalty `l2` in quantised
    units. `is_candidate`, shape (levels, columns), masks the eligible `columns`.
    """
    # A literal 0 would compile a second signature of `score_splits`.
    active_count, first_column = sample_count, int(workspace.bin_starts[0])
    gather_sample_bins(workspace, sample_count, columns, first_column, len(columns))
    for level in range(len(splits)):
        score_splits(workspace, level, active_count, l2, first_column, len(workspace.sample_bins))
        active_count = apply_best_split(workspace, level, sample_count, columns, is_candidate[level], splits)


@compile_no_refcount_kernel
def _assign_leaves(workspace: Workspace, splits: NDArray[np.int64], row_count: int) -> None:
    """Write to `workspace.leaves` the leaf index, under `splits`, of each of the last `row_count` rows."""
    first_row_index = len(workspace.leaves) - row_count
    leaf_indices = workspace.leaves[first_row_index:]
    for row_index in range(row_count):
        leaf_indices[row_index] = 0
    for level in range(len(splits)):
        bins = workspace.bins[splits[level, 0]][first_row_index:]
        last_left_bin, bit = np.uint8(splits[level, 1]), np.uint8(1 << level)
        for row_index in range(row_count):
            leaf_indices[row_index] |= bit if bins[row_index] > last_left_bin else np.uint8(0)


@compile_no_refcount_kernel
def subtract_trees(
    workspace: Workspace, splits: NDArray[np.int64], leaf_values: Floats, scores: Floats
) -> None:
    """Subtract the trees' leaf values from the early-stopping rows' `scores`, shape (outputs, rows).

    `splits` has shape (trees, levels, 2), and `leaf_values` has shape (trees, outputs, leaves).
    """
    leaf_indices = workspace.leaves[workspace.gradients.shape[1] :]
    for tree_index in range(len(splits)):
        _assign_leaves(workspace, splits[tree_index], len(leaf_indices))
        for output_index in range(len(scores)):
            for row_index in range(len(leaf_indices)):
                scores[output_index, row_index] -= leaf_values[
                    tree_index, output_index, leaf_indices[row_index]
                ]


@compile_no_refcount_kernel
def fit_leaves(
    workspace: Workspace,
    splits: NDArray[np.int64],
    l2: float,
    max_step: float,
    learning_rate: float,
    leaf_values: Floats,
    row_counts: NDArray[np.int64],
) -> None:
    """Compute the `leaf_values`, shape (outputs, leaves), of the tree with `splits`, and update all scores.

    A leaf's value is `learning_rate` times its Newton step on all training rows, clipped to ±`max_step`. `l2`
    shrinks a node's step toward its parent's, which an empty leaf inherits. Each leaf's number of training
    rows is written to `row_counts`.
    """
    leaf_indices, training_count = workspace.leaves, workspace.gradients.shape[1]
    node_steps, node_curvatures = workspace.node_sums[0], workspace.node_sums[1]
    _assign_leaves(workspace, splits, len(leaf_indices))
    leaf_count = len(row_counts)
    for output_index in range(len(leaf_values)):
        steps, scores = leaf_values[output_index], workspace.scores[output_index]
        gradients, curvatures = workspace.gradients[output_index], workspace.curvatures[output_index]
        # The nodes of a level with n nodes are at the indices from n, so the root is at 1.
        for node_index in range(2 * leaf_count):
            node_steps[node_index] = node_curvatures[node_index] = row_counts[node_index % leaf_count] = 0
        gradient_sums, curvature_sums = node_steps[leaf_count:], node_curvatures[leaf_count:]
        for row_index in range(training_count):
            leaf_index = leaf_indices[row_index]
            gradient_sums[leaf_index] += gradients[row_index]
            curvature_sums[leaf_index] += curvatures[row_index]
            row_counts[leaf_index] += 1
        for level in range(len(splits) - 1, -1, -1):
            level_node_count = 1 << level
            for node_index in range(level_node_count, 2 * level_node_count):
                node_steps[node_index] = (
                    node_steps[node_index + level_node_count] + node_steps[node_index + 2 * level_node_count]
                )
                node_curvatures[node_index] = (
                    node_curvatures[node_index + level_node_count]
                    + node_curvatures[node_index + 2 * level_node_count]
                )
        for level in range(len(splits) + 1):
            level_node_count = 1 << level
            for node_index in range(level_node_count, 2 * level_node_count):
                parent_step = (
                    node_steps[(level_node_count >> 1) + (node_index & ((level_node_count >> 1) - 1))]
                    if level
                    else 0.0
                )
                curvature = node_curvatures[node_index]
                step = (
                    (l2 * parent_step - node_steps[node_index]) / (curvature + l2)
                    if curvature
                    else parent_step
                )
                node_steps[node_index] = min(max(step, -max_step), max_step)
        for leaf in range(leaf_count):
            steps[leaf] = learning_rate * node_steps[leaf_count + leaf]
        for row_index in range(len(leaf_indices)):
            scores[row_index] += steps[leaf_indices[row_index]]

"""Monotone constraints on symmetric trees of one output. A sum of monotone trees is monotone.

A tree is monotone if, at each level that splits a constrained feature, every leaf on the left is ordered
against the leaf that differs from it only at that level.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from engine.core.arrays import Floats
from engine.core.jit import compile_kernel
from engine.estimators.boosting.binning import PRESENCE_THRESHOLD
from engine.estimators.boosting.kernels import Workspace

_MAX_SWEEPS = 50
# The weight of a leaf without rows, as a fraction of the mean weight. Adjacent leaves determine its value.
_MIN_WEIGHT_FRACTION = 1e-2


def build_constraint_table(
    features: Sequence[tuple[int, Floats, int]], sign_by_feature: Mapping[int, int]
) -> NDArray[np.int64]:
    """Return (required sign, first constrained cut index) for each of `features`: shape (features, 2).

    A feature is (index, cuts, missing bin), and its sign is that in `sign_by_feature`, or 0. A cut that only
    separates the missing values is not constrained.
    """
    entries = [
        (sign_by_feature.get(feature, 0), cuts[0] == PRESENCE_THRESHOLD) for feature, cuts, _ in features
    ]
    return np.array(entries, np.int64).reshape(-1, 2)


def select_column_constraints(signs: NDArray[np.int64], columns: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the (sign, first constrained cut) in `signs` of each of the sampled `columns`.

    A column is (feature, shift, offset). If merging its bins removes the cut that separates the missing
    values, its first constrained cut is 0.
    """
    features, shifts, offsets = columns.T
    column_signs: NDArray[np.int64] = signs[features]
    column_signs[:, 1] *= offsets == (1 << shifts) - 1
    return column_signs


@compile_kernel
def constrain_gains(workspace: Workspace, level: int, l2: float, signs: NDArray[np.int64]) -> None:
    """Recompute `workspace.gains` at `level`, merging any two children that violate monotonicity.

    `signs` has each column's (required sign, first constrained cut). `l2` is in quantised units.
    """
    bin_starts, histograms = workspace.bin_starts, workspace.histograms[0]
    for column_index in range(len(signs)):
        sign, stop_index = signs[column_index, 0], bin_starts[column_index + 1]
        for index in range(bin_starts[column_index] + signs[column_index, 1], stop_index if sign else 0):
            gain = 0.0
            for leaf_index in range(1 << level):
                left_sum = histograms[leaf_index * bin_starts[-1] + index]
                right_sum = histograms[leaf_index * bin_starts[-1] + stop_index - 1] - left_sum
                left_gradient, left_curvature = float(left_sum >> 32), (left_sum & 0xFFFFFFFF) + l2
                right_gradient, right_curvature = float(right_sum >> 32), (right_sum & 0xFFFFFFFF) + l2
                # A child's value is −gradient / curvature.
                if sign * (left_gradient * right_curvature - right_gradient * left_curvature) >= 0:
                    gain += left_gradient**2 / left_curvature + right_gradient**2 / right_curvature
                else:
                    gain += (left_gradient + right_gradient) ** 2 / (left_curvature + right_curvature)
            workspace.gains[index] = gain


@compile_kernel
def constrain_leaves(
    workspace: Workspace, splits: NDArray[np.int64], signs: NDArray[np.int64], leaf_values: Floats
) -> None:
    """Replace a tree's leaf `leaf_values` by their isotonic regression, and correct `workspace.scores`.

    `splits` has each level's (feature, bin), and `signs` each feature's (sign, first constrained cut).
    """
    leaf_count, level_signs = len(leaf_values), np.zeros(len(splits), np.int64)
    for level in range(len(splits)):
        if splits[level, 1] >= signs[splits[level, 0], 1]:
            level_signs[level] = signs[splits[level, 0], 0]
    if not level_signs.any():
        return
    weights = np.zeros(leaf_count)
    for row_index in range(workspace.curvatures.shape[1]):
        weights[workspace.leaves[row_index]] += workspace.curvatures[0, row_index]
    min_weight = max(_MIN_WEIGHT_FRACTION * weights.sum() / leaf_count, 1e-290)
    ordered_values = _compute_isotonic_values(leaf_values, weights, min_weight, level_signs)
    for row_index in range(len(workspace.leaves)):
        workspace.scores[0, row_index] += (
            ordered_values[workspace.leaves[row_index]] - leaf_values[workspace.leaves[row_index]]
        )
    for leaf_index in range(leaf_count):
        leaf_values[leaf_index] = ordered_values[leaf_index]


@compile_kernel
def _compute_isotonic_values(
    leaf_values: Floats, weights: Floats, min_weight: float, level_signs: NDArray[np.int64]
) -> Floats:
    """Return the approximate isotonic regression of the leaf `leaf_values` under `weights` and `level_signs`.

    Hildreth's method ascends the dual, one pair of leaves at a time. The mean of the smallest monotone upper
    bound and the largest lower bound of its result then satisfies every constraint exactly. `level_signs` has
    each tree level's required direction (1, -1, or 0 for none). Weights are raised to at least `min_weight`.
    """
    leaf_count, fitted_values = len(leaf_values), leaf_values.copy()
    multipliers = np.zeros((len(level_signs), leaf_count))
    for _ in range(_MAX_SWEEPS):
        for level, sign in enumerate(level_signs):
            for lower_leaf in range(leaf_count if sign else 0):
                upper_leaf = lower_leaf ^ (1 << level)
                if sign * (upper_leaf - lower_leaf) > 0:
                    lower_weight, upper_weight = (
                        max(weights[lower_leaf], min_weight),
                        max(weights[upper_leaf], min_weight),
                    )
                    multiplier_step = max(
                        fitted_values[lower_leaf] - fitted_values[upper_leaf], -multipliers[level, lower_leaf]
                    )
                    multipliers[level, lower_leaf] += multiplier_step
                    fitted_values[lower_leaf] -= multiplier_step * (
                        upper_weight / (lower_weight + upper_weight)
                    )
                    fitted_values[upper_leaf] += multiplier_step * (
                        lower_weight / (lower_weight + upper_weight)
                    )
    upper_bounds, lower_bounds = fitted_values.copy(), fitted_values
    for level, sign in enumerate(level_signs):
        for lower_leaf in range(leaf_count):
            upper_leaf = lower_leaf ^ (1 << level)
            if sign * (upper_leaf - lower_leaf) > 0:
                upper_bounds[upper_leaf] = max(upper_bounds[upper_leaf], upper_bounds[lower_leaf])
                lower_bounds[lower_leaf] = min(lower_bounds[lower_leaf], lower_bounds[upper_leaf])
    for leaf in range(leaf_count):
        fitted_values[leaf] = (upper_bounds[leaf] + lower_bounds[leaf]) / 2
    return fitted_values

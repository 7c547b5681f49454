"""The choice of each variable's knots and level groups without the target, and rows' positions on them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.data.design_matrix import DesignMatrix
from engine.estimators.additive import kernels
from engine.estimators.additive.document import Axis
from engine.features.encoder import Encoder
from engine.features.variables import CategoricalVariable

_MIN_KNOTS, _MAX_KNOTS = 8, 64
_MAX_TOTAL_KNOTS = 1_500
# Knots are evenly spaced in the rank plus this multiple of the value, both scaled to [0, 1]. By rank alone, a
# long tail would be one straight line.
_RANGE_WEIGHT = 0.3
# The maximum knot or level group count on each axis of a pair: by default, and if the pair's gain is large.
_COARSE_NODES, _FINE_NODES = 14, 32
_MAX_KNOT, _MIN_KNOT = 1e150, 1e-150


@dataclass(frozen=True)
class AxisSet:
    """The distinct axes of a fit. The other fields give each variable's index into `axes`."""

    axes: list[Axis]
    shapes: list[int]
    coarse: list[int]  # for pairs; empty if the fit has none
    fine: list[int]


def choose_axes(
    encoder: Encoder, sample: Sequence[Floats], bounds: Floats, row_count: int, has_pairs: bool
) -> AxisSet:
    """Choose each variable's knots or level groups, for a fit to `row_count` training rows.

    For each numeric variable of `encoder`, `sample` has its values in sampled rows, and `bounds` its
    (minimum, maximum) in all rows. With `has_pairs`, each variable also gets a coarse and a fine axis for
    pairwise interaction terms.
    """
    knot_count = min(int(3 * row_count ** (1 / 3)), _MAX_KNOTS, _MAX_TOTAL_KNOTS // max(len(sample), 1))
    knot_count = max(knot_count, _MIN_KNOTS)
    axes_by_variable: list[list[Axis]] = []
    for index, (number, values) in enumerate(zip(encoder.numbers, sample, strict=True)):
        distinct_values, counts = _count_distinct_values(np.append(values, bounds[index]))
        # A number with few values may be a code or a count, whose neighbouring values differ sharply.
        is_discrete = len(distinct_values) <= 2 * knot_count
        knots = (
            distinct_values.tolist() if is_discrete else _choose_knots(distinct_values, counts, knot_count)
        )
        if number.part == "trend" and len(knots) > 1:
            span = knots[-1] - knots[0]
            knots = [knots[0] - span, *knots, knots[-1] + span]
        pair_knots = [
            _choose_knots(distinct_values, counts, max_node_count)
            for max_node_count in (_COARSE_NODES, _FINE_NODES) * has_pairs
        ]
        axes_by_variable.append(
            [Axis(variable=index, knots=axis_knots) for axis_knots in (knots, *pair_knots)]
        )
    for index, category in enumerate(encoder.categories, len(sample)):
        max_node_counts = (len(category.levels), *(_FINE_NODES, _FINE_NODES) * has_pairs)
        axes_by_variable.append(
            [
                Axis(variable=index, level_nodes=_group_levels(category, max_node_count))
                for max_node_count in max_node_counts
            ]
        )
    axes: list[Axis] = []
    indices_by_role: list[list[int]] = [[], [], []]
    for variable_axes in axes_by_variable:
        distinct_axes = [
            axis for index, axis in enumerate(variable_axes) if axis not in variable_axes[:index]
        ]
        for role_indices, axis in zip(indices_by_role, variable_axes, strict=False):
            role_indices.append(len(axes) + distinct_axes.index(axis))
        axes += distinct_axes
    return AxisSet(axes, *indices_by_role)


def locate_rows(
    axes: Sequence[Axis],
    design: DesignMatrix,
    row_selector: slice | Integers,
    dtype: type[np.floating],
    axis_indices: Iterable[int],
) -> kernels.Positions:
    """Return the positions on `axes` of the rows of `design` in `row_selector`: `dtype`, shape (axes, rows).

    A position is the index of a knot or level group, plus the fraction of the distance to the next knot.
    `design` has ordinal coding. Only the axes in `axis_indices` are computed, and the others are 0.
    """
    positions = np.zeros((len(axes), np.broadcast_to(False, design.row_count)[row_selector].size), dtype)
    for index in axis_indices:
        axis, output = axes[index], positions[index]
        if axis.knots:
            values = np.ascontiguousarray(design.dense[axis.variable][row_selector]).view()
            values.flags.writeable = False  # one signature, so one compilation
            kernels.locate_numbers(values, np.array(axis.knots), output)
        else:  # the code of an unknown level is -1
            codes = design.coded[axis.variable - len(design.dense)].codes[row_selector]
            output[:] = np.array(axis.level_nodes, dtype).take(codes)
    return positions


def _count_distinct_values(values: Floats) -> tuple[Floats, Integers]:
    """Return the distinct non-NaN `values`, ascending, and their counts. All-NaN input counts as one 0.

    Magnitudes are first capped at `_MAX_KNOT`, and those below `_MIN_KNOT` become 0.
    """
    values = values[~np.isnan(values)].clip(-_MAX_KNOT, _MAX_KNOT)
    values[np.abs(values) < _MIN_KNOT] = 0
    return np.unique(values if len(values) else np.zeros(1), return_counts=True)


def _choose_knots(distinct_values: Floats, counts: Integers, knot_count: int) -> list[float]:
    """Return at most `knot_count` of `distinct_values` as knots, including the first and last.

    The knots are approximate quantiles under the frequencies `counts`. A frequency is capped at that of one
    interval, so that a column of mostly zeros still has knots among its nonzero values.
    """
    if len(distinct_values) <= knot_count:
        return list(distinct_values.tolist())
    largest_counts = np.sort(counts)[: -knot_count - 1 : -1]
    candidate_count_caps = (counts.sum() - np.cumsum(largest_counts) + largest_counts) / np.arange(
        knot_count, 0, -1
    )
    capped_counts = np.minimum(counts, candidate_count_caps.min())
    ranks = np.cumsum(capped_counts) - capped_counts / 2
    ranks = ranks / ranks[-1] + _RANGE_WEIGHT * (distinct_values - distinct_values[0]) / (
        distinct_values[-1] - distinct_values[0]
    )
    indices = np.interp(np.linspace(ranks[0], ranks[-1], knot_count), ranks, np.arange(len(distinct_values)))
    return list(distinct_values[np.unique(indices.round().astype(np.intp))].tolist())


def _group_levels(category: CategoricalVariable, max_groups: int) -> list[int]:
    """Return the group index of each level of `category`, followed by that of an unknown level.

    With more than `max_groups` levels, the least frequent are merged into group `max_groups` − 1.
    """
    level_count = len(category.levels)
    if level_count <= max_groups:
        return list(range(level_count + 1))
    group_indices = np.full(level_count, max_groups - 1)
    frequent_level_indices = np.argsort(np.negative(category.shares), kind="stable")[: max_groups - 1]
    group_indices[np.sort(frequent_level_indices)] = np.arange(max_groups - 1)
    return [*group_indices.tolist(), max_groups]

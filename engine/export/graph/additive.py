"""Translation of an additive model's terms to the expression graph."""

from collections.abc import Sequence

import numpy as np

from engine.core.arrays import Floats
from engine.estimators.additive.document import AdditiveDocument, Axis
from engine.export.graph.nodes import Node, build_case, build_double, build_node
from engine.features.encoder import VariableValues

# Postgres fails the query if a product underflows, so a smaller fraction of a knot interval is set to 0.
_MIN_FRACTION = 1e-30

# A row's index on an axis and, for a number, its interpolation weight for the next index.
_Position = tuple[Node, Node | None]


def build_additive_addends(document: AdditiveDocument, values: VariableValues) -> list[list[Node]]:
    """Return, for each model output, the graph nodes whose sum is the additive model's score.

    They are the intercept and each term of `document`, evaluated at the variables `values`.
    """
    variables = [*values.numbers, *values.level_indices]
    positions = [_build_axis_position(axis, variables[axis.variable]) for axis in document.axes]
    return [
        [build_double(intercept)]
        + [
            _interpolate_table(
                np.reshape(term.values[output_index], [document.axes[axis].node_count for axis in term.axes]),
                [positions[axis] for axis in term.axes],
            )
            for term in document.terms
        ]
        for output_index, intercept in enumerate(document.intercepts)
    ]


def _build_axis_position(axis: Axis, value: Node) -> _Position:
    """Build the index of `value` on a term's `axis`, and its interpolation weight for the next index.

    `value` is a number or a level index. The weight is None for a categorical or single-knot axis.
    """
    knots, level_nodes = axis.knots, axis.level_nodes
    if not knots:
        is_identity = level_nodes == list(range(len(level_nodes)))
        return value if is_identity else build_node("table", value, parameter=np.array(level_nodes)), None
    interval_index = build_node("bucket", value, parameter=knots[1:])
    index = build_case((build_node("is_missing", value), len(knots)), otherwise=interval_index)
    if len(knots) == 1:
        return index, None
    # The last knot and a missing value have no interval. Their distance is at most 0.
    interval_start = build_node("table", index, parameter=np.array([*knots, knots[0]]))
    spacing = build_node("table", index, parameter=np.array([*np.diff(knots), *[knots[-1] - knots[0]] * 2]))
    is_inside = build_node("and", build_node(">", value, knots[0]), build_node("<", value, knots[-1]))
    distance = build_case((is_inside, value), otherwise=knots[0]) - interval_start
    is_significant = build_node(">", distance, build_double(spacing) * _MIN_FRACTION)
    return index, build_double(build_case((is_significant, distance), otherwise=0.0)) / spacing


def _interpolate_table(table: Floats, positions: Sequence[_Position], dimension: int = 0) -> Node:
    """Build the multilinear interpolation of `table`, recursing over the dimensions from `dimension`.

    `positions` has an (index, weight of the next index) pair for each dimension.
    """
    if dimension == table.ndim:
        return build_double(build_node("table", *(index for index, _ in positions), parameter=table))
    lower_value, fraction = _interpolate_table(table, positions, dimension + 1), positions[dimension][1]
    if fraction is None:
        return lower_value
    # The fraction is 0 at the last knot and for a missing value.
    differences = np.zeros_like(table)
    differences.swapaxes(0, dimension)[:-2] = np.diff(table.swapaxes(0, dimension)[:-1], axis=0)
    return lower_value + fraction * _interpolate_table(differences, positions, dimension + 1)

"""Compiled loops over rows. Any edit to this file recompiles them.

A row's position on an axis is its node plus the fraction of the way to the next node. `positions` has shape
(axes, rows). Each row of `layout` describes a term: its first cell in a flat table, its first axis, its
second axis or -1, and that axis's node count. A table is padded, because the cell after a last node is used
with a weight of 0.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.core.arrays import Floats, Integers
from engine.core.jit import compile_kernel, compile_ordered_kernel

Positions = NDArray[np.floating[Any]]
Singles = NDArray[np.float32]

_SEARCH_BATCH_SIZE = 256


@compile_ordered_kernel
def locate_numbers(values: Floats, knots: Floats, positions: Positions) -> None:
    """Write the fractional index of each of `values` among the ascending `knots` to `positions`.

    Values outside the knots' range are clipped to it, and NaN maps to `len(knots)`.
    """
    knot_count, search_size = len(knots), 1
    while search_size < knot_count:
        search_size *= 2
    padded_knots = np.full(search_size + 1, np.inf)
    padded_knots[:knot_count] = knots
    nodes, clipped_values = np.empty(_SEARCH_BATCH_SIZE, np.uint32), np.empty(_SEARCH_BATCH_SIZE)
    for start_index in range(0, len(values), _SEARCH_BATCH_SIZE):
        batch, output = values[start_index : start_index + _SEARCH_BATCH_SIZE], positions[start_index:]
        for index in range(len(batch)):
            nodes[index], clipped_values[index] = 0, min(max(batch[index], knots[0]), knots[knot_count - 1])
        # Each step of the binary search runs on the entire batch, so it has no branches and vectorises.
        step = np.uint32(search_size // 2)
        while step:
            for index in range(len(batch)):
                nodes[index] += step * np.uint32(padded_knots[nodes[index] + step] <= clipped_values[index])
            step = np.uint32(step >> 1)
        for index in range(len(batch)):
            lower_knot, upper_knot = padded_knots[nodes[index]], padded_knots[nodes[index] + np.uint32(1)]
            position = nodes[index] + (clipped_values[index] - lower_knot) / (upper_knot - lower_knot)
            output[index] = knot_count if np.isnan(batch[index]) else position


@compile_kernel
def add_scores(positions: Positions, layout: Integers, table: Floats, scores: Floats) -> None:
    """Add each term's linearly interpolated value in the flat `table` to `scores`, shape (rows,).

    `positions` has the rows' fractional knot indices, shape (axes, rows). Each row of `layout` is a term's
    (table offset, first axis, second axis or -1, stride).
    """
    unsigned_one = np.uint32(1)  # unsigned indices need no check for a negative value
    for term_index in range(len(layout)):
        cells, first_positions = table[layout[term_index, 0] :], positions[layout[term_index, 1]]
        if layout[term_index, 2] < 0:
            for row_index in range(len(scores)):
                node = np.uint32(first_positions[row_index])
                scores[row_index] += cells[node] + (first_positions[row_index] - node) * (
                    cells[node + unsigned_one] - cells[node]
                )
            continue
        second_positions, stride = positions[layout[term_index, 2]], np.uint32(layout[term_index, 3])
        for row_index in range(len(scores)):
            node, second_node = np.uint32(first_positions[row_index]), np.uint32(second_positions[row_index])
            cell, fraction = node * stride + second_node, second_positions[row_index] - second_node
            lower_value = cells[cell] + fraction * (cells[cell + unsigned_one] - cells[cell])
            upper_value = cells[cell + stride] + fraction * (
                cells[cell + stride + unsigned_one] - cells[cell + stride]
            )
            scores[row_index] += lower_value + (first_positions[row_index] - node) * (
                upper_value - lower_value
            )


@compile_kernel
def add_cell_sums(positions: Positions, layout: Integers, values: Floats, table: Floats) -> None:
    """Accumulate the per-row `values` into the flat `table`, weighted by the interpolation weights.

    This is the transpose of `add_scores`. `positions` has the rows' fractional knot indices, shape (axes,
    rows). Each row of `layout` is a term's (table offset, first axis, second axis or -1, stride).
    """
    unsigned_one = np.uint32(1)
    for term_index in range(len(layout)):
        cells, first_positions = table[layout[term_index, 0] :], positions[layout[term_index, 1]]
        if layout[term_index, 2] < 0:
            for row_index in range(len(values)):
                node = np.uint32(first_positions[row_index])
                upper_amount = (first_positions[row_index] - node) * values[row_index]
                cells[node] += values[row_index] - upper_amount
                cells[node + unsigned_one] += upper_amount
            continue
        second_positions, stride = positions[layout[term_index, 2]], np.uint32(layout[term_index, 3])
        for row_index in range(len(values)):
            node, second_node = np.uint32(first_positions[row_index]), np.uint32(second_positions[row_index])
            cell, fraction = node * stride + second_node, second_positions[row_index] - second_node
            upper_amount = (first_positions[row_index] - node) * values[row_index]
            lower_amount = values[row_index] - upper_amount
            cells[cell] += lower_amount - lower_amount * fraction
            cells[cell + unsigned_one] += lower_amount * fraction
            cells[cell + stride] += upper_amount - upper_amount * fraction
            cells[cell + stride + unsigned_one] += upper_amount * fraction


@compile_kernel
def add_node_gram(positions: Positions, layout: Integers, curvatures: Floats, gram: Floats) -> None:
    """Add XᵀWX to the upper block triangle of `gram`, for the one-variable terms in `layout`.

    X has each row's linear interpolation weights on the terms' nodes (knots or levels), from `positions` of
    shape (axes, rows). W is the diagonal matrix of `curvatures`; `layout[:, 3]` has each term's node count.
    """
    max_node_count = 0
    for term_index in range(len(layout)):
        max_node_count = max(max_node_count, layout[term_index, 3])
    # Each cell's sums of w, w·f, w·g and w·f·g are adjacent, where f and g are the two fractions.
    moments = np.empty((max_node_count * max_node_count, 4))
    for term_index in range(len(layout)):
        first_positions = positions[layout[term_index, 1]]
        for second_term_index in range(term_index, len(layout)):
            second_positions, stride = (
                positions[layout[second_term_index, 1]],
                np.uint32(layout[second_term_index, 3]),
            )
            for cell in range(layout[term_index, 3] * stride):
                for index in range(4):
                    moments[cell, index] = 0.0
            for row_index in range(len(curvatures)):
                node, second_node = (
                    np.uint32(first_positions[row_index]),
                    np.uint32(second_positions[row_index]),
                )
                cell_index, fraction = node * stride + second_node, second_positions[row_index] - second_node
                upper_weight = (first_positions[row_index] - node) * curvatures[row_index]
                moments[cell_index, 0] += curvatures[row_index]
                moments[cell_index, 1] += upper_weight
                moments[cell_index, 2] += curvatures[row_index] * fraction
                moments[cell_index, 3] += upper_weight * fraction
            for i_node in range(layout[term_index, 3]):
                for j_node in range(layout[second_term_index, 3]):
                    cell, i, j = (
                        i_node * layout[second_term_index, 3] + j_node,
                        layout[term_index, 0] + i_node,
                        layout[second_term_index, 0] + j_node,
                    )
                    cross_moment = moments[cell, 3]
                    gram[i, j] += moments[cell, 0] - moments[cell, 1] - moments[cell, 2] + cross_moment
                    gram[i + 1, j] += moments[cell, 1] - cross_moment
                    gram[i, j + 1] += moments[cell, 2] - cross_moment
                    gram[i + 1, j + 1] += cross_moment


@compile_kernel
def evaluate_functions(
    positions: Positions, first_row_index: int, axes: Integers, functions: Singles, values: Singles
) -> None:
    """Interpolate the piecewise linear `functions` into `values`, shape (functions, rows).

    The rows start at `first_row_index`. `functions[i]` has the values at the knots or levels of the axis
    `axes[i]`. `positions` has all rows' fractional knot indices, shape (axes, all rows).
    """
    row_count = values.shape[1]
    nodes, fractions = np.empty(row_count, np.uint32), np.empty(row_count, np.float32)
    unsigned_one = np.uint32(1)
    for index in range(len(axes)):
        if index == 0 or axes[index] != axes[index - 1]:
            axis_positions = positions[axes[index], first_row_index:]
            for row_index in range(row_count):
                nodes[row_index] = np.uint32(axis_positions[row_index])
                fractions[row_index] = axis_positions[row_index] - nodes[row_index]
        function, output = functions[index], values[index]
        for row_index in range(row_count):
            lower_value = function[nodes[row_index]]
            output[row_index] = lower_value + fractions[row_index] * (
                function[nodes[row_index] + unsigned_one] - lower_value
            )


@compile_kernel
def multiply_functions(values: Singles, factors: Integers, scales: Singles, products: Singles) -> None:
    """Multiply pairs of functions by each other and by the per-row `scales`, writing to `products`.

    `values` has the functions' values, shape (functions, rows). `factors[j]` has the indices of the two
    functions whose scaled product is written to `products[j]`.
    """
    for product_index in range(len(factors)):
        first_values, second_values, output = (
            values[factors[product_index, 0]],
            values[factors[product_index, 1]],
            products[product_index],
        )
        for row_index in range(len(scales)):
            output[row_index] = first_values[row_index] * second_values[row_index] * scales[row_index]

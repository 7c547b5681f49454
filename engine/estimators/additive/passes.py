"""The sums over one shard's training rows from which an additive model is fitted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.core.parallel import map_in_threads
from engine.estimators.additive import kernels
from engine.glm.family import Family

_ROWS_PER_CHUNK = 2_048


@dataclass(frozen=True)
class LocatedRows:
    """One shard's training rows, as positions on the axes."""

    positions: kernels.Positions  # (axes, rows)
    target: Floats
    weights: Floats | None
    offset: Floats | None
    first_row_index: int  # among the training rows of all shards

    def apply_weights(self, values: Floats) -> Floats:
        """Return the contiguous product of `values`, shape (..., rows), and the row weights."""
        return np.ascontiguousarray(values if self.weights is None else values * self.weights)


@dataclass(frozen=True)
class CellLayout:
    """The index range of each term's cells in a flat table: see `kernels`."""

    entries: Integers
    slices: list[slice]
    size: int  # including the padding

    @classmethod
    def from_axes(cls, term_axes: Sequence[Sequence[int]], node_counts: Sequence[int]) -> CellLayout:
        """Assign each term a range of one flat table. `term_axes` has each term's one or two axis indices.

        Axis i has `node_counts[i]` nodes, and a term has one cell for each combination of its axes' nodes.
        """
        entries, slices, first_cell = [], [], 0
        for first_axis, *remaining_axes in term_axes:
            stride = node_counts[remaining_axes[0] if remaining_axes else first_axis]
            entries.append((first_cell, first_axis, remaining_axes[0] if remaining_axes else -1, stride))
            slices.append(
                slice(
                    first_cell,
                    first_cell := first_cell + stride * (node_counts[first_axis] if remaining_axes else 1),
                )
            )
        padded_cell_count = first_cell + max(node_counts, default=0) + 1
        return cls(np.array(entries, np.intp).reshape(-1, 4), slices, padded_cell_count)

    @property
    def axis_indices(self) -> set[int]:
        """The indices of the axes that at least one term uses."""
        return set(self.entries[:, 1:3].ravel().tolist()) - {-1}

    def sum_cells(self, positions: kernels.Positions, values: Floats) -> Floats:
        """Sum each row of `values`, shape (n, rows), by table cell: shape (n, `size`).

        A data row is divided among the cells around its `positions` by its interpolation weights.
        """
        sums = np.zeros((len(values), self.size))
        for row_values, table in zip(values, sums, strict=True):
            kernels.add_cell_sums(positions, self.entries, row_values, table)
        return sums


@dataclass(frozen=True)
class ScoreTables:
    """A model's intercepts and cell values, which score located rows."""

    family: Family
    layout: CellLayout
    intercepts: Floats  # (outputs,)
    values: Floats  # (outputs, layout.size)

    def compute_scores(self, positions: kernels.Positions, offset: Floats | None) -> Floats:
        """Return the intercept plus the terms' values at the rows' `positions`, plus `offset` if it is set.

        The shape is (rows,), or (rows, classes) for a multinomial.
        """
        scores = np.repeat(self.intercepts[:, None], positions.shape[1], axis=1)
        for table, output in zip(self.values, scores, strict=True):
            kernels.add_scores(positions, self.layout.entries, table, output)
        if offset is not None:
            scores += offset
        return scores.T if self.family.has_score_per_class else scores[0]

    def compute_curvatures(self, rows: LocatedRows, scores: Floats) -> Floats:
        """Return the weighted second derivative of the loss of `rows` at `scores`: shape (outputs, rows).

        A multinomial's Hessian has rank K − 1 for K classes. It is approximated by its diagonal times K / (K
        − 1), which is exact on that subspace if the classes are equally probable.
        """
        curvatures = np.atleast_2d(self.family.compute_curvature(rows.target, scores).T)
        return rows.apply_weights(np.maximum(curvatures, 0) / compute_rank_fraction(len(curvatures)))


@dataclass(frozen=True)
class FunctionSet:
    """Functions on the nodes of axes, evaluated in single precision for matrix products."""

    axes: Integers
    node_values: kernels.Singles  # (functions, the largest node count + 1)

    @classmethod
    def from_blocks(cls, blocks: Sequence[tuple[int, Floats]]) -> FunctionSet:
        """Concatenate `blocks`, each an axis and its functions of shape (nodes, functions)."""
        function_counts = [functions.shape[1] for _, functions in blocks]
        node_values = np.zeros(
            (sum(function_counts), max(len(functions) for _, functions in blocks) + 1), np.float32
        )
        for (_, functions), stop_index in zip(blocks, np.cumsum(function_counts), strict=True):
            node_values[stop_index - functions.shape[1] : stop_index, : len(functions)] = functions.T
        return cls(np.repeat([axis for axis, _ in blocks], function_counts), node_values)

    def sum_over_chunks(
        self, positions: kernels.Positions, compute_sums: Callable[[slice, kernels.Singles], kernels.Singles]
    ) -> Floats:
        """Return the sum of `compute_sums` over chunks of the rows in `positions`, using the thread pool.

        `compute_sums` receives a chunk's row slice, and this set's values on those rows: (functions, rows).
        """

        def evaluate_chunk(first_row_index: int) -> kernels.Singles:
            """Return `compute_sums` of the basis functions' values on the row chunk at `first_row_index`."""
            row_count = min(_ROWS_PER_CHUNK, positions.shape[1] - first_row_index)
            function_values = np.empty((len(self.axes), row_count), np.float32)
            kernels.evaluate_functions(
                positions, first_row_index, self.axes, self.node_values, function_values
            )
            return compute_sums(slice(first_row_index, first_row_index + row_count), function_values)

        chunk_results = map_in_threads(evaluate_chunk, range(0, max(positions.shape[1], 1), _ROWS_PER_CHUNK))
        chunk_sum = next(chunk_results).astype(np.float64)
        for chunk_result in chunk_results:
            chunk_sum += chunk_result
        return chunk_sum


class Sums(tuple[Any, ...]):
    """A tuple whose `+` adds elementwise, for `sum_shards`."""

    def __add__(self, other: tuple[Any, ...]) -> Sums:
        """Add `other` element by element, instead of concatenating."""
        return Sums(a + b for a, b in zip(self, other, strict=True))


def compute_rank_fraction(output_count: int) -> float:
    """Return the fraction of the `output_count` scores per row that are identifiable.

    It is 1 for one output. Of several class scores all but one are, because softmax is shift-invariant.
    """
    return max(output_count - 1, 1) / output_count


def sum_cell_weights(layout: CellLayout, rows: LocatedRows) -> Floats:
    """Return the total weight of `rows` in each cell of `layout`."""
    weights: Floats = layout.sum_cells(rows.positions, rows.apply_weights(np.ones((1, len(rows.target)))))[0]
    return weights


def sum_gradients(tables: ScoreTables, rows: LocatedRows) -> Sums:
    """Return the loss of the model `tables` and its derivatives, summed over `rows`.

    In order: the loss, the intercepts' gradient, the cell values' gradient, the weighted curvature (second
    derivative), and the gradient's variance. The variance is the sum of the squared weighted gradients or,
    for a classification, of the curvatures times the squared weights.
    """
    family, scores = tables.family, tables.compute_scores(rows.positions, rows.offset)
    losses, gradients = family.compute_loss_and_gradient(rows.target, scores)
    gradient_stds = family.estimate_gradient_stds(gradients)
    gradients, curvatures = (
        rows.apply_weights(np.atleast_2d(gradients.T)),
        tables.compute_curvatures(rows, scores),
    )
    variance = (
        rows.apply_weights(curvatures) if family.is_classification else rows.apply_weights(gradient_stds) ** 2
    ).sum()
    cell_gradients = tables.layout.sum_cells(rows.positions, gradients)
    return Sums(
        (rows.apply_weights(losses).sum(), gradients.sum(axis=1), cell_gradients, curvatures.sum(), variance)
    )


def sum_cell_gradient_moments(
    tables: ScoreTables, layout: CellLayout, centring_layout: CellLayout, rows: LocatedRows
) -> Sums:
    """Return sums by table cell of the gradients and curvatures of `rows`, for estimating residual variance.

    These are the weighted first and second derivatives of a row's loss under `tables`, a model with one
    output. The first result, shape (2, cells of `layout`), sums gradient² and curvature. The second, shape
    (3, cells of `centring_layout`), sums gradient, gradient × curvature and curvature².
    """
    scores = tables.compute_scores(rows.positions, rows.offset)
    gradients = tables.family.compute_gradient(rows.target, scores)
    squared_gradients = rows.apply_weights(tables.family.estimate_gradient_stds(gradients)) ** 2
    (curvatures,) = tables.compute_curvatures(rows, scores)
    cell_sums = layout.sum_cells(rows.positions, np.array([squared_gradients, curvatures]))
    if not centring_layout.slices:
        return Sums((cell_sums, np.zeros(0)))
    gradients = rows.apply_weights(gradients)
    centring_values = np.array([gradients, gradients * curvatures, curvatures**2])
    return Sums((cell_sums, centring_layout.sum_cells(rows.positions, centring_values)))


def sum_product_derivatives(
    tables: ScoreTables,
    functions: FunctionSet,
    gradient_scale: float,
    curvature_scale: float,
    rows: LocatedRows,
) -> Floats:
    """Return the derivatives of the loss of `rows` under `tables`, along each product of two `functions`.

    The first derivative is multiplied by `gradient_scale`, and the second by `curvature_scale`. The shape is
    (2, outputs, functions, functions). For a numeric target, a third entry has the empirical variance of the
    first derivative.
    """
    scores = tables.compute_scores(rows.positions, rows.offset)
    gradients = rows.apply_weights(np.atleast_2d(tables.family.compute_gradient(rows.target, scores).T))
    gradients = (gradients * gradient_scale).astype(np.float32)
    sqrt_curvatures = (
        np.sqrt(tables.compute_curvatures(rows, scores) * curvature_scale).clip(1e-9).astype(np.float32)
    )
    has_variance = not tables.family.is_classification

    def compute_chunk_sums(row_slice: slice, function_values: kernels.Singles) -> kernels.Singles:
        """Sum the loss derivatives along each product of two basis functions, over `row_slice`.

        `function_values` has the shape (functions, rows). The result has the gradients, the curvatures and,
        for a numeric target, the gradient variances: each (outputs, functions, functions).
        """
        sums = np.empty(
            (2 + has_variance, len(gradients), len(function_values), len(function_values)), np.float32
        )
        squared_values = function_values * function_values
        for output_index in range(len(gradients)):
            sums[0, output_index] = (function_values * gradients[output_index, row_slice]) @ function_values.T
            weighted_squares = squared_values * sqrt_curvatures[output_index, row_slice]
            sums[1, output_index] = weighted_squares @ weighted_squares.T
            if has_variance:
                weighted_squares = squared_values * np.abs(gradients[output_index, row_slice]).clip(1e-9)
                sums[2, output_index] = weighted_squares @ weighted_squares.T
        return sums

    return functions.sum_over_chunks(rows.positions, compute_chunk_sums)

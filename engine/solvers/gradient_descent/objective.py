"""The objective J in gradient descent coordinates, evaluated from the moments if possible, else the rows.

A point has shape (outputs, 1 + terms), and holds the coefficients of [1, φ − origin]·multipliers.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from engine.core.arrays import Floats
from engine.data.design_matrix import EncodedBlock, FoldIds
from engine.data.shards import sum_shards
from engine.glm.family import Family
from engine.solvers import quadratic
from engine.solvers.base import Problem
from engine.solvers.design_operator import DesignOperator
from engine.solvers.moments import ScatterMoments

# Above this term count, only the diagonal of the Hessian is computed.
MAX_GRAM_TERMS = 1_000


@dataclass(frozen=True)
class CoordinateSystem:
    """The origin, scale and penalty of each descent coordinate. Index 0 is the intercept."""

    origin: Floats
    multipliers: Floats  # 0 fixes the coefficient at 0
    l1: Floats
    l2: Floats

    def to_coefficients(self, point: Floats, centres: Floats | float = 0.0) -> Floats:
        """Convert `point` to the intercept and the coefficients of the terms minus `centres`."""
        coefficients = point * self.multipliers
        coefficients[:, 0] -= coefficients @ (self.origin - centres)
        return coefficients

    def transform_products(self, products: Floats, centres: Floats) -> Floats:
        """Convert inner products with the columns [1, terms − `centres`] to this coordinate system.

        `products`, such as a gradient, has one value per column on its last axis.
        """
        return (products - products[..., :1] * (self.origin - centres)) * self.multipliers

    def compute_penalty(self, point: Floats) -> float:
        """Return the elastic net penalty at `point`."""
        return float((np.abs(point) @ self.l1 + (point * point) @ self.l2 / 2).sum())

    def take_proximal_step(self, point: Floats, gradient: Floats, rate: float) -> Floats:
        """Return `point` after a gradient step on the loss and the L2 penalty, soft-thresholded for L1."""
        updated_point = point - rate * (gradient + self.l2 * point)
        threshold = rate * self.l1
        return updated_point - np.minimum(np.maximum(updated_point, -threshold), threshold)


class DescentObjective:
    """J and its derivatives for any family. Each evaluation is one pass over the shards."""

    def __init__(
        self,
        problem: Problem,
        fold_ids: FoldIds,
        coordinates: CoordinateSystem,
        total_weight: float,
        centres: Floats,
    ) -> None:
        """Define the objective of `problem` on the rows in `fold_ids`, whose weights sum to `total_weight`.

        `coordinates` has the scaling and the penalty. Data passes subtract `centres` from the terms.
        """
        self.problem, self.fold_ids, self.coordinates, self.total_weight = (
            problem,
            fold_ids,
            coordinates,
            total_weight,
        )
        self._centres = np.append(0, centres)

    def compute_cost(self, point: Floats) -> float:
        """Return the mean loss plus the penalty at the coefficients `point`, in one data pass."""
        return float(self._average_over_rows(_sum_loss, point)) + self.coordinates.compute_penalty(point)

    def compute_cost_and_gradient(self, point: Floats) -> tuple[float, Floats]:
        """Return the penalised cost at `point`, and the gradient of the mean loss without the penalty."""
        sums = self._average_over_rows(_sum_loss_and_gradient, point)
        cost = float(sums[0, 0]) + self.coordinates.compute_penalty(point)
        return cost, self.coordinates.transform_products(sums[:, 1:], self._centres)

    def compute_hessians(self, point: Floats) -> Floats:
        """Return the Hessian of the loss for each output, with shape (outputs, coordinates, coordinates).

        Above MAX_GRAM_TERMS terms, return only the diagonals, with shape (outputs, coordinates).
        """
        coordinates, origin_offset = self.coordinates, self.coordinates.origin - self._centres
        if len(self.problem.terms) <= MAX_GRAM_TERMS:
            half_transformed = coordinates.transform_products(
                self._average_over_rows(_sum_hessians, point), self._centres
            )
            return coordinates.transform_products(half_transformed.swapaxes(1, 2), self._centres)
        sums, sums_of_squares = self._average_over_rows(_sum_hessian_diagonals, point).swapaxes(0, 1)
        diagonals: Floats = (
            sums_of_squares - 2 * origin_offset * sums + origin_offset * origin_offset * sums[:, :1]
        ) * coordinates.multipliers**2
        return diagonals

    def compute_max_curvature(self, point: Floats) -> float:
        """Return the largest eigenvalue of the Hessian of the loss plus L2 penalty, or an upper bound."""
        hessians = self.compute_hessians(point)
        bounds = hessians.sum(axis=1) if hessians.ndim == 2 else np.linalg.eigvalsh(hessians)
        return float(bounds.max() + self.coordinates.l2.max())

    def estimate_suboptimality(self, point: Floats) -> float:
        """Estimate the cost at `point` minus the minimum cost, from a local quadratic approximation."""
        l1, l2, suboptimality = self.coordinates.l1, self.coordinates.l2, 0.0
        gradients = self.compute_cost_and_gradient(point)[1]
        for output_point, gradient, hessian in zip(
            point, gradients, self.compute_hessians(point), strict=True
        ):
            if hessian.ndim == 2:
                optimum = quadratic.minimise_quadratic(
                    hessian, hessian @ output_point - gradient, l1, l2, output_point
                ).point
                gradient_change = hessian @ (optimum - output_point)
            else:
                numerator = hessian * output_point - gradient
                optimum = (numerator - np.clip(numerator, -l1, l1)) / np.where(
                    hessian + l2 > 0, hessian + l2, np.inf
                )
                gradient_change = hessian * (optimum - output_point)
            current_penalty = self.coordinates.compute_penalty(output_point[None])
            suboptimality += current_penalty - self.coordinates.compute_penalty(optimum[None])
            suboptimality -= (gradient + gradient_change / 2) @ (optimum - output_point)
        return suboptimality

    def _average_over_rows(self, statistic: Callable[[_ScoredChunk], Any], point: Floats) -> Any:
        """Sum `statistic` over all row chunks scored at `point`, and divide by the total weight."""
        coefficients = self.coordinates.to_coefficients(point, self._centres)
        sum_block = partial(
            _sum_over_chunks, statistic, self.problem.family, self.fold_ids, self._centres[1:], coefficients
        )
        return sum_shards(self.problem.blocks, sum_block) / self.total_weight


class LeastSquaresObjective(DescentObjective):
    """J for squared error, evaluated from the scatter matrix without a pass over the rows."""

    def __init__(
        self, problem: Problem, fold_ids: FoldIds, coordinates: CoordinateSystem, scatter: ScatterMoments
    ) -> None:
        """Convert `scatter` to the Gram matrix and cross products in `coordinates`."""
        super().__init__(problem, fold_ids, coordinates, scatter.total_weight, coordinates.origin[1:])
        multipliers, products = (
            np.append(0, coordinates.multipliers[1:]),
            scatter.compute_mean_products(is_centred=True),
        )
        self._gram, self._cross_products = (
            products * multipliers * multipliers[:, None],
            products[0] * multipliers,
        )
        self._target_variance, self._mean_target = products[0, 0], scatter.means[0]
        self._means = (
            np.append(1, (scatter.origin - coordinates.origin + scatter.mean_offset)[1:])
            * coordinates.multipliers
        )

    def compute_cost(self, point: Floats) -> float:
        """Return half the mean squared error plus the penalty at `point`, without a data pass."""
        return self.compute_cost_and_gradient(point)[0]

    def compute_cost_and_gradient(self, point: Floats) -> tuple[float, Floats]:
        """Return the penalised cost at `point`, and the mean loss's gradient, shape (1, coordinates)."""
        # MSE = residual variance + bias², computed separately so that a large mean causes no cancellation.
        bias, centred_gradient = (
            self._means @ point[0] - self._mean_target,
            self._gram @ point[0] - self._cross_products,
        )
        residual_variance = max(
            point[0] @ (centred_gradient - self._cross_products) + self._target_variance, 0
        )
        cost = float(residual_variance + bias * bias) / 2 + self.coordinates.compute_penalty(point)
        return cost, (centred_gradient + bias * self._means)[None]

    def compute_hessians(self, point: Floats) -> Floats:
        """Return the Hessian of the loss, shape (1, coordinates, coordinates), independent of `point`."""
        hessians: Floats = (self._gram + np.outer(self._means, self._means))[None]
        return hessians


@dataclass(frozen=True)
class _ScoredChunk:
    """Consecutive rows with their scores. Rows outside the training set have weight 0."""

    operator: DesignOperator
    row_slice: slice
    family: Family
    target: Floats
    scores: Floats  # shape (rows,), or (rows, classes) for the multinomial
    weights: Floats

    def compute_weighted_values(self, function: Callable[[Floats, Floats], Floats]) -> Floats:
        """Return `function(target, scores)` times the weights: (outputs, rows), or (1, rows) for a loss."""
        return np.atleast_2d(function(self.target, self.scores).T) * self.weights


def _sum_over_chunks(
    statistic: Callable[[_ScoredChunk], Any],
    family: Family,
    fold_ids: FoldIds,
    centres: Floats,
    coefficients: Floats,
    block: EncodedBlock,
) -> Any:
    """Return the sum of `statistic` over the row chunks of `block`, with weight 0 outside `fold_ids`.

    Each chunk is scored with `coefficients`, which apply to the terms minus `centres`.
    """
    return sum(map(statistic, _iter_scored_chunks(family, fold_ids, centres, coefficients, block)))


def _iter_scored_chunks(
    family: Family, fold_ids: FoldIds, centres: Floats, coefficients: Floats, block: EncodedBlock
) -> Iterator[_ScoredChunk]:
    """Yield cache-sized row chunks of `block`, scored with `coefficients` and the offset."""
    operator, row_mask = DesignOperator(block.design, centres), block.get_fold_mask(fold_ids)
    weights = block.mask_weights(row_mask)
    for row_slice in operator.iter_row_chunks(len(coefficients)):
        scores = operator.compute_scores(coefficients, row_slice)
        if block.offset is not None:
            scores += block.offset[row_slice]
        scores[:, ~row_mask[row_slice]] = 1  # valid for every link, so held-out rows can't overflow the sums
        yield _ScoredChunk(
            operator,
            row_slice,
            family,
            block.target[row_slice],
            scores.T if family.has_score_per_class else scores[0],
            weights[row_slice],
        )


def _sum_loss(chunk: _ScoredChunk) -> float:
    """Return the weighted sum of the losses in `chunk`."""
    return float(chunk.family.compute_loss(chunk.target, chunk.scores) @ chunk.weights)


def _sum_loss_and_gradient(chunk: _ScoredChunk) -> Floats:
    """Return an array with the weighted loss in column 0 and each output's gradient in the other columns."""
    return np.insert(
        chunk.operator.multiply_by_transpose(
            chunk.compute_weighted_values(chunk.family.compute_gradient), chunk.row_slice
        ),
        0,
        _sum_loss(chunk),
        axis=1,
    )


def _sum_hessians(chunk: _ScoredChunk) -> Floats:
    """Return each output's Hessian of the weighted loss, summed over the rows of `chunk`."""
    return np.array(
        [
            chunk.operator.compute_gram(weights, chunk.row_slice)
            for weights in _compute_weighted_curvatures(chunk)
        ]
    )


def _sum_hessian_diagonals(chunk: _ScoredChunk) -> Floats:
    """Return the first row and the diagonal of each output's Hessian: shape (outputs, 2, columns)."""
    return np.array(
        [
            chunk.operator.compute_weighted_sums(weights, chunk.row_slice)
            for weights in _compute_weighted_curvatures(chunk)
        ]
    )


def _compute_weighted_curvatures(chunk: _ScoredChunk) -> Floats:
    """Return each row's curvature times its weight, clamped at 0, with shape (outputs, rows)."""
    return np.maximum(chunk.compute_weighted_values(chunk.family.compute_curvature), 0)

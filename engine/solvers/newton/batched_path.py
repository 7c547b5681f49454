"""Regularisation paths on short tables, where the per-step overhead would exceed the arithmetic.

A batch of λ values iterates as one array, with one shared Hessian and no line search. If that does not
converge, the caller falls back to `path.solve_path`.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
from scipy.linalg import lapack

from engine.core.arrays import Floats, Integers
from engine.data.design_matrix import EncodedBlock
from engine.solvers import quadratic
from engine.solvers.base import Problem
from engine.solvers.cholesky import compute_damped_cholesky
from engine.solvers.design_operator import compute_inner_products, compute_weighted_gram
from engine.solvers.low_rank_quadratic import (
    DualSolveError,
    LowRankQuadratic,
    compute_hessian_root,
    is_dual_faster,
)
from engine.solvers.materialized_design import StandardizedRows, compute_max_concurrent_sets
from engine.solvers.newton.cholesky_step import MAX_RIDGE_HESSIAN_SIZE
from engine.solvers.newton.objective import compute_linear_decrease
from engine.solvers.working_set import LAMBDA_BATCH_SIZE, WorkingSet

_MIN_LAMBDA_COUNT = 20  # on a coarser grid, adjacent λ values are too far apart to share a Hessian
_MAX_SMALL_TABLE_VALUES = 600_000
_LOSS_COST_IN_VALUES = 30  # evaluating one row's loss costs as much as reading this many values
_MAX_ROWS_PER_TERM = 50  # a taller table is not copied: its Hessians come from a subsample
_MAX_ITERATIONS = 10
_COST_RELATIVE_TOLERANCE = 1e-12  # a smaller relative increase in cost is rounding error


class BatchConvergenceError(Exception):
    """A step increased the cost, or the iteration limit was reached, even with a batch of one λ."""


def is_batched_path_suitable(problem: Problem, lambda_count: int, l1_ratio: float) -> bool:
    """Return whether `solve_batched_path` applies to `problem` with `lambda_count` values and `l1_ratio`.

    That needs a convex loss, at least `_MIN_LAMBDA_COUNT` λ values, and a table with few values or few rows
    per term. A multinomial also needs an L1 penalty and more coefficients than rows, so that its working set
    is a small fraction of the coefficients.
    """
    family, row_count, term_count = problem.family, problem.row_count, len(problem.terms)
    if not family.loss_functions.is_convex or family.loss_functions.requires_positive_scores:
        return False
    if family.has_score_per_class and not (l1_ratio and row_count < term_count * problem.output_count):
        return False
    if lambda_count < _MIN_LAMBDA_COUNT or (not l1_ratio and term_count > MAX_RIDGE_HESSIAN_SIZE):
        return False
    is_mostly_dense = term_count < 2 * problem.terms.values_per_row
    is_short = row_count < term_count * (_MAX_ROWS_PER_TERM if is_mostly_dense else 1)
    is_small = row_count * (term_count + _LOSS_COST_IN_VALUES) <= _MAX_SMALL_TABLE_VALUES
    return (is_short or is_small) and compute_max_concurrent_sets(problem) >= 1


def solve_batched_path(
    problem: Problem,
    scaled_design: StandardizedRows,
    target_block: EncodedBlock,
    lambdas: Floats,
    l1_ratio: float,
    intercepts: Floats,
    tolerance: float,
) -> Floats:
    """Return θ for each of `lambdas` on one training set, shape (λ, 1 + terms, outputs), in data units.

    `intercepts` is the null model's optimum, with class 0's at 0. `scaled_design.columns` is overwritten.
    `target_block` has the targets and offsets of all rows. A λ has converged when the predicted decrease is
    at most `tolerance` times its cost. Raise `BatchConvergenceError` if a λ does not converge.
    """
    scaled_design.columns[0] = scaled_design.sqrt_weights * problem.has_intercept
    target_block, column_count = target_block.take_rows(scaled_design.row_indices), len(scaled_design.columns)
    working_set = _BatchedPathSolver(problem, scaled_design, l1_ratio, target_block, tolerance)
    if not l1_ratio:
        working_set.add_terms(np.arange(1, column_count))
    null_point = np.outer(intercepts, np.arange(column_count) == 0).ravel()[working_set.active_terms]
    with np.errstate(over="ignore", invalid="ignore"):
        betas = working_set.solve_path(lambdas, null_point).reshape(-1, column_count)
    scaling, thetas = scaled_design.scaling, betas
    if scaling.is_constant.any():
        thetas = np.zeros((len(betas), 1 + len(problem.terms)))
        thetas[:, np.append(0, 1 + scaled_design.varying_terms)] = betas
    thetas[:, 1:] /= scaling.scales
    thetas[:, 0] -= thetas[:, 1:] @ scaling.means
    return thetas.reshape(len(lambdas), problem.output_count, -1).swapaxes(1, 2)


class _BatchedPathSolver(WorkingSet):
    """Solves the working set's subproblems by batched Newton steps. Its first terms are the intercepts."""

    def __init__(
        self,
        problem: Problem,
        scaled_design: StandardizedRows,
        l1_ratio: float,
        target_block: EncodedBlock,
        tolerance: float,
    ) -> None:
        """Prepare a path of `problem` at `l1_ratio`, on the rows of `scaled_design` and `target_block`.

        `tolerance` is the predicted decrease at which a λ has converged, relative to its cost.
        """
        super().__init__(scaled_design.columns, l1_ratio, problem.output_count)
        self._sqrt_weights, self._family, self._output_count = (
            scaled_design.sqrt_weights,
            problem.family,
            problem.output_count,
        )
        self._target_block, self._tolerance = target_block, tolerance
        self._batch_size, self._score_change_per_lambda = LAMBDA_BATCH_SIZE, np.zeros(())
        # Softmax is invariant to a shift of all intercepts. Class 0's is treated as penalised, so it stays 0.
        intercept_terms = len(scaled_design.columns) * np.arange(
            problem.family.has_score_per_class, problem.output_count
        )
        self._intercept_count = len(intercept_terms)
        self.add_terms(intercept_terms)

    @property
    def _output_indices(self) -> Integers:
        """The output, or class, of each active term."""
        return self.active_terms // len(self._all_columns)

    def solve_subproblems(self, lambdas: Floats, initial_point: Floats) -> Floats:
        """Return the optima for a non-empty prefix of `lambdas`, solved as one batch from `initial_point`.

        The batch size is halved until at least one λ converges. Raise `BatchConvergenceError` if none does.
        """
        while not len(betas := self._solve_lambda_batch(lambdas[: self._batch_size], initial_point)):
            if self._batch_size == 1:
                raise BatchConvergenceError
            self._batch_size //= 2
        self._batch_size = min(len(betas) + 2, LAMBDA_BATCH_SIZE)
        if len(betas) > 1:
            self._score_change_per_lambda = np.diff(self._compute_scores(betas[-2:]), axis=0)[0]
        return betas

    def compute_residuals(self, points: Floats) -> Floats:
        """Return each row's loss derivative times √weight, for each coefficient vector in `points`."""
        return self._apply_sqrt_weights(
            self._family.compute_gradient(self._target_block.target, self._compute_scores(points))
        )

    def _apply_sqrt_weights(self, derivatives: Floats) -> Floats:
        """Return `derivatives` (shaped like scores) times √weights, shape (points, outputs, rows)."""
        by_output = derivatives.swapaxes(1, 2) if self._family.has_score_per_class else derivatives[:, None]
        return by_output * self._sqrt_weights

    def _compute_scores(self, betas: Floats) -> Floats:
        """Return the scores of `betas`, with the offset: shape (points, rows) or (points, rows, classes)."""
        if self._family.has_score_per_class:
            is_in_class = self._output_indices == np.arange(self._output_count)[:, None]
            class_betas = (betas[:, None] * is_in_class).reshape(-1, betas.shape[1])
            class_scores: Floats = class_betas @ self.columns / self._sqrt_weights
            return class_scores.reshape(len(betas), self._output_count, -1).swapaxes(1, 2)
        scores = betas @ self.columns / self._sqrt_weights
        return scores if self._target_block.offset is None else scores + self._target_block.offset

    def _compute_gradients(self, derivatives: Floats) -> Floats:
        """Return the mean loss's gradient, shape (points, active terms), from the per-row `derivatives`."""
        residuals = self._apply_sqrt_weights(derivatives)
        products = compute_inner_products(self.columns, residuals.reshape(-1, residuals.shape[-1]))
        products = products.reshape(len(products), len(residuals), self._output_count)
        return products[np.arange(len(products)), :, self._output_indices].T

    def _compute_hessian(self, scores: Floats) -> Floats:
        """Return the mean loss's Hessian over the active terms at one point's `scores`."""
        columns, curvature = self.columns, self._family.compute_curvature(self._target_block.target, scores)
        if not self._family.has_score_per_class:
            return compute_weighted_gram(columns, curvature)
        # Between classes j and k the curvature is −pⱼ·pₖ, so one product computes all off-diagonal blocks.
        output_indices = self._output_indices
        weighted_columns = columns * self._family.compute_mean(scores).T[output_indices]
        hessian = -(weighted_columns @ weighted_columns.T)
        for class_index, class_curvature in enumerate(curvature.T):
            term_indices = np.flatnonzero(output_indices == class_index)
            class_columns = columns[term_indices]
            hessian[np.ix_(term_indices, term_indices)] = (class_columns * class_curvature) @ class_columns.T
        return hessian

    def _solve_lambda_batch(self, lambdas: Floats, initial_point: Floats) -> Floats:
        """Fit all `lambdas` by Newton steps from `initial_point`; return the converged prefix's optima.

        All of them share the Hessian at the extrapolated scores of the middle λ.
        """
        is_penalised = np.arange(len(initial_point)) >= self._intercept_count
        strengths = np.outer(lambdas, is_penalised)
        l1, l2 = strengths * self.l1_ratio, strengths * (1 - self.l1_ratio)
        midpoint_scores = (
            self._compute_scores(initial_point[None])[0] + self._score_change_per_lambda * len(lambdas) / 2
        )
        if 0 < self.l1_ratio < 1 and is_dual_faster(initial_point, midpoint_scores.size):
            root = compute_hessian_root(
                self._family, self._target_block.target, midpoint_scores, self.columns, self._output_indices
            )
            with suppress(DualSolveError):
                return self._solve_lambdas_sequentially(
                    LowRankQuadratic(root, is_penalised.astype(np.float64)), l1, l2, initial_point
                )
        hessian = self._compute_hessian(midpoint_scores)
        return self._iterate_to_convergence(self._build_step_function(hessian, l1, l2), l1, l2, initial_point)

    def _solve_lambdas_sequentially(
        self, low_rank_quadratic: LowRankQuadratic, l1: Floats, l2: Floats, initial_point: Floats
    ) -> Floats:
        """Return the optima at successive λ values, up to the first that doesn't converge.

        The penalties `l1` and `l2` have one row per λ. The first λ starts at `initial_point`, and the others
        at a linear extrapolation. In this order the support changes little between steps, so
        `low_rank_quadratic` updates its dual matrix cheaply.
        """

        def compute_next_iterate(
            index: int, _active_indices: Integers, betas: Floats, gradients: Floats
        ) -> Floats:
            """Return `betas`, shape (1, terms), after a proximal Newton step with the penalty at `index`."""
            return betas + low_rank_quadratic.compute_step(betas[0], gradients[0], l1[index], l2[index, -1])

        points = initial_point[None]
        for index in range(len(l1)):
            extrapolated_point = 2 * points[-1] - points[max(index - 1, 0)]
            extrapolated_point[extrapolated_point * points[-1] <= 0] = 0
            optimum = self._iterate_to_convergence(
                partial(compute_next_iterate, index), l1[[index]], l2[[index]], extrapolated_point
            )
            if not len(optimum):
                break
            points = np.vstack([points, optimum])
        return points[1:]

    def _iterate_to_convergence(
        self, compute_next_iterate: Callable[..., Floats], l1: Floats, l2: Floats, initial_point: Floats
    ) -> Floats:
        """Apply `compute_next_iterate` from `initial_point` for each λ, a row of the penalties `l1` and `l2`.

        Return the optima of the longest converged prefix. A λ fails if its cost increases or it needs more
        than `_MAX_ITERATIONS` steps. `compute_next_iterate` maps the indices, coefficients and gradients of
        the unconverged λ values to their next coefficients.
        """
        target, sqrt_weights = self._target_block.target, self._sqrt_weights
        betas, costs = np.tile(initial_point, (len(l1), 1)), np.full(len(l1), np.inf)
        active_indices, is_converged = np.arange(len(l1)), np.zeros(len(l1) + 1, np.bool_)
        for iteration in range(_MAX_ITERATIONS):
            active_betas, active_l1, active_l2 = betas[active_indices], l1[active_indices], l2[active_indices]
            loss, derivatives = self._family.compute_loss_and_gradient(
                target, self._compute_scores(active_betas if iteration else active_betas[:1])
            )
            gradient = self._compute_gradients(derivatives)
            cost = loss @ (sqrt_weights * sqrt_weights) + np.vecdot(
                active_l1 * np.sign(active_betas) + active_l2 * active_betas / 2, active_betas
            )
            betas[active_indices] = new_betas = compute_next_iterate(active_indices, active_betas, gradient)
            decrease = compute_linear_decrease(
                active_betas, new_betas - active_betas, gradient, active_l1, active_l2
            )
            is_decreasing = np.logical_and.accumulate(
                cost <= costs[active_indices] * (1 + _COST_RELATIVE_TOLERANCE)
            )
            is_converged[active_indices], costs[active_indices] = (
                is_decreasing & (decrease <= self._tolerance * cost),
                cost,
            )
            if not len(active_indices := active_indices[is_decreasing & ~is_converged[active_indices]]):
                break
        return betas[: is_converged.argmin()]

    def _build_step_function(self, hessian: Floats, l1: Floats, l2: Floats) -> Callable[..., Floats]:
        """Return a function that computes the next Newton iterate for several λ with one `hessian`.

        `l1` and `l2` have one row of penalties per λ. The function takes the indices of the unconverged λ
        values, their coefficients and their gradients, which are a single row while all coefficients are
        equal.
        """
        if not self.l1_ratio:
            factors = [compute_damped_cholesky(hessian, ridge) for ridge in l2]
            return lambda active_indices, betas, gradients: (
                betas
                - np.array(
                    [
                        lapack.dpotrs(factors[index], gradient)[0]
                        for index, gradient in zip(
                            active_indices, gradients + l2[active_indices] * betas, strict=True
                        )
                    ]
                )
            )
        factor = quadratic.ActiveSetFactor.allocate_storage(len(hessian))
        return lambda active_indices, betas, gradients: quadratic.minimise_batch(
            hessian,
            compute_inner_products(hessian, betas[: len(gradients)]).T - gradients,
            l1[active_indices],
            l2[active_indices],
            betas,
            factor,
        )

"""Least squares on materialized rows, for designs whose rows use less memory than their scatter matrices."""

from contextlib import suppress

import numpy as np

from engine.core.arrays import Floats, Mask
from engine.data.design_matrix import FoldIds
from engine.solvers import quadratic, ridge_path
from engine.solvers.base import Penalty, Problem
from engine.solvers.design_operator import compute_inner_products
from engine.solvers.low_rank_quadratic import (
    DualSolveError,
    LowRankQuadratic,
    is_dual_faster,
)
from engine.solvers.materialized_design import MaterializedDesign, StandardizedRows
from engine.solvers.working_set import KKT_TOLERANCE, MIN_LAMBDA_RATIO, WorkingSet


class MaterializedBackend:
    """The least squares backend for wide designs, which stores the rows as a dense array."""

    def __init__(self, problem: Problem) -> None:
        """Create the dense design of `problem`."""
        self._design = MaterializedDesign(problem)

    def make_training_set(self, fold_ids: FoldIds) -> MaterializedTrainingSet:
        """Return the training set that consists of the folds `fold_ids`."""
        return MaterializedTrainingSet(self._design.standardize_rows(fold_ids))

    def compute_mean_squared_errors(self, thetas: Floats, fold_ids: FoldIds) -> Floats:
        """Return the weighted MSE of each row of `thetas` on the rows of `fold_ids`."""
        columns, row_indices = self._design.columns, self._design.get_row_indices(fold_ids)
        nonzero_terms, weights = np.flatnonzero(thetas[:, 1:].any(axis=0)), self._design.weights[row_indices]
        column_selector = 1 + nonzero_terms if 8 * len(nonzero_terms) < len(columns) else slice(1, None)
        term_values = (
            columns[column_selector]
            if len(row_indices) == columns.shape[1]
            else columns[column_selector].take(row_indices, axis=1)
        )
        residuals = thetas[:, column_selector] @ term_values + thetas[:, :1] - columns[0, row_indices]
        mean_squared_errors: Floats = residuals**2 @ weights / weights.sum()
        return mean_squared_errors


class MaterializedTrainingSet:
    """The standardised rows Z and target y of one training set, in β coordinates, without constant terms."""

    def __init__(self, standardized_rows: StandardizedRows) -> None:
        """Split `standardized_rows` into the target and the terms, and compute their cross products."""
        self.moments, self.scaling, self.varying_terms = (
            standardized_rows.moments,
            standardized_rows.scaling,
            standardized_rows.varying_terms,
        )
        self._target, self._columns = standardized_rows.columns[0], standardized_rows.columns[1:]
        self.cross_products: Floats = self._columns @ self._target
        self._gram_or_kernel: Floats | None = None  # the smaller of ZᵀZ and ZZᵀ, computed lazily

    def solve_ridge_path(self, lambdas: Floats) -> Floats:
        """Return the standardised ridge coefficients at `lambdas`, from the primal or dual system."""
        columns, target = self._columns, self._target
        is_dual = len(columns) >= len(target)
        if self._gram_or_kernel is None:
            self._gram_or_kernel = columns.T @ columns if is_dual else columns @ columns.T
        if is_dual:
            return ridge_path.solve_dual_ridge_path(columns, self._gram_or_kernel, target, lambdas)
        return ridge_path.solve_primal_ridge_path(
            self._gram_or_kernel, self.cross_products, lambdas, lambda: np.vstack([target, columns]).T
        )

    def solve_elastic_net_path(self, lambdas: Floats, l1_ratio: float) -> tuple[Floats, Mask]:
        """Return the standardised coefficients at the descending `lambdas`, and a mask of converged fits.

        The coefficients have shape (lambdas, non-constant terms). `l1_ratio` is the L1 fraction of the
        penalty.
        """
        working_set = _LeastSquaresWorkingSet(self._columns, l1_ratio, self._target, self.cross_products)
        betas = working_set.solve_path(lambdas, np.zeros(0))
        return betas, np.array(
            [working_set.converged_by_lambda.get(strength, True) for strength in lambdas.tolist()]
        )

    def solve_elastic_net(self, penalty: Penalty, initial_beta: Floats) -> quadratic.QuadraticResult:
        """Minimise the squared error plus `penalty` from the standardised coefficients `initial_beta`.

        A working set of terms grows until every term satisfies the KKT conditions. If `initial_beta` is 0,
        the warm start is the solution at a slightly larger λ.
        """
        working_set = _LeastSquaresWorkingSet(
            self._columns, penalty.l1_ratio, self._target, self.cross_products
        )
        point, objective_values = initial_beta.copy(), []
        if not initial_beta.any():
            point = self.solve_elastic_net_path(
                np.array([penalty.strength / MIN_LAMBDA_RATIO]), penalty.l1_ratio
            )[0][0]
            objective_values.append(0.0)
        working_set.add_terms(np.flatnonzero(point))
        while True:
            active_terms = working_set.active_terms
            result = working_set.solve_subproblem(penalty, point[active_terms])
            point[active_terms] = result.point
            objective_values += result.objective_values[bool(objective_values) :].tolist()
            kkt_ratios = working_set.compute_kkt_ratios(result.point[None], np.array([penalty.strength]))[0]
            if kkt_ratios.max() <= 1 + KKT_TOLERANCE:
                return quadratic.QuadraticResult(point, np.array(objective_values), result.converged)
            working_set.add_screened_terms(kkt_ratios)


class _LeastSquaresWorkingSet(WorkingSet):
    """A working set that maintains the active terms' Gram matrix and Cholesky factor in growable buffers."""

    def __init__(self, columns: Floats, l1_ratio: float, target: Floats, cross_products: Floats) -> None:
        """Start with no active terms among `columns`, whose products with `target` are `cross_products`."""
        super().__init__(columns, l1_ratio)
        self._target, self._cross_products = target, cross_products
        self._gram, self._factor = np.empty((0, 0)), quadratic.ActiveSetFactor.allocate_storage(0)
        self._gram_size = 0  # the number of leading active terms whose products are in `_gram`
        self.converged_by_lambda: dict[float, bool] = {}  # of the last subproblem solved at each λ

    def solve_subproblems(self, lambdas: Floats, initial_point: Floats) -> Floats:
        """Return the optimum over the active terms for each of `lambdas`, starting at `initial_point`.

        The shape is (lambdas, active terms). Convergence is recorded in `converged_by_lambda`.
        """
        if self._is_dual_faster(initial_point):
            with suppress(DualSolveError):
                return self._solve_duals(lambdas, initial_point)
        l1 = np.full(len(initial_point), self.l1_ratio)
        points, converged_mask = quadratic.minimise_along_path(
            self._extend_gram(),
            self._cross_products[self.active_terms],
            l1,
            1 - l1,
            lambdas,
            initial_point,
            self._factor,
        )
        self.converged_by_lambda |= zip(lambdas.tolist(), converged_mask.tolist(), strict=True)
        return points

    def solve_subproblem(self, penalty: Penalty, initial_point: Floats) -> quadratic.QuadraticResult:
        """Minimise over the active terms with `penalty`, starting at `initial_point`.

        The result has the optimum, the history of objective values and a convergence flag.
        """
        cross_products, unit_weights = self._cross_products[self.active_terms], np.ones(len(initial_point))
        if self._is_dual_faster(initial_point):
            with suppress(DualSolveError):
                point = self._solve_duals(np.array([penalty.strength]), initial_point)[0]
                objective_values = [
                    ((beta @ self.columns) ** 2).sum() / 2
                    - cross_products @ beta
                    + penalty.compute_cost(beta)
                    for beta in (initial_point, point)
                ]
                return quadratic.QuadraticResult(point, np.array(objective_values), converged=True)
        return quadratic.minimise_quadratic(
            self._extend_gram(),
            cross_products,
            penalty.l1 * unit_weights,
            penalty.l2 * unit_weights,
            initial_point,
        )

    def compute_residuals(self, points: Floats) -> Floats:
        """Return the residuals, shape (points, rows), of each active-term coefficient vector in `points`."""
        return self._target - points @ self.columns

    def _is_dual_faster(self, point: Floats) -> bool:
        """Return whether the penalty has a ridge term, and `point` has more nonzeros than there are rows."""
        return self.l1_ratio < 1 and is_dual_faster(point, len(self._target))

    def _solve_duals(self, lambdas: Floats, initial_point: Floats) -> Floats:
        """Return the elastic net optimum at each of `lambdas` by the dual method, from `initial_point`.

        Each is recorded in `converged_by_lambda`. Raise `DualSolveError` if a solve is inaccurate.
        """
        points, unit_weights = [initial_point], np.ones(len(initial_point))
        low_rank_quadratic = LowRankQuadratic(self.columns, unit_weights)
        for strength in lambdas.tolist():
            point, penalty = points[-1], Penalty(strength, self.l1_ratio)
            gradient = -(self.columns @ self.compute_residuals(point))
            points.append(
                point
                + low_rank_quadratic.compute_step(point, gradient, penalty.l1 * unit_weights, penalty.l2)
            )
        self.converged_by_lambda |= dict.fromkeys(lambdas.tolist(), True)
        return np.array(points[1:])

    def _extend_gram(self) -> Floats:
        """Add the newly active terms to the Gram matrix, and return its buffer, which may have spare rows.

        Reallocating the buffer resets the active set's cached factorisation, `_factor`.
        """
        old_count, new_count = self._gram_size, len(self.active_terms)
        if new_count > len(self._gram):
            capacity = len(self._column_buffer)
            gram = np.empty((capacity, capacity))
            gram[:old_count, :old_count] = self._gram[:old_count, :old_count]
            self._gram, self._factor = gram, quadratic.ActiveSetFactor.allocate_storage(capacity)
        products = compute_inner_products(self.columns, self.columns[old_count:])
        self._gram[:new_count, old_count:new_count] = products
        self._gram[old_count:new_count, :old_count] = products[:old_count].T
        self._gram_size = new_count
        return self._gram

"""The exact solver for squared error: the normal equations, or coordinate descent with an L1 penalty."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

import numpy as np

from engine.core.arrays import Floats
from engine.core.parallel import limit_blas_for_size, limit_blas_threads, map_in_threads
from engine.data.design_matrix import EncodedBlock, FoldIds
from engine.data.shards import sum_shards
from engine.solvers.base import NullDerivatives, PathResult, Penalty, Problem, SolverResult, ValidationMonitor
from engine.solvers.design_operator import DesignOperator
from engine.solvers.least_squares.gram import GramBackend, GramTrainingSet
from engine.solvers.least_squares.normal_equations import NormalEquations, factorise_normal_equations
from engine.solvers.least_squares.wide import MaterializedBackend, MaterializedTrainingSet
from engine.solvers.materialized_design import compute_max_concurrent_sets
from engine.solvers.moments import MAX_SCATTER_VALUES
from engine.solvers.rank import RankAnalyzer
from engine.solvers.standardization import Standardization

TrainingSet = GramTrainingSet | MaterializedTrainingSet

_MAX_TERMS_ALWAYS_GRAM = 200  # a Gram matrix of this size is cheap at any row count
_MIN_TERMS_FOR_THREADS = 50
# Above this variance inflation factor, one step of iterative refinement is applied to θ.
_MIN_VIF_FOR_REFINEMENT = 1e4


def is_wide(problem: Problem) -> bool:
    """Return whether `problem` has many terms, and its rows use less memory than its scatter matrices."""
    if problem.prior_precisions:  # only the Gram backend supports a prior
        return False
    term_count = len(problem.terms)
    scatter_count = (
        problem.fold_count if problem.fold_count * term_count * term_count > MAX_SCATTER_VALUES else 1
    )
    return term_count > _MAX_TERMS_ALWAYS_GRAM and scatter_count * term_count > problem.row_count


class LeastSquaresSolver:
    """The `Solver` for the Gaussian family with the identity link."""

    def __init__(self, problem: Problem) -> None:
        """Select the backend: materialised rows if `problem` is wide, otherwise the Gram matrix."""
        self._problem, self._rank_analyzer = problem, RankAnalyzer(problem)
        self._backend = (
            MaterializedBackend(problem) if is_wide(problem) else GramBackend(problem, self._rank_analyzer)
        )
        self._cached_training_set: tuple[FoldIds, TrainingSet] | None = None

    def compute_null_derivatives(self, fold_ids: FoldIds) -> NullDerivatives:
        """Return the absolute gradient and Hessian diagonal of the null model's mean loss on `fold_ids`."""
        with limit_blas_threads():
            training_set = self._get_training_set(fold_ids, should_cache=True)
        gradient = np.zeros(len(self._problem.terms))
        gradient[training_set.varying_terms] = np.abs(training_set.cross_products)
        return NullDerivatives(gradient, training_set.scaling.variances / training_set.scaling.scales**2)

    def fit_paths(self, training_sets: Sequence[FoldIds], lambdas: Floats, l1_ratio: float) -> PathResult:
        """Fit each of `training_sets` at each of the descending penalty strengths `lambdas` (last may be 0).

        `l1_ratio` is the L1 fraction of the penalty. Return the coefficients and the mask of converged fits.
        """
        thetas = np.zeros((len(training_sets), len(lambdas), 1 + len(self._problem.terms), 1))
        converged_mask = np.ones(thetas.shape[:2], np.bool_)
        penalised_count = int(np.count_nonzero(lambdas))

        def fit_path(index: int) -> None:
            """Fit `training_sets[index]` at all `lambdas`, writing to `thetas` and `converged_mask`."""
            training_set, theta = self._get_training_set(training_sets[index]), thetas[index, :, :, 0]
            if penalised_count and len(training_set.varying_terms):
                positive_lambdas = lambdas[:penalised_count]
                if l1_ratio:
                    betas, converged_mask[index, :penalised_count] = training_set.solve_elastic_net_path(
                        positive_lambdas, l1_ratio
                    )
                else:
                    betas = training_set.solve_ridge_path(positive_lambdas)
                betas /= training_set.scaling.scales[training_set.varying_terms]
                theta[
                    :penalised_count,
                    1 + training_set.varying_terms
                    if training_set.scaling.is_constant.any()
                    else slice(1, None),
                ] = betas
            if penalised_count < len(lambdas):
                theta[penalised_count:, 1:] = factorise_normal_equations(
                    self._problem, self._rank_analyzer, training_sets[index]
                ).solve_coefficients()
            theta[:, 0] = self._compute_intercept(training_set, theta[:, 1:])

        # Unpenalised fits and Gram-based ridge may need another pass over the rows, which is itself parallel.
        needs_data_pass = penalised_count < len(lambdas) or not (
            l1_ratio or isinstance(self._backend, MaterializedBackend)
        )
        is_parallel = not needs_data_pass and len(self._problem.terms) >= _MIN_TERMS_FOR_THREADS
        max_concurrency = (
            compute_max_concurrent_sets(self._problem)
            if isinstance(self._backend, MaterializedBackend)
            else math.inf
        )
        with self._limit_blas_threads():
            completed_paths = map_in_threads(
                fit_path, range(len(training_sets)), max_concurrency if is_parallel else 1
            )
            for fold_index, _ in enumerate(completed_paths):
                self._problem.on_progress(
                    {"fold": fold_index, "fraction": (fold_index + 1) / len(training_sets)}
                )
        return PathResult(thetas, converged_mask)

    def fit(
        self,
        fold_ids: FoldIds,
        penalty: Penalty,
        initial_theta: Floats | None = None,
        validation_monitor: ValidationMonitor | None = None,
    ) -> SolverResult:
        """Minimise half the weighted mean squared error plus `penalty` on the rows in `fold_ids`.

        Only an L1 penalty uses `initial_theta`. `validation_monitor` is ignored.
        """
        with self._limit_blas_threads():
            training_set = self._get_training_set(fold_ids, should_cache=True)
            return (
                self._fit_penalised_model(fold_ids, training_set, penalty, initial_theta)
                if penalty.strength
                else self._fit_unpenalised_model(fold_ids, training_set)
            )

    def compute_mean_squared_errors(self, thetas: Floats, fold_id: int) -> Floats | None:
        """Return the weighted MSE of each of `thetas` on `fold_id`; None if the moments are inaccurate."""
        with limit_blas_threads():
            return self._backend.compute_mean_squared_errors(thetas[:, :, 0], (fold_id,))

    def _limit_blas_threads(self) -> AbstractContextManager[None]:
        """Return a context manager that sets the BLAS thread limit for the backend and the term count."""
        if isinstance(self._backend, MaterializedBackend):
            return limit_blas_threads()
        return limit_blas_for_size(len(self._problem.terms))

    def _get_training_set(self, fold_ids: FoldIds, should_cache: bool = False) -> TrainingSet:
        """Return the training set of `fold_ids`. With `should_cache`, store it for reuse by later calls."""
        if self._cached_training_set and self._cached_training_set[0] == fold_ids:
            return self._cached_training_set[1]
        training_set = self._backend.make_training_set(fold_ids)
        if should_cache:
            self._cached_training_set = fold_ids, training_set
        return training_set

    def _fit_penalised_model(
        self, fold_ids: FoldIds, training_set: TrainingSet, penalty: Penalty, initial_theta: Floats | None
    ) -> SolverResult:
        """Fit the ridge solution directly, or the elastic net by coordinate descent from `initial_theta`."""
        scales, costs, has_converged = (
            training_set.scaling.scales[training_set.varying_terms],
            [self._compute_null_cost(training_set)],
            True,
        )
        if not len(training_set.varying_terms):
            beta = np.zeros(0)
        elif penalty.l1:
            result = training_set.solve_elastic_net(
                penalty,
                0 * scales
                if initial_theta is None
                else initial_theta[1 + training_set.varying_terms, 0] * scales,
            )
            beta, has_converged = result.point, result.converged
            costs = np.maximum(
                costs[0] + result.objective_values[: max(len(result.objective_values) - 1, 1)], 0
            ).tolist()
        else:
            beta = training_set.solve_ridge_path(np.array([penalty.strength]))[0]
        coefficients = np.zeros(len(self._problem.terms))
        coefficients[training_set.varying_terms] = beta / scales
        theta = np.append(self._compute_intercept(training_set, coefficients), coefficients)
        cost = self._compute_loss(fold_ids, training_set.scaling, theta) + penalty.compute_cost(beta)
        return SolverResult(
            theta[:, None], [*costs, cost + training_set.scaling.evaluate_prior(theta)], has_converged
        )

    def _fit_unpenalised_model(self, fold_ids: FoldIds, training_set: TrainingSet) -> SolverResult:
        """Solve the normal equations on `fold_ids`; return the fit with its aliased terms and variances."""
        equations, scaling, has_intercept = (
            factorise_normal_equations(self._problem, self._rank_analyzer, fold_ids),
            training_set.scaling,
            self._problem.has_intercept,
        )
        coefficients = equations.solve_coefficients()
        theta = np.append(self._compute_intercept(training_set, coefficients), coefficients)
        variances = equations.compute_variances(scaling.means)
        variances[0] += has_intercept
        if (variances[1:] * scaling.variances > _MIN_VIF_FOR_REFINEMENT).any():
            theta = self._refine_theta(fold_ids, scaling, equations, theta)
        return SolverResult(
            theta[:, None],
            [
                self._compute_null_cost(training_set),
                self._compute_loss(fold_ids, scaling, theta) + scaling.evaluate_prior(theta),
            ],
            converged=True,
            aliased=equations.aliased,
            variances=variances[:, None] / scaling.total_weight,
            null_intercepts=training_set.moments.means[:1] * has_intercept,
        )

    def _refine_theta(
        self, fold_ids: FoldIds, scaling: Standardization, equations: NormalEquations, theta: Floats
    ) -> Floats:
        """Return the coefficients `theta` after one step of iterative refinement with `equations`.

        The residuals are computed from the rows in `fold_ids`, whose means and centres are in `scaling`.
        """
        residual_means = self._compute_residual_means(fold_ids, scaling, theta)
        bias = residual_means[1] * self._problem.has_intercept
        step = equations.solve_system(
            residual_means[2:] - (scaling.means - scaling.centres) * bias - scaling.prior_l2 * theta[1:]
        )
        return theta + np.append(bias - scaling.means @ step, step)

    def _compute_intercept(self, training_set: TrainingSet, coefficients: Floats) -> Floats:
        """Return the target's mean minus `coefficients`·(term means) on `training_set`; 0 if no intercept."""
        intercept: Floats = (
            training_set.moments.means[0] * self._problem.has_intercept
            - coefficients @ training_set.scaling.means
        )
        return intercept

    def _compute_null_cost(self, training_set: TrainingSet) -> float:
        """Return half the weighted MSE on `training_set` of the model with no terms."""
        variance, mean = (
            training_set.moments.sums_of_squares[0] / training_set.moments.total_weight,
            training_set.moments.means[0],
        )
        return float(variance if self._problem.has_intercept else variance + mean * mean) / 2

    def _compute_loss(self, fold_ids: FoldIds, scaling: Standardization, theta: Floats) -> float:
        """Return half the weighted MSE of the coefficients `theta` on the rows in `fold_ids`.

        If cancellation makes the backend's value inaccurate, it is recomputed in a data pass with `scaling`.
        """
        errors = self._backend.compute_mean_squared_errors(theta[None], fold_ids)
        return (
            float((self._compute_residual_means(fold_ids, scaling, theta) if errors is None else errors)[0])
            / 2
        )

    def _compute_residual_means(self, fold_ids: FoldIds, scaling: Standardization, theta: Floats) -> Floats:
        """Return the weighted means of r², r and r times each centred term, shape (2 + terms,).

        r is the residual of `theta` on the rows in `fold_ids`. `scaling` has the centres and the total
        weight.
        """
        sums = sum_shards(
            self._problem.blocks, partial(_sum_block_residuals, fold_ids, scaling.centres, theta)
        )
        return sums / scaling.total_weight


def _sum_block_residuals(fold_ids: FoldIds, centres: Floats, theta: Floats, block: EncodedBlock) -> Floats:
    """Return Σw·r², Σw·r and each term's Σw·r·(term − centre), over the rows of `block` in `fold_ids`.

    r is the residual of `theta`, and `centres` has one value per term.
    """
    operator = DesignOperator(block.design)
    residuals = (
        block.target - operator.compute_scores(theta[None])[0] - (0 if block.offset is None else block.offset)
    )
    weighted_residuals = residuals * block.mask_weights(block.get_fold_mask(fold_ids))
    return np.append(
        weighted_residuals @ residuals,
        operator.replace_centres(centres).multiply_by_transpose(weighted_residuals[None]),
    )

"""The `Solver` that uses Newton's method, for every family, link and penalty."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from engine.core.arrays import Floats, Mask
from engine.core.errors import EngineError
from engine.core.parallel import limit_blas_for_size, limit_blas_threads, map_in_threads
from engine.core.progress import ignore_progress
from engine.data.design_matrix import EncodedBlock, FoldIds
from engine.data.shards import get_shard
from engine.solvers.base import NullDerivatives, PathResult, Penalty, Problem, SolverResult, ValidationMonitor
from engine.solvers.materialized_design import MaterializedDesign, compute_max_concurrent_sets
from engine.solvers.newton.batched_path import (
    BatchConvergenceError,
    is_batched_path_suitable,
    solve_batched_path,
)
from engine.solvers.newton.covariance import compute_covariance
from engine.solvers.newton.data_passes import FitCoroutine, await_request, gather_coroutines, run_coroutine
from engine.solvers.newton.iteration import Solution, minimise_objective
from engine.solvers.newton.objective import Iterate, Objective
from engine.solvers.newton.pass_requests import PreconditionerRequest
from engine.solvers.newton.path import solve_path
from engine.solvers.newton.prepared_shard import PreparedShard
from engine.solvers.newton.problem import EXACT_TOLERANCE, MAX_WARM_START_ITERATIONS, NewtonProblem
from engine.solvers.newton.row_space_reduction import is_row_space_reducible, reduce_to_row_space
from engine.solvers.newton.separation import shrink_separated_terms
from engine.solvers.newton.whitening import WhitenedProblem, whiten_problem
from engine.solvers.rank import IndependentBasis

# An unpenalised fit stores square matrices of this size, for aliasing, separation and standard errors.
MAX_UNPENALISED_PARAMETERS = 5_000
# The relative tolerance for a λ that is only scored. The selected λ is then refitted to full precision.
_SEARCH_TOLERANCE = 1e-8
# With sparse terms, every digit costs many data passes. The final step leaves about 1e-5 of the objective.
_SPARSE_SEARCH_TOLERANCE = 1e-3
_MAX_BATCH_HESSIAN_VALUES = 1 << 23  # in total, over the training sets that share data passes
_MIN_VALUES_FOR_THREADS = 150_000  # in the table; with fewer, threads only contend for the GIL

_Path = tuple[Floats, Mask]  # one training set's θ, shape (λ, 1 + terms, outputs), and which λ converged


class NewtonSolver:
    """Implements `Solver`: minimises J by steps −H⁻¹∇J with a line search, or proximal steps under L1."""

    def __init__(self, problem: Problem, is_penalised: bool = False) -> None:
        """Prepare the shards of `problem`, for penalised fits if `is_penalised`, with empty caches."""
        self._problem, self._newton_problem = problem, NewtonProblem(problem, is_penalised)
        self._null_fits: dict[FoldIds, tuple[Objective, Iterate]] = {}
        self._warm_starts: dict[Penalty, Solution] = {}  # set by `fit`, for the fold fits that follow

    def compute_null_derivatives(self, fold_ids: FoldIds) -> NullDerivatives:
        """Return the mean loss's gradient and Hessian diagonal at the intercept-only fit to `fold_ids`.

        Both are in the standardised coefficients, with each term's largest magnitude over the outputs.
        """
        newton_problem = self._newton_problem
        objective, iterate = run_coroutine(newton_problem.shards, self._fit_null_model(fold_ids))
        scaling, shape = newton_problem.get_scaling(fold_ids), (self._problem.output_count, -1)
        diagonal = (
            run_coroutine(
                newton_problem.shards, await_request(PreconditionerRequest(fold_ids, iterate.theta))
            )[:, : newton_problem.column_count]
            / objective.total_weight
        )
        gradient, curvature = (
            np.abs(iterate.gradient.reshape(shape)).max(axis=0)[1:],
            diagonal.max(axis=0)[1:],
        )
        return NullDerivatives(
            gradient / scaling.scales * ~scaling.is_constant,
            curvature / scaling.scales**2 * ~scaling.is_constant,
        )

    def fit_paths(self, training_sets: Sequence[FoldIds], lambdas: Floats, l1_ratio: float) -> PathResult:
        """Fit each of `training_sets` at each of the descending `lambdas`, with `l1_ratio`.

        A wide ridge problem is reduced to its row space, a short table is solved in memory in batches of λ,
        and any other problem is solved by data passes.
        """
        if self._problem.prior_precisions:  # the other methods assume the same penalty on every term
            return self._solve_streaming_paths(training_sets, lambdas, l1_ratio)
        if lambdas.all() and not l1_ratio and len(lambdas) > 1 and is_row_space_reducible(self._problem):
            return self._solve_reduced_paths(training_sets, lambdas)
        if lambdas.all() and is_batched_path_suitable(self._problem, len(lambdas), l1_ratio):
            return self._solve_batched_paths(training_sets, lambdas, l1_ratio)
        return self._solve_streaming_paths(training_sets, lambdas, l1_ratio)

    def _solve_streaming_paths(
        self, training_sets: Sequence[FoldIds], lambdas: Floats, l1_ratio: float
    ) -> PathResult:
        """Fit each of `training_sets` at `lambdas` and `l1_ratio` by passes over the shards.

        Several training sets share each pass. The last λ may be 0.
        """
        newton_problem, positive_lambdas = self._newton_problem, lambdas[lambdas > 0].tolist()
        thetas = np.empty(
            (len(training_sets), len(lambdas), newton_problem.column_count, self._problem.output_count)
        )
        converged_mask = np.empty(thetas.shape[:2], np.bool_)
        hessian_size = min(
            thetas[0, 0].size, 1_000 if len(positive_lambdas) == len(lambdas) else MAX_UNPENALISED_PARAMETERS
        )
        batch_size = max(_MAX_BATCH_HESSIAN_VALUES // hessian_size**2, 1)
        for start_index in range(0, len(training_sets), batch_size):
            batch = training_sets[start_index : start_index + batch_size]
            if positive_lambdas:
                progress_range = (start_index / len(training_sets), len(batch) / len(training_sets))
                coroutines = [
                    self._solve_penalised_path(fold_ids, positive_lambdas, l1_ratio, progress_range)
                    for fold_ids in batch
                ]
                paths = run_coroutine(newton_problem.shards, gather_coroutines(coroutines))
                penalised_slice = slice(len(positive_lambdas))
                for index, path in enumerate(paths, start_index):
                    thetas[index, penalised_slice], converged_mask[index, penalised_slice] = path
            if len(positive_lambdas) < len(lambdas):
                fits = run_coroutine(
                    newton_problem.shards,
                    gather_coroutines([self._solve_unpenalised_theta(fold_ids) for fold_ids in batch]),
                )
                for index, fit in enumerate(fits, start_index):
                    thetas[index, -1], converged_mask[index, -1] = fit
        return PathResult(thetas, converged_mask)

    def fit(
        self,
        fold_ids: FoldIds,
        penalty: Penalty,
        initial_theta: Floats | None = None,
        validation_monitor: ValidationMonitor | None = None,
    ) -> SolverResult:
        """Minimise the mean loss plus `penalty` on the rows in `fold_ids`, by Newton's method.

        The solution is cached as a warm start for `fit_paths`. Only a penalised fit uses `initial_theta`.
        `validation_monitor` is ignored.
        """
        newton_problem = self._newton_problem
        if not penalty.strength:
            with limit_blas_for_size(newton_problem.column_count):
                basis, whitening = compute_basis_and_whitening(self._newton_problem, fold_ids)
                if whitening:
                    return whitening.restore_fit(
                        *_fit_unpenalised_model(NewtonProblem(whitening.problem), fold_ids, basis)[:2]
                    )
                fit, _, solution = _fit_unpenalised_model(newton_problem, fold_ids, basis)
            self._warm_starts = (
                {Penalty(): solution} if fit.converged and not fit.shrunk_direction_count else {}
            )
            return fit
        flat_theta = None if initial_theta is None else newton_problem.flatten_theta(initial_theta)
        solution = run_coroutine(
            newton_problem.shards,
            newton_problem.solve_objective(
                newton_problem.build_objective(fold_ids, penalty), flat_theta, should_report_progress=True
            ),
        )
        self._warm_starts = {penalty: solution}
        return SolverResult(
            self._unflatten_penalised_theta(solution.theta), solution.costs, solution.converged
        )

    def _solve_batched_paths(
        self, training_sets: Sequence[FoldIds], lambdas: Floats, l1_ratio: float
    ) -> PathResult:
        """Fit each of `training_sets` at `lambdas` and `l1_ratio` in memory, several λ values at a time."""
        problem, newton_problem = self._problem, self._newton_problem
        materialized_design = MaterializedDesign(problem, newton_problem.moments)
        intercepts = {fold_ids: self._compute_null_intercepts(fold_ids) for fold_ids in training_sets}

        def solve_training_set(fold_ids: FoldIds) -> _Path:
            """Return the coefficients at each λ for the rows in `fold_ids`, and the mask of converged fits.

            If the batched Newton steps don't converge, the path is refitted by data passes.
            """
            arguments = (
                materialized_design.row_attributes,
                lambdas,
                l1_ratio,
                intercepts[fold_ids],
                _SEARCH_TOLERANCE,
            )
            try:
                thetas = solve_batched_path(
                    problem, materialized_design.standardize_rows(fold_ids), *arguments
                )
            except BatchConvergenceError:
                fallback_solver = NewtonSolver(replace(problem, on_progress=ignore_progress))
                result = fallback_solver._solve_streaming_paths([fold_ids], lambdas, l1_ratio)
                return result.thetas[0], result.converged[0]
            return self._centre_intercepts(thetas), np.ones(len(lambdas), np.bool_)

        return self._map_training_sets(solve_training_set, training_sets, len(lambdas))

    def _compute_null_intercepts(self, fold_ids: FoldIds) -> Floats:
        """Return the optimal intercepts, shape (outputs,), of the model without terms on `fold_ids`."""
        newton_problem = self._newton_problem
        if not newton_problem.target_summary.has_offset:
            return newton_problem.target_summary.compute_null_intercepts(fold_ids)
        _, iterate = run_coroutine(newton_problem.shards, self._fit_null_model(fold_ids))
        return iterate.theta[:: newton_problem.column_count]

    @limit_blas_threads()
    def _map_training_sets(
        self,
        solve_training_set: Callable[[FoldIds], _Path],
        training_sets: Sequence[FoldIds],
        lambda_count: int,
    ) -> PathResult:
        """Call `solve_training_set` on each of `training_sets`, and stack the paths into a `PathResult`.

        Each path has `lambda_count` fits. Large tables use threads, and progress is reported after each path.
        """
        thetas = np.empty(
            (len(training_sets), lambda_count, self._newton_problem.column_count, self._problem.output_count)
        )
        converged_mask = np.empty(thetas.shape[:2], np.bool_)
        is_large = self._problem.row_count * self._newton_problem.column_count > _MIN_VALUES_FOR_THREADS
        max_concurrency = compute_max_concurrent_sets(self._problem) if is_large else 1
        for fold_index, path in enumerate(map_in_threads(solve_training_set, training_sets, max_concurrency)):
            thetas[fold_index], converged_mask[fold_index] = path
            self._problem.on_progress({"fold": fold_index, "fraction": (fold_index + 1) / len(training_sets)})
        return PathResult(thetas, converged_mask)

    def _solve_reduced_paths(self, training_sets: Sequence[FoldIds], lambdas: Floats) -> PathResult:
        """Fit ridge at `lambdas` on each of `training_sets`, after reducing it to one term per row."""
        problem, scalings = (
            self._problem,
            {fold_ids: self._newton_problem.get_scaling(fold_ids) for fold_ids in training_sets},
        )
        block = EncodedBlock.from_blocks(list(problem.blocks.map_shards(get_shard)))
        full_shard = PreparedShard.from_block(np.zeros(len(problem.terms)), problem.family, block)

        def solve_training_set(fold_ids: FoldIds) -> _Path:
            """Return the ridge coefficients at each λ for `fold_ids`, and the mask of converged fits.

            They are fitted in the row space of the training set, then mapped back to the original terms.
            """
            reduced_problem = reduce_to_row_space(problem, full_shard, fold_ids, scalings[fold_ids])
            result = NewtonSolver(reduced_problem.problem).fit_paths([fold_ids], lambdas, 0.0)
            return reduced_problem.restore_thetas(result.thetas[0]), result.converged[0]

        return self._map_training_sets(solve_training_set, training_sets, len(lambdas))

    def _solve_unpenalised_theta(self, fold_ids: FoldIds) -> FitCoroutine[tuple[Floats, bool]]:
        """Return the unpenalised θ of `fold_ids`, shape (1 + terms, outputs), and whether it converged."""
        basis, whitening = compute_basis_and_whitening(self._newton_problem, fold_ids)
        newton_problem = NewtonProblem(whitening.problem) if whitening else self._newton_problem
        warm_start = None if whitening else self._warm_starts.get(Penalty())
        objective = newton_problem.build_objective(fold_ids, Penalty(), basis.aliased)
        coroutine = newton_problem.solve_with_warm_start(objective, warm_start)
        solution = run_coroutine(newton_problem.shards, coroutine) if whitening else (yield from coroutine)
        # A separated fit needs more iterations than this, so the other fits need no check.
        if self._problem.shrinks_separated and len(solution.costs) > MAX_WARM_START_ITERATIONS:
            solution, _ = shrink_separated_terms(newton_problem, objective, solution)
        theta = newton_problem.unflatten_theta(solution.theta)
        return whitening.transform @ theta if whitening else theta, solution.converged

    def _solve_penalised_path(
        self, fold_ids: FoldIds, lambdas: list[float], l1_ratio: float, progress_range: tuple[float, float]
    ) -> FitCoroutine[_Path]:
        """Return θ at each of the positive `lambdas` for `fold_ids`, and the mask of converged fits.

        θ has shape (λ, 1 + terms, outputs), and `l1_ratio` is the L1 fraction of the penalty.
        `progress_range` is the start and length of this path's interval of the reported progress fraction.
        """
        newton_problem = self._newton_problem
        if len(lambdas) == 1:
            penalty = Penalty(lambdas[0], l1_ratio)
            solution = yield from newton_problem.solve_with_warm_start(
                newton_problem.build_objective(fold_ids, penalty), self._warm_starts.get(penalty)
            )
            return self._unflatten_penalised_theta(solution.theta[None]), np.array([solution.converged])
        null_objective, null_iterate = yield from self._fit_null_model(fold_ids)

        def build_objective(strength: float) -> Objective:
            """Return the training set's objective with penalty `strength`, and the null fit's cost scale."""
            objective = newton_problem.build_objective(fold_ids, Penalty(strength, l1_ratio))
            return replace(objective, min_cost_scale=null_objective.min_cost_scale)

        def report_progress(index: int) -> None:
            """Send `lambdas[index]` and the completed fraction of the paths to the progress callback."""
            fraction = progress_range[0] + progress_range[1] * index / len(lambdas)
            self._problem.on_progress({"lambda_": lambdas[index], "fraction": fraction})

        tolerance = _SPARSE_SEARCH_TOLERANCE if null_objective.has_sparse_terms else _SEARCH_TOLERANCE
        thetas, converged_mask = yield from solve_path(
            build_objective, lambdas, null_iterate, tolerance, report_progress
        )
        return self._unflatten_penalised_theta(thetas), converged_mask

    def _fit_null_model(self, fold_ids: FoldIds) -> FitCoroutine[tuple[Objective, Iterate]]:
        """Return the cached objective and iterate at the intercept-only optimum on `fold_ids`."""
        if fold_ids not in self._null_fits:
            newton_problem = self._newton_problem
            objective = newton_problem.build_objective(fold_ids, Penalty(1.0, 1.0))
            objective, iterate = yield from newton_problem.evaluate_initial_theta(objective)
            if newton_problem.target_summary.has_offset and self._problem.has_intercept:
                intercept_objective = replace(
                    objective, free_mask=objective.free_mask & (objective.l1 == 0), subsample=None
                )
                iterate = yield from objective.evaluate_loss(
                    (yield from minimise_objective(intercept_objective, iterate, EXACT_TOLERANCE)).theta
                )
            self._null_fits[fold_ids] = objective, iterate
        return self._null_fits[fold_ids]

    def _unflatten_penalised_theta(self, flat_theta: Floats) -> Floats:
        """Convert `flat_theta` to θ in data units, with multinomial intercepts centred to sum to 0."""
        return self._centre_intercepts(self._newton_problem.unflatten_theta(flat_theta))

    def _centre_intercepts(self, theta: Floats) -> Floats:
        """Return `theta` (..., 1 + terms, outputs), with multinomial intercepts centred in place."""
        if self._problem.family.has_score_per_class:
            theta[..., 0, :] -= theta[..., 0, :].mean(axis=-1, keepdims=True)
        return theta


def compute_basis_and_whitening(
    newton_problem: NewtonProblem, fold_ids: FoldIds
) -> tuple[IndependentBasis, WhitenedProblem | None]:
    """Return the linearly independent terms of `newton_problem` on `fold_ids`, and its whitened form.

    The whitened problem has orthogonalised terms, and is None unless the terms are nearly collinear. Raise
    `too_many_terms` above `MAX_UNPENALISED_PARAMETERS`.
    """
    problem = newton_problem.problem
    if (parameter_count := newton_problem.column_count * problem.output_count) > MAX_UNPENALISED_PARAMETERS:
        raise EngineError(
            "too_many_terms",
            f"The model has {parameter_count:,} coefficients, but an unpenalised fit is limited to "
            f"{MAX_UNPENALISED_PARAMETERS:,}. Use `penalty: ridge` or `lasso`, or fewer terms.",
        )
    basis = newton_problem.compute_basis(fold_ids)
    return basis, whiten_problem(
        problem, basis, newton_problem.get_scaling(fold_ids), newton_problem.target_summary.dense_count
    )


def _fit_unpenalised_model(
    newton_problem: NewtonProblem, fold_ids: FoldIds, basis: IndependentBasis
) -> tuple[SolverResult, Floats, Solution]:
    """Fit the independent terms of `basis` on the rows in `fold_ids`, without a penalty.

    Return the result in data units, the covariance of its θ, and the `Solution` with the flat centred θ.
    """
    objective = newton_problem.build_objective(fold_ids, Penalty(), basis.aliased)
    solution = run_coroutine(
        newton_problem.shards, newton_problem.solve_objective(objective, should_report_progress=True)
    )
    covariance, separated_mask = compute_covariance(newton_problem, objective, solution.theta)
    shrunk_direction_count = 0
    if separated_mask.any() and newton_problem.problem.shrinks_separated:
        solution, shrunk_direction_count = shrink_separated_terms(newton_problem, objective, solution)
    fit = SolverResult(
        newton_problem.unflatten_theta(solution.theta),
        solution.costs,
        solution.converged and (shrunk_direction_count > 0 or not separated_mask.any()),
        aliased=basis.aliased,
        separated=separated_mask,
        shrunk_direction_count=shrunk_direction_count,
        variances=covariance.diagonal().reshape(-1, newton_problem.problem.output_count).copy(),
        null_intercepts=None
        if newton_problem.target_summary.has_offset
        else newton_problem.target_summary.compute_null_intercepts(fold_ids),
    )
    return fit, covariance, solution

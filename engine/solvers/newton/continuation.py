"""The `Solver` for a loss that is not differentiable: Newton's method on smoothed losses, by continuation.

Each stage divides the bandwidth of the smoothing, and starts from the extrapolation of the last two optima.
Unlike a simplex or primal-dual method, it stores no state for each row, so it needs only sums over shards.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from engine.core.arrays import Floats, Mask
from engine.core.parallel import limit_blas_for_size
from engine.core.progress import ignore_progress
from engine.data.design_matrix import FoldIds
from engine.data.shards import sum_shards
from engine.glm.family import NonsmoothFamily
from engine.glm.residual_histogram import ResidualHistogram
from engine.solvers.base import NullDerivatives, PathResult, Penalty, Problem, SolverResult, ValidationMonitor
from engine.solvers.newton.data_passes import run_coroutine
from engine.solvers.newton.iteration import minimise_objective
from engine.solvers.newton.objective import Iterate, Objective
from engine.solvers.newton.prepared_shard import PreparedShard
from engine.solvers.newton.problem import NewtonProblem
from engine.solvers.newton.solver import NewtonSolver, compute_basis_and_whitening

_BANDWIDTH_RATIO = 0.25  # of successive stages
_MAX_STAGES = 40
# The fit ends when a stage changes J by less than this fraction of J and of the median absolute residual.
_TOLERANCE = 1e-7
# The next two are fractions of the median absolute residual.
_MAX_FINAL_BANDWIDTH, _MAX_WARM_START_BANDWIDTH = 1e-2, 0.25
# A fit with mostly zero residuals ends at this fraction of the first bandwidth.
_MIN_BANDWIDTH_FRACTION = 1e-10
_ROUNDING_ERROR = 1e-14  # of a residual, as a fraction of the intercept
# A stage's Newton tolerance, in units of bandwidth / rows: the scale of one row's smoothing error in J.
_STAGE_TOLERANCE = 0.1
_MIN_RELATIVE_TOLERANCE = 1e-16


@dataclass(frozen=True)
class ResidualSummary:
    """The unsmoothed weighted loss of some rows, and the histogram of their residuals."""

    loss: float
    histogram: ResidualHistogram

    def __add__(self, other: ResidualSummary) -> ResidualSummary:
        """Return a summary with the summed losses and histograms of `self` and `other`."""
        return ResidualSummary(self.loss + other.loss, self.histogram + other.histogram)


@dataclass(frozen=True)
class _Stage:
    """A flat θ, and the bandwidth at which it is optimal or from which a fit starts."""

    theta: Floats
    bandwidth: float


class ContinuationSolver:
    """Implements `Solver` for a `NonsmoothFamily`."""

    def __init__(self, problem: Problem, pilot_fold_ids: FoldIds) -> None:
        """Prepare `problem`. The bandwidth of a path over λ is chosen on the rows in `pilot_fold_ids`."""
        assert isinstance(problem.family, NonsmoothFamily)
        self._problem, self._family, self._newton_problem = problem, problem.family, NewtonProblem(problem)
        self._pilot_fold_ids = pilot_fold_ids
        self._warm_starts: dict[Penalty, _Stage] = {}  # set by the first fit, for the fold fits that follow

    def compute_null_derivatives(self, fold_ids: FoldIds) -> NullDerivatives:
        """Return the derivatives of the smoothed loss at the null model of `fold_ids`."""
        return self._path_solver.compute_null_derivatives(fold_ids)

    def fit_paths(self, training_sets: Sequence[FoldIds], lambdas: Floats, l1_ratio: float) -> PathResult:
        """Fit each of `training_sets`: exactly for one λ, or with the smoothed loss for several `lambdas`."""
        if len(lambdas) > 1:
            return self._path_solver.fit_paths(training_sets, lambdas, l1_ratio)
        fits = [self.fit(fold_ids, Penalty(float(lambdas[0]), l1_ratio)) for fold_ids in training_sets]
        return PathResult(
            np.array([[fit.theta] for fit in fits]), np.array([[fit.converged] for fit in fits])
        )

    def fit(
        self,
        fold_ids: FoldIds,
        penalty: Penalty,
        initial_theta: Floats | None = None,
        validation_monitor: ValidationMonitor | None = None,
    ) -> SolverResult:
        """Minimise the loss plus `penalty` on the rows in `fold_ids`.

        `initial_theta` and `validation_monitor` are ignored.
        """
        if penalty.strength:
            return self._solve_by_continuation(fold_ids, penalty, None)
        with limit_blas_for_size(self._newton_problem.column_count):
            basis, whitening = compute_basis_and_whitening(self._newton_problem, fold_ids)
            solver = ContinuationSolver(whitening.problem, fold_ids) if whitening else self
            fit = solver._solve_by_continuation(fold_ids, penalty, basis.aliased)
        return replace(fit, theta=whitening.transform @ fit.theta) if whitening else fit

    def build_smoothed_problem(self) -> Problem:
        """Return the problem with its loss smoothed on the scale of a weakly penalised fit's residuals.

        With too few rows per term, that fit would interpolate them, so the null model's residuals are used.
        """
        newton_problem, fold_ids = self._newton_problem, self._pilot_fold_ids
        histogram = summarize_residuals(
            newton_problem, fold_ids, newton_problem.build_null_theta(fold_ids)
        ).histogram
        interpolated_count = 0
        if histogram.row_count > 2 * newton_problem.column_count:
            penalty = Penalty(1 / (histogram.row_count * histogram.compute_radius(0.5)))
            theta = newton_problem.flatten_theta(self.fit(fold_ids, penalty).theta)
            histogram = summarize_residuals(newton_problem, fold_ids, theta).histogram
            interpolated_count = newton_problem.column_count
        return replace(self._problem, family=self._family.smooth_for_residuals(histogram, interpolated_count))

    @cached_property
    def _path_solver(self) -> NewtonSolver:
        """The Newton solver of the smoothed problem, which fits the paths over λ."""
        return NewtonSolver(self.build_smoothed_problem(), is_penalised=True)

    def _solve_by_continuation(
        self, fold_ids: FoldIds, penalty: Penalty, aliased_mask: Mask | None
    ) -> SolverResult:
        """Minimise the loss plus `penalty` on `fold_ids` by Newton solves at decreasing bandwidths.

        The terms in `aliased_mask` are fixed at 0. The result's `costs` has the unsmoothed cost at the
        initial θ and after each bandwidth. An intermediate optimum is cached as a warm start for `penalty`.
        """
        newton_problem, warm_start = self._newton_problem, self._warm_starts.get(penalty)
        # A subsample has too few rows within a small bandwidth to estimate the Hessian.
        objective = replace(newton_problem.build_objective(fold_ids, penalty, aliased_mask), subsample=None)
        theta = (
            warm_start.theta * objective.free_mask
            if warm_start
            else newton_problem.build_null_theta(fold_ids)
        )
        cost, median_residual = self._evaluate_exact_cost(objective, theta)
        stage = _Stage(theta, warm_start.bandwidth if warm_start else median_residual)
        min_bandwidth = max(_MIN_BANDWIDTH_FRACTION * stage.bandwidth, _ROUNDING_ERROR * abs(theta[0]))
        on_progress = ignore_progress if warm_start else self._problem.on_progress
        costs, previous_theta, has_converged = [cost], None, False
        for _ in range(_MAX_STAGES):
            theta, is_stage_converged = self._minimise_smoothed_cost(objective, stage)
            cost, median_residual = self._evaluate_exact_cost(objective, theta)
            on_progress({"epoch": len(costs), "cost": cost})
            costs.append(cost)
            if stage.bandwidth <= _MAX_WARM_START_BANDWIDTH * median_residual:
                self._warm_starts.setdefault(penalty, _Stage(theta, stage.bandwidth))
            if stage.bandwidth <= min_bandwidth or (
                stage.bandwidth <= _MAX_FINAL_BANDWIDTH * median_residual
                and abs(costs[-2] - cost) <= _TOLERANCE * min(cost, median_residual)
            ):
                has_converged = is_stage_converged or stage.bandwidth <= min_bandwidth
                break
            # The optimum is asymptotically linear in the bandwidth, unless an entry reaches a bound at 0.
            extrapolated_theta = (
                theta if previous_theta is None else theta + _BANDWIDTH_RATIO * (theta - previous_theta)
            )
            is_bounded = (extrapolated_theta * theta <= 0) & (np.arange(len(theta)) > 0)
            stage = _Stage(
                np.where(is_bounded, theta, extrapolated_theta), _BANDWIDTH_RATIO * stage.bandwidth
            )
            previous_theta = theta
        return SolverResult(newton_problem.unflatten_theta(theta), costs, has_converged, aliased=aliased_mask)

    def _minimise_smoothed_cost(self, objective: Objective, stage: _Stage) -> tuple[Floats, bool]:
        """Minimise `objective` with its loss smoothed at `stage.bandwidth`, starting at `stage.theta`.

        Return the flat coefficients, and whether Newton's method converged.
        """
        family = self._family.smooth_loss(stage.bandwidth)
        shards = self._newton_problem.shards.derive_shards(partial(replace, family=family))
        iterate = run_coroutine(shards, objective.evaluate_loss(stage.theta))
        tolerance = (
            _STAGE_TOLERANCE * stage.bandwidth / self._problem.row_count / objective.compute_cost(iterate)
        )
        solution = run_coroutine(
            shards, minimise_objective(objective, iterate, max(tolerance, _MIN_RELATIVE_TOLERANCE))
        )
        return solution.theta, solution.converged

    def _evaluate_exact_cost(self, objective: Objective, flat_theta: Floats) -> tuple[float, float]:
        """Return the unsmoothed cost of `objective` at `flat_theta`, and the median absolute residual."""
        summary = summarize_residuals(self._newton_problem, objective.fold_ids, flat_theta)
        iterate = Iterate(flat_theta, summary.loss / objective.total_weight, np.zeros_like(flat_theta))
        return objective.compute_cost(iterate), summary.histogram.compute_radius(0.5)


def summarize_residuals(
    newton_problem: NewtonProblem, fold_ids: FoldIds, flat_theta: Floats
) -> ResidualSummary:
    """Return the loss sum and residual histogram of `flat_theta` on the rows in `fold_ids`."""
    return sum_shards(newton_problem.shards, partial(_summarize_shard, fold_ids, flat_theta))


def _summarize_shard(fold_ids: FoldIds, flat_theta: Floats, shard: PreparedShard) -> ResidualSummary:
    """Return the loss sum and residual histogram of `flat_theta` on the rows of `shard` in `fold_ids`."""
    block, row_mask = shard.block, shard.get_row_mask(fold_ids)
    row_selector = slice(None) if row_mask is None else np.flatnonzero(row_mask)
    target, scores = block.target[row_selector], shard.compute_scores(flat_theta[None], row_selector)[0]
    losses = shard.family.compute_loss(target, scores)
    return ResidualSummary(
        float((losses if block.weights is None else losses * block.weights[row_selector]).sum()),
        ResidualHistogram.from_residuals(target - scores),
    )

"""The solver for `batch_gd`, `minibatch` and `sgd`: stopping rules, convergence and divergence checks."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np

from engine.core.arrays import Floats, Mask
from engine.core.errors import EngineError
from engine.core.parallel import limit_blas_threads
from engine.core.progress import ProgressCallback, ignore_progress
from engine.data.design_matrix import FoldIds
from engine.data.shards import require_memory
from engine.solvers.base import PathResult, Penalty, Problem, SolverResult, ValidationMonitor
from engine.solvers.gradient_descent.initialization import DescentSetup
from engine.solvers.gradient_descent.objective import MAX_GRAM_TERMS
from engine.solvers.moments import Moments, compute_fold_moments, merge_fold_moments
from engine.solvers.newton.solver import MAX_UNPENALISED_PARAMETERS, NewtonSolver
from engine.solvers.rank import RankAnalyzer
from engine.solvers.target_summary import TargetSummary
from engine.spec.linear import EarlyStopping, SolverSpec

# A fit has converged if J exceeds its minimum by at most this fraction.
CONVERGENCE_TOLERANCE = 1e-3
# If the minimum is near 0, the excess is measured relative to this fraction of the null cost.
_NULL_COST_FLOOR = 1e-4
_MAX_COST_RATIO = 1e9  # a fixed-rate run is aborted when the cost exceeds this multiple of the initial cost
_MAX_STALLED_EPOCHS = 5  # consecutive epochs without improvement, for runs whose cost is noisy
_TRIAL_EPOCHS = 50


class GradientDescentSolver:
    """Minimises J by batch, mini-batch or stochastic gradient descent. `spec` must be fully resolved."""

    def __init__(self, problem: Problem, spec: SolverSpec) -> None:
        """Store `problem` and `spec`. For a stochastic solver, check the memory limit and load all shards."""
        if spec.kind != "batch_gd":
            # Rows are read in random order, from a row-major copy of the design.
            required_bytes = 16 * problem.row_count * (4 + problem.terms.values_per_row)
            require_memory(
                problem.blocks, required_bytes, f"The solver `{spec.kind}`", "the solver `auto` or `batch_gd`"
            )
            problem = replace(problem, blocks=problem.blocks.materialize_shards())
        self._problem, self._spec, self._rank_analyzer = problem, spec, RankAnalyzer(problem)
        self._rate = None if isinstance(spec.learning_rate, str) else spec.learning_rate
        self._max_epochs, self._tol = spec.max_epochs or 0, spec.tol or 0.0

    def fit_paths(self, training_sets: Sequence[FoldIds], lambdas: Floats, l1_ratio: float) -> PathResult:
        """Fit each of `training_sets` at each penalty strength in `lambdas`, with `l1_ratio`.

        No fit is warm-started, so each result equals that of a separate `fit`.
        """
        paths = []
        for fold_index, fold_ids in enumerate(training_sets):
            self._problem.on_progress({"fold": fold_index, "fraction": fold_index / len(training_sets)})
            penalties = (Penalty(float(strength), l1_ratio) for strength in lambdas)
            paths.append(
                [self._run_descent(fold_ids, penalty, None, ignore_progress) for penalty in penalties]
            )
        return PathResult(
            np.array([[fit.theta for fit in path] for path in paths]),
            np.array([[fit.converged for fit in path] for path in paths]),
        )

    def fit(
        self,
        fold_ids: FoldIds,
        penalty: Penalty,
        initial_theta: Floats | None = None,
        validation_monitor: ValidationMonitor | None = None,
    ) -> SolverResult:
        """Minimise the mean loss plus `penalty` on `fold_ids`, and check an unpenalised GLM for separation.

        `initial_theta` is ignored: the spec's `init` determines the initial point.
        """
        problem = self._problem
        result = self._run_descent(fold_ids, penalty, validation_monitor, problem.on_progress)
        if (
            penalty.strength
            or problem.family.is_least_squares
            or result.theta.size > MAX_UNPENALISED_PARAMETERS
        ):
            return result
        # Separation is detectable only near the optimum, which gradient descent approaches too slowly.
        newton_result = NewtonSolver(replace(problem, on_progress=ignore_progress)).fit(fold_ids, penalty)
        has_optimum = newton_result.separated is None or not newton_result.separated.any()
        return replace(result, separated=newton_result.separated, converged=result.converged and has_optimum)

    @cached_property
    def _fold_moments(self) -> dict[int, Moments]:
        """The means and sums of squares of each fold, by fold ID."""
        return compute_fold_moments(self._problem, Moments)

    @cached_property
    def _target_summary(self) -> TargetSummary:
        """The sums of the target and offset of each fold."""
        return TargetSummary.from_problem(self._problem)

    def _make_descent_setup(self, fold_ids: FoldIds, penalty: Penalty) -> tuple[DescentSetup, Mask | None]:
        """Return the setup for `fold_ids` and `penalty`, and the aliased-term mask (None if penalised)."""
        problem, is_gram_affordable = self._problem, len(self._problem.terms) <= MAX_GRAM_TERMS
        aliased_mask = None if penalty.strength else self._rank_analyzer.compute_basis(fold_ids).aliased
        has_scatter = is_gram_affordable and (problem.family.is_least_squares or aliased_mask is not None)
        moments = merge_fold_moments(
            self._rank_analyzer.scatters if has_scatter else self._fold_moments, fold_ids
        )
        is_fixed = np.zeros(len(problem.terms), np.bool_) if aliased_mask is None else aliased_mask
        setup = DescentSetup(problem, self._spec, fold_ids, penalty, moments, self._target_summary, is_fixed)
        return setup, aliased_mask

    def _run_descent(
        self,
        fold_ids: FoldIds,
        penalty: Penalty,
        validation_monitor: ValidationMonitor | None,
        on_progress: ProgressCallback,
    ) -> SolverResult:
        """Run epochs until the cost stalls, early stopping triggers or `max_epochs` is reached.

        Return the fit on `fold_ids` with `penalty`. Raise `diverged` if a numeric `learning_rate` makes the
        cost diverge.
        """
        with limit_blas_threads(), np.errstate(all="ignore"):
            setup, aliased_mask = self._make_descent_setup(fold_ids, penalty)
            point, costs = setup.initial_point, [setup.objective.compute_cost(setup.initial_point)]
            early_stopper = (
                _EarlyStopper(self._spec.early_stopping, validation_monitor) if validation_monitor else None
            )
            is_stopped = bool(early_stopper and early_stopper.record_epoch(setup.to_theta(point)))
            stall_detector, next_check_epoch = _StallDetector(self._tol, self._spec.kind, self._rate), 0
            for point, cost in islice(
                setup.iter_epochs(self._rate, self._max_epochs), 0 if is_stopped else self._max_epochs
            ):
                costs.append(cost)
                epoch = len(costs) - 1
                if not cost <= _MAX_COST_RATIO * costs[0] and self._rate:
                    break
                on_progress({"epoch": epoch, "cost": cost, "fraction": epoch / self._max_epochs})
                if is_stopped := bool(early_stopper and early_stopper.record_epoch(setup.to_theta(point))):
                    break
                if stall_detector.record_epoch(costs) and epoch >= next_check_epoch:
                    # With adaptive rates, continue through a plateau unless it is near the optimum.
                    if self._rate or _is_near_optimum(setup, point, cost, self._tol / CONVERGENCE_TOLERANCE):
                        break
                    next_check_epoch = 2 * epoch
            if self._rate and self._has_diverged(costs):
                raise self._make_divergence_error(setup, self._rate, costs)
            best_checkpoint = (
                early_stopper.best_checkpoint if early_stopper and self._spec.early_stopping else None
            )
            has_converged = _is_near_optimum(setup, point, costs[-1], CONVERGENCE_TOLERANCE)
            is_finished = is_stopped or has_converged
            if best_checkpoint:
                has_converged &= costs[best_checkpoint[0]] <= (1 + CONVERGENCE_TOLERANCE) * costs[-1]
        theta = setup.to_theta(point) if best_checkpoint is None else best_checkpoint[1]
        if self._problem.family.has_score_per_class and not penalty.strength:
            theta = theta - theta[:, :1]
        scores, stopped_early = (
            early_stopper.scores if early_stopper else (),
            is_finished and not has_converged,
        )
        return SolverResult(
            theta,
            costs,
            has_converged,
            scores,
            best_checkpoint and best_checkpoint[0],
            aliased_mask,
            stopped_early=stopped_early,
        )

    def _has_diverged(self, costs: Sequence[float]) -> bool:
        """Return whether the last of `costs` is NaN or has increased beyond the expected noise."""
        if self._spec.kind != "batch_gd":
            return not costs[-1] <= 2 * costs[0]
        # On a quadratic, a cost that has started to increase diverges.
        reference_cost = min(costs) if self._problem.family.is_least_squares else costs[0]
        return not costs[-1] <= reference_cost + 1e-9 * costs[0]

    def _make_divergence_error(self, setup: DescentSetup, rate: float, costs: Sequence[float]) -> EngineError:
        """Return the `diverged` error for the learning `rate` and its per-epoch `costs`.

        The message suggests a smaller rate that was stable in a trial run of `setup`.
        """
        cost_change = f"increased from {min(costs[:-1]):.4g} to {costs[-1]:.4g}"
        standardize_hint = "" if self._problem.standardize else " `standardize` may allow a larger rate."
        stable_rate = self._find_stable_rate(setup, rate, costs[0])
        return EngineError(
            "diverged",
            f"Gradient descent diverged at `learning_rate` {rate:g}: the cost "
            f"{cost_change if math.isfinite(costs[-1]) else 'overflowed'} by epoch {len(costs) - 1:,}. "
            f"Set `learning_rate` to {stable_rate:g} or `auto`.{standardize_hint}",
        )

    def _find_stable_rate(self, setup: DescentSetup, diverged_rate: float, initial_cost: float) -> float:
        """Return a learning rate below `diverged_rate` at which the descent in `setup` does not diverge.

        The rate is reduced until `_TRIAL_EPOCHS` epochs from `initial_cost` are stable. The result is half of
        that rate, rounded to one significant digit.
        """
        rate = min(setup.estimate_stable_rate(), diverged_rate / 2)
        while rate > 1e-300:
            trial_costs = [
                cost for _, cost in islice(setup.iter_epochs(rate, self._max_epochs), _TRIAL_EPOCHS)
            ]
            if not any(
                self._has_diverged([initial_cost, *trial_costs[: 1 + epoch]])
                for epoch in range(len(trial_costs))
            ):
                break
            rate /= 4
        return float(f"{rate / 2:.0e}")


def _is_near_optimum(setup: DescentSetup, point: Floats, cost: float, tolerance: float) -> bool:
    """Return whether the estimated suboptimality of `point` is at most `tolerance`, relative to `cost`."""
    suboptimality = setup.objective.estimate_suboptimality(point)
    return bool(
        suboptimality <= tolerance * cost
        or suboptimality <= tolerance * _NULL_COST_FLOOR * setup.objective.compute_cost(setup.null_point)
    )


class _StallDetector:
    """Detects when the relative improvement of the cost per epoch is at most `tol`."""

    def __init__(self, tol: float, kind: str, rate: float | None) -> None:
        """Choose the convergence criterion for the solver `kind` and its learning `rate` (None: adaptive).

        An epoch stalls if its relative cost change is at most `tol`.
        """
        self._tol, self._best_cost, self._stalled_epoch_count = tol, math.inf, 0
        self._max_stalled_epochs = 1 if kind == "batch_gd" and rate else _MAX_STALLED_EPOCHS
        # At a fixed rate the stochastic noise does not decay, so only a new minimum is an improvement.
        self._compares_with_best = kind != "batch_gd" and bool(rate)

    def record_epoch(self, costs: Sequence[float]) -> bool:
        """Record the last of `costs`, and return whether too many consecutive epochs have stalled."""
        cost_change = self._best_cost - costs[-1] if self._compares_with_best else abs(costs[-2] - costs[-1])
        self._best_cost = min(self._best_cost, costs[-1])
        self._stalled_epoch_count = (
            self._stalled_epoch_count + 1 if self._tol and cost_change <= self._tol * costs[-2] else 0
        )
        return self._stalled_epoch_count >= self._max_stalled_epochs


class _EarlyStopper:
    """Records the validation metric of each epoch, and stores the best epoch with its θ."""

    def __init__(self, options: EarlyStopping | None, validation_monitor: ValidationMonitor) -> None:
        """Store the early stopping `options` (None: never stop) for the metric of `validation_monitor`."""
        self._options, self._validation_monitor, self._sign = (
            options,
            validation_monitor,
            1 if validation_monitor.higher_is_better else -1,
        )
        self._best_score = -math.inf
        self.scores: list[float] = []
        self.best_checkpoint: tuple[int, Floats] | None = None

    def record_epoch(self, theta: Floats) -> bool:
        """Record the validation score of the coefficients `theta`, and return whether to stop early.

        Training stops when the score reaches the `threshold` option, or has not improved for as many epochs
        as the `patience` option specifies.
        """
        epoch, options = len(self.scores), self._options
        self.scores.append(self._validation_monitor.compute_score(theta))
        score = self._sign * self.scores[-1]
        if score > self._best_score:
            self._best_score, self.best_checkpoint = score, (epoch, theta)
        if options is None or self.best_checkpoint is None:
            return False
        is_threshold_reached = options.threshold is not None and score >= self._sign * options.threshold
        return is_threshold_reached or (
            options.patience is not None and epoch - self.best_checkpoint[0] >= options.patience
        )

"""Newton's method with a backtracking line search; proximal Newton under an L1 penalty.

The gradient is always exact, so the optimum is too. The Hessian costs more and affects only the convergence
rate, so it may come from a subsample or an earlier iterate, and is recomputed when convergence slows.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from engine.core.arrays import Floats
from engine.solvers.line_search import MAX_LINE_SEARCH_TRIALS, is_decrease_sufficient, reduce_step_size
from engine.solvers.newton.cg_step import (
    Preconditioner,
    build_preconditioner,
    compute_cg_step,
    compute_preconditioner_statistics,
)
from engine.solvers.newton.cholesky_step import Hessian, compute_hessian
from engine.solvers.newton.data_passes import FitCoroutine
from engine.solvers.newton.objective import Iterate, Objective

MAX_ITERATIONS = 200
_SLOW_CONVERGENCE_RATIO = 0.02  # convergence is slow if successive predicted decreases have a larger ratio
_CG_TOLERANCE_FRACTION = 0.01  # of the tolerance: a preconditioner may underestimate the remaining decrease
# The remaining constants are fractions of the cost.
_STALE_PRECONDITIONER_DECREASE = 0.03  # after a larger decrease, the preconditioner is recomputed
# Below this decrease the Hessian is nearly constant, so slow convergence is due to subsampling error.
_NEAR_OPTIMUM_DECREASE = 1e-4
_COST_ROUNDING_ERROR = 1e-7  # a smaller change may be lost in the rounding error of the loss
# Slow convergence with an exact Hessian below this decrease means rounding error or an infinite optimum.
_STALLED_DECREASE = 1e-12


@dataclass(frozen=True)
class Solution:
    """The result of one minimisation, with the state that can warm-start another."""

    theta: Floats  # on convergence, one unevaluated Newton step beyond `iterate`
    iterate: Iterate
    hessian: Hessian | None
    preconditioner_statistics: Floats | None  # set instead of `hessian` under conjugate gradients
    costs: list[float]
    converged: bool


def minimise_objective(
    objective: Objective,
    iterate: Iterate,
    tolerance: float,
    hessian: Hessian | None = None,
    statistics: Floats | None = None,
    on_cost: Callable[[int, float], None] | None = None,
    max_iterations: int = MAX_ITERATIONS,
) -> FitCoroutine[Solution]:
    """Minimise `objective` from `iterate`, until the predicted decrease is at most `tolerance` × the cost.

    Without L1, that decrease is the squared Newton decrement, gradientᵀ·Hessian⁻¹·gradient. `hessian` and the
    preconditioner `statistics` may come from a nearby fit. `on_cost` receives each iteration's number and
    cost.
    """
    costs, last_decrease, should_subsample = (
        [objective.compute_cost(iterate)],
        np.inf,
        objective.subsample is not None,
    )
    preconditioner: Preconditioner | None = None
    while len(costs) <= max_iterations:
        if on_cost:
            on_cost(len(costs) - 1, costs[-1])
        cost_scale = max(costs[-1], objective.min_cost_scale)
        if costs[-1] < objective.perfect_fit_cost:
            return Solution(iterate.theta, iterate, hessian, statistics, costs, False)
        reused_step = (
            hessian.compute_step(objective, iterate)
            if hessian and hessian.has_all_active_indices(objective, iterate)
            else None
        )
        is_exact = False
        if (
            reused_step is not None
            and objective.predict_decrease(iterate, reused_step) <= _SLOW_CONVERGENCE_RATIO * last_decrease
        ):
            step = reused_step
        elif objective.has_explicit_hessian:
            hessian = yield from compute_hessian(objective, iterate, should_subsample)
            step, is_exact = hessian.compute_step(objective, iterate), not should_subsample
            should_subsample &= last_decrease > _NEAR_OPTIMUM_DECREASE * cost_scale
        else:
            is_stale = _STALE_PRECONDITIONER_DECREASE * cost_scale < last_decrease < np.inf
            if statistics is None or (is_stale and not objective.has_sparse_terms):
                statistics, preconditioner = (
                    (yield from compute_preconditioner_statistics(objective, iterate)),
                    None,
                )
            preconditioner = preconditioner or build_preconditioner(objective, statistics)
            step = yield from compute_cg_step(
                objective, iterate, preconditioner, _CG_TOLERANCE_FRACTION * tolerance * cost_scale
            )
            is_exact = True
        decrease = objective.predict_decrease(iterate, step)
        is_stalled = (
            is_exact and _SLOW_CONVERGENCE_RATIO * last_decrease < decrease <= _STALLED_DECREASE * cost_scale
        )
        if (decrease <= tolerance * cost_scale or is_stalled) and (
            not hessian or hessian.has_all_active_indices(objective, iterate)
        ):
            # If stalled, omit the last step: on a flat loss it may be large and increase the cost.
            return Solution(
                iterate.theta + step * (not is_stalled), iterate, hessian, statistics, costs, True
            )
        new_iterate, step_size = yield from _backtrack_step(objective, iterate, step, decrease, cost_scale)
        if new_iterate is None and is_exact:
            return Solution(
                iterate.theta, iterate, hessian, statistics, costs, decrease <= _STALLED_DECREASE * cost_scale
            )
        should_subsample &= step_size > 0.05
        hessian = (
            hessian.apply_bfgs_update(iterate, new_iterate)
            if hessian and new_iterate and step_size == 1
            else None
        )
        if new_iterate:
            iterate, last_decrease = new_iterate, decrease
            costs.append(objective.compute_cost(iterate))
    return Solution(iterate.theta, iterate, hessian, statistics, costs, False)


def _backtrack_step(
    objective: Objective, iterate: Iterate, step: Floats, decrease: float, cost_scale: float
) -> FitCoroutine[tuple[Iterate | None, float]]:
    """Shorten `step` until it satisfies the Armijo condition for the predicted `decrease`.

    Return the new iterate and the step size, or (None, 0) if the line search fails.
    Trial points are `iterate.theta` + step size × `step`. `cost_scale` is the magnitude of the cost of
    `objective`, from which its rounding error is estimated.
    """
    cost, step_size = objective.compute_cost(iterate), 1.0
    for _ in range(MAX_LINE_SEARCH_TRIALS if 0 < decrease < np.inf else 0):
        trial_iterate = yield from objective.evaluate_loss(iterate.theta + step_size * step)
        cost_change = objective.compute_cost(trial_iterate) - cost
        if abs(cost_change) < _COST_ROUNDING_ERROR * cost_scale:
            # For a small change, the trapezoid rule on the gradients is more accurate than a cost difference.
            derivative_change = float(
                (
                    objective.compute_smooth_gradient(trial_iterate)
                    - objective.compute_smooth_gradient(iterate)
                )
                @ step
            )
            cost_change = step_size * derivative_change / 2 - objective.predict_decrease(
                iterate, step_size * step
            )
        if is_decrease_sufficient(step_size, cost_change, decrease):
            return trial_iterate, step_size
        step_size = reduce_step_size(step_size, cost_change, decrease)
    return None, 0.0

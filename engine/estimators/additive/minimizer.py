"""Minimisation of an additive model's cost at fixed smoothing.

The first step is Newton's. Later steps need only a gradient pass: L-BFGS corrects the Hessian for its change
and for the blocks that it omits.
"""

from collections.abc import Sequence

import numpy as np

from engine.core.arrays import Floats
from engine.estimators.additive.objective import Objective, Point
from engine.estimators.additive.smoothing import Posterior
from engine.solvers.line_search import MAX_LINE_SEARCH_TRIALS, is_decrease_sufficient, reduce_step_size

_LBFGS_HISTORY_SIZE = 20


def minimize_cost(
    objective: Objective, posterior: Posterior, point: Point, tolerance: float, max_steps: int
) -> tuple[Point, bool]:
    """Minimise the loss of `objective` plus the prior penalty of `posterior`, by L-BFGS from `point`.

    The initial inverse Hessian is the posterior covariance, and each of at most `max_steps` steps has a
    backtracking line search (Nocedal and Wright, Numerical Optimization, chapter 7). Return the last point,
    and whether a further step would reduce the cost by under `tolerance` nats.
    """
    history: list[tuple[Floats, Floats]] = []
    cost, gradient = posterior.compute_cost(point), posterior.compute_cost_gradient(point)
    for step_index in range(max_steps + 1):
        step = -_multiply_inverse_hessian(posterior, history[-_LBFGS_HISTORY_SIZE:], gradient)
        predicted_decrease, step_size = -float(np.vdot(gradient, step)), 1.0
        is_converged = predicted_decrease / 2 < tolerance
        if is_converged and step_index:
            return point, True
        if step_index == max_steps:
            break
        for _ in range(MAX_LINE_SEARCH_TRIALS):
            trial_point = objective.evaluate_point(point.theta + step_size * step)
            trial_cost = posterior.compute_cost(trial_point)
            if is_decrease_sufficient(step_size, trial_cost - cost, predicted_decrease):
                break
            if is_converged:
                return point, True
            step_size = reduce_step_size(step_size, trial_cost - cost, predicted_decrease)
        else:
            break
        step, trial_gradient = step_size * step, posterior.compute_cost_gradient(trial_point)
        if np.vdot(step, trial_gradient - gradient) > 0:
            history.append((step, trial_gradient - gradient))
        point, cost, gradient = trial_point, trial_cost, trial_gradient
    return point, False


def _multiply_inverse_hessian(
    posterior: Posterior, history: Sequence[tuple[Floats, Floats]], gradient: Floats
) -> Floats:
    """Return the L-BFGS inverse Hessian times `gradient`, by the two-loop recursion.

    `history` has (step, gradient change) pairs, oldest first. The initial inverse Hessian is the covariance
    of `posterior`.
    """
    factors = []
    for step, gradient_change in reversed(history):
        factors.append(np.vdot(step, gradient) / np.vdot(step, gradient_change))
        gradient = gradient - factors[-1] * gradient_change
    product = posterior.multiply_covariance(gradient)
    for (step, gradient_change), factor in zip(history, reversed(factors), strict=True):
        product += (factor - np.vdot(gradient_change, product) / np.vdot(step, gradient_change)) * step
    return product

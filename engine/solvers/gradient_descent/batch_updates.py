"""Batch gradient descent: one step per epoch on all rows. Each generator yields (point, cost) per epoch."""

from collections.abc import Iterable, Iterator

from engine.core.arrays import Floats
from engine.solvers.gradient_descent.objective import DescentObjective

EpochIterator = Iterator[tuple[Floats, float]]

_MAX_BACKTRACKING_STEPS = 60
_RATE_GROWTH = 1.1  # increase the rate after each step, since the curvature can decrease as the fit improves


def iter_proximal_epochs(objective: DescentObjective, point: Floats, rates: Iterable[float]) -> EpochIterator:
    """Take one proximal gradient step (ISTA) per learning rate in `rates`; yield each point and its cost."""
    gradient = objective.compute_cost_and_gradient(point)[1]
    for rate in rates:
        point = objective.coordinates.take_proximal_step(point, gradient, rate)
        cost, gradient = objective.compute_cost_and_gradient(point)
        yield point, cost


def iter_accelerated_epochs(objective: DescentObjective, point: Floats) -> EpochIterator:
    """Yield (point, cost) indefinitely by accelerated proximal gradient descent with backtracking.

    This is FISTA (Beck and Teboulle, 2009), with the momentum reset whenever a step would increase the cost.
    """
    coordinates, cost, momentum_steps = objective.coordinates, objective.compute_cost(point), 0
    rate, extrapolated_point = 1 / (objective.compute_max_curvature(point) or 1), point
    while True:
        extrapolated_cost, gradient = objective.compute_cost_and_gradient(extrapolated_point)
        extrapolated_loss, trial_rate = (
            extrapolated_cost - coordinates.compute_penalty(extrapolated_point),
            rate,
        )
        for _ in range(_MAX_BACKTRACKING_STEPS):
            candidate = coordinates.take_proximal_step(extrapolated_point, gradient, trial_rate)
            candidate_cost, step = objective.compute_cost(candidate), candidate - extrapolated_point
            quadratic_bound = (
                extrapolated_loss + (gradient * step).sum() + (step * step).sum() / (2 * trial_rate)
            )
            if candidate_cost - coordinates.compute_penalty(candidate) <= quadratic_bound + 1e-12 * cost:
                break
            trial_rate /= 2
        if candidate_cost <= cost:
            momentum_steps += 1
            extrapolated_point = candidate + (momentum_steps - 1) / (momentum_steps + 2) * (candidate - point)
            point, cost, rate = candidate, candidate_cost, trial_rate * (_RATE_GROWTH if step.any() else 1)
        elif momentum_steps:
            extrapolated_point, momentum_steps = point, 0
            continue
        yield point, cost

"""The regularisation path along a descending grid of λ, computed by data passes.

Every few grid points is an anchor, warm-started from the previous anchor. The fits between two anchors start
from an interpolation, converge in one or two passes, and share those passes with the next anchor's fit.
"""

from collections.abc import Callable, Sequence

import numpy as np

from engine.core.arrays import Floats, Mask
from engine.solvers.newton.data_passes import FitCoroutine, gather_coroutines
from engine.solvers.newton.iteration import Solution, minimise_objective
from engine.solvers.newton.objective import Iterate, Objective

_MAX_LAMBDAS_BETWEEN_ANCHORS = 7
_MAX_ANCHOR_RATIO = 8.0  # between consecutive anchors' λ, unless they are adjacent on the grid


def solve_path(
    build_objective: Callable[[float], Objective],
    lambdas: Sequence[float],
    initial_iterate: Iterate,
    tolerance: float,
    on_anchor: Callable[[int], None],
) -> FitCoroutine[tuple[Floats, Mask]]:
    """Return the flat θ at the positive, descending `lambdas`, shape (λ, parameters), and which converged.

    Every few λ values, an anchor is warm-started from the previous anchor, the first from `initial_iterate`.
    The other fits start from an interpolation of two anchors. `build_objective` maps a λ to its objective,
    `tolerance` is relative to the cost, and `on_anchor` receives the index of the last solved anchor.
    """
    thetas = np.empty((len(lambdas), len(initial_iterate.theta)))
    converged_mask = np.empty(len(lambdas), np.bool_)
    previous_anchor_index, previous_solution = (
        0,
        (yield from minimise_objective(build_objective(lambdas[0]), initial_iterate, tolerance)),
    )
    thetas[0], converged_mask[0] = previous_solution.theta, previous_solution.converged
    pending_fits: dict[int, FitCoroutine[Solution]] = {}
    for anchor_index in _select_sequential_lambdas(lambdas):
        on_anchor(previous_anchor_index)
        objective = build_objective(lambdas[anchor_index])
        pending_fits[anchor_index] = minimise_objective(
            objective,
            previous_solution.iterate,
            tolerance,
            previous_solution.hessian,
            # With sparse terms, a new preconditioner costs more passes than it saves.
            previous_solution.preconditioner_statistics if objective.has_sparse_terms else None,
        )
        solutions = yield from gather_coroutines(list(pending_fits.values()))
        thetas[list(pending_fits)] = [solution.theta for solution in solutions]
        converged_mask[list(pending_fits)] = [solution.converged for solution in solutions]
        pending_fits = {}
        for index in range(previous_anchor_index + 1, anchor_index):
            fraction = np.log(lambdas[previous_anchor_index] / lambdas[index]) / np.log(
                lambdas[previous_anchor_index] / lambdas[anchor_index]
            )
            pending_fits[index] = _solve_between_anchors(
                build_objective(lambdas[index]), previous_solution, solutions[-1], fraction, tolerance
            )
        previous_anchor_index, previous_solution = anchor_index, solutions[-1]
    for index, solution in zip(
        pending_fits, (yield from gather_coroutines(list(pending_fits.values()))), strict=True
    ):
        thetas[index], converged_mask[index] = solution.theta, solution.converged
    return thetas, converged_mask


def _select_sequential_lambdas(lambdas: Sequence[float]) -> list[int]:
    """Return the indices, excluding 0, of the descending `lambdas` that are solved sequentially (anchors).

    Consecutive anchors are limited in index distance and in λ ratio, because the fits between them start from
    their interpolation. The last λ is always an anchor.
    """
    anchor_indices = [0]
    for index in range(1, len(lambdas)):
        is_max_gap_reached = index - anchor_indices[-1] > _MAX_LAMBDAS_BETWEEN_ANCHORS
        if (
            is_max_gap_reached
            or index == len(lambdas) - 1
            or lambdas[anchor_indices[-1]] > _MAX_ANCHOR_RATIO * lambdas[index + 1]
        ):
            anchor_indices.append(index)
    return anchor_indices[1:]


def _solve_between_anchors(
    objective: Objective,
    upper_solution: Solution,
    lower_solution: Solution,
    fraction: float,
    tolerance: float,
) -> FitCoroutine[Solution]:
    """Minimise `objective` to `tolerance`, warm-started from the solutions at a larger and a smaller λ.

    `fraction` is the position of its log λ between `upper_solution` (0) and `lower_solution` (1). The initial
    θ is their interpolation plus one Newton step, which needs no data pass.
    """
    upper_iterate, lower_iterate, hessian = (
        upper_solution.iterate,
        lower_solution.iterate,
        lower_solution.hessian,
    )
    initial_theta = upper_iterate.theta + fraction * (lower_iterate.theta - upper_iterate.theta)
    if hessian:
        interpolated_iterate = Iterate(
            initial_theta,
            np.nan,
            upper_iterate.gradient + fraction * (lower_iterate.gradient - upper_iterate.gradient),
        )
        initial_theta = initial_theta + hessian.compute_step(objective, interpolated_iterate)
    initial_iterate = min(
        upper_iterate, (yield from objective.evaluate_loss(initial_theta)), key=objective.compute_cost
    )
    return (
        yield from minimise_objective(
            objective, initial_iterate, tolerance, hessian, lower_solution.preconditioner_statistics
        )
    )

"""Monotone constraints on an additive model: on the sum of a variable's shape and of all its pairs.

Each table is linear in the variable between its knots, and a pair's value is a convex combination of its
values at the other variable's nodes. So the sum increases for every input if, on each interval between the
knots of all those tables, the shape's increment plus each pair's smallest increment is at least 0.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.estimators.additive.document import Axis
from engine.estimators.additive.fit import Solution
from engine.estimators.additive.objective import Objective
from engine.estimators.additive.passes import ScoreTables
from engine.solvers.line_search import MAX_LINE_SEARCH_TRIALS, is_decrease_sufficient, reduce_step_size
from engine.solvers.quadratic import minimise_quadratic

_MAX_STEPS, _MAX_CUT_ROUNDS = 50, 200
_COST_TOLERANCE = 0.01  # nats
# A violation is measured in posterior standard deviations. `remove_violations` corrects smaller ones.
_VIOLATION_TOLERANCE = 1e-3
_DUAL_RIDGE = 1e-7  # the cuts may be linearly dependent
_BARRIER_FACTOR = 100  # times the violations' norm, it exceeds the slack of any cut


@dataclass(frozen=True)
class _TermIncrements:
    """One term's signed increments over the intervals of a constrained variable, as a map of its cells."""

    term_index: int
    cells: Integers  # (intervals, nodes of the other axis): the term's cell at the interval's lower knot
    stride: int  # from that cell to the one at the next knot
    fractions: Floats  # (intervals,): the interval's fraction of the distance between those knots, signed

    def compute_increments(self, values: Floats) -> Floats:
        """Return the term's change over each interval, times the required sign, from its flat table `values`.

        The shape is (intervals, nodes of the other axis).
        """
        increments: Floats = (values[self.cells + self.stride] - values[self.cells]) * self.fractions[:, None]
        return increments


def constrain_solution(
    solution: Solution, axes: Sequence[Axis], sign_by_variable: Mapping[int, int]
) -> Solution:
    """Refit `solution` under monotonicity constraints, with its prior variances fixed.

    `sign_by_variable` maps the variables of `axes` to 1 (increasing) or -1 (decreasing). Each step projects a
    Newton step onto the constraints, in the metric of the posterior precision. If `solution` already
    satisfies them, it is returned unchanged.
    """
    objective, posterior = solution.objective, solution.posterior
    constraints = _list_constraints([term.axes for term in objective.terms], axes, sign_by_variable)
    projector = _Projector(objective, posterior.roots[0], constraints)
    theta, is_converged = projector.project_theta(solution.theta), False
    if theta is solution.theta:
        return solution
    point = objective.evaluate_point(theta)
    gradient, step_scale = posterior.compute_cost_gradient(point), 1.0
    for _ in range(_MAX_STEPS):
        cost, newton_step = posterior.compute_cost(point), -posterior.multiply_covariance(gradient)
        step = projector.project_theta(point.theta + step_scale * newton_step) - point.theta
        decrease, step_size = -float(np.vdot(gradient, step)), 1.0
        if is_converged := decrease / 2 < _COST_TOLERANCE:
            break
        for _ in range(MAX_LINE_SEARCH_TRIALS):
            trial_point = objective.evaluate_point(point.theta + step_size * step)
            cost_change = posterior.compute_cost(trial_point) - cost
            if is_decrease_sufficient(step_size, cost_change, decrease):
                point = trial_point
                break
            step_size = reduce_step_size(step_size, cost_change, decrease)
        else:
            break
        gradient_change = posterior.compute_cost_gradient(point) - gradient
        gradient = gradient + gradient_change
        # The Hessian is that of the unconstrained fit, so rescale it (Barzilai and Borwein, 1988).
        if (curvature := step_size * np.vdot(step, gradient_change)) > 0:
            step_scale = curvature / np.vdot(gradient_change, posterior.multiply_covariance(gradient_change))
    return replace(solution, theta=point.theta, losses=[*solution.losses, point.loss], converged=is_converged)


def remove_violations(
    tables: ScoreTables,
    weights: Floats,
    term_axes: Sequence[Sequence[int]],
    axes: Sequence[Axis],
    sign_by_variable: Mapping[int, int],
) -> None:
    """Correct the main effects in `tables` in place, so that every monotonicity constraint is met exactly.

    `sign_by_variable` maps a variable to 1 (increasing) or -1 (decreasing). `term_axes` has each term's
    indices into `axes`, main effects first. Each effect's mean under the cell `weights` is unchanged.
    """
    values, layout = tables.values[0], tables.layout
    for terms in _list_constraints(term_axes, axes, sign_by_variable):
        main_effect, cells = terms[0], layout.slices[terms[0].term_index]
        increments = sum(
            term.compute_increments(values[layout.slices[term.term_index]]).min(axis=1) for term in terms
        )
        violations = np.zeros(cells.stop - cells.start - 1)  # by knot: the correction to its increment
        np.maximum.at(violations, main_effect.cells[:, 0] + 1, -increments / np.abs(main_effect.fractions))
        corrections = np.append(np.cumsum(violations) * np.sign(main_effect.fractions[0]), 0)
        corrections[:-1] -= corrections @ weights[cells] / weights[cells][:-1].sum()
        values[cells] += corrections


def _list_constraints(
    term_axes: Sequence[Sequence[int]], axes: Sequence[Axis], sign_by_variable: Mapping[int, int]
) -> list[list[_TermIncrements]]:
    """Return, for each constrained variable, a `_TermIncrements` for every term that depends on it.

    `term_axes` has each term's indices into `axes`, and `sign_by_variable` the required signs. A variable
    with fewer than two knots is omitted.
    """
    constraints = []
    for variable, sign in sign_by_variable.items():
        occurrences = [
            (term_index, dimension, [axes[index] for index in indices])
            for term_index, indices in enumerate(term_axes)
            for dimension, index in enumerate(indices)
            if axes[index].variable == variable and len(axes[index].knots) > 1
        ]
        if not occurrences:
            continue
        merged_knots, terms = (
            np.unique(
                np.concatenate([table_axes[dimension].knots for _, dimension, table_axes in occurrences])
            ),
            [],
        )
        for term_index, dimension, table_axes in occurrences:
            knots = np.array(table_axes[dimension].knots)
            grid = np.arange(np.prod(shape := [axis.node_count for axis in table_axes])).reshape(shape)
            cells = np.moveaxis(grid, dimension, 0).reshape(shape[dimension], -1)
            node_indices = (knots.searchsorted(merged_knots[:-1], "right") - 1).clip(0, len(knots) - 2)
            fractions = np.diff(merged_knots.clip(knots[0], knots[-1])) / np.diff(knots)[node_indices]
            terms.append(_TermIncrements(term_index, cells[node_indices], int(cells[1, 0]), sign * fractions))
        constraints.append(terms)
    return constraints


class _Projector:
    """Projects θ onto `constraints` by cutting planes, in the metric that inverts `root`·`root`ᵀ.

    A cut is one interval's increment at one node of each pair. Active cuts persist between calls.
    """

    def __init__(
        self, objective: Objective, covariance_root: Floats, constraints: list[list[_TermIncrements]]
    ) -> None:
        """Store the `constraints` on the terms of `objective`, with no cutting planes yet.

        `covariance_root` is R such that R·Rᵀ is the posterior covariance of θ.
        """
        self._objective, self._root, self._constraints = objective, covariance_root, constraints
        # Each cut is a row a with aᵀθ ≥ 0, scaled so that its row of `_whitened_cuts`, aᵀ·root, has length 1.
        self._cuts, self._whitened_cuts = np.zeros((2, 0, len(covariance_root)))
        self._multipliers: Floats = np.zeros(0)

    def project_theta(self, theta: Floats) -> Floats:
        """Return the nearest point to `theta`, shape (1, parameters), that satisfies the constraints.

        Distance is measured by the posterior precision. Violated constraints are stored as cutting planes for
        later calls. If `theta` violates none, the same object is returned.
        """
        joint_count, projected_theta = len(self._root), theta
        for _ in range(_MAX_CUT_ROUNDS):
            if len(self._cuts):
                projected_theta = theta.copy()
                projected_theta[0, :joint_count] += self._root @ self._solve_projection_step(
                    theta[0, :joint_count]
                )
            cuts = np.vstack(
                [
                    self._cuts[:0],
                    *(self._find_violated_cuts(terms, projected_theta) for terms in self._constraints),
                ]
            )
            whitened_cuts = cuts @ self._root
            cut_norms = np.linalg.norm(whitened_cuts, axis=1, keepdims=True)
            is_violated = cuts @ projected_theta[0, :joint_count] < -_VIOLATION_TOLERANCE * cut_norms[:, 0]
            if not is_violated.any():
                break
            self._cuts = np.vstack([self._cuts, cuts[is_violated] / cut_norms[is_violated]])
            self._whitened_cuts = np.vstack(
                [self._whitened_cuts, whitened_cuts[is_violated] / cut_norms[is_violated]]
            )
        return projected_theta

    def _solve_projection_step(self, joint_theta: Floats) -> Floats:
        """Return the shortest step, in whitened coordinates, after which `joint_theta` satisfies every cut.

        `joint_theta` has the coefficients of the dense Hessian block. A cut (cutting plane) is a vector
        whose dot product with them must be non-negative. The dual quadratic program is solved from the
        previous multipliers, and cuts with a zero multiplier are dropped. An L1 penalty, which the linear
        term cancels for positive multipliers, constrains the multipliers to be non-negative.
        """
        violations, whitened_cuts = -self._cuts @ joint_theta, self._whitened_cuts
        l1 = np.full(len(violations), _BARRIER_FACTOR * (1 + np.linalg.norm(violations)))
        multipliers = minimise_quadratic(
            whitened_cuts @ whitened_cuts.T,
            violations + l1,
            l1,
            np.full(len(violations), _DUAL_RIDGE),
            np.pad(self._multipliers, (0, len(violations) - len(self._multipliers))),
        ).point
        is_active = multipliers > 0
        self._cuts, self._whitened_cuts = self._cuts[is_active], whitened_cuts[is_active]
        self._multipliers = multipliers[is_active]
        return self._multipliers @ self._whitened_cuts

    def _find_violated_cuts(self, terms: Sequence[_TermIncrements], theta: Floats) -> Floats:
        """Return a cutting plane for each knot interval where the sum of `terms` is not monotone at `theta`.

        Each is the interval's most violated constraint: a vector whose dot product with the coefficients must
        be non-negative. The shape is (constraints, parameters).
        """
        objective = self._objective
        increments = [
            term.compute_increments(
                objective.terms[term.term_index].expand_coefficients(
                    theta[:, objective.slices[term.term_index]]
                )[0]
            )
            for term in terms
        ]
        interval_indices = np.flatnonzero(
            sum(increments_by_node.min(axis=1) for increments_by_node in increments) < 0
        )
        cuts, cut_indices = (
            np.zeros((len(interval_indices), len(self._root))),
            np.arange(len(interval_indices)),
        )
        for term, increments_by_node in zip(terms, increments, strict=True) if len(interval_indices) else ():
            prior_term, cells = (
                objective.terms[term.term_index],
                term.cells[interval_indices, increments_by_node[interval_indices].argmin(axis=1)],
            )
            contrasts = np.zeros((len(interval_indices), prior_term.cell_count))
            contrasts[cut_indices, cells] = -term.fractions[interval_indices]
            contrasts[cut_indices, cells + term.stride] = term.fractions[interval_indices]
            cuts[:, objective.slices[term.term_index]] = prior_term.project_cells(contrasts)
        return cuts

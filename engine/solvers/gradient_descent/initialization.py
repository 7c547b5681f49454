"""Setup of one gradient descent run: its coordinate system, initial point and update rule."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from engine.core.arrays import Floats, Mask
from engine.core.errors import EngineError
from engine.data.design_matrix import FoldIds
from engine.solvers.base import Penalty, Problem
from engine.solvers.gradient_descent import batch_updates
from engine.solvers.gradient_descent.batch_updates import EpochIterator
from engine.solvers.gradient_descent.objective import (
    CoordinateSystem,
    DescentObjective,
    LeastSquaresObjective,
)
from engine.solvers.gradient_descent.stochastic_updates import StochasticUpdater
from engine.solvers.moments import Moments, ScatterMoments
from engine.solvers.standardization import Standardization
from engine.solvers.target_summary import TargetSummary
from engine.spec.linear import SolverSpec

# Each schedule returns the multiplier of the learning rate for a zero-based epoch.
SCHEDULES: Mapping[str, Callable[[int, int], float]] = {
    "constant": lambda epoch, max_epochs: 1.0,
    "inverse_time": lambda epoch, max_epochs: 1 / (1 + epoch),
    "inverse_sqrt": lambda epoch, max_epochs: 1 / math.sqrt(1 + epoch),
    "exponential": lambda epoch, max_epochs: math.pow(0.01, epoch / max_epochs),
    "cosine": lambda epoch, max_epochs: (1 + math.cos(math.pi * epoch / max_epochs)) / 2,
}
_RANDOM_INIT_STD = 0.01  # the standard deviation of each term's contribution to the initial score


class DescentSetup:
    """The objective, initial point and update rule for one training set and penalty."""

    def __init__(
        self,
        problem: Problem,
        spec: SolverSpec,
        fold_ids: FoldIds,
        penalty: Penalty,
        moments: Moments,
        target_summary: TargetSummary,
        is_fixed: Mask,
    ) -> None:
        """Build the objective and initial point for `problem` with `penalty` on the rows in `fold_ids`.

        `spec` has the solver's options, and `moments` the means and variances of those rows. `target_summary`
        determines the null model. The coefficients of the terms in the mask `is_fixed` stay at 0.
        """
        self._problem, self._spec = problem, spec
        scaling, family = Standardization.from_moments(problem, moments), problem.family
        mean_score = target_summary.compute_null_score(fold_ids)
        self._curvature = float(
            family.compute_fisher_information(
                mean_score[None] if family.has_score_per_class else mean_score
            ).max()
        )
        coordinates = _make_coordinate_system(
            problem, spec, scaling, is_fixed | scaling.is_constant, penalty, self._curvature
        )
        self.objective = (
            LeastSquaresObjective(problem, fold_ids, coordinates, moments)
            if family.is_least_squares and isinstance(moments, ScatterMoments)
            else DescentObjective(problem, fold_ids, coordinates, scaling.total_weight, scaling.centres)
        )
        # An approximation of the intercept-only fit.
        self.null_point = np.zeros((problem.output_count, len(coordinates.multipliers)))
        self.null_point[:, 0] = (
            mean_score
            - target_summary.compute_mean_offset(fold_ids)
            - family.has_score_per_class * mean_score.mean()
        ) * problem.has_intercept
        self.initial_point = self._make_initial_point(scaling)
        batch_size = 1 if spec.kind == "sgd" else spec.batch_size
        self._stochastic = StochasticUpdater(self.objective, batch_size) if batch_size else None

    def iter_epochs(self, rate: float | None, max_epochs: int) -> EpochIterator:
        """Iterate over (point, cost) per epoch, at the scheduled learning `rate` (None: adaptive)."""
        rng = np.random.default_rng(self._problem.seed)
        if rate is None:
            # Start at the null intercept: far from it, the curvature is a poor estimate of the stable rate.
            point = self.initial_point.copy()
            point[:, 0] = self.null_point[:, 0]
            if self._stochastic:
                return self._stochastic.iter_adaptive_epochs(point, self._curvature, max_epochs, rng)
            return batch_updates.iter_accelerated_epochs(self.objective, point)
        schedule = SCHEDULES[self._spec.schedule or "constant"]
        rates = (rate * schedule(epoch, max_epochs) for epoch in range(max_epochs))
        if self._stochastic:
            return self._stochastic.iter_scheduled_epochs(self.initial_point, rates, rng)
        return batch_updates.iter_proximal_epochs(self.objective, self.initial_point, rates)

    def estimate_stable_rate(self) -> float:
        """Estimate a learning rate that does not diverge, from the curvature at the intercept-only model."""
        if self._stochastic:
            return self._stochastic.estimate_stable_rate(self.null_point, self._curvature)
        return 1 / (self.objective.compute_max_curvature(self.null_point) or 1)

    def to_theta(self, point: Floats) -> Floats:
        """Convert the iterate `point` to original-unit coefficients, shape (1 + terms, outputs)."""
        return np.ascontiguousarray(self.objective.coordinates.to_coefficients(point).T)

    def _make_initial_point(self, scaling: Standardization) -> Floats:
        """Return the initial coefficients in descent coordinates, shape (outputs, 1 + terms).

        They are zeros, or the intercept-only fit if the link requires positive scores. With `init: random`, a
        normal perturbation is added, scaled by the terms' magnitudes in `scaling`. Raise `invalid_solver` if
        the link requires positive scores and there is no intercept.
        """
        problem, coordinates = self._problem, self.objective.coordinates
        point = np.zeros_like(self.null_point)
        if problem.family.loss_functions.requires_positive_scores:
            if not problem.has_intercept:
                raise EngineError(
                    "invalid_solver",
                    f"The {problem.family.link.name} link requires positive scores, so gradient descent has "
                    "no feasible initial point without an intercept. Use the solver `newton`.",
                )
            point = self.null_point.copy()
        if self._spec.init == "random":
            mean_squares = np.append(1, scaling.variances + (scaling.means - coordinates.origin[1:]) ** 2)
            magnitudes = np.sqrt(mean_squares) * coordinates.multipliers
            perturbation = np.random.default_rng([problem.seed, 1]).normal(0, _RANDOM_INIT_STD, point.shape)
            point += perturbation * (abs(point[0, 0]) or 1) / np.where(magnitudes > 0, magnitudes, np.inf)
        return point


def _make_coordinate_system(
    problem: Problem,
    spec: SolverSpec,
    scaling: Standardization,
    is_fixed: Mask,
    penalty: Penalty,
    curvature: float,
) -> CoordinateSystem:
    """Return the origin, scale and penalty of each coordinate in which gradient descent runs.

    A numeric `learning_rate` applies to the terms as `standardize` scales them. With `auto`, the terms are
    scaled to equalise the diagonal of the penalised cost's Hessian (Jacobi preconditioning). The terms in the
    mask `is_fixed` stay at 0. `curvature` is the loss's second derivative at the mean target.
    """
    if spec.learning_rate == "auto":
        origin = scaling.means if spec.kind == "batch_gd" else scaling.centres
        mean_squares = scaling.variances + (scaling.means - origin) ** 2
        magnitudes = np.sqrt(mean_squares + penalty.l2 * scaling.scales**2 / curvature)
    else:
        origin, magnitudes = scaling.centres * (problem.terms.is_scaled & problem.standardize), scaling.scales
    multipliers = 1 / np.where(is_fixed, np.inf, magnitudes)
    beta_multipliers = np.append(0, multipliers * scaling.scales)
    return CoordinateSystem(
        np.append(0, origin),
        np.append(problem.has_intercept, multipliers),
        penalty.l1 * beta_multipliers,
        penalty.l2 * beta_multipliers**2,
    )

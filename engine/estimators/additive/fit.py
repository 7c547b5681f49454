"""The fit of an additive model to one training set: shapes first, then rounds of pairs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from engine.core.arrays import Floats
from engine.estimators.additive.axes import AxisSet
from engine.estimators.additive.link_choice import (
    LinkCandidate,
    has_out_of_range_predictions,
    is_log_link_better,
)
from engine.estimators.additive.minimizer import minimize_cost
from engine.estimators.additive.objective import Hessian, Objective, Point
from engine.estimators.additive.pair_search import PairSearch, ResidualState, VariablePair
from engine.estimators.additive.priors import COMPONENT_COUNT, Term, build_levels_term, build_main_effect_term
from engine.estimators.additive.smoothing import Posterior, update_smoothing
from engine.estimators.additive.training_set import TrainingSet
from engine.features.encoder import Encoder
from engine.glm.families import make_family
from engine.glm.family import Family

MAX_JOINT_PARAMETERS = 1_200
# Before the final stage, a fit is needed only for its smoothing and its residuals.
_MAX_INTERMEDIATE_PARAMETERS = 500
# A category joins the full Hessian if it is small, or within both of the other limits on its levels.
_SMALL_LEVEL_COUNT = 32
_MAX_JOINT_LEVELS, _MAX_TOTAL_JOINT_LEVELS = 150, 700
# A direction is fitted if its prior variance times its information exceeds this.
_MIN_INFORMATION = 0.2
_PAIR_ROUNDS = 3
# Updates of the smoothing per iteration. A new pair starts from an estimate, so its round needs fewer.
_UPDATE_COUNT, _PAIR_UPDATE_COUNT = 3, 1
_MAX_ITERATIONS = 8
# An iteration that reduces the loss by more than this fraction has changed the Hessian and the dispersion.
_STABLE_LOSS_FRACTION = 0.05
_INTERMEDIATE_TOLERANCE, _FINAL_TOLERANCE = 2.0, 0.01  # nats
_TOLERANCE_ROW_COUNT = 20_000  # above this, the tolerances grow in proportion to the rows, like the cost
_MAX_INTERMEDIATE_STEPS, _MAX_FINAL_STEPS = 5, 200
_MIN_DISPERSION_FRACTION = 1e-9  # of the null model's


@dataclass(frozen=True)
class Solution:
    """The terms of a finished fit, with their coefficients and posterior."""

    objective: Objective
    theta: Floats
    posterior: Posterior
    information: float  # of a direction with variance 1: the total curvature over the dispersion
    losses: list[float]  # the total weighted loss at the start, and after each iteration
    converged: bool


def fit_terms(
    training_set: TrainingSet,
    encoder: Encoder,
    axis_set: AxisSet,
    null_intercepts: Floats,
    pairs: int | Sequence[VariablePair],
    on_iteration: Callable[[Sequence[float]], None],
    is_link_auto: bool,
) -> Solution:
    """Fit a main effect for each variable of `encoder`, then pairwise interactions, to `training_set`.

    The terms are on the axes of `axis_set`, and the fit starts from `null_intercepts`, shape (outputs,).
    `pairs` lists the variable pairs, or is the maximum number to select. `on_iteration` receives the loss
    history after each iteration. With `is_link_auto`, `training_set` is a least squares problem, and the log
    link replaces the identity if it fits significantly better.
    """

    def fit_main_effects(family: Family, intercepts: Floats) -> _Fit:
        """Fit only the one-variable terms under `family`, starting from the null model's `intercepts`."""
        main_effects_fit = _Fit(replace(training_set, family=family), intercepts, on_iteration)
        main_effects_fit.add_main_effects(
            _build_main_effect_terms(encoder, axis_set, training_set.masses, main_effects_fit.point)
        )
        return main_effects_fit

    fit = fit_main_effects(training_set.family, null_intercepts)
    if is_link_auto and has_out_of_range_predictions(
        training_set, identity_candidate := fit.build_link_candidate()
    ):
        log_fit = fit_main_effects(make_family("gaussian", "log"), np.log(null_intercepts))
        if is_log_link_better(training_set, identity_candidate, log_fit.build_link_candidate()):
            fit = log_fit
    search = PairSearch(fit.training_set, encoder, axis_set)
    if not isinstance(pairs, int):
        fit.add_pairs(search.build_pairs(fit.get_residual_state(), pairs))
        return fit.compute_solution()
    selected_pairs: dict[VariablePair, Term] = {}
    for remaining_rounds in range(min(_PAIR_ROUNDS, pairs), 0, -1):
        max_pair_count = -((len(selected_pairs) - pairs) // remaining_rounds)
        variable_indices = [axis_set.axes[axis].variable for axis in fit.rank_main_effect_axes()]
        new_pairs = search.select_pairs(
            fit.get_residual_state(), variable_indices, selected_pairs, max_pair_count
        )
        if not new_pairs:
            break
        selected_pairs |= new_pairs
        fit.add_pairs(list(new_pairs.values()))
    return fit.compute_solution()


def _build_main_effect_terms(
    encoder: Encoder, axis_set: AxisSet, masses: Sequence[Floats], null_point: Point
) -> list[Term]:
    """Return an unfitted one-variable term for each variable of `encoder` that is not constant.

    `masses` has the fraction of the training weight at each knot or level, for each axis of `axis_set`. The
    initial prior variance is proportional to the loss of `null_point`, the intercept-only fit.
    """
    axes, output_count = axis_set.axes, len(null_point.theta)
    prior_variance = null_point.loss / null_point.curvature / max(len(axis_set.shapes), 4)
    terms_by_axis, joint_level_count = {}, 0
    for index in sorted(axis_set.shapes, key=lambda index: len(masses[index])):
        axis, node_count = axes[index], len(masses[index])
        is_high_cardinality = not axis.knots and node_count > _SMALL_LEVEL_COUNT
        joint_level_count += node_count * is_high_cardinality
        if is_high_cardinality and (
            node_count > _MAX_JOINT_LEVELS or joint_level_count > _MAX_TOTAL_JOINT_LEVELS
        ):
            terms_by_axis[index] = build_levels_term(index, node_count, prior_variance, output_count)
        else:
            variable = axis.get_variable(encoder)
            terms_by_axis[index] = build_main_effect_term(
                index, axis, variable, masses[index], prior_variance, output_count
            )
    return [
        terms_by_axis[index]
        for index in axis_set.shapes
        if terms_by_axis[index].spectra.size and prior_variance > 0
    ]


class _Fit:
    """The state of a fit, which alternates updates of the smoothing with Newton steps."""

    def __init__(
        self,
        training_set: TrainingSet,
        null_intercepts: Floats,
        on_iteration: Callable[[Sequence[float]], None],
    ) -> None:
        """Initialise an intercept-only fit to `training_set`, at `null_intercepts` of shape (outputs,).

        `on_iteration` is called with the loss history after each iteration.
        """
        self.training_set, self._on_iteration = training_set, on_iteration
        self._objective = Objective(training_set, [])
        if len(null_intercepts) > 1:  # every step is centred over the classes too
            null_intercepts = null_intercepts - null_intercepts.mean()
        self.point = self._objective.evaluate_point(null_intercepts[:, None])
        self._variances = np.zeros((0, COMPONENT_COUNT))
        self._dispersion = self.point.dispersion or 1.0
        self._min_dispersion = _MIN_DISPERSION_FRACTION * self._dispersion
        self._degrees_of_freedom, self._losses = 1.0, [self.point.loss]
        self._hessian: Hessian | None = None

    def add_main_effects(self, terms: Sequence[Term]) -> None:
        """Add the one-variable `terms` to the model, and refit until the loss is stable."""
        self._select_basis_functions(terms, _MAX_INTERMEDIATE_PARAMETERS)
        if self.training_set.is_hessian_sampled:
            # The updates start near the optimum, so one iteration replaces two, with fewer passes.
            self._run_iteration(2 * _UPDATE_COUNT, _INTERMEDIATE_TOLERANCE, _MAX_INTERMEDIATE_STEPS)
            return
        for _ in range(_MAX_ITERATIONS):
            self._run_iteration(_UPDATE_COUNT, _INTERMEDIATE_TOLERANCE, _MAX_INTERMEDIATE_STEPS)
            if self._is_loss_stable():
                return
            self._select_basis_functions([], _MAX_INTERMEDIATE_PARAMETERS)

    def add_pairs(self, pairs: Sequence[Term]) -> None:
        """Add the pairwise interaction terms `pairs` to the model, and refit for one iteration."""
        self._select_basis_functions(pairs, _MAX_INTERMEDIATE_PARAMETERS)
        self._run_iteration(_PAIR_UPDATE_COUNT, _INTERMEDIATE_TOLERANCE, _MAX_INTERMEDIATE_STEPS)

    def compute_solution(self) -> Solution:
        """Iterate at `_FINAL_TOLERANCE` until the loss is stable, and return the `Solution`."""
        self._select_basis_functions([], MAX_JOINT_PARAMETERS)
        for _ in range(_MAX_ITERATIONS):
            posterior, has_converged = self._run_iteration(_UPDATE_COUNT, _FINAL_TOLERANCE, _MAX_FINAL_STEPS)
            if self._is_loss_stable():
                break
            if not self.training_set.family.is_least_squares:
                self._hessian = None
        terms = self._objective.unpack_terms(self.point.theta, self._variances)
        return Solution(
            Objective(self.training_set, terms),
            self.point.theta,
            posterior,
            self.point.curvature / self._dispersion,
            self._losses,
            has_converged,
        )

    def get_residual_state(self) -> ResidualState:
        """Return the current fit's lookup tables, dispersion and Fisher information, for `PairSearch`."""
        tables = self._objective.build_tables(self.point.theta)
        return ResidualState(tables, self._dispersion, self.point.curvature / self._dispersion)

    def build_link_candidate(self) -> LinkCandidate:
        """Return the current fit's lookup tables, loss and degrees of freedom, to compare link functions."""
        tables = self._objective.build_tables(self.point.theta)
        return LinkCandidate(tables, self.point.loss, self._degrees_of_freedom)

    def rank_main_effect_axes(self) -> list[int]:
        """Return the axis index of each one-variable term, by descending sum of squared coefficients."""
        sums_of_squares = {
            term.axes[0]: float((self.point.theta[:, coefficient_slice] ** 2).sum())
            for term, coefficient_slice in zip(self._objective.terms, self._objective.slices, strict=True)
            if term.kind != "pair"
        }
        return sorted(sums_of_squares, key=lambda axis: -sums_of_squares[axis])

    def _is_loss_stable(self) -> bool:
        """Return whether the last iteration's decrease in the loss is negligible.

        The threshold is `_STABLE_LOSS_FRACTION` of the previous loss, plus the dispersion (one nat).
        """
        previous_loss, current_loss = self._losses[-2:]
        return previous_loss - current_loss <= _STABLE_LOSS_FRACTION * previous_loss + self._dispersion

    def _select_basis_functions(self, new_terms: Sequence[Term], max_parameters: int) -> None:
        """Add `new_terms` to the model, and choose which basis functions (directions) of each term to fit.

        A direction is fitted if its prior variance times its Fisher information exceeds `_MIN_INFORMATION`.
        The threshold rises so that about `max_parameters` are fitted, or fewer with several outputs. Every
        term retains at least one direction.
        """
        terms = [*self._objective.unpack_terms(self.point.theta, self._variances), *new_terms]
        # The null model's residuals yield imprecise ratios, which don't justify a pass over a large table.
        if self._objective.terms or not self.training_set.is_hessian_sampled:
            terms = self._objective.attach_noise_ratios(self.point, terms)
        joint_variances = np.concatenate(
            [[], *(term.prior_variances for term in terms if term.kind != "levels")]
        )
        threshold = _MIN_INFORMATION * self._dispersion / self.point.curvature
        max_direction_count = int(max_parameters / len(self.point.theta) ** (1 / 3))
        if len(joint_variances) > max_direction_count:
            threshold = max(
                threshold, np.partition(joint_variances, -max_direction_count - 1)[-max_direction_count - 1]
            )
        for index, term in enumerate(terms):
            if term.kind != "levels":
                is_active = term.prior_variances > threshold
                is_active[term.prior_variances.argmax()] = True
                terms[index] = term.replace_active_directions(np.flatnonzero(is_active))
        self._objective, self._hessian = Objective(self.training_set, terms), None
        self._variances = np.array([term.variances for term in self._objective.terms]).reshape(
            -1, COMPONENT_COUNT
        )
        self.point = self._objective.evaluate_point(self._objective.pack_theta(self.point.theta[:, 0]))

    def _run_iteration(self, update_count: int, tolerance: float, max_steps: int) -> tuple[Posterior, bool]:
        """Update the prior variances `update_count` times, refit the coefficients, and record the loss.

        The refit stops at a predicted decrease below `tolerance` nats, or after `max_steps` steps. Return the
        posterior, and whether the refit converged.
        """
        self._hessian = self._hessian or self._objective.compute_hessian(self.point)
        if self.training_set.is_hessian_sampled:
            # The updates predict θ by a Newton step, and would fit a long step's sampling error as roughness.
            self._update_estimates(self._hessian, 0, _INTERMEDIATE_TOLERANCE, _MAX_INTERMEDIATE_STEPS)
        posterior, has_converged = self._update_estimates(self._hessian, update_count, tolerance, max_steps)
        self._losses.append(self.point.loss)
        self._on_iteration(self._losses)
        return posterior, has_converged

    def _update_estimates(
        self, hessian: Hessian, update_count: int, tolerance: float, max_steps: int
    ) -> tuple[Posterior, bool]:
        """Update the prior variances `update_count` times with `hessian`, then minimise the cost over θ.

        The minimisation takes at most `max_steps` steps. Its `tolerance` is in nats, and grows with the row
        count above `_TOLERANCE_ROW_COUNT`. Return the posterior, and whether the minimisation converged.
        """
        self._variances, posterior = update_smoothing(
            self._objective,
            self.point,
            hessian,
            self._variances,
            self._degrees_of_freedom,
            self._min_dispersion,
            update_count,
        )
        tolerance *= max(self.training_set.row_count / _TOLERANCE_ROW_COUNT, 1)
        self.point, has_converged = minimize_cost(
            self._objective, posterior, self.point, tolerance, max_steps
        )
        self._dispersion, self._degrees_of_freedom = posterior.dispersion, posterior.degrees_of_freedom.sum()
        return posterior, has_converged

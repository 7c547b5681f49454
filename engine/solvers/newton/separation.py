"""The directions in which an unpenalised θ diverges by separation, and finite estimates along them.

Moving θ along such a direction changes only the scores of saturated rows, which are predicted perfectly.
A prior on those directions alone therefore leaves every other estimate at its maximum likelihood value.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy.linalg import eigh

from engine.core.arrays import Floats
from engine.solvers.newton.data_passes import await_request, run_coroutine
from engine.solvers.newton.iteration import MAX_ITERATIONS, Solution
from engine.solvers.newton.objective import Objective
from engine.solvers.newton.pass_requests import HessianRequest, Weighting
from engine.solvers.newton.problem import NewtonProblem

# A row is saturated when its Fisher information is below this fraction of the null model's. A fit stops
# with about 1e-12 of J remaining, so in a tall table a single saturated row may retain a larger fraction.
_SATURATION_FRACTION = 1e-7
_SATURATION_FRACTION_PER_ROW = 1e-11
_MAX_NULL_EIGENVALUE = 1e-11  # the rounding error of a zero eigenvalue of the normalised Gram matrix
MIN_NULL_COMPONENT = 1e-5  # a smaller component of a unit null vector counts as 0
# The prior's SD on the link scale, for an indicator or for two SDs of a number. It is weakly informative.
_PRIOR_SD = 2.5
_TOLERANCE = 1e-13  # on the predicted decrease, as a fraction of the cost


def compute_saturation_threshold(newton_problem: NewtonProblem, objective: Objective) -> float:
    """Return the Fisher information below which a row counts as saturated (predicted perfectly).

    It is a small fraction of the null model's Fisher information on the training rows of `objective`.
    """
    problem = newton_problem.problem
    null_score = newton_problem.target_summary.compute_null_score(objective.fold_ids)
    return float(problem.family.compute_fisher_information(null_score).min()) * min(
        max(_SATURATION_FRACTION, _SATURATION_FRACTION_PER_ROW * problem.row_count), 1e-3
    )


def get_column_variances(newton_problem: NewtonProblem, objective: Objective) -> Floats:
    """Return the variance of the column of each free entry of flat θ, with 1 for an intercept."""
    variances = np.append(1, newton_problem.get_scaling(objective.fold_ids).variances)
    return np.tile(variances, newton_problem.problem.output_count)[objective.free_mask]


def find_separating_directions(
    newton_problem: NewtonProblem, objective: Objective, flat_theta: Floats
) -> Floats:
    """Return a basis of the directions in which `flat_theta` diverges, shape (directions, parameters).

    They span the null space of the Hessian of `objective` over the rows that are not predicted perfectly.
    """
    threshold = compute_saturation_threshold(newton_problem, objective)
    gram = _compute_hessian(newton_problem, objective, flat_theta, "unsaturated", threshold)
    sums_of_squares = get_column_variances(newton_problem, objective) * objective.total_weight
    # A term with a prior is constrained by it, so it is in no null vector.
    gram[np.diag_indices_from(gram)] += (objective.l2[objective.free_mask] > 0) * sums_of_squares
    column_norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), sums_of_squares))
    null_vectors = eigh(
        gram / column_norms / column_norms[:, None], subset_by_value=(-np.inf, _MAX_NULL_EIGENVALUE)
    )[1].T
    directions = np.zeros((len(null_vectors), len(flat_theta)))
    directions[:, objective.free_mask] = (
        null_vectors * (np.abs(null_vectors) > MIN_NULL_COMPONENT) / column_norms
    )
    return directions


def shrink_separated_terms(
    newton_problem: NewtonProblem, objective: Objective, solution: Solution
) -> tuple[Solution, int]:
    """Return `solution` with finite estimates for separated terms, and the number of shrunk directions.

    Along each direction in which θ diverges under `objective`, θ is set to the posterior mode under a
    Gaussian prior. The prior is centred where the perfectly predicted rows' scores are nearest to the null
    model's score.
    """
    directions = find_separating_directions(newton_problem, objective, solution.theta)
    if not len(directions):
        return solution, 0
    is_free, fold_ids = objective.free_mask, objective.fold_ids
    free_directions = directions[:, is_free]
    projected_gram = free_directions @ _compute_hessian(
        newton_problem, objective, solution.theta, "unsaturated"
    )
    displacement = (newton_problem.build_null_theta(fold_ids) - solution.theta)[is_free]
    prior_mean = (
        solution.theta
        + np.linalg.solve(projected_gram @ free_directions.T, projected_gram @ displacement) @ directions
    )
    precision = _build_prior_precision(newton_problem, objective, directions, solution.iterate.loss)

    def evaluate_posterior(coordinates: Floats) -> tuple[float, Floats]:
        """Return the negative log posterior and its gradient at `coordinates` along the directions."""
        iterate = run_coroutine(
            newton_problem.shards, objective.evaluate_loss(prior_mean + coordinates @ directions)
        )
        prior_gradient = precision @ coordinates
        return iterate.loss + float(
            coordinates @ prior_gradient
        ) / 2, directions @ iterate.gradient + prior_gradient

    coordinates = np.zeros(len(directions))
    cost, gradient = evaluate_posterior(coordinates)
    has_converged = False
    for _ in range(MAX_ITERATIONS):
        information = _compute_hessian(
            newton_problem, objective, prior_mean + coordinates @ directions, "expected"
        )
        hessian = free_directions @ information @ free_directions.T / objective.total_weight + precision
        step = -np.linalg.solve(hessian, gradient)
        if has_converged := bool(-gradient @ step <= _TOLERANCE * cost):
            break
        # The loop terminates: a sufficiently small `step` leaves `coordinates` unchanged.
        while (trial_evaluation := evaluate_posterior(coordinates + step))[0] > cost:
            step /= 2
        coordinates, (cost, gradient) = coordinates + step, trial_evaluation
    return replace(solution, theta=prior_mean + coordinates @ directions, converged=has_converged), len(
        directions
    )


def _build_prior_precision(
    newton_problem: NewtonProblem, objective: Objective, directions: Floats, mean_loss: float
) -> Floats:
    """Return the precision matrix of a weak Gaussian prior on the coordinates along `directions`.

    `directions` has one diverging direction of θ per row. The precision is on the scale of the mean loss of
    `objective`, whose value `mean_loss` estimates the dispersion if the family has one.
    Coefficient changes are centred over a category's levels and over the classes, so that the prior
    does not depend on the reference level or class.
    """
    problem, scaling = newton_problem.problem, newton_problem.get_scaling(objective.fold_ids)
    is_indicator = ~problem.terms.is_scaled | np.isclose(
        scaling.variances, scaling.means * (1 - scaling.means), atol=0
    )
    scales = np.append(0, np.where(is_indicator, 1, 2 * np.sqrt(scaling.variances)))
    scaled_directions = directions.reshape(len(directions), problem.output_count, -1) * scales
    if problem.family.has_score_per_class:
        scaled_directions -= scaled_directions.mean(axis=1, keepdims=True)
    flat_directions = scaled_directions.reshape(len(directions), -1)
    products = flat_directions @ flat_directions.T
    for group_start, group_stop in pairwise(objective.group_starts.tolist()):
        group_sums = scaled_directions[..., group_start:group_stop].sum(axis=2)
        products -= group_sums @ group_sums.T / (group_stop - group_start + 1)
    # The mean deviance estimates the dispersion. The loss is the log-likelihood times the dispersion.
    dispersion_per_weight = (
        2 * mean_loss / problem.row_count
        if problem.family.has_estimated_dispersion
        else 1 / objective.total_weight
    )
    precision: Floats = products * dispersion_per_weight / _PRIOR_SD**2
    return precision


def _compute_hessian(
    newton_problem: NewtonProblem,
    objective: Objective,
    flat_theta: Floats,
    weighting: Weighting,
    saturation_threshold: float = 0.0,
) -> Floats:
    """Return the Hessian of the summed loss at `flat_theta`, over the free entries of `objective`.

    `weighting` selects each row's curvature: the observed or expected information, or for `unsaturated` 1,
    with 0 for a perfectly predicted row whose Fisher information is below `saturation_threshold`.
    """
    indices = np.flatnonzero(objective.free_mask)
    request = HessianRequest(objective.fold_ids, flat_theta, indices, weighting, saturation_threshold)
    return run_coroutine(newton_problem.shards, await_request(request))

"""The covariance of an unpenalised fit, and the detection of coefficients that diverge by separation."""

import numpy as np

from engine.core.arrays import Floats, Mask
from engine.solvers.cholesky import compute_damped_cholesky
from engine.solvers.newton.data_passes import await_request, run_coroutine
from engine.solvers.newton.objective import Objective
from engine.solvers.newton.pass_requests import HessianRequest
from engine.solvers.newton.problem import NewtonProblem
from engine.solvers.newton.separation import (
    MIN_NULL_COMPONENT,
    compute_saturation_threshold,
    find_separating_directions,
    get_column_variances,
)
from engine.solvers.rank import invert_from_cholesky


def compute_covariance(
    newton_problem: NewtonProblem, objective: Objective, flat_theta: Floats
) -> tuple[Floats, Mask]:
    """Return the covariance of the coefficients `flat_theta` at dispersion 1, and the separated terms' mask.

    The covariance is the inverse Fisher information in data units, with NaN for fixed or separated entries.
    Its order is that of the raveled θ of shape (1 + terms, outputs). A prior's precisions are added to the
    information.
    """
    problem, indices = newton_problem.problem, np.flatnonzero(objective.free_mask)
    covariance = np.zeros((len(flat_theta), len(flat_theta)))
    is_separated: Mask = np.zeros(len(flat_theta), np.bool_)
    if len(indices):
        information = run_coroutine(
            newton_problem.shards,
            await_request(HessianRequest(objective.fold_ids, flat_theta, indices, "expected")),
        )
        inverse = invert_from_cholesky(
            compute_damped_cholesky(information, objective.l2[indices] * objective.total_weight)
        )
        covariance[np.ix_(indices, indices)] = inverse
        if not problem.family.is_least_squares:
            is_separated = _find_separated_coefficients(
                newton_problem, objective, flat_theta, inverse.diagonal()
            )
    # Convert the rows and then the columns from the flat centred form to the order and units of θ.
    for _ in range(2):
        covariance = newton_problem.unflatten_theta(covariance).reshape(len(flat_theta), -1).T
    is_separated = is_separated.reshape(problem.output_count, -1).T
    is_undefined = (is_separated | ~objective.free_mask.reshape(problem.output_count, -1).T).ravel()
    covariance[is_undefined] = covariance[:, is_undefined] = np.nan
    return covariance, np.asarray(is_separated[1:].any(axis=1))


def _find_separated_coefficients(
    newton_problem: NewtonProblem, objective: Objective, flat_theta: Floats, variances: Floats
) -> Mask:
    """Return a mask of the coefficients in `flat_theta` that diverge because of separation.

    They are in the null space of the Hessian of `objective` over the rows that are not predicted perfectly.
    `variances` is the diagonal of the inverse Fisher information over the free entries.
    """
    is_separated = np.zeros(len(flat_theta), np.bool_)
    threshold = compute_saturation_threshold(newton_problem, objective)
    column_variances = get_column_variances(newton_problem, objective)
    # A direction constrained only by n saturated rows has variance ≥ 1 / (n·threshold). Most fits have none.
    if (variances * column_variances).sum() * objective.total_weight * threshold < 1e-2:
        return is_separated
    directions = find_separating_directions(newton_problem, objective, flat_theta).reshape(
        -1, newton_problem.problem.output_count, newton_problem.column_count
    )
    is_nonzero = directions != 0
    summands = directions * np.append(1, -newton_problem.centres)  # their sum is the intercept in data units
    is_nonzero[..., 0] = np.abs(summands.sum(axis=2)) > MIN_NULL_COMPONENT * np.abs(summands).sum(axis=2)
    is_separated |= is_nonzero.any(axis=0).ravel()
    return is_separated

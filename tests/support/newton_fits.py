"""Helpers that fit a sample with `NewtonSolver`, and measure the fit's optimality."""

import numpy as np
import pytest

from engine.glm.families import make_family
from engine.solvers.base import Penalty
from engine.solvers.newton.solver import NewtonSolver
from tests.support.glm import FAMILIES_BY_ID

ALL_FOLDS = (0,)
PENALTIES = [Penalty(), Penalty(0.02, 0), Penalty(0.02, 0.5), Penalty(0.02, 1)]
LOGISTIC, POISSON, MULTINOMIAL = map(make_family, ("binomial", "poisson", "multinomial"))
parametrize_families = pytest.mark.parametrize("family", FAMILIES_BY_ID.values(), ids=FAMILIES_BY_ID)


def fit_sample(sample, penalty=PENALTIES[0], **options):
    """Return the `NewtonSolver` fit of `sample` with `penalty`. `options` are passed to `to_problem`."""
    return NewtonSolver(sample.to_problem(**options)).fit(ALL_FOLDS, penalty)


def compute_kkt_violation(sample, theta, penalty, has_intercept=True):
    """Return the largest violation of the KKT optimality conditions by the coefficients `theta`.

    The objective is `sample`'s weighted mean loss plus `penalty` on standardised coefficients. The
    intercept's gradient is included only if `has_intercept`.
    """
    matrix, dense_count = sample.full_matrix, sample.x.shape[1]
    weights = np.ones(len(matrix)) if sample.weights is None else sample.weights
    scales = np.ones((matrix.shape[1], 1))
    scales[1 : 1 + dense_count, 0] = np.sqrt(
        np.atleast_2d(np.cov(sample.x.T, aweights=weights, bias=True)).diagonal()
    )
    residuals = sample.family.compute_gradient(sample.y, sample.compute_scores(theta)).reshape(
        len(matrix), -1
    )
    gradient, beta = (matrix.T * weights) @ residuals / weights.sum() / scales, theta * scales
    smooth_gradient, is_nonzero = gradient[1:] + penalty.l2 * beta[1:], beta[1:] != 0
    violations = np.where(
        is_nonzero,
        np.abs(smooth_gradient + penalty.l1 * np.sign(beta[1:])),
        np.abs(smooth_gradient) - penalty.l1,
    )
    return max(violations.max(), has_intercept * np.abs(gradient[0]).max())

"""Tests of L1 fits with more terms than rows, against scikit-learn's objective and the primal method."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import ElasticNet, LogisticRegression

from engine.glm.families import make_family
from engine.solvers import low_rank_quadratic
from engine.solvers.base import Penalty
from engine.solvers.least_squares.solver import LeastSquaresSolver
from engine.solvers.low_rank_quadratic import DualSolveError, LowRankQuadratic
from engine.solvers.newton.batched_path import is_batched_path_suitable
from engine.solvers.newton.solver import NewtonSolver
from engine.solvers.quadratic import minimise_quadratic
from tests.support.glm import SyntheticData, compute_cost
from tests.support.shards import make_remote_shards

ALL_FOLDS = (0,)
GAUSSIAN, LOGISTIC, MULTINOMIAL = map(make_family, ("gaussian", "binomial", "multinomial"))


def generate_wide_sample(family, column_count=220):
    """Return 30 weighted rows of `column_count` features for `family`, without an offset.

    The features are centred, so that scikit-learn converges quickly without an intercept.
    """
    sample = SyntheticData.generate_sample(family, 30, column_count, with_weights_and_offset=True)
    return replace(sample, x=sample.x - sample.x.mean(axis=0), offset=None)


def compute_sklearn_cost(sample, penalty, has_intercept):
    """Return the objective of scikit-learn's fit of `sample` with `penalty` and `has_intercept`."""
    scales = np.sqrt(np.cov(sample.x.T, aweights=sample.weights, bias=True).diagonal())
    means = np.average(sample.x, axis=0, weights=sample.weights) * has_intercept
    options = {"l1_ratio": penalty.l1_ratio, "fit_intercept": has_intercept, "max_iter": 100_000}
    model = (
        ElasticNet(penalty.strength, tol=1e-9, **options)
        if sample.family.is_least_squares
        else LogisticRegression(
            alpha=sample.weights.sum() * penalty.strength, solver="saga", tol=1e-6, random_state=0, **options
        )
    ).fit((sample.x - means) / scales, sample.y, sample.weights)
    coefficients = np.atleast_2d(model.coef_).T / scales[:, None]
    return compute_cost(sample, np.vstack([model.intercept_ - means @ coefficients, coefficients]), penalty)


@pytest.mark.parametrize("unpenalised_count", [0, 2])
@pytest.mark.parametrize("l2_scale", [1e-3, 1.0])
def test_low_rank_step_from_any_point_reaches_primal_optimum(unpenalised_count, l2_scale):
    rng = np.random.default_rng(0)
    hessian_root, linear_term, random_point = (
        rng.normal(size=(80, 12)),
        rng.normal(size=80),
        rng.normal(size=80),
    )
    l2_weights = rng.uniform(0.5, 2, 80) * (np.arange(80) >= unpenalised_count)
    hessian, l1_weights = hessian_root @ hessian_root.T, 0.5 * np.sqrt(l2_weights)
    expected = minimise_quadratic(hessian, linear_term, l1_weights, l2_scale * l2_weights).point
    quadratic = LowRankQuadratic(hessian_root, l2_weights)
    for initial_point in (random_point, np.zeros(80), expected):
        step = quadratic.compute_step(
            initial_point, hessian @ initial_point - linear_term, l1_weights, l2_scale
        )
        assert initial_point + step == pytest.approx(expected, rel=1e-6)
        assert ((initial_point + step != 0) == (expected != 0)).all()


def test_low_rank_step_with_negligible_ridge_raises_dual_solve_error():
    ones = np.ones(5)
    with pytest.raises(DualSolveError):
        LowRankQuadratic(np.ones((5, 2)), ones).compute_step(ones, ones, ones, 1e-12)


@pytest.mark.parametrize("family", [GAUSSIAN, LOGISTIC, MULTINOMIAL], ids=lambda family: family.name)
@pytest.mark.parametrize("has_intercept", [True, False])
def test_elastic_net_with_more_nonzeros_than_rows_matches_sklearn(family, has_intercept):
    sample, lambdas, penalty = generate_wide_sample(family), np.geomspace(5, 0.2, 40), Penalty(0.2, 0.01)
    problem = sample.to_problem(shard_boundaries=(7, 7), has_intercept=has_intercept)
    problem = replace(problem, blocks=make_remote_shards(problem.blocks.shards))
    solver = (LeastSquaresSolver if family.is_least_squares else NewtonSolver)(problem)
    fit, path = solver.fit(ALL_FOLDS, penalty), solver.fit_paths([ALL_FOLDS], lambdas, penalty.l1_ratio)
    assert fit.converged
    assert path.converged.all()
    assert low_rank_quadratic.is_dual_faster(fit.theta, 30 * problem.output_count)
    expected_cost = compute_sklearn_cost(sample, penalty, has_intercept)
    for theta in (fit.theta, path.thetas[0, -1]):
        assert compute_cost(sample, theta, penalty) == pytest.approx(expected_cost, rel=1e-6)


@pytest.mark.parametrize("family", [GAUSSIAN, LOGISTIC], ids=lambda family: family.name)
def test_elastic_net_with_unconverged_dual_falls_back_to_primal(family, monkeypatch):
    problem, lambdas = generate_wide_sample(family).to_problem(), np.geomspace(1, 0.2, 20)
    solver = (LeastSquaresSolver if family.is_least_squares else NewtonSolver)(problem)
    expected = solver.fit(ALL_FOLDS, Penalty(0.2, 0.01)).theta
    monkeypatch.setattr(low_rank_quadratic, "_MAX_ITERATIONS", 0)
    assert solver.fit(ALL_FOLDS, Penalty(0.2, 0.01)).theta == pytest.approx(expected, abs=1e-9)
    assert solver.fit_paths([ALL_FOLDS], lambdas, 0.01).thetas[0, -1] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("l1_ratio", [0.5, 1.0])
def test_multinomial_path_with_more_coefficients_than_rows_matches_sklearn(l1_ratio):
    sample, lambdas = generate_wide_sample(MULTINOMIAL, 60), np.geomspace(1, 0.02, 40)
    problem, penalty = sample.to_problem(), Penalty(0.02, l1_ratio)
    assert is_batched_path_suitable(problem, len(lambdas), l1_ratio)
    thetas = NewtonSolver(problem).fit_paths([ALL_FOLDS], lambdas, l1_ratio).thetas[0]
    assert thetas[:, 0].sum(axis=1) == pytest.approx(0, abs=1e-10)
    expected_cost = compute_sklearn_cost(sample, penalty, has_intercept=True)
    assert compute_cost(sample, thetas[-1], penalty) == pytest.approx(expected_cost, rel=1e-6)

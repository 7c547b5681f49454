"""Tests of the penalised quadratic minimiser, against the KKT conditions, LARS and a direct solve."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import lars_path

from engine.solvers.quadratic import minimise_along_path, minimise_quadratic


def generate_regression_data(row_count, column_count, seed, correlation=0.9):
    """Return equicorrelated features, a target that depends on the first three, and the random generator."""
    rng = np.random.default_rng(seed)
    x = (
        rng.normal(size=(row_count, column_count)) * (1 - correlation) ** 0.5
        + rng.normal(size=(row_count, 1)) * correlation**0.5
    )
    return x, x[:, :3] @ [2, -1, 1] + rng.normal(size=row_count), rng


@pytest.mark.parametrize("seed", range(40))
def test_minimise_quadratic_with_singular_ill_scaled_hessian_satisfies_kkt_conditions(seed):
    x, y, rng = generate_regression_data(*np.random.default_rng(seed).integers(5, 60, 2), seed)
    indicators = rng.integers(4, size=(len(y), 1)) == np.arange(4)
    x = np.column_stack([np.ones(len(y)), x, x[:, 0], -x[:, 1], indicators, np.zeros(len(y))])
    column_scales = 10.0 ** rng.integers(-4, 5, x.shape[1])
    x *= column_scales
    is_penalised = np.arange(x.shape[1]) > 0
    l1, l2 = (
        is_penalised * column_scales * 10 ** rng.uniform(-5, 0),
        is_penalised * column_scales**2 * rng.choice([0, 1e-3]),
    )
    initial_point = rng.normal(size=len(l1)) / column_scales * (seed % 2)
    result = minimise_quadratic(x.T @ x / len(y), y @ x / len(y), l1, l2, initial_point)
    gradient = (x @ result.point - y) @ x / len(y) + l2 * result.point
    violation = np.where(
        result.point == 0, np.abs(gradient) - l1, np.abs(gradient + l1 * np.sign(result.point))
    )
    assert result.converged
    assert (violation < 1e-9 * column_scales).all()
    assert (np.diff(result.objective_values) < 1e-9).all()


@pytest.mark.parametrize("shape", [(200, 40), (30, 80)])
def test_lasso_path_at_lars_knots_matches_sklearn(shape):
    x, y, _ = generate_regression_data(*shape, seed=1)
    knots, _, expected = lars_path(x, y, method="lasso", alpha_min=1e-3)
    ones = np.ones(shape[1])
    assert_allclose(
        minimise_along_path(x.T @ x / len(y), y @ x / len(y), ones, 0 * ones, knots)[0], expected.T, atol=1e-8
    )


def test_minimise_quadratic_with_large_active_set_matches_direct_solve():
    x, y, _ = generate_regression_data(600, 400, seed=2)
    gram, cross_products, ones = x.T @ x / len(y), y @ x / len(y), np.ones(400)
    result = minimise_quadratic(gram, cross_products, 0 * ones, 0.01 * ones)
    assert result.converged
    assert_allclose(result.point, np.linalg.solve(gram + 0.01 * np.eye(400), cross_products), atol=1e-8)

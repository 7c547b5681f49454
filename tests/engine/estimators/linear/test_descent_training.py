"""Tests of training linear models with the gradient descent solvers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from engine.spec.linear import GRADIENT_DESCENT_SOLVERS
from tests.support.linear import NO_VALIDATION, fit_record, get_theta, make_numbered_columns, read_columns

TABLES = {
    "california": ("tables/california_housing.csv", {"target": "median_house_value"}, 3_000.0),
    "bike": ("bike/kaggle_train.csv", {"target": "count", "exclude": ["casual", "registered"]}, 2.0),
    "heart": ("esl/saheart.csv", {"target": "chd", "exclude": ["row.names"]}, 0.03),
}


def test_batch_descent_coefficients_and_costs_match_reference_loop():
    rng = np.random.default_rng(42)
    x = 2 * rng.random(100)
    y = 4 + 3 * x + rng.normal(size=100)
    design_matrix, theta = np.column_stack([np.ones(100), x]), np.zeros(2)
    costs = [np.mean(y**2) / 2]
    for _ in range(1_000):
        theta = theta - 0.01 * design_matrix.T @ (design_matrix @ theta - y) / 100
        costs.append(np.mean((design_matrix @ theta - y) ** 2) / 2)
    solver = {"kind": "batch_gd", "learning_rate": 0.01, "max_epochs": 1_000, "tol": 0}
    record = fit_record({"x": x, "y": y}, model={"solver": solver, "standardize": False})
    assert_allclose(get_theta(record), theta, rtol=0, atol=1e-9)
    assert_allclose(record.history.cost, costs, rtol=0, atol=1e-9)


@pytest.mark.parametrize("penalty", ["none", "lasso"])
@pytest.mark.parametrize("name", TABLES)
def test_descent_with_defaults_matches_exact_solver_cost_and_sparsity(public_data, name, penalty):
    file, spec, strength = TABLES[name]
    columns = read_columns(public_data / file)
    if "datetime" in columns:
        columns["datetime"] = columns["datetime"].astype("datetime64[s]")
    model = {"penalty": penalty} | ({"lambda": strength} if penalty == "lasso" else {})
    exact_record = fit_record(columns, model=model, **spec, **NO_VALIDATION)
    is_zero = get_theta(exact_record) == 0
    assert is_zero.sum() >= 3 or penalty == "none"
    for kind in GRADIENT_DESCENT_SOLVERS:
        record = fit_record(columns, model=model | {"solver": {"kind": kind}}, **spec, **NO_VALIDATION)
        assert record.converged
        assert record.history.cost[-1] == pytest.approx(exact_record.history.cost[-1], rel=1e-3)
        np.testing.assert_array_equal(get_theta(record) == 0, is_zero)


def generate_noisy_columns(row_count=200, column_count=30):
    """Return Gaussian features and a noisy target `y` that depends only on the first feature."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, column_count))
    return make_numbered_columns(x, y=x[:, 0] + 2 * rng.normal(size=row_count))


def test_early_stopping_selects_epoch_with_best_holdout_score():
    solver = {"kind": "batch_gd", "learning_rate": 0.1, "early_stopping": {"patience": 4}}
    record = fit_record(generate_noisy_columns(), model={"solver": solver})
    history = record.history
    assert 0 < history.best_epoch == np.argmin(history.validation) == len(history.cost) - 5
    assert record.metrics.validation["mse"] == pytest.approx(min(history.validation))


def test_fold_scores_after_lambda_search_equal_fixed_lambda_descent_scores():
    solver = {"kind": "batch_gd", "learning_rate": 1e-3, "max_epochs": 2}
    search_record = fit_record(generate_noisy_columns(), model={"penalty": "lasso", "solver": solver})
    fixed_lambda_record = fit_record(
        generate_noisy_columns(),
        model={"penalty": "lasso", "lambda": search_record.lambda_, "solver": solver},
    )
    assert search_record.lambda_ == fit_record(generate_noisy_columns(), model={"penalty": "lasso"}).lambda_
    assert search_record.fold_scores == fixed_lambda_record.fold_scores
    assert "not_converged" in [diagnostic.code for diagnostic in search_record.diagnostics]


@pytest.mark.parametrize("kind", GRADIENT_DESCENT_SOLVERS)
def test_descent_on_separated_classes_reports_separation(kind):
    columns = generate_noisy_columns(column_count=2)
    record = fit_record(
        columns | {"y": columns["x0"] > 0}, model={"solver": {"kind": kind, "max_epochs": 50}}
    )
    assert "separation" in [diagnostic.code for diagnostic in record.diagnostics]
    assert record.theta[1].std_error is None

"""Unit tests of `LeastSquaresSolver` against scikit-learn and statsmodels, without the training pipeline."""

import pickle
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.linear_model import ElasticNet, Ridge

from engine.core.errors import EngineError
from engine.glm.families import make_family
from engine.solvers.base import Penalty
from engine.solvers.least_squares.solver import LeastSquaresSolver, is_wide
from engine.solvers.moments import SparseScatterMoments, compute_fold_scatters
from tests.support.glm import SyntheticData

GAUSSIAN = make_family("gaussian")
PENALTIES = [Penalty(0.05, 0.0), Penalty(0.05, 0.4), Penalty(0.05, 1.0)]


def assign_folds(sample, fold_count=3):
    """Return `sample` with its rows assigned round-robin to `fold_count` folds."""
    return replace(sample, fold_id=np.arange(len(sample.y)) % fold_count)


def fit_sklearn_reference(sample, penalty, has_intercept=True, standardize=True):
    """Fit `sample` with `penalty` in scikit-learn. Return the coefficients and the penalised loss.

    The intercept is first, and is 0 unless `has_intercept`. If `standardize`, the penalty applies to the
    coefficients of the numeric columns scaled to unit variance.
    """
    x, y, weights = sample.full_matrix[:, 1:], sample.y - sample.offset, sample.weights
    scales = np.sqrt(np.average((x - np.average(x, 0, weights)) ** 2, 0, weights))
    scales[sample.x.shape[1] * standardize :] = 1
    if penalty.l1:
        model = ElasticNet(penalty.strength, l1_ratio=penalty.l1_ratio, tol=1e-13, max_iter=10**6)
    else:
        model = Ridge(penalty.strength * weights.sum(), solver="svd")
    model.set_params(fit_intercept=has_intercept).fit(x / scales, y, weights)
    loss = np.average((model.predict(x / scales) - y) ** 2, weights=weights) / 2
    penalty_value = penalty.l1 * np.abs(model.coef_).sum() + penalty.l2 * (model.coef_**2).sum() / 2
    return np.append(model.intercept_, model.coef_ / scales), loss + penalty_value


@pytest.mark.parametrize("options", [{}, {"has_intercept": False}, {"standardize": False}])
@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("shape", [(200, 6), (45, 220)])
def test_penalised_fit_with_weights_offsets_and_levels_matches_sklearn(shape, penalty, options):
    sample = assign_folds(
        SyntheticData.generate_sample(GAUSSIAN, *shape, level_count=3, with_weights_and_offset=True)
    )
    problem = sample.to_problem(shard_boundaries=(7, 7, 30), **options)
    assert is_wide(problem) == (shape[1] > shape[0])
    solver, (theta, cost) = (
        LeastSquaresSolver(problem),
        fit_sklearn_reference(sample.take_rows(sample.fold_id != 1), penalty, **options),
    )
    result = solver.fit((0, 2), penalty)
    path = solver.fit_paths([(0, 1), (0, 2)], np.geomspace(5, penalty.strength, 30), penalty.l1_ratio).thetas[
        1
    ]
    assert_allclose(result.theta[:, 0], theta, atol=1e-7)
    assert_allclose(path[-1, :, 0], theta, atol=1e-7)
    assert result.converged
    assert result.costs[-1] == pytest.approx(cost, rel=1e-9)
    assert (np.diff(result.costs) <= 1e-12).all()
    assert len(result.costs) == 2 or penalty.l1
    held_out_sample = sample.take_rows(sample.fold_id == 1)
    expected_mses = [
        np.average(
            (held_out_sample.compute_scores(path_theta) - held_out_sample.y) ** 2,
            weights=held_out_sample.weights,
        )
        for path_theta in path
    ]
    assert_allclose(solver.compute_mean_squared_errors(path, 1), expected_mses, rtol=1e-9)


@pytest.mark.parametrize("shape", [(200, 6), (45, 220)])
def test_lasso_path_just_below_lambda_max_has_one_nonzero_term(shape):
    solver = LeastSquaresSolver(
        SyntheticData.generate_sample(GAUSSIAN, *shape, with_weights_and_offset=True).to_problem()
    )
    lambda_max = solver.compute_null_derivatives((0,)).gradient.max()
    thetas = solver.fit_paths([(0,)], lambda_max * np.array([2, 1 + 1e-9, 1 - 1e-6]), 1.0).thetas[0]
    assert np.count_nonzero(thetas[:, 1:, 0], axis=1).tolist() == [0, 0, 1]


@pytest.mark.parametrize("has_intercept", [True, False])
def test_unpenalised_weighted_fit_matches_statsmodels_variances(has_intercept):
    sample = SyntheticData.generate_sample(GAUSSIAN, level_count=3, with_weights_and_offset=True)
    result = LeastSquaresSolver(sample.to_problem(has_intercept=has_intercept)).fit((0,), Penalty())
    estimated_slice = slice(1 - has_intercept, None)
    expected = sm.WLS(sample.y - sample.offset, sample.full_matrix[:, estimated_slice], sample.weights).fit()
    assert_allclose(result.theta[estimated_slice, 0], expected.params, rtol=1e-9)
    assert_allclose(
        result.variances[estimated_slice, 0], expected.normalized_cov_params.diagonal(), atol=1e-12
    )


@pytest.mark.parametrize("perturbation", [1.0, 1e-7])
def test_unpenalised_fit_aliases_only_terms_exactly_collinear_with_earlier_terms(perturbation):
    sample = SyntheticData.generate_sample(GAUSSIAN, column_count=3)
    a, b, c = sample.x.T
    x = np.column_stack([a, b, 2 * a - b + 1e9, np.full(len(a), 0.1), a + perturbation * c])
    problem = replace(sample, x=x).to_problem(shard_boundaries=(100,))
    result = LeastSquaresSolver(problem).fit((0,), Penalty())
    assert result.aliased.tolist() == [False, False, True, True, False]
    assert not result.theta[3:5].any()
    assert_allclose(
        x @ result.theta[1:, 0] + result.theta[0],
        sm.OLS(sample.y, sample.full_matrix).fit().predict(),
        atol=1e-6,
    )
    reordered_problem = replace(
        problem, terms=replace(problem.terms, display_order=np.array([1, 0, 4, 3, 2]))
    )
    assert (
        LeastSquaresSolver(reordered_problem).fit((0,), Penalty()).aliased.tolist() == result.aliased.tolist()
    )


def test_unpenalised_fit_with_more_terms_than_rows_aliases_trailing_terms():
    sample = SyntheticData.generate_sample(GAUSSIAN, row_count=10, column_count=15)
    result = LeastSquaresSolver(sample.to_problem()).fit((0,), Penalty())
    assert result.aliased.tolist() == [False] * 9 + [True] * 6
    assert_allclose(sample.compute_scores(result.theta), sample.y)


def test_ridge_with_near_zero_lambda_on_ill_conditioned_terms_matches_svd_solution():
    sample = SyntheticData.generate_sample(GAUSSIAN, with_weights_and_offset=True)
    sample = replace(sample, x=np.column_stack([sample.x[:, 0], sample.x[:, 0] + 1e-7 * sample.x[:, 1]]))
    result = LeastSquaresSolver(sample.to_problem()).fit((0,), Penalty(1e-15))
    assert_allclose(result.theta[:, 0], fit_sklearn_reference(sample, Penalty(1e-15))[0], rtol=1e-5)


@dataclass
class PicklingShards:
    """Shards that pickle every function and result, as a process pool does, and record each pass."""

    shards: list
    passes: list = field(default_factory=list)

    def map_shards(self, function):
        """Record `function`, and yield its result for each shard, with both passed through pickle."""
        self.passes.append(function)
        return (
            pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(function))(shard))) for shard in self.shards
        )


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_lambda_search_on_sharded_data_uses_one_pass_and_matches_unsharded(l1_ratio):
    sample = assign_folds(
        SyntheticData.generate_sample(GAUSSIAN, level_count=4, with_weights_and_offset=True)
    )
    problem = sample.to_problem(shard_boundaries=(1, 50, 50, 290))
    pickling_shards, training_sets = (
        PicklingShards(problem.blocks.shards),
        [(0, 1), (0, 2), (1, 2), (0, 1, 2)],
    )
    solver, lambdas = (
        LeastSquaresSolver(replace(problem, blocks=pickling_shards)),
        np.append(np.geomspace(1, 1e-4, 20), 0),
    )
    thetas = solver.fit_paths(training_sets, lambdas, l1_ratio).thetas
    solver.compute_mean_squared_errors(thetas[0], 2)
    solver.fit(training_sets[-1], Penalty(0.01, l1_ratio))
    assert len(pickling_shards.passes) == 1
    assert_allclose(
        thetas,
        LeastSquaresSolver(sample.to_problem()).fit_paths(training_sets, lambdas, l1_ratio).thetas,
        atol=1e-11,
    )


def test_mean_squared_error_under_catastrophic_cancellation_is_computed_from_rows():
    sample = SyntheticData.generate_sample(GAUSSIAN)
    residuals = 1e-9 * (sample.y - sample.y.mean())
    solver = LeastSquaresSolver(replace(sample, y=sample.x.sum(axis=1) + residuals).to_problem())
    result = solver.fit((0,), Penalty())
    assert solver.compute_mean_squared_errors(result.theta[None], 0) is None
    assert result.costs[-1] == pytest.approx(
        sm.OLS(residuals, sample.full_matrix).fit().ssr / 2 / len(residuals), rel=1e-4, abs=0
    )


@pytest.mark.parametrize("penalty", [Penalty(), *PENALTIES])
@pytest.mark.parametrize("column_count", [0, 2, 400])
def test_fit_with_only_constant_terms_returns_target_mean(column_count, penalty):
    sample = replace(SyntheticData.generate_sample(GAUSSIAN), x=np.full((300, column_count), 0.3))
    solver, expected = LeastSquaresSolver(sample.to_problem()), [sample.y.mean()] + [0] * column_count
    assert_allclose(solver.fit((0,), penalty).theta[:, 0], expected)
    assert_allclose(
        solver.fit_paths([(0,)], np.array([penalty.strength]), penalty.l1_ratio).thetas.ravel(), expected
    )


def test_fit_with_overflowing_term_raises_error_naming_term():
    sample = SyntheticData.generate_sample(GAUSSIAN)
    sample.x[5, 1] = 1e200
    with pytest.raises(EngineError, match=r"'x1'.*overflow"):
        LeastSquaresSolver(sample.to_problem()).fit((0,), Penalty())


def test_fold_moments_above_size_limit_use_one_pass_per_fold(monkeypatch):
    problem = assign_folds(
        SyntheticData.generate_sample(GAUSSIAN, level_count=4, with_weights_and_offset=True)
    ).to_problem(shard_boundaries=(100,))
    expected, pickling_shards = (
        LeastSquaresSolver(problem).fit((0, 2), PENALTIES[1]).theta,
        PicklingShards(problem.blocks.shards),
    )
    monkeypatch.setattr("engine.solvers.moments.MAX_SCATTER_VALUES", 100)
    assert_allclose(
        LeastSquaresSolver(replace(problem, blocks=pickling_shards)).fit((0, 2), PENALTIES[1]).theta, expected
    )
    assert len(pickling_shards.passes) == 3


@pytest.mark.parametrize("has_intercept", [True, False])
def test_ridge_fit_with_sparse_scatter_matrix_matches_sklearn(has_intercept):
    sample = assign_folds(
        SyntheticData.generate_sample(GAUSSIAN, 3_000, level_count=600, with_weights_and_offset=True)
    )
    sample.x[:, 0] += 1e6 * has_intercept
    problem = sample.to_problem(shard_boundaries=(1, 1, 900), has_intercept=has_intercept)
    assert isinstance(compute_fold_scatters(problem)[0], SparseScatterMoments)
    solver, training_sample, held_out_sample = (
        LeastSquaresSolver(problem),
        sample.take_rows(sample.fold_id != 1),
        sample.take_rows(sample.fold_id == 1),
    )
    training_sample = replace(training_sample, x=training_sample.x - [1e6 * has_intercept, 0, 0])
    theta = solver.fit((0, 2), PENALTIES[0]).theta
    expected = fit_sklearn_reference(training_sample, PENALTIES[0], has_intercept)[0]
    assert_allclose(theta[1 : len(expected), 0], expected[1:], atol=1e-9)
    expected_mse = np.average(
        (held_out_sample.compute_scores(theta) - held_out_sample.y) ** 2, weights=held_out_sample.weights
    )
    assert_allclose(solver.compute_mean_squared_errors(theta[None], 1), expected_mse, rtol=1e-8)


@pytest.mark.parametrize("variant", ["none", "no reference", "repeated level"])
@pytest.mark.slow
def test_unpenalised_fit_with_high_cardinality_category_matches_statsmodels(variant):
    """`variant` names the cause of exact collinearity in the design matrix, or is "none"."""
    sample = assign_folds(
        SyntheticData.generate_sample(GAUSSIAN, 2_000, level_count=520, with_weights_and_offset=True)
    )
    sample.codes[:522] = np.arange(522) % 521 - 1
    if variant == "no reference":
        sample.codes[sample.codes == -1] = 0
    elif variant == "repeated level":
        sample.x[:, 0] = sample.codes == 519
    result = LeastSquaresSolver(sample.to_problem(shard_boundaries=(900,))).fit((0, 1, 2), Penalty())
    assert np.flatnonzero(result.aliased).tolist() == [522] * (variant != "none")
    is_estimated = np.append(True, ~result.aliased)
    expected = sm.WLS(sample.y - sample.offset, sample.full_matrix[:, is_estimated], sample.weights).fit(
        method="qr"
    )
    assert_allclose(result.theta[is_estimated, 0], expected.params, atol=1e-9)
    assert_allclose(result.variances[is_estimated, 0], expected.normalized_cov_params.diagonal(), rtol=1e-8)

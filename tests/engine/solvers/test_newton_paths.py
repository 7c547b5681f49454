"""Tests of `NewtonSolver`'s methods for a path of penalties."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from engine.data.shards import MAX_DATA_MEMORY_FRACTION
from engine.solvers.base import Penalty
from engine.solvers.newton.batched_path import is_batched_path_suitable
from engine.solvers.newton.row_space_reduction import is_row_space_reducible
from engine.solvers.newton.solver import NewtonSolver
from tests.support.glm import FAMILIES_BY_ID, SyntheticData, compute_cost
from tests.support.newton_fits import (
    ALL_FOLDS,
    LOGISTIC,
    MULTINOMIAL,
    PENALTIES,
    POISSON,
    compute_kkt_violation,
    fit_sample,
    parametrize_families,
)
from tests.support.shards import make_remote_shards

BATCHED_PATH_FAMILIES = {
    name: family
    for name, family in FAMILIES_BY_ID.items()
    if is_batched_path_suitable(SyntheticData.generate_sample(family).to_problem(), 20, 1)
}


@parametrize_families
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_fit_paths_on_multiple_training_sets_match_separate_fits(family, l1_ratio):
    sample = replace(
        SyntheticData.generate_sample(family, level_count=3, with_weights_and_offset=True),
        fold_id=np.arange(300) % 3,
    )
    solver, training_sets = NewtonSolver(sample.to_problem()), [(0, 1), (0, 1, 2)]
    lambdas = np.append(np.geomspace(1, 1e-3, 20), 0)
    for fold_ids, path in zip(
        training_sets, solver.fit_paths(training_sets, lambdas, l1_ratio).thetas, strict=True
    ):
        training_sample = replace(sample.take_rows(np.isin(sample.fold_id, fold_ids)), fold_id=None)
        for index in (0, 3, 8, 13, 19, 20):
            exact_theta = fit_sample(training_sample, Penalty(lambdas[index], l1_ratio)).theta
            assert training_sample.compute_means(path[index]) == pytest.approx(
                training_sample.compute_means(exact_theta), rel=2e-3, abs=2e-4
            )


@parametrize_families
def test_lasso_path_has_nonzero_coefficient_only_below_lambda_max(family):
    solver = NewtonSolver(
        SyntheticData.generate_sample(family, level_count=3, with_weights_and_offset=True).to_problem()
    )
    max_lambda = solver.compute_null_derivatives(ALL_FOLDS).gradient.max()
    path = solver.fit_paths([ALL_FOLDS], max_lambda * np.array([1 + 1e-10, 0.99]), 1.0).thetas[0]
    assert not path[0, 1:].any()
    assert path[1, 1:].any()


@pytest.mark.parametrize("family", [LOGISTIC, POISSON, MULTINOMIAL], ids=lambda family: family.name)
def test_fit_and_path_with_many_rows_are_independent_of_sharding(family):
    sample = SyntheticData.generate_sample(
        family, row_count=24_000, column_count=16, level_count=3, with_weights_and_offset=True
    )
    sharded_problem = sample.to_problem(shard_boundaries=(0, 1, 7_003, 7_003, 20_000))
    remote_problem = replace(sharded_problem, blocks=make_remote_shards(sharded_problem.blocks.shards))
    single_shard_solver, sharded_solver = NewtonSolver(sample.to_problem()), NewtonSolver(remote_problem)
    for penalty in PENALTIES[::2]:
        theta = single_shard_solver.fit(ALL_FOLDS, penalty).theta
        assert compute_kkt_violation(sample, theta, penalty) < 1e-7
        assert sharded_solver.fit(ALL_FOLDS, penalty).theta == pytest.approx(theta, abs=1e-10)
    lambdas = np.geomspace(0.1, 1e-3, 12)
    assert sharded_solver.fit_paths([ALL_FOLDS], lambdas, 0.5).thetas == pytest.approx(
        single_shard_solver.fit_paths([ALL_FOLDS], lambdas, 0.5).thetas, abs=1e-9
    )


@parametrize_families
def test_fit_paths_with_constant_training_target_predicts_constant(family):
    sample = replace(SyntheticData.generate_sample(family), fold_id=np.arange(300) % 2)
    sample.y[sample.fold_id == 0] = sample.y.min()
    thetas = NewtonSolver(sample.to_problem()).fit_paths([(0,)], np.array([0.1, 0.01, 0]), 0.5).thetas[0]
    assert len(thetas) == 3
    for theta in thetas:
        means = sample.compute_means(theta)
        assert (
            means[:, 0] == pytest.approx(1)
            if family.has_score_per_class
            else means == pytest.approx(sample.y.min(), abs=1e-6)
        )


@pytest.mark.parametrize("family", [LOGISTIC, POISSON, MULTINOMIAL], ids=lambda family: family.name)
@pytest.mark.parametrize("has_intercept", [True, False])
def test_ridge_path_with_row_space_reduction_satisfies_kkt_conditions(family, has_intercept):
    sample = replace(
        SyntheticData.generate_sample(
            family, row_count=60, column_count=900, level_count=3, with_weights_and_offset=True
        ),
        fold_id=np.arange(60) % 4,
    )
    problem, lambdas = (
        sample.to_problem(shard_boundaries=(9,), has_intercept=has_intercept),
        np.geomspace(100, 1, 5),
    )
    assert is_row_space_reducible(problem)
    training_sample = sample.take_rows(sample.fold_id > 0)
    for strength, theta in zip(
        lambdas, NewtonSolver(problem).fit_paths([(1, 2, 3)], lambdas, 0.0).thetas[0], strict=True
    ):
        assert compute_kkt_violation(training_sample, theta, Penalty(strength, 0), has_intercept) < 1e-3


def assert_path_is_optimal(sample, path, lambdas, l1_ratio, **options):
    """Assert that the coefficients in `path` have the cost of a separate fit of `sample`, at three `lambdas`.

    `path` has one coefficient matrix per penalty strength in `lambdas`. The separate fits use `l1_ratio` and
    the problem `options`, and other tests verify that they are optimal.
    """
    for index in (1, len(lambdas) // 2, -1):
        penalty = Penalty(lambdas[index], l1_ratio)
        min_cost = compute_cost(sample, fit_sample(sample, penalty, **options).theta, penalty)
        assert compute_cost(sample, path[index], penalty) == pytest.approx(min_cost, rel=2e-8)


@pytest.mark.parametrize("family", BATCHED_PATH_FAMILIES.values(), ids=BATCHED_PATH_FAMILIES)
@pytest.mark.parametrize(("column_count", "l1_ratio"), [(5, 0), (5, 1), (250, 0.5), (250, 1)])
def test_batched_path_with_few_rows_is_optimal(family, column_count, l1_ratio):
    sample = replace(
        SyntheticData.generate_sample(family, 90, column_count, level_count=3, with_weights_and_offset=True),
        fold_id=np.arange(90) % 3,
    )
    sample.codes[sample.fold_id > 0] = np.maximum(
        sample.codes[sample.fold_id > 0], 1
    )  # the first level is then constant
    solver = NewtonSolver(sample.to_problem(shard_boundaries=(9,)))
    lambdas = solver.compute_null_derivatives((1, 2)).gradient.max() * np.geomspace(2, 0.1, 20)
    path = solver.fit_paths([(0, 1), (1, 2)], lambdas, l1_ratio).thetas[1]
    assert_path_is_optimal(
        replace(sample.take_rows(sample.fold_id > 0), fold_id=None), path, lambdas, l1_ratio
    )


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_batched_path_without_intercept_is_optimal(l1_ratio):
    sample, lambdas = (
        SyntheticData.generate_sample(LOGISTIC, 90, 5, level_count=3, with_weights_and_offset=True),
        np.geomspace(1, 1e-3, 20),
    )
    path = (
        NewtonSolver(sample.to_problem(has_intercept=False))
        .fit_paths([ALL_FOLDS], lambdas, l1_ratio)
        .thetas[0]
    )
    assert not path[:, 0].any()
    assert_path_is_optimal(sample, path, lambdas, l1_ratio, has_intercept=False)


def test_batched_paths_with_memory_limit_bound_peak_allocation():
    sample = replace(SyntheticData.generate_sample(LOGISTIC, 4_800, 100), fold_id=np.arange(4_800) % 3)
    problem, lambdas, max_data_bytes = (
        sample.to_problem(),
        np.geomspace(2e-3, 1e-3, 20),
        3.05 * sample.x.nbytes,
    )
    limited_problem = replace(
        problem, blocks=replace(problem.blocks, memory_limit_bytes=max_data_bytes / MAX_DATA_MEMORY_FRACTION)
    )
    assert is_batched_path_suitable(limited_problem, len(lambdas), 0)
    expected = NewtonSolver(problem).fit_paths([(0, 1), (1, 2), (0, 2)], lambdas, 0.0).thetas
    tracemalloc.start()
    try:
        actual = NewtonSolver(limited_problem).fit_paths([(0, 1), (1, 2), (0, 2)], lambdas, 0.0).thetas
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < max_data_bytes * 1.2  # 20% margin for the solver's working arrays
    assert actual == pytest.approx(expected, rel=1e-12)


def test_batched_path_with_overshooting_steps_is_optimal():
    sample, lambdas = (
        SyntheticData.generate_sample(POISSON, 90, 5, level_count=30),
        np.geomspace(1e-2, 1e-4, 20),
    )
    sample.y[sample.codes == 3] *= 1e3
    assert_path_is_optimal(
        sample, NewtonSolver(sample.to_problem()).fit_paths([ALL_FOLDS], lambdas, 0.0).thetas[0], lambdas, 0.0
    )


@pytest.mark.parametrize("family", [LOGISTIC, MULTINOMIAL], ids=lambda family: family.name)
@pytest.mark.parametrize("has_intercept", [True, False])
def test_ridge_path_with_many_levels_is_optimal_for_any_sharding(family, has_intercept):
    sample = replace(
        SyntheticData.generate_sample(family, 5_000, level_count=900, with_weights_and_offset=True),
        fold_id=np.arange(5_000) % 5,
    )
    sample.codes[sample.codes == -1] = 0  # the levels then sum to the intercept, as under full coding
    training_sample, lambdas = (
        replace(sample.take_rows(sample.fold_id > 0), fold_id=None),
        np.geomspace(1e-2, 1e-4, 6),
    )
    sample.codes[1] = training_sample.codes[0] = 899
    sharded_problem = sample.to_problem(shard_boundaries=(7, 7, 3_000), has_intercept=has_intercept)
    for problem in (
        sample.to_problem(has_intercept=has_intercept),
        replace(sharded_problem, blocks=make_remote_shards(sharded_problem.blocks.shards)),
    ):
        path = NewtonSolver(problem).fit_paths([(0, 1), (1, 2, 3, 4)], lambdas, 0.0).thetas[1]
        assert_path_is_optimal(training_sample, path, lambdas, 0.0, has_intercept=has_intercept)

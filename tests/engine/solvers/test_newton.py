"""Tests of `NewtonSolver`'s single fits: optimality, invariances and separation."""

from dataclasses import replace

import numpy as np
import pytest

from engine.core.errors import EngineError
from engine.glm.families import make_family
from engine.solvers.base import Penalty
from engine.solvers.newton.cholesky_step import is_hessian_explicit
from engine.solvers.newton.initialization import InitialPass
from engine.solvers.newton.pass_requests import _is_fused_gradient_faster
from engine.solvers.newton.problem import NewtonProblem
from engine.solvers.newton.solver import NewtonSolver
from tests.support.glm import FAMILIES_BY_ID, SyntheticData
from tests.support.newton_fits import (
    LOGISTIC,
    MULTINOMIAL,
    PENALTIES,
    POISSON,
    compute_kkt_violation,
    fit_sample,
    parametrize_families,
)

SEPARABLE_FAMILIES = {
    name: family
    for name, family in FAMILIES_BY_ID.items()
    if SyntheticData.generate_sample(family).y.min() == 0
}


@parametrize_families
def test_fit_with_any_penalty_converges_with_decreasing_cost(family):
    sample = SyntheticData.generate_sample(family, level_count=4, with_weights_and_offset=True)
    for penalty in PENALTIES:
        fit = fit_sample(sample, penalty)
        assert fit.converged
        assert compute_kkt_violation(sample, fit.theta, penalty) < 1e-8
        assert (np.diff(fit.costs) < 1e-14).all()


@parametrize_families
def test_fit_without_intercept_satisfies_kkt_conditions(family):
    sample = SyntheticData.generate_sample(family)
    for penalty in PENALTIES[::2]:
        fit = fit_sample(sample, penalty, has_intercept=False)
        assert fit.converged
        assert not fit.theta[0].any()
        assert compute_kkt_violation(sample, fit.theta, penalty, has_intercept=False) < 1e-7


@parametrize_families
def test_fit_with_integer_weights_equals_fit_on_repeated_rows(family):
    sample = SyntheticData.generate_sample(family, level_count=3)
    repeat_counts = 1 + np.arange(300) % 2
    weighted_sample, repeated_sample = (
        replace(sample, weights=repeat_counts * 1.0),
        sample.take_rows(np.arange(300).repeat(repeat_counts)),
    )
    for penalty in PENALTIES:
        assert fit_sample(weighted_sample, penalty).theta == pytest.approx(
            fit_sample(repeated_sample, penalty).theta, abs=1e-9
        )


@parametrize_families
def test_fit_with_permuted_rows_and_columns_predicts_identically(family):
    sample, row_permutation = (
        SyntheticData.generate_sample(family, level_count=3, with_weights_and_offset=True),
        np.random.default_rng(1).permutation(300),
    )
    shuffled_sample = replace(sample.take_rows(row_permutation), x=sample.x[row_permutation, ::-1])
    for penalty in PENALTIES:
        expected = sample.compute_means(fit_sample(sample, penalty).theta)[row_permutation]
        assert shuffled_sample.compute_means(fit_sample(shuffled_sample, penalty).theta) == pytest.approx(
            expected, abs=1e-9
        )


@pytest.mark.parametrize("seed", range(3))
def test_fit_two_class_multinomial_equals_binomial(seed):
    sample = replace(
        SyntheticData.generate_sample(LOGISTIC, level_count=3, with_weights_and_offset=True, seed=seed),
        offset=None,
    )
    binomial_fit, multinomial_fit = (
        fit_sample(sample),
        fit_sample(multinomial_sample := replace(sample, family=MULTINOMIAL)),
    )
    assert multinomial_sample.compute_means(multinomial_fit.theta)[:, 1] == pytest.approx(
        sample.compute_means(binomial_fit.theta), abs=1e-10
    )
    assert multinomial_fit.variances[:, 1:] == pytest.approx(binomial_fit.variances, rel=1e-7)


def test_fit_with_coded_group_at_subsample_threshold_uses_subsample_and_is_optimal():
    sample = SyntheticData.generate_sample(POISSON, row_count=24_000, column_count=15, level_count=10)
    assert InitialPass.from_problem(sample.to_problem(), False).subsample_block is not None
    for penalty in (Penalty(), Penalty(1e-4, 0)):
        assert compute_kkt_violation(sample, fit_sample(sample, penalty).theta, penalty) < 1e-8


@pytest.mark.parametrize("family", [LOGISTIC, POISSON, make_family("gamma")], ids=lambda family: family.name)
@pytest.mark.parametrize("level_count", [0, 3])
def test_fold_fit_with_fused_gradient_satisfies_kkt_conditions(family, level_count):
    sample = SyntheticData.generate_sample(
        family, 8_100, 41, level_count, with_weights_and_offset=level_count > 0
    )
    sample = replace(sample, fold_id=np.arange(8_100) % 3 // 2)
    problem, penalty = sample.to_problem(), Penalty(1e-3, 0.5)
    assert all(NewtonProblem(problem).shards.map_shards(_is_fused_gradient_faster))
    theta = NewtonSolver(problem).fit((0,), penalty).theta
    assert compute_kkt_violation(sample.take_rows(sample.fold_id == 0), theta, penalty) < 1e-8


@pytest.mark.parametrize("rare_kind", ["level", "class", "weight"])
def test_fit_with_unrepresentative_subsample_satisfies_kkt_conditions(rare_kind):
    sample, row_indices = (
        SyntheticData.generate_sample(LOGISTIC, row_count=24_000, column_count=16),
        np.arange(24_000),
    )
    if rare_kind == "level":
        sample = replace(sample, codes=np.where(row_indices % 2_000 == 9, 0, -1))
    elif rare_kind == "class":
        sample = replace(sample, y=sample.y * (row_indices % 300 == 9))
    else:
        sample = replace(sample, weights=np.where(row_indices % 400 == 9, 1e4, 1.0))
    fit = fit_sample(sample)
    assert fit.converged
    assert compute_kkt_violation(sample, fit.theta, Penalty()) < 1e-8


@pytest.mark.parametrize("family", [LOGISTIC, POISSON, MULTINOMIAL], ids=lambda family: family.name)
@pytest.mark.parametrize(
    "shape", [{"row_count": 150, "column_count": 900}, {"row_count": 9_000, "level_count": 1_000}], ids=str
)
def test_fit_with_many_columns_or_levels_satisfies_kkt_conditions(family, shape):
    sample = SyntheticData.generate_sample(family, **shape)
    strength = 0.02 if "column_count" in shape else 3e-4
    for penalty in (Penalty(strength, 0), Penalty(strength, 0.9)):
        fit = fit_sample(sample, penalty)
        assert fit.converged
        assert compute_kkt_violation(sample, fit.theta, penalty) < 1e-8


def test_unpenalised_fit_over_parameter_limit_raises_error():
    with pytest.raises(EngineError, match="penalty: ridge"):
        fit_sample(SyntheticData.generate_sample(LOGISTIC, row_count=60_000, level_count=5_000))


@parametrize_families
def test_fit_collinear_and_constant_terms_are_aliased(family):
    sample = SyntheticData.generate_sample(family)
    fit = fit_sample(
        replace(sample, x=np.column_stack([sample.x, sample.x[:, 0] - 2 * sample.x[:, 1], np.full(300, 0.1)]))
    )
    assert fit.aliased.tolist() == [False, False, False, True, True]
    assert not fit.theta[4:].any()
    assert not fit.separated.any()
    assert fit.theta[:4] == pytest.approx(fit_sample(sample).theta, abs=1e-8)


@parametrize_families
def test_fit_on_timestamp_polynomials_matches_standardised_fit(family):
    sample = SyntheticData.generate_sample(family)
    standardised_feature = (sample.x[:, :1] - sample.x[:, 0].mean()) / sample.x[:, 0].std()
    for raw_values, degree in (
        (1.7e9 + 3_600 * standardised_feature, 1),
        (1.7e9 + 86_400 * standardised_feature, 2),
        (2_010 + 5 * standardised_feature, 4),
    ):
        standardised_sample, raw_sample = (
            replace(sample, x=values ** np.arange(1, degree + 1))
            for values in (standardised_feature, raw_values)
        )
        expected, fit = fit_sample(standardised_sample), fit_sample(raw_sample)
        assert fit.converged
        assert not fit.aliased.any()
        assert raw_sample.compute_means(fit.theta) == pytest.approx(
            standardised_sample.compute_means(expected.theta), rel=1e-3, abs=1e-4
        )
        z_score = fit.theta[-1, -1] / np.sqrt(fit.variances[-1, -1])
        assert z_score == pytest.approx(
            expected.theta[-1, -1] / np.sqrt(expected.variances[-1, -1]), abs=1e-3
        )


@pytest.mark.parametrize("outlier", [1e6, 1e9, 1e12])
def test_fit_with_correctly_classified_outlier_is_unchanged(outlier):
    sample = SyntheticData.generate_sample(LOGISTIC)
    expected = fit_sample(sample.take_rows(slice(1, None))).theta
    sample.x[0, 0], sample.y[0] = outlier, expected[1, 0] > 0
    fit = fit_sample(sample)
    assert fit.converged
    assert fit.theta == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("family", SEPARABLE_FAMILIES.values(), ids=SEPARABLE_FAMILIES)
@pytest.mark.parametrize("level", [-1, 2])
def test_fit_on_level_with_constant_target_flags_separation_and_preserves_other_variances(family, level):
    sample = SyntheticData.generate_sample(family, row_count=600, level_count=3)
    sample.y[sample.codes == level] = 0
    fit = fit_sample(sample)
    assert not fit.converged
    assert fit.separated.tolist() == [False] * 3 + [level == -1, level == -1, True]
    unseparated_sample = sample.take_rows(sample.codes != level)
    expected = fit_sample(replace(unseparated_sample, codes=unseparated_sample.codes - (level == -1)))
    assert fit.theta[1:4] == pytest.approx(expected.theta[1:4], abs=1e-6)
    variances, expected_variances = fit.variances, expected.variances
    assert variances[1:4] == pytest.approx(expected_variances[1:4], rel=1e-4, nan_ok=True)
    assert np.isnan(variances[-1]).all()
    assert np.isnan(variances[0, -1]) == (level == -1)


@pytest.mark.parametrize("link", LOGISTIC.losses_by_link)
@pytest.mark.parametrize("row_count", [20, 2_000, 120_000])
def test_fit_on_linearly_separable_classes_detects_separation(link, row_count):
    sample = SyntheticData.generate_sample(make_family("binomial", link), row_count=row_count)
    sample = replace(sample, y=(sample.x[:, 0] > np.median(sample.x[:, 0])) * 1.0)
    fit = fit_sample(sample)
    assert fit.separated[0]
    assert np.isfinite(fit.theta).all()
    assert (sample.compute_means(fit.theta).round() == sample.y).all()


@pytest.mark.parametrize("seed", range(3))
def test_fit_separable_multinomial_stops_early_with_near_zero_loss(seed):
    sample = SyntheticData.generate_sample(MULTINOMIAL, row_count=120, column_count=60, seed=seed)
    fit = fit_sample(sample)
    assert fit.separated.all()
    assert len(fit.costs) < 60
    assert MULTINOMIAL.compute_loss(sample.y, sample.compute_scores(fit.theta)).max() < 1e-9


def test_fit_with_many_rows_flags_level_with_one_row_as_separated():
    sample = replace(
        SyntheticData.generate_sample(LOGISTIC, row_count=200_000),
        codes=np.where(np.arange(200_000) == 5, 0, -1),
    )
    assert fit_sample(sample).separated.tolist() == [False, False, False, True]


def test_fit_with_large_finite_coefficients_reports_no_separation():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((5_000, 1))
    large_coefficient_sample = SyntheticData(
        LOGISTIC, x, (100 * x[:, 0] + rng.logistic(size=5_000) > 0) * 1.0
    )
    codes = np.arange(5_000) % 3 - 1
    wide_range_sample = SyntheticData(
        POISSON, x, rng.poisson(np.array([0.5, 3, 1e9])[codes + 1]) * 1.0, codes=codes
    )
    for sample in (large_coefficient_sample, wide_range_sample):
        fit = fit_sample(sample)
        assert fit.converged
        assert not fit.separated.any()
    assert np.exp(fit.theta[0, 0]) == pytest.approx(wide_range_sample.y[codes == -1].mean(), rel=1e-4)


@parametrize_families
def test_fold_fits_with_warm_start_match_cold_start(family):
    sample = replace(
        SyntheticData.generate_sample(family, level_count=3, with_weights_and_offset=True),
        fold_id=np.arange(300) % 3,
    )
    sample.codes[sample.fold_id != 2] %= 2  # the first training set lacks a level
    for penalty in PENALTIES:
        path_arguments = [(0, 1), (1, 2)], np.array([penalty.strength]), penalty.l1_ratio
        solver = NewtonSolver(sample.to_problem())
        solver.fit((0, 1, 2), penalty)
        assert solver.fit_paths(*path_arguments).thetas == pytest.approx(
            NewtonSolver(sample.to_problem()).fit_paths(*path_arguments).thetas, abs=1e-6
        )


def test_separated_fold_fit_discards_warm_start():
    sample = SyntheticData.generate_sample(LOGISTIC, row_count=60)
    is_held_out, is_above_median = np.arange(60) < 9, sample.x[:, 0] > np.median(sample.x[:, 0])
    sample = replace(sample, y=(is_above_median != is_held_out) * 1.0, fold_id=is_held_out)
    path_arguments, solver = ([(0,)], np.zeros(1), 0.0), NewtonSolver(sample.to_problem())
    assert solver.fit((0, 1), Penalty()).converged
    assert (
        solver.fit_paths(*path_arguments).thetas
        == NewtonSolver(sample.to_problem()).fit_paths(*path_arguments).thetas
    ).all()


@parametrize_families
def test_hessian_for_ridge_on_many_levels_is_explicit_only_for_nonconvex_loss(family):
    problem = SyntheticData.generate_sample(family, 2_000, level_count=250).to_problem()
    assert is_hessian_explicit(problem, Penalty(0.1, 0), dense_count=3) == (
        not family.loss_functions.is_convex
    )

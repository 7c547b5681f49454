"""Tests of `Problem.prior_precisions`, the per-term ridge, against glum and dense linear algebra."""

from dataclasses import replace

import numpy as np
import pytest
from glum import GeneralizedLinearRegressor
from numpy.testing import assert_allclose

from engine.estimators.linear.inference import compute_inference
from engine.glm.families import make_family
from engine.solvers.base import Penalty
from engine.solvers.least_squares.solver import LeastSquaresSolver
from engine.solvers.newton.solver import NewtonSolver
from tests.support.glm import SyntheticData
from tests.support.shards import make_remote_shards

SOLVERS = [(LeastSquaresSolver, "gaussian"), (NewtonSolver, "gaussian"), (NewtonSolver, "poisson")]
PRECISIONS = np.array([0, 400, np.inf, 3, 3, 30, 0])


def fit_glum_reference(sample, precisions, penalty):
    """Return the coefficients that the glum library fits to `sample`, intercept first.

    `penalty` applies to every term. `precisions` adds an L2 penalty per term, and infinity fixes the
    coefficient at 0.
    """
    is_free = np.isfinite(precisions)
    model = GeneralizedLinearRegressor(
        family=sample.family.name,
        alpha=2 if penalty.l1 else 1,
        l1_ratio=0.5 if penalty.l1 else 0,
        P1=np.full(is_free.sum(), penalty.l1),
        P2=penalty.l2 + precisions[is_free] / sample.weights.sum(),
        gradient_tol=1e-11,
        solver="irls-cd" if penalty.l1 else "irls-ls",
    ).fit(sample.full_matrix[:, 1:][:, is_free], sample.y, sample_weight=sample.weights, offset=sample.offset)
    theta = np.zeros(1 + len(precisions))
    theta[np.append(True, is_free)] = [model.intercept_, *model.coef_]
    return theta


@pytest.mark.parametrize("penalty", [Penalty(), Penalty(0.02, 0.0), Penalty(0.02, 0.5)])
@pytest.mark.parametrize(("solver_type", "family_name"), SOLVERS)
def test_fit_with_prior_per_training_set_on_remote_shards_matches_glum(solver_type, family_name, penalty):
    sample = SyntheticData.generate_sample(
        make_family(family_name), level_count=4, with_weights_and_offset=True
    )
    sample = replace(sample, fold_id=np.arange(300) % 3)
    priors = {(0, 1): PRECISIONS, (0, 2): PRECISIONS[::-1].copy()}
    problem = sample.to_problem(shard_boundaries=(70,), standardize=False, prior_precisions=priors)
    solver = solver_type(replace(problem, blocks=make_remote_shards(problem.blocks.shards)))
    paths = solver.fit_paths(list(priors), np.array([0.5, penalty.strength]), penalty.l1_ratio).thetas
    for (fold_ids, precisions), path in zip(priors.items(), paths, strict=True):
        expected = fit_glum_reference(
            sample.take_rows(np.isin(sample.fold_id, fold_ids)), precisions, penalty
        )
        assert_allclose(solver.fit(fold_ids, penalty).theta[:, 0], expected, atol=1e-6)
        assert_allclose(path[-1, :, 0], expected, atol=1e-3)


@pytest.mark.parametrize("solver_type", [LeastSquaresSolver, NewtonSolver])
@pytest.mark.parametrize(("row_count", "level_count"), [(300, 4), (30, 40), (1500, 520)])
def test_inference_with_level_priors_matches_closed_form_standard_errors(solver_type, row_count, level_count):
    sample = SyntheticData.generate_sample(make_family("gaussian"), row_count, level_count=level_count)
    sample = replace(sample, codes=np.arange(row_count) % level_count)  # no reference level
    x = sample.full_matrix
    precisions = np.append(np.zeros(4), np.full(x.shape[1] - 4, 5.0))
    problem = sample.to_problem(prior_precisions={(0,): precisions[1:]})
    fit = solver_type(problem).fit((0,), Penalty())
    inference = compute_inference(problem, (0,), fit, use_pearson=False)

    inverse_hessian = np.linalg.inv(x.T @ x + np.diag(precisions))
    theta, df_residual = inverse_hessian @ x.T @ sample.y, row_count - np.trace(inverse_hessian @ x.T @ x)
    dispersion = ((sample.y - x @ theta) ** 2).sum() / df_residual
    assert not fit.aliased.any()
    assert_allclose(fit.theta[:, 0], theta, atol=1e-8)
    assert_allclose(
        inference.std_error[:4, 0], np.sqrt(dispersion * inverse_hessian.diagonal()[:4]), rtol=1e-7
    )
    assert np.isnan(inference.std_error[4:]).all()
    assert inference.statistics.df_residual == round(df_residual)


def test_newton_fit_with_prior_on_one_of_two_separated_levels_flags_only_level_without_prior():
    sample = SyntheticData.generate_sample(make_family("binomial"), level_count=4)
    sample = replace(sample, y=np.where(np.isin(sample.codes, (0, 1)), 0.0, sample.y))
    problem = sample.to_problem(prior_precisions={(0,): np.array([0, 0, 0, 0.2, 0, 0, 0])})
    assert np.flatnonzero(NewtonSolver(problem).fit((0,), Penalty()).separated).tolist() == [4]

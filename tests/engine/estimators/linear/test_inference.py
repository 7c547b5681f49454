"""Tests of standard errors, p-values, intervals and fit statistics, with statsmodels as the reference."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm

from engine.estimators.linear.inference import compute_inference
from engine.glm.families import make_family
from engine.solvers.base import Penalty
from engine.solvers.newton.solver import NewtonSolver
from tests.support.glm import FAMILIES_BY_ID, SyntheticData

SINGLE_OUTPUT_FAMILIES = {
    name: family for name, family in FAMILIES_BY_ID.items() if not family.has_score_per_class
}
STATSMODELS_LINKS = {
    "identity": sm.families.links.Identity,
    "log": sm.families.links.Log,
    "inverse": sm.families.links.InversePower,
    "logit": sm.families.links.Logit,
    "probit": sm.families.links.Probit,
    "cloglog": sm.families.links.CLogLog,
}
STATSMODELS_OPTIONS = {"power": "var_power", "alpha": "alpha"}


def fit_with_inference(sample, use_pearson=False, fold_ids=(0,), **options):
    """Return the unpenalised Newton fit of the rows of `sample` in `fold_ids`, and its `Inference`.

    `use_pearson` selects the Pearson estimate of the dispersion. `options` are passed to `sample.to_problem`.
    """
    problem = sample.to_problem(**options)
    fit = NewtonSolver(problem).fit(fold_ids, Penalty())
    return fit, compute_inference(problem, fold_ids, fit, use_pearson)


def fit_statsmodels(sample, matrix=None, **options):
    """Return the statsmodels GLM fit of `sample`, on `matrix` (default: the full design matrix)."""
    family = sample.family
    family_class = getattr(sm.families, family.name.title().replace("_", ""))
    family_options = (
        {STATSMODELS_OPTIONS[family.parameter_name]: family.parameter} if family.parameter_name else {}
    )
    with warnings.catch_warnings(action="ignore"):
        reference_family = family_class(STATSMODELS_LINKS[family.link.name](), **family_options)
        matrix = sample.full_matrix if matrix is None else matrix
        model = sm.GLM(sample.y, matrix, reference_family, offset=sample.offset, var_weights=sample.weights)
        result = model.fit(tol=1e-12, tol_criterion="params", **options)
    assert result.converged
    return result


def assert_same_inference(fit, inference, reference):
    """Assert that `fit` and `inference` match the statsmodels result `reference`."""
    assert fit.theta[:, 0] == pytest.approx(reference.params, abs=1e-8)
    assert inference.std_error[:, 0] == pytest.approx(reference.bse, rel=1e-7)
    assert inference.p_value[:, 0] == pytest.approx(reference.pvalues, rel=1e-5)
    assert np.hstack([inference.ci_low, inference.ci_high]) == pytest.approx(reference.conf_int(), abs=1e-7)
    assert inference.statistics.deviance == pytest.approx(reference.deviance, rel=1e-9)
    assert inference.statistics.dispersion == pytest.approx(reference.scale, rel=1e-7)
    assert inference.statistics.df_residual == reference.df_resid


@pytest.mark.parametrize("family", SINGLE_OUTPUT_FAMILIES.values(), ids=SINGLE_OUTPUT_FAMILIES)
@pytest.mark.parametrize("has_weights_and_offset", [False, True], ids=["unweighted", "weights and offset"])
def test_inference_for_single_output_family_matches_statsmodels(family, has_weights_and_offset):
    sample = SyntheticData.generate_sample(
        family, row_count=1_000, level_count=3, with_weights_and_offset=has_weights_and_offset
    )
    fit, inference = fit_with_inference(sample, shard_boundaries=(0, 100))
    reference = fit_statsmodels(sample, use_t=family.has_estimated_dispersion)
    assert_same_inference(fit, inference, reference)
    null_reference = fit_statsmodels(sample, sample.full_matrix[:, :1])
    assert inference.statistics.null_deviance == pytest.approx(null_reference.deviance, rel=1e-9)
    if not (family.has_estimated_dispersion or has_weights_and_offset):
        assert inference.statistics.aic == pytest.approx(reference.aic, rel=1e-10)


def test_aic_of_weighted_gaussian_counts_variance_parameter():
    sample = replace(
        SyntheticData.generate_sample(make_family("gaussian"), with_weights_and_offset=True), offset=None
    )
    reference = sm.WLS(sample.y, sample.full_matrix, sample.weights).fit()
    assert fit_with_inference(sample)[1].statistics.aic == pytest.approx(reference.aic + 2, rel=1e-10)


@pytest.mark.parametrize("name", ["poisson", "binomial"])
def test_inference_with_pearson_dispersion_matches_quasi_family(name):
    sample = SyntheticData.generate_sample(make_family(name), with_weights_and_offset=True)
    fit, inference = fit_with_inference(sample, use_pearson=True)
    assert_same_inference(fit, inference, fit_statsmodels(sample, scale="X2", use_t=True))
    assert inference.statistics.aic is None


def test_inference_for_multinomial_matches_statsmodels():
    sample = SyntheticData.generate_sample(make_family("multinomial"), level_count=3)
    fit, inference = fit_with_inference(sample)
    reference = sm.MNLogit(sample.y, sample.full_matrix).fit(disp=False, tol=1e-12)
    assert not fit.theta[:, 0].any()
    assert np.isnan(inference.std_error[:, 0]).all()
    assert fit.theta[:, 1:] == pytest.approx(reference.params, abs=1e-8)
    assert inference.std_error[:, 1:] == pytest.approx(reference.bse, rel=1e-7)
    assert inference.statistics.aic == pytest.approx(reference.aic, rel=1e-10)
    assert inference.statistics.null_deviance == pytest.approx(-2 * reference.llnull, rel=1e-7)


def test_inference_on_fold_subset_excludes_held_out_rows():
    sample = replace(
        SyntheticData.generate_sample(make_family("poisson"), with_weights_and_offset=True),
        fold_id=np.arange(300) % 3,
    )
    assert_same_inference(
        *fit_with_inference(sample, fold_ids=(0, 2)), fit_statsmodels(sample.take_rows(sample.fold_id != 1))
    )


def test_inference_with_aliased_term_has_nan_std_error_and_same_statistics():
    sample = SyntheticData.generate_sample(make_family("gamma"))
    original_inference, (_, aliased_inference) = (
        fit_with_inference(sample)[1],
        fit_with_inference(replace(sample, x=sample.x[:, [0, 1, 2, 1]])),
    )
    assert aliased_inference.std_error[:, 0] == pytest.approx(
        [*original_inference.std_error[:, 0], np.nan], nan_ok=True
    )
    assert aliased_inference.statistics.model_dump() == pytest.approx(
        original_inference.statistics.model_dump()
    )


def test_inference_without_solver_variances_has_std_errors_only_if_converged():
    problem = (sample := SyntheticData.generate_sample(make_family("poisson"), level_count=2)).to_problem()
    fit, expected = fit_with_inference(sample)
    descent_fit = replace(fit, variances=None, separated=None)
    assert compute_inference(problem, (0,), descent_fit, False).std_error == pytest.approx(expected.std_error)
    assert np.isnan(
        compute_inference(problem, (0,), replace(descent_fit, converged=False), False).std_error
    ).all()


def test_inference_with_zero_residual_df_has_no_dispersion():
    _, inference = fit_with_inference(SyntheticData.generate_sample(make_family("gamma"), row_count=4))
    assert inference.statistics.dispersion is None
    assert np.isnan(inference.p_value).all()

"""Standard errors, p-values, confidence intervals and AIC of an unpenalised fit, as in R's `glm`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from engine.core.arrays import Floats
from engine.core.parallel import limit_blas_threads
from engine.core.progress import ignore_progress
from engine.data.design_matrix import DesignMatrix, EncodedBlock, FoldIds, TermMetadata
from engine.data.quantiles import compute_target_quantiles
from engine.data.shards import sum_shards
from engine.estimators.linear.clusters import Clusters
from engine.estimators.linear.sandwich import compute_sandwich_variances
from engine.glm.family import Family, LikelihoodTotals, NonsmoothFamily
from engine.metrics.registry import to_finite_or_none
from engine.solvers.base import Penalty, Problem, SolverResult
from engine.solvers.newton.covariance import compute_covariance
from engine.solvers.newton.prepared_shard import PreparedShard
from engine.solvers.newton.problem import NewtonProblem
from engine.solvers.newton.solver import MAX_UNPENALISED_PARAMETERS, NewtonSolver
from engine.solvers.target_summary import TargetSummary
from engine.spec.linear import CovarianceKind
from engine.spec.results import Statistics

_UPPER_QUANTILE = 0.975


@dataclass(frozen=True)
class Inference:
    """Wald statistics of θ. Each array has θ's shape, with NaN for fixed, aliased or separated entries."""

    std_error: Floats
    p_value: Floats
    ci_low: Floats
    ci_high: Floats
    statistics: Statistics


def compute_inference(
    problem: Problem,
    fold_ids: FoldIds,
    fit: SolverResult,
    use_pearson: bool,
    covariance_kind: CovarianceKind = "classical",
    clusters: Clusters | None = None,
) -> Inference:
    """Return Wald tests, 95% intervals and fit statistics for `fit` on the rows in `fold_ids`.

    They use Student's t if the dispersion is estimated, and the normal distribution otherwise. `use_pearson`
    estimates it even if the family fixes it, which defines a quasi-likelihood model without an AIC.
    `covariance_kind` selects the standard errors. With G `clusters`, tests use t on G − 1 degrees of freedom.

    A term with a prior has no statistics, and counts as its effective degrees of freedom, 1 − prior precision
    × variance.
    """
    family = problem.family
    is_nonsmooth = isinstance(family, NonsmoothFamily)
    if fit.variances is None and not is_nonsmooth:
        fit = _attach_coefficient_variances(problem, fold_ids, fit)
    centres = problem.terms.centres * problem.has_intercept
    flat_theta = fit.theta.T.copy()
    flat_theta[:, 0] += centres @ fit.theta[1:]
    null_intercepts = (
        _compute_null_intercepts(problem, fold_ids) if fit.null_intercepts is None else fit.null_intercepts
    )
    with limit_blas_threads():
        sums = sum_shards(
            problem.blocks,
            partial(_sum_fit_statistics, family, centres, fold_ids, flat_theta, null_intercepts),
        )
    row_count, total_weight, deviance, saturated_log_likelihood, null_deviance, chi_square = sums.tolist()
    aliased_count = 0 if fit.aliased is None else int(fit.aliased.sum())
    equation_count = problem.output_count - family.has_score_per_class
    variances = np.full(fit.theta.shape, np.nan) if fit.variances is None else fit.variances.copy()
    precisions = np.append(0, problem.get_prior_precisions(fold_ids))
    is_shrunk = (precisions > 0) & np.isfinite(precisions)
    rank = equation_count * (problem.has_intercept + len(problem.terms) - aliased_count) - float(
        np.nansum(precisions[is_shrunk, None] * variances[is_shrunk])
    )
    variances[is_shrunk] = np.nan
    df_residual = equation_count * int(row_count) - rank

    is_dispersion_estimated = use_pearson or family.has_estimated_dispersion
    has_residual_variance = df_residual > 0 and not is_nonsmooth
    dispersion = (
        (chi_square / df_residual if has_residual_variance else np.nan) if is_dispersion_estimated else 1.0
    )
    log_likelihood = family.compute_log_likelihood(
        LikelihoodTotals(int(row_count), total_weight, deviance, saturated_log_likelihood)
    )
    is_quasi = use_pearson and not family.has_estimated_dispersion
    aic = (
        np.nan
        if log_likelihood is None or is_quasi
        else 2 * (rank + family.has_estimated_dispersion - log_likelihood)
    )
    variance_factor, test_df = dispersion, df_residual if is_dispersion_estimated else None
    has_variance = np.broadcast_to(~is_shrunk[:, None], variances.shape) if is_nonsmooth else variances > 0
    if (covariance_kind != "classical" or is_nonsmooth) and has_variance.any():
        robust_variances = compute_sandwich_variances(problem, fold_ids, fit, covariance_kind, clusters)
        variances = np.where(has_variance, robust_variances, np.nan)
        variance_factor = _compute_small_sample_factor(covariance_kind, clusters, row_count, rank)
        test_df = clusters.count - 1 if clusters else test_df
    with np.errstate(all="ignore"):
        std_error = np.sqrt(variance_factor) * np.sqrt(np.where(variances > 0, variances, np.nan))
        negative_statistic = -np.abs(fit.theta / std_error)
    tail_probability = ndtr(negative_statistic) if test_df is None else stdtr(test_df, negative_statistic)
    half_width = std_error * (
        ndtri(_UPPER_QUANTILE) if test_df is None else stdtrit(test_df, _UPPER_QUANTILE)
    )
    statistics = Statistics(
        aic=to_finite_or_none(aic),
        deviance=to_finite_or_none(deviance),
        null_deviance=to_finite_or_none(null_deviance),
        df_residual=max(round(df_residual), 0),
        dispersion=to_finite_or_none(dispersion),
        clusters=clusters.count if clusters else None,
    )
    return Inference(
        std_error, 2 * tail_probability, fit.theta - half_width, fit.theta + half_width, statistics
    )


def _compute_small_sample_factor(
    covariance_kind: CovarianceKind, clusters: Clusters | None, row_count: float, rank: float
) -> float:
    """Return the degrees-of-freedom correction of sandwich variances, or NaN if `row_count` ≤ `rank`.

    With n = `row_count` and k = `rank`, it is G / (G − 1) · (n − 1) / (n − k) for G `clusters`, 1 if
    `covariance_kind` is `hc3`, and otherwise n / (n − k).
    """
    if row_count <= rank:
        return np.nan
    if clusters:
        return clusters.count / (clusters.count - 1) * (row_count - 1) / (row_count - rank)
    return 1.0 if covariance_kind == "hc3" else row_count / (row_count - rank)


def _attach_coefficient_variances(problem: Problem, fold_ids: FoldIds, fit: SolverResult) -> SolverResult:
    """Return a gradient descent `fit` with `aliased` and `variances`, computed on `fold_ids` of `problem`.

    The variances are omitted if the fit did not converge or an aliased term has a nonzero coefficient. A
    `fit` with more than `MAX_UNPENALISED_PARAMETERS` coefficients is returned unchanged.
    """
    if fit.theta.size > MAX_UNPENALISED_PARAMETERS:
        return fit
    newton_problem = NewtonProblem(problem)
    aliased_mask = newton_problem.compute_basis(fold_ids).aliased
    if not fit.converged or fit.theta[1:][aliased_mask].any():
        return replace(fit, aliased=aliased_mask)
    covariance, _ = compute_covariance(
        newton_problem,
        newton_problem.build_objective(fold_ids, Penalty(), aliased_mask),
        newton_problem.flatten_theta(fit.theta),
    )
    return replace(fit, aliased=aliased_mask, variances=covariance.diagonal().reshape(fit.theta.shape))


def _compute_null_intercepts(problem: Problem, fold_ids: FoldIds) -> Floats:
    """Return the intercepts, shape (outputs,), of the intercept-only model of `problem` on `fold_ids`.

    They are fitted iteratively if there is an offset, and otherwise computed in closed form.
    """
    target_summary = TargetSummary.from_problem(problem)
    if not (target_summary.has_offset and problem.has_intercept):
        return estimate_null_intercepts(target_summary, fold_ids)
    intercepts: Floats = fit_null_intercepts(problem, [fold_ids])[0]
    return intercepts


def estimate_null_intercepts(target_summary: TargetSummary, fold_ids: FoldIds) -> Floats:
    """Return the intercepts, shape (outputs,), of the intercept-only model on the rows in `fold_ids`.

    They are computed without iteration from `target_summary`, and are exact only if there is no offset.
    """
    problem = target_summary.problem
    if problem.family.quantile and problem.has_intercept:
        return compute_target_quantiles(problem.blocks, [fold_ids], problem.family.quantile)
    return target_summary.compute_null_intercepts(fold_ids)


def fit_null_intercepts(problem: Problem, training_sets: Sequence[FoldIds]) -> Floats:
    """Fit the model with only an intercept and the offset to each training set: shape (sets, outputs)."""
    if quantile := problem.family.quantile:
        return compute_target_quantiles(problem.blocks, training_sets, quantile)[:, None]
    no_terms = TermMetadata([], [], np.zeros(0, np.bool_), np.zeros(0), np.zeros(0, np.intp))
    null_problem = replace(
        problem,
        blocks=problem.blocks.derive_shards(_drop_design_matrix),
        terms=no_terms,
        has_intercept=True,
        on_progress=ignore_progress,
        prior_precisions={},
    )
    return NewtonSolver(null_problem).fit_paths(training_sets, np.zeros(1), 0.0).thetas[:, 0, 0]


def _drop_design_matrix(block: EncodedBlock) -> EncodedBlock:
    """Return `block` with an empty design matrix."""
    return replace(block, design=DesignMatrix(block.design.row_count, []))


def _sum_fit_statistics(
    family: Family,
    centres: Floats,
    fold_ids: FoldIds,
    flat_theta: Floats,
    null_intercepts: Floats,
    block: EncodedBlock,
) -> Floats:
    """Return the goodness-of-fit sums under `family`, over the rows of `block` that are in `fold_ids`.

    In order: row count, Σw, deviance, saturated log-likelihood, null deviance and Pearson's χ². `flat_theta`
    has the coefficients of the terms centred at `centres`, and `null_intercepts` defines the null model.
    """
    row_mask = block.get_fold_mask(fold_ids)
    if not row_mask.any():
        return np.zeros(6)
    row_selector = slice(None) if row_mask.all() else np.flatnonzero(row_mask)
    y, scores = (
        block.target[row_selector],
        PreparedShard.from_block(centres, family, block).compute_scores(flat_theta[None], row_selector)[0],
    )
    weights = np.ones(len(y)) if block.weights is None else block.weights[row_selector]
    null_scores = np.broadcast_to(null_intercepts, scores.shape)
    if block.offset is not None and not family.has_score_per_class:
        null_scores = null_scores + block.offset[row_selector]
    is_in_domain = not family.loss_functions.requires_positive_scores or null_scores.min() > 0
    return np.array(
        [
            len(y),
            weights.sum(),
            2 * weights @ family.compute_loss(y, scores),
            family.compute_saturated_log_likelihood(y, weights).sum(),
            2 * weights @ family.compute_loss(y, null_scores) if is_in_domain else np.nan,
            weights @ family.compute_squared_pearson_residuals(y, family.compute_mean(scores)),
        ]
    )

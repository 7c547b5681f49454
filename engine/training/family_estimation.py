"""The properties of a family that depend on the residuals: an `auto` parameter, and a loss's bandwidth.

Both are estimated once, on the final fit's rows, so that all folds have the same loss and deviance.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.optimize import minimize

from engine.core.arrays import Floats
from engine.core.progress import ignore_progress
from engine.data.design_matrix import DesignMatrix, EncodedBlock, FoldIds
from engine.data.sampling import gather_rows, sample_indices
from engine.data.shards import sum_shards
from engine.estimators.fit_result import FitResult, RecordDetails, Trainer
from engine.glm.family import Family
from engine.glm.quantile_families import Quantile, SmoothedQuantile
from engine.glm.residual_histogram import ResidualHistogram
from engine.model_selection.scoring import ModelSet
from engine.preprocessing.context import TrainingContext
from engine.preprocessing.folds import Split
from engine.preprocessing.resampling import restrict_to_split
from engine.spec.additive import AdditiveSpec
from engine.spec.family import FamilySpec
from engine.spec.linear import LinearSpec
from engine.spec.results import Diagnostic, Statistics
from engine.training.quantile_correction import correct_quantile_intercept

_MAX_PROFILE_FITS, _MAX_BANDWIDTH_FITS = 12, 4
# Relative changes of the parameter at which the estimate is final. A fit that selects a penalty or
# smoothing is not a smooth function of the parameter, and costs more.
_EXACT_TOLERANCE, _INEXACT_TOLERANCE = 1e-5, 2e-2
_DIFFERENCE_STEP = 1e-4  # in the log of the parameter and of the dispersion
_MAX_LOG_DISPERSION = 40.0
_BANDWIDTH_SAMPLE_ROWS = 20_000
# A pilot fit whose bandwidth is larger than this multiple of the next one is too smooth to be the last.
_MAX_BANDWIDTH_RATIO = 8.0

_FittedRows = tuple[Floats, Floats, Floats]  # each row's target, fitted mean and weight


def fit_with_estimated_family(context: TrainingContext, trainer: Trainer) -> FitResult:
    """Fit `context` with `trainer`, first estimating any family setting that depends on the data.

    That is an `auto` `power` or `alpha`, or the smoothing bandwidth of a nonlinear model's quantile loss. In
    the latter case, the intercept is then corrected on the held-out residuals.
    """
    model = context.spec.model
    if not isinstance(model, FamilySpec):
        return trainer(context)
    if model.has_estimated_parameter:
        return _fit_by_profile_likelihood(context, trainer)
    if isinstance(family := context.family, Quantile) and not isinstance(model, LinearSpec):
        fit = trainer(replace(context, estimated_family=_estimate_smoothed_family(context, family, trainer)))
        return correct_quantile_intercept(context, fit, family.parameter)
    return trainer(context)


def _build_pilot_context(context: TrainingContext) -> TrainingContext:
    """Return a copy of `context` for one preliminary additive fit on `context.final_fit_fold_ids`.

    Even a boosting spec is replaced, because boosting's training residuals underestimate the error variance.
    """
    model = context.spec.model
    assert isinstance(model, FamilySpec)
    if not isinstance(model, AdditiveSpec):
        model = AdditiveSpec(kind="additive", **model.get_family_options())
    pilot_context = restrict_to_split(context, Split(context.final_fit_fold_ids, ()))
    return replace(
        pilot_context,
        spec=pilot_context.spec.model_copy(update={"model": model}),
        on_progress=ignore_progress,
    )


def _estimate_smoothed_family(context: TrainingContext, family: Quantile, trainer: Trainer) -> Family:
    """Return the quantile loss `family`, smoothed with a bandwidth that is estimated from residuals.

    `trainer` repeats a preliminary fit of `context` until the bandwidth shrinks by a factor of at most
    `_MAX_BANDWIDTH_RATIO`.
    """
    summary, pilot_context = context.row_summary, _build_pilot_context(context)
    row_indices = np.flatnonzero(np.isin(context.fold_assignment.fold_id, context.final_fit_fold_ids))
    row_indices = row_indices[sample_indices(len(row_indices), _BANDWIDTH_SAMPLE_ROWS, 0)]
    sample = gather_rows(context.rows, summary.shard_sizes, row_indices)
    target = context.target_encoding.to_fitted_scale(sample.target)

    def smooth_family(scores: Floats | float) -> SmoothedQuantile:
        """Return `family` with a bandwidth chosen from the residuals of the predictions `scores`.

        The residuals are centred on their quantile, to remove the bias that a large bandwidth causes.
        """
        residuals = target - scores
        residuals -= np.quantile(residuals, family.parameter, method="inverted_cdf")
        return replace(
            family.smooth_for_residuals(ResidualHistogram.from_residuals(residuals)), use_irls=True
        )

    smoothed_family = smooth_family(0.0 if sample.offset is None else sample.offset)
    for _ in range(_MAX_BANDWIDTH_FITS):
        pilot_bandwidth = smoothed_family.bandwidth
        fit = trainer(replace(pilot_context, estimated_family=smoothed_family))
        smoothed_family = smooth_family(
            fit.models.predict_expected_values(fit.encode_rows(context.target_encoding, sample))[0]
        )
        if pilot_bandwidth <= _MAX_BANDWIDTH_RATIO * smoothed_family.bandwidth:
            break
    return smoothed_family


def _fit_by_profile_likelihood(context: TrainingContext, trainer: Trainer) -> FitResult:
    """Run `trainer` at the family parameter that maximises the profile likelihood.

    Fits of the means alternate with maximisations of the likelihood at those means. The means and the family
    parameter are orthogonal, so a few iterations reach the joint maximum. Return the fit of `context`, with
    the estimate in its statistics and diagnostics.
    """
    family, is_linear = context.family, isinstance(context.spec.model, LinearSpec)
    pilot_context = context if is_linear else _build_pilot_context(context)
    log_parameters = np.array([np.log(family.parameter), *[0.0] * family.has_estimated_dispersion])
    for _ in range(_MAX_PROFILE_FITS):
        fit = trainer(replace(pilot_context, estimated_family=family))
        log_parameters = _maximise_likelihood(context, fit, family, log_parameters)
        tolerance = _EXACT_TOLERANCE if is_linear and not fit.search else _INEXACT_TOLERANCE
        if abs(log_parameters[0] - np.log(family.parameter)) <= tolerance:
            break
        family = family.replace_parameter(float(np.exp(log_parameters[0])))
    return _record_parameter_estimate(
        fit if is_linear else trainer(replace(context, estimated_family=family))
    )


def _maximise_likelihood(
    context: TrainingContext, fit: FitResult, family: Family, initial_log_parameters: Floats
) -> Floats:
    """Return the log of the parameter of `family` that maximises the likelihood at the means of `fit`.

    If the family estimates a dispersion, the log of the relative dispersion is a second element. L-BFGS-B
    starts from `initial_log_parameters`, which has the same layout.
    """
    summary = context.row_summary
    fitted_rows = fit.blocks.copy_with_added_bytes(24 * summary.row_count).derive_shards(
        partial(_select_fitted_rows, fit.models, context.final_fit_fold_ids)
    )
    steps = _DIFFERENCE_STEP * np.eye(len(initial_log_parameters))

    def compute_cost_and_gradient(log_parameters: Floats) -> tuple[float, Floats]:
        """Return the mean negative log-likelihood at `log_parameters`, and its numerical gradient."""
        points = [*(log_parameters + steps), *(log_parameters - steps)]
        sums = sum_shards(fitted_rows, partial(_sum_log_likelihoods, family, summary.target_mean, points))
        upper_costs, lower_costs = -sums[1:].reshape(2, -1) / sums[0]
        return float((upper_costs + lower_costs).mean() / 2), (upper_costs - lower_costs) / (
            2 * _DIFFERENCE_STEP
        )

    bounds = [tuple(np.log(family.estimation_range)), (-_MAX_LOG_DISPERSION, _MAX_LOG_DISPERSION)]
    options = {"ftol": 1e-13, "gtol": 1e-8, "maxfun": 60, "maxls": 10}
    result = minimize(
        compute_cost_and_gradient,
        initial_log_parameters,
        jac=True,
        method="L-BFGS-B",
        bounds=bounds[: len(initial_log_parameters)],
        options=options,
    )
    return np.asarray(result.x)


def _select_fitted_rows(models: ModelSet, fold_ids: FoldIds, block: EncodedBlock) -> _FittedRows:
    """Return the targets, fitted means and weights of the rows of `block` in the folds `fold_ids`.

    The means are predicted by the first of `models`.
    """
    row_indices = np.flatnonzero(block.get_fold_mask(fold_ids))
    means = models.predict_expected_values(block, row_indices)[0].copy() if len(row_indices) else np.zeros(0)
    weights = np.ones(len(row_indices)) if block.weights is None else block.weights[row_indices]
    return block.target[row_indices], means, weights


def _sum_log_likelihoods(
    family: Family, target_mean: float, log_points: Sequence[Floats], fitted_rows: _FittedRows
) -> Floats:
    """Return the row count of `fitted_rows`, then their log-likelihood at each of `log_points`.

    A point is the log of the parameter of `family` and, optionally, of the dispersion. The dispersion is
    relative to `target_mean`² / V(`target_mean`), where V is the variance function, so that it has no units.
    """
    target, means, weights = fitted_rows
    sums = [float(len(target))]
    for log_parameter, *log_dispersion in log_points:
        trial_family = family.replace_parameter(float(np.exp(log_parameter)))
        precisions = weights
        if log_dispersion:
            precisions = weights * (
                trial_family.compute_variance(target_mean) / target_mean**2 / np.exp(log_dispersion[0])
            )
        sums.append(
            trial_family.compute_saturated_log_density(target, precisions).sum()
            - (precisions * trial_family.compute_deviance(target, means)).sum() / 2
        )
    return np.array(sums)


def _record_parameter_estimate(fit: FitResult) -> FitResult:
    """Return `fit` with the estimated family parameter added to its statistics and diagnostics.

    The AIC increases by 2 for the additional parameter.
    """
    family = fit.family
    assert family
    assert family.parameter_name

    def build_details(sample: DesignMatrix) -> RecordDetails:
        """Return the training record's fields for `sample`, with the family parameter and adjusted AIC."""
        details = fit.build_details(sample)
        statistics = details.get("statistics", Statistics())
        aic = None if statistics.aic is None else statistics.aic + 2
        details["statistics"] = statistics.model_copy(
            update={"aic": aic, str(family.parameter_name): family.parameter}
        )
        return details

    message = f"`{family.parameter_name}` was estimated as {family.parameter:.4g}, by profile likelihood."
    if np.isclose(family.parameter, family.estimation_range, rtol=1e-3, atol=1e-6).any():
        lower_bound, upper_bound = family.estimation_range
        message += (
            f" That is at an end of its range, {lower_bound:g} to {upper_bound:g}, "
            "so another `family` may fit better."
        )
    diagnostic = Diagnostic(code="estimated_parameter", severity="info", message=message)
    return replace(fit, build_details=build_details, diagnostics=[*fit.diagnostics, diagnostic])

"""Validation and learning curves: one spec scored at several parameter values, on the same folds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from engine.core.arrays import Floats
from engine.core.errors import EngineError
from engine.core.progress import Progress, ProgressCallback, ignore_progress
from engine.data.sampling import gather_rows, sample_indices
from engine.data.shards import DataSource
from engine.data.table import Table
from engine.estimators.fit_result import FitResult
from engine.experiments.bias_variance import LossCurve, diagnose_learning_curve, diagnose_validation_curve
from engine.experiments.spec import CurveResult, CurveSpec, apply_overrides
from engine.features.bases import Polynomial
from engine.metrics.registry import to_json_list
from engine.model_selection.scoring import Scores, score_candidates
from engine.preprocessing.column_binding import bind_spec
from engine.preprocessing.context import TrainingContext, prepare_training
from engine.preprocessing.resampling import build_subsampler, compute_mean_training_size, restrict_to_split
from engine.preprocessing.spec_validation import get_fold_column
from engine.spec.results import Diagnostic, Metrics
from engine.spec.splits import KFold
from engine.spec.training import TrainingSpec
from engine.training.diagnostics import check_baseline_margin, compute_bonferroni_margin
from engine.training.evaluation import compute_evaluation
from engine.training.pipeline import fit_estimator, fix_family_parameter
from engine.training.threshold_choice import choose_threshold

_DEFAULT_FRACTIONS = (0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)
_DEFAULT_DEPTHS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20)
_MAX_DEFAULT_DEGREE = 10
_NOT_CONVERGED_CODES = ("not_converged", "validation_not_converged")
_DEFAULT_LAMBDA_COUNT = 20
_MAX_POLYNOMIAL_TERMS = 500
_REFERENCE_TREE_ROWS, _MIN_ROWS_FOR_SINGLE_SPLIT = 10_000, 2_000


@dataclass(frozen=True)
class _CurvePoint:
    """The training and held-out scores at one value of the varied parameter."""

    train_score: float
    held_out_scores: Scores
    metrics: Metrics
    convergence_diagnostic: Diagnostic | None  # set if one of its fits did not converge


@dataclass(frozen=True)
class _CurvePlan:
    """The values of the varied parameter, and the functions that prepare and fit the model at each."""

    values: Sequence[float]  # in ascending order
    build_context: Callable[[float], TrainingContext]
    fit: Callable[[TrainingContext], FitResult] = fit_estimator


def compute_curve(
    dataset: Table | DataSource, spec: CurveSpec, on_progress: ProgressCallback = ignore_progress
) -> CurveResult:
    """Return the training and held-out scores of `spec` on `dataset` at each value of `spec.vary`.

    A value that fails has null scores and a diagnostic. If every value fails, raise the first error. A value
    that does not converge has a diagnostic; an unconverged λ also has null scores, unless no λ converges.
    """
    source = DataSource.from_table(dataset) if isinstance(dataset, Table) else dataset
    context = _prepare_base_context(source, spec, on_progress)
    plan = _PLAN_BUILDERS[spec.vary](source, context, sorted(set(spec.values or ())))
    points: dict[float, _CurvePoint] = {}
    failures: dict[float, EngineError] = {}
    for index, value in enumerate(plan.values):
        on_progress(
            {
                "stage": "validating",
                "candidate": f"{spec.vary} {value:g}",
                "fraction": index / len(plan.values),
            }
        )
        try:
            point_context = plan.build_context(value)
            points[value] = _score_curve_point(point_context, plan.fit(point_context))
        except EngineError as error:
            failures[value] = error
    if not points:
        raise next(iter(failures.values()))
    unconverged_diagnostics = {
        value: point.convergence_diagnostic for value, point in points.items() if point.convergence_diagnostic
    }
    is_excluded = (
        spec.vary == "lambda" and spec.exclude_unconverged and len(unconverged_diagnostics) < len(points)
    )
    for value, diagnostic in unconverged_diagnostics.items():
        failures[value] = EngineError(
            diagnostic.code, diagnostic.message + " This value was excluded." * is_excluded
        )
        if is_excluded:
            del points[value]
    reference_loss = _estimate_reference_tree_loss(context) if spec.vary == "training_size" else np.nan
    return _build_curve_result(spec, context, plan.values, points, failures, reference_loss)


def _estimate_reference_tree_loss(context: TrainingContext) -> float:
    """Return a pruned tree's held-out loss plus its standard error, on a sample of the rows of `context`.

    Return NaN if the model is nonparametric, its metric is not comparable, or the tree can't be fitted.
    """
    spec, row_count = context.spec, context.row_summary.row_count
    family = spec.model.get_family()
    is_comparable = context.metric_name != "deviance" or family is None or family.name == "gaussian"
    if spec.model.is_nonparametric or not is_comparable:
        return np.nan
    row_indices = sample_indices(row_count, _REFERENCE_TREE_ROWS, spec.seed)
    sample = gather_rows(context.rows, context.row_summary.shard_sizes, row_indices).table
    if (name := get_fold_column(spec)) and name not in sample.columns and context.row_summary.fold_keys:
        sample = sample.with_columns(
            {name: context.row_summary.fold_keys.take_rows(row_indices).drop_unused_levels()}
        )
    # The sample is already filtered, and contains the derived columns and no unused ones.
    tree_overrides: dict[str, Any] = {
        "model": {"kind": "tree"},
        "filter": None,
        "exclude": [],
        "input_types": {},
    }
    tree_overrides["categorical"] = [name for name in spec.categorical if name in sample.columns]
    try:
        tree_spec = apply_overrides(spec.model_copy(update={"derive": {}}), tree_overrides)
        tree_context = prepare_training(DataSource.from_table(sample), tree_spec, context.on_progress)
        search = fit_estimator(
            tree_context
            if row_count < _MIN_ROWS_FOR_SINGLE_SPLIT
            else restrict_to_split(tree_context, tree_context.splits[-1])
        ).search
    except EngineError:  # for example, the spec has an offset, which a tree doesn't support
        return np.nan
    assert search and search.best.mean is not None
    loss = 1 - search.best.mean if context.metric.higher_is_better else search.best.mean
    return loss + (search.best.std_error or 0)


def _prepare_base_context(
    source: DataSource, spec: CurveSpec, on_progress: ProgressCallback
) -> TrainingContext:
    """Prepare the training context of `spec` on `source` that all points of a curve are derived from.

    It uses k-fold validation if the default would be no validation. Automatic regularisation is disabled (see
    `get_curve_overrides`), so that the curve describes the requested model. `on_progress` receives only empty
    heartbeat updates.
    """
    # Text columns require a penalty, so the spec is bound before the overrides are applied.
    bound_spec = bind_spec(apply_overrides(spec, {}), source.schema).spec
    model = bound_spec.model
    base_spec = apply_overrides(
        spec.model_copy(update={"model": model, "text": bound_spec.text}),
        {"model": model.get_curve_overrides(spec.vary)},
    )
    base_spec = fix_family_parameter(source, base_spec)

    def send_heartbeat(progress: Progress) -> None:
        """Call `on_progress` with an empty update, since `progress` would overwrite the curve's progress."""
        on_progress({})

    context = prepare_training(source, base_spec, send_heartbeat)
    if not context.splits:
        return prepare_training(source, apply_overrides(base_spec, {"validation": KFold()}), send_heartbeat)
    # No final model is stored, so a single holdout needs no refit on all rows.
    return replace(context, spec=context.spec.model_copy(update={"refit": len(context.splits) > 1}))


def _replace_model_options(context: TrainingContext, **fields: Any) -> TrainingContext:
    """Return a copy of `context` with `fields` set in its model spec, without validation."""
    model = context.spec.model.model_copy(update=fields)
    return replace(context, spec=context.spec.model_copy(update={"model": model}))


def _plan_training_sizes(
    source: DataSource, context: TrainingContext, requested_values: Sequence[float]
) -> _CurvePlan:
    """Return a learning curve's training row counts, with a function that subsamples `context` to each.

    `requested_values` are fractions (up to 1) or row counts; if it is empty, `_DEFAULT_FRACTIONS` are used.
    Raise `too_few_rows` if a count exceeds the training rows. `source` is unused.
    """
    training_row_count = compute_mean_training_size(context)
    if requested_values and requested_values[-1] > np.ceil(training_row_count):
        raise EngineError(
            "too_few_rows",
            f"`values` requests {requested_values[-1]:,.0f} rows, but the folds train on "
            f"{training_row_count:,.0f}. Use smaller row counts, or fractions up to 1.",
        )
    fractions = sorted(
        value if value <= 1 else min(value / training_row_count, 1)
        for value in requested_values or _DEFAULT_FRACTIONS
    )
    subsample_context = build_subsampler(context)
    fraction_by_size = {
        float(round(compute_mean_training_size(subsample_context(fraction)))): fraction
        for fraction in fractions
    }
    return _CurvePlan(
        list(fraction_by_size), lambda row_count: subsample_context(fraction_by_size[row_count])
    )


def _plan_depth_curve(
    source: DataSource, context: TrainingContext, requested_values: Sequence[float]
) -> _CurvePlan:
    """Return a validation curve's tree depths, with the functions that fit `context` at each depth.

    The depths are `requested_values`, or `_DEFAULT_DEPTHS` if that is empty. If a shallower tree is a
    truncation of a deeper one, this function fits the deepest for reuse. `source` is unused.
    """
    field_name = context.spec.model.tunable_parameters["max_depth"]
    plan = _CurvePlan(
        requested_values or [depth for depth in _DEFAULT_DEPTHS if depth <= context.spec.model.depth_limit],
        lambda depth: _replace_model_options(context, **{field_name: int(depth)}),
    )
    if not context.spec.model.is_nested_by_depth:
        return plan
    try:
        deepest_fit = fit_estimator(plan.build_context(plan.values[-1]))
    except EngineError:  # shallower trees may still fit in memory
        return plan

    def truncate_deepest_fit(point_context: TrainingContext) -> FitResult:
        """Return the fit of the curve's deepest tree, truncated to the depth in `point_context.spec`."""
        assert deepest_fit.truncate_to_depth
        return deepest_fit.truncate_to_depth(getattr(point_context.spec.model, field_name))

    return replace(plan, fit=truncate_deepest_fit)


def _plan_lambda_curve(
    source: DataSource, context: TrainingContext, requested_values: Sequence[float]
) -> _CurvePlan:
    """Return a validation curve's penalty strengths λ, with a function that sets each in `context`.

    They are `requested_values` or, if that is empty, a subset of the values of a penalty search that this
    function runs. If `l1_ratio` is a list, it is fixed at the value with the best search score. `source` is
    unused.
    """
    model = context.spec.model
    fixed_options: dict[str, Any] = {"select": None}
    if not requested_values or isinstance(getattr(model, "l1_ratio", None), list):
        search = fit_estimator(context).search
        assert search
        searched_lambdas = sorted(
            candidate.lambda_ for candidate in search.candidates if candidate.l1_ratio == search.best.l1_ratio
        )
        indices = np.linspace(0, len(searched_lambdas) - 1, _DEFAULT_LAMBDA_COUNT).round().astype(int)
        requested_values = requested_values or sorted(
            {search.best.lambda_, *(searched_lambdas[index] for index in indices)}
        )
        fixed_options |= {"l1_ratio": search.best.l1_ratio} if getattr(model, "l1_ratio", None) else {}
    field_name = model.tunable_parameters["lambda"]
    return _CurvePlan(
        requested_values,
        lambda strength: _replace_model_options(context, **fixed_options, **{field_name: float(strength)}),
    )


def _plan_degree_curve(
    source: DataSource, context: TrainingContext, requested_values: Sequence[float]
) -> _CurvePlan:
    """Return a validation curve's polynomial degrees, with a function that prepares `source` for each.

    A default basis is added if the spec of `context` has no polynomial one. The degrees are
    `requested_values`, or else 1, 2 and those whose term count is below both `_MAX_POLYNOMIAL_TERMS` and the
    training row count.
    """
    fixed_bases = [basis for basis in context.spec.basis if not isinstance(basis, Polynomial)]
    polynomials = [basis for basis in context.spec.basis if isinstance(basis, Polynomial)] or [
        _build_default_polynomial(context)
    ]

    def build_polynomials(degree: float) -> list[Polynomial]:
        """Return a copy of each basis in `polynomials`, with its degree set to `degree`."""
        return [basis.model_copy(update={"degree": int(degree)}) for basis in polynomials]

    def build_context(degree: float) -> TrainingContext:
        """Prepare a training context whose polynomial bases have `degree`."""
        spec = apply_overrides(
            context.spec,
            {"basis": [basis.model_dump() for basis in [*fixed_bases, *build_polynomials(degree)]]},
        )
        return prepare_training(source, spec, context.on_progress)

    equation_count = len(context.target_encoding.classes) - 1 if context.target_encoding.is_per_class else 1
    max_terms = min(_MAX_POLYNOMIAL_TERMS / equation_count, compute_mean_training_size(context))
    feasible_degrees = [
        degree
        for degree in range(3, _MAX_DEFAULT_DEGREE + 1)
        if sum(basis.count_terms() for basis in build_polynomials(degree)) < max_terms
    ]
    return _CurvePlan(requested_values or [1, 2, *feasible_degrees], build_context)


def _build_default_polynomial(context: TrainingContext) -> Polynomial:
    """Return a cubic basis in the numeric features of `context`, for a spec that has no polynomial basis.

    Features that are binary, categorical or already in a basis are excluded. Cross terms are included if the
    total is at most `_MAX_POLYNOMIAL_TERMS` terms. Raise `invalid_spec` if no feature remains.
    """
    spec: TrainingSpec = context.spec
    excluded_columns = {*spec.categorical, *(name for basis in spec.basis for name in basis.columns)}
    columns = context.schema.columns
    numeric_columns = [
        name
        for name in context.feature_statistics.features
        if columns[name].type == "number"
        and name not in excluded_columns
        and columns[name].distinct_count != 2
    ]
    if not numeric_columns:
        raise EngineError("invalid_spec", "`vary: degree` needs a numeric feature, but there is none.")
    cubic = Polynomial(kind="polynomial", columns=numeric_columns, degree=3)
    return cubic.model_copy(update={"cross": cubic.count_terms() <= _MAX_POLYNOMIAL_TERMS})


_PLAN_BUILDERS = {
    "training_size": _plan_training_sizes,
    "max_depth": _plan_depth_curve,
    "lambda": _plan_lambda_curve,
    "degree": _plan_degree_curve,
}


def _score_curve_point(context: TrainingContext, fit_result: FitResult) -> _CurvePoint:
    """Return the scores of the fold models of `fit_result` on their training and held-out rows.

    The final fit is not used for the training score, so that both scores describe the same models.
    """
    fold_models = fit_result.fold_models
    train_scores = score_candidates(
        context, fit_result.blocks, fold_models, fit_result.family, should_score_training_rows=True
    )
    held_out_scores = score_candidates(context, fit_result.blocks, fold_models, fit_result.family)
    if len(context.splits) > 1:
        std_error = held_out_scores.folds.std(axis=-1, ddof=1) / np.sqrt(len(context.splits))
        held_out_scores = replace(held_out_scores, std_error=std_error)
    convergence_diagnostics = (
        diagnostic for diagnostic in fit_result.diagnostics if diagnostic.code in _NOT_CONVERGED_CODES
    )
    return _CurvePoint(
        float(train_scores.mean[0]),
        held_out_scores,
        compute_evaluation(
            choose_threshold(context, fit_result).context, fit_result, should_rank=False
        ).metrics,
        next(convergence_diagnostics, None),
    )


def _build_curve_result(
    spec: CurveSpec,
    context: TrainingContext,
    values: Sequence[float],
    points: dict[float, _CurvePoint],
    failures: dict[float, EngineError],
    reference_loss: float,
) -> CurveResult:
    """Return the `CurveResult` of `spec`: the scores at each of `values`, and a bias-variance verdict.

    `points` has the scores by parameter value, and `failures` the errors, which become diagnostics.
    `reference_loss` is a decision tree's held-out loss, for a learning curve. Raise `metric_undefined` if the
    metric of `context` has no held-out value.
    """

    def collect_series(get_value: Callable[[_CurvePoint], float]) -> Floats:
        """Return `get_value` of the scores at each value of the varied parameter, or NaN if it failed."""
        return np.array([get_value(points[value]) if value in points else np.nan for value in values])

    train_scores, validation_scores = (
        collect_series(lambda point: point.train_score),
        collect_series(lambda point: point.held_out_scores.mean[0]),
    )
    std_error = collect_series(lambda point: point.held_out_scores.std_error[0])
    if np.isnan(validation_scores).all():
        raise EngineError(
            "metric_undefined",
            f"The metric `{context.metric_name}` has no value on the held-out rows. Choose another metric.",
        )
    # Order the scored points from the simplest model or the fewest rows. A larger λ is simpler.
    scored_indices = np.flatnonzero(~np.isnan(validation_scores))[:: -1 if spec.vary == "lambda" else 1]
    displayed_values = [float(value) if spec.vary == "lambda" else int(value) for value in values]
    baseline_score = points[max(points)].metrics.baseline[context.metric_name]
    assert not isinstance(baseline_score, list)
    losses = LossCurve.from_scores(
        context.metric,
        [displayed_values[index] for index in scored_indices],
        train_scores[scored_indices],
        validation_scores[scored_indices],
        std_error[scored_indices],
        baseline_score,
    )
    best_index, one_se_index = scored_indices[losses.best_index], scored_indices[losses.one_se_index]
    baseline_diagnostic = check_baseline_margin(
        points[values[best_index]].metrics, compute_bonferroni_margin(len(scored_indices))
    )
    if spec.vary == "training_size":
        verdict, explanation = diagnose_learning_curve(
            losses, is_better_than_baseline=not baseline_diagnostic, reference_loss=reference_loss
        )
    else:
        verdict, explanation = diagnose_validation_curve(
            losses, spec.vary, is_better_than_baseline=not baseline_diagnostic
        )
    failure_diagnostics = [
        Diagnostic(code=error.code, severity="warning", message=f"At {spec.vary} {value:g}: {error.detail}")
        for value, error in failures.items()
    ]
    return CurveResult(
        vary=spec.vary,
        metric=context.metric_name,
        values=displayed_values,
        train=to_json_list(train_scores),
        validation=to_json_list(validation_scores),
        std_error=to_json_list(std_error),
        baseline=baseline_score,
        best=displayed_values[one_se_index if spec.select == "one_se" else best_index],
        one_se=displayed_values[one_se_index],
        verdict=verdict,
        explanation=explanation,
        diagnostics=[*filter(None, [baseline_diagnostic]), *failure_diagnostics],
    )

"""Diagnostics that apply to every model kind. Each check returns a `Diagnostic`, or None if it passes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import cast, get_args

import numpy as np

from engine.core.arrays import count_codes
from engine.core.number_format import format_distinct_values, format_probability
from engine.data.column_names import format_names
from engine.glm.family import Family
from engine.metrics.registry import ClassMetrics, MetricValues
from engine.preprocessing.context import TrainingContext
from engine.preprocessing.row_selection import format_dropped_counts
from engine.spec.results import Diagnostic, Metrics, Severity
from engine.spec.splits import Holdout, KFold
from engine.training.evaluation import Evaluation
from engine.training.scored_sample import ScoredSample

# A gain over the baseline of fewer paired standard errors than this is not statistically significant.
MIN_SIGNIFICANT_MARGIN = 2.0
_LEAK_MIN_SCORE = 0.999
_LEAK_MIN_IMPORTANCE = 0.95
_LEAK_MAX_FEATURES = 3
_LEAK_MIN_ROWS = 50
_MIN_CLASS_RECALL = 0.05
_OVERDISPERSION_THRESHOLD = 1.5
_MAX_SCORE_DIFFERENCE = {"r2": 0.15, "accuracy": 0.1}


@dataclass(frozen=True)
class DiagnosticContext:
    """The inputs of the diagnostic checks: the training context and the evaluation of the fit."""

    training_context: TrainingContext
    family: Family | None
    sample: ScoredSample
    evaluation: Evaluation
    importances: Mapping[str, float]  # fractions of the total, in descending order
    has_robust_errors: bool = False  # if so, the standard errors don't assume the family's variance

    @property
    def metrics(self) -> Metrics:
        """The training, validation and baseline metrics of the fit."""
        return self.evaluation.metrics

    @property
    def score_name(self) -> str:
        """The name of the metric that is 1 for a perfect model: "accuracy" for a classifier, else "r2"."""
        return "accuracy" if self.training_context.target_encoding.classes else "r2"

    @property
    def held_out_score(self) -> float:
        """The held-out value of `score_name`: the pooled R², or the mean accuracy over the folds."""
        return (
            self.evaluation.pooled_r2
            if self.score_name == "r2"
            else _get_metric_value(self.metrics.validation, self.score_name)
        )


def collect_diagnostics(
    context: DiagnosticContext, existing_diagnostics: Sequence[Diagnostic]
) -> list[Diagnostic]:
    """Return the diagnostics of the fit in `context` plus `existing_diagnostics`, most severe first."""
    checks = (
        _check_dropped_rows,
        _check_duplicate_rows,
        _check_non_finite_formulas,
        _check_missing_validation,
        _check_rare_classes,
        _check_class_recall,
        _check_shuffled_dates,
        _check_target_leak,
        _check_overfitting,
        _check_overdispersion,
        _check_baseline_gain,
    )
    diagnostics = [*existing_diagnostics, *filter(None, (check(context) for check in checks))]
    return sorted(diagnostics, key=lambda diagnostic: get_args(Severity).index(diagnostic.severity))


def check_baseline_margin(metrics: Metrics, min_margin: float = MIN_SIGNIFICANT_MARGIN) -> Diagnostic | None:
    """Report `no_better_than_baseline` if `metrics.baseline_margin` is below `min_margin` standard errors.

    For a model selected as the best of several, pass the result of `compute_bonferroni_margin`.
    """
    if metrics.baseline_margin is None or metrics.baseline_margin >= min_margin:
        return None
    margin_text, required_text = format_distinct_values(
        [metrics.baseline_margin, min_margin], lambda value, decimals: f"{value:.{decimals}f}", 1
    )
    return Diagnostic(
        code="no_better_than_baseline",
        severity="severe",
        message=f"On held-out rows the gain over a constant prediction is {margin_text} "
        f"standard errors, below the {required_text} required for statistical significance. "
        "Add rows or better features.",
    )


def compute_bonferroni_margin(candidate_count: int) -> float:
    """Return `MIN_SIGNIFICANT_MARGIN` with its normal tail probability divided by `candidate_count`.

    This Bonferroni correction bounds the false positive rate for the best of that many candidates.
    """
    return -NormalDist().inv_cdf(NormalDist().cdf(-MIN_SIGNIFICANT_MARGIN) / candidate_count)


def _check_baseline_gain(context: DiagnosticContext) -> Diagnostic | None:
    """Report `no_better_than_baseline` if the gain over a constant prediction is not significant."""
    return check_baseline_margin(context.metrics)


def _get_metric_value(metric_values: MetricValues, name: str) -> float:
    """Return the metric `name` from `metric_values` if it is a float, or else NaN."""
    value = metric_values.get(name)
    return value if isinstance(value, float) else np.nan


def _check_dropped_rows(context: DiagnosticContext) -> Diagnostic | None:
    """Report `rows_dropped` if any row was excluded: a warning if over 10% lack a target, else info."""
    row_summary = context.training_context.row_summary
    if not row_summary.dropped_counts:
        return None
    return Diagnostic(
        code="rows_dropped",
        severity="warning"
        if row_summary.dropped_counts["have no target"] > 0.1 * row_summary.row_count
        else "info",
        message=f"{row_summary.row_count:,} rows were used. "
        f"Excluded: {format_dropped_counts(row_summary.dropped_counts)}. "
        "Check that the excluded rows don't differ from the rows that you will predict.",
        columns=[context.training_context.spec.target],
    )


def _check_duplicate_rows(context: DiagnosticContext) -> Diagnostic | None:
    """Report `duplicate_rows` if the folds group identical rows: a warning if over 10% are duplicates."""
    training_context = context.training_context
    duplicate_count = training_context.fold_assignment.duplicate_count
    row_count = training_context.row_summary.row_count
    if not duplicate_count:
        return None
    return Diagnostic(
        code="duplicate_rows",
        severity="warning" if duplicate_count > 0.1 * row_count else "info",
        message=f"Rows that repeat an earlier row's inputs and target: {duplicate_count:,} of {row_count:,}. "
        "Identical rows were assigned to one fold, so that no fit is scored on a copy of a training row. "
        "Each copy still affects the fit and its standard errors, so remove accidental duplicates.",
    )


def _check_non_finite_formulas(context: DiagnosticContext) -> Diagnostic | None:
    """Report `formula_not_finite` with the number of rows in which each derived column was not finite."""
    missing_counts = +context.training_context.row_summary.formula_failures
    if not missing_counts:
        return None
    counts_text = ", ".join(f"{name!r} in {row_count:,}" for name, row_count in missing_counts.items())
    return Diagnostic(
        code="formula_not_finite",
        severity="warning",
        message=f"A formula is not finite in some rows, which are treated as missing: {counts_text}. "
        "Guard it with `clip`, `max` or a conditional.",
        columns=list(missing_counts),
    )


def _check_missing_validation(context: DiagnosticContext) -> Diagnostic | None:
    """Report `not_validated` if the model has no held-out rows."""
    if context.training_context.splits:
        return None
    return Diagnostic(
        code="not_validated",
        severity="info",
        message="The model was fitted without validation, on all "
        f"{context.training_context.row_summary.row_count:,} rows, so its metrics are optimistically biased. "
        "A table of 10 rows or more is validated by default.",
    )


def _check_rare_classes(context: DiagnosticContext) -> Diagnostic | None:
    """Report `rare_class` for the classes that have fewer rows than there are folds."""
    training_context = context.training_context
    if not (
        training_context.target_encoding.classes
        and training_context.row_summary.labels
        and training_context.splits
    ):
        return None
    fold_count = (
        len(training_context.splits)
        if len(training_context.splits) > 1
        else len(training_context.fold_assignment.fold_ids) - 1
    )
    class_counts = count_codes(training_context.row_summary.labels.values)
    rare_classes = [
        name
        for name, row_count in zip(training_context.row_summary.labels.levels, class_counts, strict=True)
        if row_count < fold_count
    ]
    if not rare_classes:
        return None
    return Diagnostic(
        code="rare_class",
        severity="warning",
        message=f"Fewer than {fold_count} rows have the class {format_names(rare_classes)}, too few to fit "
        "and score it in every fold. Add rows, or merge it with another class.",
        columns=[training_context.spec.target],
    )


def _check_class_recall(context: DiagnosticContext) -> Diagnostic | None:
    """Report `class_not_predicted` for the classes whose recall is below `_MIN_CLASS_RECALL`.

    The recall is that of the held-out rows, or of the training rows without validation.
    """
    metric_values = context.metrics.validation or context.metrics.train
    low_recall_labels = [
        str(class_metrics["label"])
        for class_metrics in cast(list[ClassMetrics], metric_values.get("per_class", []))
        if class_metrics["recall"] is not None and class_metrics["recall"] < _MIN_CLASS_RECALL
    ]
    if not low_recall_labels:
        return None
    target_encoding = context.training_context.target_encoding
    if target_encoding.positive is None:
        hint = "Use the probabilities, or increase the `weights` of those rows"
    else:
        is_positive = str(target_encoding.classes[target_encoding.positive]) in low_recall_labels
        direction = "lower" if is_positive else "raise"
        hint = f"Use the probabilities, or {direction} `threshold` from {target_encoding.threshold:g}"
    return Diagnostic(
        code="class_not_predicted",
        severity="warning",
        message=f"The recall of the class {format_names(low_recall_labels)} is below "
        f"{_MIN_CLASS_RECALL:.0%}: the model predicts another class for nearly all of those rows "
        f"(see `per_class`). {hint}.",
        columns=[target_encoding.target],
    )


def _check_shuffled_dates(context: DiagnosticContext) -> Diagnostic | None:
    """Report `time_ignored` if the data has a datetime column but the validation shuffles ungrouped rows."""
    validation = context.training_context.spec.validation
    date_columns = [
        name for name, column in context.training_context.schema.columns.items() if column.type == "datetime"
    ]
    if not date_columns or not isinstance(validation, KFold | Holdout) or validation.group:
        return None
    return Diagnostic(
        code="time_ignored",
        severity="info",
        message="The data has a datetime column but the rows were shuffled, so the scores don't measure "
        "accuracy on future rows. To measure it, set `validation` to kind `time` with the column "
        f"{date_columns[0]!r}.",
        columns=date_columns,
    )


def _check_target_leak(context: DiagnosticContext) -> Diagnostic | None:
    """Report `target_leak` if the score is nearly perfect and a few features dominate the importances."""
    training_context = context.training_context
    has_offset = training_context.spec.offset or training_context.spec.exposure
    # A tree can reproduce any training rows, and an offset can reproduce the target by itself.
    if not training_context.splits and (has_offset or training_context.spec.model.is_nonparametric):
        return None
    score = (
        context.held_out_score
        if training_context.splits
        else _get_metric_value(context.metrics.train, context.score_name)
    )
    if not score >= _LEAK_MIN_SCORE or training_context.row_summary.row_count < _LEAK_MIN_ROWS:
        return None
    if has_offset and context.evaluation.mse_ratio > 1 - _LEAK_MIN_SCORE:
        return None
    # Always predicting a dominant class also yields a nearly perfect accuracy, without any leak.
    if check_baseline_margin(context.metrics):
        return None
    cumulative_importance = np.cumsum(list(context.importances.values())[:_LEAK_MAX_FEATURES])
    if not (cumulative_importance >= _LEAK_MIN_IMPORTANCE).any():
        return None
    leaking_features = list(context.importances)[
        : 1 + int(np.argmax(cumulative_importance >= _LEAK_MIN_IMPORTANCE))
    ]
    return Diagnostic(
        code="target_leak",
        severity="severe",
        message=f"{format_names(leaking_features)} predict the target almost exactly "
        f"({context.score_name} {format_probability(score, 4)}). If they are unavailable at prediction "
        "time, add them to `exclude`.",
        columns=leaking_features,
    )


def _check_overfitting(context: DiagnosticContext) -> Diagnostic | None:
    """Report `overfit` if the training score exceeds the held-out score by over `_MAX_SCORE_DIFFERENCE`.

    The score is accuracy, R², or for a quantile model the relative decrease from the baseline's pinball loss.
    """
    score_name = context.score_name
    train_score, held_out_score = _get_metric_value(context.metrics.train, score_name), context.held_out_score
    if (baseline_loss := _get_metric_value(context.metrics.baseline, "pinball")) > 0:  # R² suits only a mean
        score_name = "1 − pinball / the baseline's"
        train_score, held_out_score = (
            1 - _get_metric_value(metric_values, "pinball") / baseline_loss
            for metric_values in (context.metrics.train, context.metrics.validation)
        )
    if not train_score - held_out_score > _MAX_SCORE_DIFFERENCE[context.score_name]:
        return None
    return Diagnostic(
        code="overfit",
        severity="warning",
        message=f"{score_name} is {train_score:.3g} on the training rows but {held_out_score:.3g} on all "
        f"held-out rows. {context.training_context.spec.model.overfit_hint}",
    )


def _check_overdispersion(context: DiagnosticContext) -> Diagnostic | None:
    """Report `overdispersed` if a count or proportion's mean squared Pearson residual is clearly above 1.

    Its expected value is 1 under the correct family. Skip the check if the spec estimates the dispersion.
    """
    family, block, mean = context.family, context.sample.block, context.sample.expected
    model = context.training_context.spec.model
    if not (family and (family.is_count or family.is_proportion)) or getattr(model, "dispersion", None):
        return None
    with np.errstate(all="ignore"):
        squared_residuals = (
            (block.target - mean) ** 2
            / family.compute_variance(mean)
            * (1 if block.weights is None else block.weights)
        )
        if not squared_residuals.mean() > max(
            _OVERDISPERSION_THRESHOLD, 1 + 2 * squared_residuals.std() / np.sqrt(len(squared_residuals))
        ):
            return None
    # `dispersion` is rejected with a penalty, whose fit has no standard errors.
    is_penalised = getattr(model, "penalty", None) not in ("auto", "none")
    family_hint = (
        "a larger `alpha`" if family.name == "negative_binomial" else "the family `negative_binomial`"
    )
    family_hint = "`weights` that count independent trials" if family.is_proportion else family_hint
    hint = (
        f". Use {family_hint}."
        if is_penalised or context.has_robust_errors
        else f", so standard errors are too small. Set `dispersion: pearson`, or use {family_hint}."
    )
    return Diagnostic(
        code="overdispersed",
        severity="warning",
        message=f"The target's variance is about {squared_residuals.mean():,.1f} times that of the family "
        f"`{family.name}`{hint}",
        columns=[context.training_context.spec.target],
    )

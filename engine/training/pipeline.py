"""The training pipeline: prepare the data, fit the estimator, and evaluate the fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pkgutil import resolve_name

from engine.core.errors import EngineError
from engine.core.parallel import limit_blas_threads
from engine.core.progress import ProgressCallback, ignore_progress
from engine.data.shards import DataSource
from engine.data.table import Table
from engine.estimators.fit_result import FitResult, Trainer
from engine.estimators.registry import MODEL_KINDS
from engine.monitoring.histograms import Reference
from engine.monitoring.reference import build_reference
from engine.prediction.intervals import estimate_count_dispersion
from engine.prediction.predictor import Predictor
from engine.preprocessing.context import TrainingContext, prepare_training
from engine.spec.family import FamilySpec
from engine.spec.results import Metrics, TrainingRecord
from engine.spec.splits import Holdout, KFold, TimeOrdered
from engine.spec.training import TrainingSpec
from engine.training.calibration import build_interval_model, compute_unscaled_quantiles, plan_calibration
from engine.training.diagnostics import DiagnosticContext, collect_diagnostics
from engine.training.evaluation import compute_evaluation
from engine.training.family_estimation import fit_with_estimated_family
from engine.training.scored_sample import build_scored_rows, draw_stored_samples, resample_by_weight
from engine.training.term_exposures import sum_term_exposures
from engine.training.threshold_choice import choose_threshold
from engine.training.variant_fit import fit_with_variants

# Resolved on import, so that a worker loads Numba and the solvers before its first job.
_TRAINERS: dict[str, Trainer] = {name: resolve_name(kind.trainer_path) for name, kind in MODEL_KINDS.items()}
# A holdout's `baseline_margin` varies with the seed by about 1, and the margin of all rows is about √5 times
# its mean. Outside these bounds, k-fold validation is very unlikely to change the diagnostic.
_INCONCLUSIVE_MARGINS = (-3.0, 5.0)


@dataclass(frozen=True)
class TrainedModel:
    """The result of training: the predictor, the record of its metrics, and its reference histograms."""

    predictor: Predictor
    record: TrainingRecord
    compute_reference: Callable[[], Reference]

    @cached_property
    def reference(self) -> Reference:
        """The histograms with which prediction traffic is compared, computed only if the model is stored."""
        return self.compute_reference()


# Called with a model's unresolved spec and its fit, while the fit's out-of-fold models are still in memory.
FitCallback = Callable[[TrainingSpec, TrainingContext, FitResult, TrainedModel], None]


def train_model(
    dataset: Table | DataSource,
    spec: TrainingSpec,
    on_progress: ProgressCallback = ignore_progress,
    on_fit: FitCallback | None = None,
) -> TrainedModel:
    """Fit and evaluate the model that `spec` describes on `dataset`, reporting each stage to `on_progress`.

    `on_fit` is called with the result while the fold models are still in memory.
    """
    source = DataSource.from_table(dataset) if isinstance(dataset, Table) else dataset
    context = prepare_training(source, spec, on_progress)
    fit_result = fit_estimator(context)
    trained_model = evaluate_fit(source, context, fit_result)
    if on_fit:
        on_fit(spec, context, fit_result, trained_model)
    return trained_model


def fit_estimator(context: TrainingContext) -> FitResult:
    """Fit the model that `context.spec` describes, first estimating any data-dependent family setting."""
    return fit_with_estimated_family(context, _run_trainer)


def fix_family_parameter[Spec: TrainingSpec](source: DataSource, spec: Spec) -> Spec:
    """Return `spec` with an `auto` `power` or `alpha` replaced by its estimate from a fit to `source`.

    Deviances are comparable only under one value, so a job that compares several fits calls this first.
    If a value is replaced, `text` is set to an empty list.
    """
    if not (isinstance(spec.model, FamilySpec) and spec.model.has_estimated_parameter):
        return spec
    family = fit_estimator(prepare_training(source, spec, ignore_progress)).family
    assert family
    model = spec.model.model_copy(update={str(family.parameter_name): family.parameter})
    return spec.model_copy(update={"model": model, "text": []})  # an `auto` parameter excludes text


def _run_trainer(context: TrainingContext) -> FitResult:
    """Fit the model kind of `context` with `context.family`, without estimating its parameter."""
    return fit_with_variants(context, _TRAINERS[context.spec.model.kind])


@limit_blas_threads()
def evaluate_fit(source: DataSource, context: TrainingContext, fit_result: FitResult) -> TrainedModel:
    """Compute the metrics and diagnostics of `fit_result`, and return its calibrated predictor and record.

    The decision threshold is chosen first. If a holdout's gain over the baseline is inconclusive, the model
    is refitted on 5 folds of `source` to measure it again.
    """
    threshold_choice = choose_threshold(context, fit_result)
    context = threshold_choice.context
    sample, uniform_sample = draw_stored_samples(context, fit_result)
    calibration_plan = plan_calibration(context, fit_result, sample)
    evaluation = compute_evaluation(
        context, fit_result, calibration_plan.collect_residuals if calibration_plan else None
    )
    interval_model = (
        build_interval_model(context, calibration_plan, evaluation.collected) if calibration_plan else None
    )
    metrics = _cross_validate_baseline_margin(source, context, fit_result, evaluation.metrics)
    evaluation = replace(evaluation, metrics=metrics)
    attribution = fit_result.compute_attribution(resample_by_weight(sample.block))
    importances = _normalise_importances(attribution.importances)
    fit_diagnostics = [
        *context.feature_statistics.diagnostics,
        *fit_result.diagnostics,
        *attribution.diagnostics,
    ]
    calibration = {
        "log_smearing": float(evaluation.smearing[0, 0]),
        "residual_quantiles": compute_unscaled_quantiles(context, sample),
        "dispersion": estimate_count_dispersion(fit_result.family, sample.block.target, sample.expected),
    }
    predictor = Predictor(
        fit_result.encoder,
        attribution.estimator or fit_result.estimator,
        context.target_encoding.model_copy(update=calibration),
        interval_model,
    )
    ranked_features = dict.fromkeys([*importances, *context.feature_statistics.features])
    record = TrainingRecord(
        spec=fit_result.spec,
        rows=context.row_summary.row_count,
        converged=fit_result.converged,
        metrics=evaluation.metrics,
        fold_scores=evaluation.fold_scores,
        importances=importances,
        diagnostics=collect_diagnostics(
            DiagnosticContext(
                context,
                fit_result.family,
                sample,
                evaluation,
                importances,
                fit_result.spec.model.has_robust_errors,
            ),
            fit_diagnostics,
        ),
        history=fit_result.history,
        search=fit_result.search,
        threshold_search=threshold_choice.search,
        threshold_curve=threshold_choice.curve,
        term_exposures=sum_term_exposures(context, predictor),
        scored=build_scored_rows(
            context,
            fit_result.family,
            sample,
            evaluation.smearing,
            [name for name in ranked_features if name not in (context.spec.text or ())],
        ),
        **fit_result.build_details(sample.block.design),
    )
    validation = context.spec.validation
    compute_reference = partial(
        build_reference,
        predictor,
        uniform_sample,
        record.rows,
        sample.expected if sample.is_held_out else None,
        validation.column if isinstance(validation, TimeOrdered) else None,
    )
    return TrainedModel(predictor, record, compute_reference)


def _cross_validate_baseline_margin(
    source: DataSource, context: TrainingContext, fit_result: FitResult, metrics: Metrics
) -> Metrics:
    """Return `metrics`, with `baseline_margin` recomputed by 5-fold validation if it is inconclusive.

    This applies only to a random holdout whose margin is within `_INCONCLUSIVE_MARGINS`. The spec of
    `fit_result` is refitted on `source` with a fixed seed, so that `seed` doesn't affect
    `no_better_than_baseline`.
    """
    spec, margin, (min_margin, max_margin) = fit_result.spec, metrics.baseline_margin, _INCONCLUSIVE_MARGINS
    if not (spec.cross_validate_baseline and isinstance(spec.validation, Holdout)):
        return metrics
    if margin is None or not min_margin < margin < max_margin:
        return metrics
    model, history = spec.model, fit_result.history
    if model.has_early_stopping:
        model = model.replace_early_stopping(history.best_epoch or max([1, *history.epoch]))
    fold_spec = spec.model_copy(
        update={"model": model, "validation": KFold(group=spec.validation.group), "refit": True, "seed": 0}
    )
    # The holdout's encoded rows are still in memory.
    retained_bytes = context.row_summary.row_count * fit_result.encoder.estimate_bytes_per_row()
    source = replace(source, shards=source.shards.copy_with_added_bytes(retained_bytes))
    try:
        fold_context = prepare_training(
            source, fold_spec, lambda _: context.on_progress({"stage": "validating"})
        )
        fold_fit = fit_estimator(fold_context)
        fold_context = choose_threshold(fold_context, fold_fit).context
        fold_margin = compute_evaluation(fold_context, fold_fit, should_rank=False).metrics.baseline_margin
    except EngineError:  # for example, there are fewer groups than folds
        return metrics
    if fold_margin is None:
        return metrics
    return metrics.model_copy(update={"baseline_margin": fold_margin, "holdout_margin": margin})


def _normalise_importances(importances: dict[str, float]) -> dict[str, float]:
    """Return the nonzero `importances` as fractions of their sum, in descending order."""
    importance_sum = sum(importances.values())
    return {
        name: importances[name] / importance_sum
        for name in sorted(importances, key=importances.__getitem__, reverse=True)
        if importances[name]
    }

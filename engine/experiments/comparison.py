"""Comparison of candidates on the same rows, folds and metric, ranked together with the baseline."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from engine.core.errors import DataUnavailableError, EngineError
from engine.core.progress import Progress, ProgressCallback, ignore_progress
from engine.data.shards import DataSource
from engine.data.table import Table
from engine.experiments.auto_candidates import Candidate, build_auto_candidates
from engine.experiments.candidate_training import CandidateTrainer
from engine.experiments.interpretable_choice import choose_interpretable_label, compute_interpretability_cost
from engine.experiments.spec import (
    BASELINE_LABEL,
    CompareResult,
    CompareSpec,
    Failure,
    Standing,
    apply_overrides,
    validate_compare_spec,
)
from engine.experiments.text_candidate import build_candidates_with_text
from engine.glm.families import make_family
from engine.metrics.registry import METRICS
from engine.preprocessing.column_binding import collect_named_columns
from engine.preprocessing.context import list_compared_columns, prepare_training
from engine.preprocessing.row_selection import filter_shards, summarize_rows
from engine.preprocessing.spec_validation import validate_spec
from engine.spec.defaults import resolve_spec
from engine.spec.family import FamilySpec
from engine.spec.results import Diagnostic, TrainingRecord
from engine.spec.splits import Holdout, KFold
from engine.spec.training import TrainingSpec
from engine.training.diagnostics import check_baseline_margin, compute_bonferroni_margin
from engine.training.pipeline import FitCallback, TrainedModel, fix_family_parameter

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    """The result of a comparison, and its trained models."""

    result: CompareResult
    models: Mapping[str, TrainedModel]  # by label, for the candidates that neither failed nor were dropped


def compare_candidates(
    dataset: Table | DataSource,
    spec: CompareSpec,
    on_progress: ProgressCallback = ignore_progress,
    on_fit: FitCallback | None = None,
) -> Comparison:
    """Train and rank the candidates of `spec`, or automatic ones if it has none, on `dataset`.

    A failed candidate is listed with its error. Raise `EngineError` if every candidate fails. `on_progress`
    receives progress updates, and `on_fit` is called with each candidate's fit.
    """
    source = DataSource.from_table(dataset) if isinstance(dataset, Table) else dataset
    validate_compare_spec(spec, source.schema)
    spec = fix_family_parameter(source, spec)
    candidates = (
        _build_requested_candidates(source, spec)
        if spec.candidates
        else build_candidates_with_text(
            source,
            spec.build_shared_spec(),
            partial(build_auto_candidates, source, interpretable_only=spec.interpretable_only),
        )
    )
    trainer = CandidateTrainer(source, on_fit, fit_cache=None if spec.candidates else {})
    failures: dict[str, Failure] = {}
    for index, (label, candidate) in enumerate(candidates.items()):
        try:
            trainer.train_candidate(
                label,
                candidate,
                partial(_report_candidate_progress, on_progress, label, index / len(candidates)),
            )
        except EngineError as error:
            failures[label] = Failure(code=error.code, detail=error.detail)
        except DataUnavailableError:
            raise
        except Exception as error:
            log.exception("Candidate %d of %d failed", index + 1, len(candidates))
            failures[label] = Failure(
                code="fit_failed", detail=f"Training raised an unexpected {type(error).__name__}."
            )
    if not trainer.models:
        label, failure = next(iter(failures.items()))
        raise EngineError(failure.code, f"Every candidate failed. {label!r}: {failure.detail}")
    return _rank_candidates(trainer, failures)


def _report_candidate_progress(
    on_progress: ProgressCallback, label: str, fraction: float, progress: Progress
) -> None:
    """Forward `progress` to `on_progress`, with the candidate's `label` and the completed `fraction`."""
    on_progress({**progress, "candidate": label, "fraction": fraction})


def _build_requested_candidates(source: DataSource, spec: CompareSpec) -> dict[str, Candidate]:
    """Return a `Candidate` for each of `spec.candidates` by label, all with the same folds and metric.

    `validation`, `metric` and `group_duplicates` are set explicitly, since their defaults on `source` could
    differ between candidates.
    """
    candidates = spec.build_candidate_specs()
    resolved_specs = _resolve_candidates(source, list(candidates.values()))
    shared_overrides = {
        "validation": spec.validation or _choose_common_validation(resolved_specs),
        "metric": _choose_common_metric(spec, resolved_specs),
    }
    candidates = {
        label: apply_overrides(candidate, shared_overrides) for label, candidate in candidates.items()
    }
    grouping_overrides = {
        "group_duplicates": _choose_common_duplicate_columns(source, list(candidates.values()))
    }
    return {
        label: Candidate(apply_overrides(candidate, grouping_overrides))
        for label, candidate in candidates.items()
    }


def _choose_common_duplicate_columns(
    source: DataSource, candidates: Sequence[TrainingSpec]
) -> bool | list[str]:
    """Return the `group_duplicates` value that assigns the same folds of `source` to all `candidates`.

    Duplicate rows depend on a candidate's input columns. If those differ and the value is True, return the
    input columns with the highest duplicate count.
    """
    candidate_by_columns = {}
    for candidate in candidates:
        bound_spec = validate_spec(candidate, source.schema)
        # An identifier column is an input only if the spec names it.
        named_columns = frozenset(collect_named_columns(bound_spec.spec))
        candidate_by_columns[tuple(bound_spec.raw_columns), tuple(bound_spec.features), named_columns] = (
            candidate
        )
    if candidates[0].group_duplicates is not True or len(candidate_by_columns) == 1:
        return candidates[0].group_duplicates
    duplicate_counts: dict[tuple[str, ...], int] = {}
    for candidate in candidate_by_columns.values():
        with suppress(EngineError):
            context = prepare_training(source, candidate, ignore_progress)
            if columns := list_compared_columns(candidate, context.feature_statistics):
                duplicate_counts[tuple(columns)] = context.fold_assignment.duplicate_count
    return list(max(duplicate_counts, key=duplicate_counts.__getitem__)) if duplicate_counts else True


def _resolve_candidates(source: DataSource, candidates: Sequence[TrainingSpec]) -> list[TrainingSpec]:
    """Return `candidates` with defaults resolved on `source`, omitting those that raise `EngineError`.

    An omitted candidate reports its error when it is trained.
    """
    bound_specs = [validate_spec(candidate, source.schema) for candidate in candidates]
    resolved_specs: list[TrainingSpec] = []
    for bound_spec in bound_specs:
        with suppress(EngineError):
            filtered_rows = filter_shards(source.shards, bound_spec)
            row_summary = summarize_rows(
                filtered_rows, bound_spec.spec, bound_spec.schema.columns[bound_spec.spec.target]
            )
            break
    else:
        return resolved_specs
    for bound_spec in bound_specs:
        with suppress(EngineError):
            resolved_specs.append(resolve_spec(bound_spec.spec, row_summary.target, row_summary.row_count))
    return resolved_specs


def _choose_common_validation(resolved_specs: Sequence[TrainingSpec]) -> Holdout | KFold:
    """Return one validation scheme for all `resolved_specs`.

    It is a holdout if all of them default to one or any requires one, and otherwise k-fold.
    """
    is_holdout_for_all = all(isinstance(spec.validation, Holdout) for spec in resolved_specs)
    return (
        Holdout() if is_holdout_for_all or any(spec.excludes_holdout for spec in resolved_specs) else KFold()
    )


def _choose_common_metric(spec: CompareSpec, resolved_specs: Sequence[TrainingSpec]) -> str | None:
    """Return the name of the metric that scores all `resolved_specs`, the candidates of `spec`.

    Deviances of different families are not comparable, so with mixed families a default `deviance` becomes
    `mse`. An explicit `deviance`, or a pinball loss over mixed families or quantiles, raises `EngineError`.
    """
    # The deviance of a model without a family is the squared error, which is the Gaussian's.
    model_families = (candidate.model.get_family() or make_family("gaussian") for candidate in resolved_specs)
    families = {(family.name, family.parameter) for family in model_families}
    models = [candidate.model for candidate in resolved_specs]
    estimated_count = sum(isinstance(model, FamilySpec) and model.has_estimated_parameter for model in models)
    has_mixed_families = len(families) > 1 or (estimated_count > 0 and len(models) > 1)
    has_quantile = any(name == "quantile" for name, _ in families)
    if has_mixed_families and has_quantile and spec.metric in (None, "pinball"):
        raise EngineError(
            "not_comparable",
            "The candidates' `family` or `quantile` differs, so their pinball losses are incomparable. Set "
            "both at the top level of the spec, or choose another `metric`.",
        )
    if spec.metric == "deviance" and has_mixed_families:
        raise EngineError(
            "not_comparable",
            "The candidates' families differ, so their deviances are incomparable. Choose another `metric`.",
        )
    metric = resolved_specs[0].metric if resolved_specs else spec.metric
    return "mse" if metric == "deviance" and has_mixed_families else metric


def _rank_candidates(trainer: CandidateTrainer, failures: Mapping[str, Failure]) -> Comparison:
    """Build the leaderboard from the models of `trainer`, the baseline and `failures`.

    The best model is tested against the baseline with a Bonferroni correction.
    """
    models = dict(trainer.models)
    metric = next(iter(models.values())).record.spec.metric
    assert metric
    sign = -1 if METRICS[metric].higher_is_better else 1

    def get_loss(entry: Standing) -> float:
        """Return the sort key of `entry`: lower is better, and a missing score sorts last."""
        return np.inf if entry.score is None else sign * entry.score

    entries = sorted(
        (
            _build_leaderboard_entry(label, trained_model.record, metric)
            for label, trained_model in models.items()
        ),
        key=get_loss,
    )
    best_label = entries[0].label
    # A target transform or exposure changes a candidate's baseline, so report the best of the baselines.
    baseline_scores = (trained_model.record.metrics.baseline[metric] for trained_model in models.values())
    baseline_entry = min(
        (Standing(label=BASELINE_LABEL, score=score) for score in baseline_scores), key=get_loss
    )
    baseline_diagnostic = check_baseline_margin(
        models[best_label].record.metrics, compute_bonferroni_margin(len(models) + len(trainer.eliminations))
    )
    if baseline_diagnostic:
        models[best_label] = _prepend_diagnostic(models[best_label], baseline_diagnostic)
    failed_entries = [Standing(label=label, error=failure) for label, failure in failures.items()]
    interpretable_label = choose_interpretable_label(trainer)
    result = CompareResult(
        metric=metric,
        leaderboard=[*sorted([baseline_entry, *entries], key=get_loss), *failed_entries],
        best_label=best_label,
        best_interpretable_label=interpretable_label,
        interpretability_cost=compute_interpretability_cost(trainer, interpretable_label, best_label)
        if interpretable_label
        else None,
        dropped=trainer.eliminations,
        diagnostics=models[best_label].record.diagnostics,
    )
    return Comparison(result, models)


def _build_leaderboard_entry(label: str, record: TrainingRecord, metric: str) -> Standing:
    """Return the leaderboard entry `label`: the held-out `metric` of `record`, and its standard error."""
    fold_scores = [score for score in record.fold_scores if score is not None]
    std_error = (
        float(np.std(fold_scores, ddof=1) / np.sqrt(len(fold_scores))) if len(fold_scores) > 1 else np.nan
    )
    return Standing(
        label=label,
        score=record.metrics.validation[metric],
        std_error=std_error if np.isfinite(std_error) else None,
    )


def _prepend_diagnostic(trained_model: TrainedModel, diagnostic: Diagnostic) -> TrainedModel:
    """Return a copy of `trained_model` with `diagnostic` first, replacing any that has the same code."""
    retained_diagnostics = [
        existing_diagnostic
        for existing_diagnostic in trained_model.record.diagnostics
        if existing_diagnostic.code != diagnostic.code
    ]
    return replace(
        trained_model,
        record=trained_model.record.model_copy(update={"diagnostics": [diagnostic, *retained_diagnostics]}),
    )

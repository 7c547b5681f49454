"""Sequential training of a comparison's candidates, with early elimination of significantly worse ones."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from engine.core.progress import ProgressCallback
from engine.data.shards import DataSource
from engine.experiments.auto_candidates import Candidate
from engine.experiments.paired_scores import BatchScores, compute_paired_difference, score_batches
from engine.experiments.spec import Elimination, apply_overrides
from engine.metrics.registry import METRICS
from engine.preprocessing.context import TrainingContext, prepare_training
from engine.preprocessing.resampling import restrict_to_split
from engine.spec.training import TrainingSpec
from engine.training.pipeline import FitCallback, TrainedModel, evaluate_fit, fit_estimator

# Below this row count, fitting all splits costs about as much as the fixed overhead of screening.
MIN_ROWS_FOR_SCREENING = 2_000
_MIN_SPLITS_FOR_SCREENING = 3


@dataclass
class CandidateTrainer:
    """Trains candidates on `source`, and stores their results by label."""

    source: DataSource
    on_fit: FitCallback | None = None
    models: dict[str, TrainedModel] = field(default_factory=dict)
    batch_scores: dict[str, BatchScores] = field(default_factory=dict)
    eliminations: dict[str, Elimination] = field(default_factory=dict)
    # Set only if the candidates differ only in the model and the target's transform.
    fit_cache: dict[Hashable, Any] | None = None

    def train_candidate(self, label: str, candidate: Candidate, on_progress: ProgressCallback) -> None:
        """Train `candidate`, and store its model and held-out scores under `label`.

        If screening on one split rejects it, store an entry in `eliminations` instead. If
        `candidate.start_reference_label` is set, train only if the model `candidate.start_label` scored
        better than that model.
        """
        spec, start_model = candidate.spec, self.models.get(candidate.start_label or "")
        reference_label = candidate.start_reference_label
        if reference_label and not self.get_loss(candidate.start_label) < self.get_loss(reference_label):
            return
        if start_model:
            spec = _apply_start_model_options(spec, start_model)
        context = replace(prepare_training(self.source, spec, on_progress), fit_cache=self.fit_cache)
        margin = candidate.elimination_margin
        if margin is not None and (elimination := self._screen_candidate(context, margin)):
            self.eliminations[label] = elimination
            return
        fit_result = fit_estimator(context)
        trained_model = evaluate_fit(self.source, context, fit_result)
        if self.on_fit:
            self.on_fit(spec, context, fit_result, trained_model)
        self.batch_scores[label], self.models[label] = score_batches(context, fit_result), trained_model

    def get_loss(self, label: str | None) -> float:
        """Return the held-out score of the model `label`, signed so that lower is better; ∞ if missing."""
        if label is None or label not in self.models:
            return math.inf
        record = self.models[label].record
        assert record.spec.metric
        score = record.metrics.validation[record.spec.metric]
        if not isinstance(score, float):
            return math.inf
        return -score if METRICS[record.spec.metric].higher_is_better else score

    def list_interpretable_labels(self) -> list[str]:
        """Return the labels of the interpretable `models`, sorted by ascending loss."""
        labels = (label for label, model in self.models.items() if model.record.spec.model.is_interpretable)
        return sorted(labels, key=self.get_loss)

    def _screen_candidate(self, context: TrainingContext, margin: float) -> Elimination | None:
        """Fit `context` on its last split only, and return an `Elimination` if it is significantly worse.

        It must score worse than the best interpretable model by over `margin` paired standard errors. Return
        None otherwise, or if there are too few rows or splits to screen. In time-ordered validation, the last
        split has the most training rows.
        """
        split_index, reference_labels = len(context.splits) - 1, self.list_interpretable_labels()
        if (
            not reference_labels
            or len(context.splits) < _MIN_SPLITS_FOR_SCREENING
            or context.row_summary.row_count < MIN_ROWS_FOR_SCREENING
            # One fold of groups is one batch, so its standard error is undefined.
            or getattr(context.spec.validation, "group", None)
        ):
            return None
        split_context = restrict_to_split(context, context.splits[split_index])
        scores = score_batches(split_context, fit_estimator(split_context), split_index)
        reference_scores = self.batch_scores[reference_labels[0]]
        difference, std_error = compute_paired_difference(scores, reference_scores, [split_index])
        if not margin * std_error < difference < math.inf:
            return None
        return Elimination(reference_label=reference_labels[0], difference=difference, std_error=std_error)


def _apply_start_model_options(spec: TrainingSpec, start_model: TrainedModel) -> TrainingSpec:
    """Return the boosting `spec` with the options under which it reuses the additive fits of `start_model`.

    These are its family and link and, if it has no numeric columns that are treated as category codes,
    `detect_codes: false`. Boosting tests for codes without a pilot fit, so it could otherwise select a
    different encoding.
    """
    family = start_model.predictor.estimator.family
    assert family
    has_codes = any(diagnostic.code == "code_column" for diagnostic in start_model.record.diagnostics)
    overrides = {"model": {"family": family.name, "link": family.link.name}}
    return apply_overrides(spec, overrides if has_codes else {**overrides, "detect_codes": False})

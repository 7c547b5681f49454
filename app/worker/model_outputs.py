"""Serialization of a job's models, with their requested specs and assessments against the live model."""

from dataclasses import replace
from typing import Any

from app.core.storage import Store
from app.models.quality import LiveAssessment
from app.models.serialized_model import SerializedModel
from app.models.service import serialize_trained_model
from app.worker.live_model import load_live_model
from app.worker.messages import Task
from engine.data.shards import DataSource
from engine.estimators.fit_result import FitResult
from engine.prediction.predictor import Predictor
from engine.preprocessing.context import TrainingContext
from engine.promotion.assessment import MIN_COMPARED_ROWS, assess_candidate
from engine.promotion.results import Assessment
from engine.spec.results import Diagnostic
from engine.spec.training import TrainingSpec
from engine.training.pipeline import TrainedModel

# A spec that doesn't set one of these takes it from the live model.
_LIVE_DEFAULT_FIELDS = ("categorical", "input_types", "default_positive_class")


class ModelOutputs:
    """A recorder of the models that `task` fits on `source`, which also serializes them for storage."""

    def __init__(self, store: Store, task: Task, source: DataSource) -> None:
        self._task, self._source, snapshot = task, source, task.training_inputs.live
        self._live_model = load_live_model(store, task.dataset, snapshot) if snapshot else None
        self._fits: list[tuple[Predictor, TrainingSpec, Assessment | None]] = []

    def record_fit(
        self, spec: TrainingSpec, context: TrainingContext, fit_result: FitResult, model: TrainedModel
    ) -> None:
        """Record `model`, its requested `spec`, and its comparison with the live model if there is one.

        This is a `FitCallback`. The comparison uses the training `context` and the `fit_result`.
        """
        live_model = self._live_model
        assessment = (
            assess_candidate(live_model, self._source, context, fit_result, model) if live_model else None
        )
        self._fits.append((model.predictor, spec, assessment))

    def list_diagnostics(self, model: TrainedModel) -> list[Diagnostic]:
        """Return the diagnostics of `model`, plus a warning if the job skipped rows flagged as invalid."""
        if not (row_count := self._task.training_inputs.excluded_row_count):
            return model.record.diagnostics
        message = (
            f"{row_count:,} appended rows were excluded, because they are marked. "
            f"To include them, POST /datasets/{self._task.dataset.id}/accept."
        )
        return [
            *model.record.diagnostics,
            Diagnostic(code="marked_rows", severity="warning", message=message),
        ]

    def serialize_model(
        self, model: TrainedModel, requested_spec: dict[str, Any] | None = None
    ) -> SerializedModel:
        """Return `model` serialized for storage, with its diagnostics and comparison with the live model.

        `record_fit` must have recorded `model`. `requested_spec` is stored for retraining, and defaults to
        the recorded spec.
        """
        spec, assessment = next(
            recorded_fit[1:] for recorded_fit in self._fits if recorded_fit[0] is model.predictor
        )
        if requested_spec is None:
            unset_fields = {name for name in _LIVE_DEFAULT_FIELDS if getattr(spec, name) in (None, [], {})}
            requested_spec = spec.model_dump(mode="json", exclude=unset_fields)
        record = model.record.model_copy(update={"diagnostics": self.list_diagnostics(model)})
        return replace(
            serialize_trained_model(replace(model, record=record)),
            requested_spec=requested_spec,
            excluded_segment_ids=self._task.training_inputs.excluded_segment_ids,
            live_assessment=self._build_live_assessment(assessment) if assessment else None,
        )

    def _build_live_assessment(self, assessment: Assessment) -> LiveAssessment:
        """Wrap `assessment`, a candidate's comparison with the deployed model, in a `LiveAssessment`.

        It adds the deployed model's id, the dataset's id and segments (appended batches of rows), and the
        cause if the two models could not be compared on new rows.
        """
        snapshot, dataset = self._task.training_inputs.live, self._task.dataset
        assert snapshot and self._live_model
        fallback_cause = None
        if snapshot.dataset is None:
            fallback_cause = "The live version's dataset is deleted"
        elif self._live_model.new_rows is None:
            fallback_cause = "The dataset lacks an input of the live version"
        elif assessment.scored_row_count < MIN_COMPARED_ROWS:
            fallback_cause = f"Only {assessment.scored_row_count:,} new rows could be scored"
        elif assessment.comparison is None:
            fallback_cause = "The new rows have too few groups, or too few rows of a second class"
        return LiveAssessment(
            snapshot.model_id, assessment, dataset.id, dataset.list_segments(), fallback_cause
        )

"""Chart source for a model, also used by its report."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import ClassVar

import numpy as np

from app.core.formatting import format_count, get_primary_metrics
from app.web.charts.registry import ChartNotApplicableError, ChartSource, Family
from app.web.charts.sources.monitoring import EvaluationPoint, MonitoringHistory
from engine.core.arrays import Floats, Mask
from engine.data.column_names import NameMatcher
from engine.data.target import TargetEncoding
from engine.estimators.base import HasCoefficients, HasTermViews, HasTreeStructure
from engine.metrics.registry import list_applicable_metrics
from engine.prediction.effects import Effect, compute_effects
from engine.prediction.predictor import Predictor
from engine.spec.base import DisplayLabels
from engine.spec.results import TrainingRecord
from engine.spec.terms import TermViews

_MAX_EFFECTS = 12


@dataclass(frozen=True)
class ScoredRates:
    """A regression's scored rows without their exposure or offset, whose effect is fixed, not fitted."""

    label: str  # the target's name, with any adjustment
    actual: Floats
    predicted: Floats
    weights: Floats  # each row's weight times its exposure
    is_adjusted: bool


@dataclass(frozen=True)
class ModelChartSource(ChartSource):
    """A model's serialised predictor and training record, parsed on first use in the render process."""

    family: ClassVar[Family] = "models"
    id: str
    title: str
    created_at: datetime
    predictor_json: bytes
    record_json: bytes | None
    monitoring_history: MonitoringHistory | None = None  # loaded only where `history` is read

    @cached_property
    def predictor(self) -> Predictor:
        """The predictor, parsed from `predictor_json`."""
        return Predictor.from_json(self.predictor_json)

    @cached_property
    def record(self) -> TrainingRecord:
        """The training record. Raises `ChartNotApplicableError` for an imported model, which has none."""
        if self.record_json is None:
            raise ChartNotApplicableError(
                "An imported model has no training record. Request this plot from the server that trained it."
            )
        return TrainingRecord.model_validate_json(self.record_json)

    @property
    def history(self) -> MonitoringHistory:
        """The model's drift and evaluations over time. Requires a call of `attach_monitoring_history`."""
        assert self.monitoring_history is not None
        return self.monitoring_history

    @cached_property
    def comparable_evaluations(self) -> list[EvaluationPoint]:
        """Each dataset's latest evaluation with the model's default filter and threshold, oldest first."""
        model_filter = self.record.spec.filter if self.record_json else None
        latest_by_dataset = {
            evaluation.dataset_id: evaluation
            for evaluation in self.history.evaluations
            if evaluation.filter == model_filter
            and evaluation.threshold in (None, self.target_encoding.threshold)
        }
        return sorted(latest_by_dataset.values(), key=lambda evaluation: evaluation.created_at)

    @property
    def monitored_metric(self) -> str:
        """The name of the model's metric or, for an imported model, of its task's first primary metric."""
        if self.record_json:
            return self.metric
        return get_primary_metrics(list_applicable_metrics(self.target_encoding))[0]

    @property
    def tree(self) -> HasTreeStructure:
        """The estimator as a tree. Raises `ChartNotApplicableError` for other model kinds."""
        estimator = self.predictor.bound_estimator
        if not isinstance(estimator, HasTreeStructure):
            hint = " See `coefficients`." if self.has_coefficients else ""
            raise ChartNotApplicableError(f"This {self.predictor.estimator.kind} model is not a tree.{hint}")
        return estimator

    @property
    def target_encoding(self) -> TargetEncoding:
        """The target's name and, for a classifier, its classes."""
        return self.predictor.target_encoding

    @property
    def has_tree_structure(self) -> bool:
        """Whether the estimator implements `HasTreeStructure`."""
        return isinstance(self.predictor.bound_estimator, HasTreeStructure)

    @property
    def has_coefficients(self) -> bool:
        """Whether the estimator implements `HasCoefficients`."""
        return isinstance(self.predictor.bound_estimator, HasCoefficients)

    @property
    def has_shapes(self) -> bool:
        """Whether the estimator's terms are lookup tables, not coefficients, as in an additive model."""
        return isinstance(self.predictor.bound_estimator, HasTermViews) and not self.has_coefficients

    @cached_property
    def term_views(self) -> TermViews:
        """The lookup tables of an additive model's terms. Valid only if `has_shapes` is true."""
        estimator = self.predictor.bound_estimator
        assert isinstance(estimator, HasTermViews)
        return estimator.build_term_views()

    @property
    def labels(self) -> DisplayLabels:
        """The model kind's display strings, such as its penalty's name. Requires a training record."""
        return self.record.spec.model.labels

    @property
    def metric(self) -> str:
        """The name of the metric that the model was selected and validated by."""
        assert self.record.spec.metric is not None  # a stored spec is resolved
        return self.record.spec.metric

    @property
    def prediction_label(self) -> str:
        """The axis title for the model's output: the target's name, or a probability."""
        target_encoding = self.target_encoding
        if target_encoding.positive is None:
            return "probability" if target_encoding.classes else target_encoding.target
        return f"P({target_encoding.target} = {target_encoding.classes[target_encoding.positive]})"

    def get_confusion_matrix(self, *, held_out: bool) -> Floats:
        """Return the counts indexed by [actual, predicted] class.

        Count the validation rows if `held_out` is set and there are any, else the training rows.
        """
        metrics = self.record.metrics
        split_metrics = metrics.validation if held_out and metrics.validation else metrics.train
        return np.array(split_metrics["confusion"], dtype=np.float64)

    @property
    def scored_rows_label(self) -> str:
        """The size and origin of the training record's sample of predictions, such as "240 held-out rows"."""
        scored_sample = self.record.scored
        return format_count(
            len(scored_sample.actual), "held-out row" if scored_sample.held_out else "training row"
        )

    @cached_property
    def scored_weights(self) -> Floats:
        """The weight of each row in the training record's sample of predictions; ones if unweighted."""
        scored_sample = self.record.scored
        return (
            np.array(scored_sample.weights) if scored_sample.weights else np.ones(len(scored_sample.actual))
        )

    @cached_property
    def scored_rates(self) -> ScoredRates:
        """The training record's sample of actual and predicted values, adjusted for any exposure or offset.

        The offset is subtracted, and the result is divided by the exposure.
        """
        scored_sample, spec, label = self.record.scored, self.record.spec, self.target_encoding.target
        exposures, offsets = (
            np.array(scored_sample.exposures or [1.0]),
            np.array(scored_sample.offsets or [0.0]),
        )
        if scored_sample.exposures:
            units = [*filter(None, [spec.exposure, spec.offset and f"exp({spec.offset})"])]
            label += f" per unit of {' × '.join(units)}"
        elif scored_sample.offsets:
            label += f" − {spec.offset}"
        return ScoredRates(
            label,
            (scored_sample.actual - offsets) / exposures,
            (scored_sample.predicted - offsets) / exposures,
            self.scored_weights * exposures,
            bool(scored_sample.exposures or scored_sample.offsets),
        )

    @cached_property
    def ranked_inputs(self) -> list[str]:
        """The inputs with nonzero importance, in decreasing order; all inputs for an imported model.

        An input's importance is the sum over the features that depend on it.
        """
        importances = dict.fromkeys((model_input.name for model_input in self.predictor.inputs), 0.0)
        if self.record_json is None:
            return list(importances)
        for feature, importance in self.record.importances.items():
            for name in self.predictor.encoder.derivations.find_dependencies([feature]) & importances.keys():
                importances[name] += importance
        return sorted(filter(importances.get, importances), key=lambda name: -importances[name])

    def resolve_input(self, name: str) -> str:
        """Return the input that matches the requested `name`, or raise an unknown-column error."""
        return NameMatcher([model_input.name for model_input in self.predictor.inputs]).require_match(
            name, "The request"
        )

    def compute_effects(self, input_names: Sequence[str]) -> list[Effect]:
        """Compute the prediction as each of `input_names` varies, with all other inputs at typical values."""
        return compute_effects(self.predictor, input_names) if input_names else []

    @cached_property
    def top_effects(self) -> list[Effect]:
        """The non-constant prediction curves of the most important inputs, or else the first input's curve.

        Each curve varies one input and fixes the others at typical values, so in a tree it can be constant
        even for an important input.
        """
        all_effects = self.compute_effects(self.ranked_inputs[:_MAX_EFFECTS])
        return [effect for effect in all_effects if not effect.is_flat] or all_effects[:1]

    def require_classification(self, chart_name: str) -> None:
        """Raise `ChartNotApplicableError`, naming `chart_name`, unless the model is a classifier."""
        if not self.target_encoding.classes:
            raise ChartNotApplicableError(
                f"This model predicts a number, so it has no {chart_name}. See `fit` and `residuals`."
            )

    def require_regression(self, chart_name: str) -> None:
        """Raise `ChartNotApplicableError`, naming `chart_name`, if the model is a classifier."""
        if self.target_encoding.classes:
            raise ChartNotApplicableError(
                f"This model predicts a class, so it has no {chart_name}. See `confusion` and `roc`."
            )

    def get_one_vs_rest_scores(self, max_classes: int) -> dict[str, tuple[Floats, Mask]]:
        """Map class labels to (predicted probabilities, mask of that class's rows) in the record's sample.

        The classes are the positive one for a binary model, else the `max_classes` most frequent.
        """
        target_encoding, scored_sample = self.target_encoding, self.record.scored
        actual_classes, probabilities = (
            np.array(scored_sample.actual, dtype=np.intp),
            np.array(scored_sample.probabilities),
        )
        frequent_class_indices = np.sort(
            np.argsort(-np.bincount(actual_classes), kind="stable")[:max_classes]
        ).tolist()
        class_indices = (
            frequent_class_indices if target_encoding.positive is None else [target_encoding.positive]
        )
        return {
            str(target_encoding.classes[index]): (probabilities[:, index], actual_classes == index)
            for index in class_indices
        }

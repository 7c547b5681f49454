"""Request and response schemas of the evaluation routes."""

from datetime import datetime

from pydantic import ConfigDict, Field

from app.models.schemas import View
from app.monitoring.schemas import Monitoring
from engine.core.base_schema import Document
from engine.metrics.registry import MetricValues


class EvaluationRequest(Document):
    """The dataset to evaluate a model on."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"dataset": "rentals"}]})

    dataset: str
    """A dataset that has the model's inputs and its target."""
    filter: str | None = None
    """A formula that selects the rows to score. If omitted, the spec's `filter`; null scores every row."""
    threshold: float | None = Field(None, ge=0, le=1)
    """For two classes: predict the positive one from this probability. By default, the model's."""


class EvaluationGroup(View):
    """Weighted actual and predicted means, and the metrics, of one group of rows."""

    group: str | None
    """A level, a number, a range, or a decile from 1 to 10. Null for the rows with no value."""
    rows: int
    weight: float
    exposure: float | None
    """The weighted sum of the exposures, if the model has an exposure, or an offset that multiplies."""
    actual: float | dict[str, float]
    """The mean target, the positive class's proportion or, with over two classes, each class's proportion.

    If there is an `exposure`, the total per unit of it.
    """
    expected: float | dict[str, float]
    """The model's prediction of `actual`."""
    metrics: MetricValues
    """With over 20 classes, without `confusion` and `per_class`."""


class EvaluationSummary(View):
    """A model's metrics on a dataset, and the drift of that dataset's rows."""

    id: str | None
    """Null if the evaluation was not stored, because the database couldn't be written."""
    model_id: str
    version: int | None
    dataset_id: str
    rows: int
    """The number of rows scored."""
    skipped: dict[str, int]
    """The number of rows skipped, by reason."""
    filter: str | None
    """The formula that selected the rows. Those that it excluded are counted in `skipped.filtered`."""
    threshold: float | None
    """The decision threshold that was applied. Null unless the model outputs one probability."""
    weights: str | None
    """The spec's weight column. Null if there is none, or if this dataset lacks it."""
    metrics: MetricValues
    warning_totals: dict[str, int]
    drift: Monitoring
    """The scored rows compared with the training rows."""
    created_at: datetime


class Evaluation(EvaluationSummary):
    """An evaluation with the groups that `by` requested, which are not stored."""

    by: str | None
    groups: list[EvaluationGroup]

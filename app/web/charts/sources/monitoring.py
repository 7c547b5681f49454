"""A model's drift and evaluations over time, as its charts and its page read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from app.monitoring.schemas import MonitoringPeriod
from engine.monitoring.drift import Drift, DriftStatus

# The charts that read a `MonitoringHistory`. It isn't loaded for the others.
MONITORING_CHART_KINDS = ("drift", "accuracy")


@dataclass(frozen=True)
class EvaluationPoint:
    """The options and scalar metrics of one stored evaluation."""

    created_at: datetime
    dataset_id: str
    row_count: int
    filter: str | None
    threshold: float | None
    scores: dict[str, float]
    drift_status: DriftStatus


@dataclass(frozen=True)
class MonitoringHistory:
    """A model's drift in the last `window_days` and by period, and its evaluations, oldest first."""

    window_days: int
    recent_drift: Drift
    periods: Sequence[MonitoringPeriod]
    evaluations: Sequence[EvaluationPoint]
    has_reference: bool

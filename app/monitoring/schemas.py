"""The response schema of the monitoring route, which an evaluation's `drift` shares."""

from datetime import datetime

from engine.core.base_schema import Document
from engine.monitoring.drift import Drift, DriftStatus, PredictionDrift


class MonitoringPeriod(Document):
    """The drift of the rows that a model predicted in one hour or one UTC day."""

    start: datetime
    end: datetime
    rows: int
    status: DriftStatus
    prediction: PredictionDrift
    max_input_psi: float | None
    """The largest `psi` of any input."""
    drifted_inputs: list[str]


class Monitoring(Drift):
    """The drift of some rows from a model's training rows, in total and by period."""

    series: list[MonitoringPeriod] = []
    """The periods that have rows, oldest first. Empty in an evaluation."""

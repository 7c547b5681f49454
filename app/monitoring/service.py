"""Loading of a model's traffic counts, and their summary as drift."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy.orm import Session

from app.models.service import load_predictor, load_reference_json
from app.monitoring.buckets import (
    DAY_SECONDS,
    HOUR_SECONDS,
    HOURLY_RETENTION_SECONDS,
    BucketKey,
    Buckets,
    load_buckets,
)
from app.monitoring.schemas import Monitoring, MonitoringPeriod
from engine.core.arrays import Integers
from engine.monitoring.drift import Drift, compute_drift
from engine.monitoring.histograms import Reference
from engine.monitoring.reference import build_empty_reference

DEFAULT_WINDOW_DAYS = 7
DEFAULT_WINDOW_SECONDS = DEFAULT_WINDOW_DAYS * DAY_SECONDS


@dataclass(frozen=True)
class Traffic:
    """A model's reference histograms, and its traffic counts by bucket."""

    reference: Reference
    buckets: Buckets

    def select_window(self, since_seconds: float, until_seconds: float = math.inf) -> Traffic:
        """Return a copy with only the non-empty buckets that overlap `since_seconds` to `until_seconds`.

        Both bounds are Unix times.
        """
        buckets = {
            key: count_vector
            for key, count_vector in self.buckets.items()
            if count_vector[0] and since_seconds - key.duration_seconds < key.start_seconds < until_seconds
        }
        return Traffic(self.reference, Buckets(buckets))

    def compute_total_drift(self) -> Drift:
        """Return the drift of the rows of all buckets together."""
        return compute_drift(self.reference, sum(self.buckets.values(), self.reference.create_count_vector()))

    def compute_series(self) -> list[MonitoringPeriod]:
        """Return the drift by hour if the buckets are hourly and span under two days, and else by day."""
        start_times = [key.start_seconds for key in self.buckets]
        is_hourly = all(key.duration_seconds == HOUR_SECONDS for key in self.buckets) and (
            max(start_times, default=0) - min(start_times, default=0) < HOURLY_RETENTION_SECONDS
        )
        periods = Buckets()
        for key, count_vector in self.buckets.items():
            periods.add_count_vector(key if is_hourly else key.get_enclosing_key(DAY_SECONDS), count_vector)
        return [self._summarize_period(key, periods[key]) for key in sorted(periods)]

    def build_monitoring_response(self) -> Monitoring:
        """Return the monitoring response: the drift of all buckets together, and the drift by period."""
        return Monitoring(**dict(self.compute_total_drift()), series=self.compute_series())

    def _summarize_period(self, key: BucketKey, count_vector: Integers) -> MonitoringPeriod:
        """Return the drift of the hour or day `key`, computed from its histogram counts `count_vector`."""
        drift = compute_drift(self.reference, count_vector)
        input_psis = [input_drift.psi for input_drift in drift.inputs if input_drift.psi is not None]
        return MonitoringPeriod(
            start=datetime.fromtimestamp(key.start_seconds, UTC),
            end=datetime.fromtimestamp(key.start_seconds + key.duration_seconds, UTC),
            rows=drift.rows,
            status=drift.status,
            prediction=drift.prediction,
            max_input_psi=max(input_psis, default=None),
            drifted_inputs=drift.drifted_inputs,
        )


def load_traffic(
    session: Session, unflushed_buckets: Buckets, model_id: str, since_seconds: float
) -> Traffic:
    """Return the reference histograms of `model_id`, and its traffic counts since `since_seconds`.

    `since_seconds` is a Unix time. The counts include the model's buckets in `unflushed_buckets`.
    """
    reference_json = load_reference_json(session, model_id)
    reference = (
        Reference.model_validate_json(reference_json)
        if reference_json
        else build_empty_reference(load_predictor(session, model_id).encoder)
    )
    buckets = load_buckets(session, model_id, since_seconds)
    for key, count_vector in unflushed_buckets.items():
        if key.model_id == model_id:
            buckets.add_count_vector(key, count_vector)
    return Traffic(reference, buckets).select_window(since_seconds)

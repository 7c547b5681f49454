"""Prometheus metrics of drift. Labels are models' and inputs' names, never values from a request."""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from app.core.database import UNAVAILABLE_ERRORS
from app.core.errors import ServiceError
from app.core.formatting import truncate_middle
from app.models.references import LIVE
from app.models.tables import Alias, Model
from app.monitoring.buckets import Buckets, build_ends_after_condition
from app.monitoring.recorder import TrafficRecorder
from app.monitoring.service import DEFAULT_WINDOW_DAYS, DEFAULT_WINDOW_SECONDS, Traffic, load_traffic
from app.monitoring.tables import TrafficBucket
from engine.monitoring.drift import Drift, DriftStatus

MAX_EXPORTED_MODELS, MAX_EXPORTED_INPUTS = 50, 30
_MAX_LABEL_LENGTH = 100
_STATUS_VALUES: dict[DriftStatus, float | None] = {"stable": 0, "drifted": 1, "insufficient_data": None}
_DESCRIPTIONS = {
    "rows": "Rows predicted",
    "drifted": "Whether any input or the prediction drifted",
    "prediction_psi": "The prediction's population stability index",
    "prediction_drifted": "Whether the prediction drifted",
    "input_psi": "The input's population stability index",
    "input_drifted": "Whether the input drifted",
    "input_missing_rate": "The fraction of rows without the input's value",
    "input_unseen_rate": "The fraction of rows with an unseen level",
}


class DriftCollector(Collector):
    """A Prometheus collector of each served model's drift in the default window."""

    def __init__(self, recorder: TrafficRecorder) -> None:
        self._recorder = recorder

    def collect(self) -> Iterable[Metric]:
        """Return the drift gauges, or an empty list if the database is unavailable."""
        try:
            with self._recorder.begin_read() as (session, unflushed_buckets):
                traffic_by_ref = _load_recent_traffic(session, unflushed_buckets)
        except UNAVAILABLE_ERRORS:
            return []
        return build_gauges({ref: traffic.compute_total_drift() for ref, traffic in traffic_by_ref.items()})


def _load_recent_traffic(session: Session, unflushed_buckets: Buckets) -> dict[str, Traffic]:
    """Return the traffic of the last `DEFAULT_WINDOW_DAYS` days, keyed by model reference.

    It includes `unflushed_buckets`, and covers up to `MAX_EXPORTED_MODELS` models: the live ones first, then
    the newest. A live model's reference is its name, so that its time series continues after a promotion.
    """
    since_seconds = time.time() - DEFAULT_WINDOW_SECONDS
    active_ids = select(TrafficBucket.model_id).where(build_ends_after_condition(since_seconds))
    has_traffic = Model.id.in_(active_ids) | Model.id.in_({key.model_id for key in unflushed_buckets})
    is_live = exists().where(Alias.model_id == Model.id, Alias.alias == LIVE)
    query = select(Model.id, Model.name, Model.version, is_live).where(has_traffic)
    model_rows = session.execute(
        query.order_by(is_live.desc(), Model.id.desc()).limit(MAX_EXPORTED_MODELS)
    ).all()
    traffic_by_ref = {}
    for model_id, name, version, has_live_alias in model_rows:
        ref = model_id if name is None else name if has_live_alias else f"{name}@{version}"
        with suppress(ServiceError):  # the model was deleted after the query
            traffic_by_ref[ref] = load_traffic(session, unflushed_buckets, model_id, since_seconds)
    return traffic_by_ref


def build_gauges(drift_by_ref: Mapping[str, Drift]) -> list[GaugeMetricFamily]:
    """Convert `drift_by_ref`, the drift by model reference, to Prometheus gauges.

    Each model exports at most `MAX_EXPORTED_INPUTS` inputs, drifted ones first. A value that is null or has
    insufficient data is omitted.
    """
    gauges = {
        name: GaugeMetricFamily(
            f"fitwell_monitoring_{name}",
            f"{description}, in the last {DEFAULT_WINDOW_DAYS} days.",
            labels=["model", "input"] if name.startswith("input_") else ["model"],
        )
        for name, description in _DESCRIPTIONS.items()
    }

    def add_samples(labels: list[str], **values_by_gauge: float | None) -> None:
        """Add a sample with `labels` to each gauge in `values_by_gauge` whose value is not None."""
        for name, value in values_by_gauge.items():
            if value is not None:
                gauges[name].add_metric(labels, value)

    for ref, drift in drift_by_ref.items():
        add_samples(
            [ref],
            rows=drift.rows,
            drifted=_STATUS_VALUES[drift.status],
            prediction_psi=drift.prediction.psi,
            prediction_drifted=_STATUS_VALUES[drift.prediction.status],
        )
        ranked_inputs = sorted(drift.inputs, key=lambda input_drift: input_drift.status != "drifted")
        inputs_by_label = {
            truncate_middle(input_drift.name, _MAX_LABEL_LENGTH): input_drift
            for input_drift in ranked_inputs[:MAX_EXPORTED_INPUTS]
        }
        for label, input_drift in inputs_by_label.items():
            add_samples(
                [ref, label],
                input_psi=input_drift.psi,
                input_drifted=_STATUS_VALUES[input_drift.status],
                input_missing_rate=input_drift.missing_rate,
                input_unseen_rate=input_drift.unseen_rate,
            )
    return list(gauges.values())

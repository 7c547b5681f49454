"""Loads chart sources in short transactions, so that none stays open while a chart is rendered."""

import time
from dataclasses import replace
from typing import Annotated

from fastapi import Depends
from sqlalchemy.orm import Session

from app.api.dependencies import ResourcesDep
from app.api.pagination import Paging
from app.datasets.routes import StoredDatasetDep
from app.evaluation.history import list_evaluations
from app.jobs.schemas import JobEvent
from app.models.references import Ref, build_not_found_error, resolve_model
from app.models.tables import Model, ModelContent
from app.monitoring.recorder import TrafficRecorder
from app.monitoring.service import DEFAULT_WINDOW_DAYS, DEFAULT_WINDOW_SECONDS, load_traffic
from app.web.charts.sources.dataset import DatasetChartSource
from app.web.charts.sources.job import JobChartSource
from app.web.charts.sources.model import ModelChartSource
from app.web.charts.sources.monitoring import EvaluationPoint, MonitoringHistory

_CHARTED_EVALUATIONS_PAGING = Paging(200)


def load_model_source(session: Session, model: Model) -> ModelChartSource:
    """Load the predictor and training record of `model`. Raise 404 if it was deleted concurrently."""
    content = session.get(ModelContent, model.id)
    if content is None:
        raise build_not_found_error(f"The model {model.id!r} has been deleted.")
    title = f"{model.name}@{model.version}" if model.name else f"A model of {model.target}"
    return ModelChartSource(model.id, title, model.created_at, content.predictor, content.record)


def attach_monitoring_history(recorder: TrafficRecorder, source: ModelChartSource) -> ModelChartSource:
    """Return a copy of `source` with its `monitoring_history`: drift from `recorder`, and evaluations."""
    with recorder.begin_read() as (session, unflushed_buckets):
        traffic = load_traffic(session, unflushed_buckets, source.id, 0)
        evaluations = list_evaluations(session, source.id, _CHARTED_EVALUATIONS_PAGING).items
    evaluation_points = [
        EvaluationPoint(
            evaluation.created_at,
            evaluation.dataset_id,
            evaluation.rows,
            evaluation.filter,
            evaluation.threshold,
            {name: score for name, score in evaluation.metrics.items() if isinstance(score, float)},
            evaluation.drift.status,
        )
        for evaluation in reversed(evaluations)
    ]
    history = MonitoringHistory(
        DEFAULT_WINDOW_DAYS,
        traffic.select_window(time.time() - DEFAULT_WINDOW_SECONDS).compute_total_drift(),
        traffic.compute_series(),
        evaluation_points,
        has_reference=bool(traffic.reference.prediction.counts),
    )
    return replace(source, monitoring_history=history)


def build_job_source(job: JobEvent) -> JobChartSource:
    """Copy the result and cost trace of `job` into a chart source."""
    epochs, costs = (job.trace.epoch, job.trace.cost) if job.trace else ([], [])
    return JobChartSource(
        job.kind, job.status, job.result.model_dump() if job.result else None, epochs, costs
    )


async def _get_dataset_source(
    stored_dataset: StoredDatasetDep, resources: ResourcesDep
) -> DatasetChartSource:
    """Return the chart source of `stored_dataset`, as a FastAPI dependency."""
    return DatasetChartSource(resources.store, stored_dataset)


def _get_model_source(ref: Ref, resources: ResourcesDep) -> ModelChartSource:
    """Return the chart source of the model `ref`, as a FastAPI dependency."""
    with resources.database.begin_read() as session:
        return load_model_source(session, resolve_model(session, ref))


DatasetSourceDep = Annotated[DatasetChartSource, Depends(_get_dataset_source)]
ModelSourceDep = Annotated[ModelChartSource, Depends(_get_model_source)]

"""The /models/{ref}/monitoring route."""

import math
import time
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request

from app.core.errors import ServiceError
from app.models.references import Ref, resolve_model
from app.monitoring.recorder import TrafficRecorder
from app.monitoring.schemas import Monitoring
from app.monitoring.service import DEFAULT_WINDOW_DAYS, DEFAULT_WINDOW_SECONDS, load_traffic

router = APIRouter(prefix="/models", tags=["Models"])


async def _get_traffic_recorder(request: Request) -> TrafficRecorder:
    """Return the application's traffic recorder, as a FastAPI dependency."""
    recorder: TrafficRecorder = request.app.state.traffic_recorder
    return recorder


RecorderDep = Annotated[TrafficRecorder, Depends(_get_traffic_recorder)]


@router.get("/{ref}/monitoring")
def get_model_monitoring(
    ref: Ref,
    recorder: RecorderDep,
    since: Annotated[
        datetime | None,
        Query(description=f"The window's start. By default, {DEFAULT_WINDOW_DAYS} days before its end."),
    ] = None,
    until: Annotated[datetime | None, Query(description="The window's end. By default, now.")] = None,
) -> Monitoring:
    """Compare the rows that the model predicted in a time window with its training rows.

    The window includes every hour that it overlaps or, after two days, every UTC day. A time without a zone
    is in UTC.
    """
    until_seconds = _convert_to_unix_seconds(until) if until else math.inf
    since_seconds = (
        _convert_to_unix_seconds(since) if since else min(until_seconds, time.time()) - DEFAULT_WINDOW_SECONDS
    )
    if since_seconds > until_seconds:
        raise ServiceError(422, "invalid_request", f"`since` ({since}) must not be after `until` ({until}).")
    with recorder.begin_read() as (session, unflushed_buckets):
        traffic = load_traffic(session, unflushed_buckets, resolve_model(session, ref).id, since_seconds)
    return traffic.select_window(since_seconds, until_seconds).build_monitoring_response()


def _convert_to_unix_seconds(timestamp: datetime) -> float:
    """Return `timestamp` in seconds since 1970, reading it as UTC if it has no zone."""
    return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp()

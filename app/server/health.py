"""Liveness, readiness and Prometheus metrics routes."""

from contextlib import suppress
from typing import Literal

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, REGISTRY, generate_latest
from pydantic import BaseModel, Field

from app.core.database import UNAVAILABLE_ERRORS
from app.jobs.worker_status import find_worker_error

router = APIRouter(tags=["Operations"])


class Health(BaseModel):
    """The server's health status."""

    status: Literal["ok", "degraded"]
    reason: str | None = Field(
        None, description="Why it is `degraded`.", exclude_if=lambda reason: not reason
    )


@router.get("/healthz", name="health")
async def get_health() -> Health:
    """Check that the process is alive."""
    return Health(status="ok")


@router.get("/readyz", name="readiness")
def get_readiness(request: Request) -> Health:
    """Check readiness. While the status is `degraded`, cached models still predict."""
    state = request.app.state
    reason: str | None = "The database is unavailable."
    if state.key_cache.is_database_available:
        with suppress(*UNAVAILABLE_ERRORS), state.resources.database.begin_read() as session:
            reason = find_worker_error(session)
    return Health(status="degraded" if reason else "ok", reason=reason)


@router.get(
    "/metrics",
    name="metrics",
    response_class=Response,
    responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}},
)
def get_metrics(request: Request) -> Response:
    """Get request, prediction, drift, job queue and process metrics in the Prometheus text format."""
    state = request.app.state
    collectors = [REGISTRY, state.request_metrics]
    if state.key_cache.is_database_available:
        collectors += [state.job_metrics, state.drift_metrics]
    return Response(b"".join(map(generate_latest, collectors)), media_type=CONTENT_TYPE_PLAIN_0_0_4)

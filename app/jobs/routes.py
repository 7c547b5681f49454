"""The /jobs routes. Waiting requests share the watcher's thread and database connection."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import partial
from pathlib import PurePosixPath
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, FastAPI, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel

from app.api.dependencies import USES_DISK_RESERVE, ResourcesDep, SessionDep, run_read_transaction
from app.api.downloads import build_download_response
from app.api.idempotency import IdempotencyDep
from app.api.pagination import Page, PagingDep
from app.jobs import examples, handlers, service
from app.jobs.schemas import (
    CompareRequest,
    CurveRequest,
    JobEvent,
    JobFilter,
    JobKind,
    JobStatus,
    JobView,
    TrainRequest,
)
from app.jobs.watcher import JobWatcher
from app.models.cache import CacheDep
from app.predictions.batch import BatchRequest

router = APIRouter(prefix="/jobs", tags=["Jobs"])

MAX_WAIT_SECONDS = 50
_WAIT_PREFERENCE_PATTERN = re.compile(r'(?:^|,)\s*wait\s*=\s*"?([0-9]+(?:\.[0-9]+)?)', re.IGNORECASE)
_MEDIA_TYPES = {".csv": "text/csv", ".parquet": "application/vnd.apache.parquet"}
_OUTPUT_CONTENT: dict[str, Any] = {media_type: {} for media_type in _MEDIA_TYPES.values()}
SUBMIT_ROUTE_OPTIONS: dict[str, Any] = {
    "status_code": 202,
    "response_description": "The job is queued or running. `Location` is its URL.",
    "responses": {200: {"model": JobView, "description": "The job ended during the wait: see its `status`."}},
}


@asynccontextmanager
async def run_job_watcher(api: FastAPI) -> AsyncIterator[None]:
    """Run a `JobWatcher` in `api.state.job_watcher`, and close it when the block exits."""
    with closing(JobWatcher(api.state.resources.database)) as api.state.job_watcher:
        yield


async def _parse_wait_seconds(
    request: Request,
    prefer: Annotated[
        str | None,
        Header(
            alias="Prefer",
            description="`wait=SECONDS` delays the response until the job ends, "
            f"for up to {MAX_WAIT_SECONDS} seconds.",
            openapi_examples={"wait": {"summary": "Wait for the result", "value": "wait=50"}},
        ),
    ] = None,
) -> float:
    """Return the seconds in `Prefer: wait=`, capped at `MAX_WAIT_SECONDS`, or 0 if there are none.

    The header may be repeated, and unrecognized preferences are ignored (RFC 7240).
    """
    match = _WAIT_PREFERENCE_PATTERN.search(",".join(request.headers.getlist("Prefer"))) if prefer else None
    return min(float(match[1]), MAX_WAIT_SECONDS) if match else 0.0


WaitDep = Annotated[float, Depends(_parse_wait_seconds)]


def _load_job(job_id: str, resources: ResourcesDep) -> JobEvent:
    """Return the job `job_id`, read in a short transaction so that a long poll occupies no connection.

    Raise 404 if it doesn't exist.
    """
    with resources.database.begin_read() as session:
        return service.get_job(session, job_id)


JobDep = Annotated[JobEvent, Depends(_load_job)]


async def _refresh_model_cache(request: Request, job: JobEvent) -> JobEvent:
    """Refresh the model cache if `job` published a model, and return `job`.

    After a response reports a new live model, the client's next request must resolve to that model.
    """
    if getattr(job.result, "promotion", None) is not None:
        await run_in_threadpool(request.app.state.model_cache.refresh_models)
    return job


async def _wait_for_job(request: Request, job: JobEvent, timeout_seconds: float) -> JobEvent:
    """Return the latest state of `job` once it ends or `timeout_seconds` elapse.

    If the job published a model, the model cache is refreshed first.
    """
    watcher: JobWatcher = request.app.state.job_watcher
    return await _refresh_model_cache(request, await watcher.wait_for_job(job, timeout_seconds))


class JobSubmitter:
    """The dependency that implements submission for the route of every job kind."""

    def __init__(
        self,
        request: Request,
        response: Response,
        resources: ResourcesDep,
        idempotency: IdempotencyDep,
        wait_seconds: WaitDep,
    ) -> None:
        self._request, self._response = request, response
        self._resources, self._idempotency, self._wait_seconds = resources, idempotency, wait_seconds

    async def submit_job(
        self, kind: JobKind, body: BaseModel, validate_request: handlers.RequestValidator
    ) -> JobView:
        """Queue a job of `kind` for the request `body`, and return it after any `Prefer: wait=` delay.

        `validate_request` checks `body` and resolves its names. Set the `Location` header, and the status
        200 if the job has ended, else 202.
        """
        job = await run_in_threadpool(
            service.submit_job, self._resources, kind, body, self._idempotency, validate_request
        )
        job = await _wait_for_job(self._request, job, self._wait_seconds)
        self._response.status_code = 200 if job.has_ended else 202
        self._response.headers["Location"] = self._request.url_for("get_job", job_id=job.id).path
        return job


SubmitterDep = Annotated[JobSubmitter, Depends()]


@router.post("/train", name="train", **SUBMIT_ROUTE_OPTIONS)
async def submit_train_job(
    body: Annotated[TrainRequest, Body(openapi_examples=examples.TRAIN)], submitter: SubmitterDep
) -> JobView:
    """Train one model. Only `dataset` and `target` are required."""
    return await submitter.submit_job("train", body, handlers.validate_train_request)


@router.post("/compare", name="compare", **SUBMIT_ROUTE_OPTIONS)
async def submit_compare_job(
    body: Annotated[CompareRequest, Body(openapi_examples=examples.COMPARE)], submitter: SubmitterDep
) -> JobView:
    """Train several candidates on the same folds and rank them. Omit `candidates` to generate them."""
    return await submitter.submit_job("compare", body, handlers.validate_compare_request)


@router.post("/curve", name="curve", **SUBMIT_ROUTE_OPTIONS)
async def submit_curve_job(
    body: Annotated[CurveRequest, Body(openapi_examples=examples.CURVE)], submitter: SubmitterDep
) -> JobView:
    """Compute training and validation error against training size, degree, depth or λ, with a verdict."""
    return await submitter.submit_job("curve", body, handlers.validate_curve_request)


@router.post("/predict", **SUBMIT_ROUTE_OPTIONS)
async def predict_dataset(
    body: Annotated[BatchRequest, Body(openapi_examples=examples.PREDICT)],
    submitter: SubmitterDep,
    model_cache: CacheDep,
) -> JobView:
    """Predict every row of a dataset. Download the file from `/jobs/{job_id}/output`."""
    return await submitter.submit_job("predict", body, partial(handlers.validate_batch_request, model_cache))


@router.get("")
async def list_jobs(
    resources: ResourcesDep,
    paging: PagingDep,
    status: JobStatus | None = None,
    kind: JobKind | None = None,
    dataset: Annotated[str | None, Query(description="A dataset's id or name.")] = None,
    name: Annotated[str | None, Query(description="The model name in the request.")] = None,
) -> Page[JobView]:
    """List jobs, newest first."""
    job_filter = JobFilter(status=status, kind=kind, dataset=dataset, name=name)
    return await run_read_transaction(
        resources, lambda session: service.list_jobs(session, job_filter, paging)
    )


@router.get("/{job_id}")
async def get_job(request: Request, job: JobDep, wait_seconds: WaitDep) -> JobView:
    """Get a job. With `Prefer: wait=SECONDS`, respond when the job ends or the time elapses."""
    return await _wait_for_job(request, job, wait_seconds)


async def _detect_finished_stream(request: Request, response: Response, job: JobDep) -> bool:
    """Return whether the client already has the `end` event. If so, set 204, which stops `EventSource`."""
    is_finished = job.has_ended and request.headers.get("last-event-id") == str(job.revision)
    if is_finished:
        response.status_code = 204
    return is_finished


@router.get(
    "/{job_id}/events",
    response_class=EventSourceResponse,
    responses={204: {"description": "`Last-Event-ID` is the id of the `end` event."}},
)
async def follow_job(
    request: Request, job: JobDep, is_finished: Annotated[bool, Depends(_detect_finished_stream)]
) -> AsyncIterator[ServerSentEvent]:
    """Stream server-sent events: `progress` immediately and on each change, then one `end`.

    Each event contains the full job, with `revision` and `trace` (the cost by epoch), so a client that
    reconnects loses no state.
    """
    if is_finished:
        return
    watcher: JobWatcher = request.app.state.job_watcher
    with watcher.subscribe_to_job(job) as subscription:
        while True:
            job = await _refresh_model_cache(request, subscription.job)
            yield ServerSentEvent(
                event="end" if job.has_ended else "progress", id=str(job.revision), data=job
            )
            if job.has_ended or not await subscription.wait_for_change():
                return


@router.post("/{job_id}/cancel", dependencies=USES_DISK_RESERVE)
def cancel_job(job_id: str, session: SessionDep) -> JobView:
    """Cancel a job immediately, discarding its work. 409 if it has already succeeded or failed."""
    return service.cancel_job(session, job_id)


@router.get(
    "/{job_id}/output",
    response_class=Response,
    responses={
        200: {"content": _OUTPUT_CONTENT},
        206: {"content": _OUTPUT_CONTENT, "description": "The bytes that `Range` selects."},
    },
)
def get_job_output(job_id: str, request: Request, session: SessionDep, resources: ResourcesDep) -> Response:
    """Download the output file of a `predict` job. A `Range` header resumes a download."""
    key = service.get_output_key(session, job_id)
    suffix = PurePosixPath(key).suffix
    try:
        return build_download_response(
            request, resources.store, key, f"{job_id}{suffix}", _MEDIA_TYPES[suffix]
        )
    except FileNotFoundError:
        raise service.create_output_missing_error(job_id) from None


@router.delete("/{job_id}", status_code=204, dependencies=USES_DISK_RESERVE)
def delete_job(job_id: str, resources: ResourcesDep) -> None:
    """Delete an ended job and its output file, but not its models. 409 if it is still pending."""
    service.delete_job(resources, job_id)

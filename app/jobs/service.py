"""Submitting, reading, cancelling and deleting jobs."""

from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from sqlalchemy import Row, bindparam, delete, func, insert, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from app.api.idempotency import IdempotencyContext
from app.api.pagination import Page, Paging, fetch_page
from app.core.database import UNAVAILABLE_ERRORS, Database, generate_id
from app.core.errors import ServiceError
from app.core.file_ownership import discard_owned_file
from app.core.resources import Resources
from app.datasets import service as datasets
from app.jobs import queue
from app.jobs.handlers import RequestValidator, ValidatedRequest
from app.jobs.notifications import QUEUED_CHANNEL, notify_channels, wake_local_listeners
from app.jobs.schemas import JobEvent, JobFilter, JobKind, JobView
from app.jobs.tables import PENDING_STATUSES, Job
from app.models.references import UnknownModelError, build_not_found_error
from engine.core.errors import EngineError

_SUBMISSION_LOCK_ID = 0x6A6F6273  # arbitrary, but unique among the advisory lock ids
_INSERT_JOB = insert(Job)
_QUEUE_DEPTH_QUERY = select(func.count()).where(Job.status == "queued")
_JOB_QUERY = select(Job.output_key, *(getattr(Job, name) for name in JobEvent.model_fields)).where(
    Job.id == bindparam("job_id")
)


def submit_job(
    resources: Resources,
    kind: JobKind,
    request: BaseModel,
    idempotency: IdempotencyContext,
    validate_request: RequestValidator,
) -> JobEvent:
    """Validate `request` with `validate_request`, queue it durably as a job of `kind`, and return the job.

    If the key in `idempotency` was already used for this request, return the original job.
    """
    # Validation can be slow, so it takes no write lock. Its error is deferred until the idempotency check:
    # a retry returns its job even if the dataset has since been replaced or deleted.
    validation_result: ValidatedRequest | ServiceError | EngineError
    try:
        with resources.database.begin_read() as session:
            validation_result = validate_request(session, request)
    except (ServiceError, EngineError) as validation_error:
        if idempotency.key is None:
            raise
        validation_result = validation_error

    def create_job() -> str:
        """Raise any deferred validation error, or else enqueue the job and return its id."""
        if not isinstance(validation_result, ValidatedRequest):
            raise validation_result
        _check_queue_capacity(session, resources)
        return _enqueue_job(session, kind, validation_result)

    with resources.database.begin_write() as session:
        job = get_job(session, idempotency.create_resource_once(session, request, Job, create_job))
    wake_local_listeners(QUEUED_CHANNEL)
    return job


def _check_queue_capacity(session: Session, resources: Resources) -> None:
    """Raise 429 if `max_queued_jobs` jobs are already queued."""
    if resources.database.is_postgres:  # serialize submissions, as SQLite does, so the count stays valid
        session.execute(select(func.pg_advisory_xact_lock(_SUBMISSION_LOCK_ID)))
    max_queued_jobs = resources.settings.max_queued_jobs
    if session.connection().execute(_QUEUE_DEPTH_QUERY).scalar_one() >= max_queued_jobs:
        detail = (
            f"The job queue is full (FITWELL_MAX_QUEUED_JOBS={max_queued_jobs}). "
            "Try again shortly, or add workers."
        )
        raise ServiceError(429, "queue_full", detail, {"Retry-After": "5"})


def _enqueue_job(session: Session, kind: JobKind, validated_request: ValidatedRequest) -> str:
    """Insert a queued job, notify workers and return its id. Raise 409 if an input was just deleted."""
    job_id = generate_id("job")
    column_values = {
        "id": job_id,
        "kind": kind,
        "name": validated_request.name,
        "dataset_id": validated_request.dataset_id,
        "needed_dataset_id": validated_request.dataset_id,
        "needed_model_id": validated_request.model_id,
        "plan": validated_request.plan.model_dump_json(),
    }
    try:
        session.connection().execute(_INSERT_JOB, column_values)
    except IntegrityError:
        detail = "The job's dataset or model was deleted while the job was being submitted."
        raise ServiceError(409, "input_deleted", detail) from None
    notify_channels(session, QUEUED_CHANNEL)
    return job_id


def _get_job_row(session: Session, job_id: str) -> Row[Any]:
    """Read the job's `output_key` and the columns of `JobEvent`. Raise 404 if it doesn't exist."""
    row = session.connection().execute(_JOB_QUERY, {"job_id": job_id}).first()
    if row is None:
        raise ServiceError(404, "job_not_found", f"There is no job {job_id[:100]!r}. GET /jobs lists them.")
    return row


def get_job(session: Session, job_id: str) -> JobEvent:
    """Return the job's current state. Raise 404 if it doesn't exist."""
    return JobEvent.model_validate(_get_job_row(session, job_id)._asdict())


def list_jobs(session: Session, job_filter: JobFilter, paging: Paging) -> Page[JobView]:
    """Return one page of the jobs matching `job_filter`, newest first."""
    filters = job_filter.model_dump(exclude_none=True)
    if dataset_ref := filters.pop("dataset", None):
        filters["dataset_id"] = datasets.resolve_dataset_id(session, dataset_ref)
    return fetch_page(session, Job, JobView, paging, **filters)


def cancel_job(session: Session, job_id: str) -> JobEvent:
    """Cancel the job and return it. Idempotent; raise 409 if it has succeeded or failed."""
    queue.cancel_job(session, job_id)
    job = get_job(session, job_id)
    if job.status != "cancelled":
        raise ServiceError(409, "job_ended", f"Job {job.id} has already {job.status}: it can't be cancelled.")
    return job


def delete_job(resources: Resources, job_id: str) -> None:
    """Delete an ended job and its output file, but not its models. Raise 409 if it is pending."""
    with resources.database.begin_write() as session:
        job = _get_job_row(session, job_id)
        if job.status in PENDING_STATUSES:
            raise ServiceError(409, "job_pending", f"Job {job.id} is {job.status}. Cancel it first.")
        session.execute(delete(Job).where(Job.id == job_id))
    if job.output_key is not None:
        discard_owned_file(resources, job.output_key)


def get_output_key(session: Session, job_id: str) -> str:
    """Return the store key of the job's output file. Raise 409 if it is pending, or 404 if it has none."""
    job = _get_job_row(session, job_id)
    if job.output_key is not None:
        return str(job.output_key)
    if job.kind == "predict" and job.status in PENDING_STATUSES:
        raise ServiceError(409, "job_pending", f"Job {job.id} is {job.status}. Wait until it has succeeded.")
    detail = f"Job {job.id} has no output file: only a `predict` job that has succeeded does."
    raise ServiceError(404, "output_not_found", detail)


def create_output_missing_error(job_id: str) -> ServiceError:
    """Return the 404 error for a job whose output file is missing from the store."""
    detail = f"The output of job {job_id} is no longer in the file store. Submit the job again."
    return ServiceError(404, "output_not_found", detail)


def add_pending_job_hint(database: Database, error: UnknownModelError) -> ServiceError:
    """Return a 404 error that names the oldest pending training job for the model name `error.name`.

    Return `error` unchanged if there is no such job, or if `database` is unavailable.
    """
    is_training = Job.status.in_(PENDING_STATUSES) & Job.kind.in_(("train", "compare"))
    with suppress(*UNAVAILABLE_ERRORS), database.begin_read() as session:
        if job := session.scalar(
            select(Job).where(Job.name == error.name, is_training).order_by(Job.id).limit(1)
        ):
            return build_not_found_error(
                f"{error.name!r} has no version yet: its first training job is {job.status}. "
                f"GET /api/v1/jobs/{job.id} with `Prefer: wait=50` waits for it."
            )
    return error

"""Job status transitions.

    queued ──claim──► running ──complete, fail──► succeeded, failed
       ▲                 │
       └─retry, release──┘           cancel ends a queued or running job

Each is one conditional UPDATE, so only one of two concurrent transitions takes effect. A worker's transitions
are conditional on its claim: once the job is cancelled or reassigned, they change nothing and return False.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any

from pydantic import BaseModel
from sqlalchemy import Update, bindparam, select, update
from sqlalchemy.orm import Session

from app.core.database import build_now_expression
from app.core.errors import ServiceError
from app.core.problem_details import build_problem
from app.jobs.metrics import record_ended_job
from app.jobs.notifications import CHANGED_CHANNEL, QUEUED_CHANNEL, notify_channels
from app.jobs.tables import PENDING_STATUSES, Job

MAX_ATTEMPTS = 3
_WORKER_LOST_ERROR = ServiceError(
    500,
    "worker_lost",
    "The job's worker died, or lost its database connection. See the workers' logs, and check that their "
    "machines have FITWELL_JOB_MEMORY_MB of free memory.",
)


@dataclass(frozen=True)
class Claim:
    """One worker's run of one job. `claim_number` is the fencing token, from `Job.claims`."""

    job_id: str
    claim_number: int
    attempt: int
    kind: str
    plan: str
    dataset_id: str
    model_id: str | None
    created_at: datetime

    @property
    def parameters(self) -> dict[str, object]:
        """The bind parameters of the SQL condition that the job is still running under this claim."""
        return {"job_id": self.job_id, "claim_number": self.claim_number}


@dataclass(frozen=True)
class ProgressReport:
    """The values of a running job's `progress` and `trace` columns."""

    progress: dict[str, Any]
    trace: dict[str, list[float]]


_CLAIM_COLUMNS = (
    Job.id,
    Job.claims,
    Job.attempt,
    Job.kind,
    Job.plan,
    Job.dataset_id,
    Job.needed_model_id,
    Job.created_at,
)
# Building a statement takes longer than running it, so each is built once. In an UPDATE, a bind parameter
# with the name of a column sets that column.
_UPDATE_JOB = update(Job).where(Job.id == bindparam("job_id"))
_IS_CLAIMED = (Job.claims == bindparam("claim_number")) & (Job.status == "running")
_END_JOB = _UPDATE_JOB.values(
    revision=Job.revision + 1,
    ended_at=build_now_expression(),
    lease_ends_at=None,
    needed_dataset_id=None,
    needed_model_id=None,
).returning(Job.kind, Job.status, Job.created_at, Job.started_at, Job.ended_at)
_END_CLAIMED_JOB = _END_JOB.where(_IS_CLAIMED)


@cache
def _build_claim_statement(lease_seconds: float) -> Update:
    """Return the UPDATE that leases the oldest queued job for `lease_seconds`, and returns its claim."""
    oldest_query = select(Job.id).where(Job.status == "queued").order_by(Job.id).limit(1)
    return (
        update(Job)
        .where(Job.id == oldest_query.with_for_update(skip_locked=True).correlate(None).scalar_subquery())
        .values(
            status="running",
            attempt=Job.attempt + 1,
            claims=Job.claims + 1,
            revision=Job.revision + 1,
            started_at=build_now_expression(),
            lease_ends_at=build_now_expression(lease_seconds),
        )
        .returning(*_CLAIM_COLUMNS)
    )


def claim_next_job(session: Session, lease_seconds: float) -> Claim | None:
    """Mark the oldest queued job as running, with a lease of `lease_seconds`, and return its `Claim`.

    Return None if the queue is empty.
    """
    row = session.connection().execute(_build_claim_statement(lease_seconds)).first()
    if row is None:
        return None
    notify_channels(session, CHANGED_CHANNEL)
    return Claim(*list[Any](row))


def renew_lease(
    session: Session, claim: Claim, lease_seconds: float, report: ProgressReport | None = None
) -> bool:
    """Extend the lease of `claim` to `lease_seconds` from now, and store the progress `report`, if any.

    Return False if the job is no longer running under `claim`. An expired lease can be renewed until another
    worker requeues the job.
    """
    report_values = vars(report) | {"revision": Job.revision + 1} if report else {}
    is_renewed = _update_claimed_job(
        session, claim, lease_ends_at=build_now_expression(lease_seconds), **report_values
    )
    if is_renewed and report is not None:
        notify_channels(session, CHANGED_CHANNEL)
    return is_renewed


def complete_job(
    session: Session,
    claim: Claim,
    publish_result: Callable[[], BaseModel],
    report: ProgressReport | None = None,
    output_key: str | None = None,
) -> bool:
    """Mark the job of `claim` as succeeded, and store its result in the same transaction.

    `publish_result` returns that result, `report` is the final progress, and `output_key` is the store key of
    any output file. Return False, without calling `publish_result`, if the job is no longer running under
    `claim`.
    """
    report_values = vars(report) if report else {}
    if not _end_job(
        session,
        _END_CLAIMED_JOB,
        **claim.parameters,
        status="succeeded",
        output_key=output_key,
        **report_values,
    ):
        return False
    result = publish_result().model_dump(mode="json")
    session.connection().execute(_UPDATE_JOB, {"job_id": claim.job_id, "result": result})
    return True


def fail_job(
    session: Session, claim: Claim, error: ServiceError, report: ProgressReport | None = None
) -> bool:
    """Mark the job of `claim` as failed with `error`, and store its last progress `report`.

    Return False if the job is no longer running under `claim`.
    """
    column_values = {"error": build_problem(error).model_dump(), **(vars(report) if report else {})}
    return _end_job(session, _END_CLAIMED_JOB, **claim.parameters, status="failed", **column_values)


def retry_job(session: Session, claim: Claim, cause: ServiceError) -> bool:
    """Requeue the job of `claim`, or fail it with the error `cause` after `MAX_ATTEMPTS` attempts.

    Return False if the job is no longer running under `claim`.
    """
    if claim.attempt < MAX_ATTEMPTS:
        return _requeue_job(session, claim, claim.attempt)
    detail = f"The job failed after {MAX_ATTEMPTS} attempts. {cause.detail}"
    return fail_job(session, claim, ServiceError(cause.status, cause.code, detail))


def release_job(session: Session, claim: Claim) -> bool:
    """Requeue the job of `claim` without counting this run as an attempt, such as on worker shutdown.

    Return False if the job is no longer running under `claim`.
    """
    return _requeue_job(session, claim, claim.attempt - 1)


def recover_expired_jobs(session: Session) -> list[str]:
    """Requeue each running job whose lease has expired, or fail it after `MAX_ATTEMPTS`. Return the ids."""
    expired_query = (
        select(*_CLAIM_COLUMNS)
        .where(Job.status == "running", Job.lease_ends_at < build_now_expression())
        .order_by(Job.id)
    )
    claims = [Claim(*row) for row in session.execute(expired_query.with_for_update(skip_locked=True))]
    return [claim.job_id for claim in claims if retry_job(session, claim, _WORKER_LOST_ERROR)]


def cancel_job(session: Session, job_id: str) -> bool:
    """Cancel the job `job_id`, and return whether it was queued or running.

    Its worker stops at the next heartbeat.
    """
    return _end_job(
        session, _END_JOB.where(Job.status.in_(PENDING_STATUSES)), job_id=job_id, status="cancelled"
    )


def _requeue_job(session: Session, claim: Claim, attempt_count: int) -> bool:
    """Reset the job to queued, with `attempt` set to `attempt_count`. Return False if `claim` is stale."""
    is_requeued = _update_claimed_job(
        session,
        claim,
        status="queued",
        attempt=attempt_count,
        revision=Job.revision + 1,
        started_at=None,
        lease_ends_at=None,
        progress=None,
        trace=None,
    )
    if is_requeued:
        notify_channels(session, QUEUED_CHANNEL, CHANGED_CHANNEL)
    return is_requeued


def _update_claimed_job(session: Session, claim: Claim, **column_values: object) -> bool:
    """Set `column_values`, which may be SQL, in the job of `claim`. Return False if `claim` is stale."""
    statement = _UPDATE_JOB.where(_IS_CLAIMED).values(column_values)
    return session.connection().execute(statement, claim.parameters).rowcount > 0


def _end_job(session: Session, statement: Update, **parameters: object) -> bool:
    """Run `statement`, a conditional `_END_JOB`, with `parameters` that include the terminal `status`.

    Also record the job's metrics and notify listeners. Return False if no job matches.
    """
    row = session.connection().execute(statement, parameters).first()
    if row is None:
        return False
    started_at = row.started_at or row.ended_at
    record_ended_job(
        session,
        row.kind,
        row.status,
        wait_duration=started_at - row.created_at,
        run_duration=row.ended_at - started_at,
    )
    notify_channels(session, CHANGED_CHANNEL)
    return True

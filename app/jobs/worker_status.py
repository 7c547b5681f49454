"""The heartbeats by which worker processes report whether they can run jobs, for the readiness check."""

from datetime import datetime

from sqlalchemy import delete, select
from sqlalchemy.orm import Mapped, Session, mapped_column

from app.core.database import Base, build_now_expression


class WorkerStatus(Base):
    """The last heartbeat of one process that runs workers."""

    __tablename__ = "worker_statuses"

    id: Mapped[str] = mapped_column(primary_key=True)
    error: Mapped[str | None]
    """The workers' startup error, or None if at least one worker can run jobs."""
    expires_at: Mapped[datetime]


def record_worker_status(session: Session, worker_id: str, error: str | None, ttl_seconds: float) -> None:
    """Store a heartbeat of `worker_id` that is valid for `ttl_seconds`, and delete expired heartbeats.

    `error` is the worker's startup error, or None if it can run jobs.
    """
    is_expired = WorkerStatus.expires_at < build_now_expression()
    session.execute(delete(WorkerStatus).where(is_expired | (WorkerStatus.id == worker_id)))
    session.add(WorkerStatus(id=worker_id, error=error, expires_at=build_now_expression(ttl_seconds)))


def find_worker_error(session: Session) -> str | None:
    """Return an error message if no worker with an unexpired heartbeat can run jobs, or else None."""
    is_current = WorkerStatus.expires_at > build_now_expression()
    errors = session.scalars(select(WorkerStatus.error).where(is_current)).all()
    if not errors:
        return "No worker is running. Start one with `fitwell worker`."
    return None if None in errors else f"No worker can run jobs: {errors[0]}. See the worker's log."

"""The jobs table, which is also the queue."""

from datetime import datetime
from typing import Any

from sqlalchemy import ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column

from app.core.database import Base, build_now_expression

PENDING_STATUSES = ("queued", "running")


class Job(Base):
    """A job's request, queue state and result."""

    __tablename__ = "jobs"
    __table_args__ = (
        Index(None, "status", "id"),
        Index(None, "kind", "id"),
        Index(None, "kind", "status", "id"),
        Index(None, "dataset_id", "id"),
        Index(None, "name", "id"),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    kind: Mapped[str]
    status: Mapped[str] = mapped_column(default="queued")
    name: Mapped[str | None]
    dataset_id: Mapped[str]
    needed_dataset_id: Mapped[str | None] = mapped_column(ForeignKey("datasets.id"), index=True)
    needed_model_id: Mapped[str | None] = mapped_column(ForeignKey("models.id"), index=True)
    """Both are set only while the job is pending, so that foreign keys prevent deletion of its inputs."""
    attempt: Mapped[int] = mapped_column(default=0)
    claims: Mapped[int] = mapped_column(default=0)
    """Identifies the current run. Unlike `attempt`, it isn't decremented when a worker releases the job."""
    revision: Mapped[int] = mapped_column(default=0)
    """Increases with every change that is visible to clients."""
    lease_ends_at: Mapped[datetime | None]
    created_at: Mapped[datetime] = mapped_column(default=build_now_expression())
    started_at: Mapped[datetime | None]
    ended_at: Mapped[datetime | None]
    output_key: Mapped[str | None]
    progress: Mapped[dict[str, Any] | None]
    result: Mapped[dict[str, Any] | None]
    error: Mapped[dict[str, Any] | None]
    trace: Mapped[dict[str, Any] | None]
    plan: Mapped[str] = mapped_column(deferred=True)
    """The validated request, as JSON."""


class JobTotal(Base):
    """One bucket of the run time histogram of ended jobs. Shared by all processes; survives job deletion."""

    __tablename__ = "job_totals"

    kind: Mapped[str] = mapped_column(primary_key=True)
    status: Mapped[str] = mapped_column(primary_key=True)
    bucket: Mapped[int] = mapped_column(primary_key=True)
    jobs: Mapped[int]
    run_seconds: Mapped[float]
    wait_seconds: Mapped[float]

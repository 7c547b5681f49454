"""Database tables for models, versions, aliases and the change log that keeps caches current."""

from datetime import datetime
from typing import Any

from sqlalchemy import ForeignKey, Index, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from app.core.database import Base, build_now_expression


class Model(Base):
    """Immutable model metadata. The dataset and job may be deleted first, so neither is a foreign key."""

    __tablename__ = "models"
    __table_args__ = (
        UniqueConstraint("name", "version"),
        Index(None, "name", "id"),
        Index(None, "dataset_id", "id"),
        Index(None, "name", "dataset_id", "id"),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str | None]
    version: Mapped[int | None]
    label: Mapped[str | None]
    """The candidate's label in the comparison that trained it."""
    kind: Mapped[str]
    target: Mapped[str]
    metrics: Mapped[dict[str, Any]]
    """The scalar validation metrics."""
    dataset_id: Mapped[str | None]
    dataset_name: Mapped[str | None]
    job_id: Mapped[str | None]
    submitted_at: Mapped[datetime] = mapped_column(default=build_now_expression())
    created_at: Mapped[datetime] = mapped_column(default=build_now_expression())


class ModelContent(Base):
    """A model's large columns, stored separately so that list queries don't read them."""

    __tablename__ = "model_contents"

    model_id: Mapped[str] = mapped_column(ForeignKey(Model.id, ondelete="CASCADE"), primary_key=True)
    input_types: Mapped[dict[str, Any]]
    predictor: Mapped[bytes]
    record: Mapped[bytes | None]
    """The training record as JSON. Null for an imported model."""
    reference: Mapped[bytes | None]
    """The reference histograms as JSON. Null for an imported model, or one from 0.1.0."""
    requested_spec: Mapped[dict[str, Any] | None]
    """The fields of `TrainingSpec` that the request set. Null if the model is imported or from 0.1.0."""
    excluded_segment_ids: Mapped[list[Any] | None]
    """The marked segments of its dataset, which training omitted."""


class ModelScore(Base):
    """One row per model and validation metric, so that a page sorted by metric is one index range scan."""

    __tablename__ = "model_scores"
    __table_args__ = (
        Index(None, "metric", "loss", "model_id"),
        Index(None, "name", "metric", "loss", "model_id"),
        Index(None, "dataset_id", "metric", "loss", "model_id"),
        Index(None, "name", "dataset_id", "metric", "loss", "model_id"),
    )

    model_id: Mapped[str] = mapped_column(ForeignKey(Model.id, ondelete="CASCADE"), primary_key=True)
    metric: Mapped[str] = mapped_column(primary_key=True)
    loss: Mapped[float]
    """The metric, negated where higher is better."""
    name: Mapped[str | None]
    dataset_id: Mapped[str | None]


class LastVersion(Base):
    """A name's version counter. It persists after the models are deleted, so no version number is reused."""

    __tablename__ = "model_versions"

    name: Mapped[str] = mapped_column(primary_key=True)
    version: Mapped[int]


class Alias(Base):
    """A mutable pointer from `name`@`alias` to a model version."""

    __tablename__ = "model_aliases"

    name: Mapped[str] = mapped_column(primary_key=True)
    alias: Mapped[str] = mapped_column(primary_key=True)
    model_id: Mapped[str] = mapped_column(ForeignKey(Model.id), index=True)
    version: Mapped[int]
    set_by: Mapped[int]
    """The revision that selected this version. A rollback restores that change's `replaces` revision."""
    updated_at: Mapped[datetime] = mapped_column(index=True)


class Change(Base):
    """A change log entry: an alias was set, kept or deleted or, if `alias` is null, a model was deleted."""

    __tablename__ = "model_changes"
    __table_args__ = (Index(None, "name", "alias", "revision"),)

    revision: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    name: Mapped[str | None]
    alias: Mapped[str | None]
    model_id: Mapped[str | None]
    version: Mapped[int | None]
    previous_version: Mapped[int | None]
    replaces: Mapped[int | None]
    reason: Mapped[str]
    candidate_version: Mapped[int | None]
    promotion: Mapped[dict[str, Any] | None]
    changed_at: Mapped[datetime] = mapped_column(default=build_now_expression())


class Registry(Base):
    """A single-row revision counter. Name and alias changes lock it, so revisions commit in order."""

    __tablename__ = "model_registry"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    revision: Mapped[int]

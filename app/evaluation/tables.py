"""The table of stored evaluations."""

from datetime import datetime
from typing import Any

from sqlalchemy import ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column

from app.core.database import Base
from app.models.tables import Model


class EvaluationRow(Base):
    """The fields of an `EvaluationSummary`. The dataset may be deleted first, so it is not a foreign key."""

    __tablename__ = "evaluations"
    __table_args__ = (Index(None, "model_id", "id"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    model_id: Mapped[str] = mapped_column(ForeignKey(Model.id, ondelete="CASCADE"))
    version: Mapped[int | None]
    dataset_id: Mapped[str]
    rows: Mapped[int]
    skipped: Mapped[dict[str, Any]]
    filter: Mapped[str | None]
    threshold: Mapped[float | None]
    weights: Mapped[str | None]
    metrics: Mapped[dict[str, Any]]
    warning_totals: Mapped[dict[str, Any]]
    drift: Mapped[dict[str, Any]]
    created_at: Mapped[datetime]

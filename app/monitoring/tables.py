"""The table of each model's traffic counts by period."""

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from app.core.database import Base
from app.models.tables import Model


class TrafficBucket(Base):
    """The count vector of the rows that a model predicted in one hour or one day, in all processes."""

    __tablename__ = "traffic_buckets"

    model_id: Mapped[str] = mapped_column(ForeignKey(Model.id, ondelete="CASCADE"), primary_key=True)
    start_seconds: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    """Unix time, a multiple of `duration_seconds`."""
    duration_seconds: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    counts: Mapped[bytes]
    """Little-endian 64-bit integers, compressed with zlib."""

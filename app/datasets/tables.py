"""ORM models of datasets and their appended segments: metadata only. The files are in the store.

An append creates a dataset that shares its parent's base file. The datasets with one base file form a linear
history, so each of them consists of that file and the segments that begin before its last row.
"""

from collections.abc import Collection
from datetime import datetime
from typing import Any

from sqlalchemy import JSON, ColumnElement, Index, Text, UniqueConstraint, select
from sqlalchemy.orm import Mapped, mapped_column, object_session

from app.core.database import Base, build_now_expression
from app.core.errors import ServiceError
from app.datasets.column_metadata import merge_columns, parse_column_infos
from app.datasets.schemas import SegmentStatus
from app.datasets.stored_dataset import StoredDataset, StoredSegment
from app.ingest.source_text import SourceInfo
from engine.data.table import Schema


class Segment(Base):
    """The rows that one append added at `first_row` to the datasets whose `key` is `base_key`."""

    __tablename__ = "dataset_segments"
    __table_args__ = (UniqueConstraint("base_key", "first_row"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    base_key: Mapped[str]
    first_row: Mapped[int]
    parent_id: Mapped[str | None]
    """The dataset that it was appended to, which may have been deleted. Null after a reparse."""
    key: Mapped[str]
    source_key: Mapped[str]
    rows: Mapped[int]
    columns: Mapped[list[Any]]
    source: Mapped[dict[str, Any]]
    status: Mapped[SegmentStatus] = mapped_column(Text, default="included")
    reason: Mapped[str | None]
    """The reason for the status `marked`."""
    request_hash: Mapped[str | None]
    """Identifies a retry of its append, even after the idempotency key expires. Null without a key."""
    created_at: Mapped[datetime] = mapped_column(default=build_now_expression())

    def to_stored_segment(self) -> StoredSegment:
        """Return this appended file's record as a `StoredSegment`, usable outside the database session."""
        columns, source = parse_column_infos(self.columns), SourceInfo.model_validate(self.source)
        return StoredSegment(self.id, self.key, self.rows, columns, self.source_key, source)


class Dataset(Base):
    """Metadata of a dataset. `key` and `source_key` identify its base Parquet file and that file's source."""

    __tablename__ = "datasets"
    __table_args__ = (Index(None, "name", "id"), Index(None, "key", "rows"))

    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str | None]
    key: Mapped[str]
    rows: Mapped[int]
    group_rows: Mapped[int]
    size_bytes: Mapped[int]
    columns: Mapped[list[Any]]
    """Per column: `name`, the `ColumnInfo` data, and `unfit_target` (why it can't be a target, or null)."""
    base_columns: Mapped[list[Any] | None]
    """The `columns` of only the base file. Null unless the dataset has appended segments."""
    notes: Mapped[list[Any]]
    source_key: Mapped[str | None]
    """Null, like `source`, for a dataset stored by 0.1.0, which discarded the uploaded file."""
    source: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))
    """The fields of `SourceInfo`."""
    created_at: Mapped[datetime] = mapped_column(default=build_now_expression())

    @property
    def segment_condition(self) -> ColumnElement[bool]:
        """The SQL condition that selects the `Segment` records of the files appended to this dataset."""
        return (Segment.base_key == self.key) & (Segment.first_row < self.rows)

    def list_segments(self) -> list[Segment]:
        """Return the records of the files appended to this dataset, in row order.

        If there are any, this object must be attached to an open session.
        """
        if self.base_columns is None:
            return []
        session = object_session(self)
        assert session is not None
        return list(
            session.scalars(select(Segment).where(self.segment_condition).order_by(Segment.first_row))
        )

    def list_marked_ids(self) -> list[str]:
        """Return the ids of the segments (appended files) that are marked for exclusion from retraining."""
        return [segment.id for segment in self.list_segments() if segment.status == "marked"]

    def to_stored_dataset(self, excluded_segment_ids: Collection[str] = ()) -> StoredDataset:
        """Return a descriptor for reading this dataset's files outside the database session.

        The rows of the appended segments in `excluded_segment_ids` are omitted.
        """
        segments, columns, row_count = self._exclude_segments(excluded_segment_ids)
        source = None if self.source is None else SourceInfo.model_validate(self.source)
        zoned_columns = (
            source.zoned_columns.union(*(segment.source["zoned_columns"] for segment in segments))
            if source
            else self.find_noted_columns("time_zone")
        )
        return StoredDataset(
            self.id,
            self.key,
            Schema(row_count, parse_column_infos(columns)),
            self.group_rows,
            zoned_columns,
            self.source_key,
            source,
            [segment.to_stored_segment() for segment in segments],
        )

    def _exclude_segments(self, segment_ids: Collection[str]) -> tuple[list[Segment], list[Any], int]:
        """Return the appended segments, the column metadata and the row count, without `segment_ids`."""
        all_segments = self.list_segments()
        segments = [segment for segment in all_segments if segment.id not in segment_ids]
        if not self.base_columns or len(segments) == len(all_segments):
            return segments, self.columns, self.rows
        columns, row_count = self.base_columns, all_segments[0].first_row
        for segment in segments:
            columns = merge_columns(columns, row_count, segment.columns)
            row_count += segment.rows
        return segments, columns, row_count

    def find_noted_columns(self, code: str) -> set[str]:
        """Return the names of the columns that have an upload note (a parser warning) with `code`."""
        return {name for note in self.notes if note["code"] == code for name in note["columns"]}

    def check_target(self, name: str, excluded_segment_ids: Collection[str] = ()) -> None:
        """Raise a 422 if column `name` has a token such as `NA` that could be a class or a missing value.

        The rows of `excluded_segment_ids` are ignored.
        """
        _, columns, _ = self._exclude_segments(excluded_segment_ids)
        for column in columns:
            if column["name"] == name and column["unfit_target"]:
                raise ServiceError(422, "ambiguous_target", column["unfit_target"])

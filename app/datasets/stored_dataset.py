"""Dataset descriptor with which any process can read the file without database access."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from app.ingest.source_text import SourceInfo
from engine.data.table import ColumnInfo, Schema


@dataclass(frozen=True)
class StoredSegment:
    """Reference to one of a dataset's Parquet files, and to its source file."""

    id: str | None
    """None for the base file."""
    key: str
    row_count: int
    columns: Mapping[str, ColumnInfo]
    """The columns in the file's order, with the file's statistics and value formats."""
    source_key: str | None
    source: SourceInfo | None


@dataclass(frozen=True)
class StoredDataset:
    """Reference to a base Parquet file whose column names and order match `schema`, and any appended files.

    Numbers are Float64, categories String, booleans Boolean and datetimes Datetime in microseconds. Missing
    values are null, and all numbers are finite. A column's `distinct_count` is exact up to
    `MAX_EXACT_DISTINCT`, and may be a lower bound above that. After an append, it is an estimate.
    """

    id: str
    key: str
    schema: Schema
    group_rows: int
    """Number of rows in every row group except the last. Appended rows continue the base file's groups."""
    zoned_columns: Collection[str] = field(default=(), compare=False)
    """The columns in which some time had a UTC offset."""
    source_key: str | None = None
    """The key of the uploaded file. None, like `source`, for a dataset stored by 0.1.0."""
    source: SourceInfo | None = field(default=None, compare=False)
    appended_segments: Sequence[StoredSegment] = field(default=(), compare=False)

    def list_segments(self) -> list[StoredSegment]:
        """Return the base file and the appended files, in row order."""
        row_count = self.schema.row_count - sum(segment.row_count for segment in self.appended_segments)
        base_segment = StoredSegment(
            None, self.key, row_count, self.schema.columns, self.source_key, self.source
        )
        return [base_segment, *self.appended_segments]

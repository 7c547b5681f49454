"""Response schemas of the /datasets routes."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from app.ingest.schemas import Note
from engine.data.table import ColumnType

ID_PREFIX, SEGMENT_ID_PREFIX = "ds", "seg"

SegmentStatus = Literal["included", "marked", "accepted"]


class ColumnView(BaseModel):
    """A dataset column and its type."""

    name: str
    type: ColumnType
    missing: int = Field(description="Number of rows with a missing value.")


class DatasetView(BaseModel):
    """Metadata of an uploaded dataset."""

    id: str
    name: str | None
    rows: int
    columns: list[ColumnView]
    notes: list[Note]
    size_bytes: int = Field(description="Size of the stored files: the parsed table and the uploaded file.")
    created_at: datetime


class SegmentView(BaseModel):
    """The rows that one `append` added to a dataset."""

    id: str
    first_row: int = Field(description="The index of its first row, from 0: a `cursor` for `/rows`.")
    rows: int
    status: SegmentStatus = Field(description="Retraining omits a `marked` segment until it is `accepted`.")
    reason: str | None = Field(description="Why it was marked.")
    created_at: datetime


class Acceptance(BaseModel):
    """The segments that a request accepted."""

    segment_ids: list[str]
    rows: int = Field(description="Their total number of rows.")


class Rows(BaseModel):
    """A page of dataset rows."""

    items: list[dict[str, Any]] = Field(description="Rows keyed by column name. Dates are in ISO 8601.")
    next_cursor: str | None = Field(description="The `cursor` for the next page. Null on the last page.")

"""Response schema of the notes produced while parsing an upload."""

from pydantic import BaseModel, Field


class Note(BaseModel):
    """A report of data that the parser dropped or changed, or of an assumption that it made."""

    code: str = Field(description="Stable, machine-readable identifier.")
    message: str
    columns: list[str] = []
    line: int | None = Field(None, description="The first affected line (row, in a worksheet), from 1.")

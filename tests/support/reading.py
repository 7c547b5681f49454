"""Parsing of file content through the upload reader, without a server."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from app.ingest.options import ReadOptions
from app.ingest.reader import read_file


@dataclass(frozen=True)
class ReadResult:
    """A parsed table, with its column metadata by name and its notes."""

    frame: pl.DataFrame
    columns: dict
    notes: list

    @property
    def values(self):
        """The list of values of each column, by name."""
        return self.frame.to_dict(as_series=False)

    @property
    def types(self):
        """The inferred type of each column, by name."""
        return {name: column["type"] for name, column in self.columns.items()}

    @property
    def note_lines(self):
        """The input line number of each note that the file reader reported, keyed by the note's code."""
        return {note["code"]: note["line"] for note in self.notes}


def read_table(content, max_bytes=1 << 30, **options):
    """Parse `content` (text or bytes) with `ReadOptions(**options)` and return a `ReadResult`."""
    with tempfile.TemporaryDirectory() as directory:
        path, output_path = Path(directory) / "upload", Path(directory) / "table.parquet"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        write_result = read_file(path, ReadOptions(**options), output_path, max_bytes)
        frame = pl.read_parquet(output_path.read_bytes())
    assert frame.height == write_result.rows
    return ReadResult(frame, {column["name"]: column for column in write_result.columns}, write_result.notes)

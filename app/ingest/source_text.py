"""Metadata of an upload's source file, and rereading of that file's cells as text."""

from collections.abc import Iterator, Sequence

import polars as pl
from pydantic import BaseModel

from app.ingest.layout.row_filter import iter_data_blocks
from app.ingest.options import ReadOptions
from app.ingest.raw_table import RawTable, RowNotes
from app.ingest.values.cells import mask_missing_texts


class SourceInfo(BaseModel, frozen=True):
    """How a dataset's source file was parsed."""

    options: ReadOptions
    separator: str | None
    """The field separator, or None for a format that can store numbers natively."""
    is_workbook: bool
    column_indices: dict[str, int]
    """The index in the file of each of the dataset's columns."""
    zoned_columns: set[str]
    """The columns in which some time has a UTC offset."""
    native_columns: set[str]
    """The columns that JSON or Parquet stores as numbers, and that therefore have no text."""
    integer_columns: set[str] = set()
    """The columns whose text is known to be only unsigned integers without leading zeros."""
    forced_columns: set[str]
    """The columns that the `types` option names."""


def iter_text_frames(
    table: RawTable, source: SourceInfo, names: Sequence[str], row_count: int
) -> Iterator[tuple[pl.DataFrame, bool]]:
    """Yield `(frame, is_last)` with the normalized text of the columns `names` of `table`.

    `source` describes how the file was first parsed; the values of its `missing` option are null. Reading
    stops after `row_count` rows, which excludes the footer. Raise `ValueError` if `table` has fewer rows.
    """
    indices = [source.column_indices[name] for name in names]
    notes, missing_values = RowNotes(table.line_label), source.options.missing_values
    # The other columns are parsed only to find the rows, which is fastest if they are floats.
    blocks = table.iter_blocks(set(table.float_candidates) - set(indices), notes)
    for block, _ in iter_data_blocks(table, blocks, None, notes):
        cells = block.cells.head(row_count)
        row_count -= cells.height
        columns = (mask_missing_texts(cells[:, index], missing_values) for index in indices)
        yield pl.DataFrame(dict(zip(names, columns, strict=True))), not row_count
        if not row_count:
            return
    raise ValueError(f"the source file has {row_count} fewer rows than its dataset")

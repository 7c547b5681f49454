"""Detection of a second table in a file, whose values must not be stored under the first table's names."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from app.ingest.layout.classified_row import PLACEHOLDERS, ClassifiedRow, classify_records
from app.ingest.layout.footer import format_row, is_mostly_numeric
from app.ingest.raw_table import Block, RawTable, build_input_error, format_cells
from app.ingest.values import numbers

_MAX_LOOKUP_TABLE_ROWS = 30
_MIN_MAIN_TO_LOOKUP_ROW_RATIO = 4
_MAX_TITLE_ROWS = 2
_MAX_CANDIDATES = 100


def find_main_table_start(rows: Sequence[ClassifiedRow]) -> int:
    """Return the index in `rows` at which the main table begins, including its title.

    The index is 0 unless smaller lookup tables precede the main table.
    """
    start_index = 0
    for index in range(1, min(len(rows), _MAX_LOOKUP_TABLE_ROWS + 1)):
        previous_row, preceding_rows = rows[index - 1], rows[:index]
        if rows[index].line <= previous_row.line + 1 + sum(cell.count("\n") for cell in previous_row.cells):
            continue
        lookup_rows = [row for row in preceding_rows if any(row.is_value)]
        if not 0 < _MIN_MAIN_TO_LOOKUP_ROW_RATIO * len(lookup_rows) <= len(rows) - index:
            continue
        title_candidates = rows[index : index + _MAX_TITLE_ROWS + 1]
        title_row_count = next(
            (row_offset for row_offset, row in enumerate(title_candidates) if row.non_empty_count > 1), 0
        )
        header, *body_rows = rows[index + title_row_count :]
        # Groups of rows under the same header are one table, and a row with a known level is data.
        is_new_header = all(row.cells != header.cells for row in preceding_rows)
        is_data = header.is_cell_repeated([row for row in body_rows if row.cells != header.cells], 0)
        has_different_shape = title_row_count > 0 or header.non_empty_count != lookup_rows[-1].non_empty_count
        if (
            is_new_header
            and not is_data
            and _count_typed_column_names(header, body_rows) > (not has_different_shape)
        ):
            start_index = index
    return start_index


def reject_second_table(block: Block, table: RawTable) -> None:
    """Raise a 422 if `block`, a block of `table`, contains the header of a second table.

    That is a header after an empty line, or the column names of `table` in another order.
    """
    cells = block.cells
    is_after_empty_line = np.diff(block.lines, prepend=block.lines[:1]) > 1
    is_candidate = is_after_empty_line.copy()
    for row_offset in range(1, _MAX_TITLE_ROWS + 1):
        is_candidate[row_offset:] |= is_after_empty_line[:-row_offset]
    if set(cells.dtypes) == {pl.String}:
        is_candidate |= cells[:, 0].is_in(list(table.names)).fill_null(False).to_numpy()
    candidate_indices = np.flatnonzero(is_candidate[1:-1]) + 1
    numeric_columns = [
        series for series in cells[:, :50] if len(candidate_indices) and is_mostly_numeric(series)
    ]
    for series in numeric_columns:
        is_number = numbers.is_number_like(series.gather(candidate_indices).cast(pl.String))
        candidate_indices = candidate_indices[~is_number.fill_null(False).to_numpy()]
    if not numeric_columns or not len(candidate_indices):
        return
    windows = [
        range(index - 1, min(index + 3, cells.height))
        for index in candidate_indices[:_MAX_CANDIDATES].tolist()
    ]
    row_indices = sorted(set().union(*windows))
    records = [(int(block.lines[index]), format_row(block, index)) for index in row_indices]
    rows = dict(zip(row_indices, classify_records(records), strict=True))
    for window in windows:
        previous_row, header, *body_rows = (rows[index] for index in window)
        # With one name above a value, this could also be a data row with an invalid value.
        is_separate = (
            is_after_empty_line.sum() == 1
            or previous_row.non_empty_count == 1
            or header.non_empty_count < min(previous_row.non_empty_count, body_rows[0].non_empty_count + 1)
            or set(header.cells) == set(table.names)
        )
        if _count_typed_column_names(header, body_rows) > (not is_separate):
            label = table.line_label
            detail = (
                f"{label.title()} {header.line} ({format_cells(header.cells)}) seems to be the header of a "
                f"second table, after one that ends by {label} {previous_row.line}. Send one table, "
                f"or set `header={header.line}` to read the second."
            )
            raise build_input_error("several_tables", detail)


def _count_typed_column_names(header: ClassifiedRow, body_rows: Sequence[ClassifiedRow]) -> int:
    """Count the names in `header` that are above a typed value in `body_rows`, skipping a units row.

    Return 0 if `header` has a typed value, duplicate names or fewer than two non-empty cells.
    """
    data_row = next((row for row in body_rows[:2] if any(row.is_value)), None)
    if data_row is None or any(header.is_value) or header.non_empty_count < 2:
        return 0
    names = [
        cell
        for cell, is_value in zip(header.cells, data_row.is_value, strict=False)
        if is_value and cell[:1].isalpha() and (cell.lower() not in PLACEHOLDERS or cell.lower() == "x")
    ]
    return len(names) if len(set(names)) == len(names) else 0

"""Parsing of a prediction request's CSV body. Fields are split as in uploads, without type inference."""

import io
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from app.core.settings import MEGABYTE
from app.ingest.formats.csv_reader import FileHead, build_raw_table, read_head
from app.ingest.formats.encoding import detect_encoding, transcode_to_utf8
from app.ingest.layout.classified_row import MISSING_CELLS
from app.ingest.layout.column_names import deduplicate_names
from app.ingest.layout.footer import (
    MAX_FOOTER_ROWS,
    RunningTotal,
    drop_footer,
    format_row,
    is_possible_footer,
)
from app.ingest.layout.header import Layout, extract_column_names, find_layout, has_possible_units_row
from app.ingest.layout.row_filter import find_empty_rows, find_repeated_headers, normalize_block
from app.ingest.limits import check_column_count
from app.ingest.raw_table import Block, RowNotes, build_input_error, quote_text
from engine.data.column_names import NameMatcher

_HEADER_SEARCH_ROWS = 50
# The first line may exceed the model's input names by this size. One-line JSON is the usual longer line.
_FIRST_LINE_ALLOWANCE_BYTES = 2 * MEGABYTE


@dataclass(frozen=True)
class CsvBody:
    """A body's columns, with null for empty cells."""

    cells: pl.DataFrame
    separator: str
    headerless_width: int | None = None
    """The column count if the body has no header."""
    dropped_indices: Sequence[int] = ()
    """The indices, among the rows below the header, of the dropped units row, totals rows and footnotes."""


def read_csv_body(
    body: bytes,
    names: Collection[str],
    typed_names: Collection[str] = (),
    is_header_optional: bool = False,
    check_header: Callable[[Sequence[str]], None] | None = None,
) -> CsvBody:
    """Parse the CSV `body` of a prediction request into text columns.

    The header is the row that matches most of `names`, the model's inputs. If none matches and
    `is_header_optional`, all rows are data. `check_header` receives the header's names before any row is
    parsed, and may raise an error.

    Predictions correspond to rows by index, so rows between data rows are retained, and a repeated header
    becomes an empty row. A footer is dropped, as is a units row that has text in one of `typed_names`, the
    non-text inputs.
    """
    _check_first_line_length(body, names)
    file = io.BytesIO(body)
    if (encoding := detect_encoding(file)) != "ascii":
        file = io.BytesIO(b"".join(transcode_to_utf8(file, encoding)))
    file_head, name_matcher = read_head(file, _HEADER_SEARCH_ROWS), NameMatcher(names)
    candidates = [record for record in file_head.records if any(record[1])]
    if not candidates:
        raise build_input_error("empty_file", "The body is empty. Send a header and at least one row.")
    line, header = candidates[0]
    check_column_count(len(header))
    if not set(names) <= set(header):
        line, header = max(
            candidates, key=lambda record: len({name_matcher.find_match(cell) for cell in record[1]} - {None})
        )
    body_rows = [cells for row_line, cells in candidates if row_line > line]
    layout = Layout(extract_column_names((line, header), body_rows, RowNotes("line")), line + 1, [])
    if is_header_optional and not any(map(name_matcher.find_match, header)):
        layout = find_layout(file_head.records, "false", "line")
    if check_header and layout.has_header:
        check_header(layout.names)
    header, blocks = layout.names, build_raw_table(file, file_head, layout).iter_blocks((), RowNotes("line"))
    normalized_blocks = [normalize_block(block, "line") for block in blocks]
    column_names, rename_notes = deduplicate_names(header)
    for index in rename_notes:
        if name_matcher.find_match(header[index]) is not None and column_names[index] not in names:
            raise build_input_error(
                "malformed_csv", f"The header has {quote_text(header[index])} twice. Remove one."
            )
    if not normalized_blocks:
        return CsvBody(pl.DataFrame(schema=dict.fromkeys(column_names, pl.String)), file_head.separator)
    cells = pl.concat(block.cells for block in normalized_blocks)
    lines = np.concatenate([block.lines for block in normalized_blocks])
    units_row_count = int(np.count_nonzero(lines < _find_data_line(file_head, layout, typed_names)))
    cells, lines = cells[units_row_count:], lines[units_row_count:]
    if (is_header := find_repeated_headers(cells, header)).any():
        cells = cells.select(pl.when(~pl.Series(is_header)).then(pl.all()).name.keep())
    non_empty_rows = data_rows = Block(cells, lines).filter_rows(~find_empty_rows(cells))
    has_trailing_blank_line = (
        np.diff(non_empty_rows.lines[-MAX_FOOTER_ROWS:]) > 1
    ).any()  # as before numbered footnotes
    if len(non_empty_rows.lines) > 1 and (
        has_trailing_blank_line or is_possible_footer(format_row(non_empty_rows, -1))
    ):
        data_rows = drop_footer(non_empty_rows, [RunningTotal()] * len(column_names), RowNotes("line"))
    if len(data_rows.lines):
        cells = cells.head(int(np.count_nonzero(lines <= data_rows.lines[-1])))
    cells.columns = column_names
    footer_indices = np.flatnonzero(np.isin(lines, non_empty_rows.lines[len(data_rows.lines) :]))
    dropped_indices = [*range(units_row_count), *(footer_indices + units_row_count).tolist()]
    return CsvBody(cells, file_head.separator, layout.headerless_width, dropped_indices)


def _check_first_line_length(body: bytes, names: Collection[str]) -> None:
    """Raise a 422 if the first line of `body` is too long to be a header that has `names`."""
    max_bytes = _FIRST_LINE_ALLOWANCE_BYTES + 4 * sum(map(len, names))
    if len(body) > max_bytes and all(body.find(line_end, 0, max_bytes) < 0 for line_end in b"\n\r"):
        detail = (
            f"The first line has over {max_bytes:,} bytes, so it is not a CSV header. "
            "Check the line endings, or send JSON with `Content-Type: application/json`."
        )
        raise build_input_error("malformed_csv", detail)


def _find_data_line(file_head: FileHead, layout: Layout, typed_names: Collection[str]) -> int:
    """Return the line number of the first data row in `file_head`, whose header `layout` describes.

    A units row below the header is skipped if it has text in one of the non-text columns `typed_names`.
    """
    rows = [cells for line, cells in file_head.records if line >= layout.first_line]
    if layout.has_header and has_possible_units_row(rows):
        name_matcher, cells = NameMatcher(typed_names), zip(layout.names, rows[0], strict=False)
        if any(name_matcher.find_match(name) and cell.lower() not in MISSING_CELLS for name, cell in cells):
            return find_layout(file_head.records, str(layout.first_line - 1), "line").first_line
    return layout.first_line

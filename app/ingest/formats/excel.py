"""Reader of workbooks: selects a sheet, finds its table, and converts percentages and serial dates."""

import re
from collections.abc import Collection, Iterator
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl

from app.ingest.formats.sheet import Sheet, Workbook
from app.ingest.layout.classified_row import classify_records, find_typed_columns
from app.ingest.layout.column_names import deduplicate_names
from app.ingest.layout.header import Layout, count_head_records, find_layout, select_columns
from app.ingest.options import ReadOptions
from app.ingest.raw_table import (
    BLOCK_CELLS,
    Block,
    RawTable,
    RowNotes,
    build_empty_file_error,
    build_input_error,
)
from app.ingest.schemas import Note
from app.ingest.values import numbers
from engine.data.column_names import NameMatcher, format_names, match_column
from engine.data.value_format import DecimalMark

_MAX_COVER_ROWS = 60
_COVER_NAME = re.compile(
    r"about|cover(?: ?(?:sheet|page))?|read ?me|(?:table of )?contents|index|notes|info(?:rmation)?|metadata"
    r"|instructions|introduction|title",
    re.IGNORECASE,
)
# 9999-12-31 in the 1900 date system. Larger numbers, such as 20240131, aren't serial dates.
_MAX_SERIAL_DATE = 2_958_465


def open_workbook(path: Path, options: ReadOptions) -> RawTable:
    """Return the sheet `options.sheet` (default: detected) of the workbook at `path` as a table."""
    workbook = Workbook(path, options.decimal_mark)
    sheet = (
        workbook.load_sheet(_resolve_sheet_name(workbook.sheet_names, options.sheet))
        if options.sheet
        else _find_default_sheet(workbook)
    )
    layout = find_layout(sheet.get_head_records(count_head_records(options.header)), options.header, "row")
    layout = select_columns(layout, [column - sheet.columns[0] for column in sheet.columns])
    first_index = int(sheet.lines.searchsorted(layout.first_line))
    rows = Block(sheet.cells[first_index:], sheet.lines[first_index:])
    notes = [*layout.notes, *_build_merge_notes(sheet, rows, layout)]
    if not options.sheet and (
        unread_sheet_names := [name for name in workbook.sheet_names if name != sheet.name]
    ):
        message = (
            f"The sheet {sheet.name!r} was read, and not {format_names(unread_sheet_names)}. "
            "Set `sheet` to read another."
        )
        notes.insert(0, Note(code="other_sheets", message=message))
    names = deduplicate_names(layout.names)[0]
    name_matcher = NameMatcher(names)
    date_names = {
        name_matcher.find_match(name)
        for name, column_type in options.column_types.items()
        if column_type == "datetime"
    }
    columns = rows.cells.get_columns()
    for index, series in enumerate(columns):
        if names[index] in date_names:
            columns[index] = _format_serial_dates(series, options.decimal_mark, sheet.metadata.is_1904)
        elif percent_count := sheet.metadata.percent_counts.get(sheet.columns[index]):
            values = _parse_stored_numbers(series, options.decimal_mark)
            # One scale applies to the entire column, even if some of its cells lack the format.
            if 0 < values.count() <= 2 * percent_count:
                percents = numbers.format_numbers((values * 100).round_sig_figs(15), options.decimal_mark)
                columns[index] = (percents + "%").fill_null(series)
    cells = pl.DataFrame(columns)

    def iter_blocks(_float_indices: Collection[int], row_notes: RowNotes) -> Iterator[Block]:
        """Yield the data rows in blocks of about `BLOCK_CELLS` cells. Record empty rows in `row_notes`."""
        skipped_row_counts = np.diff(rows.lines, prepend=layout.first_line - 1) - 1
        if skipped_row_counts.any():
            line = (rows.lines - skipped_row_counts)[skipped_row_counts > 0][0]
            row_notes.add_note(
                "empty_rows", line, "is empty, and was dropped.", int(skipped_row_counts.sum())
            )
        rows_per_block = max(BLOCK_CELLS // cells.width, 1)
        for start_row in range(0, cells.height, rows_per_block):
            yield Block(
                cells.slice(start_row, rows_per_block), rows.lines[start_row : start_row + rows_per_block]
            )

    return RawTable(
        layout.names,
        iter_blocks,
        "row",
        is_human_editable=True,
        notes=notes,
        headerless_width=layout.headerless_width,
    )


def _parse_stored_numbers(texts: pl.Series, decimal_mark: DecimalMark | None) -> pl.Series:
    """Parse the `texts` that are unformatted numbers with the mark `decimal_mark`; null for all others."""
    return numbers.parse_literals(texts.str.replace(",", ".") if decimal_mark == "," else texts)


def _format_serial_dates(texts: pl.Series, decimal_mark: DecimalMark | None, is_1904: bool) -> pl.Series:
    """Replace the `texts` that are serial dates (days since the workbook's epoch) with ISO 8601 text.

    `decimal_mark` is the mark in `texts`. `is_1904` selects the 1904 date system instead of 1900.
    """
    days = pl.first()
    is_valid = days.is_between(0, _MAX_SERIAL_DATE + 1, closed="left")
    if not is_1904:
        # The 1900 date system counts 29 February 1900, which didn't exist, as day 60.
        is_valid &= days.floor() != 60
    offset = pl.duration(milliseconds=(pl.when(is_valid).then(days) * 86_400_000).round())
    epoch = (
        pl.lit(datetime(1904, 1, 1))
        if is_1904
        else pl.when(days < 60).then(datetime(1899, 12, 31)).otherwise(datetime(1899, 12, 30))
    )
    time_text = pl.when(days < 1).then((epoch + offset).dt.to_string("%H:%M:%S%.f"))
    text = time_text.otherwise((epoch + offset).dt.to_string("%Y-%m-%d %H:%M:%S%.f")).alias(texts.name)
    return _parse_stored_numbers(texts, decimal_mark).to_frame().select(text).to_series().fill_null(texts)


def _build_merge_notes(sheet: Sheet, rows: Block, layout: Layout) -> list[Note]:
    """Return a note on the merged cells among the data `rows` of `sheet`, if there are any.

    If merged ranges aren't read for the file's format, the note is on the first empty cell in a column that
    `layout` names.
    """
    notes = RowNotes("row")
    for top_row_index, _, _ in sheet.metadata.merges or ():
        if layout.first_line <= top_row_index + 1 <= sheet.lines[-1]:
            description = "The value was copied to every row of the merged range, in its first column."
            notes.add_note("merged_cells", top_row_index + 1, f"has merged cells. {description}")
    if sheet.metadata.merges is None:
        named_columns = pl.nth([index for index, name in enumerate(layout.names) if name])
        has_empty_cell = rows.cells.select(pl.any_horizontal(False, named_columns.is_null())).to_series()
        if has_empty_cell.any():
            description = (
                "has the first empty cell. In this format, error values and merged cells are also read as "
                "empty. If the sheet has any, save it as xlsx."
            )
            notes.add_note("empty_or_merged", rows.lines[has_empty_cell.arg_true()[0]], description)
    return notes.build_notes()


def _resolve_sheet_name(names: list[str], requested_name: str) -> str:
    """Return the sheet in `names` that matches `requested_name` by name or 1-based position, or raise 422."""
    name_by_position = {str(position): name for position, name in enumerate(names, 1)}
    match = match_column(requested_name, names) or name_by_position.get(requested_name)
    if match is None:
        raise build_input_error(
            "unknown_sheet", f"`sheet` names {requested_name!r}, but the sheets are {format_names(names)}."
        )
    return match


def _find_default_sheet(workbook: Workbook) -> Sheet:
    """Return the only sheet, or the first visible one with a data table rather than a title page.

    A short table that has only text may be data or a legend, so a later, larger table takes precedence. Raise
    a 422 if `workbook` has several sheets, and none is visible with at least two rows.
    """
    if len(workbook.sheet_names) == 1:
        return workbook.load_sheet(workbook.sheet_names[0])
    top_ranked_candidate: tuple[tuple[bool, bool, int], Sheet] | None = None
    for sheet in map(workbook.load_sheet, workbook.sheet_names):
        row_count, column_count = sheet.cells.shape
        if not sheet.is_visible or row_count < 2:
            continue
        records = sheet.get_head_records(_MAX_COVER_ROWS)
        is_long, is_typed = row_count > _MAX_COVER_ROWS, bool(find_typed_columns(classify_records(records)))
        non_empty_rows = [list(filter(None, cells)) for _, cells in records if any(cells)]
        is_title_page = not is_long and (
            bool(_COVER_NAME.fullmatch(sheet.name.strip()))
            or 2 * sum(cells[0].endswith(":") for cells in non_empty_rows) > len(non_empty_rows)
            or (not is_typed and 2 * sum(len(cells) <= 2 for cells in non_empty_rows) > len(non_empty_rows))
        )
        rank = (not is_title_page, column_count > 1, row_count * column_count)
        if top_ranked_candidate is None or rank > top_ranked_candidate[0]:
            top_ranked_candidate = rank, sheet
        if not is_title_page and column_count > 1 and (is_long or is_typed):
            break
    if top_ranked_candidate is None:
        raise build_empty_file_error()
    return top_ranked_candidate[1]

"""Detection of title rows, the header and unit rows at the start of a file."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from app.ingest.layout.classified_row import (
    MISSING_CELLS,
    PLACEHOLDERS,
    ClassifiedRow,
    classify_records,
    find_typed_columns,
)
from app.ingest.layout.column_names import build_empty_columns_note, deduplicate_names
from app.ingest.layout.second_table import find_main_table_start
from app.ingest.limits import check_column_count
from app.ingest.raw_table import Record, RowNotes, build_empty_file_error, build_input_error, format_cells
from app.ingest.schemas import Note

_MAX_CLASSIFIED_RECORDS = 300
_HORIZONTAL_RULE = re.compile(r"[-=_:+ ]*[-=_]{3}[-=_:+ ]*|")
_UNIT = re.compile(r"[(\[].*[)\]]|units?:?|[^\s]{0,3}|.*[/%°²³$€£].*|[dmy-]{6,10}|years|count", re.IGNORECASE)
_BRACKETED = re.compile(r"[(\[].*[)\]]")


@dataclass(frozen=True)
class Layout:
    """A table's column names, the start of its data, and notes on the rows before it."""

    names: list[str]
    first_line: int
    """The data begins on or after this line."""
    notes: list[Note]
    headerless_width: int | None = None
    """The file's column count if it has no header."""

    @classmethod
    def from_data_rows(cls, rows: Iterable[list[str]], first_line: int, notes: list[Note]) -> Layout:
        """Return the layout of a file without a header, whose data begins on line `first_line`.

        The columns are named `column_1`, `column_2` and so on, one per cell of the longest of `rows`.
        """
        column_count = max(map(len, rows))
        return cls(
            [f"column_{position}" for position in range(1, column_count + 1)], first_line, notes, column_count
        )

    @property
    def has_header(self) -> bool:
        """Whether the file has a header row."""
        return self.headerless_width is None

    @property
    def unnamed_indices(self) -> list[int]:
        """The indices of the columns that have no name in the file."""
        return [index for index, name in enumerate(self.names) if not (name and self.has_header)]


def count_head_records(header: str | None) -> int:
    """Return how many of a file's leading records to read for header detection.

    If the upload option `header` is a line number, it is added to the default count.
    """
    return _MAX_CLASSIFIED_RECORDS + (int(header) if header and header.isdigit() else 0)


def find_layout(head_records: Sequence[Record], header: str | None, line_label: str) -> Layout:
    """Return the column names and first data line of a file whose first records are `head_records`.

    `header` is the upload option: a line number, `true`, `false`, or None to detect the header. `line_label`
    is `line` or `row`, for messages. Raise a 422 if the file is empty, or if the header is ambiguous or not
    at the requested line.
    """
    records = [record for record in head_records if any(record[1])]
    if not records:
        raise build_empty_file_error()
    check_column_count(max(len(cells) for _, cells in records))
    notes, header_option = RowNotes(line_label), (header or "").lower()
    if header_option in ("false", "none"):
        return Layout.from_data_rows((cells for _, cells in records), records[0][0], [])
    if header_option.isdigit():
        records = [record for record in records if record[0] >= int(header_option)]
        if not records or records[0][0] != int(header_option):
            raise build_input_error(
                "no_header", f"`header` names {line_label} {header_option}, but no row begins there."
            )
    rows = classify_records(records[:_MAX_CLASSIFIED_RECORDS])
    table_start_index = 0 if header_option else find_main_table_start(rows)
    typed_indices = find_typed_columns(rows[table_start_index:])
    row_index, is_header = (
        (0, True) if header_option else _find_header(rows[table_start_index:], typed_indices, notes)
    )
    row_index += table_start_index
    for row in rows[:row_index]:
        notes.add_note(
            "title_rows", row.line, f"({format_cells(row.cells)}) is above the table, and was dropped."
        )
    top_row, body_rows = rows[row_index], rows[row_index + 1 :]
    if not is_header:
        description = "contains data, so the columns were named column_1 and so on. If it is the header, set"
        notes.add_note("no_header", top_row.line, f"{description} `header={top_row.line}`.")
        return Layout.from_data_rows(
            (row.cells for row in rows[row_index:]), top_row.line, notes.build_notes()
        )
    last_header_row = top_row
    for row, next_row in pairwise(body_rows[:3]):
        is_index_name_row = (
            last_header_row is not top_row
            and row.non_empty_count == 1
            and row.cells[0]
            and row.count_names(typed_indices)
        )
        if is_index_name_row:  # pandas writes the index name below a multi-row header
            top_row = replace(top_row, cells=[row.cells[0], *top_row.cells[1:]])
        elif not _is_units_row(row, next_row, typed_indices) or _has_repeated_level(
            row, body_rows, typed_indices
        ):
            break
        notes.add_note(
            "units_row", row.line, f"({format_cells(row.cells)}) contains units or labels, and was dropped."
        )
        last_header_row = row
    names = extract_column_names((top_row.line, top_row.cells), [row.cells for row in body_rows], notes)
    return Layout(names, last_header_row.line + 1, notes.build_notes())


def select_columns(layout: Layout, column_indices: Sequence[int], column_count: int = 0) -> Layout:
    """Return `layout` with generated names and notes for a table whose reader omitted blank columns.

    `column_indices` has each remaining column's index in the file, and `column_count` is the file's number of
    columns.
    """
    omitted_indices = sorted(set(range(max(column_count, column_indices[-1] + 1))) - set(column_indices))
    if not omitted_indices:
        return layout
    names, rename_notes = deduplicate_names(
        layout.names if layout.has_header else [""] * len(column_indices), column_indices
    )
    notes = [
        *layout.notes,
        *(rename_notes.values() if layout.has_header else ()),
        build_empty_columns_note(omitted_indices),
    ]
    return replace(layout, names=names, notes=notes)


def _find_header(
    rows: Sequence[ClassifiedRow], typed_indices: Sequence[int], notes: RowNotes
) -> tuple[int, bool]:
    """Return the index in `rows` of the table's first row, and whether that row is a header.

    `typed_indices` are the columns of numbers, dates or booleans. A numeric header is added to `notes`. Raise
    a 422 if the row could be either a header or data.
    """
    row_index = _find_first_table_row(rows, typed_indices)
    top_row, body_rows = rows[row_index], rows[row_index + 1 :]
    if not body_rows:
        return row_index, not all(top_row.is_value)
    if not typed_indices:
        recurring_count = sum(
            top_row.is_cell_repeated(body_rows, index) for index in range(len(top_row.cells))
        )
        is_header_repeated = (
            any(row.cells == top_row.cells for row in body_rows)
            and len(set(top_row.cells)) == len(top_row.cells) > 2
        )
        if 2 * recurring_count > len(top_row.cells) and not is_header_repeated:
            raise _build_no_header_error(top_row, notes.line_label)
        return row_index, True
    if top_row.count_names(typed_indices) or not top_row.count_values(typed_indices):
        return row_index, True
    if _is_numeric_header(top_row, body_rows, typed_indices):
        notes.add_note(
            "numeric_header", top_row.line, "was read as the header. If it is data, set `header=false`."
        )
        return row_index, True
    text_indices = [
        index for index in range(len(top_row.cells)) if index not in typed_indices and top_row.cells[index]
    ]
    if text_indices and not any(top_row.is_cell_repeated(body_rows, index) for index in text_indices):
        raise _build_no_header_error(top_row, notes.line_label)
    return row_index, False


def _find_first_table_row(rows: Sequence[ClassifiedRow], typed_indices: Sequence[int]) -> int:
    """Return the index in `rows` of the first row after any title rows.

    That is the highest-scoring header candidate before the data or, if there is none, the first data row.
    `typed_indices` are the columns of numbers, dates or booleans.
    """
    typical_cell_count = sorted(row.non_empty_count for row in rows)[len(rows) * 3 // 4]
    last_index = len(rows) - 1

    def is_data_row(row_index: int) -> bool:
        """Return whether row `row_index` has mostly typed values.

        Return False for a caption, for a row above a wider row of names, and for a first row of one cell in a
        wider table.
        """
        row, next_row = rows[row_index], rows[min(row_index + 1, last_index)]
        # A metadata row such as "Year,2024" above the header is not data.
        is_above_header = row.non_empty_count < next_row.non_empty_count and next_row.count_names(
            typed_indices
        ) == len(typed_indices)
        has_values = row.count_values(typed_indices) > row.count_names(typed_indices)
        return (
            has_values
            and not row.is_caption
            and not is_above_header
            and (row.non_empty_count > 1 or typical_cell_count == 1 or row_index > 0)
        )

    if typed_indices:
        data_index = next(filter(is_data_row, range(len(rows))), last_index)
    else:
        data_index = next(
            index for index, row in enumerate(rows, 1) if row.non_empty_count >= typical_cell_count
        )
    candidates = [
        row_index
        for row_index, row in enumerate(rows[:data_index])
        if (
            2 * row.non_empty_count >= typical_cell_count
            and (row.non_empty_count > 1 or typical_cell_count == 1 or not row.cells[0])
        )
        or (
            row_index == data_index - 1
            and len(row.cells) == len(rows[min(data_index, last_index)].cells)
            and row.count_names(typed_indices)
        )
    ]
    if not candidates:
        return min(data_index, last_index) if typed_indices else data_index - 1
    # Candidates separated from the later ones by a blank line belong to the title.
    group_starts = [
        index
        for index in candidates[1:]
        if rows[index].line > rows[index - 1].line + 1
        and 2 * rows[index].count_names(typed_indices) > len(typed_indices)
    ]
    candidates = [row_index for row_index in candidates if row_index >= max(group_starts, default=0)]

    def score_candidate(row_index: int) -> tuple[bool, int]:
        """Return the sort key of row `row_index` as a header candidate; the highest key is selected.

        Rows that aren't captions or sentences rank first, and then rows with more text cells.
        """
        row = rows[row_index]
        is_units_row = row_index > candidates[0] and all(map(_UNIT.fullmatch, row.cells))
        is_sentence = typical_cell_count <= 2 and row_index < candidates[-1] and len(row.cells[0].split()) > 2
        text_cell_count = (
            row.non_empty_count
            - sum(row.is_value)
            - (is_units_row and rows[row_index - 1].non_empty_count + 1 >= row.non_empty_count)
        )
        return not row.is_caption and not is_sentence, text_cell_count

    return max(candidates, key=score_candidate)


def _is_numeric_header(
    top_row: ClassifiedRow, body_rows: Sequence[ClassifiedRow], typed_indices: Sequence[int]
) -> bool:
    """Return whether `top_row`, and no body row, is a sequence such as 2019, 2020, 2021 or 0, 1, 2.

    Only the columns at `typed_indices` are compared.
    """

    def is_sequence(row: ClassifiedRow) -> bool:
        """Return whether the numbers in `row` are increasing years or consecutive integers from 0 or 1."""
        cells = [row.cells[index] for index in typed_indices if index < len(row.cells) and row.cells[index]]
        if len(cells) < 2 or not all(re.fullmatch("[0-9]{1,4}", cell) for cell in cells):
            return False
        values = [int(cell) for cell in cells]
        steps = {value - previous_value for previous_value, value in pairwise(values)}
        is_year_sequence = 1800 <= min(values) <= max(values) <= 2200 and min(steps) > 0
        return is_year_sequence or (
            steps == {1}
            and values[0] <= 1
            and not all(top_row.is_cell_repeated(body_rows, i) for i in typed_indices)
        )

    return is_sequence(top_row) and not any(map(is_sequence, body_rows))


def _build_no_header_error(top_row: ClassifiedRow, line_label: str) -> Exception:
    """Build the 422 error for a `top_row` that could be either the header or data."""
    detail = (
        f"The file seems to have no header: {line_label} {top_row.line} ({format_cells(top_row.cells)}) "
        f"looks like data. Set `header=false` if it is, or `header={top_row.line}` if it is the header."
    )
    return build_input_error("no_header", detail)


def has_possible_units_row(rows: Sequence[Sequence[str]]) -> bool:
    """Return whether the first of `rows` may contain units: it has no digit, but the second row does."""
    return [any(map(str.isdigit, "".join(cells))) for cells in rows[:2]] == [False, True]


def _is_units_row(row: ClassifiedRow, next_row: ClassifiedRow, typed_indices: Sequence[int]) -> bool:
    """Return whether `row`, below the header, contains units, labels or a horizontal rule instead of data.

    `typed_indices` are the columns of numbers, dates or booleans, and `next_row` is the row below.
    """
    if all(map(_HORIZONTAL_RULE.fullmatch, row.cells)):
        return any(len(cell) > 3 for cell in row.cells) or len(set(row.cells)) == 1
    name_count = row.count_names(typed_indices)
    if row.count_values(typed_indices) > name_count // 4 or not name_count:
        return False
    if all(row.cells[i].lower() in PLACEHOLDERS for i in typed_indices if i < len(row.cells)):
        return False
    # With only one text cell in the typed columns, this could also be a data row with an invalid value.
    has_only_units = all(_UNIT.fullmatch(cell) for cell in row.cells)
    return (
        name_count > 1
        or has_only_units
        or any(map(_BRACKETED.fullmatch, row.cells))
        or not next_row.count_values(typed_indices)
    )


def _has_repeated_level(
    row: ClassifiedRow, body_rows: Sequence[ClassifiedRow], typed_indices: Sequence[int]
) -> bool:
    """Return whether a text cell of `row` recurs in its column of `body_rows`, which indicates data.

    The columns at `typed_indices` are ignored.
    """
    differing_rows, typed_set = (
        [body_row for body_row in body_rows if body_row.cells != row.cells],
        set(typed_indices),
    )
    text_indices = [
        i for i, cell in enumerate(row.cells) if i not in typed_set and cell.lower() not in MISSING_CELLS
    ]
    return any(row.is_cell_repeated(differing_rows, index) for index in text_indices[:20])


def extract_column_names(header: Record, body_rows: Sequence[list[str]], notes: RowNotes) -> list[str]:
    """Return the column names in the record `header`, without a leading `#` comment marker.

    Prepend an empty name if `body_rows` begin with an unnamed column of row names, as in R's output. That is
    recorded in `notes`.
    """
    line, (first_name, *names) = header
    # NumPy's comment marker is a separate cell in a space-delimited header.
    if first_name == "#" and all(len(cells) <= len(names) for cells in body_rows):
        return names
    names.insert(0, first_name.removeprefix("# "))
    longer_rows = [cells for cells in body_rows if len(cells) == len(names) + 1]
    has_row_names = len({cells[0] for cells in longer_rows}) == len(body_rows)
    if (
        has_row_names
        and any(cells[-1] for cells in longer_rows)
        and not _has_possible_split_numbers(longer_rows)
    ):
        notes.add_note("row_names", line, "has one name too few, so the first column was read as row names.")
        return ["", *names]
    return names


def _has_possible_split_numbers(rows: Sequence[list[str]]) -> bool:
    """Return whether the extra cell in `rows` may result from an unquoted decimal comma.

    R's row names also add a cell, but they are sequential integers or text.
    """
    if len(rows) > 2 and all(cells[0] == str(row_number) for row_number, cells in enumerate(rows, 1)):
        return False
    return any(
        all(cells[i].lstrip("-").isdigit() and cells[i + 1].isdigit() for cells in rows)
        for i in range(len(rows[0]) - 1)
    )

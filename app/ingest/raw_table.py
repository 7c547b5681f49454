"""Format-independent table representation (named columns in blocks of rows), with note and error builders."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl
from numpy.typing import NDArray

from app.core.errors import ServiceError
from app.ingest.schemas import Note
from app.ingest.values.dictionary_encoding import DictionaryEncoding
from engine.core.arrays import Mask

BLOCK_CELLS = 2_000_000
MIN_HEAD_RECORDS = 8
_HEAD_CELLS = 100_000
_MAX_NOTES_PER_CODE = 25

# (first line number, cells). Cells have no leading or trailing whitespace.
Record = tuple[int, list[str]]


@dataclass(frozen=True)
class Block:
    """A batch of rows with their line numbers.

    Columns are named by index. Each is String, or Float64 if its cells are all finite numbers, or UInt64 if
    their text is all unsigned integers without leading zeros.
    """

    cells: pl.DataFrame
    lines: NDArray[np.int64]
    is_latin: bool = False
    """All code points are below U+0300, so the search for combining marks can be skipped."""
    dictionaries: Mapping[str, DictionaryEncoding] = field(default_factory=dict)
    """Encodings of low-cardinality columns. Set by `normalize_block`; discarded if rows are removed."""

    @classmethod
    def from_records(cls, records: Sequence[Record], column_count: int) -> Block:
        """Build a block of `column_count` text columns from `records`, padding short rows."""
        flat_cells = [
            cell
            for _, cells in records
            for cell in (*cells[:column_count], *[""] * (column_count - len(cells)))
        ]
        texts = pl.Series(flat_cells, dtype=pl.String)
        columns = {str(index): texts.gather_every(column_count, index) for index in range(column_count)}
        return cls(pl.DataFrame(columns), np.array([line for line, _ in records], dtype=np.int64))

    def filter_rows(self, row_mask: Mask) -> Block:
        """Return the rows where `row_mask` is true."""
        return self if row_mask.all() else Block(self.cells.filter(pl.Series(row_mask)), self.lines[row_mask])


@dataclass
class RowNotes:
    """Accumulator of row-level notes: one per code, with its first line and its count."""

    line_label: str
    _first_by_code: dict[str, tuple[int, str]] = field(default_factory=dict)
    _counts: Counter[str] = field(default_factory=Counter)

    def add_note(self, code: str, line: int, description: str, occurrence_count: int = 1) -> None:
        """Record `occurrence_count` rows with the note `code`, of which the first is on `line`.

        For each code, the `description` of the earliest line is retained.
        """
        occurrence = int(line), description
        self._first_by_code[code] = min(self._first_by_code.get(code, occurrence), occurrence)
        self._counts[code] += occurrence_count

    def drop_rows(self, block: Block, row_mask: Mask, code: str, description: str) -> Block:
        """Return `block` without the rows in `row_mask`, and record a note with `code` and `description`."""
        if row_mask.any():
            self.add_note(
                code, block.lines[row_mask.argmax()], f"{description}, and was dropped.", int(row_mask.sum())
            )
        return block.filter_rows(~row_mask)

    def build_notes(self) -> list[Note]:
        """Return one `Note` per recorded code, which cites its first line and the number of further rows."""
        notes = []
        for code, (line, description) in self._first_by_code.items():
            suffix = format_additional_count(self._counts[code])
            message = f"{self.line_label.title()} {line} {description}{suffix}"
            notes.append(Note(code=code, message=message, line=line))
        return notes


@dataclass(frozen=True)
class RawTable:
    """An opened file: its column names and a re-iterable source of blocks, before type inference."""

    names: Sequence[str]
    """Column names from the file; they may be empty or duplicated."""
    iter_blocks: Callable[[Collection[int], RowNotes], Iterator[Block]]
    """Starts a pass. Columns whose index is in the collection may be Float64; it can shrink mid-pass."""
    line_label: str = "line"
    """The unit of `Block.lines` in messages: line, row or record."""
    separator: str | None = None
    is_human_editable: bool = False
    """The format is often edited manually, so the rows may include totals and comments."""
    float_candidates: Collection[int] = ()
    """Indices of columns that may be parsed directly as Float64, based on the first rows or the schema."""
    notes: Sequence[Note] = ()
    headerless_width: int | None = None
    """The file's column count if it has no header."""


def take_head_records(records: Iterable[Record]) -> list[Record]:
    """Return the first `records`, up to about `_HEAD_CELLS` cells but at least `MIN_HEAD_RECORDS`."""
    head_records, cell_count = [], 0
    for record in records:
        head_records.append(record)
        cell_count += len(record[1])
        if cell_count > _HEAD_CELLS and len(head_records) >= MIN_HEAD_RECORDS:
            break
    return head_records


def build_input_error(code: str, detail: str) -> ServiceError:
    """Build a 422 error for an invalid file or option."""
    return ServiceError(422, code, detail)


def build_empty_file_error() -> ServiceError:
    """Build the 422 error for a file with no data rows."""
    return build_input_error(
        "empty_file", "The file is empty: it has no rows of data. Send a header and at least one row."
    )


def quote_text(text: str) -> str:
    """Quote `text` for a message, truncated to 60 characters."""
    return repr(text if len(text) <= 60 else text[:59] + "…")


def format_cells(cells: Sequence[str]) -> str:
    """Join the non-empty `cells` of a row into a quoted, truncated string for a message."""
    return quote_text(", ".join(filter(None, cells[:30])))


def format_additional_count(case_count: int) -> str:
    """Return `This applies to N more.` for a note on the first of `case_count` cases; empty for one."""
    return f" This applies to {case_count - 1:,} more." if case_count > 1 else ""


def limit_notes(notes: Iterable[Note]) -> list[Note]:
    """Limit `notes` to `_MAX_NOTES_PER_CODE` per code, plus one note that lists the remaining columns."""
    limited_notes: list[Note] = []
    counts_by_code: Counter[str] = Counter()
    overflow_columns: dict[str, list[str]] = {}
    for note in notes:
        counts_by_code[note.code] += 1
        if counts_by_code[note.code] <= _MAX_NOTES_PER_CODE:
            limited_notes.append(note)
        else:
            overflow_columns.setdefault(note.code, []).extend(note.columns)
    for code, columns in overflow_columns.items():
        message = f"The same kind of note applies to {len(columns):,} more columns."
        limited_notes.append(Note(code=code, message=message, columns=columns))
    return limited_notes

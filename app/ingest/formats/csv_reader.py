"""Reader of delimited text. Parses each block with `csv_fast` if possible, otherwise `csv_fallback`."""

import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress, count, islice
from typing import NamedTuple

import numpy as np
import polars as pl

from app.ingest import limits
from app.ingest.formats.csv_fallback import RecordParser, detect_separator
from app.ingest.formats.csv_fast import parse_block, trim_unclosed_quote
from app.ingest.formats.encoding import Seekable
from app.ingest.layout.footer import is_comment
from app.ingest.layout.header import Layout, count_head_records, find_layout, select_columns
from app.ingest.options import ReadOptions
from app.ingest.raw_table import (
    BLOCK_CELLS,
    MIN_HEAD_RECORDS,
    Block,
    RawTable,
    Record,
    RowNotes,
    build_input_error,
    format_cells,
    take_head_records,
)
from app.ingest.values import numbers

BLOCK_BYTES = 16 << 20
_PREFETCH_BLOCKS = 2
_HEAD_BYTES = 1 << 18
# Ensures that footer rows are in the same block as some of the preceding data rows.
_MIN_LAST_BLOCK_BYTES = 1 << 16
# Among NUL-separated cells, a canonical number whose point can't be a thousands separator.
_UNAMBIGUOUS_DECIMAL_POINT = (
    r"(?:^|\x00)-?(?:0\.[0-9]+(?:[eE][-+]?[0-9]{1,2})?|[1-9][0-9]{0,14}\.(?:[0-9]{1,2}|[0-9]{4,}))(?:\x00|$)"
)
_SEPARATOR_HINT = re.compile(r'"?sep=([^\w"\r\n\\\x80-\U0010ffff])"?[,;]*(?=[\r\n])', re.IGNORECASE)


@dataclass(frozen=True)
class FileHead:
    """The beginning of a file, with its separator and first records."""

    text: str
    separator: str
    records: list[Record]


def read_head(file: Seekable, max_records: int, separator: str | None = None) -> FileHead:
    """Read up to `max_records` records from the start of `file`, detecting `separator` if it is None."""
    size_bytes = _HEAD_BYTES
    while True:
        head_bytes, is_final = _read_complete_lines(file, 0, size_bytes, line=1)
        if (
            is_final
            or size_bytes >= limits.MAX_RECORD_BYTES // 4
            or any(
                len(head_bytes.split(line_end, MIN_HEAD_RECORDS)) > MIN_HEAD_RECORDS
                for line_end in (b"\n", b"\r")
            )
        ):
            break
        size_bytes *= 4
    text = head_bytes.decode()
    hint = _SEPARATOR_HINT.match(text)  # Excel's `sep=;` line
    separator = separator or (hint[1] if hint else detect_separator(text[: 8 * _HEAD_BYTES]))
    records = islice(RecordParser(text, separator, is_final=is_final), bool(hint), max_records)
    return FileHead(text, separator, take_head_records(records))


def open_delimited_file(file: Seekable, options: ReadOptions) -> RawTable:
    """Detect the separator and header of the UTF-8 `file` and return it as a table."""
    file_head = read_head(file, count_head_records(options.header), options.separator)
    return build_raw_table(
        file, file_head, find_layout(file_head.records, options.header, "line"), omit_blank=True
    )


def build_raw_table(
    file: Seekable, file_head: FileHead, layout: Layout, omit_blank: bool = False
) -> RawTable:
    """Return a table that reads the rows of `file` from `layout.first_line`, with `file_head.separator`.

    If `omit_blank`, columns with no name or value are omitted when there are over `MAX_BLANK_COLUMNS`.
    """
    parser = RecordParser(file_head.text, file_head.separator)
    records = iter(parser)
    while parser.line < layout.first_line and next(records, None):
        pass
    column_count = len(layout.names)
    rows = [
        cells for line, cells in file_head.records if line >= layout.first_line and len(cells) == column_count
    ]
    float_candidates, integer_candidates = _find_number_candidates(rows, file_head.separator)
    start_offset = len(file_head.text[: parser.position].encode())
    reader = _BlockReader(
        file,
        file_head.separator,
        start_offset,
        parser.line,
        column_count,
        range(column_count),
        integer_candidates,
    )

    blank_indices = set(layout.unnamed_indices if omit_blank else ())
    if len(blank_indices) > limits.MAX_BLANK_COLUMNS:
        blank_indices.difference_update(*(compress(count(), cells) for _, cells in file_head.records))
    if len(blank_indices) > limits.MAX_BLANK_COLUMNS:
        blank_indices -= reader.find_non_empty_columns()
        indices = [index for index in range(column_count) if index not in blank_indices]
        layout = select_columns(
            replace(layout, names=[layout.names[i] for i in indices]), indices, column_count
        )
        reader, float_candidates = replace(reader, indices=indices), []
    return RawTable(
        layout.names,
        reader.iter_blocks,
        separator=file_head.separator,
        is_human_editable=True,
        float_candidates=float_candidates,
        notes=layout.notes,
        headerless_width=layout.headerless_width,
    )


def _find_number_candidates(rows: Sequence[list[str]], separator: str) -> tuple[list[int], list[int]]:
    """Return the indices of the columns that may be parsed as floats, and as unsigned integers.

    Every non-empty cell of such a column in the sample `rows` is an unformatted number. Both lists are empty
    if the cells and the field `separator` suggest a decimal comma.
    """
    # One text per column lets a pattern stop at its first mismatch. No cell contains a NUL character.
    columns = list(zip(*rows, strict=True))
    column_texts = pl.Series(["\0".join(cells) for cells in columns], dtype=pl.String)
    is_float, is_integer = (
        column_texts.str.contains(rf"^(?:{pattern})?(?:\x00(?:{pattern})?)*$").to_numpy()
        for pattern in (numbers.CANONICAL_NUMBER.pattern, numbers.UNSIGNED_INTEGER)
    )
    # Unless the separator is a comma, 1.000 may mean 1000, and parsing it as a float loses that text.
    has_decimal_point = separator == "," or column_texts.str.contains(_UNAMBIGUOUS_DECIMAL_POINT).any()
    has_comma = column_texts.str.contains(",", literal=True).to_list()
    comma_cells = list(chain.from_iterable(compress(columns, has_comma)))
    if not has_decimal_point or (comma_cells and numbers.has_decimal_comma(pl.Series(comma_cells)).any()):
        return [], []
    return np.flatnonzero(is_float).tolist(), np.flatnonzero(is_integer).tolist()


def _read_complete_lines(file: Seekable, start_offset: int, size_bytes: int, line: int) -> tuple[bytes, bool]:
    """Read about `size_bytes` bytes of `file` from `start_offset`, up to a line ending.

    Return the bytes and whether they end the file. Raise a 413 that cites `line` if a line exceeds
    `MAX_RECORD_BYTES`.
    """
    remaining_bytes = file.seek(0, 2) - start_offset
    while remaining_bytes > size_bytes + _MIN_LAST_BLOCK_BYTES:
        # Locate the line ending first, so that the block is read once and never copied.
        window_bytes = size_bytes if size_bytes > BLOCK_BYTES else min(size_bytes, 1 << 20)
        file.seek(start_offset + size_bytes - window_bytes)
        trailing_bytes = file.read(window_bytes)
        if line_end := trailing_bytes.rfind(b"\n") + 1 or trailing_bytes.rstrip(b"\r").rfind(b"\r") + 1:
            file.seek(start_offset)
            return file.read(size_bytes - window_bytes + line_end), False
        if size_bytes >= limits.MAX_RECORD_BYTES:
            raise limits.build_record_too_long_error(f"Line {line}, or a later one,")
        size_bytes *= 2
    file.seek(start_offset)
    return file.read(), True


class _PendingBlock(NamedTuple):
    """A block's bytes, its end offset in the file, and a function that returns its fast-path parse."""

    data: bytes
    end: int
    is_final: bool
    get_result: Callable[[], tuple[Block, int] | None]


@dataclass(frozen=True)
class _BlockReader:
    """Reader of the rows of `file` from the byte offset `start`, which is on `first_line`.

    The file has `width` columns, of which those at `indices` are read.
    """

    file: Seekable
    separator: str
    start: int
    first_line: int
    width: int
    indices: Sequence[int]
    integer_candidates: Collection[int]

    def iter_blocks(self, float_indices: Collection[int], notes: RowNotes) -> Iterator[Block]:
        """Yield the file's rows in blocks, adding comment rows and short rows to `notes`.

        The columns in `float_indices` may be parsed as Float64; the others are text.
        """
        selected_column_count, row_count, explicit_cell_count = len(self.indices), 0, 0
        for chunk in self._iter_chunks(float_indices):
            if isinstance(chunk, Block):
                columns = {str(index): chunk.cells.to_series(i) for index, i in enumerate(self.indices)}
                yield (
                    replace(chunk, cells=pl.DataFrame(columns))
                    if selected_column_count < self.width
                    else chunk
                )
                continue
            batch: list[Record] = []
            for line, cells in chunk:
                if len(cells) != self.width and not self._validate_ragged_record(line, cells, notes):
                    continue
                if len(batch) * selected_column_count >= BLOCK_CELLS:
                    yield Block.from_records(batch, selected_column_count)
                    batch = []
                row_count, explicit_cell_count = row_count + 1, explicit_cell_count + len(cells)
                limits.check_sparsity(row_count * selected_column_count, explicit_cell_count)
                if selected_column_count < self.width:
                    cells = [cells[i] for i in self.indices if i < len(cells)]
                batch.append((line, cells))
            if batch:
                yield Block.from_records(batch, selected_column_count)

    def find_non_empty_columns(self) -> set[int]:
        """Return the indices of the file's columns that have a value."""
        indices: set[int] = set()
        for chunk in self._iter_chunks(()):
            if isinstance(chunk, Block):
                non_empty_flags = (
                    series.count() and series.str.contains(r"\S").any() for series in chunk.cells
                )
                indices.update(compress(count(), non_empty_flags))
            else:
                indices |= {index for _, cells in chunk for index in compress(count(), cells)}
        return indices

    def _iter_chunks(self, float_indices: Collection[int]) -> Iterator[Block | RecordParser]:
        """Yield each chunk of the file as a `Block` if polars can parse it, otherwise as a `RecordParser`.

        The caller must exhaust a parser before resuming. The columns in `float_indices` may be parsed as
        Float64. Subsequent chunks are parsed speculatively, and discarded if a chunk doesn't end at a record
        boundary.
        """
        start_offset, line, integer_indices = self.start, self.first_line, self.integer_candidates
        # Larger blocks amortize the fixed cost per column in wide tables.
        default_size_bytes = chunk_size_bytes = BLOCK_BYTES * (2 if self.width > 1_000 else 1)
        pending_blocks: deque[_PendingBlock] = deque()

        def prefetch_block(offset: int, size_bytes: int) -> None:
            """Read about `size_bytes` bytes at `offset`, and submit them to `parse_block` in `pool`.

            Append the pending result to `pending_blocks`. A sole remaining block is parsed on demand instead,
            because there is no other work to overlap with.
            """
            chunk_bytes, is_final = _read_complete_lines(self.file, offset, size_bytes, line)
            if not is_final and b'"' in chunk_bytes:
                chunk_bytes = trim_unclosed_quote(chunk_bytes)
            parse_chunk = partial(
                parse_block, chunk_bytes, self.separator, self.width, set(float_indices), integer_indices
            )
            get_result = parse_chunk if is_final and not pending_blocks else pool.submit(parse_chunk).result
            pending_blocks.append(_PendingBlock(chunk_bytes, offset + len(chunk_bytes), is_final, get_result))

        with ThreadPoolExecutor(_PREFETCH_BLOCKS) as pool:
            while True:
                if not pending_blocks:
                    prefetch_block(start_offset, chunk_size_bytes)
                while len(pending_blocks) <= _PREFETCH_BLOCKS and not pending_blocks[-1].is_final:
                    prefetch_block(pending_blocks[-1].end, default_size_bytes)
                chunk_bytes, end_offset, is_final, get_result = pending_blocks.popleft()
                if fast_result := get_result():
                    block, line_count = fast_result
                    if pl.UInt64 not in block.cells.dtypes:
                        integer_indices = ()  # a failed attempt isn't repeated for every block
                    yield replace(block, lines=block.lines + line)
                    consumed_bytes, line = len(chunk_bytes), line + line_count
                else:
                    yield (
                        records := RecordParser(text := chunk_bytes.decode(), self.separator, line, is_final)
                    )
                    consumed_bytes, line = len(text[: records.position].encode()), records.line
                if is_final:
                    return
                if not consumed_bytes and chunk_size_bytes >= limits.MAX_RECORD_BYTES:
                    raise limits.build_record_too_long_error(f"Line {line}")
                start_offset, chunk_size_bytes = (
                    start_offset + consumed_bytes,
                    default_size_bytes if consumed_bytes else 2 * chunk_size_bytes,
                )
                if start_offset != end_offset:
                    pending_blocks.clear()

    def _validate_ragged_record(self, line: int, cells: list[str], notes: RowNotes) -> bool:
        """Return whether `cells`, a record on `line` with the wrong cell count, is a data row.

        A comment or a short row is added to `notes`. Raise a 422 if it has extra non-empty cells or the file
        is space-delimited.
        """
        if not any(cells) or cells == ["\x1a"]:  # the DOS end-of-file marker
            return False
        if is_comment(cells[0]):
            notes.add_note("remark_rows", line, f"({format_cells(cells)}) is a comment, and was dropped.")
            return False
        if self.separator == " ":
            hint = (
                "In a space-delimited file, write NA for an empty cell, "
                "and quote names and values that contain a space."
            )
        elif any(cells[self.width :]):
            hint = f"Quote values that contain {self.separator!r}, or set `separator` or `header`."
        else:
            if len(cells) <= self.indices[-1]:
                notes.add_note(
                    "short_rows",
                    line,
                    f"has {len(cells)} of {self.width} cells. Absent cells were read as missing.",
                )
            return True
        detail = f"Line {line} has {len(cells)} cells, but the header has {self.width}. {hint}"
        raise build_input_error("malformed_csv", detail)

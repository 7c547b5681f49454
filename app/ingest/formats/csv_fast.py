"""CSV fast path: parses a block with polars, with checks for the inputs that polars misparses."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate

import numpy as np
import polars as pl
from numpy.typing import NDArray

from app.ingest.formats.csv_fallback import NO_SEPARATOR
from app.ingest.raw_table import Block
from app.ingest.values import numbers

ByteArray = NDArray[np.uint8]

# For smaller blocks, the fallback parser is equally fast.
_MIN_FAST_PATH_BYTES = 2_000
# Bytes are scanned in chunks that fit in the CPU cache.
_CHUNK_BYTES = 1 << 18
_COMBINING_MARK_LEAD_BYTE = "\u0300".encode()[0]
_MAX_CODE_DIGITS = 40


def parse_block(
    block_bytes: bytes,
    separator: str,
    column_count: int,
    float_indices: Collection[int],
    integer_indices: Collection[int] = (),
) -> tuple[Block, int] | None:
    """Parse the CSV rows in `block_bytes` with polars. Return the block and the number of lines consumed.

    Line numbers are from 0. Return None if the fallback parser is required, as when the text violates RFC
    4180 or a row doesn't have `column_count` cells. Columns in `float_indices` are parsed as Float64 if that
    is lossless, and those also in `integer_indices` as UInt64 if their text allows it.
    """
    if (
        separator in (" ", NO_SEPARATOR)
        or len(block_bytes) < _MIN_FAST_PATH_BYTES
        or block_bytes.startswith(b"\xef\xbb\xbf")
    ):
        return None
    byte_array, has_quotes = np.frombuffer(block_bytes, np.uint8), b'"' in block_bytes
    line_feed_count = _count_bytes(byte_array, "\n")
    if line_feed_count * column_count > 2 * len(block_bytes) or not _has_standard_quoting(
        block_bytes, separator
    ):
        return None
    dtypes: dict[int, type[pl.DataType]] = dict.fromkeys(float_indices, pl.Float64)
    # Polars accepts +5 as an unsigned integer.
    integer_dtypes = {index: pl.UInt64 for index in integer_indices if index in dtypes}
    candidate_dtypes = [dtypes | integer_dtypes] if integer_dtypes and b"+" not in block_bytes else []
    cells = _parse_with_polars(
        block_bytes, separator, column_count, [*candidate_dtypes, dtypes, {}] if dtypes else [{}]
    )
    if cells is None:
        return None
    text_columns = [series for series in cells if series.dtype == pl.String] if has_quotes else []
    blank_line_count = 0
    if cells[:, -1].has_nulls():
        # Polars silently pads short rows, which need a note. Only trailing blank lines are exempt.
        trailing_bytes = block_bytes[-_MIN_FAST_PATH_BYTES:]
        blank_line_count = max(trailing_bytes[len(trailing_bytes.rstrip(b"\r\n")) :].count(b"\n") - 1, 0)
        quoted_separator_count = _count_character_per_row(text_columns, separator, cells.height).sum()
        if (
            _count_bytes(byte_array, separator)
            != (cells.height - blank_line_count) * (column_count - 1) + quoted_separator_count
        ):
            return None
    line_spans = np.ones(cells.height, np.int64)
    if line_feed_count > cells.height - (not block_bytes.endswith(b"\n")):
        line_spans += _count_character_per_row(text_columns, "\n", cells.height)
    end_lines, row_count = np.cumsum(line_spans), cells.height - blank_line_count
    is_latin = bool(byte_array.max() < _COMBINING_MARK_LEAD_BYTE)
    return Block(cells.head(row_count), (end_lines - line_spans)[:row_count], is_latin), int(end_lines[-1])


def trim_unclosed_quote(block_bytes: bytes) -> bytes:
    """Return `block_bytes` without as many trailing lines as are needed to make its quote count even.

    The removed lines begin the next block, so both blocks remain eligible for the fast path. Return
    `block_bytes` unchanged if that would leave nothing, or 100 attempts don't suffice.
    """
    quote_count, end_offset = _count_bytes(np.frombuffer(block_bytes, np.uint8), '"'), len(block_bytes)
    for _ in range(100):
        if quote_count % 2 == 0:
            return block_bytes[:end_offset] or block_bytes
        line_start = block_bytes.rfind(b"\n", 0, max(block_bytes.rfind(b'"', 0, end_offset), 0)) + 1
        quote_count, end_offset = quote_count - block_bytes.count(b'"', line_start, end_offset), line_start
    return block_bytes


def _has_standard_quoting(block_bytes: bytes, separator: str) -> bool:
    """Return whether quotes in `block_bytes` enclose only entire cells, and every unquoted CR precedes LF."""
    if b'"' not in block_bytes and b"\r" not in block_bytes:
        return True
    byte_array, is_quote_open = np.frombuffer(block_bytes, np.uint8), 0
    # An escaped quote ("") counts as a close and an open. At either end, clipping selects the quote itself.
    is_boundary = np.isin(np.arange(256), list(f'{separator}"\r\n'.encode()))
    for chunk_offset, chunk in _iter_chunks(byte_array):
        quote_offsets, cr_offsets = (
            np.flatnonzero(chunk == ord(character)) + chunk_offset for character in '"\r'
        )
        adjacent_offsets = np.concatenate(
            [quote_offsets[is_quote_open::2] - 1, quote_offsets[1 - is_quote_open :: 2] + 1]
        )
        unpaired_cr_offsets = cr_offsets[byte_array.take(cr_offsets + 1, mode="clip") != ord("\n")]
        is_quoted = (np.searchsorted(quote_offsets, unpaired_cr_offsets) + is_quote_open) % 2
        if not (is_boundary[byte_array.take(adjacent_offsets, mode="clip")].all() and is_quoted.all()):
            return False
        is_quote_open = (is_quote_open + len(quote_offsets)) % 2
    return not is_quote_open


def _parse_with_polars(
    block_bytes: bytes,
    separator: str,
    column_count: int,
    candidate_dtypes: Iterable[Mapping[int, type[pl.DataType]]],
) -> pl.DataFrame | None:
    """Parse `block_bytes` into `column_count` columns, or return None if polars can't do so losslessly.

    Each of `candidate_dtypes`, which map column indices to dtypes (default: String), is tried in order.
    """
    quote_character = '"' if b'"' in block_bytes else None
    for dtypes in candidate_dtypes:
        schema = {str(index): dtypes.get(index, pl.String) for index in range(column_count)}
        with suppress(pl.exceptions.PolarsError):
            cells = pl.read_csv(
                block_bytes, has_header=False, separator=separator, schema=schema, quote_char=quote_character
            )
            if not dtypes or (
                numbers.has_exact_floats(cells) and not _has_lost_leading_zeros(block_bytes, separator, cells)
            ):
                return cells
    return None


def _has_lost_leading_zeros(block_bytes: bytes, separator: str, cells: pl.DataFrame) -> bool:
    """Return whether a cell such as 007 in `block_bytes` may have been parsed as 7 in `cells`.

    That is the case if `block_bytes` contains more zero-prefixed integers than the text columns of `cells`.
    """
    if not (
        zero_prefixed_count := _count_zero_prefixed_integers(np.frombuffer(block_bytes, np.uint8), separator)
    ):
        return False
    text_columns = (
        series for series in cells if series.dtype == pl.String and series.str.starts_with("0").any()
    )
    cumulative_counts = accumulate(int(series.str.contains("^0[0-9]+$").sum()) for series in text_columns)
    return not any(cumulative_count >= zero_prefixed_count for cumulative_count in cumulative_counts)


def _count_zero_prefixed_integers(byte_array: ByteArray, separator: str) -> int:
    """Return an upper bound on the number of cells that are zero-prefixed integers, such as 007."""

    def is_boundary(byte_values: ByteArray) -> NDArray[np.bool_]:
        """Return the mask of cell boundaries: the separator or a byte <= 0x22 (CR, LF, space, quote)."""
        boundary_mask: NDArray[np.bool_] = byte_values == ord(separator)
        boundary_mask |= byte_values <= ord('"')
        return boundary_mask

    integer_count = int(byte_array[0] == ord("0") and chr(byte_array[1]).isdigit())
    start_offsets = []
    for chunk_offset, chunk in _iter_chunks(byte_array, overlap_bytes=2):
        is_integer_start = is_boundary(chunk[:-2])
        is_integer_start &= chunk[1:-1] == ord("0")
        is_integer_start &= chunk[2:] >= ord("0")
        if separator != ":" and is_integer_start.any():
            # Most candidates are usually hours, as in 07:30. Masking them is cheaper than extracting them.
            is_integer_start[:-1] &= chunk[3:] != ord(":")
        if is_integer_start.any():
            start_offsets.append(np.flatnonzero(is_integer_start) + chunk_offset + 2)
    end_offsets = np.concatenate([np.zeros(0, np.intp), *start_offsets])
    for _ in range(_MAX_CODE_DIGITS):
        end_offsets = end_offsets[byte_array.take(end_offsets, mode="clip") - ord("0") < 10] + 1
        if not len(end_offsets):
            break
        is_ended = (end_offsets == len(byte_array)) | is_boundary(byte_array.take(end_offsets, mode="clip"))
        integer_count, end_offsets = integer_count + int(np.count_nonzero(is_ended)), end_offsets[~is_ended]
    return integer_count + len(end_offsets)


def _iter_chunks(byte_array: ByteArray, overlap_bytes: int = 0) -> Iterator[tuple[int, ByteArray]]:
    """Yield `(offset, chunk)` for each `_CHUNK_BYTES` of `byte_array`, extended by `overlap_bytes`."""
    return (
        (offset, byte_array[offset : offset + _CHUNK_BYTES + overlap_bytes])
        for offset in range(0, len(byte_array), _CHUNK_BYTES)
    )


def _count_bytes(byte_array: ByteArray, character: str) -> int:
    """Count the occurrences of the ASCII `character` in `byte_array`."""
    return sum(int(np.count_nonzero(chunk == ord(character))) for _, chunk in _iter_chunks(byte_array))


def _count_character_per_row(
    text_columns: list[pl.Series], character: str, row_count: int
) -> NDArray[np.int64]:
    """Count the occurrences of `character` in each row, summed over `text_columns`."""
    counts = (
        series.str.count_matches(character, literal=True).fill_null(0).to_numpy() for series in text_columns
    )
    return sum(counts, np.zeros(row_count, np.int64))

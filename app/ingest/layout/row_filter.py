"""Cell normalization and removal of empty rows, repeated headers, subtotals and the footer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
from numpy.typing import NDArray

from app.core.series import convert_to_mask, map_columns
from app.ingest import limits
from app.ingest.layout.footer import MAX_FOOTER_ROWS, RunningTotal, drop_footer
from app.ingest.layout.second_table import reject_second_table
from app.ingest.raw_table import Block, RawTable, RowNotes
from app.ingest.values.cells import normalize_texts
from app.ingest.values.dictionary_encoding import DictionaryEncoding
from engine.core.arrays import Mask


def iter_data_blocks(
    table: RawTable, blocks: Iterator[Block], running_totals: Sequence[RunningTotal] | None, notes: RowNotes
) -> Iterator[tuple[Block, bool]]:
    """Yield `(block, is_last)` for the `blocks` of `table`, normalized and with only data rows.

    Dropped rows are added to `notes`. The caller must add each block to `running_totals`, the column sums
    with which a totals row is detected. Pass None to retain the footer, when rereading a table whose row
    count is known.
    """
    pending_block: Block | None = None
    for block in blocks:
        block = normalize_block(block, table.line_label)
        block = notes.drop_rows(block, find_empty_rows(block.cells), "empty_rows", "is empty")
        if table.is_human_editable:
            is_header = find_repeated_headers(block.cells, table.names)
            block = notes.drop_rows(block, is_header, "repeated_header", "repeats the header")
            block = _drop_subtotals(block, pending_block, notes)
            if running_totals is not None:
                reject_second_table(block, table)
        if not block.cells.height:
            continue
        if (
            pending_block is not None
            and block.cells.height <= MAX_FOOTER_ROWS
            and block.cells.schema == pending_block.cells.schema
        ):
            # Footer detection needs the preceding rows in the same block.
            block = Block(
                pending_block.cells.vstack(block.cells), np.concatenate([pending_block.lines, block.lines])
            )
        elif pending_block is not None:
            yield pending_block, False
        pending_block = block
    if pending_block is not None:
        if table.is_human_editable and running_totals is not None:
            pending_block = drop_footer(pending_block, running_totals, notes)
        yield pending_block, True


def normalize_block(block: Block, line_label: str) -> Block:
    """Return `block` with its text normalized (NFC, stripped) and low-cardinality text dictionary-encoded.

    Raise a 422, which cites the line with `line_label`, if a cell is longer than `MAX_CELL_CHARACTERS`.
    """
    columns, dictionaries = {series.name: series for series in block.cells}, {}
    encodings = {
        name: DictionaryEncoding.from_series(series)
        for name, series in columns.items()
        if series.dtype == pl.String
    }
    raw_texts = [dictionary.texts if dictionary else columns[name] for name, dictionary in encodings.items()]
    normalized_texts = map_columns(partial(normalize_texts, is_latin=block.is_latin), raw_texts)
    for (name, dictionary), texts in zip(encodings.items(), normalized_texts, strict=True):
        _check_cell_lengths(
            texts, block.lines[dictionary.first_rows] if dictionary else block.lines, line_label
        )
        if dictionary:
            dictionaries[name] = replace(dictionary, texts=texts)
            texts = columns[name] if texts.equals(dictionary.texts) else dictionary.expand_to_rows(texts)
        columns[name] = texts
    return Block(pl.DataFrame(columns), block.lines, dictionaries=dictionaries)


def _check_cell_lengths(texts: pl.Series, lines: NDArray[np.int64], line_label: str) -> None:
    """Raise a 422 if one of `texts` is longer than `MAX_CELL_CHARACTERS`.

    The message cites its line number in `lines`, after `line_label` (`line`, `row` or `record`).
    """
    max_length = limits.MAX_CELL_CHARACTERS
    # The two byte counts are upper bounds on the character count, and cheaper to compute.
    if (
        texts.estimated_size() > max_length
        and (texts.str.len_bytes() > max_length).any()
        and len(oversized_indices := (texts.str.len_chars() > max_length).arg_true())
    ):
        raise limits.build_cell_too_long_error(f"{line_label.title()} {lines[oversized_indices[0]]}")


def find_empty_rows(cells: pl.DataFrame) -> Mask:
    """Return the mask of rows whose cells are all null."""
    if not all(series.has_nulls() for series in cells):
        return np.zeros(cells.height, bool)
    return cells.select(pl.all_horizontal(pl.all().is_null())).to_series().to_numpy()


def find_repeated_headers(cells: pl.DataFrame, names: Sequence[str]) -> Mask:
    """Return the mask of rows equal to the header `names`, which occur in concatenated files."""
    is_repeated = np.full(cells.height, len(names) > 1 and any(names))
    for series, name in zip(cells, names, strict=True):
        if name and is_repeated.any():
            is_text = series.dtype == pl.String
            is_repeated &= is_text and convert_to_mask(series.str.strip_chars_start("\ufeff") == name)
    return is_repeated


def _drop_subtotals(block: Block, previous_block: Block | None, notes: RowNotes) -> Block:
    """Return `block` without subtotal rows, such as `North Total` after the rows of `North`.

    `previous_block` supplies the label that precedes the first row. Dropped rows are added to `notes`.
    """
    is_subtotal = np.zeros(block.cells.height, bool)
    for series in block.cells[:, :3]:
        if series.dtype == pl.String and series.str.ends_with(" Total").any():
            previous_label = (
                previous_block
                and previous_block.cells[series.name].drop_nulls().tail(1).cast(pl.String).last()
            )
            preceding_labels = series.shift(fill_value=pl.lit(previous_label, pl.String)).forward_fill()
            is_subtotal |= (series == preceding_labels + " Total").fill_null(False).to_numpy()
    return notes.drop_rows(block, is_subtotal, "totals_row", "is a subtotal row")

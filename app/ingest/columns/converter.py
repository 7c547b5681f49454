"""Per-column state of a read pass, in which each block is observed and then converted."""

from dataclasses import dataclass, field, replace

import polars as pl

from app.ingest.columns.first_occurrences import FirstOccurrence, LocatedCells
from app.ingest.columns.observations import ColumnObservations
from app.ingest.columns.summary import ColumnSummary
from app.ingest.columns.type_inference import ColumnPlan
from app.ingest.layout.footer import RunningTotal
from app.ingest.raw_table import Block
from app.ingest.values import cells, dates, numbers
from app.ingest.values.dictionary_encoding import DictionaryEncoding


@dataclass(frozen=True)
class ColumnChunk:
    """One column of one block. If `dictionary` is set, `cells` has one entry per dictionary entry."""

    series: pl.Series
    """The column as it is in the block, with one cell per row."""
    cells: LocatedCells
    dictionary: DictionaryEncoding | None = None
    iso_times: dates.LocalTimes | None = None


@dataclass
class ColumnConverter:
    """Converter of one column that accumulates its observations and statistics across blocks."""

    observations: ColumnObservations = field(default_factory=ColumnObservations)
    summary: ColumnSummary = field(default_factory=ColumnSummary)
    running_total: RunningTotal = field(default_factory=RunningTotal)
    unparsed: FirstOccurrence | None = None
    """The first occurrence and count of cells that are invalid for the column's type."""
    was_parsed_as_number: bool = False
    """Some block was parsed as numbers, which loses the original text (1.50 becomes 1.5)."""
    has_integer_text: bool = True
    """Every cell so far is known to be an unsigned integer without leading zeros."""

    def observe_chunk(self, series: pl.Series, block: Block, missing_values: tuple[str, ...]) -> ColumnChunk:
        """Record the kinds of cells in `series`, a column of `block`, for type inference.

        Return the cells as a chunk for `convert_chunk`, with null for the texts in `missing_values`.
        """
        if series.dtype != pl.String:
            self.was_parsed_as_number = True
            self.has_integer_text &= series.dtype == pl.UInt64
            chunk = ColumnChunk(series, LocatedCells(series.cast(pl.Float64), block.lines))
        else:
            dictionary = block.dictionaries.get(series.name)
            texts = cells.mask_missing_texts(dictionary.texts if dictionary else series, missing_values)
            lines = block.lines[dictionary.first_rows] if dictionary else block.lines
            counts = dictionary.count_occurrences() if dictionary else None
            chunk = ColumnChunk(
                series, LocatedCells(texts, lines, counts), dictionary, dates.parse_iso_times(texts)
            )
            self.has_integer_text = self.has_integer_text and numbers.has_only_unsigned_integers(texts)
        self.observations.observe_cells(chunk.cells, chunk.iso_times, series.dtype == pl.UInt64)
        return chunk

    def convert_chunk(
        self, chunk: ColumnChunk, plan: ColumnPlan, times_of_day: pl.Series | None, is_last: bool
    ) -> pl.Series:
        """Convert `chunk` to one value per row of the type in `plan`, and update the column's statistics.

        `times_of_day`, if set, is the converted time column to add to the dates. `is_last` indicates the
        file's final block.
        """
        values = row_values = self._parse_cells(chunk, plan)
        if chunk.dictionary:
            is_unchanged = values is chunk.dictionary.texts
            row_values = chunk.series if is_unchanged else chunk.dictionary.expand_to_rows(values)
        if times_of_day is not None:
            timestamps = row_values.to_physical() + times_of_day.to_physical().fill_null(0)
            values = row_values = timestamps.cast(pl.Datetime("us"))
        self.summary.add_values(values, row_values.null_count(), is_last)
        self.summary.add_texts(row_values)
        if not is_last and row_values.dtype == pl.Float64:
            self.running_total.add_values(row_values)
        return row_values

    def _parse_cells(self, chunk: ColumnChunk, plan: ColumnPlan) -> pl.Series:
        """Return `chunk.cells` parsed with the column type and value format in `plan`.

        Invalid cells become null, and are recorded in `self.unparsed`.
        """
        if chunk.iso_times is not None and plan.type == "datetime" and not plan.value_format.clock_only:
            times = chunk.iso_times.convert_to_utc_offset(plan.value_format.utc_offset_minutes)
            return times.cast(pl.Datetime("us"))
        values = chunk.cells.texts
        if values.dtype == pl.String or plan.type != "number":
            texts = values if values.dtype == pl.String else numbers.format_numbers(values)
            values = cells.convert_texts(texts, plan.type, plan.value_format)
            if values.null_count() > texts.null_count():
                is_failed = values.is_null() & texts.is_not_null()
                failed_cells = replace(chunk.cells, texts=texts).filter_cells(is_failed)
                is_invalid = ~cells.is_missing_token(failed_cells.texts)
                if invalid_occurrence := failed_cells.find_first_occurrence(is_invalid):
                    self.unparsed = invalid_occurrence.merge_occurrence(self.unparsed)
        return cells.mask_missing_numbers(values, plan.value_format) if plan.type == "number" else values

"""Chunked reading of a stored dataset, with the same values as a prediction request of its source file."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from operator import call
from pathlib import Path
from typing import Any

import polars as pl

from app.core.storage import Store
from app.datasets import loader
from app.datasets.source import scan_text_column, write_text_columns
from app.datasets.stored_dataset import StoredDataset
from app.ingest.columns.format_resolution import FormatResolver, ResolvedFormat, merge_value_formats
from app.ingest.values import numbers
from app.ingest.values.cells import mask_missing_numbers, read_cell
from app.predictions.dataset_inputs import ColumnBinding
from app.predictions.input_reader import InputReader, add_times_of_day, build_time_input
from app.predictions.input_values import read_texts
from engine.data.table import Column, ColumnInfo, Table
from engine.data.value_format import DecimalMark
from engine.features.input_checks import RowIssue
from engine.features.inputs import Input

# Up to this many levels, checking each one is faster than parsing the text of every row.
_MAX_CHECKED_LEVELS = 1_000


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a dataset: stored columns, and the source text of the reread columns."""

    stored: pl.DataFrame
    texts: Mapping[str, pl.Series]


@contextmanager
def open_dataset_reader(
    store: Store,
    dataset: StoredDataset,
    input_reader: InputReader,
    bindings: Sequence[ColumnBinding],
    text_names: Sequence[str] = (),
    run_task: Callable[..., Any] = call,
) -> Iterator[DatasetReader]:
    """Yield a reader of the columns of `dataset` that `bindings` map to model inputs.

    The text of `text_names`, and of each binding with `needs_source_text`, is first extracted from the source
    file to temporary files. `run_task(function, *arguments)` runs that extraction, by default in this
    process.
    """
    decimal_marks: dict[str, DecimalMark] = dict.fromkeys(text_names, ".")
    for binding in bindings:
        if binding.needs_source_text:
            decimal_marks[binding.name] = binding.model_input.spelling.decimal_mark
            decimal_marks |= {binding.time_name: "."} if binding.time_name else {}
    if not decimal_marks:
        yield DatasetReader(store, dataset, input_reader, bindings, {})
        return
    with store.create_scratch_directory() as directory:
        text_locations = run_task(write_text_columns, store, dataset, decimal_marks, directory)
        yield DatasetReader(store, dataset, input_reader, bindings, text_locations)


class DatasetReader:
    """Reader of the `bindings` of a dataset. `locations` has the files of the reread columns."""

    def __init__(
        self,
        store: Store,
        dataset: StoredDataset,
        input_reader: InputReader,
        bindings: Sequence[ColumnBinding],
        locations: Mapping[str, tuple[Path, int]],
    ) -> None:
        """Resolve the text format of each of `bindings` whose stored values may need to be parsed again.

        `locations` maps each column extracted from the source file to its arguments of `scan_text_column`.
        """
        self._store, self._dataset, self._input_reader = store, dataset, input_reader
        self._text_queries = {name: scan_text_column(*location) for name, location in locations.items()}
        columns = dataset.schema.columns
        text_bindings = [
            binding
            for binding in bindings
            if binding.needs_source_text or columns[binding.name].type != binding.model_input.type
        ]
        self._resolver = FormatResolver(
            {binding.name: self._build_expected_column_info(binding) for binding in text_bindings},
            self._iter_cells,
            dataset.source.separator if dataset.source else None,
        )
        self._formats = {binding.name: self._resolve_format(binding) for binding in text_bindings}
        self.bindings = bindings

    def iter_chunks(self, stored_names: Sequence[str], chunk_row_count: int) -> Iterator[Chunk]:
        """Yield chunks of up to `chunk_row_count` rows, with the bound columns and `stored_names`."""
        names = list(dict.fromkeys([*stored_names, *(binding.name for binding in self.bindings)]))
        first_row_index = 0
        for frame in loader.iter_batches(self._store, self._dataset, names):
            texts = {
                name: query.slice(first_row_index, frame.height).collect().to_series()
                for name, query in self._text_queries.items()
            }
            for offset in range(0, frame.height, chunk_row_count):
                yield Chunk(
                    frame.slice(offset, chunk_row_count)
                    if names
                    else pl.DataFrame(height=min(chunk_row_count, frame.height - offset)),
                    {name: series.slice(offset, chunk_row_count) for name, series in texts.items()},
                )
            first_row_index += frame.height

    def read_chunk(self, chunk: Chunk) -> tuple[Table, list[RowIssue]]:
        """Return the bound columns of `chunk` by input name, and the issues of its invalid cells."""
        row_issues: list[RowIssue] = []
        columns = {
            binding.model_input.name: self._read_column(binding, chunk, row_issues)
            for binding in self.bindings
        }
        return Table(columns, chunk.stored.height), row_issues

    def _build_expected_column_info(self, binding: ColumnBinding) -> ColumnInfo:
        """Return the type and format of `binding`'s input, with its column's missing-value markers added."""
        expected_format = binding.model_input.spelling
        missing_markers = (
            *expected_format.missing,
            *self._dataset.schema.columns[binding.name].value_format.missing,
        )
        return ColumnInfo(
            binding.model_input.type, value_format=replace(expected_format, missing=missing_markers)
        )

    def _iter_cells(self, name: str) -> Iterator[pl.Series]:
        """Yield column `name` as text by row group: its source text if extracted, else stored values."""
        dataset = self._dataset
        if (query := self._text_queries.get(name)) is not None:
            for first_row_index in range(0, dataset.schema.row_count, dataset.group_rows):
                yield query.slice(first_row_index, dataset.group_rows).collect().to_series()
        else:
            for frame in loader.iter_batches(self._store, dataset, [name]):
                yield _cast_to_text(frame.to_series(), dataset.schema.columns[name])

    def _resolve_format(self, binding: ColumnBinding) -> ResolvedFormat | None:
        """Return the format in which to read the text of `binding`, or None to use its stored values."""
        name, source = binding.name, self._dataset.source
        expected_format = self._resolver.expected[name].value_format
        column, column_type = self._dataset.schema.columns[name], binding.model_input.type
        if column.type == column_type == "number":
            # `bind_column` has checked the unit, so only the decimal mark can differ.
            stored_unit_format = replace(expected_format, unit=column.value_format.unit)
            resolver = FormatResolver(
                {name: ColumnInfo("number", value_format=stored_unit_format)}, self._iter_cells
            )
            return None if resolver.has_format_conflict(name) else ResolvedFormat(stored_unit_format)
        if source and column_type == "number" and source.options.decimal_mark:
            return ResolvedFormat(
                replace(expected_format, decimal_mark=source.options.decimal_mark, grouped=True)
            )
        if source and column_type == "datetime" and source.options.date_order:
            return ResolvedFormat(replace(expected_format, date_order=source.options.date_order))
        if column.type == column_type and self._resolver.has_format_conflict(name):
            return ResolvedFormat(merge_value_formats(expected_format, column.value_format))
        return (
            ResolvedFormat(expected_format)
            if column.type == column_type
            else self._resolver.resolve_format(name)
        )

    def _read_column(self, binding: ColumnBinding, chunk: Chunk, row_issues: list[RowIssue]) -> Column:
        """Return the column of `chunk` that `binding` names, converted to the type of its model input.

        Errors for invalid cells are appended to `row_issues`.
        """
        model_input, name = binding.model_input, binding.name
        column_info, values = self._dataset.schema.columns[name], chunk.stored[name]
        resolved_format = self._formats.get(name)
        if resolved_format is None and column_info.type == "category":
            if (column := self._read_unchanged_levels(model_input, values, column_info)) is not None:
                return column
            resolved_format = ResolvedFormat(model_input.spelling)  # its missing-value markers still apply
        if resolved_format is None:
            values = self._convert_stored_values(binding, values)
        else:
            texts = chunk.texts[name] if binding.needs_source_text else _cast_to_text(values, column_info)
            parse_result = read_texts(model_input, texts, resolved_format)
            # If the column has the input's type, the upload already converted its invalid cells to null.
            is_invalid_tolerated = (
                column_info.type == model_input.type
                and column_info.value_format.clock_only == model_input.spelling.clock_only
            )
            row_issues += parse_result.collect_errors("missing" if is_invalid_tolerated else "error")
            if conflicts := self._input_reader.level_conflicts.get(model_input.name):
                has_text = binding.needs_source_text or column_info.type != "number"
                row_issues += conflicts.iter_errors((parse_result.values if has_text else values).to_list())
            values = parse_result.values
        if binding.is_displayed_percent:
            # Shifting the decimal exponent gives the cell's exact value, which a division may not.
            values = numbers.parse_literals(values.cast(pl.String) + "e-2").fill_null(values / 100)
        column = loader.convert_to_column(values, model_input.to_column_info())
        if binding.needs_source_text and binding.time_name and column.type == "datetime":
            time_input = build_time_input(binding.time_name)
            times = read_texts(
                time_input, chunk.texts[binding.time_name], ResolvedFormat(time_input.spelling)
            )
            seconds = loader.convert_to_column(times.values, time_input.to_column_info()).values
            return Column("datetime", add_times_of_day(column.values, seconds))
        return column

    def _read_unchanged_levels(
        self, model_input: Input, values: pl.Series, column_info: ColumnInfo
    ) -> Column | None:
        """Return the stored category `values` as a column, if parsing them for `model_input` has no effect.

        Return None if it may have one, or if `column_info` has more than `_MAX_CHECKED_LEVELS` levels.
        """
        has_conflicts = self._input_reader.level_conflicts.get(model_input.name)
        if has_conflicts or (column_info.distinct_count or 0) > _MAX_CHECKED_LEVELS:
            return None
        column = loader.convert_to_column(values, column_info)
        is_unchanged = all(
            read_cell(level, "category", model_input.spelling) == level for level in column.levels
        )
        return column if is_unchanged else None

    def _convert_stored_values(self, binding: ColumnBinding, values: pl.Series) -> pl.Series:
        """Apply the missing-value markers and UTC offset of `binding`'s input to its stored `values`."""
        expected_format, dataset = binding.model_input.spelling, self._dataset
        stored_format = dataset.schema.columns[binding.name].value_format
        if binding.model_input.type == "number":
            return mask_missing_numbers(values, expected_format)
        if dataset.source is None and binding.name in dataset.zoned_columns:
            offset_minutes = (expected_format.utc_offset_minutes or 0) - (
                stored_format.utc_offset_minutes or 0
            )
            return values.dt.offset_by(f"{offset_minutes}m")
        return values


def _cast_to_text(series: pl.Series, column_info: ColumnInfo) -> pl.Series:
    """Convert `series`, a stored column that `column_info` describes, to text.

    The conversion is lossless for a category, and for a number that the source file stored as a number.
    """
    if column_info.type == "category":
        return series
    if column_info.type == "boolean":
        return pl.Series(column_info.value_format.words).gather(series.cast(pl.UInt32))
    if column_info.type == "datetime":
        date_format = "%H:%M:%S%.f" if column_info.value_format.clock_only else "%Y-%m-%d %H:%M:%S%.f"
        return series.dt.to_string(date_format).str.strip_suffix(" 00:00:00")
    return numbers.format_numbers(series)

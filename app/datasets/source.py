"""Access to a dataset's source files, and to the text of their cells."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from app.core.storage import Store
from app.datasets import loader
from app.datasets.stored_dataset import StoredDataset
from app.ingest.conforming_reader import get_decimal_mark_or_date_order
from app.ingest.formats.parquet import write_parquet
from app.ingest.reader import open_table
from app.ingest.source_text import iter_text_frames
from app.ingest.values import numbers
from engine.data.table import Column, ColumnInfo, Schema
from engine.data.value_format import DecimalMark


def download_source(store: Store, source_key: str, path: Path) -> None:
    """Copy the source file `source_key` to the scratch file `path`."""
    with loader.translate_storage_errors():
        store.download_file(source_key, path)


def write_text_columns(
    store: Store, dataset: StoredDataset, decimal_marks: Mapping[str, DecimalMark], directory: Path
) -> dict[str, tuple[Path, int]]:
    """Write the original text of columns of `dataset` to Parquet files in the scratch `directory`.

    `decimal_marks` maps each column to write to the decimal mark for numbers that the source file stores
    natively; the upload's `decimal` option overrides it. Return each column's file path and column index, for
    `scan_text_column`.
    """
    source, locations = dataset.source, dict[str, tuple[Path, int]]()
    assert source is not None
    names_by_mark: dict[DecimalMark | None, list[str]] = {}
    for name, column_mark in decimal_marks.items():
        names_by_mark.setdefault(
            source.options.decimal_mark or (None if source.separator else column_mark), []
        ).append(name)
    for file_index, (decimal_mark, names) in enumerate(names_by_mark.items()):
        path = directory / f"{file_index}"
        write_parquet(_iter_dataset_texts(store, dataset, names, decimal_mark), path)
        locations |= {name: (path, index) for index, name in enumerate(names)}
    return locations


def _iter_dataset_texts(
    store: Store, dataset: StoredDataset, names: Sequence[str], decimal_mark: DecimalMark | None
) -> Iterator[tuple[pl.DataFrame, bool]]:
    """Yield `(frame, is_last)` with the text of the columns `names`, read from the source files.

    Natively stored numbers are formatted with `decimal_mark`. An appended column whose decimal mark or date
    order differs from that of the first file is reformatted, so that all rows have one format.
    """
    segments, columns = dataset.list_segments(), dataset.schema.columns
    for segment in segments:
        assert segment.source is not None and segment.source_key is not None
        decimal_marks = {name: decimal_mark or columns[name].value_format.decimal_mark for name in names}
        reformatted_names = [
            name
            for name in (names if segment.id else ())
            if get_decimal_mark_or_date_order(segment.columns[name])
            not in (
                None,
                decimal_marks[name]
                if columns[name].type == "number"
                else get_decimal_mark_or_date_order(columns[name]),
            )
        ]
        options, start_row = segment.source.options, 0
        options = options if segment.id else options.model_copy(update={"decimal_mark": decimal_mark})
        with store.create_scratch_directory() as directory:
            download_source(store, segment.source_key, directory / "source")
            # The file passed the size limit when it was uploaded.
            with open_table(directory / "source", options, sys.maxsize) as table:
                for frame, is_last in iter_text_frames(table, segment.source, names, segment.row_count):
                    for name in reformatted_names:
                        query = loader.scan_segment(store, segment, [name]).slice(start_row, frame.height)
                        values = loader.collect_query(query).to_series()
                        frame = frame.with_columns(_format_values(values, columns[name], decimal_marks[name]))
                    start_row += frame.height
                    yield frame, is_last and segment is segments[-1]


def _format_values(values: pl.Series, column: ColumnInfo, decimal_mark: DecimalMark) -> pl.Series:
    """Format the stored `values` of `column`: numbers with the mark `decimal_mark`, and dates in ISO 8601."""
    if column.type == "number":
        return numbers.format_numbers(values, decimal_mark).alias(values.name)
    return values.dt.to_string("%Y-%m-%d" if column.value_format.time_column else "%Y-%m-%d %H:%M:%S%.f")


def scan_text_column(path: Path, index: int) -> pl.LazyFrame:
    """Return a lazy query for the column at `index` of the Parquet file `path`."""
    return pl.scan_parquet(path, glob=False, hive_partitioning=False).select(pl.nth(index))


def find_fractional_columns(store: Store, dataset: StoredDataset, names: Sequence[str]) -> list[str]:
    """Return the number columns in `names` that have a value which is not an exactly stored integer."""
    names = [name for name in names if dataset.schema.columns[name].type == "number"]
    fractional_names: set[str] = set()
    for frame in loader.iter_batches(store, dataset, names):
        fractional_names |= {
            series.name for series in frame if ((series != series.floor()) | (series.abs() > 2.0**53)).any()
        }
        if len(fractional_names) == len(names):
            break
    return [name for name in names if name in fractional_names]


def read_numeric_label_columns(
    store: Store, dataset: StoredDataset, names: Sequence[str]
) -> tuple[StoredDataset, dict[str, Column]]:
    """Reread number columns in `names` as categories if distinct texts (4.1, 4.10) parse to one value.

    Return `dataset` with the updated types, and the category columns as `replacements` for
    `loader.open_source`. The other columns remain numeric for use in formulas, with their original
    non-integer texts in `code_texts` for level labels.
    """
    source, column_infos, columns = dataset.source, dict(dataset.schema.columns), {}
    candidates = [name for name in names if source and name not in source.native_columns]
    if not (candidates := find_fractional_columns(store, dataset, candidates)):
        return dataset, {}
    with store.create_scratch_directory() as directory:
        locations = write_text_columns(store, dataset, dict.fromkeys(candidates, "."), directory)
        for name, location in locations.items():
            values = loader.collect_query(loader.scan_dataset(store, dataset, [name])).to_series()
            texts = numbers.apply_mask(
                scan_text_column(*location).collect().to_series(), values.is_not_null()
            )
            is_numeric_identifier = numbers.is_canonical(
                texts, column_infos[name].value_format.decimal_mark
            ) & (values != values.floor())
            identifiers = texts.filter(is_numeric_identifier).unique()
            if len(identifiers) > values.filter(is_numeric_identifier).n_unique():
                level_count = texts.drop_nulls().n_unique()
                column_infos[name] = ColumnInfo(
                    "category", texts.null_count(), level_count, value_format=column_infos[name].value_format
                )
                columns[name] = loader.convert_to_column(texts, column_infos[name])
            else:
                code_texts = tuple(identifiers.str.replace(",", ".", literal=True))
                column_infos[name] = replace(column_infos[name], code_texts=code_texts)
    return replace(dataset, schema=Schema(dataset.schema.row_count, column_infos)), columns

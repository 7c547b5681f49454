"""Reading of uploaded Parquet files and writing of stored datasets."""

import io
import os
import re
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl
from polars.io.plugins import register_io_source

from app.ingest import limits
from app.ingest.formats.typed_cells import build_typed_block
from app.ingest.formats.wide_decimals import format_wide_decimals, is_wide_decimal, write_unannotated_copy
from app.ingest.raw_table import (
    BLOCK_CELLS,
    Block,
    RawTable,
    RowNotes,
    build_empty_file_error,
    build_input_error,
)
from app.ingest.schemas import Note
from engine.data.column_names import format_names
from engine.data.shards import ROWS_PER_SHARD
from engine.data.value_format import DecimalMark

# A streaming job's memory use is a small multiple of the row group size.
_MAX_ROW_GROUP_BYTES = 32 << 20
_MIN_ROW_GROUP_ROWS = 64
_SAMPLE_ROWS = 1_000
_UTC_OFFSET = re.compile(r"([-+])([0-9]{2}):?([0-9]{2})")

# Arrow allows an offset such as +05:30 as a time zone. By default, polars rejects a file that has one.
os.environ["POLARS_IGNORE_TIMEZONE_PARSE_ERROR"] = "1"


def write_parquet(frames: Iterator[tuple[pl.DataFrame, bool]], path: Path) -> int:
    """Write `(frame, is_last)` pairs to `path` and return the number of rows per row group."""
    first_frame, is_last = next(frames, (pl.DataFrame(), True))
    row_bytes = max(8 * first_frame.width, first_frame.estimated_size() / max(first_frame.height, 1))
    rows_per_group = ROWS_PER_SHARD
    while rows_per_group > _MIN_ROW_GROUP_ROWS and rows_per_group * row_bytes > _MAX_ROW_GROUP_BYTES:
        rows_per_group //= 2
    compression = _choose_compression(first_frame)
    if is_last:
        first_frame.write_parquet(
            path, compression=compression, statistics=False, row_group_size=rows_per_group
        )
        return rows_per_group
    errors: list[Exception] = []

    def iter_frames(*_: object) -> Iterator[pl.DataFrame]:
        """Yield `first_frame` and the remaining `frames`.

        If reading a frame raises an exception, append the exception to `errors` and stop.
        """
        try:
            yield from chain([first_frame], (frame for frame, _ in frames))
        except Exception as error:  # polars would preserve only the message, not the type
            errors.append(error)

    query = register_io_source(iter_frames, schema=first_frame.schema)
    query.sink_parquet(path, compression=compression, statistics=False, row_group_size=rows_per_group)
    if errors:
        raise errors[0]
    return rows_per_group


def _choose_compression(frame: pl.DataFrame) -> Literal["lz4", "uncompressed"]:
    """Return `lz4` if `frame` is short or a sample of it shrinks by over a third, otherwise `uncompressed`.

    Compression doubles the write time, and saves little on high-entropy floats.
    """
    if frame.height <= 2 * _SAMPLE_ROWS:
        return "lz4"
    sample = frame[:_SAMPLE_ROWS, :: frame.width // 20 + 1]
    uncompressed_file, compressed_file = io.BytesIO(), io.BytesIO()
    sample.write_parquet(uncompressed_file, compression="uncompressed")
    sample.write_parquet(compressed_file, compression="lz4")
    return "lz4" if compressed_file.tell() < 2 / 3 * uncompressed_file.tell() else "uncompressed"


def open_parquet(path: Path, decimal_mark: DecimalMark | None) -> RawTable:
    """Open the Parquet file `path` as a table, with one column per struct field.

    Numbers that become text are formatted with `decimal_mark`. Raise a 422 for other nested types and
    extension types.
    """
    query, notes = _drop_pandas_index(_scan_file(path, decimal_mark))
    schema = query.collect_schema()
    for name, dtype in schema.items():
        if dtype.is_nested() or isinstance(dtype, pl.Object | pl.BaseExtension):
            raise build_input_error(
                "unsupported_column",
                f"The column {name!r} has type {dtype}. Convert it to text or remove it.",
            )
    row_count = query.select(pl.len()).collect().item()
    if not row_count or not schema:
        raise build_empty_file_error()
    limits.check_cell_count(row_count * len(schema), path.stat().st_size)

    def iter_blocks(float_indices: Collection[int], _: RowNotes) -> Iterator[Block]:
        """Yield blocks of about `BLOCK_CELLS` cells, with the columns `float_indices` as Float64 if exact.

        Raise a 413 if the decoded text is too large relative to the file size.
        """
        text_bytes, rows_per_block = 0, max(BLOCK_CELLS // len(schema), 1)
        for start_row in range(0, row_count, rows_per_block):
            frame = query.slice(start_row, rows_per_block).collect()
            text_bytes += sum(
                int(series.str.len_bytes().sum()) for series in frame if series.dtype == pl.String
            )
            limits.check_decompressed_size(10 * path.stat().st_size, text_bytes, max_bytes=text_bytes)
            yield build_typed_block(
                frame, np.arange(start_row + 1, start_row + 1 + frame.height), float_indices, decimal_mark
            )

    numeric_indices = [index for index, dtype in enumerate(schema.dtypes()) if dtype.is_numeric()]
    return RawTable(schema.names(), iter_blocks, "row", float_candidates=numeric_indices, notes=notes)


def _scan_file(path: Path, decimal_mark: DecimalMark | None) -> pl.LazyFrame:
    """Return a lazy query for the Parquet file `path`, with one column per struct field.

    Types that polars lacks become text: timestamps with a fixed UTC offset, and decimals of over 38 digits,
    which are formatted with `decimal_mark`.
    """
    scan_parquet = partial(pl.scan_parquet, glob=False, hive_partitioning=False)
    schema, decimal_expressions = flatten_structs(file_query := scan_parquet(path)).collect_schema(), []
    dtypes = _select_readable_dtypes(file_query.collect_schema())
    options = pl.ScanCastOptions(datetime_cast="nanosecond-downcast", extra_struct_fields="ignore")
    query = flatten_structs(scan_parquet(path, schema=dtypes, extra_columns="ignore", cast_options=options))
    for name, dtype in schema.items():
        if (offset_time_texts := format_fixed_offset_times(name, dtype)) is not None:
            query = query.with_columns(offset_time_texts)
        elif is_wide_decimal(dtype):
            decimal_expressions.append(format_wide_decimals(name, dtype.scale, decimal_mark))
    if not decimal_expressions:
        return query
    decimals_query = flatten_structs(scan_parquet(write_unannotated_copy(path))).select(decimal_expressions)
    return (
        pl.concat([query, decimals_query], how="horizontal").select(pl.selectors.by_name(schema))
        if dtypes
        else decimals_query
    )


def format_fixed_offset_times(name: str, dtype: pl.DataType) -> pl.Expr | None:
    """Return the expression that formats the column `name` as ISO 8601 text.

    Return None unless `dtype` is a timestamp whose time zone is a UTC offset, such as +05:30.
    """
    if not (isinstance(dtype, pl.Datetime) and (offset := _UTC_OFFSET.fullmatch(dtype.time_zone or ""))):
        return None
    sign, hours, minutes = offset.groups()
    utc_times = pl.selectors.by_name(name).dt.epoch("us").cast(pl.Datetime("us"))
    local_times = utc_times.dt.offset_by(f"{sign.strip('+')}{hours}h{minutes}m")
    return local_times.dt.to_string(f"%Y-%m-%d %H:%M:%S%.f{sign}{hours}:{minutes}")


def flatten_structs(query: pl.LazyFrame) -> pl.LazyFrame:
    """Return `query` with each struct column replaced, recursively, by one `parent.field` column per field.

    Raise an error if the result exceeds the column limit.
    """
    limits.check_column_count(len(query.collect_schema()))
    for _ in range(limits.MAX_JSON_DEPTH):
        if pl.Struct not in query.collect_schema().dtypes():
            break
        query = query.unnest(pl.selectors.struct(), separator=".")
        limits.check_column_count(len(query.collect_schema()))
    return query


def _select_readable_dtypes(schema: pl.Schema) -> dict[str, pl.DataType]:
    """Return `schema` without decimals of over 38 digits, and with timestamps in microseconds.

    This also applies to struct fields. In nanoseconds, INT96 dates are clamped to the years 1677 to 2262.
    """
    dtypes: dict[str, pl.DataType] = {}
    for name, dtype in schema.items():
        if isinstance(dtype, pl.Struct):
            fields = _select_readable_dtypes(pl.Schema(dtype))
            dtypes |= {name: pl.Struct(fields)} if fields else {}
        elif isinstance(dtype, pl.Datetime) and dtype.time_unit == "ns":
            dtypes[name] = pl.Datetime("us", dtype.time_zone)
        elif not is_wide_decimal(dtype):
            dtypes[name] = dtype
    return dtypes


def _drop_pandas_index(query: pl.LazyFrame) -> tuple[pl.LazyFrame, list[Note]]:
    """Return `query` without the integer columns that pandas saves for an unnamed index, and the notes.

    There is one note if a column is dropped. An index of dates or text is retained as data.
    """
    index_columns = pl.selectors.matches(r"^__index_level_[0-9]+__$") & pl.selectors.integer()
    if not (names := query.select(index_columns).collect_schema().names()):
        return query, []
    message = f"pandas' unnamed index ({format_names(names)}) was dropped. To keep it, give it a name."
    return query.drop(index_columns), [Note(code="index_column", message=message)]

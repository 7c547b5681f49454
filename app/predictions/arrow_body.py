"""Reading of an Arrow request body. Its types are converted as those of an uploaded Parquet file are."""

import math
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import polars as pl

from app.ingest.formats.parquet import flatten_structs, format_fixed_offset_times
from app.ingest.formats.typed_cells import convert_typed_series
from app.ingest.raw_table import build_input_error
from app.predictions.array_inputs import ArrayColumn
from app.predictions.arrow_dictionaries import read_stream_columns
from app.predictions.arrow_format import build_malformed_error
from app.predictions.arrow_stream import StreamSummary, check_decoded_size
from app.predictions.encoded_cells import EncodedCells
from app.predictions.input_reader import InputReader
from engine.features.inputs import Input

# The built-in errors come from rewriting metadata whose offsets are out of bounds.
_DECODING_ERRORS = (
    pl.exceptions.PolarsError,
    pl.exceptions.PanicException,
    OSError,
    IndexError,
    ValueError,
    struct.error,
)


def read_arrow_columns(
    body: bytes, summary: StreamSummary, reader: InputReader, max_decoded_bytes: int
) -> dict[str, ArrayColumn]:
    """Decode the inputs of `reader` from the Arrow stream `body`, and return them by input name.

    `summary` has the stream's column names and row count. Raise a 413 if the decoded text values exceed
    `max_decoded_bytes` in total.
    """
    if not (indices := _select_column_indices(summary.names, reader)):
        return {}
    with _translate_decoding_errors():
        frame = read_stream_columns(body, indices)
        if frame.height != summary.row_count:
            raise build_malformed_error(f"it declares {summary.row_count:,} rows, and has {frame.height:,}")
        if pl.Struct in frame.dtypes:
            frame = flatten_structs(frame.lazy()).collect()
        columns, text_bytes = {}, 0
        for name, request_name in reader.match_names(frame.columns).items():
            series = frame[request_name]
            # Dictionaries and string views can repeat one long text in every row.
            check_decoded_size(text_bytes := text_bytes + _count_text_bytes(series), max_decoded_bytes)
            columns[name] = _convert_column(series, reader.independent_inputs.get(name))
    return columns


def _select_column_indices(names: list[str], reader: InputReader) -> list[int]:
    """Return the indices of the column `names` that match an input of `reader`, or may be its parent struct.

    Raise a 400 if a selected name is repeated.
    """
    matched_names = set(reader.match_names(set(names)).values())
    struct_names = {name.partition(".")[0].strip().casefold() for name in reader.names if "." in name}
    indices = [
        index
        for index, name in enumerate(names)
        if name in matched_names or name.partition(".")[0].strip().casefold() in struct_names
    ]
    for name, column_count in Counter(names[index] for index in indices).items():
        if column_count > 1:
            raise build_malformed_error(f"it has {column_count:,} columns named {name[:100]!r}")
    return indices


def _count_text_bytes(series: pl.Series) -> int:
    """Return the total length of the text or binary values in `series`, without copying them."""
    if series.dtype == pl.String:
        lengths = series.str.len_bytes()
    elif series.dtype == pl.Binary:
        lengths = series.bin.size()
    elif isinstance(series.dtype, pl.Categorical | pl.Enum):
        lengths = series.cat.len_bytes()
    else:
        return 0
    return int(lengths.cast(pl.Int64).sum())


@contextmanager
def _translate_decoding_errors() -> Iterator[None]:
    """Convert an error from decoding invalid or unsupported Arrow data to a 400."""
    try:
        yield
    except _DECODING_ERRORS as error:
        raise build_malformed_error(str(error).partition("\n")[0][:200].rstrip(".")) from None


def _convert_column(series: pl.Series, model_input: Input | None) -> ArrayColumn:
    """Convert the Arrow column `series` to an array or a series if it matches the type of `model_input`.

    Otherwise convert it to JSON cells. `model_input` is None for an input that isn't in
    `InputReader.independent_inputs`. Raise an `unsupported_column` error for a nested, object or extension
    type.
    """
    dtype = series.dtype
    if dtype.is_nested() or isinstance(dtype, pl.Object | pl.BaseExtension):
        detail = (
            f"The column {series.name[:100]!r} has type {dtype.base_type()}. Convert it to text or numbers."
        )
        raise build_input_error("unsupported_column", detail)
    if dtype == pl.Boolean:
        return EncodedCells([False, True, None], series.cast(pl.UInt8).fill_null(2).to_numpy())
    if dtype.is_numeric() or dtype == pl.Duration:
        return _convert_numbers(series, model_input is not None and model_input.type == "number")
    is_local_time = dtype == pl.Date or (isinstance(dtype, pl.Datetime) and dtype.time_zone is None)
    date_format = model_input.spelling if model_input and model_input.type == "datetime" else None
    if is_local_time and date_format and not (date_format.clock_only or date_format.missing):
        return series.cast(pl.Datetime("us"))
    if (offset_time_texts := format_fixed_offset_times(series.name, dtype)) is not None:
        series = series.to_frame().select(offset_time_texts).to_series()
    elif isinstance(dtype, pl.Datetime) and dtype.time_unit == "ns":
        series = series.dt.cast_time_unit("us")
    return EncodedCells.from_texts(convert_typed_series(series, False, None))


def _convert_numbers(series: pl.Series, is_number_input: bool) -> ArrayColumn:
    """Convert the numbers or durations in `series` to floats if `is_number_input`, else to JSON cells.

    NaN is missing. An infinity becomes text, which is invalid for a number input.
    """
    if series.dtype.is_integer():
        return series.cast(pl.Float64).to_numpy() if is_number_input else series.to_list()
    values = series if series.dtype == pl.Float64 else convert_typed_series(series, True, None)
    if values.dtype == pl.String and series.dtype == pl.Decimal and not is_number_input:
        return EncodedCells.from_texts(values)  # a float would round a long identifier
    values = values.cast(pl.Float64)
    if is_number_input and not np.isinf(numbers := values.to_numpy()).any():
        return numbers
    return [str(cell) if cell and math.isinf(cell) else cell for cell in values.fill_nan(None).to_list()]

"""Conversion of natively typed columns (Parquet, JSON) to blocks."""

from collections.abc import Collection

import numpy as np
import polars as pl
from numpy.typing import NDArray

from app.ingest.raw_table import Block, build_input_error
from app.ingest.values import numbers
from engine.data.value_format import DecimalMark

# By a float32's biased exponent: the decimal places whose unit just exceeds the spacing of such floats.
_FLOAT32_DECIMALS = np.ceil((150 - np.arange(256)) * np.log10(2)) - 1
# NaN where float64 has no exact power of ten for those places and for one more. Index 0 is for zero.
_FLOAT32_SCALES = np.array(
    [1.0, *(float(10 ** int(count)) if 0 <= count < 22 else np.nan for count in _FLOAT32_DECIMALS[1:])]
)


def build_typed_block(
    frame: pl.DataFrame,
    lines: NDArray[np.int64],
    float_indices: Collection[int],
    decimal_mark: DecimalMark | None,
) -> Block:
    """Build a block from the natively typed `frame`, whose rows have the line numbers `lines`.

    Numeric columns in `float_indices` become Float64 if that is lossless. All other columns become text, with
    `decimal_mark` in numbers, so that type inference is the same for every format.
    """
    cells = [
        convert_typed_series(series, i in float_indices, decimal_mark).alias(str(i))
        for i, series in enumerate(frame)
    ]
    return Block(pl.DataFrame(cells), lines)


def _widen_float32(series: pl.Series) -> pl.Series:
    """Convert the Float32 `series` to Float64 by each value's shortest decimal form, so 0.7 stays 0.7.

    Each value is rounded to the decimal precision that `_FLOAT32_SCALES` has for its exponent, or to one more
    digit if that doesn't round-trip (Giulietti, "The Schubfach way to render doubles", 2020). If neither
    round-trips, the value is formatted and parsed, which is slower. Null becomes NaN.
    """
    float32_values = series.to_numpy()
    scales = _FLOAT32_SCALES.take((float32_values.view(np.uint32) >> 23).astype(np.uint8))
    with np.errstate(invalid="ignore"):
        values = float32_values.astype(np.float64)
        extra_digit_mask = (np.rint(values * scales) / scales).astype(np.float32) != float32_values
        scales *= extra_digit_mask * np.uint8(9) + np.uint8(1)
        shortest_values = np.rint(values * scales) / scales
    is_inexact = (shortest_values.astype(np.float32) != float32_values) & ~np.isnan(float32_values)
    if len(indices := np.flatnonzero(is_inexact)):
        shortest_values[indices] = series.gather(indices).cast(pl.String).cast(pl.Float64).to_numpy()
    return pl.Series(shortest_values)


def convert_typed_series(series: pl.Series, as_floats: bool, decimal_mark: DecimalMark | None) -> pl.Series:
    """Convert `series` to text, or to Float64 if `as_floats` and the conversion is finite and exact.

    Numbers that become text are formatted with `decimal_mark`.
    """
    dtype = series.dtype
    if dtype == pl.Duration:
        return numbers.format_numbers(series.dt.total_microseconds() / 1e6, decimal_mark)
    # Widen via the shortest decimal representation, so float32 0.7 becomes 0.7, not 0.699999988079071.
    if dtype == pl.Float16:
        series = pl.Series(series.to_numpy().astype(str))
    elif dtype == pl.Float32:
        series = _widen_float32(series)
    if dtype.is_numeric():
        values, is_float = series.cast(pl.Float64), dtype.is_float()
        if as_floats and numbers.has_exact_floats([values]):
            return values
        values = values.fill_nan(None)
        if as_floats and is_float and not values.is_infinite().any():
            return values
        return numbers.format_numbers(values if is_float else series, decimal_mark)
    if dtype == pl.Time:
        return series.dt.to_string("%H:%M:%S%.f")
    try:
        return series.cast(pl.String)
    except pl.exceptions.ComputeError:
        detail = f"The column {series.name!r} contains bytes that aren't UTF-8 text. Remove the column."
        raise build_input_error("unsupported_column", detail) from None

"""Operations on polars series that the reader and the dataset loader share."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import polars as pl

from engine.core.arrays import Mask

# A polars call costs about 0.3 ms, which exceeds the work on a column up to this length.
_MAX_SHORT_COLUMN_LENGTH = 5_000


def copy_string_buffers(series: pl.Series) -> pl.Series:
    """Copy a string `series` into new buffers, so that the buffers of its source batch can be freed."""
    return series + "" if series.dtype == pl.String else series


def drop_nulls(series: pl.Series) -> pl.Series:
    """Return `series` without its nulls, avoiding the cost of a polars query if it has none."""
    return series.drop_nulls() if series.has_nulls() else series


def convert_to_mask(flags: pl.Series) -> Mask:
    """Convert the boolean `flags` to a NumPy mask, in which null is false."""
    return (flags.fill_null(False) if flags.has_nulls() else flags).to_numpy()


def map_columns(function: Callable[[pl.Series], pl.Series], columns: Sequence[pl.Series]) -> list[pl.Series]:
    """Return the result of the elementwise `function` for each of `columns`, which have one dtype.

    If none is longer than `_MAX_SHORT_COLUMN_LENGTH`, they are concatenated and `function` is called once.
    """
    lengths = [len(column) for column in columns]
    if len(columns) < 2 or max(lengths) > _MAX_SHORT_COLUMN_LENGTH:
        return list(map(function, columns))
    results = function(pl.concat(columns, rechunk=True))
    return [
        results.slice(offset, len(column)).alias(column.name)
        for column, offset in zip(columns, accumulate(lengths, initial=0), strict=False)
    ]

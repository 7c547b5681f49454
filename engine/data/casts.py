"""Lossless conversions of a column to another type, for a spec's `input_types`."""

from dataclasses import replace

import numpy as np

from engine.core.errors import EngineError
from engine.data.levels import format_level
from engine.data.table import DEFAULT_VALUE_FORMAT, MISSING_CODE, Column, ColumnInfo, ColumnType


def cast_column_info(name: str, column_info: ColumnInfo, new_type: ColumnType) -> ColumnInfo:
    """Return the metadata of the column `name` as `new_type`.

    Raise `wrong_column_type` unless `column_info` shows that every value can be converted.
    """
    if column_info.type == new_type:
        return column_info
    is_binary = {column_info.minimum, column_info.maximum} <= {0, 1} and column_info.distinct_count == 1 + (
        column_info.minimum != column_info.maximum
    )
    if (column_info.type, new_type) == ("number", "boolean") and is_binary:
        return replace(column_info, type=new_type, minimum=None, maximum=None)
    if column_info.type in ("number", "boolean") and new_type in ("number", "category"):
        return replace(column_info, type=new_type, minimum=None, maximum=None)
    raise EngineError(
        "wrong_column_type",
        f"`input_types` can't convert {name!r} from a {column_info.type} to a {new_type} column. It converts "
        "numbers and booleans to categories, and between booleans and 0/1. Upload the file with `types`.",
    )


def cast_column(column: Column, new_type: ColumnType) -> Column:
    """Convert `column` to `new_type`, which `cast_column_info` must have accepted."""
    if column.type == new_type:
        return column
    if new_type == "number":
        return Column(new_type, column.to_floats())
    if column.is_coded:
        return replace(column, type=new_type)
    if new_type == "boolean":
        return Column(
            new_type, np.fmax(column.values, MISSING_CODE).astype(np.int32), DEFAULT_VALUE_FORMAT.words
        )
    is_missing = column.is_missing()
    distinct_values = np.unique(column.values[~is_missing])
    codes = np.where(is_missing, MISSING_CODE, distinct_values.searchsorted(column.values)).astype(np.int32)
    return Column(new_type, codes, tuple(map(format_level, distinct_values.tolist())))

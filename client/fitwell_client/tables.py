"""Conversion of records and of pandas and polars frames to request bodies. Neither library is imported."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import chain
from typing import IO, Any, Protocol


class DataFrame(Protocol):
    """A pandas or polars DataFrame, or a polars LazyFrame."""

    @property
    def columns(self) -> Any:
        """The column names."""


Record = Mapping[str, Any]
# A frame, a sequence of records, or a mapping from column name to values.
TableData = DataFrame | Sequence[Record] | Mapping[str, Iterable[Any]]

_JSON_TYPES = frozenset({int, str, bool, type(None)})
_NARROW_FLOAT_DTYPES = ("float16", "float32", "halffloat", "float[pyarrow]")


def encode_json(document: Any) -> bytes:
    """Serialize `document` as compact JSON, converting NumPy scalars and dates."""
    return _JSON_ENCODER.encode(document).encode()


def normalize_table(table: Any) -> Any:
    """Return `table` with a LazyFrame collected, and with the index levels of a pandas frame as columns.

    An unnamed integer level contains only row numbers, and is dropped. Any other `table` is returned
    unchanged.
    """
    if hasattr(type(table), "collect"):
        return table.collect()
    if not hasattr(type(table), "set_index"):
        return table
    index_levels = [
        level
        for level, name in enumerate(table.index.names)
        if name not in table.columns
        and (name is not None or table.index.get_level_values(level).dtype.kind not in "iu")
    ]
    return table.reset_index(index_levels) if index_levels else table


def list_numeric_categoricals(table: Any) -> list[str]:
    """Return the names of the categorical columns of `table` that have a numeric level."""
    if not hasattr(table, "dtypes"):
        return []
    return [
        str(name)
        for name, dtype in zip(table.columns, table.dtypes, strict=True)
        if str(dtype).lower().startswith(("categor", "enum"))
        and any(map(_is_numeric_cell, _convert_cells(table[name].unique())))
    ]


def _is_numeric_cell(cell: Any) -> bool:
    """Return whether the JSON value `cell` is a number, or the text of one."""
    with suppress(ValueError):
        return math.isfinite(float(str(cell)))
    return False


def convert_to_records(table: TableData | Record) -> list[Record] | None:
    """Return the rows of `table` with JSON cells, or None if `table` is a frame or a mapping of columns.

    A mapping of scalars is one record. Raise `TypeError` if `table` has any other type.
    """
    if isinstance(table, Mapping):
        if any(map(_is_cell_collection, table.values())):
            return None
        table = [table]
    if hasattr(table, "columns"):
        return None
    if not isinstance(table, Sequence) or not all(isinstance(record, Mapping) for record in table):
        raise TypeError(
            f"Expected a path, a DataFrame, records or a dict of lists, not this {type(table).__name__}."
        )
    if _are_json_records(table):
        return list(table)
    return [dict(zip(map(str, record), _convert_cells(record.values()), strict=True)) for record in table]


def _are_json_records(records: Sequence[Any]) -> bool:
    """Return whether `records` are dicts with text keys and JSON cells, which need no conversion."""
    if set(map(type, records)) != {dict} or set(map(type, set().union(*records))) != {str}:
        return False
    cells = list(chain.from_iterable(map(dict.values, records)))
    return set(map(type, cells)) <= {float, *_JSON_TYPES} and math.isfinite(
        sum(filter(float.__instancecheck__, cells))
    )


def convert_to_columns(table: Any) -> dict[str, list[Any]]:
    """Return the JSON cells of each column of `table`, a frame or a mapping of columns.

    Raise `ValueError` if two columns have the same name or different lengths.
    """
    if isinstance(table, Mapping):
        table = _align_columns(table)
    names = list(table if isinstance(table, Mapping) else getattr(table, "column_names", table.columns))
    for name, column_count in Counter(map(str, names)).items():
        if column_count > 1:
            raise ValueError(
                f"The table has {column_count} columns with the same name, {name!r}. Rename them."
            )
    columns = {str(name): _convert_cells(_list_values(table[name])) for name in names}
    if len(lengths := set(map(len, columns.values()))) > 1:
        raise ValueError(f"The columns must have one length, but have the lengths {sorted(lengths)}.")
    return columns


def write_table(table: Any, file: IO[bytes]) -> None:
    """Write `table` to `file` with its types: Parquet if its library supports it, else JSON Lines."""
    if hasattr(table, "write_parquet"):
        table.write_parquet(file)
        return
    if hasattr(table, "to_parquet"):
        # pandas needs pyarrow for Parquet, and pyarrow rejects a column of mixed types.
        with suppress(ImportError, NotImplementedError, OverflowError, TypeError, ValueError):
            _convert_object_columns(table).to_parquet(file, index=False)
            return
        file.seek(0)
        file.truncate()
    file.writelines(encode_json(record) + b"\n" for record in _iter_records(table))


def _iter_records(table: TableData) -> Iterator[Record]:
    """Yield each row of `table` as a record of JSON cells."""
    if (records := convert_to_records(table)) is not None:
        yield from records
        return
    columns = convert_to_columns(table)
    for cells in zip(*columns.values(), strict=True):
        yield dict(zip(columns, cells, strict=True))


def _is_cell_collection(value: Any) -> bool:
    """Return whether `value` is a collection of cells, and not one cell."""
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _align_columns(columns: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Convert `columns` of the form {name: {row label: cell}} to lists that are aligned by row label.

    Columns that are all lists or arrays are returned unchanged. Raise `TypeError` for a scalar column, or for
    a mixture of the two forms.
    """
    if all(isinstance(column, Mapping) for column in columns.values()):
        row_labels = dict.fromkeys(label for column in columns.values() for label in column)
        return {name: list(map(column.get, row_labels)) for name, column in columns.items()}
    for name, column in columns.items():
        if isinstance(column, Mapping) or not _is_cell_collection(column):
            raise TypeError(
                f"The column {name!r} must be a list with a value for each row, not a "
                f"{type(column).__name__}. To send one record that has nested values, put it in a list."
            )
    return columns


def _convert_object_columns(frame: Any) -> Any:
    """Return the pandas `frame` with text column names, and with Python objects converted to JSON values.

    pyarrow would store a period as its ordinal and an interval as a struct, but a prediction sends text.
    """
    frame = frame.set_axis(list(map(str, frame.columns)), axis="columns")
    for name, column in list(frame.items()):
        if column.dtype.kind == "O" and not column.dtype.name.startswith("str"):
            frame[name] = type(column)(_convert_cells(_list_values(column)), frame.index, object)
    return frame


def _list_values(column: Any) -> Iterable[Any]:
    """Return the values of `column`: a series, an array or any other iterable."""
    # NumPy scalars retain the precision of a narrow float, which `_convert_cell` needs.
    if str(getattr(column, "dtype", "")).lower().startswith(_NARROW_FLOAT_DTYPES):
        return list(column.to_numpy() if hasattr(column, "to_numpy") else column)
    list_method = getattr(column, "to_list", None) or getattr(column, "to_pylist", None)
    values: Iterable[Any] = list_method() if list_method else column
    return values


def _convert_cells(cells: Iterable[Any]) -> list[Any]:
    """Return `cells` as JSON values."""
    return [
        cell
        if type(cell) in _JSON_TYPES or (type(cell) is float and math.isfinite(cell))
        else _convert_cell(cell)
        for cell in cells
    ]


def _convert_cell(cell: Any) -> Any:
    """Convert a NumPy, pandas, decimal, bytes or date `cell` to a JSON value, with None for missing.

    The server parses the result to the same value as that cell in a Parquet upload.
    """
    if type(cell).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return None
    if (dtype := getattr(cell, "dtype", None)) is not None:  # a NumPy scalar or array
        if cell.ndim:
            return _convert_cells(cell)
        if dtype.kind == "f":
            cell = float(str(cell))  # the shortest decimal, so that float32 0.7 is 0.7
        else:
            cell = (cell.astype(f"{dtype.kind}8[us]") if dtype.kind in "mM" else cell).item()
    if isinstance(cell, Decimal) and cell.is_finite() and cell == int(cell):
        return int(cell)  # a float would round a long identifier
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if isinstance(cell, float | Decimal):
        # JSON has no infinity. As text, it gets the server's error for its row and column.
        return None if math.isnan(cell) else str(cell) if math.isinf(cell) else float(cell)
    if isinstance(cell, date | time):
        return cell.isoformat()
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    return cell if cell is None or isinstance(cell, int | str | list | dict) else str(cell)


_JSON_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=_convert_cell)

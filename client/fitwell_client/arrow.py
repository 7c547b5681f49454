"""Encoding of polars and pandas frames as Arrow streams, if that yields the same values as JSON."""

import io
import re
from contextlib import suppress
from importlib import import_module
from typing import Any

ARROW_MEDIA_TYPE = "application/vnd.apache.arrow.stream"

# The server decodes Arrow in another process, so it responds to a few rows sooner if they are JSON.
_MIN_ARROW_ROWS = 100
_POLARS_TYPE_PATTERN = re.compile(
    r"U?Int(8|16|32|64)|Float(32|64)|Boolean|String|Categorical|Enum|Date|Datetime|Time|Null"
)
_PYARROW_TYPE_PATTERN = re.compile(
    r"u?int\d+|float|double|bool|null|(large_)?string|date32.*|timestamp.*"
    r"|dictionary<values=(large_)?string,.*"
)
# For other Python objects, pyarrow's type inference can change values: it assigns a column one time zone.
_OBJECT_TYPE_PATTERN = re.compile(r"bool|null|(large_)?string")


def convert_to_arrow_table(table: Any) -> Any | None:
    """Return the frame `table` as a polars frame or a pyarrow table, for `encode_arrow_stream`.

    Return None if it must be sent as JSON: it isn't a frame, has fewer than `_MIN_ARROW_ROWS` rows, has a
    column that isn't numeric, boolean, text or temporal, or is a pandas frame and pyarrow isn't installed.
    """
    if not hasattr(table, "dtypes") or len(table) < _MIN_ARROW_ROWS or not len(table.columns):
        return None
    if hasattr(table, "write_ipc_stream"):
        type_names = (dtype.base_type().__name__ for dtype in table.dtypes)
        return table if all(map(_POLARS_TYPE_PATTERN.fullmatch, type_names)) else None
    # pyarrow rejects a column of mixed types.
    with suppress(ImportError, NotImplementedError, OverflowError, TypeError, ValueError):
        return _convert_pandas_frame(table)
    return None


def encode_arrow_stream(arrow_table: Any) -> bytes:
    """Serialize `arrow_table`, a polars frame or a pyarrow table, as an Arrow IPC stream of one batch."""
    buffer = io.BytesIO()
    if hasattr(arrow_table, "write_ipc_stream"):
        arrow_table.rechunk().write_ipc_stream(buffer)
    else:
        with import_module("pyarrow.ipc").new_stream(buffer, arrow_table.schema) as writer:
            writer.write_table(arrow_table.combine_chunks())
    return buffer.getvalue()


def _convert_pandas_frame(frame: Any) -> Any | None:
    """Return the pandas `frame` as a pyarrow table, or None if a type is unsupported or a name repeats."""
    pyarrow, arrays = import_module("pyarrow"), {}
    for name, column in frame.items():
        array = arrays[str(name)] = pyarrow.array(column, from_pandas=True)
        type_pattern = _OBJECT_TYPE_PATTERN if column.dtype.name == "object" else _PYARROW_TYPE_PATTERN
        if not type_pattern.fullmatch(str(array.type)):
            return None
    return pyarrow.table(arrays) if len(arrays) == len(frame.columns) else None

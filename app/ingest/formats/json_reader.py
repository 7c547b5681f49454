"""Reader of JSON tables: an array of records, JSON Lines, or one object that contains the table."""

import gc
import json
import re
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson
import polars as pl

from app.core.errors import ServiceError
from app.ingest import limits
from app.ingest.formats.json_fallback import (
    JsonStream,
    NumberLiteral,
    build_depth_error,
    build_syntax_error,
    build_unique_dict,
)
from app.ingest.formats.json_fast import FastPathError, NameCheck, iter_fast_frames, match_array_start
from app.ingest.formats.typed_cells import build_typed_block
from app.ingest.raw_table import (
    BLOCK_CELLS,
    Block,
    RawTable,
    RowNotes,
    build_empty_file_error,
    build_input_error,
    quote_text,
)
from app.ingest.schemas import Note
from engine.data.value_format import DecimalMark

_FORMAT_HINT = 'Send a list of objects such as [{"x": 1}, {"x": 2}], or one object per line.'
# A key with a string, number or literal value, and the comma that follows.
_SCALAR_PAIR = re.compile(r'\s*+"(?:[^"\\]|\\.)*+"\s*+:\s*+(?:"(?:[^"\\]|\\.)*+"|[-+.\w]++)\s*+,')
_LEADING_SCALAR_PAIRS = re.compile(f"(?:{_SCALAR_PAIR.pattern})++")
_MAX_SMALL_VALUE_CHARACTERS = 100_000
_Cells = dict[str, str | None]


def _iter_array_records(stream: JsonStream) -> Iterator[tuple[int, Any]]:
    """Yield `(record number, value)` for each element of the array in `stream`, after its opening `[`.

    Raise a 422 for invalid JSON, or for data after the closing `]`.
    """
    record_count = 0
    while not stream.skip_character("]"):
        record_count += 1
        yield record_count, stream.read_value()
        if not stream.skip_character(",") and stream.peek_character() != "]":
            raise build_syntax_error(stream.line, "expected ',' or ']'")
    if stream.peek_character():
        raise build_syntax_error(stream.line, "unexpected data after the closing ']'")


def _iter_line_records(stream: JsonStream, line: int, first_value: Any) -> Iterator[tuple[int, Any]]:
    """Yield `(line number, value)` for `first_value`, on `line`, and each later JSON value in `stream`."""
    yield line, first_value
    while stream.peek_character():
        if not stream.skip_character(","):
            yield stream.line, stream.read_value()


def _extract_records(document: dict[str, Any], notes: list[Note]) -> Iterable[Any]:
    """Return the records in `document`, a top-level JSON object. Raise a 422 if it is not a table.

    Supports `{"rows": [...]}`, column arrays, and the pandas `split`, `index` and `columns` orients. Any
    other object is a single record. Appends to `notes` if sibling keys of a record list are ignored.
    """
    names, rows = document.get("columns"), document.get("data", document.get("rows"))
    if isinstance(names, list) and isinstance(rows, list) and all(isinstance(name, str) for name in names):
        if not all(isinstance(row, list) and len(row) == len(names) for row in rows):
            raise build_input_error(
                "not_a_table",
                f"Each row must be a list with one value for each of `columns` ({len(names):,}).",
            )
        return (build_unique_dict(list(zip(names, row, strict=True))) for row in rows)
    record_keys = [
        key for key, value in document.items() if isinstance(value, list) and value and type(value[0]) is dict
    ]
    if len(record_keys) > 1:
        raise build_input_error(
            "not_a_table",
            f"Both {quote_text(record_keys[0])} and {quote_text(record_keys[1])} contain records. "
            f"{_FORMAT_HINT}",
        )
    if record_keys:
        if len(document) > 1:
            message = f"Only the records under {quote_text(record_keys[0])} were read."
            notes.append(Note(code="other_keys", message=message))
        return list(document[record_keys[0]])
    columns = names if isinstance(names, dict) and len(document) == 1 else document
    if columns and all(isinstance(column, dict) for column in columns.values()):
        if all(key.isdigit() for key in columns):  # pandas `index` orient
            return list(columns.values())
        labels = dict.fromkeys(label for column in columns.values() for label in column)
        if all(label.isdigit() for label in labels):
            limits.check_sparsity(len(labels) * len(columns), sum(map(len, columns.values())))
            return ({name: column.get(label) for name, column in columns.items()} for label in labels)
        raise build_input_error("not_a_table", f"The keys could name rows or columns. {_FORMAT_HINT}")
    if columns and all(isinstance(column, list) for column in columns.values()):
        if len({len(column) for column in columns.values()}) > 1:
            raise build_input_error("not_a_table", f"The columns differ in length. {_FORMAT_HINT}")
        return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return [document]


def _check_large_first_value(file: BinaryIO) -> None:
    """Raise a 422 if `file` begins with a large value that has no records or an oversized first record.

    The fallback parser would take seconds to find the same error, because it decodes a value entirely and
    calls Python for each number and object.
    """
    if not limits.MAX_CELL_CHARACTERS < file.seek(0, 2) <= limits.MAX_RECORD_BYTES:
        return
    file.seek(0)
    sample = file.read(limits.MAX_CELL_CHARACTERS).decode(errors="ignore")
    first_value_text = sample.lstrip().removeprefix("[").lstrip()
    if first_value_text.startswith("{") and (scalars := _LEADING_SCALAR_PAIRS.match(first_value_text, 1)):
        limits.check_column_count(len(_SCALAR_PAIR.findall(scalars[0])))
    with suppress(ValueError, RecursionError):
        json.JSONDecoder().raw_decode(first_value_text[:_MAX_SMALL_VALUE_CHARACTERS])
        return
    file.seek(0)
    gc.disable()  # a collection would scan every parsed object, which doubles the time
    try:
        _check_first_record(orjson.loads(file.read()))
    except orjson.JSONDecodeError:
        return  # the fallback parser accepts more syntax, and reports the line of an error
    except ServiceError as error:
        traceback.clear_frames(error.__traceback__)  # frees the parsed objects
        raise
    finally:
        gc.enable()


def _check_first_record(document: Any) -> None:
    """Raise a 422 if the parsed `document` is not a table, or its first record exceeds a size limit."""
    for record in islice(document if type(document) is list else _extract_records(document, []), 1):
        if type(record) is not dict:
            raise _build_record_type_error("Record 1")
        for name, cell in _flatten_record(record, _serialize_with_orjson, {}).items():
            if cell and len(cell) > limits.MAX_CELL_CHARACTERS and cell.startswith("["):
                detail = (
                    f"The list under {quote_text(name)} would be one cell of over "
                    f"{limits.MAX_CELL_CHARACTERS:,} characters. {_FORMAT_HINT}"
                )
                raise build_input_error("cell_too_long", detail)


def _serialize_with_orjson(value: Any, _depth: int) -> str:
    """Return `value` as JSON for a length check, truncating a list that exceeds `MAX_CELL_CHARACTERS`.

    `_depth` is unused. Raise a 422 if `value` exceeds orjson's nesting limit.
    """
    try:
        # An element and its comma take at least two characters.
        return orjson.dumps(
            value[: limits.MAX_CELL_CHARACTERS // 2] if type(value) is list else value
        ).decode()
    except orjson.JSONEncodeError:
        raise build_depth_error() from None


def _build_record_type_error(location: str) -> ServiceError:
    """Build the 422 error for a record at `location` that is not a JSON object."""
    return build_input_error("not_a_table", f"{location} is not an object. {_FORMAT_HINT}")


def _flatten_record(
    record: dict[str, Any],
    serialize_value: Callable[[Any, int], str],
    cells: _Cells,
    prefix: str = "",
    depth: int = 1,
) -> _Cells:
    """Add the values of `record`, at nesting level `depth`, to `cells` as text, and return `cells`.

    {"a": {"b": 1}} becomes `a.b`. `serialize_value(value, depth)` formats arrays and booleans. `prefix` is
    prepended to every key. Raise a 422 for excessive nesting, or if two keys map to one column name.
    """
    limits.check_column_count(len(record))
    for key, value in record.items():
        if depth > limits.MAX_JSON_DEPTH:
            raise build_depth_error()
        if type(value) is dict:
            _flatten_record(
                value, serialize_value, cells, f"{prefix}{key[: limits.MAX_NAME_CHARACTERS + 1]}.", depth + 1
            )
        elif (name := prefix + key) in cells:
            detail = f"Two keys map to the column {quote_text(name)}. Rename one."
            raise build_input_error("malformed_json", detail)
        else:
            cells[name] = (
                value if value is None or isinstance(value, str) else serialize_value(value, depth + 1)
            )
    return cells


def _serialize_value(value: Any, depth: int) -> str:
    """Serialize `value` as JSON, preserving number literals. `depth` is its nesting level.

    Raise a 422 if it is nested deeper than `MAX_JSON_DEPTH`.
    """
    if type(value) is bool:
        return "true" if value else "false"
    if isinstance(value, list | dict) and depth > limits.MAX_JSON_DEPTH:
        raise build_depth_error()
    if isinstance(value, list):
        return f"[{', '.join(_serialize_value(element, depth + 1) for element in value)}]"
    if isinstance(value, dict):
        pairs = (f"{_serialize_value(key, 0)}: {_serialize_value(value[key], depth + 1)}" for key in value)
        return f"{{{', '.join(pairs)}}}"
    return value if isinstance(value, NumberLiteral) else json.dumps(value, ensure_ascii=False)


def open_json(
    file: BinaryIO, directory: Path, decimal_mark: DecimalMark | None, check_names: NameCheck
) -> RawTable:
    """Parse the UTF-8 JSON `file` and return it as a table.

    A key may first appear in the last record, so blocks are spooled to `directory` until all are parsed.
    `check_names` receives the keys known at each block, and may raise an error to stop parsing. Numbers
    that become text are formatted with `decimal_mark`.
    """
    array_start = match_array_start(file)
    line_label, notes = "record" if array_start else "line", list[Note]()
    try:
        names, spool_paths = _spool_frames(iter_fast_frames(file, array_start, check_names), directory)
    except FastPathError:
        _check_large_first_value(file)
        records, line_label = _open_records(JsonStream(file), notes)
        names, spool_paths = _spool_frames(
            _iter_frames(records, line_label, decimal_mark, check_names), directory
        )
    if not names:
        raise build_empty_file_error()

    def iter_blocks(float_indices: Collection[int], _notes: RowNotes) -> Iterator[Block]:
        """Yield the spooled blocks, adding null columns for keys that first appear in later blocks.

        The columns in `float_indices` are Float64 if that is lossless.
        """
        for path in spool_paths:
            for frame in pl.read_ipc(path).iter_slices(max(BLOCK_CELLS // len(names), 1)):
                nulls = {str(index): pl.lit(None, pl.String) for index in range(frame.width - 1, len(names))}
                cells = frame.with_columns(**nulls).drop("line")
                yield build_typed_block(cells, frame["line"].to_numpy(), float_indices, decimal_mark)

    return RawTable(names, iter_blocks, line_label, float_candidates=range(len(names)), notes=notes)


def _open_records(stream: JsonStream, notes: list[Note]) -> tuple[Iterator[tuple[int, Any]], str]:
    """Return an iterator of `(number, record)` over `stream`, and the numbers' label: `record` or `line`.

    A note is appended to `notes` if keys beside the list of records are ignored.
    """
    if stream.skip_character("["):
        return _iter_array_records(stream), "record"
    line, first_value = stream.line, stream.read_value()
    if stream.peek_character():
        return _iter_line_records(stream, line, first_value), "line"
    return enumerate(_extract_records(first_value, notes), 1), "record"


def _spool_frames(
    frames: Iterator[tuple[Sequence[int], pl.DataFrame]], directory: Path
) -> tuple[list[str], list[Path]]:
    """Write each `(line numbers, frame)` of `frames` to an Arrow IPC file in `directory`.

    Return the column names of the last frame, and the file paths.
    """
    names, paths = list[str](), list[Path]()
    for lines, frame in frames:
        names = frame.columns
        paths.append(directory / f"records-{len(paths)}")
        columns = {str(index): series for index, series in enumerate(frame)}
        pl.DataFrame({"line": np.array(lines, np.int64), **columns}).write_ipc(paths[-1], compression="lz4")
    return names, paths


def _iter_frames(
    records: Iterator[tuple[int, Any]],
    line_label: str,
    decimal_mark: DecimalMark | None,
    check_names: NameCheck,
) -> Iterator[tuple[Sequence[int], pl.DataFrame]]:
    """Yield `(line numbers, frame)` per batch of `records`, with a text column for each key read so far.

    Numbers are formatted with `decimal_mark`. `line_label` is `line` or `record`, for error messages.
    `check_names` receives the keys after each batch that more records may follow.
    """
    schema: dict[str, type[pl.String]] = {}
    lines, rows, explicit_cell_count, batch_bytes = list[int](), list[_Cells](), 0, 0
    for record_count, (line, record) in enumerate(records, 1):
        if type(record) is not dict:
            raise _build_record_type_error(f"{line_label.title()} {line}")
        cells = _flatten_record(record, _serialize_value, {})
        if decimal_mark == ",":
            cells |= {
                name: cell.replace(".", ",") for name, cell in cells.items() if type(cell) is NumberLiteral
            }
        if not cells.keys() <= schema.keys():
            schema |= dict.fromkeys(cells, pl.String)
            limits.check_column_count(len(schema))
        explicit_cell_count += len(cells)
        limits.check_sparsity(record_count * len(schema), explicit_cell_count)
        lines.append(line)
        rows.append(cells)
        # Approximate size of the Python objects.
        batch_bytes += 100 + 100 * len(schema) + sum(map(len, filter(None, cells.values())))
        if batch_bytes >= 50 * BLOCK_CELLS:
            yield lines, _build_text_frame(rows, schema)
            check_names(list(schema))
            lines, rows, batch_bytes = [], [], 0
    if rows:
        yield lines, _build_text_frame(rows, schema)


def _build_text_frame(rows: Sequence[_Cells], schema: dict[str, type[pl.String]]) -> pl.DataFrame:
    """Return `rows` as a frame with the columns of `schema`, and null for each key that a row lacks."""
    return pl.DataFrame({name: [row.get(name) for row in rows] for name in schema}, schema)

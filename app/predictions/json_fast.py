"""Fast paths for large JSON request bodies, which msgspec decodes into typed cells, without a dict per row.

A body is decoded in chunks, whose objects stay in the CPU cache until they are converted to arrays. A pattern
finds the end of each chunk without parsing it. If it matches within a string, the chunk is invalid JSON.

Any other body is left to the general parser, which also reports every syntax error.
"""

import re
import struct
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from app.ingest.limits import MAX_COLUMNS
from app.predictions.array_inputs import ArrayColumn
from app.predictions.input_reader import InputReader
from engine.core.arrays import Floats

# Up to this body size, the general parser is equally fast.
MAX_SMALL_JSON_BYTES = 32 * 1024
_CHUNK_BYTES = 64 * 1024
# Building a decoder takes about 20 microseconds per key.
_MAX_ROW_KEYS = 500
# msgspec searches linearly for a key that is out of order. With more keys, the general parser is then faster.
_MAX_UNORDERED_KEYS = 32
# Each list of `columns` has a fixed cost, which equals that of this many bytes in the general parser.
_MIN_BYTES_PER_COLUMN = 256

_NumberCell = float | None
# The general parser converts a longer integer to a float.
_ScalarCell = str | float | Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | bool | None
_NUMBERS_DECODER = msgspec.json.Decoder(list[_NumberCell])
_SCALARS_DECODER = msgspec.json.Decoder(list[_ScalarCell])
_ROW_DECODER = msgspec.json.Decoder(dict[str, _ScalarCell])

_SPACE = rb"[ \t\r\n]*+"
_STRING = rb'"(?:[^"\\]++|\\.)*+"'


def _compile_tokens(*token_patterns: bytes) -> re.Pattern[bytes]:
    """Compile a pattern for the sequence of `token_patterns`, with optional JSON whitespace between them."""
    return re.compile(_SPACE.join(token_patterns))


_ROW_PATTERN = re.compile(rb'(\{(?:[^"}]++|%b)*+\})' % _STRING)
_FIRST_ROW_PATTERN = _compile_tokens(b"", rb"\{", b'"rows"', b":", rb"\[", _ROW_PATTERN.pattern)
_ROW_BOUNDARY_PATTERN = _compile_tokens(rb"\}", b",", rb"(\{)", b'"')
_ROWS_END_PATTERN = _compile_tokens(rb"\]", rb"\}", rb"\z")
_COLUMNS_START_PATTERN = _compile_tokens(b"", rb"\{", b'"columns"', b":", rb"\{")
_COLUMN_KEY_PATTERN = _compile_tokens(b"", b"(%b)" % _STRING, b":", rb"(?=\[)")
_COLUMN_END_PATTERN = _compile_tokens(rb"\]", rb'(?:(,)%b(?=")|\}' % _SPACE, rb"\}", rb"\z)")


@dataclass(frozen=True)
class JsonColumns:
    """The cells of a body's `row_count` rows, by input name."""

    columns: Mapping[str, ArrayColumn]
    row_count: int
    row_keys: Collection[str] | None = None
    """The keys that every row has. None if the body has `columns`."""


def parse_large_json(body: bytes, reader: InputReader) -> JsonColumns | None:
    """Parse `reader`'s inputs from the JSON `body`. Return None if it needs the general parser."""
    # msgspec raises `ValueError` for a key that can't name a field, such as one with a quote.
    with suppress(msgspec.DecodeError, ValueError):
        if match := _FIRST_ROW_PATTERN.match(body, 0, _CHUNK_BYTES):
            return _parse_rows(body, match, reader)
        if match := _COLUMNS_START_PATTERN.match(body):
            return _parse_columns(body, match.end(), reader)
    return None


def _parse_rows(body: bytes, first_row_match: re.Match[bytes], reader: InputReader) -> JsonColumns | None:
    """Parse `reader`'s inputs from the rows of `body`, the first of which is group 1 of `first_row_match`.

    Return None if that row has too many keys, if none matches an input, if wide rows differ in key order, or
    if `body` has another top-level key. Raise `msgspec.DecodeError` unless all rows have the same keys, and
    only scalar cells.
    """
    first_row = _ROW_DECODER.decode(first_row_match[1])
    key_by_name = reader.match_names(first_row)
    end_offset = max(body.rfind(b"]"), first_row_match.end())
    if not (key_by_name and len(first_row) <= _MAX_ROW_KEYS and _ROWS_END_PATTERN.match(body, end_offset)):
        return None
    number_keys = frozenset(
        key
        for name, key in key_by_name.items()
        if _is_number_input(reader, name) and type(first_row[key]) not in (str, bool)
    )
    keys = tuple(first_row)
    # Null counts as text, so that requests with different missing values share a decoder.
    levels_by_key = tuple(
        (key, levels)
        for name, key in key_by_name.items()
        if isinstance(first_row[key], str | None) and (levels := reader.training_levels.get(name))
    )
    decoder, row_count = _build_rows_decoder(keys, number_keys, levels_by_key), 0
    chunks_by_key: dict[str, list[Any]] = {key: [] for key in key_by_name.values()}
    for chunk in _iter_row_chunks(body, first_row_match.start(1), end_offset):
        if row_count and len(keys) > _MAX_UNORDERED_KEYS and _read_first_row_keys(chunk) != keys:
            return None
        try:
            rows = decoder.decode(chunk)
        except msgspec.ValidationError:  # such as for an unseen level
            decoder = _build_rows_decoder(keys, number_keys, ())
            rows = decoder.decode(chunk)
        row_count += len(rows)
        for key, cells in zip(keys, zip(*map(msgspec.structs.astuple, rows), strict=True), strict=True):
            if key in chunks_by_key:
                chunks_by_key[key] += [_convert_to_floats(cells)] if key in number_keys else cells
    columns = {
        name: np.concatenate(chunks_by_key[key]) if key in number_keys else chunks_by_key[key]
        for name, key in key_by_name.items()
    }
    return JsonColumns(columns, row_count, first_row.keys())


def _read_first_row_keys(chunk: bytes) -> tuple[str, ...]:
    """Return the keys of the first object in the JSON list `chunk` in order, or none if it is incomplete."""
    row_match = _ROW_PATTERN.match(chunk, 1)
    return tuple(_ROW_DECODER.decode(row_match[1])) if row_match else ()


@lru_cache(maxsize=64)
def _build_rows_decoder(
    keys: tuple[str, ...], number_keys: frozenset[str], levels_by_key: tuple[tuple[str, frozenset[str]], ...]
) -> msgspec.json.Decoder[Any]:
    """Return a decoder of a list of objects with exactly `keys`, of which `number_keys` are numbers or null.

    A key in `levels_by_key` is null or one of its levels, which msgspec then needn't allocate for each row.
    Other keys are rejected, because msgspec would skip their values without validating them fully.
    """
    type_by_key: dict[str, Any] = dict.fromkeys(number_keys, _NumberCell)
    type_by_key |= {key: Literal[(*levels, None)] for key, levels in levels_by_key}
    key_by_field = {f"field_{index}": key for index, key in enumerate(keys)}
    fields = [(field, type_by_key.get(key, _ScalarCell)) for field, key in key_by_field.items()]
    row_type = msgspec.defstruct("Row", fields, rename=key_by_field, forbid_unknown_fields=True, gc=False)
    return msgspec.json.Decoder(list[row_type])  # type: ignore[valid-type]


def _iter_row_chunks(body: bytes, start_offset: int, end_offset: int) -> Iterator[bytes]:
    """Yield the rows in `body[start_offset:end_offset]` as JSON lists of about `_CHUNK_BYTES` each."""
    body_view = memoryview(body)
    while boundary := _ROW_BOUNDARY_PATTERN.search(body, start_offset + _CHUNK_BYTES, end_offset):
        yield b"".join([b"[", body_view[start_offset : boundary.start()], b"}]"])
        start_offset = boundary.start(1)
    yield b"".join([b"[", body_view[start_offset:end_offset], b"]"])


def _parse_columns(body: bytes, offset: int, reader: InputReader) -> JsonColumns | None:
    """Parse `reader`'s inputs from the `columns` object of `body`, whose first key is at `offset`.

    Return None if a value is not a list, a key is repeated, the lists are many and short, the input lists
    differ in length, or `body` has another top-level key. Raise `msgspec.DecodeError` unless all cells are
    scalars.
    """
    max_column_count = min(max(len(body), MAX_SMALL_JSON_BYTES) // _MIN_BYTES_PER_COLUMN, MAX_COLUMNS)
    list_by_key: dict[str, memoryview] = {}
    has_next_key = True
    while has_next_key:
        key_match = _COLUMN_KEY_PATTERN.match(body, offset)
        if not key_match or not (end_match := _COLUMN_END_PATTERN.search(body, key_match.end())):
            return None
        key = msgspec.json.decode(key_match[1])
        if key in list_by_key or len(list_by_key) >= max_column_count:
            return None
        list_by_key[key] = memoryview(body)[key_match.end() : end_match.start() + 1]
        offset, has_next_key = end_match.end(), bool(end_match[1])
    name_by_key = {key: name for name, key in reader.match_names(list_by_key).items()}
    columns = {}
    for key, list_text in list_by_key.items():
        name = name_by_key.get(key)
        cells = _decode_column(list_text, name is not None and _is_number_input(reader, name))
        if name is not None:  # an ignored list is decoded too, since it must be valid
            columns[name] = cells
    row_counts = set(map(len, columns.values()))
    return JsonColumns(columns, row_counts.pop()) if len(row_counts) == 1 else None


def _decode_column(list_text: memoryview, is_number_input: bool) -> Floats | list[Any]:
    """Decode the JSON `list_text` to scalars, or to an array if `is_number_input` and it has no text."""
    if is_number_input:
        with suppress(msgspec.ValidationError):
            return _convert_to_floats(_NUMBERS_DECODER.decode(list_text))
    return _SCALARS_DECODER.decode(list_text)


def _convert_to_floats(cells: Sequence[float | None]) -> Floats:
    """Return `cells` as an array, with NaN for None."""
    try:
        return np.frombuffer(struct.Struct(f"{len(cells)}d").pack(*cells))  # faster than np.array
    except struct.error:
        return np.array(cells, np.float64)


def _is_number_input(reader: InputReader, name: str) -> bool:
    """Return whether `reader`'s input `name` accepts an array of numbers."""
    model_input = reader.independent_inputs.get(name)
    return model_input is not None and model_input.type == "number"

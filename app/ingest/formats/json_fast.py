"""JSON fast path: parses with polars after verifying that the input has a form that polars parses exactly.

That form is an array or JSON Lines of flat records that all have the same keys in the same order. The array
may be the only value of an object, as in `{"rows": [...]}`.
"""

import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

import polars as pl

from app.ingest.values.numbers import CANONICAL_NUMBER

BLOCK_BYTES = 8 << 20
# For smaller files, the fallback parser is equally fast.
_MIN_FAST_PATH_BYTES = 20_000
_MAX_KEYS = 200
_SAMPLE_BYTES = 1 << 18
# Excludes control characters and surrogates, which parsers handle inconsistently.
_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-ce-fA-CE-F][0-9a-fA-F]{3})*"'
# The text before the first record of an array. The group matches if the array is the value of a key.
_ARRAY_START = re.compile(rf"\s*(\{{\s*{_STRING}\s*:\s*)?\[".encode())


type NameCheck = Callable[[Sequence[str]], None]


class FastPathError(Exception):
    """The fast path doesn't apply; the fallback parser must restart from the beginning of the file."""


def match_array_start(file: BinaryIO) -> re.Match[bytes] | None:
    """Return the regex match of a leading `[` or `{"key": [` in `file`, or None if it has neither."""
    file.seek(0)
    return _ARRAY_START.match(file.read(4096))


def iter_fast_frames(
    file: BinaryIO, array_start: re.Match[bytes] | None, check_names: NameCheck
) -> Iterator[tuple[range, pl.DataFrame]]:
    """Parse the JSON `file` with polars, and yield `(row numbers, frame)` for each block of records.

    `array_start` is the result of `match_array_start`; None means JSON Lines. Raise `FastPathError` if a
    block doesn't match the schema inferred from the first record. `check_names` receives the keys before
    each block is parsed.
    """
    is_array = array_start is not None
    schema = _infer_schema(file, array_start.end() if array_start else 0)
    whitespace, delimiter = (r"[ \t\r\n]*", ",") if is_array else (r"[ \t\r]*", r"\n")
    value_patterns = {pl.Float64: CANONICAL_NUMBER.pattern, pl.String: f"{_STRING}|true|false"}
    pairs = (
        f"{_build_key_pattern(name)}{whitespace}:{whitespace}(?:{value_patterns[dtype]}|null)"
        for name, dtype in schema.items()
    )
    record_pattern = (
        rf"{whitespace}\{{{whitespace}{f'{whitespace},{whitespace}'.join(pairs)}{whitespace}\}}{whitespace}"
    )
    pattern, row_numbers = rf"\A{record_pattern}(?:{delimiter}{record_pattern})*\z", range(1)
    read_frame = pl.read_json if is_array else pl.read_ndjson
    for block in _iter_blocks(file, array_start):
        try:
            if not pl.Series([block]).cast(pl.String).str.contains(pattern)[0]:
                raise FastPathError
            check_names(list(schema))  # only a matching block shows that these are the records' keys
            frame = read_frame(io.BytesIO(b"[%b]" % block if is_array else block), schema=schema)
        except pl.exceptions.PolarsError:
            raise FastPathError from None
        yield (row_numbers := range(row_numbers.stop, row_numbers.stop + frame.height)), frame


def _build_key_pattern(name: str) -> str:
    """Return a regular expression for the common JSON serializations of the key `name`."""
    encodings = {json.dumps(name), json.dumps(name, ensure_ascii=False), json.dumps(name).replace("/", r"\/")}
    return f"(?:{'|'.join(map(pl.escape_regex, encodings))})"


def _infer_schema(file: BinaryIO, offset: int) -> dict[str, type[pl.Float64 | pl.String]]:
    """Return Float64 or String for each key of the first record after byte `offset` of `file`.

    Raise `FastPathError` if the record is invalid or has too many keys, or the file is small.
    """
    file.seek(offset)
    sample = file.read(_SAMPLE_BYTES).decode(errors="ignore")
    try:
        first_record, _ = json.JSONDecoder().raw_decode(sample, sample.index("{"))
        "".join(first_record).encode()
    except ValueError, RecursionError:
        raise FastPathError from None
    if len(sample) < _MIN_FAST_PATH_BYTES or not 0 < len(first_record) <= _MAX_KEYS:
        raise FastPathError
    return {
        name: pl.Float64 if _is_numeric_key(sample, name, first_record[name]) else pl.String
        for name in first_record
    }


def _is_numeric_key(sample: str, name: str, first_value: object) -> bool:
    """Return whether the JSON key `name` has numeric values, based on its `first_value`.

    If that is null, search the JSON text `sample` for a number under the key.
    """
    if first_value is None:
        return bool(re.search(rf"{re.escape(json.dumps(name))}\s*:\s*[-0-9]", sample))
    return type(first_value) in (int, float)


def _iter_blocks(file: BinaryIO, array_start: re.Match[bytes] | None) -> Iterator[bytes]:
    """Yield `file` in blocks of complete records, without the enclosing brackets and braces.

    `array_start` is the result of `match_array_start`; None means JSON Lines. A block that is split inside a
    string fails validation in `iter_fast_frames`.
    """
    is_array = array_start is not None
    file.seek(array_start.end() if array_start else 0)
    buffer = file.read(BLOCK_BYTES)
    while chunk := file.read(BLOCK_BYTES):
        split_offset = buffer.rfind(b"}," if is_array else b"\n") + is_array
        if split_offset <= 0:
            raise FastPathError
        yield buffer[:split_offset]
        buffer = buffer[split_offset + 1 :] + chunk
    buffer = buffer.rstrip()
    if array_start:
        for delimiter in (b"}", b"]") if array_start[1] else (b"]",):
            if not buffer.endswith(delimiter):
                raise FastPathError
            buffer = buffer[:-1].rstrip()
    yield buffer

"""Fallback streaming JSON parser: slow, but it preserves number literals and rejects duplicate keys."""

import io
import json
import re
from collections import Counter
from typing import Any, BinaryIO

from app.core.errors import ServiceError
from app.ingest import limits
from app.ingest.raw_table import build_input_error, quote_text

_CHUNK_CHARACTERS = 1 << 20
_NOT_SPACE = re.compile(r"\S")


class NumberLiteral(str):
    """The source text of a JSON number, which preserves all digits of long identifiers."""

    __slots__ = ()  # makes instances smaller and faster to create


def build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict from `pairs`. Raise a 422 if a key is duplicated."""
    record = dict(pairs)
    if len(record) < len(pairs):
        duplicate_key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise build_input_error(
            "malformed_json", f"An object has the key {quote_text(duplicate_key)} twice. Rename one."
        )
    return record


class JsonStream:
    """Incremental reader of JSON values, so that a long array is never entirely in memory."""

    def __init__(self, file: BinaryIO) -> None:
        """Position the stream at the beginning of the UTF-8 `file`."""
        file.seek(0)
        self._file = io.TextIOWrapper(file, "utf-8")
        self._text, self._position = "", 0
        self._decoder = json.JSONDecoder(
            object_pairs_hook=build_unique_dict,
            parse_float=NumberLiteral,
            parse_int=NumberLiteral,
            parse_constant=NumberLiteral,
            strict=False,
        )
        self.line = 1

    def peek_character(self) -> str:
        """Skip whitespace and return the next character without consuming it, or an empty string at EOF."""
        while (match := _NOT_SPACE.search(self._text, self._position)) is None:
            self._advance_position(len(self._text))
            if not self._refill_buffer():
                return ""
        self._advance_position(match.start())
        return match[0]

    def skip_character(self, character: str) -> bool:
        """Consume the next non-whitespace character if it equals `character`, and return whether it did."""
        if is_match := self.peek_character() == character:
            self._position += 1
        return is_match

    def read_value(self) -> Any:
        """Decode the next JSON value, refilling the buffer while the value may be incomplete.

        Raise a 422 for invalid syntax, a duplicate key or excessive nesting.
        """
        self.peek_character()
        while True:
            try:
                value, end_offset = self._decoder.raw_decode(self._text, self._position)
            except RecursionError:
                raise build_depth_error() from None
            except json.JSONDecodeError as error:
                is_possibly_truncated = error.pos > len(self._text) - 12 or error.msg.startswith(
                    "Unterminated"
                )
                line = self.line + self._text.count("\n", self._position, error.pos)
                if not (is_possibly_truncated and self._refill_buffer()):
                    raise build_syntax_error(line, error.msg.removesuffix(" at")) from None
            else:
                self._advance_position(end_offset)
                return value

    def _advance_position(self, position: int) -> None:
        """Move to buffer offset `position` and update `line`."""
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _refill_buffer(self) -> bool:
        """Discard the consumed text and append a chunk from the file. Return False at EOF.

        Raise a 413 if the unconsumed text has reached `MAX_RECORD_BYTES`.
        """
        unconsumed_text = self._text[self._position :]
        if len(unconsumed_text) >= limits.MAX_RECORD_BYTES:
            raise limits.build_record_too_long_error(f"Line {self.line}")
        chunk = self._file.read(max(_CHUNK_CHARACTERS, len(unconsumed_text)))
        self._text, self._position = unconsumed_text + chunk, 0
        return bool(chunk)


def build_syntax_error(line: int, cause: str) -> ServiceError:
    """Build the 422 error for invalid JSON on `line`."""
    return build_input_error("malformed_json", f"Line {line} is not valid JSON: {cause}.")


def build_depth_error() -> ServiceError:
    """Build the 422 error for nesting deeper than `MAX_JSON_DEPTH`."""
    return build_input_error(
        "json_too_deep", f"The JSON is nested more than {limits.MAX_JSON_DEPTH} levels deep."
    )

"""Text encoding detection and transcoding to UTF-8."""

import codecs
from collections.abc import Iterator
from typing import BinaryIO, Protocol

import chardet
import numpy as np

from app.core.errors import ServiceError
from app.ingest.raw_table import build_input_error

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_CHUNK_BYTES = 1 << 16


class Seekable(Protocol):
    """The subset of the binary file interface that the CSV reader uses."""

    def seek(self, offset: int, whence: int = 0, /) -> int:
        """Set the position to `offset` bytes from the origin `whence`, and return the absolute position."""

    def read(self, size: int = -1, /) -> bytes:
        """Read up to `size` bytes from the current position, or to the end of the file if it is -1."""


def iter_chunks(file: Seekable) -> Iterator[bytes]:
    """Yield the content of `file` in chunks, from offset 0."""
    file.seek(0)
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk


def is_ascii_text(chunk: bytes) -> bool:
    """Return whether `chunk` is ASCII without NUL bytes."""
    return chunk.isascii() and b"\0" not in chunk


def detect_encoding(file: BinaryIO) -> str:
    """Return the codec name detected from the first non-ASCII chunk of `file`, or `ascii` if it has none.

    Raise a 422 if no supported text encoding matches.
    """
    for chunk in iter_chunks(file):
        if not is_ascii_text(chunk):
            sample = chunk + file.read(_CHUNK_BYTES)
            encoding = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=len(sample))["encoding"]
            if encoding is None:
                raise _build_not_text_error()
            return codecs.lookup(encoding).name
    return "ascii"


def transcode_to_utf8(file: BinaryIO, encoding: str) -> Iterator[bytes]:
    """Yield `file` transcoded from `encoding` to UTF-8, without a BOM. Raise a 422 for invalid text."""
    decoder, line, is_first_chunk = codecs.getincrementaldecoder(encoding)(), 1, True
    try:
        for chunk in iter_chunks(file):
            text = decoder.decode(chunk)
            if "\0" in text:
                raise _build_not_text_error(line + text.count("\n", 0, text.index("\0")))
            yield (utf8_chunk := (text.lstrip("\ufeff") if is_first_chunk else text).encode())
            line, is_first_chunk = (
                line + int(np.count_nonzero(np.frombuffer(utf8_chunk, np.uint8) == ord("\n"))),
                False,
            )
        yield decoder.decode(b"", final=True).encode()
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object.count(b"\n", 0, error.start)
        detail = f"Line {line} is not valid {encoding}. Save the file as UTF-8, or set `encoding`."
        raise build_input_error("bad_encoding", detail) from None


def _build_not_text_error(line: int | None = None) -> ServiceError:
    """Build the 422 error for binary content. `line` is the line of the first NUL character, if known."""
    cause = "The file is not text" if line is None else f"Line {line} contains the character U+0000"
    detail = (
        f"{cause}. Send CSV, TSV, xlsx, Parquet, JSON or JSON Lines; for other encodings, set `encoding`."
    )
    return build_input_error("unknown_format", detail)

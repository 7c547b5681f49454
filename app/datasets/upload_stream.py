"""Streaming of an uploaded file to disk, from the raw request body or the multipart field `file`."""

import asyncio
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from app.core.errors import ServiceError
from app.ingest.limits import build_too_large_error

_BATCH_BYTES = 2 << 20
_MAX_FIELD_BYTES = 1 << 16
_MAX_PARTS = 100


class Upload:
    """An upload that is streamed to `path`.

    After `receive_body`, the file is complete and `fields` contains the other multipart fields.
    """

    def __init__(self, request: Request, path: Path, max_bytes: int, compute_hash: bool) -> None:
        """Create the empty file `path` for the body of `request`, which is hashed if `compute_hash`.

        Raise a 413 if Content-Length exceeds `max_bytes`.
        """
        content_length = int(request.headers.get("content-length", 0))
        if content_length > max_bytes:
            raise build_too_large_error(max_bytes)
        media_type, parameters = parse_options_header(request.headers.get("content-type"))
        is_form = media_type.lower() == b"multipart/form-data"
        path.touch()
        self.path = path
        self.expected_bytes = 0 if is_form else content_length
        """File size from Content-Length; 0 if unknown or if the body is multipart."""
        self.fields: list[tuple[str, str]] = []
        self._request, self._max_bytes = request, max_bytes
        self._boundary = parameters.get(b"boundary", b"") if is_form else None
        self._hash = hashlib.sha256() if compute_hash else None

    def compute_digest(self) -> bytes:
        """Return a digest of the file content and the form fields, which identifies a retried upload.

        The raw body is not hashed, because its multipart boundary changes on every retry.
        """
        return (self._hash.digest() if self._hash else b"") + repr(self.fields).encode()

    async def receive_body(self) -> None:
        """Stream the request body to `path`, decoding it if it is multipart.

        Raise 413 if it exceeds the size limit, and 422 for an invalid multipart form.
        """
        # Not "wb": ext4 flushes a truncated file to disk on close.
        with self.path.open("ab") as file:
            form_parser = None if self._boundary is None else _FormParser(self._boundary, self, file)

            def write_chunks(chunks: list[bytes]) -> None:
                """Pass `chunks` to the multipart parser, or write them directly to the file."""
                for chunk in chunks:
                    form_parser.parse_chunk(chunk) if form_parser else self.write_file_chunk(file, chunk)

            await _stream_request_body(self._request, write_chunks, self._max_bytes)
            if form_parser:
                form_parser.check_form_completeness()

    def write_file_chunk(self, file: BinaryIO, chunk: bytes | memoryview) -> None:
        """Append `chunk` to `file`, and update the content hash if hashing is enabled."""
        file.write(chunk)
        if self._hash:
            self._hash.update(chunk)


async def _stream_request_body(
    request: Request, write_chunks: Callable[[list[bytes]], None], max_bytes: int
) -> None:
    """Pass the body of `request` to `write_chunks` in batches. Raise a 413 if it exceeds `max_bytes`.

    Disk writes can block, so a thread writes one batch while the next is received.
    """
    batch: list[bytes] = []
    received_bytes = written_bytes = 0
    write_task: asyncio.Task[None] | None = None
    try:
        async for chunk in request.stream():
            batch.append(chunk)
            received_bytes += len(chunk)
            if received_bytes > max_bytes:
                raise build_too_large_error(max_bytes)
            if received_bytes - written_bytes >= _BATCH_BYTES:
                if write_task:
                    await write_task
                write_task = asyncio.create_task(run_in_threadpool(write_chunks, batch))
                batch, written_bytes = [], received_bytes
    finally:
        if write_task:
            await write_task
    await run_in_threadpool(write_chunks, batch)


class _FormParser:
    """Streaming multipart parser that writes the part `file` to disk and the others to `upload.fields`."""

    def __init__(self, boundary: bytes, upload: Upload, file: BinaryIO) -> None:
        """Prepare to parse a form delimited by `boundary`. Raise a 422 if its length is invalid."""
        if not 0 < len(boundary) <= 200:
            raise _build_form_error(
                f"The Content-Type boundary must have 1 to 200 characters, not {len(boundary):,}"
            )
        self._upload, self._file = upload, file
        self._part_names: list[str] = []
        self._header, self._value = bytearray(), bytearray()
        self._part_name, self._has_ended = "", False
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._append_field_bytes(
                    self._header, data[start:end]
                ),
                "on_header_value": lambda data, start, end: self._append_field_bytes(
                    self._value, data[start:end]
                ),
                "on_header_end": self._finish_header,
                "on_headers_finished": self._begin_form_part,
                "on_part_data": self._write_part_data,
                "on_part_end": self._finish_form_part,
                "on_end": self._finish_form,
            },
        )

    def parse_chunk(self, chunk: bytes) -> None:
        """Parse the next `chunk` of the body. Raise a 422 for invalid multipart syntax."""
        try:
            self._parser.write(chunk)
        except FormParserError:
            raise _build_form_error("The body doesn't match the Content-Type boundary") from None

    def check_form_completeness(self) -> None:
        """Raise a 422 unless the closing boundary and a part named `file` were received."""
        if not self._has_ended:
            raise _build_form_error("The body is truncated")
        if "file" not in self._part_names:
            raise _build_form_error("It has no part named `file`")

    def _append_field_bytes(self, buffer: bytearray, chunk: bytes) -> None:
        """Append `chunk` to `buffer`. Raise a 422 if `buffer` then exceeds `_MAX_FIELD_BYTES`."""
        buffer += chunk
        if len(buffer) > _MAX_FIELD_BYTES:
            raise _build_form_error(
                f"A header or a part other than `file` exceeds {_MAX_FIELD_BYTES:,} bytes"
            )

    def _finish_header(self) -> None:
        """Record the part name if the completed header is Content-Disposition, then clear the buffers."""
        if self._header.lower() == b"content-disposition":
            self._part_name = (
                parse_options_header(bytes(self._value))[1].get(b"name", b"").decode(errors="replace")
            )
        self._header.clear()
        self._value.clear()

    def _begin_form_part(self) -> None:
        """Record the name of the current multipart part.

        Raise 422 for a second part named `file`, or for more than `_MAX_PARTS` parts.
        """
        if (self._part_name == "file" and "file" in self._part_names) or len(self._part_names) >= _MAX_PARTS:
            raise _build_form_error(f"It has more than one `file` part, or more than {_MAX_PARTS} parts")
        self._part_names.append(self._part_name)

    def _write_part_data(self, chunk: bytes, start_offset: int, end_offset: int) -> None:
        """Write `chunk[start_offset:end_offset]` to disk if the form part is named `file`, else buffer it."""
        if self._part_name == "file":
            self._upload.write_file_chunk(self._file, memoryview(chunk)[start_offset:end_offset])
        else:
            self._append_field_bytes(self._value, chunk[start_offset:end_offset])

    def _finish_form_part(self) -> None:
        """Append a non-empty field other than `file` to `upload.fields`, then reset the part state."""
        # Browsers also submit empty fields, which count as unset.
        if self._part_name != "file" and self._value:
            self._upload.fields.append(
                (self._part_name, self._value.decode(errors="replace").replace("\0", "\ufffd"))
            )
        self._part_name = ""
        self._value.clear()

    def _finish_form(self) -> None:
        """Record that the closing boundary of the multipart form was received."""
        self._has_ended = True


def _build_form_error(cause: str) -> ServiceError:
    """Build the 422 `malformed_form` error for `cause`."""
    detail = f"Invalid multipart form. {cause}. Send the table as the part `file`, or as the request body."
    return ServiceError(422, "malformed_form", detail)

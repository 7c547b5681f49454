"""Responses that stream a stored file, or one byte range of it (RFC 9110, section 14)."""

import re
from collections.abc import AsyncIterator

from fastapi import Request
from fastapi.responses import StreamingResponse

from app.core.errors import ServiceError
from app.core.storage import Store

_CHUNK_BYTES = 2 << 20
_RANGE_PATTERN = re.compile(r"bytes=(?:([0-9]{1,30})-([0-9]{0,30})|-([0-9]{1,30}))", re.IGNORECASE)


def build_download_response(
    request: Request, store: Store, key: str, filename: str, media_type: str
) -> StreamingResponse:
    """Return a response that streams the file `key` of `store`, or the bytes that `Range` selects.

    `filename` is the download name and the ETag, so it must identify immutable content. Raise
    `FileNotFoundError` if `key` is absent, and 416 if the `Range` header of `request` selects no byte.
    """
    size_bytes, entity_tag = store.objects.head(key)["size"], f'"{filename}"'
    headers = {
        "Accept-Ranges": "bytes",
        "Content-Disposition": f'attachment; filename="{filename}"',
        "ETag": entity_tag,
    }
    status, offsets = 200, range(size_bytes)
    is_range_allowed = request.method == "GET" and request.headers.get("if-range", entity_tag) == entity_tag
    if is_range_allowed and (
        requested_offsets := _parse_range_header(request.headers.get("range", ""), size_bytes)
    ):
        status, offsets = 206, requested_offsets
        headers["Content-Range"] = f"bytes {offsets[0]}-{offsets[-1]}/{size_bytes}"
    headers["Content-Length"] = str(len(offsets))
    chunks = _iter_chunks(store, key, offsets if request.method == "GET" else range(0))
    return StreamingResponse(chunks, status, headers, media_type)


def _parse_range_header(range_header: str, size_bytes: int) -> range | None:
    """Return the byte offsets that `range_header` selects in a file of `size_bytes`.

    Raise 416 if it selects no byte. Return None for an invalid or multi-range header, which a server may
    ignore.
    """
    if not (match := _RANGE_PATTERN.fullmatch(range_header)):
        return None
    first_offset, last_offset, suffix_length = match.groups()
    if last_offset and int(last_offset) < int(first_offset):
        return None
    start_offset = max(size_bytes - int(suffix_length), 0) if suffix_length else int(first_offset)
    if start_offset >= size_bytes:
        detail = f"`Range: {range_header}` selects none of the file's {size_bytes:,} bytes."
        raise ServiceError(416, "range_not_satisfiable", detail, {"Content-Range": f"bytes */{size_bytes}"})
    return range(start_offset, min(int(last_offset) + 1, size_bytes) if last_offset else size_bytes)


async def _iter_chunks(store: Store, key: str, offsets: range) -> AsyncIterator[memoryview]:
    """Yield the bytes at `offsets` of the file `key`, with one request to `store` per chunk.

    A single request would last as long as the client takes to read, and exceed the store's timeout.
    """
    for start_offset in offsets[::_CHUNK_BYTES]:
        end_offset = min(start_offset + _CHUNK_BYTES, offsets.stop)
        yield memoryview(await store.objects.get_range_async(key, start=start_offset, end=end_offset))

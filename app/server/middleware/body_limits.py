"""Request body limits: size per request, total size in memory, and JSON validity and depth."""

import gc
from itertools import accumulate

import orjson
from starlette.requests import Request
from starlette.types import Message, Receive, Scope

from app.core.errors import RETRY_AFTER_HEADERS, ServiceError
from app.core.settings import MEGABYTE, Settings

MAX_DOCUMENT_BYTES = MEGABYTE
MAX_JSON_DEPTH = 32
# Validation builds an error for every unknown key. This allows a key for each column of the widest table.
MAX_JSON_KEYS = 30_000
# Arguments of `bytes.translate` that map each bracket to +1 or -1, as a signed byte, and delete other bytes.
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NON_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))

# Bodies up to this size reserve nothing from `BodyBudget`: the concurrency limit bounds their total.
MAX_UNBUDGETED_BYTES = 1 << 16


class BodyBudget:
    """The process-wide memory budget for large request bodies, in bytes."""

    def __init__(self, settings: Settings) -> None:
        """Set the budget to `settings.max_buffered_mb`, or to one body's limit if that is larger."""
        self.max_body_bytes = settings.max_request_mb * MEGABYTE
        self._available_bytes = max(settings.max_buffered_mb * MEGABYTE, self.max_body_bytes)

    def reserve_bytes(self, size_bytes: int) -> None:
        """Reserve `size_bytes`, or raise 503 if that exceeds the available budget."""
        if size_bytes > self._available_bytes:
            detail = (
                "The memory limit for request bodies is reached (FITWELL_MAX_BUFFERED_MB). Retry after 1 s."
            )
            raise ServiceError(503, "overloaded", detail, RETRY_AFTER_HEADERS)
        self._available_bytes -= size_bytes

    def release_bytes(self, size_bytes: int) -> None:
        """Add `size_bytes`, which were reserved earlier, back to the available memory budget."""
        self._available_bytes += size_bytes


class LimitedBody:
    """An ASGI `receive` wrapper that enforces the body size limit and reserves memory from `budget`.

    It checks `content_length` on construction, and the received size as chunks arrive.
    """

    def __init__(self, receive: Receive, content_length: int, budget: BodyBudget) -> None:
        """Wrap the ASGI callable `receive`, and reserve `content_length` bytes of `budget` for its body.

        Raise 413 if that exceeds the limit for one body, or 503 if it exceeds the available budget.
        """
        self._receive = receive
        self._budget = budget
        self._received_bytes = 0
        self._reserved_bytes = 0
        self._extend_reservation(content_length)

    async def __call__(self) -> Message:
        """Receive the next message, extending the reservation if the received size exceeds it."""
        message = await self._receive()
        self._received_bytes += len(message.get("body", b""))
        if self._received_bytes > self._reserved_bytes:
            self._extend_reservation(self._received_bytes)
        return message

    def release_reservation(self) -> None:
        """Release the bytes that this request body reserved from the shared memory budget."""
        self._budget.release_bytes(self._reserved_bytes)

    def free_failed_request_bodies(self) -> None:
        """Run the garbage collector after a failed request whose body exceeds `MAX_DOCUMENT_BYTES // 2`.

        An exception's reference cycles keep its request's body alive, and the collector's thresholds count
        objects, not bytes. This frees the bodies of earlier failed requests.
        """
        if self._received_bytes > MAX_DOCUMENT_BYTES // 2:
            gc.collect()

    def _extend_reservation(self, size_bytes: int) -> None:
        """Increase this body's memory reservation to `size_bytes`.

        Raise 413 if that exceeds the limit for one body, or 503 if it exceeds the available shared budget.
        """
        if size_bytes > self._budget.max_body_bytes:
            detail = (
                f"The body exceeds {self._budget.max_body_bytes // MEGABYTE} MB (FITWELL_MAX_REQUEST_MB). "
                "Send fewer rows per request, or upload them as a dataset."
            )
            raise ServiceError(413, "body_too_large", detail)
        self._budget.reserve_bytes(size_bytes - self._reserved_bytes)
        self._reserved_bytes = size_bytes


async def read_json_body(scope: Scope, receive: Receive) -> Receive:
    """Read and validate a JSON request body, and return a `receive` that replays it.

    The Content-Type in `scope` is replaced with `application/json`. The body must be strict JSON within the
    size and depth limits and without U+0000, so that both databases can store it. Raise a 400, 413 or 422 for
    any other body.
    """
    body = bytearray()
    async for chunk in Request(scope, receive).stream():
        body += chunk
        if len(body) > MAX_DOCUMENT_BYTES:
            detail = f"The JSON body exceeds this route's limit of {MAX_DOCUMENT_BYTES // MEGABYTE} MB."
            raise ServiceError(413, "body_too_large", detail)
    if body:
        try:
            orjson.loads(body)
        except orjson.JSONDecodeError as error:
            detail = f"The body is not valid JSON: {error.msg}, at line {error.lineno}, column {error.colno}."
            raise ServiceError(400, "malformed_json", detail) from None
        _check_json_limits(bytes(body))
    # `curl -d` sends a form Content-Type by default.
    retained_headers = [header for header in scope["headers"] if header[0] != b"content-type"]
    scope["headers"] = [*retained_headers, (b"content-type", b"application/json")]
    pending_messages: list[Message] = [{"type": "http.request", "body": bytes(body), "more_body": False}]

    async def replay_body() -> Message:
        """Return the buffered body once, then delegate to `receive`."""
        return pending_messages.pop() if pending_messages else await receive()

    return replay_body


def _check_json_limits(body: bytes) -> None:
    """Raise `ServiceError` if the valid JSON `body` contains U+0000, is too deep or has too many keys.

    It scans the text, because a Python loop over the parsed values would block the event loop for a second.
    """
    unescaped_body = body.replace(b"\\\\", b"").replace(
        b'\\"', b""
    )  # every remaining quote delimits a string
    if b"\\u0000" in unescaped_body:
        raise create_null_character_error("The body")
    structural_bytes = b"".join(unescaped_body.split(b'"')[::2])
    depth_changes = memoryview(structural_bytes.translate(_DEPTH_CHANGES, _NON_BRACKETS)).cast("b")
    if max(accumulate(depth_changes, initial=0)) > MAX_JSON_DEPTH:
        raise ServiceError(
            400, "json_too_deep", f"The JSON is nested more than {MAX_JSON_DEPTH} levels deep."
        )
    if (key_count := structural_bytes.count(b":")) > MAX_JSON_KEYS:
        detail = f"The JSON body has {key_count:,} keys, and this route's limit is {MAX_JSON_KEYS:,}."
        raise ServiceError(413, "body_too_large", detail)


def create_null_character_error(location: str) -> ServiceError:
    """Return the 422 error for a U+0000 in `location`, a capitalized phrase such as "The body"."""
    return ServiceError(422, "null_character", f"{location} contains the character U+0000. Remove it.")

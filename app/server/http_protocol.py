"""uvicorn's HTTP protocol, extended with connection-level limits that it otherwise leaves to a proxy.

uvicorn has no public hook for these. tests/app/server pins each behaviour that relies on its internals.
"""

import asyncio
import socket
import threading
from contextlib import suppress
from itertools import chain
from typing import Any, cast, override

import httptools
import orjson
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from app.core.errors import ServiceError
from app.core.problem_details import build_problem

MAX_HEAD_BYTES = 1 << 16
_MAX_BUFFERED_WRITE_BYTES = 1 << 12
# An inline prediction takes three event loop iterations.
_HALF_CLOSED_ITERATION_COUNT = 4
# The key, in an ASGI scope's `state`, of a `threading.Event` that is set when the connection closes.
DISCONNECT_EVENT_KEY = "disconnect_event"

_HEAD_TOO_LARGE_ERROR = ServiceError(
    431, "headers_too_large", f"The request line and headers exceed {MAX_HEAD_BYTES // 1024} KB."
)
_MALFORMED_ERROR = ServiceError(400, "malformed_http", "This is not a valid HTTP/1.1 request.")


class _CoalescingTransport:
    """A transport wrapper that buffers small writes until the next event loop iteration.

    A response's head and body then need one system call instead of two. The handlers of concurrent requests
    also run consecutively, without system calls between them that evict their code from the CPU cache.
    """

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        """Wrap `transport`, with `loop` as the event loop that schedules flushes of buffered writes."""
        self._transport, self._loop = transport, loop
        self._buffered_data = b""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        """Buffer `data`, or send it with the buffered data if they exceed `_MAX_BUFFERED_WRITE_BYTES`."""
        if len(self._buffered_data) + len(data) > _MAX_BUFFERED_WRITE_BYTES:
            buffered_data, self._buffered_data = self._buffered_data, b""
            self._transport.writelines((buffered_data, data))
            return
        if not self._buffered_data:
            self._loop.call_soon(self._flush_buffer)
        self._buffered_data += data

    def close(self) -> None:
        """Flush the buffer and close the transport."""
        self._flush_buffer()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        """Delegate other attributes to the wrapped transport."""
        return getattr(self._transport, name)

    def _flush_buffer(self) -> None:
        """Send any buffered data, unless the transport is closing."""
        buffered_data, self._buffered_data = self._buffered_data, b""
        if buffered_data and not self.is_closing():
            self._transport.write(buffered_data)


class HttpConnection(HttpToolsProtocol):
    """An HTTP/1.1 connection with a header size limit, a stall timeout and problem details errors."""

    _is_reading_head = True
    # Bytes buffered by the parser: those received since the last complete head or body chunk.
    _buffered_bytes = 0
    _unsent_bytes = 0
    _idle_since: float | None = None

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Wrap `transport` to coalesce writes, and add the disconnect event to each request's state."""
        super().connection_made(transport)
        self.transport = cast(asyncio.Transport, _CoalescingTransport(transport, self.loop))
        self._disconnect_event = threading.Event()
        self.app_state = self.app_state | {DISCONNECT_EVENT_KEY: self._disconnect_event}

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        """Set the disconnect event, so that the request's long computations are cancelled."""
        self._disconnect_event.set()
        super().connection_lost(exc)

    @override
    def eof_received(self) -> bool:  # type: ignore[override]
        """Close the connection after a few event loop iterations, and return True to keep it open until then.

        A client that shuts down its sending side after a small prediction request then gets the response.
        """
        self._close_after_iterations(_HALF_CLOSED_ITERATION_COUNT)
        return True

    def _close_after_iterations(self, iteration_count: int) -> None:
        """Flush and close the transport after `iteration_count` event loop iterations."""
        if iteration_count:
            self.loop.call_soon(self._close_after_iterations, iteration_count - 1)
        else:
            self.transport.close()

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        """Parse `data`. Respond with 431 if an incomplete head or trailer exceeds `MAX_HEAD_BYTES`."""
        self._idle_since = None
        self._buffered_bytes += len(data)
        while self.parser is not None:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._restart_without_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError:
                self._send_error_and_close(_MALFORMED_ERROR)
                return
        if self._buffered_bytes > MAX_HEAD_BYTES:
            self._send_error_and_close(_HEAD_TOO_LARGE_ERROR)

    def _restart_without_upgrade(self) -> bytes:
        """Replace the parser, and return the current request's head without `Upgrade`, to be parsed again.

        The parser skips the body of a request that offers an upgrade, such as `h2c`. A server may ignore the
        offer (RFC 9110, section 7.8).
        """
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        return b"\r\n".join([*lines, b"", b""])

    @override
    def on_message_begin(self) -> None:
        """Record that the parser has started reading a request's head (request line and headers)."""
        self._is_reading_head = True
        super().on_message_begin()

    @override
    def on_headers_complete(self) -> None:
        """Reject oversized headers and CONNECT, then dispatch the request unless it offers an upgrade."""
        self._is_reading_head, self._buffered_bytes = False, 0
        method = self.parser.get_method()
        request_line_bytes = len(method) + len(self.url) + len(b"  HTTP/1.1\r\n")
        header_bytes = sum(map(len, chain(*self.headers))) + len(self.headers) * len(b": \r\n")
        if request_line_bytes + header_bytes + len(b"\r\n") > MAX_HEAD_BYTES:
            self._send_error_and_close(_HEAD_TOO_LARGE_ERROR)
            raise httptools.HttpParserError("The request head exceeds MAX_HEAD_BYTES.")
        if method == b"CONNECT":  # an upgrade even without the header
            raise httptools.HttpParserError("CONNECT is not supported.")
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    @override
    def on_body(self, body: bytes) -> None:
        """Reset the parser's buffered byte count, and pass the chunk `body` to the current request."""
        self._buffered_bytes = 0
        super().on_body(body)

    @override
    def on_message_complete(self) -> None:
        """Mark the request body as complete, and resume reading so that a disconnect is detected."""
        self._buffered_bytes = 0
        if not self.parser.should_upgrade():
            super().on_message_complete()
            if self.flow.read_paused and not self.pipeline:
                self.flow.resume_reading()

    @override
    def resume_writing(self) -> None:
        """Restart the stall timeout, because the client has read the buffered data."""
        self._idle_since = None
        super().resume_writing()

    @override
    def on_response_complete(self) -> None:
        """Resume reading without uvicorn's keep-alive timer: `close_if_stalled` is a cheaper equivalent."""
        if self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():
            self.flow.resume_reading()

    def close_if_stalled(self, timeout_seconds: float) -> None:
        """Close the connection if the client has neither sent nor read expected data for `timeout_seconds`.

        Between requests, the keep-alive timeout applies instead. Call this periodically: otherwise a client
        that disappears during an upload or a download holds its connection forever.
        """
        cycle = self.cycle
        is_request_active = cycle is not None and not cycle.response_complete
        is_awaiting_body = is_request_active and cycle.more_body and not cycle.waiting_for_100_continue
        is_awaiting_client = (is_awaiting_body or not is_request_active) and not self.flow.read_paused
        unsent_bytes = self.transport.get_write_buffer_size()
        if unsent_bytes:
            is_awaiting_client = unsent_bytes >= self._unsent_bytes
        elif not (is_request_active or self._is_reading_head):  # between requests
            timeout_seconds = self.timeout_keep_alive
        self._unsent_bytes = unsent_bytes
        if not is_awaiting_client or self._idle_since is None:
            self._idle_since = self.loop.time()
        elif self.loop.time() - self._idle_since > timeout_seconds:
            # `close` alone waits for unsent data, and uvloop ignores `abort` once a response has called it.
            with suppress(OSError), self.transport.get_extra_info("socket").dup() as connection:
                connection.shutdown(socket.SHUT_RDWR)
            self.transport.close()

    def _send_error_and_close(self, error: ServiceError) -> None:
        """Write `error` as a problem details response directly to the transport, then close it."""
        if not self.transport.is_closing():
            body = orjson.dumps(build_problem(error).model_dump())
            headers = b"content-type: application/problem+json\r\ncontent-length: %d\r\nconnection: close"
            self.transport.write(STATUS_LINE[error.status] + headers % len(body) + b"\r\n\r\n" + body)
            self.transport.close()

"""HTTP requests to the API: authentication, retries, errors and pagination."""

import json
import os
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import IO, Any
from urllib.parse import quote
from uuid import uuid4

import httpx

from fitwell_client.credentials import is_local_host, resolve_api_key
from fitwell_client.errors import FitwellError
from fitwell_client.tables import encode_json

Json = dict[str, Any]

_TRANSIENT_STATUSES = (429, 502, 503, 504)
_PAGE_SIZE = 200
_KEY_SOURCES_HINT = (
    " The client reads `key` (--key), then FITWELL_KEY, then for a loopback URL local.key in `data_dir` "
    "(--data-dir)."
)


def build_path(*segments: str) -> str:
    """Join `segments` into a URL path. Each is percent-encoded, so that a name can't select another route.

    Raise `ValueError` if a segment is empty or consists only of dots.
    """
    if not all(segment.strip(".") for segment in segments):
        raise ValueError(f"A name or id must not be empty or only dots: {segments!r}.")
    return "".join(f"/{quote(segment, safe='@')}" for segment in segments)


class Connection:
    """A connection pool for the server at `url`. See `Client` for the other parameters."""

    def __init__(
        self,
        url: str,
        key: str | None,
        data_dir: str | os.PathLike[str] | None,
        retry_seconds: float,
        should_show_progress: bool,
    ) -> None:
        """Validate `url`, resolve the API key and create the HTTP client, without sending a request."""
        self.url, self.should_show_progress = url.rstrip("/"), should_show_progress
        try:
            base_url = httpx.URL(f"{self.url}/api/v1")
        except httpx.InvalidURL:
            base_url = httpx.URL()
        if base_url.scheme not in ("http", "https") or not base_url.host:
            raise FitwellError(400, "invalid_url", "Expected a server URL such as http://localhost:8000.")
        key = resolve_api_key(key, base_url.host, data_dir)
        self._http = httpx.Client(
            base_url=base_url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            # The server responds to an upload only after parsing the entire file.
            timeout=httpx.Timeout(60, read=3600),
            # Ignore proxy variables for a loopback URL: a proxy must not receive the table or the key.
            trust_env=not is_local_host(base_url.host),
            follow_redirects=False,
            # Loading the CA certificates takes longer than most requests. Without them, no host is trusted.
            verify=True if base_url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        )
        self._retry_seconds = retry_seconds
        self.has_received_response = False

    def close(self) -> None:
        """Close the pooled connections."""
        self._http.close()

    def send_request(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, Any] | None = None,
        body: Json | bytes | Callable[[], Iterator[bytes]] | None = None,
        headers: Mapping[str, str] | None = None,
        output_file: IO[bytes] | None = None,
        can_retry: bool = True,
    ) -> Json:
        """Send a request to `path` and return its JSON object, or write the response to `output_file`.

        None values in `query` are omitted. A callable `body` returns new chunks for each attempt. If
        `can_retry`, transient failures are retried with the same idempotency key. Raise `FitwellError`.
        """
        request_headers = {"Idempotency-Key": uuid4().hex} if method == "POST" else {}
        if isinstance(body, dict):
            body, request_headers["Content-Type"] = encode_json(body), "application/json"
        request_headers.update(headers or {})
        parameters = {name: value for name, value in (query or {}).items() if value is not None}
        deadline, delay_seconds = None, 0.25
        while True:
            content = body() if callable(body) else body
            try:
                with self._http.stream(
                    method, path, params=parameters, headers=request_headers, content=content
                ) as response:
                    self.has_received_response = True
                    if (document := _read_response(response, output_file)) is not None:
                        return document
                if method == "DELETE" and response.status_code == 404 and deadline is not None:
                    return {}  # an earlier attempt deleted the resource, and its response was lost
                error, is_transient = self._build_error(response), response.status_code in _TRANSIENT_STATUSES
                with suppress(ValueError):  # the header may also be a date
                    delay_seconds = max(delay_seconds, float(response.headers.get("Retry-After", 0)))
            except httpx.TransportError as transport_error:
                detail = (
                    f"No response from {self.url} ({transport_error}). "
                    "Start `fitwell serve`, or correct the URL."
                )
                # A server that has never responded is more likely a wrong URL than a restart.
                error, is_transient = FitwellError(503, "unreachable", detail), self.has_received_response
            deadline = deadline or time.monotonic() + self._retry_seconds
            if not (is_transient and can_retry) or time.monotonic() + delay_seconds > deadline:
                raise error
            time.sleep(delay_seconds)
            delay_seconds = min(2 * delay_seconds, 4)

    def iter_items(self, path: str, **query: Any) -> Iterator[Json]:
        """Yield the items of the list at `path`, filtered by `query`. Pages are fetched as needed."""
        query = {"limit": _PAGE_SIZE} | query
        while True:
            page = self.send_request("GET", path, query=query)
            yield from page["items"]
            if page["next_cursor"] is None:
                return
            query["cursor"] = page["next_cursor"]

    def _build_error(self, response: httpx.Response) -> FitwellError:
        """Convert the failed `response` to an error, using its problem details document if it has one."""
        status, problem = response.status_code, _parse_json_object(response.content) or {}
        detail = problem.get("detail") or f"{self.url} returned status {status} without a Fitwell response."
        hint = _KEY_SOURCES_HINT if status == 401 else ""
        return FitwellError(status, problem.get("code", "not_fitwell"), f"{detail}{hint}")


def _read_response(response: httpx.Response, output_file: IO[bytes] | None) -> Json | None:
    """Return the JSON object of `response`, or {} if it has no body or was written to `output_file`.

    Return None if the request failed.
    """
    if response.is_success and output_file:
        output_file.seek(0)  # an earlier attempt may have written partial content
        output_file.truncate()
        output_file.writelines(response.iter_bytes())
        return {}
    content = response.read()
    if response.status_code == 204:
        return {}
    return _parse_json_object(content) if response.is_success else None


def _parse_json_object(content: bytes) -> Json | None:
    """Return `content` parsed as a JSON object, or None if it is anything else."""
    with suppress(ValueError):
        document = json.loads(content)
        return document if isinstance(document, dict) else None
    return None

"""Request size, concurrency and timeout limits, and malformed requests, on a real server."""

import re
import signal
import socket
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import pytest

from tests.support.api import assert_problem
from tests.support.programs import wait_until
from tests.support.server import Server
from tests.support.serving import import_linear_model


@pytest.fixture(scope="module")
def limited_server(tmp_path_factory):
    """Yield a server with low limits on concurrency, body size and stall time."""
    server = Server(
        tmp_path_factory.mktemp("limited"), workers=0, max_requests=2, max_request_mb=1, stall_seconds=2
    )
    try:
        yield server.start()
    finally:
        server.close()


def send_raw_request(server, request_bytes):
    """Open a socket to `server`, send the bytes `request_bytes`, and return the socket."""
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    connection.sendall(request_bytes)
    return connection


def send_request_head(server, path, content_length):
    """Send `server` the headers of a POST to `path` that declares `content_length` bytes, but no body.

    The request has `Expect: 100-continue`. Return the open socket.
    """
    request_head = (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: {content_length}"
    )
    return send_raw_request(server, f"{request_head}\r\nAuthorization: Bearer {server.key}\r\n\r\n".encode())


def try_start_request(server):
    """Return a socket whose request occupies a concurrency slot, or None if the server rejected it."""
    connection = send_request_head(server, "/api/v1/jobs/train", 10)
    return connection if connection.recv(100).startswith(b"HTTP/1.1 100") else connection.close()


def test_request_with_content_length_over_limit_returns_413_before_the_body(limited_server):
    with send_request_head(limited_server, "/api/v1/models/any/predict", 2 << 20) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_request_with_chunked_body_over_limit_returns_413(limited_server):
    chunks = (b" " * 65_536 for _ in range(32))
    assert_problem(limited_server.client.post("/jobs/train", content=chunks), 413, "body_too_large", "1 MB")


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        (b"[" * 100 + b"]" * 100, 400, "json_too_deep"),
        (b"[" * 100_000, 400, "malformed_json"),
        (b'{"seed": NaN}', 400, "malformed_json"),
        (b"\xff", 400, "malformed_json"),
        (b'{"dataset": "a\\u0000"}', 422, "null_character"),
        (rb'{"dataset": "a\\\u0000"}', 422, "null_character"),
        (rb'{"dataset": "a\\u0000\"%b\\", "modle": {}}' % (b"[:" * 30_001), 422, "invalid_request"),
        (b"[" * 32 + b"]" * 32, 422, "invalid_request"),
        (b'{"a":[' * 16 + b"[]" + b"]}" * 16, 400, "json_too_deep"),
        (b'{"dataset": "a", "target": "b", "modle": {}}', 422, "invalid_request"),
        (b"{%b}" % b",".join(b'"%d":0' % index for index in range(30_001)), 413, "body_too_large"),
    ],
    ids=[
        "deep",
        "unclosed",
        "nan",
        "not text",
        "null",
        "null after backslash",
        "syntax in string",
        "at depth limit",
        "past depth limit",
        "unknown field",
        "too many keys",
    ],
)
def test_request_with_invalid_json_returns_problem_details(limited_server, body, status, code):
    assert_problem(limited_server.client.post("/jobs/train", content=body), status, code)


def test_request_with_unknown_path_or_method_returns_404_or_405(limited_server):
    assert_problem(limited_server.client.get("/nothing"), 404, "not_found")
    response = limited_server.client.put("/datasets")
    assert_problem(response, 405, "method_not_allowed")
    assert response.headers["Allow"] == "GET, HEAD, POST"


@pytest.mark.parametrize("path", ["/models", "/jobs", "/datasets", "/models/any/export"])
def test_request_with_unknown_query_parameter_returns_422(limited_server, path):
    assert_problem(limited_server.client.get(path, params={"nmae": "a"}), 422, "invalid_request", "nmae")


def test_request_with_oversized_headers_returns_431(limited_server):
    with send_raw_request(limited_server, b"GET / HTTP/1.1\r\nX: " + b"x" * 70_000) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 431")


@pytest.mark.parametrize(
    "template", [b"/healthz HTTP/1.1\r\nX: %b", b"/healthz?%b HTTP/1.1"], ids=["header", "url"]
)
@pytest.mark.parametrize(
    ("head_bytes", "expected_status"), [(65_536, b"200"), (65_537, b"431"), (100_000, b"431")]
)
def test_request_head_in_one_write_is_limited_to_exactly_64_kb(
    limited_server, template, head_bytes, expected_status
):
    template = b"GET " + template + b"\r\nHost: localhost\r\n\r\n"
    with send_raw_request(limited_server, template % (b"x" * (head_bytes - len(template) + 2))) as connection:
        assert connection.recv(100).split()[1] == expected_status


def test_request_with_unterminated_trailer_is_disconnected(limited_server):
    request_head = b"POST /healthz HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX: "
    with send_raw_request(limited_server, request_head) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"x" * (64 << 20))


@pytest.mark.parametrize("request_bytes", [b"\x16\x03\x01", b"CONNECT / HTTP/1.1\r\nHost: localhost\r\n\r\n"])
def test_request_with_tls_handshake_or_connect_method_returns_malformed_http(limited_server, request_bytes):
    with send_raw_request(limited_server, request_bytes) as connection:
        assert b'"code":"malformed_http"' in connection.makefile("rb").read()


def test_server_at_concurrency_limit_returns_503_and_closes_stalled_connections(limited_server):
    with (
        wait_until(lambda: try_start_request(limited_server)) as first_connection,
        wait_until(lambda: try_start_request(limited_server)),
    ):
        response = limited_server.client.get("/datasets")
        assert_problem(response, 503, "overloaded")
        assert response.headers["Retry-After"] == "1"
        assert limited_server.root.get("/healthz").status_code == 200
        assert_problem(limited_server.client.post("/models/none/predict", json={"rows": [{}]}), 404)
        assert first_connection.recv(100) == b""
        wait_until(lambda: limited_server.client.get("/datasets").status_code == 200)


def test_pipelined_requests_receive_responses_in_order(limited_server):
    def format_request(method, path, extra_headers=""):
        """Return the text of an authenticated HTTP/1.1 request without a body."""
        return (
            f"{method} {path} HTTP/1.1\r\nHost: localhost\r\n"
            f"Authorization: Bearer {limited_server.key}\r\n{extra_headers}\r\n"
        )

    requests = [format_request("GET", "/healthz"), format_request("HEAD", "/nothing")]
    requests.append(format_request("GET", "/readyz", "Connection: close\r\n"))
    with send_raw_request(limited_server, "".join(requests).encode()) as connection:
        received_bytes = connection.makefile("rb").read()
    assert re.findall(rb"HTTP/1.1 (\d+)", received_bytes) == [b"200", b"404", b"200"]
    assert received_bytes.endswith(b'"reason":"No worker is running. Start one with `fitwell worker`."}')


def test_request_exceeding_shutdown_timeout_returns_503(start_server):
    server = start_server(workers=0)
    request_head = b"POST /api/v1/datasets HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n"
    request_head += f"Authorization: Bearer {server.key}\r\n".encode()
    with send_raw_request(server, request_head + b"Expect: 100-continue\r\n\r\n") as connection:
        assert connection.recv(999).startswith(b"HTTP/1.1 100")
        server.stop()
        response = connection.makefile("rb").read()
    assert response.startswith(b"HTTP/1.1 503")
    assert b'"code":"stopping"' in response
    assert "Exception in ASGI application" not in server.read_log()


def test_burst_of_small_predictions_over_concurrency_limit_returns_200(limited_server):
    server, body = limited_server, b'{"rows":[{"x":1}]}'
    path = f"/api/v1/models/{import_linear_model(server.client, 'burst', 10)['id']}/predict"
    headers = {"Authorization": f"Bearer {server.key}"}

    def send_burst():
        """Return the statuses of 8 requests that are sent while the server is suspended."""
        with suppress(ConnectionError), ExitStack() as stack:
            connections = [
                stack.enter_context(closing(HTTPConnection("127.0.0.1", server.port, timeout=30)))
                for _ in range(8)
            ]
            for connection in connections:  # also caches the key and the model
                connection.request("POST", path, body, headers)
                connection.getresponse().read()
            server.process.send_signal(signal.SIGSTOP)
            try:
                for connection in connections:
                    connection.request("POST", path, body, headers)
            finally:
                server.process.send_signal(signal.SIGCONT)
            return [connection.getresponse().status for connection in connections]

    # One burst may fail: a request holds its slot during a cache reload, and idle connections time out.
    wait_until(lambda: send_burst() == [200] * 8)

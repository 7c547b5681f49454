"""Upgrade offers, slow downloads and disconnects, on a real server with real clients."""

import json
import socket
import subprocess
import time
from contextlib import closing

import psutil
import pytest

from tests.support.api import RENTALS, assert_problem, run_job, upload_dataset
from tests.support.programs import require_program, wait_until
from tests.support.server import Server
from tests.support.serving import import_linear_model

ROW_COUNT = 800_000


def run_curl(server, path, *options):
    """Run curl with `options` on the API `path` of `server`, and return its stdout. Raise if it fails."""
    command = [require_program("curl"), "-sS", "--fail-with-body", "--noproxy", "*", "--max-time", "60"]
    command += ["--oauth2-bearer", server.key, *map(str, options), f"{server.url}/api/v1{path}"]
    return subprocess.run(command, capture_output=True, check=True).stdout


def format_request_head(server, request_line, *headers):
    """Return the encoded `request_line` and headers: Host, the API key of `server`, and `headers`."""
    lines = [f"{request_line} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {server.key}", *headers]
    return "\r\n".join([*lines, "", ""]).encode()


def open_connection(server, request_bytes):
    """Connect to `server` with a 64 KB receive buffer, send `request_bytes`, and return the socket."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    connection.settimeout(30)
    connection.connect(("127.0.0.1", server.port))
    connection.sendall(request_bytes)
    return connection


def has_connection(server, connection):
    """Return whether the process of `server` still has its end of the client socket `connection` open."""
    sockets = psutil.Process(server.process.pid).net_connections()
    return connection.getsockname() in [tuple(server_socket.raddr) for server_socket in sockets]


@pytest.mark.parametrize(
    "headers",
    [[], ["-H", "Transfer-Encoding: chunked"], ["-H", "Expect: 100-continue"], ["-H", "Connection: close"]],
)
def test_upload_with_h2c_upgrade_header_reads_the_body(server, headers):
    dataset = json.loads(run_curl(server, "/datasets", "--http2", "--data-binary", f"@{RENTALS}", *headers))
    assert dataset["rows"] == len(RENTALS.read_text().splitlines()) - 1


def test_pipelined_requests_with_h2c_upgrade_headers_parse_each_body(server):
    model_id, requests = import_linear_model(server.client, "upgrade-offer", 10)["id"], b""
    for x, connection_header in ((1, "Upgrade"), (2, "Upgrade"), (3, "Upgrade, close")):
        body = b'{"rows":[{"x":%d}]}' % x
        headers = (f"Connection: {connection_header}", "Upgrade: h2c", f"Content-Length: {len(body)}")
        requests += format_request_head(server, f"POST /api/v1/models/{model_id}/predict", *headers) + body
    with open_connection(server, requests) as connection:
        responses = connection.makefile("rb").read().split(b"HTTP/1.1 200")[1:]
    predictions = [json.loads(response.partition(b"\r\n\r\n")[2])["predictions"] for response in responses]
    assert predictions == [[11], [12], [13]]


@pytest.mark.skipif(not hasattr(socket, "MSG_MORE"), reason="needs MSG_MORE, which only Linux has")
def test_prediction_on_half_closed_connection_returns_response(server):
    model_id, body = import_linear_model(server.client, "half-closed", 10)["id"], b'{"rows":[{"x":1}]}'
    head = format_request_head(
        server, f"POST /api/v1/models/{model_id}/predict", f"Content-Length: {len(body)}"
    )

    def send_half_closed_request():
        """Send the request in one packet with the end of the stream, and return the response bytes."""
        with open_connection(server, b"") as connection:
            connection.sendall(head + body, socket.MSG_MORE)
            connection.shutdown(socket.SHUT_WR)
            return connection.makefile("rb").read()

    # The connection closes without a response while the model is not cached.
    assert b'"predictions":[11.0]' in wait_until(send_half_closed_request)


@pytest.fixture(scope="module")
def s3_server(bucket, tmp_path_factory):
    """Yield an S3-backed server with short stall and S3 timeouts.

    It has a dataset named "tall", of `ROW_COUNT` rows, and a linear model named "line".
    """
    directory = tmp_path_factory.mktemp("s3")
    settings = {"storage_url": bucket.url, "stall_seconds": 2, "AWS_TIMEOUT": "3s", **bucket.variables}
    with closing(Server(directory, workers=0, **settings)) as server:
        csv_rows = "".join(f"{index % 9_973 / 9_973:.9f},{index % 7}\n" for index in range(ROW_COUNT))
        upload_dataset(server.start().client, f"x,y\n{csv_rows}", name="tall")
        import_linear_model(server.client, "line", 1 / 3)
        yield server


@pytest.fixture(scope="module")
def job_output(s3_server):
    """Return the API path and the content of a job's output, which spans several chunks."""
    with s3_server.run_worker(AWS_TIMEOUT=None):
        job = run_job(s3_server.client, "predict", model="line", dataset="tall")
    path = f"/jobs/{job['id']}/output"
    content = s3_server.client.get(path).content
    assert len(content) > 10 << 20
    assert content.count(b"\n") == ROW_COUNT + 1
    return path, content


@pytest.mark.parametrize(
    ("range_header", "expected_slice"),
    [
        ("bytes=0-0", slice(1)),
        ("bytes=5-3000000", slice(5, 3_000_001)),
        ("bytes=9000000-", slice(9_000_000, None)),
        ("bytes=9000000-99999999999", slice(9_000_000, None)),
        ("bytes=-10", slice(-10, None)),
        ("bytes=-99999999999", slice(None)),
    ],
)
def test_download_with_range_returns_206_and_requested_bytes(
    s3_server, job_output, range_header, expected_slice
):
    path, content = job_output
    response = s3_server.client.get(path, headers={"Range": range_header})
    offsets = range(len(content))[expected_slice]
    assert response.status_code == 206
    assert response.headers["Content-Range"] == f"bytes {offsets[0]}-{offsets[-1]}/{len(content)}"
    assert response.content == content[expected_slice]


@pytest.mark.parametrize(
    "headers",
    [{"Range": "bytes=5-1"}, {"Range": "bytes=0-1,4-5"}, {"Range": "bytes=0-1", "If-Range": '"other"'}],
)
def test_download_with_inapplicable_range_returns_the_full_file(s3_server, job_output, headers):
    response = s3_server.client.get(job_output[0], headers=headers)
    assert (response.status_code, response.content) == (200, job_output[1])


def test_download_with_range_past_the_end_returns_416(s3_server, job_output):
    path, content = job_output
    response = s3_server.client.get(path, headers={"Range": f"bytes={len(content)}-"})
    assert_problem(response, 416, "range_not_satisfiable")
    assert response.headers["Content-Range"] == f"bytes */{len(content)}"


def test_download_resumed_by_curl_completes_the_file(s3_server, job_output, tmp_path):
    path, content = job_output
    (tmp_path / "part").write_bytes(content[:12_345])
    run_curl(s3_server, path, "-C", "-", "-o", tmp_path / "part")
    assert (tmp_path / "part").read_bytes() == content


def test_slow_download_lasting_longer_than_s3_and_stall_timeouts_completes(s3_server, job_output):
    path, content = job_output
    request_head = format_request_head(s3_server, f"GET /api/v1{path}", "Connection: close")
    with open_connection(s3_server, request_head) as connection, connection.makefile("rb") as file:
        received_bytes = b""
        for _ in range(20):
            received_bytes += file.read(1 << 16)
            time.sleep(0.25)
        assert (received_bytes + file.read()).partition(b"\r\n\r\n")[2] == content


def test_connection_with_unread_response_is_closed_after_stall_timeout(s3_server, job_output):
    download_request = format_request_head(s3_server, f"GET /api/v1{job_output[0]}")
    # The server has already called `close` on this connection, which waits for the unsent data.
    body = json.dumps({"columns": {"x": [1] * 200_000}}).encode()
    headers = ("Connection: close", f"Content-Length: {len(body)}")
    prediction_request = format_request_head(s3_server, "POST /api/v1/models/line/predict", *headers) + body
    with (
        open_connection(s3_server, download_request) as download_connection,
        open_connection(s3_server, prediction_request) as prediction_connection,
    ):
        for connection in (download_connection, prediction_connection):
            assert connection.recv(12) == b"HTTP/1.1 200"
        wait_until(
            lambda: (
                not has_connection(s3_server, download_connection)
                and not has_connection(s3_server, prediction_connection)
            ),
            20,
        )


def test_evaluation_after_client_disconnect_is_logged_with_status_499(s3_server):
    body = b'{"dataset": "tall"}' + b" " * 100_000  # enough to make uvicorn pause reading
    request_head = format_request_head(
        s3_server, "POST /api/v1/models/line/evaluate?by=x", f"Content-Length: {len(body)}"
    )
    with open_connection(s3_server, request_head + body):
        s3_server.root.get("/healthz")
    log_line = wait_until(
        lambda: [line for line in s3_server.read_log().splitlines() if "/evaluate" in line]
    )[0]
    assert json.loads(log_line)["status"] == 499

"""The server behind a real nginx, with default and documented configurations."""

import re
from contextlib import ExitStack

import httpx
import pytest

from tests.support.api import WAIT_HEADERS, assert_problem, upload_dataset
from tests.support.nginx import read_documented_location, run_nginx
from tests.support.programs import allocate_port


@pytest.fixture
def start_nginx(tmp_path):
    """Yield a function that starts nginx on `port` with the `location` blocks. Teardown stops nginx."""
    with ExitStack() as stack:
        yield lambda port, location: stack.enter_context(run_nginx(tmp_path, port, location))


def test_default_server_behind_http_1_1_proxy_without_key_returns_401(server, start_nginx):
    port = allocate_port()
    # The default of nginx 1.29.7 and later, which also sends no Connection header.
    keepalive_directives = 'proxy_http_version 1.1; proxy_set_header Connection "";'
    start_nginx(
        port,
        f"location / {{ proxy_pass {server.url}; proxy_http_version 1.1; }}"
        f"location /keepalive/ {{ proxy_pass {server.url}/; {keepalive_directives} }}",
    )
    for prefix in ("", "/keepalive"):
        with httpx.Client(base_url=f"http://127.0.0.1:{port}{prefix}/api/v1", trust_env=False) as client:
            assert_problem(client.get("/datasets"), 401, "key_required")
            assert_problem(client.post("/datasets", content="x,y\n1,2\n"), 401, "key_required")
            assert client.get("/datasets", headers=server.auth_headers).status_code == 200


def test_no_auth_server_behind_http_1_0_proxy_without_forwarding_headers_returns_403(
    start_server, start_nginx
):
    server, port = start_server(workers=0, no_auth=True), allocate_port()
    start_nginx(port, f"location / {{ proxy_pass {server.url}; proxy_http_version 1.0; }}")
    response = httpx.get(f"http://127.0.0.1:{port}/api/v1/datasets", trust_env=False)
    assert_problem(response, 403, "forwarded_request")


def test_server_behind_path_prefix_serves_docs_long_polls_and_events(start_server, start_nginx):
    port = allocate_port()
    origin = f"http://127.0.0.1:{port}"
    server = start_server(public_url=f"{origin}/fitwell")
    key = server.run_cli("keys", "create", "--scope", "write").stdout.strip()
    start_nginx(port, read_documented_location(server.port))

    headers = {"Authorization": f"Bearer {key}"}
    with httpx.Client(
        base_url=f"{origin}/fitwell/api/v1", headers=headers, timeout=120, trust_env=False
    ) as client:
        page = client.get(f"{origin}/fitwell/docs").text
        linked_paths = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", page)
        assert len(linked_paths) >= 3
        for linked_path in linked_paths:
            assert client.get(origin + linked_path).status_code == 200, linked_path
        assert client.get(f"{origin}/fitwell/openapi.json").json()["servers"] == [{"url": "/fitwell"}]

        spec = {"dataset": upload_dataset(client)["id"], "target": "count"}
        submit_response = client.post("/jobs/train", json=spec)
        job_url = httpx.URL(origin).join(submit_response.headers["Location"])
        with client.stream("GET", f"{job_url}/events") as events:
            assert events.headers["content-type"].startswith("text/event-stream")
            assert any("succeeded" in line for line in events.iter_lines())
        assert client.post("/jobs/train", json=spec, headers=WAIT_HEADERS).json()["status"] == "succeeded"

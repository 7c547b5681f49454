"""Fitwell, Postgres and peer servers for benchmarks, their memory use, and a low-overhead HTTP client."""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import psutil

from tests.support.postgres import Postgres
from tests.support.programs import allocate_port, is_listening, wait_until
from tests.support.server import ROOT, Server

_MAX_IDLE_SECONDS = 60  # less than the server's keep-alive timeout


@contextmanager
def create_temporary_server(no_auth=True, **settings):
    """Yield an unstarted server with the default job niceness, in a temporary directory.

    A benchmark that creates keys must pass `no_auth=False`.
    """
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(Server(Path(directory), job_nice=None, no_auth=no_auth, **settings)) as server,
    ):
        yield server


@contextmanager
def run_temporary_postgres():
    """Yield a running Postgres server, and remove it afterwards."""
    postgres = Postgres()
    try:
        yield postgres
    finally:
        postgres.remove()


@contextmanager
def run_peer_server(module, *arguments):
    """Run `module` with `arguments` followed by a free port. Yield its process and port, then kill it."""
    port = allocate_port()
    with subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments), str(port)], cwd=ROOT
    ) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_listening(port))
            yield process, port
        finally:
            process.kill()


def measure_peak_rss(list_processes, workload):
    """Run `workload`. Return the peak total RSS in bytes of `list_processes()`, and the seconds it took.

    The processes are listed and sampled every 5 ms.
    """
    start_time, peak_rss_bytes = time.perf_counter(), 0
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(workload)
        while not future.done():
            with suppress(psutil.NoSuchProcess):
                rss_bytes = sum(process.memory_info().rss for process in list_processes())
                peak_rss_bytes = max(peak_rss_bytes, rss_bytes)
            time.sleep(0.005)
        future.result()
    return peak_rss_bytes, time.perf_counter() - start_time


def create_http_caller(port, headers=()):
    """Return a function that sends an HTTP request with `headers` to `port`, returning the response body.

    It uses `http.client`, because httpx's overhead exceeds the latency of many requests.
    """
    connection = HTTPConnection("127.0.0.1", port)
    last_used_at = time.monotonic()

    def send_request(path, body=None, media_type="application/json", method=None, **extra_headers):
        """Send `body` to `path`, assert a status below 300, and return the response body."""
        nonlocal last_used_at
        if time.monotonic() - last_used_at > _MAX_IDLE_SECONDS:
            connection.close()  # the next request reconnects
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, body, {"Content-Type": media_type, **dict(headers), **extra_headers})
        response = connection.getresponse()
        content, last_used_at = response.read(), time.monotonic()
        assert response.status < 300, (path, content[:500])
        return content

    return send_request

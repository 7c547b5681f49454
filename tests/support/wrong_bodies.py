"""Large bodies of the wrong shape, sent to every operation of a server's OpenAPI document."""

import random
import re
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import psutil

from tests.support.api import upload_dataset
from tests.support.serving import import_linear_model

MAX_API_MEGABYTES = 350
_BODY_BYTES = 10_000_000
# Routes with a JSON document reject a 10 MB body by size, so they also receive the largest parsed size.
_DOCUMENT_BYTES = 1_000_000
_MEMORY_LIMIT_BYTES = 1 << 30
_TIMEOUT_SECONDS = 60
_TABLE_SHAPES = ("rows", "CSV", "tensors with wrong items")


@dataclass(frozen=True)
class Outcome:
    """The response status and the latency of one body."""

    operation: str
    declares_body: bool
    shape: str
    status: int
    seconds: float

    @property
    def is_valid_upload(self):
        """Whether the request sent a table to `POST /api/v1/datasets`, for which a table is a valid body."""
        return self.operation == "POST /api/v1/datasets" and self.shape.startswith(_TABLE_SHAPES)


def generate_bodies(size_bytes):
    """Return request bodies of about `size_bytes` each, keyed by a description of their structure.

    Some begin like a valid request.
    """

    def repeat_element(prefix, element, suffix):
        """Return about `size_bytes` of comma-separated copies of `element` between `prefix` and `suffix`."""
        return prefix + b",".join([element] * (size_bytes // (len(element) + 1))) + suffix

    model_prefix = b'{"format":"fitwell.model","version":1,'
    keys = b",".join(b'"%07d":0' % index for index in range(size_bytes // 12))
    bodies = {
        "rows": repeat_element(b'{"rows":[', b'{"a":1,"b":"c"}', b"]}"),
        "array of numbers": repeat_element(b"[", b"0", b"]"),
        "many keys": b"{%b}" % keys,
        "long string": b'{"dataset":"%b"}' % (b"a" * size_bytes),
        "open brackets": b"[" * size_bytes,
        "CSV": b"a,b\n" + b"1,2\n" * (size_bytes // 4),
        "random bytes": random.Random(0).randbytes(size_bytes),
        "spec with wrong items": repeat_element(b'{"dataset":"table","target":"y","features":[', b"0", b"]}"),
        "tensors with wrong items": repeat_element(b'{"inputs":[', b'{"a":0}', b"]}"),
        "model with wrong items": repeat_element(model_prefix + b'"encoder":{"inputs":[', b'{"a":0}', b"]}}"),
        "model with many keys": model_prefix + keys + b"}",
        "nested array": repeat_element(b"[[", b"0", b"]]"),
        "wrong columns": repeat_element(b'{"columns":{"b":[0],"a":[', b"0.123456789", b"]}}"),
    }
    return {f"{shape}, {size_bytes // 10**6} MB": body for shape, body in bodies.items()}


def get_peak_rss_megabytes(server):
    """Return the peak resident set size of `server`'s API process, in MiB. Linux only."""
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) / 1024


@contextmanager
def enforce_memory_limit(server):
    """Kill the API process if it exceeds `_MEMORY_LIMIT_BYTES` during the block."""
    process, stop_event = psutil.Process(server.process.pid), threading.Event()

    def monitor_memory():
        """Poll the API's resident set size until `stop_event` is set. Kill it above `_MEMORY_LIMIT_BYTES`."""
        while not stop_event.wait(0.05):
            if process.memory_info().rss > _MEMORY_LIMIT_BYTES:
                server.kill()
                return

    threading.Thread(target=monitor_memory).start()
    try:
        yield
    finally:
        stop_event.set()


def _prepare_resources(client):
    """Create a dataset, a model and a cancelled job through `client`, and return path parameters by name.

    A large prediction and a chart request also start the process pools.
    """
    upload_dataset(client, "x,y\n1,2\n2,3\n3,5\n", name="table")
    import_linear_model(client, "line", 0)
    job = client.post("/jobs/predict", json={"model": "line", "dataset": "table"}).raise_for_status().json()
    client.post(f"/jobs/{job['id']}/cancel").raise_for_status()  # an ended job's event stream is finite
    client.post("/models/line/predict", json={"columns": {"x": [1] * 200_000}}).raise_for_status()
    client.get("/datasets/table/plots/scatter").raise_for_status()
    return {"name": "line", "alias": "live", "version": 1, "job_id": job["id"], "kind": "scatter"}


def send_wrong_bodies(server, max_ignored_shapes=None):
    """Send each large invalid body to each operation of `server`, and yield each request's `Outcome`.

    A memory limit and a timeout apply. An operation that declares no body receives only the first
    `max_ignored_shapes` bodies, or all of them if that is None.
    """
    parameters = _prepare_resources(server.client)
    large_bodies, documents = generate_bodies(_BODY_BYTES), generate_bodies(_DOCUMENT_BYTES)
    paths = server.root.get("/openapi.json").json()["paths"]
    operations = [(method.upper(), path) for path, methods in paths.items() for method in methods]
    with enforce_memory_limit(server):
        for method, path in sorted(operations, key=lambda operation: operation[0] == "DELETE"):
            url = path.format(**parameters, ref="table" if "/datasets" in path else "line")
            media_types = paths[path][method.lower()].get("requestBody", {}).get("content", {})
            send_body = partial(_send_body, server, method, path, url, bool(media_types))
            bodies = list(large_bodies.items())[: None if media_types else max_ignored_shapes]
            outcomes = []
            for shape, body in bodies:
                outcomes.append(send_body(shape, body, "application/json"))
                yield outcomes[-1]
            if all(outcome.status == 413 for outcome in outcomes):
                for shape, body in list(documents.items()):
                    yield (outcome := send_body(shape, body, "application/json"))
                    # The middleware sends these before routing, so other operations would repeat them.
                    if outcome.status in (400, 413):
                        del documents[shape]
            if {"application/json", "text/csv"} <= media_types.keys():
                yield from (send_body(f"{shape}, as text/csv", body, "text/csv") for shape, body in bodies)


def _send_body(server, method, path, url, declares_body, shape, body, media_type):
    """Send `body` with `method` and `media_type` to `url` on a new connection, and return the `Outcome`.

    The route template `path`, `declares_body` and the body's description `shape` only label the outcome.
    """
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=_TIMEOUT_SECONDS)) as connection:
        start_time = time.perf_counter()
        connection.request(method, url, body, {"Content-Type": media_type, **server.auth_headers})
        response = connection.getresponse()
        response.read()
        seconds = time.perf_counter() - start_time
    return Outcome(f"{method} {path}", declares_body, shape, response.status, seconds)

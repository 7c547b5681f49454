"""Benchmarks with faulty clients: large bodies with an invalid structure, stalls and disconnects."""

import itertools
import json
import multiprocessing
import random
import socket
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import numpy as np

from benchmarks.harness import Measurement, register_benchmark
from benchmarks.servers import create_http_caller, create_temporary_server
from tests.support.api import RENTALS, run_job, train_model, upload_dataset
from tests.support.serving import import_linear_model
from tests.support.wrong_bodies import (
    MAX_API_MEGABYTES,
    enforce_memory_limit,
    generate_bodies,
    get_peak_rss_megabytes,
    send_wrong_bodies,
)

_LOAD_SECONDS = 30
_IDLE_SECONDS = 10
_DRAIN_SECONDS = 120
_STALL_SECONDS = 3
_PROBE_INTERVAL_SECONDS = 0.005
_PREDICT_PATH = "/api/v1/models/demand/predict"
_ONE_ROW = json.dumps({"rows": [{"temp": 20}]})
_TRAINING_SPEC = {"dataset": "rentals", "target": "count", "features": ["temp"]}


@register_benchmark("robustness: wrong bodies", is_slow=True)
def benchmark_invalid_bodies():
    """Send each invalid request body to every operation, after the process pools have started.

    Yield the count of 5xx responses, the slowest requests' durations and the API process's peak memory.
    """
    with create_temporary_server(workers=0) as server:
        outcomes = list(send_wrong_bodies(server.start()))
        peak_megabytes = get_peak_rss_megabytes(server)
    errors = [outcome for outcome in outcomes if outcome.status >= 500]
    yield Measurement(
        "5xx responses", len(errors), "", max_value=0, note=f"of {len(outcomes)} {errors[:3] or ''}"
    )
    outcomes.sort(key=lambda outcome: -outcome.seconds)
    for outcome in outcomes:
        if outcome.is_valid_upload:
            yield Measurement(f"upload of a valid table: {outcome.shape}", outcome.seconds, "s")
    for rank, outcome in enumerate(outcome for outcome in outcomes if not outcome.is_valid_upload):
        if rank < 3 or outcome.seconds > 1:
            workload = f"{outcome.operation}, {outcome.shape}"
            yield Measurement(workload, outcome.seconds, "s", max_value=1, note=f"status {outcome.status}")
    yield Measurement("peak memory of the API process", peak_megabytes, "MB", max_value=MAX_API_MEGABYTES)


class _Clients:
    """The actions of the mixed workload. Each sends one request, or a few that depend on each other."""

    def __init__(self, port, output_path):
        """Prepare request bodies for the server on `port`. `output_path` is a batch job's output URL path."""
        self._port, self._output_path = port, output_path
        self._small_csv, self._large_csv = RENTALS.read_bytes(), _generate_csv(400_000)
        self._invalid_bodies = list(generate_bodies(6_000_000).values())
        self.statuses, self.job_ids = [], []

    def send_request(self, method, path, body=None):
        """Send a request on a new connection, record its status, and return its JSON body if it succeeded."""
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=_DRAIN_SECONDS)) as connection:
            connection.request(method, path, body)
            response = connection.getresponse()
            content = response.read()
        self.statuses.append(response.status)
        return json.loads(content) if response.status < 300 and content else None

    def open_raw_request(self, request_line, content_length=0, body=b""):
        """Open a socket, send `request_line`, a `content_length` header and `body`, and return the socket.

        `body` may be shorter than `content_length`.
        """
        connection = socket.create_connection(("127.0.0.1", self._port), _DRAIN_SECONDS)
        request_head = (
            f"{request_line} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {content_length}\r\n\r\n"
        )
        connection.sendall(request_head.encode() + body)
        return connection

    def predict_rows(self, rng):
        """Request predictions for 1 row or, with probability 0.25, for 100 rows."""
        rows = [{"temp": rng.uniform(5, 30)} for _ in range(rng.choice([1, 1, 1, 100]))]
        self.send_request("POST", _PREDICT_PATH, json.dumps({"rows": rows}))

    def get_random_resource(self, rng):
        """GET a randomly selected list, model or page of dataset rows."""
        paths = ["datasets", "jobs", "models", "models/demand", "datasets/rentals/rows"]
        self.send_request("GET", f"/api/v1/{rng.choice(paths)}")

    def upload_and_delete_dataset(self, rng):
        """Upload the small CSV file, then delete the dataset."""
        if dataset := self.send_request("POST", "/api/v1/datasets", self._small_csv):
            self.send_request("DELETE", f"/api/v1/datasets/{dataset['id']}")

    def submit_job(self, rng):
        """Submit a training job, and append its id to `job_ids`."""
        if job := self.send_request("POST", "/api/v1/jobs/train", json.dumps(_TRAINING_SPEC)):
            self.job_ids.append(job["id"])

    def evaluate_model(self, rng):
        """Evaluate the model `demand` on the dataset `rentals`."""
        self.send_request("POST", "/api/v1/models/demand/evaluate", '{"dataset": "rentals"}')

    def stall_upload(self, rng):
        """Send the first 100 kB of a 50 MB upload, then sleep past the server's stall timeout."""
        with self.open_raw_request("POST /api/v1/datasets", 50_000_000, self._large_csv[:100_000]):
            time.sleep(2 * _STALL_SECONDS)

    def stall_download(self, rng):
        """Request a batch job's output, then sleep past the server's stall timeout without reading it."""
        with self.open_raw_request(f"GET {self._output_path}"):
            time.sleep(2 * _STALL_SECONDS)

    def abort_upload(self, rng):
        """Send half or all of the large CSV file, then disconnect without reading the response."""
        sent_bytes = rng.choice([len(self._large_csv) // 2, len(self._large_csv)])
        with self.open_raw_request(
            "POST /api/v1/datasets", len(self._large_csv), self._large_csv[:sent_bytes]
        ):
            time.sleep(0.05)

    def abort_evaluation(self, rng):
        """Request an evaluation, then disconnect after 10 ms without reading the response."""
        body = b'{"dataset": "tall"}'
        with self.open_raw_request("POST /api/v1/models/line/evaluate?by=x", len(body), body):
            time.sleep(0.01)

    def send_invalid_body(self, rng):
        """POST a large body with an invalid structure to a randomly selected route."""
        path = rng.choice(
            ["/api/v1/models/import", "/api/v1/jobs/train", _PREDICT_PATH, "/v2/models/line/infer"]
        )
        self.send_request("POST", path, rng.choice(self._invalid_bodies))


# Action: the number of clients that repeat it, and their mean pause in seconds. The last five are faulty.
_WORKLOAD = {
    _Clients.predict_rows: (30, 0.2),
    _Clients.get_random_resource: (8, 1),
    _Clients.upload_and_delete_dataset: (3, 2),
    _Clients.submit_job: (2, 2),
    _Clients.evaluate_model: (2, 2),
    _Clients.stall_upload: (1, 1),
    _Clients.stall_download: (1, 1),
    _Clients.abort_upload: (1, 2),
    _Clients.abort_evaluation: (1, 2),
    _Clients.send_invalid_body: (1, 1),
}


def _generate_csv(row_count):
    """Return the bytes of a CSV file with `row_count` rows of the numeric columns `x` and `y`."""
    return b"x,y\n" + b"".join(
        b"%.9f,%d\n" % (index % 9_973 / 9_973, index % 7) for index in range(row_count)
    )


def _run_clients(clients, seconds):
    """Repeat the actions of `clients` for `seconds`, with the thread counts and delays in `_WORKLOAD`."""
    deadline = time.monotonic() + seconds

    def repeat_action(seed, action):
        """Call `action` until `deadline`, with random delays generated from `seed`."""
        rng, mean_delay_seconds = random.Random(seed), _WORKLOAD[action][1]
        while time.monotonic() < deadline:
            time.sleep(rng.uniform(0, 2 * mean_delay_seconds))
            action(clients, rng)

    actions = [action for action, (client_count, _) in _WORKLOAD.items() for _ in range(client_count)]
    with ThreadPoolExecutor(len(actions)) as executor:
        list(executor.map(repeat_action, itertools.count(), actions))


def _measure_p99_seconds(port, seconds):
    """Return the 99th percentile latency of one-row predictions, sent one at a time for `seconds`."""
    send_request, latencies, deadline = create_http_caller(port), [], time.monotonic() + seconds
    while time.monotonic() < deadline:
        start_time = time.perf_counter()
        send_request(_PREDICT_PATH, _ONE_ROW)
        latencies.append(time.perf_counter() - start_time)
        time.sleep(_PROBE_INTERVAL_SECONDS)
    return np.quantile(latencies, 0.99)


def _count_unsuccessful_jobs(client, job_ids):
    """Return how many of `job_ids` have not succeeded within `_DRAIN_SECONDS`."""
    deadline = time.monotonic() + _DRAIN_SECONDS
    unsuccessful_count = 0
    for job_id in job_ids:
        headers = {"Prefer": f"wait={max(deadline - time.monotonic(), 0):.1f}"}
        unsuccessful_count += client.get(f"/jobs/{job_id}", headers=headers).json()["status"] != "succeeded"
    return unsuccessful_count


def _count_server_errors(server):
    """Return the count of 5xx responses from `server`'s metrics, including those that no client read."""
    lines = server.root.get("/metrics").text.splitlines()
    counters = [line for line in lines if line.startswith("fitwell_requests_total{")]
    assert counters
    return sum(float(line.split()[-1]) for line in counters if 'status="5' in line)


@register_benchmark("robustness: mixed clients", is_slow=True)
def benchmark_mixed_clients():
    """Measure 5xx responses, unfinished jobs, prediction p99 and memory under 50 concurrent clients.

    Five of them stall, disconnect or send invalid bodies. A separate process times predictions, to avoid the
    GIL.
    """
    with (
        create_temporary_server(stall_seconds=_STALL_SECONDS) as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as probe_executor,
        enforce_memory_limit(server.start()),
    ):
        upload_dataset(server.client, name="rentals")
        upload_dataset(server.client, _generate_csv(600_000), name="tall")
        train_model(server.client, **_TRAINING_SPEC, name="demand")
        import_linear_model(server.client, "line", 1 / 3)
        batch_job = run_job(server.client, "predict", model="line", dataset="tall")
        clients = _Clients(server.port, f"/api/v1/jobs/{batch_job['id']}/output")
        idle_p99 = probe_executor.submit(_measure_p99_seconds, server.port, _IDLE_SECONDS).result()
        p99_future = probe_executor.submit(_measure_p99_seconds, server.port, _LOAD_SECONDS)
        _run_clients(clients, _LOAD_SECONDS)
        loaded_p99 = p99_future.result()
        unsuccessful_count = _count_unsuccessful_jobs(server.client, clients.job_ids)
        error_count, peak_megabytes = _count_server_errors(server), get_peak_rss_megabytes(server)
    assert clients.job_ids
    status_counts = dict(sorted(Counter(clients.statuses).items()))
    yield Measurement("5xx responses", error_count, "", max_value=0, note=f"clients read {status_counts}")
    yield Measurement("lost jobs", unsuccessful_count, "", max_value=0, note=f"of {len(clients.job_ids)}")
    note = f"{1_000 * loaded_p99:.2f} ms under load, {1_000 * idle_p99:.2f} ms idle"
    yield Measurement("one-row p99 relative to idle", loaded_p99 / idle_p99, "×", max_value=5, note=note)
    yield Measurement("peak memory of the API process", peak_megabytes, "MB")

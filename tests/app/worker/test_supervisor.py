"""Job limits and crashes. The supervisor runs in the test process, with a real child process and API."""

import io
from contextlib import closing, contextmanager

import numpy as np
import polars as pl
import psutil
import pytest

from app.core.resources import open_resources
from app.core.settings import Settings
from app.worker.supervisor import start_workers
from tests.app.jobs.test_routes import LONG_RUNNING_SPEC
from tests.support.api import assert_problem, run_job, train_model, upload_dataset, wait_for_job
from tests.support.programs import wait_until
from tests.support.server import Server


@pytest.fixture(scope="module")
def api_server(tmp_path_factory):
    """Yield a server with no workers, a queue limit of two jobs and the `rentals` dataset."""
    with closing(
        Server(tmp_path_factory.mktemp("api"), workers=0, max_queued_jobs=2, use_fork_server=False)
    ) as server:
        upload_dataset(server.start().client, name="rentals")
        yield server


@contextmanager
def run_worker(server, **settings):
    """Run a worker with `settings` in this process, on the database of `server`, until the block exits."""
    resources = open_resources(Settings(data_dir=server.data_dir, job_nice=0, **settings))
    with closing(resources.database), start_workers(resources, 1):
        yield


def submit_long_job(server, **headers):
    """Submit a long-running training job with `headers`, and return the response."""
    body = {"dataset": "rentals", "target": "count", **LONG_RUNNING_SPEC}
    return server.client.post("/jobs/train", json=body, headers=headers)


def get_status_and_attempt(server, job):
    """Return the current `status` and `attempt` of `job`."""
    job = server.client.get(f"/jobs/{job['id']}").json()
    return job["status"], job["attempt"]


def get_job_process(parent_pid):
    """Return the only job process that is a child of `parent_pid`, or of this process if it is None."""
    (child,) = [
        process
        for process in psutil.Process(parent_pid).children()
        if "app.worker.bootstrap" in process.cmdline()
    ]
    return child


def test_submit_with_full_queue_returns_429_except_for_idempotent_retries(api_server):
    idempotency_headers = {"Idempotency-Key": "first"}
    first_job, second_job = (
        submit_long_job(api_server, **idempotency_headers).json(),
        submit_long_job(api_server).json(),
    )
    response = submit_long_job(api_server)
    assert_problem(response, 429, "queue_full")
    assert int(response.headers["Retry-After"]) > 0
    assert submit_long_job(api_server, **idempotency_headers).json()["id"] == first_job["id"]
    api_server.client.post(f"/jobs/{first_job['id']}/cancel")
    for job in (second_job, submit_long_job(api_server).raise_for_status().json()):
        api_server.client.post(f"/jobs/{job['id']}/cancel")


@pytest.mark.slow
def test_job_with_repeated_process_crashes_fails_after_three_attempts(api_server):
    job = submit_long_job(api_server).json()
    with run_worker(api_server, lease_seconds=0.5):
        for attempt, inject_fault in enumerate(
            [psutil.Process.kill, psutil.Process.suspend, psutil.Process.kill], 1
        ):
            wait_until(
                lambda attempt=attempt: get_status_and_attempt(api_server, job) == ("running", attempt)
            )
            inject_fault(get_job_process(None))
        job = wait_for_job(api_server.client, job)
    assert (job["status"], job["attempt"], job["error"]["code"]) == ("failed", 3, "worker_crashed")
    assert "signal 9" in job["error"]["detail"]


@pytest.mark.slow
def test_job_after_worker_sigterm_is_requeued_then_fails_at_time_limit(api_server):
    job = submit_long_job(api_server).json()
    process = api_server.spawn("worker")
    wait_until(lambda: get_status_and_attempt(api_server, job) == ("running", 1))
    child = get_job_process(process.pid)
    process.terminate()
    assert process.wait(60) == 0
    assert not child.is_running()
    assert get_status_and_attempt(api_server, job) == ("queued", 0)
    with run_worker(api_server, job_seconds=0.2):
        job = wait_for_job(api_server.client, job)
    assert (job["status"], job["attempt"], job["error"]["code"]) == ("failed", 1, "time_limit")
    assert "FITWELL_JOB_SECONDS" in job["error"]["detail"]


def test_dataset_read_with_corrupt_file_returns_503(api_server):
    dataset_id = upload_dataset(api_server.client)["id"]
    max((api_server.data_dir / "store").rglob("*.parquet")).write_text("Not what was stored.")
    for endpoint in ("rows", "profile"):
        assert_problem(
            api_server.client.get(f"/datasets/{dataset_id}/{endpoint}"), 503, "storage_unavailable", "corrupt"
        )


@pytest.mark.slow
def test_job_over_memory_limit_fails_and_job_with_unused_identifier_column_succeeds(api_server):
    """A tree, grouping by the identifier column, and 1,770 interactions each exceed a 100 MB limit."""
    frame = pl.select(n=pl.int_range(600_000))
    frame = frame.select(customer=pl.format("customer-{}", "n"), x=pl.col("n") % 3, y=pl.col("n") % 7)
    frame.write_parquet(file := io.BytesIO())
    large_dataset_id = upload_dataset(api_server.client, file.getvalue())["id"]
    feature_names = [f"x{index}" for index in range(60)]
    matrix = np.random.default_rng(0).normal(size=(10_000, 61)).round(2)
    csv_text = "\n".join(",".join(map(str, row)) for row in [[*feature_names, "y"], *matrix])
    interaction_pairs = [
        [first_name, second_name]
        for first_name in feature_names
        for second_name in feature_names
        if first_name < second_name
    ]
    with run_worker(api_server, job_memory_mb=100):
        oversized_job = run_job(
            api_server.client, "train", dataset=large_dataset_id, target="y", model={"kind": "tree"}
        )
        grouped_job = run_job(
            api_server.client, "train", dataset=large_dataset_id, target="y", validation={"group": "customer"}
        )
        assert "identifier_column" in [
            diagnostic["code"]
            for diagnostic in train_model(api_server.client, large_dataset_id, "y")["diagnostics"]
        ]
        interactions_job = run_job(
            api_server.client,
            "train",
            dataset=upload_dataset(api_server.client, csv_text)["id"],
            target="y",
            interactions=interaction_pairs,
        )
    for job, expected_text in (
        (oversized_job, "needs about"),
        (grouped_job, "'customer'"),
        (interactions_job, "ran out of memory"),
    ):
        assert (job["status"], job["attempt"], job["error"]["code"]) == ("failed", 1, "memory_limit")
        assert expected_text in job["error"]["detail"]

"""Fault injection: each accepted job must produce exactly one correct model or a reported failure."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import psutil
from sqlalchemy import text

from app.core.database import Database
from tests.support.api import train_model, upload_dataset
from tests.support.programs import wait_until
from tests.support.server import Server

LEASE_SECONDS = 1.0
PROCESS_FAULTS = ("kill worker", "pause worker", "kill child", "pause child", "kill API", "pause API")
DATABASE_FAULTS = ("restart Postgres", "crash Postgres")
_SEED_COUNT = 3
_PAUSE_SECONDS = 2.5 * LEASE_SECONDS


def _build_spec(job_index, epoch_count):
    """Return a spec for `epoch_count` epochs of SGD, with the seed `job_index` modulo `_SEED_COUNT`."""
    solver = {"kind": "sgd", "max_epochs": epoch_count, "tol": 0, "learning_rate": 0.001}
    return {"model": {"solver": solver}, "validation": {"kind": "none"}, "seed": job_index % _SEED_COUNT}


class Fleet:
    """An API process and two workers, with methods to inject faults. It uses SQLite if `postgres` is None."""

    def __init__(self, directory, postgres, seed):
        """Configure a server in `directory`, on SQLite if `postgres` is None. `seed` seeds the faults."""
        url = postgres.create_database() if postgres else f"sqlite:///{directory / 'fitwell.db'}"
        self.server = Server(
            directory, use_fork_server=False, database_url=url, workers=0, lease_seconds=LEASE_SECONDS
        )
        self.database = Database(url)
        self._postgres = postgres
        self._rng = random.Random(seed)

    def start(self):
        """Start the workers and the API."""
        self._workers = [self.server.spawn("worker") for _ in range(2)]
        self.server.start()

    def close(self):
        """Kill all processes and close the database."""
        self.server.close()
        self.database.close()

    def request_with_retry(self, method, path, **options):
        """Send a `method` request to `path` with the httpx `options`, and return the JSON response body.

        Retry on transport errors and 503, and raise `httpx.HTTPStatusError` for any other error status.
        """

        def try_request():
            """Send the request once. Return the response, or a false value on a transport error or 503.

            Raise `httpx.HTTPStatusError` for any other error status.
            """
            with suppress(httpx.TransportError):
                response = self.server.client.request(method, path, **options)
                return response.status_code != 503 and response.raise_for_status()

        return wait_until(try_request).json()

    def run_query(self, sql):
        """Execute `sql` on the database and return all rows."""
        with self.database.begin_read() as session:
            return session.execute(text(sql)).all()

    def count_jobs(self, *statuses):
        """Return the number of jobs that have any of `statuses`."""
        counts_by_status = dict(self.run_query("SELECT status, count(*) FROM jobs GROUP BY status"))
        return sum(counts_by_status.get(status, 0) for status in statuses)

    def inject_fault(self, fault):
        """Apply `fault`, one of `PROCESS_FAULTS` or `DATABASE_FAULTS`, then resume or restart its target."""
        action, target = fault.split()
        if target == "Postgres":
            self._postgres.stop(simulate_crash=action == "crash")
            time.sleep(self._rng.uniform(0, _PAUSE_SECONDS))
            self._postgres.start()
            return
        worker_index = self._rng.randrange(len(self._workers))
        process = psutil.Process(
            (self.server.process if target == "API" else self._workers[worker_index]).pid
        )
        if target == "child":
            process = wait_until(process.children)[0]
        # A worker may kill its child first, if the child is unresponsive or its job was reassigned.
        with suppress(psutil.NoSuchProcess):
            if action == "kill":
                process.kill()
            else:
                process.suspend()
                try:
                    time.sleep(_PAUSE_SECONDS)
                finally:
                    process.resume()
        if fault == "kill API":
            self.server.process.wait()
            self.server.start()
        elif fault == "kill worker":
            self._workers[worker_index].wait()
            self._workers[worker_index] = self.server.spawn("worker")


def run_under_faults(directory, postgres, *, job_count, faults, epoch_count, seed=0):
    """Run `job_count` training jobs while injecting `faults` at even intervals, and verify each result.

    Each job runs `epoch_count` SGD epochs on a server in `directory`, which uses SQLite if `postgres` is
    None. Return the counts of jobs, final statuses and reruns.
    """
    with closing(Fleet(directory, postgres, seed)) as fleet, ThreadPoolExecutor(1) as executor:
        fleet.start()
        dataset_id = upload_dataset(fleet.server.client)["id"]
        baseline_results = [
            train_model(fleet.server.client, dataset_id, "count", **_build_spec(seed_index, epoch_count))
            for seed_index in range(_SEED_COUNT)
        ]

        def submit_job(job_index):
            """Submit training job `job_index` idempotently and return its id."""
            body = {
                "dataset": dataset_id,
                "target": "count",
                "name": "tried",
                **_build_spec(job_index, epoch_count),
            }
            return fleet.request_with_retry(
                "POST", "/jobs/train", json=body, headers={"Idempotency-Key": str(job_index)}
            )["id"]

        submissions = []
        for fault_number, fault in enumerate(faults, 1):
            job_indices = range(len(submissions), job_count * fault_number // len(faults))
            submissions += [executor.submit(submit_job, job_index) for job_index in job_indices]
            # Inject the fault while a job is running, unless all submitted jobs have already finished.
            wait_until(
                lambda last_submission=submissions[-1]: (
                    fleet.count_jobs("running") or (last_submission.done() and not fleet.count_jobs("queued"))
                )
            )
            fleet.inject_fault(fault)
        job_ids = [submission.result() for submission in submissions]
        wait_until(lambda: not fleet.count_jobs("queued", "running"), timeout_seconds=60 + job_count)
        return _verify_jobs(fleet, job_ids, [result["model_id"] for result in baseline_results])


def _verify_jobs(fleet, job_ids, baseline_model_ids):
    """Assert that each of `job_ids` stored exactly one correct model, or failed after three attempts.

    A model is correct if its coefficients equal those of the model in `baseline_model_ids` that has the same
    seed and was trained without faults. Return the counts of jobs, statuses and reruns.
    """
    expected_thetas = [
        fleet.request_with_retry("GET", f"/models/{model_id}")["theta"] for model_id in baseline_model_ids
    ]
    assert len({str(theta) for theta in expected_thetas}) == _SEED_COUNT
    job_items = fleet.request_with_retry("GET", "/jobs", params={"name": "tried", "limit": 1000})["items"]
    jobs = {job["id"]: job for job in job_items}
    assert sorted(jobs) == sorted(job_ids)
    models = fleet.run_query("SELECT job_id, id, version FROM models WHERE name = 'tried'")
    assert sorted(version for *_, version in models) == list(range(1, len(models) + 1))
    counts = Counter(jobs=len(job_ids))
    for job_index, job_id in enumerate(job_ids):
        job, model_ids = (
            jobs[job_id],
            [model_id for model_job_id, model_id, _ in models if model_job_id == job_id],
        )
        if job["status"] == "succeeded":
            assert model_ids == [job["result"]["model_id"]]
            assert (
                fleet.request_with_retry("GET", f"/models/{model_ids[0]}")["theta"]
                == expected_thetas[job_index % _SEED_COUNT]
            )
        else:
            assert (job["status"], job["attempt"], model_ids) == ("failed", 3, []), job
            assert job["error"]["code"] in ("worker_lost", "worker_crashed"), job
        counts.update({job["status"]: 1, "reruns": job["attempt"] - 1})
    log = fleet.server.read_log()
    assert '"internal_error"' not in log and "Unexpected failure" not in log, log
    return counts

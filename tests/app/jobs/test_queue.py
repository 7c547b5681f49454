"""Job status transitions on both databases, including forced race conditions."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from sqlalchemy import select

from app.core.database import generate_id
from app.core.errors import ServiceError
from app.jobs import queue
from app.jobs.metrics import JobCollector
from app.jobs.notifications import QUEUED_CHANNEL, listen_for_changes
from app.jobs.schemas import Trace
from app.jobs.tables import Job

EXPIRED_LEASE_SECONDS, LONG_LEASE_SECONDS = -1, 600
RESULT = Trace(epoch=[1], cost=[2])  # the queue stores any document


class TransactionalQueue:
    """A proxy for `app.jobs.queue` that runs each function in its own write transaction."""

    def __init__(self, database):
        """Store the `database` on which the write transactions are opened."""
        self._database = database

    def __getattr__(self, transition):
        """Return the queue function named `transition`, wrapped in a write transaction."""

        def call_in_write_session(*arguments):
            """Call the queue function with a new write session and `arguments`, and return its result."""
            with self._database.begin_write() as session:
                return getattr(queue, transition)(session, *arguments)

        return call_in_write_session

    def add_jobs(self, job_count=1):
        """Insert `job_count` queued jobs, and return their ids."""
        jobs = [
            Job(id=generate_id("job"), kind="train", dataset_id="ds_0", plan="{}") for _ in range(job_count)
        ]
        with self._database.begin_write() as session:
            session.add_all(jobs)
        return [job.id for job in jobs]

    def get_only_job(self):
        """Return the job row, of which there must be exactly one."""
        with self._database.begin_read() as session:
            return session.scalars(select(Job)).one()


@pytest.fixture
def job_queue(resources):
    """Return an empty queue on the test database."""
    return TransactionalQueue(resources.database)


def fail_if_published():
    """Raise `AssertionError`, as the `publish_result` callback of a `complete_job` call expected to fail."""
    raise AssertionError("published without the lease")


def test_claim_with_concurrent_workers_returns_each_job_once_oldest_first(job_queue):
    job_ids = job_queue.add_jobs(40)

    def claim_all_jobs(_):
        """Claim jobs until the queue is empty, and return their ids."""
        return [claim.job_id for claim in iter(lambda: job_queue.claim_next_job(LONG_LEASE_SECONDS), None)]

    with ThreadPoolExecutor(4) as executor:
        ids_by_worker = list(executor.map(claim_all_jobs, range(4)))
    assert sorted(job_id for claimed_ids in ids_by_worker for job_id in claimed_ids) == job_ids
    assert all(claimed_ids == sorted(claimed_ids) for claimed_ids in ids_by_worker)


def test_transitions_with_stale_claim_change_nothing(job_queue):
    job_ids = job_queue.add_jobs()
    stale_claim = job_queue.claim_next_job(EXPIRED_LEASE_SECONDS)
    assert job_queue.recover_expired_jobs() == job_ids
    current_claim = job_queue.claim_next_job(LONG_LEASE_SECONDS)
    assert job_queue.recover_expired_jobs() == []
    error = ServiceError(422, "late", "Too late.")
    assert not job_queue.renew_lease(stale_claim, LONG_LEASE_SECONDS)
    assert not job_queue.complete_job(stale_claim, fail_if_published)
    assert not job_queue.fail_job(stale_claim, error)
    assert not job_queue.retry_job(stale_claim, error)
    assert not job_queue.release_job(stale_claim)
    assert job_queue.complete_job(current_claim, lambda: RESULT)
    assert not job_queue.complete_job(current_claim, fail_if_published)
    assert (
        job_queue.get_only_job().status,
        job_queue.get_only_job().attempt,
        job_queue.get_only_job().result,
    ) == (
        "succeeded",
        2,
        dict(RESULT),
    )


def test_job_after_release_and_three_expired_leases_fails_with_worker_lost(job_queue):
    job_queue.add_jobs()
    released_claim = job_queue.claim_next_job(LONG_LEASE_SECONDS)
    assert job_queue.release_job(released_claim)
    for attempt in (1, 2, 3):
        assert job_queue.claim_next_job(EXPIRED_LEASE_SECONDS).attempt == attempt
        assert not job_queue.renew_lease(released_claim, LONG_LEASE_SECONDS)
        job_queue.recover_expired_jobs()
    job = job_queue.get_only_job()
    assert (job.status, job.error["code"]) == ("failed", "worker_lost")
    assert "3 attempts" in job.error["detail"]


def test_complete_job_after_publish_error_or_cancellation_changes_nothing(job_queue):
    (job_id,) = job_queue.add_jobs()
    claim = job_queue.claim_next_job(LONG_LEASE_SECONDS)
    with pytest.raises(ZeroDivisionError):
        job_queue.complete_job(claim, lambda: 1 / 0)
    assert job_queue.get_only_job().status == "running"
    assert job_queue.cancel_job(job_id)
    assert not job_queue.complete_job(claim, fail_if_published)
    assert job_queue.get_only_job().status == "cancelled"


def test_job_collector_with_mixed_statuses_reports_pending_and_ended_counts(job_queue, resources):
    job_ids = job_queue.add_jobs(5)
    job_queue.complete_job(job_queue.claim_next_job(LONG_LEASE_SECONDS), lambda: RESULT)
    job_queue.claim_next_job(LONG_LEASE_SECONDS)
    job_queue.cancel_job(job_ids[-1])
    metric_families = JobCollector(resources.database).collect()
    sample_values = {
        (sample.name, sample.labels.get("status")): sample.value
        for family in metric_families
        for sample in family.samples
    }
    assert sample_values["fitwell_queue_depth", None] == 2
    assert sample_values["fitwell_jobs_running", None] == 1
    assert sample_values["fitwell_queue_age_seconds", None] > 0
    assert sample_values["fitwell_job_duration_seconds_count", "succeeded"] == 1
    assert sample_values["fitwell_job_duration_seconds_count", "cancelled"] == 1


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_queue_listener_on_sqlite_reports_commit_only_while_job_is_queued(job_queue, resources):
    with closing(listen_for_changes(resources.database, QUEUED_CHANNEL)) as notifications:
        assert not next(notifications)
        job_queue.add_jobs(2)
        for _ in range(2):
            assert next(notifications)
            job_queue.claim_next_job(LONG_LEASE_SECONDS)
        assert not next(notifications)

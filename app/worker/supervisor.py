"""The worker's supervisor, which claims jobs, monitors the child process and records each result."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from functools import partial

from sqlalchemy.orm import Session

from app.core import logging as logs
from app.core.database import UNAVAILABLE_ERRORS
from app.core.errors import ServiceError
from app.core.problem_details import convert_to_service_error
from app.core.resources import Resources, open_resources
from app.core.settings import Settings
from app.datasets import service as datasets
from app.jobs import queue
from app.jobs.handlers import JOB_HANDLERS, JobOutput, register_output
from app.jobs.notifications import CHANGED_CHANNEL, QUEUED_CHANNEL, listen_for_changes, wake_local_listeners
from app.jobs.queue import Claim, ProgressReport
from app.maintenance.orphan_cleanup import run_periodic_sweeps
from app.models import service as models
from app.worker import limits
from app.worker.child_handle import JobProcess
from app.worker.heartbeat import send_heartbeats
from app.worker.lease import maintain_lease
from app.worker.messages import Task, TaskFinished
from app.worker.training_inputs import load_training_inputs

log = logging.getLogger(__name__)

# A queue transition that ends a run, to be called in a write transaction. It returns whether it applied.
JobTransition = Callable[[Session, Claim], bool]

_POLL_SECONDS = 0.02
_RETRY_SECONDS = 0.25
_RECOVERY_INTERVAL_SECONDS = 1.0
# How long a transaction, such as storing a finished result, is retried during a database outage.
_OUTAGE_TIMEOUT_SECONDS = 900.0
# After an outage, other workers get this long to renew their leases before their jobs are recovered.
_LEASE_GRACE_SECONDS = 5.0


def run_worker(settings: Settings) -> None:
    """Run one worker until SIGTERM or SIGINT."""
    resources = open_resources(settings)
    stop_event = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stop_event.set())
    with closing(resources.database), start_workers(resources, 1):
        # Poll: a signal delivered to another thread doesn't wake the main thread, which runs the handler.
        while not stop_event.is_set():
            time.sleep(_RETRY_SECONDS)
        log.info("Stopping")


@contextmanager
def start_workers(resources: Resources, worker_count: int) -> Iterator[None]:
    """Run `worker_count` workers and the periodic orphan cleanup in threads, until the block exits.

    On exit, any running jobs are requeued.
    """
    stop_event = threading.Event()
    supervisors = [Supervisor(resources, stop_event) for _ in range(worker_count)]
    threads = [
        threading.Thread(target=supervisor.run_until_stopped, name="worker") for supervisor in supervisors
    ]
    for thread in threads:
        thread.start()
    if supervisors:
        heartbeat_args = (
            resources,
            lambda: [supervisor.startup_error for supervisor in supervisors],
            stop_event,
        )
        threading.Thread(target=send_heartbeats, args=heartbeat_args, name="heartbeat", daemon=True).start()
    # Sweep even with no workers: other processes may lack access to this one's upload scratch directories.
    threading.Thread(
        target=run_periodic_sweeps, args=(resources, stop_event), name="sweep", daemon=True
    ).start()
    try:
        yield
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()


class Supervisor:
    """One worker, which runs queued jobs sequentially in a child process until `stop_event` is set."""

    def __init__(self, resources: Resources, stop_event: threading.Event) -> None:
        self._resources = resources
        self._settings = resources.settings
        self._database = resources.database
        self._stop_event = stop_event
        self.startup_error: str | None = None  # of the last child process; None if it started
        self._next_recovery_at = 0.0
        self._is_database_unavailable = False

    def run_until_stopped(self) -> None:
        """Process jobs until the stop event is set, replacing the child process when necessary."""
        while not self._stop_event.is_set():
            try:
                with closing(JobProcess(self._resources)) as child:
                    if not self._wait_until_ready(child):
                        self._stop_event.wait(_RECOVERY_INTERVAL_SECONDS)
                        continue
                    self._process_jobs(child)
            except UNAVAILABLE_ERRORS:
                self._record_database_outage()
            except Exception:
                log.exception("The worker failed, and is restarting")
                self._stop_event.wait(_RECOVERY_INTERVAL_SECONDS)

    def _wait_until_ready(self, child: JobProcess) -> bool:
        """Wait for the handshake of `child`. Return False if it dies or hangs, or the worker is stopping.

        No job is claimed before this, so a broken worker doesn't consume any job's attempts.
        """
        while not wait([child.ready_future], _POLL_SECONDS).done:
            if self._stop_event.is_set() or child.get_suspended_seconds() > self._settings.lease_seconds:
                return False
        self.startup_error = child.ready_future.result()
        if self.startup_error:
            log.error("The worker can't run jobs: %s", self.startup_error, extra={"exit": child.close()})
        return self.startup_error is None

    def _process_jobs(self, child: JobProcess) -> None:
        """Claim and run jobs until the worker stops, or `child` dies or retains too much memory."""
        log.info("Ready for jobs")
        with closing(listen_for_changes(self._database, QUEUED_CHANNEL)) as notifications:
            should_poll = True
            while not self._stop_event.is_set() and child.is_alive:
                claim = self._claim_job() if should_poll else None
                if claim is None:
                    should_poll = (
                        next(notifications)
                        or time.monotonic() > self._next_recovery_at
                        or self._is_database_unavailable
                    )
                    continue
                with logs.bind_log_fields(job_id=claim.job_id):
                    self._run_job(claim, child)
                if limits.is_over_retention_limit(child.get_retained_bytes(), self._settings):
                    return

    def _claim_job(self) -> Claim | None:
        """Periodically recover jobs with expired leases, then claim the next queued job.

        Return None if the queue is empty or the database is unavailable.
        """
        try:
            with self._database.begin_write() as session:
                if time.monotonic() > self._next_recovery_at:
                    self._next_recovery_at = time.monotonic() + _RECOVERY_INTERVAL_SECONDS
                    for job_id in queue.recover_expired_jobs(session):
                        log.warning("A job's lease expired", extra={"job_id": job_id})
                claim = queue.claim_next_job(session, self._settings.lease_seconds)
        except UNAVAILABLE_ERRORS:
            self._record_database_outage()
            return None
        self._is_database_unavailable = False
        return claim

    def _record_database_outage(self) -> None:
        """Log the start of a database outage, and postpone the recovery of jobs with expired leases.

        The delay is `_LEASE_GRACE_SECONDS`, or the lease duration if that is shorter.
        """
        if not self._is_database_unavailable:
            log.warning("The database is unavailable; the worker keeps trying")
        self._is_database_unavailable = True
        self._next_recovery_at = time.monotonic() + min(_LEASE_GRACE_SECONDS, self._settings.lease_seconds)

    def _run_job(self, claim: Claim, child: JobProcess) -> None:
        """Run the job of `claim` in `child` while renewing its lease, then commit the job's new status."""
        log.info("Run started", extra={"kind": claim.kind, "attempt": claim.attempt})
        started_at = time.monotonic()
        child.report = None
        with maintain_lease(self._resources, claim, lambda: child.report) as lease_lost:
            try:
                task_future = child.start_task(self._retry_during_outage(partial(self._load_task, claim)))
                transition = self._monitor_task(child, task_future, lease_lost)
                is_applied = self._retry_during_outage(partial(self._commit_transition, transition, claim))
            except Exception as error:
                is_applied = self._retry_during_outage(
                    partial(
                        self._commit_transition,
                        _create_failure_transition(convert_to_service_error(error)),
                        claim,
                    )
                )
        duration_seconds = round(time.monotonic() - started_at, 3)
        log.info(
            "Run ended" if is_applied else "Run discarded: the job was cancelled or reassigned",
            extra={"seconds": duration_seconds},
        )

    def _load_task(self, claim: Claim) -> Task:
        """Register the output file of the job of `claim`, and load the job's inputs into a `Task`.

        The inputs are the dataset's metadata, the `TrainingInputs` and, if the job uses a model, its JSON.
        """
        output_key = register_output(self._resources, claim)
        plan = JOB_HANDLERS[claim.kind].plan_type.model_validate_json(claim.plan)
        with self._database.begin_read() as session:
            predictor_json = models.load_predictor_json(session, claim.model_id) if claim.model_id else None
            reference_json = models.load_reference_json(session, claim.model_id) if claim.model_id else None
            dataset = datasets.resolve_dataset(session, claim.dataset_id)
            training_inputs = load_training_inputs(session, plan, dataset)
            stored_dataset = dataset.to_stored_dataset(training_inputs.excluded_segment_ids)
            return Task(claim, stored_dataset, predictor_json, output_key, training_inputs, reference_json)

    def _monitor_task(
        self, child: JobProcess, task_future: Future[TaskFinished | None], lease_lost: threading.Event
    ) -> JobTransition:
        """Wait for `task_future`, and return the queue transition that completes, fails or requeues the job.

        Kill `child` if it exceeds a limit, `lease_lost` is set or the worker is stopping.
        """
        deadline = time.monotonic() + self._settings.job_seconds
        while not wait([task_future], _POLL_SECONDS).done:
            transition = (
                queue.release_job
                if lease_lost.is_set() or self._stop_event.is_set()
                else self._check_job_limits(child, deadline)
            )
            if transition is not None:
                child.close()
                return transition
        final_message = task_future.result()
        if final_message is None:
            # A service manager signals both processes on shutdown, which must not count as an attempt.
            exit_description = child.close()
            return (
                queue.release_job
                if self._stop_event.wait(_RETRY_SECONDS)
                else _create_retry_transition(limits.create_crash_error(exit_description))
            )
        if isinstance(final_message.result, JobOutput):
            return partial(_publish_output, output=final_message.result, report=final_message.report)
        return _create_failure_transition(final_message.result, final_message.report)

    def _check_job_limits(self, child: JobProcess, deadline: float) -> JobTransition | None:
        """Return the queue transition that fails or retries the job if `child` exceeds a limit, else None.

        The limits are the job's memory, `deadline` (a `time.monotonic` value) and the time suspended.
        """
        if child.get_job_memory_bytes() > limits.get_memory_limit_bytes(self._settings):
            return _create_failure_transition(limits.create_memory_limit_error(self._settings), child.report)
        if time.monotonic() > deadline:
            return _create_failure_transition(limits.create_time_limit_error(self._settings), child.report)
        if child.get_suspended_seconds() > self._settings.lease_seconds:
            return _create_retry_transition(limits.create_crash_error("was suspended, and not resumed"))
        return None

    def _commit_transition(self, transition: JobTransition, claim: Claim) -> bool:
        """Apply the queue `transition` to the job of `claim` and commit. Return False if `claim` is stale."""
        with self._database.begin_write() as session:
            is_applied = transition(session, claim)
        wake_local_listeners(CHANGED_CHANNEL)
        return is_applied

    def _retry_during_outage[Result](self, transaction: Callable[[], Result]) -> Result:
        """Call `transaction`, retrying for `_OUTAGE_TIMEOUT_SECONDS` while the database is unavailable.

        A stopping worker re-raises instead: the job is then recovered when its lease expires.
        """
        deadline = time.monotonic() + _OUTAGE_TIMEOUT_SECONDS
        while True:
            try:
                return transaction()
            except UNAVAILABLE_ERRORS as error:
                if (
                    self._stop_event.is_set()
                    or time.monotonic() > deadline
                    or convert_to_service_error(error).status != 503
                ):
                    raise
                self._record_database_outage()
                self._stop_event.wait(_RETRY_SECONDS)


def _publish_output(session: Session, claim: Claim, output: JobOutput, report: ProgressReport) -> bool:
    """Complete the job of `claim`, storing its result `output` and its last progress `report`.

    Return False if `claim` is stale.
    """
    handler = JOB_HANDLERS[claim.kind]
    publish_result = partial(
        handler.publish_result, session, claim, handler.plan_type.model_validate_json(claim.plan), output
    )
    return queue.complete_job(session, claim, publish_result, report, output.output_key)


def _create_failure_transition(error: ServiceError, report: ProgressReport | None = None) -> JobTransition:
    """Return a queue transition that retries the job if `error` is transient (503), or else fails it.

    A failed job stores `report` as its last progress.
    """
    if error.status == 503:
        return _create_retry_transition(error)
    log.warning("Job failed", extra={"code": error.code})
    return partial(queue.fail_job, error=error, report=report)


def _create_retry_transition(cause: ServiceError) -> JobTransition:
    """Log the error `cause`, and return the queue transition that retries the job."""
    log.warning("Attempt failed: %s", cause.detail, extra={"code": cause.code})
    return partial(queue.retry_job, cause=cause)

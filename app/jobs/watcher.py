"""Job subscriptions for long polls and event streams, served by one thread and one listener."""

import asyncio
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from sqlalchemy import bindparam, select

from app.core.database import UNAVAILABLE_ERRORS, Database
from app.jobs.notifications import CHANGED_CHANNEL, listen_for_changes
from app.jobs.schemas import JobEvent
from app.jobs.tables import Job

log = logging.getLogger(__name__)

# How long the listener stays connected after the last subscription ends, in case another starts.
_IDLE_TIMEOUT_SECONDS = 5.0
_RECHECK_SECONDS = 1.0
_REVISIONS_QUERY = select(Job.id, Job.revision).where(Job.id.in_(bindparam("job_ids", expanding=True)))
_JOBS_QUERY = _REVISIONS_QUERY.with_only_columns(*(getattr(Job, name) for name in JobEvent.model_fields))


class JobSubscription:
    """One request's subscription to one job. Only the newest state is kept, so updates never accumulate."""

    def __init__(self, job: JobEvent) -> None:
        self.job = job
        self._is_closed = False
        self._change_event = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    async def wait_for_change(self) -> bool:
        """Wait until `self.job` is updated, and return True.

        Return False if the job had already ended, or if the subscription is closed.
        """
        if not (self._is_closed or self.job.has_ended):
            await self._change_event.wait()
        has_changed = self._change_event.is_set() and not self._is_closed
        self._change_event.clear()
        return has_changed

    def publish_update(self, job: JobEvent | None) -> None:
        """Deliver a new state of `job` from any thread. None closes the subscription."""
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._apply_update, job)

    def _apply_update(self, job: JobEvent | None) -> None:
        """Store `job` if its revision is newer, and wake `wait_for_change`.

        None closes the subscription. This must run on the event loop's thread.
        """
        if job is None:
            self._is_closed = not self.job.has_ended
            self._change_event.set()
        elif job.revision > self.job.revision:
            self.job = job
            self._change_event.set()


class JobWatcher:
    """A background thread that publishes job changes to subscriptions."""

    def __init__(self, database: Database) -> None:
        """Start the thread that listens for job changes in `database`."""
        self._database = database
        self._subscriptions: set[JobSubscription] = set()
        self._subscribe_event = threading.Event()
        self._is_closed = False
        threading.Thread(target=self._run_listener, name="job-watcher", daemon=True).start()

    @contextmanager
    def subscribe_to_job(self, job: JobEvent) -> Iterator[JobSubscription]:
        """Yield a subscription to revisions newer than `job`, including any committed before this call."""
        subscription = JobSubscription(job)
        self._subscriptions.add(subscription)
        self._subscribe_event.set()
        if self._is_closed:
            subscription.publish_update(None)
        try:
            yield subscription
        finally:
            self._subscriptions.discard(subscription)

    async def wait_for_job(self, job: JobEvent, timeout_seconds: float) -> JobEvent:
        """Return the job when it ends, or its latest state after `timeout_seconds`."""
        if job.has_ended or timeout_seconds <= 0:
            return job
        with self.subscribe_to_job(job) as subscription, suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                while await subscription.wait_for_change():
                    pass
        return subscription.job

    def close(self) -> None:
        """Close all subscriptions and stop the listener. Thread-safe."""
        self._is_closed = True
        self._subscribe_event.set()
        for subscription in self._subscriptions.copy():
            subscription.publish_update(None)

    def _run_listener(self) -> None:
        """Run the background thread: publish job changes to subscriptions until the watcher is closed.

        It blocks while there is no subscription, and restarts after an error.
        """
        while not self._is_closed and self._subscribe_event.wait():
            try:
                self._listen_until_idle()
            except Exception:
                log.exception("Watching jobs failed")
                time.sleep(_RECHECK_SECONDS)
                self._subscribe_event.set()

    def _listen_until_idle(self) -> None:
        """Publish changes until there has been no subscription for `_IDLE_TIMEOUT_SECONDS`."""
        last_active_at = checked_at = time.monotonic()
        with closing(listen_for_changes(self._database, CHANGED_CHANNEL)) as notifications:
            for has_changed in notifications:
                current_time = time.monotonic()
                # A new subscriber's job may have changed between its read and its subscription.
                has_new_subscription = self._subscribe_event.is_set()
                self._subscribe_event.clear()
                if self._is_closed:
                    return
                if has_new_subscription or self._subscriptions:
                    last_active_at = current_time
                if current_time > last_active_at + _IDLE_TIMEOUT_SECONDS:
                    return
                if self._subscriptions and (
                    has_changed or has_new_subscription or current_time > checked_at + _RECHECK_SECONDS
                ):
                    checked_at = current_time
                    with suppress(*UNAVAILABLE_ERRORS):
                        self._publish_changes()

    def _publish_changes(self) -> None:
        """Send the current job to each subscription whose revision is stale, or None if it was deleted."""
        subscriptions = self._subscriptions.copy()
        with self._database.begin_read() as session:
            job_ids = list({subscription.job.id for subscription in subscriptions})
            revisions = dict(session.connection().execute(_REVISIONS_QUERY, {"job_ids": job_ids}).all())
            stale_subscriptions = [
                subscription
                for subscription in subscriptions
                if revisions.get(subscription.job.id) != subscription.job.revision
            ]
            if not stale_subscriptions:
                return
            job_ids = list({subscription.job.id for subscription in stale_subscriptions})
            rows = session.connection().execute(_JOBS_QUERY, {"job_ids": job_ids})
            jobs = {row.id: JobEvent.model_validate(row._asdict()) for row in rows}
        for subscription in stale_subscriptions:
            subscription.publish_update(jobs.get(subscription.job.id))

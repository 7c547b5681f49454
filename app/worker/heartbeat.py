"""The thread that writes the status of a process's workers to the database, for the readiness check."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from app.core.database import UNAVAILABLE_ERRORS, generate_id
from app.core.resources import Resources
from app.jobs.worker_status import record_worker_status

_POLL_SECONDS = 0.5


def send_heartbeats(
    resources: Resources, get_errors: Callable[[], Sequence[str | None]], stop_event: threading.Event
) -> None:
    """Record the workers' status on change and every `lease_seconds / 3`, until `stop_event` is set.

    `get_errors` returns each worker's startup error, or None for a worker that can run jobs.
    """
    worker_id, ttl_seconds = generate_id("wrk"), resources.settings.lease_seconds
    recorded_error, next_heartbeat_at = None, 0.0
    while not stop_event.is_set():
        errors = get_errors()
        error = None if None in errors else errors[0]
        if error != recorded_error or time.monotonic() > next_heartbeat_at:
            with suppress(*UNAVAILABLE_ERRORS):
                with resources.database.begin_write() as session:
                    record_worker_status(session, worker_id, error, ttl_seconds)
                recorded_error, next_heartbeat_at = error, time.monotonic() + ttl_seconds / 3
        stop_event.wait(min(_POLL_SECONDS, ttl_seconds / 3))

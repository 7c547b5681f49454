"""Lease renewal. It runs in a separate thread, so a slow database never delays the job's limit checks."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from app.core.database import UNAVAILABLE_ERRORS
from app.core.resources import Resources
from app.jobs import queue
from app.jobs.queue import Claim, ProgressReport

# Also the cancellation latency, and the interval between progress updates.
HEARTBEAT_SECONDS = 0.2


@contextmanager
def maintain_lease(
    resources: Resources, claim: Claim, get_report: Callable[[], ProgressReport | None]
) -> Iterator[threading.Event]:
    """Renew the lease of `claim` in a background thread until the block exits.

    Each renewal also stores the progress that `get_report` returns, if it has changed. Yield an event that is
    set if the job is cancelled or reassigned.
    """
    lease_seconds = resources.settings.lease_seconds
    lease_lost, stop_event = threading.Event(), threading.Event()

    def send_heartbeats() -> None:
        """Renew the lease periodically, with any new report, until it is lost or the block exits."""
        published_report = None
        while not lease_lost.is_set() and not stop_event.wait(min(HEARTBEAT_SECONDS, lease_seconds / 3)):
            report = get_report()
            new_report = None if report is published_report else report
            with suppress(*UNAVAILABLE_ERRORS):
                with resources.database.begin_write() as session:
                    if not queue.renew_lease(session, claim, lease_seconds, new_report):
                        lease_lost.set()
                published_report = report

    threading.Thread(target=send_heartbeats, name="heartbeat", daemon=True).start()
    try:
        yield lease_lost
    finally:
        stop_event.set()

"""Job change notifications: LISTEN/NOTIFY on Postgres, and on SQLite polling that a local commit can wake.

A notification only prompts a query of the jobs table, so a missed or spurious one is harmless.
"""

import sqlite3
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from typing import Any, Literal

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from app.core.database import UNAVAILABLE_ERRORS, Database

Channel = Literal["fitwell_job_queued", "fitwell_job_changed"]
QUEUED_CHANNEL: Channel = "fitwell_job_queued"
CHANGED_CHANNEL: Channel = "fitwell_job_changed"

LISTEN_TIMEOUT_SECONDS = 0.2
_POLL_SECONDS = 0.005
_WAKE_CONDITIONS = {channel: threading.Condition() for channel in (QUEUED_CHANNEL, CHANGED_CHANNEL)}
_QUEUED_JOB_QUERY = "SELECT EXISTS (SELECT 1 FROM jobs WHERE status = 'queued')"


def notify_channels(session: Session, *channels: Channel) -> None:
    """Notify `channels` when `session` commits. A no-op on SQLite, where listeners detect the commit."""
    if session.get_bind().dialect.name == "postgresql":
        session.execute(select(*(func.pg_notify(channel, "") for channel in channels)))


def wake_local_listeners(channel: Channel) -> None:
    """Make this process's SQLite listeners of `channel` poll immediately. Call it after a commit."""
    with _WAKE_CONDITIONS[channel]:
        _WAKE_CONDITIONS[channel].notify_all()


def listen_for_changes(database: Database, channel: Channel) -> Generator[bool]:
    """Yield True when a job may have changed, or False after `LISTEN_TIMEOUT_SECONDS` without a change.

    It uses a dedicated connection, and reconnects after a database outage.
    """
    while True:
        with suppress(*UNAVAILABLE_ERRORS, database.engine.dialect.loaded_dbapi.OperationalError):
            yield from (
                _listen_for_notifications(database, channel)
                if database.is_postgres
                else _poll_sqlite(database, channel)
            )
        time.sleep(LISTEN_TIMEOUT_SECONDS)
        yield False


def _listen_for_notifications(database: Database, channel: Channel) -> Iterator[bool]:
    """Yield True for each Postgres notification on `channel`, or False after `LISTEN_TIMEOUT_SECONDS`.

    The first value is always True.
    """
    pooled_connection = database.engine.raw_connection()
    connection: Any = pooled_connection.driver_connection
    pooled_connection.detach()
    with closing(connection):
        connection.autocommit = True
        connection.execute(f"LISTEN {channel}")
        yield True  # jobs may have changed before LISTEN took effect
        while True:
            yield bool(list(connection.notifies(timeout=LISTEN_TIMEOUT_SECONDS, stop_after=1)))


def _poll_sqlite(database: Database, channel: Channel) -> Iterator[bool]:
    """Yield True when another connection commits to `database`, or False after `LISTEN_TIMEOUT_SECONDS`.

    `PRAGMA data_version` changes on such a commit, and takes microseconds to read. The first poll counts as a
    commit. If `channel` is `QUEUED_CHANNEL`, a commit yields False unless a job is queued.
    """
    with closing(sqlite3.connect(str(database.url.database))) as connection:
        last_version, deadline = None, 0.0
        while True:
            version = connection.execute("PRAGMA data_version").fetchone()
            if version != last_version or time.monotonic() > deadline:
                yield version != last_version and (
                    channel != QUEUED_CHANNEL or connection.execute(_QUEUED_JOB_QUERY).fetchall() == [(1,)]
                )
                last_version, deadline = version, time.monotonic() + LISTEN_TIMEOUT_SECONDS
            with _WAKE_CONDITIONS[channel]:
                _WAKE_CONDITIONS[channel].wait(_POLL_SECONDS)

"""This process's traffic counts, which a background thread adds to the database."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy.orm import Session

from app.core.database import UNAVAILABLE_ERRORS
from app.core.resources import Resources
from app.models.loaded_model import LoadedModel
from app.monitoring.buckets import (
    HOUR_SECONDS,
    BucketKey,
    Buckets,
    add_counts,
    compact_buckets,
    list_compactable_keys,
)
from app.monitoring.observations import Observation, RowBuffer

log = logging.getLogger(__name__)

# During a database outage, the oldest buckets beyond this count are dropped.
_MAX_UNFLUSHED_BUCKET_COUNT = 10_000
_FINAL_FLUSH_TIMEOUT_SECONDS = 2


class TrafficRecorder:
    """Thread-safe counts of predicted rows, by model and hour. Recording never waits for the database."""

    def __init__(self, resources: Resources) -> None:
        self._database = resources.database
        self._retention_days = resources.settings.monitoring_days
        self._flush_seconds = resources.settings.monitoring_flush_seconds
        self._buffers_by_model: dict[str, RowBuffer] = {}
        self._unflushed_buckets = Buckets()
        self._state_lock = threading.Lock()  # never held while waiting for the database
        self._flush_lock = threading.Lock()  # so that a reader finds each count exactly once

    def record_observation(self, model: LoadedModel, observation: Observation) -> None:
        """Add one request's `observation` to the traffic counts of `model`, unless monitoring is disabled.

        `observation` is either an array of histogram counts, or a tuple with rows to buffer and count later.
        """
        if not self._retention_days:
            return
        with self._state_lock:
            if not isinstance(observation, tuple):
                self._unflushed_buckets.add_count_vector(BucketKey.from_current_hour(model.id), observation)
                return
            buffer = self._buffers_by_model.get(model.id)
            if buffer is None:
                buffer = self._buffers_by_model[model.id] = RowBuffer(model, len(model.predictor.inputs))
            if buffer.add_request(observation):
                self._drain_buffer(model.id)

    @contextmanager
    def begin_read(self) -> Iterator[tuple[Session, Buckets]]:
        """Yield a read transaction, and this process's traffic counts that are not yet in the database.

        Flushing is blocked until the `with` block exits, so the block should only load rows.
        """
        with self._flush_lock, self._database.begin_read() as session:
            self._drain_all_buffers()
            with self._state_lock:
                unflushed_buckets = Buckets(self._unflushed_buckets)
            yield session, unflushed_buckets

    def flush_counts(self) -> None:
        """Add the in-memory counts to the database. If it is unavailable, retain the counts and re-raise.

        The oldest buckets beyond `_MAX_UNFLUSHED_BUCKET_COUNT` are dropped first.
        """
        self._drain_all_buffers()
        with self._state_lock:
            for key in list(self._unflushed_buckets)[:-_MAX_UNFLUSHED_BUCKET_COUNT]:
                del self._unflushed_buckets[key]
            if not self._unflushed_buckets:
                return
        with self._database.begin_write() as session:
            session.connection()  # wait for SQLite's write lock here, without blocking readers
            with self._flush_lock:
                with self._state_lock:
                    buckets, self._unflushed_buckets = self._unflushed_buckets, Buckets()
                try:
                    add_counts(session, buckets)
                    session.commit()
                except UNAVAILABLE_ERRORS:
                    self._restore_buckets(buckets)
                    raise

    def compact_stored_buckets(self) -> None:
        """Merge old hourly buckets into days and delete expired ones, in short transactions."""
        while True:
            with self._database.begin_read() as session:
                keys = list_compactable_keys(session, self._retention_days)
            if not keys:
                return
            with self._database.begin_write() as session:
                compact_buckets(session, keys, self._retention_days)

    @contextmanager
    def run_flusher(self) -> Iterator[None]:
        """Flush the counts periodically in a background thread during the block, and once at its end."""
        stop_event = threading.Event()
        thread = threading.Thread(
            target=self._flush_until_stopped, args=(stop_event,), name="traffic-flusher", daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join(_FINAL_FLUSH_TIMEOUT_SECONDS)

    def _flush_until_stopped(self, stop_event: threading.Event) -> None:
        """Flush the counts periodically and compact the buckets hourly, until `stop_event` is set.

        One last flush follows the event.
        """
        next_compaction_at, is_stopping = time.monotonic(), False
        while not is_stopping:
            is_stopping = stop_event.wait(self._flush_seconds)
            try:
                self.flush_counts()
                if not is_stopping and time.monotonic() >= next_compaction_at:
                    self.compact_stored_buckets()
                    next_compaction_at = time.monotonic() + HOUR_SECONDS
            except UNAVAILABLE_ERRORS:
                pass  # The counts stay in memory, and /readyz reports the outage.
            except Exception:
                log.exception("The flush of traffic counts failed")

    def _drain_all_buffers(self) -> None:
        """Replace every model's buffered rows by their histogram counts, locking once per model."""
        for model_id in list(self._buffers_by_model):
            with self._state_lock:
                self._drain_buffer(model_id)

    def _drain_buffer(self, model_id: str) -> None:
        """Replace any buffered rows of `model_id` by their histogram counts in `_unflushed_buckets`.

        The caller must have acquired `_state_lock`.
        """
        if buffer := self._buffers_by_model.pop(model_id, None):
            self._unflushed_buckets.add_count_vector(
                BucketKey.from_current_hour(model_id), buffer.count_rows()
            )

    def _restore_buckets(self, buckets: Buckets) -> None:
        """Add `buckets`, whose flush failed, back to the unflushed counts."""
        with self._state_lock:
            for key, count_vector in self._unflushed_buckets.items():
                buckets.add_count_vector(key, count_vector)
            self._unflushed_buckets = buckets

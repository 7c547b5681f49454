"""Storage of traffic counts in hourly and daily buckets. Functions run in the caller's transaction."""

import time
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from sqlalchemy import ColumnElement, bindparam, delete, select, text, tuple_
from sqlalchemy.orm import Session

from app.models.tables import Model
from app.monitoring.tables import TrafficBucket
from engine.core.arrays import Integers

HOUR_SECONDS, DAY_SECONDS = 3_600, 86_400
# A day's hourly buckets are merged once it has been over for this long.
HOURLY_RETENTION_SECONDS = 2 * DAY_SECONDS
# Buckets per compaction, few enough that other writers aren't blocked for long.
_COMPACTION_BATCH_SIZE = 200
_STORED_DTYPE = np.dtype("<i8")
_KEY_COLUMNS = (TrafficBucket.model_id, TrafficBucket.start_seconds, TrafficBucket.duration_seconds)
_LOCK_MODEL = select(Model.id).where(Model.id == bindparam("id")).with_for_update(read=True, key_share=True)
# The update of an existing row changes nothing, but locks it and returns its counts.
_LOCK_BUCKET = text("""
    INSERT INTO traffic_buckets (model_id, start_seconds, duration_seconds, counts)
    VALUES (:model_id, :start_seconds, :duration_seconds, :counts)
    ON CONFLICT (model_id, start_seconds, duration_seconds) DO UPDATE SET counts = traffic_buckets.counts
    RETURNING counts
""")
_UPDATE_BUCKET = text("""
    UPDATE traffic_buckets SET counts = :counts
    WHERE model_id = :model_id AND start_seconds = :start_seconds AND duration_seconds = :duration_seconds
""")


class BucketKey(NamedTuple):
    """The primary key of a `TrafficBucket`."""

    model_id: str
    start_seconds: int
    duration_seconds: int

    @classmethod
    def from_current_hour(cls, model_id: str) -> BucketKey:
        """Return the key of the current hour's bucket of `model_id`."""
        return cls(model_id, int(time.time()), 1).get_enclosing_key(HOUR_SECONDS)

    def get_enclosing_key(self, duration_seconds: int) -> BucketKey:
        """Return the key of the bucket of `duration_seconds` that contains this one."""
        start_seconds = self.start_seconds // duration_seconds * duration_seconds
        return BucketKey(self.model_id, start_seconds, duration_seconds)


class Buckets(dict[BucketKey, Integers]):
    """Count vectors by bucket."""

    def add_count_vector(self, key: BucketKey, count_vector: Integers) -> None:
        """Add `count_vector` to the counts of the bucket `key`. The sum is a new array."""
        self[key] = self[key] + count_vector if key in self else count_vector


def add_counts(session: Session, count_vectors: Mapping[BucketKey, Integers]) -> None:
    """Add the drift histogram counts `count_vectors` to the stored traffic buckets with the same keys.

    Counts of deleted models are skipped. Rows are locked in key order, so concurrent processes neither lose
    counts nor deadlock.
    """
    for key in sorted(count_vectors):
        if not _lock_model(session, key.model_id):
            continue
        stored_counts = session.connection().scalar(_LOCK_BUCKET, key._asdict() | {"counts": b""})
        total_counts = count_vectors[key] + (_decode_counts(stored_counts) if stored_counts else 0)
        encoded_counts = zlib.compress(total_counts.astype(_STORED_DTYPE).tobytes(), 1)
        session.connection().execute(_UPDATE_BUCKET, key._asdict() | {"counts": encoded_counts})


def load_buckets(session: Session, model_id: str, since_seconds: float) -> Buckets:
    """Return the stored buckets of `model_id` that end after the Unix time `since_seconds`."""
    query = select(TrafficBucket.counts, *_KEY_COLUMNS).where(
        TrafficBucket.model_id == model_id, build_ends_after_condition(since_seconds)
    )
    return Buckets({BucketKey._make(row[1:]): _decode_counts(row.counts) for row in session.execute(query)})


def build_ends_after_condition(since_seconds: float) -> ColumnElement[bool]:
    """Return the SQL condition for buckets that end after the Unix time `since_seconds`."""
    return TrafficBucket.start_seconds + TrafficBucket.duration_seconds > int(since_seconds)


def list_compactable_keys(session: Session, retention_days: int) -> list[BucketKey]:
    """Return the keys of up to `_COMPACTION_BATCH_SIZE` buckets to merge or delete.

    They are the hourly buckets that are due to be merged into days, and any older than `retention_days`.
    """
    today_seconds = int(time.time()) // DAY_SECONDS * DAY_SECONDS
    is_old_hour = (TrafficBucket.duration_seconds == HOUR_SECONDS) & (
        TrafficBucket.start_seconds < today_seconds - HOURLY_RETENTION_SECONDS
    )
    is_expired = TrafficBucket.start_seconds < _compute_expiry_seconds(retention_days)
    query = select(*_KEY_COLUMNS).where(is_old_hour | is_expired).limit(_COMPACTION_BATCH_SIZE)
    return [BucketKey(*key) for key in session.execute(query)]


def compact_buckets(session: Session, keys: list[BucketKey], retention_days: int) -> None:
    """Delete the traffic buckets `keys`, adding the counts within `retention_days` to daily buckets."""
    for model_id in sorted({key.model_id for key in keys}):
        _lock_model(session, model_id)  # before its buckets, in the order of a model's deletion
    statement = delete(TrafficBucket).where(tuple_(*_KEY_COLUMNS).in_(keys))
    deleted_rows = session.execute(
        statement.returning(TrafficBucket.counts, *_KEY_COLUMNS),
        execution_options={"synchronize_session": False},
    ).all()
    daily_buckets, expiry_seconds = Buckets(), _compute_expiry_seconds(retention_days)
    for row in deleted_rows:
        if (key := BucketKey._make(row[1:])).start_seconds >= expiry_seconds:
            daily_buckets.add_count_vector(key.get_enclosing_key(DAY_SECONDS), _decode_counts(row.counts))
    add_counts(session, daily_buckets)


def _compute_expiry_seconds(retention_days: int) -> int:
    """Return the Unix time of the start of the UTC day that was `retention_days` ago."""
    return (int(time.time()) // DAY_SECONDS - retention_days) * DAY_SECONDS


def _lock_model(session: Session, model_id: str) -> bool:
    """Prevent the deletion of `model_id` until the transaction ends. Return whether it exists."""
    return session.connection().scalar(_LOCK_MODEL, {"id": model_id}) is not None


def _decode_counts(stored_counts: bytes) -> Integers:
    """Decompress `stored_counts`, a value of `TrafficBucket.counts`, into an int64 array."""
    return np.frombuffer(zlib.decompress(stored_counts), _STORED_DTYPE)

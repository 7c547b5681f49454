"""An in-memory cache of API keys. Lookups need no query, and work during a database outage."""

import asyncio
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import select

from app.auth.scopes import SCOPE_RANKS, KeyScope
from app.auth.service import KEY_PREFIX, has_created_keys, hash_secret
from app.auth.tables import ApiKey
from app.core.database import Database

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
_STALE_AFTER_SECONDS = 5


@dataclass(frozen=True, slots=True)
class CachedKey:
    """The fields of an API key that authorization needs. `rank` is `SCOPE_RANKS[scope]`."""

    id: str
    scope: KeyScope
    rank: int
    is_revoked: bool


class KeyCache:
    """All API keys by digest, refreshed by a polling thread.

    `database` must be a dedicated instance, so that a refresh never waits behind requests for a connection.
    """

    def __init__(self, database: Database) -> None:
        """Create an empty API key cache that is loaded from `database`."""
        self._database = database
        self._keys_by_digest: dict[str, CachedKey] = {}
        self._refreshed_at = 0.0
        self._is_refresh_failing = False
        self.has_created_keys = True  # whether `keys create` has run; initially True, to fail closed

    @property
    def is_database_available(self) -> bool:
        """Whether the last refresh succeeded, less than `_STALE_AFTER_SECONDS` ago."""
        return not self._is_refresh_failing and time.monotonic() - self._refreshed_at < _STALE_AFTER_SECONDS

    def find_key(self, secret: bytes) -> CachedKey | None:
        """Return the cached key for `secret`, even if it is revoked, or None."""
        return self._keys_by_digest.get(hash_secret(secret))

    async def find_key_after_refresh(self, secret: bytes) -> CachedKey | None:
        """Return the API key for `secret`, or None, after the next cache refresh, in case the key is new.

        Waiting instead of querying means that invalid keys add no database load.
        """
        requested_at = time.monotonic()
        while (
            secret.startswith(KEY_PREFIX.encode())
            and self._refreshed_at < requested_at
            and self.is_database_available
        ):
            await asyncio.sleep(POLL_SECONDS / 4)
        return self.find_key(secret)

    @contextmanager
    def run_polling(self) -> Iterator[None]:
        """Load the keys, and refresh them in a thread until the block exits. Then close the database."""
        self._refresh_keys()
        stop_event = threading.Event()
        thread = threading.Thread(target=self._poll_keys, args=(stop_event,), name="key-cache", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join(1)
            self._database.close()

    def _poll_keys(self, stop_event: threading.Event) -> None:
        """Reload the API keys every `POLL_SECONDS` until `stop_event` is set.

        Log each database outage once.
        """
        while not stop_event.wait(POLL_SECONDS):
            try:
                self._refresh_keys()
            except Exception as error:  # the thread must survive any error: revocation depends on it
                if not self._is_refresh_failing:
                    log.warning("The database is unavailable; using cached keys and models", exc_info=error)
                self._is_refresh_failing = True
            else:
                if self._is_refresh_failing:
                    log.info("The database is available again")
                self._is_refresh_failing = False

    def _refresh_keys(self) -> None:
        """Replace the cached keys with those in the database."""
        started_at = time.monotonic()
        query = select(ApiKey.digest, ApiKey.id, ApiKey.scope, ApiKey.revoked_at.is_not(None))
        with self._database.begin_read() as session:
            rows = session.execute(query).all()
            has_keys = has_created_keys(session)
        self._keys_by_digest = {
            key_digest: CachedKey(key_id, KeyScope(scope), SCOPE_RANKS[KeyScope(scope)], is_revoked)
            for key_digest, key_id, scope, is_revoked in rows
        }
        self.has_created_keys = has_keys
        self._refreshed_at = started_at

"""In-memory model cache, so that a prediction needs no database query.

A cached reference is valid until the change log invalidates it. Invalidation is always safe: the next request
queries the database. A background thread polls the log and preloads aliased models. When a cached alias
changes, its new model is loaded before the switch, so requests see no cache miss.
"""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request
from prometheus_client import Gauge
from sqlalchemy import select
from sqlalchemy.orm import Session
from starlette.concurrency import run_in_threadpool

from app.core.database import UNAVAILABLE_ERRORS
from app.core.errors import ServiceError
from app.core.resources import Resources
from app.models.change_log import get_current_revision, list_changes_after
from app.models.loaded_model import LoadedModel
from app.models.references import get_alias_refs, is_alias, resolve_model
from app.models.service import load_predictor_json, load_reference_json
from app.models.tables import Alias, Change, Model
from engine.core.errors import EngineError

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
# Preloading holds the GIL, so it is limited to this duration per poll.
_PRELOAD_SECONDS = 0.05
# Estimated memory of a loaded model: _BASE_BYTES + _MEMORY_PER_JSON_BYTE * the length of its JSON.
_MEMORY_PER_JSON_BYTE, _BASE_BYTES = 12, 20_000

_CACHED_MODELS_GAUGE = Gauge("fitwell_cached_models", "Models that this process holds in memory.")


@dataclass
class _CacheEntry:
    """A cached model with its estimated size, last access tick and the references that resolve to it."""

    model: LoadedModel
    size_bytes: int
    last_access_tick: int = 0
    refs: set[str] = field(default_factory=set)

    def get_eviction_key(self) -> tuple[bool, int]:
        """Return the eviction key, lowest first: unaliased before aliased, then least recently used."""
        return any(map(is_alias, self.refs)), self.last_access_tick


class ModelCache:
    """Thread-safe LRU cache of loaded models, limited to `model_cache_mb` or to one model that exceeds it."""

    def __init__(self, resources: Resources) -> None:
        """Create an empty cache of the models in `resources.database`, limited to `model_cache_mb`."""
        self._database = resources.database
        self._capacity_bytes = resources.settings.model_cache_mb << 20
        self._entries_by_id: dict[str, _CacheEntry] = {}
        self._entries_by_ref: dict[str, _CacheEntry] = {}
        self._access_counter = itertools.count()
        self._revision: int | None = None
        self._preload_queue: deque[tuple[str, ...]] = deque(maxlen=self._capacity_bytes // _BASE_BYTES)
        self._state_lock = threading.Lock()  # never held while waiting for the database; hits take no lock
        self._load_lock = threading.Lock()  # so that a burst of requests parses a model once
        self._wake_event = threading.Event()
        self.size_bytes = 0

    def __len__(self) -> int:
        return len(self._entries_by_id)

    def get_cached_model(self, ref: str) -> LoadedModel | None:
        """Return the model for `ref` and mark it as used, or None on a cache miss. Never blocks."""
        cache_entry = self._entries_by_ref.get(ref)
        if cache_entry is None:
            return None
        cache_entry.last_access_tick = next(self._access_counter)
        return cache_entry.model

    def get_model(self, ref: str) -> LoadedModel:
        """Return the model for `ref`, loading it on a cache miss. Raise 404 if it doesn't exist.

        A miss blocks on a database query, so use `fetch_model` on the event loop.
        """
        return self.get_cached_model(ref) or self._load_model((ref,))

    async def fetch_model(self, ref: str) -> LoadedModel:
        """Return the model for `ref`, loading it in a thread on a cache miss."""
        return self.get_cached_model(ref) or await run_in_threadpool(self.get_model, ref)

    def refresh_models(self) -> None:
        """Apply all committed changes to the cache. Call it before acknowledging a change to a client."""
        applied_revision = self._revision
        with self._database.begin_read() as session:
            latest_revision = get_current_revision(session)
            if latest_revision == applied_revision:
                return
            if applied_revision is not None and latest_revision > applied_revision:
                changes = list_changes_after(session, applied_revision)
                self._apply_changes(changes, self._load_alias_targets(session, changes))
            else:  # the first refresh, or the database was restored from a backup
                alias_query = select(Alias.name, Alias.alias).order_by(Alias.updated_at.desc())
                aliases = session.execute(alias_query.limit(self._preload_queue.maxlen))
                self._reset_cache(latest_revision, [get_alias_refs(name, alias) for name, alias in aliases])
        self._wake_event.set()

    @contextmanager
    def refresh_after_commit(self, transaction: AbstractContextManager[Session]) -> Iterator[Session]:
        """Run the block in `transaction`, then refresh the cache after the commit."""
        with transaction as session:
            yield session
        self.refresh_models()

    def preload_models(self, timeout_seconds: float) -> None:
        """Load the models of the aliases in the preload queue into the cache, for about `timeout_seconds`.

        Stop early if loading one would evict another aliased model.
        """
        deadline = time.monotonic() + timeout_seconds
        while self._preload_queue and time.monotonic() < deadline:
            refs = self._preload_queue.popleft()
            try:
                # The model may be deleted or invalid. A request for it reports the error.
                with suppress(ServiceError, EngineError):
                    self._load_model(refs, can_evict_aliased=False)
            except UNAVAILABLE_ERRORS:
                self._preload_queue.appendleft(refs)
                raise

    @contextmanager
    def run_poller(self) -> Iterator[None]:
        """Poll the change log in a background thread for the duration of the block."""
        stop_event = threading.Event()
        _CACHED_MODELS_GAUGE.set_function(self.__len__)
        self._poll_change_log()
        thread = threading.Thread(
            target=self._poll_until_stopped, args=(stop_event,), name="model-cache", daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            self._wake_event.set()
            thread.join(timeout=1)

    def _poll_until_stopped(self, stop_event: threading.Event) -> None:
        """Poll the change log every `POLL_SECONDS`, or sooner after a refresh, until `stop_event` is set."""
        while not stop_event.is_set():
            self._wake_event.clear()
            self._poll_change_log()
            self._wake_event.wait(POLL_SECONDS)

    def _poll_change_log(self) -> None:
        """Refresh the cache and preload models, without propagating errors."""
        try:
            self.refresh_models()
            self.preload_models(_PRELOAD_SECONDS)
        except UNAVAILABLE_ERRORS:
            pass  # Cached models are still served, and /readyz reports the outage.
        except Exception:
            log.exception("The model cache refresh failed")

    def _load_model(self, refs: tuple[str, ...], can_evict_aliased: bool = True) -> LoadedModel:
        """Load a model from the database, cache it under its equivalent references `refs`, and return it.

        If `can_evict_aliased` is False, it is not cached when that would evict a model that has an alias.
        """
        revision = self._revision
        with self._database.begin_read() as session:
            model_row = resolve_model(session, refs[0])
            with self._load_lock:
                cache_entry = self._get_or_build_entry(session, model_row)
                with self._state_lock:
                    if revision == self._revision:
                        self._insert_entry(cache_entry, refs, can_evict_aliased)
                    elif is_alias(refs[0]):  # a concurrent change may have made the lookup stale
                        self._preload_queue.appendleft(refs)
        return cache_entry.model

    def _get_or_build_entry(self, session: Session, model_row: Model) -> _CacheEntry:
        """Return the cached entry of `model_row`, or parse a new one without inserting it."""
        if cache_entry := self._entries_by_id.get(model_row.id):
            return cache_entry
        model_json = load_predictor_json(session, model_row.id)
        reference_json = load_reference_json(session, model_row.id)
        size_bytes = _BASE_BYTES + _MEMORY_PER_JSON_BYTE * (len(model_json) + len(reference_json or b""))
        return _CacheEntry(
            LoadedModel(model_row.id, model_row.name, model_row.version, model_json, reference_json),
            size_bytes,
        )

    def _load_alias_targets(self, session: Session, changes: Sequence[Change]) -> dict[int, _CacheEntry]:
        """Load the model that each cached alias points to after its latest change in `changes`.

        Return the cache entries, keyed by that change's revision. Deleted and invalid models are omitted.
        """
        latest_changes = {
            get_alias_refs(change.name, change.alias): change
            for change in changes
            if change.name and change.alias
        }
        alias_targets = {}
        for refs, change in latest_changes.items():
            is_cached = any(ref in self._entries_by_ref for ref in refs)
            if is_cached and change.model_id and (model_row := session.get(Model, change.model_id)):
                with suppress(ServiceError, EngineError):
                    alias_targets[change.revision] = self._get_or_build_entry(session, model_row)
        return alias_targets

    def _insert_entry(
        self, cache_entry: _CacheEntry, refs: tuple[str, ...], can_evict_aliased: bool = True
    ) -> None:
        """Cache `cache_entry` under the references `refs`, its model id and `name@version`.

        If `can_evict_aliased` is False, do nothing when that would evict a model that has an alias.
        """
        model = cache_entry.model
        cache_entry = self._entries_by_id.get(model.id, cache_entry)
        cache_entry.last_access_tick = next(self._access_counter)
        if not self._admit_entry(cache_entry, can_evict_aliased):
            return
        for ref in (*refs, model.id, *([f"{model.name}@{model.version}"] if model.name else [])):
            if previous_entry := self._entries_by_ref.get(ref):
                previous_entry.refs.discard(ref)
            self._entries_by_ref[ref] = cache_entry
            cache_entry.refs.add(ref)

    def _admit_entry(self, cache_entry: _CacheEntry, can_evict_aliased: bool) -> bool:
        """Evict entries until `cache_entry` fits, store it by model id, and return True.

        Return False and clear the preload queue if that would evict a model that has an alias and
        `can_evict_aliased` is False.
        """
        if cache_entry.model.id in self._entries_by_id:
            return True
        while self._entries_by_id and self.size_bytes + cache_entry.size_bytes > self._capacity_bytes:
            eviction_candidate = min(self._entries_by_id.values(), key=_CacheEntry.get_eviction_key)
            if eviction_candidate.get_eviction_key()[0] and not can_evict_aliased:
                self._preload_queue.clear()
                return False
            self._evict_entry(eviction_candidate)
        self._entries_by_id[cache_entry.model.id] = cache_entry
        self.size_bytes += cache_entry.size_bytes
        return True

    def _apply_changes(self, changes: Sequence[Change], alias_targets: dict[int, _CacheEntry]) -> None:
        """Apply the change log entries `changes` to the cache, and advance its revision.

        A changed alias is pointed at its entry in `alias_targets`, which is keyed by revision, or else is
        invalidated. A deleted model is evicted.
        """
        with self._state_lock:
            for change in changes:
                if change.revision <= (self._revision or 0):  # already applied by another thread
                    continue
                if change.name and change.alias and change.revision in alias_targets:
                    self._insert_entry(
                        alias_targets[change.revision], get_alias_refs(change.name, change.alias)
                    )
                elif change.name and change.alias:
                    refs = get_alias_refs(change.name, change.alias)
                    for ref in refs:
                        self._invalidate_ref(ref)
                    if change.model_id:
                        self._preload_queue.appendleft(refs)
                elif change.model_id in self._entries_by_id:
                    self._evict_entry(self._entries_by_id[change.model_id])
                self._revision = change.revision

    def _reset_cache(self, revision: int, preload_refs: list[tuple[str, ...]]) -> None:
        """Evict all entries, set the applied revision to `revision`, and queue `preload_refs` for loading."""
        with self._state_lock:
            for cache_entry in list(self._entries_by_id.values()):
                self._evict_entry(cache_entry)
            self._revision = revision
            self._preload_queue.extend(preload_refs)

    def _invalidate_ref(self, ref: str) -> None:
        """Remove `ref` from the cache without evicting its model."""
        if cache_entry := self._entries_by_ref.pop(ref, None):
            cache_entry.refs.discard(ref)

    def _evict_entry(self, cache_entry: _CacheEntry) -> None:
        """Remove `cache_entry` and all references to it."""
        for ref in list(cache_entry.refs):
            self._invalidate_ref(ref)
        del self._entries_by_id[cache_entry.model.id]
        self.size_bytes -= cache_entry.size_bytes


async def _get_model_cache(request: Request) -> ModelCache:
    """Return the application's model cache, as a FastAPI dependency."""
    cache: ModelCache = request.app.state.model_cache
    return cache


CacheDep = Annotated[ModelCache, Depends(_get_model_cache)]

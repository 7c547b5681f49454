"""The periodic sweep, which deletes orphan files and stale scratch directories left by crashes."""

import logging
import shutil
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import batched
from pathlib import Path

from sqlalchemy import Executable, delete, select, union

from app.api.idempotency import delete_expired_keys
from app.core.database import UNAVAILABLE_ERRORS, build_now_expression
from app.core.file_ownership import (
    StoredFile,
    delete_owned_files,
    list_files,
    log_claimable_files,
)
from app.core.resources import Resources
from app.core.storage import DATABASES_PREFIX
from app.datasets.tables import Dataset, Segment
from app.jobs.tables import Job

log = logging.getLogger(__name__)

REFERENCED_KEYS_QUERY: Executable = union(
    select(Dataset.key),
    select(Dataset.source_key).where(Dataset.source_key.is_not(None)),
    select(Segment.key),
    select(Segment.source_key),
    select(Job.output_key).where(Job.output_key.is_not(None)),
)
# A file is stored before its row commits, so a recent unreferenced file may not be an orphan.
MIN_ORPHAN_AGE = timedelta(hours=1)
MAX_SCRATCH_AGE = timedelta(days=1)
_INITIAL_DELAY_SECONDS = 60
_SWEEP_INTERVAL_SECONDS = 3600
_KEYS_PER_STATEMENT = 500
_MARKER_KEY = f"{DATABASES_PREFIX}/mark"


def write_store_marker(resources: Resources) -> None:
    """Write the marker file that disables the orphan deletion of a Fitwell 0.1.0 server on this store."""
    if _MARKER_KEY not in dict(resources.store.list_files(DATABASES_PREFIX)):
        resources.store.objects.put(_MARKER_KEY, b"")


def delete_orphans(resources: Resources) -> int:
    """Delete the stored files that this database owns but no dataset or job uses, and return their count.

    Files newer than `MIN_ORPHAN_AGE` are skipped. Also delete the expired records of files never stored.
    """
    cutoff = datetime.now(UTC) - MIN_ORPHAN_AGE
    mtimes_by_key = list_files(resources.store)
    # A batch job registers its output when it starts, and stores it when it ends.
    is_expired = StoredFile.created_at < build_now_expression(
        -resources.settings.job_seconds - MIN_ORPHAN_AGE.total_seconds()
    )
    with resources.database.begin_read() as session:
        referenced_keys = set(session.scalars(REFERENCED_KEYS_QUERY))
        records = session.execute(select(StoredFile.key, is_expired))
        unreferenced_records = [
            (key, has_expired) for key, has_expired in records if key not in referenced_keys
        ]
    missing_keys = [
        key for key, has_expired in unreferenced_records if has_expired and key not in mtimes_by_key
    ]
    for keys in batched(missing_keys, _KEYS_PER_STATEMENT, strict=False):
        with resources.database.begin_write() as session:
            session.execute(delete(StoredFile).where(StoredFile.key.in_(keys)))
    orphan_keys = [
        key for key, _ in unreferenced_records if key in mtimes_by_key and mtimes_by_key[key] < cutoff
    ]
    batches = batched(orphan_keys, _KEYS_PER_STATEMENT, strict=False)
    return sum(delete_owned_files(resources, keys) for keys in batches)


def delete_stale_scratch(directory: Path) -> None:
    """Delete the subdirectories of `directory` in which nothing was modified for `MAX_SCRATCH_AGE`."""
    cutoff = time.time() - MAX_SCRATCH_AGE.total_seconds()
    for scratch_path in directory.glob("*"):
        with suppress(FileNotFoundError):  # another process deleted it concurrently
            if max(path.stat().st_mtime for path in (scratch_path, *scratch_path.rglob("*"))) < cutoff:
                shutil.rmtree(scratch_path, ignore_errors=True)


def run_cleanup_sweep(resources: Resources) -> int:
    """Delete stale scratch directories, expired idempotency keys and old unreferenced stored files.

    Return the number of stored files deleted.
    """
    delete_stale_scratch(resources.store.scratch_dir)
    with resources.database.begin_write() as session:
        delete_expired_keys(session)
    write_store_marker(resources)
    return delete_orphans(resources)


def run_periodic_sweeps(resources: Resources, stop_event: threading.Event) -> None:
    """Delete unreferenced files and stale data with `run_cleanup_sweep` hourly, until `stop_event` is set.

    Log one warning if the database has records of stored files that it doesn't own.
    """
    has_warned = False
    with suppress(Exception):  # the first sweep retries both, and logs any error
        write_store_marker(resources)
        has_warned = log_claimable_files(resources)
    delay_seconds = _INITIAL_DELAY_SECONDS
    while not stop_event.wait(delay_seconds):
        delay_seconds = _SWEEP_INTERVAL_SECONDS
        try:
            has_warned = has_warned or log_claimable_files(resources)
            if deleted_count := run_cleanup_sweep(resources):
                log.info("Removed orphan files", extra={"files": deleted_count})
        except UNAVAILABLE_ERRORS:
            delay_seconds = _INITIAL_DELAY_SECONDS
        except Exception:
            log.exception("The sweep of orphan files failed")

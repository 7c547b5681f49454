"""A file that reserves disk space, so that deletions can commit when an SQLite database's disk is full."""

import os
import shutil
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from app.core.database import Database
from app.core.settings import MEGABYTE

RESERVE_BYTES = 16 * MEGABYTE

_lock = threading.Lock()
# By reserve file: the number of open blocks in this process, and the size to restore after the last one.
_block_counts: Counter[Path] = Counter()
_reserved_bytes_by_path: Counter[Path] = Counter()


@contextmanager
def release_disk_reserve(database: Database) -> Iterator[None]:
    """Delete the reserve file of `database` during the block if the disk is nearly full.

    The file occupies up to `RESERVE_BYTES`, which a deletion needs to commit on a full disk. It is created or
    restored when the last concurrent block exits. This is a no-op on Postgres.
    """
    if database.is_postgres:
        yield
        return
    path = Path(f"{database.url.database}.reserve")
    with _lock, suppress(OSError):
        _block_counts[path] += 1
        _reserved_bytes_by_path[path] = max(_reserved_bytes_by_path[path], path.stat().st_size)
        if shutil.disk_usage(path.parent).free < RESERVE_BYTES:
            path.unlink()
    try:
        yield
    finally:
        with _lock:
            _block_counts[path] -= 1
            if not _block_counts[path]:  # otherwise a concurrent deletion still needs the space
                _fill_reserve_file(path, _reserved_bytes_by_path.pop(path, 0))


def _fill_reserve_file(path: Path, previous_bytes: int) -> None:
    """Append random bytes to the reserve file at `path`, up to a size of `RESERVE_BYTES`.

    `previous_bytes` is the file's size before it was released. File system errors are ignored.
    """
    with suppress(OSError), path.open("ab", buffering=0) as file:
        # Above `previous_bytes`, allocate at most half of the free space, so a small disk stays usable.
        available_bytes = max(previous_bytes, file.tell() + shutil.disk_usage(path).free // 2)
        # Random bytes, because a compressing file system allocates nothing for zeros.
        file.write(os.urandom(max(min(RESERVE_BYTES, available_bytes) - file.tell(), 0)))

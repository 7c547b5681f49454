"""Disk cache for shards streamed from object storage, so that a job downloads each one only once."""

import os
import pickle
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from engine.data.table import Table

# The same disk may contain the database and the caches of other jobs.
_MAX_FREE_DISK_FRACTION = 0.5


class ShardCache:
    """Append-only cache of pickled shards in one file, indexed by `(length, offset)` extents."""

    def __init__(self, descriptor: int, directory: Path) -> None:
        """Create an empty cache in the open file `descriptor`, which is on the disk of `directory`."""
        self._descriptor, self._directory = descriptor, directory
        self._extents: dict[int, tuple[int, int]] = {}
        self._end_offset = 0
        self._lock = threading.Lock()

    def get_shard(self, key: int, download_shard: Callable[[], Table]) -> Table:
        """Return the shard cached under `key`, or else from `download_shard`, cached if disk space allows."""
        if file_extent := self._extents.get(key):
            table: Table = pickle.loads(os.pread(self._descriptor, *file_extent))
            return table
        table = download_shard()
        with self._lock, suppress(OSError):
            if self._end_offset < _MAX_FREE_DISK_FRACTION * (
                self._end_offset + shutil.disk_usage(self._directory).free
            ):
                content = pickle.dumps(table, pickle.HIGHEST_PROTOCOL)
                if os.pwrite(self._descriptor, content, self._end_offset) == len(content):
                    self._extents[key] = len(content), self._end_offset
                    self._end_offset += len(content)
        return table


@contextmanager
def open_shard_cache(directory: Path) -> Iterator[ShardCache]:
    """Yield an empty `ShardCache` backed by a temporary file in `directory`.

    The file is unlinked, so its disk space is freed even if the job is killed.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=directory) as file:
        yield ShardCache(file.fileno(), directory)

"""Flushing of files and directories to permanent storage."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path


def sync_path(path: Path) -> None:
    """Flush the file or directory at `path` to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        # On macOS, fsync leaves the data in the drive's cache. Network file systems reject the full flush.
        if full_sync_command := getattr(fcntl, "F_FULLFSYNC", None):
            with suppress(OSError):
                fcntl.fcntl(descriptor, full_sync_command)
    finally:
        os.close(descriptor)

"""Reading of an uploaded file while it is still being written."""

import os
import time
from typing import BinaryIO

from app.ingest.formats.encoding import is_ascii_text

# Below this transfer rate, parsing time is negligible and doesn't justify blocking a pool process.
_MIN_BYTES_PER_SECOND = 10_000_000
_GRACE_SECONDS = 1.0
_POLL_SECONDS = 0.001


class IncompleteFileError(Exception):
    """The file can't be parsed until the upload is complete."""


class PartialFile:
    """Seekable view of a growing file whose final length is `final_size_bytes`.

    Only ASCII content is supported: other content requires encoding detection or decompression.
    """

    def __init__(self, file: BinaryIO, final_size_bytes: int) -> None:
        """Wrap the growing `file`, whose size will be `final_size_bytes`, and start the transfer timer."""
        self._file, self._final_size_bytes = file, final_size_bytes
        self._start_time = time.monotonic()

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        """Seek to `offset`: absolute, or relative to the complete upload's size if `whence` is `SEEK_END`."""
        return self._file.seek(self._final_size_bytes + offset if whence == os.SEEK_END else offset)

    def read(self, size: int = -1, /) -> bytes:
        """Wait until the next `size` bytes (-1: all) are uploaded, and return them.

        Raise `IncompleteFileError` if they are not ASCII.
        """
        self._wait_for_file_size(
            self._final_size_bytes if size < 0 else min(self._file.tell() + size, self._final_size_bytes)
        )
        chunk = self._file.read(size)
        if not is_ascii_text(chunk):
            raise IncompleteFileError
        return chunk

    def _wait_for_file_size(self, min_size_bytes: int) -> None:
        """Poll until the file has `min_size_bytes`. Raise `IncompleteFileError` on timeout or deletion."""
        while (file_status := os.fstat(self._file.fileno())).st_size < min_size_bytes:
            deadline = self._start_time + _GRACE_SECONDS + file_status.st_size / _MIN_BYTES_PER_SECOND
            if (
                time.monotonic() > deadline or not file_status.st_nlink
            ):  # an aborted upload's file is unlinked
                raise IncompleteFileError
            time.sleep(_POLL_SECONDS)

"""The service's one error class. It becomes an RFC 9457 problem response, or a job's `error`."""

import errno
import os
from collections.abc import Mapping

RETRY_AFTER_HEADERS = {"Retry-After": "1"}


class ServiceError(Exception):
    """An error with an HTTP `status`, a stable `code`, and a `detail` naming the cause and the fix."""

    def __init__(self, status: int, code: str, detail: str, headers: Mapping[str, str] | None = None) -> None:
        """Store the HTTP `status`, the error `code`, the message `detail` and extra response `headers`."""
        super().__init__(status, code, detail, headers)
        self.status = status
        self.code = code
        self.detail = detail
        self.headers = headers

    def __str__(self) -> str:
        """Return the error message, `detail`."""
        return self.detail


def is_disk_full_error(error: BaseException | None) -> bool:
    """Return whether `error` reports a full disk, an exceeded quota or a file size limit.

    It matches the message text, because Rust libraries and database drivers discard the errno.
    """
    disk_full_messages = (
        *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)),
        "database or disk is full",
    )
    return any(message in str(error) for message in disk_full_messages)

"""A job's memory limits, and the errors for an exceeded limit or a crash."""

from app.core.errors import ServiceError
from app.core.settings import MEGABYTE, Settings

_MAX_RETAINED_BYTES = 512 * MEGABYTE
_MEMORY_HINT = "Use fewer rows, features or terms, or raise FITWELL_JOB_MEMORY_MB."


def get_memory_limit_bytes(settings: Settings) -> int:
    """Return `settings.job_memory_mb` in bytes."""
    return settings.job_memory_mb * MEGABYTE


def is_over_retention_limit(retained_bytes: int, settings: Settings) -> bool:
    """Return whether `retained_bytes` is high enough that the child process must be replaced.

    Allocators retain some of the memory that a large job frees, and only process exit reliably releases it.
    """
    return retained_bytes > min(_MAX_RETAINED_BYTES, get_memory_limit_bytes(settings))


def create_memory_limit_error(settings: Settings) -> ServiceError:
    """Return the error for a job that exceeded `job_memory_mb`."""
    detail = f"The job ran out of memory: its limit is {settings.job_memory_mb:,} MB. {_MEMORY_HINT}"
    return ServiceError(422, "memory_limit", detail)


def create_time_limit_error(settings: Settings) -> ServiceError:
    """Return the error for a job that exceeded `job_seconds`."""
    detail = (
        f"The job exceeded its time limit of {settings.job_seconds:g} seconds. "
        "Use fewer epochs, folds or candidates, or raise FITWELL_JOB_SECONDS."
    )
    return ServiceError(422, "time_limit", detail)


def create_crash_error(exit_description: str) -> ServiceError:
    """Return the 500 error for a job process that crashed.

    `exit_description` is a phrase such as "exited with status 1".
    """
    detail = (
        f"The process that ran the job {exit_description}. If the machine ran out of memory, "
        "add memory or reduce the job; otherwise see the worker's log."
    )
    return ServiceError(500, "worker_crashed", detail)

"""The CPU and memory limits of this process's Linux control group, such as a container's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MOUNT_DIRECTORY = Path("/sys/fs/cgroup")
_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


def _read_cgroup_limits(controller: str, *file_names: str) -> Iterator[list[int]]:
    """Yield the integers in `file_names` for this process's `controller` cgroup and each ancestor.

    A cgroup without those files, or without a limit ("max" in version 2, -1 in version 1), is skipped.
    """
    with suppress(OSError):
        for line in _MEMBERSHIP_FILE.read_text().splitlines():
            _, controllers, cgroup_path = line.split(":", 2)
            # Version 2 has one unnamed hierarchy; version 1 mounts one for each controller.
            if controllers and controller not in controllers.split(","):
                continue
            hierarchy_root = _MOUNT_DIRECTORY / (controller if controllers else "")
            relative_path = PurePosixPath(cgroup_path).relative_to("/")
            for path in (relative_path, *relative_path.parents):
                with suppress(OSError, ValueError):
                    tokens = " ".join(
                        (hierarchy_root / path / name).read_text() for name in file_names
                    ).split()
                    if (limit_values := [int(token) for token in tokens])[0] > 0:
                        yield limit_values


def get_cpu_limit() -> float:
    """Return the CPU quota of this process's cgroup in cores, or infinity if there is none."""
    cgroup_limits = (
        *_read_cgroup_limits("cpu", "cpu.max"),
        *_read_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    )
    return min(
        (
            quota_microseconds / period_microseconds
            for quota_microseconds, period_microseconds in cgroup_limits
        ),
        default=math.inf,
    )


def get_memory_limit_bytes() -> float:
    """Return the cgroup memory limit in bytes, or infinity if there is none."""
    cgroup_limits = (
        *_read_cgroup_limits("memory", "memory.max"),
        *_read_cgroup_limits("memory", "memory.limit_in_bytes"),
    )
    return min((limit_bytes for (limit_bytes,) in cgroup_limits), default=math.inf)


def limit_thread_count() -> None:
    """Default OMP_NUM_THREADS to the CPU quota, for this process and its children.

    BLAS starts a thread for each core of the host, and the kernel throttles those beyond the quota.
    """
    cpu_limit = get_cpu_limit()
    if cpu_limit < (os.process_cpu_count() or 1):
        os.environ.setdefault("OMP_NUM_THREADS", str(math.ceil(cpu_limit)))

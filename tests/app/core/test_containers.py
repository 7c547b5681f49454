"""Settings under Kubernetes and under control group limits, in the kernel's documented file formats."""

import math
import os

import pytest

from app.core import cgroups
from app.core.settings import Settings

VERSION_2 = {
    "membership": "0::/pod/container\n",
    "pod/cpu.max": "150000 100000\n",
    "pod/memory.max": "max\n",
    "pod/container/cpu.max": "max 100000\n",
    "pod/container/memory.max": f"{2 << 30}\n",
}
# Docker mounts the container's cgroup as the root, although the membership file has the host's path.
VERSION_1 = {
    "membership": "5:memory:/docker/1f\n3:cpu,cpuacct:/docker/1f\n1:name=systemd:/docker/1f\n",
    "cpu/cpu.cfs_quota_us": "75000\n",
    "cpu/cpu.cfs_period_us": "50000\n",
    "memory/memory.limit_in_bytes": f"{2 << 30}\n",
}
UNLIMITED = VERSION_1 | {
    "cpu/cpu.cfs_quota_us": "-1\n",
    "memory/memory.limit_in_bytes": "9223372036854771712\n",
}


@pytest.fixture
def mount_cgroups(monkeypatch, tmp_path):
    """Return a function that installs mock files as the control groups of a host with 64 cores."""
    monkeypatch.setattr(cgroups, "_MOUNT_DIRECTORY", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(os, "environ", {})

    def write_files(files):
        """Write `files`, a mapping of relative path to text, under the mock mount directory."""
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write_files


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_default_thread_count_and_job_memory_under_cgroup_match_limits(mount_cgroups, files):
    mount_cgroups(files)
    cgroups.limit_thread_count()
    assert (cgroups.get_cpu_limit(), os.environ["OMP_NUM_THREADS"]) == (1.5, "2")
    assert [Settings(workers=worker_count).job_memory_mb for worker_count in (0, 1, 2, 8)] == [
        1398,
        1398,
        574,
        200,
    ]
    assert Settings(job_memory_mb=3000).job_memory_mb == 3000


@pytest.mark.parametrize("files", [UNLIMITED, {}])
def test_default_thread_count_and_job_memory_without_cgroup_limits_are_unchanged(mount_cgroups, files):
    mount_cgroups(files)
    cgroups.limit_thread_count()
    assert (cgroups.get_cpu_limit(), Settings().job_memory_mb) == (math.inf, 4096)
    assert "OMP_NUM_THREADS" not in os.environ


def test_port_setting_with_kubernetes_service_link_uses_default(monkeypatch):
    monkeypatch.setenv("FITWELL_PORT", "tcp://127.0.0.1:80")
    assert (Settings().port, Settings(port=9000).port) == (8000, 9000)

"""Scheduling, retries and cancellation in a pool of real processes."""

import os
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from app.core import process_pool
from app.core.disconnects import ClientDisconnectedError, disconnect_event
from app.core.errors import ServiceError
from app.core.process_pool import PoolConfig, ProcessPool
from app.core.settings import Settings
from tests.support.programs import wait_until
from tests.support.server import ROOT


@pytest.fixture
def task_pool(monkeypatch):
    """Yield a `ProcessPool` that runs one long task at a time, and whose processes can import this module."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    config = PoolConfig(os.getpid, 1, "The task", ServiceError(422, "damaged_file", "It crashed."))
    with closing(ProcessPool(config, Settings(job_nice=0))) as task_pool:
        yield task_pool


def record_pid(log_path):
    """Append this process's id to `log_path`, and return the number of ids in it."""
    with log_path.open("a") as file:
        file.write(f"{os.getpid()}\n")
    return len(read_pids(log_path))


def read_pids(log_path):
    """Return the process ids in `log_path`."""
    return list(map(int, log_path.read_text().split())) if log_path.exists() else []


def kill_current_process(log_path, signal_number, failure_count):
    """Kill this process with `signal_number` on the first `failure_count` calls, then return "done".

    Calls are counted across processes in the file `log_path`.
    """
    if record_pid(log_path) <= failure_count:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), signal_number)
    return "done"


def run_until_file_exists(log_path, stop_path, sleep_seconds=0.01):
    """Append this process's id to `log_path`, poll for `stop_path` every `sleep_seconds`; return "done"."""
    record_pid(log_path)
    while not stop_path.exists():
        time.sleep(sleep_seconds)
    return "done"


def test_run_task_with_process_killed_once_is_retried(task_pool, tmp_path):
    assert task_pool.run_task(kill_current_process, tmp_path / "log", signal.SIGKILL, 1) == "done"


@pytest.mark.parametrize(
    ("signal_number", "expected"),
    [(signal.SIGKILL, (503, "helper_lost")), (signal.SIGSEGV, (422, "damaged_file"))],
)
def test_run_task_with_process_killed_twice_raises_422_for_sigsegv_and_503_for_sigkill(
    task_pool, tmp_path, signal_number, expected
):
    with pytest.raises(ServiceError) as error_info:
        task_pool.run_task(kill_current_process, tmp_path / "log", signal_number, 2)
    assert (error_info.value.status, error_info.value.code) == expected


def test_short_task_runs_while_long_and_cpu_bound_tasks_are_pending(task_pool, tmp_path, monkeypatch):
    long_task_log, cpu_bound_task_log, stop_path = (
        tmp_path / "long",
        tmp_path / "cpu_bound",
        tmp_path / "stop",
    )
    with ThreadPoolExecutor() as executor:
        try:
            tasks = [
                executor.submit(task_pool.run_task, run_until_file_exists, long_task_log, stop_path)
                for _ in "ab"
            ]
            wait_until(lambda: read_pids(long_task_log))
            assert task_pool.run_short_task(record_pid, tmp_path / "short") == 1
            with monkeypatch.context() as patch:
                patch.setattr(process_pool, "_SHORT_TASK_CPU_SECONDS", 0.1)
                tasks.append(
                    executor.submit(
                        task_pool.run_short_task, run_until_file_exists, cpu_bound_task_log, stop_path, 0
                    )
                )
                wait_until(lambda: read_pids(cpu_bound_task_log))
            assert executor.submit(task_pool.run_short_task, abs, -1).result(60) == 1
            assert len(read_pids(long_task_log)) == 1
        finally:
            stop_path.touch()
        assert [task.result() for task in tasks] == ["done"] * 3
    assert len(read_pids(cpu_bound_task_log)) == 2


def test_tasks_of_disconnected_client_are_killed_or_never_started(task_pool, tmp_path):
    event, log_path = threading.Event(), tmp_path / "log"

    def run_request():
        """Run `run_until_file_exists` in `task_pool`, with `event` as the client's disconnect event."""
        disconnect_event.set(event)
        task_pool.run_task(run_until_file_exists, log_path, tmp_path / "stop")

    with ThreadPoolExecutor() as executor, closing(task_pool):
        requests = [executor.submit(run_request) for _ in range(2)]
        wait_until(lambda: read_pids(log_path))
        event.set()
        assert [type(request.exception(60)) for request in requests] == [ClientDisconnectedError] * 2
        (pid,) = read_pids(log_path)
        assert not psutil.pid_exists(pid)

"""The supervisor's handle on its child process. No method blocks on the child, which may be unresponsive."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import psutil

from app.core.resources import Resources
from app.core.subprocesses import ChildProcess
from app.jobs.queue import ProgressReport
from app.worker.messages import READY, Task, TaskFinished, TaskStarted


class JobProcess(ChildProcess):
    """A child process that computes jobs. Socket I/O runs in a thread; `report` is the latest progress."""

    def __init__(self, resources: Resources) -> None:
        super().__init__("app.worker.bootstrap", resources.settings.job_nice)
        self._last_running_at = time.monotonic()
        self._initial_resident_bytes: int | None = None
        self._job_start_resident_bytes: int | None = None
        self.report: ProgressReport | None = None
        self._io_executor = ThreadPoolExecutor(1, thread_name_prefix="child")
        self.ready_future = self._io_executor.submit(self._perform_handshake, resources)

    def _perform_handshake(self, resources: Resources) -> str | None:
        """Send the settings and the store in `resources` to the child process, and wait for its reply.

        Return None if the child is ready for jobs, or else its startup error message.
        """
        with suppress(EOFError, OSError):
            self.connection.send((resources.settings, resources.store))
            message: str = self.connection.recv()
            return None if message == READY else message
        return "the job process exited before it was ready"

    def start_task(self, task: Task) -> Future[TaskFinished | None]:
        """Send `task` to the child. The future resolves to its final message, or None if the child died."""
        self.report = self._job_start_resident_bytes = None
        return self._io_executor.submit(self._run_task, task)

    def _run_task(self, task: Task) -> TaskFinished | None:
        """Send `task`, record memory and progress messages, and return `TaskFinished`, or None on EOF."""
        with suppress(EOFError, OSError):
            self.connection.send(task)
            while not isinstance(message := self.connection.recv(), TaskFinished):
                if isinstance(message, TaskStarted):
                    self._job_start_resident_bytes = message.resident_bytes
                    self._initial_resident_bytes = self._initial_resident_bytes or message.resident_bytes
                else:
                    self.report = message
            return message
        return None

    def get_job_memory_bytes(self) -> int:
        """Return the increase in the child process's resident memory since the current job started."""
        return self._get_rss_increase_bytes(self._job_start_resident_bytes)

    def get_retained_bytes(self) -> int:
        """Return the increase in the child process's resident memory since its first job started."""
        return self._get_rss_increase_bytes(self._initial_resident_bytes)

    def _get_rss_increase_bytes(self, baseline_bytes: int | None) -> int:
        """Return the current RSS minus `baseline_bytes`, or 0 if there is no baseline yet."""
        return 0 if baseline_bytes is None else self.get_resident_bytes() - baseline_bytes

    def get_suspended_seconds(self) -> float:
        """Return how long the process has been suspended (SIGSTOP) in seconds, or 0 if it isn't.

        The time is measured from the last call that found it running, so call this periodically.
        """
        with suppress(psutil.Error):
            if self._process.status() == psutil.STATUS_STOPPED:
                return time.monotonic() - self._last_running_at
        self._last_running_at = time.monotonic()
        return 0.0

    def close(self) -> str:
        """Kill the process, release its I/O thread and socket, and return its exit status as a phrase."""
        exit_description = super().close()
        self._io_executor.shutdown()
        self.connection.close()
        return exit_description

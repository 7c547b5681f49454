"""The child process that computes jobs. It is reused between jobs, and exits with its supervisor."""

import gc
import logging
import os
import threading
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue

import psutil
from numba.core import event

from app.core import logging as logs
from app.core.errors import ServiceError
from app.core.problem_details import convert_to_service_error
from app.core.settings import Settings
from app.core.storage import Store
from app.jobs.handlers import JobOutput
from app.jobs.queue import ProgressReport
from app.worker import limits, tasks, warmup
from app.worker.messages import READY, Task, TaskFinished, TaskStarted
from app.worker.progress import ProgressTracker

log = logging.getLogger(__name__)

REPORT_INTERVAL_SECONDS = 0.1
# Idle time before each warm-up step except the first, so that none starts between consecutive jobs.
WARMUP_DELAY_SECONDS = 1.0
_COMPILING_REPORT = ProgressReport({"stage": "compiling"}, {"epoch": [], "cost": []})


class SupervisorConnection:
    """The child's end of the socket. A thread receives tasks and sends progress without blocking the fit."""

    def __init__(self, connection: Connection) -> None:
        """Register the compilation listener, send `READY` on `connection`, and start the message thread."""
        self.tasks: SimpleQueue[Task] = SimpleQueue()
        self._connection = connection
        self._send_lock = threading.Lock()
        self._tracker: ProgressTracker | None = None
        self._compilation_listener = warmup.CompilationListener()
        event.register("numba:compile", self._compilation_listener)
        connection.send(READY)
        threading.Thread(target=self._run_message_thread, daemon=True).start()

    def start_task(self) -> ProgressTracker:
        """Send `TaskStarted` with this process's resident memory, and return a new progress tracker."""
        with self._send_lock:
            self._connection.send(TaskStarted(psutil.Process().memory_info().rss))
            self._tracker = ProgressTracker()
            return self._tracker

    def finish_task(self, message: TaskFinished) -> None:
        """Stop reporting progress and send `message`."""
        with self._send_lock:
            self._tracker = None
            self._connection.send(message)

    def _run_message_thread(self) -> None:
        """Exchange messages until the connection fails, then exit the process."""
        try:
            with suppress(EOFError, OSError):
                self._exchange_messages()
        except Exception:
            log.exception("Communication with the supervisor failed")
        # The socket closes whenever the supervisor exits, even on SIGKILL.
        os._exit(1)

    def _exchange_messages(self) -> None:
        """Queue incoming tasks, and send the progress report whenever it has changed."""
        last_report = None
        while True:
            if self._connection.poll(REPORT_INTERVAL_SECONDS):
                self.tasks.put(self._connection.recv())
                last_report = None
            with self._send_lock:
                if (report := self._get_progress_report()) not in (None, last_report):
                    self._connection.send(report)
                    last_report = report

    def _get_progress_report(self) -> ProgressReport | None:
        """Return the current job's progress, or None if there is no job.

        While Numba is compiling, the stage is `compiling`, also for a job that is still queued in `tasks`.
        """
        if self._compilation_listener.is_compiling and (self._tracker is not None or not self.tasks.empty()):
            return _COMPILING_REPORT
        return None if self._tracker is None else self._tracker.build_report()


class _WarmupInterrupted(BaseException):
    """Aborts a warm-up step. It isn't an `Exception`, so the engine can't catch it as a failed fit."""


def _freeze_live_objects() -> None:
    """Collect garbage, then exclude all remaining objects from later collections.

    Scanning Numba's compiled functions would add 0.1 s to a fit with many columns.
    """
    gc.collect()
    gc.freeze()


def _run_next_warmup_step(supervisor: SupervisorConnection, pending_steps: deque[str]) -> None:
    """Run the first warm-up fit named in `pending_steps`, and remove it from that queue.

    If `supervisor` receives a task meanwhile, the fit is aborted and stays in the queue.
    """

    def raise_if_task_queued() -> None:
        """Abort the warm-up step if a task is waiting."""
        if not supervisor.tasks.empty():
            raise _WarmupInterrupted

    try:
        warmup.run_warmup_step(pending_steps[0], raise_if_task_queued)
    except _WarmupInterrupted:
        return
    except Exception:
        log.exception("A warm-up step failed")
    pending_steps.popleft()
    _freeze_live_objects()


def _run_task(supervisor: SupervisorConnection, task: Task, context: tasks.JobContext) -> None:
    """Compute `task`, and send its output or error to `supervisor`."""
    tracker = supervisor.start_task()
    result: JobOutput | ServiceError
    with logs.bind_log_fields(job_id=task.claim.job_id):
        try:
            result = tasks.compute_output(task, context, tracker.record_progress)
        except MemoryError:
            result = limits.create_memory_limit_error(context.settings)
        except Exception as error:
            result = convert_to_service_error(error)
        supervisor.finish_task(TaskFinished(result, tracker.build_report()))


def run_jobs(connection: Connection, settings: Settings, store: Store) -> None:
    """Compute the jobs received on `connection`. While idle, run small fits that load Numba's kernels."""
    context = tasks.JobContext(settings, store)
    supervisor = SupervisorConnection(connection)
    pending_steps = deque(warmup.WARMUP_STEPS)
    timeout_seconds = REPORT_INTERVAL_SECONDS  # long enough for a job that is already queued to arrive
    while True:
        try:
            _run_task(
                supervisor, supervisor.tasks.get(timeout=timeout_seconds if pending_steps else None), context
            )
        except Empty:
            _run_next_warmup_step(supervisor, pending_steps)
        timeout_seconds = WARMUP_DELAY_SECONDS

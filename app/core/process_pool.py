"""Process pools for the API's CPU-intensive work: table parsing, chart rendering and large predictions.

This work uses every core and much memory, holds the GIL, and can crash a native library. Low-priority
processes isolate small requests from it. A process starts on demand and exits after an idle timeout.
A task must be repeatable: it runs again if its process dies, or if it is preempted.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, ParamSpec, TypeVar

import anyio

from app.core.disconnects import check_client_connected
from app.core.errors import RETRY_AFTER_HEADERS, ServiceError
from app.core.imports import suspend_garbage_collection
from app.core.message_stream import receive_message, send_message
from app.core.settings import MEGABYTE, Settings
from app.core.subprocesses import ChildProcess
from engine.core.errors import EngineError

log = logging.getLogger(__name__)

Params = ParamSpec("Params")
Result = TypeVar("Result")

_IDLE_TIMEOUT_SECONDS = 900
_POLL_SECONDS = 0.05
_MAX_IDLE_RESIDENT_BYTES = 700 * MEGABYTE
# Libraries use much of this regardless of the input, so a lower `job_memory_mb` doesn't apply to pools.
_MIN_MEMORY_LIMIT_MB = 1024
# Includes the start of a new process, which takes about a second.
_SHORT_TASK_CPU_SECONDS = 3.0
# Minimum run time before a disconnect aborts a task. Replacing its process takes about as long.
_DISCONNECT_GRACE_SECONDS = 2.0
# glibc would return freed buffers to the kernel, and their page faults take up to a third of the next task.
ALLOCATOR_VARIABLES = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}


@dataclass(frozen=True, eq=False)
class PoolConfig:
    """The configuration of one pool. It is hashed by identity, as the key in `ProcessPools`."""

    initializer: Callable[[], None]  # runs once in each process, to import dependencies
    max_long_tasks: int
    task_description: str  # the capitalized subject of error messages
    crash_error: ServiceError | None = None  # for a task that crashes native code twice; None for a 503
    default_environment: Mapping[str, str] = field(default_factory=dict)  # variables for its processes


class _PreemptedError(Exception):
    """A short task exceeded `_SHORT_TASK_CPU_SECONDS` while `max_long_tasks` others were running."""


class _ProcessLostError(Exception):
    """The process of a task died. The argument is `ChildProcess.has_crashed`."""


class ProcessPool:
    """Child processes that run functions under memory and time limits.

    There is one more process than `config.max_long_tasks`, so short tasks never wait for long ones to end.
    """

    def __init__(self, config: PoolConfig, settings: Settings) -> None:
        """Create an empty process pool from `config`. `settings` sets its memory and time limits."""
        self._config, self._settings = config, settings
        self._long_task_semaphore = threading.Semaphore(config.max_long_tasks)
        self._process_semaphore = threading.Semaphore(config.max_long_tasks + 1)
        self._long_thread_limiter = anyio.CapacityLimiter(config.max_long_tasks)
        self._short_thread_limiter = anyio.CapacityLimiter(config.max_long_tasks + 1)
        self._lock = threading.Lock()
        self._idle_timers: dict[ChildProcess, threading.Timer] = {}
        self._busy_processes: set[ChildProcess] = set()
        self._is_closed = False

    def run_task(
        self, function: Callable[Params, Result], *args: Params.args, **kwargs: Params.kwargs
    ) -> Result:
        """Call the module-level `function` in a pool process, and return its result or raise its error."""
        with self._long_task_semaphore:
            return self._run_with_retry(partial(function, *args, **kwargs), is_short=False)

    def run_short_task(
        self, function: Callable[Params, Result], *args: Params.args, **kwargs: Params.kwargs
    ) -> Result:
        """Call `function` in a pool process without queueing behind long tasks, and return its result.

        After `_SHORT_TASK_CPU_SECONDS` of CPU time, the call counts as a long task. If `max_long_tasks` long
        tasks are already running, its process is killed and the call is restarted through `run_task`.
        """
        with suppress(_PreemptedError):
            return self._run_with_retry(partial(function, *args, **kwargs), is_short=True)
        return self.run_task(function, *args, **kwargs)

    async def run_task_async(
        self, function: Callable[Params, Result], *args: Params.args, **kwargs: Params.kwargs
    ) -> Result:
        """Call `function` in a pool process from the event loop, and return its result.

        This is the asynchronous form of `run_task`. A queued call doesn't occupy a thread.
        """
        return await anyio.to_thread.run_sync(
            lambda: self.run_task(function, *args, **kwargs), limiter=self._long_thread_limiter
        )

    async def run_short_task_async(
        self, function: Callable[Params, Result], *args: Params.args, **kwargs: Params.kwargs
    ) -> Result:
        """Call `function` in a pool process from the event loop, without queueing behind long tasks.

        This is the asynchronous form of `run_short_task`. A queued call doesn't occupy a thread.
        """
        with suppress(_PreemptedError):
            return await anyio.to_thread.run_sync(
                lambda: self._run_with_retry(partial(function, *args, **kwargs), is_short=True),
                limiter=self._short_thread_limiter,
            )
        return await self.run_task_async(function, *args, **kwargs)

    def prestart_process(self) -> None:
        """Start an idle process if the pool is empty, without waiting for it to initialize."""
        with self._lock:
            if not self._idle_timers and not self._busy_processes:
                self._mark_process_idle(self._start_process())

    def close(self) -> None:
        """Mark the pool as closed, and kill all of its idle and busy processes."""
        with self._lock:
            self._is_closed = True
            for process in (*self._idle_timers, *self._busy_processes):
                process.close()

    def _run_with_retry(self, task: Callable[[], Result], is_short: bool) -> Result:
        """Run `task` in a pool process and return its result, retrying once if the process dies.

        If it dies twice, raise the pool's `crash_error` for two native crashes, and otherwise a 503. If
        `is_short` is true, the task can be preempted with `_PreemptedError`.
        """
        crash_flags: list[bool] = []
        while len(crash_flags) < 2 and not self._is_closed:
            try:
                with self._process_semaphore:
                    check_client_connected()
                    with self._acquire_process() as process:
                        result: Result | Exception = self._execute_with_limits(process, task, is_short)
            except _ProcessLostError as error:
                crash_flags.append(error.args[0])
                continue
            if isinstance(result, Exception):
                raise result
            return result
        if self._config.crash_error and crash_flags == [True, True]:
            raise ServiceError(*self._config.crash_error.args)
        detail = (
            f"{self._config.task_description} failed, because its process was killed or exited. "
            "Retry. If it recurs, check the server's memory and log."
        )
        raise ServiceError(503, "helper_lost", detail, RETRY_AFTER_HEADERS)

    @contextmanager
    def _acquire_process(self) -> Iterator[ChildProcess]:
        """Yield an idle process, or a new one if none is idle.

        Afterwards, return it to the pool, or kill it if the block raised or its RSS reached
        `_MAX_IDLE_RESIDENT_BYTES`.
        """
        with self._lock:
            process = self._pop_idle_process() or self._start_process()
            self._busy_processes.add(process)
        is_reusable = False
        try:
            yield process
            is_reusable = process.get_resident_bytes() < _MAX_IDLE_RESIDENT_BYTES
        finally:
            with self._lock:
                self._busy_processes.remove(process)
                (self._mark_process_idle if is_reusable else ChildProcess.close)(process)

    def _pop_idle_process(self) -> ChildProcess | None:
        """Remove and return the most recently used idle process that is alive, or None."""
        while self._idle_timers:
            process, idle_timer = self._idle_timers.popitem()
            idle_timer.cancel()
            if process.is_alive:
                return process
        return None

    def _mark_process_idle(self, process: ChildProcess) -> None:
        """Add `process` to the idle set and start its idle timer. The caller must hold `self._lock`."""
        self._idle_timers[process] = idle_timer = threading.Timer(
            _IDLE_TIMEOUT_SECONDS, self._close_idle_process, [process]
        )
        idle_timer.daemon = True
        idle_timer.start()

    def _close_idle_process(self, process: ChildProcess) -> None:
        """Kill `process` when its idle timer fires, unless it has been acquired since."""
        with self._lock:
            if self._idle_timers.pop(process, None):
                process.close()

    def _start_process(self) -> ChildProcess:
        """Start and return a child process, after sending it the pool's initializer and the settings."""
        process = ChildProcess(__name__, self._settings.job_nice, self._config.default_environment)
        process.connection.send((self._config.initializer, self._settings))
        return process

    def _execute_with_limits(self, process: ChildProcess, task: object, is_short: bool) -> Any:
        """Send `task` to `process`, and return its result or exception, enforcing memory and time limits.

        If `is_short` is true, the task must acquire a long-task slot after `_SHORT_TASK_CPU_SECONDS`, or
        `_PreemptedError` is raised. Raise `_ProcessLostError` if the process dies.
        """
        started_at = time.monotonic()
        cpu_deadline = process.get_cpu_seconds() + _SHORT_TASK_CPU_SECONDS if is_short else None
        try:
            with ExitStack() as exit_stack:
                send_message(process.connection, task)
                while not process.connection.poll(_POLL_SECONDS):
                    self._check_process_limits(process, time.monotonic() - started_at)
                    if cpu_deadline is not None and process.get_cpu_seconds() > cpu_deadline:
                        if not self._long_task_semaphore.acquire(blocking=False):
                            raise _PreemptedError
                        exit_stack.callback(self._long_task_semaphore.release)
                        cpu_deadline = None
                return receive_message(process.connection)
        except EOFError, OSError:
            log.warning("%s: the pool process %s", self._config.task_description, process.close())
            raise _ProcessLostError(process.has_crashed) from None

    def _check_process_limits(self, process: ChildProcess, elapsed_seconds: float) -> None:
        """Raise 413 if `process` exceeds the memory limit, or `elapsed_seconds` exceeds the time limit.

        After `_DISCONNECT_GRACE_SECONDS`, raise `ClientDisconnectedError` if the client has disconnected.
        """
        description = self._config.task_description
        limit_mb = max(self._settings.job_memory_mb, _MIN_MEMORY_LIMIT_MB)
        if process.get_resident_bytes() > limit_mb * MEGABYTE:
            detail = f"{description} needs over {limit_mb:,} MB (FITWELL_JOB_MEMORY_MB)."
            raise ServiceError(413, "memory_limit", detail)
        if elapsed_seconds > self._settings.job_seconds:
            raise ServiceError(413, "time_limit", f"{description} takes longer than FITWELL_JOB_SECONDS.")
        if elapsed_seconds > _DISCONNECT_GRACE_SECONDS:
            check_client_connected()


class ProcessPools:
    """One pool for each configuration, created on first use."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._pools: dict[PoolConfig, ProcessPool] = {}

    def __getitem__(self, config: PoolConfig) -> ProcessPool:
        """Return the process pool for `config`, creating it on first use."""
        # `setdefault` is atomic, and a pool discarded in a race has started no process.
        return self._pools.get(config) or self._pools.setdefault(config, ProcessPool(config, self._settings))

    def close(self) -> None:
        """Kill the processes of every pool."""
        for pool in list(self._pools.values()):
            pool.close()


def serve_connection(connection: Connection) -> None:
    """Run a pool process: call each task received on `connection`, and send its result or error."""
    initializer, settings = connection.recv()
    threading.Thread(target=_monitor_parent_process, args=[os.getppid()], daemon=True).start()
    with suspend_garbage_collection():
        initializer()
    while True:
        task = receive_message(connection)
        try:
            send_message(connection, task())
        except (ServiceError, EngineError) as expected_error:
            send_message(connection, expected_error)
        except Exception as error:
            # Imported lazily: only unexpected errors need these, and they would delay the first task.
            from app.core.logging import configure_logging
            from app.core.problem_details import convert_to_service_error

            configure_logging(settings)
            send_message(connection, convert_to_service_error(error))


def _monitor_parent_process(parent_pid: int) -> None:
    """Exit this process within a second of `parent_pid` exiting, even during a long task."""
    while os.getppid() == parent_pid:
        time.sleep(1)
    os._exit(1)

"""Execution of a job's per-shard calls on a Dask cluster, whose workers read the store directly."""

import pickle
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from app.core.errors import ServiceError
from engine.core.errors import DataUnavailableError
from engine.core.parallel import limit_blas_threads
from engine.data.shards import ClusterExecutor

if TYPE_CHECKING:
    from distributed import Client, Future

_TIMEOUT_SECONDS = 20.0
_POLL_SECONDS = 0.2
# Scheduling a task costs about as much as processing a shard, so long passes batch several calls per task.
_MAX_CALLS_PER_TASK = 8
# Tasks submitted but not yet consumed, per worker thread.
_PENDING_TASKS_PER_THREAD = 3

_WORKER_DIED_DETAIL = "Dask workers repeatedly died while processing a shard. Increase their memory limit."
_INCOMPATIBLE_CLUSTER_DETAIL = (
    "The Dask cluster can't load the job. Install this release of Fitwell on its scheduler and workers."
)


@contextmanager
def connect_cluster(address: str | None) -> Iterator[ClusterExecutor | None]:
    """Yield an executor for the Dask scheduler at `address`, or None if `address` is None.

    Raise a `cluster_unavailable` error if Dask is not installed or the scheduler is unreachable. If this
    process exits, such as on cancellation, the scheduler drops its tasks.
    """
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        detail = "FITWELL_DASK_ADDRESS is set, but the worker lacks Dask. Install `fitwell[dask]`."
        raise ServiceError(500, "cluster_unavailable", detail) from None
    try:
        client = Client(address, timeout=_TIMEOUT_SECONDS, set_as_default=False)
    except OSError, ValueError:
        raise _create_outage_error("The Dask scheduler is unreachable. Check FITWELL_DASK_ADDRESS.") from None
    try:
        yield partial(_run_calls, client)
    finally:
        with suppress(OSError):  # the scheduler may be unresponsive
            client.close(timeout=_TIMEOUT_SECONDS / 10)


def _run_calls(client: Client, calls: Sequence[Callable[[], Any]]) -> Iterator[Any]:
    """Run `calls` on the cluster with a bounded number of pending tasks, and yield the results in order."""
    max_pending_tasks = _PENDING_TASKS_PER_THREAD * _wait_for_worker_threads(client)
    calls_per_task = min(max(len(calls) // max_pending_tasks, 1), _MAX_CALLS_PER_TASK)
    pending_tasks: deque[Future[bytes]] = deque()
    for start_index in range(0, len(calls), calls_per_task):
        if len(pending_tasks) == max_pending_tasks:
            yield from _wait_for_results(client, pending_tasks.popleft())
        # Pickle first: Dask would search the arguments for its own objects, and rebuild their containers.
        pickled_calls = pickle.dumps(calls[start_index : start_index + calls_per_task])
        with _translate_scheduler_errors():
            pending_tasks.append(client.submit(_execute_pickled_calls, pickled_calls, pure=False))
    while pending_tasks:
        yield from _wait_for_results(client, pending_tasks.popleft())


@contextmanager
def _translate_scheduler_errors() -> Iterator[None]:
    """Convert any exception in the block to a `DataUnavailableError` for a lost scheduler connection.

    A disconnected client raises many exception types, depending on its stage of shutdown.
    """
    try:
        yield
    except DataUnavailableError:
        raise
    except Exception as error:
        raise _create_outage_error("The connection to the Dask scheduler was lost.") from error


def _wait_for_worker_threads(client: Client) -> int:
    """Return the cluster's total thread count, waiting up to `_TIMEOUT_SECONDS` for a first worker.

    Raise `DataUnavailableError` on timeout, or if `client` loses its connection to the scheduler.
    """
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    with _translate_scheduler_errors():
        while not (thread_count := sum(client.nthreads(callback_timeout=_TIMEOUT_SECONDS).values())):
            if time.monotonic() > deadline:
                raise _create_outage_error("The Dask cluster has no workers. Start one with `dask worker`.")
            time.sleep(_POLL_SECONDS)
    return int(thread_count)


def _wait_for_results(client: Client, task: Future[bytes]) -> list[Any]:
    """Return the results of `task`, or raise the exception of its failed call.

    Dask reruns a dead worker's tasks, but would wait forever without workers or with an unresponsive
    scheduler, so both are checked periodically.
    """
    from distributed import KilledWorker

    with _translate_scheduler_errors():
        while not task.done():
            try:
                task.exception(_TIMEOUT_SECONDS / 10)
            except TimeoutError:
                _wait_for_worker_threads(client)
        if task.status == "error":
            raise _create_outage_error(
                _WORKER_DIED_DETAIL
                if isinstance(task.exception(), KilledWorker)
                else _INCOMPATIBLE_CLUSTER_DETAIL
            )
        pickled_results = task.result()
    results: list[Any] | Exception = pickle.loads(pickled_results)
    if isinstance(results, Exception):
        raise results
    return results


def _execute_pickled_calls(pickled_calls: bytes) -> bytes:
    """Run `pickled_calls` on a Dask worker, and return the pickled results or exception.

    BLAS threads are limited, because the worker's threads already use all cores. An exception is returned
    because Dask would log a raised one, including any user data in its message.
    """
    calls = pickle.loads(pickled_calls)
    try:
        with limit_blas_threads():
            return pickle.dumps([call() for call in calls])
    except Exception as error:
        error.add_note(traceback.format_exc())  # for FITWELL_LOG_TRACEBACKS
        return pickle.dumps(error)


def _create_outage_error(detail: str) -> DataUnavailableError:
    """Return a retryable `cluster_unavailable` error with the message `detail`."""
    return DataUnavailableError("cluster_unavailable", detail)

"""A shared thread pool and BLAS thread limits. NumPy and the kernels release the GIL, so threads scale."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

# Submitted but unconsumed items per thread: enough to avoid idle threads, few enough to bound memory.
_PENDING_PER_THREAD = 2
_MAX_SERIAL_BLAS_DIMENSION = 2_000

_thread_state = threading.local()


class _ThreadPool:
    """A pool with as many threads as BLAS would use, so that one setting (OMP_NUM_THREADS) limits both."""

    def __init__(self) -> None:
        """Load the BLAS libraries, and create an executor with their thread count."""
        import scipy.linalg  # noqa: F401  (loads SciPy's bundled BLAS, so that it is limited too)

        self._blas = ThreadpoolController().select(user_api="blas")
        self.thread_count: int = max(
            (library["num_threads"] for library in self._blas.info()), default=0
        ) or (os.cpu_count() or 1)
        self.executor = ThreadPoolExecutor(
            self.thread_count, "shards", setattr, (_thread_state, "pooled", True)
        )
        self._lock = threading.Lock()
        self._limit_refcount = 0
        self._limiter: Any = None

    @contextmanager
    def limit_blas_threads(self) -> Iterator[None]:
        """Limit BLAS to one thread, and restore its limits when the last concurrent caller exits."""
        with self._lock:
            if not self._limit_refcount:
                self._limiter = self._blas.limit(limits=1)
            self._limit_refcount += 1
        try:
            yield
        finally:
            with self._lock:
                self._limit_refcount -= 1
                if not self._limit_refcount:
                    self._limiter.restore_original_limits()


@cache
def _get_thread_pool(pid: int) -> _ThreadPool:
    """Return the pool of process `pid`. A forked child inherits no threads, so it needs a new pool."""
    return _ThreadPool()


def get_thread_count() -> int:
    """Return the number of threads in this process's shared thread pool."""
    return _get_thread_pool(os.getpid()).thread_count


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread within the block.

    BLAS worker threads busy-wait after each call, and would compete with the thread pool for cores.
    """
    with _get_thread_pool(os.getpid()).limit_blas_threads():
        yield


def limit_blas_for_size(dimension: int) -> AbstractContextManager[None]:
    """Return a context manager that limits BLAS to one thread for a small square matrix.

    It has no effect if the matrix's `dimension` exceeds `_MAX_SERIAL_BLAS_DIMENSION`.
    """
    return nullcontext() if dimension > _MAX_SERIAL_BLAS_DIMENSION else limit_blas_threads()


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], arguments: Sequence[Item], max_concurrency: float = math.inf
) -> Iterator[Result]:
    """Apply `function` to `arguments` in the pool, at most `max_concurrency` at once. Results are in order.

    A single item, or a call made from a pool thread, runs on the calling thread.
    """
    if min(len(arguments), max_concurrency) < 2 or getattr(_thread_state, "pooled", False):
        return map(function, arguments)
    pool = _get_thread_pool(os.getpid())
    return _map_in_pool(
        pool,
        function,
        arguments,
        int(max_concurrency)
        if max_concurrency < pool.thread_count
        else _PENDING_PER_THREAD * pool.thread_count,
    )


def _map_in_pool[Item, Result](
    pool: _ThreadPool, function: Callable[[Item], Result], arguments: Sequence[Item], max_pending: int
) -> Iterator[Result]:
    """Apply `function` to each of `arguments` in `pool`, and yield the results in order.

    At most `max_pending` calls are submitted but not yet consumed. When the generator exits, queued calls are
    cancelled and running calls are awaited.
    """
    pending_futures: deque[Future[Result]] = deque()
    with pool.limit_blas_threads():
        try:
            for argument in arguments:
                if len(pending_futures) == max_pending:
                    yield pending_futures.popleft().result()
                # Copying the context propagates np.errstate to the pool thread.
                pending_futures.append(pool.executor.submit(copy_context().run, function, argument))
            while pending_futures:
                yield pending_futures.popleft().result()
        finally:
            wait([future for future in pending_futures if not future.cancel()])

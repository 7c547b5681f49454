"""Shared benchmark code: the registry, timing functions, data generators and result types."""

import gc
import os
import statistics
import time
from dataclasses import dataclass, field

import numpy as np
from joblib import parallel_config
from threadpoolctl import threadpool_limits

from engine.data.table import Table

BENCHMARKS = {}


def register_benchmark(name, *, is_slow=False):
    """Return a decorator that registers a function, which returns or yields results, under `name`.

    With `is_slow`, the benchmark runs only when a name filter matches it.
    """

    def register_function(function):
        """Add `function` to `BENCHMARKS`, and return it unchanged."""
        BENCHMARKS[name] = (function, is_slow)
        return function

    return register_function


@dataclass(frozen=True)
class SpeedComparison:
    """Fitwell's run time and each peer's. `target_speedup` is the required ratio over the fastest peer."""

    workload: str
    seconds: float
    peer_seconds: dict
    target_speedup: float
    note: str = ""

    @property
    def is_target_met(self):
        """Whether Fitwell is at least `target_speedup` times as fast as the fastest peer."""
        return min(self.peer_seconds.values()) / self.seconds >= self.target_speedup

    def __str__(self):
        """Format the workload, each run time, and the measured and target speedups on one line."""
        peer_times_text = ", ".join(f"{name} {seconds:.3g} s" for name, seconds in self.peer_seconds.items())
        speedup = min(self.peer_seconds.values()) / self.seconds
        return (
            f"{self.workload}: {self.seconds:.3g} s; {peer_times_text}; "
            f"{speedup:.2f}× (target {self.target_speedup:g}×) {self.note}"
        )


@dataclass(frozen=True)
class Measurement:
    """A measured value whose target is the interval [`min_value`, `max_value`]."""

    workload: str
    value: float
    unit: str
    max_value: float = field(default=float("inf"), kw_only=True)
    min_value: float = field(default=float("-inf"), kw_only=True)
    note: str = ""

    @property
    def is_target_met(self):
        """Whether `value` is within [`min_value`, `max_value`]."""
        return self.min_value <= self.value <= self.max_value

    def __str__(self):
        """Format the workload, the value with its unit, and any finite bounds on one line."""
        bounds = [
            f"{label} {bound:g}"
            for label, bound in (("at most", self.max_value), ("at least", self.min_value))
            if np.isfinite(bound)
        ]
        bounds_text = f" ({', '.join(bounds)})" if bounds else ""
        return f"{self.workload}: {self.value:.4g} {self.unit}{bounds_text} {self.note}"


def measure_median_seconds(function, run_count=5):
    """Return the median seconds of `run_count` calls of `function` after one warm-up, and its last result."""
    result = function()
    # Freeze existing objects, or each full collection would traverse every imported library.
    gc.collect()
    gc.freeze()
    durations = []
    for _ in range(run_count):
        start_time = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start_time)
    gc.unfreeze()
    return statistics.median(durations), result


def measure_parallel_peer(peer_name, function, run_count=5):
    """Time `function`, a competing library's joblib cross-validation, in three parallel configurations.

    They are BLAS threads, folds in threads and folds in processes. Return the median seconds of `run_count`
    calls, keyed by a label of `peer_name` and the configuration, and the last call's result.
    """
    core_count, seconds_by_label = os.process_cpu_count(), {}
    for label, backend, job_count in (
        ("BLAS threads", "threading", 1),
        ("folds in threads", "threading", core_count),
        ("folds in processes", "loky", core_count),
    ):
        # Only concurrent threads need a limit: loky sets one in its processes, and the refit is serial.
        thread_limit = core_count // job_count if backend == "threading" else core_count
        with threadpool_limits(thread_limit), parallel_config(backend, n_jobs=job_count):
            seconds_by_label[f"{peer_name} ({label})"], result = measure_median_seconds(function, run_count)
    return seconds_by_label, result


def measure_interleaved_seconds(*candidates, run_count=9):
    """Return each candidate's median run time in seconds, after one warm-up call.

    A candidate is a pair (function, cleanup); `cleanup` takes the result and is not timed. The runs are
    interleaved so that variation in machine load affects all candidates equally.
    """
    seconds = [[] for _ in candidates]
    for _ in range(run_count + 1):
        for (function, cleanup), durations in zip(candidates, seconds, strict=True):
            start_time = time.perf_counter()
            result = function()
            durations.append(time.perf_counter() - start_time)
            cleanup(result)
    return [statistics.median(durations[1:]) for durations in seconds]


def generate_correlated_features(row_count, column_count, rng, correlation=0.5):
    """Return Gaussian features with equal pairwise `correlation`, in column-major order."""
    features = rng.standard_normal((column_count, row_count))
    features *= np.sqrt(1 - correlation)
    features += np.sqrt(correlation) * rng.standard_normal(row_count)
    return features.T


def generate_autoregressive_features(row_count, column_count, rng, correlation=0.8):
    """Return features that are AR(1) across columns, and a sparse linear signal with unit variance.

    The features have nonzero means and scales from 0.001 to 1,000.
    """
    features = rng.standard_normal((column_count, row_count))
    for index in range(1, column_count):
        features[index] = correlation * features[index - 1] + np.sqrt(1 - correlation**2) * features[index]
    signal = (
        rng.standard_normal(column_count)
        * (rng.random(column_count) < min(0.5, 20 / column_count))
        @ features
    )
    shifted_features = features.T + rng.normal(0, 5, column_count)
    return shifted_features * 10 ** rng.uniform(-3, 3, column_count), signal / signal.std()


def make_table(features, **extra_columns):
    """Return a table with the columns of `features` named x0, x1, ..., and `extra_columns`."""
    return Table.from_arrays({f"x{j}": column for j, column in enumerate(features.T)} | extra_columns)

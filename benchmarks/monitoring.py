"""Monitoring: the error rates of the drift test over 100 seeds, and the cost of counting predictions."""

import statistics
from contextlib import ExitStack

import numpy as np
import psutil

from benchmarks import wrk
from benchmarks.harness import Measurement, register_benchmark
from benchmarks.serving import JSON, build_request_body, run_authenticated_server
from tests.support.drift import run_drift_trial

_SEED_COUNT = 100
_TRAFFIC_ROW_COUNTS = (200, 1_000, 10_000, 100_000)
_ROUND_COUNT, _ROUND_SECONDS = 10, 2
# The training row count and the spec of each simulated model.
_SIMULATED_MODELS = {
    "linear, 500 training rows": (500, {"model": {"penalty": "none"}}),
    "logistic, 5,000 training rows": (
        5_000,
        {"target": "bought", "model": {"penalty": "ridge", "lambda": 0.01}},
    ),
    "tree, 2,000 training rows": (2_000, {"model": {"kind": "tree", "max_depth": 6}}),
}


@register_benchmark("monitoring: false alarms and detection")
def benchmark_drift_error_rates():
    """Yield each simulated model's false positive rate of drift detection, by the number of served rows.

    Also yield the percentage of trials in which only the shifted input is reported as drifted.
    """
    for label, (training_row_count, spec) in _SIMULATED_MODELS.items():
        results = [
            run_drift_trial(seed, training_row_count, _TRAFFIC_ROW_COUNTS, **spec)
            for seed in range(_SEED_COUNT)
        ]
        for row_count in _TRAFFIC_ROW_COUNTS:
            alarm_rate = statistics.mean(is_false_alarm[row_count] for is_false_alarm, _ in results)
            yield Measurement(
                f"{label}: false alarms in {row_count:,} rows", 100 * alarm_rate, "%", max_value=1.9
            )
        detection_rate = statistics.mean(is_shift_detected for _, is_shift_detected in results)
        yield Measurement(f"{label}: only the shifted input named", 100 * detection_rate, "%", min_value=95)


def _measure_cpu_under_load(server, body):
    """POST the predict `body` to `server` with wrk. Return its CPU seconds and the request count."""
    process, url = psutil.Process(server.process.pid), f"{server.url}/api/v1/models/logistic/predict"
    headers = JSON | {"Authorization": server.client.headers["Authorization"]}
    start_seconds = sum(process.cpu_times()[:2])
    request_count = wrk.run_load_test(url, body, headers, _ROUND_SECONDS).request_count
    return sum(process.cpu_times()[:2]) - start_seconds, request_count


@register_benchmark("monitoring: throughput")
def benchmark_monitoring_cost():
    """Measure the percentage by which monitoring reduces the throughput of one-row predictions.

    A server with monitoring and one without it are load-tested alternately.
    """
    with ExitStack() as stack:
        servers = [stack.enter_context(run_authenticated_server(monitoring_days=days)) for days in (90, 0)]
        for server in servers:
            wrk.pin_to_one_core(server.process.pid)
        body = build_request_body(1)
        cpu_costs_by_round = [
            [_measure_cpu_under_load(server, body) for server in servers] for _ in range(1 + _ROUND_COUNT)
        ]
    cpu_seconds, request_counts = np.sum(cpu_costs_by_round[1:], axis=0).T  # the first round is a warm-up
    monitored_seconds, unmonitored_seconds = cpu_seconds / request_counts
    return Measurement(
        "one-row throughput lost to monitoring",
        100 * (1 - unmonitored_seconds / monitored_seconds),
        "%",
        max_value=10,
        note=f"{1e6 * monitored_seconds:.1f} against {1e6 * unmonitored_seconds:.1f} µs of CPU a request, "
        f"in {request_counts.sum():,.0f} requests",
    )

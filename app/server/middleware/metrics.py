"""Prometheus metrics of requests. Labels come from fixed sets, never from a client."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

_BUCKET_SECONDS = (
    0.0001,
    0.00025,
    0.0005,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    10,
    60,
)
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "DELETE"})


@dataclass(slots=True)
class _DurationHistogram:
    """Non-cumulative request counts per duration bucket, and the sum of the durations."""

    bucket_counts: list[int] = field(default_factory=lambda: [0] * (len(_BUCKET_SECONDS) + 1))
    total_seconds: float = 0.0


class RequestMetrics:
    """Request counts and durations by route, method and status.

    They are lock-free counters updated only on the event loop: prometheus_client's histogram is ten times
    slower.
    """

    def __init__(self) -> None:
        self._histograms: dict[tuple[str | None, str, int], _DurationHistogram] = {}

    def record_request(self, route: str | None, method: str, status: int, duration_seconds: float) -> None:
        """Count one request of `duration_seconds`. `route` is its path template, or None if unmatched."""
        labels = (route, method if method in _METHODS else "other", status)
        histogram = self._histograms.get(labels) or self._histograms.setdefault(labels, _DurationHistogram())
        histogram.bucket_counts[bisect_left(_BUCKET_SECONDS, duration_seconds)] += 1
        histogram.total_seconds += duration_seconds

    def collect(self) -> Iterator[Metric]:
        """Yield the request counter and the duration histogram."""
        label_names = ["route", "method", "status"]
        request_counter = CounterMetricFamily("fitwell_requests", "Completed requests.", labels=label_names)
        duration_histogram = HistogramMetricFamily(
            "fitwell_request_seconds", "Request duration.", labels=label_names
        )
        for (route, method, status), histogram in self._histograms.copy().items():
            labels = [route or "none", method, str(status)]
            cumulative_counts = list(accumulate(histogram.bucket_counts))
            request_counter.add_metric(labels, cumulative_counts[-1])
            bucket_bounds = [*(str(float(bound)) for bound in _BUCKET_SECONDS), "+Inf"]
            duration_histogram.add_metric(
                labels, list(zip(bucket_bounds, cumulative_counts, strict=True)), histogram.total_seconds
            )
        yield request_counter
        yield duration_histogram

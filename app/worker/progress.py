"""Accumulation of a fit's progress, which another thread reads several times per second."""

import math
from typing import Any

from app.jobs.queue import ProgressReport
from engine.core.progress import Progress

MAX_TRACE_POINTS = 256
_PER_STAGE_FIELDS = ("fold", "fraction")


class ProgressTracker:
    """The latest value of each progress field, and the current fit's cost by epoch.

    `record_progress` runs in the fit on every epoch, so it does no I/O and takes no lock. When the trace
    reaches `MAX_TRACE_POINTS`, every second point is dropped.
    """

    def __init__(self) -> None:
        self._latest_fields: dict[str, Any] = {}
        self._points: list[tuple[int, float]] = []
        self._epoch_step = 1

    def record_progress(self, progress: Progress) -> None:
        """Merge `progress` into the latest fields. A new stage clears the per-stage fields."""
        latest_fields = self._latest_fields
        if progress.get("stage", latest_fields.get("stage")) != latest_fields.get("stage"):
            latest_fields = {
                field: value for field, value in latest_fields.items() if field not in _PER_STAGE_FIELDS
            }
        if "epoch" in progress and "cost" in progress:
            self._add_trace_point(progress["epoch"], progress["cost"])
        self._latest_fields = {**latest_fields, **progress}

    def _add_trace_point(self, epoch: int, cost: float) -> None:
        """Append (`epoch`, `cost`) to the cost trace, if its last point is at least `_epoch_step` epochs old.

        An `epoch` that doesn't increase starts a new trace. At `MAX_TRACE_POINTS`, every second point is
        dropped.
        """
        if epoch <= self._latest_fields.get("epoch", -1):  # another fit has begun
            self._points, self._epoch_step = [], 1
        if not self._points or epoch >= self._points[-1][0] + self._epoch_step:
            self._points.append((epoch, cost))
        if len(self._points) >= MAX_TRACE_POINTS:
            self._points, self._epoch_step = self._points[::2], self._epoch_step * 2

    def build_report(self) -> ProgressReport:
        """Return the latest progress fields and the cost trace, without non-finite values. Thread-safe."""
        cost_by_epoch = dict(self._points.copy())
        latest_fields = self._latest_fields
        if "epoch" in latest_fields and "cost" in latest_fields:
            cost_by_epoch[latest_fields["epoch"]] = latest_fields["cost"]
        finite_points = sorted(point for point in cost_by_epoch.items() if math.isfinite(point[1]))
        progress = {
            field.rstrip("_"): value
            for field, value in latest_fields.items()
            if isinstance(value, str) or math.isfinite(value)
        }
        trace: dict[str, list[float]] = {
            "epoch": [epoch for epoch, _ in finite_points],
            "cost": [cost for _, cost in finite_points],
        }
        return ProgressReport(progress, trace)

"""`ProgressTracker`: trace downsampling, resets and JSON validity."""

import json
from itertools import pairwise

from app.worker.progress import MAX_TRACE_POINTS, ProgressTracker


def test_cost_trace_with_many_epochs_is_downsampled_evenly_and_includes_first_and_last():
    tracker = ProgressTracker()
    for epoch in range(1, 10_001):
        tracker.record_progress({"epoch": epoch, "cost": 1 / epoch})
    trace = tracker.build_report().trace
    epochs = trace["epoch"]
    assert MAX_TRACE_POINTS // 2 <= len(epochs) <= MAX_TRACE_POINTS
    assert (epochs[0], epochs[-1]) == (1, 10_000)
    assert len({next_epoch - previous_epoch for previous_epoch, next_epoch in pairwise(epochs[:-1])}) == 1
    assert trace["cost"] == [1 / epoch for epoch in epochs]


def test_tracker_on_new_fit_and_stage_resets_trace_and_stage_fields():
    tracker = ProgressTracker()
    tracker.record_progress({"stage": "validating", "fold": 4, "fraction": 0.8, "lambda_": 0.5})
    tracker.record_progress({"epoch": 7, "cost": 2.0})
    tracker.record_progress({"stage": "fitting", "epoch": 1, "cost": 9.0})
    report = tracker.build_report()
    assert report.progress == {"stage": "fitting", "lambda": 0.5, "epoch": 1, "cost": 9.0}
    assert report.trace == {"epoch": [1], "cost": [9.0]}


def test_progress_report_with_non_finite_costs_is_valid_json():
    tracker = ProgressTracker()
    for epoch, cost in enumerate([1.0, float("inf"), float("nan")]):
        tracker.record_progress({"epoch": epoch, "cost": cost})
    report = tracker.build_report()
    json.dumps(vars(report), allow_nan=False)
    assert report.trace == {"epoch": [0], "cost": [1.0]}

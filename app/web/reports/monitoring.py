"""Builds the section on drift and evaluations, which a model's page has and its report doesn't."""

from app.core.formatting import (
    MISSING_PLACEHOLDER,
    format_count,
    format_metric_name,
    format_names,
    format_number,
    format_percent,
    format_timestamp,
)
from app.web.charts.registry import Options
from app.web.charts.sources.model import ModelChartSource
from app.web.charts.sources.monitoring import MONITORING_CHART_KINDS, MonitoringHistory
from app.web.reports.sections import Section, Table, list_applicable_charts
from engine.monitoring.drift import MIN_ROW_COUNT, Drift, DriftStatus

_MAX_NAMED_INPUTS = 5
_MAX_EXPANDED_ROWS = 12
_STATUS_LABELS: dict[DriftStatus, str] = {
    "stable": "stable",
    "drifted": "drifted",
    "insufficient_data": "too little data",
}


def build_monitoring_section(model: ModelChartSource) -> Section:
    """Build the page section on the drift and evaluations in `model.history`."""
    history, drift = model.history, model.history.recent_drift
    summary = _summarize_drift(history)
    if not history.evaluations:
        summary += " Evaluating it on a labelled table adds its accuracy here."
    tables = [_build_drift_table(drift)] if drift.rows else []
    tables += [_build_evaluation_table(model)] if model.comparable_evaluations else []
    return Section(
        "monitoring",
        "Has the data changed?",
        summary,
        list_applicable_charts(model, [(kind, Options()) for kind in MONITORING_CHART_KINDS]),
        tables,
        status="warning" if drift.status == "drifted" else "good" if drift.status == "stable" else None,
    )


def _summarize_drift(history: MonitoringHistory) -> str:
    """Return sentences with the recent row count of `history` and the names of its drifted inputs."""
    drift = history.recent_drift
    summary = f"It predicted {format_count(drift.rows, 'row')} in the last {history.window_days} days."
    if not history.has_reference:
        return f"{summary} It has no reference histograms to compare them with: train it again to get them."
    if drift.status == "insufficient_data":
        return f"{summary} A test for drift needs {MIN_ROW_COUNT} predicted rows, and as many training rows."
    if drift.status == "stable":
        return f"{summary} They are distributed like its training rows."
    names = drift.drifted_inputs
    if len(names) > _MAX_NAMED_INPUTS:
        names = [*names[:_MAX_NAMED_INPUTS], format_count(len(names) - _MAX_NAMED_INPUTS, "more input")]
    names += ["the prediction"] * (drift.prediction.status == "drifted")
    return f"{summary} Compared with its training rows, {format_names(names)} drifted."


def _build_drift_table(drift: Drift) -> Table:
    """Tabulate the status and population stability index (PSI) of each input and the prediction in `drift`.

    Drifted inputs are first, then the order is by descending PSI. The prediction is the last row.
    """
    rows = [
        [
            input_drift.name,
            _STATUS_LABELS[input_drift.status] + ", allowing for time" * input_drift.is_time_index,
            _format_psi(input_drift.psi),
            format_percent(input_drift.missing_rate or 0),
            format_percent(input_drift.unseen_rate or 0),
        ]
        for input_drift in sorted(
            drift.inputs, key=lambda input_drift: (input_drift.status != "drifted", -(input_drift.psi or 0))
        )
    ]
    prediction = drift.prediction
    rows.append(["(prediction)", _STATUS_LABELS[prediction.status], _format_psi(prediction.psi), "", ""])
    headers = ["Input", "Status", "PSI", "Missing", "Unseen"]
    return Table("Drift by input", headers, rows, 2, is_collapsed=len(rows) > _MAX_EXPANDED_ROWS)


def _build_evaluation_table(model: ModelChartSource) -> Table:
    """Tabulate time, drift status, row count and score of `model.comparable_evaluations`, newest first."""
    metric, evaluations = model.monitored_metric, model.comparable_evaluations[::-1]
    rows = [
        [
            f"{format_timestamp(evaluation.created_at.timestamp())} UTC",
            _STATUS_LABELS[evaluation.drift_status],
            f"{evaluation.row_count:,}",
            format_number(evaluation.scores.get(metric)),
        ]
        for evaluation in evaluations
    ]
    return Table("Evaluations", ["Time", "Drift", "Rows", format_metric_name(metric)], rows, 2, True)


def _format_psi(psi: float | None) -> str:
    """Format the population stability index `psi` to three decimals, or None as a dash."""
    return MISSING_PLACEHOLDER if psi is None else f"{psi:.3f}"

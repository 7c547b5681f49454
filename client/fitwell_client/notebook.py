"""HTML summaries of models and comparisons, for notebooks. Every value is escaped."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from fitwell_client.connection import Json

_MAX_FEATURES = 10


def render_model(model: Json) -> str:
    """Return HTML with the heading, metrics, feature importances and diagnostics of the JSON `model`."""
    title = f"{model['name']}@{model['version']}" if model["name"] else model["id"]
    heading = f"<p><b>{escape(title)}</b>: {escape(model['kind'])} model of {escape(model['target'])}</p>"
    metrics = model["metrics"]
    metric_rows = [
        (name, metrics["validation"].get(name), metrics["baseline"].get(name), train_value)
        for name, train_value in metrics["train"].items()
        if not isinstance(train_value, list)
    ]
    importance_rows = [(name, f"{importance:.1%}") for name, importance in model["importances"].items()]
    diagnostic_rows = [(diagnostic["code"], diagnostic["message"]) for diagnostic in model["diagnostics"]]
    return (
        heading
        + _render_table(("Metric", "Validation", "Baseline", "Training"), metric_rows)
        + _render_table(("Feature", "Importance"), importance_rows[:_MAX_FEATURES])
        + _render_table(("Diagnostic", "Message"), diagnostic_rows)
    )


def render_leaderboard(result: Json) -> str:
    """Return an HTML table of each candidate's score and standard error in a comparison's `result`."""
    rows = [
        (
            candidate["label"],
            candidate["error"]["detail"] if candidate["error"] else candidate["score"],
            candidate["std_error"],
        )
        for candidate in result["leaderboard"]
    ]
    return _render_table(("Candidate", result["metric"], "Standard error"), rows)


def _render_table(headers: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Return an HTML table of `headers` and `rows`, or an empty string if there are no rows."""
    lines = [_render_row("th", headers), *(_render_row("td", row) for row in rows)]
    return f"<table>{''.join(lines)}</table>" if rows else ""


def _render_row(tag: str, cells: Iterable[Any]) -> str:
    """Return a table row of `tag` elements, with floats in `cells` rounded to four significant digits."""
    texts = (
        "" if cell is None else f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells
    )
    return f"<tr>{''.join(f'<{tag}>{escape(text)}</{tag}>' for text in texts)}</tr>"

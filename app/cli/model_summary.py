"""Text formatting of a model and a leaderboard for the terminal, from the API's JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

from app.core.formatting import (
    format_count,
    format_interpretability_cost,
    format_metric_name,
    format_number,
    format_numbers,
    format_percent,
    replace_control_characters,
    select_top_terms,
    truncate_middle,
)

Json = dict[str, Any]

_MAX_TABLE_ROWS = 10


def format_model_summary(
    server_url: str, dataset_notes: Sequence[Json], job_result: Json, model: Json
) -> str:
    """Return the metrics, top terms, diagnostics and promotion status of `model` as terminal text.

    `model`, `dataset_notes` and `job_result` are JSON from the API. `server_url` is the base of the link to
    the model's page.
    """
    name = f"{model['name']}@{model['version']} ({model['id']})" if model["name"] else model["id"]
    heading_lines = [
        f"Model {name}",
        f"{model['display_name'].capitalize()} of {model['target']}, on {format_count(model['rows'], 'row')}",
    ]
    if threshold_search := model.get("threshold_search"):
        objective_text = (
            f"{format_metric_name(threshold_search['objective'])} {format_number(threshold_search['value'])}"
        )
        heading_lines.append(f"Threshold {format_number(model['threshold'])}, with held-out {objective_text}")
    diagnostic_lines = [f"note: {note['message']}" for note in dataset_notes] + [
        f"{diagnostic['severity']}: {diagnostic['message']} [{diagnostic['code']}]"
        for diagnostic in job_result["diagnostics"]
    ]
    footer_lines = [f"See {server_url}/models/{model['id']}"]
    if model["name"]:
        promotion = job_result["promotion"]
        footer_lines.insert(0, f"{'Live' if promotion['promoted'] else 'Not live'}: {promotion['reason']}")
    blocks = (
        heading_lines,
        _format_metrics(model["metrics"]),
        _format_top_terms(model),
        diagnostic_lines or ["No diagnostics."],
        footer_lines,
    )
    return "\n\n".join("\n".join(map(replace_control_characters, block)) for block in blocks)


def format_leaderboard(job_result: Json) -> str:
    """Return the candidates and scores in the `job_result` of a `compare` job as terminal text."""
    candidates = job_result["leaderboard"]
    scores = format_numbers([candidate["score"] for candidate in candidates])
    rows = [
        [candidate["label"], score, format_number(candidate["std_error"], 2)]
        for candidate, score in zip(candidates, scores, strict=True)
    ]
    lines = [*_format_table(["Candidate", format_metric_name(job_result["metric"]), "Std error"], rows)]
    lines += [
        f"{candidate['label']} failed: {candidate['error']['detail']}"
        for candidate in candidates
        if candidate["error"]
    ]
    if job_result["dropped"]:
        lines.append(f"Dropped after one fold: {'; '.join(job_result['dropped'])}")
    if label := job_result["best_interpretable_label"]:
        line = f"Best interpretable: {label} ({job_result['best_interpretable_model_id']})"
        if label != job_result["best_label"] and (cost := job_result["interpretability_cost"]):
            line += f"; {format_interpretability_cost(job_result['metric'], cost)}"
        lines.append(line)
    return "\n".join(map(replace_control_characters, lines))


def _format_metrics(metrics: Json) -> Iterator[str]:
    """Return the lines of a text table of the scalar validation and training scores in `metrics`."""
    rows = [
        [format_metric_name(name), *format_numbers([metrics["validation"].get(name), train_value])]
        for name, train_value in metrics["train"].items()
        if not isinstance(train_value, list)
    ]
    return _format_table(["Metric", "Validation", "Training"], rows)


def _format_top_terms(model: Json) -> Iterator[str]:
    """Yield the text lines of the feature importances and top non-zero coefficients of the JSON `model`.

    Coefficients have different units, so terms are ranked by their feature's importance, then by
    abs(coefficient) / standard error.
    """
    importances = list(model["importances"].items())[:_MAX_TABLE_ROWS]
    if importances:
        yield from _format_table(
            ["Feature", "Share"], [[name, format_percent(importance)] for name, importance in importances]
        )
    terms = [
        coefficient
        for coefficient in model["theta"]
        if coefficient["value"] and coefficient["term"] != "(intercept)"
    ]
    if not terms:
        return

    def get_feature_name(coefficient: Json) -> str:
        """Return the longest feature name contained in the term of `coefficient`, or an empty string."""
        return max(
            (name for name in model["importances"] if name in coefficient["term"]), key=len, default=""
        )

    def get_sort_key(coefficient: Json) -> tuple[float, float]:
        """Return the sort key of `coefficient`: descending feature importance, then absolute z-score."""
        importance = model["importances"].get(get_feature_name(coefficient), 0)
        return -importance, -abs(coefficient["value"]) / (coefficient["std_error"] or 1)

    rows = [
        [
            coefficient["term"] + (f" [{coefficient['class']}]" if "class" in coefficient else ""),
            *(format_number(coefficient[field]) for field in ("value", "std_error")),
            format_number(coefficient["p_value"], 2),
        ]
        for coefficient in select_top_terms(
            sorted(terms, key=get_sort_key), get_feature_name, _MAX_TABLE_ROWS
        )
    ]
    column_count = 4 if any(coefficient["std_error"] is not None for coefficient in terms) else 2
    yield ""
    yield from _format_table(
        ["Leading term", "Coefficient", "Std error", "p"][:column_count], [row[:column_count] for row in rows]
    )


def _format_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield the lines of a text table of `headers` and `rows`. Only the first column is left-aligned."""
    cells = [[truncate_middle(text, 48) for text in row] for row in (headers, *rows)]
    column_widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first_cell, *remaining_cells in cells:
        yield "   ".join(
            [
                first_cell.ljust(column_widths[0]),
                *map(str.rjust, remaining_cells, column_widths[1:], strict=True),
            ]
        )

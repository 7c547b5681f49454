"""Builds a job's sections, for the job page and the comparison report."""

from app.core.formatting import (
    format_count,
    format_interpretability_cost,
    format_metric_name,
    format_names,
    format_number,
    format_numbers,
)
from app.web.charts.registry import Options
from app.web.charts.sources.job import JobChartSource
from app.web.reports.sections import Section, Table, list_applicable_charts
from engine.experiments.spec import BASELINE_LABEL, CompareResult

_MAX_LISTED_CANDIDATES = 4


def build_job_sections(job: JobChartSource) -> list[Section]:
    """Build the report sections of `job`: its `compare` or `curve` result, or else its cost by epoch.

    Return [] if there is no such result and fewer than two epochs were reported.
    """
    if job.result and job.kind in ("compare", "curve"):
        return [build_comparison_section(job) if job.kind == "compare" else _build_curve_section(job)]
    if len(job.epochs) < 2:
        return []
    first_cost, last_cost = format_numbers([job.costs[0], job.costs[-1]])
    summary = f"In the last fit it went from {first_cost} to {last_cost} by epoch {job.epochs[-1]:,}."
    return [
        Section("cost", "How did the cost move?", summary, list_applicable_charts(job, [("cost", Options())]))
    ]


def build_comparison_section(job: JobChartSource) -> Section:
    """Build the section with a `compare` job's leaderboard and failed candidates."""
    result = job.comparison
    scored_candidates = [candidate for candidate in result.leaderboard if candidate.error is None]
    score_texts = format_numbers([candidate.score for candidate in scored_candidates])
    rows = [
        [candidate.label, score_text, format_number(candidate.std_error, 2)]
        for candidate, score_text in zip(scored_candidates, score_texts, strict=True)
    ]
    headers = ["Candidate", f"Held-out {format_metric_name(result.metric)}", "Std error"]
    links = [candidate.model_id and f"/models/{candidate.model_id}" for candidate in scored_candidates]
    tables = [Table("Leaderboard", headers, rows, links=links)]
    if failure_rows := [
        [candidate.label, candidate.error.detail] for candidate in result.leaderboard if candidate.error
    ]:
        headers = ["Failed candidate", "Why"]
        tables.append(Table("Failures", headers, failure_rows, text_column_count=2, message_index=1))
    if dropped_rows := [
        [
            label,
            candidate.reference_label,
            format_number(candidate.difference),
            format_number(candidate.std_error, 2),
        ]
        for label, candidate in result.dropped.items()
    ]:
        headers = ["Dropped candidate", "Lost to", "By", "Std error"]
        tables.append(Table("Dropped after one fold", headers, dropped_rows, text_column_count=2))
    summary = " ".join(filter(None, [_summarize_comparison(result), _summarize_interpretable_choice(result)]))
    charts = list_applicable_charts(job, [("leaderboard", Options())])
    return Section("winner", "Which model wins?", summary, charts, tables, result.diagnostics)


def _summarize_interpretable_choice(comparison: CompareResult) -> str | None:
    """Return a sentence on the score difference between the top interpretable and top overall candidates.

    Return None if `comparison` has no interpretable candidate, or if that candidate is ranked first.
    """
    label, cost = comparison.best_interpretable_label, comparison.interpretability_cost
    if cost is None or label == comparison.best_label:
        return None
    cost_text = format_interpretability_cost(comparison.metric, cost.model_dump())
    return f"For a simpler model that can be read in full, choose “{label}”: {cost_text}."


def _summarize_comparison(comparison: CompareResult) -> str:
    """Return sentences on the top-ranked candidate of `comparison` and the constant baseline.

    They also name the candidates whose scores are within one standard error of the top score.
    """
    scores = {
        candidate.label: candidate.score
        for candidate in comparison.leaderboard
        if candidate.score is not None
    }
    ranking = list(scores)
    best_score, baseline_score = scores.pop(comparison.best_label), scores.pop(BASELINE_LABEL, None)
    best_text, baseline_text = format_numbers([best_score, baseline_score])
    score_text = f"a held-out {format_metric_name(comparison.metric)} of {best_text}"
    if ranking[0] == BASELINE_LABEL:
        best_candidate_text = f"The nearest is “{comparison.best_label}”, with {score_text}."
        return f"None beats a constant prediction, which scores {baseline_text}. {best_candidate_text}"
    sentence = f"“{comparison.best_label}” wins, with {score_text}"
    sentence += "." if baseline_score is None else f" against {baseline_text} for a constant prediction."
    std_error = next(
        candidate.std_error
        for candidate in comparison.leaderboard
        if candidate.label == comparison.best_label
    )
    if not scores or std_error is None:
        return sentence
    within_one_se = [f"“{label}”" for label, score in scores.items() if abs(score - best_score) <= std_error]
    if not within_one_se:
        return f"{sentence} The next, “{next(iter(scores))}”, is more than one standard error behind."
    if len(within_one_se) > _MAX_LISTED_CANDIDATES:
        within_one_se[_MAX_LISTED_CANDIDATES - 1 :] = [
            format_count(len(within_one_se) - _MAX_LISTED_CANDIDATES + 1, "other")
        ]
    verb = "is" if len(within_one_se) == 1 else "are"
    return (
        f"{sentence} {format_names(within_one_se)} {verb} within one standard error of it, so may do as well."
    )


def _build_curve_section(job: JobChartSource) -> Section:
    """Build the report section with the chart and score table of `job`'s learning or validation curve."""
    result = job.curve
    metric = format_metric_name(result.metric)
    columns = result.values, result.train, result.validation, result.std_error
    rows = [list(row) for row in zip(*map(format_numbers, columns), strict=True)]
    headers = [
        result.vary.replace("_", " ").capitalize(),
        f"Training {metric}",
        f"Held-out {metric}",
        "Std error",
    ]
    title = "Would more rows help?" if result.vary == "training_size" else "How flexible should it be?"
    table = Table("Scores", headers, rows, is_collapsed=True)
    return Section(
        "curve",
        title,
        result.explanation,
        list_applicable_charts(job, [("curve", Options())]),
        [table],
        result.diagnostics,
    )

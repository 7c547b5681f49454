"""Builds a model's sections, for the model page and the report."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from app.core.formatting import (
    MISSING_PLACEHOLDER,
    format_cells,
    format_count,
    format_metric_name,
    format_number,
    format_numbers,
    get_primary_metrics,
)
from app.web.charts.registry import Options, import_chart_module, list_chart_kinds
from app.web.charts.sources.model import ModelChartSource
from app.web.reports import summaries
from app.web.reports.monitoring import build_monitoring_section
from app.web.reports.sections import ChartReference, Section, Table, list_applicable_charts
from engine.metrics.registry import compute_class_metrics
from engine.spec.results import Metrics
from engine.spec.training import TrainingSpec

SMALL_CHART_WIDTH = 345
_SMALL_CHARTS_PER_ROW = 3
_MAX_EFFECTS = 6
_MAX_EXPANDED_ROWS = 12
_MAX_RULES = 200
_MAX_WORDS = 100


@dataclass(frozen=True)
class ModelReport:
    """The content of a model's page and report. An imported model has no `spec` and only one section."""

    description: str
    key_metrics: dict[str, str]
    sections: list[Section]
    spec: TrainingSpec | None
    ranked_inputs: list[str]


def build_model_report(model: ModelChartSource) -> ModelReport:
    """Build the key metrics and report sections of `model`.

    An imported model has no training record, so its report has no metrics and only a section on effects.
    """
    if model.record_json is None:
        summary = (
            "It was imported, so there is no record of its training. These follow from the model itself."
        )
        charts = (
            _list_topic_charts(model, "importance")
            + _list_effect_charts(model)
            + _list_topic_charts(model, "pairs")
        )
        section = Section(
            "effects", "What does it do?", summary, charts, [_build_input_table(model)], has_small_charts=True
        )
        return ModelReport("imported model", {}, [section], None, model.ranked_inputs)
    spec, scores = (
        model.record.spec,
        format_key_metrics(model.record.metrics) | {"Rows": f"{model.record.rows:,}"},
    )
    return ModelReport(
        spec.model.display_name, scores, list(_build_sections(model)), spec, model.ranked_inputs
    )


def build_model_page_report(model: ModelChartSource) -> ModelReport:
    """Build the report of `model` plus a monitoring section. `model.monitoring_history` must be loaded."""
    report = build_model_report(model)
    return replace(report, sections=[*report.sections, build_monitoring_section(model)])


def format_key_metrics(metrics: Metrics) -> dict[str, str]:
    """Return the formatted primary scores of `metrics`, keyed by a label such as "Held-out RMSE".

    They are the validation scores if there are any, and otherwise the training scores.
    """
    scores, split_name = (
        (metrics.validation, "Held-out") if metrics.validation else (metrics.train, "Training")
    )
    metric_names = get_primary_metrics(scores)
    return {
        f"{split_name} {format_metric_name(name)}": format_number(summaries.get_score(scores, name))
        for name in metric_names
    }


def _build_sections(model: ModelChartSource) -> Iterator[Section]:
    """Yield the sections of a model that has a training record, in display order."""
    record = model.record
    yield Section(
        "data",
        "What is in the data?",
        summaries.summarize_training_data(model),
        _list_topic_charts(model, "data"),
        [_build_input_table(model)],
    )
    yield _build_error_section(model)
    if model.target_encoding.classes or record.scored.exposures or model.metric == "gini":
        yield _build_decision_section(model)
    tables = [_build_rule_table(model)] if model.has_tree_structure else []
    tables += [_build_coefficient_table(model)] if model.has_coefficients else []
    tables += [_build_word_table(model)] if model.predictor.encoder.texts else []
    yield Section(
        "importance",
        "What matters?",
        " ".join(
            filter(
                None, [summaries.summarize_importance(model), summaries.summarize_additive_fraction(model)]
            )
        ),
        _list_topic_charts(model, "importance"),
        tables,
    )
    if effect_charts := _list_effect_charts(model):
        yield Section(
            "effects",
            "How does each input act?",
            summaries.summarize_effects(model) + summaries.summarize_constraints(model),
            effect_charts,
            has_small_charts=True,
        )
    if pair_charts := _list_topic_charts(model, "pairs"):
        yield Section(
            "pairs", "Which inputs act together?", summaries.summarize_pair_terms(model), pair_charts
        )
    yield _build_convergence_section(model)
    yield _build_overfit_section(model)
    if summary := summaries.summarize_penalty_search(model):
        yield Section("search", "Why this penalty?", summary, _list_topic_charts(model, "search"))
    severities = {diagnostic.severity for diagnostic in record.diagnostics}
    yield Section(
        "diagnostics",
        "Is anything wrong?",
        summaries.summarize_diagnostics(model),
        diagnostics=record.diagnostics,
        status="severe" if "severe" in severities else "warning" if "warning" in severities else "good",
    )


def _build_error_section(model: ModelChartSource) -> Section:
    """Build the report section on the prediction errors of `model`: summary, charts and per-class metrics."""
    charts = _list_sized_topic_charts(model, "errors")
    return Section(
        "errors",
        "How well does it predict?",
        summaries.summarize_prediction_errors(model),
        charts,
        [_build_class_table(model)] if model.target_encoding.classes else [],
        has_small_charts=len(charts) == _SMALL_CHARTS_PER_ROW,
    )


def _build_decision_section(model: ModelChartSource) -> Section:
    """Build the report section on `model`'s ranking quality and, if binary, its decision threshold."""
    charts = _list_sized_topic_charts(model, "decisions")
    return Section(
        "decisions",
        "How well does it rank?" if model.target_encoding.positive is None else "Where is the threshold?",
        summaries.summarize_decision_threshold(model),
        charts,
        has_small_charts=len(charts) == _SMALL_CHARTS_PER_ROW,
    )


def _list_sized_topic_charts(model: ModelChartSource, topic: str) -> list[ChartReference]:
    """List the applicable charts of `model` whose module's `TOPIC` (report section) is `topic`.

    If there are exactly `_SMALL_CHARTS_PER_ROW`, each gets `SMALL_CHART_WIDTH`, so that they fit in one row.
    """
    charts = _list_topic_charts(model, topic)
    if len(charts) != _SMALL_CHARTS_PER_ROW:
        return charts
    return list_applicable_charts(model, [(chart.kind, Options(width=SMALL_CHART_WIDTH)) for chart in charts])


def _build_convergence_section(model: ModelChartSource) -> Section:
    """Build the section on solver convergence, with the cost chart for an iterative fit."""
    record = model.record
    # A direct solver records only the initial and final cost, which is too few points for a chart.
    charts = _list_topic_charts(model, "convergence") if len(record.history.epoch) > 2 else []
    summary = summaries.summarize_convergence(model)
    return Section(
        "convergence",
        "Did it converge?",
        summary,
        charts,
        status="severe" if summaries.has_convergence_failure(record) else "good",
    )


def _build_overfit_section(model: ModelChartSource) -> Section:
    """Build the section that compares training and held-out metrics."""
    record = model.record
    has_passed_validation = record.metrics.validation and not summaries.has_overfit_diagnostic(record)
    return Section(
        "overfit",
        "Does it overfit?",
        summaries.summarize_overfitting(model),
        _list_topic_charts(model, "overfit"),
        [_build_metric_table(model)],
        status="good" if has_passed_validation else "warning",
    )


def _list_topic_charts(model: ModelChartSource, topic: str) -> list[ChartReference]:
    """List the applicable charts of `model` whose module's `TOPIC` (report section) is `topic`."""
    return list_applicable_charts(
        model,
        [
            (kind, Options())
            for kind in list_chart_kinds("models")
            if topic == import_chart_module("models", kind).TOPIC
        ],
    )


def _list_effect_charts(model: ModelChartSource) -> list[ChartReference]:
    """List up to `_MAX_EFFECTS` small charts of `model`: any weekly cycle, then its top inputs' effects."""
    requested_charts = [("week", Options(width=SMALL_CHART_WIDTH))]
    requested_charts += [
        ("shapes" if model.has_shapes else "effects", Options(column=effect.input, width=SMALL_CHART_WIDTH))
        for effect in model.top_effects
    ]
    return list_applicable_charts(model, requested_charts[: 1 + _MAX_EFFECTS])[:_MAX_EFFECTS]


def _build_table(
    title: str, headers: Sequence[str], rows: Sequence[Sequence[str]], text_column_count: int = 1
) -> Table:
    """Build a table, which is initially collapsed if there are more than `_MAX_EXPANDED_ROWS` `rows`.

    The first `text_column_count` columns contain text, and the others numbers.
    """
    return Table(title, headers, rows, text_column_count, is_collapsed=len(rows) > _MAX_EXPANDED_ROWS)


def _build_input_table(model: ModelChartSource) -> Table:
    """Tabulate the name, type, and level count, text term count or training range of each `model` input."""
    levels_by_column = {
        category.column: {*category.user_levels, *category.pooled}
        for category in model.predictor.encoder.categories
        if not category.part
    }
    level_counts = {
        name: format_count(len(column_levels), "level") for name, column_levels in levels_by_column.items()
    }
    term_counts = {
        text.column: format_count(len(text.terms), "term") for text in model.predictor.encoder.texts
    }
    rows = [
        [
            model_input.name,
            "text" if model_input.name in term_counts else model_input.type,
            term_counts.get(model_input.name) or level_counts[model_input.name]
            if model_input.name in levels_by_column or model_input.name in term_counts
            else " to ".join(format_cells([model_input.minimum, model_input.maximum], model_input.type)),
        ]
        for model_input in model.predictor.inputs
    ]
    return _build_table("Inputs", ["Input", "Type", "Values"], rows, text_column_count=3)


def _build_metric_table(model: ModelChartSource) -> Table:
    """Tabulate the training and held-out value of each scalar metric."""
    metrics = model.record.metrics
    rows = [
        [
            format_metric_name(name),
            *format_numbers(
                [summaries.get_score(scores, name) for scores in (metrics.train, metrics.validation)]
            ),
        ]
        for name in metrics.train
        if summaries.get_score(metrics.train, name) is not None
    ]
    return Table("Metrics", ["Metric", "Training", "Held out"], rows)


def _build_class_table(model: ModelChartSource) -> Table:
    """Tabulate the support, precision, recall and F1 of each class of `model`.

    They are computed from the confusion matrix, because a record from 0.1.0 has no `per_class`.
    """
    rows = [
        [
            str(class_metrics["label"]),
            *map(
                format_number,
                (
                    class_metrics["support"],
                    class_metrics["precision"],
                    class_metrics["recall"],
                    class_metrics["f1"],
                ),
            ),
        ]
        for class_metrics in compute_class_metrics(
            model.get_confusion_matrix(held_out=True), model.target_encoding
        )
    ]
    return _build_table("Metrics by class", ["Class", "Support", "Precision", "Recall", "F1"], rows)


def _build_coefficient_table(model: ModelChartSource) -> Table:
    """Tabulate the nonzero coefficients of `model`, excluding those of text terms.

    Standard errors, confidence intervals and p-values are included if available.
    """
    word_names = _collect_text_term_names(model)
    theta = [coefficient for coefficient in model.record.theta if coefficient.term not in word_names]
    nonzero_coefficients = [coefficient for coefficient in theta if coefficient.value]
    has_std_errors, is_per_class = (
        any(coefficient.std_error is not None for coefficient in nonzero_coefficients),
        model.target_encoding.is_per_class,
    )
    rows = []
    for coefficient in nonzero_coefficients:
        interval = (
            MISSING_PLACEHOLDER
            if coefficient.ci_low is None
            else " to ".join(format_numbers([coefficient.ci_low, coefficient.ci_high]))
        )
        p_value = (
            "<0.001"
            if coefficient.p_value is not None and coefficient.p_value < 0.001
            else format_number(coefficient.p_value, 2)
        )
        inference_cells = [format_number(coefficient.std_error), interval, p_value]
        rows.append(
            [
                coefficient.term,
                *[str(coefficient.class_)] * is_per_class,
                format_number(coefficient.value),
                *inference_cells * has_std_errors,
            ]
        )
    headers = ["Term", *["Class"] * is_per_class, "θ", *["Std error", "95% interval", "p"] * has_std_errors]
    title = "Coefficients" + (
        f", without the {len(theta) - len(nonzero_coefficients):,} at zero"
        if len(nonzero_coefficients) < len(theta)
        else ""
    )
    covariance = getattr(model.record.spec.model, "covariance", None)
    if has_std_errors and covariance and covariance.kind != "classical":
        method = f"clustered by {covariance.column}" if covariance.column else covariance.kind.upper()
        title += f" (standard errors: {method})"
    return _build_table(title, headers, rows, text_column_count=1 + is_per_class)


def _collect_text_term_names(model: ModelChartSource) -> set[str]:
    """Return the names of the text terms of `model`, which are too many for its coefficient table."""
    terms = model.predictor.encoder.terms
    return set(terms.names[len(terms) - terms.sparse_count :])


def _build_word_table(model: ModelChartSource) -> Table:
    """Tabulate the `_MAX_WORDS` text terms of `model` with the largest absolute coefficients."""
    word_names, is_per_class = _collect_text_term_names(model), model.target_encoding.is_per_class
    coefficients = heapq.nlargest(
        _MAX_WORDS,
        (
            coefficient
            for coefficient in model.record.theta
            if coefficient.value and coefficient.term in word_names
        ),
        key=lambda coefficient: abs(coefficient.value),
    )
    rows = [
        [coefficient.term, *[str(coefficient.class_)] * is_per_class, format_number(coefficient.value)]
        for coefficient in coefficients
    ]
    title = f"The largest coefficients of {len(word_names):,} words and word pairs"
    return _build_table(title, ["Term", *["Class"] * is_per_class, "θ"], rows, 1 + is_per_class)


def _build_rule_table(model: ModelChartSource) -> Table:
    """Tabulate the split conditions that lead to each leaf of `model`'s tree, one leaf per row.

    A tree with more than `_MAX_RULES` leaves is truncated in depth.
    """
    view = model.tree.build_tree_view()
    if view.leaves <= _MAX_RULES:
        return _build_table("Rules", ["Rule"], [[rule] for rule in view.rules])
    depth = _MAX_RULES.bit_length() - 1
    return _build_table(
        f"Rules, to depth {depth} of {view.depth}",
        ["Rule"],
        [[rule] for rule in model.tree.build_tree_view(depth).rules],
    )

"""Cumulative weights by descending score, and their lines, for the ROC, precision-recall and gain charts."""

from collections.abc import Mapping
from typing import Literal

import altair as alt
import numpy as np

from app.web.charts import theme
from app.web.charts.registry import ChartNotApplicableError
from app.web.charts.sources.model import ModelChartSource
from engine.core.arrays import Floats


def accumulate_weights_by_score(scores: Floats, *weight_arrays: Floats) -> Floats:
    """Return the cumulative sums of each of `weight_arrays`, with rows ordered by descending `scores`.

    Rows with tied scores are summed together. The result has shape (array_count, 1 + distinct_score_count),
    and its first column is 0.
    """
    _, ranks = np.unique(-scores, return_inverse=True)
    return np.array([np.r_[0, np.bincount(ranks, weights).cumsum()] for weights in weight_arrays])


def accumulate_class_weights(model: ModelChartSource, chart_name: str) -> dict[str, Floats]:
    """Return the cumulative weights of positive and negative rows by descending probability, for each class.

    Each array has shape (2, 1 + distinct_probability_count). Raise `ChartNotApplicableError`, naming
    `chart_name`, unless the sampled rows of `model` have several classes.
    """
    model.require_classification(chart_name)
    ranked_probabilities, weights = np.array(model.record.scored.ranked_probabilities), model.scored_weights
    sums_by_class = {
        label: accumulate_weights_by_score(
            ranked_probabilities if len(ranked_probabilities) else probabilities,
            weights * is_positive,
            weights * ~is_positive,
        )
        for label, (probabilities, is_positive) in model.get_one_vs_rest_scores(len(theme.PALETTE)).items()
        if is_positive.any() and not is_positive.all()
    }
    if not sums_by_class:
        raise ChartNotApplicableError(
            f"The {chart_name} is undefined, because all scored rows have one class."
        )
    return sums_by_class


def build_curve_lines(
    model: ModelChartSource,
    curves: Mapping[str, tuple[Floats, Floats]],
    score_labels: list[str],
    axis_titles: tuple[str, str],
    width_px: int,
    interpolation: Literal["linear", "step-before"] = "linear",
) -> alt.Chart:
    """Build a line chart of `curves`, which maps each label to (x, y) arrays of fractions from 0 to 1.

    The legend appends `score_labels`, such as "AUC 0.9", to the labels. `axis_titles` is (x title, y title),
    and `interpolation` is the Vega-Lite line interpolation.
    """
    names = [
        f"{label} ({score_label})"
        for label, score_label in zip(theme.format_labels(curves, 140), score_labels, strict=True)
    ]
    x, y = np.concatenate([np.array(curve) for curve in curves.values()], axis=1)
    point_names = np.repeat(names, [len(curve[0]) for curve in curves.values()])
    point_chart = theme.create_chart(x=x, y=y, step=range(len(x)), name=point_names)
    lines: alt.Chart = point_chart.mark_line(interpolate=interpolation).encode(
        x=theme.encode_x("x", axis_titles[0], {"format": "%"}, domain=[0, 1]),
        y=theme.encode_y("y", axis_titles[1], {"format": "%"}, domain=[0, 1]),
        color=theme.encode_color("name", names, width_px, model.target_encoding.target),
        order="step:Q",
    )
    return lines


def describe_class_curves(model: ModelChartSource, class_labels: list[str], score_labels: list[str]) -> str:
    """Return the subtitle of a chart of `model` that has one curve for each of `class_labels`.

    It states the row count and any offset column. For a single class, it also quotes `score_labels[0]`.
    """
    note = f"{model.scored_rows_label}. The dashed line is guessing."
    if offset_column := model.record.spec.exposure or model.record.spec.offset:
        verb = "exclude" if model.record.scored.ranked_probabilities else "include"
        note += f" The probabilities {verb} {offset_column}."
    if len(class_labels) == 1:
        note = f"{score_labels[0]} for {model.target_encoding.target} = {class_labels[0]}, on {note}"
    return note

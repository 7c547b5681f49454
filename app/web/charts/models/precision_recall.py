"""Precision against recall at every threshold. With more than two classes, one-vs-rest."""

import altair as alt
import numpy as np

from app.web.charts import ranking_curves, theme
from app.web.charts.registry import Options
from app.web.charts.sources.model import ModelChartSource
from engine.core.number_format import format_probability

TOPIC = "decisions"


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Plot the precision-recall curve of each class of `model`, with a line at the class's base rate."""
    curves, score_labels, base_rate_lines = {}, [], []
    sums_by_class = ranking_curves.accumulate_class_weights(model, "precision-recall curve")
    for label, (true_positive_weights, false_positive_weights) in sums_by_class.items():
        recalls, precisions = (
            true_positive_weights / true_positive_weights[-1],
            true_positive_weights[1:] / (true_positive_weights + false_positive_weights)[1:],
        )
        curves[label] = recalls, np.r_[precisions[0], precisions]
        score_labels.append(f"PR AUC {format_probability(float(np.diff(recalls) @ precisions), 3)}")
        base_rate_lines.append(theme.build_horizontal_line(float(precisions[-1])))
    lines = ranking_curves.build_curve_lines(
        model, curves, score_labels, ("recall", "precision"), options.width, "step-before"
    )
    note = ranking_curves.describe_class_curves(model, list(curves), score_labels)
    return theme.Figure(alt.LayerChart(layer=[lines, *base_rate_lines]), "Precision and recall", note)

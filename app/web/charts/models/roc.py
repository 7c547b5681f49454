"""The ROC curve: true against false positive rate. With more than two classes, one-vs-rest."""

import altair as alt
import numpy as np

from app.web.charts import ranking_curves, theme
from app.web.charts.registry import Options
from app.web.charts.sources.model import ModelChartSource
from engine.core.number_format import format_probability

TOPIC = "errors"


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Plot the one-vs-rest ROC curve and AUC of each class of `model`, from its record's row sample.

    A class is omitted unless the sample has positive and negative rows for it.
    """
    curves = {
        label: (
            false_positive_weights / false_positive_weights[-1],
            true_positive_weights / true_positive_weights[-1],
        )
        for label, (true_positive_weights, false_positive_weights) in ranking_curves.accumulate_class_weights(
            model, "ROC curve"
        ).items()
    }
    auc_labels = [f"AUC {format_probability(float(np.trapezoid(y, x)), 3)}" for x, y in curves.values()]
    axis_titles = "false positive rate", "true positive rate"
    lines = ranking_curves.build_curve_lines(model, curves, auc_labels, axis_titles, options.width)
    note = ranking_curves.describe_class_curves(model, list(curves), auc_labels)
    return theme.Figure(alt.LayerChart(layer=[lines, theme.build_diagonal_line(0, 1)]), "ROC curve", note)

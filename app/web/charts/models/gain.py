"""Cumulative gain: the fraction of a class, or of the target, in the rows with the highest predictions."""

import altair as alt
import numpy as np

from app.core.formatting import format_number, format_percent
from app.web.charts import ranking_curves, theme
from app.web.charts.registry import ChartNotApplicableError, Options
from app.web.charts.sources.model import ModelChartSource
from engine.metrics.scored_rows import RANKED_SCORE_DECIMALS

TOPIC = "decisions"
_QUOTED_FRACTION = 0.2


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Plot the cumulative gain curve of each class of `model`, with rows ordered by descending prediction.

    For a non-negative regression target, plot the cumulative fraction of the target (a Lorenz curve). Raise
    `ChartNotApplicableError` if that target has a negative value or only zeros.
    """
    title_suffix, target = ", highest prediction first", model.target_encoding.target
    if model.target_encoding.classes:
        sums_by_class = ranking_curves.accumulate_class_weights(model, "gain curve")
        curves = {
            label: (sums.sum(axis=0) / sums[:, -1].sum(), sums[0] / sums[0, -1])
            for label, sums in sums_by_class.items()
        }
        score_labels = [
            f"{format_percent(float(np.interp(_QUOTED_FRACTION, x, y)))} in the top {_QUOTED_FRACTION:.0%}"
            for x, y in curves.values()
        ]
        axis_titles = f"rows{title_suffix}", "fraction of the class"
        note = ranking_curves.describe_class_curves(model, list(curves), score_labels)
    else:
        scored_sample, rates = model.record.scored, model.scored_rates
        if min(scored_sample.actual) < 0 or not any(scored_sample.actual):
            raise ChartNotApplicableError(
                "A gain curve needs a target with no negative value and a positive total. See `fit`."
            )
        predicted_values = rates.predicted if scored_sample.exposures else np.array(scored_sample.predicted)
        # Rounding restores the ties between rows that differ only in their exposures.
        scores = (predicted_values / (np.abs(predicted_values).mean() or 1)).round(RANKED_SCORE_DECIMALS)
        sums = ranking_curves.accumulate_weights_by_score(
            scores, rates.weights, model.scored_weights * scored_sample.actual
        )
        x, y = sums / sums[:, -1:]
        curves, score_labels = (
            {target: (x, y)},
            [f"Gini {format_number(2 * float(np.trapezoid(y, x)) - 1, 3)}"],
        )
        axis_titles = (
            f"{'exposure' if scored_sample.exposures else 'rows'}{title_suffix}",
            f"fraction of {target}",
        )
        note = f"{score_labels[0]} on {model.scored_rows_label}. The dashed line is guessing."
    lines = ranking_curves.build_curve_lines(model, curves, score_labels, axis_titles, options.width)
    return theme.Figure(
        alt.LayerChart(layer=[lines, theme.build_diagonal_line(0, 1)]), "Cumulative gain", note
    )

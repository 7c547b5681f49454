"""The cost of errors, or the metric that chose the threshold, at each decision threshold."""

import altair as alt
import numpy as np

from app.core.formatting import format_metric_name, format_number
from app.web.charts import theme
from app.web.charts.registry import ChartNotApplicableError, Options
from app.web.charts.sources.model import ModelChartSource
from engine.core.arrays import Floats

TOPIC = "decisions"
_GRID_SIZE = 201


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Plot the objective that selected `model`'s decision threshold (default: error rate) by threshold.

    Raise `ChartNotApplicableError` unless it is a binary classifier.
    """
    if model.target_encoding.positive is None:
        raise ChartNotApplicableError(
            "Only a model of the probability of one of two classes has a threshold."
        )
    threshold_rule, curve = model.record.spec.model.threshold_rule, model.record.threshold_curve
    if threshold_rule and curve:
        thresholds, objective_values, note = (
            np.array(curve.thresholds),
            np.array(curve.values),
            "All held-out rows.",
        )
        objective_name = format_metric_name(threshold_rule.metric or "cost per row")
        if threshold_rule.cost:
            note += (
                f" A false positive costs {format_number(threshold_rule.cost.false_positive)}, "
                f"and a false negative {format_number(threshold_rule.cost.false_negative)}."
            )
    else:
        thresholds = np.linspace(0, 1, _GRID_SIZE)
        objective_values, objective_name = _compute_error_rates(model, thresholds), "error rate"
        note = f"{model.scored_rows_label}, with equal costs."
    line = (
        theme.create_chart(x=thresholds, y=objective_values)
        .mark_line(color=theme.PRIMARY_COLOR)
        .encode(
            x=theme.encode_x("x", f"threshold on {model.prediction_label}", domain=[0, 1]),
            y=theme.encode_y("y", objective_name, zero=True),
        )
    )
    threshold = model.target_encoding.threshold
    return theme.Figure(
        alt.LayerChart(layer=[line, theme.build_vertical_line(threshold)]),
        f"{objective_name[0].upper()}{objective_name[1:]} by threshold",
        f"{note} The dashed line is the model's threshold, {format_number(threshold, 3)}.",
    )


def _compute_error_rates(model: ModelChartSource, thresholds: Floats) -> Floats:
    """Return the weighted misclassification rate of the binary classifier `model` at each of `thresholds`.

    The rows are the sample of predictions in its training record.
    """
    ((probabilities, is_positive),) = model.get_one_vs_rest_scores(max_classes=1).values()
    is_error = (probabilities >= thresholds[:, None]) != is_positive
    error_rates: Floats = np.average(is_error, axis=1, weights=model.scored_weights)
    return error_rates

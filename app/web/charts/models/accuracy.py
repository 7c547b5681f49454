"""The model's metric in each evaluation over time, beside its held-out score."""

import altair as alt

from app.core.formatting import format_metric_name
from app.web.charts import marks, theme
from app.web.charts.registry import ChartNotApplicableError, Options
from app.web.charts.sources.model import ModelChartSource

TOPIC = "monitoring"


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Plot the primary metric of `model` against time, with one point per evaluated dataset.

    Raise `ChartNotApplicableError` if no evaluation has that metric with the model's default filter and
    threshold.
    """
    metric = model.monitored_metric
    evaluations = [evaluation for evaluation in model.comparable_evaluations if metric in evaluation.scores]
    if not evaluations:
        raise ChartNotApplicableError(
            "No evaluation uses this model's default filter and threshold. See `/models/{ref}/evaluate`."
        )
    times, x = marks.build_time_axis([evaluation.created_at for evaluation in evaluations])
    line = theme.create_chart(x=times, y=[evaluation.scores[metric] for evaluation in evaluations])
    layers = [
        line.mark_line(point={"size": 50}).encode(
            x=x, y=theme.encode_y("y", format_metric_name(metric), padding=12)
        )
    ]
    note = f"The latest evaluation of each dataset. {marks.describe_metric_direction(metric)}"
    held_out_score = model.record.metrics.validation.get(metric) if model.record_json else None
    if isinstance(held_out_score, float):
        layers.append(theme.build_horizontal_line(held_out_score))
        note += " Dashed is the held-out score."
    return theme.Figure(alt.LayerChart(layer=layers), "Accuracy over time", note)

"""Residuals against predictions. Curvature or a changing variance indicates a misspecified model."""

import altair as alt

from app.web.charts import marks, theme
from app.web.charts.registry import Options
from app.web.charts.sources.model import ModelChartSource

TOPIC = "errors"
_MIN_ROWS_PER_BIN, _MAX_BINS = 25, 12


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Plot the residuals of `model` against its predictions, with their means in equal-weight bins.

    Raise `ChartNotApplicableError` for a classifier.
    """
    model.require_regression("residuals")
    rates = model.scored_rates
    predicted_rates, residuals = rates.predicted, rates.actual - rates.predicted
    point_layer = theme.add_scatter_mark(
        theme.create_chart(x=predicted_rates, y=residuals), len(predicted_rates)
    ).encode(x=theme.encode_x("x", f"predicted {rates.label}"), y=theme.encode_y("y", "actual − predicted"))
    layers, note = [point_layer, theme.build_horizontal_line(0)], f"{model.scored_rows_label}."
    if (bin_count := min(len(predicted_rates) // _MIN_ROWS_PER_BIN, _MAX_BINS)) > 1:
        x, y = marks.compute_binned_means(predicted_rates, residuals, rates.weights, bin_count)
        means = theme.create_chart(x=x, y=y)
        layers.append(means.mark_line(color=theme.ACCENT_COLOR).encode(x="x:Q", y="y:Q"))
        note += " The orange line is the mean error."
    return theme.Figure(alt.LayerChart(layer=layers), "Residuals", note)

"""The drift of the inputs and of the prediction from the training rows, by hour or by day."""

import altair as alt

from app.web.charts import marks, theme
from app.web.charts.registry import ChartNotApplicableError, Options
from app.web.charts.sources.model import ModelChartSource
from engine.monitoring.drift import MIN_DRIFT_PSI, MIN_ROW_COUNT

TOPIC = "monitoring"
_SERIES_NAMES = ["top input", "prediction"]


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Plot the population stability index (PSI) of `model`'s traffic by hour or day.

    One line is the largest PSI of any input, and one is the prediction's. A filled point indicates drift.
    Raise `ChartNotApplicableError` if the model has no reference histograms, or no period has enough rows.
    """
    if not model.history.has_reference:
        raise ChartNotApplicableError("This model has no reference histograms. Train it again to get them.")
    periods = [period for period in model.history.periods if period.prediction.psi is not None]
    if not periods:
        raise ChartNotApplicableError(f"This model hasn't predicted {MIN_ROW_COUNT} rows in any period.")
    start_times, x = marks.build_time_axis([period.start for period in periods])
    is_drifted = [bool(period.drifted_inputs) for period in periods]
    is_drifted += [period.prediction.status == "drifted" for period in periods]
    colors = [color for color in theme.PALETTE[:2] for _ in periods]
    base_chart = theme.create_chart(
        x=start_times * 2,
        y=[*(period.max_input_psi for period in periods), *(period.prediction.psi for period in periods)],
        name=[name for name in _SERIES_NAMES for _ in periods],
        fill=[color if is_filled else "white" for color, is_filled in zip(colors, is_drifted, strict=True)],
    ).encode(
        x=x,
        y=theme.encode_y("y", "population stability index", zero=True),
        color=theme.encode_color("name", _SERIES_NAMES, options.width),
    )
    point_layer = base_chart.mark_point(size=50, opacity=1).encode(fill=alt.Fill("fill:N", scale=None))
    layers = [base_chart.mark_line(), point_layer, theme.build_horizontal_line(MIN_DRIFT_PSI)]
    period_name = "day" if (periods[0].end - periods[0].start).days else "hour"
    note = f"By {period_name}. Filled points have drifted: above the dashed line, and not by chance."
    return theme.Figure(alt.LayerChart(layer=layers), "Drift over time", note)

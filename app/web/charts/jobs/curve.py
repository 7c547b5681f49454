"""Training and validation score against training size, degree, depth or λ."""

import altair as alt
import numpy as np

from app.core.formatting import format_metric_name, format_number
from app.web.charts import marks, theme
from app.web.charts.registry import Options
from app.web.charts.sources.job import JobChartSource

_PARAMETER_LABELS = {
    "training_size": "training rows",
    "degree": "degree",
    "max_depth": "depth",
    "lambda": "λ",
}
_SERIES_NAMES = ["training", "validation"]


def build_figure(job: JobChartSource, options: Options) -> theme.Figure:
    """Plot the training and validation scores of the `curve` job `job` against its varied parameter.

    A band shows the validation score's standard error, and a dashed line the selected parameter value.
    """
    curve_result = job.curve
    parameter_label, metric = _PARAMETER_LABELS[curve_result.vary], format_metric_name(curve_result.metric)
    if curve_result.vary == "lambda":
        x, axis = marks.build_penalty_axis(curve_result.values, parameter_label)
    else:
        x = np.array(curve_result.values, dtype=np.float64)
        axis = theme.encode_x(
            "x", parameter_label, theme.build_integer_axis(np.ptp(x)), nice=False, padding=8
        )
    scores = np.array([curve_result.train, curve_result.validation], dtype=np.float64)
    std_errors = np.array([std_error or 0.0 for std_error in curve_result.std_error])
    lower_bounds, upper_bounds = scores[1] - std_errors, scores[1] + std_errors
    y = theme.encode_y_auto_log("y", metric, scores)
    if np.nanmin(scores) > 0:
        lower_bounds = np.maximum(
            lower_bounds, np.nanmin(scores) / 2
        )  # keep the band positive, in case the scale is log
    lines = theme.create_chart(x=np.tile(x, 2), y=scores.ravel(), name=np.repeat(_SERIES_NAMES, len(x)))
    band = theme.create_chart(x=x, low=lower_bounds, high=upper_bounds).mark_area(
        color=theme.ACCENT_COLOR, opacity=0.15
    )
    layers = [
        lines.mark_line(point=len(x) <= 30).encode(
            x=axis, y=y, color=theme.encode_color("name", _SERIES_NAMES, options.width)
        ),
        band.encode(x="x:Q", y="low:Q", y2="high:Q"),
        theme.build_vertical_line(x[np.abs(np.array(curve_result.values) - curve_result.best).argmin()]),
    ]
    note = (
        f"The dashed line is the choice, {format_number(curve_result.best)}. The band is one standard error."
    )
    return theme.Figure(
        alt.LayerChart(layer=layers), f"Training and validation {metric} by {parameter_label}", note
    )

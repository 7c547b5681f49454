"""Marks, axes and data utilities that several charts share."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import altair as alt
import numpy as np
from numpy.typing import NDArray

from app.core.formatting import format_cells, format_numbers
from app.web.charts import theme
from app.web.charts.theme import create_chart, encode_rows, encode_x, format_labels
from engine.core.arrays import Floats
from engine.data.sampling import compute_quantile_edges
from engine.data.table import Column
from engine.metrics.registry import METRICS

ROW_HEIGHT = 24
MAX_POINTS = 2_000
_MAX_EPOCH_POINTS = 400
_SINGLE_TIME_MARGIN_MS = 7_200_000


def compute_rows_height(row_count: int) -> int:
    """Return the plot height in pixels for `row_count` labelled rows."""
    return max(row_count, 2) * ROW_HEIGHT


def build_bar_chart(
    names: Sequence[object],
    values: Sequence[float],
    value_labels: Sequence[str],
    axis_title: str,
    width_px: int,
    **axis: Any,
) -> alt.LayerChart:
    """Build one horizontal bar per element of `names`, from zero to the matching element of `values`.

    `value_labels` are printed at the bar ends. `axis` contains Vega-Lite properties of the value axis.
    """
    row_labels = format_labels(names, 0.36 * width_px)
    base_chart = create_chart(name=row_labels, value=values, text=value_labels).encode(
        x=encode_x("value", axis_title, axis, domain=[0, 1.2 * max(values)], nice=False),
        y=encode_rows("name", row_labels),
    )
    return alt.LayerChart(
        layer=[
            base_chart.mark_bar(cornerRadiusEnd=3),
            base_chart.mark_text(align="left", dx=4).encode(text="text:N"),
        ]
    )


def build_estimate_layers(
    names: Sequence[object],
    values: Floats,
    lower_bounds: Floats,
    upper_bounds: Floats,
    axis_title: str,
    width_px: int,
    *,
    highlight_mask: Sequence[bool],
    include_zero: bool = False,
    texts: Sequence[str] = (),
) -> list[alt.Chart]:
    """Build the layers of a dot plot of `values` and their intervals, with one row per element of `names`.

    Each interval spans `lower_bounds` to `upper_bounds`. `texts` (default: the values) are printed at the
    right edge, and the rows in `highlight_mask` use the accent color. `include_zero` extends the axis to 0.
    """
    row_labels = format_labels(names, 0.38 * width_px)
    colors = [
        theme.ACCENT_COLOR if is_highlighted else theme.PRIMARY_COLOR for is_highlighted in highlight_mask
    ]
    texts = texts or format_numbers(values.tolist())
    base_chart = create_chart(
        name=row_labels, x=values, low=lower_bounds, high=upper_bounds, text=texts, color=colors
    ).encode(y=encode_rows("name", row_labels, grid=True))
    color = alt.Color("color:N", scale=None)
    scale = {"zero": include_zero, "padding": 10, "nice": False}
    return [
        base_chart.mark_circle(size=70, opacity=1).encode(
            x=encode_x("x", axis_title, {"tickCount": 4}, **scale), color=color
        ),
        base_chart.mark_rule(strokeWidth=2, opacity=0.55).encode(x="low:Q", x2="high:Q", color=color),
        base_chart.mark_text(align="left", dx=8).encode(x=alt.value("width"), text="text:N"),
    ]


def build_epoch_line(
    epochs: Sequence[int], values: Sequence[float | None], title: str, step_name: str = "epoch", **axis: Any
) -> alt.Chart:
    """Build a line chart of `values` against `epochs`, downsampled to a few hundred points.

    `title` labels the y-axis and `step_name` the x-axis. `axis` contains Vega-Lite properties of the y-axis;
    its `titleColor` is also the line's color.
    """
    # The cost changes fastest at the start, so geometric spacing adds points there.
    sample_positions = np.r_[
        np.geomspace(1, len(epochs), _MAX_EPOCH_POINTS), np.linspace(1, len(epochs), _MAX_EPOCH_POINTS)
    ]
    indices = np.unique(sample_positions.round().astype(int)) - 1
    y, color = np.array(values, dtype=np.float64)[indices], axis.get("titleColor", theme.PRIMARY_COLOR)
    line: alt.Chart = create_chart(x=np.array(epochs)[indices], y=y).mark_line(
        color=color, point=len(epochs) <= 30 and {"color": color}
    )
    return line.encode(
        x=encode_x("x", step_name, theme.build_integer_axis(epochs[-1] - epochs[0]), nice=False),
        y=theme.encode_y_auto_log("y", title, y, **axis),
    )


def build_penalty_axis(penalties: Sequence[float], title: str) -> tuple[Floats, alt.X]:
    """Return the x positions of `penalties` and their log-scale encoding.

    A log scale can't show 0, so it is placed at a third of the smallest positive penalty.
    """
    x_positions = np.array(penalties, dtype=np.float64)
    positive_penalties = x_positions[x_positions > 0]
    if not positive_penalties.size:
        return x_positions, encode_x("x", title)
    axis = theme.build_log_axis(positive_penalties)
    if positive_penalties.size < x_positions.size:
        x_positions = np.where(x_positions > 0, x_positions, positive_penalties.min() / 3)
        title += ", 0 at far left"
    return x_positions, encode_x("x", f"{title} (log scale)", axis, type="log", nice=False, padding=8)


def build_time_axis(timestamps: Sequence[datetime]) -> tuple[list[float], alt.X]:
    """Return the ascending `timestamps` in milliseconds, and their UTC x-axis for the field `x`."""
    milliseconds = [1000 * timestamp.timestamp() for timestamp in timestamps]
    margin_ms = 0.04 * (milliseconds[-1] - milliseconds[0]) or _SINGLE_TIME_MARGIN_MS
    domain = [milliseconds[0] - margin_ms, milliseconds[-1] + margin_ms]
    return milliseconds, encode_x("x", "time (UTC)", type="utc", domain=domain)


def describe_metric_direction(metric: str) -> str:
    """Return a sentence stating whether higher or lower values of `metric` are better."""
    return f"{'Higher' if METRICS[metric].higher_is_better else 'Lower'} is better."


def compute_binned_means(x: Floats, y: Floats, weights: Floats, bin_count: int) -> tuple[Floats, Floats]:
    """Return the weighted means of `x` and `y` in at most `bin_count` ranges of `x` of equal weight."""
    bin_ids = np.searchsorted(compute_quantile_edges(x, weights, bin_count), x)
    bin_weights, x_sums, y_sums = (np.bincount(bin_ids, weights * values) for values in (1, x, y))
    is_nonempty = bin_weights > 0
    return x_sums[is_nonempty] / bin_weights[is_nonempty], y_sums[is_nonempty] / bin_weights[is_nonempty]


def generate_jitter(point_count: int, amplitude: float = 0.3) -> Floats:
    """Return `point_count` reproducible uniform offsets between -`amplitude` and `amplitude`."""
    return np.random.default_rng(0).uniform(-amplitude, amplitude, point_count)


def find_most_frequent_values(values: NDArray[Any], max_count: int) -> list[Any]:
    """Return the `max_count` most frequent distinct `values`, sorted by value."""
    distinct_values, counts = np.unique(values, return_counts=True)
    return sorted(distinct_values[np.argsort(-counts, kind="stable")[:max_count]].tolist())


def format_level_labels(column: Column, keys: Sequence[Any], width_px: float) -> list[str]:
    """Format `keys` as axis labels of at most about `width_px` pixels.

    `keys` are level codes if `column` is categorical, and otherwise values of `column`.
    """
    return format_labels(
        [column.levels[key] for key in keys] if column.is_coded else format_cells(keys, column.type), width_px
    )


def is_integer_valued(values: Floats) -> bool:
    """Return whether no element of `values` has a fractional part."""
    # The first values usually decide, without a pass over a long column.
    return all((chunk == chunk.round()).all() for chunk in (values[:100], values))

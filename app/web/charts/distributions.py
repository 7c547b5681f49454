"""Charts of one column's distribution: a histogram of numbers or datetimes, or the counts of levels."""

from collections.abc import Sequence
from typing import Any

import altair as alt
import numpy as np
from numpy.typing import NDArray

from app.core.formatting import format_count, format_percent
from app.web.charts import theme
from app.web.charts.marks import build_bar_chart, compute_rows_height, is_integer_valued
from app.web.charts.theme import create_chart, encode_x, encode_y
from engine.core.arrays import Floats
from engine.formulas.operations import SECONDS_PER_DAY

_MAX_BINS, _MAX_LEVELS = 40, 15


def build_histogram(name: str, values: Floats, column_type: str, note: str) -> theme.Figure:
    """Build a histogram of `values`, the non-missing values of column `name`, with the subtitle `note`.

    Outliers would compress the remaining values into one bin, so they are excluded and counted in the
    subtitle. An outlier is more than three widths of the 1-99% quantile range from that range's midpoint.
    """
    low_quantile, high_quantile = np.quantile(values, [0.01, 0.99])
    inliers = (
        values[np.abs(values - (low_quantile + high_quantile) / 2) <= 3 * (high_quantile - low_quantile)]
        if high_quantile > low_quantile
        else values
    )
    if len(inliers) < len(values):
        note += f" Excluded: {format_count(len(values) - len(inliers), 'outlier')}."
    counts, edges = np.histogram(inliers, _compute_bin_edges(inliers, column_type == "datetime"))
    x, scale = theme.convert_to_axis_values(edges, column_type)
    axis = (
        theme.build_integer_axis(np.ptp(inliers))
        if column_type == "number" and np.ptp(inliers) < 9 and is_integer_valued(inliers)
        else None
    )
    bins = create_chart(x=x[:-1], x2=x[1:], count=counts).mark_rect(stroke="white", strokeWidth=0.8)
    chart = bins.encode(
        x=encode_x("x", name, {"grid": False} | (axis or {}), **scale, nice=False),
        x2="x2:Q",
        y=encode_y("count", "rows", theme.build_integer_axis(int(counts.max())), zero=True),
        y2=alt.datum(0),
    )
    return theme.Figure(chart, f"Distribution of {name}", note)


def _compute_bin_edges(values: Floats, is_datetime: bool) -> Floats:
    """Compute bin edges for `values`, with a step of 1, 2 or 5 times a power of ten.

    Integers get an integer step, and datetimes that span over ten days a step in days, because bins that
    contain unequal numbers of possible values show false peaks.
    """
    minimum, maximum = values.min(), values.max()
    step_unit = SECONDS_PER_DAY if is_datetime and maximum - minimum > SECONDS_PER_DAY * 10 else 1
    approximate_step = (
        max(
            (maximum - minimum) / np.clip(2 * len(values) ** (1 / 3), 8, _MAX_BINS),
            np.spacing(abs(minimum)) * 8,
        )
        / step_unit
    )
    if minimum == maximum or (is_integer_valued(values) and maximum - minimum <= _MAX_BINS):
        half_width = max(0.5, np.spacing(abs(minimum)))
        return np.linspace(minimum - half_width, maximum + half_width, int(maximum - minimum) + 2)
    power_of_ten = 10 ** np.floor(np.log10(approximate_step))
    step = (
        step_unit
        * power_of_ten
        * next(
            multiplier for multiplier in (1, 2, 5, 10) if multiplier * power_of_ten >= 0.8 * approximate_step
        )
    )
    step = max(step, step_unit) if is_integer_valued(values) else step
    # The 1e-9 offset absorbs rounding error, so that 0.3 falls in the bin that starts at 3 × 0.1.
    edges: Floats = (
        np.arange(np.floor(minimum / step + 1e-9), np.floor(maximum / step + 1e-9) + 2) - 1e-9
    ) * step
    edges[0], edges[-1] = min(edges[0], minimum), max(edges[-1], maximum)
    return edges


def build_level_count_chart(
    name: str, levels: Sequence[object], counts: NDArray[Any], note: str, width_px: int
) -> theme.Figure:
    """Build a bar chart of the `_MAX_LEVELS` most frequent `levels` of column `name`, with percentages.

    `counts` is the row count of each level, and `note` is the subtitle.
    """
    displayed_indices = [
        index for index in np.argsort(-counts, kind="stable")[:_MAX_LEVELS].tolist() if counts[index]
    ]
    if len(displayed_indices) < (nonempty_level_count := np.count_nonzero(counts)):
        note += f" Shown: the {len(displayed_indices)} commonest of {nonempty_level_count:,} levels."
    percent_labels = [format_percent(counts[index] / counts.sum()) for index in displayed_indices]
    chart = build_bar_chart(
        [levels[index] for index in displayed_indices],
        counts[displayed_indices].tolist(),
        percent_labels,
        "rows",
        width_px,
        **theme.build_integer_axis(min(counts.max(), 4)),
    )
    return theme.Figure(
        chart, f"Distribution of {name}", note, max(100, compute_rows_height(len(displayed_indices)))
    )

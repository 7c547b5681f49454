"""A scatter plot of the target against a numeric or datetime column."""

import altair as alt
import numpy as np

from app.core.formatting import format_number
from app.datasets.profile.correlation import compute_pearson_matrix, standardize_column
from app.web.charts import marks, theme
from app.web.charts.registry import ChartNotApplicableError, Options
from app.web.charts.sources.dataset import DatasetChartSource
from engine.core.arrays import Floats
from engine.data.table import Column

OPTIONS = ("column", "target")
_MAX_LEVELS = 12


def build_figure(dataset: DatasetChartSource, options: Options) -> theme.Figure:
    """Plot a sample of the target against `options.column`, as a strip plot if the target has classes.

    Raise `ChartNotApplicableError` if that column is categorical or is the target.
    """
    target = dataset.resolve_column(options.target or dataset.column_names[-1])
    x_column = (
        dataset.resolve_column(options.column) if options.column else _select_default_column(dataset, target)
    )
    if x_column == target:
        raise ChartNotApplicableError(
            f"`column` and `target` are the same ({target!r}). For one column, see `histogram`."
        )
    if dataset.is_categorical(x_column):
        raise ChartNotApplicableError(
            f"Column {x_column!r} is categorical, not numeric or datetime. See `box`."
        )
    table = dataset.sample_rows([x_column, target], marks.MAX_POINTS, drop_missing=True)
    x, scale = theme.convert_to_axis_values(table[x_column].values, table[x_column].type)
    note, height_px = f"{dataset.format_sample_size(table.row_count)}.", theme.DEFAULT_HEIGHT
    if dataset.has_classes(target):
        point_chart, height_px = _build_strip_plot(x, table[target], target, options.width)
        note += " Points are jittered vertically to reduce overlap."
        if len(np.unique(table[target].values)) > _MAX_LEVELS:
            note += f" Shown: the {_MAX_LEVELS} commonest levels."
    else:
        y, y_scale = theme.convert_to_axis_values(table[target].values, table[target].type)
        point_chart = theme.create_chart(x=x, y=y).encode(y=theme.encode_y("y", target, **y_scale))
        if np.isfinite(
            correlation := compute_pearson_matrix(
                [standardize_column(table[x_column]), standardize_column(table[target])]
            )[0, 1]
        ):
            note += f" Their correlation is {format_number(float(correlation), 2)}."
    chart = theme.add_scatter_mark(point_chart, table.row_count).encode(
        x=theme.encode_x("x", x_column, **scale)
    )
    return theme.Figure(chart, f"{target} against {x_column}", note, height_px)


def _build_strip_plot(x: Floats, target: Column, title: str, width_px: int) -> tuple[alt.Chart, int]:
    """Plot the values `x` with vertical jitter, in one row for each frequent class of the column `target`.

    `title` labels the class axis. Return the chart, laid out for `width_px`, and its height in pixels.
    """
    codes = marks.find_most_frequent_values(target.values, _MAX_LEVELS)
    class_labels = marks.format_level_labels(target, codes, 0.28 * width_px)
    row_mask, label_by_code = np.isin(target.values, codes), dict(zip(codes, class_labels, strict=True))
    point_chart = theme.create_chart(
        x=x[row_mask],
        name=[label_by_code[code] for code in target.values[row_mask]],
        spread=marks.generate_jitter(int(row_mask.sum())),
    )
    y_offset = alt.YOffset("spread:Q", scale={"domain": [-0.3, 0.3]})
    return point_chart.encode(y=theme.encode_rows("name", class_labels, title), yOffset=y_offset), max(
        theme.DEFAULT_HEIGHT, 28 * len(class_labels)
    )


def _select_default_column(dataset: DatasetChartSource, target: str) -> str:
    """Select the numeric or datetime column most associated with `target`, preferring a continuous one.

    Raise `ChartNotApplicableError` if `dataset` has none.
    """
    candidates = [name for name in dataset.rank_columns(target) if not dataset.is_categorical(name)]
    if not candidates:
        raise ChartNotApplicableError(
            f"There is no numeric or datetime column to plot {target!r} against. See `box` or `histogram`."
        )
    return min(candidates, key=dataset.has_levels)  # with few distinct values, the points would overlap

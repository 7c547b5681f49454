"""The proportions of the target's classes within each level of a categorical column."""

import numpy as np

from app.web.charts import marks, theme
from app.web.charts.registry import ChartNotApplicableError, Options
from app.web.charts.sources.dataset import MAX_LEVELS, DatasetChartSource

OPTIONS = ("column", "target")
_SAMPLE_ROWS = 200_000
_MAX_CLASSES = 8


def build_figure(dataset: DatasetChartSource, options: Options) -> theme.Figure:
    """Plot the target's class proportions as one stacked bar per level of `options.column`.

    The default column is the categorical column of `dataset` that is most associated with the target. Raise
    `ChartNotApplicableError` if there is no such column, or if the target is numeric with over `_MAX_CLASSES`
    distinct values.
    """
    target = dataset.resolve_column(options.target or dataset.column_names[-1])
    if not dataset.is_categorical(target) and dataset.get_distinct_count(target) > _MAX_CLASSES:
        raise ChartNotApplicableError(
            f"The target {target!r} is not categorical and has more than {_MAX_CLASSES} distinct values. "
            "See `box` or `scatter`."
        )
    candidates = [dataset.resolve_column(options.column)] if options.column else dataset.rank_columns(target)
    group_column = next(
        (candidate for candidate in candidates if candidate != target and dataset.has_levels(candidate)), None
    )
    if group_column is None:
        raise ChartNotApplicableError(
            f"`shares` requires a categorical column other than {target!r}. For a numeric column, see `box`."
        )
    table = dataset.sample_rows([group_column, target], _SAMPLE_ROWS, drop_missing=True)
    level_codes, class_codes = (
        marks.find_most_frequent_values(table[group_column].values, MAX_LEVELS),
        marks.find_most_frequent_values(table[target].values, _MAX_CLASSES),
    )
    targets_by_level = [
        table[target].values[table[group_column].values == level_code] for level_code in level_codes
    ]
    proportions = np.array(
        [[np.mean(targets == class_code) for class_code in class_codes] for targets in targets_by_level]
    )
    level_labels, class_names = (
        marks.format_level_labels(table[group_column], level_codes, 0.3 * options.width),
        marks.format_level_labels(table[target], class_codes, 160),
    )
    cumulative_proportions = proportions.cumsum(axis=1).ravel()
    bars = theme.create_chart(
        name=np.repeat(level_labels, len(class_codes)),
        part=np.tile(class_names, len(level_codes)),
        start=cumulative_proportions - proportions.ravel(),
        end=cumulative_proportions,
    )
    chart = bars.mark_bar(stroke="white").encode(
        x=theme.encode_x("start", "share of the rows", {"format": "%"}, domain=[0, 1]),
        x2="end:Q",
        y=theme.encode_rows("name", level_labels, group_column),
        color=theme.encode_color("part", class_names, options.width, target),
    )
    is_truncated = len(level_codes) < dataset.get_distinct_count(group_column) or len(
        class_codes
    ) < dataset.get_distinct_count(target)
    note = (
        f"{dataset.format_sample_size(table.row_count)}."
        + " Only the commonest values are shown." * is_truncated
    )
    return theme.Figure(
        chart, f"{target} by {group_column}", note, max(140, marks.compute_rows_height(len(level_codes)))
    )

"""A box plot of a numeric column for each level of a categorical column. Either may be the target."""

import altair as alt
import numpy as np

from app.web.charts import marks, theme
from app.web.charts.registry import ChartNotApplicableError, Options
from app.web.charts.sources.dataset import MAX_LEVELS, DatasetChartSource

OPTIONS = ("column", "target")
_SAMPLE_ROWS = 200_000


def build_figure(dataset: DatasetChartSource, options: Options) -> theme.Figure:
    """Build a box plot of a numeric column for each of the most frequent levels of a categorical column.

    The columns are `options.column` and `options.target` of `dataset`. Each box marks the 5, 25, 50, 75 and
    95% quantiles. Raise `ChartNotApplicableError` if they are not a categorical and a numeric column.
    """
    group_column, value_column = _select_columns(dataset, options)
    table = dataset.sample_rows([group_column, value_column], _SAMPLE_ROWS, drop_missing=True)
    group = table[group_column]
    values, scale = theme.convert_to_axis_values(table[value_column].values, table[value_column].type)
    level_codes = marks.find_most_frequent_values(group.values, MAX_LEVELS)
    quantiles = {
        level_code: np.quantile(values[group.values == level_code], [0.05, 0.25, 0.5, 0.75, 0.95])
        for level_code in level_codes
    }
    if group.is_coded:
        level_codes.sort(key=lambda level_code: -quantiles[level_code][2])
    level_labels = marks.format_level_labels(group, level_codes, 0.3 * options.width)
    lower_whisker, first_quartile, median, third_quartile, upper_whisker = np.array(
        [quantiles[level_code] for level_code in level_codes]
    ).T
    boxes = theme.create_chart(
        name=level_labels,
        low=lower_whisker,
        first=first_quartile,
        median=median,
        third=third_quartile,
        high=upper_whisker,
    ).encode(y=theme.encode_rows("name", level_labels, group_column))
    thickness_px = 16 if len(level_codes) > 6 else 24
    layers = [
        boxes.mark_rule().encode(x=theme.encode_x("low", value_column, **scale), x2="high:Q"),
        boxes.mark_bar(color=theme.LIGHT_COLOR, stroke=theme.PRIMARY_COLOR, size=thickness_px).encode(
            x=theme.encode_x("first", value_column, **scale), x2="third:Q"
        ),
        boxes.mark_tick(color=theme.ACCENT_COLOR, thickness=3, size=thickness_px, opacity=1).encode(
            x=theme.encode_x("median", value_column, **scale)
        ),
    ]
    note = f"{dataset.format_sample_size(table.row_count)}. Boxes span the quartiles, and lines 5% to 95%."
    if (level_count := len(np.unique(group.values))) > len(level_codes):
        note += f" Shown: the {len(level_codes)} commonest of {level_count:,} levels."
    return theme.Figure(
        alt.LayerChart(layer=layers),
        f"{value_column} by {group_column}",
        note,
        max(theme.DEFAULT_HEIGHT, marks.compute_rows_height(len(level_codes))),
    )


def _select_columns(dataset: DatasetChartSource, options: Options) -> tuple[str, str]:
    """Return the (group column, value column) of a box plot of `dataset`, one of which is the target.

    The second column is `options.column` or, by default, the valid column most associated with the target,
    preferring a continuous value column. A numeric column with few distinct values can be the group column.
    Raise `ChartNotApplicableError` if there is no such pair.
    """

    def order_column_pair(column: str) -> tuple[str, str] | None:
        """Return `column` and `target` as (group column, value column), or None if no order is valid."""
        pairs = [
            (group_column, value_column)
            for group_column, value_column in ((column, target), (target, column))
            if group_column != value_column
            and dataset.has_levels(group_column)
            and not dataset.has_classes(value_column)
        ]
        return max(pairs, key=lambda pair: dataset.get_distinct_count(pair[1]), default=None)

    target = dataset.resolve_column(options.target or dataset.column_names[-1])
    if options.column:
        candidates, reason = (
            [dataset.resolve_column(options.column)],
            f"{options.column!r} and {target!r} are not such a pair",
        )
    else:
        candidates, reason = dataset.rank_columns(target), f"no column makes such a pair with {target!r}"
    pairs = [pair for pair in map(order_column_pair, candidates) if pair]
    if pairs:
        return min(pairs, key=lambda pair: dataset.has_levels(pair[1]))
    raise ChartNotApplicableError(
        f"A box plot requires a categorical and a numeric column, and {reason}. "
        "For two numeric columns see `scatter`, and for two categorical columns `shares`."
    )

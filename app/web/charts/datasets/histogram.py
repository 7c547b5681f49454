"""The distribution of one column: a histogram, or counts by level."""

import numpy as np

from app.core.formatting import format_cells, format_count
from app.web.charts import distributions, theme
from app.web.charts.registry import ChartNotApplicableError, Options
from app.web.charts.sources.dataset import DatasetChartSource

OPTIONS = ("column", "target")
_SAMPLE_ROWS = 1_000_000


def build_figure(dataset: DatasetChartSource, options: Options) -> theme.Figure:
    """Plot the distribution of `options.column` (default: the target, or else the last column).

    Raise `ChartNotApplicableError` if the sampled column has only missing values.
    """
    column_name = dataset.resolve_column(options.column or options.target or dataset.column_names[-1])
    table = dataset.sample_rows([column_name], _SAMPLE_ROWS)
    column = table[column_name]
    is_missing = column.is_missing()
    non_missing_column = column.take_rows(np.flatnonzero(~is_missing)) if is_missing.any() else column
    if not len(non_missing_column.values):
        raise ChartNotApplicableError(f"The column {column_name!r} has no values.")
    note = f"{dataset.format_sample_size(table.row_count)}"
    note += (
        f", of which {format_count(missing_count, 'has', 'have')} no value."
        if (missing_count := table.row_count - len(non_missing_column.values))
        else "."
    )
    if column.is_coded:
        counts = np.bincount(non_missing_column.values, minlength=len(column.levels))
        return distributions.build_level_count_chart(column_name, column.levels, counts, note, options.width)
    if dataset.has_classes(column_name):
        values, counts = np.unique(non_missing_column.values, return_counts=True)
        levels = format_cells(values.tolist(), column.type)
        return distributions.build_level_count_chart(column_name, levels, counts, note, options.width)
    return distributions.build_histogram(column_name, non_missing_column.values, column.type, note)

"""A heat map of Pearson's r between numeric columns. If too many, those most correlated with the target."""

import altair as alt
import numpy as np

from app.datasets.profile.correlation import compute_pearson_matrix, standardize_column
from app.web.charts import theme
from app.web.charts.registry import ChartNotApplicableError, Options
from app.web.charts.sources.dataset import DatasetChartSource

OPTIONS = ("target",)
_MAX_COLUMNS, _SAMPLE_CELLS = 300, 1_000_000
_MIN_CELL_PX, _MIN_LABELLED_CELL_PX = 16, 29


def build_figure(dataset: DatasetChartSource, options: Options) -> theme.Figure:
    """Plot the correlation matrix of as many numeric columns as fit in `options.width`.

    Columns are ranked by |r| with a numeric target, or else by their largest |r| with another column. Raise
    `ChartNotApplicableError` if `dataset` has fewer than two non-constant numeric columns.
    """
    target = dataset.resolve_column(options.target) if options.target else None
    numeric_columns = [
        name
        for name in dataset.column_names
        if dataset.get_column_type(name) in ("number", "boolean") and dataset.get_distinct_count(name) > 1
    ]
    if len(numeric_columns) < 2:
        raise ChartNotApplicableError(
            f"`correlation` requires 2 non-constant numeric columns; the dataset has {len(numeric_columns)}."
        )
    sampled_columns = sorted(numeric_columns, key=lambda name: name != target)[:_MAX_COLUMNS]
    table = dataset.sample_rows(sampled_columns, _SAMPLE_CELLS // len(sampled_columns))
    correlations = compute_pearson_matrix([standardize_column(table[name]) for name in sampled_columns])
    abs_correlations = np.nan_to_num(np.abs(correlations))
    ranking_scores = (
        abs_correlations[0]
        if sampled_columns[0] == target
        else (abs_correlations - np.eye(len(sampled_columns))).max(axis=1)
    )
    label_width_px = 0.27 * options.width
    displayed_indices = np.argsort(-ranking_scores, kind="stable")[
        : int(options.width - label_width_px - 30) // _MIN_CELL_PX
    ]
    displayed_indices = displayed_indices if sampled_columns[0] == target else np.sort(displayed_indices)
    column_labels, cell_correlations = (
        theme.format_labels([sampled_columns[index] for index in displayed_indices], label_width_px),
        correlations[np.ix_(displayed_indices, displayed_indices)].ravel(),
    )
    cell_size_px = (options.width - 30 - 6.6 * max(map(len, column_labels))) / len(column_labels)

    cells = theme.create_chart(
        x=np.tile(column_labels, len(column_labels)),
        y=np.repeat(column_labels, len(column_labels)),
        r=cell_correlations,
        text=[_format_correlation(value) for value in cell_correlations.tolist()],
        ink=np.where(np.abs(cell_correlations) > 0.65, "white", theme.TEXT_COLOR),
    ).encode(
        x=alt.X("x:N", scale={"domain": column_labels}, axis={"title": None, "labelAngle": -45}),
        y=alt.Y("y:N", scale={"domain": column_labels}, axis={"title": None}),
    )
    scale = {
        "domain": [-1, 0, 1],
        "range": [theme.ACCENT_COLOR, "#f7f8f8", theme.PRIMARY_COLOR],
        "interpolate": "rgb",
    }
    legend = {"title": "Pearson's r", "gradientLength": 150, "gradientThickness": 8, "values": [-1, 0, 1]}
    layers = [cells.mark_rect(stroke="white").encode(color=alt.Color("r:Q", scale=scale, legend=legend))]
    if cell_size_px >= _MIN_LABELLED_CELL_PX:
        layers.append(
            cells.mark_text(fontSize=11).encode(text="text:N", color=alt.Color("ink:N", scale=None))
        )
    note = f"{dataset.format_sample_size(table.row_count)}."
    if len(displayed_indices) < len(numeric_columns):
        reference_column = target if sampled_columns[0] == target else "another"
        note += (
            f" Shown: the {len(displayed_indices)} of {len(numeric_columns):,} columns "
            f"most related to {reference_column}."
        )
    return theme.Figure(
        alt.LayerChart(layer=layers).resolve_scale(color="independent"),
        "Correlations",
        note,
        int(min(cell_size_px, 32) * len(column_labels)),
    )


def _format_correlation(correlation: float) -> str:
    """Format `correlation` with two decimals and no leading zero, to fit a cell. It never rounds to ±1.

    NaN becomes an empty string.
    """
    if np.isnan(correlation):
        return ""
    if abs(correlation) > 1 - 1e-9:
        return f"{correlation:.0f}"
    return f"{round(min(max(correlation, -0.99), 0.99), 2) + 0:.2f}".replace("0.", ".")

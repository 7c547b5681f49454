"""What an additive model's pairs of features add to the score, as heat maps."""

import altair as alt
import numpy as np

from app.core.formatting import format_cells
from app.web.charts import term_axes, theme
from app.web.charts.registry import ChartNotApplicableError, Options
from app.web.charts.sources.model import ModelChartSource
from app.web.charts.term_axes import RankedTerm
from engine.core.arrays import Floats, Integers
from engine.formulas.operations import SECONDS_PER_DAY
from engine.spec.terms import AxisView

TOPIC = "pairs"
OPTIONS = ("column",)
_MAX_PANELS, _MAX_NODES, _MAX_LABELS = 4, 32, 12
_MAX_PANEL_WIDTH, _PANEL_HEIGHT, _PANEL_MARGIN = 330, 170, 150
_LABEL_WIDTH = 100
_EMPTY_CELL_OPACITY = 0.15


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Plot a heat map of each of the largest two-feature terms of the additive `model`, on one color scale.

    If `options.column` is set, plot only the terms that depend on that input. Raise `ChartNotApplicableError`
    if there is no such term.
    """
    terms = term_axes.rank_terms(model, 2, options.column)
    if not terms:
        raise ChartNotApplicableError.from_missing_content("pair", options.column)
    displayed_terms = terms[:_MAX_PANELS]
    max_abs_value = (
        max(np.abs(term.values[:, term.weights > 0]).max(initial=0) for term in displayed_terms) or 1.0
    )
    color = alt.Color(
        "value:Q",
        scale={
            "domain": [-max_abs_value, 0, max_abs_value],
            "range": [theme.ACCENT_COLOR, "#f7f8f8", theme.PRIMARY_COLOR],
            "interpolate": "rgb",
            "clamp": True,
        },
        legend={
            "title": theme.format_axis_title(term_axes.format_score_label(model)),
            "gradientThickness": 8,
        },
    )
    panel_width_px = min(options.width - _PANEL_MARGIN, _MAX_PANEL_WIDTH)
    panels = [
        _build_heat_map(term, color).properties(width=panel_width_px, height=_PANEL_HEIGHT)
        for term in displayed_terms
    ]
    note = "What each pair adds to its two shapes. A number has one cell per knot. Faint cells have no rows."
    note += f" Shown: {len(displayed_terms)} of {len(terms):,} pairs." * (len(displayed_terms) < len(terms))
    chart = alt.concat(*panels, columns=max(1, options.width // (panel_width_px + _PANEL_MARGIN)), spacing=24)
    return theme.Figure(chart, "Pairs", note, None)


def _build_heat_map(term: RankedTerm, color: alt.Color) -> alt.Chart:
    """Return a heat map of the two-feature `term`, with the encoding `color` and the longer axis horizontal.

    If the term has several outputs, the one with the largest root mean square is plotted.
    """
    output_index = int(term.deviations.argmax())
    term_values, weights, axes = term.values[output_index], term.weights, term.axes
    if term_values.shape[0] > term_values.shape[1]:
        term_values, weights, axes = term_values.T, weights.T, axes[::-1]
    (row_indices, row_labels), (column_indices, column_labels) = (
        _select_axis_nodes(axis, weights.sum(axis=1 - index)) for index, axis in enumerate(axes)
    )
    cell_indices = np.ix_(row_indices, column_indices)
    chart: alt.Chart = theme.create_chart(
        y=np.repeat(row_labels, len(column_indices)),
        x=np.tile(column_labels, len(row_indices)),
        value=term_values[cell_indices].ravel(),
        opacity=np.where(weights[cell_indices].ravel() > 0, 1, _EMPTY_CELL_OPACITY),
    ).mark_rect()
    suffix = f" [{term.classes[output_index]}]" * (len(term.classes) > 1)
    return chart.encode(
        x=alt.X(
            "x:N",
            scale={"domain": column_labels},
            axis=_build_axis(axes[1].variable + suffix, column_labels, -45),
        ),
        y=alt.Y(
            "y:N",
            scale={"domain": row_labels, "reverse": True},
            axis=_build_axis(axes[0].variable, row_labels, 0),
        ),
        color=color,
        opacity=alt.Opacity("opacity:Q", scale=None),
    )


def _select_axis_nodes(axis: AxisView, weights: Floats) -> tuple[Integers, list[str]]:
    """Return the indices and labels of the knots or levels of `axis` that have the largest `weights`.

    At most `_MAX_NODES` + 1 are returned, in axis order.
    """
    node_indices = term_axes.select_frequent_nodes(weights, _MAX_NODES + 1)
    if axis.knots:
        knots, column_type = term_axes.convert_knots(axis)
        if column_type == "datetime":  # round to days for shorter labels, if the knots stay distinct
            unit_seconds = SECONDS_PER_DAY if np.diff(knots).min(initial=np.inf) > SECONDS_PER_DAY else 1
            knots = (knots / unit_seconds).round() * unit_seconds
        labels = [*format_cells(knots.tolist(), column_type), term_axes.MISSING_LABEL]
    else:
        labels = term_axes.list_level_labels(axis)
    return node_indices, theme.format_labels([labels[node] for node in node_indices], _LABEL_WIDTH)


def _build_axis(title: str, labels: list[str], label_angle_degrees: int) -> dict[str, object]:
    """Return Vega-Lite axis properties with `title` and at most `_MAX_LABELS` of `labels`, evenly spaced."""
    step = -(-len(labels) // _MAX_LABELS)
    return {
        "title": theme.format_axis_title(title),
        "values": labels[::step],
        "labelAngle": label_angle_degrees,
    }

"""What each feature adds to an additive model's score, with 95% bands and the data's density."""

from typing import Any

import altair as alt
import numpy as np

from app.core.formatting import format_number
from app.web.charts import term_axes, theme
from app.web.charts.registry import ChartNotApplicableError, Options
from app.web.charts.sources.model import ModelChartSource
from app.web.charts.term_axes import RankedTerm
from engine.core.arrays import Floats, Integers

TOPIC = "effects"
OPTIONS = ("column",)
_MAX_PANELS, _MAX_LEVELS, _MAX_CLASSES = 12, 24, 5
_PANEL_WIDTH, _PANEL_HEIGHT, _PANEL_MARGIN = 160, 140, 100
_Z_95 = 1.96
_DENSITY_BINS, _DENSITY_FRACTION = 40, 0.18  # density height as a fraction of the score range


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Plot the shape functions (single-feature terms) of the additive `model`, on a shared scale.

    Plot those of the input `options.column` or, by default, the `_MAX_PANELS` largest. Raise
    `ChartNotApplicableError` if there is no such term.
    """
    terms = term_axes.rank_terms(model, 1, options.column)
    if not terms:
        raise ChartNotApplicableError.from_missing_content("shape", options.column)
    displayed_terms, label = terms[:_MAX_PANELS], term_axes.format_score_label(model)
    output_indices = np.sort(
        np.argsort(-sum(term.deviations for term in displayed_terms), kind="stable")[:_MAX_CLASSES]
    )
    domain = _compute_score_domain(displayed_terms, output_indices)
    note = "What it adds to the score, with a 95% band. Grey is the training data's density."
    if len(terms) == 1:
        (term,) = terms
        chart, height_px = _build_shape_panel(term, output_indices, domain, label, options.width)
        return theme.Figure(
            chart,
            f"Shape of {term.name}",
            note + _describe_omitted_values(term, output_indices),
            max(height_px, 190),
        )
    panels = []
    for term in displayed_terms:
        chart, height_px = _build_shape_panel(
            term, output_indices, domain, label, _PANEL_WIDTH + _PANEL_MARGIN
        )
        panels.append(chart.properties(width=_PANEL_WIDTH, height=max(height_px, _PANEL_HEIGHT)))
    note += f" Shown: {len(displayed_terms)} of {len(terms):,} shapes." * (len(displayed_terms) < len(terms))
    if any(
        not term.axes[0].knots and np.count_nonzero(term.weights) > _MAX_LEVELS for term in displayed_terms
    ):
        note += f" A category shows its {_MAX_LEVELS} most frequent levels."
    column_count = max(1, options.width // (_PANEL_WIDTH + _PANEL_MARGIN))
    title_column = model.resolve_input(options.column) if options.column else model.target_encoding.target
    title = f"Shapes of {title_column}"
    return theme.Figure(alt.concat(*panels, columns=column_count, spacing=24), title, note, None)


def _select_plotted_indices(term: RankedTerm) -> Integers:
    """Return the indices of the values of `term` to plot: all its knots, or its most frequent levels."""
    knots = term.axes[0].knots
    return np.arange(len(knots)) if knots else term_axes.select_frequent_nodes(term.weights, _MAX_LEVELS)


def _compute_score_domain(terms: list[RankedTerm], output_indices: Integers) -> tuple[float, float]:
    """Return the (min, max) of a score axis that includes 0 and the 95% confidence bands of all `terms`.

    `output_indices` selects the plotted outputs (classes).
    """
    bounds = [np.zeros(1)]
    for term in terms:
        cell_indices = np.ix_(output_indices, _select_plotted_indices(term))
        bounds += [
            (term.values[cell_indices] + sign * _Z_95 * term.std_errors[cell_indices]).ravel()
            for sign in (-1, 1)
        ]
    minimum, maximum = np.percentile(np.concatenate(bounds), [0, 100]).tolist()
    return minimum, maximum if maximum > minimum else 1.0


def _describe_omitted_values(term: RankedTerm, output_indices: Integers) -> str:
    """Return the subtitle text for what the panel of `term` omits: the missing value or rare levels."""
    if term.axes[0].knots:
        if not term.weights[-1] or len(output_indices) > 1:
            return ""
        return f" A missing value adds {format_number(float(term.values[output_indices[0], -1]), 3)}."
    level_count = np.count_nonzero(term.weights)
    return f" Shown: the {_MAX_LEVELS} most frequent of {level_count:,} levels." * int(
        level_count > _MAX_LEVELS
    )


def _build_shape_panel(
    term: RankedTerm, output_indices: Integers, domain: tuple[float, float], score_title: str, width_px: int
) -> tuple[alt.LayerChart, int]:
    """Return the chart of the single-feature `term`, and its minimum height in pixels.

    It shows the outputs at `output_indices` with 95% confidence bands, and the training data's density.
    `domain` is the (min, max) of the score axis, which is titled `score_title`.
    """
    axis, node_indices = term.axes[0], _select_plotted_indices(term)
    if not axis.knots and not term_axes.is_date_part(axis):
        node_indices = node_indices[np.argsort(-term.values[output_indices[0], node_indices], kind="stable")]
    term_values, margins = (
        term.values[np.ix_(output_indices, node_indices)].ravel(),
        _Z_95 * term.std_errors[np.ix_(output_indices, node_indices)].ravel(),
    )
    class_labels = theme.format_labels([term.classes[output_index] for output_index in output_indices], 160)
    fields = {
        "value": term_values,
        "low": term_values - margins,
        "high": term_values + margins,
        "name": np.repeat(class_labels, len(node_indices)),
    }
    color, density_height = (
        theme.encode_color("name", class_labels, width_px),
        _DENSITY_FRACTION * (domain[1] - domain[0]),
    )
    density_baseline = domain[0] - density_height
    scale: dict[str, Any] = {"domain": [density_baseline, domain[1]], "nice": False}
    if axis.knots:
        x, x_scale = theme.convert_to_axis_values(*term_axes.convert_knots(axis))
        edges, densities = _compute_densities(x, term.weights[:-1])
        curves = theme.create_chart(x=np.tile(x, len(class_labels)), **fields).encode(
            x=theme.encode_x("x", axis.variable, {"tickCount": 4}, nice=False, **x_scale), color=color
        )
        x_type = "T" if x_scale else "Q"
        bars = theme.create_chart(
            x=edges[:-1],
            x2=edges[1:],
            low=np.full(len(densities), density_baseline),
            high=density_baseline + density_height * densities,
        )
        layers = [
            curves.mark_line(point=len(x) <= 15).encode(y=theme.encode_y("value", score_title, **scale)),
            curves.mark_area(opacity=0.2).encode(y="low:Q", y2="high:Q"),
            bars.mark_rect(color=theme.RULE_COLOR).encode(
                x=f"x:{x_type}", x2=f"x2:{x_type}", y="low:Q", y2="high:Q"
            ),
            theme.build_horizontal_line(0),
        ]
        return alt.LayerChart(layer=layers), 0
    labels = term_axes.list_level_labels(axis)
    levels = theme.format_labels([labels[node] for node in node_indices], 0.33 * width_px)
    row_encoding = theme.encode_rows("level", levels, axis.variable, grid=True)
    dots = theme.create_chart(level=np.tile(levels, len(class_labels)), **fields).encode(
        y=row_encoding, color=color
    )
    densities = term.weights[node_indices] / (term.weights.max() or 1)
    bars = theme.create_chart(
        level=levels,
        low=np.full(len(node_indices), density_baseline),
        high=density_baseline + 0.9 * density_height * densities,
    )
    layers = [
        dots.mark_circle(size=50, opacity=1).encode(
            x=theme.encode_x("value", score_title, {"tickCount": 4}, **scale)
        ),
        dots.mark_rule(strokeWidth=2, opacity=0.55).encode(x="low:Q", x2="high:Q"),
        bars.mark_bar(color=theme.RULE_COLOR).encode(y=row_encoding, x="low:Q", x2="high:Q"),
        theme.build_vertical_line(0),
    ]
    return alt.LayerChart(layer=layers), 15 * len(node_indices)


def _compute_densities(knots: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return the edges of equal bins over `knots`, and each bin's weight as a fraction of the largest.

    Each knot's weight is distributed uniformly between the midpoints to the adjacent knots.
    """
    edges = np.linspace(knots[0], knots[-1], _DENSITY_BINS + 1)
    midpoints = np.concatenate([knots[:1], knots[:-1] / 2 + knots[1:] / 2, knots[-1:]])
    if len(knots) > 2 and not weights[0] + weights[-1]:  # a trend's outer knots lie beyond the data
        midpoints[[1, -2]] = knots[[1, -2]]
    bin_weights = np.diff(np.interp(edges, midpoints, np.append(0, np.cumsum(weights))))
    return edges, bin_weights / (bin_weights.max() or 1)

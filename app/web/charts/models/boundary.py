"""The decision regions of a classifier with two numeric inputs, with the scored rows as points."""

import altair as alt
import numpy as np

from app.core.formatting import format_count
from app.web.charts import theme
from app.web.charts.registry import ChartNotApplicableError, Options
from app.web.charts.sources.model import ModelChartSource
from engine.core.arrays import Floats
from engine.features.inputs import Input, InputBatch

TOPIC = "errors"
_GRID_SIZE = 240
_MAX_RUNS = 4_000


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Plot the class that `model` predicts over the training ranges of its two numeric inputs.

    The sample of rows in its training record, if any, is drawn as points. Raise `ChartNotApplicableError`
    unless it is a classifier with exactly two numeric inputs and at most one class per palette color.
    """
    model.require_classification("decision boundary")
    inputs, target_encoding = model.predictor.inputs, model.target_encoding
    numeric_inputs = [
        model_input
        for model_input in inputs
        if model_input.type == "number" and model_input.minimum is not None
    ]
    if len(inputs) != 2 or len(numeric_inputs) != 2:
        raise ChartNotApplicableError(
            f"`boundary` requires a model with exactly two numeric inputs, and this model has "
            f"{format_count(len(inputs), 'input')} ({len(numeric_inputs):,} numeric). "
            "Train with two numeric `features`, or see `effects`."
        )
    if len(target_encoding.classes) > len(theme.PALETTE):
        raise ChartNotApplicableError(
            f"`boundary` supports at most {len(theme.PALETTE)} classes (one per colour), "
            f"and this model has {len(target_encoding.classes):,}. See `confusion`."
        )
    class_labels = np.array(theme.format_labels(target_encoding.classes, 160))
    color = theme.encode_color("name", class_labels.tolist(), options.width, target_encoding.target)
    regions, x_range, y_range = _build_class_regions(model, _GRID_SIZE)
    x = theme.encode_x("x", inputs[0].name, {"grid": False}, domain=x_range, nice=False)
    y = theme.encode_y("y", inputs[1].name, {"grid": False}, domain=y_range, nice=False)
    layers, note = [regions.encode(x=x, y=y, x2="x2:Q", y2="y2:Q")], "Shading is the predicted class."
    if model.record_json and all(model_input.name in model.record.scored.inputs for model_input in inputs):
        scored_sample = model.record.scored
        point_chart = theme.create_chart(
            x=scored_sample.inputs[inputs[0].name],
            y=scored_sample.inputs[inputs[1].name],
            name=class_labels[np.array(scored_sample.actual, dtype=np.intp)],
        )
        layers.append(
            theme.add_scatter_mark(point_chart, len(scored_sample.actual)).encode(x=x, y=y, color=color)
        )
        note += f" Points are {model.scored_rows_label}."
    else:
        # Invisible marks, only to produce the legend.
        layers.append(theme.create_chart(name=class_labels).mark_circle(size=0).encode(color=color))
    return theme.Figure(alt.LayerChart(layer=layers), "Decision boundary", note, 300)


def _compute_grid_edges(model_input: Input, grid_size: int) -> Floats:
    """Return `grid_size` + 1 evenly spaced edges over the range of `model_input`, with a 4% margin."""
    minimum, maximum = model_input.minimum or 0.0, model_input.maximum or 0.0
    margin = 0.04 * (maximum - minimum) or 1.0
    return np.linspace(minimum - margin, maximum + margin, grid_size + 1)


def _build_class_regions(
    model: ModelChartSource, grid_size: int
) -> tuple[alt.Chart, list[float], list[float]]:
    """Predict on a `grid_size` × `grid_size` grid, and draw a rectangle per horizontal run of one class.

    Return the chart and its x and y ranges. The grid size is halved until there are at most `_MAX_RUNS` runs.
    """
    x_edges, y_edges = (_compute_grid_edges(model_input, grid_size) for model_input in model.predictor.inputs)
    grid = np.meshgrid((x_edges[1:] + x_edges[:-1]) / 2, (y_edges[1:] + y_edges[:-1]) / 2)
    class_indices = model.predictor.predict(
        InputBatch(grid_size**2, [axis.ravel() for axis in grid])
    ).values.astype(np.intp)
    run_starts = np.flatnonzero(
        (np.diff(class_indices, prepend=-1) != 0) | (np.arange(grid_size**2) % grid_size == 0)
    )
    if len(run_starts) > _MAX_RUNS:
        return _build_class_regions(model, grid_size // 2)
    (row_indices, start_column_indices), run_lengths = (
        np.divmod(run_starts, grid_size),
        np.diff(run_starts, append=grid_size**2),
    )
    # Rectangles are opaque and overlap the row above, because translucent ones would show seams.
    tints = np.array([theme.tint_color(color) for color in theme.PALETTE])[class_indices[run_starts]]
    run_chart = theme.create_chart(
        x=x_edges[start_column_indices],
        x2=x_edges[start_column_indices + run_lengths],
        y=y_edges[row_indices],
        y2=y_edges[np.minimum(row_indices + 2, grid_size)],
        tint=tints,
    )
    return (
        run_chart.mark_rect().encode(fill=alt.Fill("tint:N", scale=None)),
        x_edges[[0, -1]].tolist(),
        y_edges[[0, -1]].tolist(),
    )

"""Plots one input's effect: a line over numbers or datetimes, or a dot per level."""

from collections.abc import Sequence
from typing import Any

import altair as alt
import numpy as np

from app.web.charts import marks, theme
from app.web.charts.sources.model import ModelChartSource
from engine.core.arrays import Floats
from engine.prediction.effects import Effect

MAX_LEVELS = 12


def has_levels(effect: Effect) -> bool:
    """Return whether the input that varies in the prediction curves `effect` is a category or a boolean.

    Numbers that the model encodes as levels, such as hours, are excluded: they are plotted in numeric order.
    """
    return effect.type in ("category", "boolean")


def stack_curves(effect: Effect) -> Floats:
    """Return the prediction curves of one input's `effect`, with shape (curve_count, point_count)."""
    return np.array(list(effect.curves.values()), dtype=np.float64)


def compute_shared_domain(effects: Sequence[Effect]) -> list[float]:
    """Return the [min, max] of the curves of all `effects`, so that their charts can use one scale."""
    values = np.concatenate([stack_curves(effect).ravel() for effect in effects])
    return [float(values.min()), float(values.max())]


def build_effect_panel(
    model: ModelChartSource,
    effect: Effect,
    width_px: int,
    domain: list[float],
    x_axis: dict[str, Any] | None = None,
) -> alt.Chart:
    """Plot `effect`, the prediction of `model` as one input varies, as lines or as one dot per level.

    `domain` is the [min, max] of the prediction axis, and `x_axis` overrides a line plot's axis properties.
    If there are more curves than palette colors, those with the largest range are plotted.
    """
    labels, curves = list(effect.curves), stack_curves(effect)
    displayed_indices = np.sort(np.argsort(-np.ptp(curves, axis=1), kind="stable")[: len(theme.PALETTE)])
    curve_labels, curves = (
        theme.format_labels([labels[index] for index in displayed_indices], 160),
        curves[displayed_indices],
    )
    axis = {"format": "~%"} if model.target_encoding.classes else {}
    output_scale: dict[str, Any] = {"axis": axis, "domain": domain, "padding": 8}
    if has_levels(effect):
        chart = _build_dot_plot(effect, curve_labels, curves, width_px).encode(
            x=theme.encode_x("value", model.prediction_label, **output_scale)
        )
    else:
        chart = _build_line_plot(effect, curve_labels, curves, x_axis).encode(
            y=theme.encode_y("value", model.prediction_label, **output_scale)
        )
    return chart.encode(
        color=theme.encode_color("name", curve_labels, width_px, model.target_encoding.target)
    )


def _build_dot_plot(effect: Effect, curve_labels: list[str], curves: Floats, width_px: int) -> alt.Chart:
    """Plot `curves`, of shape (curve_count, level_count), as dots in one row per level of `effect`.

    Rows are sorted by the first curve. Above `MAX_LEVELS` levels, only the highest and lowest are plotted.
    """
    level_indices = np.argsort(-curves[0], kind="stable")
    if len(level_indices) > MAX_LEVELS:
        level_indices = np.r_[level_indices[: MAX_LEVELS // 2], level_indices[-MAX_LEVELS // 2 :]]
    levels = theme.format_labels([effect.x[index] for index in level_indices], 0.33 * width_px)
    dots: alt.Chart = theme.create_chart(
        level=np.tile(levels, len(curve_labels)),
        value=curves[:, level_indices].ravel(),
        name=np.repeat(curve_labels, len(levels)),
    ).mark_circle(size=80, opacity=1)
    return dots.encode(y=theme.encode_rows("level", levels, effect.input, grid=True))


def _build_line_plot(
    effect: Effect, curve_labels: list[str], curves: Floats, axis: dict[str, Any] | None
) -> alt.Chart:
    """Plot `curves`, of shape (curve_count, point_count), as lines over the input values of `effect`.

    `curve_labels` names the lines, and `axis` overrides the default x-axis properties.
    """
    x, scale = theme.convert_to_axis_values(effect.x, effect.type)
    has_integer_range = not scale and np.ptp(x) > 1 and marks.is_integer_valued(x[[0, -1]])
    axis = axis or (theme.build_integer_axis(min(np.ptp(x), 4)) if has_integer_range else {"tickCount": 4})
    lines: alt.Chart = theme.create_chart(
        x=np.tile(x, len(curve_labels)), value=curves.ravel(), name=np.repeat(curve_labels, len(x))
    ).mark_line(point=len(x) <= 15)
    return lines.encode(x=theme.encode_x("x", effect.input, axis, nice=False, **scale))

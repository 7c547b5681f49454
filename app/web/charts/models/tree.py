"""The top levels of a decision tree, with each node's condition, prediction and row count."""

from typing import Any

import altair as alt
import numpy as np

from app.core.formatting import (
    format_cells,
    format_count,
    format_percents,
    truncate_middle,
)
from app.web.charts import theme
from app.web.charts.registry import Options
from app.web.charts.sources.model import ModelChartSource
from engine.spec.results import TreeNode

TOPIC = "importance"
_MAX_DEPTH = 4
_BOX_WIDTH, _BOX_HEIGHT, _COLUMN_WIDTH, _ROW_HEIGHT = 186, 40, 210, 48
_MAX_LABEL_LENGTH = 26
_MIN_CENTRED_LAYOUT_WIDTH, _INDENT = 480, 20


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Draw the decision tree of `model` to depth `_MAX_DEPTH`, as boxes joined from left to right.

    Raise `ChartNotApplicableError` if the model is not a tree.
    """
    tree = model.tree
    view = tree.build_tree_view(_MAX_DEPTH)
    nodes = {node.id: node for node in view.nodes}
    y_by_node: dict[int, float] = {}
    # A narrow chart uses an indented layout, with each node's children below it.
    is_indented = options.width < _MIN_CENTRED_LAYOUT_WIDTH
    _position_subtree(nodes, 0, y_by_node, 0, is_indented)
    x_by_node = {node.id: node.depth * (_INDENT if is_indented else _COLUMN_WIDTH) for node in view.nodes}
    branch_offset = _INDENT / 2 if is_indented else _BOX_WIDTH
    width_px, height_px = max(x_by_node.values()) + _BOX_WIDTH, max(y_by_node.values()) + _BOX_HEIGHT
    position_encoding: dict[str, Any] = {"x": alt.X("x:Q", scale=None), "y": alt.Y("y:Q", scale=None)}

    branch_endpoints = [
        (node.id, endpoint)
        for node in view.nodes
        if node.parent is not None
        for endpoint in (node.parent, node.id)
    ]
    branches = theme.create_chart(
        branch=[branch for branch, _ in branch_endpoints],
        x=[x_by_node[node] + branch_offset * (node != branch) for branch, node in branch_endpoints],
        y=[y_by_node[node] + _BOX_HEIGHT / 2 for _, node in branch_endpoints],
    )
    boxes = theme.create_chart(
        x=[x_by_node[node] for node in nodes],
        x2=[x_by_node[node] + _BOX_WIDTH for node in nodes],
        y=[y_by_node[node] for node in nodes],
        y2=[y_by_node[node] + _BOX_HEIGHT for node in nodes],
        fill=_compute_fill_colors(model, view.nodes),
        edge=[theme.TEXT_COLOR if tree.is_leaf(node) else theme.RULE_COLOR for node in nodes],
        condition=[_format_split_condition(node, nodes) for node in view.nodes],
        result=_format_predictions(view.nodes),
    ).encode(**position_encoding)
    layers = [
        branches.mark_line(
            color=theme.RULE_COLOR, strokeWidth=1.5, interpolate="step-before" if is_indented else "step"
        ).encode(detail="branch:N", **position_encoding),
        boxes.mark_rect(cornerRadius=6, strokeWidth=1).encode(
            x2="x2:Q", y2="y2:Q", fill=alt.Fill("fill:N", scale=None), stroke=alt.Stroke("edge:N", scale=None)
        ),
        boxes.mark_text(align="left", dx=8, dy=13, limit=_BOX_WIDTH - 12).encode(text="condition:N"),
        boxes.mark_text(align="left", dx=8, dy=28, limit=_BOX_WIDTH - 12, fontWeight="bold").encode(
            text="result:N"
        ),
    ]
    note = f"{format_count(view.leaves, 'leaf', 'leaves')}, with dark edges."
    note += " Colour follows the prediction. An asterisk marks where missing values go."
    if view.truncated:
        note += f" Shown: the first {_MAX_DEPTH} of {view.depth} levels."
    return theme.Figure(
        alt.LayerChart(layer=layers, width=width_px, height=height_px),
        f"The tree for {model.target_encoding.target}",
        note,
        None,
    )


def _position_subtree(
    nodes: dict[int, TreeNode], node_id: int, y_by_node: dict[int, float], next_y: float, is_indented: bool
) -> float:
    """Write the y position in pixels of each node of the subtree `node_id` of `nodes` to `y_by_node`.

    Positions start at `next_y`; return the first unused one. A parent is above its children if `is_indented`,
    and otherwise centred between them.
    """
    node, y_by_node[node_id] = nodes[node_id], next_y
    if node.left is None or node.right is None:
        return next_y + _ROW_HEIGHT
    next_y += _ROW_HEIGHT * is_indented
    for child in (node.left, node.right):
        next_y = _position_subtree(nodes, child, y_by_node, next_y, is_indented)
    if not is_indented:
        y_by_node[node_id] = (y_by_node[node.left] + y_by_node[node.right]) / 2
    return next_y


def _compute_fill_colors(model: ModelChartSource, nodes: list[TreeNode]) -> list[str]:
    """Return a fill color per node, whose intensity increases with the predicted value or probability.

    For a classifier, the hue identifies the most probable class.
    """
    if class_count := len(model.target_encoding.classes):
        probabilities = np.array([node.probabilities for node in nodes])
        color_indices, intensities = (
            probabilities.argmax(axis=1),
            (class_count * probabilities.max(axis=1) - 1) / (class_count - 1),
        )
    else:
        predicted_values = np.array([node.prediction for node in nodes], dtype=np.float64)
        color_indices, intensities = (
            np.zeros(len(nodes), int),
            (predicted_values - predicted_values.min()) / (np.ptp(predicted_values) or 1),
        )
    return [
        theme.tint_color(theme.PALETTE[color_index % len(theme.PALETTE)], 0.04 + 0.36 * intensity)
        for color_index, intensity in zip(color_indices.tolist(), intensities.tolist(), strict=True)
    ]


def _format_split_condition(node: TreeNode, nodes: dict[int, TreeNode]) -> str:
    """Format the split condition from the parent of `node`, truncated to `_MAX_LABEL_LENGTH` characters.

    `nodes` maps ids to nodes. The suffix " *" marks the branch to which missing values are assigned. The root
    is labelled "all rows".
    """
    if node.parent is None or node.condition is None:
        return "all rows"
    text, parent_node = node.condition.removesuffix(" or missing"), nodes[node.parent]
    missing_marker = " *" * (text != node.condition)
    if parent_node.levels and len(text) > _MAX_LABEL_LENGTH:
        first_level, *remaining_levels = parent_node.levels
        levels = (
            f"{truncate_middle(first_level, 9)} +{len(remaining_levels)}" if remaining_levels else first_level
        )
        text = f"{parent_node.feature}: {levels if node.id == parent_node.left else 'the rest'}"
    return truncate_middle(text.replace(" <= ", " ≤ "), _MAX_LABEL_LENGTH) + missing_marker


def _format_predictions(nodes: list[TreeNode]) -> list[str]:
    """Format the prediction of each of `nodes`, its probability for a classifier, and its row count."""
    texts = [truncate_middle(text, 12) for text in format_cells([node.prediction for node in nodes])]
    if percents := format_percents([max(node.probabilities) for node in nodes if node.probabilities]):
        texts = [f"{text} ({percent})" for text, percent in zip(texts, percents, strict=True)]
    return [f"{text} · {format_count(node.rows, 'row')}" for text, node in zip(texts, nodes, strict=True)]

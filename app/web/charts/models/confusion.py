"""The confusion matrix: row counts by actual and predicted class."""

import altair as alt
import numpy as np

from app.core.formatting import format_number, format_percent
from app.web.charts import theme
from app.web.charts.registry import Options
from app.web.charts.sources.model import ModelChartSource

TOPIC = "errors"
_MIN_CELL_PX = 34


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Plot the confusion matrix of `model`, for as many of its most frequent classes as fit the width.

    Each cell is shaded by its fraction of the actual class's rows. Raise `ChartNotApplicableError` for a
    regression model.
    """
    model.require_classification("confusion matrix")
    metrics, target = model.record.metrics, model.target_encoding.target
    cell_counts = model.get_confusion_matrix(held_out=True)
    split_name = "held-out" if metrics.validation else "training"
    note = f"{format_percent(np.trace(cell_counts) / cell_counts.sum())} of {split_name} rows are right."
    displayed_indices = np.sort(
        np.argsort(-cell_counts.sum(axis=1), kind="stable")[: int(0.7 * options.width) // _MIN_CELL_PX]
    )
    if len(displayed_indices) < len(cell_counts):
        note += f" Shown: the {len(displayed_indices)} commonest of {len(cell_counts):,} classes."
    row_proportions = (cell_counts / np.maximum(cell_counts.sum(axis=1, keepdims=True), 1e-300))[
        np.ix_(displayed_indices, displayed_indices)
    ].ravel()
    class_labels = theme.format_labels(
        [model.target_encoding.classes[index] for index in displayed_indices], 0.22 * options.width
    )
    is_label_rotated = len(class_labels) * max(map(len, class_labels)) * 7 > 0.7 * options.width
    cells = theme.create_chart(
        actual=np.repeat(class_labels, len(class_labels)),
        predicted=np.tile(class_labels, len(class_labels)),
        share=row_proportions,
        text=[
            format_number(cell_count)
            for cell_count in cell_counts[np.ix_(displayed_indices, displayed_indices)].ravel().tolist()
        ],
        ink=np.where(row_proportions > 0.6, "white", theme.TEXT_COLOR),
    ).encode(
        x=alt.X(
            "predicted:N",
            scale={"domain": class_labels},
            axis={
                "title": theme.format_axis_title(f"predicted {target}"),
                "labelAngle": -45 * is_label_rotated,
            },
        ),
        y=alt.Y(
            "actual:N",
            scale={"domain": class_labels},
            axis={"title": theme.format_axis_title(f"actual {target}")},
        ),
    )
    cell_color = alt.Color(
        "share:Q", scale={"domain": [0, 1], "range": ["#f1f7f7", theme.PRIMARY_COLOR]}, legend=None
    )
    layers = [
        cells.mark_rect(stroke="white", strokeWidth=2).encode(color=cell_color),
        cells.mark_text(fontSize=16 if len(class_labels) < 5 else 11).encode(
            text="text:N", color=alt.Color("ink:N", scale=None)
        ),
    ]
    note += " Shaded by row."
    return theme.Figure(
        alt.LayerChart(layer=layers).resolve_scale(color="independent"),
        "Confusion matrix",
        note,
        max(theme.DEFAULT_HEIGHT, 26 * len(class_labels)),
    )

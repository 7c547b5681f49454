"""The distribution of the target in the training data."""

import numpy as np

from app.web.charts import distributions, theme
from app.web.charts.registry import Options
from app.web.charts.sources.model import ModelChartSource

TOPIC = "data"


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Plot a histogram of a sample of `model`'s target or, for a classifier, its training class counts."""
    record, target_encoding = model.record, model.target_encoding
    if not target_encoding.classes:
        return distributions.build_histogram(
            target_encoding.target, np.array(record.scored.actual), "number", f"{model.scored_rows_label}."
        )
    counts = model.get_confusion_matrix(held_out=False).sum(axis=1)
    note = "The training rows, by weight." if record.spec.weights else "The training rows."
    return distributions.build_level_count_chart(
        target_encoding.target, target_encoding.classes, counts, note, options.width
    )

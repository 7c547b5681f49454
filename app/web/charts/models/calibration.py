"""A calibration curve: the observed frequency of a class against its predicted probability."""

import altair as alt
import numpy as np

from app.web.charts import marks, theme
from app.web.charts.registry import Options
from app.web.charts.sources.model import ModelChartSource

TOPIC = "errors"
_MAX_BINS, _MIN_ROWS_PER_BIN = 10, 10


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Plot the observed frequency of each class of `model` against its mean predicted probability.

    Each point is a bin of rows, and the bins have equal total weights. Raise `ChartNotApplicableError` for a
    regression model.
    """
    model.require_classification("calibration curve")
    scores_by_class = model.get_one_vs_rest_scores(max_classes=len(theme.PALETTE))
    names = theme.format_labels(scores_by_class, 160)
    mean_probabilities, observed_frequencies, series_names = [], [], []
    for name, (probabilities, is_positive) in zip(names, scores_by_class.values(), strict=True):
        bin_count = int(np.clip(len(probabilities) // _MIN_ROWS_PER_BIN, 2, _MAX_BINS))
        x, y = marks.compute_binned_means(
            probabilities, is_positive.astype(np.float64), model.scored_weights, bin_count
        )
        mean_probabilities += x.tolist()
        observed_frequencies += y.tolist()
        series_names += [name] * len(x)
    lines = (
        theme.create_chart(x=mean_probabilities, y=observed_frequencies, name=series_names)
        .mark_line(point=True)
        .encode(
            x=theme.encode_x("x", f"predicted {model.prediction_label}", {"format": "%"}, domain=[0, 1]),
            y=theme.encode_y("y", "observed frequency", {"format": "%"}, domain=[0, 1]),
            color=theme.encode_color("name", names, options.width, model.target_encoding.target),
        )
    )
    note = f"{model.scored_rows_label}, grouped. Dashed is ideal."
    return theme.Figure(alt.LayerChart(layer=[lines, theme.build_diagonal_line(0, 1)]), "Calibration", note)

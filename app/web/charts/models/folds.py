"""The training score, the score of each held-out fold, and the score of a constant prediction."""

import altair as alt
import numpy as np

from app.core.formatting import format_metric_name
from app.web.charts import marks, theme
from app.web.charts.registry import ChartNotApplicableError, Options
from app.web.charts.sources.model import ModelChartSource

TOPIC = "overfit"
_MAX_FOLDS = 10


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Plot the training, held-out, per-fold and constant-baseline scores of `model` as dots.

    Raise `ChartNotApplicableError` if the model was not validated.
    """
    metrics, fold_scores = model.record.metrics, model.record.fold_scores
    if not metrics.validation:
        raise ChartNotApplicableError("This model was not validated, so it has no held-out score.")
    scores = {"training": metrics.train.get(model.metric), "held out": metrics.validation.get(model.metric)}
    if len(fold_scores) > 1:
        scores |= {
            f"fold {fold_number}": score for fold_number, score in enumerate(fold_scores[:_MAX_FOLDS], 1)
        }
    scores["constant"] = metrics.baseline.get(model.metric)
    valid_scores = {name: score for name, score in scores.items() if isinstance(score, float)}
    score_values = np.array(list(valid_scores.values()))
    highlight_mask = [name == "held out" for name in valid_scores]
    layers = marks.build_estimate_layers(
        list(valid_scores),
        score_values,
        score_values,
        score_values,
        format_metric_name(model.metric),
        options.width,
        highlight_mask=highlight_mask,
    )
    note = f"{marks.describe_metric_direction(model.metric)} A constant prediction is the score to beat."
    if len(fold_scores) > _MAX_FOLDS:
        note += f" Shown: {_MAX_FOLDS} of {len(fold_scores):,} folds."
    return theme.Figure(
        alt.LayerChart(layer=layers),
        "Training and held-out scores",
        note,
        marks.compute_rows_height(len(valid_scores)),
    )

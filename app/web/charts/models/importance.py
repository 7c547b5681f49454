"""The importance of each feature, as a fraction of the total."""

from app.core.formatting import format_percent
from app.web.charts import marks, theme
from app.web.charts.registry import ChartNotApplicableError, Options
from app.web.charts.sources.model import ModelChartSource

TOPIC = "importance"
_MAX_FEATURES = 15


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Plot the `_MAX_FEATURES` largest feature importances of `model` as horizontal bars.

    Raise `ChartNotApplicableError` if the model uses no feature.
    """
    importances = model.record.importances
    if not importances:
        raise ChartNotApplicableError("This model uses no feature: it predicts the same value for every row.")
    feature_names, fractions = list(importances)[:_MAX_FEATURES], list(importances.values())[:_MAX_FEATURES]
    bars = marks.build_bar_chart(
        feature_names,
        fractions,
        list(map(format_percent, fractions)),
        "share",
        options.width,
        format="~%",
        tickCount=4,
    )
    note = model.labels.importance_note
    if len(importances) > _MAX_FEATURES:
        note += f" Shown: {_MAX_FEATURES} of {len(importances):,}."
    return theme.Figure(
        bars, "Importance of the features", note, marks.compute_rows_height(len(feature_names))
    )

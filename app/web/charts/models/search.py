"""The held-out score against the penalty, with its standard error and the best and one-SE choices."""

import altair as alt
import numpy as np

from app.core.formatting import format_count, format_metric_name, format_number, format_numbers
from app.web.charts import marks, theme
from app.web.charts.registry import ChartNotApplicableError, Options
from app.web.charts.sources.model import ModelChartSource

TOPIC = "search"


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Plot the held-out score ± one standard error against λ, from the penalty search of `model`.

    Only the candidates with the selected L1 ratio are plotted. Raise `ChartNotApplicableError` if the model
    has no penalty search.
    """
    search = model.record.search
    if search is None:
        raise ChartNotApplicableError(
            "This model has no penalty search. For a linear model, set `penalty` and leave `lambda` as "
            "`auto`. For a tree, leave `prune` as `auto`."
        )
    # Values of λ are comparable only at the same `l1_ratio`.
    candidates = [candidate for candidate in search.candidates if candidate.l1_ratio == search.best.l1_ratio]
    penalty_name, size_unit = model.labels.penalty_name, model.labels.size_unit
    x, axis = marks.build_penalty_axis([candidate.lambda_ for candidate in candidates], penalty_name)
    mean_scores = np.array([candidate.mean for candidate in candidates], dtype=np.float64)
    std_errors = np.array([candidate.std_error or 0.0 for candidate in candidates])
    curve = theme.create_chart(
        x=x, y=mean_scores, low=mean_scores - std_errors, high=mean_scores + std_errors
    )

    choices_by_rule = {"best": search.best, "one SE": search.one_se}
    lambda_texts = format_numbers([candidate.lambda_ for candidate in choices_by_rule.values()], 3)
    choice_labels = [
        f"{name}: {lambda_text}, {format_count(candidate.nonzero, *size_unit)}"
        for (name, candidate), lambda_text in zip(choices_by_rule.items(), lambda_texts, strict=True)
    ]
    choice_indices = [candidates.index(candidate) for candidate in choices_by_rule.values()]
    choice_markers = theme.create_chart(
        x=x[choice_indices], y=mean_scores[choice_indices], name=choice_labels, size=[130, 50]
    ).encode(
        x="x:Q", color=theme.encode_color("name", choice_labels, options.width, colors=theme.PALETTE[1:])
    )
    layers = [
        curve.mark_line(point=len(candidates) <= 15).encode(
            x=axis, y=theme.encode_y("y", f"held-out {format_metric_name(search.metric)}")
        ),
        curve.mark_area(opacity=0.18).encode(x="x:Q", y="low:Q", y2="high:Q"),
        choice_markers.mark_rule(strokeDash=theme.DASH_PATTERN),
        choice_markers.mark_circle(opacity=1).encode(y="y:Q", size=alt.Size("size:Q", scale=None)),
    ]
    note = "The band is one standard error over the folds. " if std_errors.any() else ""
    note += "Further right is simpler."
    if len(candidates) < len(search.candidates):
        note += f" Shown for the best L1 ratio, {format_number(search.best.l1_ratio)}."
    return theme.Figure(alt.LayerChart(layer=layers), model.labels.search_title, note)

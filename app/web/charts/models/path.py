"""The regularisation path: each coefficient against λ."""

from typing import Any

import altair as alt
import numpy as np

from app.core.formatting import format_number
from app.web.charts import marks, theme
from app.web.charts.registry import ChartNotApplicableError, Options
from app.web.charts.sources.model import ModelChartSource

TOPIC = "search"
_MAX_LABELLED_TERMS = 8


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Plot each coefficient of `model` against the penalty λ, coloring the largest at the selected λ.

    Raise `ChartNotApplicableError` unless it is a linear model with a λ search and a nonzero coefficient.
    """
    path, selected_lambda = model.record.path, model.record.lambda_
    if path is None or selected_lambda is None or len(path.lambdas) < 2:
        raise ChartNotApplicableError(
            "Only a linear model with a λ search has a coefficient path. "
            "Set `penalty`, and leave `lambda` as `auto`."
        )
    if not path.terms:
        raise ChartNotApplicableError(
            "Every coefficient is zero at every λ that was searched. Search smaller values."
        )
    x, axis = marks.build_penalty_axis(path.lambdas, "λ")
    selected_index = int(np.abs(np.array(path.lambdas) - selected_lambda).argmin())
    terms = sorted(path.terms, key=lambda term: -abs(path.terms[term][selected_index]))
    names = theme.format_labels(terms, 190)

    coefficient_paths = np.array([path.terms[term] for term in terms])
    labelled_count = max(
        min(_MAX_LABELLED_TERMS, int(np.count_nonzero(coefficient_paths[:, selected_index]))), 1
    )
    # A rare level's θ can diverge as λ decreases, so the y domain covers only the labelled terms.
    scale: dict[str, Any] = {
        "domain": [
            min(coefficient_paths[:labelled_count].min(), 0),
            max(coefficient_paths[:labelled_count].max(), 0),
        ],
        "padding": 16,
    }
    y = theme.encode_y(
        "y", "θ, with numbers scaled to SD 1", **scale if coefficient_paths[:labelled_count].any() else {}
    )

    def build_term_chart(term_slice: slice) -> alt.Chart:
        """Return a chart of coefficient against penalty for the terms in `term_slice`, with no mark."""
        term_chart = theme.create_chart(
            x=np.tile(x, len(coefficient_paths[term_slice])),
            y=coefficient_paths[term_slice].ravel(),
            name=np.repeat(names[term_slice], len(x)),
        )
        return term_chart.encode(x=axis, y=y)

    layers = [
        build_term_chart(slice(labelled_count, None))
        .mark_line(color=theme.RULE_COLOR, strokeWidth=1, clip=True)
        .encode(detail="name:N"),
        build_term_chart(slice(labelled_count))
        .mark_line()
        .encode(color=theme.encode_color("name", names[:labelled_count], options.width)),
        theme.build_vertical_line(x[selected_index]),
    ]
    note = f"The dashed line is the chosen λ, {format_number(selected_lambda, 3)}."
    if labelled_count == 1:
        note += f" In colour: {names[0]}."
    elif len(terms) > labelled_count:
        note += f" The {labelled_count} largest terms there are named."
    return theme.Figure(alt.LayerChart(layer=layers), "Coefficient path", note)

"""The hourly prediction over one week, for a model with a daily or weekly cycle."""

import numpy as np

from app.web.charts import effect_panel, theme
from app.web.charts.registry import ChartNotApplicableError, Options
from app.web.charts.sources.model import ModelChartSource
from engine.prediction.effects import compute_weekly_effect

TOPIC = "effects"
OPTIONS = ("column",)
_WEEKDAY_AXIS = {
    "labelExpr": "utcFormat(datum.value, '%a')",
    "tickCount": "day",
    "labelAlign": "left",
    "labelSeparation": 2,
}


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Plot the hourly prediction of `model` over one week of the datetime input `options.column`.

    The input must have a weekly effect that is not monotonic, and the default is the first such input. Raise
    `ChartNotApplicableError` if there is none.
    """
    input_names = [model.resolve_input(options.column)] if options.column else model.ranked_inputs
    for model_input in model.predictor.inputs:
        if (
            model_input.name not in input_names
            or model_input.type != "datetime"
            or model_input.typical is None
        ):
            continue
        effect = compute_weekly_effect(model.predictor, model_input)
        differences = np.diff(effect_panel.stack_curves(effect)[0])
        # A monotonic effect is a trend, which `effects` shows better.
        if (differences > 0).any() and (differences < 0).any():
            domain = effect_panel.compute_shared_domain([effect, *model.top_effects])
            chart = effect_panel.build_effect_panel(model, effect, options.width, domain, _WEEKDAY_AXIS)
            return theme.Figure(chart, f"A week of {model_input.name}", "The other inputs stay typical.", 190)
    raise ChartNotApplicableError.from_missing_content(
        "daily or weekly cycle", options.column, "See `effects`."
    )

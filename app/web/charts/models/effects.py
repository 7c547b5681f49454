"""The prediction as one input varies, with the others at typical values. Default: the top inputs."""

import altair as alt

from app.core.formatting import format_count
from app.web.charts import effect_panel, theme
from app.web.charts.registry import ChartNotApplicableError, Options
from app.web.charts.sources.model import ModelChartSource
from engine.prediction.effects import Effect

TOPIC = "effects"
OPTIONS = ("column",)
_PANEL_WIDTH, _PANEL_HEIGHT, _PANEL_MARGIN = 160, 140, 100
_FIXED_INPUTS_NOTE = "The other inputs stay typical."


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Plot the prediction of `model` as the input `options.column` varies and the others stay typical.

    Without a column, plot one panel for each of the most important inputs, on a shared scale. Raise
    `ChartNotApplicableError` if there is no input to plot.
    """
    effects = (
        model.compute_effects([model.resolve_input(options.column)]) if options.column else model.top_effects
    )
    if not effects:
        raise ChartNotApplicableError.from_missing_content("effect", options.column)
    domain = effect_panel.compute_shared_domain([*effects, *model.top_effects])
    if len(effects) == 1:
        (effect,), note = effects, _FIXED_INPUTS_NOTE * (len(model.predictor.inputs) > 1)
        if effect_panel.has_levels(effect) and len(effect.x) > effect_panel.MAX_LEVELS:
            note += f" Shown: the {effect_panel.MAX_LEVELS} most extreme of {len(effect.x):,} levels."
        if effect.is_flat and effect.input in model.ranked_inputs:
            note += " It acts only on rows that are not typical."
        chart = effect_panel.build_effect_panel(model, effect, options.width, domain)
        return theme.Figure(chart, f"Effect of {effect.input}", note, _compute_panel_height(effect, 190))
    panels = [
        effect_panel.build_effect_panel(model, effect, _PANEL_WIDTH + _PANEL_MARGIN, domain).properties(
            width=_PANEL_WIDTH, height=_compute_panel_height(effect, _PANEL_HEIGHT)
        )
        for effect in effects
    ]
    note = f"{_FIXED_INPUTS_NOTE} All share one scale."
    if len(effects) < (input_count := len(model.ranked_inputs)):
        note += f" Shown: {len(effects)} of {format_count(input_count, 'input')}."
    column_count = max(1, options.width // (_PANEL_WIDTH + _PANEL_MARGIN))
    return theme.Figure(
        alt.concat(*panels, columns=column_count, spacing=24),
        f"Effects on {model.target_encoding.target}",
        note,
        None,
    )


def _compute_panel_height(effect: Effect, min_height_px: int) -> int:
    """Return the height of the chart of `effect`: 15 px per displayed level, at least `min_height_px`."""
    return (
        max(min_height_px, 15 * min(len(effect.x), effect_panel.MAX_LEVELS))
        if effect_panel.has_levels(effect)
        else min_height_px
    )

"""The fitted curve over the data or, with several inputs and no `column`, actual against predicted."""

import altair as alt

from app.web.charts import marks, theme
from app.web.charts.registry import ChartNotApplicableError, Options
from app.web.charts.sources.model import ModelChartSource
from engine.prediction.effects import compute_effects

TOPIC = "errors"
OPTIONS = ("column",)


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Plot the fitted curve of `model` over its data, against `options.column` or its only input.

    With several inputs and no column, plot the actual against the predicted values. Raise
    `ChartNotApplicableError` if `options.column` has no stored points, or for a classifier unless it is
    binary and is plotted against one input.
    """
    scored_sample, types_by_input = (
        model.record.scored,
        {model_input.name: model_input.type for model_input in model.predictor.inputs},
    )
    plottable_inputs = [
        name for name in scored_sample.inputs if types_by_input.get(name) in ("number", "datetime")
    ]
    if options.column:
        name = model.resolve_input(options.column)
        if name not in plottable_inputs:
            available_inputs = ", ".join(map(repr, plottable_inputs)) or "none"
            raise ChartNotApplicableError(
                f"The model stores points only for its top numeric and datetime inputs ({available_inputs}). "
                f"For {name!r}, see `effects`."
            )
        return _build_fitted_curve_figure(model, name)
    if len(types_by_input) == 1 and plottable_inputs and not model.target_encoding.is_per_class:
        return _build_fitted_curve_figure(model, plottable_inputs[0])
    model.require_regression("line of fit")
    rates = model.scored_rates
    all_values = [*rates.actual.tolist(), *rates.predicted.tolist()]
    point_layer = theme.add_scatter_mark(
        theme.create_chart(x=rates.predicted, y=rates.actual), len(scored_sample.actual)
    ).encode(
        x=theme.encode_x("x", f"predicted {rates.label}"),
        y=theme.encode_y("y", f"actual {rates.label}"),
    )
    layers = [point_layer, theme.build_diagonal_line(min(all_values), max(all_values))]
    return theme.Figure(
        alt.LayerChart(layer=layers),
        "Actual against predicted",
        f"{model.scored_rows_label}. On the dashed line, the prediction is exact.",
    )


def _build_fitted_curve_figure(model: ModelChartSource, input_name: str) -> theme.Figure:
    """Plot the actual targets of `model`'s sampled rows, and its prediction curve, against `input_name`.

    A binary target is plotted as 0 or 1, with vertical jitter.
    """
    scored_sample, target_encoding = model.record.scored, model.target_encoding
    if target_encoding.is_per_class:
        model.require_regression("line of fit")
    rates = model.scored_rates
    predictor = model.predictor.rate_predictor if rates.is_adjusted else model.predictor
    (effect,) = compute_effects(predictor, [input_name])
    actual_values, (curve,) = rates.actual, effect.curves.values()
    label = rates.label if rates.is_adjusted else model.prediction_label
    if target_encoding.positive is not None:
        actual_values = (actual_values == target_encoding.positive) + marks.generate_jitter(
            len(actual_values), 0.03
        )
    x, scale = theme.convert_to_axis_values(scored_sample.inputs[input_name], effect.type)
    x_encoding, y_encoding = (
        theme.encode_x("x", input_name, **scale),
        theme.encode_y("y", label, nice=target_encoding.positive is None),
    )
    line = theme.create_chart(x=theme.convert_to_axis_values(effect.x, effect.type)[0], y=curve).mark_line(
        color=theme.ACCENT_COLOR, strokeWidth=2.5
    )
    layers = [
        theme.add_scatter_mark(theme.create_chart(x=x, y=actual_values), len(x)).encode(
            x=x_encoding, y=y_encoding
        ),
        line.encode(x=x_encoding, y=y_encoding),
    ]
    note = f"{model.scored_rows_label}. The orange line is the model"
    note += ", its other inputs typical." if len(model.predictor.inputs) > 1 else "."
    return theme.Figure(alt.LayerChart(layer=layers), f"{rates.label} against {input_name}", note)

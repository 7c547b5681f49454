"""Builds the prediction form of the model page."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from app.core.formatting import format_cell, format_cells
from app.models.schemas import ModelInput
from engine.data.table import ColumnType
from engine.prediction.effects import build_typical_row
from engine.prediction.predictor import Predictor

_MAX_PRIMARY_FIELDS = 12
_MAX_CHOICES = 300
_MAX_RELATIVE_ROUNDING_ERROR = 1e-4


@dataclass(frozen=True)
class FormField:
    """One model input, with its default `value`. Non-empty `choices` make it a select element."""

    name: str
    value: str
    type: ColumnType | Literal["text"]
    choices: Sequence[str]


@dataclass(frozen=True)
class PredictionForm:
    """The form's content. `secondary_fields` are collapsed by default."""

    primary_fields: list[FormField]
    secondary_fields: list[FormField]
    has_interval: bool


def build_prediction_form(
    predictor: Predictor, inputs: Sequence[ModelInput], inputs_by_importance: Sequence[str]
) -> PredictionForm:
    """Build a form with a field per input, ordered by `inputs_by_importance` and set to typical values."""
    rank_by_name, typical_values = (
        {name: index for index, name in enumerate(inputs_by_importance)},
        build_typical_row(predictor),
    )
    sorted_inputs = sorted(
        inputs, key=lambda model_input: rank_by_name.get(model_input.name, len(rank_by_name))
    )
    fields = [
        _build_form_field(model_input, typical_values[model_input.name]) for model_input in sorted_inputs
    ]
    return PredictionForm(fields[:_MAX_PRIMARY_FIELDS], fields[_MAX_PRIMARY_FIELDS:], predictor.has_intervals)


def _build_form_field(model_input: ModelInput, typical_value: float | str | None) -> FormField:
    """Build the form field of `model_input`, with `typical_value` as its default.

    The input's levels are its choices if there are at most `_MAX_CHOICES` and they include any default.
    """
    value = _format_default_value(model_input, typical_value)
    choices = (
        model_input.levels
        if len(model_input.levels) <= _MAX_CHOICES and value in ("", *model_input.levels)
        else []
    )
    return FormField(model_input.name, value, "text" if model_input.is_text else model_input.type, choices)


def _format_default_value(model_input: ModelInput, typical_value: float | str | None) -> str:
    """Format `typical_value` as the default text of the form field for `model_input`, or "" if it is None.

    A continuous value is rounded to the fewest digits within `_MAX_RELATIVE_ROUNDING_ERROR`.
    """
    if typical_value is None or isinstance(typical_value, str):
        return typical_value or ""
    if model_input.type == "boolean":
        return (
            model_input.levels[int(typical_value)]
            if len(model_input.levels) == 2
            else format_cell(bool(typical_value))
        )
    if model_input.type == "datetime":
        return format_cells([typical_value, model_input.minimum, model_input.maximum], "datetime")[0]
    # A level must be exact. A mean is rounded, by an amount that is negligible within the range.
    value_range = 0.0 if model_input.levels else (model_input.maximum or 0.0) - (model_input.minimum or 0.0)
    tolerance = _MAX_RELATIVE_ROUNDING_ERROR * min(value_range, abs(typical_value))
    min_digits = len(f"{abs(typical_value):.0f}")
    rounded_values = (float(f"{typical_value:.{digits}g}") for digits in range(min_digits, 17))
    value = next(
        (value for value in rounded_values if abs(value - typical_value) <= tolerance), typical_value
    )
    return repr(float(value)).removesuffix(".0")

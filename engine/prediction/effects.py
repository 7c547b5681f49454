"""Effect curves: the prediction as a function of one input, with the others at their typical values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from engine.core.base_schema import Document
from engine.data.column_names import NameMatcher
from engine.data.levels import format_level
from engine.data.table import ColumnType
from engine.estimators.base import HasStabilizedFit
from engine.features.inputs import Input, InputBatch
from engine.features.variables import CategoricalVariable
from engine.formulas.operations import SECONDS_PER_DAY
from engine.prediction.predictor import Predictor

_HOUR, _WEEK = 3_600.0, 7 * SECONDS_PER_DAY
# A date grid is spaced by the longest of these periods that yields enough points, so that shorter cycles
# are not aliased into noise.
_DATE_STEPS = (_WEEK, SECONDS_PER_DAY, _HOUR)
_FIRST_MONDAY = 4 * SECONDS_PER_DAY


class Effect(Document):
    """The prediction at each value `x` of one input, with the other inputs at their typical values."""

    input: str
    type: ColumnType
    x: list[float] | list[str]
    """Numbers, dates as seconds since 1970, or levels."""
    curves: dict[str, list[float]]
    """Predictions by target name, or probabilities by class (only the positive class if there are two)."""

    @property
    def is_flat(self) -> bool:
        """Whether every curve is constant."""
        return all(min(curve) == max(curve) for curve in self.curves.values())


def build_typical_row(predictor: Predictor) -> dict[str, float | str | None]:
    """Return the typical value of each of `predictor`'s inputs by name, in `InputBatch` format.

    The value is None for an input that is typically missing.
    """
    return {
        model_input.name: _get_typical_value(model_input, _find_category(predictor, model_input.name))
        for model_input in predictor.inputs
    }


def compute_effects(
    predictor: Predictor, names: Sequence[str] | None = None, point_count: int = 60
) -> list[Effect]:
    """Return the prediction curve of each input in `names` (default: all), with about `point_count` points.

    The other inputs are fixed at their typical values. A text input that is used only in formulas is omitted.
    The joint effect of nearly collinear inputs is divided among them, because varying only one would
    extrapolate beyond the training data.
    """
    if isinstance(predictor.bound_estimator, HasStabilizedFit):
        predictor = replace(predictor, estimator=predictor.bound_estimator.build_stabilized_estimator())
    inputs, typical_row = (
        {model_input.name: model_input for model_input in predictor.inputs},
        build_typical_row(predictor),
    )
    name_matcher = NameMatcher(inputs)
    effects = []
    for name in (
        inputs if names is None else [name_matcher.require_match(name, "The effect") for name in names]
    ):
        x_values, input_values = _build_input_grid(
            inputs[name], _find_category(predictor, name), typical_row[name], point_count
        )
        effects.append(_compute_effect(predictor, typical_row, inputs[name], x_values, input_values))
    return [effect for effect in effects if effect.x]


def compute_weekly_effect(predictor: Predictor, date_input: Input) -> Effect:
    """Return the prediction curve of `predictor` as `date_input` varies hourly from Monday to Sunday.

    The week contains the input's typical value, and the other inputs are fixed at their typical values.
    """
    assert isinstance(date_input.typical, float)
    monday = date_input.typical - (date_input.typical - _FIRST_MONDAY) % _WEEK
    hours = (round(monday) + np.arange(0, _WEEK, _HOUR)).tolist()
    return _compute_effect(predictor, build_typical_row(predictor), date_input, hours, hours)


def _find_category(predictor: Predictor, name: str) -> CategoricalVariable | None:
    """Return the categorical variable that encodes the input `name`, or None."""
    encoder = predictor.encoder
    return (
        encoder.categories[encoder.category_index_by_column[name]]
        if name in encoder.category_index_by_column
        else None
    )


def _get_typical_value(model_input: Input, category: CategoricalVariable | None) -> float | str | None:
    """Return the value at which `model_input` is fixed while another input is varied.

    That is the most frequent level of `category`, noon of the typical day for a datetime that spans over two
    days, or else `model_input.typical`.
    """
    if category and model_input.type == "category":
        # If most rows are pooled or missing, `model_input.typical` is a rare value, so use the level.
        return _get_level_value(category, category.levels[int(np.argmax(category.shares))])
    typical_value, minimum, maximum = model_input.typical, model_input.minimum, model_input.maximum
    if (
        model_input.type == "datetime"
        and isinstance(typical_value, float)
        and minimum is not None
        and maximum is not None
    ):
        # The mean of many days has an arbitrary time of day, so use noon.
        return (
            typical_value - typical_value % SECONDS_PER_DAY + SECONDS_PER_DAY / 2
            if maximum - minimum > 2 * SECONDS_PER_DAY
            else typical_value
        )
    return typical_value


def _get_level_value(category: CategoricalVariable, level: str) -> str | None:
    """Return an input value that `category` encodes as `level`; None for the missing-value level."""
    if level == category.pooled_level and category.pooled:
        return category.pooled[0]
    return None if level == category.missing_level else level


def _compute_effect(
    predictor: Predictor,
    row: Mapping[str, object],
    varied_input: Input,
    x_values: list[Any],
    input_values: list[Any],
) -> Effect:
    """Predict `row` with `varied_input` set to each of `input_values`, which are displayed as `x_values`.

    Values whose prediction is an error are omitted.
    """
    columns = [
        input_values if name == varied_input.name else [value] * len(input_values)
        for name, value in row.items()
    ]
    predictions, target_encoding = (
        predictor.predict(InputBatch(len(input_values), columns)),
        predictor.target_encoding,
    )
    valid_mask = np.ones(len(input_values), np.bool_)
    for error in predictions.errors:
        valid_mask[error.row_indices] = False
    if predictions.probabilities is None:
        curves = {target_encoding.target: predictions.values[valid_mask].tolist()}
    else:
        class_indices = (
            range(len(target_encoding.classes))
            if target_encoding.positive is None
            else [target_encoding.positive]
        )
        curves = {
            format_level(target_encoding.classes[index]): predictions.probabilities[
                valid_mask, index
            ].tolist()
            for index in class_indices
        }
    x = [value for value, is_valid in zip(x_values, valid_mask, strict=True) if is_valid]
    return Effect(input=varied_input.name, type=varied_input.type, x=x, curves=curves)


def _build_input_grid(
    varied_input: Input, category: CategoricalVariable | None, typical_value: object, point_count: int
) -> tuple[list[Any], list[Any]]:
    """Return about `point_count` values of `varied_input`, as `(displayed values, model input values)`.

    With `category`, they are its most frequent levels in model order. A number or date spans its training
    range, and dates are aligned with `typical_value`, in seconds since 1970. Both lists are empty if it has
    no such range.
    """
    if varied_input.type == "boolean":
        return list(varied_input.spelling.words), [0.0, 1.0]
    if category:
        top_level_indices = np.sort(np.argsort(np.negative(category.shares), kind="stable")[:point_count])
        levels = [category.levels[index] for index in top_level_indices]
        if varied_input.type == "category":
            return levels, [_get_level_value(category, level) for level in levels]
        if numbers := sorted(map(float, set(levels).intersection(category.user_levels))):
            return numbers, numbers
    minimum, maximum = varied_input.minimum, varied_input.maximum
    if minimum is None or maximum is None:
        return [], []
    fractions = np.linspace(0, 1, point_count)
    grid = minimum * (1 - fractions) + maximum * fractions
    if varied_input.type == "datetime" and isinstance(typical_value, float):
        step = next((step for step in _DATE_STEPS if maximum - minimum >= step * point_count / 3), 1.0)
        grid_spacing = step * max(round((maximum - minimum) / step / point_count), 1)
        grid = np.arange(
            minimum + (typical_value - minimum) % step, maximum + grid_spacing / 1e6, grid_spacing
        )
    grid_values = np.unique(grid).tolist()
    return grid_values, grid_values

"""Conversion of the expression graph to ONNX operators. A missing number is NaN."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from operator import and_, or_
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from engine.data.levels import format_level
from engine.export.graph.nodes import Node, lower_graph
from engine.export.onnx.tensors import (
    MISSING_TEXT,
    Tensor,
    add_column_axis,
    apply_operator,
    gather_entries,
    is_member,
    is_missing,
    map_values,
    select_where,
    wrap_constant,
)
from engine.export.onnx.trees import build_leaf_index, build_tree_sum
from engine.formulas.operations import SECONDS_PER_DAY


class _Condition(NamedTuple):
    """A three-valued condition as two booleans. It is missing where both are false."""

    is_true: Tensor
    is_false: Tensor


# A `Tensor`, a `_Condition`, or a Python constant, whose ONNX type depends on its use.
_Value = Any

_COMPARISONS = {"==": "Equal", "<": "Less", "<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual"}
_UNCHECKED_OPERATORS = {
    "subtract": "Sub", "multiply": "Mul", "divide": "Div", "unchecked_exp": "Exp", "maximum": "Max",
    "minimum": "Min", "abs": "Abs", "floor": "Floor", "ceil": "Ceil", "sqrt": "Sqrt", "sin": "Sin",
    "cos": "Cos",
}  # fmt: skip
_DAYS_FROM_YEAR_1_TO_1970 = 719_162
_DAYS_FROM_MARCH_TO_JANUARY = 306


def lower_to_onnx(
    output_nodes: Sequence[Node], inputs: Mapping[str, Tensor], row_shape: Tensor
) -> list[Tensor]:
    """Convert the expression graph's `output_nodes` to ONNX tensors.

    `inputs` has each input's tensor by name, and `row_shape` is the shape tensor [N] for N rows.
    """
    return [
        _unify_types([value])[0]
        for value in lower_graph(output_nodes, partial(_lower_node, inputs, row_shape))
    ]


def _lower_node(
    inputs: Mapping[str, Tensor], row_shape: Tensor, node: Node, arguments: list[_Value]
) -> _Value:
    """Convert the graph `node` to an ONNX tensor, condition or constant, given its converted `arguments`.

    `inputs` has each model input's tensor by name, and `row_shape` is the shape tensor [N] for N rows.
    """
    operation, parameter = node.operation, node.parameter
    match operation:
        case "input":
            return inputs[parameter]
        case "constant":
            return parameter
        case "cast" | "step":
            return MISSING_TEXT if arguments[0] is None and parameter == "text" else arguments[0]
        case "and" | "or":
            true_operator, false_operator = (and_, or_) if operation == "and" else (or_, and_)
            true_flags, false_flags = zip(*arguments, strict=True)
            return _Condition(reduce(true_operator, true_flags), reduce(false_operator, false_flags))
        case "indicator":
            return select_where(arguments[0].is_true, 1.0, select_where(arguments[0].is_false, 0.0, math.nan))
        case "case":
            return _select_first_match(
                [condition.is_true for condition in arguments[1::2]], arguments[2::2], arguments[0]
            )
        case "lookup":
            return _lower_lookup(_unify_types(arguments[:1])[0], parameter, arguments[2:], arguments[1])
    tensors = _unify_types(arguments)
    match operation:
        case "leaf_index":
            return build_leaf_index(parameter[0], parameter[1], tensors, row_shape)
        case "tree_sum":
            return build_tree_sum(parameter[0], parameter[1], tensors, row_shape)
    return _lower_column_operation(operation, parameter, tensors)


def _lower_column_operation(operation: str, parameter: Any, tensors: list[Tensor]) -> _Value:
    """Build the ONNX operators of the graph `operation` with `parameter`, on `tensors` of one type."""
    value = tensors[0]
    match operation:
        case "add":
            return reduce(Tensor.__add__, tensors)
        case "year" | "month" | "day" | "dayofyear":
            return _compute_calendar_parts(value // SECONDS_PER_DAY)[operation]
        case "is_missing":
            return _Condition(missing_flags := is_missing(value), ~missing_flags)
        case "in":
            return _build_nullable_condition(is_member(value, parameter), tensors)
        case "==" | "<" | "<=" | ">" | ">=":
            return _build_nullable_condition(apply_operator(_COMPARISONS[operation], *tensors), tensors)
        case "!=":
            return _build_nullable_condition(~apply_operator("Equal", *tensors), tensors)
        case "coalesce":
            return select_where(is_missing(value), tensors[1], value)
        case "index":
            index_by_value, missing_index, default_index = parameter
            return select_where(
                is_missing(value), missing_index, map_values(value, index_by_value, float(default_index))
            )
        case "bucket":
            if not parameter:
                return 0.0
            is_at_least_edge = apply_operator(
                "GreaterOrEqual", add_column_axis(value), np.array(parameter, float)
            )
            edge_flags = apply_operator("Cast", is_at_least_edge, to=TensorProto.DOUBLE)
            return apply_operator("MatMul", edge_flags, np.ones(len(parameter)))
        case "table":
            for index, axis_length in zip(tensors[1:], parameter.shape[1:], strict=True):
                value = value * axis_length + index
            return gather_entries(wrap_constant(parameter.astype(np.float64).ravel()), value)
    if operation in _UNCHECKED_OPERATORS:
        return apply_operator(_UNCHECKED_OPERATORS[operation], *tensors)
    unchecked_value = _CHECKED_OPERATIONS[operation](*tensors)
    return select_where(apply_operator("IsInf", unchecked_value), math.nan, unchecked_value)


def _unify_constants(values: Sequence[_Value]) -> list[_Value]:
    """Return `values` with each Python constant as text if any of them is text, and otherwise as a float."""
    is_text = any(isinstance(value, str) or (isinstance(value, Tensor) and value.is_text) for value in values)

    def convert_constant(constant: float | str | None) -> float | str:
        """Return `constant` as text if `is_text`, and otherwise as a float. None becomes a missing value."""
        if constant is None:
            return MISSING_TEXT if is_text else math.nan
        return (
            constant if isinstance(constant, str) else format_level(constant) if is_text else float(constant)
        )

    return [value if isinstance(value, Tensor) else convert_constant(value) for value in values]


def _unify_types(values: Sequence[_Value]) -> list[Tensor]:
    """Return `values` as tensors that are all text or all doubles."""
    return list(map(wrap_constant, _unify_constants(values)))


def _build_nullable_condition(flags: Tensor, operands: Sequence[Tensor]) -> _Condition:
    """Build a three-valued condition from the boolean `flags`. It is missing if any of `operands` is."""
    is_present = ~reduce(or_, map(is_missing, operands))
    return _Condition(flags & is_present, ~flags & is_present)


def _select_first_match(conditions: Sequence[Tensor], results: Sequence[_Value], otherwise: _Value) -> Tensor:
    """Build a tensor that selects, per row, the entry of `results` for the first true of `conditions`.

    Where no condition is true, the value is `otherwise`.
    """
    selection, *result_tensors = _unify_types([otherwise, *results])
    for condition, result in zip(reversed(conditions), reversed(result_tensors), strict=True):
        selection = select_where(condition, result, selection)
    return selection


def _lower_lookup(key: Tensor, keys: Sequence[Any], results: Sequence[_Value], otherwise: _Value) -> Tensor:
    """Build an ONNX tensor that maps `key` from the constants `keys` to the corresponding `results`.

    Where `key` equals none of them, the value is `otherwise`.
    """
    default, *entries = _unify_constants([otherwise, *results])
    if any(isinstance(value, Tensor) for value in (default, *entries)):
        return _select_first_match(
            [apply_operator("Equal", key, constant) for constant in keys], entries, default
        )
    return map_values(key, dict(zip(keys, entries, strict=True)), default)


def _compute_calendar_parts(unix_days: Tensor) -> dict[str, Tensor]:
    """Build the Gregorian year, month, day and day of the year of `unix_days`, the days since 1970.

    Years are counted from March, so that the leap day is last and every five months have 153 days.
    """

    def count_days(year_count: Tensor) -> Tensor:
        """Build a tensor with the number of days in the first `year_count` Gregorian years."""
        return year_count * 365 + year_count // 4 - year_count // 100 + year_count // 400

    days = unix_days + _DAYS_FROM_YEAR_1_TO_1970
    march_days = days + _DAYS_FROM_MARCH_TO_JANUARY
    estimated_year = (march_days + 2) * 400 // 146_097  # the year, or the next one
    is_overestimate = apply_operator("Greater", count_days(estimated_year), march_days)
    march_year = select_where(is_overestimate, estimated_year - 1, estimated_year)
    march_day_index = march_days - count_days(march_year)
    month_index = (march_day_index * 5 + 2) // 153
    year_carry = month_index // 10
    year = march_year + year_carry
    return {
        "year": year,
        "month": month_index + 3 - year_carry * 12,
        "day": march_day_index - (month_index * 153 + 2) // 5 + 1,
        "dayofyear": days - count_days(year - 1) + 1,
    }


def _compute_power(base: Tensor, exponent: Tensor) -> Tensor:
    """Build `base ** exponent`, which is NaN if either is, even for the base 1 or the exponent 0."""
    return apply_operator("Pow", base, exponent) + (base * 0 + exponent * 0)


def _compute_log10(value: Tensor) -> Tensor:
    """Build the decimal logarithm of `value`. It is exact for a power of ten, as a `floor` of it requires."""
    estimate = apply_operator("Log", value) / math.log(10)
    exponent = (estimate + 0.5) // 1
    return select_where(
        apply_operator("Equal", apply_operator("Pow", 10, exponent), value), exponent, estimate
    )


def _compute_log1p(value: Tensor) -> Tensor:
    """Build log(1 + x) for x = `value` as log(u)·x / (u − 1), which cancels the rounding of u = 1 + x."""
    rounded_sum = value + 1
    logarithm = apply_operator("Log", rounded_sum) * (value / (rounded_sum - 1))
    return select_where(apply_operator("Equal", rounded_sum, 1), value, logarithm)


# The operations whose infinite results become missing.
_CHECKED_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "+": Tensor.__add__,
    "-": Tensor.__sub__,
    "*": Tensor.__mul__,
    "/": Tensor.__truediv__,
    "**": _compute_power,
    "log": partial(apply_operator, "Log"),
    "log10": _compute_log10,
    "log1p": _compute_log1p,
    "exp": partial(apply_operator, "Exp"),
    "finite": lambda value: value,
}

"""The formula operations on numbers, booleans and dates.

All three are float64 here: false is 0, true is 1, a date is seconds since 1970, and NaN is missing.
No operation returns an infinity. A missing argument yields a missing result, unless the result does not
depend on it. Adding `x * 0` propagates the NaNs of `x`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from engine.core.arrays import Floats
from engine.data.table import ColumnType

SECONDS_PER_DAY = 86_400.0
SECONDS_PER_YEAR = 365.2425 * SECONDS_PER_DAY
MIN_DATE, MAX_DATE = -62_135_596_800.0, 253_402_300_799.0  # the years 1 to 9999

ComputeFunction = Callable[..., Any]


@dataclass(frozen=True)
class Operation:
    """An operator or function: its vectorised implementation and its signature."""

    compute: ComputeFunction
    arity: int | None = 1  # None for two or more
    argument_type: ColumnType = "number"
    result_type: ColumnType = "number"


def _wrap_with_finite_check(function: ComputeFunction) -> ComputeFunction:
    """Wrap `function` so that it returns NaN instead of ±∞."""

    def compute_finite_result(*arguments: Floats) -> Any:
        """Call the wrapped `function` with `arguments`, and replace infinite results with NaN."""
        result = function(*arguments)
        return result + (result - result)  # ∞ − ∞ is NaN

    return compute_finite_result


def _make_comparison_operation(function: ComputeFunction) -> Operation:
    """Return a binary boolean operation that applies `function`, and is NaN if either operand is."""
    return Operation(lambda a, b: function(a, b) + (a * 0 + b * 0), 2, result_type="boolean")


def _compute_power(base: Floats, exponent: Floats) -> Any:
    """Return `base` ** `exponent`, or NaN if either is NaN."""
    # np.power has fast paths that round differently for a single row; np.float_power has none.
    return np.float_power(base, exponent) + (base * 0 + exponent * 0)


def _compute_conjunction(*operands: Floats) -> Any:
    """Return the three-valued AND: 0 if any operand is 0, else NaN if any is NaN, else 1."""
    minimum = reduce(np.minimum, operands)
    return np.where(reduce(np.fmin, operands) == 0, 0.0, minimum)


def _compute_disjunction(*operands: Floats) -> Any:
    """Return the three-valued OR: 1 if any operand is 1, else NaN if any is NaN, else 0."""
    maximum = reduce(np.maximum, operands)
    return np.where(reduce(np.fmax, operands) == 1, 1.0, maximum)


def _select_values(condition: Floats, true_values: Floats, false_values: Floats) -> Any:
    """Return `true_values` where `condition` is 1, `false_values` where it is 0, and NaN where it is NaN."""
    return np.where(condition == 1, true_values, false_values) + condition * 0


def _coalesce_values(*values: Floats) -> Any:
    """Return each row's first non-NaN value among `values`."""
    return reduce(lambda left, right: np.where(np.isnan(left), right, left), values)


def _add_days(date: Floats, days: Floats) -> Any:
    """Return `date` (seconds since 1970) plus `days`; NaN if the sum is outside the years 1 to 9999."""
    shifted_date = date + days * SECONDS_PER_DAY
    return np.where((shifted_date >= MIN_DATE) & (shifted_date <= MAX_DATE), shifted_date, np.nan)


def _make_cyclic_extractor(
    unit_seconds: float, period: int, shift: int = 0, first_value: int = 0
) -> ComputeFunction:
    """Return an extractor for a date part that repeats every `period` units of `unit_seconds`.

    `shift` is the phase, in units, at the Unix epoch. Counting starts at `first_value`.
    """
    return lambda date: (np.floor(date / unit_seconds) + shift) % period + first_value


def _make_calendar_extractor(unit: str, parent_unit: str | None, first_value: int) -> ComputeFunction:
    """Return a function of a date that counts the `unit`s since the start of its `parent_unit`.

    The units are `datetime64` codes: "D" in "M" is the day of the month. If `parent_unit` is None, the count
    is since 1970. Counting starts at `first_value`.
    """

    def extract_calendar_field(date: Floats) -> Any:
        """Return `first_value` plus the `unit`s elapsed in the `parent_unit` at `date`; NaN if missing.

        `date` is in seconds since 1970. If `parent_unit` is None, the count starts in 1970.
        """
        days = np.floor(np.fmin(np.fmax(date, MIN_DATE), MAX_DATE) / SECONDS_PER_DAY).astype(np.int64)
        timestamp = days.astype("datetime64[D]").astype(f"datetime64[{unit}]")
        elapsed_time = (
            timestamp - timestamp.astype(f"datetime64[{parent_unit}]") if parent_unit else timestamp
        )
        return elapsed_time.astype(np.float64) + first_value + date * 0

    return extract_calendar_field


# 1 January 1970 was a Thursday, and Monday is 1.
_extract_weekday = _make_cyclic_extractor(SECONDS_PER_DAY, 7, shift=3, first_value=1)
_extract_month = _make_calendar_extractor("M", "Y", 1)
_extract_day_of_year = _make_calendar_extractor("D", "Y", 1)


def _extract_iso_week(date: Floats) -> Any:
    """Return the ISO 8601 week number of `date`, which is in seconds since 1970.

    A week belongs to the year that contains its Thursday.
    """
    return np.floor((_extract_day_of_year(date + (4 - _extract_weekday(date)) * SECONDS_PER_DAY) - 1) / 7) + 1


DATE_PARTS: dict[str, ComputeFunction] = {
    "year": _make_calendar_extractor("Y", None, 1970),
    "quarter": lambda date: np.ceil(_extract_month(date) / 3),
    "month": _extract_month,
    "week": _extract_iso_week,
    "day": _make_calendar_extractor("D", "M", 1),
    "dayofyear": _extract_day_of_year,
    "weekday": _extract_weekday,
    "hour": _make_cyclic_extractor(3_600, 24),
    "minute": _make_cyclic_extractor(60, 60),
    "second": _make_cyclic_extractor(1, 60),
    "trend": lambda date: date / SECONDS_PER_YEAR + 1970,
}

# The operations that a formula calls by name.
FUNCTIONS: dict[str, Operation] = {
    "log": Operation(_wrap_with_finite_check(np.log)),
    "log10": Operation(_wrap_with_finite_check(np.log10)),
    "log1p": Operation(_wrap_with_finite_check(np.log1p)),
    "exp": Operation(_wrap_with_finite_check(np.exp)),
    "sqrt": Operation(np.sqrt),
    "abs": Operation(np.abs),
    "sin": Operation(np.sin),
    "cos": Operation(np.cos),
    "floor": Operation(np.floor),
    "ceil": Operation(np.ceil),
    "round": Operation(lambda value: np.floor(value + 0.5)),
    "min": Operation(lambda *values: reduce(np.minimum, values), None),
    "max": Operation(lambda *values: reduce(np.maximum, values), None),
    "clip": Operation(lambda value, low, high: np.minimum(np.maximum(value, low), high), 3),
    **{name: Operation(compute, argument_type="datetime") for name, compute in DATE_PARTS.items()},
}

OPERATIONS: dict[str, Operation] = FUNCTIONS | {
    "+": Operation(_wrap_with_finite_check(np.add), 2),
    "-": Operation(_wrap_with_finite_check(np.subtract), 2),
    "*": Operation(_wrap_with_finite_check(np.multiply), 2),
    "/": Operation(_wrap_with_finite_check(np.divide), 2),
    "//": Operation(_wrap_with_finite_check(lambda a, b: np.floor(a / b)), 2),
    "%": Operation(_wrap_with_finite_check(lambda a, b: a - b * np.floor(a / b)), 2),
    "**": Operation(_wrap_with_finite_check(_compute_power), 2),
    "negate": Operation(np.negative),
    "==": _make_comparison_operation(np.equal),
    "!=": _make_comparison_operation(np.not_equal),
    "<": _make_comparison_operation(np.less),
    "<=": _make_comparison_operation(np.less_equal),
    ">": _make_comparison_operation(np.greater),
    ">=": _make_comparison_operation(np.greater_equal),
    "and": Operation(_compute_conjunction, None, result_type="boolean"),
    "or": Operation(_compute_disjunction, None, result_type="boolean"),
    "not": Operation(lambda operand: 1 - operand, result_type="boolean"),
    "is_missing": Operation(lambda value: np.isnan(value) + 0.0, result_type="boolean"),
    "where": Operation(_select_values, 3),
    "coalesce": Operation(_coalesce_values, None),
    "add_days": Operation(_add_days, 2, result_type="datetime"),
    "days_between": Operation(lambda later, earlier: (later - earlier) / SECONDS_PER_DAY, 2),
}

"""Number formats with enough digits to distinguish values, for messages, rules and reports."""

import math
from collections.abc import Callable, Sequence

_MAX_PROBABILITY_DECIMALS = 8


def format_significant_digits(value: float, digits: int) -> str:
    """Format `value` to `digits` significant digits."""
    return f"{value:.{digits}g}"


def format_distinct_values[Value](
    values: Sequence[Value], format_value: Callable[[Value, int], str], min_digits: int, max_digits: int = 10
) -> list[str]:
    """Format each of `values` as `format_value(value, digits)`, so that unequal values get different texts.

    `digits` is the smallest count from `min_digits` that distinguishes as many values as `max_digits` does.
    """
    distinct_count = len({format_value(value, max_digits) for value in values})
    candidates = (
        [format_value(value, digits) for value in values] for digits in range(min_digits, max_digits + 1)
    )
    return next(texts for texts in candidates if len(set(texts)) >= distinct_count)


def count_probability_decimals(probability: float, min_decimals: int) -> int:
    """Return the number of decimal places with which to display `probability`.

    It is `min_decimals`, unless `probability` is within 0.01 of 0 or 1. Then it is increased, up to
    `_MAX_PROBABILITY_DECIMALS`, to show two significant digits of that distance.
    """
    distance = min(probability, 1 - probability)
    if not 0 < distance < 0.01:
        return min_decimals
    return max(min_decimals, min(1 - math.floor(math.log10(distance)), _MAX_PROBABILITY_DECIMALS))


def format_probability(probability: float, min_decimals: int) -> str:
    """Format `probability` with `min_decimals` decimal places, or more if it is within 0.01 of 0 or 1."""
    return f"{probability:.{count_probability_decimals(probability, min_decimals)}f}"

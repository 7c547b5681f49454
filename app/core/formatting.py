"""Display formatting of numbers, names and top terms, shared by pages, charts, reports and the CLI."""

import math
import re
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from engine.core.number_format import (
    count_probability_decimals,
    format_distinct_values,
    format_significant_digits,
)

_MAX_TERMS_PER_FEATURE = 3


def select_top_terms[Term](
    ranked_terms: Sequence[Term], get_feature: Callable[[Term], Hashable], max_terms: int
) -> list[Term]:
    """Return up to `max_terms` of `ranked_terms`, in rank order.

    `get_feature` maps a term to its feature. A feature's terms after the first `_MAX_TERMS_PER_FEATURE` have
    the lowest priority, so that a feature with many levels doesn't displace the other features.
    """
    term_counts: Counter[Hashable] = Counter()
    is_over_limit = []
    for term in ranked_terms:
        term_counts[get_feature(term)] += 1
        is_over_limit.append(term_counts[get_feature(term)] > _MAX_TERMS_PER_FEATURE)
    selected_indices = sorted(range(len(ranked_terms)), key=is_over_limit.__getitem__)[:max_terms]
    return [ranked_terms[index] for index in sorted(selected_indices)]


_SECONDS_PER_DAY = 86_400
MISSING_PLACEHOLDER = "–"

_METRIC_NAMES = {
    "r2": "R²",
    "log_loss": "log loss",
    "pinball": "pinball loss",
    "f1": "F1",
    "pr_auc": "PR AUC",
    "brier": "Brier score",
    "gini": "Gini",
    "balanced_accuracy": "balanced accuracy",
} | {name: name.upper() for name in ("mae", "mse", "rmse", "rmsle", "auc", "mcc")}
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


def format_number(value: float | None, digits: int = 4) -> str:
    """Format `value` to `digits` significant digits, or None as a dash.

    Magnitudes below 1e7 keep all integer digits, and those from 1e7 to 1e12 get the suffix M or B.
    A value just under 1, such as a score or a correlation, gets more digits instead of rounding to 1.
    """
    if value is None:
        return MISSING_PLACEHOLDER
    if 1e7 <= abs(value) < 1e12:
        divisor, suffix = (1e9, "B") if abs(value) >= 1e9 else (1e6, "M")
        return format_number(value / divisor, digits) + suffix
    if 10**digits <= abs(value) + 0.5 and abs(value) < 1e7:
        return f"{value:,.0f}"
    if 0.9 < abs(value) < 1:
        return format_distinct_values(
            [value, math.copysign(1, value)], format_significant_digits, digits, max(digits, 8)
        )[0]
    return f"{value + 0.0:,.{digits}g}"


def format_numbers(values: Sequence[float | None], digits: int = 4) -> list[str]:
    """Format `values` to `digits` significant digits, or more if unequal values would have equal text."""
    return format_distinct_values(values, format_number, digits)


def format_percent(fraction: float, decimals: int = 1) -> str:
    """Format `fraction` as a percentage with up to `decimals` decimals, or more if it is near 0% or 100%."""
    if 0 < fraction < 1e-6 or 1 - 1e-6 < fraction < 1:
        return "<0.0001%" if fraction < 0.5 else ">99.9999%"
    decimals = count_probability_decimals(fraction, decimals + 2) - 2
    return f"{100 * fraction:.{decimals}f}".rstrip("0").removesuffix(".") + "%"


def format_percents(fractions: Sequence[float]) -> list[str]:
    """Format `fractions` as percentages with 1 decimal, or more to distinguish unequal values."""
    return format_distinct_values(fractions, format_percent, 1, 4)


def format_timestamp(seconds: float) -> str:
    """Format `seconds` since 1970 as a date and time, omitting zero seconds and a time of midnight."""
    timestamp = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=round(seconds))
    return timestamp.replace(tzinfo=None).isoformat(" ").removesuffix(":00").removesuffix(" 00:00")


def are_times_of_day(values: Iterable[float | None]) -> bool:
    """Return whether all `values` are from 0 to 86,400 seconds, which is how dateless times are stored."""
    return all(value is not None and 0 <= value <= _SECONDS_PER_DAY for value in values)


def format_time_of_day(seconds: float) -> str:
    """Format `seconds` since midnight as `18:30`, or as `18:30:15` if the seconds are not zero."""
    minutes, second_of_minute = divmod(round(seconds), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}" + f":{second_of_minute:02}" * bool(second_of_minute)


def format_cell(value: Any, column_type: str = "number", digits: int = 4) -> str:
    """Format a `value` from a column of type `column_type`, a number to `digits` significant digits.

    A datetime `value` is in Unix seconds. None is formatted as a dash.
    """
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, int | float):
        return MISSING_PLACEHOLDER if value is None else str(value)
    if column_type == "datetime":
        return format_timestamp(value)
    # A four-digit number may be a year, so it gets no thousands separator.
    text = format_number(value, digits)
    return text.replace(",", "") if abs(value) < 10_000 else text


def format_cells(values: Sequence[Any], column_type: str = "number") -> list[str]:
    """Format the `values` of a column of type `column_type`, with enough digits to distinguish numbers."""
    if column_type == "datetime" and are_times_of_day(values):
        return [format_time_of_day(value) for value in values]
    return format_distinct_values(
        values, lambda value, digits: format_cell(value, column_type, digits), 4, 15
    )


def format_count(item_count: float, noun: str, plural: str | None = None) -> str:
    """Return `item_count` followed by `noun` or `plural` (default: `noun` + "s"), such as `1,200 rows`."""
    return f"{item_count:,.0f} {noun if item_count == 1 else plural or f'{noun}s'}"


def format_names(names: Sequence[str]) -> str:
    """Join `names` as `a, b and c`."""
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def format_metric_name(metric: str) -> str:
    """Return the display name of `metric`, such as `R²` for `r2`."""
    return _METRIC_NAMES.get(metric, metric)


def get_primary_metrics(available_metrics: Container[str]) -> tuple[str, str, str]:
    """Return the names of the three metrics to display first, for a model with `available_metrics`.

    The names depend on the task: quantile regression, classification or regression.
    """
    if "pinball" in available_metrics:
        return "pinball", "mae", "rmse"
    return ("accuracy", "auc", "log_loss") if "accuracy" in available_metrics else ("r2", "rmse", "mae")


def replace_control_characters(text: str) -> str:
    """Replace the characters that XML forbids or a terminal interprets, with a space or U+FFFD."""
    return _UNPRINTABLE.sub(lambda match: " " if match[0].isspace() else "\ufffd", text)


def truncate_middle(text: str, max_length: int) -> str:
    """Shorten `text` to at most `max_length` characters by replacing its middle with an ellipsis.

    The end is preserved because term names such as `region=north` differ only there.
    """
    return (
        text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[-((max_length - 1) // 2) :]}"
    )


def format_interpretability_cost(metric: str, cost: Mapping[str, Any]) -> str:
    """Return a clause such as `its R² is worse by 0.02 (3%)` for the best interpretable model.

    `cost` is a comparison's JSON `interpretability_cost`: the difference in `metric` from the best model
    overall. If it has a standard error, the clause also states whether the difference is significant.
    """
    clause = f"its {format_metric_name(metric)} is worse by {format_number(cost['difference'])}"
    if cost["relative_difference"]:
        clause += f" ({format_percent(cost['relative_difference'])})"
    if cost["std_error"] is not None:
        clause += f", which is {'more than' if cost['is_significant'] else 'within'} noise"
    return clause

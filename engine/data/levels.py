"""Canonical names and sort order of category levels."""

import re
from collections.abc import Iterable
from decimal import Decimal

MISSING_LEVEL = "(missing)"
POOLED_LEVEL = "(other)"
# The key of missing values in level counts. It is what `format_level` returns for blank text.
MISSING_KEY = ""
MAX_UNPOOLED_LEVELS = 20

_MAX_EXPONENT_CHARACTERS = 4
_INTEGER_WITH_POINT = re.compile(r"-?[0-9]+\.0+")
_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_INTERVAL = re.compile(rf"\((-inf|{_NUMBER.pattern}), [^ ]+[\])]")
_NA_LIKE = frozenset({"na", "n/a", "#n/a", "nan", "null", "none", "?", "missing", MISSING_LEVEL, "unknown"})


def format_level(value: bool | int | float | str) -> str:
    """Return the canonical level name of `value`: 3, 3.0, "3" and "3.0" all map to "3".

    Other text is only stripped, so "007" and "1.10" are unchanged.
    """
    if isinstance(value, str):
        text = value.strip()
        return text.partition(".")[0] if "." in text and _INTEGER_WITH_POINT.fullmatch(text) else text
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e18:
        return str(int(value))
    return str(value)


def parse_level_number(name: str) -> Decimal | None:
    """Return the number that the level `name` denotes, or None. It is exact, so long ids stay distinct."""
    is_number = _NUMBER.fullmatch(name) and len(name.lower().partition("e")[2]) <= _MAX_EXPONENT_CHARACTERS
    return Decimal(name) if is_number else None


def sort_levels(names: Iterable[str]) -> list[str]:
    """Sort `names` numerically if all are numbers or all are intervals such as `(1, 2]`, else as text."""
    sorted_names = sorted(names)
    if all(map(_NUMBER.fullmatch, sorted_names)):
        return sorted(sorted_names, key=float)
    if all(map(_INTERVAL.fullmatch, sorted_names)):
        return sorted(sorted_names, key=lambda interval: float(interval[1:].partition(",")[0]))
    return sorted_names


def format_intervals(edges: Iterable[float]) -> tuple[str, ...]:
    """Return labels for the right-closed intervals between `edges`, from `(-inf, a]` to `(z, inf)`."""
    edge_labels = [format_level(edge) for edge in edges]
    closed_labels = [
        f"({lower_edge}, {upper_edge}]"
        for lower_edge, upper_edge in zip(["-inf", *edge_labels], edge_labels, strict=False)
    ]
    return (*closed_labels, f"({edge_labels[-1]}, inf)")


def is_na_like(name: str) -> bool:
    """Return whether `name` is a common missing-value marker, such as "NA" or "null"."""
    return name.lower() in _NA_LIKE

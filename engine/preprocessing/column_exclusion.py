"""Heuristics for identifier columns, and diagnostics about constant, identifier and pooled columns."""

import re
from collections.abc import Sequence

from engine.data.column_names import format_names
from engine.data.table import ColumnInfo
from engine.spec.results import Diagnostic

# With fewer rows, any column may be all distinct by chance.
MIN_IDENTIFIER_ROWS = 21
_MIN_DISTINCT_FRACTION = 0.9
_ID_NAME = re.compile(r"(?i:(^|[\W_])(p?id|key|index|idx)$|^(unnamed|row[\W_]?(n|$)))|[a-z]I[dD]$")
_CODE_NAME = re.compile(r"(?i:(^|[\W_])(id|code|zip|sku|(zip|post)code)$|^id[\W_])|[a-z](I[dD]|Code)$")
_CALENDAR_NAME = re.compile(
    r"(^|[^a-z])(year|yr|month|mnth|mth|week|wk|day|hour|hr|minute)(s|of[a-z]+)?($|[^a-z])", re.IGNORECASE
)
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")


def is_nearly_all_distinct(distinct_count: int, value_count: int) -> bool:
    """Return whether `distinct_count` is at least 90% of `value_count`, as in an identifier column.

    Return False if `value_count` is below `MIN_IDENTIFIER_ROWS`.
    """
    return value_count >= MIN_IDENTIFIER_ROWS and distinct_count >= _MIN_DISTINCT_FRACTION * value_count


def is_known_identifier(column_info: ColumnInfo, row_count: int) -> bool:
    """Return whether `column_info` describes a category whose values are nearly all distinct.

    `row_count` includes the missing values.
    """
    return column_info.type == "category" and is_nearly_all_distinct(
        column_info.distinct_count or 0, row_count - (column_info.missing_count or 0)
    )


def has_identifier_name(name: str) -> bool:
    """Return whether `name` is typical of an identifier, such as `id`, `row_number` or `CustomerID`."""
    return bool(_ID_NAME.search(name.strip()))


def has_code_name(name: str) -> bool:
    """Return whether `name` is typical of a code for a category, such as `store_id`, `zip` or `ItemCode`."""
    return bool(_CODE_NAME.search(name.strip()))


def has_calendar_name(name: str) -> bool:
    """Return whether `name` has a word for a unit of time, as `mnth`, `OrderDay` and `weekofyear` do."""
    return bool(_CALENDAR_NAME.search(_CAMEL_CASE_BOUNDARY.sub(" ", name)))


def build_column_diagnostics(
    constant_columns: Sequence[str],
    dropped_identifiers: Sequence[str],
    used_identifiers: Sequence[str],
    pooled_columns: Sequence[str],
    min_level_rows: int,
) -> list[Diagnostic]:
    """Return a diagnostic for each non-empty list: constant, identifier and pooled-level columns.

    `min_level_rows` is the row count below which a level was pooled.
    """
    templates = [
        (
            "constant_column",
            "info",
            constant_columns,
            "These columns are constant, so they carry no information: {}. Drop or `exclude` them.",
        ),
        (
            "identifier_column",
            "info",
            dropped_identifiers,
            "Dropped as identifiers (nearly all-distinct text, or a row number): {}. "
            "To use one, name it in `features`, or in `text` for its words.",
        ),
        (
            "identifier_column",
            "warning",
            used_identifiers,
            "Used as features, although they look like identifiers: {}. They may not generalise to new "
            "rows. If so, remove them from the spec.",
        ),
        (
            "levels_pooled",
            "info",
            pooled_columns,
            f"Levels with fewer than {min_level_rows:,} rows were pooled as (other) in {{}}. "
            "Lower `min_level_rows` to keep them separate.",
        ),
    ]
    return [
        Diagnostic.model_validate(
            {
                "code": code,
                "severity": severity,
                "message": template.format(format_names(names)),
                "columns": list(names),
            }
        )
        for code, severity, names, template in templates
        if names
    ]

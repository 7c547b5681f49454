"""The stored metadata of a dataset's columns: deserialization, and merging after an append."""

from collections.abc import Sequence
from typing import Any

from engine.data.table import ColumnInfo
from engine.data.value_format import VALUE_FORMAT_ADAPTER
from engine.preprocessing.column_exclusion import is_nearly_all_distinct

ColumnMetadata = dict[str, Any]


def parse_column_infos(columns: Sequence[ColumnMetadata]) -> dict[str, ColumnInfo]:
    """Deserialize `columns`, a value of `Dataset.columns`, into a mapping by column name."""
    return {column["name"]: _parse_column_info(column) for column in columns}


def _parse_column_info(column: ColumnMetadata) -> ColumnInfo:
    """Deserialize `column`, an entry of `Dataset.columns`."""
    info_fields = (column[field] for field in ("type", "missing", "distinct", "minimum", "maximum"))
    text_fields: dict[str, Any] = {field: column.get(field) for field in ("is_prose", "mean_text_bytes")}
    value_format = VALUE_FORMAT_ADAPTER.validate_python(column["spelling"])
    return ColumnInfo(*info_fields, value_format=value_format, **text_fields)  # type: ignore[misc]


def merge_columns(
    columns: Sequence[ColumnMetadata], row_count: int, appended_columns: Sequence[ColumnMetadata]
) -> list[ColumnMetadata]:
    """Return `columns`, which describe `row_count` rows, with the statistics of `appended_columns` added."""
    appended_by_name = {column["name"]: column for column in appended_columns}
    return [_merge_column(column, row_count, appended_by_name[column["name"]]) for column in columns]


def _merge_column(column: ColumnMetadata, row_count: int, appended_column: ColumnMetadata) -> ColumnMetadata:
    """Return `column`, which describes `row_count` rows, with the statistics of `appended_column` added."""
    bounds = [
        bound
        for metadata in (column, appended_column)
        for bound in (metadata["minimum"], metadata["maximum"])
        if bound is not None
    ]
    return column | {
        "missing": column["missing"] + appended_column["missing"],
        "distinct": _estimate_distinct_count(column, row_count, appended_column),
        "minimum": min(bounds, default=None),
        "maximum": max(bounds, default=None),
        "unfit_target": column["unfit_target"] or appended_column["unfit_target"],
    }


def _estimate_distinct_count(column: ColumnMetadata, row_count: int, appended_column: ColumnMetadata) -> int:
    """Estimate the combined distinct count of `column`, of `row_count` rows, and `appended_column`.

    Only metadata is used, because an exact count would read the existing rows. The counts are summed if
    nearly all values of `column` are distinct, or if the value ranges are disjoint. Otherwise the estimate is
    a lower bound, but at least 2 for non-empty columns without a stored minimum.
    """
    distinct_counts: list[int] = [column["distinct"], appended_column["distinct"]]
    if not all(distinct_counts) or is_nearly_all_distinct(distinct_counts[0], row_count - column["missing"]):
        return sum(distinct_counts)
    if column["minimum"] is None:
        return max(*distinct_counts, 2)
    if appended_column["minimum"] > column["maximum"] or appended_column["maximum"] < column["minimum"]:
        return sum(distinct_counts)
    new_bound_count: int = (appended_column["minimum"] < column["minimum"]) + (
        appended_column["maximum"] > column["maximum"]
    )
    return max(distinct_counts[0] + new_bound_count, distinct_counts[1])

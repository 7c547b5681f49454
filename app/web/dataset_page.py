"""Derives the dataset page's column table, summary and charts from the dataset's profile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from app.core.formatting import format_cells, format_names, format_percent
from app.datasets.profile.schemas import ColumnProfile, Profile
from app.datasets.schemas import ColumnView
from app.web.charts.registry import Options
from app.web.charts.sources.dataset import DatasetChartSource
from app.web.reports.sections import ChartReference, list_applicable_charts

_RELATED_COLUMN_COUNT = 2
_COLUMNS_PER_PAGE = 200


@dataclass(frozen=True)
class ColumnRow:
    """One row of the page's column table. `score` is the column's association with the target."""

    profile: ColumnProfile
    value_summary: str
    bar_heights: list[float]
    """Counts of the histogram bins or the most frequent levels, divided by the largest count."""
    score: float | None
    flags: list[str]


@dataclass(frozen=True)
class ColumnPage:
    """The columns that one page lists. A browser can't lay out tables of thousands of columns."""

    columns: Sequence[ColumnView]
    start_index: int
    number: int
    """From 1 to `page_count`."""
    page_count: int

    @property
    def names(self) -> list[str]:
        """The names of the page's columns."""
        return [column.name for column in self.columns]


def select_column_page(columns: Sequence[ColumnView], page_number: int) -> ColumnPage:
    """Return the page `page_number` of `columns`, counted from 1, or the last page if there are fewer."""
    page_count = math.ceil(len(columns) / _COLUMNS_PER_PAGE)
    page_number = min(page_number, page_count)
    start_index = (page_number - 1) * _COLUMNS_PER_PAGE
    return ColumnPage(
        columns[start_index : start_index + _COLUMNS_PER_PAGE], start_index, page_number, page_count
    )


def build_column_rows(profile: Profile) -> list[ColumnRow]:
    """Build a table row for each column of `profile`."""
    associations_by_column = {association.column: association for association in profile.associations}
    rows = []
    for column in profile.columns:
        counts = column.histogram.counts if column.histogram else [level.count for level in column.levels]
        association = associations_by_column.get(column.name)
        flags: Sequence[str] = association.flags if association else ["identifier"] * column.identifier
        if column.prose:
            flags = ["prose", *(flag for flag in flags if flag != "identifier")]
        bar_heights = [row_count / (max(counts) or 1) for row_count in counts]
        rows.append(
            ColumnRow(
                column,
                _summarize_column_values(column),
                bar_heights,
                association.score if association else None,
                list(flags),
            )
        )
    return rows


def _summarize_column_values(column: ColumnProfile) -> str:
    """Format the first three levels of `column`, or its range if it has no levels."""
    if column.levels:
        return ", ".join(level.level[:24] for level in column.levels[:3]) + ", …" * (column.distinct > 3)
    return (
        ""
        if column.minimum is None
        else " to ".join(format_cells([column.minimum, column.maximum], column.type))
    )


def summarize_associations(profile: Profile) -> str:
    """Return a sentence naming up to three non-identifier columns most associated with the target."""
    top_associations = [
        association
        for association in profile.associations
        if "identifier" not in association.flags and association.score > 0
    ][:3]
    if not top_associations:
        return f"No column by itself explains any of {profile.target}."
    formatted_columns = format_names(
        [f"{association.column} ({format_percent(association.score)})" for association in top_associations]
    )
    return f"Taken alone, the columns that explain most of {profile.target} are {formatted_columns}."


def get_default_exclusions(profile: Profile) -> list[str]:
    """Return the columns to exclude from training by default: those that `profile` flags as target leaks.

    Return [] if every non-identifier column is flagged, because no feature would remain.
    """
    feature_associations = [
        association for association in profile.associations if "identifier" not in association.flags
    ]
    leak_columns = [association.column for association in feature_associations if "leak" in association.flags]
    return leak_columns if len(leak_columns) < len(feature_associations) else []


def get_most_related_columns(profile: Profile) -> list[str]:
    """Return the `_RELATED_COLUMN_COUNT` non-identifier columns most associated with the target."""
    return [
        association.column for association in profile.associations if "identifier" not in association.flags
    ][:_RELATED_COLUMN_COUNT]


def list_dataset_charts(
    dataset: DatasetChartSource, target: str | None, columns: list[str], selected_column: str | None
) -> list[ChartReference]:
    """List the applicable charts of the dataset page.

    They are a histogram of `selected_column` (default: `target`), each of `columns` against `target`, and
    the correlation matrix.
    """
    requested_charts = [("histogram", Options(column=selected_column or target))]
    if target:
        requested_charts += [
            (_select_chart_kind(dataset, name, target), Options(column=name, target=target))
            for name in columns
        ]
    return list_applicable_charts(dataset, [*requested_charts, ("correlation", Options(target=target))])


def _select_chart_kind(dataset: DatasetChartSource, column_name: str, target: str) -> str:
    """Return the kind of chart for column `column_name` against `target` of `dataset`.

    It is "shares" (class proportions) if both are discrete, "box" if only one is, and otherwise "scatter".
    """
    has_levels, has_classes = dataset.has_levels(column_name), dataset.has_classes(target)
    return "shares" if has_levels and has_classes else "box" if has_levels or has_classes else "scatter"

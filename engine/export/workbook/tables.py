"""The sheets that contain a model's tables: one for each term, and one for the nodes of all axes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from xlsxwriter import Workbook

from engine.core.arrays import Floats
from engine.data.levels import MISSING_LEVEL
from engine.estimators.term_views import map_levels_to_nodes
from engine.export.workbook.cells import Formula, SheetWriter
from engine.features.variables import CategoricalVariable, NumericVariable
from engine.spec.terms import AxisView, TermView

# A scorecard's scale: its points at even odds, and the further points for each doubling of the odds.
BASE_POINTS, POINTS_PER_DOUBLING = 500, 20
POINTS_PER_LOG_ODDS = POINTS_PER_DOUBLING / math.log(2)
_UNSEEN_LABEL = "(unseen)"


@dataclass(frozen=True)
class AxisLookup:
    """An axis, and the ranges of its rows on the sheet `Axes`."""

    number: int
    view: AxisView
    keys: Formula  # the knots, or the values of a category
    nodes: Formula  # each key's node, from 1


@dataclass(frozen=True)
class TermSheet:
    """The sheet of one term, with the range of each output's values."""

    name: str
    values: list[Formula]


def write_axis(
    sheet: SheetWriter, axis_number: int, axis: AxisView, variable: NumericVariable | CategoricalVariable
) -> AxisLookup:
    """Append to `sheet` a row for each value of `variable`, with its table index on `axis` and its label.

    Return the cell ranges of those values and indices. `axis_number` identifies the axis in the workbook.
    """
    if not sheet.row_count:
        sheet.append_row("Axis", "Variable", "Value", "Node", "Label", "Beyond the knots", is_header=True)
    first_row, labels = sheet.row_count, _list_node_labels(axis)
    for key, node in _iter_key_nodes(axis, variable):
        sheet.append_row(axis_number, axis.variable, key, node + 1, labels[node], axis.extrapolation)
    keys, nodes = (sheet.get_reference(first_row, column, sheet.row_count - first_row) for column in (2, 3))
    return AxisLookup(axis_number, axis, keys, nodes)


def write_term_sheet(
    workbook: Workbook, term_number: int, terms: Sequence[TermView], is_scorecard: bool
) -> TermSheet:
    """Add to `workbook` the sheet of term `term_number`, with one row per table cell and model output.

    `terms` has that term's view for each output. `is_scorecard` adds the points column of a logistic model.
    """
    axes, is_per_class = terms[0].axes, terms[0].class_ is not None
    tables = [_collect_statistic_columns(term, is_scorecard) for term in terms]
    column_titles = max((list(table) for table in tables), key=len)
    label_names = [*["Class"] * is_per_class, *(axis.variable for axis in axes)]
    column_widths = [24] * len(label_names) + [16] * len(column_titles)
    sheet, value_ranges = SheetWriter(workbook, f"{term_number} {terms[0].name}", column_widths), []
    sheet.append_row(*label_names, *column_titles, is_header=True)
    for term, table in zip(terms, tables, strict=True):
        cell_count = len(table["Value"])
        value_ranges.append(sheet.get_reference(sheet.row_count, len(label_names), cell_count))
        matrix = np.column_stack([table.get(name, np.full(cell_count, np.nan)) for name in column_titles])
        rows = np.where(np.isnan(matrix), np.array(None), matrix).tolist()
        for labels, row in zip(product(*map(_list_node_labels, axes)), rows, strict=False):
            sheet.append_row(*[term.class_] * is_per_class, *labels, *row)
    return TermSheet(sheet.name, value_ranges)


def _collect_statistic_columns(term: TermView, is_scorecard: bool) -> dict[str, Floats]:
    """Return the available statistics of `term` by column title, in row-major order with NaN for null.

    `is_scorecard` adds the column "Points".
    """
    cells_by_title = {
        "Value": term.values,
        "Points": np.multiply(term.values, POINTS_PER_LOG_ODDS) if is_scorecard else None,
        "Relativity": term.exp_values,
        "Relativity low": term.exp_ci_low,
        "Relativity high": term.exp_ci_high,
        "Std error": term.std_errors,
        "Value low": term.ci_low,
        "Value high": term.ci_high,
        "Exposure": term.exposures,
        "Weight fraction": term.weights,
    }
    return {
        title: np.array(cells, np.float64).ravel()
        for title, cells in cells_by_title.items()
        if cells is not None
    }


def _list_node_labels(axis: AxisView) -> list[str | float]:
    """Return the knots of `axis` and the missing-value label, or its levels and the unseen-level label."""
    return [*axis.knots, MISSING_LEVEL] if axis.knots else [*(axis.levels or ()), _UNSEEN_LABEL]


def _iter_key_nodes(
    axis: AxisView, variable: NumericVariable | CategoricalVariable
) -> Iterator[tuple[str | float | None, int]]:
    """Yield (value, table index on `axis`) for each knot or training value of `variable`.

    The last value is None, which denotes a missing value.
    """
    if isinstance(variable, NumericVariable):
        yield from ((key, node) for node, key in enumerate([*(axis.knots or ()), None]))
        return
    nodes = map_levels_to_nodes(axis, variable)
    for text, level_index in variable.get_index_by_value("category").items():
        yield text, nodes[level_index]
    yield None, nodes[variable.missing_index]

"""The choice between a column's expected format, such as a model's, and its inferred format.

The expected format applies unless the column has a value that only another format can read. The column's
format is then inferred as an upload would infer it. One format applies to the entire column.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from app.ingest.columns.converter import ColumnConverter
from app.ingest.columns.type_inference import ColumnPlan, TypeInferrer
from app.ingest.options import ReadOptions
from app.ingest.raw_table import Block
from app.ingest.values.cells import normalize_texts, read_cells
from engine.data.table import ColumnInfo, ColumnType
from engine.data.value_format import ValueFormat


@dataclass(frozen=True)
class ResolvedFormat:
    """The format in which to read a column."""

    value_format: ValueFormat
    is_ambiguous: bool = False
    """The column contradicts `value_format`, but no unambiguous format can be inferred."""


def list_alternative_formats(column_type: ColumnType, value_format: ValueFormat) -> list[ValueFormat]:
    """Return the variants of `value_format` that a column of `column_type` could have.

    There is one per decimal mark for numbers, one per date order for dates, and none for other types.
    """
    if column_type == "number":
        return [replace(value_format, decimal_mark=mark, grouped=True) for mark in (".", ",")]
    if column_type == "datetime" and not value_format.clock_only:
        return [replace(value_format, date_order=order) for order in ("dmy", "mdy")]
    return []


@dataclass(frozen=True)
class FormatResolver:
    """Chooses the formats of one table's columns."""

    expected: Mapping[str, ColumnInfo]
    iter_cells: Callable[[str], Iterable[pl.Series]]
    """Yields the chunks of a column of `expected`: text, or Float64 if it has been parsed already."""
    separator: str | None = None
    """The field separator, if the table is delimited text."""

    def has_format_conflict(self, name: str) -> bool:
        """Return whether column `name` has a value that parses only with another decimal mark or date order.

        The comparison is with the column's format in `self.expected`.
        """
        column_type, value_format = self.expected[name].type, self.expected[name].value_format
        alternatives = list_alternative_formats(column_type, value_format)
        for texts in self.iter_cells(name) if alternatives else ():
            invalid_texts = texts.filter(read_cells(texts, column_type, value_format)[1])
            if len(invalid_texts) and not all(
                read_cells(invalid_texts, column_type, alternative_format)[1].all()
                for alternative_format in alternatives
            ):
                return True
        return False

    def resolve_format(self, name: str) -> ResolvedFormat:
        """Return the expected format of column `name`, or its inferred format if a value requires that.

        If the inference is ambiguous, return the expected format with `is_ambiguous` set.
        """
        expected_format = self.expected[name].value_format
        if not self.has_format_conflict(name):
            return ResolvedFormat(expected_format)
        plan = self._inferred_plans[name]
        if plan.error is not None:
            return ResolvedFormat(expected_format, is_ambiguous=True)
        return ResolvedFormat(merge_value_formats(expected_format, plan.value_format))

    @cached_property
    def _inferred_plans(self) -> dict[str, ColumnPlan]:
        """The inferred type and format of every number and datetime column, by name.

        They are inferred together, because one column's format can resolve an ambiguity in another.
        """
        types = {
            name: column_info.type
            for name, column_info in self.expected.items()
            if column_info.type in ("number", "datetime")
        }
        converters = {name: ColumnConverter() for name in types}
        for name, converter in converters.items():
            for cells in self.iter_cells(name):
                cells = normalize_texts(cells) if cells.dtype == pl.String else cells
                block = Block(cells.to_frame(), np.arange(len(cells)))
                converter.observe_chunk(cells, block, self.expected[name].value_format.missing)
        inferrer = TypeInferrer(list(types), types, ReadOptions(), self.separator, "row")
        plans = inferrer.infer_plans(
            [column.observations.flush_pending_cells() for column in converters.values()]
        )
        return dict(zip(types, plans, strict=True))


def merge_value_formats(expected_format: ValueFormat, inferred_format: ValueFormat) -> ValueFormat:
    """Return `expected_format` with the decimal mark and date order of `inferred_format`.

    The result always accepts thousands separators.
    """
    return replace(
        expected_format,
        decimal_mark=inferred_format.decimal_mark,
        grouped=True,
        date_order=inferred_format.date_order,
    )

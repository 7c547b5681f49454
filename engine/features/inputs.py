"""A model's raw input columns, and a lightweight container for small batches."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.core.base_schema import Document
from engine.core.errors import EngineError
from engine.data.table import DEFAULT_VALUE_FORMAT, MISSING_CODE, Column, ColumnInfo, ColumnType, Table
from engine.data.value_format import ValueFormat


class Input(Document):
    """A raw column that the model reads, with its value format and training statistics."""

    name: str
    type: ColumnType
    spelling: ValueFormat = DEFAULT_VALUE_FORMAT
    minimum: float | None = None
    maximum: float | None = None
    """The training range of a number or a date."""
    typical: float | str | None = None
    """The training mean, or the mode of a categorical input. A boolean is 0 or 1."""

    def to_column_info(self) -> ColumnInfo:
        """Return the input's type and value format, without statistics."""
        return ColumnInfo(self.type, value_format=self.spelling)

    def get_expected_range(self) -> tuple[float, float]:
        """Return the (low, high) training range, extended by half its width on each side.

        For an input that is not a number or has no training range, return the range of finite floats.
        """
        max_float = sys.float_info.max
        if self.type != "number" or self.minimum is None or self.maximum is None:
            return -max_float, max_float
        margin = self.maximum / 2 - self.minimum / 2
        return max(self.minimum - margin, -max_float), min(self.maximum + margin, max_float)


@dataclass(slots=True)
class InputBatch:
    """The cell values of each input, in the order of the model's inputs.

    Text is a str, a date is seconds since 1970, and a boolean is 0 or 1. None or blank is missing.
    """

    row_count: int
    columns: Sequence[Any]


def convert_to_table(input_rows: Table | InputBatch, inputs: Sequence[Input]) -> Table:
    """Return `input_rows` as a table with the columns `inputs`.

    An `InputBatch` is converted. A `Table` is returned unchanged, or raises `missing_input` or `wrong_type`
    if a column is absent or has another type.
    """
    if isinstance(input_rows, InputBatch):
        pairs = zip(inputs, input_rows.columns, strict=True)
        return Table(
            {input_column.name: build_input_column(input_column, cells) for input_column, cells in pairs},
            input_rows.row_count,
        )
    for input_column in inputs:
        if input_column.name not in input_rows.columns:
            raise EngineError("missing_input", f"The model needs the column {input_column.name!r}.")
        if (actual_type := input_rows[input_column.name].type) != input_column.type:
            raise EngineError(
                "wrong_type", f"{input_column.name!r} must be of type {input_column.type}, not {actual_type}."
            )
    return input_rows


def build_input_column(input_column: Input, cells: Any) -> Column:
    """Convert the `cells` of an `InputBatch` to a column of the type of `input_column`."""
    if input_column.type == "category":
        code_by_level = dict.fromkeys(cells, MISSING_CODE)
        levels = [text for text in code_by_level if text and not text.isspace()]
        code_by_level |= {level: code for code, level in enumerate(levels)}
        return Column(
            "category", np.fromiter(map(code_by_level.get, cells), np.int32, len(cells)), tuple(levels)
        )
    numbers = np.ascontiguousarray(cells, dtype=np.float64)
    if input_column.type == "boolean":
        return Column("boolean", np.fmax(numbers, MISSING_CODE).astype(np.int32), input_column.spelling.words)
    return Column(input_column.type, numbers)

"""The single-row fast path. It uses Python scalars, because NumPy's call overhead dominates for one row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.features.encoder import Encoder, VariableValues
from engine.features.input_checks import get_expected_ranges
from engine.formulas.operations import DATE_PARTS, MAX_DATE, MIN_DATE, ComputeFunction


@dataclass(frozen=True, slots=True)
class RowReader:
    """Reads an encoder's variables from a one-row batch, without NumPy arrays.

    A variable is read from a cell. The cells are the inputs, followed by the `date_parts`.
    """

    date_parts: list[tuple[int, ComputeFunction]]  # the input index, and the part's extractor
    numbers: list[tuple[int, float, float]]  # the cell index, and the bounds of its expected range
    missing_indicators: list[float]
    categories: list[tuple[int, dict[Any, int]]]  # the cell index, and the level index by value

    @classmethod
    def from_encoder(cls, encoder: Encoder) -> RowReader | None:
        """Build a one-row reader for `encoder`; None if it has formulas, text, an offset or an exposure."""
        if encoder.derive or encoder.texts or encoder.offset or encoder.exposure:
            return None
        inputs = encoder.inputs
        date_part_keys = [
            (variable.column, variable.part)
            for variable in (*encoder.numbers, *encoder.categories)
            if variable.part
        ]
        index_by_key = {
            key: index
            for index, key in enumerate(
                [*((model_input.name, None) for model_input in inputs), *date_part_keys]
            )
        }
        ranges = get_expected_ranges(encoder) + [(-math.inf, math.inf)] * len(date_part_keys)
        types = [input_column.type for input_column in inputs]
        return cls(
            [(index_by_key[column, None], DATE_PARTS[date_part]) for column, date_part in date_part_keys],
            [(index := index_by_key[number.key], *ranges[index]) for number in encoder.numbers],
            [0.0 for number in encoder.numbers if number.has_missing_indicator and not encoder.is_ordinal],
            [
                (
                    index_by_key[category.key],
                    category.get_index_by_value(types[index_by_key[category.column, None]]),
                )
                for category in encoder.categories
            ],
        )

    def read_row(self, columns: Sequence[Any]) -> VariableValues | None:
        """Read the first row of `columns`. Return None if a value is missing, out of range or unseen.

        Such a row may need a warning, which only the general path produces.
        """
        if self.date_parts:
            columns = list(columns)
            for index, extract_date_part in self.date_parts:
                date = columns[index][0]
                if date is None or not MIN_DATE <= date <= MAX_DATE:
                    return None
                columns.append((float(extract_date_part(np.float64(date))),))
        numbers = []
        for index, minimum, maximum in self.numbers:
            cell = columns[index][0]
            if cell is None or not minimum <= cell <= maximum:
                return None
            numbers.append(float(cell))
        level_indices = [index_by_value.get(columns[index][0]) for index, index_by_value in self.categories]
        return (
            None if None in level_indices else VariableValues(numbers, self.missing_indicators, level_indices)
        )

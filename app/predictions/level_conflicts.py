"""Errors for a value that matches several of a category's levels by number, such as 4.1 and 4.10."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from engine.data.column_names import format_names
from engine.data.levels import format_level, parse_level_number
from engine.features.input_checks import RowIssue
from engine.features.variables import CategoricalVariable


@dataclass(frozen=True)
class LevelConflicts:
    """The levels of the input `name` that parse to the same number as another level."""

    name: str
    levels_by_number: dict[Decimal, list[str]]

    @classmethod
    def from_category(cls, category: CategoricalVariable) -> LevelConflicts | None:
        """Return the groups of `category`'s levels that are numerically equal, or None if there are none."""
        conflicting_levels = {
            level_number: levels
            for level_number, levels in category.levels_by_number.items()
            if len(levels) > 1
        }
        return cls(category.column, conflicting_levels) if conflicting_levels else None

    def iter_errors(self, cells: Sequence[Any]) -> Iterator[RowIssue]:
        """Yield an error for the `cells` that equal several levels numerically but match none by text.

        For example, "4.100" is an error with the levels "4.1" and "4.10". So is the float 4.1, because JSON
        parsing discards trailing zeros.
        """
        row_indices_by_number = defaultdict(list)
        for row_index, cell in enumerate(cells):
            if type(cell) in (str, int, float):
                text = format_level(cell)
                level_number = parse_level_number(text)
                is_fractional = type(cell) is float and not cell.is_integer()
                if level_number in self.levels_by_number and (
                    is_fractional or text not in self.levels_by_number[level_number]
                ):
                    row_indices_by_number[level_number].append(row_index)
        for level_number, row_indices in row_indices_by_number.items():
            levels = format_names(self.levels_by_number[level_number])
            detail = f"has the same number as the levels {levels}. Send one of them, as text."
            yield RowIssue("invalid_value", self.name, np.array(row_indices), detail, cells)

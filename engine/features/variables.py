"""The numeric and categorical variables that terms are built from."""

from decimal import Decimal
from functools import cached_property
from math import fsum, isclose
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from engine.core.arrays import Floats
from engine.core.base_schema import Document
from engine.data.levels import MISSING_LEVEL, POOLED_LEVEL, format_level, parse_level_number
from engine.data.table import Column, ColumnType, Table
from engine.formulas.operations import DATE_PARTS

# A numeric variable whose missing fraction exceeds this gets a missing-indicator term.
MISSING_INDICATOR_THRESHOLD = 0.01

DatePart = Literal["trend", "hour", "weekday", "month"]
# A column name and, for a datetime column, the date part.
VariableKey = tuple[str, DatePart | None]
LevelIndices = NDArray[np.int32]
Proportion = Annotated[float, Field(ge=0, le=1)]


class Variable(Document):
    """A column or, if `part` is set, one date part of it."""

    column: str
    part: DatePart | None = None

    @property
    def key(self) -> VariableKey:
        """The column name and the date part, which identify the variable."""
        return self.column, self.part

    @property
    def name(self) -> str:
        """The name used in terms, such as `price` or `hour(when)`."""
        return f"{self.part}({self.column})" if self.part else self.column

    def read_column(self, table: Table) -> Column:
        """Return the variable's values from `table`."""
        return extract_date_part(table.columns[self.column], self.part)


def extract_date_part(column: Column, date_part: DatePart | None) -> Column:
    """Return `date_part` of a datetime `column` as numbers, or `column` itself if `date_part` is None."""
    return Column("number", DATE_PARTS[date_part](column.values)) if date_part else column


class NumericVariable(Variable):
    """A numeric variable with its training statistics."""

    fill: float
    """The training mean, used to impute missing values."""
    minimum: float
    maximum: float
    missing_share: Proportion = 0.0
    alone: bool = True
    """Whether it is a main effect, and not used only in a basis or an interaction."""

    @property
    def has_missing_indicator(self) -> bool:
        """Whether the missing fraction in training exceeds the threshold for a missing-indicator term."""
        return self.missing_share > MISSING_INDICATOR_THRESHOLD

    @property
    def magnitude(self) -> float:
        """The maximum absolute training value."""
        return max(-self.minimum, self.maximum)


class CategoricalVariable(Variable):
    """A categorical variable. A row's level index points into `levels`, or is `len(levels)` if unknown."""

    levels: list[str] = Field(min_length=1)
    shares: list[Proportion]
    """The weighted proportion of the training rows in each level."""
    pooled: list[str] = []
    """The rare values merged into the pooled level."""
    generated_levels: tuple[str, str] | None = None
    """The names of the pooled level and the missing level, which no input text matches. If None, as in
    version 1 of the model file, they are `(other)` and `(missing)`, and that text matches them."""
    missing: int | None = Field(None, ge=0)
    """The level index of a missing value. If None, a missing value is treated as unknown."""
    words: tuple[str, str] | None = None
    """A boolean's labels for false and for true."""
    reference: int = Field(0, ge=0)
    whole: bool = False
    """Whether the reference level has a term too."""
    alone: bool = True
    """Whether it is a main effect, and not used only in an interaction."""

    @model_validator(mode="after")
    def _validate_levels(self) -> Self:
        """Check that `shares`, `pooled`, `reference` and `missing` are consistent with `levels`."""
        level_count = len(self.levels)
        if len(self.shares) != level_count or not isclose(fsum(self.shares), 1, rel_tol=1e-9):
            raise ValueError(f"`shares` must have one entry per level ({level_count}), and must sum to 1")
        if len({*self.levels, *self.pooled}) != level_count + len(self.pooled):
            raise ValueError("a level is listed twice in `levels` and `pooled`")
        if max(self.reference, self.missing or 0) >= level_count or (
            self.pooled and self.pooled_level not in self.levels
        ):
            raise ValueError(
                f"`reference` and `missing` must be less than the level count ({level_count}), "
                f"and `pooled` requires the level {self.pooled_level!r}"
            )
        return self

    @property
    def pooled_level(self) -> str:
        """The name of the level that merges the rare values. It is in `levels` only if there are any."""
        return self.generated_levels[0] if self.generated_levels else POOLED_LEVEL

    @property
    def missing_level(self) -> str:
        """The name of the level of missing values. It is in `levels` only if training had any."""
        return self.generated_levels[1] if self.generated_levels else MISSING_LEVEL

    @property
    def user_levels(self) -> list[str]:
        """The `levels` that are values of the column, without the pooled level and the missing level."""
        generated_levels = (self.pooled_level, self.missing_level)
        return [level for level in self.levels if level not in generated_levels]

    @property
    def missing_index(self) -> int:
        """The level index of a missing value."""
        return len(self.levels) if self.missing is None else self.missing

    def get_index_by_value(self, column_type: ColumnType) -> dict[str, int] | dict[float, int]:
        """Return the level index of each training value: keyed by text if `column_type` is `category`.

        The keys are floats for a number column, and 0.0 or 1.0 for a boolean column.
        """
        if column_type == "category":
            return self._index_by_text
        return self._index_by_boolean if column_type == "boolean" else self._index_by_number

    def compute_level_indices(self, column: Column) -> LevelIndices:
        """Return the level index of each row of `column`; `len(levels)` for an unseen value."""
        unknown_index = len(self.levels)
        if column.type == "boolean":
            index_by_code = [self._index_by_boolean.get(boolean, unknown_index) for boolean in (0.0, 1.0)]
        elif column.type == "category":
            if len(column.levels) > len(column.values):
                column = column.drop_unused_levels()
            index_by_text = self._index_by_text
            index_by_code = [
                index_by_text[text] if text in index_by_text else self._look_up_normalized_level(text)
                for text in column.levels
            ]
        else:
            numbers, indices = self._sorted_numbers
            insertion_indices = numbers.searchsorted(column.values)
            level_indices = np.where(
                numbers[insertion_indices] == column.values,
                indices[insertion_indices],
                np.int32(unknown_index),
            )
            level_indices[np.isnan(column.values)] = self.missing_index
            return level_indices
        # The missing code, -1, indexes the last entry.
        return np.array([*index_by_code, self.missing_index], np.int32).take(column.values)

    def _look_up_normalized_level(self, text: str) -> int:
        """Return the level index of `text` after normalisation by `format_level`; `len(levels)` if unseen.

        A number with no level of the same name matches the only level of equal numeric value, as 4.1 matches
        4.10. Blank text returns `missing_index`.
        """
        name = format_level(text)
        if name not in self._index_by_text and (number := parse_level_number(name)) is not None:
            matches = self.levels_by_number.get(number, [])
            name = matches[0] if len(matches) == 1 else name
        return self._index_by_text.get(name, len(self.levels)) if name else self.missing_index

    @cached_property
    def levels_by_number(self) -> dict[Decimal, list[str]]:
        """The levels and pooled values that are numbers, by number: 4.1 and 4.10 share an entry."""
        names_by_number: dict[Decimal, list[str]] = {}
        for name in (*self.levels, *self.pooled):
            if (number := parse_level_number(name)) is not None:
                names_by_number.setdefault(number, []).append(name)
        return names_by_number

    @cached_property
    def _index_by_text(self) -> dict[str, int]:
        """Level indices by name. Pooled values map to the index of the pooled level."""
        indices = {level: index for index, level in enumerate(self.levels)}
        indices |= dict.fromkeys(self.pooled, indices.get(self.pooled_level, 0))
        for level in self.generated_levels or ():
            indices.pop(level, None)
        return indices

    @cached_property
    def _index_by_boolean(self) -> dict[float, int]:
        """Level indices by boolean value, 0.0 or 1.0."""
        pairs = zip((0.0, 1.0), self.words or (), strict=True)
        return {boolean: self._index_by_text[word] for boolean, word in pairs if word in self._index_by_text}

    @cached_property
    def _index_by_number(self) -> dict[float, int]:
        """Level indices by numeric value, for a numeric column treated as categorical."""
        entries = self._index_by_text.items()
        return {float(name): index for name, index in entries if name not in (MISSING_LEVEL, POOLED_LEVEL)}

    @cached_property
    def _sorted_numbers(self) -> tuple[Floats, LevelIndices]:
        """The sorted numeric levels and their indices. A final NaN keeps `searchsorted` in bounds."""
        numbers = sorted(self._index_by_number)
        indices = [self._index_by_number[number] for number in numbers]
        return np.array([*numbers, np.nan]), np.array([*indices, 0], np.int32)

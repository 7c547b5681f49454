"""In-memory tables of named NumPy columns, and their schemas."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from engine.core.arrays import Floats, Integers, Mask, RowSelector
from engine.data.value_format import ValueFormat
from engine.data.words import is_prose

# `ColumnInfo.distinct_count` is exact up to this value, and may be a lower bound above it.
MAX_EXACT_DISTINCT = 1_000

ColumnType = Literal["number", "category", "boolean", "datetime"]
MISSING_CODE = -1
DEFAULT_VALUE_FORMAT = ValueFormat()


@dataclass(frozen=True)
class Column:
    """One column's values.

    A number is a float64, and a datetime a float64 of seconds since 1970; NaN is missing.
    A category is an int32 index into `levels`; -1 is missing. Levels are unordered, may be unused,
    and may differ between shards. A boolean is coded like a category whose two levels are the source
    file's labels for false and for true, in that order.
    """

    type: ColumnType
    values: NDArray[Any]
    levels: tuple[str, ...] = ()

    @classmethod
    def from_values(cls, values: ArrayLike) -> Column:
        """Build a column from numbers, booleans, `datetime64` values, or strings (None is missing)."""
        array = np.asarray(values)
        if array.dtype.kind == "b":
            return cls("boolean", array.astype(np.int32), ("false", "true"))
        if array.dtype.kind == "M":
            return cls("datetime", (array - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
        if array.dtype.kind in "iuf":
            return cls("number", np.ascontiguousarray(array, dtype=np.float64))
        cells = array.tolist()
        levels = tuple(sorted(set(cells) - {None}))
        code_by_level = {level: code for code, level in enumerate(levels)} | {None: MISSING_CODE}
        return cls("category", np.array([code_by_level[cell] for cell in cells], dtype=np.int32), levels)

    @property
    def is_coded(self) -> bool:
        """Whether `values` are integer codes into `levels`."""
        return self.type in ("category", "boolean")

    def is_missing(self) -> Mask:
        """Return a mask of the rows whose value is missing."""
        mask: Mask = self.values == MISSING_CODE if self.is_coded else np.isnan(self.values)
        return mask

    def is_prose(self) -> bool:
        """Return whether this is a category column whose values are natural-language sentences."""
        return self.type == "category" and is_prose(self.levels, int(np.count_nonzero(~self.is_missing())))

    def to_floats(self) -> Floats:
        """Return the values as float64, with NaN for missing. Codes are cast, so a boolean is 0 or 1."""
        return np.where(self.is_missing(), np.nan, self.values) if self.is_coded else self.values

    def take_rows(self, row_selector: RowSelector) -> Column:
        """Return a column of the rows that `row_selector` selects, with the same levels."""
        return Column(self.type, self.values[row_selector], self.levels)

    def drop_unused_levels(self) -> Column:
        """Recode a category to only the levels that occur. Other types are returned unchanged."""
        if self.type != "category":
            return self
        used_codes = np.unique(self.values[self.values != MISSING_CODE])
        codes = np.where(self.is_missing(), MISSING_CODE, np.searchsorted(used_codes, self.values)).astype(
            np.int32
        )
        return Column(self.type, codes, tuple(self.levels[code] for code in used_codes.tolist()))


@dataclass(frozen=True)
class ColumnInfo:
    """A column's type, statistics and value format. A statistic is None if it has not been computed."""

    type: ColumnType
    missing_count: int | None = None
    distinct_count: int | None = None
    minimum: float | None = None
    maximum: float | None = None
    value_format: ValueFormat = DEFAULT_VALUE_FORMAT
    code_texts: tuple[str, ...] = ()
    """For a number column that is fitted as a category: names, such as 4.10, for its levels."""
    is_prose: bool | None = None
    mean_text_bytes: float | None = None
    """For a category with many levels: the mean UTF-8 length of a value, estimated from some of the rows."""


@dataclass(frozen=True)
class Schema:
    """The row count and column metadata: enough to validate a spec without reading the data."""

    row_count: int
    columns: Mapping[str, ColumnInfo]

    def estimate_bytes(self, names: Iterable[str]) -> int:
        """Return the bytes that the columns `names` occupy in a `Table`: 4 per code and 8 per number."""
        return self.row_count * sum(
            4 if self.columns[name].type in ("category", "boolean") else 8 for name in names
        )

    def estimate_text_bytes(self, names: Iterable[str]) -> float:
        """Return the total bytes of the values in the columns `names` that have a `mean_text_bytes`."""
        column_infos = (self.columns[name] for name in names)
        return sum(
            (column_info.mean_text_bytes or 0) * (self.row_count - (column_info.missing_count or 0))
            for column_info in column_infos
        )


@dataclass(frozen=True)
class Table:
    """Named columns of equal length."""

    columns: Mapping[str, Column]
    row_count: int

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, ArrayLike]) -> Table:
        """Build a table from arrays by column name, inferring types with `Column.from_values`."""
        columns = {name: Column.from_values(values) for name, values in arrays.items()}
        return cls(columns, len(next(iter(columns.values())).values))

    def __getitem__(self, name: str) -> Column:
        """Return the column `name`. Raise `KeyError` if there is none."""
        return self.columns[name]

    def get_schema(self) -> Schema:
        """Return the row count and the column types.

        Of the column statistics, only `is_prose` is computed.
        """
        return Schema(
            self.row_count,
            {
                name: ColumnInfo(column.type, is_prose=column.is_prose())
                for name, column in self.columns.items()
            },
        )

    def take_rows(self, row_selector: RowSelector) -> Table:
        """Return a table of the rows that `row_selector` (indices, a mask or a slice) selects."""
        columns = {name: column.take_rows(row_selector) for name, column in self.columns.items()}
        return Table(columns, len(np.broadcast_to(False, self.row_count)[row_selector]))

    def with_columns(self, new_columns: Mapping[str, Column]) -> Table:
        """Return a table with `new_columns` added, replacing any of the same name."""
        return replace(self, columns={**self.columns, **new_columns})


def factorize_values(values: NDArray[Any]) -> tuple[list[Any], Integers]:
    """Return the distinct `values` in ascending order, and each row's index into them."""
    distinct_values = np.unique(values)
    if len(distinct_values) == 2:  # a binary search would mispredict its branch on half the rows
        return distinct_values.tolist(), (values != distinct_values[0]).view(np.int8)
    return distinct_values.tolist(), distinct_values.searchsorted(values)


def concatenate_columns(chunks: Sequence[Column]) -> Column:
    """Concatenate the `chunks` of one column, recoding to the union of their levels if they differ."""
    first_chunk = chunks[0]
    if all(chunk.levels == first_chunk.levels for chunk in chunks):
        return Column(
            first_chunk.type, np.concatenate([chunk.values for chunk in chunks]), first_chunk.levels
        )
    return recode_columns(chunks, tuple(dict.fromkeys(level for chunk in chunks for level in chunk.levels)))


def recode_columns(chunks: Sequence[Column], levels: Sequence[str]) -> Column:
    """Concatenate coded `chunks`, recoded to `levels`, which must include every chunk's levels."""
    code_by_level = {level: code for code, level in enumerate(levels)}
    codes = [
        np.array([*map(code_by_level.get, chunk.levels), MISSING_CODE], chunk.values.dtype)[chunk.values]
        for chunk in chunks
    ]
    return Column(chunks[0].type, np.concatenate(codes), tuple(levels))

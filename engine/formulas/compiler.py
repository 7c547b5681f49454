"""Compilation of typed formula trees to stack programs over NumPy arrays."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

import numpy as np

from engine.core.arrays import Floats, Mask
from engine.data.column_names import NameMatcher
from engine.data.levels import format_level
from engine.data.table import MISSING_CODE, Column, ColumnInfo, ColumnType
from engine.formulas.operations import OPERATIONS
from engine.formulas.parser import parse_formula
from engine.formulas.type_checker import Node, check_types

# A function and the number of stack values that it replaces with its result. With 0, it takes the columns.
# The result is a Column for text, and floats for every other type. A constant is a scalar.
Instruction = tuple[Callable[..., Any], int]


@dataclass(frozen=True)
class Formula:
    """A type-checked formula, with the columns that it reads as `dependencies`."""

    text: str
    root: Node = field(compare=False, repr=False)  # both would recurse
    dependencies: Mapping[str, ColumnInfo]

    @classmethod
    def from_text(
        cls, text: str, columns: Mapping[str, ColumnInfo], location: str = "The formula"
    ) -> Formula:
        """Parse `text` and type-check it against `columns`. `location` prefixes error messages."""
        return cls.from_tree(
            text, check_types(parse_formula(text, location), columns, NameMatcher(columns), location), columns
        )

    @classmethod
    def from_tree(cls, text: str, root: Node, columns: Mapping[str, ColumnInfo]) -> Formula:
        """Build the formula of `text` from its type-checked tree `root`, with the `columns` that it reads."""
        names = (node.value for node in root.list_post_order() if node.op == "column")
        return cls(text, root, {name: columns[name] for name in names})

    @property
    def type(self) -> ColumnType:
        """The column type of the formula's result."""
        return self.root.type

    def evaluate_rows(self, columns: Mapping[str, Column], row_count: int) -> Column:
        """Evaluate the formula on `columns`, and return a column of `row_count` values."""
        stack: list[Any] = []
        with np.errstate(all="ignore"):
            for operation, argument_count in self._instructions:
                if argument_count:
                    stack[-argument_count:] = [operation(*stack[-argument_count:])]
                else:
                    stack.append(operation(columns))
        (formula_values,) = stack
        if self.type == "category":
            return Column(
                "category",
                _broadcast_to_rows(formula_values.values, row_count, np.int32),
                formula_values.levels,
            )
        if self.type == "boolean":
            codes = np.fmax(formula_values, MISSING_CODE)
            return Column("boolean", _broadcast_to_rows(codes, row_count, np.int32), ("false", "true"))
        return Column(self.type, _broadcast_to_rows(formula_values, row_count, np.float64))

    def find_failed_rows(self, result: Column, columns: Mapping[str, Column]) -> Mask:
        """Return a mask of the rows where the formula's `result` is missing but no input in `columns` is."""
        is_failed = result.is_missing()
        if is_failed.any():
            for name in self.dependencies:
                is_failed &= ~columns[name].is_missing()
        return is_failed

    @cached_property
    def _instructions(self) -> list[Instruction]:
        """The formula as a stack program: a (function, argument count) pair per node, in post-order."""
        return [(_compile_node(node), len(node.arguments)) for node in self.root.list_post_order()]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the text, to be recompiled on load, because closures can't be pickled."""
        return Formula.from_text, (self.text, self.dependencies)


def _broadcast_to_rows(values: Any, row_count: int, dtype: type[np.generic]) -> Any:
    """Return `values` as a contiguous `dtype` array, repeating a scalar `row_count` times."""
    return np.ascontiguousarray(values, dtype) if np.ndim(values) else np.full(row_count, values, dtype)


def _compile_node(node: Node) -> Callable[..., Any]:
    """Compile `node` to a function of its evaluated arguments or, for a leaf, of the columns."""
    if node.op == "column":
        name = node.value
        if node.type == "category":
            return lambda columns: columns[name]
        return lambda columns: columns[name].to_floats()
    if node.op == "constant":
        constant = _compile_constant(node)
        return lambda columns: constant
    return _compile_operation(node)


def _compile_constant(node: Node) -> Any:
    """Return the value of a constant `node`: a float64, or a scalar `Column` for text."""
    if node.type != "category":
        return np.float64(np.nan if node.value is None else node.value)
    if node.value is None:
        return Column("category", np.array(MISSING_CODE))
    return Column("category", np.array(0), (node.value,))


def _compile_operation(node: Node) -> Callable[..., Any]:
    """Return the function that applies the operation of `node` to its evaluated arguments."""
    is_text = node.arguments[-1].type == "category"
    if node.op == "cut":
        edges, labels = np.array(node.value[0]), node.value[1]
        return lambda x: Column(
            "category", np.where(np.isnan(x), MISSING_CODE, edges.searchsorted(x)), labels
        )
    if node.op == "in" and is_text:
        members = frozenset(node.value)
        return lambda text: _map_levels(
            text, [format_level(level) in members for level in text.levels], np.nan
        )
    if node.op == "in":
        choices = np.sort([*node.value, np.inf])
        return lambda x: (choices.take(choices.searchsorted(x), mode="clip") == x) + x * 0
    return _TEXT_OPERATIONS[node.op] if is_text else OPERATIONS[node.op].compute


def _map_levels(text_column: Column, level_values: list[Any], missing_value: float) -> Any:
    """Map each row of `text_column` to its level's entry in `level_values`; `missing_value` if missing."""
    return np.array([*level_values, missing_value])[text_column.values]


def _unify_levels(*text_columns: Column) -> tuple[list[Any], tuple[str, ...]]:
    """Recode `text_columns` to shared canonical levels. Return each column's codes, and the levels."""
    code_by_level: dict[str, int] = {}
    codes = [
        _map_levels(
            text_column,
            [
                code_by_level.setdefault(format_level(level), len(code_by_level))
                for level in text_column.levels
            ],
            MISSING_CODE,
        )
        for text_column in text_columns
    ]
    return codes, tuple(code_by_level)


def _compare_text_columns(left_column: Column, right_column: Column) -> Any:
    """Return 1 where two text columns are equal, 0 where they differ, and NaN where either is missing."""
    (left_codes, right_codes), _ = _unify_levels(left_column, right_column)
    return np.where(np.minimum(left_codes, right_codes) == MISSING_CODE, np.nan, left_codes == right_codes)


def _select_text(condition: Floats, true_column: Column, false_column: Column) -> Column:
    """Return `true_column` where `condition` is 1, `false_column` where it is 0, and missing otherwise."""
    (true_codes, false_codes), levels = _unify_levels(true_column, false_column)
    codes = np.where(condition == 1, true_codes, np.where(condition == 0, false_codes, MISSING_CODE))
    return Column("category", codes, levels)


def _coalesce_text(*text_columns: Column) -> Column:
    """Return each row's first non-missing value among `text_columns`."""
    codes, levels = _unify_levels(*text_columns)
    return Column("category", reduce(lambda a, b: np.where(a == MISSING_CODE, b, a), codes), levels)


_TEXT_OPERATIONS: dict[str, Callable[..., Any]] = {
    "same_level": _compare_text_columns,
    "where": _select_text,
    "coalesce": _coalesce_text,
    "is_missing": lambda text: text.is_missing() + 0.0,
}

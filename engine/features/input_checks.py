"""Per-row warnings and errors about prediction inputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.core.arrays import Floats, Integers, Mask
from engine.core.number_format import format_distinct_values, format_significant_digits
from engine.data.table import Table
from engine.features.encoder import Encoder, VariableValues
from engine.features.offsets import compute_column_offsets


@dataclass(frozen=True)
class RowIssue:
    """An error or warning that applies to some rows of one column."""

    code: str
    column: str | None
    row_indices: Integers  # ascending
    detail: str
    cells: Any = None  # the column's submitted values by row index, if messages quote the value


def build_row_issues(code: str, column: str | None, row_mask: Mask, detail: str) -> list[RowIssue]:
    """Return a `RowIssue` of `code`, `column` and `detail` for the rows in `row_mask`; [] if none is set."""
    return [RowIssue(code, column, np.flatnonzero(row_mask), detail)] if np.count_nonzero(row_mask) else []


def get_expected_ranges(encoder: Encoder) -> list[tuple[float, float]]:
    """Return, for each input of `encoder`, the (low, high) bounds beyond which a value is `out_of_range`.

    An input used only as an offset or exposure is unbounded.
    """
    feature_sources = encoder.derivations.find_dependencies(
        variable.column for variable in (*encoder.numbers, *encoder.categories)
    )
    return [
        input_column.get_expected_range() if input_column.name in feature_sources else (-np.inf, np.inf)
        for input_column in encoder.inputs
    ]


def find_offset_sources(encoder: Encoder) -> set[str]:
    """Return the offset and exposure columns and the columns they derive from, which are never imputed."""
    return set(encoder.derivations.find_dependencies(filter(None, (encoder.offset, encoder.exposure))))


def collect_warnings(
    encoder: Encoder, ranges: list[tuple[float, float]], table: Table, values: VariableValues
) -> list[RowIssue]:
    """Return the warnings for `table`: missing or out-of-range inputs, formula failures and unseen values.

    `ranges` is from `get_expected_ranges`, and `values` from `encoder.read_variables(table)`.
    """
    return [
        *_iter_input_warnings(encoder, ranges, table),
        *_iter_formula_warnings(encoder, table),
        *_iter_level_warnings(encoder, table, values),
        *_iter_text_warnings(encoder, table, values),
    ]


def compute_row_offsets(encoder: Encoder, table: Table) -> tuple[dict[str, Floats], list[RowIssue]]:
    """Return the offset and log exposure by column, and errors for rows where they are missing or invalid."""
    errors = []
    for role, name in (("offset", encoder.offset), ("exposure", encoder.exposure)):
        if name is None:
            continue
        values = table[name].to_floats()
        errors += build_row_issues(
            "missing_value", name, np.isnan(values), f"The {role} is missing, and is never imputed."
        )
        if role == "exposure":
            errors += build_row_issues(
                "invalid_exposure", name, values <= 0, "The exposure must be positive."
            )
    return compute_column_offsets(
        encoder.offset, encoder.exposure, lambda name: table[name].to_floats()
    ), errors


def _iter_input_warnings(
    encoder: Encoder, ranges: list[tuple[float, float]], table: Table
) -> Iterator[RowIssue]:
    """Yield warnings for `table`: `imputed` for missing inputs, `out_of_range` if outside `ranges`."""
    for input_column, (minimum, maximum) in zip(encoder.inputs, ranges, strict=True):
        column = table[input_column.name]
        if (
            not column.is_coded
            and np.count_nonzero((column.values >= minimum) & (column.values <= maximum)) == table.row_count
        ):
            continue
        yield from build_row_issues(
            "imputed", input_column.name, column.is_missing(), "The value is missing."
        )
        if (
            input_column.type == "number"
            and input_column.minimum is not None
            and input_column.maximum is not None
        ):
            bounds = format_distinct_values(
                [input_column.minimum, input_column.maximum], format_significant_digits, 6, 15
            )
            detail = f"The value is far outside the training range, {' to '.join(bounds)}."
            yield from build_row_issues(
                "out_of_range",
                input_column.name,
                (column.values < minimum) | (column.values > maximum),
                detail,
            )


def _iter_formula_warnings(encoder: Encoder, table: Table) -> Iterator[RowIssue]:
    """Yield an `imputed` warning for the rows of `table` where a formula of `encoder` fails.

    A formula fails where its result is missing although its inputs are present.
    """
    for name, formula in encoder.derivations.formulas.items():
        yield from build_row_issues(
            "imputed",
            name,
            formula.find_failed_rows(table[name], table.columns),
            "The formula has no finite result.",
        )


def _iter_text_warnings(encoder: Encoder, table: Table, values: VariableValues) -> Iterator[RowIssue]:
    """Yield `unseen_category` for the non-missing texts in `table` that have no terms in `values`."""
    for text, terms in zip(encoder.texts, values.texts, strict=True):
        is_unseen = (np.diff(terms.row_starts) == 0) & ~table[text.column].is_missing()
        detail = "No word of this text is in the model's vocabulary."
        yield from build_row_issues("unseen_category", text.column, is_unseen, detail)


def _iter_level_warnings(encoder: Encoder, table: Table, values: VariableValues) -> Iterator[RowIssue]:
    """Yield `unseen_category`, once per column, for non-missing levels absent from the training data.

    `values` has the level indices that `encoder` read from `table`.
    """
    unseen_mask_by_column: dict[str, Mask] = {}
    for category, level_indices in zip(encoder.categories, values.level_indices, strict=True):
        is_unseen = level_indices == len(category.levels)
        if np.count_nonzero(is_unseen):
            unseen_mask_by_column[category.column] = (
                unseen_mask_by_column.get(category.column, False) | is_unseen
            )
    for name, is_unseen in unseen_mask_by_column.items():
        value_kind = "hour, weekday or month" if table[name].type == "datetime" else "level"
        yield from build_row_issues(
            "unseen_category",
            name,
            is_unseen & ~table[name].is_missing(),
            f"This {value_kind} did not occur in the training data.",
        )

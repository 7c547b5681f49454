"""Conversion of one input's cells, JSON values or text, to the model's input type."""

import math
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from types import NoneType
from typing import Any, Literal

import numpy as np
import polars as pl

from app.datasets import loader
from app.ingest.columns.format_resolution import FormatResolver, ResolvedFormat, list_alternative_formats
from app.ingest.columns.type_inference import is_invalid_count_tolerated
from app.ingest.values import numbers
from app.ingest.values.cells import (
    convert_texts,
    normalize_texts,
    parse_missing_numbers,
    read_cell,
    read_cells,
)
from app.predictions.encoded_cells import EncodedCells
from engine.core.arrays import Floats
from engine.data.levels import format_level
from engine.data.table import Column
from engine.data.value_tokens import normalize_unicode
from engine.features.input_checks import RowIssue, build_row_issues
from engine.features.inputs import Input, build_input_column

# The handling of text that parses in no number or datetime format: an error, a missing value, or a missing
# value if the count of such cells is within the upload's tolerance.
InvalidTextPolicy = Literal["error", "missing", "limited"]

# Up to this many distinct strings are parsed individually, which avoids polars' per-call overhead.
_MAX_SCALAR_PARSES = 100
_INVALID_VALUE_DETAILS = {
    "number": "is not a number.",
    "category": "is not a level: send text or a number.",
    "boolean": "is neither true nor false.",
    "datetime": "is not a date in the training file's format, or like 2024-01-31 09:30.",
}
_AMBIGUITY_DETAILS = {
    "number": (
        "is ambiguous: its column may have a decimal point (1,234 is 1234) or a decimal comma (1,234 is "
        "1.234), and the column's values don't determine one. Write numbers as in the training file."
    ),
    "datetime": (
        "is ambiguous: its column may be day first (01/02 is 1 February) or month first "
        "(01/02 is 2 January), and the column's values don't determine one. Write dates like 2024-01-31."
    ),
}
_INVALID = object()
_SCALAR_TYPES = frozenset({str, float, int, bool, NoneType})
_NUMBER_TYPES = frozenset({float, int})


@dataclass(frozen=True)
class TextReading:
    """A column of text read in one format. `values` has the storage dtype, and null for every failed cell."""

    model_input: Input
    texts: pl.Series
    values: pl.Series
    is_unparsable: pl.Series
    """The mask of cells that are invalid in every format."""
    errors: Sequence[RowIssue] = ()
    """The other failed cells: ambiguous ones, and numbers in another unit."""

    def collect_errors(self, invalid_text_policy: InvalidTextPolicy) -> list[RowIssue]:
        """Return `errors`, plus an error for the unparsable cells unless they are treated as missing.

        They are missing if `invalid_text_policy` is "missing", or if it is "limited" and their count is
        within the tolerance of an upload.
        """
        if invalid_text_policy == "missing" or not self.is_unparsable.any():
            return [*self.errors]
        column_type, valid_count = self.model_input.type, self.values.count()
        if invalid_text_policy == "limited" and column_type != "boolean":
            invalid_texts = self.texts.filter(self.is_unparsable).str.strip_chars()
            if column_type == "number" and valid_count:  # an upload parses all infinities as missing
                invalid_texts = invalid_texts.filter(~invalid_texts.str.contains(numbers.INFINITY_PATTERN))
            if is_invalid_count_tolerated(valid_count, len(invalid_texts)):
                return [*self.errors]
        detail = _INVALID_VALUE_DETAILS[column_type]
        return [*self.errors, *_build_cell_errors(self.model_input, self.texts, self.is_unparsable, detail)]


def read_texts(model_input: Input, texts: pl.Series, resolved_format: ResolvedFormat) -> TextReading:
    """Parse `texts` as `model_input`'s type in `resolved_format`, and return the values and failed cells.

    A cell fails if it is ambiguous, has a different unit, or is valid in no format.
    """
    column_type = model_input.type
    values, is_invalid = read_cells(texts, column_type, resolved_format.value_format)
    if not (resolved_format.is_ambiguous or is_invalid.any()):
        return TextReading(model_input, texts, values, is_invalid)
    if _is_indicator_input(model_input):
        booleans = read_cells(texts, "boolean", resolved_format.value_format)[0].cast(pl.Float64)
        values, is_invalid = booleans.zip_with(is_invalid, values), is_invalid & booleans.is_null()
    if not (alternative_formats := list_alternative_formats(column_type, resolved_format.value_format)):
        return TextReading(model_input, texts, values, is_invalid)
    normalized_texts = normalize_texts(texts)
    first_format_values, second_format_values = (
        convert_texts(normalized_texts, column_type, value_format) for value_format in alternative_formats
    )
    is_error = is_invalid & (first_format_values.is_not_null() | second_format_values.is_not_null())
    if resolved_format.is_ambiguous:
        is_error |= (first_format_values != second_format_values).fill_null(False) & values.is_not_null()
        detail = _AMBIGUITY_DETAILS[column_type]
    else:
        is_error &= numbers.extract_units(normalized_texts).is_not_null()
        detail = describe_unit_conflict(model_input)
    errors = _build_cell_errors(model_input, texts, is_error, detail)
    return TextReading(
        model_input, texts, numbers.apply_mask(values, ~is_error), is_invalid & ~is_error, errors
    )


def resolve_and_read_texts(model_input: Input, texts: pl.Series, resolver: FormatResolver) -> TextReading:
    """Parse `texts` in the format of `model_input` or, if any cell fails, in the one `resolver` infers."""
    expected_format = ResolvedFormat(model_input.spelling)
    parse_result = read_texts(model_input, texts, expected_format)
    if parse_result.errors or parse_result.is_unparsable.any():
        resolved_format = resolver.resolve_format(model_input.name)
        return (
            parse_result
            if resolved_format == expected_format
            else read_texts(model_input, texts, resolved_format)
        )
    return parse_result


def parse_category_texts(model_input: Input, texts: pl.Series) -> Column:
    """Parse `texts` into a column of the category `model_input`, for which every text is valid."""
    cells = EncodedCells.from_texts(texts)
    levels = [read_cell(text or "", "category", model_input.spelling) for text in cells.distinct_cells]
    return build_input_column(model_input, levels).take_rows(cells.codes)


def describe_unit_conflict(model_input: Input) -> str:
    """Return the error detail for a number whose unit differs from that of `model_input`."""
    if unit := model_input.spelling.unit:
        return f"has another unit than the training file, whose numbers were in {unit}."
    return "has a percent sign, which the training file didn't have, so 30% may mean 30 or 0.3."


def _build_cell_errors(model_input: Input, texts: pl.Series, mask: pl.Series, detail: str) -> list[RowIssue]:
    """Return an `invalid_value` error that quotes `texts` for the rows in `mask`, if there are any."""
    issues = build_row_issues("invalid_value", model_input.name, mask.to_numpy(), detail)
    return [replace(issue, cells=texts) for issue in issues]


def _is_indicator_input(model_input: Input) -> bool:
    """Return whether `model_input` is a number that ranged from 0 to 1, and so also accepts booleans."""
    return model_input.type == "number" and (model_input.minimum, model_input.maximum) == (0, 1)


def get_native_types(model_input: Input) -> frozenset[type]:
    """Return the Python types of the JSON cells that `model_input` accepts without parsing."""
    if model_input.spelling.missing:
        return frozenset()
    native_types = {"number": _NUMBER_TYPES, "category": frozenset({str}), "boolean": frozenset({bool})}
    return native_types.get(model_input.type, frozenset())


def select_strings(cells: Sequence[Any]) -> pl.Series:
    """Return the strings among the JSON `cells` as a series, with null for every other cell."""
    return pl.Series([cell if type(cell) is str else None for cell in cells], dtype=pl.String)


def parse_json_cells(
    model_input: Input,
    cells: Sequence[Any],
    row_issues: list[RowIssue],
    get_resolver: Callable[[], FormatResolver],
    invalid_text_policy: InvalidTextPolicy,
) -> Sequence[Any] | Floats:
    """Parse the JSON `cells` of `model_input` into an `InputBatch` column.

    Invalid cells become missing and are appended to `row_issues`, subject to `invalid_text_policy` (see
    `collect_errors`). `get_resolver` returns the request's format resolver, and is called only if needed.
    """
    cell_types = set(map(type, cells))
    if cell_types - {NoneType} <= get_native_types(model_input):
        if model_input.type == "category":
            return (
                cells
                if "".join(filter(None, cells)).isascii()
                else [cell and normalize_unicode(cell) for cell in cells]
            )
        cells_with_nan = (
            [math.nan if cell is None else cell for cell in cells] if NoneType in cell_types else cells
        )
        with suppress(struct.error):  # an integer too large for a float
            floats = np.frombuffer(struct.pack(f"{len(cells)}d", *cells_with_nan))  # faster than np.array
            if not np.count_nonzero(np.isinf(floats)):  # only tensor requests can contain infinity
                return floats
    elif (
        cell_types == {str}
        and model_input.type == "number"
        and model_input.spelling.has_standard_number_syntax
        and all(map(numbers.CANONICAL_NUMBER.fullmatch, cells))
    ):
        return np.fromiter(map(float, cells), np.float64, len(cells))

    values: list[Any]
    if (
        values_by_text := parse_texts_individually(model_input, {cell for cell in cells if type(cell) is str})
    ) is not None:
        values = [values_by_text[cell] if type(cell) is str else None for cell in cells]
    else:
        parse_result = resolve_and_read_texts(model_input, select_strings(cells), get_resolver())
        row_issues += parse_result.collect_errors(invalid_text_policy)
        values = (
            loader.convert_to_column(parse_result.values, model_input.to_column_info()).to_floats().tolist()
        )
    if cell_types <= {str, NoneType}:
        return values
    invalid_row_indices = []
    values_by_key: dict[tuple[type, Any], object] = {}
    for row_index, cell in enumerate(cells):
        if type(cell) is not str:
            key = type(cell), cell if type(cell) in _SCALAR_TYPES else None  # with the type, since True == 1
            if key not in values_by_key:
                values_by_key[key] = _parse_non_string_cell(model_input, *key)
            if (value := values_by_key[key]) is _INVALID:
                invalid_row_indices.append(row_index)
            else:
                values[row_index] = value
    if invalid_row_indices:
        detail = _INVALID_VALUE_DETAILS[model_input.type]
        row_issues.append(
            RowIssue("invalid_value", model_input.name, np.array(invalid_row_indices), detail, cells)
        )
    return values


def parse_texts_individually(model_input: Input, texts: set[str]) -> dict[str, Any] | None:
    """Map each of a column's distinct `texts` to its value for `model_input`, without polars.

    Return None if one fails to parse, or if a non-category has more than `_MAX_SCALAR_PARSES` texts. The
    caller then uses `resolve_and_read_texts`.
    """
    column_type, value_format = model_input.type, model_input.spelling
    if len(texts) > _MAX_SCALAR_PARSES and column_type != "category":
        return None
    with suppress(ValueError):
        return {text: read_cell(text, column_type, value_format) for text in texts}
    if column_type == "number":
        with suppress(ValueError):
            decimal_mark = value_format.decimal_mark
            alternative_format = replace(
                value_format, decimal_mark=numbers.GROUP_SEPARATORS[decimal_mark], grouped=True
            )
            values = {text: read_cell(text, column_type, alternative_format) for text in texts}
            # All texts parse with the alternative decimal mark. Use it if some number requires it.
            if any(
                values[text] is not None and numbers.parse_number(text.strip(), decimal_mark) is None
                for text in texts
                if text.isascii()
            ):
                return values
    return None


def _parse_non_string_cell(model_input: Input, cell_type: type, cell: Any) -> object:
    """Convert the non-string JSON `cell` of `cell_type` to `model_input`'s type.

    Return None for a missing value, and `_INVALID` if it can't be converted.
    """
    column_type, value_format = model_input.type, model_input.spelling
    if cell_type not in _SCALAR_TYPES:
        return _INVALID
    if cell is None or cell != cell:
        return None
    if column_type == "number" and cell_type is bool:
        return float(cell) if _is_indicator_input(model_input) else _INVALID
    if column_type == "number":
        with suppress(OverflowError):
            if math.isfinite(cell):
                is_sentinel = value_format.missing and cell in parse_missing_numbers(value_format)
                return None if is_sentinel else float(cell)
        return _INVALID
    text = format_level(cell)
    if column_type == "datetime" and cell_type is not bool and len(text) == len("20240131"):
        text = f"{text[:4]}-{text[4:6]}-{text[6:]}"
    try:
        return read_cell(text, column_type, value_format)
    except ValueError:
        return _INVALID

"""Reading of a large request's columns from arrays, with the same results as from lists of JSON cells."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from app.datasets import loader
from app.ingest.columns.format_resolution import FormatResolver
from app.ingest.values.cells import parse_missing_numbers
from app.predictions.encoded_cells import EncodedCells
from app.predictions.input_reader import InputReader, ParsedInputs
from app.predictions.input_values import parse_json_cells
from engine.core.arrays import Floats
from engine.data.table import Column, Table
from engine.features.input_checks import RowIssue
from engine.features.inputs import Input, build_input_column, convert_to_table

# An array has a number input's values, which are finite or NaN. A series has a datetime input's local times.
ArrayColumn = Floats | pl.Series | EncodedCells | list[Any]


def read_array_columns(
    reader: InputReader, columns: Mapping[str, ArrayColumn], row_count: int
) -> ParsedInputs:
    """Parse `columns` of `row_count` rows, keyed by input name, into model inputs and their row issues.

    A column may be an array or a series only if its name is in `reader.independent_inputs`.
    """
    parsed_columns: dict[str, Column] = {}
    cell_lists: dict[str, Sequence[Any]] = {}
    for name, array_column in columns.items():
        model_input = reader.independent_inputs.get(name)
        if model_input and (column := _parse_column(model_input, array_column)):
            parsed_columns[name] = column
        elif isinstance(array_column, EncodedCells):
            cell_lists[name] = array_column.expand_to_rows()
        else:
            assert isinstance(array_column, list)
            cell_lists[name] = array_column
    if len(parsed_columns) == len(reader.names):
        return Table(parsed_columns, row_count), ()
    # Parsed inputs are passed without cells, so they are neither parsed again nor reported as absent.
    input_batch, row_issues = reader.read_columns(dict.fromkeys(parsed_columns, ()) | cell_lists, row_count)
    return convert_to_table(input_batch, reader.inputs).with_columns(parsed_columns), row_issues


def _parse_column(model_input: Input, values: ArrayColumn) -> Column | None:
    """Convert `values` to a column of `model_input`, parsing each distinct cell once.

    Return None if a cell is invalid, because errors need row indices, and for the text of a number or a
    datetime, whose format may depend on other columns.
    """
    if isinstance(values, pl.Series):
        return loader.convert_to_column(values, model_input.to_column_info())
    if isinstance(values, list) and model_input.type == "number":
        numbers = _convert_finite_numbers(values)
        return None if numbers is None else _parse_column(model_input, numbers)
    if isinstance(values, np.ndarray):
        if model_input.spelling.missing:
            is_missing = np.isin(values, list(parse_missing_numbers(model_input.spelling)))
            return Column("number", np.where(is_missing, np.nan, values))
        return Column("number", values)
    if model_input.type not in ("category", "boolean"):
        return None
    encoded_cells = EncodedCells.from_cells(values) if isinstance(values, list) else values
    if encoded_cells is None:
        return None
    row_issues: list[RowIssue] = []
    distinct_values = parse_json_cells(
        model_input,
        encoded_cells.distinct_cells,
        row_issues,
        lambda: FormatResolver({model_input.name: model_input.to_column_info()}, lambda _: ()),
        "error",
    )
    return (
        None
        if row_issues
        else build_input_column(model_input, distinct_values).take_rows(encoded_cells.codes)
    )


def _convert_finite_numbers(cells: list[Any]) -> Floats | None:
    """Return `cells` as an array, or None unless each is a finite number or NaN."""
    try:
        numbers = np.frombuffer(struct.Struct(f"{len(cells)}d").pack(*cells))
    except struct.error:
        return None
    # `pack` converts a boolean to 0 or 1.
    binary_indices = np.flatnonzero((numbers == 0) | (numbers == 1)).tolist()
    has_boolean = bool in set(map(type, map(cells.__getitem__, binary_indices)))
    return None if has_boolean or np.isinf(numbers).any() else numbers

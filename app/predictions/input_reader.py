"""Binding of request rows, request columns and CSV frames to a model's inputs by name."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from operator import contains, itemgetter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl

from app.core.errors import ServiceError
from app.datasets import loader
from app.ingest.columns.format_resolution import FormatResolver
from app.models.loaded_model import LoadedModel
from app.predictions.input_values import (
    InvalidTextPolicy,
    get_native_types,
    parse_category_texts,
    parse_json_cells,
    resolve_and_read_texts,
    select_strings,
)
from app.predictions.level_conflicts import LevelConflicts
from app.predictions.row_issues import build_row_error
from engine.core.arrays import Floats
from engine.data.column_names import NameMatcher, format_names
from engine.data.table import Table
from engine.data.value_format import ValueFormat
from engine.features.input_checks import RowIssue, find_offset_sources
from engine.features.inputs import Input, InputBatch
from engine.formulas.operations import SECONDS_PER_DAY
from engine.prediction.predictor import Predictor

ParsedInputs = tuple[Table | InputBatch, Sequence[RowIssue]]

# A JSON decoder indexes each of `InputReader.training_levels`, which takes about a microsecond per level.
_MAX_INDEXED_LEVELS = 1_000
_MISSING_INPUT_DETAIL = "The model needs this input. Send null if its value is unknown."
_MISSING_OFFSET_DETAIL = "The model needs this input for its offset or exposure. Send a value, not null."
_MISSING_TIME_DETAIL = "The model needs the time of day, in this column or within the date."


def build_time_input(name: str) -> Input:
    """Return the input for a time-of-day column `name` that is added to a date."""
    return Input(name=name, type="datetime", spelling=ValueFormat(clock_only=True))


def add_times_of_day(dates: Floats, times: Floats) -> Floats:
    """Add `times` to the `dates` that are at midnight. All are in seconds, and a NaN time is midnight."""
    return np.where(dates % SECONDS_PER_DAY == 0, dates + np.nan_to_num(times), dates)


class InputReader:
    """Parser of a model's inputs. An invalid cell becomes a missing value and a row issue."""

    def __init__(self, predictor: Predictor, optional_input: Input | None = None) -> None:
        """Index the inputs of `predictor`, and `optional_input`, which a request may omit."""
        self._required_inputs = inputs = predictor.inputs
        self.inputs = inputs = [*inputs, optional_input] if optional_input else inputs
        text_names = {model_input.name for model_input in inputs if model_input.type == "category"}
        self.level_conflicts = {
            category.column: conflicts
            for category in predictor.encoder.categories
            if category.column in text_names and (conflicts := LevelConflicts.from_category(category))
        }
        self.training_levels = {
            category.column: frozenset([*category.levels, *category.pooled])
            for category in predictor.encoder.categories
            if category.column in text_names
            and len(category.levels) + len(category.pooled) <= _MAX_INDEXED_LEVELS
        }
        self._column_infos = {model_input.name: model_input.to_column_info() for model_input in inputs}
        # The inputs that an offset or exposure needs, for which null is an error.
        self._offset_sources = find_offset_sources(predictor.encoder)
        # Time columns that were merged into a date at upload. A client may also send them separately.
        self._time_inputs = {
            index: build_time_input(model_input.spelling.time_column)
            for index, model_input in enumerate(inputs)
            if model_input.type == "datetime" and model_input.spelling.time_column
        }
        self.names = list(
            dict.fromkeys(model_input.name for model_input in (*inputs, *self._time_inputs.values()))
        )
        # The inputs whose cells can be converted without another column, and without a check of their text.
        dependent_names = {*self.level_conflicts}
        for index, time_input in self._time_inputs.items():
            dependent_names |= {inputs[index].name, time_input.name}
        self.independent_inputs = {
            model_input.name: model_input for model_input in inputs if model_input.name not in dependent_names
        }
        self._name_matcher = NameMatcher(set(self.names))
        self.typed_names = self._column_infos.keys() - text_names
        self.headerless_width = inputs[0].spelling.headerless_width if inputs else None
        self._native_types = [
            frozenset() if model_input.name in self.level_conflicts else get_native_types(model_input)
            for model_input in inputs
        ]
        self.standard_number_names = {
            model_input.name
            for model_input in inputs
            if model_input.type == "number" and model_input.spelling.has_standard_number_syntax
        }
        self._get_cells = itemgetter(*self.names) if len(inputs) > 1 and not self._time_inputs else None

    def match_names(self, request_names: Collection[str]) -> dict[str, str]:
        """Map each input name to its unambiguous match in `request_names`, ignoring case and padding.

        An input without such a match is omitted.
        """
        exact_matches = {name: name for name in self.names if name in request_names}
        if len(exact_matches) == len(self.names):
            return exact_matches
        candidates_by_input = defaultdict(list)
        for name in request_names:
            candidates_by_input[self._name_matcher.find_match(name)].append(name)
        return {
            name: candidates[0]
            for name, candidates in candidates_by_input.items()
            if name and len(candidates) == 1
        } | exact_matches

    def require_columns(self, columns: Collection[str]) -> list[str]:
        """Return each input's matching name in `columns`, in input order. Raise 422 if any is absent."""
        matches = self.match_names(columns)
        if missing_names := [
            model_input.name for model_input in self.inputs if model_input.name not in matches
        ]:
            detail = (
                f"The model needs {format_names(missing_names)}, which the dataset lacks. "
                f"It has {format_names(columns)}."
            )
            raise ServiceError(422, "missing_input", detail)
        return [matches[model_input.name] for model_input in self.inputs]

    def check_headerless_width(self, column_count: int | None) -> None:
        """Raise a 422 if the `column_count` of a headerless file differs from the training file's.

        `column_count` is None for a file with a header, which is not checked. The training file's last column
        may be omitted if all its other columns are inputs, because that column was then the target.
        """
        expected_column_count = self.headerless_width
        if column_count is None or expected_column_count in (None, column_count):
            return
        if expected_column_count == column_count + 1 and set(self.names) == {
            f"column_{index + 1}" for index in range(column_count)
        }:
            return
        detail = (
            f"The file has no header and {column_count:,} columns, but the training file had "
            f"{expected_column_count:,}, so their positions may differ. "
            f"Send every column, or add a header that names {format_names(self.names)}."
        )
        raise ServiceError(422, "missing_input", detail)

    def reject_missing_inputs(self, request_names: Collection[str]) -> None:
        """Raise a 422 for row 0 if its keys, `request_names`, omit a required input. No row is parsed."""
        missing_indices_by_name = dict.fromkeys(
            set(self.names) - self.match_names(request_names).keys(), (0,)
        )
        if row_issues := self._build_missing_input_issues(missing_indices_by_name):
            raise build_row_error(row_issues[:1], first_row=0)

    def read_rows(self, rows: list[Any]) -> ParsedInputs:
        """Parse the JSON objects `rows` into (model inputs, row issues).

        A single row whose cells need no conversion uses a fast path.
        """
        try:
            if len(rows) == 1 and self._get_cells:
                cells = self._get_cells(rows[0])
                is_ascii = all(cell.isascii() for cell in cells if type(cell) is str)
                if is_ascii and all(map(contains, self._native_types, map(type, cells), strict=True)):
                    return InputBatch(1, list(zip(cells))), ()
            columns = self._transpose_rows(rows)
        except KeyError, TypeError:
            return self._read_irregular_rows(rows)
        return self._build_batch(columns, len(rows), {})

    def count_rows(self, columns: Mapping[str, Any]) -> int:
        """Return the common length of the input lists in `columns`.

        Raise a 422 if `columns` is empty, an input's value is not a list, or the lengths differ.
        """
        column_names = list(self.match_names(columns).values()) or list(columns)[:1]
        for name in column_names:
            if type(columns[name]) is not list:
                raise _build_request_error(
                    f"columns: {name[:100]!r} must be a list, with a value for each row."
                )
            if len(columns[name]) != len(columns[column_names[0]]):
                lengths = (
                    f"{column_name[:100]!r} has {len(columns[column_name]):,}"
                    for column_name in (column_names[0], name)
                )
                raise _build_request_error(
                    f"columns: all lists must have the same length, but {' and '.join(lengths)}."
                )
        if not column_names:
            raise _build_request_error(
                f"columns: the object is empty. The model needs {format_names(self.names)}."
            )
        return len(columns[column_names[0]])

    def read_columns(
        self, columns: Mapping[str, Sequence[Any]], row_count: int, separator: str | None = None
    ) -> ParsedInputs:
        """Parse `columns` of `row_count` cells each into (model inputs, row issues).

        An absent input is reported for every row. `separator` is the delimiter of a CSV body, in which
        unparsable cells are tolerated as in an upload, and is None for JSON.
        """
        input_columns = {
            name: columns[request_name] for name, request_name in self.match_names(columns).items()
        }
        missing_indices_by_name = {name: range(row_count) for name in self.names if name not in input_columns}
        return self._build_batch(
            dict.fromkeys(missing_indices_by_name, [None] * row_count) | input_columns,
            row_count,
            missing_indices_by_name,
            separator,
        )

    def read_csv_frame(self, frame: pl.DataFrame, separator: str) -> ParsedInputs:
        """Parse a CSV body's `frame` into the model's inputs and their row issues.

        The columns of `frame` are text, but those in `self.standard_number_names` may be floats. `separator`,
        the body's field separator, is used to infer each column's decimal mark.
        """
        series_by_name = {
            name: frame[request_name] for name, request_name in self.match_names(frame.columns).items()
        }
        if self._time_inputs or self.level_conflicts or len(series_by_name) < len(self.names):
            cell_lists = {name: series.to_list() for name, series in series_by_name.items()}
            return self.read_columns(cell_lists, frame.height, separator)
        resolver = FormatResolver(self._column_infos, lambda name: [series_by_name[name]], separator)
        row_issues: list[RowIssue] = []
        columns = {}
        for model_input in self.inputs:
            values = series_by_name[model_input.name]
            if model_input.type == "category":
                columns[model_input.name] = parse_category_texts(model_input, values)
                continue
            if values.dtype == pl.String:
                parse_result = resolve_and_read_texts(model_input, values, resolver)
                row_issues += parse_result.collect_errors("limited")
                values = parse_result.values
            columns[model_input.name] = loader.convert_to_column(values, self._column_infos[model_input.name])
        return Table(columns, frame.height), row_issues

    def _transpose_rows(self, rows: list[Any]) -> dict[str, list[Any]]:
        """Convert `rows` to columns. Raise KeyError or TypeError if a row lacks an exact input name."""
        if not self._get_cells:
            return {name: list(map(itemgetter(name), rows)) for name in self.names}
        # Visit each row once: a pass per column would miss the CPU cache on large requests.
        cells = list(chain.from_iterable(map(self._get_cells, rows)))
        return {name: cells[index :: len(self.names)] for index, name in enumerate(self.names)}

    def _read_irregular_rows(self, rows: list[Any]) -> ParsedInputs:
        """Parse the JSON `rows` into (model inputs, row issues), allowing absent keys and inexact key names.

        Raise a 422 if a row is not an object.
        """
        columns: dict[str, list[Any]] = {name: [] for name in self.names}
        missing_indices_by_name = defaultdict(list)
        previous_keys, matches = None, {}
        for index, row in enumerate(rows):
            if type(row) is not dict:
                raise _build_request_error(
                    f"rows[{index}]: each row must be an object, with a value for each input."
                )
            if row.keys() != previous_keys:
                previous_keys, matches = row.keys(), self.match_names(row)
            for name, cells in columns.items():
                cells.append(row[matches[name]] if name in matches else None)
                if name not in matches:
                    missing_indices_by_name[name].append(index)
        return self._build_batch(columns, len(rows), missing_indices_by_name)

    def _build_missing_input_issues(
        self, missing_indices_by_name: Mapping[str, Sequence[int]]
    ) -> list[RowIssue]:
        """Return a `missing_input` issue for each required input that some request rows omitted.

        `missing_indices_by_name` maps an input name to the indices of those rows.
        """
        return [
            RowIssue(
                "missing_input",
                model_input.name,
                np.array(missing_indices_by_name[model_input.name]),
                _MISSING_OFFSET_DETAIL if model_input.name in self._offset_sources else _MISSING_INPUT_DETAIL,
            )
            for model_input in self._required_inputs
            if missing_indices_by_name.get(model_input.name)
        ]

    def _build_batch(
        self,
        columns: Mapping[str, Sequence[Any]],
        row_count: int,
        missing_indices_by_name: Mapping[str, Sequence[int]],
        separator: str | None = None,
    ) -> ParsedInputs:
        """Parse `columns` of `row_count` cells into a batch, and return it with its row issues.

        Separate time columns are added to their dates. `missing_indices_by_name` maps an input name to the
        indices of the rows that omitted it. `separator` is the delimiter of a CSV body, and None for JSON.
        """
        row_issues = (
            self._build_missing_input_issues(missing_indices_by_name) if missing_indices_by_name else []
        )
        resolvers: list[FormatResolver] = []

        def get_resolver() -> FormatResolver:
            """Return the request's number and date format resolver, which is built on first use."""
            if not resolvers:
                time_infos = {
                    time_column.name: time_column.to_column_info()
                    for time_column in self._time_inputs.values()
                }
                column_infos = time_infos | self._column_infos
                resolvers.append(
                    FormatResolver(column_infos, lambda name: [select_strings(columns[name])], separator)
                )
            return resolvers[0]

        invalid_text_policy: InvalidTextPolicy = "limited" if separator else "error"
        parsed_columns = [
            parse_json_cells(
                model_input, columns[model_input.name], row_issues, get_resolver, invalid_text_policy
            )
            for model_input in self.inputs
        ]
        for name, conflicts in self.level_conflicts.items():
            row_issues += conflicts.iter_errors(columns[name])
        for index, time_input in self._time_inputs.items():
            dates = np.array(parsed_columns[index], np.float64)
            times = np.array(
                parse_json_cells(
                    time_input, columns[time_input.name], row_issues, get_resolver, invalid_text_policy
                ),
                np.float64,
            )
            raw_cells = columns[self.inputs[index].name]
            is_date_only = (dates % SECONDS_PER_DAY == 0) & np.array(
                [":" not in str(cell) for cell in raw_cells], np.bool_
            )
            if missing_time_indices := [
                row_index
                for row_index in missing_indices_by_name.get(time_input.name, ())
                if is_date_only[row_index]
            ]:
                row_issues.append(
                    RowIssue(
                        "missing_input", time_input.name, np.array(missing_time_indices), _MISSING_TIME_DETAIL
                    )
                )
            if len(imputed_row_indices := np.flatnonzero(is_date_only & np.isnan(times))):
                row_issues.append(
                    RowIssue("imputed", time_input.name, imputed_row_indices, "The time of day is missing.")
                )
            parsed_columns[index] = add_times_of_day(dates, times)
        return InputBatch(row_count, parsed_columns), row_issues


def _build_request_error(detail: str) -> ServiceError:
    """Return a 422 `invalid_request` error with `detail`."""
    return ServiceError(422, "invalid_request", detail)


_READERS: WeakKeyDictionary[LoadedModel, InputReader] = WeakKeyDictionary()
_INTERVAL_READERS: WeakKeyDictionary[LoadedModel, InputReader] = WeakKeyDictionary()


def get_input_reader(model: LoadedModel, interval: float | None = None) -> InputReader:
    """Return the reader of `model`'s inputs, which is built once and freed with the model.

    If `interval`, the prediction interval's level, is set, the reader also accepts the row weight column.
    """
    readers = _READERS if interval is None else _INTERVAL_READERS
    reader = readers.get(model)
    if reader is None:
        weight_input = None if interval is None else model.predictor.weight_input
        reader = readers[model] = InputReader(model.predictor, weight_input)
    return reader

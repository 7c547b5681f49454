"""SQL that reads a model's inputs from a table whose columns are typed, or are text in the model's format.

A value is either read as the service reads it or flagged as unreadable, so that its row gets no prediction.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from engine.data.booleans import BOOLEAN_VALUES
from engine.data.value_format import ValueFormat
from engine.data.value_tokens import MISSING_TOKENS
from engine.export.graph.levels import parse_sentinels
from engine.export.sql.date_parser import (
    list_ambiguous_date_globs,
    list_conflicting_date_globs,
    parse_datetime,
    parse_time_of_day,
)
from engine.export.sql.dialects import DialectBuilder, cast_to_double
from engine.export.sql.expressions import (
    Sql,
    build_and,
    build_between,
    build_binary,
    build_call,
    build_case,
    build_column,
    build_in,
    build_is_null,
    build_lookup,
    build_not,
    build_or,
    build_step,
    wrap_operand,
)
from engine.export.sql.levels import read_level
from engine.export.sql.number_parser import (
    list_ambiguous_number_globs,
    list_conflicting_number_globs,
    parse_number,
)
from engine.export.sql.subqueries import build_exists, build_subquery_value
from engine.features.encoder import Encoder
from engine.features.inputs import Input
from engine.formulas.operations import MAX_DATE, MIN_DATE, SECONDS_PER_DAY

# Marks an unreadable number, boolean or time. A separate flag would double the query's columns.
_UNREADABLE = 1e308
_WHITESPACE = "\t\n\r \u00a0"
_BOOLEAN_BY_DIGITS = {"0": 0.0, "1": 1.0, "0.0": 0.0, "1.0": 1.0}
# 1973 to 2286. Smaller numbers are more likely serial dates, and larger ones milliseconds.
_EPOCH_SECONDS_RANGE = (1e8, 1e10)
# Each full parser is a subquery, and Postgres needs a gigabyte of memory to plan a thousand of them.
_MAX_FULLY_PARSED_INPUTS = 100


def read_inputs(encoder: Encoder, table: str, builder: DialectBuilder) -> tuple[dict[str, Sql], Sql]:
    """Return SQL for each input of `encoder` by name, and the condition that a row of `table` is unreadable.

    A category is its level name, a boolean is 0 or 1, a datetime is local seconds since 1970, and a missing
    value is NULL.
    """
    sql_by_input, conditions = {}, []
    is_wide = len(encoder.inputs) > _MAX_FULLY_PARSED_INPUTS
    for model_input in encoder.inputs:
        name, value_format = model_input.name, model_input.spelling
        reader = _ColumnReader(build_column(name), value_format, builder)
        sentinels = parse_sentinels(value_format)
        if model_input.type == "category":
            sql_by_input[name], is_unreadable = read_level(name, encoder, sentinels, builder)
            conditions.append(is_unreadable)
            continue
        has_float_literal_format = value_format.decimal_mark == "." and not (
            value_format.grouped or value_format.unit
        )
        if model_input.type == "number" and is_wide and has_float_literal_format:
            value = reader.read_float_literal()
        elif model_input.type == "number":
            value = reader.read_number(accepts_booleans=(model_input.minimum, model_input.maximum) == (0, 1))
        elif model_input.type == "boolean":
            value = reader.read_boolean(sentinels)
        else:
            value = reader.read_time_of_day() if value_format.clock_only else reader.read_datetime(sentinels)
        is_present = _is_readable_number(value)
        if sentinels and model_input.type == "number":
            is_present = build_and(is_present, build_not(build_in(value, sentinels)))
        sql_by_input[name] = build_case((is_present, value))
        conditions.append(build_not(_is_readable_number(value)))
    conditions += _build_format_conflict_conditions(encoder.inputs, table, builder)
    return sql_by_input, build_step(build_or(*conditions))


@dataclass(frozen=True)
class _ColumnReader:
    """Builds SQL that reads `column` as a double: NULL if missing, and `_UNREADABLE` if invalid."""

    column: Sql
    value_format: ValueFormat
    builder: DialectBuilder

    def read_number(self, *, accepts_booleans: bool) -> Sql:
        """Build SQL that reads the column as a number.

        With `accepts_booleans`, true and false are 1 and 0. NULL marks a missing value, and `_UNREADABLE` an
        invalid one.
        """

        def parse_text(text: Sql) -> Sql:
            """Build SQL that parses `text` as a number or, with `accepts_booleans`, as a boolean."""
            value = parse_number(text, self.value_format, self.builder)
            return build_call("COALESCE", value, self._parse_boolean(text)) if accepts_booleans else value

        return build_case(
            (self.builder.has_type(self.column, "number"), self.builder.read_typed_number(self.column)),
            otherwise=self._read_text(parse_text),
        )

    def read_float_literal(self) -> Sql:
        """Build SQL, without a subquery, that reads a numeric column or text that is a float literal."""
        is_number = self.builder.has_type(self.column, "number")
        text = build_case((build_not(is_number), _trim_column(self.column, self.builder)))
        return build_case(
            (self.builder.has_type(self.column, "number"), self.builder.read_typed_number(self.column)),
            otherwise=self._parse_present_text(text, self.builder.parse_float),
        )

    def read_boolean(self, sentinels: list[float]) -> Sql:
        """Build SQL that reads the column as 0 or 1. A numeric value in `sentinels` is missing."""
        boolean_by_number = {0.0: 0.0, 1.0: 1.0} | dict.fromkeys(sentinels, None)
        return self._read_number_or_text(
            lambda number: build_lookup(number, boolean_by_number.items(), _UNREADABLE), self._parse_boolean
        )

    def read_time_of_day(self) -> Sql:
        """Build SQL that reads the column as a time of day, in seconds since midnight."""
        return self._read_text(lambda text: parse_time_of_day(build_call("LOWER", text), self.builder))

    def read_datetime(self, sentinels: list[float]) -> Sql:
        """Build SQL that reads the column as local seconds since 1970.

        The format's `time_column` is added to a date without a time. A numeric value is Unix seconds or a
        date such as 20240131, and is missing if it is in `sentinels`.
        """
        builder, column, offset_minutes = self.builder, self.column, self.value_format.utc_offset_minutes
        offset_seconds = 60.0 * (offset_minutes or 0)

        def parse_text(text: Sql) -> Sql:
            """Build SQL that parses `text`, in Unix seconds or as a date, to local seconds since 1970.

            It accepts 20240131.0, which is how SQLite formats a numeric date.
            """
            number = builder.parse_float(text)
            is_compact = builder.match_globs(text, ["########.0"])
            date_text = build_case(
                (is_compact, build_call("SUBSTR", text, 1, 8)), otherwise=build_call("LOWER", text)
            )
            return build_case(
                (build_between(number, *_EPOCH_SECONDS_RANGE), number + offset_seconds),
                otherwise=parse_datetime(date_text, self.value_format, builder),
            )

        seconds = self._read_text(parse_text)
        if sentinels:
            is_sentinel = build_case(
                (builder.has_type(column, "number"), build_in(builder.read_typed_number(column), sentinels))
            )
            seconds = build_case((is_sentinel, None), otherwise=seconds)
        if builder.dialect == "sqlite" and not self.value_format.missing:
            # SQLite's own format is the most common, and its parser is faster. The round trip validates it.
            round_trips = [
                build_binary(
                    "=", build_call(function, column, "+0 days"), build_call("REPLACE", column, "T", " ")
                )
                for function in ("DATETIME", "DATE")
            ]
            seconds = build_case(
                (build_or(*round_trips), cast_to_double(build_call("STRFTIME", "%s", column))),
                otherwise=seconds,
            )
        elif builder.dialect != "sqlite":
            # Without a fixed offset the model needs the time as it was written, which an instant discards.
            instant = (
                _UNREADABLE
                if offset_minutes is None
                else builder.read_typed_time(column, "instant") + offset_seconds
            )
            seconds = build_case(
                (build_is_null(column), None),
                (
                    builder.has_type(column, "timestamp"),
                    build_call("COALESCE", builder.read_typed_time(column, "timestamp"), _UNREADABLE),
                ),
                (builder.has_type(column, "instant"), build_call("COALESCE", instant, _UNREADABLE)),
                otherwise=seconds,
            )
            # The database has converted a marker such as 1900-01-01 along with the other dates.
            for marker in filter(re.compile(r"\d[-/. ]\w+[-/. ]\d").search, self.value_format.missing):
                marker_seconds = build_subquery_value(
                    parse_datetime(wrap_operand(marker.lower()), self.value_format, builder), builder.dialect
                )
                seconds = build_call("NULLIF", seconds, marker_seconds)
        is_out_of_range = build_not(build_between(seconds, MIN_DATE, MAX_DATE))
        if self.value_format.time_column is None:
            return build_case((is_out_of_range, _UNREADABLE), otherwise=seconds)
        time = _ColumnReader(
            build_column(self.value_format.time_column), self.value_format, builder
        ).read_time_of_day()
        is_midnight = build_binary(
            "=", seconds, build_call("FLOOR", seconds / SECONDS_PER_DAY) * SECONDS_PER_DAY
        )
        return build_case(
            (is_out_of_range, _UNREADABLE),
            (is_midnight, seconds + build_call("COALESCE", time, 0.0)),
            otherwise=seconds,
        )

    def _read_number_or_text(
        self, convert_number: Callable[[Sql], Sql], parse_text: Callable[[Sql], Sql]
    ) -> Sql:
        """Build SQL that applies `convert_number` to a numeric value, and `parse_text` to any other value."""
        is_number = self.builder.has_type(self.column, "number")
        number = build_case((is_number, self.builder.read_typed_number(self.column)))
        return build_case(
            (build_not(is_number), self._read_text(parse_text)),
            (build_not(build_is_null(number)), convert_number(number)),
        )

    def _read_text(self, parse_text: Callable[[Sql], Sql]) -> Sql:
        """Build a subquery that parses the column's trimmed text with `parse_text`.

        The result is NULL for a missing value, and `_UNREADABLE` for invalid text.
        """
        text = _trim_column(self.column, self.builder)
        return build_subquery_value(self._parse_present_text(text, parse_text), self.builder.dialect)

    def _parse_present_text(self, text: Sql, parse_text: Callable[[Sql], Sql]) -> Sql:
        """Build SQL that applies `parse_text` to `text`, with NULL for a missing-value marker.

        Other text for which `parse_text` is NULL becomes `_UNREADABLE`.
        """
        is_missing = build_or(build_is_null(text), build_in(text, ["", *self.value_format.missing]))
        fallback = build_case(
            (
                build_not(self.builder.build_membership_test(build_call("LOWER", text), MISSING_TOKENS)),
                _UNREADABLE,
            )
        )
        return build_case((is_missing, None), otherwise=build_call("COALESCE", parse_text(text), fallback))

    def _parse_boolean(self, text: Sql) -> Sql:
        """Build SQL that parses `text` as 0 or 1, with NULL if it is not a boolean word or digit."""
        value_by_word = {word: float(value) for value, word in enumerate(self.value_format.words)}
        return cast_to_double(
            build_lookup(
                text,
                value_by_word.items(),
                build_lookup(build_call("LOWER", text), (BOOLEAN_VALUES | _BOOLEAN_BY_DIGITS).items()),
            )
        )


def _build_format_conflict_conditions(inputs: list[Input], table: str, builder: DialectBuilder) -> list[Sql]:
    """Return the conditions that a row's text, such as 1,234 or 03/04/2024, may be in another format.

    The service then reads the entire column in that format. A text may be in another format if any row of
    `table` has a value that only another decimal mark, or another date order, can read.
    """
    number_conflicts = [
        (model_input, list_conflicting_number_globs(model_input.spelling))
        for model_input in inputs
        if model_input.type == "number"
    ]
    date_conflicts = [
        (model_input, list_conflicting_date_globs(model_input.spelling.date_order))
        for model_input in inputs
        if model_input.type == "datetime" and model_input.spelling.date_order
    ]

    def match_text(model_input: Input, globs: list[str]) -> Sql:
        """Build the condition that `model_input` is text that, with a space at each end, matches `globs`."""
        column = build_column(model_input.name)
        text = _trim_column(column, builder)
        for marker in model_input.spelling.missing:
            text = build_call("NULLIF", text, marker)
        padded_text = build_binary("||", build_binary("||", " ", text), " ")
        return build_case((builder.has_type(column, "text"), builder.match_globs(padded_text, globs)))

    return [
        build_case(
            (
                build_or(*(match_text(model_input, ambiguous_globs) for model_input, _ in conflicts)),
                build_exists(build_or(*(match_text(*conflict) for conflict in conflicts)), table),
            )
        )
        for conflicts, ambiguous_globs in (
            (number_conflicts, list_ambiguous_number_globs()),
            (date_conflicts, list_ambiguous_date_globs()),
        )
        if conflicts
    ]


def _trim_column(column: Sql, builder: DialectBuilder) -> Sql:
    """Build SQL for the text of `column` without common whitespace at its ends."""
    return builder.trim_text(builder.cast_to_text(column), builder.build_escaped_string(_WHITESPACE))


def _is_readable_number(value: Sql) -> Sql:
    """Build the condition that `value` is finite and not `_UNREADABLE`. It is NULL if `value` is."""
    return build_binary("<", build_call("ABS", value), _UNREADABLE)

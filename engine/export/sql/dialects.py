"""The SQL functions and type tests that differ between dialects."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal
from urllib.parse import quote

from engine.export.graph.levels import FLOAT_PATTERN
from engine.export.sql.expressions import (
    Dialect,
    Operand,
    OperatorText,
    Sql,
    build_binary,
    build_call,
    build_case,
    build_cast,
    build_in,
    build_or,
    quote_identifier,
)
from engine.formulas.operations import SECONDS_PER_DAY

# `timestamp` includes dates. An `instant` is a timestamp whose UTC offset the database has discarded.
StorageType = Literal["text", "number", "boolean", "time", "timestamp", "instant"]

# For each date part, its SQLite strftime pattern and its EXTRACT field.
DATE_PART_FORMATS = {
    "year": ("%Y", "YEAR"),
    "month": ("%m", "MONTH"),
    "day": ("%d", "DAY"),
    "dayofyear": ("%j", "DOY"),
}
# The type names, as regular expressions for DuckDB. In SQLite, each value has a separate type.
_TYPE_NAMES: dict[Dialect, dict[StorageType, tuple[str, ...]]] = {
    "sqlite": {"text": ("text",), "number": ("integer", "real")},
    "postgres": {
        "text": ("text", "varchar", "bpchar"),
        "number": ("int2", "int4", "int8", "float4", "float8", "numeric"),
        "boolean": ("bool",),
        "time": ("time",),
        "timestamp": ("date", "timestamp"),
        "instant": ("timestamptz",),
    },
    "duckdb": {
        "text": ("VARCHAR.*", "ENUM.*"),
        "number": ("U?(TINY|SMALL|BIG|HUGE)INT", "U?INTEGER", "FLOAT", "DOUBLE", "DECIMAL.*"),
        "boolean": ("BOOLEAN",),
        "time": ("TIME",),
        "timestamp": ("DATE", "TIMESTAMP(_[MN]?S)?"),
        "instant": ("TIMESTAMP.* WITH TIME ZONE",),
    },
}
_GLOB_TOKEN = re.compile(r"\[[^]]+]|.")
_REGEX_BY_GLOB_TOKEN = {"*": ".*", "?": ".", "#": "[0-9]", ".": "[.]", "+": "[+]"}


def cast_to_double(value: Operand) -> Sql:
    """Build a cast of `value` to a double-precision float."""
    return build_cast(value, "double")


@dataclass(frozen=True)
class DialectBuilder:
    """Builds the SQL expressions that differ between dialects."""

    dialect: Dialect

    def build_maximum(self, *values: Operand) -> Sql:
        """Build SQL for the maximum of `values`. If any is NULL, the result depends on the dialect."""
        return build_call("MAX" if self.dialect == "sqlite" else "GREATEST", *values)

    def build_minimum(self, *values: Operand) -> Sql:
        """Build SQL for the minimum of `values`. If any is NULL, the result depends on the dialect."""
        return build_call("MIN" if self.dialect == "sqlite" else "LEAST", *values)

    def extract_date_part(self, date_part: str, seconds: Sql) -> Sql:
        """Build SQL for `date_part`, a key of `DATE_PART_FORMATS`, of a time in `seconds` since 1970."""
        days, (pattern, field) = build_call("FLOOR", seconds / SECONDS_PER_DAY), DATE_PART_FORMATS[date_part]
        if self.dialect == "sqlite":
            return cast_to_double(build_call("STRFTIME", pattern, days * SECONDS_PER_DAY, "unixepoch"))
        return _extract_timestamp_field(field, build_cast("1970-01-01", "date") + build_cast(days, "int"))

    def has_type(self, column: Sql, *storage_types: StorageType) -> Sql:
        """Build the SQL condition that `column` has one of `storage_types`."""
        type_names = [
            name for storage_type in storage_types for name in _TYPE_NAMES[self.dialect].get(storage_type, ())
        ]
        if self.dialect == "sqlite":
            return build_in(build_call("TYPEOF", column), type_names)
        if self.dialect == "duckdb":
            return build_call("REGEXP_FULL_MATCH", build_call("TYPEOF", column), "|".join(type_names))
        # COALESCE resolves a domain to its base type.
        column_type = build_call("PG_TYPEOF", build_call("COALESCE", column, None))
        type_array = Sql(lambda _: f"ANY('{{{','.join(type_names)}}}'::regtype[])")
        return build_binary("=", column_type, type_array)

    def cast_to_text(self, column: Sql) -> Sql:
        """Build a cast of `column` to text that compares by code point, whatever the column's collation."""
        collation = "BINARY" if self.dialect == "sqlite" else "C"
        return Sql(
            lambda _, text: OperatorText(f"{text} COLLATE {quote_identifier(collation)}"),
            (build_cast(column, "text"),),
        )

    def read_typed_number(self, column: Sql) -> Sql:
        """Build SQL for the numeric `column` as a double, with NULL for NaN.

        The caller must guard it with `has_type` in a CASE. A 32-bit float is converted through its text, so
        that 0.7 is read as exactly 0.7.
        """
        if self.dialect == "sqlite":
            return cast_to_double(column)
        if self.dialect == "postgres":  # a direct cast would not compile for a boolean or date column
            value = cast_to_double(build_cast(column, "text"))
        else:
            is_float32 = build_binary("=", build_call("TYPEOF", column), "FLOAT")
            value = build_case(
                (is_float32, _try_cast(build_cast(column, "text"), "double")),
                otherwise=_try_cast(column, "double"),
            )
        return build_call("NULLIF", value, cast_to_double("NaN"))

    def read_typed_time(self, column: Sql, storage_type: StorageType) -> Sql:
        """Build SQL for the timestamp `column` of `storage_type` as seconds since 1970.

        The caller must guard it with `has_type` in a CASE.
        """
        sql_type = "timestamptz" if storage_type == "instant" else "timestamp"
        if self.dialect == "duckdb":
            return _extract_timestamp_field("EPOCH", _try_cast(column, sql_type))
        return _extract_timestamp_field("EPOCH", build_cast(build_cast(column, "text"), sql_type))

    def parse_float(self, text: Sql) -> Sql:
        """Build SQL that parses `text` as a float literal, with NULL for any other text."""
        if self.dialect == "sqlite":
            # The comparison converts `text` to a number only if all of it is a literal.
            is_literal = build_binary("=", cast_to_double(text), text)
        else:
            is_literal = self._match_regex(text, FLOAT_PATTERN)
        return cast_to_double(build_case((is_literal, text)))

    def match_globs(self, text: Sql, globs: Iterable[str]) -> Sql:
        """Build the condition that all of `text` matches one of `globs`, in which `#` is a digit.

        Globs are the only patterns that SQLite has. They may use `*`, `?`, `[a-z]` and `[^a-z]`.
        """
        if self.dialect == "sqlite":
            return build_or(*(build_binary("GLOB", text, glob.replace("#", "[0-9]")) for glob in globs))
        patterns = (
            _GLOB_TOKEN.sub(lambda token: _REGEX_BY_GLOB_TOKEN.get(token[0], token[0]), glob)
            for glob in globs
        )
        return self._match_regex(text, f"^(?:{'|'.join(patterns)})$")

    def build_membership_test(self, text: Sql, tokens: Iterable[str]) -> Sql:
        """Build the condition `text IN tokens`. No token may contain `|`.

        For DuckDB the tokens are joined into one literal, which it plans much faster than a list.
        """
        if self.dialect == "duckdb":
            return build_call("LIST_CONTAINS", build_call("STRING_SPLIT", "|".join(tokens), "|"), text)
        return build_in(text, tokens)

    def trim_text(self, text: Sql, characters: Operand) -> Sql:
        """Build SQL that removes any of `characters` from both ends of `text`."""
        return build_call("BTRIM" if self.dialect == "postgres" else "TRIM", text, characters)

    def build_escaped_string(self, characters: str) -> Sql:
        """Build SQL for the string `characters` from code points, so that the query has no invisible text."""
        code_points = list(map(ord, characters))
        if self.dialect == "sqlite":
            return build_call("CHAR", *code_points)
        if self.dialect == "postgres":
            escapes = "".join(rf"\{code_point:04X}" for code_point in code_points)
            return Sql(lambda _: f"U&'{escapes}'")
        return build_call("URL_DECODE", quote(characters))

    def _match_regex(self, text: Sql, pattern: str) -> Sql:
        """Build the condition that `text` matches the regular expression `pattern`. Not for SQLite."""
        if self.dialect == "postgres":
            return build_binary("~", text, pattern)
        return build_call("REGEXP_MATCHES", text, pattern)


def _try_cast(value: Sql, sql_type: str) -> Sql:
    """Build DuckDB's `TRY_CAST(value AS sql_type)`."""
    return build_cast(value, sql_type, "TRY_CAST")


def _extract_timestamp_field(field: str, timestamp: Sql) -> Sql:
    """Build `EXTRACT(field FROM timestamp)` as a double."""
    return cast_to_double(Sql(lambda _, text: f"EXTRACT({field} FROM {text})", (timestamp,)))

"""SQL that reads a text input as a level name, whatever type and collation the database stores it with."""

import unicodedata

from engine.data.booleans import BOOLEAN_VALUES
from engine.data.value_tokens import INVISIBLE_CHARACTERS
from engine.export.graph.levels import (
    MAX_EXACT_INTEGER,
    UNREADABLE_LEVEL,
    WHITESPACE,
    InputLevels,
    index_levels_by_number,
    list_unstable_characters,
)
from engine.export.sql.dialects import DialectBuilder
from engine.export.sql.expressions import (
    Sql,
    build_and,
    build_binary,
    build_call,
    build_case,
    build_column,
    build_in,
    build_is_null,
    build_lookup,
    build_or,
)
from engine.export.sql.subqueries import build_subquery_value
from engine.features.encoder import Encoder


def read_level(
    name: str, encoder: Encoder, sentinels: list[float], builder: DialectBuilder
) -> tuple[Sql, Sql]:
    """Return SQL for the text input `name` (NULL if missing), and the condition that it is unreadable.

    A value matches a level by its text, or else by its number if exactly one level has that number. A typed
    number has no source text, so it is matched by value. It is missing if it is in `sentinels`.
    """
    column = build_column(name)
    markers = next(model_input.spelling.missing for model_input in encoder.inputs if model_input.name == name)
    input_levels = InputLevels.from_encoder(encoder, name)
    model_texts, has_column_comparison = input_levels.texts, input_levels.has_column_comparison

    def build_exact_match() -> Sql:
        """Build the condition that the column's unnormalised text equals a text that the model matches."""
        is_member = build_in(builder.cast_to_text(column), model_texts) if model_texts else build_or()
        return build_and(builder.has_type(column, "text"), is_member)

    text = builder.cast_to_text(column)
    if builder.dialect == "duckdb":  # it computes every step for every row, but is fast on NULL
        text = build_case((build_exact_match(), None), otherwise=text)
    text = _normalize_text(text, [*model_texts, *markers], has_column_comparison, builder)
    level = _strip_zero_fraction(text)

    # A loader turns a column into booleans, and then into 0 and 1, if it has only words such as yes and no.
    booleans = {BOOLEAN_VALUES[word.lower()] for word in model_texts if word.lower() in BOOLEAN_VALUES}
    level_by_typed_number = (
        dict.fromkeys(sorted(booleans), UNREADABLE_LEVEL)
        | index_levels_by_number(model_texts)
        | dict.fromkeys(sentinels)
    )
    is_number = builder.has_type(column, "number")
    number = build_case((is_number, builder.read_typed_number(column)))
    is_inexact = build_binary(">=", build_call("ABS", number), MAX_EXACT_INTEGER)
    is_model_text = build_in(level, model_texts or [""])
    matched_level = build_case(
        (build_or(build_is_null(column), build_and(is_number, build_is_null(number))), None),
        (build_and(is_inexact, is_model_text), level),
        (is_number, build_lookup(number, level_by_typed_number.items(), level)),
        (build_in(text, ["", *markers]), None),
        (is_model_text, level),
        # Such a value has the database's format, so it may be a level that the file wrote in another.
        (builder.has_type(column, "boolean", "time", "timestamp", "instant"), UNREADABLE_LEVEL),
        otherwise=build_lookup(builder.parse_float(text), input_levels.level_by_text_number.items(), level),
    )
    matched_level = build_case(
        (build_exact_match(), builder.cast_to_text(column)),
        otherwise=build_subquery_value(matched_level, builder.dialect),
    )
    return build_call("NULLIF", matched_level, UNREADABLE_LEVEL), build_binary(
        "=", matched_level, UNREADABLE_LEVEL
    )


def _normalize_text(
    text: Sql, model_texts: list[str], has_column_comparison: bool, builder: DialectBuilder
) -> Sql:
    """Build SQL that removes invisible characters from `text`, applies NFC and trims whitespace.

    SQLite has no NFC, so there the decomposed forms of `model_texts` (the texts that the model matches) are
    looked up. Any other text is `UNREADABLE_LEVEL` if it might normalize to one of them or, with
    `has_column_comparison`, to another column's text.
    """
    whitespace, invisible_characters = (
        builder.build_escaped_string(WHITESPACE),
        builder.build_escaped_string(INVISIBLE_CHARACTERS),
    )
    if builder.dialect != "sqlite":
        function_name = "NORMALIZE" if builder.dialect == "postgres" else "NFC_NORMALIZE"
        return builder.trim_text(
            build_call(function_name, build_call("TRANSLATE", text, invisible_characters, "")), whitespace
        )
    text = builder.trim_text(text, builder.build_escaped_string(WHITESPACE + INVISIBLE_CHARACTERS))
    text_by_decomposed = {
        unicodedata.normalize("NFD", model_text): model_text
        for model_text in model_texts
        if not model_text.isascii()
    }
    unstable_characters = list_unstable_characters(model_texts, has_column_comparison)
    is_unstable = build_binary(
        "GLOB",
        text,
        build_binary(
            "||", build_binary("||", f"*[{''.join(unstable_characters)}", invisible_characters), "]*"
        ),
    )
    normalized_by_text = text_by_decomposed | {
        model_text: model_text for model_text in text_by_decomposed.values()
    }
    return build_case(
        (is_unstable, build_lookup(text, normalized_by_text.items(), UNREADABLE_LEVEL)), otherwise=text
    )


def _strip_zero_fraction(text: Sql) -> Sql:
    """Build SQL that strips an all-zero fraction from numeric `text`, so that '3.0' matches the level '3'.

    It uses RTRIM because SQLite has no regular expressions.
    """
    without_zeros = build_call("RTRIM", text, "0")
    integer_text = build_call("RTRIM", without_zeros, ".")
    sign = build_call("RTRIM", integer_text, "0123456789")
    conditions = [
        build_binary("<>", without_zeros, text),
        build_binary("=", without_zeros, build_binary("||", integer_text, ".")),
        build_binary("<>", sign, integer_text),
        build_in(sign, ["", "-"]),
    ]
    return build_case((build_and(*conditions), integer_text), otherwise=text)

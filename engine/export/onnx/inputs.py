"""ONNX operators that read a model's inputs as the service does, or flag a value as unreadable."""

import math
import unicodedata
from collections.abc import Sequence
from datetime import timedelta, timezone

import numpy as np
from onnx import TensorProto

from engine.data.value_tokens import INVISIBLE_CHARACTERS
from engine.export.graph.levels import (
    FLOAT_PATTERN,
    UNREADABLE_LEVEL,
    WHITESPACE,
    InputLevels,
    list_unstable_characters,
    parse_sentinels,
)
from engine.export.onnx.tensors import (
    MISSING_TEXT,
    Tensor,
    add_column_axis,
    apply_operator,
    is_member,
    is_missing,
    map_values,
    select_where,
)
from engine.features.encoder import Encoder
from engine.features.inputs import Input
from engine.formulas.operations import MAX_DATE, MIN_DATE, SECONDS_PER_DAY

_UNKNOWN_TEXT = " unknown"
_ZERO_FRACTION_PATTERN = r"-?[0-9]+\.0+"


_INPUT_DESCRIPTIONS = {
    "category": "The level. The empty string is missing.",
    "boolean": "0 or 1. NaN is missing.",
    "number": "A number. NaN is missing.",
}


def describe_input(model_input: Input) -> str:
    """Return the ONNX `doc_string` of `model_input`: its encoding and, for a date, its time zone."""
    value_format = model_input.spelling
    if model_input.type != "datetime":
        return _INPUT_DESCRIPTIONS[model_input.type]
    if value_format.clock_only:
        return "Seconds since midnight. NaN is missing."
    offset_minutes, time_column = value_format.utc_offset_minutes, value_format.time_column
    zone = "each row's local time" if offset_minutes is None else timezone(timedelta(minutes=offset_minutes))
    time_clause = f", plus the time of day in {time_column!r}" if time_column else ""
    return f"Seconds since 1970-01-01 00:00 in {zone}{time_clause}. NaN is missing."


def read_input(
    model_input: Input, raw_values: Tensor, encoder: Encoder, date_sentinels: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Build the cleaned tensor of `model_input` from `raw_values`, and a mask of its unreadable rows.

    Text is matched to the levels in `encoder`. A date is missing if it is in `date_sentinels`, which are
    seconds since 1970.
    """
    if raw_values.is_text:
        level = _read_level(raw_values, model_input, InputLevels.from_encoder(encoder, model_input.name))
        return level, apply_operator("Equal", level, UNREADABLE_LEVEL)
    values = raw_values
    sentinels = date_sentinels if model_input.type == "datetime" else parse_sentinels(model_input.spelling)
    if sentinels:
        is_sentinel = is_member(values, sentinels)
        if model_input.spelling.time_column:  # the caller has added the time of day to the marker
            is_sentinel |= is_member(values // SECONDS_PER_DAY * SECONDS_PER_DAY, sentinels)
        values = select_where(is_sentinel, math.nan, values)
    if model_input.type == "boolean":
        is_invalid = ~(is_missing(values) | is_member(values, [0.0, 1.0]))
    elif model_input.type == "datetime":
        is_invalid = apply_operator("Less", values, MIN_DATE) | apply_operator("Greater", values, MAX_DATE)
    else:
        is_invalid = apply_operator("IsInf", values)
    return select_where(is_invalid, math.nan, values), is_invalid


def _read_level(raw_text: Tensor, model_input: Input, input_levels: InputLevels) -> Tensor:
    """Build the category level of `raw_text`, matching `input_levels` by text and then by numeric value.

    Unmatched text is returned as an unseen level, and a missing-value marker of `model_input` as
    `MISSING_TEXT`. ONNX has no Unicode normalisation, so text that it could change is `UNREADABLE_LEVEL`.
    """
    # A split at spaces into one field trims them.
    text, markers = _extract_first_field(raw_text, maxsplit=0), model_input.spelling.missing
    level_by_text = {level: level for level in input_levels.texts}
    level_by_text |= dict.fromkeys(["", *markers], MISSING_TEXT)
    level_by_text |= {unicodedata.normalize("NFD", key): level for key, level in level_by_text.items()}

    unstable_characters = list_unstable_characters([*level_by_text], input_levels.has_column_comparison)
    space_class = _build_character_class(WHITESPACE)
    patterns = [
        f"{space_class}.*|.*{space_class}",
        f".*{_build_character_class(INVISIBLE_CHARACTERS + ''.join(unstable_characters))}.*",
    ]
    is_unreadable = apply_operator("RegexFullMatch", text, pattern=f"(?s){'|'.join(patterns)}")
    has_zero_fraction = apply_operator("RegexFullMatch", text, pattern=_ZERO_FRACTION_PATTERN)
    canonical_text = select_where(
        has_zero_fraction, _extract_first_field(text, delimiter=".", maxsplit=1), text
    )
    fallback_level = select_where(is_unreadable, UNREADABLE_LEVEL, canonical_text)
    if input_levels.level_by_text_number:
        number_text = select_where(apply_operator("RegexFullMatch", text, pattern=FLOAT_PATTERN), text, "NaN")
        number = apply_operator("Cast", number_text, to=TensorProto.DOUBLE)
        fallback_level = _look_up_text(number, input_levels.level_by_text_number, fallback_level)
        fallback_level = select_where(
            is_member(canonical_text, input_levels.texts), canonical_text, fallback_level
        )
    return _look_up_text(text, level_by_text, fallback_level)


def _look_up_text(key: Tensor, table: dict[str, str] | dict[float, str], otherwise: Tensor) -> Tensor:
    """Build a text tensor that maps `key` through `table`, with `otherwise` where the key is absent."""
    table_value = map_values(key, table, _UNKNOWN_TEXT)
    return select_where(apply_operator("Equal", table_value, _UNKNOWN_TEXT), otherwise, table_value)


def _extract_first_field(text: Tensor, **split_attributes: int | str) -> Tensor:
    """Build the first field of `text` after a StringSplit with `split_attributes`."""
    fields = Tensor("StringSplit", (text,), split_attributes)
    # If every row is blank, `fields` has no column.
    blank_column = add_column_axis(apply_operator("Expand", "", apply_operator("Shape", text)))
    padded_fields = apply_operator("Concat", fields, blank_column, axis=1)
    return apply_operator("Gather", padded_fields, np.array(0), axis=1, is_text=True)


def _build_character_class(characters: str) -> str:
    """Return the RE2 pattern that matches one of `characters`."""
    return "[" + "".join(rf"\x{{{ord(character):X}}}" for character in characters) + "]"

"""The levels and missing-value markers that an exporter's input reader must recognise."""

import math
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Self

from engine.data.levels import parse_level_number
from engine.data.value_format import ValueFormat
from engine.features.encoder import Encoder
from engine.formulas.type_checker import Node

# Marks a value whose level an export can't determine. Levels are trimmed, so none is equal to it.
UNREADABLE_LEVEL = " "
MAX_EXACT_INTEGER = 2.0**53
WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
# The lengths limit the value to the range of a double, outside which Postgres and onnxruntime raise an error.
FLOAT_PATTERN = (
    "^[-+]?(?:[0-9]{1,20}(?:[.][0-9]{0,30})?|[.][0-9]{1,30})(?:[eE][-+]?(?:[01]?[0-9]?[0-9]|2[0-7][0-9]))?$"
)


@dataclass(frozen=True)
class InputLevels:
    """The texts with which a model compares one text input."""

    texts: list[str]  # its levels and those of its derived columns, then the constants of their formulas
    level_by_text_number: dict[float, str]  # for numeric text that is not in `texts`, such as 4.50
    has_column_comparison: bool  # whether a formula compares it with another column

    @classmethod
    def from_encoder(cls, encoder: Encoder, name: str) -> Self:
        """Collect the category levels and formula constants that `encoder` compares with the input `name`."""
        formulas = {
            derived_name: formula
            for derived_name, formula in encoder.derivations.formulas.items()
            if name in encoder.derivations.find_dependencies([derived_name])
        }
        nodes = [node for formula in formulas.values() for node in formula.root.list_post_order()]
        text_columns = {name, *(key for key, formula in formulas.items() if formula.type == "category")}
        categories = [category for category in encoder.categories if category.column in text_columns]
        levels = [str(value) for category in categories for value in category.get_index_by_value("category")]
        levels = list(dict.fromkeys(levels))
        level_by_number = index_levels_by_number(levels)
        return cls(
            list(dict.fromkeys([*levels, *_iter_text_constants(nodes)])),
            # A formula compares only the text, but the same value is matched to a level by its number.
            dict.fromkeys(level_by_number, UNREADABLE_LEVEL) if formulas else level_by_number,
            any(node.op == "same_level" for node in nodes),
        )


def _iter_text_constants(nodes: list[Node]) -> Iterator[str]:
    """Yield the text constants in the formula `nodes`."""
    for node in nodes:
        values = {"constant": [node.value], "in": node.value}.get(node.op, [])
        yield from (value for value in values if isinstance(value, str))


def index_levels_by_number(levels: list[str]) -> dict[float, str]:
    """Map the float value of each numeric level in `levels` to that level.

    A value maps to `UNREADABLE_LEVEL` if several levels have it, or if it is too large to be an exact
    integer.
    """
    level_by_number: dict[float, str] = {}
    for level in levels:
        exact_number = parse_level_number(level)
        if exact_number is not None and math.isfinite(number := float(exact_number)):
            is_unique = number not in level_by_number and abs(number) < MAX_EXACT_INTEGER
            level_by_number[number] = level if is_unique else UNREADABLE_LEVEL
    return level_by_number


def list_unstable_characters(texts: list[str], includes_all: bool) -> list[str]:
    """List the characters that Unicode NFC normalization may replace, reorder or compose.

    Unless `includes_all`, list only those that can occur in a text that is canonically equivalent to one of
    `texts`.
    """
    alphabet = {*"".join(texts), *unicodedata.normalize("NFD", "".join(texts))}
    return [
        character
        for character, decomposition in _get_unstable_characters().items()
        if includes_all or alphabet.issuperset(decomposition)
    ]


@cache
def _get_unstable_characters() -> dict[str, str]:
    """Map each character that Unicode NFC may replace, reorder or compose to its decomposed (NFD) form."""
    decompositions = {
        character: unicodedata.normalize("NFD", character) for character in map(chr, range(0x300, 0x30000))
    }
    trailing_characters = {
        code_point for decomposition in decompositions.values() for code_point in decomposition[1:]
    }
    return {
        character: decomposition
        for character, decomposition in decompositions.items()
        if character in trailing_characters
        or unicodedata.combining(character)
        or not unicodedata.is_normalized("NFC", character)
    }


def parse_sentinels(value_format: ValueFormat) -> list[float]:
    """Return the finite numbers among the missing-value markers of `value_format`."""
    numbers = []
    for marker in value_format.missing:
        is_grouped = value_format.grouped and value_format.decimal_mark == "."
        with suppress(ValueError):
            numbers.append(float(marker.replace(",", "" if is_grouped or "." in marker else ".")))
    return [number for number in numbers if abs(number) < 1e308]

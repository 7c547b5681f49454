"""SQL that parses text as a number in a model's format. It reads a subset of what the service reads."""

from engine.data.value_format import ValueFormat
from engine.export.sql.dialects import DialectBuilder
from engine.export.sql.expressions import (
    Operand,
    Sql,
    build_binary,
    build_call,
    build_case,
    build_lookup,
    build_not,
)

# The sign of each layout of a number, in which 0 denotes the digits and `u` the optional unit.
_SIGN_BY_LAYOUT = {
    **dict.fromkeys(("u0", "0u", "+u0", "+0u"), 1.0),
    **dict.fromkeys(("-u0", "u-0", "-0u", "−u0", "−0u", "(u0)", "u(0)", "(0u)", "(0)u", "u0-", "0u-"), -1.0),
}
_GROUP_SEPARATORS = ("\u00a0", "\u202f", "\u2009", "'", "’")
# Misplaced thousands separators, in a text whose separators are spaces and that ends with an added point.
# Groups of two digits before the last group are valid, as in 12,34,567.
_INVALID_GROUPING_GLOBS = (
    "* [^0-9]*",
    "* #[^0-9]*",
    "* ##[^0-9 ]*",
    "* ####*",
    "*#### *",
    "[^1-9]* *",
    "*[.eE]* *",
)


def parse_number(text: Sql, value_format: ValueFormat, builder: DialectBuilder) -> Sql:
    """Build SQL that parses the trimmed `text` in `value_format`, with NULL if it is not such a number."""
    separator, unit = _get_group_separator(value_format), value_format.unit or ""
    spaced_text = text
    for character in _GROUP_SEPARATORS:
        spaced_text = build_call("REPLACE", spaced_text, builder.build_escaped_string(character), " ")
    digits = builder.trim_text(spaced_text, f"{unit}-+−() ")
    layout = build_call("REPLACE", build_call("REPLACE", spaced_text, digits, "0"), " ", "")
    signs = {
        sign_layout.replace("u", symbol): sign
        for sign_layout, sign in _SIGN_BY_LAYOUT.items()
        for symbol in (unit, "")
    }
    grouped_digits = build_call("REPLACE", build_call("REPLACE", digits, separator, " "), ",", ".")
    is_invalid = builder.match_globs(build_binary("||", grouped_digits, "."), _INVALID_GROUPING_GLOBS)
    branches: list[tuple[Sql, Operand]] = [
        (build_not(is_invalid), build_call("REPLACE", grouped_digits, " ", ""))
    ]
    if not value_format.grouped:  # the separator of 1,234 could be a decimal mark
        globs = [f"[1-9]{'#' * digit_count}{separator}###" for digit_count in range(3)]
        branches.insert(0, (builder.match_globs(digits, globs), None))
    # A text such as 1.5 is unambiguous, even if the model has a decimal comma.
    return builder.parse_float(build_case(*branches, otherwise=digits)) * build_lookup(layout, signs.items())


def list_ambiguous_number_globs() -> list[str]:
    """Return glob patterns for numbers, such as 1,234, whose value depends on the decimal mark.

    They match text with a space added at each end, and `#` is a digit.
    """
    return ["*#[.,]###[^0-9.,]*"]


def list_conflicting_number_globs(value_format: ValueFormat) -> list[str]:
    """Return glob patterns for numbers whose decimal mark differs from that of `value_format`.

    They match text with a space added at each end, and `#` is a digit.
    """
    globs = ("*S#[^0-9]*", "*S##[^0-9S]*", "*S####*", "*####S#*", "*[^0-9]0S#*", "*[^0-9]S#*", "*#D*[.,]#*")
    return [
        glob.replace("S", _get_group_separator(value_format)).replace("D", value_format.decimal_mark)
        for glob in globs
    ]


def _get_group_separator(value_format: ValueFormat) -> str:
    """Return the thousands separator that corresponds to the decimal mark of `value_format`."""
    return "," if value_format.decimal_mark == "." else "."

"""Parsing of localized and formatted numbers, such as 1,234.5, 1.234,5, $5, 12 %, (30) and −4.

The syntax is defined once, as patterns that polars and `re` both accept. `parse_numbers` applies them to a
column, and `parse_number` to one text.
"""

import math
import re
from collections.abc import Iterable
from typing import cast

import polars as pl

from engine.data.value_format import DecimalMark

# Slightly below 2⁵³, above which float64 can't represent every integer.
MAX_EXACT_INTEGER = 9e15

INFINITY_PATTERN = r"(?i)^[-+]?(?:inf|infinity|∞)$"
# The syntax that `parse_literals` accepts.
FLOAT_LITERAL = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
# Canonical (machine-formatted) numbers. Excludes codes such as 007.
CANONICAL_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,2})?")

UNSIGNED_INTEGER = "0|[1-9][0-9]{0,14}"
# East Asian input methods type these for digits and for the punctuation of numbers and dates.
_FULL_WIDTH_FORMS = {chr(ord(character) + 0xFEE0): character for character in "0123456789.,+-%()/:"}
_FULL_WIDTH_TABLE = str.maketrans(_FULL_WIDTH_FORMS)
FULL_WIDTH_PATTERN = "[\uff05-\uff1a]"

# Unicode's currency symbols in the Basic Multilingual Plane. `re` has no `\p{Sc}`.
_CURRENCY = "$¢-¥\u058f\u060b\u07fe\u07ff৲৳৻૱௹฿៛\u20a0-\u20cf\ua838\ufdfc﹩＄￠￡￥￦"
_UNIT = rf"(?:US|[ACR])?\$|[{_CURRENCY}%]|EUR|USD|GBP|CHF|kr|zł|Kč"
_SPACE = "[ \u00a0\u202f\u2009'’]"
_EXPONENT = r"(?:[eE][-+]?[0-9]+)?"
# The mark could be a decimal or a thousands separator, as in 1,234.
_AMBIGUOUS_MARK = r"^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
# Zero in the spreadsheet accounting format, such as `$ -`.
_ACCOUNTING_ZERO = rf"^(?:[{_CURRENCY}]\s*-|-\s*[{_CURRENCY}])$"
_NUMBER_MARK = rf"[-+.,()eE\s−–‐‑]|{_SPACE}|{_UNIT}"
NUMBER_PREFILTER = rf"^(?:{_NUMBER_MARK})*[0-9](?:[0-9]|{_NUMBER_MARK})*$|{_ACCOUNTING_ZERO}"
# (pattern, replacement), applied in order. They remove one unit, and turn each form of minus into a hyphen.
_AFFIX_REWRITES = (
    ("^[−–‐‑]", "-"),
    (_ACCOUNTING_ZERO, "0"),
    (
        rf"^([-+(]?)\s*(?:{_UNIT})\s*([-+(]?[0-9.,][^{_CURRENCY}%]*)$"
        rf"|^([^{_CURRENCY}%]*[0-9]\)?)\s*(?:{_UNIT})([-)]?)$",
        "${1}${2}${3}${4}",
    ),
    (r"^\(([0-9.,].*)\)$", "-${1}"),
    (r"^([0-9].*[0-9]|[0-9])-$", "-${1}"),
    (r"^[−–]\s*|^-\s+", "-"),
)
_SCALAR_REWRITES = [
    (re.compile(pattern), re.sub(r"\$\{(\d)}", r"\\g<\1>", replacement))
    for pattern, replacement in _AFFIX_REWRITES
]
GROUP_SEPARATORS: dict[DecimalMark, DecimalMark] = {".": ",", ",": "."}
"""The thousands separator for each decimal mark. It is also the other decimal mark."""


def _build_number_pattern(decimal_mark: DecimalMark) -> str:
    """Return the regular expression for a number with the mark `decimal_mark` and optional digit grouping."""
    mark, group_separator = (r"\.", ",") if decimal_mark == "." else (",", r"\.")
    integer_patterns = [
        "[0-9]+",
        *(rf"[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{3}})+" for separator in (group_separator, _SPACE)),
        rf"[1-9][0-9]?(?:{group_separator}[0-9]{{2}})+{group_separator}[0-9]{{3}}"
        if decimal_mark == "."
        else "[0-9]",  # Indian digit grouping (12,34,567) applies only with a decimal point
    ]
    integer = "|".join(integer_patterns)
    return rf"^[-+]?(?:(?:{integer})(?:{mark}[0-9]*)?|{mark}[0-9]+){_EXPONENT}$"


_NUMBER_PATTERNS = {mark: _build_number_pattern(mark) for mark in GROUP_SEPARATORS}
_GROUPING_PATTERNS = {mark: f"[{separator}]|{_SPACE}" for mark, separator in GROUP_SEPARATORS.items()}
# With each decimal mark: a text such as 1,234 whose only mark would be a thousands separator.
_AMBIGUOUS_GROUPING_PATTERNS = {
    mark: _AMBIGUOUS_MARK.replace("[.,]", f"[{separator}]") for mark, separator in GROUP_SEPARATORS.items()
}


def is_canonical(texts: pl.Series, mark: DecimalMark) -> pl.Series:
    """Return the mask of `texts` that are unformatted numbers such as -1.5e3, with the decimal `mark`.

    Such numbers have no digit grouping, unit or leading zeros.
    """
    return texts.str.contains("^" + CANONICAL_NUMBER.pattern.replace(r"\.", f"[{mark}]") + "$")


def has_only_unsigned_integers(texts: pl.Series) -> bool:
    """Return whether all non-null `texts` are unsigned integers without leading zeros."""
    # The first cells rule out most columns, without the cost of compiling the pattern.
    has_only_digits = all(text.isdigit() for text in texts.head(20).to_list() if text is not None)
    return has_only_digits and texts.str.contains(f"^(?:{UNSIGNED_INTEGER})$").all()


def normalize_full_width_texts(texts: pl.Series) -> pl.Series:
    """Replace the full-width digits and punctuation in `texts` with their ASCII forms."""
    return (
        texts.str.replace_many(_FULL_WIDTH_FORMS) if texts.str.contains(FULL_WIDTH_PATTERN).any() else texts
    )


def is_number_like(texts: pl.Series) -> pl.Series:
    """Return a mask of the `texts` that may be a formatted number.

    It is a fast prefilter, with no false negatives and few false positives.
    """
    return texts.str.contains(NUMBER_PREFILTER)


def has_exact_floats(columns: Iterable[pl.Series]) -> bool:
    """Return whether all numbers in `columns` are finite and below `MAX_EXACT_INTEGER` in magnitude.

    A larger value could be a long identifier that lost digits.
    """
    numeric_columns = [series for series in columns if series.dtype != pl.String]
    # `min` and `max` ignore NaN, but it propagates through `sum`.
    bounds = (bound for series in numeric_columns for bound in (series.sum() * 0, series.min(), series.max()))
    return all(abs(cast("float", bound or 0)) < MAX_EXACT_INTEGER for bound in bounds)


def format_numbers(values: pl.Series, decimal_mark: DecimalMark | None = None) -> pl.Series:
    """Format `values` as text with `decimal_mark` (default: a point), without a trailing `.0`.

    The text must later be parsed with the same mark; otherwise 1.234 could become 1234.
    """
    texts = values.cast(pl.String).str.strip_suffix(".0")
    return texts.str.replace(".", ",", literal=True) if decimal_mark == "," else texts


def extract_units(texts: pl.Series) -> pl.Series:
    """Return the currency or percent symbol of each text, or null."""
    return normalize_full_width_texts(texts).str.extract(f"({_UNIT})")


def extract_unit(text: str) -> str | None:
    """Return the currency or percent symbol of `text`, or None."""
    return match[0] if (match := re.search(_UNIT, text.replace("\uff05", "%"))) else None


def strip_affixes(texts: pl.Series) -> pl.Series:
    """Return the number `texts` without currency or percent symbols, and with negatives written as -5.

    Parentheses, trailing minus signs and Unicode dashes become a leading hyphen.
    """
    text = pl.first()
    for pattern, replacement in _AFFIX_REWRITES:
        text = text.str.replace(pattern, replacement)
    return texts.to_frame().select(text).to_series()


def parse_stripped_numbers(
    stripped_texts: pl.Series, decimal_mark: DecimalMark, has_digit_grouping: bool = True
) -> pl.Series:
    """Parse `stripped_texts`, the output of `strip_affixes`, with `decimal_mark`; null if invalid.

    Unless `has_digit_grouping`, a text such as 1,234 is invalid, because its separator may be a decimal mark.
    """
    text = pl.first()
    digits = text.str.replace_all(_GROUPING_PATTERNS[decimal_mark], "").str.replace(",", ".", literal=True)
    is_valid = text.str.contains(_NUMBER_PATTERNS[decimal_mark])
    if not has_digit_grouping:
        is_valid &= ~text.str.contains(_AMBIGUOUS_GROUPING_PATTERNS[decimal_mark])
    return parse_literals(stripped_texts.to_frame().select(pl.when(is_valid).then(digits)).to_series())


def parse_literals(texts: pl.Series) -> pl.Series:
    """Parse `texts` as float literals; null if invalid or not finite."""
    values = texts.cast(pl.Float64, strict=False)
    return apply_mask(values, values.is_finite())


def parse_numbers(texts: pl.Series, decimal_mark: DecimalMark, has_digit_grouping: bool = True) -> pl.Series:
    """Parse `texts` with the mark `decimal_mark`; null if invalid. Units are removed, not scaled: 12% is 12.

    Unless `has_digit_grouping`, a text such as 1,234 is invalid, because its separator may be a decimal mark.
    """
    if decimal_mark == ".":
        values = parse_literals(texts)
    else:
        values = apply_mask(
            parse_literals(texts.str.replace(",", ".", literal=True)), ~texts.str.contains(".", literal=True)
        )
    if values.null_count() > texts.null_count():
        unparsed_indices = (values.is_null() & texts.is_not_null()).arg_true()
        if is_number_like(unparsed_texts := normalize_full_width_texts(texts.gather(unparsed_indices))).any():
            values.scatter(
                unparsed_indices,
                parse_stripped_numbers(strip_affixes(unparsed_texts), decimal_mark, has_digit_grouping),
            )
    return values


def parse_number(text: str, decimal_mark: DecimalMark, has_digit_grouping: bool = True) -> float | None:
    """Parse one formatted number `text` with `decimal_mark`, or return None if it is invalid.

    This is `parse_numbers` without polars' overhead per call. Unless `has_digit_grouping`, an ambiguous
    text such as 1,234 is invalid.
    """
    if decimal_mark != "." or not FLOAT_LITERAL.fullmatch(text):
        text = text if text.isascii() else text.translate(_FULL_WIDTH_TABLE)
        for pattern, replacement in _SCALAR_REWRITES:
            text = pattern.sub(replacement, text, 1)
        if not re.fullmatch(_NUMBER_PATTERNS[decimal_mark], text) or (
            not has_digit_grouping and re.fullmatch(_AMBIGUOUS_GROUPING_PATTERNS[decimal_mark], text)
        ):
            return None
        text = re.sub(_GROUPING_PATTERNS[decimal_mark], "", text).replace(",", ".")
    return value if math.isfinite(value := float(text)) else None


def has_ambiguous_mark(stripped_texts: pl.Series) -> pl.Series:
    """Return the mask of texts, such as 1,234, whose mark could be a decimal or a thousands separator."""
    return stripped_texts.str.contains(_AMBIGUOUS_MARK)


def has_decimal_comma(texts: pl.Series) -> pl.Series:
    """Return the mask of number-like `texts` in which a comma precedes 1, 2 or more than 3 digits."""
    return texts.str.contains(r"[0-9],(?:[0-9]{1,2}|[0-9]{4,})\b") & is_number_like(texts)


def is_numeric_identifier(texts: pl.Series) -> pl.Series:
    """Return the mask of digit strings that float parsing would alter: 007, phone numbers and long ids."""
    return texts.str.contains(
        r"^(?:0[0-9]+|\+[0-9]{11,}|-?(?:[0-9]{16,}|9[0-9]{14})[1-9]0*|-?[0-9]{15}[1-9]0+)$"
    )


def apply_mask(values: pl.Series, mask: pl.Series) -> pl.Series:
    """Return `values` with null wherever `mask` is false."""
    return values if mask.all() else values.set(~mask.fill_null(False), None)

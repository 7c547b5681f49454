"""Parsing of text cells by column type and value format, for both uploads and predictions."""

from functools import lru_cache

import polars as pl

from app.ingest.values import dates, numbers
from engine.data.booleans import BOOLEAN_VALUES
from engine.data.table import ColumnType
from engine.data.value_format import ValueFormat
from engine.data.value_tokens import INVISIBLE_CHARACTERS, MISSING_TOKENS, normalize_unicode

_BOOLEAN_VALUES = BOOLEAN_VALUES | {"0": 0.0, "1": 1.0, "0.0": 0.0, "1.0": 1.0}
_PARSE_BOOLEANS = (
    pl.first()
    .str.to_lowercase()
    .replace_strict(_BOOLEAN_VALUES, default=None, return_dtype=pl.Float64)
    .cast(pl.Boolean)
)


def normalize_texts(texts: pl.Series, is_latin: bool = False) -> pl.Series:
    """Remove invisible characters, apply NFC, strip whitespace, and replace empty strings with null.

    `is_latin` skips the first two steps, for text known to have no code point from U+0300 upward.
    """
    # ASCII is detected by length, because compiling the pattern takes a millisecond for each column.
    is_latin = is_latin or texts.str.len_bytes().equals(texts.str.len_chars())
    if not is_latin and texts.str.contains(rf"[\p{{Mn}}{INVISIBLE_CHARACTERS}]").any():
        texts = texts.str.replace_all(f"[{INVISIBLE_CHARACTERS}]", "").str.normalize("NFC")
    texts = texts.str.strip_chars()
    return numbers.apply_mask(texts, texts != "")


def mask_missing_texts(texts: pl.Series, missing_values: tuple[str, ...]) -> pl.Series:
    """Replace the `texts` that are in `missing_values` with null."""
    return numbers.apply_mask(texts, ~texts.is_in(missing_values)) if missing_values else texts


def is_missing_token(texts: pl.Series) -> pl.Series:
    """Return the mask of `texts` that are in `MISSING_TOKENS`, ignoring case."""
    return texts.str.to_lowercase().is_in(MISSING_TOKENS)


@lru_cache(maxsize=256)
def parse_missing_numbers(value_format: ValueFormat) -> frozenset[float]:
    """Return the values of the entries of `value_format.missing` that are numbers."""
    values = set()
    for text in value_format.missing:
        point_decimal_value = numbers.parse_number(
            text, ".", value_format.decimal_mark == "." and value_format.grouped
        )
        values.add(numbers.parse_number(text, ",") if point_decimal_value is None else point_decimal_value)
    return frozenset(value for value in values if value is not None)


def mask_missing_numbers(values: pl.Series, value_format: ValueFormat) -> pl.Series:
    """Return `values` with null for each number that equals an entry of `value_format.missing`.

    The comparison is numeric: the value -200 matches the entry `-200,0` if the decimal mark is a comma.
    """
    if not value_format.missing:
        return values
    return numbers.apply_mask(values, ~values.is_in(list(parse_missing_numbers(value_format))))


def convert_texts(texts: pl.Series, column_type: ColumnType, value_format: ValueFormat) -> pl.Series:
    """Convert normalized `texts` to the storage dtype of `column_type`, with null for invalid cells.

    Units are removed without being checked, and every thousands separator is accepted.
    """
    if column_type == "number":
        return numbers.parse_numbers(texts, value_format.decimal_mark)
    if column_type == "boolean":
        return texts.to_frame().select_seq(_PARSE_BOOLEANS).to_series()
    if column_type == "category":
        return texts
    utc_offset_minutes = value_format.utc_offset_minutes
    if not value_format.clock_only and (iso_times := dates.parse_iso_times(texts)):
        return iso_times.convert_to_utc_offset(utc_offset_minutes).cast(pl.Datetime("us"))
    # General date parsing is slow and dates repeat, so parse each distinct text once.
    distinct_texts = texts.unique()
    ascii_texts = numbers.normalize_full_width_texts(distinct_texts)
    values = (
        dates.parse_time_of_day(ascii_texts)
        if value_format.clock_only
        else dates.parse_datetimes(ascii_texts, value_format.date_order).convert_to_utc_offset(
            utc_offset_minutes
        )
    )
    return texts.replace_strict(distinct_texts, values, return_dtype=pl.Int64).cast(pl.Datetime("us"))


def read_cells(
    texts: pl.Series, column_type: ColumnType, value_format: ValueFormat
) -> tuple[pl.Series, pl.Series]:
    """Parse `texts` as `column_type` in exactly `value_format`; return the values and an invalid-cell mask.

    A missing cell is null but not invalid.
    """
    texts = mask_missing_texts(normalize_texts(texts), value_format.missing)
    if column_type != "number":
        values = convert_texts(texts, column_type, value_format)
    elif (
        value_format.decimal_mark != "."
        or (values := numbers.parse_literals(texts)).null_count() > texts.null_count()
    ):
        values = numbers.parse_numbers(texts, value_format.decimal_mark, value_format.grouped)
        units = numbers.extract_units(texts)
        rejected_units = [unit for unit in units.unique() if not is_unit_accepted(unit, value_format)]
        if rejected_units:
            values = numbers.apply_mask(values, ~units.is_in(rejected_units).fill_null(False))
    is_invalid = values.is_null() & texts.is_not_null()
    if is_invalid.any():
        is_invalid &= ~is_missing_token(texts).fill_null(False)
    return mask_missing_numbers(values, value_format) if column_type == "number" else values, is_invalid


def is_unit_accepted(unit: str | None, value_format: ValueFormat) -> bool:
    """Return whether a number with the symbol `unit` is unambiguous in a column of `value_format`.

    Currencies aren't interchangeable, and in a column without a percent sign, 5% may be 5 or 0.05.
    """
    return unit in (None, value_format.unit) or (value_format.unit is None and unit != "%")


def read_cell(text: str, column_type: ColumnType, value_format: ValueFormat) -> float | str | None:
    """Parse one `text` as `column_type` in `value_format`, without polars' overhead of up to 1 ms.

    Return a number, seconds since 1970, 0 or 1 for a boolean, a level, or None if `text` is missing. Raise
    `ValueError` if it is invalid, or is a datetime that is not ISO 8601: then fall back to `read_cells`.
    """
    text = (text if text.isascii() else normalize_unicode(text)).strip()
    if not text or text in value_format.missing:
        return None
    if column_type == "category":
        return text
    if column_type == "number":
        value = numbers.parse_number(text, value_format.decimal_mark, value_format.grouped)
        if value is not None and is_unit_accepted(numbers.extract_unit(text), value_format):
            return None if value_format.missing and value in parse_missing_numbers(value_format) else value
    if column_type == "boolean" and text.lower() in _BOOLEAN_VALUES:
        return _BOOLEAN_VALUES[text.lower()]
    if text.lower() in MISSING_TOKENS:
        return None
    if column_type == "datetime" and not value_format.clock_only:
        return dates.parse_iso_text(text, value_format.utc_offset_minutes)
    raise ValueError(f"{text[:100]!r} is not a {column_type} in a format that the scalar parser reads")

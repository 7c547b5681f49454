"""Column-level notes that report parsing assumptions and suspicious values."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator

from app.ingest.columns.converter import ColumnConverter
from app.ingest.columns.first_occurrences import FirstOccurrence
from app.ingest.columns.observations import ColumnObservations
from app.ingest.columns.type_inference import ColumnPlan
from app.ingest.raw_table import format_additional_count, quote_text
from app.ingest.schemas import Note
from engine.data.levels import is_na_like
from engine.data.value_tokens import CENTURY_PIVOT

_TOTALS_LABEL = re.compile(r"(?:.{1,40} )?(?:sub-?)?totals?:?|summe|gesamt")
_DATE_NAME = re.compile(r"(?i:(?<![a-z])(?:date|day|time|datum|fecha))|Date|Day|Time")
# The first day of each year as a spreadsheet serial date.
_SERIAL_DATE_OF_1980, _SERIAL_DATE_OF_2060 = 29_221, 58_441
# (code, first cell, description). The note doesn't apply if the cell is None.
_Finding = tuple[str, FirstOccurrence | None, str]


def iter_column_notes(
    name: str, plan: ColumnPlan, converter: ColumnConverter, line_label: str
) -> Iterator[Note]:
    """Yield the notes on parsing assumptions and suspicious values in the column `name`.

    `converter` has converted the column with `plan`. `line_label` is `line`, `row` or `record`, for messages.
    """
    if not converter.observations.count_cells("non_empty"):
        yield Note(code="empty_column", message=f"{name!r} has no values.", columns=[name])
        return
    is_text = plan.type == "category"
    note_candidates = (
        _find_category_issues(name, converter.observations)
        if is_text
        else _find_conversion_issues(name, plan, converter)
    )
    for code, occurrence, description in note_candidates:
        if occurrence is not None:
            message = f"{name!r} has {occurrence.format_location(line_label)}. {description}"
            yield Note(code=code, message=message, columns=[name], line=occurrence.line)


def _describe_missing_cells(occurrence: FirstOccurrence | None) -> str:
    """Return a sentence such as `3 such cells were read as missing.` for the count in `occurrence`."""
    cell_count = occurrence.cell_count if occurrence else 0
    return f"{cell_count:,} such {'cell was' if cell_count == 1 else 'cells were'} read as missing."


def _find_conversion_issues(name: str, plan: ColumnPlan, converter: ColumnConverter) -> Iterator[_Finding]:
    """Yield `(code, first cell, description)` for invalid cells and parsing assumptions in column `name`.

    `converter` has converted the column to the non-category type in `plan`. The cell is None if the issue
    doesn't occur.
    """
    get_occurrence, value_format = converter.observations.occurrences.get, plan.value_format
    hint = f"Correct the file, or set `types={name}:category` to keep the column as text."
    description = f"It is not a {plan.type}; {_describe_missing_cells(converter.unparsed)} {hint}"
    yield "stray_text", converter.unparsed, description
    missing_token = get_occurrence("missing_token")
    yield "missing_values", missing_token, _describe_missing_cells(missing_token)
    if plan.type == "number":
        description = "The unit symbol was removed, and the number was not scaled."
        yield "unit_sign", get_occurrence(f"unit:{value_format.unit}"), description
        mark, separator = ("point", "comma") if value_format.decimal_mark == "." else ("comma", "point")
        description = "It was read as having a thousands separator. If not, set `decimal`."
        yield "thousands", None if get_occurrence(mark) else get_occurrence(f"{separator}?"), description
        minimum, maximum = converter.summary.minimum or 0, converter.summary.maximum or 0
        if minimum >= _SERIAL_DATE_OF_1980 and maximum < _SERIAL_DATE_OF_2060 and _DATE_NAME.search(name):
            description = (
                "The column was read as numbers, but may be a spreadsheet's serial dates. If so, format it "
                f"as dates and save the file again or, for a workbook, set `types={name}:datetime`."
            )
            yield "serial_dates", get_occurrence("number"), description
    if plan.type == "datetime" and not value_format.clock_only:
        description = "Times are kept in this UTC offset, and a model converts other zones to it."
        if converter.observations.get_utc_offset() is None:
            description = "The UTC offsets differ, so each time is read in its own local time."
        yield "time_zone", get_occurrence("zoned"), description
        description = f"Two-digit years were read as {1900 + CENTURY_PIVOT} to {1999 + CENTURY_PIVOT}."
        if value_format.date_order:
            description += f" The assumed order is {value_format.date_order}; `date_order` sets it."
        yield "short_year", get_occurrence("short_year"), description
        if time_name := value_format.time_column:
            description = f"The times in {time_name!r} were added to the dates. No time means midnight."
            yield "time_added", get_occurrence("date"), description


def _find_category_issues(name: str, observations: ColumnObservations) -> Iterator[_Finding]:
    """Yield `(code, first cell, description)` for suspicious values in the category column `name`.

    These are numeric codes such as 007, mixed types, case variants and labels such as `Total`. The cell is
    None if `observations` has no such value.
    """
    occurrences, value_count = observations.occurrences, observations.value_count
    if "code" in occurrences and observations.count_cells("number") == value_count:
        description = f"The column was kept as text. To parse it as numbers, set `types={name}:number`."
        yield "codes", occurrences["code"], description
    else:
        for kind, column_type in (("number", "number"), ("date", "datetime")):
            if 2 * observations.count_cells(kind) >= value_count:
                description = (
                    f"The column was kept as text, although most cells are {kind}s. To read such cells as "
                    f"missing, list them in `missing` or set `types={name}:{column_type}`."
                )
                yield "mixed_column", occurrences.get("other"), description
    variants_by_label = defaultdict(list)
    for level, occurrence in observations.levels.items():
        label = " ".join(unicodedata.normalize("NFKC", level).casefold().split())
        variants_by_label[label].append(occurrence)
    if collisions := [variants for variants in variants_by_label.values() if len(variants) > 1]:
        most_frequent, variant, *_ = sorted(collisions[0], key=lambda occurrence: -occurrence.cell_count)
        quoted_level = quote_text(most_frequent.text)
        description = f"It differs from {quoted_level} only by case or spacing, and is a separate level."
        yield "case_variants", variant, description + format_additional_count(len(collisions))
    totals = (variants[0] for label, variants in variants_by_label.items() if _TOTALS_LABEL.fullmatch(label))
    description = "The row was kept. If it is a total of other rows, remove it."
    yield "possible_totals_row", next(totals, None), description


def describe_target_ambiguity(name: str, observations: ColumnObservations, line_label: str) -> str | None:
    """Return the error message for using the text column `name` as a target, or None if that is valid.

    It is invalid if `observations` has a level such as `NA`, which may be a class or a missing value.
    """
    for level, occurrence in observations.levels.items():
        if (is_na_like(level) and level.lower() != "unknown") or level in ("-", "--", "."):
            return (
                f"The target {name!r} has {occurrence.format_location(line_label)}, which may "
                f"be a class or a missing value. Reparse the dataset with `missing={level}` to drop those "
                "rows, or with an empty `missing=` to keep it as a class."
            )
    return None

"""Separator detection and the fallback CSV parser, which is slow but exact and tracks line numbers.

Polars parses most blocks. After an unmatched quote, both polars and the `csv` module may silently merge the
following lines into one field, so such blocks are parsed here.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import islice

from app.core.errors import ServiceError
from app.ingest.limits import MAX_COLUMNS, check_column_count
from app.ingest.raw_table import Record, build_input_error
from app.ingest.values.numbers import FLOAT_LITERAL

# Separator for single-column files: the ASCII unit separator.
NO_SEPARATOR = "\x1f"

# In order of preference. The comma is last because it is the most likely to occur inside a value.
_COMMON_SEPARATORS = "\t;|,"
_RARE_SEPARATORS = "\x01^~"
_MAX_SAMPLE_RECORDS = 200
_LINE = re.compile(r"([^\r\n]*)(?:\r*\n|\r|\Z)")
# For text without CR. `re` skips to one character several times faster than to either of two.
_LF_LINE = re.compile(r"([^\n]*)\n?")
_LINE_END = re.compile(r"\r*\n|\r")
_NUMBER_WITH_COMMAS = re.compile(r"[-+]?(?:[0-9]+,[0-9]+|[0-9]{1,3}(?:[.,][0-9]{3})+[.,][0-9]+)")


class RecordParser:
    """Iterator over the records of `text`, whose first line has the number `line`.

    Unless `is_final`, iteration stops before a record with an unclosed quote. `position` and `line` always
    refer to the first record not yet yielded.
    """

    def __init__(self, text: str, separator: str, line: int = 1, is_final: bool = True) -> None:
        """Start at offset 0 of `text`, on line number `line`. `is_final` means that `text` ends the file."""
        self._text, self._separator, self._is_final = text, separator, is_final
        self.position, self.line = 0, line

    def __iter__(self) -> Iterator[Record]:
        """Yield `(line number, cells)` for each CSV record, with whitespace stripped from the cells."""
        line_pattern = _LINE if "\r" in self._text else _LF_LINE
        while self.position < len(self._text):
            match = line_pattern.match(self._text, self.position)
            assert match is not None
            cells, end_offset, line_count = (
                match[1].split(self._separator.strip(" ") or None, MAX_COLUMNS),
                match.end(),
                1,
            )
            if '"' in match[1]:
                parsed_record = self._parse_quoted_record(match[1], end_offset)
                if parsed_record is None:
                    return
                cells, end_offset = parsed_record
                line_count = len(_LINE_END.findall(self._text, self.position, end_offset))
            line = self.line
            self.position, self.line = end_offset, line + line_count
            yield line, list(map(str.strip, cells))

    def _parse_quoted_record(self, first_line: str, line_end_offset: int) -> tuple[list[str], int] | None:
        """Return the cells and end offset of the record at `self.position`, or None if it is incomplete.

        `first_line`, the record's first line, contains a quote and ends at `line_end_offset`. Raise a 422 for
        an unclosed quote.
        """
        # Some programs escape a quote as \" instead of the standard "".
        for has_backslash_escapes in (False, True) if '\\"' in first_line else (False,):
            cells, end_offset = self._parse_fields(has_backslash_escapes)
            if end_offset is not None:
                return cells, end_offset
            if cells and not self._is_final:
                return None
        # Balanced quotes that don't enclose the cell are literal text, as in: "Weird Al" Yankovic.
        cells = first_line.split(self._separator)
        if all(cell.count('"') % 2 == 0 for cell in cells):
            return cells, line_end_offset
        detail = (
            f'Line {self.line} has a quote that is not closed. Close it, or write it as "" within quotes.'
        )
        raise build_input_error("malformed_csv", detail)

    def _parse_fields(self, has_backslash_escapes: bool) -> tuple[list[str], int | None]:
        """Return the cells and end offset of the record at the text offset `self.position`.

        On failure the offset is None, and the cells are `[""]` if a quote is open at the end of the text. If
        `has_backslash_escapes`, a backslash escapes a quote; otherwise quotes are doubled.
        """
        field_pattern, unclosed_pattern = _compile_field_patterns(self._separator, has_backslash_escapes)
        cells: list[str] = []
        offset = self.position
        while match := field_pattern.match(self._text, offset):
            quoted_text, cell, separator = match.groups()
            if quoted_text is not None:
                cell = (
                    re.sub(r'\\(["\\])', r"\1", quoted_text)
                    if has_backslash_escapes
                    else quoted_text.replace('""', '"')
                )
            cells.append(cell)
            offset = match.end()
            if separator is None or len(cells) > MAX_COLUMNS:
                return cells, offset
        return [""] * bool(unclosed_pattern.match(self._text, offset)), None


@cache
def _compile_field_patterns(
    separator: str, has_backslash_escapes: bool
) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return patterns for one field with its terminator, and for a quoted field that is never closed.

    Fields are delimited by `separator`. If `has_backslash_escapes`, a backslash escapes a quote; otherwise
    quotes are doubled.
    """
    separator_class = r" \t" if separator == " " else re.escape(separator)
    padding = " *+" if separator == "\t" else r"[ \t]*+"
    quoted_content = r'(?:[^"\\]++|\\.)*+' if has_backslash_escapes else '(?:[^"]++|"")*+'
    # Exports use ="007" to stop spreadsheets from removing leading zeros.
    cell = rf'{padding}(?:=?"({quoted_content})"|(?!")([^{separator_class}\r\n]*+))'
    field = rf"{cell}(?:{padding}(?:\r*\n|\r|\Z)|({'' if separator == ' ' else padding}[{separator_class}]))"
    return re.compile(field, re.DOTALL), re.compile(rf'{padding}"{quoted_content}\\?\Z', re.DOTALL)


def detect_separator(text: str) -> str:
    """Return the separator that splits `text` most consistently, or `NO_SEPARATOR` for a single column."""
    candidates = [candidate for candidate in _COMMON_SEPARATORS if candidate in text]
    if len(candidates) == 1 and any(len(row) > 1 for row in _parse_sample_rows(text, candidates[0], 1)):
        return candidates[0]
    rows_by_separator = {candidate: _parse_sample_rows(text, candidate) for candidate in candidates}
    scores = {candidate: _score_split_consistency(rows) for candidate, rows in rows_by_separator.items()}
    if max(scores.get(";", 0), scores.get("\t", 0)) > 1 and "," in scores:
        # Commas that are all between digits are decimal commas.
        scores[","] = _score_split_consistency(
            _parse_sample_rows(re.sub(r"(?<=[0-9]),(?=[0-9])", "", text), ",")
        )
    top_scoring_separator = max(scores, key=lambda candidate: scores[candidate], default=None)
    if top_scoring_separator is not None and (rows := rows_by_separator[top_scoring_separator]):
        check_column_count(len(rows[0]))
        if len(rows[0]) > 1 or (
            scores[top_scoring_separator] >= 0.8
            and not _is_single_number_column(rows[1:], top_scoring_separator)
        ):
            return top_scoring_separator
    for candidate in _RARE_SEPARATORS:
        if candidate in text and _score_split_consistency(_parse_sample_rows(text, candidate)) == 2:
            return candidate
    return " " if _is_space_delimited(_parse_sample_rows(text, " ")) else NO_SEPARATOR


def _is_space_delimited(rows: list[list[str]]) -> bool:
    """Return whether `rows`, split on spaces, form a table.

    Spaces also separate words, so this requires numeric cells and a header of about the same width.
    """
    body_rows = rows[1:]
    if _score_split_consistency(body_rows) < 1.95 or len(rows[0]) < max(len(body_rows[-1]) - 1, 2):
        return False
    cells = [cell for row in body_rows for cell in row]
    number_count = sum(bool(FLOAT_LITERAL.fullmatch(cell)) for cell in cells)
    return 2 * number_count >= len(cells) or number_count >= len(body_rows) > 1


def _parse_sample_rows(text: str, separator: str, max_rows: int = _MAX_SAMPLE_RECORDS) -> list[list[str]]:
    """Return up to `max_rows` non-blank rows split on `separator`, stopping at a parse error."""
    rows: list[list[str]] = []
    with suppress(ServiceError):
        records = (cells for _, cells in RecordParser(text, separator) if len(cells) > 1 or any(cells))
        rows.extend(islice(records, max_rows))
    return rows


def _score_split_consistency(rows: list[list[str]]) -> float:
    """Return a score from 0 to 2 for how consistently a candidate separator has split `rows`.

    It is the fraction of rows with several cells, plus the fraction with the most frequent such cell count.
    """
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return (widths.total() + max(widths.values())) / len(rows) if widths else 0.0


def _is_single_number_column(rows: list[list[str]], separator: str) -> bool:
    """Return whether `separator` is a comma that splits `rows` only inside numbers, such as 1,5."""
    return separator == "," and all(
        len(row) == 1 or _NUMBER_WITH_COMMAS.fullmatch(",".join(row)) for row in rows
    )

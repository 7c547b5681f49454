"""Detection of totals rows and footnotes at the end of a table."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from app.ingest.layout.classified_row import PLACEHOLDERS, ClassifiedRow, classify_records
from app.ingest.raw_table import Block, RowNotes, format_cells
from app.ingest.values import numbers
from app.ingest.values.cells import is_missing_token

_AGGREGATE_LABEL = re.compile(
    r"(?:(?:grand|overall|sub)[ -]?)?(?:totals?|totale|totaal|sum|summe|gesamt|gesamtsumme|insgesamt"
    r"|suma|somme|total général|average|avg|mean|median|mittelwert|moyenne|all|count|min|max)"
    r"(?: ?\(.*\))? ?:?",
    re.IGNORECASE,
)
_COMMENT_PREFIX = re.compile(
    r"# |// |\*+ ?\w|©|\(?[0-9,]+ (?:rows?|records?)\b|(?:sources?|notes?|quelle)\s*:"
    r"|(?:generated|exported|printed|created|downloaded) (?:on|by|at|from|with)\b|page [0-9]|end of "
    r"|```|[-+=]{5,}$",
    re.IGNORECASE,
)
_FOOTNOTE_MARKER = re.compile(r"[(\[]?(?:[0-9]{1,2}|[a-z]|[*†‡]+)[)\].]?")
_SUM_LABEL = re.compile("tot|sum|gesamt", re.IGNORECASE)
MAX_FOOTER_ROWS = 20


@dataclass
class RunningTotal:
    """Sum and count of a column's values in all blocks before the last, for verifying a totals row."""

    total: float = 0
    count: int = 0

    def add_values(self, values: pl.Series) -> None:
        """Add the non-null `values` to the sum and the count."""
        self.total += float(values.sum())
        self.count += values.count()


def is_comment(text: str) -> bool:
    """Return whether `text` begins like a comment or footnote, such as `# `, `Source:` or `(3 rows)`."""
    return bool(_COMMENT_PREFIX.match(text))


def drop_footer(block: Block, running_totals: Sequence[RunningTotal], notes: RowNotes) -> Block:
    """Return `block` without up to `MAX_FOOTER_ROWS` trailing totals rows and footnotes.

    `running_totals` has each column's sum over the preceding blocks. Dropped rows are added to `notes`.
    """
    row_count = end_index = block.cells.height
    footnotes_start_index = _find_footnotes_start(block)
    while end_index > max(row_count - MAX_FOOTER_ROWS, 1):
        texts, line = format_row(block, end_index - 1), block.lines[end_index - 1]
        preceding_rows = block.cells.head(end_index - 1)
        if end_index <= footnotes_start_index and _is_totals_row(texts, block, end_index - 1, running_totals):
            notes.add_note("totals_row", line, f"({format_cells(texts)}) is a totals row, and was dropped.")
        elif end_index > footnotes_start_index or _is_footnote(
            texts, preceding_rows, is_separated=bool((np.diff(block.lines[:end_index][-6:]) > 1).sum() == 1)
        ):
            notes.add_note("remark_rows", line, f"({format_cells(texts)}) is a comment, and was dropped.")
        else:
            if _has_new_sum_label(texts, preceding_rows):
                description = "was kept. If it is a total of other rows, remove it."
                notes.add_note("possible_totals_row", line, f"({format_cells(texts)}) {description}")
            break
        end_index -= 1
    return block.filter_rows(np.arange(row_count) < end_index)


def _find_footnotes_start(block: Block) -> int:
    """Return the index of the first row of trailing notes or a legend, or the row count if there are none.

    Such rows follow an empty line, and either are numbered footnotes or have text in a numeric column.
    Apart from footnote markers, they have no typed value in a numeric column.
    """
    row_count = block.cells.height
    section_start_indices = np.flatnonzero(np.diff(block.lines) > 1) + 1
    start_indices = section_start_indices[section_start_indices >= row_count - MAX_FOOTER_ROWS].tolist()
    if not start_indices:
        return row_count
    (last_row,) = classify_records([(0, format_row(block, row_count - 1))])
    for start_index in start_indices:
        numeric_indices = [
            i for i, series in enumerate(block.cells[:start_index, :50]) if is_mostly_numeric(series)
        ]
        # Every record with a multi-line cell begins a section, and the last row alone usually rules it out.
        if last_row.count_values(numeric_indices) and not _is_numbered_footnote(last_row, numeric_indices):
            continue
        rows = classify_records([(0, format_row(block, index)) for index in range(start_index, row_count)])
        unnumbered_rows = [row for row in rows if not _is_numbered_footnote(row, numeric_indices)]
        texts = {
            row.cells[index].lower() for row in unnumbered_rows for index in numeric_indices
        } - PLACEHOLDERS
        has_values = any(row.count_values(numeric_indices) for row in unnumbered_rows)
        if not has_values and (len(unnumbered_rows) < len(rows) or len(texts) > 1 < len(rows)):
            return int(start_index)
    return row_count


def _is_numbered_footnote(row: ClassifiedRow, numeric_indices: Sequence[int]) -> bool:
    """Return whether `row` has only a marker such as `1` or `[a]` and, in the next cell, a sentence.

    `numeric_indices` are the table's numeric columns, in which a sentence can't be data.
    """
    if row.non_empty_count != 2 or not _FOOTNOTE_MARKER.fullmatch(row.cells[0]) or not row.count_names([1]):
        return False
    is_sentence = row.cells[1].endswith(".") and row.cells[1].lower() not in PLACEHOLDERS
    if 1 in numeric_indices:
        return is_sentence or len(row.cells[1].split()) > 2
    return is_sentence and max(numeric_indices, default=0) > 1


def _has_totals_label(cells: Sequence[str]) -> bool:
    """Return whether the first non-empty cell is an aggregate label, such as `Total` or `Mean`."""
    return bool(_AGGREGATE_LABEL.fullmatch(next(filter(None, cells), "").strip()))


def is_possible_footer(cells: Sequence[str]) -> bool:
    """Return whether `cells`, the last row of a prediction request, may be a totals row or a footnote.

    It must have an aggregate label such as `Total`, or begin with a word and be at least half empty. A row of
    only numbers is data, even if they are the sums of the preceding rows.
    """
    is_sparse = 2 * sum(map(bool, cells)) <= len(cells)
    return _has_totals_label(cells) or (is_sparse and any(map(str.isalpha, cells[0])))


def _has_new_sum_label(texts: Sequence[str], preceding_rows: pl.DataFrame) -> bool:
    """Return whether the row `texts` begins with a label such as `Total` that `preceding_rows` lack."""
    index, label = next((index, text) for index, text in enumerate(texts) if text)
    is_sum_label = _has_totals_label(texts) and bool(_SUM_LABEL.search(label))
    return is_sum_label and not (preceding_rows[:, index] == label).any()


def format_row(block: Block, row_index: int) -> list[str]:
    """Return the cells of row `row_index` as text, with empty strings for nulls."""
    row = block.cells.row(row_index)
    return ["" if cell is None else cell if isinstance(cell, str) else f"{cell:.15g}" for cell in row]


def _parse_number_variants(series: pl.Series) -> list[pl.Series]:
    """Return `series` parsed as numbers with a decimal point and, if it has a comma, with a decimal comma.

    The column's decimal mark is not yet inferred. A `series` that is not text is the only element.
    """
    if series.dtype != pl.String:
        return [series]
    return [
        numbers.parse_numbers(series, "."),
        *([numbers.parse_numbers(series, ",")] if series.str.contains(",").any() else []),
    ]


def is_mostly_numeric(series: pl.Series) -> bool:
    """Return whether `series` is numeric, or most of its first 50 non-null cells look like numbers."""
    values = series.drop_nulls().head(50)
    return values.dtype != pl.String or 2 * numbers.is_number_like(values).sum() > len(values)


def _is_totals_row(
    texts: Sequence[str], block: Block, row_index: int, running_totals: Sequence[RunningTotal]
) -> bool:
    """Return whether row `row_index` of `block`, whose cells are `texts`, aggregates the preceding rows.

    `running_totals` has each column's sum over the preceding blocks. In a text column a label is
    insufficient, since `Total` is also a company name: the values must also match.
    """
    non_empty_indices = [index for index, text in enumerate(texts) if text]
    label_index, rows = non_empty_indices[0], block.cells.head(row_index + 1)
    if _AGGREGATE_LABEL.fullmatch(texts[label_index]):
        if (rows[:row_index, label_index] == texts[label_index]).any():
            return False
        if is_mostly_numeric(rows[:row_index, label_index]):
            return True
        non_empty_indices = non_empty_indices[1:]
        value_texts = pl.Series([texts[index] for index in non_empty_indices], dtype=pl.String)
        if not (numbers.is_number_like(value_texts) | is_missing_token(value_texts)).all():
            return False
        is_ambiguous_label = texts[label_index].lower() in ("max", "min", "count", "median")
        return not is_ambiguous_label and any(
            _is_last_cell_aggregate(rows[:, i], running_totals[i], is_labelled=True)
            for i in non_empty_indices[:20]
        )
    has_new_empty_cell = any(
        not text and not series.head(row_index).has_nulls() for text, series in zip(texts, rows, strict=True)
    )
    is_candidate = (
        row_index >= 2 and has_new_empty_cell
        if len(non_empty_indices) < len(texts)
        else row_index >= 5 and len(non_empty_indices) > 1
    )
    return is_candidate and all(
        _is_last_cell_aggregate(rows[:, index], running_totals[index]) for index in non_empty_indices
    )


def _is_last_cell_aggregate(
    series: pl.Series, running_total: RunningTotal, is_labelled: bool = False
) -> bool:
    """Return whether the last cell of `series` equals the sum of the others plus `running_total`.

    If `is_labelled` (the row has a label such as `Total`), also accept the mean, and use a relative tolerance
    of 0.5% to allow for rounding.
    """
    if series.dtype == pl.String and not numbers.is_number_like(series.tail(1))[0]:
        return False
    for values in _parse_number_variants(series):
        last_value, preceding_values = values[-1], values[:-1].drop_nulls().to_numpy()
        if last_value is None or (np.count_nonzero(preceding_values) < 2 and not running_total.total):
            continue
        with np.errstate(all="ignore"):
            column_sum = preceding_values.sum() + running_total.total
            aggregates = (
                [column_sum, column_sum / (len(preceding_values) + running_total.count)]
                if is_labelled
                else [column_sum]
            )
            if np.isclose(last_value, aggregates, rtol=5e-3 if is_labelled else 1e-9, atol=0).any():
                return True
    return False


def _is_footnote(texts: Sequence[str], preceding_rows: pl.DataFrame, is_separated: bool) -> bool:
    """Return whether the row `texts`, which follows `preceding_rows`, is a mostly empty comment row.

    `is_separated` indicates a single jump in line numbers, such as a blank line, in the last few rows.
    """
    non_empty_count = sum(map(bool, texts))
    if not texts[0] or non_empty_count > max(len(texts) // 2, 1):
        return False
    if is_comment(texts[0]):
        return len(texts) > 1 or is_mostly_numeric(preceding_rows[:, 0])
    word_count = len(re.findall(r"[^\W\d]{2,}", texts[0]))
    if non_empty_count > 1 or not word_count:
        return False
    if is_mostly_numeric(preceding_rows[:, 0]):
        return word_count > 1
    is_unseen_text = not (preceding_rows[:, 0] == texts[0]).any()
    return is_unseen_text and len(texts) > 1 and (is_separated or (word_count > 3 and len(texts) > 2))

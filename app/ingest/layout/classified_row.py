"""Classification of a record's cells as typed values or text, for finding headers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, zip_longest

import numpy as np
import polars as pl

from app.ingest.raw_table import Record
from app.ingest.values import dates, numbers
from engine.data.value_tokens import MISSING_TOKENS

MISSING_CELLS = frozenset({"", *MISSING_TOKENS})
# Placeholders for a value, which therefore do not indicate a header.
PLACEHOLDERS = MISSING_CELLS | {"unknown", "tbd", "tba", "pending", "error", "inf", "-inf", "nd", "n.d.", "x"}


@dataclass(frozen=True)
class ClassifiedRow:
    """A record whose cells are classified as typed values or text."""

    line: int
    cells: list[str]
    is_value: list[bool]
    """Per cell: whether it is a number, date or boolean, and so unlikely to be a column name."""

    @property
    def non_empty_count(self) -> int:
        """The number of non-empty cells."""
        return len(self.cells) - self.cells.count("")

    @property
    def is_caption(self) -> bool:
        """Whether the first cell begins with `# ` or ends with a colon."""
        return self.cells[0].startswith("# ") or self.cells[0].endswith(":")

    def count_names(self, indices: Iterable[int]) -> int:
        """Count the cells at `indices` that could be column names: text other than missing-value tokens."""
        valid_indices = (index for index in indices if index < len(self.cells))
        return sum(not self.is_value[i] and self.cells[i].lower() not in MISSING_CELLS for i in valid_indices)

    def count_values(self, indices: Iterable[int]) -> int:
        """Count the cells at `indices` that are numbers, dates or booleans."""
        return sum(self.is_value[index] for index in indices if index < len(self.cells))

    def is_cell_repeated(self, rows: Sequence[ClassifiedRow], index: int) -> bool:
        """Return whether the non-empty cell `index` also occurs in that column of `rows`."""
        cell = self.cells[index]
        return bool(cell) and any(row.cells[index : index + 1] == [cell] for row in rows)


def classify_records(records: Sequence[Record]) -> list[ClassifiedRow]:
    """Return `records` with each cell classified as a typed value (number, date, boolean) or not."""
    texts = pl.Series(list(chain.from_iterable(cells for _, cells in records)), dtype=pl.String)
    is_value = np.isfinite(texts.cast(pl.Float64, strict=False).to_numpy())  # null becomes NaN
    non_numeric_texts = texts.filter(pl.Series(~is_value))
    distinct_texts = non_numeric_texts.unique()
    distinct_value_mask = (lowercase_texts := distinct_texts.str.to_lowercase()) == "true"
    distinct_value_mask |= lowercase_texts == "false"
    if distinct_texts.str.contains(r"\d").any():
        ascii_texts = numbers.normalize_full_width_texts(distinct_texts)
        distinct_value_mask |= numbers.is_number_like(ascii_texts) | dates.is_datetime_like(ascii_texts)
    if value_texts := set(distinct_texts.filter(distinct_value_mask).to_list()):
        is_value[~is_value] = list(map(value_texts.__contains__, non_numeric_texts.to_list()))
    value_flags, end_offsets = is_value.tolist(), accumulate(len(cells) for _, cells in records)
    return [
        ClassifiedRow(line, cells, value_flags[end_offset - len(cells) : end_offset])
        for (line, cells), end_offset in zip(records, end_offsets, strict=True)
    ]


def find_typed_columns(rows: Sequence[ClassifiedRow]) -> list[int]:
    """Return the indices of the columns that mostly contain numbers, dates or booleans.

    The leading `rows` may be titles or a header, so the first is ignored, or at least half if there are more
    than 8.
    """
    sample_rows = rows[len(rows) // 2 :][-40:] if len(rows) > 8 else rows[-max(len(rows) - 1, 1) :]
    type_scores = [
        sum(flags) for flags in zip_longest(*(row.is_value for row in sample_rows), fillvalue=False)
    ]
    for row in sample_rows:
        if row.non_empty_count != 1 and not all(row.is_value):  # the text of a title doesn't count
            for index, is_value in enumerate(row.is_value):
                if not is_value and row.cells[index].lower() not in MISSING_CELLS:
                    type_scores[index] -= 1
    return [index for index, score in enumerate(type_scores) if score > 0]

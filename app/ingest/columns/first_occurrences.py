"""Cells with line numbers, so that notes and errors can cite the first cell that matches a condition."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import repeat
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from app.core.series import convert_to_mask
from app.ingest.raw_table import quote_text
from engine.core.arrays import Mask


class FirstOccurrence(NamedTuple):
    """The number of matching cells, with the line and text of the first match."""

    cell_count: int
    line: int
    text: str

    def merge_occurrence(self, other_occurrence: FirstOccurrence | None) -> FirstOccurrence:
        """Return the earlier of `self` and `other_occurrence` by line, with their cell counts summed.

        Return `self` if `other_occurrence` is None.
        """
        if other_occurrence is None:
            return self
        first_occurrence = self if self.line < other_occurrence.line else other_occurrence
        return first_occurrence._replace(cell_count=self.cell_count + other_occurrence.cell_count)

    def format_location(self, line_label: str) -> str:
        """Format this cell's text and line number, as in `'1,234' on line 2` if `line_label` is `line`."""
        return f"{quote_text(self.text)} on {line_label} {self.line}"


@dataclass(frozen=True)
class LocatedCells:
    """Cells in line order. If `counts` is set, entry i represents `counts[i]` cells from `lines[i]` on."""

    texts: pl.Series
    lines: NDArray[np.int64]
    counts: NDArray[np.int64] | None = None

    @classmethod
    def merge_distinct_cells(cls, chunks: list[LocatedCells]) -> LocatedCells:
        """Merge deduplicated `chunks`, summing the counts and retaining the first line of equal texts."""
        if len(chunks) == 1:
            return chunks[0]
        groups = pl.concat(pl.DataFrame(vars(chunk)) for chunk in chunks).group_by("texts")
        texts, lines, counts = groups.agg(pl.min("lines"), pl.sum("counts")).sort("lines")
        return cls(texts, lines.to_numpy(), counts.to_numpy())

    def filter_cells(self, mask: pl.Series) -> LocatedCells:
        """Return the cells where `mask` is true, with their line numbers and counts."""
        if mask.all():
            return self
        return self._select_entries(self.texts.filter(mask), mask.to_numpy())

    def take_first_entries(self, entry_count: int) -> LocatedCells:
        """Return the first `entry_count` cell texts, with their line numbers and counts."""
        return self._select_entries(self.texts.head(entry_count), slice(entry_count))

    def _select_entries(self, texts: pl.Series, selection: slice | NDArray[np.bool_]) -> LocatedCells:
        """Return a `LocatedCells` of the filtered `texts`, with the lines and counts at `selection`."""
        return LocatedCells(
            texts, self.lines[selection], None if self.counts is None else self.counts[selection]
        )

    def drop_duplicates(self) -> LocatedCells:
        """Return one entry per distinct cell text, with its first line number and its occurrence count."""
        if self.counts is not None:
            return self
        distinct_cells = self.filter_cells(self.texts.is_first_distinct())
        if distinct_cells is self:
            return replace(self, counts=np.ones(len(self.texts), np.int64))
        return replace(distinct_cells, counts=self.texts.unique_counts().cast(pl.Int64).to_numpy())

    def iter_occurrences(self) -> Iterator[FirstOccurrence]:
        """Iterate over the cells as `FirstOccurrence` tuples of count, line number and text."""
        counts = repeat(1) if self.counts is None else self.counts.tolist()
        return map(FirstOccurrence, counts, self.lines.tolist(), self.texts.to_list(), strict=False)

    def find_first_occurrence(self, selection: pl.Series | Mask | None = None) -> FirstOccurrence | None:
        """Return the first cell in the mask `selection` with the selected cell count, or None if that is 0.

        By default, `selection` is the non-null cells.
        """
        if selection is None and self.counts is None and len(self.texts) and self.texts[0] is not None:
            return FirstOccurrence(self.texts.count(), int(self.lines[0]), str(self.texts[0]))
        selection = self.texts.is_not_null() if selection is None else selection
        if not selection.any():
            return None
        mask = convert_to_mask(selection) if isinstance(selection, pl.Series) else selection
        first_index = int(mask.argmax())
        cell_count = np.count_nonzero(mask) if self.counts is None else self.counts @ mask
        return FirstOccurrence(int(cell_count), int(self.lines[first_index]), str(self.texts[first_index]))

"""Dictionary encoding of low-cardinality text columns, so that each distinct text is processed once."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from app.core.series import drop_nulls

_SAMPLE_SIZE = 2_000
# This threshold admits up to about 9,000 equally frequent texts.
_MAX_DISTINCT_FRACTION = 0.9


@dataclass(frozen=True)
class DictionaryEncoding:
    """A column's distinct texts, the first row index of each, and one code per row."""

    texts: pl.Series
    """Distinct non-null texts, in order of first occurrence."""
    first_rows: NDArray[np.uint32]
    codes: pl.Series
    """Per row: the index into `texts`, or null."""

    @classmethod
    def from_series(cls, cells: pl.Series) -> DictionaryEncoding | None:
        """Dictionary-encode the text `cells`. Return None if they are few, or a sample is mostly distinct."""
        step = len(cells) // _SAMPLE_SIZE
        if (
            step < 2
            or cells.gather_every(step).head(_SAMPLE_SIZE).n_unique() > _MAX_DISTINCT_FRACTION * _SAMPLE_SIZE
        ):
            return None
        # New categories are numbered from 0 in order of first occurrence, so one hash pass suffices.
        codes = cells.cast(pl.Categorical(pl.Categories.random())).to_physical().rechunk()
        first_rows = codes.arg_unique()
        first_rows = (
            first_rows.filter(codes.gather(first_rows).is_not_null()) if codes.has_nulls() else first_rows
        )
        return cls(cells.gather(first_rows), first_rows.to_numpy(), codes)

    def count_occurrences(self) -> NDArray[np.int64]:
        """Return the number of rows that have each distinct text in `self.texts`."""
        return np.bincount(drop_nulls(self.codes).to_numpy())

    def expand_to_rows(self, values: pl.Series) -> pl.Series:
        """Expand `values`, one per distinct text in this dictionary, to one value per row of the column."""
        return values.gather(self.codes)

"""Column statistics stored as metadata, so that a spec can be validated without reading the dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import polars as pl
from numpy.typing import NDArray

from app.core.series import drop_nulls
from app.ingest.values.dates import MICROSECONDS_PER_SECOND
from engine.core.arrays import deduplicate_keys
from engine.data.table import MAX_EXACT_DISTINCT
from engine.data.words import MIN_PROSE_TEXTS, is_prose

TEXT_SAMPLE_SIZE = 20_000
_MIN_PROSE_BYTES = 16  # shorter values need no examination of their words


@dataclass
class ColumnSummary:
    """Accumulator of a column's missing count, distinct count and range (Unix seconds for datetimes)."""

    missing: int = 0
    distinct: int = 0
    minimum: float | None = None
    maximum: float | None = None
    is_prose: bool | None = None
    mean_text_bytes: float | None = None
    _distinct_keys: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))

    def add_values(self, values: pl.Series, missing_count: int, is_last: bool) -> None:
        """Update the missing count, distinct count and range with one block's `values`.

        `values` may be deduplicated, so `missing_count` is the block's number of null rows. `is_last`
        indicates the file's final block.
        """
        self.missing += missing_count
        if values.null_count() == len(values):
            return
        is_datetime = isinstance(values.dtype, pl.Datetime)
        physical_values = values.cast(pl.Int64) if is_datetime else values
        if self.distinct <= MAX_EXACT_DISTINCT:
            self._update_distinct_count(physical_values, is_last)
        if physical_values.dtype.is_numeric():
            scale = MICROSECONDS_PER_SECOND if is_datetime else 1
            block_minimum, block_maximum = (
                cast("float", physical_values.min()) / scale,
                cast("float", physical_values.max()) / scale,
            )
            self.minimum = block_minimum if self.minimum is None else min(self.minimum, block_minimum)
            self.maximum = block_maximum if self.maximum is None else max(self.maximum, block_maximum)

    def add_texts(self, values: pl.Series) -> None:
        """Set `is_prose` and `mean_text_bytes` from the text `values`, unless they are already set.

        Nothing is set until the column has `MIN_PROSE_TEXTS` distinct texts.
        """
        if (
            values.dtype == pl.String
            and self.is_prose is None
            and min(self.distinct, values.count()) >= MIN_PROSE_TEXTS
        ):
            self.is_prose, self.mean_text_bytes = summarize_texts(drop_nulls(values).head(TEXT_SAMPLE_SIZE))

    def _update_distinct_count(self, values: pl.Series, is_last: bool) -> None:
        """Update `distinct` with the `values` of one block, the file's final one if `is_last`.

        The count is exact up to `MAX_EXACT_DISTINCT`, and may be a lower bound above it.
        """
        if is_last and not self.distinct:
            self.distinct = _count_distinct_values(values)
            return
        values = drop_nulls(values)
        # Most numeric columns exceed the limit in their first rows, so the remainder can be skipped.
        for chunk in (values.slice(0, 2 * MAX_EXACT_DISTINCT), values.slice(2 * MAX_EXACT_DISTINCT)):
            if len(chunk) and self.distinct <= MAX_EXACT_DISTINCT:
                keys = _compute_distinct_keys(chunk)
                self._distinct_keys = deduplicate_keys(
                    np.concatenate([self._distinct_keys, keys[: MAX_EXACT_DISTINCT + 1]])
                )
                self.distinct = max(len(self._distinct_keys), len(keys))

    def to_dict(self) -> dict[str, Any]:
        """Return the statistics under their keys in the stored column metadata."""
        names = ("missing", "distinct", "minimum", "maximum")
        text_names = () if self.is_prose is None else ("is_prose", "mean_text_bytes")
        return {name: getattr(self, name) for name in (*names, *text_names)}


def summarize_texts(texts: pl.Series) -> tuple[bool, float]:
    """Return whether the non-null `texts` are natural-language text, and their mean length in bytes."""
    mean_bytes = cast("float", texts.str.len_bytes().mean() or 0.0)
    if mean_bytes < _MIN_PROSE_BYTES:
        return False, mean_bytes
    return is_prose(cast("Sequence[str]", texts.unique(maintain_order=True)), len(texts)), mean_bytes


def _count_distinct_values(values: pl.Series) -> int:
    """Return the number of distinct non-null `values`, of which there must be at least one."""
    if not values.dtype.is_float():
        return values.n_unique() - values.has_nulls()
    sorted_values = np.sort(values.to_numpy())[: values.count()]  # nulls become NaN, which sorts last
    return 1 + int(np.count_nonzero(sorted_values[1:] != sorted_values[:-1]))


def _compute_distinct_keys(values: pl.Series) -> NDArray[np.uint64]:
    """Return a uint64 key per distinct value: the bit pattern of a number, otherwise a hash."""
    if values.dtype.is_numeric():
        return deduplicate_keys((values.to_numpy() + 0).view(np.uint64))  # -0.0 + 0 is 0.0
    return values.unique().hash().to_numpy()

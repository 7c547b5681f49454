"""Streaming computation of one column's summary statistics."""

import math

import numpy as np
import polars as pl
from numpy.typing import NDArray

from app.core.series import copy_string_buffers, drop_nulls
from app.datasets.profile.schemas import ColumnProfile, Histogram, LevelCount
from app.ingest.values.dates import MICROSECONDS_PER_SECOND
from engine.core.arrays import Floats, deduplicate_keys
from engine.data.table import Column, Schema
from engine.preprocessing.column_exclusion import has_identifier_name, is_nearly_all_distinct

_QUANTILES = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
_BIN_COUNT = 30
_MAX_REPORTED_LEVELS = 20
_MAX_LEVEL_CHARACTERS = 200
# Limits across all columns on stored hashes (for distinct counts) and on level counters.
_MAX_TOTAL_HASHES, _MAX_TOTAL_LEVELS = 8_000_000, 1_000_000


class ColumnAccumulator:
    """Bounded-memory accumulator of a column's distinct count, level counts, moments and histogram."""

    def __init__(self, name: str, schema: Schema, is_fully_sampled: bool) -> None:
        """Create an empty accumulator for the column `name` of `schema`.

        The limits on stored hashes and levels are divided among the columns. If `is_fully_sampled`, the
        sample for `build_profile` has every row, and replaces the hashes and the bin counts of each batch.
        """
        column_info = schema.columns[name]
        self._name, self._info, self._schema = name, column_info, schema
        self._max_hashes = min(max(_MAX_TOTAL_HASHES // len(schema.columns), 1_000), 200_000)
        self._max_levels = min(max(_MAX_TOTAL_LEVELS // len(schema.columns), 200), 100_000)
        self._is_fully_sampled = is_fully_sampled and schema.row_count < self._max_hashes
        self._hashes = np.empty(0, np.uint64)
        self._pending_hashes: list[NDArray[np.uint64]] = []
        self._level_counts: pl.DataFrame | None = None
        # Values are scaled to [-1, 1] so that their squares can't overflow.
        self._scale = max(abs(column_info.minimum or 0), abs(column_info.maximum or 0)) or 1.0
        self._count, self._mean, self._sum_of_squares = 0, 0.0, 0.0
        self._edges: Floats | None = None
        self._bin_counts = np.zeros(0, np.int64)

    def add_batch(self, series: pl.Series) -> None:
        """Update the column's distinct count and distribution with the non-null values of `series`."""
        if not series.count():
            return
        if not self._is_fully_sampled:
            self._add_hashes(drop_nulls(series))
        if self._info.type in ("category", "boolean"):
            self._add_level_counts(drop_nulls(series))
        else:
            self._update_numeric_statistics(_convert_to_floats(series))

    def _add_hashes(self, series: pl.Series) -> None:
        """Add the hashes of `series` to the k-minimum-values sketch that estimates the distinct count.

        k is `_max_hashes`. Below k hashes the count is exact; otherwise it is estimated from the k-th
        smallest.
        """
        hashes = series.hash().to_numpy()
        if len(self._hashes) == self._max_hashes:
            hashes = hashes[hashes < self._hashes[-1]]
        self._pending_hashes.append(hashes)
        if sum(map(len, self._pending_hashes)) >= self._max_hashes:
            self._merge_hashes()

    def _merge_hashes(self) -> None:
        """Merge the pending hashes into the distinct-count sketch, retaining the `_max_hashes` smallest."""
        merged_hashes = deduplicate_keys(np.concatenate([self._hashes, *self._pending_hashes]))
        self._hashes, self._pending_hashes = merged_hashes[: self._max_hashes].copy(), []

    def _add_level_counts(self, series: pl.Series) -> None:
        """Add the value counts of `series` to the level counts.

        Above `_max_levels` levels, retain only the `_max_levels // 2` most frequent.
        """
        level_counts = series.alias("level").value_counts().cast({"count": pl.Int64})
        if self._level_counts is not None:
            level_counts = pl.concat([self._level_counts, level_counts]).group_by("level").sum()
        if level_counts.height > self._max_levels:  # retain the most frequent; counts become lower bounds
            level_counts = level_counts.top_k(self._max_levels // 2, by=["count", "level"])
        self._level_counts = level_counts.with_columns(copy_string_buffers(level_counts["level"]))

    def _update_numeric_statistics(self, values: Floats) -> None:
        """Add `values` to the histogram, the mean and the sum of squared deviations.

        The moments are merged by the pairwise formula of Chan et al.
        """
        scaled_values = values / self._scale
        batch_size, batch_mean = len(values), float(scaled_values.mean())
        mean_delta, total_count = batch_mean - self._mean, self._count + batch_size
        self._sum_of_squares += (
            float(np.square(scaled_values - batch_mean).sum())
            + mean_delta**2 * self._count * batch_size / total_count
        )
        self._count, self._mean = total_count, self._mean + mean_delta * batch_size / total_count
        if self._edges is None:
            self._edges = self._compute_bin_edges(values)
            self._bin_counts = np.zeros(len(self._edges) - 1, np.int64)
        if not self._is_fully_sampled:
            self._bin_counts += _count_by_bin(np.sort(values), self._edges)

    def _compute_bin_edges(self, values: Floats) -> Floats:
        """Return histogram edges over the column's range, integer-aligned if `values` are all integers."""
        minimum, maximum = self._info.minimum or 0.0, self._info.maximum or 0.0
        is_integer = (
            minimum.is_integer() and maximum.is_integer() and bool((values == np.floor(values)).all())
        )
        if (minimum == maximum or is_integer) and maximum - minimum <= 2 * _BIN_COUNT and self._scale < 1e15:
            return minimum - 0.5 + np.arange(maximum - minimum + 2)
        if is_integer and self._scale < 1e15:  # every bin spans the same number of integers
            bin_width = math.ceil((maximum - minimum + 1) / _BIN_COUNT)
            return minimum - 0.5 + bin_width * np.arange(math.ceil((maximum - minimum + 1) / bin_width) + 1.0)
        fractions = np.linspace(0, 1, _BIN_COUNT + 1)
        inner_edges = np.clip(minimum * (1 - fractions) + maximum * fractions, minimum, maximum)
        return np.concatenate(
            [[minimum], np.unique(inner_edges[(inner_edges > minimum) & (inner_edges < maximum)]), [maximum]]
        )

    def _count_distinct_values(self, sample: pl.Series, sorted_values: Floats | None) -> tuple[int, bool]:
        """Return the column's distinct count, and whether it is exact.

        `sample` is its row sample and, for a numeric column, `sorted_values` has the non-null values of that.
        """
        if self._is_fully_sampled:
            # Seconds as floats may not distinguish the microseconds of distant dates.
            if sorted_values is not None and self._info.type == "number":
                duplicate_count = int(np.count_nonzero(sorted_values[1:] == sorted_values[:-1]))
                return len(sorted_values) - duplicate_count, True
            return sample.n_unique() - sample.has_nulls(), True
        self._merge_hashes()
        if len(self._hashes) < self._max_hashes:
            return len(self._hashes), True
        estimate = (len(self._hashes) - 1) * 2.0**64 / float(self._hashes[-1])
        return int(min(estimate, self._count or math.inf)), False

    def build_profile(self, sample: pl.Series, sample_column: Column) -> ColumnProfile:
        """Return the column's profile. Quantiles and the identifier flag are computed from `sample`.

        `sample_column` is `sample` as an engine column.
        """
        column_info = self._info
        sorted_values = None if self._edges is None else np.sort(sample_column.values)[: sample.count()]
        distinct_count, is_exact = self._count_distinct_values(sample, sorted_values)
        profile = ColumnProfile(
            name=self._name,
            type=column_info.type,
            missing=column_info.missing_count or 0,
            distinct=distinct_count,
            distinct_is_exact=is_exact,
            minimum=column_info.minimum,
            maximum=column_info.maximum,
            identifier=is_identifier(sample, self._schema),
            prose=bool(column_info.is_prose),
        )
        if self._level_counts is not None:
            top_levels = (
                self._level_counts.sort(["count", "level"], descending=[True, False])
                .head(_MAX_REPORTED_LEVELS)
                .rows()
            )
            profile.levels = [
                LevelCount(level=self._format_level(level), count=level_row_count)
                for level, level_row_count in top_levels
            ]
        if self._edges is not None and sorted_values is not None:
            profile.mean = self._mean * self._scale
            std = (
                math.sqrt(self._sum_of_squares / (self._count - 1)) * self._scale
                if self._count > 1
                else math.inf
            )
            profile.std = std if math.isfinite(std) else None
            bin_counts = (
                _count_by_bin(sorted_values, self._edges) if self._is_fully_sampled else self._bin_counts
            )
            profile.histogram = Histogram(edges=self._edges.tolist(), counts=bin_counts.tolist())
            if len(sorted_values):
                halved_values = sorted_values / 2  # so that differences can't overflow
                quantiles = 2 * np.interp(
                    np.multiply(_QUANTILES, len(halved_values) - 1),
                    np.arange(len(halved_values)),
                    halved_values,
                )
                profile.quantiles = dict(zip(map(str, _QUANTILES), quantiles.tolist(), strict=True))
        return profile

    def _format_level(self, level: str | bool) -> str:
        """Return the display text of `level`: the file's word for a boolean, or the truncated string."""
        return (
            self._info.value_format.words[level] if isinstance(level, bool) else level[:_MAX_LEVEL_CHARACTERS]
        )


def is_identifier(sample: pl.Series, schema: Schema) -> bool:
    """Return whether `sample`, a row sample of a column of `schema`, appears to be a row identifier.

    Nearly all values must be distinct, and be text or integers. Integers must also be nearly consecutive, or
    be in a column that is named like an identifier.
    """
    column_info = schema.columns[sample.name]
    if column_info.type not in ("category", "number"):
        return False
    if column_info.type == "number":
        value_count = schema.row_count - (column_info.missing_count or 0)
        is_dense = (column_info.maximum or 0) - (column_info.minimum or 0) < 1.2 * value_count
        if not (is_dense or has_identifier_name(sample.name)):
            return False
        # The first values usually decide, without a pass over a long column.
        for values in map(_convert_to_floats, (sample.head(100), sample)):
            if (values != np.floor(values)).any():
                return False
    return is_nearly_all_distinct(sample.n_unique() - sample.has_nulls(), sample.count())


def _count_by_bin(sorted_values: Floats, edges: Floats) -> NDArray[np.intp]:
    """Return `np.histogram(sorted_values, edges)[0]`, whose overhead exceeds the work on a short column."""
    return np.diff(np.concatenate([[0], sorted_values.searchsorted(edges[1:-1]), [len(sorted_values)]]))


def _convert_to_floats(series: pl.Series) -> Floats:
    """Convert the non-null values of `series` to a float array, with datetimes in Unix seconds."""
    if series.dtype == pl.Datetime:
        seconds: Floats = drop_nulls(series).to_physical().to_numpy() / MICROSECONDS_PER_SECOND
        return seconds
    values: Floats = series.to_numpy()
    return values.compress(~np.isnan(values)) if series.has_nulls() else values

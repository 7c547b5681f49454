"""Chart source for a stored dataset. It reads samples, in a time independent of the dataset's size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import polars as pl

from app.core.formatting import format_count
from app.core.storage import Store
from app.datasets import loader
from app.datasets.profile.associations import rank_associations
from app.datasets.stored_dataset import StoredDataset
from app.web.charts.registry import ChartNotApplicableError, ChartSource, Family
from engine.data.column_names import NameMatcher
from engine.data.table import ColumnType, Table

_MAX_CELLS_READ = 5_000_000
_MIN_ROW_GROUPS = 8
_MAX_RANKED_COLUMNS, _RANKING_SAMPLE_ROWS = 100, 2_000


def sample_dataset(
    store: Store, dataset: StoredDataset, column_names: Sequence[str], row_count: int, drop_missing: bool
) -> Table:
    """Return a sample of up to `row_count` rows of the columns `column_names` of `dataset` in `store`.

    `drop_missing` excludes rows with a null. Of a file with more than `_MAX_CELLS_READ` cells, only evenly
    spaced row groups are read.
    """
    rows_per_group = dataset.group_rows
    group_count = math.ceil(dataset.schema.row_count / rows_per_group)
    max_group_count = max(_MAX_CELLS_READ // (rows_per_group * len(column_names)), _MIN_ROW_GROUPS)
    group_indices = np.linspace(0, group_count - 1, max_group_count, dtype=int).tolist()
    # One query per row group: a single query over all the slices takes twice as long.
    queries = (
        [
            loader.scan_dataset(store, dataset, column_names, group_index * rows_per_group, rows_per_group)
            for group_index in group_indices
        ]
        if group_count > max_group_count
        else [loader.scan_dataset(store, dataset, column_names)]
    )
    frame = pl.concat(
        loader.collect_query(query.drop_nulls() if drop_missing else query) for query in queries
    )
    if frame.height > row_count:
        frame = frame[loader.sample_row_indices(frame.height, row_count)]
    return loader.convert_to_table(frame, dataset.schema)


def rank_columns_by_association(store: Store, dataset: StoredDataset, target: str) -> list[str]:
    """Return the columns other than `target`, by decreasing association with it in a sample.

    Only the first `_MAX_RANKED_COLUMNS` are ranked; the remaining columns follow in schema order.
    """
    other_columns = [name for name in dataset.schema.columns if name != target]
    table = sample_dataset(
        store,
        dataset,
        [target, *other_columns[:_MAX_RANKED_COLUMNS]],
        _RANKING_SAMPLE_ROWS,
        drop_missing=False,
    )
    associations, _ = rank_associations(table, target, identifier_names=set())
    return [association.column for association in associations] + other_columns[_MAX_RANKED_COLUMNS:]


MAX_LEVELS = 15


@dataclass(frozen=True)
class DatasetChartSource(ChartSource):
    """A stored dataset's schema and rows, for its charts."""

    family: ClassVar[Family] = "datasets"
    store: Store
    stored_dataset: StoredDataset

    @property
    def column_names(self) -> list[str]:
        """The dataset's column names, in schema order."""
        return list(self.stored_dataset.schema.columns)

    def resolve_column(self, name: str) -> str:
        """Return the column that matches the requested `name`, or raise an unknown-column error."""
        return NameMatcher(self.stored_dataset.schema.columns).require_match(name, "The request")

    def get_column_type(self, name: str) -> ColumnType:
        """Return the stored type of column `name`."""
        return self.stored_dataset.schema.columns[name].type

    def is_categorical(self, name: str) -> bool:
        """Return whether column `name` has the type category or boolean."""
        return self.get_column_type(name) in ("category", "boolean")

    def has_classes(self, name: str) -> bool:
        """Return whether column `name` is categorical or has at most two distinct values, such as 0 and 1."""
        return self.is_categorical(name) or self.get_distinct_count(name) <= 2

    def has_levels(self, name: str) -> bool:
        """Return whether column `name` is categorical or has at most `MAX_LEVELS` distinct values."""
        return self.is_categorical(name) or self.get_distinct_count(name) <= MAX_LEVELS

    def get_distinct_count(self, name: str) -> int:
        """Return the number of distinct values in column `name`, or 0 if it is unknown."""
        return self.stored_dataset.schema.columns[name].distinct_count or 0

    def sample_rows(
        self, column_names: Sequence[str], row_count: int, *, drop_missing: bool = False
    ) -> Table:
        """Return a sample of up to `row_count` rows of the columns `column_names`.

        `drop_missing` excludes rows with a null. Raise `ChartNotApplicableError` if the sample is empty.
        """
        table = sample_dataset(self.store, self.stored_dataset, column_names, row_count, drop_missing)
        if not table.row_count:
            raise ChartNotApplicableError(f"No row has a value for {' and '.join(map(repr, column_names))}.")
        return table

    def rank_columns(self, target: str) -> list[str]:
        """Return the names of all columns except `target`, by decreasing univariate association with it."""
        return rank_columns_by_association(self.store, self.stored_dataset, target)

    def format_sample_size(self, row_count: int) -> str:
        """Format `row_count` as "360 rows" or, for a partial sample, "2,000 of 30,000 rows"."""
        total_row_count = self.stored_dataset.schema.row_count
        return (
            format_count(row_count, "row")
            if row_count == total_row_count
            else f"{row_count:,} of {total_row_count:,} rows"
        )

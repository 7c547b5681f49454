"""Loading of a stored dataset as batches, as a row sample or as engine shards."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from types import MappingProxyType

import numpy as np
import polars as pl

from app.core.disconnects import check_client_connected
from app.core.series import copy_string_buffers
from app.core.storage import STORE_UNAVAILABLE_DETAIL, Store
from app.datasets.shard_cache import open_shard_cache
from app.datasets.stored_dataset import StoredDataset, StoredSegment
from app.ingest.values.dates import MICROSECONDS_PER_SECOND
from engine.core.errors import DataUnavailableError
from engine.data.shards import (
    MAX_DATA_MEMORY_FRACTION,
    ClusterExecutor,
    DataSource,
    StreamedShards,
    get_shard,
    list_shard_slices,
)
from engine.data.table import MAX_EXACT_DISTINCT, MISSING_CODE, Column, ColumnInfo, Schema, Table

_DISTINCT_SAMPLE_SIZE = 20_000
# Estimated memory per level name. Every shard stores a separate copy of its level names.
_BYTES_PER_LEVEL_NAME = 100


def scan_dataset(
    store: Store,
    dataset: StoredDataset,
    columns: Sequence[str],
    start_row: int = 0,
    max_rows: int | None = None,
) -> pl.LazyFrame:
    """Return a lazy query for `columns` in up to `max_rows` rows from index `start_row` (default: all).

    Only the Parquet files of `dataset` that contain those rows are opened. Select from the result with
    `pl.nth`, because `pl.col(name)` interprets `*` and `^…$` as patterns.
    """
    segments, queries = dataset.list_segments(), []
    end_row = dataset.schema.row_count if max_rows is None else start_row + max_rows
    for segment in segments:
        if start_row < segment.row_count and end_row > max(start_row, 0):
            queries.append(
                scan_segment(store, segment, columns).slice(max(start_row, 0), end_row - max(start_row, 0))
            )
        start_row, end_row = start_row - segment.row_count, end_row - segment.row_count
    if len(queries) > 1:
        return pl.concat(queries, rechunk=True)
    return queries[0] if queries else scan_segment(store, segments[0], columns).head(0)


def scan_segment(store: Store, segment: StoredSegment, columns: Sequence[str]) -> pl.LazyFrame:
    """Return a lazy query for `columns` of `segment`, which is one Parquet file of a dataset."""
    index_by_name = {name: index for index, name in enumerate(segment.columns)}
    return _scan_parquet(store.get_location(segment.key), tuple(index_by_name[name] for name in columns))


@lru_cache(maxsize=8)
def _scan_parquet(location: str, column_indices: tuple[int, ...]) -> pl.LazyFrame:
    """Return a cached lazy query for the columns at `column_indices` of the Parquet file at `location`.

    Caching avoids parsing the file's footer, whose size is proportional to the row count, for every row
    group.
    """
    all_columns = pl.scan_parquet(location, glob=False, hive_partitioning=False, credential_provider=None)
    query = all_columns.select(pl.nth(column_indices))
    with translate_storage_errors():
        query.collect_schema()
    return query


def collect_query(query: pl.LazyFrame) -> pl.DataFrame:
    """Execute `query`. Raise `DataUnavailableError` if the stored file can't be read."""
    with translate_storage_errors():
        return query.collect()


@contextmanager
def translate_storage_errors() -> Iterator[None]:
    """Convert I/O and Parquet decoding errors to `DataUnavailableError`."""
    try:
        yield
    except FileNotFoundError:
        detail = "The dataset's file is not in the store. Set the same FITWELL_STORAGE_URL for every process."
        raise DataUnavailableError("storage_unavailable", detail) from None
    except OSError as error:
        raise DataUnavailableError("storage_unavailable", STORE_UNAVAILABLE_DETAIL) from error
    except pl.exceptions.ComputeError as error:
        detail = (
            "The dataset's file in the store can't be read. If it is corrupt, restore it or upload it again."
        )
        raise DataUnavailableError("storage_unavailable", detail) from error


def iter_batches(store: Store, dataset: StoredDataset, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
    """Yield `columns` of `dataset` as one frame per row group, in row order.

    There is no read-ahead, so memory use is bounded.
    """
    rows_per_group, row_count = dataset.group_rows, dataset.schema.row_count
    for start_row in range(0, row_count, rows_per_group):
        check_client_connected()
        batch_row_count = min(rows_per_group, row_count - start_row)
        yield (
            _read_row_group(store, dataset, columns, start_row)
            if columns
            else pl.DataFrame(height=batch_row_count)
        )


def sample_row_indices(row_count: int, sample_size: int) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
    """Return a deterministic sample of up to `sample_size` ascending indices below `row_count`.

    The range is divided into equal-sized strata, and one random index is drawn from each.
    """
    if sample_size >= row_count:
        return np.arange(row_count, dtype=np.int64)
    edges = np.linspace(0, row_count, sample_size + 1).astype(np.int64)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def select_sampled_rows(
    frame: pl.DataFrame, start_row: int, row_indices: np.ndarray[tuple[int], np.dtype[np.int64]]
) -> pl.DataFrame:
    """Return the rows of `frame` that are in `row_indices` (sorted dataset row indices).

    `start_row` is the dataset row index of the first row of `frame`.
    """
    first_index, end_index = np.searchsorted(row_indices, [start_row, start_row + frame.height])
    sampled_frame = frame[row_indices[first_index:end_index] - start_row]
    # Selected strings reference the batch's buffers, which could not be freed without this copy.
    return pl.DataFrame([copy_string_buffers(series) for series in sampled_frame])


def convert_to_table(frame: pl.DataFrame, schema: Schema) -> Table:
    """Convert a polars `frame` to an engine `Table`, using the column types in `schema`."""
    columns = {series.name: convert_to_column(series, schema.columns[series.name]) for series in frame}
    return Table(columns, frame.height)


def estimate_distinct_counts(
    store: Store, dataset: StoredDataset, columns: Sequence[str], cluster: ClusterExecutor | None = None
) -> StoredDataset:
    """Return `dataset` with a tight lower bound on `distinct_count` for high-cardinality text `columns`.

    The stored count is exact only up to `MAX_EXACT_DISTINCT`. With the bound, a job can exclude an identifier
    column without loading it. Values are sampled by hash, on `cluster` if provided. For k distinct sampled
    hashes, the bound is k - 5 √k (5 Poisson standard deviations), divided by the sampling rate.
    """
    schema, group_starts = dataset.schema, range(0, dataset.schema.row_count, dataset.group_rows)
    text_columns = [name for name in columns if _is_high_cardinality(schema.columns[name])]
    if not text_columns or len(group_starts) == 1:
        return dataset
    sampling_divisor = max(schema.row_count // _DISTINCT_SAMPLE_SIZE, 1)
    loaders = [
        partial(_sample_value_hashes, store, dataset, text_columns, sampling_divisor, start_row)
        for start_row in group_starts
    ]
    hash_sets: list[set[int]] = [set() for _ in text_columns]
    for group_hashes in StreamedShards(loaders, cluster=cluster).map_shards(get_shard):
        for hash_set, hashes in zip(hash_sets, group_hashes, strict=True):
            hash_set.update(hashes)
    column_infos = dict(schema.columns)
    for name, hash_set in zip(text_columns, hash_sets, strict=True):
        lower_bound = int(sampling_divisor * (len(hash_set) - 5 * math.sqrt(len(hash_set))))
        column_infos[name] = replace(
            column_infos[name], distinct_count=max(column_infos[name].distinct_count or 0, lower_bound)
        )
    return replace(dataset, schema=Schema(schema.row_count, column_infos))


def _is_high_cardinality(column_info: ColumnInfo) -> bool:
    """Return whether `column_info` describes a category with more than `MAX_EXACT_DISTINCT` levels."""
    return column_info.type == "category" and (column_info.distinct_count or 0) > MAX_EXACT_DISTINCT


def _has_long_texts(column_info: ColumnInfo) -> bool:
    """Return whether `column_info` describes a free-text or high-cardinality column with long values.

    Values are long if their mean size exceeds half of `_BYTES_PER_LEVEL_NAME`.
    """
    return (column_info.is_prose or _is_high_cardinality(column_info)) and (
        column_info.mean_text_bytes or 0
    ) > _BYTES_PER_LEVEL_NAME / 2


def _sample_value_hashes(
    store: Store, dataset: StoredDataset, columns: Sequence[str], sampling_divisor: int, start_row: int
) -> list[list[int]]:
    """Return a sample of the distinct value hashes of each of `columns`, in the row group at `start_row`.

    The sample is the lowest `1 / sampling_divisor` of the hash range, so the same values are selected in
    every row group.
    """
    frame = _read_row_group(store, dataset, columns, start_row)
    hashes = (series.drop_nulls().hash() for series in frame)
    return [
        column_hashes.filter(column_hashes <= (2**64 - 1) // sampling_divisor).unique().to_list()
        for column_hashes in hashes
    ]


@contextmanager
def open_source(
    store: Store,
    dataset: StoredDataset,
    columns: Sequence[str],
    memory_limit_bytes: float,
    cluster: ClusterExecutor | None = None,
    replacements: Mapping[str, Column] = MappingProxyType({}),
) -> Iterator[DataSource]:
    """Yield `columns` of `dataset` as an engine `DataSource`, sharded by Parquet row group.

    Shards are loaded on `cluster` if provided. Otherwise they stay in memory if `memory_limit_bytes` allows,
    or are reloaded on every pass (through a disk cache if the store is remote). The schema retains all
    columns, so that a spec resolves to the same columns as during validation. `replacements` has full-length
    columns that override the stored ones.
    """
    schema, row_slices = dataset.schema, list_shard_slices(dataset.schema.row_count, dataset.group_rows)

    def create_loaders(names: Sequence[str]) -> list[partial[Table]]:
        """Return one function per shard, which loads its columns `names` as an engine `Table`."""
        replacement_table = Table(
            {name: replacements[name] for name in names if name in replacements}, schema.row_count
        )
        return [
            partial(
                _load_shard, store, dataset, names, row_slice, replacement_table.take_rows(row_slice).columns
            )
            for row_slice in row_slices
        ]

    loaders = create_loaders(columns)
    column_infos = (schema.columns[name] for name in columns)
    level_count = sum(
        min(column_info.distinct_count or 0, dataset.group_rows)
        for column_info in column_infos
        if _is_high_cardinality(column_info)
    )
    size_bytes = schema.estimate_bytes(columns) + len(loaders) * level_count * _BYTES_PER_LEVEL_NAME
    size_bytes += int(
        schema.estimate_text_bytes(name for name in columns if _has_long_texts(schema.columns[name]))
    )
    shards = StreamedShards(loaders, size_bytes, memory_limit_bytes, cluster)
    if not cluster and size_bytes <= MAX_DATA_MEMORY_FRACTION * memory_limit_bytes:
        yield DataSource(schema, shards.materialize_shards())
    elif cluster or store.directory is not None:
        yield DataSource(schema, shards, lambda names: replace(shards, loaders=create_loaders(names)))
    else:
        with open_shard_cache(store.scratch_dir) as cache:
            cached_loaders = [
                partial(cache.get_shard, row_slice.start, load_shard)
                for row_slice, load_shard in zip(row_slices, loaders, strict=True)
            ]
            yield DataSource(schema, replace(shards, loaders=cached_loaders))


def _load_shard(
    store: Store,
    dataset: StoredDataset,
    columns: Sequence[str],
    row_slice: slice,
    replacements: Mapping[str, Column],
) -> Table:
    """Load `columns` of the rows `row_slice` of `dataset` as an engine `Table`.

    `replacements` maps names to columns that override the stored ones.
    """
    query = scan_dataset(store, dataset, columns, row_slice.start, row_slice.stop - row_slice.start)
    frame, column_infos = collect_query(query), dataset.schema.columns
    return Table(
        {
            series.name: replacements.get(series.name) or convert_to_column(series, column_infos[series.name])
            for series in frame
        },
        frame.height,
    )


def _read_row_group(
    store: Store, dataset: StoredDataset, columns: Sequence[str], start_row: int
) -> pl.DataFrame:
    """Read `columns` of the Parquet row group of `dataset` that begins at the row index `start_row`."""
    return collect_query(scan_dataset(store, dataset, columns, start_row, dataset.group_rows))


def convert_to_column(series: pl.Series, column_info: ColumnInfo) -> Column:
    """Convert the polars `series` to an engine `Column` of the type in `column_info`.

    Datetimes become Unix seconds. Categories and booleans become level codes, with `MISSING_CODE` for null.
    """
    if column_info.type == "number":
        return Column("number", series.to_numpy(writable=True))
    if column_info.type == "datetime":
        return Column("datetime", series.to_physical().to_numpy() / MICROSECONDS_PER_SECOND)
    levels: Sequence[str] = column_info.value_format.words
    if column_info.type == "category":
        distinct_values = series.unique().sort()[int(series.has_nulls()) :]  # a null sorts first
        levels, series = distinct_values.to_list(), series.cast(pl.Enum(distinct_values)).to_physical()
    codes = series.cast(pl.Int32).fill_null(MISSING_CODE) if series.has_nulls() else series
    return Column(column_info.type, codes.to_numpy().astype(np.int32), tuple(levels))

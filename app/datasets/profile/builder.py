"""Computation of a dataset's profile in one pass, with memory use independent of the row count.

Counts, means and histograms use all rows. Quantiles, correlations and associations use a row sample,
which includes every row of a small or medium table.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import polars as pl

from app.core.storage import Store
from app.datasets import loader
from app.datasets.profile.associations import rank_associations
from app.datasets.profile.columns import ColumnAccumulator, is_identifier
from app.datasets.profile.correlation import compute_correlation
from app.datasets.profile.schemas import Profile
from app.datasets.stored_dataset import StoredDataset

# Up to this row count, threading overhead exceeds the work per column.
_PARALLEL_ROW_THRESHOLD = 10_000
_MAX_SAMPLE_CELLS = 5_000_000
_MAX_SAMPLE_BYTES = 200 << 20
_MAX_SAMPLE_ROWS, _MIN_SAMPLE_ROWS = 100_000, 200


def build_profile(store: Store, dataset: StoredDataset, target: str | None, names: Sequence[str]) -> Profile:
    """Return the profile (distributions and correlations) of the columns `names` of `dataset`.

    If `target` is set, the profile includes every column's association with that column.
    """
    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        map_function = pool.map if dataset.schema.row_count > _PARALLEL_ROW_THRESHOLD else map
        return _compute_profile(store, dataset, target, names, map_function)


def _compute_profile(
    store: Store,
    dataset: StoredDataset,
    target: str | None,
    names: Sequence[str],
    map_function: Callable[..., Iterator[Any]],
) -> Profile:
    """Compute the profile of the columns `names` in one pass over `dataset`.

    If `target` is set, every column's association with it is included. `map_function` is `map` or an
    executor's `map`, and is applied over the columns.
    """
    schema = dataset.schema
    frames = loader.iter_batches(store, dataset, names if target is None else list(schema.columns))
    first_frame = next(frames)
    max_sample_rows = min(
        _MAX_SAMPLE_CELLS // first_frame.width,
        int(_MAX_SAMPLE_BYTES * first_frame.height / (first_frame.estimated_size() + 1)),
    )
    row_indices = loader.sample_row_indices(
        schema.row_count, min(max(max_sample_rows, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)
    )
    is_fully_sampled = len(row_indices) == schema.row_count
    accumulators = [ColumnAccumulator(name, schema, is_fully_sampled) for name in names]
    sample_chunks, start_row = [], 0
    for frame in chain([first_frame], frames):
        list(map_function(ColumnAccumulator.add_batch, accumulators, map(frame.get_column, names)))
        sample_chunks.append(
            frame if is_fully_sampled else loader.select_sampled_rows(frame, start_row, row_indices)
        )
        start_row += frame.height
    sample = pl.concat(sample_chunks, rechunk=True)
    table = loader.convert_to_table(sample, schema)
    column_profiles = list(
        map_function(
            ColumnAccumulator.build_profile,
            accumulators,
            map(sample.get_column, names),
            map(table.columns.get, names),
        )
    )
    identifier_names = {column.name for column in column_profiles if column.identifier}
    unprofiled_names = table.columns.keys() - names
    identifier_names.update(name for name in unprofiled_names if is_identifier(sample[name], schema))
    associations, notes = (
        ([], []) if target is None else rank_associations(table, target, identifier_names, map_function)
    )
    correlation, correlation_notes = compute_correlation(
        table, [target, *(association.column for association in associations)] if target else []
    )
    return Profile(
        rows=schema.row_count,
        sampled_rows=sample.height,
        target=target,
        columns=column_profiles,
        correlation=correlation,
        associations=associations,
        notes=[*notes, *correlation_notes],
    )

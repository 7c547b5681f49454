"""Row sampling by global row index, so that a sample is independent of the sharding."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.data.design_matrix import TrainingRows, concatenate_field
from engine.data.shards import Shards, get_shard
from engine.data.table import Table, concatenate_columns

_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2


def sample_indices(row_count: int, sample_size: int, seed: int) -> Integers:
    """Return `sample_size` random row indices, distinct and ascending, or all if there are too few rows."""
    if row_count <= sample_size:
        return np.arange(row_count)
    return np.sort(np.random.default_rng(seed).choice(row_count, sample_size, replace=False))


def compute_sampling_keys(indices: Integers) -> Floats:
    """Return a key in [0, 1) for each of the global `indices`, to compare with its sampling probability.

    The keys are a low-discrepancy sequence, which doesn't alias with any period in the rows.
    """
    multiples = indices * _INVERSE_GOLDEN_RATIO
    keys: Floats = multiples - np.floor(multiples)
    return keys


def compute_quantile_edges(values: Floats, weights: Floats, bin_count: int) -> Floats:
    """Return the inclusive upper edges of all but the last of `bin_count` bins of equal total `weights`.

    Each edge is one of `values`, so tied values share a bin, and some bins may be empty.
    """
    probabilities = np.arange(1, bin_count) / bin_count
    return np.quantile(values, probabilities, weights=weights, method="inverted_cdf")


def gather_rows(
    shards: Shards[TrainingRows],
    shard_sizes: Sequence[int],
    indices: Integers,
    names: Sequence[str] | None = None,
) -> TrainingRows:
    """Collect the rows of `shards` at the ascending global `indices` into one in-memory `TrainingRows`.

    `shard_sizes` is the row count of each shard, and `names` the columns to include (default: all).
    """
    shard_ends = np.cumsum(shard_sizes)
    indices_by_shard = np.split(indices, np.searchsorted(indices, shard_ends[:-1]))
    local_indices = [
        shard_indices - shard_start
        for shard_indices, shard_start in zip(indices_by_shard, shard_ends - shard_sizes, strict=True)
    ]
    chunks = list(shards.derive_shards(partial(select_rows, names), local_indices).map_shards(get_shard))
    if len(chunks) == 1:
        return chunks[0]
    columns = {
        name: concatenate_columns([chunk.table[name] for chunk in chunks]) for name in chunks[0].table.columns
    }
    row_arrays = (concatenate_field(chunks, field) for field in ("target", "weights", "offset", "fold_id"))
    return TrainingRows(Table(columns, len(indices)), *row_arrays)


def select_rows(names: Sequence[str] | None, rows: TrainingRows, indices: Integers) -> TrainingRows:
    """Return one shard's `rows` at the shard-local `indices`, with the columns `names` (None: all)."""
    if len(indices) == rows.table.row_count and names is None:
        return rows
    columns = {
        name: rows.table[name].take_rows(indices).drop_unused_levels() for name in names or rows.table.columns
    }
    weights = None if rows.weights is None else rows.weights[indices]
    offset = None if rows.offset is None else rows.offset[indices]
    return TrainingRows(
        Table(columns, len(indices)), rows.target[indices], weights, offset, rows.fold_id[indices]
    )

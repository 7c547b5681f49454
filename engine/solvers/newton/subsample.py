"""An in-memory subsample of a tall table, for the initial θ and cheap Hessians of Newton's method."""

from dataclasses import replace
from functools import partial

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.data.design_matrix import EncodedBlock, FoldIds
from engine.data.sampling import compute_sampling_keys
from engine.data.shards import MemoryShards, Shards, get_shard, sum_shards
from engine.glm.family import Family
from engine.solvers.design_operator import DesignOperator
from engine.solvers.newton.objective import Subsample
from engine.solvers.newton.prepared_shard import PreparedShard
from engine.solvers.standardization import Standardization

# A step with a subsampled Hessian divides the error by about √(sampled rows per column).
# Passes over a taller table cost more, which justifies a larger subsample.
_ROWS_PER_COLUMN_RANGE, _TARGET_FRACTION = (250, 1_000), 0.08
_MIN_ROWS_PER_COLUMN = 60
_MIN_ROWS = 5_000
_MAX_FRACTION = 0.25
_MAX_VALUES = 1 << 25
# With fewer entries per row × outputs than this, a Hessian costs no more than a gradient.
_MIN_GRADIENT_ENTRIES = 16
_RUN_LENGTH = 8  # rows are sampled in consecutive runs that fill one cache line
_SHARD_COUNT = 4


def choose_fraction(row_count: int, column_count: int, output_count: int, entry_count: int) -> float:
    """Return the fraction of the rows to sample, or 0 if a subsample would not reduce the fit time.

    The design has `row_count` rows and `column_count` columns. Each row has `entry_count` entries: one per
    dense term, and one per group of coded terms. `output_count` is the number of scores per row.
    """
    sample_row_count = column_count * float(
        np.clip(_TARGET_FRACTION * row_count / column_count, *_ROWS_PER_COLUMN_RANGE)
    )
    sample_row_count = min(
        max(sample_row_count, _MIN_ROWS), _MAX_FRACTION * row_count, _MAX_VALUES / (1 + entry_count)
    )
    is_beneficial = (
        sample_row_count >= max(_MIN_ROWS_PER_COLUMN * column_count, _MIN_ROWS)
        and entry_count * output_count >= _MIN_GRADIENT_ENTRIES
    )
    return sample_row_count / row_count if is_beneficial else 0.0


def sample_rows(fraction: float, block: EncodedBlock, row_offset: int) -> EncodedBlock:
    """Return a deterministic `fraction` of the rows of `block`.

    Selection is by global row index, so it is independent of the sharding. `row_offset` is the global index
    of the block's first row.
    """
    run_indices = np.arange(
        row_offset // _RUN_LENGTH, (row_offset + block.design.row_count) // _RUN_LENGTH + 1
    )
    row_indices: Integers = (
        run_indices[compute_sampling_keys(run_indices) < fraction, None] * _RUN_LENGTH
        + np.arange(_RUN_LENGTH)
    ).ravel() - row_offset
    row_indices = row_indices[(row_indices >= 0) & (row_indices < block.design.row_count)]
    coded_only_block = replace(block, design=replace(block.design, dense=[])).take_rows(row_indices)
    return replace(
        coded_only_block,
        design=replace(
            coded_only_block.design,
            dense=list(DesignOperator(block.design).extract_compact_rows(row_indices)[0][1:]),
        ),
    )


def split_into_shards(block: EncodedBlock, centres: Floats, family: Family) -> Shards[PreparedShard]:
    """Split `block` evenly into `_SHARD_COUNT` in-memory shards for `family`, centred at `centres`."""
    bounds = np.linspace(0, block.design.row_count, _SHARD_COUNT + 1).astype(int)
    return MemoryShards(
        [
            PreparedShard.from_block(centres, family, block.take_rows(row_slice))
            for row_slice in map(slice, bounds[:-1], bounds[1:], strict=True)
        ]
    )


def build_subsample(
    shards: Shards[PreparedShard], fold_ids: FoldIds, scaling: Standardization, centres: Floats
) -> Subsample | None:
    """Return the sampled rows of `fold_ids` as a `Subsample`, or None if they are not representative.

    Each term's variance must be within a factor of 2 of that in `scaling`. A rare level or an outlier
    can violate that. `shards` has the sampled rows, with terms centred at `centres`.
    """
    sums, sums_of_squares = sum_shards(shards, partial(_sum_columns_and_squares, fold_ids))
    if not sums[0]:
        return None
    shift = scaling.means - centres
    variances = (sums_of_squares[1:] - 2 * shift * sums[1:]) / sums[0] + shift * shift
    is_representative = (variances > scaling.variances / 2) & (variances < 2 * scaling.variances)
    return Subsample(shards, float(sums[0])) if (is_representative | scaling.is_constant).all() else None


def halve_subsample(subsample: Subsample, fold_ids: FoldIds) -> Subsample | None:
    """Return half of the shards of `subsample`, to estimate Hessians for the fit on `subsample`.

    Return None if those shards' rows in `fold_ids` have at most a quarter of `subsample.total_weight`.
    """
    shards = MemoryShards(list(subsample.shards.map_shards(get_shard))[::2])
    total_weight = sum_shards(shards, partial(_sum_weights, fold_ids))
    return Subsample(shards, total_weight) if total_weight > subsample.total_weight / 4 else None


def _sum_weights(fold_ids: FoldIds, shard: PreparedShard) -> float:
    """Return the total weight of the rows of `shard` that are in `fold_ids`."""
    weights = shard.compute_weights([fold_ids])
    return shard.block.design.row_count if weights is None else float(weights.sum())


def _sum_columns_and_squares(fold_ids: FoldIds, shard: PreparedShard) -> Floats:
    """Return Σw·x and Σw·x² of each centred column over the rows in `fold_ids`, shape (2, columns)."""
    weights = shard.compute_weights([fold_ids])
    return np.array(shard.matrix.compute_weighted_sums(None if weights is None else weights[0]))

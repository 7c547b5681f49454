"""Detection of duplicate rows, which leak their target into the training set if the folds separate them.

Identical rows also occur by chance among discrete columns. Those are independent observations, and grouping
them would bias the held-out scores downward, so only repeats that chance doesn't explain are duplicates.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from engine.core.arrays import Floats
from engine.data.design_matrix import TrainingRows
from engine.data.sampling import gather_rows, sample_indices
from engine.data.shards import Shards, require_memory
from engine.data.table import Column, Table
from engine.preprocessing.folds import Duplicates
from engine.preprocessing.row_hashes import Hashes, hash_rows
from engine.preprocessing.row_selection import FilteredRows

# Returns the training rows with the target and at least the named columns.
ReadColumns = Callable[[Sequence[str]], Shards[FilteredRows]]

# A larger table is screened on about this many rows, to bound memory. They are selected by hash, so that
# all copies of a row are selected together.
MAX_SCREENED_ROWS = 2**20
# In such a table, a smaller fraction of duplicates doesn't justify the memory for locating them.
_MIN_SCREENED_DUPLICATE_FRACTION = 0.01
_BYTES_PER_ROW = 100
_PROBE_COLUMN_COUNTS = (1, 8, 64)
# An input combination with more than this fraction and this number of rows is a mode of the distribution.
# It recurs in new data, and would unbalance the folds.
_MODE_FRACTION, _MODE_ROWS = 0.05, 5
_MIN_ODDS_RATIO = 5
# A target is discrete if two random rows agree on it with at least this probability.
_DISCRETE_TARGET_AGREEMENT = 0.1
# Up to this many possible value combinations per row, over a tenth of the rows repeat by chance.
_MAX_DISCRETE_COMBINATIONS_PER_ROW = 4
_MAX_DISCRETE_VALUES = 20
_CARDINALITY_SAMPLE_ROWS = 2_000


@dataclass(frozen=True)
class _DistinctRows:
    """The input hash, target hash and row count of each distinct row, ordered by `_combine_hashes`."""

    input_hashes: Hashes
    target_hashes: Hashes
    counts: Floats

    @classmethod
    def from_rows(cls, input_hashes: Hashes, target_hashes: Hashes, counts: Floats | None) -> _DistinctRows:
        """Merge the entries that have equal hashes, and sum their `counts` (default: 1 each)."""
        _, first_indices, inverse = np.unique(
            _combine_hashes(input_hashes, target_hashes), return_index=True, return_inverse=True
        )
        return cls(
            input_hashes[first_indices],
            target_hashes[first_indices],
            np.bincount(inverse, counts).astype(np.float64),
        )


def find_duplicates(
    read_columns: ReadColumns,
    rows: Shards[TrainingRows],
    shard_sizes: Sequence[int],
    inputs: Sequence[str],
    target: str,
) -> Duplicates | None:
    """Return the rows that repeat an earlier row in the columns `inputs` and `target`.

    Return None if there are none, or if they are consistent with independent draws of discrete values.
    `read_columns` reads named columns of `rows`, whose shards have `shard_sizes` rows. List high-cardinality
    `inputs` first, for an early exit. The result is independent of the sharding.
    """
    row_count = sum(shard_sizes)
    sample_divisor = math.ceil(row_count / MAX_SCREENED_ROWS)
    for column_count in _PROBE_COLUMN_COUNTS:
        if column_count > max(len(inputs) // 2, 1):
            break
        probe_columns = inputs[:column_count]
        if not _has_duplicate_hashes(read_columns(probe_columns), [*probe_columns, target], sample_divisor):
            return None
    shards = read_columns(inputs)
    distinct_rows = _count_distinct_rows(shards, inputs, target, sample_divisor)
    repeated_hashes, copy_count = _select_repeated_rows(distinct_rows, row_count)
    if not copy_count or (
        sample_divisor > 1 and copy_count * sample_divisor < _MIN_SCREENED_DUPLICATE_FRACTION * row_count
    ):
        return None
    sample = gather_rows(
        rows, shard_sizes, sample_indices(row_count, _CARDINALITY_SAMPLE_ROWS, 0), [*inputs, target]
    )
    if _estimate_combination_count(sample.table) <= _MAX_DISCRETE_COMBINATIONS_PER_ROW * row_count:
        return None
    if sample_divisor > 1:
        require_memory(shards, _BYTES_PER_ROW * row_count, "Grouping duplicates", "`group_duplicates: false`")
        repeated_hashes, _ = _select_repeated_rows(_count_distinct_rows(shards, inputs, target, 1), row_count)
    hashes = np.concatenate(list(shards.map_shards(partial(_hash_shard, inputs, target))))
    return _locate_duplicate_rows(hashes, repeated_hashes)


def _has_duplicate_hashes(shards: Shards[FilteredRows], names: Sequence[str], sample_divisor: int) -> bool:
    """Return whether a sample of `shards` has two rows with equal hashes over the columns `names`.

    The sample is the rows whose hash is a multiple of `sample_divisor`.
    """
    chunks, sampled_count = [], 0
    for hashes in shards.map_shards(partial(_sample_shard_hashes, names, sample_divisor)):
        chunks.append(hashes)
        sampled_count += len(hashes)
        if sampled_count > 2 * MAX_SCREENED_ROWS:  # only repeats make a sample so large
            return True
    hashes = np.concatenate(chunks)
    hashes.sort()
    return bool((hashes[1:] == hashes[:-1]).any())


def _sample_shard_hashes(names: Sequence[str], sample_divisor: int, rows: FilteredRows) -> Hashes:
    """Hash `rows` over the columns `names`, and return the hashes that are multiples of `sample_divisor`."""
    hashes = hash_rows(rows.table, names)
    return hashes if sample_divisor == 1 else hashes[hashes % sample_divisor == 0]


def _combine_hashes(input_hashes: Hashes, target_hashes: Hashes) -> Hashes:
    """Combine `input_hashes` and `target_hashes` by row. The odd multiplier makes the result asymmetric."""
    return 3 * input_hashes + target_hashes


def _hash_shard(inputs: Sequence[str], target: str, rows: FilteredRows) -> Hashes:
    """Return the combined hash of `inputs` and `target` for each of `rows`."""
    return _combine_hashes(hash_rows(rows.table, inputs), hash_rows(rows.table, [target]))


def _count_distinct_rows(
    shards: Shards[FilteredRows], inputs: Sequence[str], target: str, sample_divisor: int
) -> _DistinctRows:
    """Return the hashes and count of each distinct row of `shards` over `inputs` and `target`.

    Only rows whose input hash is a multiple of `sample_divisor` are counted.
    """
    chunks = list(shards.map_shards(partial(_count_shard_rows, inputs, target, sample_divisor)))
    return _DistinctRows.from_rows(
        np.concatenate([chunk.input_hashes for chunk in chunks]),
        np.concatenate([chunk.target_hashes for chunk in chunks]),
        np.concatenate([chunk.counts for chunk in chunks]),
    )


def _count_shard_rows(
    inputs: Sequence[str], target: str, sample_divisor: int, rows: FilteredRows
) -> _DistinctRows:
    """Count each distinct row of one shard's `rows` over the columns `inputs` and `target`.

    Only rows whose input hash is a multiple of `sample_divisor` are counted.
    """
    input_hashes = hash_rows(rows.table, inputs)
    is_sampled = input_hashes % sample_divisor == 0
    return _DistinctRows.from_rows(
        input_hashes[is_sampled], hash_rows(rows.table, [target])[is_sampled], None
    )


def _select_repeated_rows(distinct_rows: _DistinctRows, row_count: int) -> tuple[Hashes, int]:
    """Return the hashes of the repeated rows in `distinct_rows`, and the number of copies.

    Return no hashes and 0 if the repeats are consistent with independent draws. Independent rows with equal
    inputs often differ in the target, and copies never do. The repeats count as copies if equal inputs
    multiply the odds of an equal target by at least `_MIN_ODDS_RATIO`.
    """
    counts, no_repeats = distinct_rows.counts, (distinct_rows.input_hashes[:0], 0)
    if not (counts > 1).any():
        return no_repeats
    input_counts = _sum_counts_by_hash(distinct_rows.input_hashes, counts)
    is_compared = (input_counts > 1) & (input_counts <= max(_MODE_FRACTION * row_count, _MODE_ROWS))
    is_repeated = is_compared & (counts > 1)
    if not is_repeated.any():
        return no_repeats
    target_counts = _sum_counts_by_hash(distinct_rows.target_hashes, counts)

    def average_compared_rows(values: Floats) -> float:
        """Return the mean of `values` over the distinct rows with repeated inputs, weighted by count.

        `values` has one entry per distinct row, and the mask `is_compared` selects the rows.
        """
        return float(np.average(values[is_compared], weights=counts[is_compared]))

    # The probability of an equal target in another row with equal inputs, and in any other row.
    agreement = average_compared_rows((counts - 1) / np.maximum(input_counts - 1, 1))
    chance_agreement = average_compared_rows((target_counts - 1) / (counts.sum() - 1))
    if agreement * (1 - chance_agreement) < _MIN_ODDS_RATIO * chance_agreement * (1 - agreement):
        return no_repeats
    # Predictive inputs raise the odds too, but then most input combinations still occur with two classes.
    conflict_fraction = average_compared_rows((counts < input_counts).astype(np.float64))
    if chance_agreement >= _DISCRETE_TARGET_AGREEMENT and conflict_fraction > 0.5:
        return no_repeats
    hashes = _combine_hashes(
        distinct_rows.input_hashes[is_repeated], distinct_rows.target_hashes[is_repeated]
    )
    return hashes, int((counts[is_repeated] - 1).sum())


def _sum_counts_by_hash(hashes: Hashes, counts: Floats) -> Floats:
    """Return, for each entry of `hashes`, the sum of `counts` over all entries with that hash."""
    inverse = np.unique(hashes, return_inverse=True)[1]
    return np.bincount(inverse, counts)[inverse].astype(np.float64)


def _estimate_combination_count(sample: Table) -> float:
    """Estimate the number of value combinations that the columns of `sample` can take.

    Adjacent columns are counted jointly while they have far fewer combinations than `sample` has distinct
    rows. Dependent columns, such as the indicators of one category, then count as a single column.
    """
    distinct_count = len(np.unique(hash_rows(sample, list(sample.columns))))
    max_joint_count = max(distinct_count / 4, _MAX_DISCRETE_VALUES)
    counts, joint_hashes = [1.0], np.zeros(sample.row_count, np.uint64)
    for name, column in sample.columns.items():
        hashes, value_count = hash_rows(sample, [name]), _estimate_value_count(column)
        joint_hashes = _combine_hashes(joint_hashes, hashes)
        joint_count = len(np.unique(joint_hashes))
        if max(joint_count, value_count, counts[-1]) <= max_joint_count:
            counts[-1] = joint_count
        else:
            counts.append(value_count)
            joint_hashes = hashes
    return math.prod(counts)


def _estimate_value_count(column: Column) -> float:
    """Estimate the number of values that `column` can take: its levels, or its range over its resolution."""
    distinct_values = np.unique(column.values)
    if column.is_coded or len(distinct_values) <= _MAX_DISCRETE_VALUES:
        return float(len(distinct_values))
    distinct_values = distinct_values[np.isfinite(distinct_values)]
    with np.errstate(over="ignore"):
        return float(np.ptp(distinct_values) / np.diff(distinct_values).min() + 1)


def _locate_duplicate_rows(hashes: Hashes, repeated_hashes: Hashes) -> Duplicates:
    """Pair each row whose entry of `hashes` is in `repeated_hashes` with the first row that has that hash."""
    repeated_indices = np.flatnonzero(np.isin(hashes, repeated_hashes))
    _, first_indices, inverse = np.unique(hashes[repeated_indices], return_index=True, return_inverse=True)
    original_indices = repeated_indices[first_indices][inverse]
    is_copy = repeated_indices != original_indices
    return Duplicates(repeated_indices[is_copy], original_indices[is_copy])

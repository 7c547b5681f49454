"""The first pass: selects the training rows, and summarises them for class and fold assignment."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np

from engine.core.arrays import Mask
from engine.core.errors import EngineError
from engine.data.levels import format_level, sort_levels
from engine.data.shards import DataSource, Shards, require_memory
from engine.data.table import (
    MISSING_CODE,
    Column,
    ColumnInfo,
    Table,
    concatenate_columns,
    factorize_values,
    recode_columns,
)
from engine.preprocessing.column_binding import BoundSpec
from engine.preprocessing.spec_validation import check_role_columns, get_fold_column
from engine.spec.defaults import MAX_CLASSES
from engine.spec.training import TrainingSpec

# Memory per row in the job's process, even when streaming: the class and the fold id and, during fold
# assignment, the group or time key.
_BYTES_PER_ROW, _BYTES_PER_KEYED_ROW = 6, 32
# Memory per distinct value of a text feature or group: the string and its counter entries.
_BYTES_PER_LEVEL = 250
_ROW_INDEX_COLUMN = "\0row index"  # no dataset's column name has a control character


@dataclass(frozen=True)
class FilteredRows:
    """One shard's training rows, with derived columns."""

    table: Table
    dropped_counts: Counter[str]  # dropped rows, by reason
    formula_failures: Counter[str]  # rows with no finite result, by derived column


@dataclass(frozen=True)
class RowSummary:
    """The counts, target statistics, class labels and fold keys of all training rows."""

    shard_sizes: Sequence[int]  # training rows in each shard
    dropped_counts: Counter[str]
    formula_failures: Counter[str]
    target: ColumnInfo  # `distinct_count` is capped at MAX_CLASSES + 1
    target_mean: float
    labels: Column | None  # every row's target, if it has at most MAX_CLASSES distinct values
    fold_keys: Column | None  # every row's group, time or fold, if `validation` names a column

    @property
    def row_count(self) -> int:
        """The number of training rows in all shards."""
        return sum(self.shard_sizes)


@dataclass(frozen=True)
class _ShardSummary:
    """One shard's contribution to a `RowSummary`."""

    row_count: int
    dropped_counts: Counter[str]
    formula_failures: Counter[str]
    target_statistics: tuple[float, float, float]  # minimum, maximum, sum
    labels: Column | None
    fold_keys: Column | None


def filter_shards(shards: Shards[Table], bound_spec: BoundSpec) -> Shards[FilteredRows]:
    """Return `shards` reduced to the training rows, with derived columns.

    Raise `memory_limit` first if the fold assignment or the level counts can't fit in memory.
    """
    spec, schema = bound_spec.spec, bound_spec.schema
    required_bytes = schema.row_count * (_BYTES_PER_KEYED_ROW if get_fold_column(spec) else _BYTES_PER_ROW)
    hint = "a `validation` that names no column" if get_fold_column(spec) else "a larger machine"
    require_memory(shards, required_bytes, "Assigning the folds", hint)
    can_drop_rows = spec.filter or spec.weights or schema.columns[spec.target].missing_count != 0
    for name in () if can_drop_rows else filter(None, [*bound_spec.features, get_fold_column(spec)]):
        if schema.columns[name].type == "category" and (level_count := schema.columns[name].distinct_count):
            operation = f"Counting the {level_count:,} or more distinct values of {name!r}"
            require_memory(shards, level_count * _BYTES_PER_LEVEL, operation, "exclude that column")
    allocated_columns = [
        *bound_spec.derived_columns.formulas,
        *(bound_spec.raw_columns if can_drop_rows else ()),
    ]
    return shards.copy_with_added_bytes(schema.estimate_bytes(allocated_columns)).derive_shards(
        partial(_filter_shard, bound_spec)
    )


def _filter_shard(bound_spec: BoundSpec, raw_table: Table) -> FilteredRows:
    """Return the training rows of `raw_table`, with derived columns and the dropped counts by reason.

    Rows that fail the filter of `bound_spec`, have no target or have zero weight are dropped. Raise
    `EngineError` if a column such as the weights or the exposure has invalid values.
    """
    spec = bound_spec.spec
    table, formula_failures = bound_spec.prepare_table(raw_table)
    dropped_counts = Counter({"fail the filter": raw_table.row_count - table.row_count})
    is_dropped = table[spec.target].is_missing()
    dropped_counts["have no target"] = int(is_dropped.sum())
    if spec.weights:
        has_zero_weight = (table[spec.weights].values == 0) & ~is_dropped
        dropped_counts["have a weight of 0"] = int(has_zero_weight.sum())
        is_dropped = is_dropped | has_zero_weight
    if is_dropped.any():
        table = table.take_rows(np.flatnonzero(~is_dropped))
    check_role_columns(spec, lambda name: _describe_column(table[name]))
    return FilteredRows(table, +dropped_counts, formula_failures)


def find_training_rows(source: DataSource, bound_spec: BoundSpec) -> Mask:
    """Return a mask of the rows of `source` that `filter_shards` retains for `bound_spec`, in one pass."""
    projection = bound_spec.select_columns([])
    shards = source.select_columns(projection.raw_columns) if source.select_columns else source.shards
    projection = replace(projection, raw_columns=[*projection.raw_columns, _ROW_INDEX_COLUMN])
    return np.concatenate(list(shards.map_shards(partial(_find_shard_training_rows, projection))))


def _find_shard_training_rows(bound_spec: BoundSpec, raw_table: Table) -> Mask:
    """Return a mask of the rows of `raw_table` that `_filter_shard` retains for `bound_spec`."""
    indexed_table = raw_table.with_columns(
        {_ROW_INDEX_COLUMN: Column("number", np.arange(raw_table.row_count))}
    )
    mask = np.zeros(raw_table.row_count, np.bool_)
    mask[_filter_shard(bound_spec, indexed_table).table[_ROW_INDEX_COLUMN].values] = True
    return mask


def summarize_rows(shards: Shards[FilteredRows], spec: TrainingSpec, target_info: ColumnInfo) -> RowSummary:
    """Compute the `RowSummary` of `shards` in one pass. Raise `no_rows` if every row was dropped."""
    code_by_key_level = defaultdict[str, int](count().__next__)
    summaries = [
        _recode_fold_keys(summary, code_by_key_level)
        for summary in shards.map_shards(partial(_summarize_shard, spec))
    ]
    shard_sizes = [summary.row_count for summary in summaries]
    dropped_counts = sum((summary.dropped_counts for summary in summaries), Counter[str]())
    if not any(shard_sizes):
        raise EngineError("no_rows", f"No training rows remain: {format_dropped_counts(dropped_counts)}.")
    label_chunks = [summary.labels for summary in summaries if summary.labels]
    names = {name for chunk in label_chunks for name in chunk.levels}
    has_labels = len(names) <= MAX_CLASSES and len(label_chunks) == len(summaries)
    labels = recode_columns(label_chunks, sort_levels(names)) if has_labels else None
    minima, maxima, sums = np.array([summary.target_statistics for summary in summaries]).T
    distinct_count = len(labels.levels) if labels else MAX_CLASSES + 1
    return RowSummary(
        shard_sizes,
        dropped_counts,
        sum((summary.formula_failures for summary in summaries), Counter[str]()),
        ColumnInfo(target_info.type, 0, distinct_count, minima.min(), maxima.max()),
        sums.sum() / sum(shard_sizes),
        labels,
        _merge_fold_keys(
            [summary.fold_keys for summary in summaries if summary.fold_keys], code_by_key_level
        ),
    )


def _recode_fold_keys(summary: _ShardSummary, code_by_level: defaultdict[str, int]) -> _ShardSummary:
    """Return `summary` with coded fold keys recoded by `code_by_level`, which numbers new levels on lookup.

    The shard's level names are dropped, so each is hashed once per shard and stored once in total. The fold
    keys are the values of the validation's group, time or fold column.
    """
    keys = summary.fold_keys
    if keys is None or not keys.is_coded:
        return summary
    codes = np.array([*map(code_by_level.__getitem__, keys.levels), MISSING_CODE], np.int32)
    return replace(summary, fold_keys=Column(keys.type, codes[keys.values]))


def _merge_fold_keys(chunks: Sequence[Column], code_by_level: dict[str, int]) -> Column | None:
    """Concatenate `chunks`, each shard's group, time or fold column; None if there are no chunks.

    Coded values are recoded from the codes in `code_by_level` to codes of the sorted levels.
    """
    if not chunks:
        return None
    if not chunks[0].is_coded:
        return concatenate_columns(chunks)
    levels, sorted_codes = sort_levels(code_by_level), np.full(len(code_by_level) + 1, MISSING_CODE, np.int32)
    sorted_codes[[*map(code_by_level.__getitem__, levels)]] = np.arange(len(levels))
    return Column(
        chunks[0].type, np.concatenate([sorted_codes[chunk.values] for chunk in chunks]), tuple(levels)
    )


def format_dropped_counts(dropped_counts: Counter[str]) -> str:
    """Format the counts by reason, such as "3 fail the filter, 2 have no target"."""
    return ", ".join(f"{row_count:,} {reason}" for reason, row_count in dropped_counts.items())


def _describe_column(column: Column) -> ColumnInfo:
    """Return the missing count and the minimum of `column`, for `check_role_columns`."""
    minimum = float(column.values.min()) if len(column.values) else None
    return ColumnInfo(column.type, int(column.is_missing().sum()), minimum=minimum)


def _summarize_shard(spec: TrainingSpec, filtered_rows: FilteredRows) -> _ShardSummary:
    """Return one shard's row counts, target statistics, class labels and fold keys."""
    target = filtered_rows.table[spec.target]
    target_values = target.to_floats()
    target_statistics = (
        target_values.min(initial=np.inf),
        target_values.max(initial=-np.inf),
        target_values.sum(),
    )
    fold_keys = filtered_rows.table[name] if (name := get_fold_column(spec)) else None
    return _ShardSummary(
        filtered_rows.table.row_count,
        filtered_rows.dropped_counts,
        filtered_rows.formula_failures,
        target_statistics,
        _encode_labels(target),
        fold_keys,
    )


def _encode_labels(target: Column) -> Column | None:
    """Return `target` as a category, or None if it has more than `MAX_CLASSES` distinct values."""
    # A continuous target exceeds the limit within its first rows, which avoids sorting the entire column.
    if len(np.unique(target.values[: 4 * MAX_CLASSES])) > MAX_CLASSES:
        return None
    distinct_values, indices = factorize_values(target.values)
    if len(distinct_values) > MAX_CLASSES:
        return None
    names = [target.levels[value] if target.is_coded else format_level(value) for value in distinct_values]
    return Column("category", indices.astype(np.int8), tuple(names))

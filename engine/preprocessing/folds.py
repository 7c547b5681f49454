"""Assignment of rows to folds, and of folds to train/test splits, independently of the sharding."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.core.arrays import ALL_ROWS, Integers, RowSelector, count_codes, iter_chunks
from engine.core.errors import EngineError
from engine.data.design_matrix import FoldIds
from engine.data.levels import format_level
from engine.data.table import Column
from engine.spec.base import Label
from engine.spec.splits import MAX_FOLDS, Holdout, KFold, Predefined, TimeOrdered, Validation

# A holdout is scored in this many batches; the variance of their scores gives a standard error.
HOLDOUT_BATCHES = 5
_MIN_BATCH_ROWS = 4  # with grouped validation, the minimum is one group instead
_MIN_DISTINCT_ROWS = 10  # with fewer, grouping the duplicates leaves too little to validate on

FoldIdArray = NDArray[np.int8]


@dataclass(frozen=True)
class Split:
    """The fold ids of one training set and of its test set."""

    train: FoldIds
    test: FoldIds


@dataclass(frozen=True)
class Duplicates:
    """The indices of the rows that repeat an earlier row, and of the first occurrence of each."""

    copies: Integers
    originals: Integers


@dataclass(frozen=True)
class FoldAssignment:
    """The fold id of each row, and the train/test splits over those ids."""

    fold_id: FoldIdArray
    splits: tuple[Split, ...]
    # The number of rows that were assigned to the fold of an earlier, identical row.
    duplicate_count: int = field(default=0, kw_only=True)

    @property
    def fold_ids(self) -> FoldIds:
        """All fold ids, ascending. Fold 0 exists even if there are no splits."""
        return tuple(sorted({0}.union(*(split.train + split.test for split in self.splits))))

    @property
    def trainable_fold_ids(self) -> FoldIds:
        """The folds that a model may be fitted on."""
        return self.fold_ids


def assign_folds(
    validation: Validation | None, row_count: int, classes: Column | None, keys: Column | None, seed: int
) -> FoldAssignment:
    """Assign `row_count` rows to folds according to `validation`.

    `classes` stratifies random assignment. `keys` contains each row's group, time or predefined fold. `seed`
    seeds the shuffle. Raise `EngineError` if the rows can't form the folds, or a training set lacks a class.
    """
    rng = np.random.default_rng(seed)
    if isinstance(validation, KFold | Holdout):
        strata = None if classes is None else classes.values
        assignment = (
            _assign_group_folds(validation, keys, strata, rng)
            if keys
            else _assign_shuffled_folds(validation, row_count, strata, rng)
        )
    elif isinstance(validation, TimeOrdered) and keys:
        assignment = _assign_time_folds(validation, keys)
    elif isinstance(validation, Predefined) and keys:
        assignment = _assign_predefined_folds(validation, keys, rng)
    else:
        assignment = FoldAssignment(np.zeros(row_count, np.int8), ())
    if classes:
        _check_class_coverage(assignment, classes)
    return assignment


def assign_folds_with_duplicates(
    validation: KFold | Holdout, row_count: int, classes: Column | None, duplicates: Duplicates, seed: int
) -> FoldAssignment | None:
    """Randomly assign the distinct rows to folds, and each of `duplicates` to the fold of its original.

    `classes` stratifies the assignment. Return None if no duplicate can be grouped, or too few rows are
    distinct.
    """
    copy_indices, original_indices = duplicates.copies, duplicates.originals
    if classes:
        # Copies of a class's only distinct row are not grouped, so that every training set has the class.
        copy_classes = classes.values[copy_indices]
        distinct_counts = count_codes(classes.values) - count_codes(copy_classes, len(classes.levels))
        is_grouped = distinct_counts[copy_classes] > 1
        copy_indices, original_indices = copy_indices[is_grouped], original_indices[is_grouped]
    distinct_count = row_count - len(copy_indices)
    if not len(copy_indices) or distinct_count < max(_MIN_DISTINCT_ROWS, getattr(validation, "folds", 0)):
        return None
    is_distinct = np.ones(row_count, np.bool_)
    is_distinct[copy_indices] = False
    distinct_assignment = assign_folds(
        validation, distinct_count, classes and classes.take_rows(is_distinct), None, seed
    )
    fold_id = np.empty(row_count, np.int8)
    fold_id[is_distinct] = distinct_assignment.fold_id
    fold_id[copy_indices] = fold_id[original_indices]
    return FoldAssignment(fold_id, distinct_assignment.splits, duplicate_count=len(copy_indices))


def _assign_shuffled_folds(
    validation: KFold | Holdout, unit_count: int, strata: Integers | None, rng: np.random.Generator
) -> FoldAssignment:
    """Randomly assign `unit_count` rows or groups to k folds or a holdout, stratified by `strata`.

    The fold ids are first interleaved, so every contiguous slice has each fold in proportion. Each stratum
    receives a random permutation of one slice. Raise `too_few_rows` if a holdout has fewer than 2 rows or
    groups.
    """
    if isinstance(validation, KFold):
        interleaved_ids, splits = (
            _assign_round_robin_folds(unit_count, validation.folds),
            _make_k_fold_splits(validation.folds),
        )
    else:
        holdout_count = min(max(round(unit_count * validation.fraction), 1), unit_count - 1)
        if holdout_count == 0:
            raise EngineError(
                "too_few_rows", f"A holdout needs at least 2 rows, or 2 groups, but there is {unit_count}."
            )
        interleaved_ids = np.zeros(unit_count, np.int8)
        holdout_indices = ((np.arange(holdout_count) + 0.5) * (unit_count / holdout_count)).astype(np.intp)
        interleaved_ids[holdout_indices], splits = _assign_holdout_batches(
            holdout_count, 1 if validation.group else _MIN_BATCH_ROWS
        )
    if strata is None:
        return FoldAssignment(rng.permutation(interleaved_ids), splits)
    fold_id = np.empty_like(interleaved_ids)
    for stratum, stratum_fold_ids in enumerate(
        np.split(interleaved_ids, np.cumsum(count_codes(strata))[:-1])
    ):
        fold_id[strata == stratum] = rng.permutation(stratum_fold_ids)
    return FoldAssignment(fold_id, splits)


def _assign_group_folds(
    validation: KFold | Holdout, keys: Column, strata: Integers | None, rng: np.random.Generator
) -> FoldAssignment:
    """Randomly assign groups to folds, so that rows with equal `keys` are in the same fold.

    `strata`, if not None, has each row's class. Raise `too_few_groups` if there are fewer groups than folds.
    """
    group_indices, group_count = rank_keys(keys)
    if isinstance(validation, KFold) and group_count < validation.folds:
        raise EngineError(
            "too_few_groups",
            f"{validation.folds} folds need as many groups, but {validation.group!r} has {group_count}. "
            + ("Lower `validation.folds`." if group_count > 1 else "Choose another `validation.group`."),
        )
    if strata is not None:
        # Stratify each group by its rarest class, which distributes the rare classes across the folds.
        frequency_rank = count_codes(strata).argsort(kind="stable").argsort().astype(np.int8)[strata]
        strata = np.full(group_count, frequency_rank.max())
        np.minimum.at(strata, group_indices, frequency_rank)
    group_assignment = _assign_shuffled_folds(validation, group_count, strata, rng)
    return FoldAssignment(group_assignment.fold_id[group_indices], group_assignment.splits)


def _assign_time_folds(validation: TimeOrdered, keys: Column) -> FoldAssignment:
    """Split the rows by the times in `keys` into near-equal windows, for expanding-window validation.

    Rows with equal times are in the same window. Raise `too_few_rows` if there are fewer distinct times than
    windows.
    """
    times, row_counts = np.unique(keys.values, return_counts=True)
    window_count = validation.folds + 1
    if len(times) < window_count:
        raise EngineError(
            "too_few_rows",
            f"{validation.folds} time folds need {window_count} distinct times, but {validation.column!r} "
            f"has {len(times)}. "
            + ("Lower `validation.folds`." if len(times) > 2 else "Choose another `validation.column`."),
        )
    test_fold_ids = np.arange(1, window_count)
    window_starts = np.searchsorted(
        np.cumsum(row_counts) - row_counts / 2, test_fold_ids * len(keys.values) / window_count
    )
    # If many rows share a time, shift the boundaries so that no window is empty.
    window_starts = (
        np.maximum.accumulate(np.clip(window_starts - test_fold_ids, 0, len(times) - window_count))
        + test_fold_ids
    )
    fold_id = _find_insertion_indices(times[window_starts - 1], keys.values, np.int8)
    return FoldAssignment(
        fold_id, tuple(Split(tuple(range(test_fold)), (test_fold,)) for test_fold in range(1, window_count))
    )


def _assign_predefined_folds(
    validation: Predefined, keys: Column, rng: np.random.Generator
) -> FoldAssignment:
    """Use each distinct value of `keys` as a fold, or hold out the rows equal to `validation.holdout`.

    `rng` shuffles the held-out rows into batches. Raise `EngineError` if the number of distinct values is
    invalid, or no row has the holdout value.
    """
    distinct_keys = np.unique(keys.values)
    if len(distinct_keys) < 2 or (validation.holdout is None and len(distinct_keys) > MAX_FOLDS):
        raise EngineError(
            "invalid_folds",
            f"Each value of {validation.column!r} is a fold, so it needs from 2 to {MAX_FOLDS} values, "
            f"but it has {len(distinct_keys):,}.",
        )
    if validation.holdout is None:
        return FoldAssignment(
            _find_insertion_indices(distinct_keys, keys.values, np.int8),
            _make_k_fold_splits(len(distinct_keys)),
        )
    names = [keys.levels[value] if keys.is_coded else format_level(value) for value in distinct_keys.tolist()]
    holdout_index = find_level_index(
        validation.holdout, names, f"`validation.holdout` in {validation.column!r}"
    )
    is_holdout = keys.values == distinct_keys[holdout_index]
    batch_ids, splits = _assign_holdout_batches(int(is_holdout.sum()))
    fold_id = np.zeros(len(is_holdout), np.int8)
    fold_id[is_holdout] = rng.permutation(batch_ids)
    return FoldAssignment(fold_id, splits)


def find_level_index(label: Label, names: list[str], field: str) -> int:
    """Return the index of `label` in `names`, or raise `unknown_level` citing the spec's `field`."""
    if format_level(label) in names:
        return names.index(format_level(label))
    examples = ", ".join(map(repr, names[:10]))
    raise EngineError(
        "unknown_level", f"{field} is {label!r}, which no training row has. Valid values include {examples}."
    )


def rank_keys(keys: Column, row_selector: RowSelector = ALL_ROWS) -> tuple[NDArray[np.int32], int]:
    """Return each row's rank among the distinct values that `keys` has in `row_selector`, and their count.

    The rank of a value that is not in `row_selector` is arbitrary.
    """
    if not keys.is_coded:
        distinct_values = np.unique(keys.values[row_selector])
        return _find_insertion_indices(distinct_values, keys.values, np.int32), len(distinct_values)
    # Codes index a lookup table, which avoids sorting the rows and a binary search for each.
    is_present = np.zeros(len(keys.levels) + 1, np.bool_)  # MISSING_CODE indexes the last entry
    is_present[keys.values[row_selector]] = True
    ranks = np.cumsum(is_present, dtype=np.int32) - is_present
    return ranks[keys.values], int(is_present.sum())


def _find_insertion_indices(
    sorted_values: NDArray[Any], values: NDArray[Any], dtype: type[np.integer]
) -> NDArray[Any]:
    """Return `sorted_values.searchsorted(values)` as `dtype`, computed in chunks to bound memory."""
    return np.concatenate([sorted_values.searchsorted(chunk).astype(dtype) for chunk in iter_chunks(values)])


def _assign_round_robin_folds(unit_count: int, fold_count: int) -> FoldIdArray:
    """Return `unit_count` fold ids that cycle from 0 to `fold_count` − 1."""
    return np.tile(np.arange(fold_count, dtype=np.int8), unit_count // fold_count + 1)[:unit_count]


def _make_k_fold_splits(fold_count: int) -> tuple[Split, ...]:
    """Return one split per fold, which tests on that fold and trains on all others."""
    return tuple(
        Split(tuple(fold_id for fold_id in range(fold_count) if fold_id != test_fold), (test_fold,))
        for test_fold in range(fold_count)
    )


def _assign_holdout_batches(
    holdout_count: int, min_batch_size: int = _MIN_BATCH_ROWS
) -> tuple[FoldIdArray, tuple[Split, ...]]:
    """Return a test fold id (1 or higher) for each of `holdout_count` rows or groups, and the single split.

    The split trains on fold 0. There are `HOLDOUT_BATCHES` test folds if each would have at least
    `min_batch_size` rows or groups, and otherwise one.
    """
    batch_count = HOLDOUT_BATCHES if holdout_count >= HOLDOUT_BATCHES * min_batch_size else 1
    return 1 + _assign_round_robin_folds(holdout_count, batch_count), (
        Split((0,), tuple(range(1, 1 + batch_count))),
    )


def _check_class_coverage(assignment: FoldAssignment, classes: Column) -> None:
    """Raise `class_too_rare` if any split's training set has no row of some class."""
    fold_count = len(assignment.fold_ids)
    counts = count_codes(
        classes.values.astype(np.int16) * fold_count + assignment.fold_id, len(classes.levels) * fold_count
    )
    for name, fold_counts in zip(classes.levels, counts.reshape(-1, fold_count), strict=True):
        if any(not fold_counts[list(split.train)].any() for split in assignment.splits):
            row_count = int(fold_counts.sum())
            raise EngineError(
                "class_too_rare",
                f"The class {name!r} has {row_count:,} row{'s' * (row_count != 1)}, all in one fold, so it "
                "would be absent from that fold's training set. Exclude the class with `filter`, merge it "
                "with another, or change `validation`.",
            )

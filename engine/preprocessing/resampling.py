"""Variants of a `TrainingContext` with other splits: a single split, or subsampled training sets."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from engine.core.arrays import Mask
from engine.core.errors import EngineError
from engine.data.design_matrix import FoldIds, TrainingRows
from engine.preprocessing.context import TrainingContext, split_by_shard
from engine.preprocessing.folds import FoldAssignment, FoldIdArray, Split

# Subsampling can double the number of folds, and fold ids are int8.
MAX_SUBSAMPLED_FOLDS = 63


@dataclass(frozen=True)
class _ResampledFolds(FoldAssignment):
    """A fold assignment with an explicit `fold_count`, since some folds may be in no split."""

    fold_count: int
    test_only_count: int = 0  # the number of trailing folds that are never trained on

    @property
    def trainable_fold_ids(self) -> FoldIds:
        """The ids of all folds except the test-only ones."""
        return tuple(range(self.fold_count - self.test_only_count))

    @property
    def fold_ids(self) -> FoldIds:
        """All fold ids, in ascending order."""
        return tuple(range(self.fold_count))


def restrict_to_split(context: TrainingContext, split: Split) -> TrainingContext:
    """Return a copy of `context` that fits only the training set of `split`, without a refit."""
    fold_assignment = _ResampledFolds(
        context.fold_assignment.fold_id, (split,), len(context.fold_assignment.fold_ids)
    )
    return replace(
        context, fold_assignment=fold_assignment, spec=context.spec.model_copy(update={"refit": False})
    )


def hold_out_rows(context: TrainingContext, held_out_mask: Mask) -> TrainingContext:
    """Return a copy of `context` with one split, which tests on the rows in `held_out_mask`, and no refit."""
    fold_ids = held_out_mask.astype(np.int8)
    fold_ids_by_shard = split_by_shard(fold_ids, context.row_summary.shard_sizes)
    return replace(
        context,
        rows=context.rows.derive_shards(_assign_fold_ids, fold_ids_by_shard),
        target_rows=context.target_rows.derive_shards(_assign_fold_ids, fold_ids_by_shard),
        fold_assignment=FoldAssignment(fold_ids, (Split((0,), (1,)),)),
        spec=context.spec.model_copy(update={"refit": False}),
    )


def build_subsampler(context: TrainingContext) -> Callable[[float], TrainingContext]:
    """Return a function from a fraction to a context whose splits train on that fraction of their rows.

    The test rows are unchanged. The samples are nested, and stratified so that every class retains a row.
    Raise `invalid_folds` if there are more than `MAX_SUBSAMPLED_FOLDS` folds.
    """
    fold_count, fold_ids = len(context.fold_assignment.fold_ids), context.fold_assignment.fold_id
    if fold_count > MAX_SUBSAMPLED_FOLDS:
        raise EngineError(
            "invalid_folds",
            f"A learning curve supports at most {MAX_SUBSAMPLED_FOLDS - 1} folds. Use fewer folds.",
        )
    train_fold_ids = sorted({fold_id for split in context.splits for fold_id in split.train})
    labels = (
        context.row_summary.labels.values
        if context.target_encoding.classes and context.row_summary.labels
        else 0
    )
    strata = fold_ids.astype(np.int64) + fold_count * np.asarray(labels, dtype=np.int64)
    ranks = np.where(np.isin(fold_ids, train_fold_ids), _draw_stratified_ranks(strata, context.spec.seed), 0)
    return lambda fraction: _exclude_training_rows(context, ranks >= fraction)


def _exclude_training_rows(context: TrainingContext, excluded_mask: Mask) -> TrainingContext:
    """Return a copy of `context` in which the rows in `excluded_mask` are scored but never trained on."""
    fold_count, fold_ids = len(context.fold_assignment.fold_ids), context.fold_assignment.fold_id
    # Each fold's excluded rows move to a new test-only fold, which is held out with the original fold.
    test_only_ids = {
        fold_id: fold_count + index
        for index, fold_id in enumerate(np.unique(fold_ids[excluded_mask]).tolist())
    }
    renumbered_ids = np.array(
        [test_only_ids.get(fold_id, fold_id) for fold_id in range(fold_count)], dtype=np.int8
    )
    fold_ids = np.where(excluded_mask, renumbered_ids[fold_ids], fold_ids)
    splits = tuple(
        Split(
            split.train,
            (*split.test, *(test_only_ids[fold_id] for fold_id in split.test if fold_id in test_only_ids)),
        )
        for split in context.splits
    )
    fold_ids_by_shard = split_by_shard(fold_ids, context.row_summary.shard_sizes)
    rows, target_rows = (
        shards.derive_shards(_assign_fold_ids, fold_ids_by_shard)
        for shards in (context.rows, context.target_rows)
    )
    return replace(
        context,
        rows=rows,
        target_rows=target_rows,
        fold_assignment=_ResampledFolds(
            fold_ids, splits, fold_count + len(test_only_ids), len(test_only_ids)
        ),
    )


def compute_mean_training_size(context: TrainingContext) -> float:
    """Return the mean number of training rows over the splits of `context`."""
    fold_sizes = np.bincount(context.fold_assignment.fold_id, minlength=len(context.fold_assignment.fold_ids))
    return float(np.mean([fold_sizes[list(split.train)].sum() for split in context.splits]))


def _draw_stratified_ranks(strata: np.typing.NDArray[np.int64], seed: int) -> np.typing.NDArray[np.float64]:
    """Return each row's random rank within its stratum divided by the stratum's size, in [0, 1).

    `strata` has each row's stratum index, and `seed` seeds the permutation.
    """
    permutation = np.random.default_rng([seed, 1]).permutation(len(strata))
    order = permutation[np.argsort(strata[permutation], kind="stable")]
    stratum_sizes = np.bincount(strata)
    ranks = np.empty(len(strata))
    ranks[order] = np.arange(len(strata)) - np.repeat(np.cumsum(stratum_sizes) - stratum_sizes, stratum_sizes)
    return ranks / stratum_sizes[strata]


def _assign_fold_ids(rows: TrainingRows, fold_ids: FoldIdArray) -> TrainingRows:
    """Return a copy of `rows` with its fold ids replaced by `fold_ids`."""
    return replace(rows, fold_id=fold_ids)

"""Early stopping: the boosters to run, and the round counts of the final fit and of each split's fit.

A split's number of rounds is never chosen on its test rows, which would make its score optimistic.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.core.errors import EngineError
from engine.data.design_matrix import EncodedBlock, FoldIds
from engine.preprocessing.context import TrainingContext
from engine.preprocessing.folds import assign_folds
from engine.spec.splits import Holdout, KFold, TimeOrdered

MAX_AUTO_ROUNDS = 3_000
_MIN_ROWS_FOR_INNER_HOLDOUT, _INNER_HOLDOUT_FRACTION, _INNER_FOLDS = 20_000, 0.1, 5
MIN_ROWS_FOR_STOPPING = 10
# Boosting stops when this many rounds, plus a fraction of those so far, have lowered the held-out loss by
# less than a fraction of it, or of the initial loss.
_MIN_WINDOW_ROUNDS, _WINDOW_FRACTION = 20, 0.1
_MIN_RELATIVE_GAIN, _MIN_INITIAL_LOSS_GAIN = 2e-3, 1e-6


@dataclass(frozen=True, eq=False)
class Run:
    """The row indices of one booster."""

    training_indices: Integers
    monitored_indices: Integers = field(default_factory=lambda: np.zeros(0, np.intp))
    fold_ids: FoldIds | None = None  # set if `training_indices` is exactly the union of these folds


@dataclass(frozen=True)
class ModelPlan:
    """One model: the mean of the runs in `members`, stopped on the monitored rows of those in `monitors`."""

    members: Sequence[int]
    monitors: Sequence[int]
    training_set: Run  # all the model's training rows, to which its additive part is fitted


@dataclass(frozen=True)
class BoostingPlan:
    """The boosters to run, and the models to build from them: the final fit, then each split's."""

    runs: Sequence[Run]
    models: Sequence[ModelPlan]


def plan_booster_runs(
    context: TrainingContext, block: EncodedBlock, should_hold_out_rows: bool
) -> BoostingPlan:
    """Return the training and early-stopping rows of each booster, for the final fit and each split.

    `block` has all rows. If `context` has several splits, each split's round count is chosen on the test rows
    of the other splits. With one or none, `should_hold_out_rows` holds out some of the training rows for that
    purpose.
    """

    def find_row_indices(fold_ids: FoldIds) -> Integers:
        """Return the indices of the rows in `fold_ids`."""
        return np.flatnonzero(block.get_fold_mask(fold_ids))

    split_runs = [
        Run(find_row_indices(split.train), find_row_indices(split.test), split.train)
        for split in context.splits
    ]
    final_fold_ids = context.final_fit_fold_ids
    final_run = Run(find_row_indices(final_fold_ids), fold_ids=final_fold_ids)
    if should_hold_out_rows and len(split_runs) < 2:
        runs = _split_training_rows(context, [*split_runs, final_run][0].training_indices)
        run_indices = range(len(runs))
        split_models = [ModelPlan(run_indices, run_indices, run) for run in split_runs]
    else:
        runs, run_indices = split_runs, range(len(split_runs))
        split_models = [
            ModelPlan([index], [other_index for other_index in run_indices if other_index != index], run)
            for index, run in enumerate(runs)
        ]
    if context.spec.excludes_holdout:
        return BoostingPlan(runs, [replace(split_models[0], monitors=run_indices), *split_models])
    return BoostingPlan([*runs, final_run], [ModelPlan([len(runs)], run_indices, final_run), *split_models])


def has_stopped_improving(losses: Floats) -> bool:
    """Return whether the held-out `losses` after 0, 1, 2, … rounds barely decreased in the latest rounds."""
    window_rounds = _MIN_WINDOW_ROUNDS + int(_WINDOW_FRACTION * len(losses))
    if len(losses) <= window_rounds:
        return False
    min_earlier_loss = losses[:-window_rounds].min()
    min_gain = max(_MIN_RELATIVE_GAIN * min_earlier_loss, _MIN_INITIAL_LOSS_GAIN * losses[0])
    return not min_earlier_loss - losses[-window_rounds:].min() > min_gain


def _split_training_rows(context: TrainingContext, row_indices: Integers) -> list[Run]:
    """Divide `row_indices` into training and early-stopping rows, with one `Run` for each division.

    The groups or the time order of the validation in `context` are respected. A large set uses one holdout,
    and a small set uses k folds, whose pooled loss has less variance. Raise `too_few_rows` below
    `MIN_ROWS_FOR_STOPPING` rows.
    """
    validation, fold_keys = context.spec.validation, context.row_summary.fold_keys
    if len(row_indices) < MIN_ROWS_FOR_STOPPING:
        raise EngineError(
            "too_few_rows",
            f"`rounds: auto` needs at least {MIN_ROWS_FOR_STOPPING} training rows, but there are "
            f"{len(row_indices)}. Set `rounds` to an integer.",
        )
    group_column = getattr(validation, "group", None)
    fold_keys = (
        fold_keys.take_rows(row_indices)
        if fold_keys and (group_column or isinstance(validation, TimeOrdered))
        else None
    )
    unit_count = len(np.unique(fold_keys.values)) if fold_keys else len(row_indices)
    if unit_count < 2:
        fold_keys, group_column, unit_count = None, None, len(row_indices)
    if fold_keys and not group_column:
        times = np.unique(fold_keys.values)
        is_recent = fold_keys.values >= times[int(len(times) * (1 - 2 * _INNER_HOLDOUT_FRACTION))]
        return [Run(row_indices[~is_recent], row_indices[is_recent])]
    inner_validation = (
        Holdout(fraction=_INNER_HOLDOUT_FRACTION, group=group_column)
        if len(row_indices) >= _MIN_ROWS_FOR_INNER_HOLDOUT
        else KFold(folds=min(_INNER_FOLDS, unit_count), group=group_column)
    )
    assignment = assign_folds(inner_validation, len(row_indices), None, fold_keys, context.spec.seed)
    test_masks = (np.isin(assignment.fold_id, split.test) for split in assignment.splits)
    return [Run(row_indices[~is_test], row_indices[is_test]) for is_test in test_masks]

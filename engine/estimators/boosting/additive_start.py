"""The additive models from which boosting can start, and the shrinkage of its result toward them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from engine.core.parallel import map_in_threads
from engine.data.design_matrix import EncodedBlock
from engine.data.shards import MAX_DATA_MEMORY_FRACTION, Shards
from engine.estimators.additive.model import AdditiveModel, AdditiveProblem
from engine.estimators.boosting.stopping import Run
from engine.features.encoder import Encoder
from engine.glm.family import Family
from engine.preprocessing.context import TrainingContext, split_by_shard
from engine.preprocessing.folds import FoldAssignment, FoldIdArray, Split
from engine.spec.splits import Predefined, TimeOrdered

_TRAINING_FOLD, _OTHER_FOLD = 0, 1
_SHUFFLED_DATES_LOSS_TOLERANCE = 0.03


def fit_start_models(
    context: TrainingContext,
    encoder: Encoder,
    blocks: Shards[EncodedBlock],
    family: Family,
    runs: Sequence[Run],
) -> dict[Run, AdditiveModel]:
    """Return, for each boosting run in `runs`, a fitted additive model that supplies its initial scores.

    Each has the default options and `family`, and is fitted to the run's training rows in `blocks`, which
    `encoder` encoded. Only the first run's model has standard errors.
    """
    distinct_runs, models = list(dict.fromkeys(runs)), {}
    problem = AdditiveProblem(context, encoder, blocks, family)

    def fit_start_model(run: Run) -> AdditiveModel:
        """Return the additive model that initialises the boosting run `run`, fitted to its training rows.

        If `run.fold_ids` is None, those rows form a new fold. Only the first run computes standard errors.
        """
        if run.fold_ids is not None:
            return problem.get_or_fit_model(run.fold_ids, with_std_errors=run is runs[0])
        fold_id = np.full(context.row_summary.row_count, _OTHER_FOLD, np.int8)
        fold_id[run.training_indices] = _TRAINING_FOLD
        assignment = FoldAssignment(fold_id, (Split((_TRAINING_FOLD,), (_OTHER_FOLD,)),))
        run_blocks = blocks.derive_shards(
            _assign_fold_ids, split_by_shard(fold_id, context.row_summary.shard_sizes)
        )
        run_problem = AdditiveProblem(
            replace(context, fold_assignment=assignment), encoder, run_blocks, family
        )
        return run_problem.get_or_fit_model((_TRAINING_FOLD,), with_std_errors=run is runs[0])

    max_concurrency = (
        (1 - MAX_DATA_MEMORY_FRACTION) * context.rows.memory_limit_bytes / max(problem.bytes_per_fit, 1)
    )
    for index, (run, model) in enumerate(
        zip(distinct_runs, map_in_threads(fit_start_model, distinct_runs, max_concurrency), strict=True)
    ):
        models[run] = model
        context.on_progress({"stage": "fitting", "fraction": (index + 1) / len(distinct_runs)})
    return models


def scale_trend_extrapolation(model: AdditiveModel, encoder: Encoder, start_weight: float) -> AdditiveModel:
    """Return `model` with each date trend's slope beyond the training dates divided by `start_weight`.

    Boosting multiplies the effects of `model` by `start_weight`, and its trees fit the remainder. Trees are
    constant beyond the training dates, so without this a forecast would have only that fraction of the slope.
    `encoder` identifies the trends.
    """
    values = model.tables.values.copy()
    for (axis_index, *paired_axes), cells in zip(model.term_axes, model.tables.layout.slices, strict=True):
        axis = model.axes[axis_index]
        if not paired_axes and len(axis.knots) > 1 and encoder.numbers[axis.variable].part == "trend":
            # The first and last knots lie beyond the training dates. The last cell is for a missing date.
            trend_values = values[:, cells]
            trend_values[:, [0, -2]] += (1 / start_weight - 1) * (
                trend_values[:, [0, -2]] - trend_values[:, [1, -3]]
            )
    return replace(model, tables=replace(model.tables, values=values))


def has_shuffled_dates(context: TrainingContext) -> bool:
    """Return whether `context` has a date trend, and validation that isn't by time, group or preset fold.

    Held-out rows can then have the same dates as training rows.
    """
    validation = context.spec.validation
    return (
        any(number.part == "trend" for number in context.feature_statistics.numbers)
        and not isinstance(validation, TimeOrdered | Predefined)
        and not getattr(validation, "group", None)
    )


def choose_boosted_weight(context: TrainingContext, additive_loss: float, boosted_loss: float) -> float:
    """Return the weight w in the blend w·(boosted score) + (1 − w)·(additive score), from 0.5 to 1.

    It is 1 unless `context` has shuffled dates. The trees' gain over `additive_loss` then includes
    day-specific noise, which is error on any other date. That error grows with w², whereas the held-out loss
    is about quadratic around w = 1. So w is the lowest weight that increases `boosted_loss` by at most the
    fraction `_SHUFFLED_DATES_LOSS_TOLERANCE`.
    """
    if not has_shuffled_dates(context):
        return 1.0
    tolerance, gain = _SHUFFLED_DATES_LOSS_TOLERANCE * abs(boosted_loss), additive_loss - boosted_loss
    return 1 - math.sqrt(tolerance / gain) if gain > 4 * tolerance else 0.5


def _assign_fold_ids(block: EncodedBlock, fold_id: FoldIdArray) -> EncodedBlock:
    """Return a copy of `block` whose rows have the fold ids in the array `fold_id`."""
    return replace(block, fold_id=fold_id)

"""The difference between two candidates' held-out scores on the same rows, with its standard error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add

import numpy as np

from engine.core.arrays import Floats
from engine.core.parallel import limit_blas_threads
from engine.data.design_matrix import EncodedBlock
from engine.data.shards import sum_shards
from engine.data.target import TargetEncoding
from engine.estimators.fit_result import FitResult
from engine.glm.family import Family
from engine.metrics.jackknife import compute_jackknife_variance
from engine.metrics.registry import METRICS, Accumulators
from engine.metrics.scored_rows import ScoredRows
from engine.model_selection.scoring import ModelSet, compute_log_smearing
from engine.preprocessing.context import TrainingContext
from engine.preprocessing.folds import Split
from engine.training.threshold_choice import choose_threshold

_BATCH_COUNT = 30
# Without held-out rows in this many batches, the jackknife's estimate is too noisy to use.
_MIN_BATCH_COUNT = 3


@dataclass(frozen=True)
class BatchScores:
    """A metric's accumulators, by (split index, batch). All compared candidates have the same batches."""

    metric_name: str
    target_encoding: TargetEncoding
    accumulators: Accumulators

    def compute_jackknife_losses(self, split_indices: Sequence[int]) -> Floats:
        """Return the pooled loss of the splits `split_indices`, followed by the loss with each batch omitted.

        The shape is (1 + batches,). A loss is the metric's value, negated if a higher value is better.
        """
        accumulators_by_batch = Accumulators()
        for (split_index, batch_id), accumulator in sorted(self.accumulators.items()):
            if split_index in split_indices:
                accumulators_by_batch += Accumulators({batch_id: accumulator})
        batch_sums, metric = list(accumulators_by_batch.values()), METRICS[self.metric_name]
        # Accumulators support only addition. A single batch has no jackknife replicate.
        subsets = [
            batch_sums,
            *(batch_sums[:index] + batch_sums[index + 1 :] for index in range(len(batch_sums))),
        ]
        subset_sums = np.array([reduce(add, subset) for subset in subsets if subset])
        scores: Floats = metric.compute_value(subset_sums, self.target_encoding)
        return -scores if metric.higher_is_better else scores

    @np.errstate(all="ignore")
    def compute_std_error(self, split_indices: Sequence[int]) -> float:
        """Return the unpaired standard error of the pooled loss of the splits `split_indices`, or NaN."""
        return _compute_std_error(self.compute_jackknife_losses(split_indices)[1:])


@limit_blas_threads()
def score_batches(context: TrainingContext, fit_result: FitResult, first_split_index: int = 0) -> BatchScores:
    """Accumulate the metric of `context` on the held-out rows of `fit_result`, by split and batch.

    A batch is a subset of rows that the jackknife omits together. Rows of one validation group are not
    independent, so with groups each fold is one batch. Splits are numbered from `first_split_index`.
    """
    if context.metric.is_thresholded:
        context = choose_threshold(context, fit_result).context
    splits, models = context.splits, fit_result.fold_models
    smearing = compute_log_smearing(context, fit_result.blocks, models, [split.train for split in splits])
    accumulate_block = partial(
        _accumulate_batches,
        context.target_encoding,
        fit_result.family,
        context.metric_name,
        bool(getattr(context.spec.validation, "group", None)),
        list(enumerate(zip(splits, models, smearing, strict=True), first_split_index)),
    )
    return BatchScores(
        context.metric_name, context.target_encoding, sum_shards(fit_result.blocks, accumulate_block)
    )


@np.errstate(all="ignore")
def compute_paired_difference(
    scores: BatchScores, reference_scores: BatchScores, split_indices: Sequence[int]
) -> tuple[float, float]:
    """Return the loss of `scores` minus that of `reference_scores`, and its standard error.

    Both are pooled over `split_indices`. The standard error is the delete-a-group jackknife estimate, which
    is valid for any metric. It is NaN with fewer than `_MIN_BATCH_COUNT` batches.
    """
    differences = scores.compute_jackknife_losses(split_indices) - reference_scores.compute_jackknife_losses(
        split_indices
    )
    return float(differences[0]), _compute_std_error(differences[1:])


def _compute_std_error(replicates: Floats) -> float:
    """Return the standard error from jackknife `replicates`, or NaN with fewer than `_MIN_BATCH_COUNT`."""
    is_estimable = len(replicates) >= _MIN_BATCH_COUNT
    return math.sqrt(compute_jackknife_variance(replicates)) if is_estimable else math.nan


def _accumulate_batches(
    target_encoding: TargetEncoding,
    family: Family | None,
    metric_name: str,
    is_grouped: bool,
    fits: Sequence[tuple[int, tuple[Split, ModelSet, Floats]]],
    block: EncodedBlock,
) -> Accumulators:
    """Accumulate `metric_name` on the held-out rows of `block`, by (split index, batch id).

    `fits` contains (split index, (split, model, log smearing)) for each split. The batch id is the fold id if
    `is_grouped`, and otherwise the row index modulo `_BATCH_COUNT`.
    """
    accumulators = Accumulators()
    for split_index, (split, model, smearing) in fits:
        test_indices = np.flatnonzero(block.get_fold_mask(split.test))
        if not len(test_indices):
            continue
        predicted_values = target_encoding.compute_predictions(
            model.predict_expected_values(block, test_indices), smearing
        )[0]
        batch_ids = block.fold_id[test_indices] if is_grouped else test_indices % _BATCH_COUNT
        for batch_id in np.unique(batch_ids).tolist():
            batch_mask = batch_ids == batch_id
            batch_indices = test_indices[batch_mask]
            target = target_encoding.to_original_scale(block.target[batch_indices])
            row_arrays = (
                None if array is None else array[batch_indices] for array in (block.weights, block.offset)
            )
            scored_rows = ScoredRows(
                target_encoding, family, target, predicted_values[batch_mask], *row_arrays
            )
            accumulators[split_index, batch_id] = METRICS[metric_name].accumulate(scored_rows)
    return accumulators

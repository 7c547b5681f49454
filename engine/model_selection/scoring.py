"""Scoring of fitted models on held-out rows, in streaming passes over the shards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Protocol

import numpy as np

from engine.core.arrays import ALL_ROWS, Floats, Integers
from engine.core.parallel import limit_blas_threads
from engine.data.design_matrix import EncodedBlock, FoldIds
from engine.data.shards import Shards, sum_shards
from engine.data.target import TargetEncoding
from engine.glm.family import Family
from engine.metrics.ranking import accumulate_probabilities
from engine.metrics.registry import METRICS, Accumulators, accumulate_metrics
from engine.metrics.scored_rows import ScoredRows
from engine.model_selection.thresholds import ThresholdObjective
from engine.preprocessing.context import TrainingContext
from engine.spec.threshold import ThresholdRule

# The approximate number of predicted values (rows x models x classes) in one chunk, which bounds memory.
VALUES_PER_CHUNK = 1 << 18


class ModelSet(Protocol):
    """Fitted models that predict in one call: a search's candidates, or a final fit and its splits' fits."""

    def __len__(self) -> int:
        """Return the number of models."""

    def predict_expected_values(
        self, block: EncodedBlock, row_selector: slice | Integers = ALL_ROWS
    ) -> Floats:
        """Predict the expected values (see `TargetEncoding`) of `row_selector` in `block`.

        The result has shape (models, rows), or (models, rows, classes).
        """


@dataclass(frozen=True)
class StackedModels[Model: ModelSet]:
    """Implements `ModelSet` for several `models`, each of which is a set of one model."""

    models: Sequence[Model]

    def __len__(self) -> int:
        """Return the number of `models`."""
        return len(self.models)

    def predict_expected_values(
        self, block: EncodedBlock, row_selector: slice | Integers = ALL_ROWS
    ) -> Floats:
        """Return each model's predictions for `row_selector` of `block`: shape (models, rows[, classes])."""
        return np.concatenate([model.predict_expected_values(block, row_selector) for model in self.models])


@dataclass(frozen=True)
class Scores:
    """One metric's scores, with a leading axis if there are several candidates. NaN where undefined."""

    folds: Floats  # (..., splits)
    mean: Floats
    std_error: Floats


def summarize_folds(
    metric_name: str, batches_by_fold: Sequence[Sequence[Accumulators]], target_encoding: TargetEncoding
) -> Scores:
    """Compute a metric's score on each fold, its mean over the folds and the mean's standard error.

    `batches_by_fold` has the accumulators of each fold's batches of rows. The standard error is computed
    over all batches. If a fold's score is undefined (AUC on one class), the mean is the pooled rows' score.
    """

    metric = METRICS[metric_name]

    def compute_group_scores(groups: Sequence[Sequence[Accumulators]]) -> Floats:
        """Compute the metric on the pooled batches of each of `groups`, with the groups on the last axis."""
        sums = [reduce(add, (batch[metric.accumulate] for batch in group)) for group in groups]
        return metric.compute_value(np.array(sums), target_encoding).T

    batches = [batch for fold in batches_by_fold for batch in fold]
    fold_scores = compute_group_scores(batches_by_fold)
    mean = fold_scores.mean(axis=-1)
    if np.isnan(mean).any():
        mean = np.where(np.isnan(mean), compute_group_scores([batches])[..., 0], mean)
    batch_scores = (
        fold_scores
        if len(batches) == len(batches_by_fold)
        else compute_group_scores([[batch] for batch in batches])
    )
    with np.errstate(over="ignore"):  # a standard error that overflows is reported as null
        std = batch_scores.std(axis=-1, ddof=1) if len(batches) > 1 else np.full_like(mean, np.nan)
    return Scores(fold_scores, mean, std / np.sqrt(len(batches)))


@limit_blas_threads()
def score_candidates(
    context: TrainingContext,
    blocks: Shards[EncodedBlock],
    candidates: Sequence[ModelSet],
    family: Family | None = None,
    should_score_training_rows: bool = False,
) -> Scores:
    """Score `candidates` with the metric of `context` on each split's test rows in `blocks`.

    `candidates[i]` has the same candidates, in the same order, fitted to split i's training rows. With
    `should_score_training_rows`, those rows are scored instead. If the spec has a `threshold_rule`, each
    candidate predicts classes at its optimal decision threshold.
    """
    scored_sets = [split.train if should_score_training_rows else split.test for split in context.splits]
    # Each test fold is a separate batch, for the standard error.
    batches_by_split = [
        [fold_ids] if should_score_training_rows else [(fold_id,) for fold_id in fold_ids]
        for fold_ids in scored_sets
    ]
    thresholds = None
    if context.metric.is_thresholded and (rule := context.spec.model.threshold_rule):
        objectives = compute_threshold_objectives(context, rule, blocks, candidates, scored_sets)
        thresholds = np.array([[objective.find_best_threshold()] for objective in objectives])
    smearing = compute_log_smearing(context, blocks, candidates, [split.train for split in context.splits])
    accumulate_block = partial(
        _accumulate_batch_metrics,
        context.target_encoding,
        family,
        context.metric_name,
        candidates,
        smearing,
        batches_by_split,
        thresholds,
    )
    accumulators = sum_shards(blocks, accumulate_block)
    batches_by_fold = [
        [accumulators[split_index, fold_ids] for fold_ids in batches]
        for split_index, batches in enumerate(batches_by_split)
    ]
    return summarize_folds(context.metric_name, batches_by_fold, context.target_encoding)


@limit_blas_threads()
def compute_threshold_objectives(
    context: TrainingContext,
    rule: ThresholdRule,
    blocks: Shards[EncodedBlock],
    candidates: Sequence[ModelSet],
    scored_sets: Sequence[FoldIds],
) -> Iterator[ThresholdObjective]:
    """Return each candidate's cost or metric, as `rule` specifies, as a function of the decision threshold.

    `candidates[i]` has the candidates fitted to the training rows of split i of `context`. They are evaluated
    on the rows of `blocks` in the folds `scored_sets[i]`, and all splits are pooled.
    """
    target_encoding = context.target_encoding
    totals = sum_shards(
        blocks, partial(_accumulate_fold_probabilities, target_encoding, candidates, scored_sets)
    )
    return (
        ThresholdObjective.from_distribution(rule, distribution, target_encoding)
        for distribution in totals["probabilities"][:, 0]
    )


def get_held_out_smearing(models: ModelSet) -> Floats | None:
    """Return the log smearing factors that `models` estimated on held-out rows, or None.

    A smearing factor corrects the bias of back-transforming a log target. The shape is (models, 1).
    """
    return getattr(models, "log_smearing", None)


def compute_log_smearing(
    context: TrainingContext,
    blocks: Shards[EncodedBlock],
    model_sets: Sequence[ModelSet],
    training_sets: Sequence[FoldIds],
) -> list[Floats]:
    """Return the log of Duan's smearing factor, mean(exp(residual)), for each model in `model_sets`.

    The factor corrects the bias of back-transforming a log target. `model_sets[i]` is evaluated on the rows
    of `blocks` in `training_sets[i]`, unless all sets have held-out estimates. The result has one array of
    shape (models, 1) per set, with zeros unless `context.is_smeared`.
    """
    if not context.is_smeared:
        return [np.zeros((len(models), 1)) for models in model_sets]
    held_out_smearing = [
        smearing for models in model_sets if (smearing := get_held_out_smearing(models)) is not None
    ]
    if len(held_out_smearing) == len(model_sets):
        return held_out_smearing
    sums = sum_shards(
        blocks, partial(_compute_smearing_sums, context.target_encoding, model_sets, training_sets)
    )
    return [np.log(sums[index][:, 1:] / sums[index][:, :1]) for index in range(len(model_sets))]


def compute_rows_per_chunk(models: ModelSet, target_encoding: TargetEncoding) -> int:
    """Return the number of rows, at least 64, for which `models` predict about `VALUES_PER_CHUNK` values."""
    return max(
        VALUES_PER_CHUNK
        // (len(models) * (len(target_encoding.classes) if target_encoding.is_per_class else 1)),
        64,
    )


def _iter_prediction_chunks(
    target_encoding: TargetEncoding, models: ModelSet, block: EncodedBlock, fold_ids: FoldIds
) -> Iterator[tuple[Floats, Floats, Floats | None, Floats | None]]:
    """Yield (target, predictions of `models`, weights, offset) for chunks of the rows of `block`.

    Only rows whose fold is in `fold_ids` are included. The weights and the offset may be None.
    """
    row_indices, chunk_size = (
        np.flatnonzero(block.get_fold_mask(fold_ids)),
        compute_rows_per_chunk(models, target_encoding),
    )
    for start_index in range(0, len(row_indices), chunk_size):
        chunk_indices = row_indices[start_index : start_index + chunk_size]
        weights = None if block.weights is None else block.weights[chunk_indices]
        offset = None if block.offset is None else block.offset[chunk_indices]
        yield (
            block.target[chunk_indices],
            models.predict_expected_values(block, chunk_indices),
            weights,
            offset,
        )


def _accumulate_batch_metrics(
    target_encoding: TargetEncoding,
    family: Family | None,
    metric_name: str,
    candidates: Sequence[ModelSet],
    smearing: Sequence[Floats],
    batches_by_split: Sequence[Sequence[FoldIds]],
    thresholds: Floats | None,
    block: EncodedBlock,
) -> Accumulators:
    """Accumulate `metric_name` for `candidates` on the rows of `block`, by `(split index, batch)`.

    `candidates`, the log `smearing` factors and `batches_by_split` have one entry per split. A batch is a
    tuple of fold IDs. `thresholds`, shape (models, 1), overrides the decision threshold.
    """
    accumulators = Accumulators()
    for split_index, (models, log_smearing, batches) in enumerate(
        zip(candidates, smearing, batches_by_split, strict=True)
    ):
        for fold_ids in batches:
            for target, expected_values, weights, offset in _iter_prediction_chunks(
                target_encoding, models, block, fold_ids
            ):
                predicted_values = target_encoding.compute_predictions(expected_values, log_smearing)
                scored_rows = ScoredRows(
                    target_encoding,
                    family,
                    target_encoding.to_original_scale(target),
                    predicted_values,
                    weights,
                    offset,
                    thresholds,
                )
                accumulators += Accumulators(
                    {(split_index, fold_ids): accumulate_metrics(scored_rows, [metric_name])}
                )
    return accumulators


def _accumulate_fold_probabilities(
    target_encoding: TargetEncoding,
    candidates: Sequence[ModelSet],
    scored_sets: Sequence[FoldIds],
    block: EncodedBlock,
) -> Accumulators:
    """Accumulate the probabilities from `candidates[i]` for the rows of `block` in `scored_sets[i]`."""
    chunk_accumulators = (
        Accumulators(probabilities=accumulate_probabilities(ScoredRows(target_encoding, None, *chunk)))
        for models, fold_ids in zip(candidates, scored_sets, strict=True)
        for chunk in _iter_prediction_chunks(target_encoding, models, block, fold_ids)
    )
    return sum(chunk_accumulators, Accumulators())


def _compute_smearing_sums(
    target_encoding: TargetEncoding,
    model_sets: Sequence[ModelSet],
    training_sets: Sequence[FoldIds],
    block: EncodedBlock,
) -> Accumulators:
    """Return the total weight and the weighted sum of exp(residual), keyed by index into `model_sets`.

    `model_sets[i]` is evaluated on the rows of `block` in the folds `training_sets[i]`. The ratio of the sums
    is the smearing factor, which corrects the bias of back-transforming a log target.
    """
    sums = Accumulators()
    for index, (models, fold_ids) in enumerate(zip(model_sets, training_sets, strict=True)):
        for chunk in _iter_prediction_chunks(target_encoding, models, block, fold_ids):
            scored_rows = ScoredRows(target_encoding, None, *chunk)
            sums += Accumulators(
                {index: scored_rows.compute_weighted_sums(np.exp(scored_rows.target - scored_rows.predicted))}
            )
    return sums

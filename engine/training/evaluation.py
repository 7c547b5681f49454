"""Evaluation of a fit in one pass: training metrics, held-out metrics and the gain over the baseline."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.core.parallel import limit_blas_threads, map_in_threads
from engine.data.design_matrix import EncodedBlock, FoldIds
from engine.data.shards import sum_shards
from engine.data.target import TargetEncoding
from engine.estimators.fit_result import FitResult
from engine.glm.family import Family
from engine.metrics.registry import (
    METRICS,
    Accumulators,
    MetricValues,
    accumulate_metrics,
    compute_all_metrics,
    compute_metric,
    list_applicable_metrics,
    summarize_confusion,
    to_finite_or_none,
    to_json_list,
)
from engine.metrics.scored_rows import ScoredRows
from engine.model_selection.baseline import Baseline, fit_baseline
from engine.model_selection.scoring import (
    ModelSet,
    compute_log_smearing,
    compute_rows_per_chunk,
    summarize_folds,
)
from engine.preprocessing.context import TrainingContext
from engine.spec.results import Metrics

NOT_HELD_OUT = -1
# A constant model differs from the baseline by rounding. That difference is the same in every row of a class,
# so it would be statistically significant.
_ROUNDING_TOLERANCE = 1e-10

# A picklable function of a chunk of rows and of its expected values under each of `FitResult.models`.
ChunkCollector = Callable[[EncodedBlock, Floats], Any]


@dataclass(frozen=True)
class Evaluation:
    """The metrics of a fit, and the intermediate results that diagnostics and prediction need."""

    metrics: Metrics
    fold_scores: list[float | None]
    smearing: Floats  # log smearing, shape (models, 1): the final fit's, then each split's
    # R² of the pooled held-out rows. The mean of the folds' R² is far lower if a fold has little variance.
    pooled_r2: float = math.nan
    mse_ratio: float = math.nan  # the model's held-out MSE divided by the baseline's
    collected: Sequence[Any] = ()  # the `ChunkCollector`'s result for each chunk, in row order


@limit_blas_threads()
def compute_evaluation(
    context: TrainingContext,
    fit_result: FitResult,
    collect_residuals: ChunkCollector | None = None,
    should_rank: bool = True,
) -> Evaluation:
    """Compute the training, held-out and baseline metrics of `fit_result` in one pass over the rows.

    The stored model is scored on its training rows, and each split's fit and baseline on its held-out
    rows. For a validated regression, `collect_residuals` is called on each chunk, and its results are in
    `Evaluation.collected`. Without `should_rank`, the ranking metrics, which sort the rows, are omitted,
    except the metric of `context`.
    """
    context.on_progress({"stage": "scoring"})
    target_encoding, split_indices = context.target_encoding, range(len(context.splits))
    training_sets = [context.final_fit_fold_ids, *(split.train for split in context.splits)]
    # Each model's smearing comes from its respective training set: the diagonal of the (sets, models) result.
    smearing_by_set = compute_log_smearing(
        context, fit_result.blocks, [fit_result.models] * len(training_sets), training_sets
    )
    smearing = np.array([models[model_index] for model_index, models in enumerate(smearing_by_set)])
    baseline = (
        fit_baseline(context, fit_result.family, fit_result.fit_null_intercepts) if split_indices else None
    )
    scorer = _BlockScorer(
        target_encoding,
        fit_result.family,
        context.metric_name,
        _list_reported_metrics(context, fit_result.family, should_rank),
        fit_result.models,
        smearing,
        baseline,
        context.final_fit_fold_ids,
        map_folds_to_splits(context),
        bool(getattr(context.spec.validation, "group", None) or context.fold_assignment.duplicate_count),
        collect_residuals,
    )
    accumulators = sum_shards(fit_result.blocks, scorer)
    train_metrics = compute_all_metrics(accumulators["train"], target_encoding)
    if not split_indices:
        return Evaluation(Metrics(train=train_metrics), [], smearing)
    held_out_accumulators = [accumulators["validation", split_index] for split_index in split_indices]
    baseline_score = summarize_folds(
        context.metric_name,
        [[accumulators["baseline", split_index]] for split_index in split_indices],
        target_encoding,
    ).mean
    validation, fold_scores = _average_fold_metrics(
        held_out_accumulators, context.metric_name, scorer.reported_metrics, target_encoding
    )
    metrics = Metrics(
        train=train_metrics,
        validation=validation,
        baseline={context.metric_name: to_finite_or_none(baseline_score)},
        baseline_margin=_compute_baseline_margin(accumulators["gain"], accumulators.get("gain by fold")),
    )
    if target_encoding.classes:
        return Evaluation(metrics, fold_scores, smearing)
    model_totals, baseline_totals = (
        sum(held_out_accumulators, Accumulators()),
        sum((accumulators["baseline", split_index] for split_index in split_indices), Accumulators()),
    )
    with np.errstate(all="ignore"):
        mse_ratio = float(
            compute_metric("mse", model_totals, target_encoding)
            / compute_metric("mse", baseline_totals, target_encoding)
        )
    pooled_r2 = float(compute_metric("r2", model_totals, target_encoding))
    return Evaluation(metrics, fold_scores, smearing, pooled_r2, mse_ratio, accumulators.get("collected", ()))


def _list_reported_metrics(context: TrainingContext, family: Family | None, should_rank: bool) -> list[str]:
    """Return the names of the metrics to compute for a fit of `family` in `context`.

    Unweighted least squares omits `gini` unless the spec's `metric` requests it, because sorting the rows
    would add about a third to the time of that fit. Without `should_rank`, no other ranking metric is listed.
    """
    spec, names = context.spec, list_applicable_metrics(context.target_encoding)
    if family and family.is_least_squares and not (spec.weights or spec.exposure or spec.metric == "gini"):
        names.remove("gini")
    return [
        name for name in names if should_rank or name == context.metric_name or not METRICS[name].is_ranking
    ]


def map_folds_to_splits(context: TrainingContext) -> Integers:
    """Return, for each fold id, the index of the split that tests on it, or `NOT_HELD_OUT`."""
    split_by_fold = np.full(len(context.fold_assignment.fold_ids), NOT_HELD_OUT)
    for split_index, split in enumerate(context.splits):
        split_by_fold[list(split.test)] = split_index
    return split_by_fold


@dataclass(frozen=True)
class _BlockScorer:
    """A picklable callable that accumulates the training, validation and baseline metrics of one block."""

    target_encoding: TargetEncoding
    family: Family | None
    metric_name: str
    reported_metrics: Sequence[str]
    models: ModelSet
    smearing: Floats
    baseline: Baseline | None
    final_fold_ids: FoldIds
    split_by_fold: Integers
    is_grouped: bool
    collect: ChunkCollector | None

    def __call__(self, block: EncodedBlock) -> Accumulators:
        """Split `block` into chunks, accumulate their metrics on parallel threads, and sum the results."""
        row_count, chunk_row_count = (
            block.design.row_count,
            compute_rows_per_chunk(self.models, self.target_encoding),
        )
        chunks = (
            [block]
            if row_count <= chunk_row_count
            else [
                block.take_rows(slice(start_index, start_index + chunk_row_count))
                for start_index in range(0, row_count, chunk_row_count)
            ]
        )
        return sum(map_in_threads(self._accumulate_metrics, chunks if row_count else []), Accumulators())

    def _accumulate_metrics(self, block: EncodedBlock) -> Accumulators:
        """Accumulate the metrics of `block` under the keys "train", ("validation", i) and ("baseline", i).

        `i` is the split index. The result includes the sums of the loss reduction from the baseline, and the
        output of `self.collect` under "collected". Without validation, it has only "train".
        """
        expected_values = self.models.predict_expected_values(block)
        target = self.target_encoding.to_original_scale(block.target)
        metric_names = self.reported_metrics

        def build_scored_rows(row_indices: Integers | slice, predicted_values: Floats) -> ScoredRows:
            """Combine `predicted_values` with the targets, weights and offsets of `row_indices`."""
            weights = None if block.weights is None else block.weights[row_indices]
            offset = None if block.offset is None else block.offset[row_indices]
            return ScoredRows(
                self.target_encoding, self.family, target[row_indices], predicted_values, weights, offset
            )

        def score_rows(model_index: int, row_indices: Integers | slice) -> ScoredRows:
            """Return the `ScoredRows` of model `model_index` at `row_indices`, on the original scale."""
            return build_scored_rows(
                row_indices,
                self.target_encoding.compute_predictions(
                    expected_values[model_index][row_indices], self.smearing[model_index]
                ),
            )

        is_trained_on_all_rows = len(self.final_fold_ids) == len(self.split_by_fold)
        training_selector = (
            slice(None)
            if is_trained_on_all_rows
            else np.flatnonzero(block.get_fold_mask(self.final_fold_ids))
        )
        accumulators = Accumulators(train=accumulate_metrics(score_rows(0, training_selector), metric_names))
        if self.baseline is None:
            return accumulators
        if self.collect:
            accumulators["collected"] = [self.collect(block, expected_values)]
        split_by_row = self.split_by_fold[block.fold_id]
        for split_index in range(len(self.models) - 1):
            row_indices = np.flatnonzero(split_by_row == split_index)
            offset = None if block.offset is None else block.offset[row_indices]
            model_batch, baseline_batch = (
                score_rows(1 + split_index, row_indices),
                build_scored_rows(row_indices, self.baseline.predict(split_index, len(row_indices), offset)),
            )
            accumulators["validation", split_index] = accumulate_metrics(model_batch, metric_names)
            accumulators["baseline", split_index] = accumulate_metrics(
                baseline_batch, [self.metric_name, *["mse"] * ("mse" in metric_names)]
            )
            accumulators += self._accumulate_gains(
                model_batch, baseline_batch, block.fold_id[row_indices] if self.is_grouped else None
            )
        return accumulators

    def _accumulate_gains(
        self, model_batch: ScoredRows, baseline_batch: ScoredRows, fold_ids: Integers | None
    ) -> Accumulators:
        """Accumulate the sums for the mean loss reduction of `model_batch` from `baseline_batch`.

        They are Σw, Σwd, Σw²d², Σw²d and Σw², where w is a row's weight and d its baseline loss minus its
        model loss. Unless `fold_ids` is None, also accumulate Σw and Σwd for each fold.
        """
        loss, weights = METRICS[self.metric_name].loss, model_batch.row_weights
        with np.errstate(all="ignore"):
            baseline_losses = loss(baseline_batch)
            gain = baseline_losses - loss(model_batch)
            gain = weights * np.where(np.abs(gain) < _ROUNDING_TOLERANCE * np.abs(baseline_losses), 0, gain)
            sums = [weights.sum(), gain.sum(), gain @ gain, gain @ weights, weights @ weights]
        accumulators = Accumulators(gain=np.array(sums))
        if fold_ids is not None:
            sums_by_fold = [
                np.bincount(fold_ids, summands, len(self.split_by_fold)) for summands in (weights, gain)
            ]
            accumulators["gain by fold"] = np.array(sums_by_fold)
        return accumulators


def _compute_baseline_margin(sums: Floats, sums_by_fold: Floats | None) -> float | None:
    """Return the z-score of the model's mean loss reduction m from the baseline, or None if not finite.

    `sums` has Σw, Σwd, Σw²d², Σw²d and Σw², for each row's weight w and loss reduction d. `sums_by_fold` has
    Σw and Σwd for each fold. The standard error is √Σw²(d − m)² / Σw.
    Duplicates, and rows in one group, aren't independent. With `sums_by_fold`, the standard error is
    therefore at least the cluster-robust estimate over the folds, which never split a group.
    """
    weight_sum, gain_sum, gain_squares, cross_products, weight_squares = sums
    with np.errstate(all="ignore"):
        mean = gain_sum / weight_sum
        std_error = np.sqrt(gain_squares - 2 * mean * cross_products + mean**2 * weight_squares)
        if sums_by_fold is not None and (fold_count := np.count_nonzero(sums_by_fold[0])) > 1:
            fold_deviations = sums_by_fold[1] - mean * sums_by_fold[0]
            std_error = max(
                std_error, np.sqrt(fold_deviations @ fold_deviations * fold_count / (fold_count - 1))
            )
        return to_finite_or_none(gain_sum / std_error) if gain_sum else 0.0


def _average_fold_metrics(
    held_out_accumulators: Sequence[Accumulators],
    metric_name: str,
    reported_metrics: Sequence[str],
    target_encoding: TargetEncoding,
) -> tuple[MetricValues, list[float | None]]:
    """Return the means of `reported_metrics` over `held_out_accumulators`, and `metric_name` by fold.

    Confusion matrices are summed, not averaged, and the per-class metrics are those of the sum.
    """
    scores = {
        name: summarize_folds(
            name, [[accumulators] for accumulators in held_out_accumulators], target_encoding
        )
        for name in reported_metrics
    }
    metric_values: MetricValues = {name: to_finite_or_none(score.mean) for name, score in scores.items()}
    if target_encoding.classes:
        confusion = np.sum(
            [accumulators[METRICS["accuracy"].accumulate] for accumulators in held_out_accumulators], axis=0
        )
        metric_values |= summarize_confusion(confusion, target_encoding)
    return metric_values, to_json_list(scores[metric_name].folds)

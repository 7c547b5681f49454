"""Comparison of two models' scores with jackknife standard errors: paired on rows, or from their records."""

import math

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.data.target import TargetEncoding
from engine.metrics.jackknife import compute_jackknife_variance
from engine.metrics.registry import METRICS
from engine.metrics.scored_rows import ScoredRows
from engine.promotion.results import ScoreComparison
from engine.spec.results import TrainingRecord
from engine.spec.splits import Holdout, Predefined

BATCH_COUNT = 50
# With fewer batches, or fewer rows outside the most frequent class, a jackknife variance is unreliable.
_MIN_EFFECTIVE_SAMPLE_SIZE = 10


@np.errstate(all="ignore")
def compute_score(metric_name: str, scored_rows: ScoredRows) -> float:
    """Return the metric `metric_name` on `scored_rows`; NaN if it is undefined."""
    metric = METRICS[metric_name]
    return float(metric.compute_value(metric.accumulate(scored_rows), scored_rows.target_encoding))


def _compute_jackknife_replicates(metric_name: str, scored_rows: ScoredRows, batch_ids: Integers) -> Floats:
    """Return the jackknife replicates of `metric_name` on `scored_rows`: shape (batches,).

    `batch_ids` assigns each row to a batch, and each replicate omits one batch.
    """
    masks = (batch_ids != batch_id for batch_id in np.unique(batch_ids))
    return np.array([compute_score(metric_name, scored_rows.take_rows(mask)) for mask in masks])


def _build_score_comparison(
    metric_name: str, candidate_score: float, live_score: float, variance: float, row_count: int
) -> ScoreComparison | None:
    """Return the comparison of two `metric_name` scores, or None unless they and `variance` are finite.

    `variance` is that of their difference. `row_count` is the number of paired rows, or 0 if unpaired.
    """
    if not math.isfinite(candidate_score + live_score + variance):
        return None
    return ScoreComparison(
        metric=metric_name,
        candidate=candidate_score,
        live=live_score,
        std_error=variance**0.5,
        rows=row_count,
    )


def _has_few_minority_rows(scored_rows: ScoredRows) -> bool:
    """Return whether under `_MIN_EFFECTIVE_SAMPLE_SIZE` `scored_rows` are outside the most frequent class.

    Return False for regression.
    """
    if not scored_rows.target_encoding.classes:
        return False
    class_counts = np.bincount(scored_rows.actual_classes)
    return bool(class_counts.sum() - class_counts.max() < _MIN_EFFECTIVE_SAMPLE_SIZE)


def compare_paired_rows(
    metric_name: str, candidate_rows: ScoredRows, live_rows: ScoredRows, batch_ids: Integers
) -> ScoreComparison | None:
    """Return two models' `metric_name` scores on the same rows, with a paired jackknife standard error.

    Rows with different `batch_ids` must be independent. Return None if there are too few batches or
    minority-class rows, or if a score is not finite.
    """
    if len(np.unique(batch_ids)) < _MIN_EFFECTIVE_SAMPLE_SIZE or _has_few_minority_rows(live_rows):
        return None
    candidate_replicates, live_replicates = (
        _compute_jackknife_replicates(metric_name, scored_rows, batch_ids)
        for scored_rows in (candidate_rows, live_rows)
    )
    return _build_score_comparison(
        metric_name,
        compute_score(metric_name, candidate_rows),
        compute_score(metric_name, live_rows),
        compute_jackknife_variance(candidate_replicates - live_replicates),
        len(batch_ids),
    )


def restore_scored_rows(record: TrainingRecord, target_encoding: TargetEncoding) -> ScoredRows:
    """Return the sample of scored rows in `record`, whose model has `target_encoding`, without offsets."""
    scored_record, positive_index = record.scored, target_encoding.positive
    target, predicted_values = (
        np.array(scored_record.actual),
        np.array(scored_record.probabilities or scored_record.predicted),
    )
    if positive_index is not None:
        target, predicted_values = 1.0 * (target == positive_index), predicted_values[:, positive_index]
    weights = np.array(scored_record.weights) if scored_record.weights else None
    return ScoredRows(target_encoding, record.build_family(), target, predicted_values, weights)


def compare_validation_scores(
    candidate_record: TrainingRecord,
    candidate_encoding: TargetEncoding,
    live_record: TrainingRecord,
    live_encoding: TargetEncoding,
) -> ScoreComparison | None:
    """Compare the validation scores in `candidate_record` and `live_record` on the live model's metric.

    Return None if either score is absent or not finite. A candidate without validation is represented by its
    training score, which can only favour it.
    """
    metric_name = live_record.spec.metric
    assert metric_name
    families = [record.build_family() for record in (candidate_record, live_record)]
    if (
        metric_name == "deviance"
        and len({family and (family.name, family.parameter) for family in families}) > 1
    ):
        metric_name = "mse"  # the deviances of different families are not comparable
    candidate_score = (candidate_record.metrics.validation or candidate_record.metrics.train).get(metric_name)
    live_score = live_record.metrics.validation.get(metric_name)
    if not (isinstance(candidate_score, float) and isinstance(live_score, float)):
        return None
    variance = _estimate_score_variance(metric_name, candidate_score, candidate_record, candidate_encoding)
    variance += _estimate_score_variance(metric_name, live_score, live_record, live_encoding)
    return _build_score_comparison(metric_name, candidate_score, live_score, variance, 0)


def _estimate_score_variance(
    metric_name: str, score: float, record: TrainingRecord, target_encoding: TargetEncoding
) -> float:
    """Estimate the sampling variance of `score`, the value of `metric_name` on `record`'s held-out rows.

    It is the jackknife variance on the record's stored sample, rescaled to the held-out row count. If that
    sample has too few minority-class rows, it is approximated from their expected held-out count.
    """
    sample, validation = restore_scored_rows(record, target_encoding), record.spec.validation
    sample_size = len(sample.target)
    held_out_row_count = float(record.rows)
    if isinstance(validation, Holdout):
        held_out_row_count *= validation.fraction
    elif isinstance(validation, Predefined) and validation.holdout is not None:
        held_out_row_count = sample_size  # a lower bound, because the record doesn't have the count
    if _has_few_minority_rows(sample):
        # The held-out minority rows determine the error: a loss is proportional to their Poisson count,
        # and a score such as AUC is a mean over them of values from 0 to 1.
        class_weights = np.sum(np.array(record.metrics.train["confusion"], np.float64), axis=1)
        minority_row_count = held_out_row_count * (1 - class_weights.max() / class_weights.sum())
        row_variance = abs(score * (1 - score)) if METRICS[metric_name].higher_is_better else score**2
        return float(row_variance / max(minority_row_count, 1))
    replicates = _compute_jackknife_replicates(metric_name, sample, np.arange(sample_size) % BATCH_COUNT)
    return compute_jackknife_variance(replicates) * sample_size / max(held_out_row_count, sample_size)

"""Evaluation metrics. Each is an accumulator that is additive across shards, plus a final computation.

Predictions may have leading axes with one entry per model; accumulators and values keep those axes.
To add a metric, add it to `METRICS`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import numpy as np

from engine.core.arrays import Floats
from engine.data.target import TargetEncoding
from engine.glm.losses import compute_pinball_loss
from engine.metrics.ranking import accumulate_rankings, make_ranking_finalizer
from engine.metrics.score_distribution import ScoreDistribution
from engine.metrics.scored_rows import MIN_PROBABILITY, Accumulator, ScoredRows


class ClassMetrics(TypedDict):
    """One class's metrics against all other classes. A value is None if its denominator is 0."""

    label: int | float | str
    support: float  # the total weight of the class's rows
    precision: float | None
    recall: float | None
    f1: float | None


# Values by metric name; None if undefined. `confusion` is a matrix indexed by [actual][predicted], and
# `per_class` has one entry per class.
MetricValues = dict[str, float | list[list[float]] | list[ClassMetrics] | None]
Loss = Callable[[ScoredRows], Floats]


def compute_squared_error(scored_rows: ScoredRows) -> Floats:
    """Return (predicted − target)² for each row of `scored_rows`."""
    return np.square(scored_rows.predicted - scored_rows.target)


def compute_absolute_error(scored_rows: ScoredRows) -> Floats:
    """Return |predicted − target| for each row of `scored_rows`."""
    return np.abs(scored_rows.predicted - scored_rows.target)


def compute_squared_log_error(scored_rows: ScoredRows) -> Floats:
    """Return (log1p(max(predicted, 0)) − log1p(target))² per row; all NaN if any target is negative."""
    if (scored_rows.target < 0).any():
        return np.broadcast_to(np.nan, scored_rows.predicted.shape)
    error: Floats = np.log1p(np.maximum(scored_rows.predicted, 0)) - np.log1p(scored_rows.target)
    return error * error


def compute_quantile_error(scored_rows: ScoredRows) -> Floats:
    """Return the pinball loss per row, at the model's quantile or else at the median."""
    quantile = scored_rows.target_encoding.quantile or 0.5
    loss: Floats = compute_pinball_loss(scored_rows.target, scored_rows.predicted, quantile)
    return loss


def compute_unit_deviance(scored_rows: ScoredRows) -> Floats:
    """Return the family's unit deviance per row, or the squared error if there is no family."""
    return (
        scored_rows.family.compute_deviance(scored_rows.target, scored_rows.predicted)
        if scored_rows.family
        else compute_squared_error(scored_rows)
    )


def _get_true_class_probability(scored_rows: ScoredRows) -> Floats:
    """Return the probability predicted for each row's observed class."""
    if scored_rows.target_encoding.is_per_class:
        return scored_rows.predicted[..., np.arange(len(scored_rows.target)), scored_rows.actual_classes]
    return np.abs(scored_rows.predicted - (1 - scored_rows.target))


def compute_log_loss(scored_rows: ScoredRows) -> Floats:
    """Return −log P(observed class) per row, with the probability floored at machine epsilon."""
    return -np.log(np.maximum(_get_true_class_probability(scored_rows), MIN_PROBABILITY))


def _compute_squared_class_error(scored_rows: ScoredRows) -> Floats:
    """Return (1 − P(observed class))² per row. For two classes, its mean is the Brier score."""
    return np.square(1 - _get_true_class_probability(scored_rows))


def compute_brier_loss(scored_rows: ScoredRows) -> Floats:
    """Return each row's squared distance between its class probabilities and its one-hot target.

    With two classes the value is halved, which is the standard binary Brier score.
    """
    if len(scored_rows.target_encoding.classes) == 2:
        return _compute_squared_class_error(scored_rows)
    squared_norms: Floats = np.einsum("...k,...k->...", scored_rows.predicted, scored_rows.predicted)
    return squared_norms - 2 * _get_true_class_probability(scored_rows) + 1


def _compute_ranking_loss(scored_rows: ScoredRows) -> Floats:
    """Return a per-row surrogate loss for comparing two models under a ranking metric.

    AUC and Gini have no per-row loss, so this is the squared probability error of `scored_rows` for
    classification, and the unit deviance for regression.
    """
    is_classification = bool(scored_rows.target_encoding.classes)
    return (_compute_squared_class_error if is_classification else compute_unit_deviance)(scored_rows)


def compute_zero_one_loss(scored_rows: ScoredRows) -> Floats:
    """Return 1 for each misclassified row, and 0 for the others."""
    loss: Floats = (scored_rows.predicted_classes != scored_rows.actual_classes) * 1.0
    return loss


@dataclass(frozen=True)
class LossSum:
    """Accumulates the weighted sum of `loss`. Instances compare by `loss`, so metrics can share a sum."""

    loss: Loss

    def __call__(self, scored_rows: ScoredRows) -> Accumulator:
        """Return the total weight of `scored_rows`, and their weighted sum of `loss`."""
        return scored_rows.compute_weighted_sums(self.loss(scored_rows))


def _compute_mean_loss(accumulator: Accumulator, target_encoding: TargetEncoding) -> Floats:
    """Return the weighted mean loss from `accumulator`: (total weight, loss sum) on its last axis."""
    mean: Floats = accumulator[..., 1] / accumulator[..., 0]
    return mean


def _compute_root_mean_loss(accumulator: Accumulator, target_encoding: TargetEncoding) -> Floats:
    """Return the square root of the weighted mean loss in `accumulator`: (total weight, loss sum)."""
    return np.sqrt(_compute_mean_loss(accumulator, target_encoding))


def _accumulate_r2_sums(scored_rows: ScoredRows) -> Accumulator:
    """Return the weighted sums over `scored_rows` from which `_compute_r2` computes R², shape (..., 5).

    They are Σw, Σw·(predicted − target)², Σw·t·e, Σw·t² and Σw·e², for a baseline model that predicts t as a
    multiple of e. With an exposure, t is the target and e is the exposure. Otherwise e is 1, and t is the
    target minus an additive offset or, to avoid cancellation, minus the training mean.
    """
    target, squared_errors = scored_rows.target, compute_squared_error(scored_rows)
    offset = scored_rows.offset if scored_rows.target_encoding.metric_baseline == "offset" else None
    if offset is not None and (exposures := scored_rows.exposures) is not None:
        return scored_rows.compute_weighted_sums(squared_errors, target * exposures, target**2, exposures**2)
    centred_target = target - (
        offset
        if offset is not None and scored_rows.link_name == "identity"
        else scored_rows.target_encoding.centre
    )
    return scored_rows.compute_weighted_sums(squared_errors, centred_target, centred_target**2)[
        ..., [0, 1, 2, 3, 0]
    ]


def _compute_r2(accumulator: Accumulator, target_encoding: TargetEncoding) -> Floats:
    """Return R² = 1 − MSE / baseline MSE from the `accumulator` of `_accumulate_r2_sums`.

    Without an offset, the baseline MSE is the target's variance. The result is NaN if the baseline MSE is 0.
    """
    mse, mean, mean_square, exposure_square = (
        accumulator[..., index] / accumulator[..., 0] for index in (1, 2, 3, 4)
    )
    variance = mean_square - mean**2 / exposure_square
    return np.where(variance > 1e-13 * mean_square, 1 - mse / variance, np.nan)


def _accumulate_confusion(scored_rows: ScoredRows) -> Accumulator:
    """Return the weighted confusion matrix, of shape (..., actual class, predicted class)."""
    class_count = len(scored_rows.target_encoding.classes)
    cell_indices = scored_rows.actual_classes * class_count + scored_rows.predicted_classes
    counts = [
        np.bincount(model_indices, scored_rows.weights, class_count**2)
        for model_indices in np.atleast_2d(cell_indices)
    ]
    return np.array(counts, dtype=np.float64).reshape(*cell_indices.shape[:-1], class_count, class_count)


def _compute_true_positive_ratios(confusion: Accumulator, actual_weight: float) -> Floats:
    """Return each class's precision, F1 or recall from `confusion`, for `actual_weight` 0, 0.5 or 1.

    The true positives are divided by a weighted mean of the class's actual and predicted totals, in which the
    actual total has `actual_weight`. The result is NaN where that mean is 0.
    """
    totals = actual_weight * confusion.sum(axis=-1) + (1 - actual_weight) * confusion.sum(axis=-2)
    with np.errstate(invalid="ignore"):
        ratios: Floats = np.einsum("...ii->...i", confusion) / totals
    return ratios


def _make_ratio_finalizer(actual_weight: float) -> Callable[[Accumulator, TargetEncoding], Floats]:
    """Return a `Metric.finalize` function for precision, F1 or recall: `actual_weight` 0, 0.5 or 1.

    The value is that of the positive class if there is one, and otherwise the macro average over the classes
    that occur.
    """

    def compute_true_positive_ratio(confusion: Accumulator, target_encoding: TargetEncoding) -> Floats:
        """Return precision, recall or F1 from `confusion`: of the positive class, or macro-averaged."""
        actual_totals, predicted_totals = confusion.sum(axis=-1), confusion.sum(axis=-2)
        rates = _compute_true_positive_ratios(confusion, actual_weight)
        if target_encoding.positive is not None:
            return rates[..., target_encoding.positive]
        mean: Floats = np.nansum(rates, axis=-1) / (actual_totals + predicted_totals > 0).sum(axis=-1)
        return mean

    return compute_true_positive_ratio


def _compute_accuracy(confusion: Accumulator, target_encoding: TargetEncoding) -> Floats:
    """Return the accuracy: the trace of the matrix `confusion` divided by its total weight."""
    accuracy: Floats = np.einsum("...ii", confusion) / confusion.sum(axis=(-2, -1))
    return accuracy


@dataclass(frozen=True)
class Metric:
    """A metric's definition: `accumulate` runs per shard, and `finalize` on the sum of the results."""

    is_classification: bool | None  # None if it applies to both tasks
    loss: Loss  # the closest per-row loss, for paired comparisons of two models
    accumulate: Callable[[ScoredRows], Accumulator]
    finalize: Callable[[Accumulator, TargetEncoding], Floats]
    higher_is_better: bool = False
    is_optimized_by_mean: bool = True  # False if the median is optimal, so smearing would worsen the metric

    @property
    def is_thresholded(self) -> bool:
        """Whether the metric scores predicted classes, and so depends on the decision threshold."""
        return self.accumulate is _accumulate_confusion

    @property
    def is_ranking(self) -> bool:
        """Whether the metric depends only on the order of the predictions."""
        return self.accumulate is accumulate_rankings

    def compute_value(self, accumulator: Accumulator, target_encoding: TargetEncoding) -> Floats:
        """Return the metric from a summed `accumulator`; NaN where it is undefined."""
        with np.errstate(all="ignore"):
            value = self.finalize(accumulator, target_encoding)
        return np.where(np.isfinite(value), value, np.nan)


def _make_mean_metric(loss: Loss, is_classification: bool = False) -> Metric:
    """Return the metric that is the weighted mean of the per-row `loss`.

    It applies to classification if `is_classification`, and otherwise to regression.
    """
    return Metric(is_classification, loss, LossSum(loss), _compute_mean_loss)


def _make_ranking_metric(
    compute_area: Callable[[ScoreDistribution], float], is_classification: bool | None = True
) -> Metric:
    """Return a ranking metric, which applies `compute_area` to each class's score distribution.

    The areas are macro-averaged. `is_classification` is None if the metric also applies to regression.
    """
    finalizer = make_ranking_finalizer(compute_area)
    return Metric(is_classification, _compute_ranking_loss, accumulate_rankings, finalizer, True)


METRICS = {
    "mae": replace(_make_mean_metric(compute_absolute_error), is_optimized_by_mean=False),
    "mse": _make_mean_metric(compute_squared_error),
    "rmse": replace(_make_mean_metric(compute_squared_error), finalize=_compute_root_mean_loss),
    "r2": Metric(False, compute_squared_error, _accumulate_r2_sums, _compute_r2, higher_is_better=True),
    "rmsle": replace(
        _make_mean_metric(compute_squared_log_error),
        finalize=_compute_root_mean_loss,
        is_optimized_by_mean=False,
    ),
    "deviance": _make_mean_metric(compute_unit_deviance),
    "pinball": replace(_make_mean_metric(compute_quantile_error), is_optimized_by_mean=False),
    "log_loss": _make_mean_metric(compute_log_loss, is_classification=True),
    "accuracy": Metric(
        True, compute_zero_one_loss, _accumulate_confusion, _compute_accuracy, higher_is_better=True
    ),
    "precision": Metric(
        True,
        _compute_squared_class_error,
        _accumulate_confusion,
        _make_ratio_finalizer(0),
        higher_is_better=True,
    ),
    "recall": Metric(
        True,
        _compute_squared_class_error,
        _accumulate_confusion,
        _make_ratio_finalizer(1),
        higher_is_better=True,
    ),
    "f1": Metric(
        True,
        _compute_squared_class_error,
        _accumulate_confusion,
        _make_ratio_finalizer(0.5),
        higher_is_better=True,
    ),
    "auc": _make_ranking_metric(ScoreDistribution.compute_auc),
    "pr_auc": _make_ranking_metric(ScoreDistribution.compute_average_precision),
    "brier": _make_mean_metric(compute_brier_loss, is_classification=True),
    "gini": _make_ranking_metric(ScoreDistribution.compute_gini, is_classification=None),
}


def list_applicable_metrics(target_encoding: TargetEncoding) -> list[str]:
    """Return the names of the classification or the regression metrics, as `target_encoding` requires.

    `pinball` is included only for a quantile model.
    """
    return [
        name
        for name, metric in METRICS.items()
        if metric.is_classification in (None, bool(target_encoding.classes))
        and (name != "pinball" or target_encoding.quantile)
    ]


class Accumulators(dict[Any, Any]):
    """A dict of accumulators that supports key-wise addition."""

    def __add__(self, other: Accumulators) -> Accumulators:
        """Return the union with `other` as a new dict, adding the accumulators whose key is in both."""
        return Accumulators(
            self | other | {key: self[key] + other[key] for key in self.keys() & other.keys()}
        )


def accumulate_metrics(scored_rows: ScoredRows, names: Iterable[str]) -> Accumulators:
    """Return the additive sums over `scored_rows` from which the metrics `names` are computed.

    They are keyed by `Metric.accumulate`, so metrics with the same function share one entry.
    """
    with np.errstate(all="ignore"):
        return Accumulators(
            {
                accumulate_rows: accumulate_rows(scored_rows)
                for accumulate_rows in {METRICS[name].accumulate for name in names}
            }
        )


def compute_metric(name: str, accumulators: Accumulators, target_encoding: TargetEncoding) -> Floats:
    """Return the metric `name` from the summed results of `accumulate_metrics`; NaN if undefined."""
    return METRICS[name].compute_value(accumulators[METRICS[name].accumulate], target_encoding)


def to_finite_or_none(value: Floats | float) -> float | None:
    """Convert a scalar to a float, or to None if it is NaN or infinite."""
    return float(value) if np.isfinite(value) else None


def to_json_list(values: Floats) -> list[Any]:
    """Convert `values` to nested lists, with None for NaN and infinities."""
    is_finite = np.isfinite(values)
    nested_values: list[Any] = (
        values if is_finite.all() else np.where(is_finite, values, np.array(None))
    ).tolist()
    return nested_values


def compute_all_metrics(accumulators: Accumulators, target_encoding: TargetEncoding) -> MetricValues:
    """Return every applicable metric of one model by name, with the confusion matrix for a classifier.

    `accumulators` is the sum over shards of `accumulate_metrics`. A metric without an accumulator is omitted.
    """
    metric_values: MetricValues = {
        name: to_finite_or_none(compute_metric(name, accumulators, target_encoding))
        for name in list_applicable_metrics(target_encoding)
        if METRICS[name].accumulate in accumulators
    }
    if target_encoding.classes:
        metric_values |= summarize_confusion(accumulators[_accumulate_confusion], target_encoding)
    return metric_values


def summarize_confusion(confusion: Floats, target_encoding: TargetEncoding) -> MetricValues:
    """Return the matrix `confusion` as nested lists, with each class's precision, recall and F1."""
    return {"confusion": confusion.tolist(), "per_class": compute_class_metrics(confusion, target_encoding)}


def compute_class_metrics(confusion: Floats, target_encoding: TargetEncoding) -> list[ClassMetrics]:
    """Return each class's label, support, precision, recall and F1 from the matrix `confusion`.

    Its shape is (actual class, predicted class). A ratio is None if its denominator is 0.
    """
    ratios = (to_json_list(_compute_true_positive_ratios(confusion, weight)) for weight in (0, 1, 0.5))
    return [
        ClassMetrics(label=label, support=support, precision=precision, recall=recall, f1=f1)
        for label, support, precision, recall, f1 in zip(
            target_encoding.classes, confusion.sum(axis=1).tolist(), *ratios, strict=True
        )
    ]

"""The accumulators of the metrics that depend only on the order of the predictions."""

from collections.abc import Callable

import numpy as np

from engine.core.arrays import Floats
from engine.data.target import TargetEncoding
from engine.glm.links import MIN_POSITIVE
from engine.metrics.score_distribution import ScoreDistribution
from engine.metrics.scored_rows import RANKED_SCORE_DECIMALS, Accumulator, ScoredRows


def accumulate_rankings(scored_rows: ScoredRows) -> Accumulator:
    """Return the score distributions of `scored_rows`, from which the ranking metrics are computed.

    The result is an object array of `ScoreDistribution`. Its shape is (..., classes) for a multiclass target,
    with each class against the others, and otherwise (..., 1).
    """
    target_encoding = scored_rows.target_encoding
    if target_encoding.is_per_class:
        scores = _compute_log_odds_ratios(np.moveaxis(scored_rows.predicted, -1, -2), 0.5)
        indicators = [scored_rows.target == index for index in range(len(target_encoding.classes))]
        return _build_distributions(scores, [_split_weights(scored_rows, mask) for mask in indicators])
    if not target_encoding.classes:
        return _accumulate_lorenz_curves(scored_rows)
    scores = _compute_log_odds_ratios(scored_rows.ranked_probabilities, target_encoding.centre)
    weights = _split_weights(scored_rows, scored_rows.target)
    if scored_rows.exposures is not None:
        weights.append(weights[1] * scored_rows.exposures)
    return _build_distributions(scores[..., None, :], [weights])


def accumulate_probabilities(scored_rows: ScoredRows) -> Accumulator:
    """Return the score distribution of the binary probabilities in `scored_rows`, offsets included.

    The result is an object array of `ScoreDistribution`, shape (..., 1). A score is a log odds ratio to the
    base rate.
    """
    scores = _compute_log_odds_ratios(scored_rows.predicted, scored_rows.target_encoding.centre)
    return _build_distributions(scores[..., None, :], [_split_weights(scored_rows, scored_rows.target)])


def convert_scores_to_probabilities(scores: Floats, target_encoding: TargetEncoding) -> Floats:
    """Convert `scores`, which are log odds relative to `target_encoding.centre`, to probabilities.

    This inverts the transform in `accumulate_probabilities`.
    """
    from scipy.special import expit, logit  # local, because SciPy would delay the start of the API

    probabilities: Floats = expit(scores + logit(target_encoding.centre))
    return probabilities


def make_ranking_finalizer(
    compute_area: Callable[[ScoreDistribution], float],
) -> Callable[[Accumulator, TargetEncoding], Floats]:
    """Return a function that computes a ranking metric from the result of `accumulate_rankings`.

    It applies `compute_area`, such as the AUC, to each class's score distribution, and averages the areas.
    """

    def compute_mean_area(distributions: Accumulator, target_encoding: TargetEncoding) -> Floats:
        """Return the macro average of `compute_area` over the last axis of `distributions`."""
        mean_areas: Floats = np.vectorize(compute_area, otypes=[np.float64])(distributions).mean(axis=-1)
        return mean_areas

    return compute_mean_area


def _accumulate_lorenz_curves(scored_rows: ScoredRows) -> Accumulator:
    """Return the score distributions for the Gini coefficient of the regression rows `scored_rows`.

    Rows are ranked by predicted rate. A row's positive weight is its weighted target, and its negative weight
    is its weighted exposure, so 2·AUC − 1 is twice the area between the Lorenz curve and the diagonal.
    """
    if (scored_rows.target < 0).any():  # the curve is undefined, and a NaN weight propagates to its area
        scores = np.zeros((*scored_rows.predicted.shape[:-1], 1, 1))
        return _build_distributions(scores, [[np.full(1, np.nan)] * 2])
    ratios = scored_rows.predicted / (scored_rows.target_encoding.centre or 1.0)
    if scored_rows.exposures is None:
        scores = ratios - 1
    else:
        scores = np.log(np.maximum(ratios / scored_rows.exposures, MIN_POSITIVE)).round(RANKED_SCORE_DECIMALS)
    weights = [scored_rows.row_weights * scored_rows.target, scored_rows.exposure_weights]
    return _build_distributions(scores[..., None, :], [weights])


@np.errstate(divide="ignore")
def _compute_log_odds_ratios(probabilities: Floats, base_rate: float) -> Floats:
    """Return the log odds of `probabilities` minus the log odds of `base_rate`."""
    return np.log(probabilities * (1 - base_rate) / ((1 - probabilities) * base_rate))


def _split_weights(scored_rows: ScoredRows, is_positive: Floats) -> list[Floats]:
    """Return the positive and the negative row weights of `scored_rows`, each of shape (rows,).

    The first array is 0 where the indicator `is_positive` is 0, and the second is 0 where it is 1.
    """
    positive_weights = scored_rows.row_weights * is_positive
    return [positive_weights, scored_rows.row_weights - positive_weights]


def _build_distributions(scores: Floats, weights_by_output: list[list[Floats]]) -> Accumulator:
    """Return an object array with a `ScoreDistribution` for each model and output.

    `scores` has shape (..., outputs, rows). `weights_by_output[k]` has the positive and negative row weights
    of output k.
    """
    distributions = np.empty(scores.shape[:-1], dtype=object)
    for index in np.ndindex(distributions.shape):
        distributions[index] = ScoreDistribution.from_scores(scores[index], *weights_by_output[index[-1]])
    return distributions

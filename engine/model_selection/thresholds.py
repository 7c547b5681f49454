"""The objective of a threshold rule at every threshold, from the weights of the classes by probability."""

from dataclasses import dataclass

import numpy as np

from engine.core.arrays import Floats
from engine.data.target import TargetEncoding
from engine.metrics.ranking import convert_scores_to_probabilities
from engine.metrics.score_distribution import ScoreDistribution
from engine.spec.threshold import DEFAULT_THRESHOLD, ThresholdRule

_TIE_TOLERANCE = 1e-12


@dataclass(frozen=True)
class ThresholdObjective:
    """A step function: `values[i]` is the objective at a threshold of `probabilities[i]`.

    The last of `values` is that of predicting the positive class for no row.
    """

    probabilities: Floats  # ascending
    values: Floats
    higher_is_better: bool

    @classmethod
    def from_distribution(
        cls, rule: ThresholdRule, distribution: ScoreDistribution, target_encoding: TargetEncoding
    ) -> ThresholdObjective:
        """Compute the cost or metric that `rule` specifies at each decision threshold.

        `distribution` is the result of `accumulate_probabilities` for a model with `target_encoding`.
        """
        scores, positive_weights, negative_weights = distribution.weights_by_score
        false_negatives, true_negatives = (
            np.append(0, np.cumsum(weights)) for weights in (positive_weights, negative_weights)
        )
        total_weight = false_negatives[-1] + true_negatives[-1]
        objective_values = _evaluate_threshold_rule(
            rule, false_negatives / total_weight, true_negatives / total_weight
        )
        return cls(
            convert_scores_to_probabilities(scores, target_encoding), objective_values, rule.cost is None
        )

    def get_values(self, thresholds: Floats) -> Floats:
        """Return the objective (a cost or a metric) at each of the decision `thresholds`."""
        return self.values[np.searchsorted(self.probabilities, thresholds)]

    def find_best_threshold(self) -> float:
        """Return the threshold that optimises the objective, among midpoints of adjacent probabilities.

        Ties are resolved by the smallest distance to `DEFAULT_THRESHOLD`.
        """
        bounds = np.concatenate([[0], self.probabilities, [1]])
        thresholds = (bounds[:-1] + bounds[1:]) / 2
        losses = self.get_values(thresholds) * (-1 if self.higher_is_better else 1)
        tied_thresholds = thresholds[losses <= losses.min() + _TIE_TOLERANCE * abs(losses.min())]
        return float(tied_thresholds[np.abs(tied_thresholds - DEFAULT_THRESHOLD).argmin()])


@np.errstate(all="ignore")
def _evaluate_threshold_rule(rule: ThresholdRule, false_negatives: Floats, true_negatives: Floats) -> Floats:
    """Return the cost or metric that `rule` specifies at each decision threshold; 0 where undefined.

    `false_negatives` and `true_negatives` have one fraction of the total weight per ascending threshold. At
    the last threshold, every row is predicted negative.
    """
    positive_fraction, negative_fraction = false_negatives[-1], true_negatives[-1]
    true_positives, false_positives = positive_fraction - false_negatives, negative_fraction - true_negatives
    if rule.cost:
        costs: Floats = (
            rule.cost.false_positive * false_positives + rule.cost.false_negative * false_negatives
        )
        return costs
    predicted_positives = true_positives + false_positives
    match rule.metric:
        case "f1":
            metric_values = 2 * true_positives / (positive_fraction + predicted_positives)
        case "balanced_accuracy":
            metric_values = (true_positives / positive_fraction + true_negatives / negative_fraction) / 2
        case "mcc":
            variance = (
                positive_fraction
                * negative_fraction
                * predicted_positives
                * (false_negatives + true_negatives)
            )
            metric_values = (true_positives * true_negatives - false_positives * false_negatives) / np.sqrt(
                variance
            )
        case _:
            metric_values = true_positives + true_negatives
    return np.where(np.isfinite(metric_values), metric_values, 0.0)

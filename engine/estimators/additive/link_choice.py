"""The tests by which `link: auto` replaces the identity link of a gaussian fit with the log link.

Terms in the target's units are more interpretable, so the log link needs a significant gain.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from engine.core.arrays import Floats
from engine.estimators.additive.passes import LocatedRows, ScoreTables
from engine.estimators.additive.training_set import TrainingSet

_MIN_NEGATIVE_FRACTION = 0.01  # of the training weight
# The minimum gain of the log link, as a fraction of the loss and in paired standard errors. The second limit
# rejects a gain that comes from a few extreme rows, which an exponential overfits.
_MIN_GAIN_FRACTION, _MIN_Z_SCORE = 0.1, 5.0


@dataclass(frozen=True)
class LinkCandidate:
    """A fit of the shapes under one link."""

    tables: ScoreTables
    loss: float  # the total weighted training loss
    degrees_of_freedom: float

    def compute_loss_inflation(self, row_count: int) -> float:
        """Return the estimated ratio of held-out loss to training loss, for a fit to `row_count` rows.

        It is the generalised cross-validation factor (n / (n − `degrees_of_freedom`))².
        """
        return (row_count / max(row_count - self.degrees_of_freedom, 1)) ** 2


def has_out_of_range_predictions(training_set: TrainingSet, identity_fit: LinkCandidate) -> bool:
    """Return whether `identity_fit` predicts negative values, although no training target is negative.

    The rows with such predictions must have over `_MIN_NEGATIVE_FRACTION` of the weight of `training_set`.
    """
    total_weight, negative_target_weight, negative_score_weight = training_set.sum_rows(
        partial(_sum_negative_weights, identity_fit.tables), identity_fit.tables.layout.axis_indices
    )
    return bool(not negative_target_weight and negative_score_weight > _MIN_NEGATIVE_FRACTION * total_weight)


def is_log_link_better(
    training_set: TrainingSet, identity_fit: LinkCandidate, log_fit: LinkCandidate
) -> bool:
    """Return whether the estimated held-out loss of `log_fit` is significantly below `identity_fit`'s."""
    fits, row_count = (identity_fit, log_fit), training_set.row_count
    scale = identity_fit.loss * identity_fit.compute_loss_inflation(row_count)
    scaled_tables = [(fit.tables, fit.compute_loss_inflation(row_count) / scale) for fit in fits]
    gain, squared_gain = training_set.sum_rows(
        partial(_sum_loss_differences, scaled_tables),
        identity_fit.tables.layout.axis_indices | log_fit.tables.layout.axis_indices,
    )
    variance = max(squared_gain - gain**2 / row_count, 0)
    return bool(gain > max(_MIN_GAIN_FRACTION, _MIN_Z_SCORE * np.sqrt(variance)))


def _sum_negative_weights(tables: ScoreTables, rows: LocatedRows) -> Floats:
    """Return the total weight of `rows`, of those with a negative target, and of those scored below 0.

    The scores come from the lookup `tables` of a fitted model.
    """
    scores = tables.compute_scores(rows.positions, rows.offset)
    indicators = np.array([np.ones(len(scores)), rows.target < 0, scores < 0])
    weights: Floats = rows.apply_weights(indicators).sum(axis=1)
    return weights


def _sum_loss_differences(scaled_tables: list[tuple[ScoreTables, float]], rows: LocatedRows) -> Floats:
    """Return the sum and the sum of squares of two models' weighted loss differences over `rows`.

    `scaled_tables` has each model's lookup tables, and a factor for its loss. A difference is the first
    model's loss minus the second's.
    """
    first_losses, second_losses = (
        factor * tables.family.compute_loss(rows.target, tables.compute_scores(rows.positions, rows.offset))
        for tables, factor in scaled_tables
    )
    differences = rows.apply_weights(first_losses - second_losses)
    return np.array([differences.sum(), differences @ differences])

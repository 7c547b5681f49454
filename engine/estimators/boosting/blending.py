"""A model's round counts, and the weights of its initial models, chosen on held-out rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from engine.core.arrays import Floats
from engine.estimators.boosting.additive_start import choose_boosted_weight
from engine.estimators.boosting.booster import Booster, BoostingData
from engine.estimators.boosting.stopping import ModelPlan
from engine.preprocessing.context import TrainingContext

# The candidate weights of the additive start are the positive multiples of 1 / this, up to 1.
_WEIGHT_COUNT = 20
_MIN_WEIGHT_VARIANCE = 1e-8


@dataclass(frozen=True)
class BoosterGroup:
    """One booster for each planned run, all starting from their additive model times `start_weight`."""

    start_weight: float  # 0 for a constant start
    boosters: Sequence[Booster]

    def pool_monitored_losses(self, plan: ModelPlan) -> Floats:
        """Return the mean held-out loss after 0, 1, 2, … rounds, pooled over the early-stopping boosters.

        `plan.monitors` has their indices in `boosters`.
        """
        monitors = [self.boosters[index] for index in plan.monitors]
        losses: Floats = np.sum([booster.monitored_losses for booster in monitors], axis=0)
        return losses / sum(booster.monitored_weight for booster in monitors)


@dataclass(frozen=True)
class Blend:
    """A model's score: Σ `weights[i]`·(group i after `round_counts[i]` trees) + the additive score.

    The factor on the additive score is 1 − Σ `weights`.
    """

    round_counts: Sequence[int]
    weights: Sequence[float]
    # log(mean(exp(residual))) on held-out rows, since training residuals would underestimate it.
    log_smearing: float | None = None


def choose_blend(
    context: TrainingContext, training_data: BoostingData, groups: Sequence[BoosterGroup], plan: ModelPlan
) -> Blend:
    """Choose the round count and ensemble weight of each booster group in `groups`, on held-out rows.

    `groups` is one group of boosters, or two: initialised from the additive model, then from a constant.
    Under `rounds: auto` in `training_data.model`, each group is truncated at its lowest held-out loss, and
    the validation of `context` may shrink the blend toward the additive model (see `choose_boosted_weight`).
    The rows are those of the early-stopping boosters, whose indices are `plan.monitors`. For a log target,
    the result also has the smearing correction.
    """
    model = training_data.model
    round_counts = [
        int(group.pool_monitored_losses(plan).argmin()) if model.rounds == "auto" else model.rounds
        for group in groups
    ]
    is_blended = model.start == "additive" and model.rounds == "auto"
    if not (is_blended or training_data.is_smeared):
        return Blend(round_counts, [1.0])
    monitors = [groups[0].boosters[index] for index in plan.monitors]
    row_indices = np.concatenate([booster.monitored_indices for booster in monitors])
    target, row_weights = training_data.block.target[row_indices], training_data.get_row_weights(row_indices)
    group_scores = np.array(
        [
            np.hstack(
                [group.boosters[index].compute_monitored_scores(round_count) for index in plan.monitors]
            )
            for group, round_count in zip(groups, round_counts, strict=True)
        ]
    )

    def compute_losses(scores: Floats) -> Floats:
        """Return the weighted loss of each held-out row at `scores`, shape (outputs, rows)."""
        losses = training_data.family.compute_loss(
            target, scores.T if training_data.family.has_score_per_class else scores[0]
        )
        return losses if row_weights is None else losses * row_weights

    weights = np.ones(1)
    if len(groups) > 1:
        first_weight = estimate_blend_weight(group_scores[0], group_scores[1], compute_losses)
        weights = np.array([first_weight, 1 - first_weight])
    scores = np.tensordot(weights, group_scores, 1)
    if is_blended:
        additive_scores = np.hstack([booster.monitored_start_scores for booster in monitors])
        boosted_weight = choose_boosted_weight(
            context, compute_losses(additive_scores).sum(), compute_losses(scores).sum()
        )
        weights *= boosted_weight
        scores = additive_scores + boosted_weight * (scores - additive_scores)
    if not training_data.is_smeared:
        return Blend(round_counts, weights.tolist())
    smearing = np.average(np.exp(target - training_data.family.compute_mean(scores[0])), weights=row_weights)
    return Blend(round_counts, weights.tolist(), float(np.log(smearing)))


def estimate_blend_weight(
    first_scores: Floats, second_scores: Floats, compute_losses: Callable[[Floats], Floats]
) -> float:
    """Return the weight w of the blend w·`first_scores` + (1 − w)·`second_scores`, from 0.05 to 1.

    `compute_losses` maps scores to each row's loss. w is the posterior mean under a uniform prior, with the
    likelihood exp(−total loss / dispersion). The dispersion is the sandwich estimate, so w stays near 0.5 if
    the rows are few or a few outliers dominate the loss, where the loss's minimiser would follow the noise.
    """
    candidate_weights, differences = np.linspace(0, 1, _WEIGHT_COUNT + 1), first_scores - second_scores
    losses = np.array(
        [compute_losses(second_scores + weight * differences).sum() for weight in candidate_weights]
    )
    # Central differences at w = 0.5 give the total curvature, and each row's derivative.
    curvature = 4 * (losses[0] + losses[-1] - 2 * losses[_WEIGHT_COUNT // 2])
    if not curvature > 0:
        return 0.5
    derivatives = (compute_losses(first_scores) - compute_losses(second_scores)) / curvature
    weight_variance = max(len(derivatives) * derivatives.var(), _MIN_WEIGHT_VARIANCE)
    likelihoods = np.exp((losses[1:].min() - losses[1:]) / curvature / weight_variance)
    return float(
        np.rint(_WEIGHT_COUNT * np.average(candidate_weights[1:], weights=likelihoods)) / _WEIGHT_COUNT
    )

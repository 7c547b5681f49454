"""Selection of a penalty from held-out scores, for both a linear model's λ and a tree's pruning."""

from collections.abc import Sequence

import numpy as np

from engine.core.errors import EngineError
from engine.metrics.registry import to_json_list
from engine.model_selection.scoring import Scores
from engine.preprocessing.context import TrainingContext
from engine.spec.results import Candidate, Search


def select_candidate(
    context: TrainingContext,
    scores: Scores,
    strengths: Sequence[float],
    nonzero_counts: Sequence[int],
    l1_ratios: Sequence[float | None] | None = None,
) -> tuple[Search, int]:
    """Return the `Search` report, and the index of the candidate that the spec's `select` option chooses.

    `scores`, `strengths`, `nonzero_counts` and `l1_ratios` have one entry per candidate. Ties select the
    strongest penalty, except under a ranking metric with a shrinkage penalty. Raise `metric_undefined` if no
    candidate has a score.
    """
    ratios = l1_ratios or [None] * len(strengths)
    losses = -scores.mean if context.metric.higher_is_better else scores.mean
    if np.isnan(losses).all():
        raise EngineError(
            "metric_undefined",
            f"The metric `{context.metric_name}` has no value on the held-out rows for any candidate. "
            "Choose another metric, or hold out more rows.",
        )

    def find_strongest_penalty(eligible_mask: Sequence[bool]) -> int:
        """Return the index of the largest of `strengths` for which `eligible_mask` is true."""
        return max(
            (index for index, is_eligible in enumerate(eligible_mask) if is_eligible),
            key=strengths.__getitem__,
        )

    tied_mask = losses == np.nanmin(losses)
    # A ranking is invariant to the scale of θ, so the strongest tied λ may shrink all predictions to their
    # mean.
    prefers_weakest_penalty = context.metric.is_ranking and context.spec.model.has_shrinkage_penalty
    best_index = (
        int(np.where(tied_mask, strengths, np.inf).argmin())
        if prefers_weakest_penalty
        else find_strongest_penalty(tied_mask.tolist())
    )
    is_within_one_se = losses <= losses[best_index] + np.nan_to_num(scores.std_error[best_index])
    # λ is comparable only between candidates with the same `l1_ratio`.
    one_se_index = find_strongest_penalty(
        [
            is_eligible and ratio == ratios[best_index]
            for is_eligible, ratio in zip(is_within_one_se.tolist(), ratios, strict=True)
        ]
    )
    candidate_fields = (
        strengths,
        ratios,
        *map(to_json_list, (scores.mean, scores.std_error, scores.folds)),
        nonzero_counts,
    )
    candidates = [
        Candidate(
            lambda_=strength,
            l1_ratio=ratio,
            mean=mean,
            std_error=std_error,
            folds=fold_scores,
            nonzero=nonzero_count,
        )
        for strength, ratio, mean, std_error, fold_scores, nonzero_count in zip(
            *candidate_fields, strict=True
        )
    ]
    search = Search(
        metric=context.metric_name,
        candidates=candidates,
        best=candidates[best_index],
        one_se=candidates[one_se_index],
    )
    return search, one_se_index if context.spec.model.select == "one_se" else best_index

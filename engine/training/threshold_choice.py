"""The choice of a fit's decision threshold on its held-out predictions."""

from dataclasses import dataclass, replace

import numpy as np

from engine.estimators.fit_result import FitResult
from engine.model_selection.scoring import compute_threshold_objectives
from engine.preprocessing.context import TrainingContext
from engine.spec.threshold import DEFAULT_THRESHOLD, ThresholdCurve, ThresholdSearch

# The stored curve has this many evenly spaced thresholds, and as many quantiles of the probabilities.
_CURVE_POINT_COUNT = 101


@dataclass(frozen=True)
class ThresholdChoice:
    """A context whose target encoding has the final threshold, and the record of any search for it."""

    context: TrainingContext
    search: ThresholdSearch | None = None
    curve: ThresholdCurve | None = None


def choose_threshold(context: TrainingContext, fit_result: FitResult) -> ThresholdChoice:
    """Choose the decision threshold that optimises the spec's metric or cost on held-out predictions.

    The predictions are those of `fit_result`. The result has a copy of `context` with that threshold, and the
    objective by threshold. If the spec's `threshold` sets no metric or cost, the result has only the
    unchanged `context`.
    """
    if (rule := context.spec.model.threshold_rule) is None:
        return ThresholdChoice(context)
    (objective,) = compute_threshold_objectives(
        context, rule, fit_result.blocks, fit_result.fold_models, [split.test for split in context.splits]
    )
    threshold = objective.find_best_threshold()
    value, default_value = objective.get_values(np.array([threshold, DEFAULT_THRESHOLD])).tolist()
    grid = np.linspace(0, 1, _CURVE_POINT_COUNT)
    thresholds = np.unique(np.concatenate([grid, np.quantile(objective.probabilities, grid), [threshold]]))
    return ThresholdChoice(
        replace(context, target_encoding=context.target_encoding.model_copy(update={"threshold": threshold})),
        ThresholdSearch(objective=rule.metric or "cost", value=value, default_value=default_value),
        ThresholdCurve(thresholds=thresholds.tolist(), values=objective.get_values(thresholds).tolist()),
    )

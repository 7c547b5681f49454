"""Bias-variance diagnosis of a validation or learning curve: a verdict and its explanation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from engine.core.arrays import Floats
from engine.experiments.spec import Verdict
from engine.metrics.registry import Metric

# Thresholds as fractions of the held-out error, except `_MIN_REFERENCE_GAIN`, of the training error.
_MIN_OVERFIT_DIFFERENCE = 0.25
_MIN_UNCONVERGED_DIFFERENCE = 0.05
_MIN_IMPROVEMENT = 0.02
_MIN_REFERENCE_GAIN = 0.1
# Thresholds as fractions of the baseline's error.
_NEGLIGIBLE_DIFFERENCE = 0.002
_HIGH_ERROR = 0.7


@dataclass(frozen=True)
class LossCurve:
    """A curve's scores as losses (0 is perfect), ordered from the simplest model or the fewest rows."""

    values: Sequence[float]
    train: Floats
    held_out: Floats
    std_error: Floats
    baseline: float

    @classmethod
    def from_scores(
        cls,
        metric: Metric,
        values: Sequence[float],
        train_scores: Floats,
        held_out_scores: Floats,
        std_error: Floats,
        baseline_score: float | None,
    ) -> Self:
        """Build the loss curve of `metric` at `values` from its training, held-out and baseline scores.

        The loss is 1 - score if a higher score is better, and otherwise the score. A NaN in `std_error`
        becomes 0.
        """
        baseline_loss = np.nan if baseline_score is None else baseline_score
        if metric.higher_is_better:
            train_scores, held_out_scores, baseline_loss = (
                1 - train_scores,
                1 - held_out_scores,
                1 - baseline_loss,
            )
        return cls(values, train_scores, held_out_scores, np.nan_to_num(std_error), baseline_loss)

    @property
    def best_index(self) -> int:
        """The index of the lowest held-out loss."""
        return int(self.held_out.argmin())

    @property
    def indices_within_one_se(self) -> list[int]:
        """The indices whose held-out loss is within one standard error of the lowest, in ascending order."""
        max_loss = self.held_out[self.best_index] + self.std_error[self.best_index]
        return [index for index, loss in enumerate(self.held_out) if loss <= max_loss]

    @property
    def one_se_index(self) -> int:
        """The first (least complex) index whose held-out loss is within one standard error of the lowest."""
        return self.indices_within_one_se[0]

    def is_held_out_loss_above(self, index: int, reference_loss: float, min_fraction: float) -> bool:
        """Return whether `held_out[index]` − `reference_loss` exceeds `min_fraction` × `held_out[index]`.

        A difference below `_NEGLIGIBLE_DIFFERENCE` times the baseline's loss is ignored.
        """
        loss_difference = self.held_out[index] - reference_loss
        return bool(
            loss_difference > min_fraction * self.held_out[index]
            and not loss_difference < _NEGLIGIBLE_DIFFERENCE * self.baseline
        )


def diagnose_validation_curve(
    losses: LossCurve, varied_parameter: str, is_better_than_baseline: bool
) -> tuple[Verdict, str]:
    """Classify `losses` as "underfit", "overfit" or "good_fit", and return that verdict with a message.

    `varied_parameter` is the curve's x axis. `is_better_than_baseline` is whether the best value
    significantly outperforms a constant. For a good fit, the message names the nearest values that underfit
    and overfit.
    """
    parameter_values, one_se_indices, last_index = (
        losses.values,
        losses.indices_within_one_se,
        len(losses.values) - 1,
    )
    best_label = f"{varied_parameter} {parameter_values[losses.best_index]:g}"
    simpler_direction, flexible_direction = (
        ("a larger", "a smaller") if varied_parameter == "lambda" else ("a smaller", "a larger")
    )
    has_high_variance = losses.is_held_out_loss_above(
        losses.one_se_index, losses.train[losses.one_se_index], _MIN_OVERFIT_DIFFERENCE
    )
    if has_high_variance and (losses.one_se_index == 0 or not is_better_than_baseline):
        return "overfit", (
            f"Even at {best_label} the training error is far below the held-out error. "
            f"Try {simpler_direction} {varied_parameter}, fewer terms or more rows."
        )
    if not is_better_than_baseline:
        return (
            "underfit",
            "No value outperforms a constant prediction. The features may not be predictive of the target.",
        )
    if (
        last_index
        and losses.one_se_index == last_index
        and losses.is_held_out_loss_above(last_index - 1, losses.held_out[last_index], 0)
    ):
        return (
            "underfit",
            f"The held-out error is still decreasing at {best_label}. "
            f"Try {flexible_direction} {varied_parameter}, or more features.",
        )
    neighbour_notes = [f"{parameter_values[one_se_indices[0] - 1]:g} underfits"] if one_se_indices[0] else []
    neighbour_notes += (
        [f"{parameter_values[one_se_indices[-1] + 1]:g} overfits"] if one_se_indices[-1] < last_index else []
    )
    return "good_fit", (
        f"The held-out error is lowest at {best_label}, and {parameter_values[losses.one_se_index]:g} is the "
        "simplest within one standard error of it"
        f"{'; ' * bool(neighbour_notes)}{' and '.join(neighbour_notes)}."
    )


def diagnose_learning_curve(
    losses: LossCurve, is_better_than_baseline: bool, reference_loss: float
) -> tuple[Verdict, str]:
    """Return the bias-variance verdict for `losses` by training size, and a message that explains it.

    `is_better_than_baseline` is whether the model significantly outperforms a constant. `reference_loss` is a
    decision tree's held-out loss plus its standard error, or NaN; it distinguishes bias from irreducible
    noise.
    """
    last_index = len(losses.values) - 1
    if reference_loss < (1 - _MIN_REFERENCE_GAIN) * losses.train[last_index]:
        return "underfit", (
            "A tree's held-out error is well below even this model's training error, so more rows won't "
            "remove this model's bias. Try a `basis`, `interactions` or a weaker penalty."
        )
    half_size_index = int(np.abs(np.array(losses.values) - losses.values[last_index] / 2).argmin())
    is_decreasing = losses.is_held_out_loss_above(
        half_size_index, losses.held_out[last_index], _MIN_IMPROVEMENT
    )
    if (
        is_decreasing
        and is_better_than_baseline
        and losses.is_held_out_loss_above(last_index, losses.train[last_index], _MIN_UNCONVERGED_DIFFERENCE)
    ):
        return "more_data_would_help", (
            f"The held-out error still decreased from {losses.values[half_size_index]:,} to "
            f"{losses.values[last_index]:,} rows, and remains above the training error."
        )
    if losses.is_held_out_loss_above(last_index, losses.train[last_index], _MIN_OVERFIT_DIFFERENCE):
        return "overfit", (
            "The training error stays far below the held-out error. Use a penalty or pruning, or fewer terms."
        )
    has_high_error = losses.held_out[last_index] > _HIGH_ERROR * losses.baseline
    if is_better_than_baseline and has_high_error and reference_loss >= losses.held_out[last_index]:
        return "good_fit", (
            "The training and held-out errors have converged, and a tree's error is no lower, so the "
            "remaining error is probably noise. Only better features would reduce it much."
        )
    if not is_better_than_baseline or has_high_error:
        return "underfit", (
            "The training and held-out errors have converged near a constant prediction's error, so more "
            "rows won't help. Try a more flexible model or better features, unless the error is noise."
        )
    return (
        "good_fit",
        "The training and held-out errors have converged, well below a constant prediction's error. "
        "More rows won't help much.",
    )

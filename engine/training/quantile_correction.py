"""The correction of a quantile model's intercept, from its held-out residuals.

A flexible model overfits its training rows, so new rows exceed an upper quantile too often.
"""

from dataclasses import dataclass, replace

import numpy as np

from engine.core.arrays import ALL_ROWS, Floats, Integers
from engine.data.design_matrix import EncodedBlock
from engine.estimators.base import HasAdjustableIntercept
from engine.estimators.fit_result import FitResult
from engine.model_selection.scoring import ModelSet
from engine.preprocessing.context import TrainingContext
from engine.training.scored_sample import draw_scored_sample

_MAX_SAMPLE_ROWS = 20_000


@dataclass(frozen=True)
class _ShiftedModels:
    """Implements `ModelSet`. Model i is that of `models` plus `shifts[i]`."""

    models: ModelSet
    shifts: Floats

    def __len__(self) -> int:
        """Return the number of `models`."""
        return len(self.models)

    def predict_expected_values(
        self, block: EncodedBlock, row_selector: slice | Integers = ALL_ROWS
    ) -> Floats:
        """Return each model's predictions plus its shift, at `row_selector` of `block`: (models, rows)."""
        return self.models.predict_expected_values(block, row_selector) + self.shifts[:, None]


def correct_quantile_intercept(context: TrainingContext, fit: FitResult, quantile: float) -> FitResult:
    """Return `fit` with its intercepts shifted to cover the fraction `quantile` of `context`'s held-out rows.

    With several splits, the shift of each split's model is estimated without that split's test rows.
    Without validation, `fit` is returned unchanged.
    """
    if not context.splits:
        return fit
    sample = draw_scored_sample(context, fit, _MAX_SAMPLE_ROWS)
    residuals, split_numbers = sample.block.target - sample.expected, sample.model_indices
    weights = np.ones(len(residuals)) if sample.block.weights is None else sample.block.weights
    # The final fit has index 0, which is no row's split number.
    row_masks = (split_numbers != index for index in range(len(fit.models)))
    shifts = np.array(
        [
            _estimate_shift(
                residuals[row_selector], weights[row_selector], split_numbers[row_selector], quantile
            )
            for row_selector in (row_mask if row_mask.any() else ~row_mask for row_mask in row_masks)
        ]
    )
    assert isinstance(fit.estimator, HasAdjustableIntercept)
    return replace(
        fit,
        estimator=fit.estimator.shift_intercept(float(shifts[0])),
        models=_ShiftedModels(fit.models, shifts),
        fold_models=[
            _ShiftedModels(models, shifts[[index]]) for index, models in enumerate(fit.fold_models, 1)
        ],
    )


def _estimate_shift(residuals: Floats, weights: Floats, split_numbers: Integers, quantile: float) -> float:
    """Return the intercept correction: the weighted `quantile` of `residuals`, shrunk toward 0.

    The shrinkage factor is max(0, 1 − 1/z²), where z is the coverage minus `quantile`, divided by its
    standard error. That error is at least the cluster-robust estimate over `split_numbers` (each row's
    split), since the rows of a period or group may be correlated.
    """
    fractions = weights / weights.sum()
    coverage_errors = fractions * ((residuals <= 0) - quantile)
    total_error, variance = coverage_errors.sum(), quantile * (1 - quantile) * fractions @ fractions
    if (split_count := len(np.unique(split_numbers))) > 1:
        deviations = np.bincount(split_numbers, coverage_errors - fractions * total_error)
        variance = max(variance, deviations @ deviations * split_count / (split_count - 1))
    if total_error**2 <= variance:
        return 0.0
    residual_quantile = np.quantile(residuals, quantile, weights=weights, method="inverted_cdf")
    return float(residual_quantile * (1 - variance / total_error**2))

"""Checks of new rows against the live model: a degradation of its score, and a shift in a column's scale.

A failure removes rows from later training, so each check needs a change that is both large and significant.
benchmarks/promotion.py measures their false positive rate.
"""

from dataclasses import dataclass

import numpy as np

from engine.core.arrays import Floats
from engine.data.table import Table
from engine.metrics.jackknife import compute_jackknife_variance
from engine.metrics.registry import compute_absolute_error, compute_log_loss
from engine.metrics.scored_rows import ScoredRows

MIN_CHECKED_ROWS = 20
_MIN_Z_SCORE = 3.3
_MAX_LOSS_RATIO = 2.5
# The fraction of its validation value below which the association with the target fails the check.
_MIN_ASSOCIATION_RATIO = 0.5
_CLIPPED_FRACTION = 0.01
_MAX_SCALE_RATIO, _MAX_IQR_RATIO = 2.5, 1.5
_MIN_BLOCK_ROWS = 100
# A scale is seasonal if this fraction of the reference is more extreme. At a sinusoid's trough, over 5% is.
_MIN_SEASONAL_FRACTION = 0.03
_MIN_REPEATED_FRACTION = 0.9


@dataclass(frozen=True)
class _Estimate:
    """A statistic of `row_count` rows, with its sampling `variance`."""

    value: float
    variance: float
    row_count: int

    @classmethod
    def from_ratio(cls, numerators: Floats, denominators: Floats) -> _Estimate:
        """Estimate Σ`numerators` / Σ`denominators`, with the leave-one-out jackknife's variance."""
        replicates = (numerators.sum() - numerators) / (denominators.sum() - denominators)
        variance = compute_jackknife_variance(replicates)
        return cls(float(numerators.sum() / denominators.sum()), variance, len(replicates))

    def compute_z_score(self, reference: _Estimate) -> float:
        """Return (`value` − `reference.value`) divided by the standard error of that difference.

        A small sample can underestimate its variance, so this estimate's variance is floored at that of
        `reference` rescaled to `row_count` rows.
        """
        variance = np.maximum(self.variance, reference.variance * reference.row_count / self.row_count)
        return float((self.value - reference.value) / np.sqrt(variance + reference.variance))


@np.errstate(all="ignore")
def find_score_degradation(new_rows: ScoredRows, validation_rows: ScoredRows) -> str | None:
    """Describe a large, significant degradation from `validation_rows` to `new_rows`, or return None.

    A degradation is an increase in the loss, or a decrease in the predictions' association with the target.
    """
    loss, validation_loss = _estimate_loss(new_rows), _estimate_loss(validation_rows)
    if (
        loss.value > _MAX_LOSS_RATIO * validation_loss.value
        and loss.compute_z_score(validation_loss) > _MIN_Z_SCORE
    ):
        loss_name = "log loss" if new_rows.target_encoding.classes else "mean absolute error"
        return (
            f"the live version's {loss_name} is {loss.value:.4g}, against "
            f"{validation_loss.value:.4g} in validation"
        )
    # Shuffled labels barely raise a weak model's loss, but reduce the slope from about 1 to 0. The slope
    # alone also falls with the target's level, and the correlation alone with the range of the inputs.
    slope, correlation = _estimate_association(new_rows)
    validation_slope, validation_correlation = _estimate_association(validation_rows)
    if (
        validation_correlation > 0
        and correlation < _MIN_ASSOCIATION_RATIO * validation_correlation
        and slope.value < _MIN_ASSOCIATION_RATIO * validation_slope.value
        and slope.compute_z_score(validation_slope) < -_MIN_Z_SCORE
    ):
        return (
            f"the live version's predictions have a correlation of {correlation:.2f} with the target, "
            f"against {validation_correlation:.2f} in validation"
        )
    return None


def _estimate_loss(scored_rows: ScoredRows) -> _Estimate:
    """Estimate the mean log loss of `scored_rows` or, for regression, their mean absolute error."""
    compute_loss = compute_log_loss if scored_rows.target_encoding.classes else compute_absolute_error
    return _Estimate.from_ratio(scored_rows.row_weights * compute_loss(scored_rows), scored_rows.row_weights)


def _estimate_association(scored_rows: ScoredRows) -> tuple[_Estimate, float]:
    """Return the slope of the target on the predictions of `scored_rows`, and their correlation.

    With one probability per class, the sums are pooled over the classes' indicators.
    """
    encoding, weights = scored_rows.target_encoding, scored_rows.row_weights
    target, predicted_values = scored_rows.target[:, None], scored_rows.predicted.reshape(len(weights), -1)
    if encoding.is_per_class:
        target = 1.0 * (target == np.arange(len(encoding.classes)))
    elif not encoding.classes:  # a few extreme rows would determine both statistics
        target, predicted_values = (
            np.clip(values, *np.quantile(values, [_CLIPPED_FRACTION, 1 - _CLIPPED_FRACTION]))
            for values in (target, predicted_values)
        )
    target, predicted_values = (
        values - np.average(values, axis=0, weights=weights) for values in (target, predicted_values)
    )
    products, predicted_squares, target_squares = (
        weights * terms.sum(axis=1) for terms in (target * predicted_values, predicted_values**2, target**2)
    )
    correlation = products.sum() / np.sqrt(predicted_squares.sum() * target_squares.sum())
    return _Estimate.from_ratio(products, predicted_squares), float(np.nan_to_num(correlation))


def find_scale_shift(new_inputs: Table, reference_inputs: Table) -> str | None:
    """Describe the first number column whose scale shifted from `reference_inputs` to `new_inputs`.

    Return None if there is no such column.
    """
    descriptions = (
        _describe_scale_shift(name, column.values, reference_inputs[name].values)
        for name, column in new_inputs.columns.items()
        if column.type == "number"
    )
    return next(filter(None, descriptions), None)


@np.errstate(all="ignore")
def find_target_scale_shift(new_rows: ScoredRows, reference_rows: ScoredRows) -> str | None:
    """Describe a shift in a regression target's scale from `reference_rows` to `new_rows`, or return None.

    This detects a change of unit that the loss check can miss. The target's ratio to the predictions must
    shift too, so a change that the model predicts is allowed.
    """
    encoding = new_rows.target_encoding
    if encoding.classes:
        return None
    ratios, reference_ratios = (rows.target / rows.predicted for rows in (new_rows, reference_rows))
    if _describe_scale_shift(encoding.target, ratios, reference_ratios) is None:
        return None
    return _describe_scale_shift(encoding.target, new_rows.target, reference_rows.target)


def _describe_scale_shift(name: str, new_values: Floats, reference_values: Floats) -> str | None:
    """Describe how the scale of column `name` shifted from `reference_values` to `new_values`.

    Return None without a shift. `reference_values` is in row order. The scale, a median nonzero magnitude,
    must be far outside the range of its consecutive blocks, which allows for seasons. The interquartile range
    must move in the same direction, as it does with a change of unit but not with a trend.
    """
    new_values, reference_values = (
        values[np.isfinite(values) & (values != 0)] for values in (new_values, reference_values)
    )
    if min(len(new_values), len(reference_values)) < MIN_CHECKED_ROWS:
        return None
    blocks = np.array_split(reference_values, max(len(reference_values) // _MIN_BLOCK_ROWS, 1))
    block_scales = [np.median(np.abs(block)) for block in blocks]
    reference_iqr, iqr = np.median([*map(_compute_iqr, blocks)]), _compute_iqr(new_values)
    # The median's confidence interval, of three standard errors on each side.
    half_width = 1.5 / np.sqrt(len(new_values))
    lower_quantile, scale, upper_quantile = np.quantile(
        np.abs(new_values), [0.5 - half_width, 0.5, 0.5 + half_width]
    )
    has_increased = (
        lower_quantile > _MAX_SCALE_RATIO * max(block_scales) and iqr >= _MAX_IQR_RATIO * reference_iqr
    )
    has_decreased = (
        upper_quantile < min(block_scales) / _MAX_SCALE_RATIO and 0 < iqr < reference_iqr / _MAX_IQR_RATIO
    )
    if not (has_increased or has_decreased) or _is_common_in_reference(new_values, reference_values):
        return None
    return (
        f"the scale of {name!r} has shifted: its median magnitude is {scale:.4g}, against "
        f"{np.median(np.abs(reference_values)):.4g} in training"
    )


def _is_common_in_reference(new_values: Floats, reference_values: Floats) -> bool:
    """Return whether values like `new_values` are frequent in `reference_values`, ignoring row order.

    That is so if their median magnitude is not in a tail of the reference. For integers such as the day of
    the year, it is also so if nearly all of `new_values` occur in the reference.
    """
    if not np.any(reference_values % 1):
        if np.any(new_values % 1):
            return False
        if np.isin(new_values, reference_values).mean() >= _MIN_REPEATED_FRACTION:
            return True
    quantile_rank = np.mean(np.abs(reference_values) <= np.median(np.abs(new_values)))
    return bool(_MIN_SEASONAL_FRACTION <= quantile_rank <= 1 - _MIN_SEASONAL_FRACTION)


def _compute_iqr(values: Floats) -> float:
    """Return the interquartile range of `values`."""
    return float(np.ptp(np.quantile(values, [0.25, 0.75])))

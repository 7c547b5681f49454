"""Target encoding, and conversion between the fitted scale and the target's original scale."""

from typing import Literal

import numpy as np
from pydantic import Field

from engine.core.arrays import Floats, Integers
from engine.core.base_schema import Document
from engine.data.column_names import match_column
from engine.data.levels import format_level
from engine.data.table import Column, factorize_values
from engine.data.value_format import ValueFormat

TRANSFORMS = {"log": (np.log, np.exp), "log1p": (np.log1p, np.expm1)}
# exp overflows just above 709. Below half of that, a squared error is finite too.
MAX_LOG_TARGET = 300.0


class TargetEncoding(Document):
    """Maps a target to the fitted scale, and an estimator's expected values back to predictions.

    Expected values have shape (..., rows): the mean on the fitted scale or, for two classes, the
    positive class's probability. If `is_per_class`, they have shape (..., rows, classes).
    """

    target: str
    spelling: ValueFormat | None = None
    """A regression target's format in the training file, in which an evaluation reads it."""
    classes: list[int | float | str] = []
    """The sorted class labels, as written in the training file. Empty for regression."""
    positive: int | None = Field(None, ge=0, le=1)
    """The index of the positive class in `classes`, if the model outputs one probability."""
    threshold: float = Field(0.5, ge=0, le=1)
    centre: float = 0.5
    """The training mean or, for two classes, the positive fraction. Metrics are centred on it."""
    metric_baseline: Literal["offset", "mean"] = "mean"
    """The spec's `metric_baseline`."""
    quantile: float | None = Field(None, gt=0, lt=1, exclude_if=lambda quantile: quantile is None)
    """The quantile that a regression predicts instead of the mean, at which `pinball` scores it."""
    transform: Literal["log", "log1p"] | None = None
    log_smearing: float = 0.0
    """log(mean(exp(residual))): added on the log scale, it turns a median into a mean (Duan, 1983)."""
    low: float | None = None
    high: float | None = None
    residual_quantiles: list[float] = []
    """Held-out residuals on the fitted scale, at evenly spaced probabilities from 0 to 1."""
    dispersion: float = Field(1.0, ge=1, le=1e12)
    """For count intervals: the ratio of the observed variance to the family's variance."""

    @property
    def is_per_class(self) -> bool:
        """Whether the estimator outputs one probability per class."""
        return bool(self.classes) and self.positive is None

    def has_same_meaning(self, other_encoding: TargetEncoding) -> bool:
        """Return whether `other_encoding` has the same target, classes and positive class."""
        is_same_target = match_column(self.target, [other_encoding.target]) is not None
        return is_same_target and (self.classes, self.positive) == (
            other_encoding.classes,
            other_encoding.positive,
        )

    def to_fitted_scale(self, target: Floats) -> Floats:
        """Return `target` on the scale that the model is fitted on: after `transform`, if one is set."""
        fitted_values: Floats = TRANSFORMS[self.transform][0](target) if self.transform else target
        return fitted_values

    def to_original_scale(self, fitted_values: Floats) -> Floats:
        """Return `fitted_values` in the target's original units, by inverting `transform` if one is set.

        The values are first capped at `MAX_LOG_TARGET` to avoid overflow.
        """
        original_values: Floats = (
            TRANSFORMS[self.transform][1](np.minimum(fitted_values, MAX_LOG_TARGET))
            if self.transform
            else fitted_values
        )
        return original_values

    def compute_predictions(
        self, expected_values: Floats, log_smearing: Floats | float | None = None
    ) -> Floats:
        """Convert `expected_values` to the original scale and clip them. Probabilities are unchanged.

        `log_smearing` overrides the stored bias correction, which is added before inverting a log transform.
        """
        if self.transform:
            expected_values = self.to_original_scale(
                expected_values + (self.log_smearing if log_smearing is None else log_smearing)
            )
        return self.clip_values(expected_values)

    def get_overflow_threshold(self, max_mean: float = np.inf) -> float:
        """Return the estimator output, on the fitted scale, at and above which a prediction saturates.

        It is the smaller of `max_mean` (the inverse link's upper bound) and the overflow cap of `transform`.
        It is infinite if the upper bound `high` is set, because such a prediction is clipped to `high`.
        """
        if self.high is not None:
            return np.inf
        return min(max_mean, MAX_LOG_TARGET - self.log_smearing if self.transform else np.inf)

    def clip_values(self, values: Floats) -> Floats:
        """Clip `values` to [`low`, `high`]. A bound of None is ignored."""
        return values if self.low is None and self.high is None else np.clip(values, self.low, self.high)

    def compute_probabilities(self, expected_values: Floats) -> Floats:
        """Convert `expected_values` to probabilities of shape (..., rows, classes), ordered as `classes`."""
        if self.is_per_class:
            return expected_values
        probabilities, positive_index = (
            np.empty((*expected_values.shape, 2)),
            self.positive or 0,
        )  # np.stack is slow for one row
        probabilities[..., positive_index], probabilities[..., 1 - positive_index] = (
            expected_values,
            1 - expected_values,
        )
        return probabilities

    def predict_classes(self, expected_values: Floats, threshold: Floats | float | None = None) -> Integers:
        """Return the predicted index into `classes` for each row of the probabilities `expected_values`.

        With one probability per class, it is the most probable class. Otherwise it is the positive class
        where `expected_values` is at least `threshold` (default: the stored threshold).
        """
        if self.is_per_class:
            indices: Integers = expected_values.argmax(axis=-1)
            return indices
        return self.to_class_indices(expected_values >= (self.threshold if threshold is None else threshold))

    def to_class_indices(self, target: Floats | np.typing.NDArray[np.bool_]) -> Integers:
        """Convert an encoded `target` (see `encode_target`) to indices into `classes`."""
        class_codes = target.astype(np.intp)
        return 1 - class_codes if self.positive == 0 else class_codes


def encode_target(target: Column, target_encoding: TargetEncoding) -> Floats:
    """Return the column `target` as floats: its numbers, or its class indices in `target_encoding`.

    A binary target's positive class is always 1. A missing value or an unknown class is NaN.
    """
    if not target_encoding.classes:
        return target.to_floats()
    code_by_level = {format_level(label): float(index) for index, label in enumerate(target_encoding.classes)}
    if target_encoding.positive == 0:
        code_by_level = {name: 1 - code for name, code in code_by_level.items()}
    names, indices = (target.levels, target.values) if target.is_coded else factorize_values(target.values)
    codes: Floats = np.array([code_by_level.get(format_level(name), np.nan) for name in names] + [np.nan])[
        indices
    ]
    return codes

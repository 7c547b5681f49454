"""The baseline model: the training mean or class proportions, adjusted for any offset or exposure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.data.design_matrix import FoldIds, TrainingRows
from engine.data.shards import sum_shards
from engine.data.target import TargetEncoding
from engine.glm.family import Family
from engine.preprocessing.context import TrainingContext

# The meaning of `Baseline.constants`. proportions: class proportions. rate: the mean per unit of exposure.
# shift: the mean of target - offset on the fitted scale. smeared: a shift with the smearing correction.
# score: an intercept on the link scale. constant: the mean. quantile: a shift that is a quantile.
BaselineKind = Literal["proportions", "rate", "shift", "smeared", "score", "constant", "quantile"]
# Fits the intercept-only model to each training set, and returns shape (training sets, outputs).
FitNullIntercepts = Callable[[Sequence[FoldIds]], Floats]


@dataclass(frozen=True)
class Baseline:
    """An intercept-only model for each split, fitted to that split's training rows."""

    target_encoding: TargetEncoding
    kind: BaselineKind
    constants: Floats  # (splits,), or (splits, classes)
    family: Family | None = None  # used only when `kind` is "score"

    def predict(self, split_index: Integers | int, row_count: int, offset: Floats | None) -> Floats:
        """Return the intercept-only prediction for `row_count` rows, on the target's original scale.

        `split_index` selects the validation split whose constant is used: one for all rows, or one per row.
        `offset`, if not None, has each row's addition to the linear predictor.
        """
        predictions = self.constants[np.broadcast_to(split_index, row_count)]
        if self.kind in ("shift", "smeared", "quantile"):
            predictions = self.target_encoding.to_original_scale(
                predictions if offset is None else predictions + offset
            )
        elif self.family and offset is not None:
            predictions = self.family.compute_mean(predictions + offset)
        elif self.kind == "rate" and offset is not None:
            predictions = predictions * np.exp(offset)
        return self.target_encoding.clip_values(predictions)


def fit_baseline(
    context: TrainingContext, family: Family | None, fit_null_intercepts: FitNullIntercepts | None
) -> Baseline:
    """Fit the constant-prediction `Baseline` of `family` to the training rows of each split of `context`.

    The fit has a closed form, except for the kinds "score" and "quantile", which call `fit_null_intercepts`.
    """
    kind = _choose_baseline_kind(context, family)
    if kind in ("score", "quantile"):
        assert fit_null_intercepts
        intercepts = fit_null_intercepts([split.train for split in context.splits])
        return Baseline(context.target_encoding, kind, intercepts[:, 0], family)
    sums = sum_shards(
        context.target_rows,
        partial(
            _compute_fold_sums, context.target_encoding, family, kind, len(context.fold_assignment.fold_ids)
        ),
    )
    training_sums = np.array([sums[list(split.train)].sum(axis=0) for split in context.splits])
    constants = (
        training_sums / training_sums.sum(axis=1, keepdims=True)
        if kind == "proportions"
        else training_sums[:, 0] / training_sums[:, 1]
    )
    return Baseline(context.target_encoding, kind, np.log(constants) if kind == "smeared" else constants)


def _choose_baseline_kind(context: TrainingContext, family: Family | None) -> BaselineKind:
    """Return the `BaselineKind` that equals the intercept-only model for `context` and `family`.

    Against a different estimator of the constant, a model with uninformative features could score
    significantly better than the baseline.
    """
    has_offset = context.spec.offset or context.spec.exposure
    if context.target_encoding.is_per_class:
        return "proportions"
    if context.target_encoding.quantile:
        return "quantile"
    if context.is_smeared:
        return "smeared" if has_offset else "constant"
    if family is None or family.is_least_squares:
        return "shift"
    if not has_offset:
        return "constant"
    # A rate has a closed form where the variance is a power of the mean.
    return "rate" if family.link.name == "log" and family.name != "negative_binomial" else "score"


def _compute_fold_sums(
    target_encoding: TargetEncoding,
    family: Family | None,
    kind: BaselineKind,
    fold_count: int,
    training_rows: TrainingRows,
) -> Floats:
    """Sum `training_rows` by fold: class weights, shape (folds, classes), if `kind` is "proportions".

    Otherwise return the numerator and denominator of the baseline's constant, shape (folds, 2).
    """
    fold_ids = training_rows.fold_id.astype(np.intp)
    if kind == "proportions":
        class_count = len(target_encoding.classes)
        cell_indices = fold_ids * class_count + training_rows.target.astype(np.intp)
        return (
            np.bincount(cell_indices, training_rows.weights, fold_count * class_count)
            .reshape(fold_count, class_count)
            .astype(np.float64)
        )
    offset = np.zeros(1) if training_rows.offset is None else training_rows.offset
    weights = np.ones(len(fold_ids)) if training_rows.weights is None else training_rows.weights
    numerator = training_rows.target
    if kind in ("shift", "smeared"):
        numerator = target_encoding.to_fitted_scale(training_rows.target) - offset
        numerator = np.exp(numerator) if kind == "smeared" else numerator
    denominator = weights
    if family and kind == "rate":  # solves Σw(y − ce)e/V(e) = 0 for the rate c, where e is the exposure
        exposures = np.exp(offset)
        weights = weights * exposures / family.compute_variance(exposures)
        denominator = weights * exposures
    return np.stack(
        [
            np.bincount(fold_ids, weights * numerator, fold_count),
            np.bincount(fold_ids, denominator, fold_count),
        ],
        axis=1,
    )

"""Calibration of prediction intervals on out-of-fold residuals, for any model kind.

`plan_calibration` fits the residuals' scale on the scored sample. The evaluation's pass over the data then
calls `CalibrationPlan.collect_residuals` on each chunk, so that calibration needs no pass of its own.
`build_interval_model` takes the quantiles of the collected residuals, in ranges of the prediction.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from engine.core.arrays import Floats, Integers, count_codes
from engine.data.design_matrix import EncodedBlock, concatenate_field
from engine.estimators.fit_result import FitResult
from engine.features.inputs import Input
from engine.glm.family import Family
from engine.prediction.interval_model import (
    QUANTILE_LOG_ODDS,
    IntervalModel,
    ScaleInputs,
    ScaleTerm,
    clip_to_support,
    compute_scales,
)
from engine.preprocessing.context import TrainingContext
from engine.training.evaluation import NOT_HELD_OUT, map_folds_to_splits
from engine.training.residual_scale import assign_bins, fit_scale_terms
from engine.training.scored_sample import SAMPLE_ROWS, ScoredSample, draw_scored_sample

# Beyond this many held-out rows, a random subset of this size is collected, which bounds memory.
MAX_RESIDUALS = 250_000
_SAMPLING_SEED = 0x5CA1E  # unusual, so that the sample is independent of data generated from a common seed
_SCALE_ROWS_PER_LEVEL, _MAX_SCALE_ROWS, _MAX_SCALE_VALUES = 200, 20_000, 2_000_000
_MIN_ROWS_PER_BIN, _MAX_BINS = 125, 10
# Counts whose variance is within this ratio of the family's use the family's quantiles.
_MAX_DISPERSION_RATIO = 1.25
_QUANTILE_PROBABILITIES = 1 / (1 + np.exp(-QUANTILE_LOG_ODDS))
_UNSCALED_PROBABILITIES = np.linspace(0, 1, 201)


@dataclass(frozen=True)
class Residuals:
    """The held-out rows of one chunk. Each array has shape (rows,)."""

    expected: Floats
    normalized: Floats
    weights: Floats | None
    floor_expected: Floats  # `expected` of only the rows whose target equals the support's lower bound


@dataclass(frozen=True)
class CalibrationPlan:
    """The target's support and the fitted scale, which together normalise a residual."""

    family: Family | None
    low: float | None
    high: float | None
    is_integer: bool
    terms: Sequence[ScaleTerm]
    split_by_fold: Integers
    sampling_rate: float

    @np.errstate(all="ignore")
    def collect_residuals(self, block: EncodedBlock, expected_by_model: Floats) -> Residuals:
        """Return the residuals of the held-out rows of `block`, each divided by its predicted scale.

        `expected_by_model` has shape (1 + splits, rows): the final fit's predictions, then each split's. Rows
        are subsampled if `sampling_rate` is below 1.
        """
        row_count = block.design.row_count
        model_indices = (1 + self.split_by_fold).take(block.fold_id)
        expected_values = expected_by_model[model_indices, np.arange(row_count)]
        scaled_residuals = block.target - clip_to_support(expected_values, self.low, self.high)
        scaled_residuals /= compute_scales(
            self.family, self.terms, ScaleInputs(expected_values, block.weights, block.design)
        )
        is_used = (model_indices != 1 + NOT_HELD_OUT) & np.isfinite(scaled_residuals)
        if self.sampling_rate < 1:
            is_used &= np.random.default_rng(_SAMPLING_SEED).random(row_count) < self.sampling_rate
        row_indices = slice(None) if is_used.all() else np.flatnonzero(is_used)
        return Residuals(
            expected_values[row_indices],
            scaled_residuals[row_indices],
            None if block.weights is None else block.weights[row_indices],
            np.empty(0) if self.low is None else expected_values[is_used & (block.target <= self.low)],
        )


@np.errstate(all="ignore")
def plan_calibration(
    context: TrainingContext, fit_result: FitResult, sample: ScoredSample
) -> CalibrationPlan | None:
    """Fit a model of the residuals' scale to `sample`, and return it with the target's bounds.

    The result normalises the held-out residuals from which prediction intervals are calibrated.
    A larger sample of `fit_result` is drawn if the scale depends on a category with many levels. Return None
    for a classifier, without validation, with `intervals: unscaled`, or for counts whose variance matches the
    family's, since the family's quantiles are then exact.
    """
    if context.target_encoding.classes or not sample.is_held_out or context.spec.intervals == "unscaled":
        return None
    block, family, (lower_bound, upper_bound) = sample.block, fit_result.family, _infer_support(context)

    def compute_residuals(scored_sample: ScoredSample) -> tuple[ScaleInputs, Floats]:
        """Return the scale model's inputs for `scored_sample`, and its weighted Pearson residuals."""
        inputs = ScaleInputs(scored_sample.expected, scored_sample.block.weights, scored_sample.block.design)
        residuals = scored_sample.block.target - clip_to_support(
            scored_sample.expected, lower_bound, upper_bound
        )
        return inputs, residuals / compute_scales(family, (), inputs)

    inputs, residuals = compute_residuals(sample)
    is_integer = bool(family and family.is_count and not (block.target % 1).any())
    if is_integer and block.weights is None:
        dispersion = residuals @ residuals / len(residuals)
        if 1 / _MAX_DISPERSION_RATIO < dispersion < _MAX_DISPERSION_RATIO:
            return None
    split_by_fold = map_folds_to_splits(context)
    held_out_count = context.row_summary.row_count
    if held_out_count > MAX_RESIDUALS:
        fold_row_counts = count_codes(context.fold_assignment.fold_id, len(split_by_fold))
        held_out_count = int(fold_row_counts[split_by_fold != NOT_HELD_OUT].sum())
    terms = fit_scale_terms(inputs, residuals)
    if len(residuals) == SAMPLE_ROWS < (sample_size := _choose_sample_size(terms, sample)):
        terms = fit_scale_terms(*compute_residuals(draw_scored_sample(context, fit_result, sample_size)))
    return CalibrationPlan(
        family, lower_bound, upper_bound, is_integer, terms, split_by_fold, MAX_RESIDUALS / held_out_count
    )


@np.errstate(all="ignore")
def build_interval_model(
    context: TrainingContext, plan: CalibrationPlan, chunks: Sequence[Residuals]
) -> IntervalModel | None:
    """Build the prediction interval model from the normalised residuals in `chunks`.

    `plan` has the target's bounds and the fitted model of the residuals' scale.
    Rows are binned by predicted value and each bin has separate residual quantiles, which capture bias and
    skew. Return None with fewer than two residuals, or if a quantile is not finite.
    """
    expected_values, scaled_residuals, weights, floor_expected = (
        concatenate_field(chunks, field) for field in ("expected", "normalized", "weights", "floor_expected")
    )
    if len(expected_values) < 2:
        return None
    edges, medians = _compute_bin_edges_and_medians(expected_values)
    bin_ids = assign_bins(expected_values, edges)
    bin_row_counts = np.bincount(bin_ids)
    quantiles = _compute_bin_quantiles(
        scaled_residuals.take(np.argsort(bin_ids, kind="stable")), bin_row_counts
    )
    if not np.isfinite(quantiles).all():
        return None
    floor_fractions = (
        np.bincount(assign_bins(floor_expected, edges), minlength=len(bin_row_counts)) / bin_row_counts
    )
    return IntervalModel(
        low=plan.low,
        high=plan.high,
        is_integer=plan.is_integer,
        weights=_build_weight_input(context),
        default_weight=1.0 if weights is None else float(np.median(weights)),
        terms=list(plan.terms),
        predictions=medians,
        quantiles=quantiles.tolist(),
        floor_fractions=floor_fractions.tolist(),
    )


def compute_unscaled_quantiles(context: TrainingContext, sample: ScoredSample) -> list[float]:
    """Return evenly spaced quantiles of the residuals in `sample`, for a spec with `intervals: unscaled`.

    Return an empty list for other specs, for a classifier, without validation, or if a quantile is not
    finite.
    """
    if context.target_encoding.classes or not sample.is_held_out or context.spec.intervals != "unscaled":
        return []
    residuals = np.sort(sample.block.target - sample.expected)
    plotting_positions = np.arange(1, len(residuals) + 1) / (len(residuals) + 1)
    quantiles = np.interp(_UNSCALED_PROBABILITIES, plotting_positions, residuals)
    return quantiles.tolist() if np.isfinite(quantiles).all() else []


def _choose_sample_size(terms: Sequence[ScaleTerm], sample: ScoredSample) -> int:
    """Return the number of rows needed to fit a scale factor to each level of the categories in `terms`.

    It is capped by `_MAX_SCALE_ROWS`, and by `_MAX_SCALE_VALUES` divided by the values per row of `sample`.
    """
    level_count = max((len(term.factors) for term in terms if term.source == "coded"), default=0)
    values_per_row = len(sample.table.columns) + len(sample.block.design.dense)
    return min(_SCALE_ROWS_PER_LEVEL * level_count, _MAX_SCALE_ROWS, _MAX_SCALE_VALUES // values_per_row)


def _build_weight_input(context: TrainingContext) -> Input | None:
    """Return an `Input` for the `weights` column of `context.spec`, or None if it has no weights."""
    if not (name := context.spec.weights):
        return None
    column_info = context.schema.columns[name]
    return Input(name=name, type=column_info.type, spelling=column_info.value_format)


def _infer_support(context: TrainingContext) -> tuple[float | None, float | None]:
    """Return the lower and upper bounds of `context`'s target on the fitted scale; None if unbounded.

    The lower bound is 0 if no training target is negative. The upper bound is 1 if all are within [0, 1], and
    0 if all are negative or zero.
    """
    minimum, maximum = context.row_summary.target.minimum, context.row_summary.target.maximum
    assert minimum is not None
    assert maximum is not None
    is_fraction = minimum >= 0 and maximum <= 1
    support = [0 if minimum >= 0 else np.nan, 1 if is_fraction else 0 if maximum <= 0 else np.nan]
    lower_bound, upper_bound = context.target_encoding.to_fitted_scale(np.array(support, np.float64)).tolist()
    return (
        lower_bound if math.isfinite(lower_bound) else None,
        upper_bound if math.isfinite(upper_bound) else None,
    )


def _compute_bin_edges_and_medians(expected_values: Floats) -> tuple[Floats, list[float]]:
    """Divide `expected_values` into bins of about equal size. Return the inner edges and medians.

    A bin includes its upper edge, so tied predictions are in the same bin.
    """
    bin_count = min(max(len(expected_values) // _MIN_ROWS_PER_BIN, 1), _MAX_BINS)
    sorted_values = np.sort(
        expected_values[:: 1 + len(expected_values) // 10_000]
    )  # enough values to estimate an edge
    rows_per_bin, start_index = len(sorted_values) // bin_count, 0
    edges: list[float] = []
    medians: list[float] = []
    while True:
        end_index = int(sorted_values.searchsorted(sorted_values[start_index + rows_per_bin - 1], "right"))
        if len(sorted_values) - end_index < rows_per_bin:
            return np.array(edges), [*medians, sorted_values.item((start_index + len(sorted_values)) // 2)]
        edges.append(sorted_values.item(end_index - 1))
        medians.append(sorted_values.item((start_index + end_index) // 2))
        start_index = end_index


def _compute_bin_quantiles(residuals: Floats, row_counts: Integers) -> Floats:
    """Return each bin's residual quantiles at `QUANTILE_LOG_ODDS`, shape (bins, probabilities).

    `residuals` is ordered by bin, with `row_counts[i]` rows in bin i; each bin is sorted in place. The k-th
    smallest of n has the probability k/(n + 1), so that a new residual falls between two quantiles with the
    nominal probability. That resolves log odds up to ±log(n); beyond them, the tails are extrapolated as
    exponential.
    """
    end_indices = np.cumsum(row_counts)
    for start_index, end_index in pairwise([0, *end_indices.tolist()]):
        residuals[start_index:end_index].sort()
    bin_row_counts = row_counts[:, None]
    ranks = np.minimum(np.maximum(_QUANTILE_PROBABILITIES * (bin_row_counts + 1), 1), bin_row_counts)
    global_ranks = ranks + (end_indices[:, None] - bin_row_counts)
    quantiles = np.interp(global_ranks, np.arange(1.0, len(residuals) + 1), residuals)
    extension = np.maximum(np.abs(QUANTILE_LOG_ODDS) / np.log(bin_row_counts) - 1, 0)
    quantiles += extension * (quantiles - quantiles[:, len(QUANTILE_LOG_ODDS) // 2, None])
    return np.maximum.accumulate(quantiles, axis=1)  # rounding may have reversed two equal values

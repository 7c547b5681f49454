"""A small model of the residuals' magnitude: a product of one-variable factors, chosen by forward selection.

It is fitted to √|residual|, which is nearly normal even if the residuals have heavy tails.
"""

import math
from dataclasses import dataclass

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.prediction.interval_model import ScaleInputs, ScaleSource, ScaleTerm

_MAX_TERMS_PER_STAGE = 4
_ROWS_PER_BIN, _MIN_BINS, _MAX_BINS = 100, 3, 8
# A variable enters if its test statistic is this many standard deviations above the null hypothesis's mean.
_MIN_Z_SCORE = 3.0
_MIN_FACTOR, _MAX_FACTOR = 1e-3, 1e3


@dataclass(frozen=True)
class _Candidate:
    """A fitted term, with the between-bin χ² statistic in excess of its degrees of freedom."""

    term: ScaleTerm
    gain: float


def fit_scale_terms(inputs: ScaleInputs, residuals: Floats) -> list[ScaleTerm]:
    """Fit a multiplicative model of the magnitude of `residuals`, shape (rows,), and return its terms.

    Variables of `inputs` are added by forward selection in three stages: the weight, then the prediction and
    the categories, then the dense terms. Within a stage, variables are refitted in descending order of their
    test statistic, so a proxy for a stronger variable is excluded.
    """
    magnitudes = np.sqrt(np.abs(residuals))
    terms: list[ScaleTerm] = []

    def add_terms(variables: list[tuple[ScaleSource, int]]) -> None:
        """Append a term to `terms` for each significant one of `variables`, which are (source, index) pairs.

        `magnitudes` is divided by the effect of each appended term.
        """
        nonlocal magnitudes
        candidates = filter(None, (_fit_candidate(inputs, *variable, magnitudes) for variable in variables))
        for ranked_candidate in sorted(candidates, key=lambda candidate: -candidate.gain)[
            :_MAX_TERMS_PER_STAGE
        ]:
            if candidate := _fit_candidate(
                inputs, ranked_candidate.term.source, ranked_candidate.term.index, magnitudes
            ):
                terms.append(candidate.term)
                magnitudes = magnitudes / np.sqrt(candidate.term.compute_factors(inputs))

    if inputs.weights is not None:  # corrects 1/√weight where the weights are not precisions
        add_terms([("weight", 0)])
    coded_indices = [index for index, group in enumerate(inputs.design.coded) if group.values is None]
    add_terms([("prediction", 0), *(("coded", index) for index in coded_indices)])
    add_terms([("dense", index) for index in _screen_dense_terms(inputs, magnitudes)])
    return terms


def _screen_dense_terms(inputs: ScaleInputs, magnitudes: Floats) -> list[int]:
    """Return the indices of the dense terms x for which x or |x − mean| correlates most with `magnitudes`.

    Only significant correlations are included, up to `_MAX_TERMS_PER_STAGE`, strongest first.
    """
    if not inputs.design.dense:
        return []
    row_count = len(magnitudes)
    terms = np.concatenate(inputs.design.dense).reshape(-1, row_count)
    uniform_weights, centred_magnitudes = (
        np.full(row_count, 1 / row_count),
        magnitudes - magnitudes.sum() / row_count,
    )
    means = terms @ uniform_weights
    for index in np.flatnonzero(np.isnan(means)):  # an ordinal coding preserves missing values
        is_missing = np.isnan(terms[index])
        means[index] = terms[index, is_missing] = np.nansum(terms[index]) / np.count_nonzero(~is_missing)
    terms -= means[:, None]
    sums_of_squares = np.vecdot(terms, terms)
    linear_statistics = (terms @ centred_magnitudes) ** 2 / sums_of_squares
    np.abs(terms, out=terms)
    # The factor makes the denominator positive for a term with two equally frequent values.
    absolute_statistics = (terms @ centred_magnitudes) ** 2 / (
        1.001 * sums_of_squares - row_count * (terms @ uniform_weights) ** 2
    )
    squared_z_scores = np.fmax(linear_statistics, absolute_statistics) * (
        row_count / (centred_magnitudes @ centred_magnitudes)
    )
    indices = np.argsort(-squared_z_scores)[:_MAX_TERMS_PER_STAGE]
    return [index for index in indices.tolist() if squared_z_scores[index] > _MIN_Z_SCORE**2]


def _fit_candidate(
    inputs: ScaleInputs, source: ScaleSource, index: int, magnitudes: Floats
) -> _Candidate | None:
    """Fit a scale factor to `magnitudes` for each bin or level of one variable of `inputs`.

    `source` is the variable's kind and `index` its index within that kind. Return None if the factors don't
    differ significantly.
    """
    values = inputs.get_values(source, index)
    if source == "coded":
        slot_count = inputs.design.coded[index].width + 2  # see `ScaleTerm.factors`
        bin_ids = values % slot_count
        bin_row_counts = np.bincount(bin_ids, minlength=slot_count)
    else:
        if (is_missing := np.isnan(values)).any():
            values, magnitudes = values[~is_missing], magnitudes[~is_missing]
        if not len(values):
            return None
        bin_ids = assign_bins(values, _compute_bin_edges(values)).astype(np.intp)
        bin_row_counts = np.bincount(bin_ids)
    if not (factors_and_gain := _estimate_scale_factors(bin_ids, bin_row_counts, magnitudes)):
        return None
    factors, gain = factors_and_gain
    if source == "coded":
        factors[-2] = factors.max()  # an unseen level
        return _Candidate(ScaleTerm(source=source, index=index, factors=factors.tolist()), gain)
    is_used = bin_row_counts > 0
    knots = np.sort(np.bincount(bin_ids, values / bin_row_counts[bin_ids])[is_used])
    term = ScaleTerm(source=source, index=index, knots=knots.tolist(), factors=factors[is_used].tolist())
    return _Candidate(term, gain)


def _compute_bin_edges(values: Floats) -> Floats:
    """Return the inner edges of quantile bins of `values`. Tail bins, where scales vary most, are smaller."""
    bin_count = min(max(len(values) // _ROWS_PER_BIN, _MIN_BINS), _MAX_BINS)
    ranks = [int(len(values) * (1 - math.cos(math.pi * k / bin_count)) / 2) for k in range(1, bin_count)]
    return np.sort(values).take(ranks)


def assign_bins(values: Floats, edges: Floats) -> Integers:
    """Return the bin index of each of `values`: the number of `edges` below it.

    For few edges, this is faster than a binary search.
    """
    bin_ids: Integers = (values > edges[:, None]).view(np.uint8).sum(axis=0, dtype=np.uint8)
    return bin_ids


def _estimate_scale_factors(
    bin_ids: Integers, bin_row_counts: Integers, magnitudes: Floats
) -> tuple[Floats, float] | None:
    """Return each bin's scale factor, and the between-bin χ² statistic minus its degrees of freedom.

    This is a one-way random-effects analysis of variance of `magnitudes` by `bin_ids`, so the factor of a bin
    with few rows is shrunk toward 1. Return None if the bin means don't differ significantly.
    """
    row_count, degrees_of_freedom = len(magnitudes), np.count_nonzero(bin_row_counts) - 1
    if degrees_of_freedom < 1 or row_count < 2 * (degrees_of_freedom + 1):
        return None
    deviations = magnitudes * (row_count / magnitudes.sum()) - 1
    sums = np.bincount(bin_ids, deviations, len(bin_row_counts))
    between_sum_of_squares = sums @ (sums / np.maximum(bin_row_counts, 1))
    within_variance = max(
        float(deviations @ deviations - between_sum_of_squares) / (row_count - degrees_of_freedom - 1), 1e-12
    )
    gain = between_sum_of_squares / within_variance - degrees_of_freedom
    if not gain > _MIN_Z_SCORE * math.sqrt(2 * degrees_of_freedom):
        return None
    # The within-bin variance over the between-bin variance, by the method of moments.
    prior_row_count = (row_count - bin_row_counts @ bin_row_counts / row_count) / gain
    factors = np.clip((1 + sums / (bin_row_counts + prior_row_count)) ** 2, _MIN_FACTOR, _MAX_FACTOR)
    return factors, float(gain)

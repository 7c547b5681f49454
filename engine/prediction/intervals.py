"""Prediction intervals, from held-out residuals or from a fitted count distribution."""

import numpy as np

from engine.core.arrays import Floats
from engine.data.design_matrix import CodedTerms, DesignMatrix
from engine.data.table import Table
from engine.data.target import TargetEncoding
from engine.features.encoder import Encoder, VariableValues
from engine.features.input_checks import RowIssue, build_row_issues
from engine.glm.family import Family
from engine.prediction.interval_model import IntervalModel, ScaleInputs

_MAX_DISPERSION = 1e12


def read_weights(model: IntervalModel | None, table: Table) -> tuple[Floats | None, list[RowIssue]]:
    """Return the weights of the rows of `table` (None if `model` has none), and errors for negative ones.

    A weight that is absent, missing or 0 is replaced by `model.default_weight`.
    """
    if model is None or model.weights is None:
        return None, []
    name = model.weights.name
    if name not in table.columns:
        return np.full(table.row_count, model.default_weight), []
    weights = table[name].to_floats()
    detail = "The weight must be 0 or more. Omit it to use the training median."
    errors = build_row_issues("invalid_weights", name, weights < 0, detail)
    return np.where(weights > 0, weights, model.default_weight), errors


def build_scale_inputs(
    model: IntervalModel,
    encoder: Encoder,
    variable_values: VariableValues,
    expected_values: Floats,
    weights: Floats | None,
) -> ScaleInputs:
    """Return the predictions `expected_values`, `weights` and design matrix that scale `model`'s intervals.

    `encoder` encodes `variable_values` only if `model` reads them. An unseen level gets a separate code.
    """
    if not model.uses_design:
        return ScaleInputs(expected_values, weights, DesignMatrix(len(expected_values), ()))
    design = encoder.encode_variables(variable_values, len(expected_values))
    coded_groups = list(design.coded)
    for index in (term.index for term in model.terms if term.source == "coded"):
        codes, term_count = coded_groups[index].codes, coded_groups[index].width
        for category_index in encoder.groups[index].category_indices:
            is_unseen = variable_values.level_indices[category_index] == len(
                encoder.categories[category_index].levels
            )
            codes = np.where(is_unseen, term_count, codes)
        coded_groups[index] = CodedTerms(codes, term_count)
    return ScaleInputs(expected_values, weights, DesignMatrix(design.row_count, design.dense, coded_groups))


def compute_residual_intervals(
    target_encoding: TargetEncoding, family: Family | None, expected_values: Floats, level: float
) -> Floats:
    """Return unscaled central intervals of coverage `level` on the original scale, shape (rows, 2).

    Add the held-out residual quantiles to `expected_values`. A non-Gaussian `family` clips them to its range.
    """
    quantiles = target_encoding.residual_quantiles
    residual_bounds = np.interp(
        [(1 - level) / 2, (1 + level) / 2], np.linspace(0, 1, len(quantiles)), quantiles
    )
    bounds = target_encoding.to_original_scale(expected_values[:, None] + residual_bounds)
    return np.clip(bounds, *family.mean_range) if family and family.name != "gaussian" else bounds


def compute_count_intervals(mean: Floats, variance: Floats, level: float) -> Floats:
    """Return central Poisson intervals of coverage `level`, shape (rows, 2).

    Use the negative binomial where `variance` exceeds `mean`. Both quantiles are found by bisection, starting
    from the bounds of Chebyshev's inequality.
    """
    from scipy.special import betainc, pdtr

    is_overdispersed = variance > mean * (1 + 1e-9)
    shape_parameter, success_probability = (
        mean**2 / np.where(is_overdispersed, variance - mean, 1),
        mean / variance,
    )

    def compute_cdf(event_counts: Floats) -> Floats:
        """Return P(Y <= `event_counts`) under each row's Poisson or negative binomial distribution."""
        probabilities = np.empty_like(event_counts)
        betainc(
            shape_parameter, event_counts + 1, success_probability, out=probabilities, where=is_overdispersed
        )
        pdtr(event_counts, mean, out=probabilities, where=~is_overdispersed)
        return probabilities

    tail_probability = max((1 - level) / 2, 1e-16)
    quantile_levels = np.array([[tail_probability], [1 - tail_probability]])
    chebyshev_radius = np.sqrt(variance / tail_probability)
    lower_bounds = np.tile(np.maximum(np.floor(mean - chebyshev_radius), 0) - 1, (2, 1))
    upper_bounds = np.tile(np.ceil(mean + chebyshev_radius), (2, 1))
    max_width = np.max(upper_bounds - lower_bounds, initial=1, where=np.isfinite(upper_bounds))
    for _ in range(int(np.log2(max_width)) + 1):
        midpoints = np.ceil((lower_bounds + upper_bounds) / 2)
        is_upper_bound = compute_cdf(midpoints) >= quantile_levels
        lower_bounds, upper_bounds = (
            np.where(is_upper_bound, lower_bounds, midpoints),
            np.where(is_upper_bound, midpoints, upper_bounds),
        )
    return upper_bounds.T


def estimate_count_dispersion(family: Family | None, target: Floats, mean: Floats) -> float:
    """Estimate the dispersion as the mean of (`target` - `mean`)² / V(`mean`), the squared Pearson residual.

    V is the variance function of `family`. The result is clipped to [1, `_MAX_DISPERSION`], and is 1 unless
    `family` is a count distribution.
    """
    if family is None or not family.is_count:
        return 1.0
    with np.errstate(all="ignore"):
        dispersion = np.mean((target - mean) ** 2 / family.compute_variance(mean))
    return float(np.fmin(np.fmax(dispersion, 1), _MAX_DISPERSION))

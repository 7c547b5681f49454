"""`IntervalModel`, the model file's section for normalised conformal intervals.

A row's residual is divided by its scale: the family's standard deviation, over the square root of the row's
weight, times the factor of each `ScaleTerm`. An interval is the prediction plus the scale times two quantiles
of the normalised held-out residuals. All values are on the fitted scale (see `TargetEncoding`).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from engine.core.arrays import Floats
from engine.core.base_schema import Document
from engine.data.design_matrix import DesignMatrix
from engine.features.inputs import Input
from engine.glm.family import Family
from engine.glm.links import MIN_POSITIVE

# The log odds of the probabilities at which quantiles are stored. On this axis a tail is almost linear.
QUANTILE_LOG_ODDS = np.linspace(-12, 12, 49)

ScaleSource = Literal["prediction", "weight", "dense", "coded"]


@dataclass(frozen=True)
class ScaleInputs:
    """The inputs of `compute_scales` for a batch of rows. Each array has shape (rows,)."""

    expected: Floats
    weights: Floats | None
    design: DesignMatrix

    def get_values(self, source: ScaleSource, index: int) -> NDArray[Any]:
        """Return each row's prediction, weight, dense term value or categorical code, as `source` selects.

        `index` is the index of the dense term or coded group in `self.design`.
        """
        if source == "dense":
            return self.design.dense[index]
        if source == "coded":
            return self.design.coded[index].codes
        values = self.expected if source == "prediction" else self.weights
        assert values is not None
        return values


class ScaleTerm(Document):
    """A factor of the scale, as a function of one variable."""

    source: ScaleSource
    index: int = Field(0, ge=0)
    """The index of the encoder's dense term or coded group."""
    knots: list[float] = []
    """For a number: ascending values. The factor is linear between them, and constant beyond them."""
    factors: list[Annotated[float, Field(ge=1e-6, le=1e6)]] = Field(min_length=1)
    """One for each knot. For a coded group: one for each term, then an unseen level's, then no term's."""

    @model_validator(mode="after")
    def _validate_knots(self) -> Self:
        """Raise `ValueError` unless `knots` ascend and are one per factor, or are empty for a coded group."""
        expected_count = 0 if self.source == "coded" else len(self.factors)
        if len(self.knots) != expected_count or not _is_ascending(self.knots):
            raise ValueError(f"`knots` must be {expected_count} values in ascending order")
        return self

    def compute_factors(self, inputs: ScaleInputs) -> Floats:
        """Return this term's multiplier of the residual scale for each row of `inputs`, shape (rows,).

        It is 1 for a missing number.
        """
        values = inputs.get_values(self.source, self.index)
        if self.source == "coded":
            return self._factor_array.take(values)  # NO_TERM is -1
        return np.where(np.isnan(values), 1.0, np.interp(values, self.knots, self._factor_array))

    @cached_property
    def _factor_array(self) -> Floats:
        """The residual scale's multipliers `factors`, as an array."""
        return np.array(self.factors)


class IntervalModel(Document):
    """The scale of a row's residual, and the distribution of the normalised residuals."""

    low: float | None = None
    high: float | None = None
    """The target's support; null where it is unbounded."""
    is_integer: bool = False
    """Whether bounds are rounded, because the target is a count."""
    weights: Input | None = None
    """The weight column, an optional input."""
    default_weight: float = Field(1.0, gt=0)
    terms: list[ScaleTerm] = Field([], max_length=100)
    predictions: list[float] = Field(min_length=1, max_length=100)
    """The median of each bin of the prediction. Quantiles are interpolated linearly between them."""
    quantiles: list[list[float]]
    """For each bin: the normalised residuals at probabilities whose log odds go evenly from -12 to 12."""
    floor_fractions: list[float]
    """For each bin: the fraction of its rows whose target equals `low`."""

    @model_validator(mode="after")
    def _validate_bins(self) -> Self:
        """Reject a support, bins or quantiles that are out of order, or whose lengths differ."""
        if self.low is not None and self.high is not None and self.low > self.high:
            raise ValueError(f"`low` ({self.low}) is greater than `high` ({self.high})")
        if not _is_ascending(self.predictions):
            raise ValueError("`predictions` must be in ascending order")
        if not len(self.predictions) == len(self.quantiles) == len(self.floor_fractions):
            raise ValueError("`predictions`, `quantiles` and `floor_fractions` must have the same length")
        if not all(len(row) == len(QUANTILE_LOG_ODDS) and _is_ascending(row) for row in self.quantiles):
            raise ValueError(
                f"each of `quantiles` must be {len(QUANTILE_LOG_ODDS)} values in ascending order"
            )
        return self

    @property
    def uses_design(self) -> bool:
        """Whether any factor of the residual scale depends on a term of the design matrix."""
        return any(term.source in ("dense", "coded") for term in self.terms)

    def compute_bounds(self, family: Family | None, inputs: ScaleInputs, level: float) -> Floats:
        """Return the intervals of coverage `level` for the rows of `inputs`, shape (rows, 2).

        They are on the fitted scale, and clipped to the target's support. The variance function of `family`,
        if it is not None, scales their width.
        """
        predictions, quantiles = self._interpolate_bin_quantiles(level)
        expected_values = inputs.expected
        residuals = np.array(
            [np.interp(expected_values, predictions, bin_quantiles) for bin_quantiles in quantiles]
        )
        scales = compute_scales(family, self.terms, inputs)
        bounds = clip_to_support(expected_values, self.low, self.high) + scales * residuals
        return clip_to_support(np.rint(bounds) if self.is_integer else bounds, self.low, self.high).T

    def _interpolate_bin_quantiles(self, level: float) -> tuple[Floats, Floats]:
        """Return each bin's prediction, and its lower and upper residual quantiles, shape (2, bins).

        The quantiles have the coverage probability `level`, with equal tails. If more than (1 − `level`) / 2
        of a bin's targets equal the support's lower bound, no row can be below the interval, so the upper
        tail has the probability 1 − `level`.
        """
        predictions, floor_fractions, quantile_table = self._bin_arrays
        central_log_odds = math.log1p(level) - math.log1p(-level)
        one_sided_log_odds = math.log(level) - math.log1p(-level)
        log_odds = [-central_log_odds, central_log_odds, -math.inf, one_sided_log_odds]
        positions = np.interp(log_odds, QUANTILE_LOG_ODDS, np.arange(len(quantile_table)))
        indices = np.minimum(positions.astype(np.intp), len(quantile_table) - 2)
        quantiles = quantile_table[indices] + (positions - indices)[:, None] * (
            quantile_table[indices + 1] - quantile_table[indices]
        )
        return predictions, np.where(floor_fractions > (1 - level) / 2, quantiles[2:], quantiles[:2])

    @cached_property
    def _bin_arrays(self) -> tuple[Floats, Floats, Floats]:
        """Arrays of each bin's median prediction, fraction of targets at `low`, and residual quantiles.

        The quantiles have shape (probabilities, bins).
        """
        return np.array(self.predictions), np.array(self.floor_fractions), np.array(self.quantiles).T


def compute_scales(family: Family | None, terms: Sequence[ScaleTerm], inputs: ScaleInputs) -> Floats:
    """Return each row's residual scale: √(V(μ) / weight), times the factor of each of `terms`.

    V is the variance function of `family`, or 1 if it is None, and μ is `inputs.expected`.
    """
    variances = family.compute_variance(inputs.expected) if family else np.ones(len(inputs.expected))
    if inputs.weights is not None:
        variances = variances / inputs.weights
    scales: Floats = np.sqrt(np.maximum(variances, MIN_POSITIVE))
    for term in terms:
        scales *= term.compute_factors(inputs)
    return scales


def clip_to_support(values: Floats, lower_bound: float | None, upper_bound: float | None) -> Floats:
    """Clip `values` to [`lower_bound`, `upper_bound`]. A bound of None is ignored."""
    values = values if lower_bound is None else np.maximum(values, lower_bound)
    return values if upper_bound is None else np.minimum(values, upper_bound)


def _is_ascending(values: list[float]) -> bool:
    """Return whether no element of `values` is less than the one before it."""
    return values == sorted(values)

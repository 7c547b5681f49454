"""The interface of a family: its loss, derivatives, deviance, variance and log-likelihood.

Scores (linear predictors η) and means have shape (..., rows), or (..., rows, classes) for the multinomial,
whose `y` is the class index. Binary targets are 0 and 1.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from engine.core.arrays import Floats
from engine.core.errors import EngineError
from engine.glm import losses
from engine.glm.links import MIN_POSITIVE, ArrayOrScalar, Link
from engine.glm.losses import LossFunctions, RowFunction
from engine.glm.residual_histogram import ResidualHistogram


@dataclass(frozen=True)
class LikelihoodTotals:
    """Sums over the rows that `Family.compute_log_likelihood` needs."""

    row_count: int
    total_weight: float
    deviance: float
    saturated_log_likelihood: float  # Σ `Family.compute_saturated_log_likelihood`


@dataclass(frozen=True)
class Family:
    """A target distribution with its link. `parameter` is its variance power, its α or its quantile."""

    link: Link
    parameter: float = 0.0

    name: ClassVar[str]
    losses_by_link: ClassVar[Mapping[str, LossFunctions]]  # the first link is the default
    parameter_name: ClassVar[str | None] = None  # the spec's name for `parameter`, if the user sets it
    estimation_range: ClassVar[tuple[float, float]]  # of an estimated `parameter`
    mean_range: ClassVar[tuple[float, float]] = (0.0, math.inf)
    is_classification: ClassVar[bool] = False
    is_proportion: ClassVar[bool] = False
    has_score_per_class: ClassVar[bool] = False
    is_count: ClassVar[bool] = False
    has_estimated_dispersion: ClassVar[bool] = False  # otherwise the dispersion is fixed at 1

    @property
    def loss_functions(self) -> LossFunctions:
        """The loss and its derivatives for this family and link."""
        return self.losses_by_link[self.link.name]

    @property
    def is_least_squares(self) -> bool:
        """Whether the loss is squared error: the Gaussian family with the identity link."""
        return self.loss_functions is losses.SQUARED_ERROR

    @property
    def row_gradient_function(self) -> RowFunction:
        """The per-row loss gradient, as a module-level function that Numba can compile."""
        return self.loss_functions.gradient

    @property
    def quantile(self) -> float | None:
        """The quantile of the target that the model predicts, or None if it predicts the mean."""
        return self.parameter if self.parameter_name == "quantile" else None

    @property
    def penalty_unit(self) -> float:
        """The factor that makes a ridge λ independent of the target's units; 1 unless overridden."""
        return 1.0

    def replace_parameter(self, parameter: float) -> Family:
        """Return a new family of this type and link, with `parameter` as its `power` or `alpha`."""
        return type(self)(self.link, parameter)

    def compute_mean(self, scores: Floats) -> Floats:
        """Return the mean μ by applying the inverse link to `scores`."""
        mean: Floats = self.link.inverse(scores)
        return mean

    def compute_loss(self, y: Floats, scores: Floats) -> Floats:
        """Return the loss (half the unit deviance) of each target `y` at its linear predictor `scores`.

        The loss is large but finite outside the link's domain.
        """
        value_function = self.loss_functions.value
        loss: Floats = (
            value_function(y, scores, self.parameter)
            if value_function
            else self.compute_deviance(y, self.compute_mean(scores)) / 2
        )
        return loss

    def compute_gradient(self, y: Floats, scores: Floats) -> Floats:
        """Return the derivative of each row's loss with respect to `scores`."""
        gradient: Floats = self.loss_functions.gradient(y, scores, self.parameter)
        return gradient

    def compute_loss_and_gradient(self, y: Floats, scores: Floats) -> tuple[Floats, Floats]:
        """Return the loss of each target `y` at `scores`, and its derivative with respect to `scores`.

        Use the loss's fused implementation if it has one.
        """
        if self.loss_functions.value_and_gradient:
            return self.loss_functions.value_and_gradient(y, scores, self.parameter)
        return self.compute_loss(y, scores), self.compute_gradient(y, scores)

    def estimate_gradient_stds(self, gradients: Floats) -> Floats:
        """Return a per-row estimate of the loss gradient's standard deviation, up to its sign.

        The default estimate is the observed `gradients`. A family with a known value overrides it.
        """
        return gradients

    def compute_observed_information(self, y: Floats, scores: Floats) -> Floats:
        """Return the second derivative of each row's loss with respect to `scores`."""
        information: Floats = self.loss_functions.curvature(y, scores, self.parameter)
        return information

    def compute_fisher_information(self, scores: Floats) -> Floats:
        """Return the expected second derivative of each row's loss with respect to `scores`."""
        information: Floats = self.loss_functions.curvature(self.compute_mean(scores), scores, self.parameter)
        return information

    def compute_curvature(self, y: Floats, scores: Floats) -> Floats:
        """Return the second derivative of each row's loss, for the targets `y` at `scores`.

        It is the observed information if the loss is convex, and otherwise the Fisher information.
        """
        return (
            self.compute_observed_information(y, scores)
            if self.loss_functions.is_convex
            else self.compute_fisher_information(scores)
        )

    def make_hessian_product(self, y: Floats, scores: Floats, weights: Floats) -> Callable[[Floats], Floats]:
        """Return a function that multiplies a direction in score space by the weighted curvature.

        The curvature is the loss's second derivative for the targets `y` at `scores`, times the row
        `weights`.
        """
        return partial(np.multiply, self.compute_curvature(y, scores) * weights)

    def compute_deviance(self, y: ArrayOrScalar, mean: ArrayOrScalar) -> ArrayOrScalar:
        """Return the unit deviance d(y, μ) of each row."""
        raise NotImplementedError

    def compute_variance(self, mean: ArrayOrScalar) -> ArrayOrScalar:
        """Return the variance function V(μ): the variance of the target at dispersion 1."""
        raise NotImplementedError

    def compute_squared_pearson_residuals(self, y: Floats, mean: Floats) -> Floats:
        """Return each row's (`y` − `mean`)², divided by the variance function at `mean`."""
        squared_residuals: Floats = (y - mean) ** 2 / np.maximum(self.compute_variance(mean), MIN_POSITIVE)
        return squared_residuals

    def compute_separation_signs(self, y: Floats) -> Floats:
        """Return the direction (±1) in which each row's score can diverge while its loss decreases, or 0.

        By default it is −1 where the target `y` ≤ 0, and 0 (none) elsewhere.
        """
        return -(y <= 0).astype(np.float64)

    def compute_saturated_log_likelihood(self, y: Floats, weights: Floats) -> Floats:
        """Return each row's log-likelihood term that is independent of coefficients and dispersion.

        The default is 0 for any targets `y` and row `weights`.
        """
        return np.zeros_like(y)

    def compute_saturated_log_density(self, y: Floats, precisions: Floats) -> Floats:
        """Return each row's log density at a mean of `y`. `precisions` are the weights / the dispersion.

        It is defined only for families whose `power` or `alpha` can be estimated.
        """
        return self.compute_saturated_log_likelihood(y, precisions)

    def compute_log_likelihood(self, totals: LikelihoodTotals) -> float | None:
        """Return the log-likelihood of a fit from its `totals`, or None if it is undefined."""
        return totals.saturated_log_likelihood - totals.deviance / 2

    def validate_target_range(self, minimum: float, maximum: float, column: str) -> None:
        """Raise `target_out_of_range` if the family can't model a target in [`minimum`, `maximum`].

        By default, the target `column` must be non-negative and not all zeros.
        """
        if minimum < 0:
            self._raise_target_out_of_range(column, f"contains {minimum:g}", "values of 0 or more")
        if maximum <= 0:
            self._raise_target_out_of_range(column, "is all zeros", "some values above 0")

    def _raise_target_out_of_range(self, column: str, violation: str, requirement: str) -> None:
        """Raise `target_out_of_range`, naming the target `column`, its `violation` and the `requirement`."""
        raise EngineError(
            "target_out_of_range",
            f"The target `{column}` {violation}, but the {self.name} family with the {self.link.name} link "
            f"requires {requirement}. Choose another `family`, or exclude rows with `filter`.",
        )


class NonsmoothFamily(Family):
    """A family whose loss has no derivative at a zero residual, so that it is fitted in a smoothed form."""

    def smooth_loss(self, bandwidth: float) -> Family:
        """Return this family with its loss smoothed at `bandwidth`, in the target's units."""
        raise NotImplementedError

    def smooth_for_residuals(self, histogram: ResidualHistogram, interpolated_count: int = 0) -> Family:
        """Return this family with its loss smoothed at a bandwidth that causes negligible bias.

        The bandwidth is chosen from `histogram`, the absolute residuals of a fit, without the
        `interpolated_count` smallest, which the fit interpolates.
        """
        raise NotImplementedError

    def smooth_for_inference(self, histogram: ResidualHistogram, interpolated_count: int) -> Family | None:
        """Return this family with its loss smoothed so that its Hessian estimates the expected Hessian.

        Return None if the expected Hessian is infinite. `histogram` has the absolute residuals of the fit, of
        which the `interpolated_count` smallest are omitted.
        """
        raise NotImplementedError

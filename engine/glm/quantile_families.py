"""The quantile family, whose loss is the pinball loss, and its smoothed approximation."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from engine.core.arrays import Floats
from engine.glm import losses
from engine.glm.family import LikelihoodTotals, NonsmoothFamily
from engine.glm.links import ArrayOrScalar
from engine.glm.residual_histogram import ResidualHistogram

# A fixed smoothing spans this fraction of the rows in the smaller tail of the quantile.
_SMOOTHED_TAIL_FRACTION = 0.5
# The minimum radius of those rows, as a fraction of that of 95% of the rows. It applies if many targets tie.
_MIN_RADIUS_FRACTION = 0.005
# If 5% of the residuals are within this fraction of the radius of 95%, they are ties, which have no density.
_MAX_TIE_RADIUS_FRACTION = 1e-5
# The mean IRLS weight over the density at the quantile, for Gaussian residuals under a fixed smoothing.
_IRLS_DENSITY_RATIO = 2.5


class Quantile(NonsmoothFamily):
    """The pinball loss, whose minimiser is the target's quantile at the probability `parameter`."""

    name = "quantile"
    losses_by_link = {"identity": losses.PINBALL}
    parameter_name = "quantile"
    mean_range = (-math.inf, math.inf)
    has_estimated_dispersion = True

    def estimate_gradient_stds(self, gradients: Floats) -> Floats:
        """Return the pinball gradient's standard deviation √(τ·(1 − τ)), in the shape of `gradients`.

        τ is the family's quantile.
        """
        return np.full_like(gradients, math.sqrt(self.parameter * (1 - self.parameter)))

    def compute_deviance(self, y: ArrayOrScalar, mean: ArrayOrScalar) -> ArrayOrScalar:
        """Return twice the pinball loss of `y` at the predicted quantile `mean`."""
        return 2 * losses.compute_pinball_loss(y, mean, self.parameter)

    def compute_variance(self, mean: ArrayOrScalar) -> ArrayOrScalar:
        """Return 1 for each `mean`, because the loss assumes no variance function."""
        return np.ones_like(mean)

    def compute_separation_signs(self, y: Floats) -> Floats:
        """Return 0 for each `y`: no row's pinball loss decreases as its score diverges to ±∞."""
        return np.zeros_like(y)

    def compute_log_likelihood(self, totals: LikelihoodTotals) -> None:
        """Return None for any `totals`, because the pinball loss assumes no distribution."""

    def validate_target_range(self, minimum: float, maximum: float, column: str) -> None:
        """Accept any `minimum` and `maximum` of the target `column`, as the pinball loss permits."""

    def smooth_loss(self, bandwidth: float) -> SmoothedQuantile:
        """Return the `SmoothedQuantile` of this quantile at `bandwidth`."""
        return SmoothedQuantile(self.link, self.parameter, bandwidth)

    def smooth_for_residuals(
        self, histogram: ResidualHistogram, interpolated_count: int = 0
    ) -> SmoothedQuantile:
        """Return this family with its loss smoothed at a bandwidth chosen from a fit's residuals.

        The smoothed interval contains half as many rows as the quantile's smaller tail. `histogram` has the
        absolute residuals, of which the `interpolated_count` smallest are omitted.
        """
        fraction = _SMOOTHED_TAIL_FRACTION * min(self.parameter, 1 - self.parameter)
        # The radius of fewer rows than this would have a large sampling error.
        measured_fraction = max(fraction, min(20 / max(histogram.row_count - interpolated_count, 1), 0.5))
        radius = max(
            histogram.compute_radius(measured_fraction, interpolated_count) * fraction / measured_fraction,
            _MIN_RADIUS_FRACTION * histogram.compute_radius(0.95, interpolated_count),
        )
        return SmoothedQuantile(self.link, self.parameter, radius / 2, fraction / (2 * radius))

    def smooth_for_inference(
        self, histogram: ResidualHistogram, interpolated_count: int
    ) -> SmoothedQuantile | None:
        """Return this family smoothed so that its curvature estimates the residuals' density at 0.

        The bandwidth follows Hall and Sheather's formula for 95% intervals. Return None if many residuals are
        tied near 0. `histogram` has the absolute residuals, of which the `interpolated_count` smallest are
        omitted.
        """
        inner_radius, outer_radius = (
            histogram.compute_radius(fraction, interpolated_count) for fraction in (0.05, 0.95)
        )
        if inner_radius < _MAX_TIE_RADIUS_FRACTION * outer_radius:
            return None
        standard_normal = NormalDist()
        z_score = standard_normal.inv_cdf(self.parameter)
        row_count = max(histogram.row_count - interpolated_count, 1)
        half_fraction = (
            standard_normal.inv_cdf(0.975) ** 2
            * 1.5
            * standard_normal.pdf(z_score) ** 2
            / (2 * z_score**2 + 1)
            / row_count
        ) ** (1 / 3)
        # The kernel has heavy tails, so its bandwidth is below the radius of the rule's uniform kernel.
        return self.smooth_loss(
            histogram.compute_radius(min(2 * half_fraction, 0.9), interpolated_count) / 1.5
        )


@dataclass(frozen=True)
class SmoothedQuantile(Quantile):
    """The pinball loss with the absolute residual |r| replaced by √(r² + `bandwidth`²)."""

    bandwidth: float = 1.0
    density: float = 1.0  # of the residuals at 0, which is the expected curvature
    # Whether the curvature is the weight of iteratively reweighted least squares. Unlike the second
    # derivative, it produces a useful step for a group of rows that are all far from their scores.
    use_irls: bool = False

    @property
    def penalty_unit(self) -> float:
        """The factor that makes a ridge λ independent of the target's units: the residual density at 0."""
        return self.density

    def compute_loss(self, y: Floats, scores: Floats) -> Floats:
        """Return the smoothed pinball loss of each `y` at `scores`."""
        return self.compute_loss_and_gradient(y, scores)[0]

    def compute_gradient(self, y: Floats, scores: Floats) -> Floats:
        """Return the derivative of the smoothed pinball loss of `y` with respect to `scores`."""
        return self.compute_loss_and_gradient(y, scores)[1]

    def compute_loss_and_gradient(self, y: Floats, scores: Floats) -> tuple[Floats, Floats]:
        """Return the smoothed loss of `y` at `scores` and its gradient, from one square root per row."""
        errors, linear_coefficient = scores - y, 0.5 - self.parameter
        magnitudes = self._compute_magnitudes(errors)
        return magnitudes / 2 + linear_coefficient * errors, errors / (2 * magnitudes) + linear_coefficient

    def compute_observed_information(self, y: Floats, scores: Floats) -> Floats:
        """Return the loss's second derivative for `y` at `scores` or, with `use_irls`, the IRLS weight."""
        errors = scores - y
        magnitudes = self._compute_magnitudes(errors)
        information: Floats = (
            (0.5 + (0.5 - self.parameter) * errors / magnitudes) / (_IRLS_DENSITY_RATIO * magnitudes)
            if self.use_irls
            else np.square(self.bandwidth / magnitudes) / (2 * magnitudes)
        )
        return information

    def compute_fisher_information(self, scores: Floats) -> Floats:
        """Return the expected curvature (the residuals' `density` at 0) in the shape of `scores`."""
        return np.full_like(scores, self.density)

    def _compute_magnitudes(self, errors: Floats) -> Floats:
        """Return √(`errors`² + bandwidth²), the smoothed absolute value of `errors`."""
        return np.sqrt(errors * errors + self.bandwidth**2)
